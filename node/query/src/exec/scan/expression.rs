//! Evaluates expressions on the rows of a part (a row group, or a few log blocks), and chooses the order in which a
//! scan tests its conditions.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, RecordBatch, new_null_array};
use arrow::compute::{concat, take};
use arrow::datatypes::{DataType, Int32Type, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::DFSchema;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::physical_expr::PhysicalExpr;

use crate::exec::table::OpenTable;
use crate::exec::table::part::PartRows;
use crate::expr::guard;
use crate::expr::size::Growth;
use crate::functions::can_fail;
use crate::functions::value::PREWHERE;

/// An expression over some of the table's columns.
#[derive(Debug)]
pub struct Expression {
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    pub expr: Arc<dyn PhysicalExpr>,
    growth: Growth,
    /// Whether `expr` can be evaluated on a dictionary's values instead of on each row. It must read a single text
    /// column. It must also be unable to fail, or a dictionary value that no selected row has could fail the query.
    suits_dictionary: bool,
}

/// An expression's result for a set of rows, possibly dictionary-encoded.
pub struct Evaluated {
    values: ArrayRef,
    /// Each row's index into `values`. `None` if `values` has one entry per row.
    dictionary_keys: Option<ArrayRef>,
}

impl Evaluated {
    pub fn data_type(&self) -> &DataType {
        self.values.data_type()
    }

    /// Returns one key per row: the row's dictionary key, or its value if the result is not dictionary-encoded. Rows
    /// with equal keys have equal values, but rows with different keys may have equal values too.
    pub fn keys(&self) -> ArrayRef {
        self.dictionary_keys.as_ref().unwrap_or(&self.values).clone()
    }

    /// One value per row.
    pub fn values(&self) -> Result<ArrayRef> {
        self.values_of(self.keys())
    }

    /// The values for `keys`, which are taken from [`Self::keys`].
    pub fn values_of(&self, keys: ArrayRef) -> Result<ArrayRef> {
        Ok(if self.dictionary_keys.is_some() { take(&self.values, &keys, None)? } else { keys })
    }
}

impl Expression {
    pub fn new(table: &OpenTable, session: &dyn Session, expr: &Expr) -> Result<Self> {
        let positions = expr.column_refs().into_iter().map(|column| table.schema.index_of(&column.name));
        let columns = Vec::from_iter(positions.collect::<Result<BTreeSet<_>, _>>()?);
        let schema = Arc::new(table.schema.project(&columns)?);
        let suits_dictionary =
            matches!(&schema.fields()[..], [only] if *only.data_type() == DataType::Utf8) && !can_fail(expr);
        let expr = session.create_physical_expr(
            guard::guarded(unnormalize_col(expr.clone()))?,
            &DFSchema::try_from(schema.clone())?,
        )?;
        Ok(Self { columns, schema, growth: Growth::of([&expr]), expr, suits_dictionary })
    }

    pub async fn evaluate(&self, rows: &mut PartRows<'_>) -> Result<ArrayRef> {
        self.evaluate_encoded(rows).await?.values()
    }

    /// Like `evaluate`, but on dictionary-encoded text it evaluates once per dictionary value, and leaves the result
    /// encoded.
    pub async fn evaluate_encoded(&self, rows: &mut PartRows<'_>) -> Result<Evaluated> {
        let column = if self.suits_dictionary { Some(rows.dictionary_encoded(self.columns[0]).await?) } else { None };
        let (batch, dictionary_keys) = match column.as_ref().map(dictionary).transpose()?.flatten() {
            Some(Evaluated { values, dictionary_keys }) => {
                (RecordBatch::try_new(self.schema.clone(), vec![values])?, dictionary_keys)
            }
            None => (rows.batch(&self.columns, &self.schema).await?, None),
        };
        Ok(Evaluated { values: self.growth.evaluate(&*self.expr, batch)?, dictionary_keys })
    }
}

/// Splits a dictionary array into values and keys. If any key is NULL, a NULL is appended to the values, and those keys
/// are changed to point to it. Returns `None` unless `column` is a dictionary array with fewer values than rows.
fn dictionary(column: &ArrayRef) -> Result<Option<Evaluated>> {
    let Some(column) = column.as_dictionary_opt::<Int32Type>().filter(|column| column.values().len() < column.len())
    else {
        return Ok(None);
    };
    let (mut values, mut dictionary_keys) = (column.values().clone(), column.keys().clone());
    if dictionary_keys.null_count() > 0 {
        dictionary_keys =
            Int32Array::from_iter_values(dictionary_keys.iter().map(|code| code.unwrap_or(values.len() as i32)));
        values = concat(&[&values, &new_null_array(values.data_type(), 1)])?;
    }
    Ok(Some(Evaluated { values, dictionary_keys: Some(Arc::new(dictionary_keys)) }))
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
        let expression = Expression::new(table, session, &guard::guarded_condition(condition.clone())?)?;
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
        costed.push((if can_fail(condition) { max_cost } else { cost }, expression));
    }
    costed.sort_by(|(left, _), (right, _)| left.total_cmp(right));
    Ok(costed.into_iter().map(|(_, expression)| expression).collect())
}
