//! Parses a numeric literal and picks its type.

use bigdecimal::BigDecimal;
use datafusion::common::ScalarValue;
use datafusion::error::Result;

use super::types::{Kind, Type, Typed};
use crate::functions::decimal::{Decimal, MAX_DIGITS};
use crate::functions::invalid;

/// A decimal with up to this many significant digits survives a round trip through `f64`.
const FLOAT_DIGITS: i32 = f64::DIGITS as i32;

/// The literal as a `bigint` if it fits one, else as a `numeric` if it fits one, else as a float.
pub fn number(text: &str) -> Result<Typed> {
    let digits = text.replace('_', "").to_ascii_lowercase();
    let in_radix = |(prefix, radix)| {
        digits.contains(prefix).then(|| i64::from_str_radix(&digits.replace(prefix, ""), radix).ok())?
    };
    if let Some(integer) =
        digits.parse::<i64>().ok().or_else(|| [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find_map(in_radix))
    {
        let ty = Type { is_widened: i32::try_from(integer).is_ok(), ..Type::BIGINT };
        return Ok(Typed { ty, ..Typed::constant(integer) });
    }
    let float: f64 = digits.parse().map_err(|_| invalid(text, "number"))?;
    let is_whole = |exact: &BigDecimal| exact.fractional_digit_count() <= MAX_DIGITS.into();
    let Some(decimal) = digits.parse::<Decimal>().ok().filter(|_| digits.parse().is_ok_and(|exact| is_whole(&exact)))
    else {
        return Typed::constant(digits).with(Kind::Unknown).to(&Type::DOUBLE);
    };
    let (scale, is_kept) = (
        decimal.scale,
        decimal.trimmed().digits() <= FLOAT_DIGITS || digits.contains('e') || float.to_string() == digits,
    );
    let ty = Type::decimal((decimal.digits() - scale).max(0) as u8, scale as u8);
    let value = ScalarValue::try_from_array(&Decimal::array(vec![Some(decimal.fit(&ty.data)?)], &ty.data), 0)?;
    Ok(Typed::constant(value).with(if is_kept { Kind::SentAsFloat } else { Kind::Plain }))
}
