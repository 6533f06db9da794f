//! Parses and prints durations and sizes with units, such as `30s` and `64Ki`.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const PERIOD_UNITS: [(&str, u64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)];
const SIZE_UNITS: [(&str, u64); 9] = [
    ("Ti", 1 << 40),
    ("Gi", 1 << 30),
    ("Mi", 1 << 20),
    ("Ki", 1 << 10),
    ("T", 1_000_000_000_000),
    ("G", 1_000_000_000),
    ("M", 1_000_000),
    ("k", 1_000),
    ("", 1),
];
const MAX_PERIOD_MILLIS: u64 = 36_500 * 86_400_000;

/// A length of time, written as a whole number and one of `ms`, `s`, `m`, `h` and `d`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Period {
    millis: u64,
}

impl Period {
    pub const fn from_millis(millis: u64) -> Self {
        Self { millis }
    }

    pub fn millis(self) -> u64 {
        self.millis
    }

    pub fn duration(self) -> Duration {
        Duration::from_millis(self.millis)
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        scaled(text, &PERIOD_UNITS)
            .filter(|millis| *millis <= MAX_PERIOD_MILLIS)
            .map(Self::from_millis)
            .ok_or_else(|| format!("{text:?} is not a period of up to 100 years, such as 500ms, 30s, 5m, 12h or 7d"))
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Period {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |(_, size): &(&str, u64)| self.millis.is_multiple_of(*size) && self.millis >= *size;
        let (unit, size) = PERIOD_UNITS.into_iter().find(fits).unwrap_or(("s", 1_000));
        write!(formatter, "{}{unit}", self.millis / size)
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        period.to_string()
    }
}

impl JsonSchema for Period {
    fn schema_name() -> Cow<'static, str> {
        "Period".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^[0-9]+(ms|s|m|h|d)$"})
    }
}

/// A size in bytes, written as a number or as text that [`parse_bytes`] accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value", into = "String")]
pub struct Size(pub u64);

impl TryFrom<serde_json::Value> for Size {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        parse_bytes(&value.as_str().map_or_else(|| value.to_string(), str::to_owned)).map(Self)
    }
}

impl From<Size> for String {
    fn from(Size(bytes): Size) -> Self {
        let fits = |(_, size): &(&str, u64)| bytes.is_multiple_of(*size) && bytes >= *size;
        let (unit, size) = SIZE_UNITS.into_iter().find(fits).unwrap_or(("", 1));
        format!("{}{unit}", bytes / size)
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true, "pattern": "^[0-9]+(k|M|G|T|Ki|Mi|Gi|Ti)?$"})
    }
}

/// Parses a size in bytes, plain or with one of Kubernetes' suffixes.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    scaled(text, &SIZE_UNITS).ok_or_else(|| format!("{text:?} is not a size such as 4096, 64Ki, 32Mi or 1Gi"))
}

/// Parses a whole number followed by one of `units`, and multiplies it by that unit's size.
fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let (number, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let (_, size) = units.iter().find(|(name, _)| *name == unit)?;
    number.parse::<u64>().ok()?.checked_mul(*size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_print_in_their_largest_whole_unit() {
        for (written, printed) in [("120s", "2m"), ("90s", "90s"), ("48h", "2d"), ("0d", "0s"), ("1500ms", "1500ms")] {
            assert_eq!(written.parse::<Period>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn malformed_and_overflowing_amounts_are_refused() {
        for text in ["", "5", "1.5h", "-1s", "1w", "99999999999999999999d", "40000d"] {
            assert!(text.parse::<Period>().is_err(), "{text}");
        }
        assert_eq!(parse_bytes("32Mi"), Ok(32 << 20));
        assert!(parse_bytes("32MB").is_err() && parse_bytes("99999999999999Gi").is_err());
    }
}
