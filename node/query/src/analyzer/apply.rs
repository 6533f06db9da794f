//! An analyzed subquery, in the form in which it is joined to the rows of the query around it.

use datafusion::common::{Column, JoinType};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::{Expr, lit};

use super::relation::{self, Definition, Names, Relation};

/// A subquery that is waiting to be joined to its outer query.
pub struct Subquery {
    /// The placeholder columns through which the outer query refers to the result.
    pub columns: Vec<Column>,
    /// Expressions of the outer query, such as the left side of IN. They are computed before the join, and `relation`
    /// refers to them as correlated columns.
    pub outer_values: Vec<Definition>,
    pub relation: Relation,
    pub shape: Shape,
}

pub enum Shape {
    /// For EXISTS. The subquery has one placeholder column, which is true if its relation has a row, and NULL
    /// otherwise.
    Exists,
    /// The subquery's relation has at most one row, whose columns are the placeholder columns. It is joined to the
    /// outer query with an inner join if it always has a row, and with a left join otherwise.
    Row(JoinType),
    /// For a scalar or row subquery that may return several rows, which is an error at run time. The subquery's last
    /// placeholder column holds the row count, to detect that error. Its other placeholder columns hold the values of
    /// these expressions on the first row.
    Rows(Vec<Expr>),
}

impl Subquery {
    pub fn is_exists(&self) -> bool {
        matches!(self.shape, Shape::Exists)
    }

    /// Reduces the subquery's `relation` to at most one row for each row of `outer`. Returns the reduced relation, and
    /// the type of join with which to join it to `outer`.
    pub fn one_row_at_most(&self, relation: Relation, outer: &Relation, names: &Names) -> (Relation, JoinType) {
        let first = |rows: usize, relation: Relation| {
            let is_correlated = outer.columns().iter().any(|column| relation.referenced_columns().contains(column));
            let limit = relation::Operator::Order { keys: Vec::new(), skip: 0, fetch: Some(rows) };
            if is_correlated { relation } else { relation.then(limit) }
        };
        // Aggregate with GROUP BY on a constant, which gives no row for empty input. Without GROUP BY, an aggregate
        // gives one row even for empty input, and decorrelation would need an extra join to supply that row.
        let by_constant = |relation: Relation, key: Column, calls| {
            relation.extend(vec![(key.clone(), lit(true))]).group(vec![key], calls, true)
        };
        match &self.shape {
            Shape::Row(kind) => (relation, *kind),
            Shape::Exists => (by_constant(first(1, relation), self.columns[0].clone(), Vec::new()), JoinType::Left),
            Shape::Rows(values) => {
                let calls =
                    values.iter().map(|value| first_value(value.clone(), Vec::new())).chain([count(lit(1_i64))]);
                let calls = self.columns.iter().cloned().zip(calls).collect();
                (by_constant(first(2, relation), names.column("group"), calls), JoinType::Left)
            }
        }
    }
}
