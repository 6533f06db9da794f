//! Semantic analysis: turns a syntax tree into a logical plan, by PostgreSQL's rules for names, types and subqueries.
//!
//! An expression becomes a [`Typed`]: a DataFusion expression with every cast explicit, plus its SQL type. A query
//! becomes a [`Table`]: a [`Relation`], which is our own tree of relational operators, plus its output columns. At the
//! end, the relation is lowered to a DataFusion plan.
//!
//! Each query or subquery is analyzed in its own [`Level`], whose *scope* holds the columns of its FROM clause. A
//! subquery, aggregate, window function or set-returning function inside an expression is replaced by a placeholder
//! column. The level keeps the column's definition. When [`select`] reaches the clause that needs the column, it adds
//! the operator that computes it.
//!
//! Terms used throughout:
//! - An *untyped* literal, such as `'5'` or `NULL`, takes its type from its context. PostgreSQL calls it `unknown`.
//! - A value's *key* is a form of it that Arrow sorts and groups as SQL requires; see [`Typed::key`].
//! - A *builtin* function is one that is registered in the DataFusion session, as opposed to a
//!   [`Function`](crate::functions::Function).
//! - A relation is *repeatable* if running it twice is sure to give the same rows.
//!
//! No parsed clause can be ignored by accident: syntax nodes are destructured with all their fields named, so a field
//! that sqlparser adds is a compile error until it is handled or rejected.

mod access;
mod aggregate;
mod apply;
mod arithmetic;
mod asof;
mod assignment;
mod branch;
mod call;
mod cast;
mod coercion;
mod comparison;
mod construct;
mod data_type;
mod expr;
mod from;
mod grouping;
mod join_tree;
mod label;
mod level;
mod literal;
mod number;
mod operator;
mod output;
mod pipe;
mod query;
pub mod registry;
mod relation;
mod scalar;
mod scope;
mod select;
mod set_operation;
mod set_returning;
mod subquery;
mod tail;
mod types;
mod view;
mod window;
mod with;
mod zone;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{Column, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, SortExpr, lit};
use eddyline_api::{SettingOverrides, TableSpec, sqlstate};
use level::Level;
pub use output::Analyzed;
pub use scalar::FIRST_USER_OID;
use types::Typed;
pub use view::OpenView;

use crate::exec::table::OpenTable;
use crate::failure::refused;
use crate::functions::value::TAGGED;
use crate::request::{Protocol, Request};
use crate::sql::{Sql, Statement, SystemName};
use relation::{Definition, Names, Relation};

/// The tables and functions that a statement can refer to.
pub struct Catalog<'a> {
    pub tables: &'a [Arc<OpenTable>],
    pub views: &'a [OpenView],
    pub system_tables: &'a [(SystemName, RecordBatch)],
    /// The spec of the table that an INSERT adds to.
    pub target: Option<&'a TableSpec>,
    pub request: &'a Request,
    /// The settings of the config file.
    pub cluster: &'a SettingOverrides,
    /// The registry of DataFusion's functions.
    pub session: &'a SessionState,
    /// The value of `now()`, in microseconds since 1970.
    pub now: i64,
}

/// Plans the statement. For a DELETE or an UPDATE, the plan selects the rows to change; see [`dml`](crate::dml).
pub fn analyze(sql: &Sql, catalog: &Catalog<'_>) -> Result<Analyzed> {
    let _zone = zone::enter(catalog.request.session.zone());
    let is_query = matches!(sql.statement, Statement::Query(_));
    let is_for_postgres = is_query && catalog.request.session.protocol == Protocol::Postgres;
    let mut analyzer = Analyzer {
        sql,
        catalog,
        names: Names::default(),
        scans: HashSet::new(),
        levels: Vec::new(),
        with_queries: Vec::new(),
        depth: 0,
        volatile_calls: 0,
        copied_operators: 0,
        literal_bytes: 0,
        has_postgres_names: is_for_postgres || !is_query,
        view_depth: 0,
        padded_tables: HashSet::new(),
    };
    let table = match (&sql.statement, sql.statement.query(), catalog.target) {
        (Statement::Dml(change), ..) => analyzer.changed_rows(change)?,
        (Statement::Insert(insert), Some(query), Some(spec)) => analyzer.inserted_rows(insert, query, spec)?,
        (Statement::CreateTable(_), Some(query), _) => analyzer.stored_rows(query)?,
        (_, Some(query), _) => analyzer.query(query)?,
        _ => return plan_err!("the statement has no plan"),
    };
    analyzer.finish(table, is_for_postgres)
}

struct Analyzer<'a> {
    sql: &'a Sql,
    catalog: &'a Catalog<'a>,
    names: Names,
    /// The table names that scans already use to qualify their columns, such as `logs` in `logs.bytes`. A second scan
    /// of the same table qualifies its columns with a generated name instead.
    scans: HashSet<String>,
    /// The queries being analyzed, from the outermost to the innermost.
    levels: Vec<Level>,
    with_queries: Vec<with::WithQuery>,
    /// The nesting depth of the expression being analyzed.
    depth: usize,
    /// How many calls of volatile functions, such as `random()`, have been found so far in the operands of the
    /// expression being analyzed.
    volatile_calls: usize,
    /// How many operators have been copied so far to inline WITH queries.
    copied_operators: usize,
    /// The total size of the literals analyzed so far. It is checked against the query's memory limit.
    literal_bytes: u64,
    /// Whether columns without an alias are named as PostgreSQL names them.
    has_postgres_names: bool,
    view_depth: usize,
    /// The tables, in lower case, for which an outer join has been seen to supply rows of NULLs.
    padded_tables: HashSet<String>,
}

/// An analyzed query.
#[derive(Clone)]
struct Table {
    relation: Relation,
    /// The select list. Each value is a column of `relation`, or a literal that is still untyped.
    outputs: Vec<Output>,
    /// The query's ORDER BY. Relations are unordered, so the sort is applied only where the order is observable, such
    /// as under a LIMIT or at the top of the statement.
    order: Vec<SortExpr>,
}

/// An analyzed FROM clause, or one item of it.
struct Input {
    joins: join_tree::JoinTree,
    scope: scope::Scope,
    /// The ORDER BY of a subquery that is the only item in FROM. Empty otherwise.
    order: Vec<SortExpr>,
}

#[derive(Clone)]
struct Output {
    name: String,
    value: Typed,
}

fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    refused(sqlstate::NOT_SUPPORTED, format!("{:.200} is not supported", what.to_string()))
}

/// Takes `(is_present, name)` pairs, and fails with "not supported" for the first clause that is present.
fn refuse_any<const N: usize>(clauses: [(bool, &str); N]) -> Result<()> {
    clauses.into_iter().find(|(is_present, _)| *is_present).map_or(Ok(()), |(_, name)| unsupported(name))
}

/// Collects expressions to add to a relation as computed columns, with [`Relation::extend`].
struct ComputedColumns<'a> {
    names: &'a Names,
    available: HashSet<Column>,
    known: HashMap<Expr, Column>,
    definitions: Vec<Definition>,
}

impl<'a> ComputedColumns<'a> {
    fn of(relation: &Relation, names: &'a Names) -> Self {
        Self {
            names,
            available: relation.columns().into_iter().collect(),
            known: HashMap::new(),
            definitions: Vec::new(),
        }
    }

    /// Returns a column that holds `expr`, adding one named after `hint` if necessary. An existing column is reused if
    /// `expr` is a column of the relation, or if an equal, non-volatile expression was added before.
    fn column(&mut self, hint: &str, expr: Expr) -> Column {
        if let Some(column) =
            expr.try_as_col().filter(|column| self.available.contains(column)).or(self.known.get(&expr))
        {
            return column.clone();
        }
        let column = self.names.column(hint);
        if expr.is_volatile() {
            self.definitions.push((column.clone(), TAGGED.call(vec![expr, lit(&column.name)])));
        } else {
            self.known.insert(expr.clone(), column.clone());
            self.definitions.push((column.clone(), expr));
        }
        column
    }

    /// Replaces `expr` with a reference to the column that holds it.
    fn store(&mut self, hint: &str, expr: &mut Expr) {
        *expr = Expr::Column(self.column(hint, std::mem::take(expr)));
    }
}
