//! The entry point for a query: its WITH list, its body, and its ORDER BY and LIMIT. Also VALUES.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::error::Result;
use sqlparser::ast::helpers::attached_token::AttachedToken;
use sqlparser::ast::{self, OrderBy, OrderByKind, SetExpr};

use super::coercion::unify;
use super::level::Level;
use super::relation::{Operator, Relation};
use super::select::Clauses;
use super::tail::Tail;
use super::types::Typed;
use super::{Analyzer, Output, Table, refuse_any, unsupported};
use crate::sql::TableName;

type Cell<'c, 'a> = dyn Fn(&mut Analyzer<'a>, usize, &ast::Expr) -> Result<Typed> + 'c;

impl<'a> Analyzer<'a> {
    pub fn query(&mut self, query: &ast::Query) -> Result<Table> {
        let (with_queries, depth) = (self.with_queries.len(), std::mem::take(&mut self.depth));
        let table = self.query_with_own_names(query);
        self.with_queries.truncate(with_queries);
        self.depth = depth;
        table
    }

    fn query_with_own_names(&mut self, query: &ast::Query) -> Result<Table> {
        // The parsing stage has already applied SETTINGS and rejected FORMAT.
        let ast::Query {
            with,
            body,
            order_by,
            limit_clause,
            fetch,
            locks,
            for_clause,
            settings: _,
            format_clause: _,
            pipe_operators,
        } = query;
        refuse_any([(!locks.is_empty(), "FOR UPDATE or FOR SHARE"), (for_clause.is_some(), "FOR JSON or FOR XML")])?;
        let all;
        let order = match order_by {
            None => &[][..],
            Some(OrderBy { kind: OrderByKind::All(options), interpolate: None }) => {
                let expr = ast::Expr::Wildcard(AttachedToken::empty());
                all = [ast::OrderByExpr { expr, options: options.clone(), with_fill: None }];
                &all
            }
            Some(OrderBy { kind: OrderByKind::Expressions(keys), interpolate: None }) => keys,
            Some(other) => return unsupported(other),
        };
        let tail = Tail { order, limit: self.row_limit(limit_clause.as_ref(), fetch.as_ref())? };
        with.iter().try_for_each(|with| self.define_with_queries(with))?;
        let table = match &**body {
            SetExpr::Select(select) => self.select(select, &tail)?,
            other => {
                let table = self.body(other)?;
                self.with_tail(table, &tail)?
            }
        };
        self.pipe(table, pipe_operators)
    }

    pub fn with_tail(&mut self, table: Table, tail: &Tail<'_>) -> Result<Table> {
        if tail.is_empty() {
            return Ok(table);
        }
        self.select_from(self.input_of(table, None)?, &Clauses { keeps_input: true, ..Clauses::default() }, tail)
    }

    pub fn body(&mut self, body: &SetExpr) -> Result<Table> {
        match body {
            SetExpr::Select(select) => self.select(select, &Tail::default()),
            SetExpr::Query(query) => self.query(query),
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let (left, right) = (self.body(left)?, self.body(right)?);
                self.set_operation(left, *op, *set_quantifier, right)
            }
            SetExpr::Values(values) => self.values(values, &|analyzer, _, written| analyzer.expr(written)),
            SetExpr::Table(table) => {
                let ast::Table { table_name, schema_name } = &**table;
                let parts: Vec<_> = schema_name.iter().chain(table_name).map(|part| part.value.as_str()).collect();
                let input = self.named(TableName::of_parts(&parts).map_or_else(|| unsupported(table), Ok)?)?;
                self.select_from(input, &Clauses { keeps_input: true, ..Clauses::default() }, &Tail::default())
            }
            SetExpr::Insert(_) | SetExpr::Update(_) | SetExpr::Delete(_) | SetExpr::Merge(_) => {
                unsupported("changing rows within a query")
            }
        }
    }

    /// `value` analyzes one value, given the position of its column.
    pub fn values(&mut self, written: &ast::Values, value: &Cell<'_, 'a>) -> Result<Table> {
        self.within(Level::default(), |analyzer| analyzer.rows(written, value))
    }

    fn rows(&mut self, written: &ast::Values, value: &Cell<'_, 'a>) -> Result<Table> {
        let ast::Values { explicit_row: _, value_keyword: _, rows } = written;
        let mut columns = vec![Vec::new(); rows.first().map_or(0, |row| row.content.len())];
        for row in rows {
            if row.content.len() != columns.len() {
                return plan_err!("the rows of VALUES differ in length");
            }
            for (position, written) in row.content.iter().enumerate() {
                columns[position].push(value(self, position, written)?);
            }
        }
        let columns = columns.into_iter().map(unify).collect::<Result<Vec<_>>>()?;
        let names = || (1..=columns.len()).map(|position| format!("column{position}"));
        let constants =
            |column: &Vec<Typed>| column.iter().map(|value| value.literal().cloned()).collect::<Option<Vec<_>>>();
        let (relation, results) = match columns.iter().map(constants).collect::<Option<Vec<_>>>() {
            Some(constants) => {
                let arrays = constants.into_iter().map(ScalarValue::iter_to_array).collect::<Result<Vec<_>>>()?;
                let batch = RecordBatch::try_from_iter_with_nullable(
                    names().zip(arrays).map(|(name, values)| (name, values, true)),
                )?;
                let (relation, _) = self.scan(
                    "values",
                    provider_as_source(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?)),
                );
                (relation.clone(), relation.columns())
            }
            None => {
                let results: Vec<_> = names().map(|name| self.names.column(&name)).collect();
                let row = |position: usize| {
                    let mut values: Vec<_> = columns.iter().map(|column| column[position].expr.clone()).collect();
                    let relation = self.prepare(Relation::leaf(Operator::OneRow), &mut values, "VALUES")?;
                    Ok(relation.then(Operator::Project(results.iter().cloned().zip(values).collect())))
                };
                (
                    Relation { operator: Operator::Union, inputs: (0..rows.len()).map(row).collect::<Result<_>>()? },
                    results,
                )
            }
        };
        let outputs = names().zip(results).zip(&columns).map(|((name, result), values)| Output {
            name,
            value: Typed { expr: result.into(), ty: values[0].ty.clone() },
        });
        Ok(Table { relation, outputs: outputs.collect(), order: Vec::new() })
    }
}
