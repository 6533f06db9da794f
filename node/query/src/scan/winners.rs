//! The sort keys of a Top-N, and the best rows found so far.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, NullArray, UInt32Array, UInt64Array, new_null_array};
use arrow::compute::{SortOptions, interleave, take};
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::logical_expr::SortExpr;
use eddyline_storage::ros::{GRANULE_ROWS, Zones};

use super::conditions::Formula;
use super::finders::USE_PROJECTIONS;
use super::part::Rows;
use super::threshold::reaches;
use super::{OpenTable, TopN};
use crate::functions::float::{as_sort_key, sorted_column};

/// Sort keys as bytes whose order is the query's. No column's bytes are a prefix of another value's.
pub type Key = Vec<u8>;

#[derive(Debug)]
pub struct Keys {
    formulas: Vec<Formula>,
    converter: RowConverter,
    first_options: SortOptions,
    /// The first key, if it is a column whose zones may order the search.
    pub leading: Option<Leading>,
    /// The position in the layout of a projection that starts with that column, if it can find the winners.
    pub projection: Option<usize>,
    pub wanted: usize,
    /// How many of the wanted rows are not returned.
    pub dropped: usize,
    pub is_lazy: bool,
    with_ties: bool,
    description: String,
}

#[derive(Debug)]
pub struct Leading {
    pub column: usize,
    options: SortOptions,
    converter: RowConverter,
}

impl fmt::Display for Keys {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let order = if self.leading.is_some() { "best pages first" } else { "all pages" };
        let ties = if self.with_ties { " with ties" } else { "" };
        write!(formatter, "top {}{ties} by [{}], {order}", self.wanted, self.description)
    }
}

pub fn sort_options(key: &SortExpr) -> SortOptions {
    SortOptions { descending: !key.asc, nulls_first: key.nulls_first }
}

impl Keys {
    pub fn new(table: &OpenTable, session: &dyn Session, top_n: &TopN, has_filter: bool) -> Result<Self> {
        let (mut formulas, mut fields, mut leading) = (Vec::new(), Vec::new(), None);
        for key in &top_n.keys {
            let formula = Formula::new(table, session, &key.expr)?;
            let options = sort_options(key);
            let field = SortField::new_with_options(formula.expr.data_type(&formula.schema)?, options);
            if formulas.is_empty() && sorted_column(&key.expr).is_some() && table.settings.use_top_k_dynamic_filtering {
                leading = Some(Leading {
                    column: formula.columns[0],
                    options,
                    converter: RowConverter::new(vec![field.clone()])?,
                });
            }
            formulas.push(formula);
            fields.push(field);
        }
        let ordered_by = table.column_names(leading.iter().map(|leading: &Leading| leading.column));
        table.notes.add_switch("use_top_k_dynamic_filtering", table.settings.use_top_k_dynamic_filtering, &ordered_by);
        let (layout, wanted) = (&table.layout, (top_n.skip + top_n.limit).max(1));
        let first =
            leading.as_ref().map(|leading| &leading.column).filter(|column| layout.cluster_by.first() != Some(column));
        let may_serve = table.settings.optimize_use_projections && !has_filter && wanted <= GRANULE_ROWS;
        let projection =
            layout.projections.iter().position(|projection| may_serve && projection.columns.first() == first);
        if let Some(position) = projection {
            table.notes.add(USE_PROJECTIONS, "order", &layout.projections[position].name);
        }
        Ok(Self {
            projection,
            is_lazy: top_n.is_lazy,
            with_ties: top_n.with_ties,
            formulas,
            converter: RowConverter::new(fields)?,
            first_options: top_n.keys.first().map(sort_options).unwrap_or_default(),
            leading,
            wanted,
            dropped: if top_n.drops_skipped { top_n.skip } else { 0 },
            description: top_n.keys.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
        })
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.formulas.iter().flat_map(|formula| formula.columns.iter().copied())
    }

    /// Narrows `rows` to those that may be among the winners. Returns their keys, and the values for `Bar::first`.
    pub async fn narrow(&self, rows: &mut Rows<'_>, bar: Option<&Bar>) -> Result<[ArrayRef; 2]> {
        if let Some(bar) = bar.filter(|bar| bar.first.logical_null_count() == 0) {
            let first = self.formulas[0].evaluate(rows).await?;
            // Most rows fail here, before their keys are turned into bytes.
            rows.retain(&reaches(&first, &bar.first, self.first_options)?);
        }
        let mut values = Vec::new();
        for formula in &self.formulas {
            values.push(formula.evaluate(rows).await?);
        }
        let keys = self.converter.convert_columns(&values)?;
        let (mut best, mut to_beat) = (Vec::new(), bar.map(|bar| bar.key.as_slice()));
        let cut = |best: &mut Vec<(_, usize)>| {
            let (_, (last, _), _) = best.select_nth_unstable(self.wanted - 1);
            let last = *last;
            if self.with_ties {
                best.retain(|(key, _)| *key <= last)
            } else {
                best.truncate(self.wanted)
            }
            last
        };
        for (row, key) in keys.iter().map(|key| key.data()).enumerate() {
            if to_beat.is_none_or(|to_beat| key < to_beat) {
                best.push((key, row));
                // Each cut raises the bar, so most rows cost one comparison.
                to_beat = if best.len() / 2 > self.wanted && !self.with_ties { Some(cut(&mut best)) } else { to_beat };
            }
        }
        if best.len() > self.wanted {
            cut(&mut best);
        }
        best.sort_unstable_by_key(|(_, row)| *row);
        let positions = UInt32Array::from_iter_values(best.iter().map(|(_, row)| *row as u32));
        rows.keep(best.iter().map(|(_, row)| *row));
        let first = match values[0].data_type().is_primitive() {
            true => take(&values[0], &positions, None)?,
            false => Arc::new(NullArray::new(positions.len())),
        };
        Ok([Arc::new(LargeBinaryArray::from_iter_values(best.iter().map(|(key, _)| key))), first])
    }
}

impl Leading {
    pub fn keys(&self, values: &ArrayRef) -> Result<arrow::row::Rows> {
        Ok(self.converter.convert_columns(&[as_sort_key(values)])?)
    }

    /// For each zone, a key that none of its rows can beat. It is empty, and so the best, where nothing is known.
    pub fn bounds(&self, zones: &Zones, rows: impl Iterator<Item = usize>) -> Result<Vec<Key>> {
        let best = if self.options.descending { &zones.max } else { &zones.min };
        let keys = self.keys(best)?;
        let null = self.keys(&new_null_array(best.data_type(), 1))?;
        let bound = |(zone, (nulls, rows)): (usize, (Option<u64>, usize))| match nulls {
            _ if nulls == Some(rows as u64) || (self.options.nulls_first && nulls != Some(0)) => {
                null.row(0).data().to_vec()
            }
            _ if best.is_null(zone) => Key::new(),
            _ => keys.row(zone).data().to_vec(),
        };
        Ok(zones.nulls.iter().zip(rows).enumerate().map(bound).collect())
    }
}

/// Rows in columns: the key, the values for `Bar::first`, the row's id, then the values that were read early.
pub struct Found(pub Vec<ArrayRef>);

impl Found {
    pub fn new([keys, first]: [ArrayRef; 2], ids: ArrayRef, early: &[ArrayRef]) -> Self {
        Self([&[keys, first, ids], early].concat())
    }

    pub fn len(&self) -> usize {
        self.0[0].len()
    }

    fn key(&self, row: usize) -> &[u8] {
        self.0[0].as_binary::<i64>().value(row)
    }

    pub fn ids(&self) -> &UInt64Array {
        self.0[2].as_primitive()
    }

    pub fn early(&self, position: usize) -> &ArrayRef {
        &self.0[3 + position]
    }
}

/// What a row must beat once there are enough winners.
pub struct Bar {
    /// A winner's key is less than this.
    pub key: Key,
    /// The last winner's first key if it is a number or a time, or else NULL.
    first: ArrayRef,
}

#[derive(Default)]
pub struct Winners {
    found: Vec<Found>,
    pub bar: Option<Arc<Bar>>,
}

impl Winners {
    pub fn add(&mut self, found: Found, keys: &Keys) -> Result<()> {
        self.found.push(found);
        // Settling costs as much as there are winners, so it waits for as many challengers.
        let winners = keys.wanted.max(self.found[0].len());
        if self.found.iter().map(Found::len).sum::<usize>() / 2 >= winners { self.settle(keys) } else { Ok(()) }
    }

    pub fn memory_bytes(&self) -> usize {
        self.found.iter().flat_map(|found| &found.0).map(|column| column.get_array_memory_size()).sum()
    }

    /// Keeps only the winners, in order.
    pub fn settle(&mut self, keys: &Keys) -> Result<()> {
        let Some(first) = self.found.first() else { return Ok(()) };
        let rows = self
            .found
            .iter()
            .enumerate()
            .flat_map(|(index, found)| (0..found.len()).map(move |row| (found.key(row), index, row)));
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|(key, ..)| *key);
        if let Some((last, index, row)) = rows.get(keys.wanted - 1).copied() {
            rows.truncate(if keys.with_ties { rows.partition_point(|(key, ..)| *key <= last) } else { keys.wanted });
            // One more byte makes the least key that is greater.
            let key = [last, if keys.with_ties { &[0] } else { &[] }].concat();
            self.bar = Some(Arc::new(Bar { key, first: self.found[index].0[1].slice(row, 1) }));
        }
        let rows: Vec<_> = rows.into_iter().map(|(_, index, row)| (index, row)).collect();
        let column =
            |column: usize| interleave(&self.found.iter().map(|found| &*found.0[column]).collect::<Vec<_>>(), &rows);
        self.found = vec![Found((0..first.0.len()).map(column).collect::<Result<_, _>>()?)];
        Ok(())
    }

    /// The winners, after `settle`.
    pub fn finish(mut self) -> Option<Found> {
        self.found.pop()
    }
}
