//! From a syntax tree to a plan, by PostgreSQL's rules for names, types and subqueries.
//!
//! An expression becomes a [`Typed`] one with all its casts, and a query a [`Table`]. Each query is a *level*, whose
//! *scope* has the columns of its FROM. A subquery, an aggregate, a window function or a set-returning function stands
//! in an expression as a new column, and its level keeps the definition until the rows are there to compute it on.
//!
//! Nothing that was parsed can be ignored: each node of the tree is taken apart with all its fields named, so a field
//! that sqlparser adds does not compile until it is acted on or refused.

mod access;
mod aggregate;
mod arithmetic;
mod call;
mod cast;
mod coercion;
mod comparison;
mod data_type;
mod expr;
mod from;
mod grouping;
mod label;
mod level;
mod literal;
mod operator;
mod output;
mod pipe;
mod query;
mod scalar;
mod scope;
mod select;
mod set_operation;
mod set_returning;
mod subquery;
mod tail;
mod types;
mod window;
mod with;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{Column, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, SortExpr};
use level::Level;
pub use output::Analyzed;
use types::Typed;

use crate::relation::{Definition, Names, Relation};
use crate::scan::OpenTable;
use crate::sql::{Sql, Statement};

/// What a statement can name.
pub struct Catalog<'a> {
    pub tables: &'a [Arc<OpenTable>],
    pub system_tables: &'a [(String, RecordBatch)],
    /// Has DataFusion's functions.
    pub session: &'a SessionState,
    /// What `now()` is, in microseconds.
    pub now: i64,
}

/// For a DELETE or an UPDATE, the query is for its rows: see [`change`](crate::change).
pub fn analyze(sql: &Sql<'_>, catalog: &Catalog<'_>) -> Result<Analyzed> {
    let mut analyzer = Analyzer {
        sql,
        catalog,
        names: Names::default(),
        scans: HashSet::new(),
        levels: Vec::new(),
        with_queries: Vec::new(),
        depth: 0,
        copied_operators: 0,
    };
    let table = match &sql.statement {
        Statement::Query(query) => analyzer.query(query)?,
        Statement::Change(change) => analyzer.changed_rows(change)?,
        Statement::Describe | Statement::ShowTables => return plan_err!("the statement has no plan"),
    };
    analyzer.finish(table)
}

struct Analyzer<'a> {
    sql: &'a Sql<'a>,
    catalog: &'a Catalog<'a>,
    names: Names,
    /// The names that qualify scanned columns.
    scans: HashSet<String>,
    /// The innermost is last.
    levels: Vec<Level>,
    with_queries: Vec<with::WithQuery>,
    /// Of the expression that is being analyzed.
    depth: usize,
    /// In all the uses of WITH queries so far.
    copied_operators: usize,
}

/// The result of a query.
#[derive(Clone)]
struct Table {
    relation: Relation,
    /// Each is a column of the relation, or a constant whose type is still open.
    outputs: Vec<Output>,
    /// How the rows are to be sorted wherever their order shows. The relation itself has none.
    order: Vec<SortExpr>,
}

#[derive(Clone)]
struct Output {
    name: String,
    value: Typed,
}

fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    plan_err!("{:.200} is not supported", what.to_string())
}

/// For each clause, whether the statement has it, and its name.
fn refuse_any<const N: usize>(clauses: [(bool, &str); N]) -> Result<()> {
    clauses.into_iter().find(|(is_present, _)| *is_present).map_or(Ok(()), |(_, name)| unsupported(name))
}

/// Expressions that are to become columns of a relation.
struct Extension<'a> {
    names: &'a Names,
    available: HashSet<Column>,
    known: HashMap<Expr, Column>,
    definitions: Vec<Definition>,
}

impl<'a> Extension<'a> {
    fn of(relation: &Relation, names: &'a Names) -> Self {
        Self {
            names,
            available: relation.columns().into_iter().collect(),
            known: HashMap::new(),
            definitions: Vec::new(),
        }
    }

    /// One that the relation has stays what it is.
    fn column(&mut self, hint: &str, expr: Expr) -> Column {
        if let Some(column) =
            expr.try_as_col().filter(|column| self.available.contains(column)).or(self.known.get(&expr))
        {
            return column.clone();
        }
        let column = self.names.column(hint);
        if !expr.is_volatile() {
            self.known.insert(expr.clone(), column.clone());
        }
        self.definitions.push((column.clone(), expr));
        column
    }

    fn store(&mut self, hint: &str, expr: &mut Expr) {
        *expr = Expr::Column(self.column(hint, std::mem::take(expr)));
    }
}
