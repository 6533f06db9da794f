//! Tests the merge policy on a model of a table's files.

use super::*;
use crate::FILE_BYTES;

const FULL: Effort = Effort::Full { horizon: u64::MAX, last_id: u64::MAX };

/// A table as a list of `(file, first key, last key)`, with merges simulated on the metadata alone.
#[derive(Default)]
struct Model {
    files: Vec<(File, u32, u32)>,
    last_id: u64,
}

impl Model {
    fn add(&mut self, decoded_bytes: u64, first: u32, last: u32) -> &mut File {
        self.last_id += 1;
        self.files.push((File { decoded_bytes, ..File::new(FileId(self.last_id), 100, Vec::new()) }, first, last));
        &mut self.files.last_mut().unwrap().0
    }

    fn plan(&self, effort: Effort) -> Option<Vec<FileId>> {
        let files = self.files.iter().map(|(file, first, last)| Candidate {
            file,
            first: first.to_be_bytes().into(),
            last: last.to_be_bytes().into(),
            is_sorted: true,
            has_indexes: true,
            has_hints: true,
            has_dropped_column: false,
            is_busy: false,
        });
        merge(
            &MergeCandidates { files: files.collect(), key_columns: 1, file_bytes: FILE_BYTES, erase_before: 0 },
            effort,
        )
    }

    fn merge_all(&mut self, effort: Effort) {
        while let Some(ids) = self.plan(effort) {
            let inputs: Vec<_> = self.files.extract_if(.., |(file, ..)| ids.contains(&file.id)).collect();
            let bytes: u64 = inputs.iter().map(|(file, ..)| file.decoded_bytes).sum();
            let writes = inputs.iter().map(|(file, ..)| file.writes + 1).max().unwrap();
            let (first, last) =
                (inputs.iter().map(|input| input.1).min().unwrap(), inputs.iter().map(|input| input.2).max().unwrap());
            let key_at = |done: u64| first + (u128::from(last - first) * u128::from(done) / u128::from(bytes)) as u32;
            let run = FileId(self.last_id + 1);
            for start in (0..bytes).step_by(FILE_BYTES as usize) {
                let end = bytes.min(start + FILE_BYTES);
                let file = self.add(end - start, key_at(start), key_at(end));
                (file.run, file.writes) = (run, writes);
            }
        }
    }

    fn runs(&self) -> usize {
        self.files.iter().map(|(file, ..)| file.run).collect::<HashSet<_>>().len()
    }

    fn most_writes(&self) -> u64 {
        self.files.iter().map(|(file, ..)| file.writes).max().unwrap()
    }
}

#[test]
fn shuffled_keys_end_in_few_runs_after_few_writes() {
    let mut model = Model::default();
    for number in 0..10_000 {
        model.add(90_000 + number % 7 * 3_000, 0, 1 << 30);
        model.merge_all(Effort::Busy);
        assert!(model.runs() <= 64, "{}", model.runs());
    }
    model.merge_all(Effort::Idle);
    assert!(model.runs() <= 4 && model.most_writes() <= 6, "{} runs, {} writes", model.runs(), model.most_writes());
    model.merge_all(FULL);
    assert_eq!(model.runs(), 1);
}

#[test]
fn optimize_rewrites_as_few_rows_twice_as_it_can() {
    for (files, written_twice) in [(MAX_FULL_RUNS, 0), (MAX_FULL_RUNS + 5, 6)] {
        let mut model = Model::default();
        for _ in 0..files {
            model.add(FILE_BYTES, 0, 1 << 30);
        }
        model.merge_all(FULL);
        assert_eq!((model.runs(), model.last_id as usize), (1, 2 * files + written_twice));
    }
}

#[test]
fn large_files_in_key_order_are_left_alone_and_late_rows_rewrite_only_what_they_overlap() {
    let mut model = Model::default();
    for number in 0..50 {
        model.add(FILE_BYTES, number * 100, number * 100 + 100);
    }
    assert_eq!(model.plan(FULL), None);
    model.add(1_000, 750, 850);
    assert_eq!(model.plan(Effort::Idle).map(|files| files.len()), Some(3));
}

#[test]
fn a_file_is_rewritten_once_over_a_quarter_of_it_is_removed() {
    for (removed, effort, is_rewritten) in [(25, Effort::Idle, false), (26, Effort::Busy, true), (1, FULL, true)] {
        let mut model = Model::default();
        let file = model.add(FILE_BYTES, 0, 9);
        *file = file.without(&(0..removed).collect());
        assert_eq!(model.plan(effort).is_some(), is_rewritten, "{removed}");
    }
}

#[test]
fn a_row_a_minute_is_not_rewritten_after_each() {
    let mut model = Model::default();
    for minute in 0..1_000 {
        model.add(1_000, 0, 1 << 30).converted_at = minute * 60_000;
        let files: Vec<_> = model.files.iter().map(|(file, ..)| file.clone()).collect();
        model.merge_all(Effort::of(&files, minute * 60_000 + 59_000, Duration::from_secs(30)).0);
    }
    assert!(model.most_writes() <= 6, "{}", model.most_writes());
}
