//! Functions on lists. Some compute the result of an ordered aggregate, such as `string_agg` or `percentile_disc`, from
//! the list that `array_agg` has collected for each group.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, ListArray, ListBuilder, StringArray, StringBuilder,
    UInt32Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{SortOptions, take};
use arrow::datatypes::{DataType, Field, Float64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::common::exec_err;
use datafusion::error::Result;

use super::{Arguments, Function, boolean, both, invalid, map, text};

pub const ALL: &[&Function] = &[&ARRANGE, &ELEMENT, &JOIN_TEXTS, &MODE, &PERCENTILE_CONT, &PERCENTILE_DISC, &QUANTIFY];

pub fn list_of(element: DataType) -> DataType {
    DataType::new_list(element, true)
}

pub fn element_type(arguments: &[DataType]) -> DataType {
    match &arguments[0] {
        DataType::List(element) => element.data_type().clone(),
        other => other.clone(),
    }
}

/// Sorts each list, for an aggregate's ORDER BY. Takes a list of `(value, key, …)` structs and a constant string with
/// one letter for each key, and returns the list of values.
///
/// The letter `a` sorts its key in ascending order, and `d` in descending order. `A` and `D` do the same with NULLs
/// first. If the string ends with `!`, only one value is kept for each distinct combination of keys.
pub const ARRANGE: Function = Function::new(
    "arrange",
    |arguments| match element_type(arguments) {
        DataType::Struct(fields) => list_of(fields[0].data_type().clone()),
        other => other,
    },
    arrange,
);

/// `list[position]`, counted from 1. A position out of range gives NULL.
pub const ELEMENT: Function = Function::new("element", element_type, |call| {
    let mut positions = call.integers(1);
    pick(call, |_| Ok(positions.next().flatten().and_then(|position| usize::try_from(position.checked_sub(1)?).ok())))
});

/// Computes `string_agg` from a group's list of `(text, delimiter)` structs. NULL texts are skipped. Each text but the
/// first is preceded by its own delimiter.
pub const JOIN_TEXTS: Function = Function::new("join_texts", text, |call| {
    map::<StringArray, _, _>(call.lists(0), |parts| {
        let [texts, delimiters] = [0, 1].map(|field| parts.as_struct().column(field).as_string::<i32>());
        let mut present = texts.iter().zip(delimiters).filter_map(|(text, delimiter)| Some((text?, delimiter)));
        let first = present.next().map(|(text, _)| text.to_owned());
        Ok(first.map(|first| present.fold(first, |all, (text, delimiter)| all + delimiter.unwrap_or_default() + text)))
    })
});

/// Computes `mode` from a group's values. Takes them as a sorted list without NULLs.
pub const MODE: Function = Function::new("most_frequent", element_type, |call| {
    pick(call, |values| {
        let Some(values) = values else { return Ok(None) };
        let runs = arrow::compute::partition(&[values])?.ranges();
        Ok(runs.into_iter().rev().max_by_key(|run| run.len()).map(|run| run.start))
    })
});

/// Computes `percentile_disc` from a group's values. Takes them as a sorted list without NULLs, and a fraction.
pub const PERCENTILE_DISC: Function = Function::new("discrete_percentile", element_type, |call| {
    let mut fractions = call.primitives::<Float64Type>(1);
    pick(call, |values| {
        let Some((values, fraction)) = values.zip(fractions.next().flatten()) else { return Ok(None) };
        Ok(Some(((checked_fraction(fraction)? * values.len() as f64).ceil() as usize).saturating_sub(1)))
    })
});

/// Computes `percentile_cont` from a group's values. Takes a list of floats in any order, a fraction, and `asc` or
/// `desc`.
pub const PERCENTILE_CONT: Function = Function::new("continuous_percentile", element_type, |call| {
    let is_descending = call.option(2) == "desc";
    let order = |left: &f64, right: &f64| if is_descending { right.total_cmp(left) } else { left.total_cmp(right) };
    map::<Float64Array, _, _>(both(call.lists(0), call.primitives::<Float64Type>(1)), |(values, fraction)| {
        let mut values: Vec<_> = values.as_primitive::<Float64Type>().iter().flatten().collect();
        let Some(last) = values.len().checked_sub(1) else { return Ok(None) };
        let position = checked_fraction(fraction)? * last as f64;
        let (_, lower, after) = values.select_nth_unstable_by(position as usize, order);
        let upper = after.iter().copied().min_by(order).filter(|_| position.fract() > 0.0);
        Ok(Some(upper.map_or(*lower, |upper| *lower + position.fract() * (upper - *lower))))
    })
});

/// `value op ANY (list)`, in three-valued logic. Takes the value, a list of the same type, and the operator.
pub const QUANTIFY: Function = Function::new("any_element", boolean, |call| {
    use arrow::compute::kernels::cmp::{eq, gt, gt_eq, lt, lt_eq, neq};
    use arrow::compute::kernels::comparison::{ilike, like, nilike, nlike};
    let compare = match call.option(2) {
        "=" => eq,
        "!=" => neq,
        "<" => lt,
        "<=" => lt_eq,
        ">" => gt,
        ">=" => gt_eq,
        "~~" => like,
        "~~*" => ilike,
        "!~~" => nlike,
        _ => nilike,
    };
    let values = super::float::as_sort_key(&call.array(0)?);
    map::<BooleanArray, _, _>(call.lists(1).enumerate().map(|(row, list)| Some((row, list?))), |(row, elements)| {
        let outcomes =
            compare(&arrow::array::Scalar::new(values.slice(row, 1)), &super::float::as_sort_key(&elements))?;
        Ok((outcomes.true_count() > 0).then_some(true).or((outcomes.null_count() == 0).then_some(false)))
    })
});

fn checked_fraction(fraction: f64) -> Result<f64> {
    if (0.0..=1.0).contains(&fraction) {
        Ok(fraction)
    } else {
        exec_err!("a percentile is from 0 to 1, not {fraction}")
    }
}

/// Picks one element from each list in the first argument. `choose` is called for every row, in order, and returns an
/// index from 0.
fn pick(call: &Arguments, mut choose: impl FnMut(Option<ArrayRef>) -> Result<Option<usize>>) -> Result<ArrayRef> {
    let lists = call.array(0)?;
    let lists = lists.as_list::<i32>();
    let positions = lists.iter().zip(lists.offsets().iter()).map(|(list, start)| {
        let length = list.as_ref().map_or(0, |list| list.len());
        Ok(choose(list)?.filter(|position| *position < length).map(|position| *start as u32 + position as u32))
    });
    Ok(take(lists.values(), &positions.collect::<Result<UInt32Array>>()?, None)?)
}

fn arrange(call: &Arguments) -> Result<ArrayRef> {
    let (lists, letters) = (compact(call.array(0)?.as_list())?, call.option(1));
    let (values, keys) = lists.values().as_struct().columns().split_at(1);
    let fields = keys.iter().zip(letters.chars()).map(|(key, letter)| {
        let options = SortOptions::new(letter.eq_ignore_ascii_case(&'d'), letter.is_uppercase());
        SortField::new_with_options(key.data_type().clone(), options)
    });
    let keys = RowConverter::new(fields.collect())?.convert_columns(keys)?;
    let arranged = lists.offsets().windows(2).map(|bounds| {
        let mut positions = Vec::from_iter(bounds[0] as u32..bounds[1] as u32);
        positions.sort_by_key(|position| keys.row(*position as usize));
        if letters.ends_with('!') {
            positions.dedup_by_key(|position| keys.row(*position as usize));
        }
        positions
    });
    gather(&lists, &values[0], arranged.collect())
}

/// Builds one list for each row from the `values` at that row's `positions`. A row that is NULL in `like` is NULL in
/// the result.
pub fn gather(like: &ListArray, values: &ArrayRef, positions: Vec<Vec<u32>>) -> Result<ArrayRef> {
    let offsets = OffsetBuffer::from_lengths(positions.iter().map(Vec::len));
    let values = take(values, &UInt32Array::from(positions.concat()), None)?;
    let element = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(element, offsets, values, like.nulls().cloned())?))
}

/// Copies `lists` into an array whose child array holds only the elements of these lists. If `lists` is a slice, its
/// own child array may also hold the elements of rows outside the slice.
pub fn compact(lists: &ListArray) -> Result<ListArray> {
    Ok(take(lists, &UInt32Array::from_iter_values(0..lists.len() as u32), None)?.as_list().clone())
}

/// Applies `convert` to the values under all levels of list, or to `values` itself if it is not a list.
pub fn map_leaves(values: &ArrayRef, convert: &dyn Fn(&ArrayRef) -> Result<ArrayRef>) -> Result<ArrayRef> {
    let Some(lists) = values.as_list_opt::<i32>() else { return convert(values) };
    let (_, offsets, elements, nulls) = compact(lists)?.into_parts();
    let elements = map_leaves(&elements, convert)?;
    let element = Arc::new(Field::new_list_field(elements.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(element, offsets, elements, nulls)?))
}

pub fn of_texts(lists: Vec<Option<Vec<Option<String>>>>) -> ArrayRef {
    let mut builder = ListBuilder::new(StringBuilder::new());
    builder.extend(lists);
    Arc::new(builder.finish())
}

/// Parses an array literal such as `{a,"b c",NULL}` or `[1, 2]` into its elements. A nested array is returned as text.
pub fn parse(text: &str) -> Result<Vec<Option<String>>> {
    let inner = text.trim().strip_prefix(['{', '[']).and_then(|rest| rest.strip_suffix(['}', ']']));
    let inner = inner.ok_or_else(|| invalid(text, "array"))?.trim();
    if inner.is_empty() {
        return Ok(Vec::new());
    }
    let (mut elements, mut start, mut depth) = (Vec::new(), 0, 0_usize);
    let (mut is_quoted, mut is_escaped) = (false, false);
    for (position, char) in inner.char_indices().chain([(inner.len(), ',')]) {
        match char {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' => is_escaped = true,
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '{' => depth += 1,
            '}' => depth = depth.checked_sub(1).ok_or_else(|| invalid(text, "array"))?,
            ',' if depth == 0 => {
                elements.push(unquoted(inner[start..position].trim()));
                start = position + 1;
            }
            _ => {}
        }
    }
    if start > inner.len() { Ok(elements) } else { Err(invalid(text, "array")) }
}

fn unquoted(element: &str) -> Option<String> {
    if element.starts_with('{') {
        return Some(element.to_owned());
    }
    let (mut chars, mut text) = (element.chars(), String::new());
    while let Some(char) = chars.next() {
        text.extend(if char == '\\' { chars.next() } else { (char != '"').then_some(char) });
    }
    (!element.eq_ignore_ascii_case("null")).then_some(text)
}
