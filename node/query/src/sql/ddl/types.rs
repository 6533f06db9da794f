//! The types of columns in DDL, under PostgreSQL's names or those of a spec.

use eddyline_api::ColumnType;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use crate::sql::words::{Parsed, identifier, in_parentheses, quote_identifier, refuse, take_word, take_words};

const MAX_NESTING: usize = 16;

/// The first name of each type is the one that is shown. `int8` has eight bytes, as everywhere in SQL.
const NAMES: [(ColumnType, &[&str]); 18] = [
    (ColumnType::Bool, &["boolean", "bool"]),
    (ColumnType::Int8, &["tinyint"]),
    (ColumnType::Int16, &["smallint", "int2", "int16"]),
    (ColumnType::Int32, &["integer", "int", "int4", "int32"]),
    (ColumnType::Int64, &["bigint", "int8", "int64"]),
    (ColumnType::UInt8, &["uint8"]),
    (ColumnType::UInt16, &["uint16"]),
    (ColumnType::UInt32, &["uint32"]),
    (ColumnType::UInt64, &["uint64"]),
    (ColumnType::Float32, &["real", "float4", "float32"]),
    (ColumnType::Float64, &["double precision", "double", "float", "float8", "float64"]),
    (ColumnType::String, &["text", "varchar", "string"]),
    (ColumnType::Bytes, &["bytea", "bytes"]),
    (ColumnType::Date, &["date"]),
    (ColumnType::Timestamp, &["timestamptz", "timestamp"]),
    (ColumnType::Time, &["time"]),
    (ColumnType::Uuid, &["uuid"]),
    (ColumnType::Json, &["jsonb", "json"]),
];

pub fn text(column_type: &ColumnType) -> String {
    match column_type {
        ColumnType::Decimal { precision, scale } => format!("numeric({precision},{scale})"),
        ColumnType::List(element) => format!("{}[]", text(element)),
        ColumnType::Struct(fields) => {
            let fields = fields.iter().map(|(name, field)| format!("{} {}", quote_identifier(name), text(field)));
            format!("struct<{}>", Vec::from_iter(fields).join(", "))
        }
        scalar => NAMES.iter().find(|(known, _)| known == scalar).map_or("", |(_, names)| names[0]).to_owned(),
    }
}

pub fn parse(parser: &mut Parser<'_>) -> Parsed<ColumnType> {
    TypeParser { parser, is_closed: false }.any(0)
}

struct TypeParser<'p, 'a> {
    parser: &'p mut Parser<'a>,
    /// The last token was `>>`, and has closed the enclosing type too.
    is_closed: bool,
}

impl TypeParser<'_, '_> {
    fn any(&mut self, mut depth: usize) -> Parsed<ColumnType> {
        let too_deep = || refuse(format!("a type may nest at most {MAX_NESTING} deep"));
        let name = identifier(self.parser)?;
        let mut column_type = match name.as_str() {
            _ if depth > MAX_NESTING => return too_deep(),
            "list" | "struct" => self.nested(&name, depth + 1)?,
            _ => scalar(self.parser, name)?,
        };
        while !self.is_closed && self.parser.consume_token(&Token::LBracket) {
            self.parser.expect_token(&Token::RBracket)?;
            (column_type, depth) = (ColumnType::List(column_type.into()), depth + 1);
            if depth > MAX_NESTING {
                return too_deep();
            }
        }
        Ok(column_type)
    }

    fn nested(&mut self, name: &str, depth: usize) -> Parsed<ColumnType> {
        self.parser.expect_token(&Token::Lt)?;
        let mut fields = Vec::new();
        while name == "struct" && (fields.is_empty() || !self.is_closed && self.parser.consume_token(&Token::Comma)) {
            fields.push((identifier(self.parser)?, self.any(depth)?));
        }
        let nested =
            if name == "list" { ColumnType::List(self.any(depth)?.into()) } else { ColumnType::Struct(fields) };
        if !std::mem::take(&mut self.is_closed) {
            self.is_closed = depth > 1 && self.parser.consume_token(&Token::ShiftRight);
            if !self.is_closed {
                self.parser.expect_token(&Token::Gt)?;
            }
        }
        Ok(nested)
    }
}

fn scalar(parser: &mut Parser<'_>, mut name: String) -> Parsed<ColumnType> {
    take_word(parser, "precision");
    if name.starts_with("char") && take_word(parser, "varying") {
        "varchar".clone_into(&mut name);
    }
    let has_numbers = parser.peek_token_ref().token == Token::LParen;
    let numbers = if has_numbers { in_parentheses(parser, |parser| parser.parse_literal_uint())? } else { Vec::new() };
    if take_words(parser, &["with", "time", "zone"]) && name == "time" {
        return refuse("a column cannot have the type time with time zone; use time or timestamptz");
    }
    take_words(parser, &["without", "time", "zone"]);
    let named = NAMES.iter().find(|(_, names)| names.contains(&name.as_str()));
    match (name.as_str(), &numbers[..], named) {
        ("numeric" | "decimal", &[precision, ref scale @ ..], _) if scale.len() < 2 => {
            format!("decimal({precision},{})", scale.first().unwrap_or(&0)).parse().or_else(refuse)
        }
        ("numeric" | "decimal", ..) => refuse("a numeric column needs its digits, as in numeric(18,4)"),
        ("float", [1..=24], _) => Ok(ColumnType::Float32),
        (_, [], Some((known, _)))
        | ("float", [25..=53], Some((known, _)))
        | ("varchar", [_], Some((known, _)))
        | ("time" | "timestamp" | "timestamptz", [6], Some((known, _))) => Ok(known.clone()),
        (_, _, Some(_)) => refuse(format!("a column of the type {name} takes no such precision")),
        ("serial" | "bigserial" | "smallserial", ..) => {
            refuse("there are no sequences; use bigint, and give its values")
        }
        _ => {
            let known = Vec::from_iter(NAMES.iter().map(|(_, names)| names[0])).join(", ");
            refuse(format!("a column cannot have the type {name}; the types are {known}, numeric, arrays and structs"))
        }
    }
}
