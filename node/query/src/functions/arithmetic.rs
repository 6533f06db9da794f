//! Arithmetic on integers and decimals, in which overflow is an error.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Datum};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type};
use arrow::error::ArrowError;
use datafusion::error::Result;

use super::decimal::{Decimal, MAX_DIGITS, Rounding, out_of_range};
use super::{Arguments, Function, both, last};
use crate::failure::integer_out_of_range;

pub const ALL: &[&Function] =
    &[&ADD, &SUBTRACT, &MULTIPLY, &DIVIDE, &DIVIDE_BY_CONSTANT, &REMAINDER, &WHOLE_QUOTIENT, &ROUND];

// `ADD`, `SUBTRACT`, `MULTIPLY`, `DIVIDE` and `REMAINDER` take either two integers of the same type, or two decimals
// and a NULL of the result type.
pub const ADD: Function = Function::new("add", last, |call| apply(call, numeric::add, Decimal::plus));
pub const SUBTRACT: Function = Function::new("subtract", last, |call| apply(call, numeric::sub, Decimal::minus));
pub const MULTIPLY: Function = Function::new("multiply", last, |call| apply(call, numeric::mul, Decimal::times));
pub const DIVIDE: Function = Function::new("divide", last, |call| apply(call, numeric::div, Decimal::divided_by));
/// Divides a decimal by a constant. Takes the decimal, the divisor, the divisor's exact reciprocal, and a NULL of the
/// result type, which is the type of `decimal * reciprocal`.
///
/// Multiplying by the reciprocal is far faster than dividing, so it is tried first. But the product keeps every digit,
/// whereas PostgreSQL rounds a large quotient. So if any product in the batch is large, the whole batch is divided
/// instead.
pub const DIVIDE_BY_CONSTANT: Function = Function::new("divide_by_constant", last, |call| {
    let values = vec![call.values[0].clone(), call.values[2].clone(), call.values[3].clone()];
    let factors = Arguments { values, rows: call.rows, returns: call.returns.clone() };
    let is_unrounded = |products: &ArrayRef| {
        products.as_primitive_opt::<Decimal128Type>().is_some_and(|products| {
            let digits = Decimal::unrounded_quotient_digits(products.scale().into());
            products.iter().flatten().all(|product| product.unsigned_abs() < 10_u128.pow(digits))
        })
    };
    let products = apply(&factors, numeric::mul, Decimal::times).ok().filter(is_unrounded);
    products.map_or_else(|| by_row(call, Decimal::divided_by), Ok)
});
pub const REMAINDER: Function = Function::new("remainder", last, |call| match call.returns.is_integer() {
    true => apply(call, numeric::rem, Decimal::remainder),
    false => by_row(call, Decimal::remainder),
});
pub const WHOLE_QUOTIENT: Function =
    Function::new("whole_quotient", last, |call| by_row(call, Decimal::whole_quotient));

/// Rounds a decimal. Takes the decimal, the number of decimal places, the mode (`round`, `trunc`, `floor` or `ceil`),
/// and a NULL of the result type.
pub const ROUND: Function = Function::new("round_decimal", last, |call| {
    let rounding = match call.option(2) {
        "round" => Rounding::HalfAwayFromZero,
        "trunc" => Rounding::TowardZero,
        "floor" => Rounding::Floor,
        _ => Rounding::Ceiling,
    };
    let values = both(Decimal::read(&call.array(0)?).into_iter(), call.integers(1));
    let round = |value: Decimal, digits: i64| value.round(digits.clamp(-100, value.scale.into()) as i32, rounding);
    collect(call, values.map(|row| row.map(|(value, digits)| round(value, digits))))
});

type Kernel = fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>;

/// Uses Arrow's `kernel` for integers, and for decimals that stay within 128 bits. For wider decimals, applies
/// `operation` row by row.
fn apply(call: &Arguments, kernel: Kernel, operation: fn(Decimal, Decimal) -> Result<Decimal>) -> Result<ArrayRef> {
    if call.values.iter().any(|values| matches!(values.data_type(), DataType::Decimal256(..))) {
        return by_row(call, operation);
    }
    let results = match kernel(&*call.datum(0), &*call.datum(1)) {
        Ok(results) => results,
        Err(ArrowError::DivideByZero) => return super::division_by_zero(),
        Err(_) if call.returns.is_integer() => return Err(integer_out_of_range()),
        Err(_) => return by_row(call, operation),
    };
    let Some(decimals) = results.as_primitive_opt::<Decimal128Type>() else { return Ok(results) };
    if decimals.precision() == MAX_DIGITS {
        decimals.validate_decimal_precision(MAX_DIGITS).map_err(|_| out_of_range())?;
    }
    Ok(Arc::new(decimals.clone().with_data_type(call.returns.clone())))
}

fn by_row(call: &Arguments, operation: fn(Decimal, Decimal) -> Result<Decimal>) -> Result<ArrayRef> {
    let operand = |position: usize| Decimal::read(&call.values[position]).into_iter().cycle().take(call.rows);
    collect(call, both(operand(0), operand(1)).map(|row| row.map(|(left, right)| operation(left, right))))
}

fn collect(call: &Arguments, results: impl Iterator<Item = Option<Result<Decimal>>>) -> Result<ArrayRef> {
    let fitted = results.map(|result| result.map(|value| value?.fit(&call.returns)).transpose());
    Ok(Decimal::array(fitted.collect::<Result<_>>()?, &call.returns))
}
