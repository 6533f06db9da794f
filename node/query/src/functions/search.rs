//! Searches lists for a value. The first two arguments of each function are a list and a value of its element type. A
//! NULL value matches NULL elements.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListArray, make_comparator};
use arrow::compute::{SortOptions, concat};
use arrow::datatypes::DataType;
use datafusion::common::exec_err;
use datafusion::error::Result;

use super::float::as_sort_key;
use super::list::{gather, list_of};
use super::{Arguments, Function};

pub const ALL: &[&Function] = &[&POSITION, &POSITIONS, &REMOVE, &REPLACE];

/// `array_position(list, value, start)`.
pub const POSITION: Function = Function::new(
    "position_in_list",
    |_| DataType::Int64,
    |call| {
        let search = ListSearch::of(call)?;
        let positions = call.integers(2).enumerate().map(|(row, start)| match start {
            _ if search.lists.is_null(row) => Ok(None),
            Some(start) => Ok(search.positions(row).find(|position| *position >= start)),
            None => exec_err!("the position to start at cannot be NULL"),
        });
        Ok(Arc::new(positions.collect::<Result<Int64Array>>()?))
    },
);

pub const POSITIONS: Function = Function::new(
    "positions_in_list",
    |_| list_of(DataType::Int64),
    |call| {
        let search = ListSearch::of(call)?;
        let lists = (0..call.rows).map(|row| search.lists.is_valid(row).then(|| search.positions(row).map(Some)));
        Ok(Arc::new(ListArray::from_iter_primitive::<arrow::datatypes::Int64Type, _, _>(lists)))
    },
);

pub const REMOVE: Function = Function::new("list_without", plain_list, |call| {
    let search = ListSearch::of(call)?;
    let kept =
        |row| search.elements(row).filter(|element| !search.is_found(*element, row)).map(|at| at as u32).collect();
    gather(&search.lists, search.lists.values(), (0..call.rows).map(kept).collect())
});

/// `array_replace(list, value, replacement)`.
pub const REPLACE: Function = Function::new("list_replaced", plain_list, |call| {
    let search = ListSearch::of(call)?;
    let elements = search.lists.values();
    let source = |element, row| if search.is_found(element, row) { elements.len() + row } else { element } as u32;
    let sources = (0..call.rows).map(|row| search.elements(row).map(|element| source(element, row)).collect());
    gather(&search.lists, &concat(&[elements, &call.array(2)?])?, sources.collect())
});

fn plain_list(arguments: &[DataType]) -> DataType {
    list_of(arguments[1].clone())
}

struct ListSearch {
    lists: ListArray,
    /// `compare(element, row)` compares one list element with the value sought in `row`. `element` is an index into
    /// `lists.values()`.
    compare: arrow::array::DynComparator,
}

impl ListSearch {
    fn of(call: &Arguments) -> Result<Self> {
        let (lists, sought): (ListArray, ArrayRef) = (call.array(0)?.as_list().clone(), call.array(1)?);
        let compare = make_comparator(&as_sort_key(lists.values()), &as_sort_key(&sought), SortOptions::default())?;
        Ok(Self { lists, compare })
    }

    fn elements(&self, row: usize) -> Range<usize> {
        let offsets = self.lists.offsets();
        if self.lists.is_valid(row) { offsets[row] as usize..offsets[row + 1] as usize } else { 0..0 }
    }

    fn is_found(&self, element: usize, row: usize) -> bool {
        (self.compare)(element, row).is_eq()
    }

    /// The positions of the matches in the row's list, counted from 1.
    fn positions(&self, row: usize) -> impl Iterator<Item = i64> {
        (1..)
            .zip(self.elements(row))
            .filter(move |(_, element)| self.is_found(*element, row))
            .map(|(position, _)| position)
    }
}
