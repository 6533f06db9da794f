//! Functions on text.

use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{Operator, lit};

use crate::analyzer::arithmetic::apply;
use crate::analyzer::construct::{case_when, coalesce};
use crate::analyzer::operator::concatenate;
use crate::analyzer::types::{Type, Typed};
use crate::analyzer::{Analyzer, unsupported};
use crate::functions::cast::Cast;
use crate::functions::catalog::{PARSE_IDENT, QUOTE};
use crate::functions::pattern::{MATCHED_PART, REGEX_PATTERN};
use crate::functions::text::{BASE64, OUTPUT_TEXT, SUBSTRING};

impl Analyzer<'_> {
    pub(super) fn on_texts(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let text = |position: usize| arguments[position].clone().into_text();
        let integer = |position: usize| arguments[position].clone().into_integer();
        let regex =
            |position: usize| text(position).map(|pattern| Typed::call(&REGEX_PATTERN, [pattern, Typed::constant("")]));
        let with = |position: usize, replacement: Typed| {
            let mut arguments = arguments.to_vec();
            arguments[position] = replacement;
            self.builtin(name, arguments)
        };
        Ok(Some(match (name, arguments.len()) {
            ("substr", 2) if arguments[1].ty.is_text() => Typed::call(&MATCHED_PART, [text(0)?, regex(1)?]),
            ("substr", 2) => Typed::call(&SUBSTRING, [text(0)?, integer(1)?]),
            ("substr", 3) => Typed::call(&SUBSTRING, [text(0)?, integer(1)?, integer(2)?]),
            ("overlay", 3 | 4) => {
                let length =
                    if arguments.len() == 4 { integer(3)? } else { self.builtin("character_length", vec![text(1)?])? };
                let before = apply(Operator::Minus, integer(2)?, Typed::constant(1_i64))?;
                let head = Typed::call(&SUBSTRING, [text(0)?, Typed::constant(1_i64), before]);
                let tail = Typed::call(&SUBSTRING, [text(0)?, apply(Operator::Plus, integer(2)?, length)?]);
                concatenate(concatenate(head, text(1)?)?, tail)?
            }
            ("concat" | "concat_ws", _) => {
                let to_text = |value: &Typed| match value.ty.innermost() == Type::BOOLEAN {
                    true => Ok(Typed::call(&OUTPUT_TEXT, [value.clone()])),
                    false => value.clone().cast(&Type::TEXT, Cast::Strict),
                };
                self.builtin(name, arguments.iter().map(to_text).collect::<Result<_>>()?)?
            }
            ("quote_ident" | "quote_literal", 1) => {
                let text = arguments[0].clone().cast(&Type::TEXT, Cast::Strict)?;
                Typed::call(&QUOTE, [text, Typed::constant(&name["quote_".len()..])])
            }
            ("parse_ident", 1) => Typed::call(&PARSE_IDENT, [text(0)?]),
            ("format", 1..) => self.format(&arguments[0], &arguments[1..])?,
            // Treat a negative length as 0, since DataFusion would panic.
            ("lpad" | "rpad", 2 | 3) => {
                with(1, case_when(vec![integer(1)?.expr.lt(lit(0_i64))], vec![Typed::constant(0_i64), integer(1)?])?)?
            }
            ("character_length", 1) if arguments[0].ty.data == DataType::Binary => {
                Typed::call(&crate::functions::text::BYTE_LENGTH, [arguments[0].clone()])
            }
            // A 32-bit integer prints as at most eight hex digits, even when it is negative.
            ("to_hex", 1) if is_narrow(&arguments[0]) => {
                with(0, Typed::new(integer(0)?.expr & lit(i64::from(u32::MAX)), Type::BIGINT))?
            }
            ("encode", 2) if is_base64(&arguments[1]) => {
                let is_text = arguments[0].ty.is_text() && !arguments[0].ty.is_untyped();
                let bytes = if is_text {
                    self.scalar("arrow_cast", vec![text(0)?, Typed::constant("Binary")])?
                } else {
                    arguments[0].clone()
                };
                Typed::call(&BASE64, [bytes.to(&DataType::Binary.into())?])
            }
            ("decode", 2) if arguments[0].ty.is_text() => {
                with(0, self.builtin("translate", vec![text(0)?, Typed::constant(" \t\r\n"), Typed::constant("")])?)?
            }
            _ => return Ok(None),
        }))
    }

    fn format(&self, template: &Typed, values: &[Typed]) -> Result<Typed> {
        let Some(mut rest) = template.literal_text() else { return unsupported("format with a computed template") };
        let (mut parts, mut values) = (Vec::new(), values.iter().cloned());
        while let Some((before, after)) = rest.split_once('%') {
            parts.push(Typed::constant(before));
            let mut next = || values.next().map_or_else(|| plan_err!("format has too few arguments"), Ok);
            parts.push(match after.chars().next() {
                Some('%') => Typed::constant("%"),
                Some('s') => next()?,
                Some('L') => {
                    let value = next()?.or_text()?;
                    let text = self.scalar("concat", vec![value.clone()])?.only_if(value.expr.is_not_null());
                    coalesce(vec![self.scalar("quote_literal", vec![text])?, Typed::constant("NULL")])?
                }
                _ => return unsupported("in format, anything but %s, %L and %%"),
            });
            rest = &after[1..];
        }
        self.scalar("concat", [parts, vec![Typed::constant(rest)]].concat())
    }
}

fn is_narrow(integer: &Typed) -> bool {
    matches!(integer.ty.data, DataType::Int8 | DataType::Int16 | DataType::Int32)
        || integer.literal_integer().is_some_and(|value| i32::try_from(value).is_ok())
}

fn is_base64(format: &Typed) -> bool {
    format.literal_text().is_some_and(|name| name.eq_ignore_ascii_case("base64"))
}
