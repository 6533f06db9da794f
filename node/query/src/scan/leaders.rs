//! Top N per group. A scan remembers the best keys of each group so far, and passes on only the rows that are among
//! them. The window above ranks those few.

use std::collections::BinaryHeap;
use std::fmt;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::{partition, take_arrays};
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::Session;
use datafusion::common::HashMap;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::SortExpr;
use parking_lot::Mutex;

use super::conditions::Formula;
use super::part::Rows;
use super::winners::{Key, sort_options};
use super::{Layer, OpenTable, TopN};

/// With so many groups that their keys pass this, few rows would be left out, and the scan gives up.
const MAX_BYTES: usize = 32 << 20;
/// What a key takes beside its bytes.
const KEY_OVERHEAD_BYTES: usize = 64;

/// Some expressions, as bytes that compare like them.
#[derive(Debug)]
struct Encoder {
    formulas: Vec<Formula>,
    converter: RowConverter,
}

impl Encoder {
    fn new(table: &OpenTable, session: &dyn Session, keys: &[SortExpr]) -> Result<Self> {
        let formulas = keys.iter().map(|key| Formula::new(table, session, &key.expr)).collect::<Result<Vec<_>>>()?;
        let field = |(formula, key): (&Formula, _)| {
            Ok(SortField::new_with_options(formula.expr.data_type(&formula.schema)?, sort_options(key)))
        };
        let converter = RowConverter::new(formulas.iter().zip(keys).map(field).collect::<Result<_>>()?)?;
        Ok(Self { formulas, converter })
    }

    async fn values(&self, rows: &mut Rows<'_>) -> Result<Vec<ArrayRef>> {
        let mut values = Vec::new();
        for formula in &self.formulas {
            values.push(formula.evaluate(rows).await?);
        }
        Ok(values)
    }
}

#[derive(Debug)]
pub struct Ranking {
    groups: Encoder,
    keys: Encoder,
    wanted: usize,
    with_ties: bool,
}

impl Ranking {
    pub fn new(table: &OpenTable, session: &dyn Session, top_n: &TopN) -> Result<Self> {
        let groups: Vec<_> = top_n.groups.iter().map(|group| group.clone().sort(true, true)).collect();
        // A key that is the same throughout a group decides nothing there. The last one stays, so that there is one.
        let constant = top_n.keys.iter().take_while(|key| top_n.groups.contains(&key.expr)).count();
        let keys = &top_n.keys[constant.min(top_n.keys.len().saturating_sub(1))..];
        let (groups, keys) = (Encoder::new(table, session, &groups)?, Encoder::new(table, session, keys)?);
        table.notes.add("use_top_k_dynamic_filtering", "per_group", "");
        Ok(Self { groups, keys, wanted: top_n.limit.max(1), with_ties: top_n.with_ties })
    }

    fn columns(&self) -> Vec<usize> {
        let formulas = self.groups.formulas.iter().chain(&self.keys.formulas);
        let mut columns: Vec<_> = formulas.flat_map(|formula| formula.columns.iter().copied()).collect();
        columns.sort_unstable();
        columns.dedup();
        columns
    }

    /// Narrows `rows` to those that may be among the first of their groups.
    pub async fn narrow(&self, table: &OpenTable, rows: &mut Rows<'_>, leaders: &Mutex<Leaders>) -> Result<()> {
        if rows.selection.is_empty() || leaders.lock().has_given_up {
            return Ok(());
        }
        rows.load(&self.columns()).await?;
        let (groups, keys) = (self.groups.values(rows).await?, self.keys.values(rows).await?);
        // Neighbours often share their group, which is then looked up once.
        let runs = partition(&groups)?.ranges();
        let firsts =
            take_arrays(&groups, &UInt32Array::from_iter_values(runs.iter().map(|run| run.start as u32)), None)?;
        let (groups, keys) =
            (self.groups.converter.convert_columns(&firsts)?, self.keys.converter.convert_columns(&keys)?);

        let (mut leaders, mut admitted) = (leaders.lock(), Vec::new());
        for (group, run) in groups.iter().zip(runs) {
            let group = leaders.position(group.data());
            admitted
                .extend(run.filter(|row| leaders.admit(group, keys.row(*row).data(), self)).map(|row| (group, row)));
        }
        // Later rows may have pushed them out again.
        admitted.retain(|(group, row)| {
            leaders.best[*group].peek().is_some_and(|last| keys.row(*row).data() <= last.as_slice())
        });
        leaders.check_size();
        table.count_skipped(Layer::TopN, keys.num_rows() - admitted.len());
        rows.keep(admitted.into_iter().map(|(_, row)| row));
        Ok(())
    }
}

impl fmt::Display for Ranking {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups: Vec<_> = self.groups.formulas.iter().map(|formula| formula.expr.to_string()).collect();
        write!(formatter, "top {} per [{}]", self.wanted, groups.join(", "))
    }
}

/// The best keys that one reader has passed on.
pub struct Leaders {
    positions: HashMap<Key, usize>,
    /// By the group's position, with the worst key on top.
    best: Vec<BinaryHeap<Key>>,
    bytes: usize,
    memory: MemoryReservation,
    has_given_up: bool,
}

impl Leaders {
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

    /// Returns whether the key is among the group's best so far.
    fn admit(&mut self, group: usize, key: &[u8], ranking: &Ranking) -> bool {
        let best = &mut self.best[group];
        if let Some(last) = best.peek().filter(|_| best.len() == ranking.wanted) {
            if key >= last.as_slice() {
                return ranking.with_ties && key == last;
            }
            self.bytes -= last.len() + KEY_OVERHEAD_BYTES;
            best.pop();
        }
        self.bytes += key.len() + KEY_OVERHEAD_BYTES;
        best.push(key.to_vec());
        true
    }

    fn check_size(&mut self) {
        // Asking for more than is kept leaves room for the sort, which cannot do without.
        let has_room = || self.memory.new_empty().try_grow(3 * self.bytes).is_ok();
        if self.bytes > MAX_BYTES || !has_room() || self.memory.try_resize(self.bytes).is_err() {
            *self = Self { has_given_up: true, ..Self::new(self.memory.new_empty()) };
        }
    }
}
