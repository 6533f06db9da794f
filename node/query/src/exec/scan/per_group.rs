//! Per-group top-K inside a scan, for `LIMIT BY` or a bound on `row_number` or `rank`.
//!
//! The scan keeps a heap of the best K sort keys seen in each group, and returns only rows that enter their group's
//! heap. A better row may arrive after a row has been returned, so the scan can return too many rows. The window
//! function above the scan therefore still ranks them.

use std::collections::BinaryHeap;
use std::fmt;

use arrow::array::{Array, UInt32Array};
use arrow::compute::{SortOptions, take};
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::Session;
use datafusion::common::HashMap;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::SortExpr;
use eddyline_storage::Encoded;
use parking_lot::Mutex;

use super::TopN;
use super::codes::Codes;
use super::expression::Expression;
use super::threshold::{SortKey, reaching_rows, sort_options};
use crate::exec::table::rows::PartRows;
use crate::exec::table::{Layer, OpenTable};

/// Once the heaps of all groups exceed this size, the scan stops applying the per-group limit. With that many groups it
/// would drop few rows anyway.
const MAX_BYTES: usize = 32 << 20;
/// The memory overhead of one key in a heap, on top of the key's bytes.
const KEY_OVERHEAD_BYTES: usize = 64;

/// Evaluates a list of expressions, and encodes their values as byte strings that sort in the same order.
#[derive(Debug)]
struct Encoder {
    expressions: Vec<Expression>,
    converter: RowConverter,
}

impl Encoder {
    fn new(table: &OpenTable, session: &dyn Session, keys: &[SortExpr]) -> Result<Self> {
        let expressions =
            keys.iter().map(|key| Expression::new(table, session, &key.expr)).collect::<Result<Vec<_>>>()?;
        let field = |(expression, key): (&Expression, _)| {
            Ok(SortField::new_with_options(expression.expr.data_type(&expression.schema)?, sort_options(key)))
        };
        let converter = RowConverter::new(expressions.iter().zip(keys).map(field).collect::<Result<_>>()?)?;
        Ok(Self { expressions, converter })
    }

    async fn evaluate(&self, rows: &mut PartRows<'_>) -> Result<Vec<Encoded>> {
        let mut values = Vec::new();
        for expression in &self.expressions {
            values.push(expression.evaluate_encoded(rows).await?);
        }
        Ok(values)
    }

    /// Encodes the given `rows` of `columns`, which come from `evaluate`.
    fn encode(&self, columns: &[Encoded], rows: impl Iterator<Item = usize>) -> Result<arrow::row::Rows> {
        let rows = UInt32Array::from_iter_values(rows.map(|row| row as u32));
        let values = columns.iter().map(|column| column.map_rows(|all| take(all, &rows, None))?.decoded());
        Ok(self.converter.convert_columns(&values.collect::<Result<Vec<_>, _>>()?)?)
    }
}

#[derive(Debug)]
pub struct PerGroupTopK {
    groups: Encoder,
    keys: Encoder,
    first_options: SortOptions,
    wanted: usize,
    with_ties: bool,
}

impl PerGroupTopK {
    pub fn new(table: &OpenTable, session: &dyn Session, top_n: &TopN) -> Result<Self> {
        let groups: Vec<_> = top_n.groups.iter().map(|group| group.clone().sort(true, true)).collect();
        // Drop leading sort keys that are also grouping keys, as they are constant within a group. Keep at least one.
        let constant = top_n.keys.iter().take_while(|key| top_n.groups.contains(&key.expr)).count();
        let keys = &top_n.keys[constant.min(top_n.keys.len().saturating_sub(1))..];
        let first_options = keys.first().map(sort_options).unwrap_or_default();
        let (groups, keys) = (Encoder::new(table, session, &groups)?, Encoder::new(table, session, keys)?);
        table.annotations.add("use_top_k_dynamic_filtering", "per_group", "");
        Ok(Self { groups, keys, first_options, wanted: top_n.limit.max(1), with_ties: top_n.with_ties })
    }

    fn columns(&self) -> Vec<usize> {
        let expressions = self.groups.expressions.iter().chain(&self.keys.expressions);
        let mut columns: Vec<_> = expressions.flat_map(|expression| expression.columns.iter().copied()).collect();
        columns.sort_unstable();
        columns.dedup();
        columns
    }

    /// Narrows `rows` to those that may be in their group's top K, and adds their keys to `heaps`.
    pub async fn narrow(&self, table: &OpenTable, rows: &mut PartRows<'_>, heaps: &Mutex<GroupHeaps>) -> Result<()> {
        if rows.selection.is_empty() || heaps.lock().has_given_up {
            return Ok(());
        }
        rows.load(&self.columns()).await?;
        let (groups, keys) = (self.groups.evaluate(rows).await?, self.keys.evaluate(rows).await?);
        let codes = Codes::of(&groups)?.unwrap_or_else(|| Codes::unique(rows.selection.count()));
        let groups = codes.first_rows_of(&groups)?;
        let (groups, mut heaps) = (self.groups.encode(&groups, 0..groups[0].rows())?, heaps.lock());
        let groups = Vec::from_iter(groups.iter().map(|group| heaps.position(group.data())));

        let candidates = self.candidates(&groups, &codes, &keys, &heaps)?;
        let keys = self.keys.encode(&keys, candidates.iter().map(|(_, row)| *row))?;
        let mut admitted = Vec::from_iter(candidates.into_iter().zip(keys.iter().map(|key| key.data())));
        admitted.retain(|((group, _), key)| heaps.admit(*group, key, self));
        // Drop the rows that entered a heap, but were pushed out by later rows of this batch.
        admitted.retain(|((group, _), key)| heaps.best[*group].peek().is_some_and(|last| *key <= last.as_slice()));
        heaps.check_size();
        table.count_skipped(Layer::TopN, rows.selection.count() - admitted.len());
        rows.keep(admitted.into_iter().map(|((_, row), _)| row));
        Ok(())
    }

    /// Cheaply drops rows that cannot enter their group's heap, so that most sort keys never have to be encoded.
    /// Returns `(heap index, row)` for the rows that pass. `groups` has the heap index of each of the first rows of
    /// `codes`.
    ///
    /// A group's *threshold* is the worst key in its heap, once the heap is full. This takes the loosest threshold
    /// among `groups`, and compares every row's first sort key with it in one vectorized pass. A row always
    /// passes if its group has no threshold yet. All rows pass if any sort key has a non-primitive type, such as text.
    fn candidates(
        &self,
        groups: &[usize],
        codes: &Codes,
        keys: &[Encoded],
        heaps: &GroupHeaps,
    ) -> Result<Vec<(usize, usize)>> {
        let thresholds = Vec::from_iter(groups.iter().map(|group| heaps.last(*group, self.wanted)));
        let (weakest, mut reaching) = (thresholds.iter().flatten().max(), None);
        if let Some(weakest) = weakest.filter(|_| keys.iter().all(|key| key.values.data_type().is_primitive())) {
            let (converter, parser) = (&self.keys.converter, self.keys.converter.parser());
            let threshold = converter.convert_rows([parser.parse(weakest)])?.swap_remove(0);
            if threshold.is_valid(0) {
                reaching = Some(reaching_rows(&keys[0], &threshold, self.first_options)?);
            }
        }
        Ok(match reaching {
            None => codes.spread(groups).zip(0..).collect(),
            Some(bits) if thresholds.iter().all(Option::is_some) => {
                bits.set_indices().map(|row| (groups[codes.position(row)], row)).collect()
            }
            Some(bits) => {
                let may_enter =
                    |(group, row): &(usize, usize)| bits.value(*row) || heaps.last(*group, self.wanted).is_none();
                codes.spread(groups).zip(0..).filter(may_enter).collect()
            }
        })
    }
}

impl fmt::Display for PerGroupTopK {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups: Vec<_> = self.groups.expressions.iter().map(|expression| expression.expr.to_string()).collect();
        write!(formatter, "top {} per [{}]", self.wanted, groups.join(", "))
    }
}

/// The best sort keys that one partition has seen in each group.
pub struct GroupHeaps {
    positions: HashMap<SortKey, usize>,
    /// Each group's heap, at the index that `positions` gives. The worst key is on top.
    best: Vec<BinaryHeap<SortKey>>,
    bytes: usize,
    memory: MemoryReservation,
    has_given_up: bool,
}

impl GroupHeaps {
    pub fn new(memory: MemoryReservation) -> Self {
        Self { positions: HashMap::default(), best: Vec::new(), bytes: 0, memory, has_given_up: false }
    }

    fn position(&mut self, group: &[u8]) -> usize {
        *self.positions.entry_ref(group).or_insert_with(|| {
            self.bytes += group.len() + 2 * KEY_OVERHEAD_BYTES;
            self.best.push(BinaryHeap::new());
            self.best.len() - 1
        })
    }

    /// The group's threshold: the worst key in its heap, or `None` until the heap holds `wanted` keys.
    fn last(&self, group: usize, wanted: usize) -> Option<&SortKey> {
        self.best[group].peek().filter(|_| self.best[group].len() == wanted)
    }

    /// Offers `key` to the group's heap. Returns whether it is among the group's best so far.
    fn admit(&mut self, group: usize, key: &[u8], top_k: &PerGroupTopK) -> bool {
        if let Some(last) = self.last(group, top_k.wanted) {
            if key >= last.as_slice() {
                return top_k.with_ties && key == last;
            }
            self.bytes -= last.len() + KEY_OVERHEAD_BYTES;
            self.best[group].pop();
        }
        self.bytes += key.len() + KEY_OVERHEAD_BYTES;
        self.best[group].push(key.to_vec());
        true
    }

    /// If the heaps take too much memory, frees them and sets `has_given_up`, so that the scan passes on every row.
    fn check_size(&mut self) {
        // The heaps are optional, so leave memory for the sort: go on only while three times their size is free.
        let has_room = || self.memory.new_empty().try_grow(3 * self.bytes).is_ok();
        if self.bytes > MAX_BYTES || !has_room() || self.memory.try_resize(self.bytes).is_err() {
            *self = Self { has_given_up: true, ..Self::new(self.memory.new_empty()) };
        }
    }
}
