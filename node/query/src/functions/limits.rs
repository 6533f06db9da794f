//! Function limits: guards the DataFusion functions whose output or running time can far exceed their input, such as
//! `repeat`. The query's memory and time limits cannot interrupt a call, so its cost is estimated before it runs.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::compute::kernels::length::length;
use arrow::compute::{cast, concat};
use arrow::datatypes::{
    DataType, FieldRef, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, TimeUnit,
};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};
use eddyline_api::{Error, ErrorCode};

use crate::failure::external;

const MAX_BYTES: u64 = 256 << 20;
const MAX_STEPS: f64 = 1e10;
/// The memory overhead of each element while a list is being built.
const ELEMENT_BYTES: f64 = 8.0;
/// The memory that each element takes while a list is sorted or hashed.
const SET_ENTRY_BYTES: f64 = 96.0;
const DAY_NANOS: f64 = 86_400e9;

/// The most bytes that one call may produce for one batch of rows. The limit is half of the memory that the query has
/// left, because building the output can take twice the output's size. It is kept between 1 MiB and [`MAX_BYTES`].
pub fn max_bytes() -> usize {
    (eddyline_memory::available() / 2).clamp(1 << 20, MAX_BYTES) as usize
}

pub fn too_large(function: &str) -> DataFusionError {
    over_limit(function, &format!("could make over {} MiB", max_bytes() >> 20))
}

fn over_limit(function: &str, excess: &str) -> DataFusionError {
    let message = format!("{function} {excess} for one batch of rows; give it smaller arguments");
    external(Error::new(ErrorCode::QueryLimitExceeded, message))
}

/// The size and the numeric value of one argument, from which a call's cost is estimated. Each array has either an
/// entry for every row, or a single entry that holds for all rows.
struct Measured {
    /// For a text, its length in bytes. For other types, the mean size of a value.
    bytes: Float64Array,
    /// An integer's value, a list's length, or a date, timestamp or interval in nanoseconds. `None` for other types.
    numbers: Option<Float64Array>,
}

/// One row of a call: the measurements of all the arguments, and the row's index into them. An argument that is NULL or
/// missing measures 0.
struct Row<'a>(&'a [Measured], usize);

impl Row<'_> {
    fn measurement(&self, measurements: Option<&Float64Array>) -> Option<f64> {
        let (measurements, row) = (measurements?, self.1.min(measurements?.len() - 1));
        measurements.is_valid(row).then(|| measurements.value(row))
    }

    fn has_null(&self) -> bool {
        self.0.iter().any(|argument| self.measurement(argument.numbers.as_ref()).is_none())
    }

    fn bytes(&self, argument: usize) -> f64 {
        self.measurement(self.0.get(argument).map(|argument| &argument.bytes)).unwrap_or(0.0)
    }

    fn number(&self, argument: usize) -> f64 {
        self.measurement(self.0.get(argument).and_then(|argument| argument.numbers.as_ref())).unwrap_or(0.0)
    }
}

#[derive(Debug, Clone, Copy)]
enum Cost {
    /// Roughly an upper bound on the size of one row's result.
    Bytes(fn(&Row) -> f64),
    /// The worst-case size of one row's result. The real result is usually far smaller, so a batch whose estimate is
    /// over the limit is tried in parts instead of being refused.
    PeakBytes(fn(&Row) -> f64),
    Steps(fn(&Row) -> f64),
}

fn cost_of(function: &str) -> Option<Cost> {
    Some(match function {
        "repeat" => Cost::Bytes(|row| row.bytes(0) * row.number(1)),
        "lpad" | "rpad" => Cost::Bytes(|row| row.number(1) * row.bytes(2).clamp(1.0, 4.0)),
        "array_repeat" => Cost::Bytes(|row| (row.bytes(0) + ELEMENT_BYTES) * row.number(1)),
        "array_resize" => Cost::Bytes(|row| row.number(1) * (row.bytes(2) + ELEMENT_BYTES)),
        "array_to_string" => Cost::Bytes(|row| row.number(0) * (row.bytes(1) + row.bytes(2))),
        "array_replace_all" | "array_replace_n" => Cost::PeakBytes(|row| row.number(0) * row.bytes(2)),
        "replace" => Cost::PeakBytes(|row| (row.bytes(0) + 1.0) / row.bytes(1).max(1.0) * row.bytes(2)),
        "range" | "generate_series" => Cost::Bytes(|row| match row.0.len() {
            _ if row.has_null() => 0.0,
            1 => 8.0 * row.number(0),
            2 => 8.0 * (row.number(1) - row.number(0)),
            _ if row.number(2) == 0.0 => 0.0,
            _ if row.number(2).is_nan() => f64::INFINITY,
            _ => 8.0 * (row.number(1) - row.number(0)) / row.number(2),
        }),
        "array_distinct" | "array_sort" | "array_union" | "array_intersect" | "array_except" => {
            Cost::PeakBytes(|row| SET_ENTRY_BYTES * (row.number(0) + row.number(1)))
        }
        // Comparing two elements takes about four times as long as comparing two bytes.
        "array_has_any" | "array_has_all" => Cost::Steps(|row| 4.0 * row.number(0) * row.number(1)),
        "levenshtein" => Cost::Steps(|row| row.bytes(0) * row.bytes(1)),
        _ => return None,
    })
}

/// The shortest time that `period` can span, in nanoseconds. Returns NaN if its parts differ in sign, as in
/// `1 month -30 days`. Such parts could cancel out, and a series with that step would never end.
fn shortest_nanos(period: IntervalMonthDayNano) -> f64 {
    let parts =
        [f64::from(period.months) * 28.0 * DAY_NANOS, f64::from(period.days) * DAY_NANOS, period.nanoseconds as f64];
    let is_mixed = parts.iter().any(|part| *part > 0.0) && parts.iter().any(|part| *part < 0.0);
    if is_mixed { f64::NAN } else { parts.iter().sum() }
}

fn measure(argument: &ColumnarValue) -> Result<Measured> {
    let values = match argument {
        ColumnarValue::Array(values) => values.clone(),
        ColumnarValue::Scalar(value) => value.to_array()?,
    };
    let floats =
        |values: &ArrayRef| Result::<_>::Ok(cast(values, &DataType::Float64)?.as_primitive::<Float64Type>().clone());
    let nanos = |unit: f64| Result::<_>::Ok(floats(&cast(&values, &DataType::Int64)?)?.unary(|count| count * unit));
    let numbers = match values.data_type() {
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            Some(values.as_primitive::<IntervalMonthDayNanoType>().unary(shortest_nanos))
        }
        DataType::Date32 => Some(nanos(DAY_NANOS)?),
        DataType::Timestamp(TimeUnit::Second, _) => Some(nanos(1e9)?),
        DataType::Timestamp(TimeUnit::Millisecond, _) | DataType::Date64 => Some(nanos(1e6)?),
        DataType::Timestamp(TimeUnit::Microsecond, _) => Some(nanos(1e3)?),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => Some(nanos(1.0)?),
        DataType::List(_) | DataType::LargeList(_) => Some(floats(&length(&values)?)?),
        kind => kind.is_integer().then(|| floats(&values)).transpose()?,
    };
    let bytes = match values.data_type().is_string() {
        true => floats(&length(&values)?)?,
        false => vec![(values.to_data().get_slice_memory_size()? as f64 / values.len() as f64).max(1.0)].into(),
    };
    Ok(Measured { bytes, numbers })
}

/// Wraps `function` in a cost check if [`cost_of`] lists it, and otherwise returns it unchanged.
pub fn checked(function: Arc<ScalarUDF>) -> Arc<ScalarUDF> {
    match cost_of(function.name()) {
        Some(cost) => Arc::new(Checked { function, cost }.into()),
        None => function,
    }
}

#[derive(Debug)]
struct Checked {
    function: Arc<ScalarUDF>,
    cost: Cost,
}

impl Checked {
    fn refusal<T>(&self) -> Result<T> {
        Err(match self.cost {
            Cost::Bytes(_) | Cost::PeakBytes(_) => too_large(self.name()),
            Cost::Steps(_) => over_limit(self.name(), &format!("would take over {MAX_STEPS:e} steps")),
        })
    }

    /// Calls the function on `rows`, if their estimated output is within [`max_bytes`]. Over that limit, `Cost::Bytes`
    /// is an error, whereas `Cost::PeakBytes` splits the rows in half and tries each half. Splitting ends in an error
    /// if the estimate for a single row, or the actual output, is still over the limit.
    fn invoke_in_parts(&self, call: &ScalarFunctionArgs, costs: &[f64], rows: Range<usize>) -> Result<ArrayRef> {
        if costs[rows.clone()].iter().sum::<f64>() <= max_bytes() as f64 {
            let part = |argument: &ColumnarValue| match argument {
                ColumnarValue::Array(values) => ColumnarValue::Array(values.slice(rows.start, rows.len())),
                value => value.clone(),
            };
            let part = ScalarFunctionArgs {
                args: call.args.iter().map(part).collect(),
                number_rows: rows.len(),
                ..call.clone()
            };
            return self.function.invoke_with_args(part)?.into_array(rows.len());
        }
        if rows.len() == 1 || !matches!(self.cost, Cost::PeakBytes(_)) {
            return self.refusal();
        }
        let middle = rows.start + rows.len() / 2;
        let halves = [
            self.invoke_in_parts(call, costs, rows.start..middle)?,
            self.invoke_in_parts(call, costs, middle..rows.end)?,
        ];
        if halves.iter().map(Array::get_buffer_memory_size).sum::<usize>() > max_bytes() {
            return self.refusal();
        }
        Ok(concat(&[&halves[0], &halves[1]])?)
    }
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn aliases(&self) -> &[String] {
        self.function.aliases()
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.function.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.function.return_type(arguments)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.function.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if call.number_rows == 0 {
            return self.function.invoke_with_args(call);
        }
        let (Cost::Bytes(cost) | Cost::PeakBytes(cost) | Cost::Steps(cost)) = self.cost;
        let arguments = call.args.iter().map(measure).collect::<Result<Vec<_>>>()?;
        let costs = Vec::from_iter((0..call.number_rows).map(|row| cost(&Row(&arguments, row)).max(0.0)));
        match (self.cost, costs.iter().sum::<f64>()) {
            (Cost::Steps(_), steps) if steps > MAX_STEPS => self.refusal(),
            (Cost::Bytes(_) | Cost::PeakBytes(_), bytes) if bytes > max_bytes() as f64 => {
                Ok(self.invoke_in_parts(&call, &costs, 0..costs.len())?.into())
            }
            (Cost::Bytes(_) | Cost::PeakBytes(_), bytes) => {
                let _claim = eddyline_memory::claim(bytes as u64).map_err(external)?;
                self.function.invoke_with_args(call)
            }
            (Cost::Steps(_), _) => {
                // Stop here if the query was killed. A call cannot be interrupted, and one expression may make many
                // slow calls in a row.
                eddyline_memory::check().map_err(external)?;
                self.function.invoke_with_args(call)
            }
        }
    }
}

impl PartialEq for Checked {
    fn eq(&self, other: &Self) -> bool {
        self.function == other.function
    }
}

impl Eq for Checked {}

impl Hash for Checked {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.function.hash(state);
    }
}
