//! The joins of a FROM clause. They are built only after the WHERE clause has been analyzed.
//!
//! The reason is that a LATERAL item runs for each row on its left, so WHERE may have to remove some of those rows
//! first. In `FROM t, jsonb_each(doc) WHERE jsonb_typeof(doc) = 'object'`, `jsonb_each` would otherwise fail on the
//! rows whose `doc` is not an object.

use datafusion::common::JoinType;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::conjunction;

use super::relation::{Names, Relation};

pub enum JoinTree {
    Item(Relation),
    Join { left: Box<Self>, right: Box<Self>, kind: JoinType, condition: Expr },
}

impl JoinTree {
    /// Builds the joins. `filters` are conditions that the caller will apply to the result. Where it is safe, they are
    /// also applied to the left side of a lateral join, so that its right side does not run on rejected rows.
    pub fn into_relation(self, filters: &[&Expr], names: &Names) -> Result<Relation> {
        use JoinType::{Inner, Left, LeftAnti, LeftSemi};
        let (left, right, kind, condition) = match self {
            Self::Item(relation) => return Ok(relation),
            Self::Join { left, right, kind, condition } => (left, right, kind, condition),
        };
        // Filtering a side that the join pads with NULLs would change the result.
        let left_filters = if matches!(kind, Inner | Left | LeftSemi | LeftAnti) { filters } else { &[] };
        let mut left = left.into_relation(left_filters, names)?;
        let right = right.into_relation(if kind == Inner { filters } else { &[] }, names)?;
        let (columns, referenced) = (left.columns(), right.referenced_columns());
        if columns.iter().any(|column| referenced.contains(column)) {
            let fits = |filter: &Expr| {
                !filter.is_volatile() && filter.column_refs().into_iter().all(|column| columns.contains(column))
            };
            if let Some(filter) = conjunction(left_filters.iter().copied().filter(|filter| fits(filter)).cloned()) {
                left = left.filter(filter);
            }
        }
        left.join(right, kind, condition, names)
    }
}
