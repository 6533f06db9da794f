//! Functions on values of any type.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::kernels::cmp::{gt, lt};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortOptions, is_not_null, is_null, or_kleene, prep_null_mask_filter};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::exec_err;
use datafusion::error::Result;

use super::float::as_sort_key;
use super::list::{list_of, map_leaves};
use super::{Function, boolean, first, last};

pub const ALL: &[&Function] =
    &[&COALESCE, &EXACT_KEY, &EXTREME, &FROM_ROW_KEY, &FROM_ROW_KEYS, &ONLY_VALUE, &PREWHERE, &ROW_KEY, &TAGGED];

/// `COALESCE` without short-circuiting: all its arguments are evaluated.
pub const COALESCE: Function = Function::new("first_not_null", first, |call| {
    (1..call.values.len()).try_fold(call.array(0)?, |found, next| match found.logical_null_count() {
        0 => Ok(found),
        _ => Ok(zip(&is_not_null(&found)?, &found, &*call.datum(next))?),
    })
});

/// Implements `greatest` and `least`, which skip NULLs. Takes each value followed by its sort key, and finally the
/// function's name. Returns the value with the greatest or the least sort key.
pub const EXTREME: Function = Function::new("extreme_value", first, |call| {
    let last = call.values.len() - 1;
    let beats = if call.option(last) == "greatest" { gt } else { lt };
    let (mut best, mut best_key) = (call.array(0)?, call.array(1)?);
    for position in (2..last).step_by(2) {
        let key = call.array(position + 1)?;
        let wins = or_kleene(&is_null(&best_key)?, &beats(&key, &best_key)?)?;
        let wins = if wins.null_count() > 0 { prep_null_mask_filter(&wins) } else { wins };
        (best, best_key) = (zip(&wins, &call.array(position)?, &best)?, zip(&wins, &key, &best_key)?);
    }
    Ok(best)
});

/// Takes a scalar subquery's first value and its row count. Returns the value, or fails if there were several rows.
pub const ONLY_VALUE: Function = Function::new("only_value", first, |call| {
    if call.integers(1).flatten().any(|rows| rows > 1) {
        return exec_err!("a scalar subquery returned more than one row");
    }
    call.array(0)
});

/// Marks a PREWHERE condition, so that the scan evaluates it first. It returns its argument unchanged.
pub const PREWHERE: Function = Function::new("prewhere", boolean, |call| call.array(0));

/// Returns its first argument. The second argument is a constant tag, which makes two identical volatile expressions
/// look different. Without tags, DataFusion would treat two columns of `random()` as equal, and could sort by the wrong
/// column.
pub const TAGGED: Function = Function::new("tagged", first, |call| call.array(0));

/// Encodes each row's arguments as one byte string. Comparing two such strings is the same as comparing the arguments
/// one by one, from the first. The result is never NULL. A NULL argument equals another NULL, and sorts last.
pub const ROW_KEY: Function = Function::new(
    "row_key",
    |_| DataType::Binary,
    |call| {
        let columns = (0..call.values.len()).map(|position| Ok(as_sort_key(&call.array(position)?)));
        encode(&columns.collect::<Result<Vec<_>>>()?)
    },
);

/// Like [`ROW_KEY`] of one argument, except that 0 and -0 get different keys.
pub const EXACT_KEY: Function = Function::new("exact_key", |_| DataType::Binary, |call| encode(&[call.array(0)?]));

/// Decodes a [`ROW_KEY`] or an [`EXACT_KEY`], and returns its last field. Takes the key, and for each field the value
/// to use if the key is NULL, which also gives the field's type.
pub const FROM_ROW_KEY: Function =
    Function::new("from_row_key", last, |call| decode(&call.array(0)?, &call.values[1..]));

/// Like [`FROM_ROW_KEY`], for each element of a list.
pub const FROM_ROW_KEYS: Function = Function::new(
    "from_row_keys",
    |arguments| list_of(last(arguments)),
    |call| map_leaves(&call.array(0)?, &|keys| decode(keys, &call.values[1..])),
);

fn decode(keys: &ArrayRef, nulls: &[ArrayRef]) -> Result<ArrayRef> {
    let converter = converter(nulls)?;
    let (parser, of_nulls) = (converter.parser(), converter.convert_columns(nulls)?);
    let rows = keys.as_binary::<i32>().iter().map(|key| key.map_or(of_nulls.row(0), |key| parser.parse(key)));
    Ok(converter.convert_rows(rows)?.swap_remove(nulls.len() - 1))
}

fn encode(columns: &[ArrayRef]) -> Result<ArrayRef> {
    Ok(Arc::new(converter(columns)?.convert_columns(columns)?.try_into_binary()?))
}

fn converter(columns: &[ArrayRef]) -> Result<RowConverter> {
    let field =
        |column: &ArrayRef| SortField::new_with_options(column.data_type().clone(), SortOptions::new(false, false));
    Ok(RowConverter::new(columns.iter().map(field).collect())?)
}
