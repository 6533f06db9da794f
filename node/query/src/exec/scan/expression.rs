//! Evaluates expressions on the rows of a part (a row group, or a few log blocks), and chooses the order in which a
//! scan tests its conditions.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt16Array};
use arrow::compute::take;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_expr::utils::collect_columns;
use eddyline_storage::Encoded;

use super::text_search::TextSearch;
use crate::exec::table::OpenTable;
use crate::exec::table::rows::PartRows;
use crate::expr::size::Growth;
use crate::expr::{guard, is_row_wise};
use crate::functions::can_fail;
use crate::functions::value::PREWHERE;

/// A condition is cheap only if its columns store at most this many bytes per row.
const CHEAP_ROW_BYTES: f64 = 2.0;

/// An expression over some of the columns of a table, or of a scan's output.
#[derive(Debug)]
pub struct Expression {
    /// The positions of the columns that `expr` reads. `schema` has their fields, and `expr` refers to that schema.
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    pub expr: Arc<dyn PhysicalExpr>,
    pub growth: Growth,
    /// Whether this is a condition on narrow columns that cannot fail, so that testing it on extra rows does no harm.
    pub is_cheap: bool,
    on_dictionary: OnDictionary,
    search: Option<TextSearch>,
}

/// How to evaluate an expression whose only column is dictionary-encoded.
#[derive(Debug, Clone, Copy, PartialEq)]
enum OnDictionary {
    /// Decode the column, and evaluate each row.
    Never,
    /// Evaluate the dictionary's values, but only those that some row has. The others might raise an error.
    UsedValues,
    AllValues,
}

impl Expression {
    pub fn new(table: &OpenTable, session: &dyn Session, expr: &Expr) -> Result<Self> {
        let positions = expr.column_refs().into_iter().map(|column| table.schema.index_of(&column.name));
        let columns = Vec::from_iter(positions.collect::<Result<BTreeSet<_>, _>>()?);
        let schema = Arc::new(table.schema.project(&columns)?);
        let is_optimized = table.settings.optimize_scan_expressions && is_row_wise(expr);
        let on_dictionary = match (is_optimized, can_fail(expr)) {
            (false, _) => OnDictionary::Never,
            (true, true) => OnDictionary::UsedValues,
            (true, false) => OnDictionary::AllValues,
        };
        let expr = session.create_physical_expr(
            guard::guarded(unnormalize_col(expr.clone()))?,
            &DFSchema::try_from(schema.clone())?,
        )?;
        let search = TextSearch::of(&expr).filter(|_| is_optimized);
        Ok(Self { columns, schema, growth: Growth::of([&expr]), expr, is_cheap: false, on_dictionary, search })
    }

    /// Takes an expression of a plan node whose input has the schema `input`. It must not be volatile.
    pub fn of_physical(table: &OpenTable, expr: &Arc<dyn PhysicalExpr>, input: &Schema) -> Result<Self> {
        let columns = Vec::from_iter(BTreeSet::from_iter(collect_columns(expr).iter().map(Column::index)));
        let renumber = |node: Arc<dyn PhysicalExpr>| {
            let Some(column) = node.downcast_ref::<Column>() else { return Ok(Transformed::no(node)) };
            let position = columns.partition_point(|other| *other < column.index());
            Ok(Transformed::yes(Arc::new(Column::new(column.name(), position)) as _))
        };
        let (expr, is_optimized) =
            (expr.clone().transform_up(renumber)?.data, table.settings.optimize_scan_expressions);
        Ok(Self {
            schema: Arc::new(input.project(&columns)?),
            columns,
            growth: Growth::of([&expr]),
            on_dictionary: match (is_optimized, is_harmless(&expr)) {
                (false, _) => OnDictionary::Never,
                (true, false) => OnDictionary::UsedValues,
                (true, true) => OnDictionary::AllValues,
            },
            is_cheap: false,
            search: TextSearch::of(&expr).filter(|_| is_optimized),
            expr,
        })
    }

    pub fn is_constant_and_not_null(&self) -> bool {
        self.expr.downcast_ref::<Literal>().is_some_and(|literal| !literal.value().is_null())
    }

    /// The bytes of one row of the expression's columns, if they all have a fixed width. Otherwise `u64::MAX`.
    pub fn width_bound(&self) -> u64 {
        let widths = self.schema.fields().iter().map(|field| field.data_type().primitive_width());
        widths.sum::<Option<usize>>().map_or(u64::MAX, |width| width as u64)
    }

    /// One value for each of `rows`. The array may point into the column cache.
    pub async fn evaluate(&self, rows: &mut PartRows<'_>) -> Result<ArrayRef> {
        Ok(self.evaluate_encoded(rows).await?.decoded()?)
    }

    /// Like `evaluate`, but the result stays dictionary-encoded if it was computed on a dictionary.
    pub async fn evaluate_encoded(&self, rows: &mut PartRows<'_>) -> Result<Encoded> {
        let columns = rows.encoded(&self.columns).await?;
        self.evaluate_on(&Vec::from_iter(&columns), rows.selection.count())
    }

    /// Evaluates the expression on `rows` rows. `columns` has the values of [`Self::columns`].
    pub fn evaluate_on(&self, columns: &[&Encoded], rows: usize) -> Result<Encoded> {
        if let [column] = columns {
            if self.expr.is::<Column>() {
                return Ok(Encoded::clone(column));
            }
            let is_worthwhile = self.on_dictionary != OnDictionary::Never && column.values.len() < rows;
            if let Some(keys) = column.keys.as_ref().filter(|_| is_worthwhile) {
                let values = match self.on_dictionary {
                    OnDictionary::UsedValues => used_values(&column.values, keys)?,
                    _ => column.values.clone(),
                };
                return Ok(Encoded::dictionary(self.evaluate_plain(vec![values], column.values.len())?, keys.clone()));
            }
        }
        let arrays = columns.iter().map(|column| column.decoded()).collect::<Result<_, _>>()?;
        // An expression such as `coalesce(x, 0)` may return its input, which may point into the column cache.
        Ok(Encoded::shared(self.evaluate_plain(arrays, rows)?))
    }

    fn evaluate_plain(&self, arrays: Vec<ArrayRef>, rows: usize) -> Result<ArrayRef> {
        let evaluate = |arrays: Vec<ArrayRef>, rows| {
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            self.growth.evaluate(&*self.expr, RecordBatch::try_new_with_options(self.schema.clone(), arrays, &options)?)
        };
        match (&self.search, arrays.first().and_then(|texts| texts.as_string_opt::<i32>())) {
            (Some(search), Some(texts)) => search.evaluate(texts, |texts| evaluate(vec![texts.clone()], texts.len())),
            _ => evaluate(arrays, rows),
        }
    }
}

/// Whether `expr` only compares values, and so cannot fail.
fn is_harmless(expr: &Arc<dyn PhysicalExpr>) -> bool {
    use Operator::{And, Eq, Gt, GtEq, IsNotDistinctFrom, Lt, LtEq, NotEq, Or};
    let compares =
        |it: &BinaryExpr| matches!(it.op(), And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq | IsNotDistinctFrom);
    let is_safe = expr.is::<Column>() || expr.is::<Literal>() || expr.downcast_ref().is_some_and(compares);
    is_safe && expr.children().into_iter().all(is_harmless)
}

/// A copy of `dictionary` in which each value that `keys` does not use is replaced by one that it does.
fn used_values(dictionary: &ArrayRef, keys: &UInt16Array) -> Result<ArrayRef> {
    let mut positions = vec![keys.value(0); dictionary.len()];
    for key in keys.values() {
        positions[usize::from(*key)] = *key;
    }
    Ok(take(dictionary, &UInt16Array::from(positions), None)?)
}

/// Splits `filters` into `(PREWHERE conditions, WHERE conditions)`, each in the order written.
pub fn split(filters: &[Expr]) -> (Vec<Expr>, Vec<Expr>) {
    let (mut explicit, mut others) = (Vec::new(), Vec::new());
    for filter in filters.iter().map(|filter| unnormalize_col(filter.clone().unalias_nested().data)) {
        match PREWHERE.arguments(&filter) {
            Some([inner]) => explicit.extend(split_conjunction(inner).into_iter().cloned()),
            _ => others.push(filter),
        }
    }
    (explicit, others)
}

/// Orders conditions by the stored size of their columns, smallest first. A condition that can fail stays after all the
/// conditions written before it, since those may protect it, as in `n <> 0 AND total / n > 1`.
pub fn by_cost(table: &OpenTable, session: &dyn Session, conditions: &[Expr]) -> Result<Vec<Expression>> {
    let (mut costed, mut max_cost) = (Vec::new(), 0.0_f64);
    for condition in conditions {
        let mut expression = Expression::new(table, session, &guard::guarded_condition(condition.clone())?)?;
        let guess = || {
            expression
                .schema
                .fields()
                .iter()
                .map(|field| field.data_type().primitive_width().unwrap_or(64) as f64)
                .sum()
        };
        let cost =
            (conditions.len() > 1).then(|| table.row_bytes(expression.columns.clone())).flatten().unwrap_or_else(guess);
        max_cost = max_cost.max(cost);
        expression.is_cheap = cost <= CHEAP_ROW_BYTES && expression.on_dictionary == OnDictionary::AllValues;
        costed.push((if can_fail(condition) { max_cost } else { cost }, expression));
    }
    costed.sort_by(|(left, _), (right, _)| left.total_cmp(right));
    Ok(costed.into_iter().map(|(_, expression)| expression).collect())
}
