//! Column types: parsing, printing, and which types widen to which.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const MAX_NESTING: usize = 16;
const MAX_DECIMAL_DIGITS: u8 = 38;

/// The type of a column, a list's elements or a struct's field.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum ColumnType {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Float32,
    Float64,
    Decimal { precision: u8, scale: u8 },
    String,
    Bytes,
    Date,
    Time,
    Timestamp,
    Uuid,
    Json,
    List(Box<ColumnType>),
    Struct(Vec<(String, ColumnType)>),
}

const SIMPLE_TYPES: [(&str, ColumnType); 18] = [
    ("bool", ColumnType::Bool),
    ("int8", ColumnType::Int8),
    ("int16", ColumnType::Int16),
    ("int32", ColumnType::Int32),
    ("int64", ColumnType::Int64),
    ("uint8", ColumnType::UInt8),
    ("uint16", ColumnType::UInt16),
    ("uint32", ColumnType::UInt32),
    ("uint64", ColumnType::UInt64),
    ("float32", ColumnType::Float32),
    ("float64", ColumnType::Float64),
    ("string", ColumnType::String),
    ("bytes", ColumnType::Bytes),
    ("date", ColumnType::Date),
    ("time", ColumnType::Time),
    ("timestamp", ColumnType::Timestamp),
    ("uuid", ColumnType::Uuid),
    ("json", ColumnType::Json),
];

impl ColumnType {
    /// The names of the types that take no arguments.
    pub fn simple_names() -> impl Iterator<Item = &'static str> {
        SIMPLE_TYPES.into_iter().map(|(name, _)| name)
    }

    /// The smallest and largest value of an integer type.
    pub fn integer_range(&self) -> Option<(i128, i128)> {
        Some(match self {
            Self::Int8 => (i8::MIN.into(), i8::MAX.into()),
            Self::Int16 => (i16::MIN.into(), i16::MAX.into()),
            Self::Int32 => (i32::MIN.into(), i32::MAX.into()),
            Self::Int64 => (i64::MIN.into(), i64::MAX.into()),
            Self::UInt8 => (0, u8::MAX.into()),
            Self::UInt16 => (0, u16::MAX.into()),
            Self::UInt32 => (0, u32::MAX.into()),
            Self::UInt64 => (0, u64::MAX.into()),
            _ => return None,
        })
    }

    /// Whether `wider` holds every value of this type exactly. A struct may gain fields.
    pub fn widens_to(&self, wider: &Self) -> bool {
        if let Some((min, max)) = self.integer_range() {
            return match wider {
                Self::Float32 => max < 1 << 24,
                Self::Float64 => max < 1 << 53,
                Self::Decimal { precision, scale } => max < 10_i128.pow(u32::from(precision - scale)),
                _ => wider.integer_range().is_some_and(|(low, high)| low <= min && max <= high),
            };
        }
        match (self, wider) {
            (Self::Float32, Self::Float64) => true,
            (Self::Decimal { precision, scale }, Self::Decimal { precision: new_precision, scale: new_scale }) => {
                new_scale >= scale && new_precision - new_scale >= precision - scale
            }
            (Self::List(old), Self::List(new)) => old.widens_to(new),
            (Self::Struct(old), Self::Struct(new)) => {
                let mut later = new.iter();
                old.iter().all(|old| later.find(|new| new.0 == old.0).is_some_and(|new| old.1.widens_to(&new.1)))
            }
            _ => self == wider,
        }
    }

    /// Whether values have an order that statistics and `clusterBy` can use.
    pub fn is_ordered(&self) -> bool {
        !matches!(self, Self::Json | Self::List(_) | Self::Struct(_))
    }

    /// The scalar types inside this type, depth first. Each is stored as one Parquet leaf column.
    pub fn leaves(&self) -> Vec<&Self> {
        match self {
            Self::List(element) => element.leaves(),
            Self::Struct(fields) => fields.iter().flat_map(|(_, field)| field.leaves()).collect(),
            leaf => vec![leaf],
        }
    }

    /// Whether this is a list or a struct.
    pub fn is_nested(&self) -> bool {
        matches!(self, Self::List(_) | Self::Struct(_))
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(formatter, "decimal({precision},{scale})"),
            Self::List(element) => write!(formatter, "list<{element}>"),
            Self::Struct(fields) => {
                let field = |(name, field): &(String, Self)| match name.chars().all(is_word_character) {
                    true => format!("{name} {field}"),
                    false => format!("\"{}\" {field}", name.replace('"', "\"\"")),
                };
                write!(formatter, "struct<{}>", fields.iter().map(field).collect::<Vec<_>>().join(", "))
            }
            simple => {
                let entry = SIMPLE_TYPES.into_iter().find(|(_, candidate)| candidate == simple);
                formatter.write_str(entry.ok_or(fmt::Error)?.0)
            }
        }
    }
}

impl FromStr for ColumnType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser { rest: text };
        let parsed = parser.column_type(0).and_then(|parsed| match parser.rest.trim() {
            "" => Ok(parsed),
            rest => Err(format!("{rest:?} follows the type")),
        });
        parsed.map_err(|fault| format!("cannot read the type {text:.200}: {fault}"))
    }
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn column_type(&mut self, depth: usize) -> Result<ColumnType, String> {
        if depth > MAX_NESTING {
            return Err(format!("types nest at most {MAX_NESTING} deep"));
        }
        match self.word().to_ascii_lowercase().as_str() {
            "decimal" => self.decimal(),
            "list" => {
                self.expect('<')?;
                let element = self.column_type(depth + 1)?;
                self.expect('>')?;
                Ok(ColumnType::List(Box::new(element)))
            }
            "struct" => self.fields(depth),
            word => SIMPLE_TYPES.into_iter().find(|(name, _)| *name == word).map(|(_, found)| found).ok_or_else(|| {
                let names = SIMPLE_TYPES.map(|(name, _)| name).join(", ");
                format!("the types are {names}, decimal(p,s), list<T> and struct<name T, ...>")
            }),
        }
    }

    fn decimal(&mut self) -> Result<ColumnType, String> {
        self.expect('(')?;
        let precision = self.word().parse::<u8>();
        self.expect(',')?;
        let scale = self.word().parse::<u8>();
        self.expect(')')?;
        match (precision, scale) {
            (Ok(precision @ 1..=MAX_DECIMAL_DIGITS), Ok(scale)) if scale <= precision => {
                Ok(ColumnType::Decimal { precision, scale })
            }
            _ => Err(format!("decimal(p,s) needs p from 1 to {MAX_DECIMAL_DIGITS} and s from 0 to p")),
        }
    }

    fn fields(&mut self, depth: usize) -> Result<ColumnType, String> {
        self.expect('<')?;
        let (mut fields, mut names) = (Vec::new(), HashSet::new());
        loop {
            let name = self.field_name()?;
            if name.is_empty() || !names.insert(fold_case(&name)) {
                return Err("each field of a struct needs a name of its own".into());
            }
            fields.push((name, self.column_type(depth + 1)?));
            if !self.eat(',') {
                self.expect('>')?;
                return Ok(ColumnType::Struct(fields));
            }
        }
    }

    fn field_name(&mut self) -> Result<String, String> {
        if !self.eat('"') {
            return Ok(self.word().to_owned());
        }
        let mut name = String::new();
        loop {
            let (part, rest) = self.rest.split_once('"').ok_or("a quoted name is not closed")?;
            name.push_str(part);
            self.rest = rest.strip_prefix('"').unwrap_or(rest);
            if self.rest.len() == rest.len() {
                return Ok(name);
            }
            name.push('"');
        }
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(|character| !is_word_character(character)).unwrap_or(text.len()));
        self.rest = rest;
        word
    }

    fn eat(&mut self, symbol: char) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, symbol: char) -> Result<(), String> {
        self.eat(symbol).then_some(()).ok_or_else(|| format!("expected '{symbol}'"))
    }
}

impl TryFrom<String> for ColumnType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ColumnType> for String {
    fn from(column_type: ColumnType) -> Self {
        column_type.to_string()
    }
}

impl JsonSchema for ColumnType {
    fn schema_name() -> Cow<'static, str> {
        "ColumnType".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "examples": ["int64", "decimal(20,9)", "list<string>", "struct<x int32>"]})
    }
}

/// Normalizes a name for case-insensitive comparison.
pub fn fold_case(name: &str) -> String {
    name.to_lowercase()
}

#[cfg(test)]
mod tests;
