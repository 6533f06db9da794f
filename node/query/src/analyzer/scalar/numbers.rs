//! Functions on numbers. Those whose result cannot be exact, such as `sqrt`, are computed in `float64`.

use datafusion::error::Result;
use datafusion::logical_expr::{Operator, lit};

use crate::analyzer::Analyzer;
use crate::analyzer::arithmetic::{apply, negate, whole_quotient};
use crate::analyzer::comparison::compare;
use crate::analyzer::construct::case_when;
use crate::analyzer::types::{Kind, Type, Typed};
use crate::functions::arithmetic::ROUND;
use crate::functions::decimal::{MAX_DIGITS, NUMERIC};
use crate::functions::float::{self, ROUND_TO_EVEN};

impl Analyzer<'_> {
    pub(super) fn on_numbers(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let number = |position: usize| arguments[position].clone().into_number();
        let name = match name {
            "ceiling" => "ceil",
            "sign" => "signum",
            other => other,
        };
        Ok(Some(match (name, arguments.len()) {
            ("mod", 2) => apply(Operator::Modulo, number(0)?, number(1)?)?,
            ("div", 2) => whole_quotient(number(0)?, number(1)?)?,
            ("abs", 1) if !number(0)?.ty.data.is_floating() => {
                let is_negative = compare(Operator::Lt, number(0)?, Typed::constant(0_i64))?;
                match number(0)? {
                    value if value.ty.data.is_unsigned_integer() => value,
                    value if value.expr.is_volatile() => self.builtin(name, vec![value])?,
                    value => case_when(vec![is_negative], vec![negate(value.clone())?, value])?,
                }
            }
            ("signum", 1) if number(0)?.ty.data.is_decimal() => {
                let sign = self.builtin(name, vec![number(0)?.into_double()?])?;
                sign.to(&Type::decimal(1, 0).with(number(0)?.ty.kind))?
            }
            ("round" | "trunc" | "floor" | "ceil", 1) if number(0)?.ty.data.is_decimal() => {
                round(name, number(0)?, Typed::constant(0_i64))?
            }
            ("round" | "trunc", 2) if !number(0)?.ty.data.is_floating() => {
                round(name, number(0)?, arguments[1].clone().into_integer()?)?
            }
            ("round", 1) => Typed::call(&ROUND_TO_EVEN, [number(0)?.into_double()?]),
            ("signum", 1) => {
                self.builtin("nanvl", vec![self.builtin(name, vec![number(0)?.into_double()?])?, Typed::constant(0.0)])?
            }
            ("trunc" | "floor" | "ceil", 1) => self.builtin(name, vec![number(0)?.into_double()?])?,
            ("width_bucket", 4) => width_bucket([number(0)?, number(1)?, number(2)?], number(3)?.into_integer()?)?,
            ("log", 1) => self.scalar("log10", arguments.to_vec())?,
            (_, count) if float::is_elementary(name, count) => {
                let doubles = arguments.iter().cloned().map(Typed::into_double).collect::<Result<Vec<_>>>()?;
                Typed::call(&float::ELEMENTARY, doubles.into_iter().chain([Typed::constant(name)]))
            }
            _ => return Ok(None),
        }))
    }
}

/// `round`, `trunc`, `floor` or `ceil` of an integer or a decimal, to `digits` decimal places.
fn round(name: &str, value: Typed, digits: Typed) -> Result<Typed> {
    let kind = if value.ty.data.is_integer() { Kind::SentAsInteger } else { value.ty.kind };
    let value = value.into_decimal()?;
    let (whole, _) = value.ty.digits().unwrap_or_default();
    let ty = match digits.literal_integer() {
        Some(scale) => Type::checked_decimal(whole + 1, scale.clamp(0, MAX_DIGITS.into()) as u8),
        None => NUMERIC.into(),
    };
    Ok(Typed::call(&ROUND, [value, digits, Typed::constant(name), Typed::null(&ty)]).with(kind))
}

/// As in PostgreSQL, the bucket is exact if there is a `numeric` and no float among the `numbers`.
fn width_bucket(numbers: [Typed; 3], count: Typed) -> Result<Typed> {
    let doubles = numbers.iter().cloned().map(Typed::into_double).collect::<Result<Vec<_>>>()?;
    let rounded = Typed::call(&float::WIDTH_BUCKET, doubles.into_iter().chain([count.clone()]));
    if numbers.iter().any(|it| it.ty.data.is_floating()) || !numbers.iter().any(|it| it.ty.data.is_decimal()) {
        return Ok(rounded);
    }
    let [value, from, to] = numbers;
    let (distance, width) = (apply(Operator::Minus, value, from.clone())?, apply(Operator::Minus, to, from)?);
    let before = whole_quotient(apply(Operator::Multiply, distance, count.clone())?, width)?;
    let exact = apply(Operator::Plus, before.to(&Type::BIGINT)?, Typed::constant(1_i64))?;
    let is_within = rounded.expr.clone().gt(lit(0_i64)).and(rounded.expr.clone().lt_eq(count.expr));
    case_when(vec![is_within], vec![exact, rounded])
}
