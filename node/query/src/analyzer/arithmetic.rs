//! Type rules for `+`, `-`, `*`, `/` and `%`, on numbers, dates, times and intervals.

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Operator, binary_expr};

use super::coercion::{common_integer, common_kind};
use super::types::{Kind, Type, Typed};
use super::zone::session_zone;
use crate::functions::arithmetic::{ADD, DIVIDE, DIVIDE_BY_CONSTANT, MULTIPLY, REMAINDER, SUBTRACT, WHOLE_QUOTIENT};
use crate::functions::decimal::{Decimal, MAX_DIGITS, NUMERIC};
use crate::functions::time::{self, INTERVAL, TIME, interval};

/// Division by a constant becomes multiplication by its [`reciprocal`] only if the reciprocal has at most this many
/// digits after the point. With more digits, the product would need a decimal type that is too wide to be fast.
const MAX_RECIPROCAL_SCALE: i32 = 12;

pub fn apply(op: Operator, left: Typed, right: Typed) -> Result<Typed> {
    if left.ty.data.is_temporal() || right.ty.data.is_temporal() {
        return on_times(op, left, right);
    }
    let (left, right) = match (left.ty.is_untyped(), right.ty.is_untyped()) {
        (true, false) if right.ty.data.is_floating() => (left.to(&right.ty)?, right),
        (false, true) if left.ty.data.is_floating() => (left.clone(), right.to(&left.ty)?),
        (true, false) if left.ty.parameter.is_some() && right.ty.data.is_decimal() => {
            (left.to(&NUMERIC.into())?, right)
        }
        (false, true) if right.ty.parameter.is_some() && left.ty.data.is_decimal() => {
            (left, right.to(&NUMERIC.into())?)
        }
        _ => (left.into_number()?, right.into_number()?),
    };
    if left.ty.data.is_floating() || right.ty.data.is_floating() {
        let is_real = left.ty.data == DataType::Float32 && right.ty.data == DataType::Float32;
        let ty = if is_real { DataType::Float32.into() } else { Type::DOUBLE };
        return Ok(Typed::new(binary_expr(left.to(&ty)?.expr, op, right.to(&ty)?.expr), ty).with_unsigned_nan());
    }
    let function = match op {
        Operator::Plus => &ADD,
        Operator::Minus => &SUBTRACT,
        Operator::Multiply => &MULTIPLY,
        Operator::Divide => &DIVIDE,
        _ => &REMAINDER,
    };
    if let Some(ty) = common_integer(&left.ty.data, &right.ty.data).map(Type::from) {
        let ty = ty.computed_from([&left.ty, &right.ty]);
        return Ok(Typed { expr: Typed::call(function, [left.to(&ty)?, right.to(&ty)?]).expr, ty });
    }
    if op == Operator::Divide && left.ty.data.is_integer() && right.ty.data.is_integer() {
        return whole_quotient(left, right);
    }
    let kind = match common_kind(&left.ty, &right.ty) {
        Kind::SentAsInteger if op == Operator::Divide => Kind::SentAsFloat,
        kind => kind,
    };
    let (left, right) = (left.into_decimal()?, right.into_decimal()?);
    if let Some(reciprocal) = reciprocal(&right).filter(|_| op == Operator::Divide) {
        let ty = apply(Operator::Multiply, left.clone(), reciprocal.clone())?.ty;
        return Ok(Typed::call(&DIVIDE_BY_CONSTANT, [left, right, reciprocal, Typed::null(&ty)]).with(kind));
    }
    let [(left_whole, left_scale), (right_whole, right_scale)] =
        [&left, &right].map(|value| value.ty.digits().unwrap_or_default());
    let ty = match op {
        Operator::Divide => NUMERIC.into(),
        Operator::Multiply => Type::checked_decimal(left_whole + right_whole, left_scale + right_scale),
        Operator::Modulo => Type::decimal(left_whole.min(right_whole), left_scale.max(right_scale)),
        _ => Type::checked_decimal(left_whole.max(right_whole) + 1, left_scale.max(right_scale)),
    };
    Ok(Typed::call(function, [left, right, Typed::null(&ty)]).with(kind))
}

/// `div(left, right)`: the quotient, truncated toward zero.
pub fn whole_quotient(left: Typed, right: Typed) -> Result<Typed> {
    let kind = if common_kind(&left.ty, &right.ty) == Kind::Plain { Kind::Plain } else { Kind::SentAsInteger };
    let ty = Type::decimal(MAX_DIGITS, 0);
    Ok(Typed::call(&WHOLE_QUOTIENT, [left.into_decimal()?, right.into_decimal()?, Typed::null(&ty)]).with(kind))
}

/// `1 / divisor`, if `divisor` is a constant such as 1000.0 whose reciprocal is a short, exact decimal.
fn reciprocal(divisor: &Typed) -> Option<Typed> {
    let (one, divisor) = (Decimal::new(1, 0), Decimal::read(&divisor.literal()?.to_array().ok()?)[0]?);
    let reciprocal = one.divided_by(divisor).ok()?.trimmed();
    if reciprocal.scale > MAX_RECIPROCAL_SCALE || reciprocal.times(divisor).ok()?.trimmed() != one {
        return None;
    }
    let precision =
        u8::try_from(reciprocal.digits().max(reciprocal.scale)).ok().filter(|digits| *digits <= MAX_DIGITS)?;
    Some(Typed::constant(ScalarValue::Decimal128(reciprocal.unscaled.to_i128(), precision, reciprocal.scale as i8)))
}

pub fn negate(value: Typed) -> Result<Typed> {
    if value.ty.data == INTERVAL {
        return on_times(Operator::Multiply, value, Typed::constant(-1.0));
    }
    let value = value.into_number()?;
    let ty = value.ty.clone();
    match &ty.data {
        data if data.is_signed_integer() => {
            apply(Operator::Minus, Typed { ty: ty.clone(), ..Typed::constant(ScalarValue::new_zero(data)?) }, value)
        }
        data if data.is_integer() => apply(Operator::Minus, Typed::constant(0_i8), value),
        _ => Ok(Typed::new(Expr::Negative(Box::new(value.expr)), ty).with_unsigned_nan()),
    }
}

impl Typed {
    /// Casts an integer to a decimal type that holds it; a decimal is unchanged. For an integer constant, the precision
    /// is its number of digits, so `100` becomes a `numeric(3, 0)`.
    pub fn into_decimal(self) -> Result<Self> {
        let digits = self.literal_integer().map(|integer| (Decimal::new(integer.into(), 0).digits() as u8, 0));
        match digits.or(self.ty.digits()) {
            Some(_) if self.ty.data.is_decimal() => Ok(self),
            Some((whole, _)) => self.to(&Type::decimal(whole, 0)),
            None => self.to(&NUMERIC.into()),
        }
    }
}

fn on_times(op: Operator, left: Typed, right: Typed) -> Result<Typed> {
    use DataType::{Date32, Timestamp};
    use Operator::{Divide, Minus, Multiply, Plus};
    let is_loose = |value: &Typed| value.ty.is_untyped() || value.ty.is_text();
    let scale = |interval, by: Typed| {
        Ok(Typed::call(&interval::SCALE, [interval, by.into_double()?, Typed::constant(op.to_string())]))
    };
    let micros = |time: Typed| time.to(&Type::TEXT)?.to(&Type::INTERVAL);
    match (&left.ty.data, op, &right.ty.data) {
        (&INTERVAL, Multiply | Divide, _) if !right.ty.data.is_temporal() => scale(left, right),
        (_, Multiply, &INTERVAL) if !left.ty.data.is_temporal() => scale(right, left),
        (_, Plus, _) if is_loose(&left) => on_times(op, right, left),
        (_, Minus, _) if is_loose(&left) => on_times(op, left.to(&right.ty)?, right),
        (_, Plus | Minus, _) if is_loose(&right) => {
            let alike = (op == Minus).then(|| right.clone().to(&left.ty).ok()).flatten();
            on_times(op, left, alike.map_or_else(|| right.to(&Type::INTERVAL), Ok)?)
        }
        (_, Minus, &INTERVAL) => on_times(Plus, left, negate(right)?),
        (&INTERVAL, Plus, &INTERVAL) => Ok(Typed::call(&interval::ADD, [left, right])),
        (&TIME, Plus, &INTERVAL) => Ok(Typed::call(&time::SHIFT_TIME, [left, right])),
        (Timestamp(..), Plus, &INTERVAL) => Ok(match (left.ty.kind, session_zone()) {
            (Kind::Plain, Some(zone)) => Typed::call(&time::session::SHIFT, [left, right, zone]),
            (kind, _) => Typed::call(&time::SHIFT, [left, right]).with(kind),
        }),
        (Date32, Plus, &INTERVAL) => on_times(op, left.to(&Type::local())?, right),
        (Date32 | Timestamp(..), Plus, &TIME) => on_times(op, left, micros(right)?),
        (&TIME, Minus, &TIME) => on_times(op, micros(left)?, micros(right)?),
        (Date32, Plus, days) if days.is_integer() => Ok(Typed::call(&time::SHIFT_DATE, [left, right.into_integer()?])),
        (Date32, Minus, days) if days.is_integer() => on_times(Plus, left, negate(right.into_integer()?)?),
        (Date32, Minus, Date32) => {
            apply(op, left.to(&DataType::Int32.into())?.to(&Type::BIGINT)?, right.to(&DataType::Int32.into())?)
                .map(Typed::widened)
        }
        (Date32 | Timestamp(..), Minus, Date32 | Timestamp(..)) => {
            let ty = if left.ty.is_instant() || right.ty.is_instant() { Type::instant() } else { Type::local() };
            Ok(Typed::call(&time::DIFFERENCE, [left.to(&ty)?, right.to(&ty)?]))
        }
        (first, Plus, Date32 | Timestamp(..) | &TIME) if !left.ty.is_point_in_time() && *first != right.ty.data => {
            on_times(op, right, left)
        }
        _ => plan_err!("there is no operator {} {op} {}", left.ty, right.ty),
    }
}
