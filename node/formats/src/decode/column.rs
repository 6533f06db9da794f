//! Builds the Arrow array of one column, parsing and checking each value for the column's type.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryBuilder, BooleanBuilder, Decimal128Builder, Float64Builder, Int64Builder, ListArray,
    NullBufferBuilder, StringBuilder, StructArray, UInt64Builder,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use eddyline_api::{ColumnType, EpochUnit, fold_case};
use eddyline_storage::{arrow_field, arrow_type};
use uuid::Uuid;

use super::numbers::{self, Fault};
use super::time::{Dates, time};
use super::{DateOrder, Value, json, quoted, surrogates};

/// The state shared by all column builders of one input.
pub struct Context {
    pub dates: Dates,
    /// The approximate size of the values in all builders.
    pub bytes: u64,
    pub max_bytes: u64,
}

impl Context {
    pub fn new(order: Option<DateOrder>, max_bytes: u64) -> Self {
        Self { dates: Dates { order, refused_as_ambiguous: false }, bytes: 0, max_bytes }
    }
}

pub enum Appended {
    Value,
    Null,
}

pub struct ColumnBuilder {
    column_type: ColumnType,
    epoch_unit: Option<EpochUnit>,
    values: Values,
}

/// The builder for a column's values. A narrow type such as `int8` is range-checked, collected in the 64-bit builder,
/// and cast in `finish`.
enum Values {
    Bool(BooleanBuilder),
    Signed(Int64Builder),
    Unsigned(UInt64Builder),
    Float(Float64Builder),
    Decimal(Decimal128Builder),
    Text(StringBuilder),
    Bytes(BinaryBuilder),
    List { elements: Box<ColumnBuilder>, lengths: Vec<usize>, nulls: NullBufferBuilder },
    Struct { fields: Vec<(String, ColumnBuilder)>, nulls: NullBufferBuilder },
}

impl ColumnBuilder {
    pub fn new(column_type: &ColumnType, epoch_unit: Option<EpochUnit>) -> Self {
        let nulls = NullBufferBuilder::new(0);
        let values = match column_type {
            ColumnType::Bool => Values::Bool(BooleanBuilder::with_capacity(0)),
            ColumnType::UInt64 => Values::Unsigned(UInt64Builder::with_capacity(0)),
            ColumnType::Float32 | ColumnType::Float64 => Values::Float(Float64Builder::with_capacity(0)),
            ColumnType::Decimal { .. } => {
                Values::Decimal(Decimal128Builder::with_capacity(0).with_data_type(arrow_type(column_type)))
            }
            ColumnType::String | ColumnType::Uuid | ColumnType::Json => {
                Values::Text(StringBuilder::with_capacity(0, 0))
            }
            ColumnType::Bytes => Values::Bytes(BinaryBuilder::with_capacity(0, 0)),
            ColumnType::List(element) => {
                Values::List { elements: Box::new(Self::new(element, epoch_unit)), lengths: Vec::new(), nulls }
            }
            ColumnType::Struct(fields) => {
                let fields = fields.iter().map(|(name, field)| (fold_case(name), Self::new(field, epoch_unit)));
                Values::Struct { fields: fields.collect(), nulls }
            }
            _ => Values::Signed(Int64Builder::with_capacity(0)),
        };
        Self { column_type: column_type.clone(), epoch_unit, values }
    }

    /// Appends exactly one value, even on error, so that columns stay aligned.
    pub fn append(&mut self, value: Value<'_>, context: &mut Context) -> Result<Appended, String> {
        context.bytes += 8;
        // Most values of a log line are plain strings.
        if let (Value::Json(json), Values::Text(values), ColumnType::String) =
            (value, &mut self.values, &self.column_type)
            && let Some(text) = json::plain_string(json)
        {
            values.append_value(text);
            context.bytes += text.len() as u64;
            return Ok(Appended::Value);
        }
        match self.text_of(value) {
            Ok(Some(text)) if matches!(self.values, Values::List { .. }) => self.append_list(&text, context)?,
            Ok(Some(text)) if matches!(self.values, Values::Struct { .. }) => self.append_struct(&text, context)?,
            Ok(Some(text)) => self.append_scalar(&text, context).inspect_err(|_| self.append_null(context))?,
            outcome => {
                self.append_null(context);
                return outcome.map(|_| Appended::Null);
            }
        }
        Ok(Appended::Value)
    }

    /// The text to parse for `value`, or `None` if it means NULL.
    fn text_of<'a>(&self, value: Value<'a>) -> Result<Option<Cow<'a, str>>, String> {
        let text = match (value, &self.column_type) {
            (Value::Null | Value::Json("null"), _) => return Ok(None),
            (Value::Json(json), ColumnType::Json | ColumnType::List(_) | ColumnType::Struct(_)) => {
                return Ok(Some(surrogates::replace_lone(json)));
            }
            (Value::Text(json), ColumnType::Json | ColumnType::List(_) | ColumnType::Struct(_)) => {
                surrogates::replace_lone(json)
            }
            (Value::Json(json), scalar) if json.starts_with(['{', '[']) => {
                return Err(format!("{} is not a {scalar}; a json column takes objects and arrays", quoted(json)));
            }
            (Value::Json(json), _) => json::unquote(json)?,
            (Value::Text(text), _) => text.into(),
        };
        let is_verbatim = matches!(self.column_type, ColumnType::String | ColumnType::Bytes);
        Ok((is_verbatim || !numbers::means_null(text.trim())).then_some(text))
    }

    fn append_scalar(&mut self, verbatim: &str, context: &mut Context) -> Result<(), String> {
        let text = verbatim.trim();
        match (&mut self.values, &self.column_type) {
            (Values::Bool(values), _) => values.append_value(numbers::boolean(text)?),
            (Values::Signed(values), ColumnType::Date) => values.append_value(context.dates.date(text)?),
            (Values::Signed(values), ColumnType::Timestamp) => {
                values.append_value(context.dates.timestamp(text, self.epoch_unit.unwrap_or_default())?);
            }
            (Values::Signed(values), ColumnType::Time) => values.append_value(time(text, self.epoch_unit)?),
            (Values::Signed(values), integer) => values.append_value(exact(text, integer)? as i64),
            (Values::Unsigned(values), integer) => values.append_value(exact(text, integer)? as u64),
            (Values::Decimal(values), decimal) => values.append_value(exact(text, decimal)?),
            (Values::Float(values), ColumnType::Float32) => {
                values.append_value(numbers::float(text, |text| text.parse::<f32>().ok().map(f64::from))?);
            }
            (Values::Float(values), _) => values.append_value(numbers::float(text, |text| text.parse().ok())?),
            (Values::Text(values), ColumnType::Json) => values.append_value(json::compact(text)?),
            (Values::Text(values), ColumnType::Uuid) => {
                let uuid = Uuid::try_parse(text).map_err(|_| format!("{} is not a uuid", quoted(text)))?;
                values.append_value(uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()));
            }
            (Values::Text(values), _) => values.append_value(verbatim),
            (Values::Bytes(values), _) => {
                let bytes = STANDARD_NO_PAD.decode(text.trim_end_matches('='));
                values.append_value(bytes.map_err(|_| format!("{} is not base64", quoted(text)))?);
            }
            (Values::List { .. } | Values::Struct { .. }, nested) => return Err(format!("{nested} is not a scalar")),
        }
        if matches!(self.values, Values::Text(_) | Values::Bytes(_)) {
            context.bytes += verbatim.len() as u64;
        }
        Ok(())
    }

    fn append_list(&mut self, text: &str, context: &mut Context) -> Result<(), String> {
        let Values::List { elements, lengths, nulls } = &mut self.values else { return Ok(()) };
        let mut length = 0;
        let outcome = json::for_each_element(text, |element| {
            if context.bytes > context.max_bytes {
                return Err(format!("the row takes more than {} bytes once decoded", context.max_bytes));
            }
            length += 1;
            let outcome = elements.append(Value::Json(element), context);
            outcome.map(drop).map_err(|fault| format!("element {}: {fault}", length - 1))
        });
        lengths.push(length);
        nulls.append_non_null();
        outcome
    }

    fn append_struct(&mut self, text: &str, context: &mut Context) -> Result<(), String> {
        let Values::Struct { fields, nulls } = &mut self.values else { return Ok(()) };
        let mut given = vec![false; fields.len()];
        let outcome = json::for_each_member(text, |name, value| {
            let folded = fold_case(name);
            let position = fields.iter().position(|(field, _)| *field == folded);
            let position = position.ok_or_else(|| format!("the struct has no field {}", quoted(name)))?;
            if std::mem::replace(&mut given[position], true) {
                return Err(format!("the field {} appears twice", quoted(name)));
            }
            let outcome = fields[position].1.append(Value::Json(value), context);
            outcome.map(drop).map_err(|fault| format!("field {}: {fault}", quoted(name)))
        });
        for ((_, field), _) in fields.iter_mut().zip(given).filter(|(_, given)| !given) {
            field.append_null(context);
        }
        nulls.append_non_null();
        outcome
    }

    fn append_null(&mut self, context: &mut Context) {
        context.bytes += 8;
        match &mut self.values {
            Values::Bool(values) => values.append_null(),
            Values::Signed(values) => values.append_null(),
            Values::Unsigned(values) => values.append_null(),
            Values::Float(values) => values.append_null(),
            Values::Decimal(values) => values.append_null(),
            Values::Text(values) => values.append_null(),
            Values::Bytes(values) => values.append_null(),
            Values::List { lengths, nulls, .. } => {
                lengths.push(0);
                nulls.append_null();
            }
            Values::Struct { fields, nulls } => {
                fields.iter_mut().for_each(|(_, field)| field.append_null(context));
                nulls.append_null();
            }
        }
    }

    /// Returns the values so far, and resets the builder.
    pub fn finish(&mut self) -> ArrayRef {
        let wide: ArrayRef = match &mut self.values {
            Values::Bool(values) => Arc::new(values.finish()),
            Values::Signed(values) => Arc::new(values.finish()),
            Values::Unsigned(values) => Arc::new(values.finish()),
            Values::Float(values) => Arc::new(values.finish()),
            Values::Decimal(values) => Arc::new(values.finish()),
            Values::Text(values) => Arc::new(values.finish()),
            Values::Bytes(values) => Arc::new(values.finish()),
            Values::List { elements, lengths, nulls } => {
                let field = Arc::new(arrow_field("item", &elements.column_type, true));
                Arc::new(ListArray::new(
                    field,
                    OffsetBuffer::from_lengths(lengths.drain(..)),
                    elements.finish(),
                    nulls.finish(),
                ))
            }
            Values::Struct { fields, nulls } => {
                let DataType::Struct(arrow_fields) = arrow_type(&self.column_type) else {
                    unreachable!("it is a struct")
                };
                let children = fields.iter_mut().map(|(_, field)| field.finish()).collect();
                Arc::new(StructArray::new(arrow_fields, children, nulls.finish()))
            }
        };
        cast(&wide, &arrow_type(&self.column_type)).expect("each value was checked against the narrow type")
    }
}

/// Parses an integer, or a decimal as its unscaled integer. Fails if the value is out of range or would be rounded.
fn exact(text: &str, column_type: &ColumnType) -> Result<i128, String> {
    let (scale, (min, max)) = match *column_type {
        ColumnType::Decimal { precision, scale } => {
            let max = 10_i128.pow(precision.into()) - 1;
            (scale, (-max, max))
        }
        _ => (0, column_type.integer_range().unwrap_or_default()),
    };
    match numbers::scaled(text, scale.into()) {
        Ok(value) if (min..=max).contains(&value) => Ok(value),
        Ok(_) | Err(Fault::TooLarge) => Err(format!("{} is out of range for {column_type}", quoted(text))),
        Err(Fault::Inexact(_)) => Err(format!("{} has more decimal places than {column_type} keeps", quoted(text))),
        Err(Fault::NotANumber) => Err(numbers::not_a_number(text)),
    }
}
