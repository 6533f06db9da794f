//! The sort keys of a top-K scan. Evaluates them on rows, and uses zones and projections to find where the best rows
//! can be.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, LargeBinaryArray, NullArray, UInt32Array, new_null_array};
use arrow::compute::{SortOptions, sort_to_indices, take};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::Session;
use datafusion::error::Result;
use eddyline_storage::Projection;
use eddyline_storage::index::{ProjectedRows, Zones};
use eddyline_storage::ros::GRANULE_ROWS;
use roaring::RoaringBitmap;

use super::heap::HeapThreshold;
use crate::exec::scan::TopN;
use crate::exec::scan::expression::Expression;
use crate::exec::scan::index_scan::{USE_PROJECTIONS, is_worth_reading};
use crate::exec::scan::threshold::{SortKey, reaching_rows, sort_options};
use crate::exec::table::OpenTable;
use crate::exec::table::part::OpenFile;
use crate::exec::table::rows::PartRows;
use crate::failure::external;
use crate::functions::float::{as_sort_key, sorted_column};

/// If a part has more than this many rows for each wanted row, they are first thinned out by the first sort key alone.
const MIN_ROWS_PER_WANTED: usize = 8;

#[derive(Debug)]
pub struct SortKeys {
    expressions: Vec<Expression>,
    converter: RowConverter,
    first_options: SortOptions,
    /// Whether the first key is a number, a time or text, whose values can be compared with a threshold directly.
    is_first_simple: bool,
    /// The first sort key, if it is a plain column and `use_top_k_dynamic_filtering` is on. The search then uses that
    /// column's zones to read the most promising granules first.
    pub leading: Option<Leading>,
    /// The keys after `leading`, up to the first that is not a plain column. Their zones break ties between bounds.
    pub following: Vec<Leading>,
    /// The projection that the search uses to find the top rows, if any, as a position in `Layout::projections`. That
    /// projection is sorted by the column `leading`.
    pub projection: Option<usize>,
    /// K: the number of rows to find, which is `OFFSET + LIMIT` and at least 1.
    pub wanted: usize,
    /// How many of the first rows the scan drops for the OFFSET.
    pub dropped: usize,
    pub is_lazy: bool,
    pub with_ties: bool,
    description: String,
}

/// A sort key that is a plain column, as are all keys before it.
#[derive(Debug)]
pub struct Leading {
    pub column: usize,
    pub options: SortOptions,
    converter: RowConverter,
}

impl fmt::Display for SortKeys {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let order = if self.leading.is_some() { "best pages first" } else { "all pages" };
        let ties = if self.with_ties { " with ties" } else { "" };
        write!(formatter, "top {}{ties} by [{}], {order}", self.wanted, self.description)
    }
}

impl SortKeys {
    pub fn new(table: &OpenTable, session: &dyn Session, top_n: &TopN, has_filter: bool) -> Result<Self> {
        let (mut expressions, mut fields, mut plain) = (Vec::new(), Vec::new(), Vec::new());
        for key in &top_n.keys {
            let expression = Expression::new(table, session, &key.expr)?;
            let options = sort_options(key);
            let field = SortField::new_with_options(expression.expr.data_type(&expression.schema)?, options);
            if expressions.len() == plain.len()
                && sorted_column(&key.expr).is_some()
                && table.settings.use_top_k_dynamic_filtering
            {
                plain.push(Leading {
                    column: expression.columns[0],
                    options,
                    converter: RowConverter::new(vec![field.clone()])?,
                });
            }
            expressions.push(expression);
            fields.push(field);
        }
        let mut plain = plain.into_iter();
        let (leading, following) = (plain.next(), plain.collect());
        let ordered_by = table.column_names(leading.iter().map(|leading: &Leading| leading.column));
        table.annotations.add_switch(
            "use_top_k_dynamic_filtering",
            table.settings.use_top_k_dynamic_filtering,
            &ordered_by,
        );
        let (layout, wanted) = (&table.layout, (top_n.skip + top_n.limit).max(1));
        let first =
            leading.as_ref().map(|leading| &leading.column).filter(|column| layout.cluster_by.first() != Some(column));
        let may_serve = table.settings.optimize_use_projections && !has_filter && wanted <= GRANULE_ROWS;
        let projection =
            layout.projections.iter().position(|projection| may_serve && projection.columns.first() == first);
        if let Some(position) = projection {
            table.annotations.add(USE_PROJECTIONS, "order", &layout.projections[position].name);
        }
        Ok(Self {
            projection,
            is_lazy: top_n.is_lazy,
            with_ties: top_n.with_ties,
            is_first_simple: is_simple(&expressions[0].expr.data_type(&expressions[0].schema)?),
            expressions,
            converter: RowConverter::new(fields)?,
            first_options: top_n.keys.first().map(sort_options).unwrap_or_default(),
            leading,
            following,
            wanted,
            dropped: if top_n.drops_skipped { top_n.skip } else { 0 },
            description: top_n.keys.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
        })
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.expressions.iter().flat_map(|expression| expression.columns.iter().copied())
    }

    /// Drops the rows that sort after `threshold` by the first key alone. This is one vectorized comparison, which is
    /// far cheaper than encoding the rows' keys.
    pub async fn drop_losers(&self, rows: &mut PartRows<'_>, threshold: &ArrayRef) -> Result<()> {
        if threshold.logical_null_count() == 0 && !rows.selection.is_empty() {
            let first = self.expressions[0].evaluate_encoded(rows).await?;
            rows.retain(&reaching_rows(&first, threshold, self.first_options)?.into());
        }
        Ok(())
    }

    /// Narrows `rows` to the best `wanted` of those that beat `threshold`, plus ties if `with_ties`. Returns
    /// `[encoded keys, first key's values]` for the rows kept.
    pub async fn narrow(
        &self,
        rows: &mut PartRows<'_>,
        wanted: usize,
        threshold: Option<&HeapThreshold>,
    ) -> Result<[ArrayRef; 2]> {
        if rows.selection.count() / MIN_ROWS_PER_WANTED > wanted && self.is_first_simple {
            let first = self.expressions[0].evaluate(rows).await?;
            let best = sort_to_indices(&first, Some(self.first_options), Some(wanted))?;
            self.drop_losers(rows, &first.slice(best.value(wanted - 1) as usize, 1)).await?;
        }
        let mut values = Vec::new();
        for expression in &self.expressions {
            values.push(expression.evaluate(rows).await?);
        }
        let keys = self.converter.convert_columns(&values)?;
        let (mut best, mut to_beat) = (Vec::new(), threshold.map(|threshold| threshold.key.as_slice()));
        let cut = |best: &mut Vec<(_, usize)>| {
            let (_, (last, _), _) = best.select_nth_unstable(wanted - 1);
            let last = *last;
            if self.with_ties {
                best.retain(|(key, _)| *key <= last)
            } else {
                best.truncate(wanted)
            }
            last
        };
        for (row, key) in keys.iter().map(|key| key.data()).enumerate() {
            if to_beat.is_none_or(|to_beat| key < to_beat) {
                best.push((key, row));
                // Now and then, cut `best` back to `wanted` rows and make the worst of them the key to beat. Most later
                // rows are then rejected with a single comparison.
                to_beat = if best.len() / 2 > wanted && !self.with_ties { Some(cut(&mut best)) } else { to_beat };
            }
        }
        if best.len() > wanted {
            cut(&mut best);
        }
        best.sort_unstable_by_key(|(_, row)| *row);
        let positions = UInt32Array::from_iter_values(best.iter().map(|(_, row)| *row as u32));
        rows.keep(best.iter().map(|(_, row)| *row));
        let first = match self.is_first_simple {
            true => take(&values[0], &positions, None)?,
            false => Arc::new(NullArray::new(positions.len())),
        };
        Ok([Arc::new(LargeBinaryArray::from_iter_values(best.iter().map(|(key, _)| key))), first])
    }
}

fn is_simple(data_type: &DataType) -> bool {
    data_type.is_primitive() || *data_type == DataType::Utf8
}

impl Leading {
    pub fn keys(&self, values: &ArrayRef) -> Result<arrow::row::Rows> {
        Ok(self.converter.convert_columns(&[as_sort_key(values)])?)
    }

    /// Returns a bound for each of `zones`: an encoded key such that no row in the zone sorts before it. `rows` gives
    /// each zone's row count. If nothing is known about a zone's values, its bound is the empty key, which sorts first.
    pub fn bounds(&self, zones: &Zones, rows: impl Iterator<Item = usize>) -> Result<Vec<SortKey>> {
        let best = if self.options.descending { &zones.max } else { &zones.min };
        let keys = self.keys(best)?;
        let null = self.keys(&new_null_array(best.data_type(), 1))?;
        let bound = |(zone, (nulls, rows)): (usize, (Option<u64>, usize))| match nulls {
            _ if nulls == Some(rows as u64) || (self.options.nulls_first && nulls != Some(0)) => {
                null.row(0).data().to_vec()
            }
            _ if best.is_null(zone) => SortKey::new(),
            _ => keys.row(zone).data().to_vec(),
        };
        Ok(zones.nulls.iter().zip(rows).enumerate().map(bound).collect())
    }
}

/// Uses `projection`, which is sorted by `leading`, to find the positions of the file's top `count` rows and their
/// ties. Returns `None` if the file lacks the projection, or too much of it would have to be read.
pub async fn first_rows(
    file: &OpenFile,
    projection: &Projection,
    leading: &Leading,
    count: usize,
) -> Result<Option<RoaringBitmap>> {
    let Some(reader) = file.reader.projection(projection).await.map_err(external)? else { return Ok(None) };
    let sizes = reader.blocks();
    let mut blocks: Vec<_> =
        leading.bounds(&reader.zones(0).map_err(external)?, sizes.iter().copied())?.into_iter().zip(0..).collect();
    blocks.sort_unstable();
    let mut best: Vec<(Vec<u8>, u32)> = Vec::new();
    for (read, (bound, block)) in blocks.into_iter().enumerate() {
        if best.get(count - 1).is_some_and(|(last, _)| bound > *last) {
            break;
        }
        if !is_worth_reading(read + 1, sizes.len()) {
            return Ok(None);
        }
        let ProjectedRows { keys, positions } = reader.read(block).await.map_err(external)?;
        best.extend(
            leading.keys(&keys[0])?.iter().map(|key| key.data().to_vec()).zip(positions.values().iter().copied()),
        );
        best.sort();
    }
    let end = best.get(count - 1).map_or(best.len(), |(last, _)| best.partition_point(|(key, _)| key <= last));
    Ok(Some(best[..end].iter().map(|(_, row)| *row).collect()))
}
