//! Evaluates window functions over any window frame, including those with `EXCLUDE`.
//!
//! DataFusion slides a frame by subtracting the rows that leave it. For floats that loses precision, and an infinity
//! never leaves the sum. Here each frame's aggregate is merged from the partial states in a segment tree, so nothing is
//! subtracted.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, UInt64Array, make_comparator};
use arrow::compute::{SortOptions, filter, partition, take};
use arrow::datatypes::{FieldRef, Int64Type, Schema};
use datafusion::common::{ScalarValue, exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::logical_expr::function::{ExpressionArgs, PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::{Accumulator, PartitionEvaluator, Signature, Volatility, WindowUDF, WindowUDFImpl};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::{Column, Literal};
use eddyline_memory::{check, claim};
use serde::{Deserialize, Serialize};

use crate::expr::size::{bytes, widest_row};
use crate::failure::external;

/// The segment tree's fan-out: how many rows, or states of the level below, are merged into one state.
const BLOCK: usize = 32;
/// The bytes needed per row, to hold the bounds of its frame and the position of its result.
const ROW_BYTES: u64 = 96;

/// Describes a call of the window function. The call's arguments are, in order:
/// 1. this struct, as JSON;
/// 2. a NULL of the result type;
/// 3. a boolean that says whether the row counts, for FILTER and IGNORE NULLS;
/// 4. the function's own arguments, `arguments` in number;
/// 5. the window's sort keys, `keys` in number;
/// 6. two arguments for each [`Bound::Value`]: the sort key, and the bound itself, such as `key - 5` for `5 PRECEDING`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Frame {
    pub function: Evaluation,
    pub arguments: usize,
    pub keys: usize,
    pub start: Bound,
    pub end: Bound,
    pub exclusion: Exclusion,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Evaluation {
    Aggregate {
        name: String,
        is_distinct: bool,
    },
    /// `nth_value(value, n)` over the frame. The count starts at the frame's end if `from_end` is set, and leaves out
    /// the rows that IGNORE NULLS skips. `first_value` and `last_value` are both evaluated this way, with `n` = 1.
    Nth {
        from_end: bool,
    },
    /// `lead(value, offset)`, where a negative offset gives `lag`. It ignores the frame.
    Lead,
}

/// The start or the end of a frame. `Rows(n)` lies `n` rows after the current row, and `Groups(n)` lies `n` peer groups
/// after the current row's group. A negative `n` means PRECEDING.
///
/// `Value` stands for `RANGE n PRECEDING` or `RANGE n FOLLOWING`. It holds the sort order but not `n`, because the call
/// gets a value such as `key - n` as an argument; see [`Frame`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Bound {
    Unbounded,
    Rows(i64),
    Groups(i64),
    Value { descending: bool, nulls_first: bool },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Exclusion {
    #[default]
    NoOthers,
    CurrentRow,
    Group,
    Ties,
}

pub fn function() -> Arc<WindowUDF> {
    Arc::new(OverFrame(Signature::variadic_any(Volatility::Immutable)).into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct OverFrame(Signature);

impl WindowUDFImpl for OverFrame {
    fn name(&self) -> &str {
        "over_frame"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    /// Replaces the first argument, the [`Frame`] as JSON, with NULL. DataFusion would otherwise copy it for every row.
    fn expressions(&self, call: ExpressionArgs<'_>) -> Vec<Arc<dyn PhysicalExpr>> {
        let nothing = Arc::new(Literal::new(ScalarValue::Null)) as _;
        std::iter::once(nothing).chain(call.input_exprs().iter().skip(1).cloned()).collect()
    }

    fn field(&self, call: WindowUDFFieldArgs<'_>) -> Result<FieldRef> {
        Ok(Arc::new(call.input_fields()[1].as_ref().clone().with_name(call.name()).with_nullable(true)))
    }

    fn partition_evaluator(&self, call: PartitionEvaluatorArgs<'_>) -> Result<Box<dyn PartitionEvaluator>> {
        static AGGREGATES: LazyLock<Vec<Arc<datafusion::logical_expr::AggregateUDF>>> =
            LazyLock::new(all_default_aggregate_functions);
        let json = call.input_exprs()[0].downcast_ref::<Literal>().and_then(|text| text.value().try_as_str()?);
        let frame: Frame =
            serde_json::from_str(json.unwrap_or_default()).map_err(|error| exec_datafusion_err!("{error}"))?;
        let Evaluation::Aggregate { name, is_distinct } = &frame.function else {
            return Ok(Box::new(Evaluator { frame, aggregate: None }));
        };
        let Some(function) = AGGREGATES.iter().find(|function| function.name() == name) else {
            return exec_err!("{name} cannot be a window function");
        };
        // Replace each argument with a column reference, but keep literals. Some aggregates need a constant argument,
        // and accept it only as a literal.
        let arguments = call.input_exprs().iter().enumerate().skip(3).take(frame.arguments).map(|(position, expr)| {
            if expr.is::<Literal>() { expr.clone() } else { Arc::new(Column::new("argument", position)) as _ }
        });
        let aggregate = AggregateExprBuilder::new(function.clone(), arguments.collect())
            .schema(Arc::new(Schema::new(call.input_fields().to_vec())))
            .alias(name)
            .with_distinct(*is_distinct)
            .build()?;
        Ok(Box::new(Evaluator { frame, aggregate: Some(aggregate) }))
    }
}

#[derive(Debug)]
struct Evaluator {
    frame: Frame,
    aggregate: Option<AggregateFunctionExpr>,
}

/// The rows that remain in a frame after `EXCLUDE`, as three ranges: the rows before the excluded ones, the current
/// row, and the rows after the excluded ones. The middle range is used only for `EXCLUDE TIES`, which removes the
/// current row's peers but keeps the row itself.
type Pieces = [Range<usize>; 3];

impl PartitionEvaluator for Evaluator {
    fn evaluate_all(&mut self, values: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        drop(claim(ROW_BYTES * rows as u64).map_err(external)?);
        let (counts, (arguments, rest)) = (values[2].as_boolean(), values[3..].split_at(self.frame.arguments));
        let counted: Vec<_> = (0..rows).filter(|row| counts.is_valid(*row) && counts.value(*row)).collect();
        // `counted` lists the rows that FILTER and IGNORE NULLS keep. Convert each frame from row numbers to indexes
        // into that list.
        let frames = self.frames(rest, rows)?.into_iter().map(|pieces| {
            pieces.map(|piece| {
                counted.partition_point(|row| *row < piece.start)..counted.partition_point(|row| *row < piece.end)
            })
        });
        if let Some(aggregate) = &self.aggregate {
            let arguments = arguments.iter().map(|argument| filter(argument, counts)).collect::<Result<_, _>>()?;
            return SegmentTree { aggregate, levels: vec![arguments] }.evaluate(frames);
        }
        let numbers = arguments[1].as_primitive::<Int64Type>();
        let positions = frames.zip(numbers).enumerate().map(|(row, (pieces, number))| {
            let Some(number) = number else { return Ok(None) };
            let position = match self.frame.function {
                Evaluation::Nth { .. } if number < 1 => return exec_err!("nth_value counts from 1"),
                Evaluation::Nth { from_end } => nth(pieces, number as usize - 1, from_end).map(|found| counted[found]),
                _ => row.checked_add_signed(number as isize).filter(|ahead| *ahead < rows),
            };
            Ok(position.map(|position| position as u64))
        });
        repeated(&arguments[0], &positions.collect::<Result<UInt64Array>>()?)
    }
}

/// Returns the `values` at `positions`. A position may occur many times, so the result can be far larger than `values`.
/// Fails if the query lacks the memory for the result.
fn repeated(values: &ArrayRef, positions: &UInt64Array) -> Result<ArrayRef> {
    let exact = || positions.iter().flatten().map(|position| bytes([&values.slice(position as usize, 1)])).sum();
    let claimed = claim(widest_row([values]).saturating_mul(positions.len() as u64)).or_else(|_| claim(exact()));
    let _claim = claimed.map_err(external)?;
    Ok(take(values, positions, None)?)
}

fn nth(pieces: Pieces, skipped: usize, from_end: bool) -> Option<usize> {
    let [before, current, after] = pieces;
    let mut rows = before.chain(current).chain(after);
    if from_end { rows.nth_back(skipped) } else { rows.nth(skipped) }
}

impl Evaluator {
    /// Computes each row's frame. `values` are the sort keys, followed by two columns for each [`Bound::Value`].
    fn frames(&self, values: &[ArrayRef], rows: usize) -> Result<Vec<Pieces>> {
        let (keys, mut compared) = values.split_at(self.frame.keys);
        let groups = if keys.is_empty() { Vec::from_iter(std::iter::once(0..rows)) } else { partition(keys)?.ranges() };
        let in_groups =
            || groups.iter().enumerate().flat_map(|(group, peers)| peers.clone().map(move |row| (group, row)));
        // Finds the row number of `bound` for every row. A frame's end is exclusive, so for an end bound this moves on
        // by one more row or peer group.
        let mut edges = |bound: Bound, is_end: bool| -> Result<Vec<usize>> {
            let moved = |from: usize, by: i64| from.saturating_add(is_end.into()).saturating_add_signed(by as isize);
            Ok(match bound {
                Bound::Unbounded => vec![if is_end { rows } else { 0 }; rows],
                Bound::Rows(offset) => (0..rows).map(|row| moved(row, offset).min(rows)).collect(),
                Bound::Groups(offset) => in_groups()
                    .map(|(group, _)| groups.get(moved(group, offset)).map_or(rows, |peers| peers.start))
                    .collect(),
                Bound::Value { descending, nulls_first } => {
                    let compare = make_comparator(&compared[0], &compared[1], SortOptions { descending, nulls_first })?;
                    compared = &compared[2..];
                    let is_passed =
                        |key, row| if is_end { compare(key, row).is_le() } else { compare(key, row).is_lt() };
                    let first_beyond = |row| groups.get(groups.partition_point(|peers| is_passed(peers.start, row)));
                    (0..rows).map(|row| first_beyond(row).map_or(rows, |peers| peers.start)).collect()
                }
            })
        };
        let (starts, ends) = (edges(self.frame.start, false)?, edges(self.frame.end, true)?);
        let pieces = in_groups().map(|(group, row)| {
            let (start, end, peers) = (starts[row], ends[row].max(starts[row]), groups[group].clone());
            let (gap, kept) = match self.frame.exclusion {
                Exclusion::NoOthers => (rows..rows, 0..0),
                Exclusion::CurrentRow => (row..row + 1, 0..0),
                Exclusion::Group => (peers, 0..0),
                Exclusion::Ties => (peers, row..row + 1),
            };
            [0..gap.start, kept, gap.end..rows].map(|piece| piece.start.clamp(start, end)..piece.end.clamp(start, end))
        });
        Ok(pieces.collect())
    }
}

/// A segment tree. Level 0 holds the aggregate's arguments, and each higher level holds one partial state for every
/// [`BLOCK`] entries of the level below.
struct SegmentTree<'a> {
    aggregate: &'a AggregateFunctionExpr,
    levels: Vec<Vec<ArrayRef>>,
}

impl SegmentTree<'_> {
    fn evaluate(mut self, frames: impl Iterator<Item = Pieces>) -> Result<ArrayRef> {
        let (mut results, mut positions, mut previous) = (Vec::new(), Vec::new(), None);
        for pieces in frames {
            if previous.as_ref() != Some(&pieces) {
                check().map_err(external)?;
                let mut accumulator = self.aggregate.create_accumulator()?;
                pieces.iter().try_for_each(|piece| self.add(&mut *accumulator, 0, piece.clone()))?;
                results.push(accumulator.evaluate()?);
                previous = Some(pieces);
            }
            positions.push(results.len() as u64 - 1);
        }
        repeated(&ScalarValue::iter_to_array(results)?, &UInt64Array::from(positions))
    }

    /// Feeds `entries` of `level` to the accumulator, in order. Where the entries cover several whole blocks of
    /// [`BLOCK`] entries, the partial states of those blocks are fed instead, from the level above.
    fn add(&mut self, accumulator: &mut dyn Accumulator, level: usize, entries: Range<usize>) -> Result<()> {
        let blocks = entries.start.div_ceil(BLOCK)..entries.end / BLOCK;
        if blocks.len() < 2 {
            return self.add_each(accumulator, level, entries);
        }
        if self.levels.len() == level + 1 {
            self.build_above(level)?;
        }
        self.add_each(accumulator, level, entries.start..blocks.start * BLOCK)?;
        self.add(accumulator, level + 1, blocks.clone())?;
        self.add_each(accumulator, level, blocks.end * BLOCK..entries.end)
    }

    fn add_each(&self, accumulator: &mut dyn Accumulator, level: usize, entries: Range<usize>) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let columns: Vec<_> =
            self.levels[level].iter().map(|column| column.slice(entries.start, entries.len())).collect();
        if level == 0 { accumulator.update_batch(&columns) } else { accumulator.merge_batch(&columns) }
    }

    fn build_above(&mut self, level: usize) -> Result<()> {
        let mut states = Vec::new();
        for block in 0..self.levels[level][0].len() / BLOCK {
            let mut accumulator = self.aggregate.create_accumulator()?;
            self.add_each(&mut *accumulator, level, block * BLOCK..(block + 1) * BLOCK)?;
            states.push(accumulator.state()?);
        }
        let column = |field: usize| ScalarValue::iter_to_array(states.iter().map(|state| state[field].clone()));
        self.levels.push((0..states[0].len()).map(column).collect::<Result<_>>()?);
        Ok(())
    }
}
