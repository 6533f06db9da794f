//! The state of one query level, and the operators that compute its placeholder columns.
//!
//! Analyzing an expression replaces each subquery, aggregate, window function and set-returning function with a
//! placeholder column, and records the definition in the [`Level`]. [`Analyzer::prepare`] and the `add_` methods later
//! add the joins and other operators that produce those columns.

use std::collections::{HashMap, HashSet};

use datafusion::common::{Column, JoinType, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, SortExpr, lit};
use sqlparser::ast;

use super::apply::Subquery;
use super::grouping::Grouped;
use super::relation::{Definition, Operator, Relation};
use super::scope::Scope;
use super::types::Typed;
use super::window::Window;
use super::{Analyzer, ComputedColumns, Output};
use crate::expr::simplify;

#[derive(Default)]
pub struct Level {
    pub scope: Scope,
    /// The ORDER BY of a subquery that is the only item in FROM.
    pub input_order: Vec<SortExpr>,
    /// The select list, once it is analyzed.
    pub aliases: Vec<Output>,
    /// Whether a select alias hides a FROM column of the same name.
    pub prefers_aliases: bool,
    pub named_windows: Vec<(String, Window)>,
    pub subqueries: Vec<Subquery>,
    /// Caches the expressions that contain a subquery, by their syntax tree. When such an expression appears both in
    /// the select list and in GROUP BY, the cache gives both the same analyzed form, so the select item is recognized
    /// as a grouping key.
    pub known: Vec<(ast::Expr, Typed)>,
    pub aggregates: Vec<Definition>,
    pub has_unrepeatable_aggregate: bool,
    /// A `(marker, key)` pair for each argument of `GROUPING(…)`. The marker column is NULL in the rows whose grouping
    /// set omits the key.
    pub grouping_marks: Vec<Definition>,
    pub windows: Vec<Definition>,
    /// The set-returning calls: each one's output column, and the list to unnest into it.
    pub elements: Vec<Definition>,
    /// Set once the aggregation has been added to the relation.
    pub grouped: Option<Grouped>,
}

impl Level {
    pub fn of(scope: Scope) -> Self {
        Self { scope, ..Self::default() }
    }

    /// If `column` stands for the result of a call such as an aggregate or a window function, returns the words for
    /// that kind of call, to use in an error message.
    fn pending_kind(&self, column: &Column) -> Option<&'static str> {
        let kinds = [
            (&self.aggregates, "an aggregate"),
            (&self.grouping_marks, "GROUPING"),
            (&self.windows, "a window function"),
            (&self.elements, "a function that returns several values"),
        ];
        kinds
            .into_iter()
            .find(|(definitions, _)| definitions.iter().any(|(known, _)| known == column))
            .map(|(_, kind)| kind)
    }
}

impl Analyzer<'_> {
    pub fn level(&self) -> &Level {
        self.levels.last().expect("an expression is analyzed within a level")
    }

    pub fn level_mut(&mut self) -> &mut Level {
        self.levels.last_mut().expect("an expression is analyzed within a level")
    }

    pub fn within<T>(&mut self, level: Level, analyze: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        level.scope.0.iter().for_each(|item| self.names.note_floats(&item.value));
        self.levels.push(level);
        let outcome = analyze(self);
        self.levels.pop();
        outcome
    }

    /// Adds `expr` to a list of definitions in `levels[depth]`, and returns its placeholder column. `list` picks the
    /// list, such as the aggregates. Equal, non-volatile expressions share one column.
    pub fn define(
        &mut self,
        depth: usize,
        list: fn(&mut Level) -> &mut Vec<Definition>,
        hint: &str,
        expr: Expr,
    ) -> Expr {
        let definitions = list(&mut self.levels[depth]);
        let known = definitions
            .iter()
            .find(|(_, known)| *known == expr && !expr.is_volatile())
            .map(|(column, _)| column.clone());
        Expr::Column(known.unwrap_or_else(|| {
            let column = self.names.column(hint);
            definitions.push((column.clone(), expr));
            column
        }))
    }

    /// Makes `exprs` computable on the rows of `relation`, by joining to it the subqueries that `exprs` use. If the
    /// query has already been grouped, `exprs` are also rewritten to refer to the grouping keys. `clause` is the name
    /// of their clause, such as `WHERE`, for error messages.
    pub fn prepare<'e>(
        &self,
        mut relation: Relation,
        exprs: impl IntoIterator<Item = &'e mut Expr>,
        clause: &str,
    ) -> Result<Relation> {
        let mut available: HashSet<_> = relation.columns().into_iter().collect();
        for expr in exprs {
            if let Some(grouped) = &self.level().grouped {
                *expr = grouped.rewrite(std::mem::take(expr), &self.level().scope)?;
            }
            self.check_computed(expr.column_refs(), &available, clause)?;
            for subquery in &self.level().subqueries {
                let is_missing = |column: &Column| !available.contains(column) && expr.column_refs().contains(column);
                if subquery.columns.iter().any(is_missing) {
                    relation = self.join_subquery(relation, subquery, None, clause)?;
                    available = relation.columns().into_iter().collect();
                }
            }
        }
        Ok(relation)
    }

    fn check_computed(&self, columns: HashSet<&Column>, available: &HashSet<Column>, clause: &str) -> Result<()> {
        match columns
            .into_iter()
            .filter(|column| !available.contains(column))
            .find_map(|column| self.level().pending_kind(column))
        {
            Some(kind) => plan_err!("{kind} cannot stand in {clause}"),
            None => Ok(()),
        }
    }

    /// Joins `subquery` to `relation`. If `filter` is `None`, the join adds the subquery's result columns. Otherwise
    /// the subquery is an EXISTS or NOT EXISTS that only filters rows, and `filter` is the semi or anti join to use for
    /// it.
    fn join_subquery(
        &self,
        relation: Relation,
        subquery: &Subquery,
        filter: Option<JoinType>,
        clause: &str,
    ) -> Result<Relation> {
        let (mut outer_values, mut inner) = (subquery.outer_values.clone(), subquery.relation.clone());
        let relation = self.prepare(relation, outer_values.iter_mut().map(|(_, expr)| expr), clause)?;
        let available: HashSet<_> = relation.columns().into_iter().collect();
        let outer_values = outer_values.into_iter().filter(|(column, _)| !available.contains(column)).collect();
        let referenced_columns = inner.referenced_columns();
        self.check_computed(referenced_columns.clone(), &available, clause)?;
        if let Some(grouped) = &self.level().grouped {
            let in_groups =
                |column: &Column| Ok((column.clone(), grouped.rewrite(column.clone().into(), &self.level().scope)?));
            let replacements = referenced_columns.into_iter().map(in_groups).collect::<Result<HashMap<_, _>>>()?;
            inner.substitute(&replacements)?;
        }
        let relation = relation.extend(outer_values);
        let (inner, kind) = match filter {
            Some(kind) => (inner, kind),
            None => subquery.one_row_at_most(inner, &relation, &self.names),
        };
        relation.join(inner, kind, lit(true), &self.names)
    }

    /// Filters `relation`. The conjuncts without a subquery go first, so that the subqueries run for fewer rows.
    pub fn filter(&self, mut relation: Relation, condition: Expr, clause: &str) -> Result<Relation> {
        let subqueries = &self.level().subqueries;
        let subquery_of = |column: &Column| subqueries.iter().find(|subquery| subquery.columns.contains(column));
        // Replace the GROUP BY expressions in `condition` with their columns before simplifying it. Once simplified,
        // such an expression might no longer match the one in GROUP BY.
        let condition = match &self.level().grouped {
            Some(grouped) => grouped.rewrite(condition, &self.level().scope)?,
            None => condition,
        };
        let (later, first): (Vec<_>, Vec<_>) = split_conjunction_owned(simplify::condition(condition)?)
            .into_iter()
            .partition(|part| part.column_refs().into_iter().any(|column| subquery_of(column).is_some()));
        for mut part in conjunction(first).into_iter().chain(later) {
            let tested = match &part {
                Expr::IsNotNull(marker) => Some((marker, JoinType::LeftSemi)),
                Expr::IsNull(marker) => Some((marker, JoinType::LeftAnti)),
                _ => None,
            };
            let exists = tested.and_then(|(marker, kind)| {
                let marker = marker.try_as_col().filter(|marker| !relation.columns().contains(marker))?;
                Some((subquery_of(marker).filter(|subquery| subquery.is_exists())?, kind))
            });
            relation = match exists {
                Some((subquery, kind)) => self.join_subquery(relation, subquery, Some(kind), clause)?,
                None => self.prepare(relation, [&mut part], clause)?.filter(part),
            };
        }
        Ok(relation)
    }

    pub fn add_windows(&self, relation: Relation) -> Result<Relation> {
        let mut calls = self.level().windows.clone();
        let relation = self.prepare(relation, calls.iter_mut().map(|(_, call)| call), "a window function")?;
        // Compute the PARTITION BY and ORDER BY expressions as columns, below the window's sort. The sort counts only
        // its input columns against the memory limit. If the sort computed a large key itself, that memory would go
        // uncounted.
        let mut computed = ComputedColumns::of(&relation, &self.names);
        for (_, call) in &mut calls {
            if let Expr::WindowFunction(call) = call {
                let WindowFunctionParams { partition_by, order_by, .. } = &mut call.params;
                let keys = partition_by.iter_mut().chain(order_by.iter_mut().map(|key| &mut key.expr));
                keys.filter(|key| key.any_column_refs() && key.try_as_col().is_none() && !key.is_volatile())
                    .for_each(|key| computed.store("key", key));
            }
        }
        Ok(if calls.is_empty() {
            relation
        } else {
            relation.extend(computed.definitions).then(Operator::Window(calls))
        })
    }

    /// Adds the operators that turn the list of each set-returning call into rows. The lists are unnested side by side:
    /// the n-th row gets the n-th element of each list. In a nested call such as `unnest(unnest(a))`, the inner list is
    /// unnested first.
    pub fn add_elements(&self, relation: Relation) -> Result<Relation> {
        self.unnest(relation, self.level().elements.clone())
    }

    /// Like [`Self::add_elements`], for only the calls that `exprs` need. Those are then no longer pending.
    pub fn add_elements_of<'e>(
        &mut self,
        relation: Relation,
        exprs: impl Iterator<Item = &'e Expr>,
    ) -> Result<Relation> {
        let mut needed: HashSet<Column> = exprs.flat_map(Expr::column_refs).cloned().collect();
        // A call is defined after those in its arguments.
        for (column, list) in self.level().elements.iter().rev() {
            if needed.contains(column) {
                needed.extend(list.column_refs().into_iter().cloned());
            }
        }
        let taken = self.level_mut().elements.extract_if(.., |(column, _)| needed.contains(column)).collect();
        self.unnest(relation, taken)
    }

    fn unnest(&self, mut relation: Relation, mut pending: Vec<Definition>) -> Result<Relation> {
        while !pending.is_empty() {
            let waiting: HashSet<_> = pending.iter().map(|(column, _)| column.clone()).collect();
            let is_ready =
                |(_, list): &mut Definition| !list.column_refs().into_iter().any(|column| waiting.contains(column));
            let mut lists: Vec<_> = pending.extract_if(.., is_ready).collect();
            relation = self.prepare(relation, lists.iter_mut().map(|(_, list)| list), "a set-returning function")?;
            let columns = lists.iter().map(|(column, _)| column.clone()).collect();
            relation = relation.extend(lists).then(Operator::Unnest(columns));
        }
        Ok(relation)
    }
}
