//! Parses numbers and booleans from text. The caller is always told if a number overflows, or if an integer or a
//! decimal would have to be rounded.

use super::quoted;

/// Why text is not a number of the wanted kind.
#[derive(Debug, PartialEq)]
pub enum Fault {
    NotANumber,
    TooLarge,
    /// The number has more decimal places than the scale keeps. Holds the value rounded towards negative infinity.
    Inexact(i128),
}

/// Parses a decimal number, and returns `number * 10^scale`.
pub fn scaled(text: &str, scale: i32) -> Result<i128, Fault> {
    if scale == 0
        && let Ok(integer) = text.parse::<i64>()
    {
        return Ok(integer.into());
    }
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i32>().map_err(|_| Fault::NotANumber)?),
        None => (text, 0),
    };
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut digits = whole.bytes().chain(fraction.bytes());
    if whole.len() + fraction.len() == 0 || !digits.clone().all(|digit| digit.is_ascii_digit()) {
        return Err(Fault::NotANumber);
    }
    // Cap the rounds of the loop below, so that a huge exponent cannot keep it running for long. Once the digits run
    // out, each round appends a zero. After 40 zeros the value has either overflowed `i128` or is 0, so more rounds
    // would change nothing.
    let most_places = (whole.len() + fraction.len()) as i64 + 40;
    let mut value: i128 = 0;
    for _ in 0..(whole.len() as i64 + i64::from(exponent) + i64::from(scale)).min(most_places) {
        let digit = digits.next().map_or(0, |digit| digit - b'0');
        value = value.checked_mul(10).and_then(|value| value.checked_add(digit.into())).ok_or(Fault::TooLarge)?;
    }
    match (mantissa.starts_with('-'), digits.all(|digit| digit == b'0')) {
        (false, true) => Ok(value),
        (true, true) => Ok(-value),
        (false, false) => Err(Fault::Inexact(value)),
        (true, false) => Err(Fault::Inexact(-value - 1)),
    }
}

pub fn not_a_number(text: &str) -> String {
    let is_grouped = text.contains([',', '\'', ' ', '\u{a0}']) && text.contains(|digit: char| digit.is_ascii_digit());
    let advice =
        if is_grouped { "; write it with '.' before the decimals and without thousands separators" } else { "" };
    format!("{} is not a number{advice}", quoted(text))
}

/// Parses a float. For a `float32` column, `parse` must parse straight to `f32`: rounding to `f64` first can give a
/// different value.
pub fn float(text: &str, parse: fn(&str) -> Option<f64>) -> Result<f64, String> {
    match parse(text) {
        None => Err(not_a_number(text)),
        // Give every NaN the same bits. Sorting compares bits, and would put a NaN whose sign bit is set before all
        // numbers.
        Some(value) if value.is_nan() => Ok(f64::NAN),
        Some(value) if value.is_infinite() && text.contains(|digit: char| digit.is_ascii_digit()) => {
            Err(format!("{} is too large for the column's type", quoted(text)))
        }
        Some(value) => Ok(value),
    }
}

fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub fn boolean(text: &str) -> Result<bool, String> {
    let is_true = is_one_of(text, &["true", "t", "yes", "y", "1"]);
    match is_true || is_one_of(text, &["false", "f", "no", "n", "0"]) {
        true => Ok(is_true),
        false => Err(format!("{} is not true or false", quoted(text))),
    }
}

/// Whether `text` is a common spelling of a missing value. Do not apply this to string or bytes columns, where text
/// such as `NA` could be real data.
pub fn means_null(text: &str) -> bool {
    text.len() <= 4 && is_one_of(text, &["", "NA", "N/A", "#N/A", "NULL", "None", "\\N"])
}
