//! A scan's conditions, and the order in which to test them.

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

use super::OpenTable;
use super::part::Rows;
use crate::functions::can_fail;
use crate::functions::value::PREWHERE;
use crate::optimizer::guard;

/// An expression over some of the table's columns.
#[derive(Debug)]
pub struct Formula {
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    pub expr: Arc<dyn PhysicalExpr>,
    /// Whether it needs only one column of text, and may be worked out for values that no selected row has.
    suits_dictionary: bool,
}

/// A formula's value for each of some rows.
pub struct Coded {
    values: ArrayRef,
    /// Each row's position in `values`, unless that has one for each row.
    codes: Option<ArrayRef>,
}

impl Coded {
    pub fn data_type(&self) -> &DataType {
        self.values.data_type()
    }

    /// One value for each row. Rows that are equal here have equal values.
    pub fn stand_ins(&self) -> ArrayRef {
        self.codes.as_ref().unwrap_or(&self.values).clone()
    }

    /// One for each row.
    pub fn values(&self) -> Result<ArrayRef> {
        self.values_of(self.stand_ins())
    }

    /// The values for any of the `stand_ins`.
    pub fn values_of(&self, stand_ins: ArrayRef) -> Result<ArrayRef> {
        Ok(if self.codes.is_some() { take(&self.values, &stand_ins, None)? } else { stand_ins })
    }
}

impl Formula {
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
        Ok(Self { columns, schema, expr, suits_dictionary })
    }

    pub async fn evaluate(&self, rows: &mut Rows<'_>) -> Result<ArrayRef> {
        self.evaluate_coded(rows).await?.values()
    }

    /// Where text is stored with a dictionary, works the formula out once for each of its values.
    pub async fn evaluate_coded(&self, rows: &mut Rows<'_>) -> Result<Coded> {
        let column = if self.suits_dictionary { Some(rows.coded(self.columns[0]).await?) } else { None };
        let (batch, codes) = match column.as_ref().map(dictionary).transpose()?.flatten() {
            Some(Coded { values, codes }) => (RecordBatch::try_new(self.schema.clone(), vec![values])?, codes),
            None => (rows.batch(&self.columns, &self.schema).await?, None),
        };
        Ok(Coded { values: self.expr.evaluate(&batch)?.into_array(batch.num_rows())?, codes })
    }
}

/// The parts of a dictionary array that has fewer values than rows. NULL becomes a value like the others.
fn dictionary(column: &ArrayRef) -> Result<Option<Coded>> {
    let Some(column) = column.as_dictionary_opt::<Int32Type>().filter(|column| column.values().len() < column.len())
    else {
        return Ok(None);
    };
    let (mut values, mut codes) = (column.values().clone(), column.keys().clone());
    if codes.null_count() > 0 {
        codes = Int32Array::from_iter_values(codes.iter().map(|code| code.unwrap_or(values.len() as i32)));
        values = concat(&[&values, &new_null_array(values.data_type(), 1)])?;
    }
    Ok(Some(Coded { values, codes: Some(Arc::new(codes)) }))
}

/// The conditions of PREWHERE and those of WHERE, each in the order written.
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

/// The conditions whose columns are smallest go first. One that can fail stays behind all that were written before
/// it, since they may be there to guard it.
pub fn by_cost(table: &OpenTable, session: &dyn Session, conditions: &[Expr]) -> Result<Vec<Formula>> {
    let (mut steps, mut dearest) = (Vec::new(), 0.0_f64);
    for condition in conditions {
        let formula = Formula::new(table, session, &guard::guarded_condition(condition.clone())?)?;
        let guess = || {
            formula.schema.fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(64) as f64).sum()
        };
        let cost =
            (conditions.len() > 1).then(|| table.row_bytes(formula.columns.clone())).flatten().unwrap_or_else(guess);
        dearest = dearest.max(cost);
        steps.push((if can_fail(condition) { dearest } else { cost }, formula));
    }
    steps.sort_by(|(left, _), (right, _)| left.total_cmp(right));
    Ok(steps.into_iter().map(|(_, formula)| formula).collect())
}
