//! A scan's conditions, and the order in which to test them.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::physical_expr::PhysicalExpr;

use super::OpenTable;
use super::part::Rows;
use crate::markers::{PREWHERE, arguments};

/// An expression over some of the table's columns.
#[derive(Debug)]
pub struct Formula {
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    pub expr: Arc<dyn PhysicalExpr>,
}

impl Formula {
    pub fn new(table: &OpenTable, session: &dyn Session, expr: &Expr) -> Result<Self> {
        let positions = expr.column_refs().into_iter().map(|column| table.schema.index_of(&column.name));
        let columns = Vec::from_iter(positions.collect::<Result<BTreeSet<_>, _>>()?);
        let schema = Arc::new(table.schema.project(&columns)?);
        let expr = session.create_physical_expr(unnormalize_col(expr.clone()), &DFSchema::try_from(schema.clone())?)?;
        Ok(Self { columns, schema, expr })
    }

    pub async fn evaluate(&self, rows: &mut Rows<'_>) -> Result<ArrayRef> {
        let batch: RecordBatch = rows.batch(&self.columns, &self.schema).await?;
        self.expr.evaluate(&batch)?.into_array(batch.num_rows())
    }
}

/// The conditions of PREWHERE and those of WHERE, each in the order written.
pub fn split(filters: &[Expr]) -> (Vec<Expr>, Vec<Expr>) {
    let (mut explicit, mut others) = (Vec::new(), Vec::new());
    for filter in filters.iter().map(|filter| unnormalize_col(filter.clone().unalias_nested().data)) {
        match arguments(&filter, PREWHERE) {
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
        let formula = Formula::new(table, session, condition)?;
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

pub fn can_fail(condition: &Expr) -> bool {
    let can_fail = |expr: &Expr| {
        use Expr::{Column, InList, IsFalse, IsNotNull, IsNull, IsTrue, Literal, Not};
        Ok(match expr {
            Expr::BinaryExpr(binary) => {
                use Operator::{And, Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq, Or};
                !matches!(binary.op, And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
            }
            Expr::Like(like) => !matches!(*like.pattern, Literal(..)),
            other => !matches!(
                other,
                Column(_) | Literal(..) | IsNull(_) | IsNotNull(_) | IsTrue(_) | IsFalse(_) | Not(_) | InList(_)
            ),
        })
    };
    condition.exists(can_fail).unwrap_or(true)
}
