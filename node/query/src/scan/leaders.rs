//! Top N per group. A scan remembers the best keys of each group so far, and passes on only the rows that are among
//! them. The window above ranks those few.

use std::collections::BinaryHeap;
use std::fmt;
use std::ops::Range;

use arrow::array::{Array, BooleanArray, UInt32Array};
use arrow::compute::{SortOptions, partition, take};
use arrow::row::{RowConverter, SortField};
use arrow::util::bit_iterator::BitIndexIterator;
use datafusion::catalog::Session;
use datafusion::common::HashMap;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::SortExpr;
use eddyline_storage::ros::Text;
use parking_lot::Mutex;

use super::conditions::{Coded, Formula};
use super::part::Rows;
use super::threshold::reaches;
use super::winners::{Key, sort_options};
use super::{Layer, OpenTable, TopN};

/// With so many groups that their keys pass this, few rows would be left out, and the scan gives up.
const MAX_BYTES: usize = 32 << 20;
/// What a key takes beside its bytes.
const KEY_OVERHEAD_BYTES: usize = 64;

/// Neighbouring rows of one group, after the group's position.
type Run = (usize, Range<usize>);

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

    async fn evaluate(&self, rows: &mut Rows<'_>) -> Result<Vec<Coded>> {
        let mut values = Vec::new();
        for formula in &self.formulas {
            values.push(formula.evaluate_coded(rows).await?);
        }
        Ok(values)
    }

    /// The bytes for these of the rows that were evaluated.
    fn encode(&self, columns: &[Coded], rows: impl Iterator<Item = usize>) -> Result<arrow::row::Rows> {
        let rows = UInt32Array::from_iter_values(rows.map(|row| row as u32));
        let values = columns.iter().map(|column| column.values_of(take(&column.stand_ins(), &rows, None)?));
        Ok(self.converter.convert_columns(&values.collect::<Result<Vec<_>>>()?)?)
    }
}

#[derive(Debug)]
pub struct Ranking {
    groups: Encoder,
    keys: Encoder,
    first_options: SortOptions,
    wanted: usize,
    with_ties: bool,
}

impl Ranking {
    pub fn new(table: &OpenTable, session: &dyn Session, top_n: &TopN) -> Result<Self> {
        let groups: Vec<_> = top_n.groups.iter().map(|group| group.clone().sort(true, true)).collect();
        // A key that is the same throughout a group decides nothing there. The last one stays, so that there is one.
        let constant = top_n.keys.iter().take_while(|key| top_n.groups.contains(&key.expr)).count();
        let keys = &top_n.keys[constant.min(top_n.keys.len().saturating_sub(1))..];
        let first_options = keys.first().map(sort_options).unwrap_or_default();
        let (groups, keys) = (Encoder::new(table, session, &groups)?, Encoder::new(table, session, keys)?);
        table.notes.add("use_top_k_dynamic_filtering", "per_group", "");
        Ok(Self { groups, keys, first_options, wanted: top_n.limit.max(1), with_ties: top_n.with_ties })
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
        rows.load_as(&self.columns(), Text::Coded).await?;
        let (groups, keys) = (self.groups.evaluate(rows).await?, self.keys.evaluate(rows).await?);
        // Neighbours often share their group, which is then looked up once.
        let runs = partition(&Vec::from_iter(groups.iter().map(Coded::stand_ins)))?.ranges();
        let (firsts, mut leaders) = (self.groups.encode(&groups, runs.iter().map(|run| run.start))?, leaders.lock());
        let runs = Vec::from_iter(firsts.iter().map(|group| leaders.position(group.data())).zip(runs));

        let contenders = self.contenders(&runs, &keys, &leaders)?;
        let keys = self.keys.encode(&keys, contenders.iter().map(|(_, row)| *row))?;
        let mut admitted = Vec::from_iter(contenders.into_iter().zip(keys.iter().map(|key| key.data())));
        admitted.retain(|((group, _), key)| leaders.admit(*group, key, self));
        // Later rows may have pushed them out again.
        admitted.retain(|((group, _), key)| leaders.best[*group].peek().is_some_and(|last| *key <= last.as_slice()));
        leaders.check_size();
        table.count_skipped(Layer::TopN, rows.selection.count() - admitted.len());
        rows.keep(admitted.into_iter().map(|((_, row), _)| row));
        Ok(())
    }

    /// The rows whose keys are worth turning into bytes, each after its group. In a group that has all its leaders,
    /// a row must at least reach the weakest leader of any such group, which one pass over the first key tells.
    fn contenders(&self, runs: &[Run], keys: &[Coded], leaders: &Leaders) -> Result<Vec<(usize, usize)>> {
        let weakest = runs.iter().filter_map(|(group, _)| leaders.last(*group, self.wanted)).max();
        let mut reaching = None;
        if let Some(weakest) = weakest.filter(|_| keys.iter().all(|key| key.data_type().is_primitive())) {
            let (converter, parser) = (&self.keys.converter, self.keys.converter.parser());
            let bar = converter.convert_rows([parser.parse(weakest)])?.swap_remove(0);
            let first = keys[0].values()?;
            reaching = bar.is_valid(0).then(|| reaches(&first, &bar, self.first_options)).transpose()?;
        }
        // Whatever bit lies under a NULL, `admit` has the last word.
        let (reaching, mut contenders) = (reaching.as_ref().map(BooleanArray::values), Vec::new());
        for (group, run) in runs {
            match reaching.filter(|_| leaders.last(*group, self.wanted).is_some()) {
                Some(bits) => {
                    let reached = BitIndexIterator::new(bits.values(), bits.offset() + run.start, run.len());
                    contenders.extend(reached.map(|bit| (*group, run.start + bit)));
                }
                None => contenders.extend(run.clone().map(|row| (*group, row))),
            }
        }
        Ok(contenders)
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

    /// The worst key of a group that has all its `wanted` leaders.
    fn last(&self, group: usize, wanted: usize) -> Option<&Key> {
        self.best[group].peek().filter(|_| self.best[group].len() == wanted)
    }

    /// Returns whether the key is among the group's best so far.
    fn admit(&mut self, group: usize, key: &[u8], ranking: &Ranking) -> bool {
        if let Some(last) = self.last(group, ranking.wanted) {
            if key >= last.as_slice() {
                return ranking.with_ties && key == last;
            }
            self.bytes -= last.len() + KEY_OVERHEAD_BYTES;
            self.best[group].pop();
        }
        self.bytes += key.len() + KEY_OVERHEAD_BYTES;
        self.best[group].push(key.to_vec());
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
