//! Speeds up `LIKE '%…%'`, `ILIKE '%…%'` and `=` on text. Arrow calls a search or a comparison for each row, and the
//! calls cost more than the work. This searches the text of many rows in one pass.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringArray, UInt32Array};
use arrow::compute::take;
use datafusion::error::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, LikeExpr, Literal};
use eddyline_storage::ros::mask_of;
use memchr::memmem::Finder;
use regex::bytes::{Regex, RegexBuilder};

/// A condition on a column, with a constant text or pattern.
#[derive(Debug)]
pub struct TextSearch {
    needle: Needle,
    /// Whether every text that has the needle matches. If not, those texts are tested again.
    is_exact: bool,
    is_negated: bool,
}

/// What every matching text has.
#[derive(Debug)]
enum Needle {
    /// Exactly these bytes, of which there are at least 8.
    Whole(Vec<u8>),
    /// The longest run of ordinary characters in a pattern.
    Run(Box<Finder<'static>>),
    RunInAnyCase(Regex),
}

fn constant_text(expr: &Arc<dyn PhysicalExpr>) -> Option<&str> {
    expr.downcast_ref::<Literal>()?.value().try_as_str()?
}

impl TextSearch {
    pub fn of(expr: &Arc<dyn PhysicalExpr>) -> Option<Self> {
        if let Some(comparison) = expr.downcast_ref::<BinaryExpr>().filter(|it| it.left().is::<Column>()) {
            let text = constant_text(comparison.right()).filter(|text| text.len() >= 8)?;
            let is_equality = *comparison.op() == Operator::Eq;
            return is_equality.then(|| Self { needle: Needle::Whole(text.into()), is_exact: true, is_negated: false });
        }
        let like = expr.downcast_ref::<LikeExpr>().filter(|like| like.expr().is::<Column>())?;
        let pattern = constant_text(like.pattern()).filter(|it| it.starts_with('%') && !it.contains('\\'))?;
        let run = pattern.split(['%', '_']).max_by_key(|run| run.len()).filter(|run| !run.is_empty())?;
        let needle = match like.case_insensitive() {
            true => Needle::RunInAnyCase(RegexBuilder::new(&regex::escape(run)).case_insensitive(true).build().ok()?),
            false => Needle::Run(Finder::new(run).into_owned().into()),
        };
        let is_exact = pattern.len() == run.len() + 2 && pattern.ends_with('%');
        Some(Self { needle, is_exact, is_negated: like.negated() })
    }

    /// Evaluates the condition on `texts`. `by_row` must evaluate it the ordinary way, on the rows that it is given.
    pub fn evaluate(
        &self,
        texts: &StringArray,
        by_row: impl FnOnce(&ArrayRef) -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        let mut matching = match &self.needle {
            Needle::Whole(bytes) => equal_rows(texts, bytes),
            Needle::Run(run) => rows_with(texts, |bytes| run.find(bytes).map(|it| it..it + run.needle().len())),
            Needle::RunInAnyCase(run) => rows_with(texts, |bytes| run.find(bytes).map(|found| found.range())),
        };
        if !self.is_exact && !matching.is_empty() {
            let results = by_row(&take(texts, &UInt32Array::from(matching.clone()), None)?)?;
            let mut results = results.as_boolean().iter();
            matching.retain(|_| results.next() == Some(Some(!self.is_negated)));
        }
        let matches = mask_of(matching.into_iter().map(|row| row as usize), texts.len());
        Ok(Arc::new(BooleanArray::new(if self.is_negated { !&matches } else { matches }, texts.nulls().cloned())))
    }
}

fn equal_rows(texts: &StringArray, wanted: &[u8]) -> Vec<u32> {
    let (bytes, tail) = (texts.value_data(), wanted.last_chunk::<8>());
    // Ids and paths often begin alike, so compare their ends first.
    let is_equal = |(ends, _): &(&[i32], u32)| {
        let text = &bytes[ends[0] as usize..ends[1] as usize];
        text.last_chunk() == tail && text == wanted
    };
    texts.value_offsets().windows(2).zip(0..).filter(is_equal).map(|(_, row)| row).collect()
}

/// The rows that contain what `find` finds.
fn rows_with(texts: &StringArray, find: impl Fn(&[u8]) -> Option<Range<usize>>) -> Vec<u32> {
    let offsets = texts.value_offsets();
    let bytes = &texts.value_data()[..offsets[texts.len()] as usize];
    let (mut rows, mut row) = (Vec::new(), 0);
    while let Some(found) = find(&bytes[offsets[row] as usize..]) {
        let (start, end) = (offsets[row] as usize + found.start, offsets[row] as usize + found.end);
        row += offsets[row + 1..].iter().take_while(|end| **end as usize <= start).count();
        // The run may straddle two rows. It then cannot start later in this row either.
        if end <= offsets[row + 1] as usize {
            rows.push(row as u32);
        }
        row += 1;
    }
    rows
}

#[cfg(test)]
mod tests {
    use arrow::array::RecordBatch;
    use datafusion::physical_expr::expressions::lit;
    use proptest::prelude::*;

    use super::*;

    fn assert_agrees(condition: Arc<dyn PhysicalExpr>, texts: Vec<Option<String>>) {
        let by_row = |texts: &ArrayRef| {
            condition.evaluate(&RecordBatch::try_from_iter([("t", texts.clone())])?)?.into_array(texts.len())
        };
        let texts = StringArray::from(texts);
        let texts = texts.slice(1, texts.len() - 1);
        let found = TextSearch::of(&condition).unwrap().evaluate(&texts, by_row).unwrap();
        assert_eq!(&found, &by_row(&(Arc::new(texts) as _)).unwrap());
    }

    proptest! {
        #[test]
        fn the_search_agrees_with_matching_each_row(
            // The Kelvin sign is a `K` of three bytes.
            texts in prop::collection::vec(prop::option::of("[aAk\u{212a}éÉ]{0,5}"), 1..20),
            pattern in "%[%_]?[aKé][aKé%_]{0,3}",
            is_negated: bool,
            ignores_case: bool,
        ) {
            let like = LikeExpr::new(is_negated, ignores_case, Arc::new(Column::new("t", 0)), lit(pattern.as_str()));
            assert_agrees(Arc::new(like), texts);
        }

        #[test]
        fn the_comparison_agrees_with_comparing_each_row(
            texts in prop::collection::vec(prop::option::of("[ab]{0,2}-{6,7}[ab]"), 1..20),
            text in "[ab]{0,1}-{7}[ab]",
        ) {
            let comparison = BinaryExpr::new(Arc::new(Column::new("t", 0)), Operator::Eq, lit(text.as_str()));
            assert_agrees(Arc::new(comparison), texts);
        }
    }
}
