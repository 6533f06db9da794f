//! Pipe syntax, as in `FROM t |> WHERE a > 1 |> SELECT a`. Each operator is a query over the previous one's result.

use datafusion::error::Result;
use sqlparser::ast::{
    ExprWithAlias, ExprWithAliasAndOrderBy, GroupByExpr, LimitClause, Offset, OffsetRows, OrderByOptions, PipeOperator,
    SelectItem, SetOperator,
};

use super::Input;
use super::scope::Scope;
use super::select::Clauses;
use super::tail::Tail;
use super::{Analyzer, Table, unsupported};

impl Analyzer<'_> {
    pub fn pipe(&mut self, mut table: Table, operators: &[PipeOperator]) -> Result<Table> {
        let mut name = None;
        for operator in operators {
            let all = Clauses { keeps_input: true, ..Clauses::default() };
            let input = self.input_of(table.clone(), name)?;
            let select =
                |analyzer: &mut Self, input: Input, clauses| analyzer.select_from(input, &clauses, &Tail::default());
            table = match operator {
                PipeOperator::Where { expr } => select(self, input, Clauses { condition: Some(expr), ..all })?,
                PipeOperator::Select { exprs } => select(self, input, Clauses { items: exprs, ..Clauses::default() })?,
                PipeOperator::Extend { exprs } => select(self, input, Clauses { items: exprs, ..all })?,
                PipeOperator::OrderBy { exprs } => {
                    self.select_from(input, &all, &Tail { order: exprs, ..Tail::default() })?
                }
                PipeOperator::Limit { expr, offset } => {
                    let offset = offset.clone().map(|value| Offset { value, rows: OffsetRows::None });
                    let clause = LimitClause::LimitOffset { limit: Some(expr.clone()), offset, limit_by: Vec::new() };
                    self.select_from(input, &all, &Tail { order: &[], limit: self.row_limit(Some(&clause), None)? })?
                }
                PipeOperator::As { alias } => {
                    name = Some(&alias.value);
                    table
                }
                PipeOperator::Aggregate { full_table_exprs, group_by_expr } => {
                    let items =
                        group_by_expr.iter().chain(full_table_exprs).map(select_item).collect::<Result<Vec<_>>>()?;
                    let keys = GroupByExpr::Expressions(
                        group_by_expr.iter().map(|key| key.expr.expr.clone()).collect(),
                        Vec::new(),
                    );
                    self.select_from(
                        input,
                        &Clauses { items: &items, group_by: Some(&keys), ..Clauses::default() },
                        &Tail::default(),
                    )?
                }
                PipeOperator::Join(join) => {
                    let joined = self.join_to(input, join, &Scope::default())?;
                    select(self, joined, all)?
                }
                PipeOperator::Union { set_quantifier, queries }
                | PipeOperator::Intersect { set_quantifier, queries }
                | PipeOperator::Except { set_quantifier, queries } => {
                    let op = match operator {
                        PipeOperator::Union { .. } => SetOperator::Union,
                        PipeOperator::Intersect { .. } => SetOperator::Intersect,
                        _ => SetOperator::Except,
                    };
                    queries.iter().try_fold(table, |left, right| {
                        let right = self.query(right)?;
                        self.set_operation(left, op, *set_quantifier, right)
                    })?
                }
                other => return unsupported(format!("|> {other}")),
            };
        }
        Ok(table)
    }
}

fn select_item(written: &ExprWithAliasAndOrderBy) -> Result<SelectItem> {
    let ExprWithAliasAndOrderBy {
        expr: ExprWithAlias { expr, alias },
        order_by: OrderByOptions { sort: None, nulls_first: None },
    } = written
    else {
        return unsupported(written);
    };
    Ok(alias
        .clone()
        .map_or(SelectItem::UnnamedExpr(expr.clone()), |alias| SelectItem::ExprWithAlias { expr: expr.clone(), alias }))
}
