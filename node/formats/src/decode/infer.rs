//! Infers a table spec from input. A text column gets a type such as `int64` or `date` only if all its values fit that
//! type. Arrow and Parquet columns keep the types that they declare.

use std::collections::HashMap;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use eddyline_api::{ColumnSpec, ColumnType, Error, MAX_COLUMNS, Result, TableSpec, fold_case};

use super::Step;
use super::column_type_of;
use super::columnar::ColumnarReader;
use super::reader::Reader;
use super::{Input, ReadOptions, Sink, Value, json, numbers, time};

/// Infers one spec for all of `sources`. CSV and JSON are read in full, not sampled, so that the last rows fit too.
pub fn infer(
    sources: impl IntoIterator<Item = Result<Input>>,
    options: &ReadOptions,
    max_bytes: u64,
) -> Result<TableSpec> {
    let mut survey = Survey::default();
    let (mut sources, mut has_several) = (sources.into_iter().peekable(), false);
    while let Some(source) = sources.next() {
        has_several |= sources.peek().is_some();
        match Reader::open(source?, options, None, max_bytes)? {
            Reader::Csv(mut reader) => {
                for (name, is_unnamed) in reader.names() {
                    if let Some(column) = survey.column(name) {
                        column.is_needed |= !is_unnamed;
                    }
                }
                while reader.read_row(&mut survey)? == Step::Read {}
            }
            Reader::Json(mut reader) => while reader.read_row(&mut survey)? == Step::Read {},
            Reader::Lines(reader) => {
                if let Some(column) = survey.column(&reader.column) {
                    column.declare(ColumnType::String);
                }
            }
            Reader::Columnar(reader) => {
                for field in reader.schema.fields() {
                    survey.field(field.name(), Value::Null);
                    if let Some(column) = survey.column(field.name())
                        && !field.data_type().is_null()
                    {
                        column.declare(column_type_of(field));
                    }
                }
                if has_several {
                    survey.find_long_numbers(reader)?;
                }
            }
        }
    }
    survey.columns.retain(|column| column.is_needed && !column.name.eq_ignore_ascii_case(eddyline_api::CHANGE_TYPE));
    let spec = TableSpec::new(
        survey.columns.iter().map(|column| ColumnSpec::new(&column.name, column.column_type())).collect(),
    );
    match (spec.validate(), survey.first_fault) {
        (Err(_), Some(fault)) => Err(Error::invalid_request(fault)),
        (outcome, _) => outcome.map(|()| spec).map_err(|error| error.within("cannot make a table of this input")),
    }
}

#[derive(Default)]
struct Survey {
    columns: Vec<Evidence>,
    by_name: HashMap<String, usize>,
    first_fault: Option<String>,
}

/// The kinds of value seen in one column.
#[derive(Default)]
struct Evidence {
    name: String,
    /// Whether the column belongs in the inferred spec. A CSV column that has no name and no values is left out.
    is_needed: bool,
    declared: Option<ColumnType>,
    booleans: bool,
    numbers: Option<Numbers>,
    dates: bool,
    times: bool,
    text: bool,
    nested: bool,
}

#[derive(Default)]
struct Numbers {
    min: i128,
    max: i128,
    whole_digits: usize,
    decimal_places: usize,
    /// Some number has an exponent, or is NaN or an infinity.
    needs_float: bool,
    /// Some number has more digits than a float can keep.
    needs_exact: bool,
}

impl Survey {
    fn column(&mut self, name: &str) -> Option<&mut Evidence> {
        let position = match self.by_name.get(name).or_else(|| self.by_name.get(&fold_case(name.trim()))) {
            Some(position) => *position,
            // Keep one column beyond the limit, so that validating the spec fails.
            None if self.columns.len() > MAX_COLUMNS => return None,
            None => {
                self.by_name.insert(fold_case(name.trim()), self.columns.len());
                self.columns.push(Evidence { name: name.trim().to_owned(), ..Evidence::default() });
                self.columns.len() - 1
            }
        };
        Some(&mut self.columns[position])
    }

    /// Sets `needs_exact` on the columns whose numbers may have too many digits for a float. The flag matters if
    /// another file declares the same column as a float: the column is then inferred as `string`, so that nothing is
    /// rounded.
    fn find_long_numbers(&mut self, mut reader: ColumnarReader) -> Result<()> {
        while let Some(batch) = reader.next_batch()? {
            for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
                let is_long = match column_type_of(field) {
                    ColumnType::Int64 | ColumnType::UInt64 => exceeds_float_integers(values),
                    ColumnType::Decimal { precision, .. } => u32::from(precision) > f64::DIGITS,
                    _ => false,
                };
                if let Some(column) = self.column(field.name()).filter(|_| is_long) {
                    column.numbers.get_or_insert_default().needs_exact = true;
                }
            }
        }
        Ok(())
    }
}

/// Whether some value reaches 2^53, above which an `f64` skips integers.
fn exceeds_float_integers(values: &dyn Array) -> bool {
    let limit = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    cast(values, &DataType::Float64)
        .is_ok_and(|floats| floats.as_primitive::<Float64Type>().iter().flatten().any(|float| float.abs() >= limit))
}

impl Sink for Survey {
    fn field(&mut self, name: &str, value: Value<'_>) {
        let Some(column) = self.column(name) else { return };
        column.is_needed = true;
        match value {
            Value::Null | Value::Json("null") => {}
            Value::Json(json) if json.starts_with(['{', '[']) => column.nested = true,
            Value::Json(json) if json.starts_with('"') => column.see_text(&json::unquote(json).unwrap_or_default()),
            Value::Text(text) if numbers::means_null(text.trim()) => {}
            Value::Json(text) | Value::Text(text) => column.see_untyped(text.trim()),
        }
    }

    fn fail(&mut self, _: Option<&str>, message: String) {
        self.first_fault.get_or_insert(message);
    }

    fn end_row(&mut self, _: &mut dyn FnMut() -> String) {}
}

impl Evidence {
    fn declare(&mut self, column_type: ColumnType) {
        self.is_needed = true;
        if self.declared.as_ref().is_none_or(|earlier| earlier.widens_to(&column_type)) {
            self.declared = Some(column_type);
        } else if let (Some(ColumnType::Int64), ColumnType::Float64) = (&self.declared, &column_type) {
            // An earlier file has integers in this column and this file has floats, so use floats. pandas writes such
            // files: it turns an integer column into floats once the column holds a missing value.
            self.declared = Some(column_type);
        } else if self.declared == Some(ColumnType::Float32) && !column_type.widens_to(&ColumnType::Float32) {
            self.declared = Some(ColumnType::Float64);
        }
    }

    fn see_untyped(&mut self, text: &str) {
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        // A leading zero or plus sign suggests a code or a phone number, which must stay text.
        let is_code = text.starts_with('+')
            || (whole.starts_with('0') && whole[1..].starts_with(|digit: char| digit.is_ascii_digit()));
        if text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false") {
            self.booleans = true;
        } else if self.text || is_code || numbers::float(text, |text| text.parse().ok()).is_err() {
            self.see_text(text);
        } else {
            let numbers = self.numbers.get_or_insert_default();
            if unsigned.contains(|letter: char| letter.is_ascii_alphabetic()) {
                numbers.needs_float = true;
                // Allow far more than the usual 17 digits, because some programs print a float with more in exponent
                // notation. NumPy, for one, writes 19.
                numbers.needs_exact |= unsigned.len() > 15 && !is_a_printed_float(unsigned, 100);
                return;
            }
            let integer =
                text.parse::<i128>().unwrap_or(if fraction.is_empty() && whole.len() > 38 { i128::MAX } else { 0 });
            (numbers.min, numbers.max) = (numbers.min.min(integer), numbers.max.max(integer));
            numbers.whole_digits = numbers.whole_digits.max(whole.len());
            numbers.decimal_places = numbers.decimal_places.max(fraction.len());
            // An `f64` keeps any 15 digits. A longer number fits a float column only if it is the printed form of some
            // `f64`.
            numbers.needs_exact |= unsigned.len() > 15 && !is_a_printed_float(unsigned, 17);
        }
    }

    fn see_text(&mut self, text: &str) {
        match !self.text && time::is_written_time(text.trim()) {
            true if time::has_time_of_day(text.trim()) => self.times = true,
            true => self.dates = true,
            false => self.text = true,
        }
    }

    fn column_type(&self) -> ColumnType {
        if let Some(declared) = &self.declared {
            return match (declared, &self.numbers) {
                (ColumnType::Float32 | ColumnType::Float64, Some(numbers)) if numbers.needs_exact => ColumnType::String,
                (ColumnType::Float32, Some(_)) => ColumnType::Float64,
                _ => declared.clone(),
            };
        }
        match (self.booleans, &self.numbers, self.dates || self.times) {
            _ if self.nested => ColumnType::Json,
            _ if self.text => ColumnType::String,
            (true, None, false) => ColumnType::Bool,
            (false, Some(numbers), false) => numbers.column_type(),
            (false, None, true) if self.times => ColumnType::Timestamp,
            (false, None, true) => ColumnType::Date,
            _ => ColumnType::String,
        }
    }
}

/// Whether `unsigned` looks like a printed `f64`, so that a float column would lose nothing. To tell, this parses the
/// number, prints it again, and compares the digits. It tries two ways of printing: the shortest form, and as many
/// significant digits as `unsigned` has, up to `max_digits`.
fn is_a_printed_float(unsigned: &str, max_digits: usize) -> bool {
    let Ok(float) = unsigned.parse::<f64>() else { return false };
    let digits =
        |text: &str| text.split(['e', 'E']).next().unwrap_or_default().replace('.', "").trim_matches('0').to_owned();
    let given = digits(unsigned);
    let places = given.len().clamp(1, max_digits) - 1;
    given == digits(&float.to_string()) || given == digits(&format!("{float:.places$e}"))
}

impl Numbers {
    fn column_type(&self) -> ColumnType {
        let holds =
            |integer: &ColumnType| integer.integer_range().is_some_and(|(min, max)| min <= self.min && self.max <= max);
        let integer = [ColumnType::Int64, ColumnType::UInt64].into_iter().find(holds);
        match integer.filter(|_| self.decimal_places == 0) {
            _ if self.needs_float && self.needs_exact => ColumnType::String,
            _ if self.needs_float => ColumnType::Float64,
            Some(integer) => integer,
            None if !self.needs_exact => ColumnType::Float64,
            None if self.whole_digits + self.decimal_places > 38 => ColumnType::String,
            None => ColumnType::Decimal { precision: 38, scale: self.decimal_places as u8 },
        }
    }
}
