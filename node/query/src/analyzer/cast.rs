//! Plans casts: picks the functions that convert one type to another, and rejects impossible casts.

use arrow::compute::can_cast_types;
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{cast, lit};

use super::types::{Kind, Type, Typed};
use crate::expr::simplify::evaluate;
use crate::functions::cast::{CAST, Cast, TO_UUID, TRY_CAST, TRY_TO_UUID};
use crate::functions::decimal::NUMERIC;
use crate::functions::json;
use crate::functions::time::{INTERVAL, TIME};

pub const NO_ZONE: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

impl Typed {
    /// Casts implicitly, as operators and functions do with their arguments. JSON that is cast to text this way keeps
    /// its spelling, whereas an explicit cast normalizes it.
    pub fn to(self, target: &Type) -> Result<Self> {
        match (self.ty.kind, target.kind) {
            (Kind::Json, Kind::Plain) if target.innermost().is_text() => {
                self.with(Kind::Plain).cast(target, Cast::Strict)
            }
            // A JSON value that is not a boolean gives NULL. A boolean hint, which stores the JSON path as a column,
            // gives NULL there too. So the result is the same with or without a hint.
            (Kind::Path | Kind::PathValue, _) if self.ty.is_json() && *target == Type::BOOLEAN => {
                let text = Self::call(&json::TEXT, [self]).expr;
                let is_boolean = text.clone().eq(lit("true")).or(text.clone().eq(lit("false")));
                Ok(Self::boolean(text.eq(lit("true"))).only_if(is_boolean))
            }
            _ => self.cast(target, Cast::Strict),
        }
    }

    pub fn cast(self, target: &Type, mode: Cast) -> Result<Self> {
        if let Some(inferred) = self.ty.parameter.as_ref().filter(|_| !target.is_untyped()) {
            _ = inferred.set(target.in_postgres());
        }
        let written_as = self.ty.kind;
        self.zoned_toward(target, mode)?.cast_in_utc(target, mode)?.checked(written_as)
    }

    fn cast_in_utc(self, target: &Type, mode: Cast) -> Result<Self> {
        let (source, goal) = (self.ty.clone(), target.innermost());
        let value = match (source.holds_json(), target.holds_json()) {
            (true, _) if source.is_json() && target.is_list() => {
                return plan_err!("JSON cannot be cast to {target}; use jsonb_array_elements");
            }
            (true, false) if goal.is_text() && source.kind == Kind::Json => Self::call(&json::NORMALIZE, [self]),
            (true, false) if goal.data.is_numeric() && !source.is_list() => {
                let digits = Self::call(&json::NUMBER, [self]);
                if goal.data.is_integer() { digits.convert(&NUMERIC, mode)? } else { digits }
            }
            (true, false) => Self::call(&json::TEXT, [self]),
            (false, true) if source.data.is_null() => self,
            (false, true) if source.innermost().is_text() => {
                let texts = self.convert(&target.around(Type::TEXT).data, mode)?;
                Self::call(&json::NORMALIZE, [texts]).checked(source.kind)?
            }
            (false, true) if !target.is_list() => self.into_json()?,
            _ if source.kind == Kind::Local && goal.is_text() => {
                self.convert(&source.around(NO_ZONE.into()).data, mode)?
            }
            _ if source.innermost().is_text() && goal.kind == Kind::Local => {
                self.convert(&target.around(NO_ZONE.into()).data, mode)?
            }
            _ => self,
        };
        let value = match target.kind == Kind::Uuid && source.kind != Kind::Uuid && !source.data.is_null() {
            true => {
                let texts = value.convert(&target.around(Type::TEXT).data, mode)?;
                Self::call(if mode == Cast::Strict { &TO_UUID } else { &TRY_TO_UUID }, [texts])
            }
            false => value,
        };
        Ok(Self { expr: value.convert(&target.data, mode)?.expr, ty: Type { parameter: None, ..target.clone() } })
    }

    /// `to_jsonb`.
    pub fn into_json(self) -> Result<Self> {
        let (ty, leaves) = (self.ty.clone(), Self::constant(if self.ty.holds_json() { "json" } else { "plain" }));
        let value = match ty.innermost().data {
            _ if ty.is_json() => return Ok(self.with(Kind::Json)),
            _ if ty.is_untyped() => self.to(&Type::TEXT)?,
            _ if ty.innermost().is_instant() => self.in_zone("json", Type::TEXT),
            _ if ty.kind == Kind::Local => self.convert(&ty.around(NO_ZONE.into()).data, Cast::Strict)?,
            DataType::Struct(fields) if fields.find("c0").is_some() => {
                return plan_err!("a row needs names, to be sent or to become JSON; use named_struct");
            }
            _ => self,
        };
        let value = Self::call(&json::TO_JSON, [value, leaves]);
        Ok(value.with(Kind::Json))
    }

    /// Evaluates the cast of an untyped literal during analysis, so that `'x'::int` is an error even in a query that
    /// has no rows. `self` is the cast, and `written_as` is the kind of its operand. Other casts are unchanged.
    fn checked(self, written_as: Kind) -> Result<Self> {
        if written_as != Kind::Unknown || self.literal().is_some() {
            return Ok(self);
        }
        Ok(Self { expr: lit(evaluate(&self.expr)?), ty: self.ty })
    }

    pub fn convert(self, target: &DataType, mode: Cast) -> Result<Self> {
        let source = &self.ty.data;
        if source == target {
            return Ok(self);
        }
        if !is_possible(source, target) {
            return plan_err!("{} cannot be cast to {}", self.ty, Type::from(target.clone()));
        }
        if keeps_every_value(source, target) {
            return Ok(Self::new(cast(self.expr, target.clone()), target.clone().into()));
        }
        let function = if mode == Cast::Strict { &CAST } else { &TRY_CAST };
        Ok(Self::call(function, [self, Self::null(&target.clone().into())]))
    }
}

fn is_possible(source: &DataType, target: &DataType) -> bool {
    match (source, target) {
        (DataType::List(source), DataType::List(target)) => is_possible(source.data_type(), target.data_type()),
        (DataType::Null | DataType::Utf8, DataType::List(_))
        | (DataType::Null, _)
        | (DataType::List(_), DataType::Utf8) => true,
        (DataType::Utf8, &INTERVAL | &TIME) => true,
        // Reject a cast from a scalar to a list. Arrow would wrap the scalar in a one-element list.
        (_, DataType::List(_)) if !source.is_nested() => false,
        // Reject a cast from a number to bytes. Arrow would give them in native byte order.
        (_, DataType::Binary) if source.is_numeric() => false,
        // Reject a cast between a time and a number. Arrow would treat the number as a count of microseconds.
        (DataType::Timestamp(..) | &TIME, _) | (_, DataType::Timestamp(..) | &TIME)
            if source.is_numeric() || target.is_numeric() =>
        {
            false
        }
        _ => source.is_numeric() && target.is_numeric() || can_cast_types(source, target),
    }
}

/// Whether DataFusion's cast from `source` to `target` never fails and gives the same results as PostgreSQL's. Such a
/// cast is used instead of our own cast function, because a filter that contains it can still skip rows by their zones
/// (stored minimums and maximums).
fn keeps_every_value(source: &DataType, target: &DataType) -> bool {
    let width = |data: &DataType| data.primitive_width().unwrap_or_default();
    match (source, target) {
        (DataType::Float32, DataType::Float64) | (DataType::Timestamp(TimeUnit::Microsecond, _), DataType::Date32) => {
            true
        }
        (DataType::Date32, DataType::Timestamp(TimeUnit::Microsecond, _)) => true,
        (_, DataType::Float64) => source.is_integer(),
        _ if source.is_integer() && target.is_integer() => {
            width(source) < width(target) && (target.is_signed_integer() || source.is_unsigned_integer())
        }
        _ => false,
    }
}
