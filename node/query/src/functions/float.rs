//! Float functions, and PostgreSQL's ordering of floats.
//!
//! In PostgreSQL, NaN is greater than every number, and -0.0 equals 0. Arrow orders floats by their bits, so a NaN with
//! its sign bit set would sort first, and -0.0 before 0. Stored NaNs never have the sign bit. The analyzer clears the
//! sign of computed NaNs with [`UNSIGNED_NAN`]. In sort and grouping keys, it also turns -0.0 into 0 with [`SORT_KEY`].

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use datafusion::common::{Column, exec_err};
use datafusion::logical_expr::Expr;

use super::{Function, both, first};

pub const ALL: &[&Function] = &[&WIDTH_BUCKET, &ELEMENTARY, &UNSIGNED_NAN, &SORT_KEY, &ROUND_TO_EVEN];

pub const UNSIGNED_NAN: Function = Function::new("unsigned_nan", first, |call| Ok(clear_signs(&call.values[0], -0.0)));
pub const SORT_KEY: Function = Function::new("sort_key", first, |call| Ok(as_sort_key(&call.values[0])));
pub const ROUND_TO_EVEN: Function = Function::new("round_to_even", first, |call| {
    Ok(Arc::new(call.values[0].as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even)))
});

/// A math function such as `sqrt` or `power`. Takes one or two doubles, and the function's name. An argument outside
/// the function's domain is an error.
pub const ELEMENTARY: Function = Function::new("elementary", first, |call| {
    let last = call.values.len() - 1;
    let name = call.option(last);
    let Some(function) = elementary(name, last) else { return exec_err!("there is no function {name}") };
    let is_logarithm = name.starts_with('l');
    let arguments = both(call.primitives::<Float64Type>(0), call.primitives::<Float64Type>(last - 1));
    call.map_to::<Float64Type, _>(arguments, |(x, y)| match function(x, y) {
        result if result.is_finite() && !(is_logarithm && x == 0.0) => Ok(result),
        _ if x.is_nan() || y.is_nan() => Ok(f64::NAN),
        result if result.is_nan() || is_logarithm && x.is_finite() && y.is_finite() || name == "power" && x == 0.0 => {
            exec_err!("{name} is not defined for {}", if last == 1 { x.to_string() } else { format!("{x} and {y}") })
        }
        result => Ok(result),
    })
});

pub fn is_elementary(name: &str, arguments: usize) -> bool {
    elementary(name, arguments).is_some()
}

/// Looks up a math function by name and arity. A unary function ignores its second parameter.
fn elementary(name: &str, arguments: usize) -> Option<fn(f64, f64) -> f64> {
    Some(match (name, arguments) {
        ("acos", 1) => |x, _| x.acos(),
        ("acosh", 1) => |x, _| x.acosh(),
        ("asin", 1) => |x, _| x.asin(),
        ("asinh", 1) => |x, _| x.asinh(),
        ("atan", 1) => |x, _| x.atan(),
        ("atan2", 2) => f64::atan2,
        ("atanh", 1) => |x, _| x.atanh(),
        ("cbrt", 1) => |x, _| x.cbrt(),
        ("cos", 1) => |x, _| x.cos(),
        ("cosh", 1) => |x, _| x.cosh(),
        ("cot", 1) => |x, _| x.tan().recip(),
        ("degrees", 1) => |x, _| x.to_degrees(),
        ("exp", 1) => |x, _| x.exp(),
        ("ln", 1) => |x, _| x.ln(),
        ("log", 2) => |base, x| if base == 10.0 { x.log10() } else { x.log2() / base.log2() },
        ("log10", 1) => |x, _| x.log10(),
        ("log2", 1) => |x, _| x.log2(),
        ("power", 2) => f64::powf,
        ("radians", 1) => |x, _| x.to_radians(),
        ("sin", 1) => |x, _| x.sin(),
        ("sinh", 1) => |x, _| x.sinh(),
        ("sqrt", 1) => |x, _| x.sqrt(),
        ("tan", 1) => |x, _| x.tan(),
        ("tanh", 1) => |x, _| x.tanh(),
        _ => return None,
    })
}

/// The column that `key` sorts by, if `key` is just a column, possibly wrapped in [`SORT_KEY`] and [`UNSIGNED_NAN`].
pub fn sorted_column(key: &Expr) -> Option<&Column> {
    match SORT_KEY.arguments(key).or(UNSIGNED_NAN.arguments(key)) {
        Some([inner]) => sorted_column(inner),
        _ => key.try_as_col(),
    }
}

/// Canonicalizes NaNs and zeros, so that floats that are equal in SQL have the same bits.
pub fn as_sort_key(values: &ArrayRef) -> ArrayRef {
    clear_signs(values, 0.0)
}

/// Clears the sign of each NaN, and adds `zero` to every other float, also within lists and structs. Adding 0.0 turns
/// -0.0 into 0.0, whereas adding -0.0 changes nothing.
fn clear_signs(values: &ArrayRef, zero: f32) -> ArrayRef {
    if let Some(lists) = values.as_list_opt::<i32>() {
        let (element, offsets, elements, nulls) = lists.clone().into_parts();
        return Arc::new(ListArray::new(element, offsets, clear_signs(&elements, zero), nulls));
    }
    if let Some(structs) = values.as_struct_opt().filter(|structs| structs.num_columns() > 0) {
        let columns = structs.columns().iter().map(|column| clear_signs(column, zero)).collect();
        return Arc::new(StructArray::new(structs.fields().clone(), columns, structs.nulls().cloned()));
    }
    match (values.as_primitive_opt::<Float32Type>(), values.as_primitive_opt::<Float64Type>()) {
        (Some(narrow), _) => {
            Arc::new(narrow.unary::<_, Float32Type>(|value| if value.is_nan() { f32::NAN } else { value + zero }))
        }
        (_, Some(wide)) => Arc::new(
            wide.unary::<_, Float64Type>(|value| if value.is_nan() { f64::NAN } else { value + f64::from(zero) }),
        ),
        _ => values.clone(),
    }
}

/// `width_bucket`. Takes a value, the two bounds, and the number of buckets.
pub const WIDTH_BUCKET: Function = Function::new(
    "bucket_of",
    |_| DataType::Int64,
    |call| {
        let float = |position| call.primitives::<Float64Type>(position);
        let rows = super::both(super::both(float(0), call.integers(3)), super::both(float(1), float(2)));
        call.map_to::<arrow::datatypes::Int64Type, _>(rows, |((value, count), (from, to))| {
            if !(1..i32::MAX.into()).contains(&count) || value.is_nan() || !(to - from).is_finite() || from == to {
                return exec_err!("width_bucket takes a number, two different finite bounds, and a positive count");
            }
            let (is_before, is_past) =
                if from < to { (value < from, value >= to) } else { (value > from, value <= to) };
            let within = (count as f64 * ((value - from) / (to - from))) as i64;
            Ok(if is_before {
                0
            } else if is_past {
                count + 1
            } else {
                within.min(count - 1) + 1
            })
        })
    },
);
