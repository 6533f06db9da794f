//! NaN is greater than every number, and -0.0 equals 0. Arrow orders floats by their bits, so a NaN with its sign set
//! would be the least, and -0.0 would come before 0. Stored NaNs never have the sign. The analyzer has it cleared on
//! computed ones, and on the zeros of keys.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray};
use arrow::datatypes::{Float32Type, Float64Type};
use datafusion::common::Column;
use datafusion::logical_expr::Expr;

use super::{Function, first};

pub const ALL: &[&Function] = &[&UNSIGNED_NAN, &SORT_KEY, &ROUND_TO_EVEN];

pub const UNSIGNED_NAN: Function = Function::new("unsigned_nan", first, |call| Ok(clear_signs(&call.values[0], -0.0)));
pub const SORT_KEY: Function = Function::new("sort_key", first, |call| Ok(as_sort_key(&call.values[0])));
pub const ROUND_TO_EVEN: Function = Function::new("round_to_even", first, |call| {
    Ok(Arc::new(call.values[0].as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even)))
});

/// The column by which `key` sorts, if it does no more than `as_sort_key` to one.
pub fn sorted_column(key: &Expr) -> Option<&Column> {
    match SORT_KEY.arguments(key).or(UNSIGNED_NAN.arguments(key)) {
        Some([inner]) => sorted_column(inner),
        _ => key.try_as_col(),
    }
}

/// The values with one form for those that tie.
pub fn as_sort_key(values: &ArrayRef) -> ArrayRef {
    clear_signs(values, 0.0)
}

/// Adding 0.0 turns -0.0 into 0.0, and adding -0.0 changes nothing.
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
