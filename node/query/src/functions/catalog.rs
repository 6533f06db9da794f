//! The functions that clients call on names and on the tables of `pg_catalog`.

use std::collections::HashMap;

use arrow::array::{AsArray, StringArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::exec_err;
use datafusion::error::Result;
use eddyline_formats::postgres::PgType;

use super::{Function, invalid, list, map, text};

pub const ALL: &[&Function] = &[&FORMAT_TYPE, &LOOKUP, &PARSE_IDENT, &QUOTE, &SIZE_PRETTY];

/// The words that PostgreSQL does not take as a name everywhere.
pub const KEYWORDS: &str = "all analyse analyze and any array as asc asymmetric authorization between bigint binary \
    bit boolean both case cast char character check coalesce collate collation column concurrently constraint create \
    cross current_catalog current_date current_role current_schema current_time current_timestamp current_user dec \
    decimal default deferrable desc distinct do else end except exists extract false fetch float for foreign freeze \
    from full grant greatest group grouping having ilike in initially inner inout int integer intersect interval into \
    is isnull join json lateral leading least left like limit localtime localtimestamp national natural nchar none \
    normalize not notnull null nullif numeric offset on only or order out outer overlaps overlay placing position \
    precision primary real references returning right row select session_user setof similar smallint some substring \
    symmetric system_user table tablesample then time timestamp to trailing treat trim true union unique user using \
    values varchar variadic verbose when where window with";

pub fn quote_identifier(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        && !KEYWORDS.split(' ').any(|keyword| keyword == name);
    if is_plain { name.to_owned() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

pub fn quote_literal(text: &str) -> String {
    let escaped = text.replace('\'', "''");
    if text.contains('\\') { format!("E'{}'", escaped.replace('\\', "\\\\")) } else { format!("'{escaped}'") }
}

/// Takes a text, and `ident` or `literal`.
pub const QUOTE: Function = Function::new("quote_as", text, |call| {
    let quote = if call.option(1) == "ident" { quote_identifier } else { quote_literal };
    map::<StringArray, _, _>(call.texts(0), |text| Ok(Some(quote(text))))
});

pub const PARSE_IDENT: Function = Function::new(
    "name_parts",
    |_| list::list_of(DataType::Utf8),
    |call| {
        let parts = |name| Result::<_>::Ok(name_parts(name)?.into_iter().map(Some).collect());
        Ok(list::of_texts(call.texts(0).map(|name| name.map(parts).transpose()).collect::<Result<_>>()?))
    },
);

/// Splits `a."B"` at its dots. A part without quotes is put in lower case.
pub fn name_parts(name: &str) -> Result<Vec<String>> {
    let (mut parts, mut chars) = (Vec::new(), name.chars().peekable());
    loop {
        while chars.next_if(char::is_ascii_whitespace).is_some() {}
        let mut part = String::new();
        if chars.next_if_eq(&'"').is_some() {
            loop {
                match chars.next().ok_or_else(|| invalid(name, "identifier"))? {
                    '"' if chars.next_if_eq(&'"').is_none() => break,
                    char => part.push(char),
                }
            }
        } else if chars.peek().is_some_and(|first| !first.is_ascii_digit() && *first != '$') {
            let is_part = |char: &char| char.is_alphanumeric() || "_$".contains(*char) || !char.is_ascii();
            part.extend(std::iter::from_fn(|| chars.next_if(is_part)).map(|char| char.to_ascii_lowercase()));
        }
        let is_empty = part.is_empty();
        parts.push(part);
        match chars.find(|char| !char.is_ascii_whitespace()) {
            None if !is_empty => return Ok(parts),
            Some('.') if !is_empty => {}
            _ => return Err(invalid(name, "identifier")),
        }
    }
}

/// Takes a type's number and its modifier.
pub const FORMAT_TYPE: Function = Function::new("type_name", text, |call| {
    let types = call.integers(0).zip(call.integers(1)).map(|(oid, modifier)| Some((oid?, modifier.unwrap_or(-1))));
    map::<StringArray, _, _>(types, |(oid, modifier)| {
        let known = u32::try_from(oid).ok().and_then(PgType::of_oid);
        Ok(Some(known.map_or("???".to_owned(), |ty| PgType { modifier: modifier as i32, ..ty }.to_string())))
    })
});

/// Takes a key, a constant list of keys, and a constant list of their values. Gives the key's value, or else NULL.
pub const LOOKUP: Function = Function::new(
    "look_up",
    |arguments| list::element_type(&arguments[2..]),
    |call| {
        let [keys, values] = [1, 2].map(|position| call.values[position].as_list::<i32>().value(0));
        let converter = RowConverter::new(vec![SortField::new(keys.data_type().clone())])?;
        let (keys, wanted) = (converter.convert_columns(&[keys])?, converter.convert_columns(&[call.array(0)?])?);
        let positions: HashMap<_, _> = keys.iter().zip(0..).collect();
        Ok(take(&values, &UInt32Array::from_iter(wanted.iter().map(|key| positions.get(&key).copied())), None)?)
    },
);

pub const SIZE_PRETTY: Function = Function::new("size_text", text, |call| {
    map::<StringArray, _, _>(call.integers(0), |bytes| {
        for (power, unit) in (0..).zip(["bytes", "kB", "MB", "GB", "TB", "PB"]) {
            let rounded = (bytes.unsigned_abs() + (1 << (10 * power)) / 2) >> (10 * power);
            if rounded < 10_240 {
                return Ok(Some(format!("{}{rounded} {unit}", if bytes < 0 { "-" } else { "" })));
            }
        }
        exec_err!("{bytes} bytes have no unit")
    })
});
