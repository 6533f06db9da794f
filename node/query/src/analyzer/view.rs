//! Inlines a view like a subquery, so that the optimizer sees through it.

use std::mem::{replace, take};

use datafusion::common::plan_err;
use datafusion::error::Result;
use eddyline_catalog::View;

use super::relation::MAX_OPERATORS;
use super::scope::same_name;
use super::{Analyzer, Output, Table};
use crate::sql::Sql;

const MAX_DEPTH: usize = 32;

/// A view with its parsed query.
pub struct OpenView {
    pub view: View,
    pub sql: Sql,
}

impl Analyzer<'_> {
    pub fn view(&mut self, name: &str) -> Result<Option<Table>> {
        let found = self.catalog.views.iter().find(|open| same_name(&open.view.name, name));
        let Some((OpenView { view, sql }, query)) = found.and_then(|open| Some((open, open.sql.statement.query()?)))
        else {
            return Ok(None);
        };
        if self.view_depth == MAX_DEPTH || self.copied_operators > MAX_OPERATORS {
            return plan_err!("the query has too many views within each other");
        }
        // The view sees none of the names of the query that reads it.
        let (levels, with_queries) = (take(&mut self.levels), take(&mut self.with_queries));
        let outer = (replace(&mut self.sql, sql), replace(&mut self.has_postgres_names, true));
        let _zone = super::zone::enter_view(view.definition.zone.clone());
        self.view_depth += 1;
        let table = self.query(query);
        self.view_depth -= 1;
        (self.levels, self.with_queries, (self.sql, self.has_postgres_names)) = (levels, with_queries, outer);
        let mut table = table?;
        self.copied_operators += table.relation.parts().count();
        table.outputs = columns_of(view, table.outputs)?;
        Ok(Some(table))
    }
}

/// The view's columns among `outputs`. A `*` may have gained others since the view was created.
fn columns_of(view: &View, mut outputs: Vec<Output>) -> Result<Vec<Output>> {
    let columns = &view.definition.columns;
    outputs.retain(|output| columns.iter().any(|column| column.source == output.name));
    if !outputs.iter().map(|output| &output.name).eq(columns.iter().map(|column| &column.source)) {
        return plan_err!("the tables of the view {:?} no longer give its columns; create it again", view.name);
    }
    Ok(outputs
        .into_iter()
        .zip(columns)
        .map(|(output, column)| Output { name: column.name.clone(), ..output })
        .collect())
}
