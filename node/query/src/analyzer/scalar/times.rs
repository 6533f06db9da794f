//! Functions on dates, timestamps and intervals.

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::Operator;

use crate::analyzer::Analyzer;
use crate::analyzer::arithmetic::apply;
use crate::analyzer::call::no_such_function;
use crate::analyzer::comparison::compare;
use crate::analyzer::construct::case_when;
use crate::analyzer::types::{Kind, Type, Typed};
use crate::functions::time::Unit;
use crate::functions::time::fields::{BIN, EXTRACT, FIELD_SCALE, TRUNCATE, TRUNCATE_IN_ZONE};
use crate::functions::time::template::{READ, READ_LOCAL, TO_CHAR};
use crate::functions::time::zone::{FROM_LOCAL, TO_LOCAL};
use crate::functions::time::{AGE, FROM_MICROS, SECOND, TIME, interval};

impl Typed {
    /// Coerces a date or a text to `timestamptz`. A timestamp is unchanged.
    fn into_timestamp(self) -> Result<Self> {
        match self.ty.is_timestamp() {
            true => Ok(self),
            false if self.ty.is_point_in_time() || self.ty.is_text() || self.ty.is_untyped() => {
                self.to(&Type::instant())
            }
            false => plan_err!("a timestamp is needed here, not {}", self.ty),
        }
    }

    /// Like [`Self::into_timestamp`], but also accepts an interval or a time of day, unchanged.
    fn into_temporal(self) -> Result<Self> {
        if self.ty == Type::INTERVAL || self.ty.data == TIME { Ok(self) } else { self.into_timestamp() }
    }
}

impl Analyzer<'_> {
    pub(super) fn on_times(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let argument = |position: usize| arguments[position].clone();
        let now = || Typed::constant(ScalarValue::TimestampMicrosecond(Some(self.catalog.now), Some("UTC".into())));
        let keeping_kind = |function, arguments: Vec<Typed>| {
            let kind = arguments[0].ty.kind;
            Typed::call(function, arguments).with(kind)
        };
        let date = DataType::Date32.into();
        Ok(Some(match (name, arguments.len()) {
            ("now" | "transaction_timestamp" | "statement_timestamp", 0) => now(),
            ("localtimestamp", 0) => now().with(Kind::Local),
            ("current_date", 0) => now().to(&date)?,
            ("current_time" | "localtime", 0) => now().to(&TIME.into())?,
            ("date", 1) => argument(0).to(&date)?,
            ("timezone", 2) => at_time_zone(argument(1), argument(0))?,
            ("to_local_time", 1) => argument(0).into_timestamp()?.with(Kind::Local),
            ("extract", 2) => extract(argument(0), argument(1))?,
            ("date_part", 2) => {
                let field = extract(argument(0), argument(1))?;
                let kind = if field.ty.kind == Kind::SentAsInteger { Kind::SentAsInteger } else { Kind::Plain };
                field.into_double()?.with(kind)
            }
            ("date_trunc", 2) => keeping_kind(&TRUNCATE, vec![argument(1).into_temporal()?, argument(0).into_text()?]),
            ("date_trunc", 3) => {
                let instant = argument(1).into_timestamp()?.with(Kind::Plain);
                Typed::call(&TRUNCATE_IN_ZONE, [instant, argument(0).into_text()?, argument(2).into_text()?])
            }
            ("date_bin", 2 | 3) if argument(1).ty.data == TIME => {
                let on_first_day = |time: &Typed| {
                    apply(Operator::Plus, Typed::constant(ScalarValue::Date32(Some(0))), time.clone().to(&TIME.into())?)
                };
                let times = arguments[1..].iter().map(on_first_day).collect::<Result<_>>()?;
                self.scalar(name, [vec![argument(0)], times].concat())?.to(&TIME.into())?
            }
            ("date_bin", 2 | 3) => {
                let origin = arguments.get(2).cloned().unwrap_or(Typed::call(&FROM_MICROS, [Typed::constant(0_i64)]));
                keeping_kind(
                    &BIN,
                    vec![argument(1).into_timestamp()?, argument(0).to(&Type::INTERVAL)?, origin.into_timestamp()?],
                )
            }
            ("age", 1) => Typed::call(&AGE, [now().to(&date)?.into_timestamp()?, argument(0).into_timestamp()?]),
            ("age", 2) => Typed::call(&AGE, [argument(0).into_timestamp()?, argument(1).into_timestamp()?]),
            ("justify_days" | "justify_hours" | "justify_interval", 1) => {
                Typed::call(&interval::JUSTIFY, [argument(0).to(&Type::INTERVAL)?, Typed::constant(name)])
            }
            ("to_char", 2)
                if argument(0).ty.data == TIME
                    && argument(1).literal_text().is_some_and(|pattern| pattern.contains('%')) =>
            {
                return Ok(None);
            }
            ("to_char", 2) if argument(0).into_timestamp().is_ok() => {
                let zone = Typed::constant(if argument(0).ty.kind == Kind::Local { "" } else { "UTC" });
                Typed::call(&TO_CHAR, [argument(0).into_timestamp()?, argument(1).into_text()?, zone])
            }
            ("to_date", 1) if argument(0).ty.data.is_numeric() => {
                apply(Operator::Plus, Typed::constant(ScalarValue::Date32(Some(0))), argument(0).into_integer()?)?
            }
            ("to_date", 1) => to_timestamp(arguments, 1)?.to(&date)?,
            ("to_date", 2..) => {
                let texts = arguments.iter().cloned().map(Typed::into_text).collect::<Result<Vec<_>>>()?;
                Typed::call(&READ_LOCAL, texts).to(&date)?
            }
            ("make_date", 3) if argument(0).ty.data.is_signed_integer() && !argument(0).expr.is_volatile() => {
                // PostgreSQL has no year 0: its year -1 is 1 BC, which DataFusion calls 0.
                let (year, next) = (argument(0), apply(Operator::Plus, argument(0), Typed::constant(1_i8))?);
                let year =
                    case_when(vec![compare(Operator::Lt, year.clone(), Typed::constant(0_i64))?], vec![next, year])?;
                self.builtin(name, vec![year, argument(1), argument(2)])?
            }
            ("to_timestamp", 1..) if argument(0).ty.data.is_numeric() => to_timestamp(arguments, SECOND)?,
            ("to_timestamp" | "to_timestamp_micros", 1..) => to_timestamp(arguments, 1)?,
            ("to_timestamp_nanos", 1..) if argument(0).ty.data.is_numeric() => {
                let micros =
                    apply(Operator::Divide, argument(0).into_number()?.into_decimal()?, Typed::constant(1_000_i64))?;
                to_timestamp(&[self.scalar("floor", vec![micros])?], 1)?
            }
            ("to_timestamp_nanos", 1..) => to_timestamp(arguments, 1)?,
            ("to_timestamp_millis", 1..) => {
                Typed::call(&TRUNCATE, [to_timestamp(arguments, 1_000)?, Typed::constant("millisecond")])
            }
            ("to_timestamp_seconds", 1..) | ("from_unixtime", 1) => {
                Typed::call(&TRUNCATE, [to_timestamp(arguments, SECOND)?, Typed::constant("second")])
            }
            ("from_unixtime", 2) => at_time_zone(self.scalar(name, vec![argument(0)])?, argument(1))?,
            ("to_unixtime", 1..) => {
                let seconds = extract(Typed::constant("epoch"), to_timestamp(arguments, SECOND)?)?;
                self.scalar("floor", vec![seconds])?.to(&Type::BIGINT)?
            }
            ("now" | "current_date" | "current_time" | "date_part" | "date_trunc" | "date_bin" | "to_char", _) => {
                return no_such_function(name, arguments);
            }
            _ => return Ok(None),
        }))
    }
}

/// `AT TIME ZONE`: converts a `timestamptz` to the zone's local `timestamp`, or the reverse.
fn at_time_zone(time: Typed, zone: Typed) -> Result<Typed> {
    let time = time.into_timestamp()?;
    let (is_local, kind) = if time.ty.kind == Kind::Local { (true, Kind::Plain) } else { (false, Kind::Local) };
    if zone.ty == Type::INTERVAL {
        return Ok(apply(if is_local { Operator::Minus } else { Operator::Plus }, time, zone)?.with(kind));
    }
    Ok(Typed::call(if is_local { &FROM_LOCAL } else { &TO_LOCAL }, [time, zone.into_text()?]).with(kind))
}

fn extract(unit: Typed, value: Typed) -> Result<Typed> {
    let is_whole = unit.literal_text().map(str::parse::<Unit>).transpose()?.is_some_and(|unit| !unit.has_fraction());
    let ty = if is_whole {
        Type::decimal(12, 0).with(Kind::SentAsInteger)
    } else {
        Type::decimal(18, FIELD_SCALE as u8).with(Kind::SentAsFloat)
    };
    Ok(Typed::call(&EXTRACT, [value.into_temporal()?, unit.into_text()?, Typed::null(&ty)]).with(ty.kind))
}

/// Converts a number, or a text with optional format patterns, to `timestamptz`. A number counts from 1970, in units of
/// `unit` microseconds.
fn to_timestamp(arguments: &[Typed], unit: i64) -> Result<Typed> {
    match arguments {
        [number] if number.ty.data.is_numeric() => {
            let micros = apply(Operator::Multiply, number.clone(), Typed::constant(unit))?;
            Ok(Typed::call(&FROM_MICROS, [micros.to(&Type::BIGINT)?]))
        }
        [value] => Ok(value.clone().into_timestamp()?.with(Kind::Plain)),
        _ => Ok(Typed::call(&READ, arguments.iter().cloned().map(Typed::into_text).collect::<Result<Vec<_>>>()?)),
    }
}
