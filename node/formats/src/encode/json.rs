//! Writes Arrow values as JSON, in a form that the JSON reader decodes to the same values.

use std::fmt::Write;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type, IntervalMonthDayNanoType, IntervalUnit};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use base64::engine::general_purpose::STANDARD;
use base64::prelude::Engine;
use eddyline_storage::is_json;

use super::time::interval_text;

static OPTIONS: LazyLock<EncoderOptions> =
    LazyLock::new(|| EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Exceptions)));

/// Encodes one array's values. Integers are exact numbers. Decimals, NaN and infinities are strings, as are timestamps
/// (RFC 3339) and bytes (base64).
pub struct JsonEncoder<'a> {
    inner: NullableEncoder<'a>,
    buffer: Vec<u8>,
}

impl<'a> JsonEncoder<'a> {
    pub fn new(field: &'a FieldRef, values: &'a dyn Array) -> Result<Self, ArrowError> {
        Ok(Self { inner: make_encoder(field, values, &OPTIONS)?, buffer: Vec::new() })
    }

    pub fn write(&mut self, row: usize, out: &mut Vec<u8>) {
        if self.inner.is_null(row) { out.extend_from_slice(b"null") } else { self.inner.encode(row, out) }
    }

    pub fn text(&mut self, row: usize) -> &str {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.clear();
        self.write(row, &mut buffer);
        self.buffer = buffer;
        str::from_utf8(&self.buffer).unwrap_or("null")
    }
}

/// A formatter: appends the text of the value in the given row, which must not be NULL.
pub type Formatter<'a> = Box<dyn FnMut(usize, &mut String) + 'a>;

/// The formatter for a scalar type that Eddyline formats differently from arrow-json. `None` for other types.
pub fn custom_formatter(values: &dyn Array) -> Result<Option<Formatter<'_>>, ArrowError> {
    let formatter = || ArrayFormatter::try_new(values, const { &FormatOptions::new() });
    Ok(Some(match values.data_type() {
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => {
            let bytes = cast(&cast(values, &DataType::LargeBinary)?, &DataType::BinaryView)?;
            Box::new(move |row, text| STANDARD.encode_string(bytes.as_binary_view().value(row), text))
        }
        floating if floating.is_floating() => {
            let (wide, formatter) = (cast(values, &DataType::Float64)?, formatter()?);
            Box::new(move |row, text| match wide.as_primitive::<Float64Type>().value(row) {
                f64::INFINITY => text.push_str("Infinity"),
                f64::NEG_INFINITY => text.push_str("-Infinity"),
                value if value.is_nan() => text.push_str("NaN"),
                _ => _ = write!(text, "{}", formatter.value(row)),
            })
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            let intervals = values.as_primitive::<IntervalMonthDayNanoType>();
            Box::new(move |row, text| text.push_str(&interval_text(intervals.value(row))))
        }
        // Drop the trailing zeros of a 256-bit decimal. Only a query can compute one, since table columns have at most
        // 38 digits. Its type has the largest scale that any value could need, so the zeros are only padding.
        DataType::Decimal256(_, 1..) => {
            let formatter = formatter()?;
            Box::new(move |row, text| {
                text.push_str(formatter.value(row).to_string().trim_end_matches('0').trim_end_matches('.'));
            })
        }
        other if other.is_decimal() || other.is_temporal() || matches!(other, DataType::Union(..)) => {
            let (formatter, zone) =
                (formatter()?, if matches!(other, DataType::Timestamp(_, None)) { "Z" } else { "" });
            Box::new(move |row, text| _ = write!(text, "{}{zone}", formatter.value(row)))
        }
        _ => return Ok(None),
    }))
}

/// Overrides arrow-json's encoders for the types that Eddyline writes differently.
#[derive(Debug)]
struct Exceptions;

struct With<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>)> Encoder for With<F> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        (self.0)(row, out);
    }
}

fn write_string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("writing to memory cannot fail");
}

fn write_items(
    offsets: &[i32],
    row: usize,
    [open, close]: [u8; 2],
    out: &mut Vec<u8>,
    mut write: impl FnMut(usize, &mut Vec<u8>),
) {
    out.push(open);
    for item in offsets[row]..offsets[row + 1] {
        out.extend((item > offsets[row]).then_some(b','));
        write(item as usize, out);
    }
    out.push(close);
}

fn is_one_line_of_json(text: &str) -> bool {
    let mut parser = jiter::Jiter::new(text.as_bytes());
    parser.next_skip().and_then(|()| parser.finish()).is_ok() && !text.contains(['\n', '\r'])
}

impl EncoderFactory for Exceptions {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        values: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder + 'a> = match values.data_type() {
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View if is_json(field) => {
                let texts = cast(values, &DataType::Utf8View)?;
                Box::new(With(move |row, out: &mut Vec<u8>| match texts.as_string_view().value(row) {
                    json if is_one_line_of_json(json) => out.extend_from_slice(json.as_bytes()),
                    text => write_string(text, out),
                }))
            }
            // Lists and maps are encoded here, because arrow-json would pass the list's or map's field to the encoder
            // of its elements. Only the elements' own field says whether they are JSON.
            DataType::List(element) => {
                let (list, mut elements) =
                    (values.as_list::<i32>(), JsonEncoder::new(element, values.as_list::<i32>().values())?);
                Box::new(With(move |row, out: &mut Vec<u8>| {
                    write_items(list.offsets(), row, *b"[]", out, |item, out| elements.write(item, out))
                }))
            }
            DataType::Map(..) => {
                let (map, fields) = (values.as_map(), values.as_map().entries().fields());
                let (mut keys, mut items) =
                    (JsonEncoder::new(&fields[0], map.keys())?, JsonEncoder::new(&fields[1], map.values())?);
                Box::new(With(move |row, out: &mut Vec<u8>| {
                    write_items(map.offsets(), row, *b"{}", out, |item, out| {
                        match keys.text(item) {
                            quoted if quoted.starts_with('"') => out.extend_from_slice(quoted.as_bytes()),
                            bare => write_string(bare, out),
                        }
                        out.push(b':');
                        items.write(item, out);
                    });
                }))
            }
            other => {
                let Some(mut spell) = custom_formatter(values)? else { return Ok(None) };
                let (is_float, mut text) = (other.is_floating(), String::new());
                Box::new(With(move |row, out: &mut Vec<u8>| {
                    text.clear();
                    spell(row, &mut text);
                    // NaN and the infinities end with a letter, and must be written as strings.
                    let is_number = is_float && text.ends_with(|last: char| last.is_ascii_digit());
                    if is_number { out.extend_from_slice(text.as_bytes()) } else { write_string(&text, out) }
                }))
            }
        };
        Ok(Some(NullableEncoder::new(encoder, values.logical_nulls())))
    }
}
