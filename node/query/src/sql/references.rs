//! Collects what must be known before a statement can be analyzed: its tables and its settings.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use eddyline_api::{Error, Result, SettingOverrides, fold_case};
use serde_json::Value as Json;
use sqlparser::ast::{
    Expr, Function, NamedWindowDefinition, NamedWindowExpr, ObjectName, Query, Select, SetExpr, Setting, TableFactor,
    Visit, Visitor, WindowType,
};
use sqlparser::tokenizer::Location;

use crate::functions::frame::Exclusion;
use crate::request::DATABASE;

pub enum TableName<'a> {
    /// An unqualified name, which refers to a table or to a WITH query.
    Plain(&'a str),
    Public(&'a str),
    System(Schema, &'a str),
}

/// A schema whose tables describe the others.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Schema {
    System,
    Information,
    PgCatalog,
}

impl Schema {
    pub const ALL: [Self; 3] = [Self::System, Self::Information, Self::PgCatalog];

    pub fn name(self) -> &'static str {
        ["system", "information_schema", "pg_catalog"][self as usize]
    }
}

/// A schema, and the name of one of its tables in lower case.
pub type SystemName = (Schema, String);

/// The table of `pg_catalog` in which functions and casts look up names and definitions.
pub const OBJECTS: &str = "pg_objects";
/// The functions and types that need [`OBJECTS`].
const NEED_OBJECTS: [&str; 11] = [
    "pg_get_constraintdef",
    "pg_get_indexdef",
    "pg_get_viewdef",
    "pg_relation_size",
    "pg_table_size",
    "pg_total_relation_size",
    "regclass",
    "regnamespace",
    "regtype",
    "to_regclass",
    "to_regtype",
];

impl<'a> TableName<'a> {
    pub fn of(name: &'a ObjectName) -> Result<Self> {
        let parts: Vec<_> = name.0.iter().map(|part| part.as_ident().map_or("", |part| part.value.as_str())).collect();
        Self::of_parts(&parts).ok_or_else(|| Error::table_not_found(&name.to_string()))
    }

    pub fn of_parts(parts: &[&'a str]) -> Option<Self> {
        match *parts {
            [table] => Some(Self::Plain(table)),
            [schema, table] if fold_case(schema) == "public" => Some(Self::Public(table)),
            [schema, table] => Schema::ALL
                .into_iter()
                .find(|known| known.name() == fold_case(schema))
                .map(|it| Self::System(it, table)),
            [database, schema, table] if database == DATABASE => Self::of_parts(&[schema, table]),
            _ => None,
        }
    }
}

pub struct Found {
    pub tables: Vec<String>,
    pub system_tables: Vec<SystemName>,
    pub settings: SettingOverrides,
}

impl Found {
    pub fn add(&mut self, name: TableName<'_>) {
        match name {
            TableName::Plain(name) | TableName::Public(name) => {
                let is_new = !self.tables.iter().any(|known| fold_case(known) == fold_case(name));
                self.tables.extend(is_new.then(|| name.to_owned()));
            }
            TableName::System(schema, name) => {
                let name = Some((schema, fold_case(name))).filter(|name| !self.system_tables.contains(name));
                self.system_tables.extend(name);
            }
        }
    }

    pub fn apply_settings(&mut self, settings: &[Setting]) -> Result<()> {
        settings.iter().try_for_each(|Setting { key, value }| {
            let text = value.to_string().to_ascii_lowercase();
            let value = serde_json::from_str(text.trim_matches('\'')).unwrap_or(Json::String(text));
            self.settings.set(&fold_case(&key.value), &value).map_err(Error::invalid_query)
        })
    }
}

pub fn find(
    tree: Option<&impl Visit>,
    exclusions: &HashMap<Location, Exclusion>,
    settings: SettingOverrides,
) -> Result<Found> {
    let found = Found { tables: Vec::new(), system_tables: Vec::new(), settings };
    let mut finder = Finder { found, with_lists: Vec::new(), framed: HashSet::new() };
    if let Some(ControlFlow::Break(error)) = tree.map(|tree| tree.visit(&mut finder)) {
        return Err(error);
    }
    match exclusions.keys().find(|owner| !finder.framed.contains(owner)) {
        Some(owner) => Err(Error::invalid_query(format!("EXCLUDE must end the frame of a window{owner}"))),
        None => Ok(finder.found),
    }
}

/// How many times the FROM clauses and `TABLE` queries within `tree` name `table` without a schema.
pub fn times_named(tree: &impl Visit, table: &str) -> usize {
    let mut counter = NameCounter { folded: fold_case(table), times: 0 };
    let ControlFlow::Continue(()) = tree.visit(&mut counter);
    counter.times
}

struct NameCounter {
    folded: String,
    times: usize,
}

impl NameCounter {
    fn count(&mut self, name: TableName<'_>) {
        self.times += usize::from(matches!(name, TableName::Plain(name) if fold_case(name) == self.folded));
    }
}

impl Visitor for NameCounter {
    type Break = std::convert::Infallible;

    fn pre_visit_relation(&mut self, name: &ObjectName) -> ControlFlow<Self::Break> {
        TableName::of(name).into_iter().for_each(|name| self.count(name));
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Self::Break> {
        whole_tables(&query.body).into_iter().for_each(|name| self.count(name));
        ControlFlow::Continue(())
    }
}

/// The tables of `TABLE name` queries, which sqlparser's visitor does not report.
fn whole_tables(body: &SetExpr) -> Vec<TableName<'_>> {
    match body {
        SetExpr::Table(table) => {
            let parts = table.schema_name.iter().chain(&table.table_name).map(|part| part.value.as_str());
            TableName::of_parts(&Vec::from_iter(parts)).into_iter().collect()
        }
        SetExpr::SetOperation { left, right, .. } => {
            [left, right].into_iter().flat_map(|side| whole_tables(side)).collect()
        }
        _ => Vec::new(),
    }
}

struct Finder {
    found: Found,
    /// The WITH list of each query that encloses the visited node.
    with_lists: Vec<WithList>,
    /// For each window that has a frame clause, the position in the text of its name, or of its function's name.
    framed: HashSet<Location>,
}

struct WithList {
    names: Vec<String>,
    /// How many of `names`, from the first, are in scope so far. A WITH query that is in scope hides any table of the
    /// same name. With RECURSIVE, all of `names` are in scope from the start.
    visible: usize,
}

impl Finder {
    fn add(&mut self, name: TableName<'_>) {
        let hides =
            |with: &WithList, name: &str| with.names.iter().take(with.visible).any(|known| *known == fold_case(name));
        if !matches!(name, TableName::Plain(name) if self.with_lists.iter().any(|with| hides(with, name))) {
            self.found.add(name);
        }
    }
}

fn flow(outcome: Result<()>) -> ControlFlow<Error> {
    outcome.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl Visitor for Finder {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        if query.format_clause.is_some() {
            return flow(Err(Error::invalid_query(
                "FORMAT is not supported; choose the format with the Accept header",
            )));
        }
        let names: Vec<_> =
            query.with.iter().flat_map(|with| &with.cte_tables).map(|cte| fold_case(&cte.alias.name.value)).collect();
        let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        self.with_lists.push(WithList { visible: if is_recursive { names.len() } else { 0 }, names });
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        whole_tables(&query.body).into_iter().for_each(|name| self.add(name));
        self.with_lists.pop();
        // If `query` was a WITH query of the enclosing query, its name now comes into scope. Counting every subquery
        // this way is harmless: the WITH queries are visited first, so by the time of any other subquery, all the names
        // are already in scope.
        if let Some(outer) = self.with_lists.last_mut() {
            outer.visible += 1;
        }
        flow(self.found.apply_settings(query.settings.as_deref().unwrap_or_default()))
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<Error> {
        let TableFactor::Table { name, args: None, .. } = table else { return ControlFlow::Continue(()) };
        flow(TableName::of(name).map(|name| self.add(name)))
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Error> {
        for NamedWindowDefinition(name, window) in &select.named_window {
            if matches!(window, NamedWindowExpr::WindowSpec(spec) if spec.window_frame.is_some()) {
                self.framed.insert(name.span.start);
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Error> {
        let name = match expr {
            Expr::Function(call) => call.name.to_string().to_ascii_lowercase(),
            Expr::Cast { data_type, .. } => data_type.to_string().to_ascii_lowercase(),
            _ => String::new(),
        };
        if NEED_OBJECTS.contains(&name.trim_start_matches("pg_catalog.")) {
            self.add(TableName::System(Schema::PgCatalog, OBJECTS));
            if name.ends_with("_size") {
                self.add(TableName::System(Schema::System, "tables"));
            }
        }
        if let Expr::Function(Function { name, over: Some(WindowType::WindowSpec(spec)), .. }) = expr
            && spec.window_frame.is_some()
        {
            self.framed.extend(name.0.last().and_then(|name| name.as_ident()).map(|name| name.span.start));
        }
        ControlFlow::Continue(())
    }
}
