//! Measures batches in bytes, and estimates what evaluating expressions on one will allocate.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, OffsetSizeTrait, RecordBatch};
use arrow::compute::concat;
use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, InListExpr, LikeExpr, Literal};
use eddyline_memory::claim;

use crate::failure::external;

/// The bytes per row that each node of an expression is assumed to allocate, not counting the text of a literal.
const VALUE_BYTES: u64 = 16;
/// The most bytes that [`Growth::evaluate`] aims to allocate for one slice of a batch. A slice of a single row may need
/// more.
const STEP_BYTES: u64 = 16 << 20;

/// The size of all the values of an array, and a bound on the size of the largest.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub total: u64,
    pub widest: u64,
}

/// What to measure. `Total` finds only `Size::total`, and leaves `Size::widest` meaningless. `Widest` finds both, which
/// takes a pass over the array.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Total,
    Widest,
}

/// Counts the elements that `offsets` cover: `total` is the count for all rows, and `widest` is the count for the
/// longest row.
fn spans<O: OffsetSizeTrait>(offsets: &[O], detail: Detail) -> Size {
    let length = |first: O, last: O| (last - first).as_usize() as u64;
    let rows = offsets.windows(2).take(if detail == Detail::Widest { usize::MAX } else { 0 });
    let widest = rows.map(|pair| length(pair[0], pair[1])).max().unwrap_or(0);
    Size { total: length(offsets[0], offsets[offsets.len() - 1]), widest }
}

fn of_list<O: OffsetSizeTrait>(offsets: &[O], values: &dyn Array, detail: Detail) -> Size {
    let counts = spans(offsets, detail);
    let elements = measure(&values.slice(offsets[0].as_usize(), counts.total as usize), detail);
    Size { total: elements.total, widest: elements.total.min(counts.widest.saturating_mul(elements.widest)) }
}

fn of_views(views: &[u128]) -> Size {
    let lengths = views.iter().map(|view| u64::from(*view as u32));
    Size { total: lengths.clone().sum(), widest: lengths.max().unwrap_or(0) }
}

fn of_columns<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>, detail: Detail) -> Size {
    let add = |sum: Size, size: Size| Size { total: sum.total + size.total, widest: sum.widest + size.widest };
    columns.into_iter().map(|column| measure(column, detail)).fold(Size::default(), add)
}

/// The size of `array`. If `array` is a slice of a list or view array, only the values in the slice count. Arrow's own
/// size functions would also count the rest of the shared buffers.
fn measure(array: &dyn Array, detail: Detail) -> Size {
    let variable = match array.data_type() {
        DataType::Utf8 => spans(array.as_string::<i32>().value_offsets(), detail),
        DataType::LargeUtf8 => spans(array.as_string::<i64>().value_offsets(), detail),
        DataType::Binary => spans(array.as_binary::<i32>().value_offsets(), detail),
        DataType::LargeBinary => spans(array.as_binary::<i64>().value_offsets(), detail),
        DataType::Utf8View => of_views(array.as_string_view().views()),
        DataType::BinaryView => of_views(array.as_binary_view().views()),
        DataType::List(_) => of_list(array.as_list::<i32>().value_offsets(), array.as_list::<i32>().values(), detail),
        DataType::LargeList(_) => {
            of_list(array.as_list::<i64>().value_offsets(), array.as_list::<i64>().values(), detail)
        }
        DataType::Map(..) => of_list(array.as_map().value_offsets(), array.as_map().entries(), detail),
        DataType::Struct(_) => of_columns(array.as_struct().columns(), detail),
        _ => Size::default(),
    };
    let fixed = array.data_type().primitive_width().unwrap_or(4) as u64;
    Size { total: variable.total + fixed * array.len() as u64, widest: variable.widest + fixed }
}

/// The size of the columns' values.
pub fn bytes<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>) -> u64 {
    of_columns(columns, Detail::Total).total
}

/// A bound on the size of one row of these columns.
pub fn widest_row<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>) -> u64 {
    of_columns(columns, Detail::Widest).widest
}

/// Estimates how much memory some expressions allocate when they are evaluated on a batch. Functions whose result can
/// be far larger than their arguments check their own cost; see `functions::limits`.
#[derive(Debug, Clone, Copy)]
pub struct Growth {
    /// The bytes allocated for each row, regardless of the row's values. Most of them go to literals, which DataFusion
    /// repeats for every row.
    pub per_row: u64,
    /// How many copies of the input may be made: the number of references to the most used column, or 1 if the
    /// expressions use no column.
    pub copies: u64,
}

impl Growth {
    pub fn of<'a>(exprs: impl IntoIterator<Item = &'a Arc<dyn PhysicalExpr>>) -> Self {
        let (mut per_row, mut uses) = (0, HashMap::<usize, u64>::new());
        let mut pending: Vec<_> = exprs.into_iter().collect();
        while let Some(expr) = pending.pop() {
            if let Some(column) = expr.downcast_ref::<Column>() {
                *uses.entry(column.index()).or_default() += 1;
                continue;
            }
            let text_bytes = expr.downcast_ref::<Literal>().map_or(0, |it| it.value().size() - size_of_val(it.value()));
            per_row += VALUE_BYTES + text_bytes as u64;
            // A comparison does not expand its literals into arrays, so they cost nothing per row.
            let compares = expr.is::<InListExpr>()
                || expr.is::<LikeExpr>()
                || expr.downcast_ref::<BinaryExpr>().is_some_and(|binary| binary.op().supports_propagation());
            pending.extend(expr.children().into_iter().filter(|operand| !(compares && operand.is::<Literal>())));
        }
        Self { per_row, copies: uses.into_values().max().unwrap_or(1) }
    }

    pub fn cost(&self, batch: &RecordBatch) -> u64 {
        self.per_row * batch.num_rows() as u64 + self.copies * bytes(batch.columns())
    }

    /// Splits `batch` into slices, and returns them in order, each with its [`Self::cost`]. A slice costs at most
    /// `step_bytes`, unless it is a single row.
    pub fn split(&self, batch: RecordBatch, step_bytes: u64) -> Vec<(RecordBatch, u64)> {
        let (mut pending, mut slices) = (vec![batch], Vec::new());
        while let Some(batch) = pending.pop() {
            match (self.cost(&batch), batch.num_rows()) {
                (cost, rows @ 2..) if cost > step_bytes => {
                    pending.extend([batch.slice(rows / 2, rows - rows / 2), batch.slice(0, rows / 2)]);
                }
                (cost, _) => slices.push((batch, cost)),
            }
        }
        slices
    }

    /// Evaluates `expr` on `batch` slice by slice, to bound the memory used. `self` must have been built from `expr`.
    pub fn evaluate(&self, expr: &dyn PhysicalExpr, batch: RecordBatch) -> Result<ArrayRef> {
        let mut results = Vec::new();
        for (slice, cost) in self.split(batch, STEP_BYTES) {
            let _claim = claim(if cost > STEP_BYTES { cost } else { 0 }).map_err(external)?;
            results.push(expr.evaluate(&slice)?.into_array(slice.num_rows())?);
        }
        Ok(concat(&results.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }
}
