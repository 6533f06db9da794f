//! Keeps a subquery from failing on the rows that do not reach it.
//!
//! A subquery is joined to all rows of its outer query, even if it stands in one branch of a CASE or on the right of an
//! OR. So a subquery that could fail is *guarded*: on the rows where the branch is not taken, it gets NULL for each
//! value of the outer query, and its result is not used. [`Analyzer::guarded`] lists the exceptions.
//!
//! ```text
//! CASE WHEN n <> 0 THEN (SELECT max(x / n) FROM b) END
//!
//! is planned as
//!
//! CASE WHEN n <> 0 THEN (SELECT max(x / CASE WHEN n <> 0 THEN n END) FROM b) END
//! ```

use std::collections::{HashMap, HashSet};

use datafusion::common::Column;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, when};

use super::Analyzer;
use super::level::Level;
use super::types::Typed;
use crate::functions::can_fail;

/// Counts the aggregate, window and set-returning calls in `level`. Their arguments are computed for all rows, even if
/// the call stands in a CASE branch that is not taken.
fn calls_over_all_rows(level: &Level) -> usize {
    level.aggregates.len() + level.windows.len() + level.elements.len()
}

impl Analyzer<'_> {
    /// Runs `analyze` on a branch, such as a THEN, whose value is used only on the rows where `is_taken` is true. Each
    /// subquery in the branch that could fail is then *guarded*: on all other rows, it gets NULL in place of the outer
    /// query's values.
    ///
    /// The subqueries stay unguarded in two cases:
    ///
    /// - The branch adds an aggregate, window or set-returning call. The arguments of such a call are needed on all
    ///   rows.
    /// - `is_taken` is volatile. The guard would evaluate it a second time, and could get a different answer.
    pub fn guarded(
        &mut self,
        is_taken: impl FnOnce() -> Expr,
        analyze: impl FnOnce(&mut Self) -> Result<Typed>,
    ) -> Result<Typed> {
        let level = self.level();
        let (first_subquery, first_cached, calls) =
            (level.subqueries.len(), level.known.len(), calls_over_all_rows(level));
        let value = analyze(self)?;
        let Some(level) = self.levels.last_mut() else { return Ok(value) };
        if level.subqueries.len() == first_subquery || calls_over_all_rows(level) != calls {
            return Ok(value);
        }
        let is_taken = is_taken();
        if is_taken.is_volatile() {
            return Ok(value);
        }
        let own: HashSet<_> = level.scope.0.iter().flat_map(|item| item.value.expr.column_refs()).collect();
        for subquery in &mut level.subqueries[first_subquery..] {
            let inner_exprs = subquery.relation.parts().flat_map(|part| part.operator.exprs());
            if !inner_exprs.chain(subquery.outer_values.iter().map(|(_, value)| value)).any(can_fail) {
                continue;
            }
            let referenced = subquery.relation.referenced_columns();
            let mut correlated: Vec<Column> = own.intersection(&referenced).copied().cloned().collect();
            correlated.sort();
            let mut replacements = HashMap::new();
            for column in correlated {
                let masked = self.names.column(&column.name);
                subquery.outer_values.push((masked.clone(), column.clone().into()));
                replacements.insert(column, masked.into());
            }
            subquery.relation.substitute(&replacements)?;
            for (_, value) in &mut subquery.outer_values {
                *value = when(is_taken.clone(), std::mem::take(value)).end()?;
            }
            // The subquery's result is now valid only where the branch is taken. Drop it from the cache, so that an
            // equal expression outside the branch does not reuse it.
            if !subquery.outer_values.is_empty() {
                level.known.truncate(first_cached);
            }
        }
        Ok(value)
    }
}
