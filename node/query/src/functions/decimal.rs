//! Exact arithmetic on single decimal values, with PostgreSQL's rules for rounding and for the scale of a quotient.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Decimal256Array};
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, i256};
use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, RoundingMode};
use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};

/// The maximum number of digits on each side of the decimal point.
pub const MAX_DIGITS: u8 = 38;
/// The type of `numeric` without a precision. It can hold the values of every other exact type.
pub const NUMERIC: DataType = DataType::Decimal256(2 * MAX_DIGITS, MAX_DIGITS as i8);
/// The minimum number of significant digits in a quotient.
const QUOTIENT_DIGITS: i32 = 16;

/// `unscaled / 10^scale`, where `scale` is from 0 to [`MAX_DIGITS`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Decimal {
    pub unscaled: i256,
    pub scale: i32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rounding {
    HalfAwayFromZero,
    TowardZero,
    Floor,
    Ceiling,
}

pub fn out_of_range() -> DataFusionError {
    arrow::error::ArrowError::ArithmeticOverflow(String::new()).into()
}

fn power_of_ten(exponent: i32) -> Result<i256> {
    static POWERS: LazyLock<Vec<i256>> =
        LazyLock::new(|| std::iter::successors(Some(i256::ONE), |power| power.checked_mul(10.into())).collect());
    POWERS.get(exponent as usize).copied().ok_or_else(out_of_range)
}

fn big(value: i256) -> BigInt {
    BigInt::from_signed_bytes_le(&value.to_le_bytes())
}

fn from_big(value: &BigInt) -> Result<i256> {
    let mut bytes = value.to_signed_bytes_le();
    bytes.resize(bytes.len().max(32), if *value < BigInt::ZERO { 0xff } else { 0 });
    Ok(i256::from_le_bytes(bytes.try_into().map_err(|_| out_of_range())?))
}

/// `left * right / divisor`, without overflow in the intermediate product.
fn multiply_divide(left: i256, right: i256, divisor: i256, rounding: Rounding) -> Result<i256> {
    let product = left.checked_mul(right);
    let (quotient, remainder) = match (product, product.and_then(i256::to_i128).zip(divisor.to_i128())) {
        (_, Some((product, divisor))) if divisor > 0 => {
            (i256::from_i128(product / divisor), i256::from_i128(product % divisor))
        }
        (Some(product), _) => (product.wrapping_div(divisor), product.wrapping_rem(divisor)),
        (None, _) => {
            let (product, divisor) = (big(left) * big(right), big(divisor));
            (from_big(&(&product / &divisor))?, from_big(&(product % divisor))?)
        }
    };
    let is_negative = remainder.is_negative() != divisor.is_negative();
    let moves_away = remainder != i256::ZERO
        && match rounding {
            Rounding::HalfAwayFromZero => remainder.wrapping_abs() >= divisor.wrapping_abs() - remainder.wrapping_abs(),
            Rounding::TowardZero => false,
            Rounding::Floor => is_negative,
            Rounding::Ceiling => !is_negative,
        };
    let step = if is_negative { i256::MINUS_ONE } else { i256::ONE };
    if moves_away { quotient.checked_add(step).ok_or_else(out_of_range) } else { Ok(quotient) }
}

impl Decimal {
    pub fn new(unscaled: i128, scale: i32) -> Self {
        Self { unscaled: i256::from_i128(unscaled), scale }
    }

    /// Reads an array of decimals. Values of [`NUMERIC`] lose their trailing zeros, since that type pads every value to
    /// 38 places and does not record its original scale.
    pub fn read(values: &ArrayRef) -> Vec<Option<Self>> {
        if let Some(narrow) = values.as_primitive_opt::<Decimal128Type>() {
            return narrow.iter().map(|value| Some(Self::new(value?, narrow.scale().into()))).collect();
        }
        let wide = values.as_primitive::<Decimal256Type>();
        let values = wide.iter().map(|value| Some(Self { unscaled: value?, scale: wide.scale().into() }));
        values.map(|value| if wide.scale() == MAX_DIGITS as i8 { value.map(Self::trimmed) } else { value }).collect()
    }

    /// Rounds to the decimal type `target`, and returns the unscaled value. Fails if it exceeds the precision.
    pub fn fit(self, target: &DataType) -> Result<i256> {
        let (DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale)) = *target else {
            return exec_err!("{target} is not a decimal");
        };
        let unscaled = self.round(scale.into(), Rounding::HalfAwayFromZero)?.unscaled;
        (unscaled.wrapping_abs() < power_of_ten(precision.into())?).then_some(unscaled).ok_or_else(out_of_range)
    }

    /// Builds an array of type `target` from the results of [`Self::fit`].
    pub fn array(values: Vec<Option<i256>>, target: &DataType) -> ArrayRef {
        if let DataType::Decimal256(..) = target {
            return Arc::new(Decimal256Array::from(values).with_data_type(target.clone()));
        }
        let narrow = values.into_iter().map(|value| value.map(i256::as_i128));
        Arc::new(Decimal128Array::from_iter(narrow).with_data_type(target.clone()))
    }

    pub fn trimmed(mut self) -> Self {
        for zeros in [32, 16, 8, 4, 2, 1] {
            if let Ok(power) = power_of_ten(zeros)
                && self.scale >= zeros
                && self.unscaled.wrapping_rem(power) == i256::ZERO
            {
                self = Self { unscaled: self.unscaled.wrapping_div(power), scale: self.scale - zeros };
            }
        }
        self
    }

    /// How many digits `unscaled` has.
    pub fn digits(self) -> i32 {
        let magnitude = self.unscaled.wrapping_abs();
        match magnitude.to_i128() {
            Some(narrow) => narrow.checked_ilog10().map_or(1, |log| log as i32 + 1),
            None => (38..).find(|digits| !power_of_ten(*digits).is_ok_and(|power| power <= magnitude)).unwrap_or(77),
        }
    }

    /// Rounds or pads to `scale` decimal places. A negative `scale` rounds to tens, hundreds and so on.
    pub fn round(self, scale: i32, rounding: Rounding) -> Result<Self> {
        let scale = scale.clamp(-i32::from(MAX_DIGITS), MAX_DIGITS.into());
        let unscaled = match scale - self.scale {
            0 => self.unscaled,
            more @ 1.. => self.unscaled.checked_mul(power_of_ten(more)?).ok_or_else(out_of_range)?,
            fewer => multiply_divide(self.unscaled, i256::ONE, power_of_ten(-fewer)?, rounding)?,
        };
        if scale < 0 { Self { unscaled, scale }.round(0, rounding) } else { Ok(Self { unscaled, scale }) }
    }

    fn aligned(self, other: Self) -> Result<(i256, i256, i32)> {
        let scale = self.scale.max(other.scale);
        let at_scale = |value: Self| value.round(scale, Rounding::TowardZero).map(|value| value.unscaled);
        Ok((at_scale(self)?, at_scale(other)?, scale))
    }

    pub fn plus(self, other: Self) -> Result<Self> {
        let (left, right, scale) = self.aligned(other)?;
        Ok(Self { unscaled: left.checked_add(right).ok_or_else(out_of_range)?, scale })
    }

    pub fn minus(self, other: Self) -> Result<Self> {
        self.plus(Self { unscaled: other.unscaled.wrapping_neg(), ..other })
    }

    pub fn times(self, other: Self) -> Result<Self> {
        let scale = (self.scale + other.scale).min(MAX_DIGITS.into());
        let excess = power_of_ten(self.scale + other.scale - scale)?;
        Ok(Self {
            unscaled: multiply_divide(self.unscaled, other.unscaled, excess, Rounding::HalfAwayFromZero)?,
            scale,
        })
    }

    /// Writes the number in base 10,000, and returns the leading digit as `(power of 10,000, value)`. For example,
    /// 54321 gives `(1, 5)`. PostgreSQL stores a `numeric` in that base, and picks a quotient's scale from the leading
    /// digit of each operand.
    fn first_group(self) -> Result<(i32, i256)> {
        if self.unscaled == i256::ZERO {
            return Ok((0, i256::ZERO));
        }
        let weight = (self.digits() - 1 - self.scale).div_euclid(4);
        let (magnitude, shift) = (self.unscaled.wrapping_abs(), self.scale + 4 * weight);
        let power = power_of_ten(shift.abs())?;
        Ok((weight, if shift < 0 { magnitude.wrapping_mul(power) } else { magnitude.wrapping_div(power) }))
    }

    pub fn divided_by(self, divisor: Self) -> Result<Self> {
        divisor.check_divides()?;
        let ((weight, group), (divisor_weight, divisor_group)) = (self.first_group()?, divisor.first_group()?);
        let weight = weight - divisor_weight - i32::from(group <= divisor_group);
        let scale = (QUOTIENT_DIGITS - 4 * weight).max(self.scale).max(divisor.scale).min(MAX_DIGITS.into());
        let shift = power_of_ten(scale - self.scale + divisor.scale)?;
        Ok(Self {
            unscaled: multiply_divide(self.unscaled, shift, divisor.unscaled, Rounding::HalfAwayFromZero)?,
            scale,
        })
    }

    /// How many digits a quotient can have without being rounded by [`Self::divided_by`]. `scale` is the number of
    /// decimal places in the exact quotient. The count includes those places.
    pub fn unrounded_quotient_digits(scale: i32) -> u32 {
        (4 * ((QUOTIENT_DIGITS - scale).div_euclid(4) + 1) + scale).unsigned_abs()
    }

    pub fn whole_quotient(self, divisor: Self) -> Result<Self> {
        divisor.check_divides()?;
        let (left, right, _) = self.aligned(divisor)?;
        Ok(Self { unscaled: left.wrapping_div(right), scale: 0 })
    }

    pub fn remainder(self, divisor: Self) -> Result<Self> {
        divisor.check_divides()?;
        let (left, right, scale) = self.aligned(divisor)?;
        Ok(Self { unscaled: left.wrapping_rem(right), scale })
    }

    fn check_divides(self) -> Result<()> {
        if self.unscaled == i256::ZERO { super::division_by_zero() } else { Ok(()) }
    }

    /// The nearest float.
    pub fn to_f64(self) -> f64 {
        match self.unscaled.to_i128() {
            // Here `unscaled` and `10^scale` both convert to floats exactly. Only the division rounds, so it gives the
            // nearest float.
            Some(small) if small.unsigned_abs() < 1 << 53 && self.scale <= 22 => {
                small as i64 as f64 / 10_i128.pow(self.scale as u32) as f64
            }
            _ => self.to_string().parse().unwrap_or(f64::NAN),
        }
    }

    pub fn from_big(value: &BigDecimal) -> Result<Self> {
        let (most, whole_digits) = (i64::from(MAX_DIGITS), value.order_of_magnitude().saturating_add(1));
        if whole_digits > most {
            return Err(out_of_range());
        }
        if whole_digits < -most {
            return Ok(Self::new(0, MAX_DIGITS.into()));
        }
        let scale = value.fractional_digit_count().clamp(0, most);
        let (unscaled, _) = value.with_scale_round(scale, RoundingMode::HalfUp).into_bigint_and_scale();
        Ok(Self { unscaled: from_big(&unscaled)?, scale: scale as i32 })
    }
}

impl FromStr for Decimal {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        // Limit the length, since parsing takes quadratic time.
        let value = Some(text.trim()).filter(|text| text.len() <= 1_000).and_then(|text| text.parse().ok());
        Self::from_big(&value.ok_or_else(|| super::invalid(text, "numeric"))?)
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = self.scale as usize;
        let digits = format!("{:0>width$}", self.unscaled.wrapping_abs().to_string(), width = scale + 1);
        let (whole, fraction) = digits.split_at(digits.len() - scale);
        let (sign, point) = (if self.unscaled.is_negative() { "-" } else { "" }, if scale > 0 { "." } else { "" });
        write!(formatter, "{sign}{whole}{point}{fraction}")
    }
}
