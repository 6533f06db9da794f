//! Speeds up `LIKE '%…%'` by searching the text of many rows in one pass, instead of row by row.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringArray, UInt32Array};
use arrow::compute::take;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, LikeExpr, Literal};
use eddyline_storage::ros::mask_of;
use memchr::memmem::Finder;

/// A `LIKE` or `NOT LIKE` on a column, with a constant pattern that starts with `%`.
#[derive(Debug)]
pub struct LikeSearch {
    /// Finds the longest run of ordinary characters in the pattern. Every matching text contains that run.
    finder: Finder<'static>,
    /// Whether the pattern is just that run between two `%`, so that containing it is enough to match.
    is_exact: bool,
    is_negated: bool,
}

impl LikeSearch {
    pub fn of(expr: &Arc<dyn PhysicalExpr>) -> Option<Self> {
        let like =
            expr.downcast_ref::<LikeExpr>().filter(|like| like.expr().is::<Column>() && !like.case_insensitive())?;
        let pattern = like.pattern().downcast_ref::<Literal>()?.value().try_as_str()??;
        let run = pattern
            .strip_prefix('%')
            .filter(|rest| !rest.contains('\\'))?
            .split(['%', '_'])
            .max_by_key(|run| run.len())?;
        let is_exact = pattern.len() == run.len() + 2 && pattern.ends_with('%');
        (!run.is_empty()).then(|| Self { finder: Finder::new(run).into_owned(), is_exact, is_negated: like.negated() })
    }

    /// Evaluates the condition on `texts`. `by_row` must evaluate it the ordinary way, on the rows that it is given.
    pub fn evaluate(
        &self,
        texts: &StringArray,
        by_row: impl FnOnce(&ArrayRef) -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        let mut matching = self.rows_with_run(texts);
        if !self.is_exact && !matching.is_empty() {
            let results = by_row(&take(texts, &UInt32Array::from(matching.clone()), None)?)?;
            let mut results = results.as_boolean().iter();
            matching.retain(|_| results.next() == Some(Some(!self.is_negated)));
        }
        let matches = mask_of(matching.into_iter().map(|row| row as usize), texts.len());
        Ok(Arc::new(BooleanArray::new(if self.is_negated { !&matches } else { matches }, texts.nulls().cloned())))
    }

    fn rows_with_run(&self, texts: &StringArray) -> Vec<u32> {
        let (offsets, length) = (texts.value_offsets(), self.finder.needle().len());
        let bytes = &texts.value_data()[..offsets[texts.len()] as usize];
        let (mut rows, mut row) = (Vec::new(), 0);
        while let Some(found) = self.finder.find(&bytes[offsets[row] as usize..]) {
            let start = offsets[row] as usize + found;
            row += offsets[row + 1..].iter().take_while(|end| **end as usize <= start).count();
            // The run may straddle two rows. It then cannot start later in this row either.
            if start + length <= offsets[row + 1] as usize {
                rows.push(row as u32);
            }
            row += 1;
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::RecordBatch;
    use datafusion::physical_expr::expressions::lit;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_search_agrees_with_matching_each_row(
            texts in prop::collection::vec(prop::option::of("[abé]{0,5}"), 1..20),
            pattern in "%[abé%_]{1,4}",
            is_negated: bool,
        ) {
            let like: Arc<dyn PhysicalExpr> =
                Arc::new(LikeExpr::new(is_negated, false, Arc::new(Column::new("t", 0)), lit(pattern.as_str())));
            let by_row = |texts: &ArrayRef| {
                like.evaluate(&RecordBatch::try_from_iter([("t", texts.clone())])?)?.into_array(texts.len())
            };
            let texts = StringArray::from(texts);
            let texts = texts.slice(1, texts.len() - 1);
            if let Some(search) = LikeSearch::of(&like) {
                prop_assert_eq!(&search.evaluate(&texts, by_row).unwrap(), &by_row(&(Arc::new(texts) as _)).unwrap());
            }
        }
    }
}
