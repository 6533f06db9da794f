//! The clauses that apply after the select list: DISTINCT, ORDER BY, LIMIT BY, OFFSET and LIMIT. The analyzer calls
//! them the query's *tail*, which has nothing to do with the tail of a log.

use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::first_value;
use datafusion::functions_window::rank::rank_udwf;
use datafusion::logical_expr::{Expr, SortExpr, lit};
use sqlparser::ast::{self, Distinct, Fetch, LimitClause, OrderByExpr, OrderByOptions, OrderBySort};

use super::grouping::{Grouping, Groups};
use super::level::Level;
use super::relation::{Operator, effective_sort_keys};
use super::scope::same_name;
use super::types::Typed;
use super::{Analyzer, ComputedColumns, Table, unsupported};
use crate::sql::{PerGroup, RowLimit};

#[derive(Default)]
pub struct Tail<'a> {
    /// A wildcard stands for `ALL`.
    pub order: &'a [OrderByExpr],
    pub limit: RowLimit,
}

impl Tail<'_> {
    pub fn is_empty(&self) -> bool {
        let RowLimit { per_group, count, offset, with_ties } = &self.limit;
        self.order.is_empty() && per_group.is_none() && count.is_none() && offset.is_none() && !with_ties
    }
}

/// The expressions of ORDER BY, DISTINCT ON and LIMIT BY.
pub struct TailKeys {
    /// The order inherited from a subquery in FROM, if the query has no ORDER BY of its own.
    pub order: Vec<SortExpr>,
    sorted: Vec<(Typed, SortExpr)>,
    distinct_on: Vec<Typed>,
    limit_by: Vec<Typed>,
}

impl TailKeys {
    /// The expressions that must be computed into columns before sorting or grouping: all except the constants.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let values =
            self.sorted.iter_mut().map(|(value, _)| value).chain(&mut self.distinct_on).chain(&mut self.limit_by);
        values.map(|value| &mut value.expr).filter(|expr| expr.as_literal().is_none())
    }
}

fn sort_key(value: &Typed, written: &OrderByExpr) -> Result<SortExpr> {
    let OrderByExpr { expr: _, options: OrderByOptions { sort, nulls_first }, with_fill: None } = written else {
        return unsupported(written);
    };
    let ascends = match sort {
        None | Some(OrderBySort::Asc) => true,
        Some(OrderBySort::Desc) => false,
        Some(OrderBySort::Using(_)) => return unsupported(written),
    };
    Ok(value.clone().key()?.expr.sort(ascends, nulls_first.unwrap_or(false)))
}

impl Analyzer<'_> {
    /// Combines the LIMIT, OFFSET and FETCH clauses into one [`RowLimit`]. An OFFSET that is written before a LIMIT BY
    /// applies within each group: `OFFSET 5 LIMIT 2 BY a LIMIT 10` skips 5 rows for each value of `a`.
    pub fn row_limit(&self, clause: Option<&LimitClause>, fetch: Option<&Fetch>) -> Result<RowLimit> {
        let mut limit = match clause {
            None => RowLimit::default(),
            Some(LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
                let plain = RowLimit { count: limit.clone(), ..RowLimit::default() };
                let mut limit =
                    limit.as_ref().and_then(|stand_in| self.sql.extensions.limit(stand_in)).cloned().unwrap_or(plain);
                let first = limit.per_group.as_mut().map_or(&mut limit.offset, |per_group| &mut per_group.offset);
                if let Some(ast::Offset { value, rows: _ }) = offset
                    && first.replace(value.clone()).is_some()
                {
                    return plan_err!("a query has two OFFSETs");
                }
                limit
            }
            Some(other) => return unsupported(other),
        };
        match fetch {
            Some(Fetch { with_ties, percent: false, quantity }) if limit.count.is_none() => {
                limit.count =
                    Some(quantity.clone().unwrap_or(ast::Expr::value(ast::Value::Number("1".to_owned(), false))));
                limit.with_ties = *with_ties;
            }
            Some(Fetch { percent: false, .. }) => return plan_err!("a query has both LIMIT and FETCH"),
            Some(percent) => return unsupported(percent),
            None => {}
        }
        Ok(limit)
    }

    /// Analyzes the ORDER BY of an aggregate or a window. Returns each value with its sort key.
    pub fn sort_values(&mut self, written: &[OrderByExpr]) -> Result<Vec<(Typed, SortExpr)>> {
        let sorted = |written: &OrderByExpr| {
            let value = self.expr(&written.expr)?;
            sort_key(&value, written).map(|key| (value, key))
        };
        written.iter().map(sorted).collect()
    }

    pub fn sort_keys(&mut self, written: &[OrderByExpr]) -> Result<Vec<SortExpr>> {
        Ok(self.sort_values(written)?.into_iter().map(|(_, key)| key).collect())
    }

    /// The select-list item that `written` refers to, if `written` is a bare output name or a position.
    pub fn output_named(&self, written: &ast::Expr, clause: &str) -> Result<Option<Typed>> {
        let outputs = &self.level().aliases;
        match written {
            ast::Expr::Nested(inner) => self.output_named(inner, clause),
            ast::Expr::Identifier(name) => {
                let mut named =
                    outputs.iter().filter(|output| same_name(&output.name, &name.value)).map(|output| &output.value);
                let first = named.next();
                if named.any(|other| Some(other) != first) {
                    return plan_err!("{name} in {clause} is ambiguous");
                }
                Ok(first.cloned())
            }
            ast::Expr::Value(value) if self.numbered_parameter(&value.to_string()).is_some() => Ok(None),
            ast::Expr::Value(value) if matches!(value.value, ast::Value::Number(..) | ast::Value::Placeholder(_)) => {
                let Some(position) = self.literal(&value.value)?.literal_integer() else { return Ok(None) };
                let output = usize::try_from(position - 1).ok().and_then(|position| outputs.get(position));
                output.map_or_else(
                    || plan_err!("{clause} {position} is not a position in the select list"),
                    |output| Ok(Some(output.value.clone())),
                )
            }
            _ => Ok(None),
        }
    }

    pub fn tail_keys(&mut self, tail: &Tail<'_>, distinct: Option<&Distinct>, grouping: &Grouping) -> Result<TailKeys> {
        let selected = Vec::from_iter(self.level().aliases.iter().map(|output| output.value.clone()));
        let mut value = |written: &ast::Expr, clause| {
            self.output_named(written, clause)?.map_or_else(|| self.in_groups(written, grouping), Ok)
        };
        let mut keys =
            TailKeys { order: Vec::new(), sorted: Vec::new(), distinct_on: Vec::new(), limit_by: Vec::new() };
        for written in tail.order {
            let is_all = matches!(written.expr, ast::Expr::Wildcard(_));
            for value in if is_all { selected.clone() } else { vec![value(&written.expr, "ORDER BY")?] } {
                keys.sorted.push((value.clone(), sort_key(&value, written)?));
            }
        }
        if let Some(Distinct::On(written)) = distinct {
            keys.distinct_on = written.iter().map(|written| value(written, "DISTINCT ON")).collect::<Result<_>>()?;
        }
        for written in tail.limit.per_group.iter().flat_map(|per_group| &per_group.keys) {
            keys.limit_by.push(value(written, "LIMIT BY")?);
        }
        Ok(keys)
    }

    /// Applies DISTINCT, ORDER BY, LIMIT BY, OFFSET and LIMIT. `table` must already have the expressions of `keys` as
    /// columns.
    pub fn finish_select(
        &mut self,
        mut table: Table,
        mut keys: TailKeys,
        distinct: Option<&Distinct>,
        tail: &Tail<'_>,
    ) -> Result<Table> {
        let order = |sorted: &[(Typed, SortExpr)]| {
            let keys = sorted.iter().map(|(value, key)| Ok(key.with_expr(value.clone().key()?.expr)));
            keys.collect::<Result<Vec<_>>>().map(effective_sort_keys)
        };
        match distinct {
            None | Some(Distinct::All) => {}
            Some(Distinct::Distinct) => {
                let selected: Vec<_> = table.outputs.iter().map(|output| output.value.expr.clone()).collect();
                table = self.distinct(table)?;
                for key in keys.values_mut() {
                    let Some(position) = selected.iter().position(|value| value == key) else {
                        return plan_err!("with DISTINCT, what is sorted by must be in the select list");
                    };
                    key.clone_from(&table.outputs[position].value.expr);
                }
            }
            Some(Distinct::On(_)) => {
                let (on, order) = (std::mem::take(&mut keys.distinct_on), order(&keys.sorted)?);
                table = self.first_of_each(table, on, order, &mut keys)?;
            }
        }
        table.order = if tail.order.is_empty() { keys.order } else { order(&keys.sorted)? };
        let RowLimit { per_group, count, offset, with_ties } = &tail.limit;
        if let Some(PerGroup { count, offset, keys: _ }) = per_group {
            let groups = keys.limit_by.into_iter().map(|value| Ok(value.key()?.expr)).collect::<Result<_>>()?;
            let (skip, fetch) = (self.row_count(offset)?.unwrap_or(0), self.row_count(count)?);
            table.relation = table.relation.keep_rows(groups, table.order.clone(), skip, fetch, &self.names);
        }
        if *with_ties && tail.order.is_empty() {
            return plan_err!("WITH TIES needs an ORDER BY");
        }
        let (skip, fetch) = (self.row_count(offset)?.unwrap_or(0), self.row_count(count)?);
        Ok(self.limited(table, skip, fetch, *with_ties))
    }

    fn limited(&self, mut table: Table, skip: usize, mut fetch: Option<usize>, with_ties: bool) -> Table {
        if let Some(count) = fetch.take_if(|count| with_ties && *count > 0) {
            let keeps = |rank: Expr| rank.lt_eq(lit(skip as u64 + count as u64));
            table.relation =
                table.relation.keep_ranks(rank_udwf(), Vec::new(), table.order.clone(), keeps, &self.names);
        }
        table.relation = match (skip, fetch) {
            (0, None) => table.relation,
            // DataFusion drops the sort below an OFFSET that has no LIMIT, so filter by row number instead.
            (_, None) if !table.order.is_empty() => {
                table.relation.keep_rows(Vec::new(), table.order.clone(), skip, None, &self.names)
            }
            _ => table.relation.then(Operator::Order { keys: table.order.clone(), skip, fetch }),
        };
        table
    }

    /// Evaluates the count of a LIMIT or an OFFSET. `None` if it is absent or NULL.
    fn row_count(&mut self, written: &Option<ast::Expr>) -> Result<Option<usize>> {
        let Some(written) = written else { return Ok(None) };
        let count = self.within(Level::default(), |analyzer| analyzer.expr(written))?.into_integer()?;
        match count.literal() {
            Some(ScalarValue::Int64(None)) => Ok(None),
            // Cap the count, so that OFFSET plus LIMIT cannot overflow. No table has that many rows.
            Some(ScalarValue::Int64(Some(count @ 0..))) => Ok(Some((*count).min(i64::MAX / 4) as usize)),
            _ => plan_err!("LIMIT and OFFSET take a constant whole number, 0 or more, which {written} is not"),
        }
    }

    pub fn distinct(&self, Table { relation, mut outputs, .. }: Table) -> Result<Table> {
        let mut groups = Groups {
            extension: ComputedColumns::of(&relation, &self.names),
            keys: Vec::new(),
            calls: Vec::new(),
            later: Vec::new(),
        };
        if outputs.is_empty() {
            return plan_err!("DISTINCT needs a column");
        }
        for output in &mut outputs {
            output.value = output.value.clone().or_text()?;
            output.value.expr = groups.add_key(output.value.clone(), false)?.1.into();
        }
        Ok(Table { relation: groups.apply(relation, None, true)?, outputs, order: Vec::new() })
    }

    /// DISTINCT ON: keeps the first row of each group, by `order`.
    fn first_of_each(
        &self,
        Table { relation, mut outputs, .. }: Table,
        on: Vec<Typed>,
        order: Vec<SortExpr>,
        keys: &mut TailKeys,
    ) -> Result<Table> {
        let (mut extension, mut groups) = (ComputedColumns::of(&relation, &self.names), Vec::new());
        let on = on.into_iter().map(|value| Ok(value.key()?.expr)).collect::<Result<Vec<_>>>()?;
        for key in &on {
            let column = extension.column("key", key.clone());
            groups.extend((!groups.contains(&column)).then_some(column));
        }
        let order: Vec<_> = order.into_iter().filter(|key| !on.contains(&key.expr)).collect();
        let mut calls: Vec<(datafusion::common::Column, Expr)> = Vec::new();
        for value in outputs.iter_mut().map(|output| &mut output.value.expr).chain(keys.values_mut()) {
            let Some(column) = value.try_as_col().filter(|column| !groups.contains(column)) else { continue };
            let call = first_value(value.clone(), order.clone());
            let first =
                calls.iter().find(|(_, known)| *known == call).map(|(first, _)| first.clone()).unwrap_or_else(|| {
                    calls.push((self.names.column(&column.name), call));
                    calls[calls.len() - 1].0.clone()
                });
            *value = first.into();
        }
        Ok(Table {
            relation: relation.extend(extension.definitions).group(groups, calls, false),
            outputs,
            order: Vec::new(),
        })
    }
}
