//! Tests `Selection` against a plain list of rows.

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;

use super::*;

/// Generates long and short ranges of rows, so that the bitmap has full, empty and mixed words.
fn some_rows() -> impl Strategy<Value = Vec<usize>> {
    let length = || prop_oneof![0..4_usize, 0..900_usize];
    vec((length(), length()), 0..20).prop_map(|runs| {
        let mut end = 0;
        let run = |(gap, length)| {
            end += gap + length;
            end - length..end
        };
        runs.into_iter().flat_map(run).collect()
    })
}

proptest! {
    #[test]
    fn a_selection_behaves_like_a_list_of_rows(
        rows in some_rows(),
        others in some_rows(),
        cut in btree_set(0..9_000_usize, 2),
        first_row in 0..100_usize,
    ) {
        let cut = *cut.first().unwrap()..*cut.last().unwrap();
        let whole = Selection::of_rows(rows.iter().copied());
        let cut_rows = Vec::from_iter(rows.iter().copied().filter(|row| cut.contains(row)));
        let mut mask = BooleanBufferBuilder::new(0);
        whole.append_bits(cut.clone(), &mut mask);
        prop_assert_eq!(mask.len(), cut.len());
        prop_assert_eq!(&Vec::from_iter(mask.finish().set_indices().map(|bit| cut.start + bit)), &cut_rows);
        prop_assert_eq!(whole.first_from(cut.start), rows.iter().copied().find(|row| *row >= cut.start));

        // `within` slices the bitmap, so this also covers bitmaps that do not start on a byte boundary.
        for (selection, rows) in [(whole.within(&cut), cut_rows), (whole, rows)] {
            let others = RoaringBitmap::from_iter(others.iter().map(|row| *row as u32));
            let has = |row: usize| others.contains((first_row + row) as u32);
            let check = |found: Selection, keeps: &dyn Fn(usize, usize) -> bool| {
                let kept = rows.iter().enumerate().filter(|(position, row)| keeps(*position, **row));
                let expected = Vec::from_iter(kept.map(|(_, row)| *row));
                assert_eq!(Vec::from_iter(found.rows()), expected);
                assert_eq!(Vec::from_iter(found.ranges().flatten()), expected);
                assert_eq!(found.count(), expected.len());
                assert_eq!(found.granules().0, expected.iter().fold(0, |bits, row| bits | 1 << (row / GRANULE_ROWS)));
            };
            check(selection.without(&others, first_row), &|_, row| !has(row));
            check(selection.only(&others, first_row), &|_, row| has(row));
            check(selection.filtered(&BooleanBuffer::collect_bool(rows.len(), has)), &|position, _| has(position));
        }
    }
}
