//! Extracts the supported forms of DELETE and UPDATE from the syntax tree, and rejects the others.

use eddyline_api::{Error, Result};
use sqlparser::ast::{
    Assignment, AssignmentTarget, Delete, Expr, FromTable, ObjectName, Setting, TableFactor, TableWithJoins, Update,
};

use super::TableName;

pub struct DmlStatement {
    pub table: String,
    /// The table as it was written, with its alias.
    pub target: TableFactor,
    /// The columns that an UPDATE sets, and their new values; none for a DELETE.
    pub assignments: Vec<(String, Expr)>,
    pub condition: Option<Expr>,
}

fn unsupported() -> Error {
    let forms = "DELETE FROM table [WHERE condition] and UPDATE table SET column = value, ... [WHERE condition]";
    Error::invalid_query(format!("the forms are {forms}; name other tables in subqueries"))
}

/// `of_delete` and `of_update` return the statement together with its SETTINGS clause.
impl DmlStatement {
    pub(super) fn of_delete(delete: Delete) -> Result<(Self, Vec<Setting>)> {
        match delete {
            Delete {
                delete_token: _,
                optimizer_hints,
                tables,
                from: FromTable::WithFromKeyword(mut from) | FromTable::WithoutKeyword(mut from),
                on_cluster: None,
                using: None,
                selection,
                returning: None,
                output: None,
                order_by,
                limit: None,
                settings,
            } if optimizer_hints.is_empty() && tables.is_empty() && order_by.is_empty() && from.len() == 1 => {
                Ok((Self::new(from.remove(0), Vec::new(), selection)?, settings.unwrap_or_default()))
            }
            _ => Err(unsupported()),
        }
    }

    pub(super) fn of_update(update: Update) -> Result<(Self, Vec<Setting>)> {
        match update {
            Update {
                update_token: _,
                optimizer_hints,
                table,
                on_cluster: None,
                assignments,
                from: None,
                selection,
                returning: None,
                output: None,
                or: None,
                order_by,
                limit: None,
                settings,
            } if optimizer_hints.is_empty() && order_by.is_empty() => {
                Ok((Self::new(table, assignments, selection)?, settings.unwrap_or_default()))
            }
            _ => Err(unsupported()),
        }
    }

    fn new(from: TableWithJoins, written: Vec<Assignment>, condition: Option<Expr>) -> Result<Self> {
        let TableWithJoins { relation: target, joins } = from;
        let table = match &target {
            TableFactor::Table { name, args: None, alias, .. }
                if joins.is_empty() && alias.as_ref().is_none_or(|alias| alias.columns.is_empty()) =>
            {
                match TableName::of(name)? {
                    TableName::Plain(table) | TableName::Public(table) => table.to_owned(),
                    TableName::System(..) => return Err(unsupported()),
                }
            }
            _ => return Err(unsupported()),
        };
        let mut assignments = Vec::new();
        for Assignment { target, value } in written {
            let (names, values) = match (target, value) {
                (AssignmentTarget::ColumnName(name), value) => (vec![name], vec![value]),
                (AssignmentTarget::Tuple(names), Expr::Tuple(values)) if names.len() == values.len() => (names, values),
                _ => return Err(unsupported()),
            };
            for (name, value) in names.iter().zip(values) {
                assignments.push((column_name(name)?, value));
            }
        }
        Ok(Self { table, target, assignments, condition })
    }
}

fn column_name(name: &ObjectName) -> Result<String> {
    let [only] = &name.0[..] else { return Err(unsupported()) };
    only.as_ident().map(|name| name.value.clone()).ok_or_else(unsupported)
}
