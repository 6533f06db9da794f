//! A parsed JSON value with `jsonb` semantics: numbers are exact, and object keys are sorted and unique.

use std::fmt;

use bigdecimal::BigDecimal;
use bigdecimal::num_bigint::Sign;
use datafusion::common::exec_err;
use datafusion::error::Result;
use jiter::{Jiter, Peek};

use crate::functions::invalid;

/// Limits nesting, since parsing, printing and dropping a value are recursive.
const MAX_DEPTH: usize = 200;
/// A number is printed in scientific notation if it has more than this many decimal places, or if its exponent would
/// add more than this many zeros.
const MAX_ZEROS: u64 = 400;

#[derive(Debug, PartialEq)]
pub enum Json {
    Null,
    String(String),
    Number(BigDecimal),
    Bool(bool),
    Array(Vec<Json>),
    /// Sorted by the key's length, and then by its bytes.
    Object(Vec<(String, Json)>),
}

impl Json {
    pub fn parse(text: &str) -> Result<Self> {
        let mut reader = Jiter::new(text.as_bytes());
        Self::read(&mut reader, 0).filter(|_| reader.finish().is_ok()).ok_or_else(|| invalid(text, "JSON value"))
    }

    fn read(reader: &mut Jiter<'_>, depth: usize) -> Option<Self> {
        Some(match reader.peek().ok().filter(|_| depth <= MAX_DEPTH)? {
            Peek::Null => reader.known_null().ok().map(|()| Self::Null)?,
            flag @ (Peek::True | Peek::False) => Self::Bool(reader.known_bool(flag).ok()?),
            Peek::String => Self::String(reader.known_str().ok()?.to_owned()),
            Peek::Array => {
                let (mut elements, mut next) = (Vec::new(), reader.known_array().ok()?);
                while next.is_some() {
                    elements.push(Self::read(reader, depth + 1)?);
                    next = reader.array_step().ok()?;
                }
                Self::Array(elements)
            }
            Peek::Object => {
                let (mut pairs, mut next) = (Vec::new(), reader.known_object().ok()?.map(str::to_owned));
                while let Some(key) = next {
                    pairs.push((key, Self::read(reader, depth + 1)?));
                    next = reader.next_key().ok()?.map(str::to_owned);
                }
                Self::object(pairs)
            }
            _ => Self::Number(str::from_utf8(reader.next_number_bytes().ok()?).ok()?.parse().ok()?),
        })
    }

    fn object(mut pairs: Vec<(String, Self)>) -> Self {
        pairs.sort_by(|(left, _), (right, _)| (left.len(), left).cmp(&(right.len(), right)));
        pairs.dedup_by(|(later, _), (earlier, _)| later == earlier);
        Self::Object(pairs)
    }

    fn is_scalar(&self) -> bool {
        !matches!(self, Self::Array(_) | Self::Object(_))
    }

    /// Encodes the value as bytes that sort in `jsonb` order: null, strings, numbers, booleans, arrays, objects. Arrays
    /// and objects sort by their size first.
    pub fn key(&self) -> Vec<u8> {
        // By a quirk of PostgreSQL, a top-level empty array sorts before everything else.
        let mut key = Vec::new();
        if matches!(self, Self::Array(elements) if elements.is_empty()) {
            key.push(0)
        } else {
            self.write_key(&mut key)
        }
        key
    }

    fn write_key(&self, key: &mut Vec<u8>) {
        // In the key, the byte 0 marks the end of a text. So that the text itself has no 0, each of its bytes is
        // increased by 1. That cannot overflow, since UTF-8 never has the byte 255.
        let write_text = |text: &str, key: &mut Vec<u8>| key.extend(text.bytes().map(|byte| byte + 1).chain([0]));
        let write_size =
            |tag: u8, size: usize, key: &mut Vec<u8>| key.extend([tag].into_iter().chain((size as u32).to_be_bytes()));
        match self {
            Self::Null => key.push(1),
            Self::String(text) => {
                key.push(2);
                write_text(text, key);
            }
            Self::Number(number) if number.sign() == Sign::NoSign => key.push(4),
            Self::Number(number) => {
                let (tag, flip) = if number.sign() == Sign::Minus { (3, 0xff) } else { (5, 0) };
                let (exponent, digits) =
                    (number.order_of_magnitude() ^ i64::MIN, number.as_bigint_and_scale().0.magnitude().to_string());
                let magnitude =
                    exponent.to_be_bytes().into_iter().chain(digits.trim_end_matches('0').bytes()).chain([0]);
                key.extend([tag].into_iter().chain(magnitude.map(|byte| byte ^ flip)));
            }
            Self::Bool(flag) => key.push(6 + u8::from(*flag)),
            Self::Array(elements) => {
                write_size(8, elements.len(), key);
                elements.iter().for_each(|element| element.write_key(key));
            }
            Self::Object(pairs) => {
                write_size(9, pairs.len(), key);
                for (name, value) in pairs {
                    write_text(name, key);
                    value.write_key(key);
                }
            }
        }
    }

    /// Whether this value contains `part`, as the operator `@>` defines it. As a special case, a top-level array
    /// contains each of its scalar elements, so `[1, 2]` contains `1`.
    pub fn contains(&self, part: &Self) -> bool {
        match self {
            Self::Array(elements) if part.is_scalar() => elements.contains(part),
            _ => self.includes(part),
        }
    }

    fn includes(&self, part: &Self) -> bool {
        match (self, part) {
            (Self::Object(pairs), Self::Object(wanted)) => {
                wanted.iter().all(|(key, part)| pairs.iter().any(|(name, value)| name == key && value.includes(part)))
            }
            (Self::Array(elements), Self::Array(wanted)) => {
                wanted.iter().all(|part| elements.iter().any(|element| element.includes(part)))
            }
            _ => self == part,
        }
    }

    /// `?`: whether `key` is a key of this object, a string element of this array, or this string itself.
    pub fn has_key(&self, key: &str) -> bool {
        let is_key = |value: &Self| matches!(value, Self::String(text) if text == key);
        match self {
            Self::Object(pairs) => pairs.iter().any(|(name, _)| name == key),
            Self::Array(elements) => elements.iter().any(is_key),
            scalar => is_key(scalar),
        }
    }

    pub fn concat(self, other: Self) -> Self {
        let elements = |value: Self| if let Self::Array(elements) = value { elements } else { vec![value] };
        match (self, other) {
            (Self::Object(left), Self::Object(right)) => Self::object(right.into_iter().chain(left).collect()),
            (left, right) => Self::Array(elements(left).into_iter().chain(elements(right)).collect()),
        }
    }

    pub fn remove_keys(&mut self, keys: &[&str]) -> Result<()> {
        match self {
            Self::Object(pairs) => pairs.retain(|(name, _)| !keys.contains(&name.as_str())),
            Self::Array(elements) => {
                elements.retain(|element| !matches!(element, Self::String(text) if keys.contains(&text.as_str())))
            }
            _ => return exec_err!("nothing can be deleted from a JSON scalar"),
        }
        Ok(())
    }

    pub fn remove_at(&mut self, index: i64) -> Result<()> {
        let Self::Array(elements) = self else { return exec_err!("only a JSON array has positions to delete") };
        if let Some(position) = position(elements, index) {
            elements.remove(position);
        }
        Ok(())
    }

    pub fn remove_path(&mut self, path: &[&str]) -> Result<()> {
        let index = |digits: &str| digits.trim_start().parse().map_err(|_| invalid(digits, "position in an array"));
        let inner = match (&mut *self, path) {
            (Self::Array(_), [last]) => return self.remove_at(index(last)?),
            (Self::Object(_), [_]) | (_, []) => return self.remove_keys(path),
            (Self::Array(elements), [next, ..]) => {
                position(elements, index(next)?).map(|position| &mut elements[position])
            }
            (Self::Object(pairs), [next, ..]) => {
                pairs.iter_mut().find(|(name, _)| name == next).map(|(_, value)| value)
            }
            _ => return self.remove_keys(path),
        };
        inner.filter(|inner| !inner.is_scalar()).map_or(Ok(()), |inner| inner.remove_path(&path[1..]))
    }

    /// One object with the members of all `objects`. A later member replaces an earlier one.
    pub fn merged(objects: Vec<Self>) -> Self {
        let members = |object| if let Self::Object(pairs) = object { pairs } else { Vec::new() };
        Self::object(objects.into_iter().rev().flat_map(members).collect())
    }

    /// If only the last step of `path` is missing, `adds` says whether to add `value` there.
    pub fn set_path(&mut self, path: &[&str], value: Self, adds: bool) -> Result<()> {
        if self.is_scalar() {
            return exec_err!("a JSON scalar has no path to set");
        }
        let Some((next, rest)) = path.split_first() else { return Ok(()) };
        let inner = match self {
            Self::Array(elements) => {
                let index: i64 = next.trim_start().parse().map_err(|_| invalid(next, "position in an array"))?;
                let Some(position) = position(elements, index) else {
                    let end = if index < 0 { 0 } else { elements.len() };
                    elements.splice(end..end, (adds && rest.is_empty()).then_some(value));
                    return Ok(());
                };
                &mut elements[position]
            }
            Self::Object(pairs) => {
                match pairs.binary_search_by_key(&(next.len(), *next), |(key, _)| (key.len(), key)) {
                    Ok(position) => &mut pairs[position].1,
                    Err(position) => {
                        pairs
                            .splice(position..position, (adds && rest.is_empty()).then(|| ((*next).to_owned(), value)));
                        return Ok(());
                    }
                }
            }
            _ => return Ok(()),
        };
        match rest {
            [] => *inner = value,
            _ if inner.is_scalar() => {}
            _ => inner.set_path(rest, value, adds)?,
        }
        Ok(())
    }

    /// Removes the members of objects whose value is `null`, at any depth.
    pub fn strip_nulls(&mut self) {
        match self {
            Self::Array(elements) => elements.iter_mut().for_each(Self::strip_nulls),
            Self::Object(pairs) => {
                pairs.retain(|(_, value)| *value != Self::Null);
                pairs.iter_mut().for_each(|(_, value)| value.strip_nulls());
            }
            _ => {}
        }
    }
}

fn position(elements: &[Json], index: i64) -> Option<usize> {
    let position = if index < 0 { index + elements.len() as i64 } else { index };
    usize::try_from(position).ok().filter(|position| *position < elements.len())
}

impl fmt::Display for Json {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| serde_json::Value::from(text);
        let comma = |position: usize| if position > 0 { ", " } else { "" };
        match self {
            Self::Null => formatter.write_str("null"),
            Self::String(text) => quoted(text).fmt(formatter),
            Self::Number(number) if number.fractional_digit_count().unsigned_abs() > MAX_ZEROS => {
                number.write_scientific_notation(formatter)
            }
            Self::Number(number) => {
                number.with_scale(number.fractional_digit_count().max(0)).write_plain_string(formatter)
            }
            Self::Bool(flag) => flag.fmt(formatter),
            Self::Array(elements) => {
                formatter.write_str("[")?;
                for (position, element) in elements.iter().enumerate() {
                    write!(formatter, "{}{element}", comma(position))?;
                }
                formatter.write_str("]")
            }
            Self::Object(pairs) => {
                formatter.write_str("{")?;
                for (position, (key, value)) in pairs.iter().enumerate() {
                    write!(formatter, "{}{}: {value}", comma(position), quoted(key))?;
                }
                formatter.write_str("}")
            }
        }
    }
}
