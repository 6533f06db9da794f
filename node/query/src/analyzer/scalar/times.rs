//! Functions on dates, timestamps and intervals.

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::Operator;

use crate::analyzer::arithmetic::apply;
use crate::analyzer::call::no_such_function;
use crate::analyzer::comparison::compare;
use crate::analyzer::construct::case_when;
use crate::analyzer::types::{Kind, Type, Typed};
use crate::analyzer::zone::session_zone;
use crate::analyzer::{Analyzer, unsupported};
use crate::functions::time::Unit;
use crate::functions::time::fields::{BIN, EXTRACT, FIELD_SCALE, TRUNCATE, TRUNCATE_IN_ZONE};
use crate::functions::time::template::{READ, READ_LOCAL, TO_CHAR};
use crate::functions::time::zone::{FROM_LOCAL, TO_LOCAL};
use crate::functions::time::{AGE, DIFFERENCE, FROM_FIELDS, FROM_MICROS, SECOND, TIME, interval};

impl Typed {
    /// Coerces a date or a text to `timestamptz`. A timestamp is unchanged.
    pub(super) fn into_timestamp(self) -> Result<Self> {
        match self.ty.is_timestamp() {
            true => Ok(self),
            false if self.ty.is_point_in_time() || self.ty.is_text() || self.ty.is_untyped() => {
                self.to(&Type::instant())
            }
            false => plan_err!("a timestamp is needed here, not {}", self.ty),
        }
    }

    /// Like [`Self::into_timestamp`], but gives what the session's clocks show.
    fn into_local_time(self) -> Result<Self> {
        if self.ty.data == DataType::Date32 { self.to(&Type::local()) } else { Ok(self.into_timestamp()?.into_local()) }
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
            ("localtimestamp", 0) => now().to(&Type::local())?,
            ("current_date", 0) => now().to(&date)?,
            ("current_time" | "localtime", 0) => now().to(&TIME.into())?,
            ("date", 1) => argument(0).to(&date)?,
            ("timezone", 2) => at_time_zone(argument(1), argument(0))?,
            ("to_local_time", 1) => argument(0).into_timestamp()?.to(&Type::local())?,
            ("extract", 2) => extract(argument(0), argument(1))?,
            ("date_part", 2) => {
                let field = extract(argument(0), argument(1))?;
                let kind = if field.ty.kind == Kind::SentAsInteger { Kind::SentAsInteger } else { Kind::Plain };
                field.into_double()?.with(kind)
            }
            ("date_trunc", 2) => match (argument(1).into_temporal()?, session_zone()) {
                (time, Some(zone)) if time.ty.is_instant() => self.scalar(name, vec![argument(0), time, zone])?,
                (time, _) => keeping_kind(&TRUNCATE, vec![time, argument(0).into_text()?]),
            },
            ("date_trunc", 3) => {
                let instant = argument(1).into_timestamp()?.to(&Type::instant())?;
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
                let time = argument(1).into_timestamp()?;
                let origin = if arguments.len() == 3 { origin.to(&time.ty)? } else { origin };
                keeping_kind(&BIN, vec![time, argument(0).to(&Type::INTERVAL)?, origin])
            }
            ("age", 1) => Typed::call(&AGE, [now().to(&date)?.into_local_time()?, argument(0).into_local_time()?]),
            ("age", 2) => Typed::call(&AGE, [argument(0).into_local_time()?, argument(1).into_local_time()?]),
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
                if session_zone().is_some() && argument(0).ty.kind != Kind::Local && may_name_zone(&argument(1)) {
                    return unsupported("outside UTC, a pattern of to_char that is computed or shows the zone");
                }
                Typed::call(&TO_CHAR, [argument(0).into_local_time()?, argument(1).into_text()?, zone])
            }
            ("to_date", 1) if argument(0).ty.data.is_numeric() => {
                apply(Operator::Plus, Typed::constant(ScalarValue::Date32(Some(0))), argument(0).into_integer()?)?
            }
            ("to_date", 1) => to_timestamp(arguments, 1)?.to(&date)?,
            ("to_date", 2..) => {
                let texts = arguments.iter().cloned().map(Typed::into_text).collect::<Result<Vec<_>>>()?;
                Typed::call(&READ_LOCAL, texts).with(Kind::Local).to(&date)?
            }
            ("make_date", 3) if argument(0).ty.data.is_signed_integer() && !argument(0).expr.is_volatile() => {
                // PostgreSQL has no year 0: its year -1 is 1 BC, which DataFusion calls 0.
                let (year, next) = (argument(0), apply(Operator::Plus, argument(0), Typed::constant(1_i8))?);
                let year =
                    case_when(vec![compare(Operator::Lt, year.clone(), Typed::constant(0_i64))?], vec![next, year])?;
                self.builtin(name, vec![year, argument(1), argument(2)])?
            }
            ("make_timestamp", 6) | ("make_timestamptz", 6 | 7) => {
                let whole = arguments[..5].iter().cloned().map(Typed::into_integer);
                let fields = whole.chain([argument(5).into_double()]).collect::<Result<Vec<_>>>()?;
                let local = Typed::call(&FROM_FIELDS, fields).with(Kind::Local);
                match arguments.get(6).cloned().map(Typed::into_text).transpose()? {
                    // Here, unlike after AT TIME ZONE, a positive offset is east of Greenwich.
                    Some(zone) => {
                        let swapped = self
                            .builtin("translate", vec![zone.clone(), Typed::constant("+-"), Typed::constant("-+")])?;
                        let is_offset = self.scalar("regexp_like", vec![zone.clone(), Typed::constant("^[+-]")])?;
                        at_time_zone(local, case_when(vec![is_offset.expr], vec![swapped, zone])?)?
                    }
                    None if name.ends_with("tz") => local.to(&Type::instant())?,
                    None => local,
                }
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
        let op = if is_local { Operator::Minus } else { Operator::Plus };
        return Ok(apply(op, time.with(Kind::Local), zone)?.with(kind));
    }
    Ok(Typed::call(if is_local { &FROM_LOCAL } else { &TO_LOCAL }, [time, zone.into_text()?]).with(kind))
}

fn extract(unit: Typed, value: Typed) -> Result<Typed> {
    let constant = unit.literal_text().map(str::parse::<Unit>).transpose()?;
    let is_whole = constant.is_some_and(|unit| !unit.has_fraction());
    let value = if value.ty.data == DataType::Date32 { value.into_local_time()? } else { value.into_temporal()? };
    let value = match constant {
        _ if session_zone().is_none() || !value.ty.is_instant() => value,
        None => return unsupported("outside UTC, extracting a computed unit"),
        Some(Unit::Epoch) => value,
        Some(Unit::Offset) => {
            let offset = Typed::call(&DIFFERENCE, [value.clone().into_local(), value]);
            let name = unit.literal_text().unwrap_or_default().to_ascii_lowercase();
            return extract(Typed::constant(name.strip_prefix("timezone_").unwrap_or("epoch")), offset);
        }
        Some(_) => value.into_local(),
    };
    let ty = if is_whole {
        Type::decimal(12, 0).with(Kind::SentAsInteger)
    } else {
        Type::decimal(18, FIELD_SCALE as u8).with(Kind::SentAsFloat)
    };
    Ok(Typed::call(&EXTRACT, [value, unit.into_text()?, Typed::null(&ty)]).with(ty.kind))
}

/// Converts a number, or a text with optional format patterns, to `timestamptz`. A number counts from 1970, in units of
/// `unit` microseconds.
fn to_timestamp(arguments: &[Typed], unit: i64) -> Result<Typed> {
    match arguments {
        [number] if number.ty.data.is_numeric() => {
            let micros = apply(Operator::Multiply, number.clone(), Typed::constant(unit))?;
            Ok(Typed::call(&FROM_MICROS, [micros.to(&Type::BIGINT)?]))
        }
        [value] => value.clone().into_timestamp()?.to(&Type::instant()),
        _ => {
            let time = Typed::call(&READ, arguments.iter().cloned().map(Typed::into_text).collect::<Result<Vec<_>>>()?);
            match &arguments[1..] {
                _ if session_zone().is_none() => Ok(time),
                patterns if !patterns.iter().any(may_name_zone) => time.with(Kind::Local).to(&Type::instant()),
                [pattern] if pattern.literal_text().is_some_and(|it| it.contains("TZ") || it.ends_with("OF")) => {
                    Ok(time)
                }
                _ => unsupported("outside UTC, a pattern of to_timestamp that may or may not read a zone"),
            }
        }
    }
}

/// Whether a pattern for times may have a field for the zone.
fn may_name_zone(pattern: &Typed) -> bool {
    let names_zone = |text: &str| ["tz", "of", "%z", ":z", "#z", "%+", "%s"].iter().any(|field| text.contains(field));
    pattern.literal_text().is_none_or(|text| names_zone(&text.to_ascii_lowercase()))
}
