//! Walks OTLP's messages in place, in either of their encodings.
//!
//! Generated types would build the whole request first. That takes up to a hundred times a body's size, before any
//! limit could act, and one bad record would fail all.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::encoding::{WireType, decode_key, decode_varint};

use crate::decode::json::{for_each_element, for_each_member, unquote};
use crate::decode::quoted;

pub type Outcome<T = ()> = Result<T, String>;

/// One value of a field: of protobuf, by its wire type, or of JSON.
#[derive(Debug, Clone, Copy)]
pub enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Json(&'a str),
}

/// A message or a text that was not sent.
pub const ABSENT: Field<'static> = Field::Bytes(&[]);

fn malformed(fault: impl std::fmt::Display) -> String {
    format!("the protobuf is malformed: {fault}")
}

fn take<'a>(rest: &mut &'a [u8], length: u64) -> Outcome<&'a [u8]> {
    usize::try_from(length).ok().and_then(|length| rest.split_off(..length)).ok_or_else(|| malformed("it is cut short"))
}

fn fixed(bytes: &[u8]) -> Field<'static> {
    Field::Number(bytes.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
}

/// Whether `key` is `name`, or the same words in snake case.
fn is_spelling_of(key: &str, name: &str) -> bool {
    let letters = || key.bytes().filter(|byte| *byte != b'_').map(|byte| byte.to_ascii_lowercase());
    key == name || letters().eq(name.bytes().map(|byte| byte.to_ascii_lowercase()))
}

impl<'a> Field<'a> {
    /// Visits each value of a message's fields. `names` lists them in the order of their numbers, from 1. As OTLP
    /// demands, other fields are skipped.
    pub fn walk(self, names: &[&'static str], mut visit: impl FnMut(&'static str, Self) -> Outcome) -> Outcome {
        let mut rest = match self {
            Self::Bytes(bytes) => bytes,
            Self::Number(_) => return Err(self.is_not("a message")),
            Self::Json(json) => {
                return for_each_member(json, |key, value| match names.iter().find(|name| is_spelling_of(key, name)) {
                    Some(name) if value.starts_with('[') => for_each_element(value, |it| visit(name, Self::Json(it))),
                    Some(name) if value != "null" => visit(name, Self::Json(value)),
                    _ => Ok(()),
                });
            }
        };
        while !rest.is_empty() {
            let (number, wire_type) = decode_key(&mut rest).map_err(malformed)?;
            let value = match wire_type {
                WireType::Varint => Self::Number(decode_varint(&mut rest).map_err(malformed)?),
                WireType::SixtyFourBit => fixed(take(&mut rest, 8)?),
                WireType::ThirtyTwoBit => fixed(take(&mut rest, 4)?),
                WireType::LengthDelimited => {
                    let length = decode_varint(&mut rest).map_err(malformed)?;
                    Self::Bytes(take(&mut rest, length)?)
                }
                WireType::StartGroup | WireType::EndGroup => return Err(malformed("it has a group")),
            };
            if let Some(name) = names.get(number as usize - 1) {
                visit(name, value)?;
            }
        }
        Ok(())
    }

    /// The last value of each of a message's fields.
    pub fn last_values<const N: usize>(self, names: &[&'static str; N]) -> Outcome<[Option<Self>; N]> {
        let mut values = [None; N];
        self.walk(names, |name, value| {
            names.iter().zip(&mut values).filter(|(it, _)| **it == name).for_each(|(_, slot)| *slot = Some(value));
            Ok(())
        })?;
        Ok(values)
    }

    pub fn text(self) -> Outcome<Cow<'a, str>> {
        match self {
            Self::Bytes(bytes) => str::from_utf8(bytes).map(Cow::from).map_err(|_| "a string is not UTF-8".into()),
            Self::Json(json) if !json.starts_with(['{', '[']) => unquote(json),
            _ => Err(self.is_not("a string")),
        }
    }

    /// A negative number comes as its two's complement.
    pub fn integer(self) -> Outcome<u64> {
        let parse = |text: &str| text.parse().ok().or_else(|| text.parse().ok().map(i64::cast_unsigned));
        match self {
            Self::Number(number) => Some(number),
            Self::Json("true") => Some(1),
            Self::Json("false") => Some(0),
            Self::Json(json) => parse(json.trim_matches('"').trim_end_matches(".0")),
            Self::Bytes(_) => None,
        }
        .ok_or_else(|| self.is_not("a whole number"))
    }

    pub fn float(self) -> Outcome<f64> {
        match self {
            Self::Number(bits) => Some(f64::from_bits(bits)),
            Self::Json(json) => json.trim_matches('"').parse().ok(),
            Self::Bytes(_) => None,
        }
        .ok_or_else(|| self.is_not("a number"))
    }

    /// A trace's or a span's id in hex. `None` if it is empty or all zeros, which OTLP uses for none.
    pub fn id(self) -> Outcome<Option<String>> {
        let id = match self {
            Self::Bytes(bytes) => hex::encode(bytes),
            _ => hex::encode(hex::decode(&*self.text()?).map_err(|_| self.is_not("an id in hex"))?),
        };
        Ok(id.bytes().any(|digit| digit != b'0').then_some(id))
    }

    /// The value as JSON, with bytes in base64.
    pub fn raw(self) -> Cow<'a, str> {
        match self {
            Self::Number(number) => number.to_string().into(),
            Self::Bytes(bytes) => format!("\"{}\"", STANDARD.encode(bytes)).into(),
            Self::Json(json) => json.into(),
        }
    }

    fn is_not(self, expected: &str) -> String {
        format!("{} is not {expected}", quoted(self.raw().trim_matches('"')))
    }
}
