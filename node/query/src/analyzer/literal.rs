//! Literals and query parameters.

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use eddyline_formats::postgres::Scalar;
use serde_json::Value as Json;
use sqlparser::ast::{self, DateTimeField, DollarQuotedString, Value};

use super::number::number;
use super::types::{Kind, Type, Typed};
use super::{Analyzer, construct, unsupported};
use crate::functions::cast::{Cast, parse_bytes};
use crate::functions::time::{FROM_MICROS, fields, interval, parse};
use crate::request::Parameter;

fn unknown(value: ScalarValue) -> Typed {
    Typed::constant(value).with(Kind::Unknown)
}

/// Converts a parameter's JSON value to a constant. The value is never parsed as SQL.
fn parameter(value: &Json) -> Result<Typed> {
    Ok(match value {
        Json::Null => unknown(ScalarValue::Null),
        Json::Bool(flag) => Typed::constant(*flag),
        Json::Number(digits) => number(&digits.to_string())?,
        Json::String(text) => unknown(text.as_str().into()),
        Json::Object(_) => unknown(value.to_string().into()),
        Json::Array(elements) => construct::list(elements.iter().map(parameter).collect::<Result<_>>()?)?,
    })
}

impl Analyzer<'_> {
    pub fn literal(&self, value: &Value) -> Result<Typed> {
        Ok(match value {
            Value::Null => unknown(ScalarValue::Null),
            Value::Boolean(flag) => Typed::constant(*flag),
            Value::Number(digits, false) => number(digits)?,
            Value::SingleQuotedString(text)
            | Value::EscapedStringLiteral(text)
            | Value::UnicodeStringLiteral(text)
            | Value::NationalStringLiteral(text)
            | Value::DollarQuotedString(DollarQuotedString { value: text, tag: _ }) => unknown(text.as_str().into()),
            Value::HexStringLiteral(digits) => {
                Typed::constant(ScalarValue::Binary(Some(parse_bytes(&format!("\\x{digits}"))?)))
            }
            Value::Placeholder(name) => {
                if let Some(parameter) = self.numbered_parameter(name) {
                    return self.typed_parameter(parameter);
                }
                let value = name.strip_prefix('$').and_then(|name| self.catalog.request.query.params.get(name));
                parameter(value.ok_or_else(|| {
                    plan_datafusion_err!("{name} has no value; write $name in the query, and give name in params")
                })?)?
            }
            other => return unsupported(format!("the constant {other}")),
        })
    }

    pub fn numbered_parameter(&self, name: &str) -> Option<&Parameter> {
        self.catalog.request.parameters.get(name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)?)
    }

    fn typed_parameter(&self, Parameter { ty, value }: &Parameter) -> Result<Typed> {
        let mut untyped = unknown(value.as_deref().map_or(ScalarValue::Null, Into::into));
        match ty.get() {
            // A `numeric` has as many digits as its value.
            Some(ty) if ty.scalar == Scalar::Numeric && !ty.is_array && value.is_some() => {
                untyped.cast_as(&ast::DataType::Numeric(ast::ExactNumberInfo::None), Cast::Strict)
            }
            Some(ty) if ty.scalar == Scalar::Timestamp && !ty.is_array && value.is_some() => {
                let micros = parse::without_zone(value.as_deref().unwrap_or_default())?;
                Ok(Typed::call(&FROM_MICROS, [Typed::constant(micros)]).with(Kind::Local))
            }
            Some(ty) => untyped.to(&Type::of_postgres(*ty)),
            None => {
                untyped.ty.parameter = self.catalog.request.only_describes.then(|| ty.clone());
                Ok(untyped)
            }
        }
    }

    /// Analyzes an interval literal such as `INTERVAL '90' MINUTE`. The trailing field, here MINUTE, gives the unit if
    /// the value is only a number. YEAR, MONTH, DAY, HOUR and MINUTE also truncate the result to that unit, so
    /// `INTERVAL '1.5' HOUR` is one hour.
    pub fn interval(&mut self, written: &ast::Interval) -> Result<Typed> {
        let ast::Interval {
            value,
            leading_field,
            leading_precision: None,
            last_field,
            fractional_seconds_precision: None,
        } = written
        else {
            return unsupported("the precision of an interval");
        };
        let value = self.expr(value)?;
        let Some(field) = last_field.as_ref().or(leading_field.as_ref()) else {
            return if value.ty.data.is_numeric() { value.to(&Type::TEXT)? } else { value }.to(&Type::INTERVAL);
        };
        let unit = Typed::constant(field.to_string());
        let is_number =
            value.ty.data.is_numeric() || value.literal_text().is_some_and(|text| text.trim().parse::<f64>().is_ok());
        let whole = match (is_number, leading_field, last_field) {
            (true, ..) => {
                let one = unknown(format!("1 {field}").into()).to(&Type::INTERVAL)?;
                Typed::call(&interval::SCALE, [one, value.into_double()?, Typed::constant("*")])
            }
            (_, Some(DateTimeField::Minute), Some(DateTimeField::Second)) => return unsupported("MINUTE TO SECOND"),
            _ if value.ty.data == DataType::Utf8 => value.to(&Type::INTERVAL)?,
            _ => return plan_err!("INTERVAL takes a text or a number, not {}", value.ty),
        };
        let is_cut = matches!(
            field,
            DateTimeField::Year
                | DateTimeField::Month
                | DateTimeField::Day
                | DateTimeField::Hour
                | DateTimeField::Minute
        );
        Ok(if is_cut { Typed::call(&fields::TRUNCATE, [whole, unit]) } else { whole })
    }
}
