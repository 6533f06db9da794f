//! `time_bucket` and `date_diff`, which PostgreSQL lacks. They follow DuckDB.

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::Operator::{Minus, Multiply, Plus};

use crate::analyzer::Analyzer;
use crate::analyzer::arithmetic::{apply, whole_quotient};
use crate::analyzer::types::{Kind, Type, Typed};
use crate::functions::time::bucket::MONTH_BUCKET;
use crate::functions::time::fields::BIN;
use crate::functions::time::zone::{FROM_LOCAL, TO_LOCAL, Zone};
use crate::functions::time::{DAY, FROM_MICROS, HOUR, MINUTE, SECOND, Unit};

/// 2000-01-03, a Monday, so that weeks start on one. Months count from its January.
const ORIGIN_MICROS: i64 = 10_959 * DAY;

impl Analyzer<'_> {
    pub(super) fn on_periods(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        Ok(Some(match (name, arguments) {
            ("time_bucket", [width, time, rest @ ..]) if rest.len() < 2 => {
                time_bucket(width.clone().to(&Type::INTERVAL)?, time.clone(), rest.first().cloned())?
            }
            ("date_diff", [unit, from, to]) => self.date_diff(unit, [from, to])?,
            _ => return Ok(None),
        }))
    }

    /// How many times the unit changes between the two times.
    fn date_diff(&self, unit: &Typed, times: [&Typed; 2]) -> Result<Typed> {
        let Some(name) = unit.literal_text() else {
            return plan_err!("the unit of date_diff is a constant, as in 'day'");
        };
        let field = |name: &str, time: Typed| self.scalar("extract", vec![Typed::constant(name), time]);
        let scaled = |value: Typed, factor: i64| apply(Multiply, value, Typed::constant(factor));
        let count = |time: &Typed, within: &str, per_year: i64| {
            apply(Plus, scaled(field("year", time.clone())?, per_year)?, field(within, time.clone())?)
        };
        let start = |time: &Typed| self.scalar("date_trunc", vec![unit.clone(), time.clone()]);
        let micros = |time: &Typed| scaled(field("epoch", start(time)?)?, SECOND);
        let day = |time: Typed| time.to(&DataType::Date32.into())?.to(&DataType::Int32.into());
        type Position<'a> = &'a dyn Fn(&Typed) -> Result<Typed>;
        let (position, length): (Position<'_>, i64) = match name.parse()? {
            Unit::Year => (&|time| field("year", time.clone()), 1),
            Unit::Quarter => (&|time| count(time, "quarter", 4), 1),
            Unit::Month => (&|time| count(time, "month", 12), 1),
            Unit::Week => (&|time| day(time.clone()), 7),
            Unit::Day => (&|time| day(time.clone()), 1),
            Unit::Hour => (&micros, HOUR),
            Unit::Minute => (&micros, MINUTE),
            Unit::Second => (&micros, SECOND),
            Unit::Millisecond => (&micros, 1_000),
            Unit::Microsecond => (&micros, 1),
            _ => return plan_err!("date_diff takes a unit from microsecond to year, not '{name}'"),
        };
        let [from, to] = times.map(|time| position(&time.clone().into_timestamp()?));
        whole_quotient(apply(Minus, to?, from?)?, Typed::constant(length))?.to(&Type::BIGINT)
    }
}

/// `third` is an origin, an offset or a zone. Without a zone, the buckets of a `timestamptz` are those of UTC.
fn time_bucket(width: Typed, time: Typed, third: Option<Typed>) -> Result<Typed> {
    let date = DataType::Date32.into();
    if time.ty == date {
        return time_bucket(width, time.to(&Type::local())?, third)?.to(&date);
    }
    let time = time.into_timestamp()?;
    let is_zone = |value: &Typed| value.literal_text().map_or(value.ty.is_text(), |name| name.parse::<Zone>().is_ok());
    let interval = if let Some(ScalarValue::IntervalMonthDayNano(it)) = width.literal() { *it } else { None };
    let usual_origin = Typed::call(&FROM_MICROS, [Typed::constant(ORIGIN_MICROS)]);
    let origin = match third {
        None => usual_origin,
        Some(offset) if offset.ty == Type::INTERVAL => {
            return apply(Plus, time_bucket(width, apply(Minus, time, offset.clone())?, None)?, offset);
        }
        Some(zone) if is_zone(&zone) && width.literal().is_none() => {
            return plan_err!("with a zone, the width of time_bucket is a constant");
        }
        // Hours are elapsed time from a local midnight, so the hour that clocks repeat has buckets of its own.
        Some(zone) if is_zone(&zone) && interval.is_some_and(|it| it.months == 0 && it.days == 0) => {
            let midnight = Typed::call(&FROM_LOCAL, [usual_origin.with(Kind::Local), zone]);
            return time_bucket(width, time.to(&Type::instant())?, Some(midnight));
        }
        Some(zone) if is_zone(&zone) => {
            let local = Typed::call(&TO_LOCAL, [time.to(&Type::instant())?, zone.clone()]).with(Kind::Local);
            return Ok(Typed::call(&FROM_LOCAL, [time_bucket(width, local, None)?, zone]));
        }
        Some(origin) => origin.to(&time.ty)?,
    };
    let has_months = interval.is_some_and(|it| it.months != 0);
    let kind = time.ty.kind;
    Ok(Typed::call(if has_months { &MONTH_BUCKET } else { &BIN }, [time, width, origin]).with(kind))
}
