//! The compaction policy: chooses the inputs of the next convert or merge job.
//!
//! Merging is size-tiered. Files whose key ranges overlap form a *group*, and small groups that are neighbours in key
//! order are joined. Within a group, the smallest runs merge once `sum(sizes) >= growth * max(sizes)`, where the
//! [`Effort`] sets `growth`. So each merge moves a row into a run that is at least `growth` times as large. If rows
//! arrive in key order, their files do not overlap, and are left alone once they are large.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::Array;
use eddyline_api::{Error, Result};
use eddyline_catalog::{File, FileId, Fragment};
use eddyline_storage::index::Zones;
use eddyline_storage::{Layout, Storage};

const MAX_FRAGMENTS: usize = 64;
/// The most runs that one merge takes. This bounds the merge's memory, since it buffers one batch per run.
const MAX_RUNS: usize = 32;
/// `optimize` takes more runs at once, since each further pass rewrites the whole table.
const MAX_FULL_RUNS: usize = 128;
const MAX_IDLE_DOUBLINGS: u64 = 5;
/// Sorts after every encoded key.
const AFTER_ALL: [u8; 2] = [u8::MAX; 2];

/// How eagerly to merge.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Effort {
    /// The table is still getting new files. Merge late, so that each row is rewritten fewer times.
    Busy,
    Idle,
    /// The effort of `optimize`: merge until files with overlapping keys form one run, and erase all removed rows.
    ///
    /// Two limits let `optimize` finish while appends and deletes keep coming. It ignores files with
    /// `converted_at > horizon`, and it tolerates some removed rows in files with `id > last_id`.
    Full {
        horizon: u64,
        last_id: u64,
    },
}

impl Effort {
    /// Returns `Idle` if the table has had no new file for long enough. Otherwise returns `Busy`, with the time left
    /// until it is `Idle`.
    pub fn of(files: &[File], now: u64, idle_after: Duration) -> (Self, Option<Duration>) {
        let most = |field: fn(&File) -> u64| files.iter().map(field).max().unwrap_or_default();
        // The more often the table's rows have been rewritten, the longer it must go without a new file to count as
        // idle. Otherwise a table that gets a slow trickle of rows would look idle, and be merged after each new file.
        let wait = idle_after * (1 << most(|file| file.writes).saturating_sub(2).min(MAX_IDLE_DOUBLINGS));
        let until_idle = wait.checked_sub(Duration::from_millis(now.saturating_sub(most(|file| file.converted_at))));
        (if until_idle.is_some() { Self::Busy } else { Self::Idle }, until_idle)
    }

    pub fn is_full(self) -> bool {
        matches!(self, Self::Full { .. })
    }

    pub fn covers(self, file: &File) -> bool {
        !matches!(self, Self::Full { horizon, .. } if file.converted_at > horizon)
    }

    fn growth(self) -> f64 {
        match self {
            Self::Busy => 12.0,
            Self::Idle => 1.25,
            Self::Full { .. } => 1.0,
        }
    }

    fn tolerates_removed(self, file: &File) -> bool {
        let is_strict = matches!(self, Self::Full { last_id, .. } if file.id.0 <= last_id);
        file.mask.removed.len() <= if is_strict { 0 } else { file.rows / 4 }
    }
}

/// Chooses the inputs of the next conversion. Always takes the first fragment, and adds more while the total stays
/// within `file_bytes` and `MAX_FRAGMENTS`. Only fragments with the same `held_by` (the stream that decides when their
/// rows become visible) are combined, because the rows of one file must become visible together.
pub fn convert(fragments: &[Fragment], file_bytes: u64) -> Option<Vec<Fragment>> {
    let (held_by, mut bytes) = (fragments.first()?.held_by, 0);
    let fits = |fragment: &Fragment| {
        let is_first = bytes == 0;
        bytes += fragment.decoded_bytes.max(1);
        is_first || bytes <= file_bytes
    };
    Some(
        fragments
            .iter()
            .filter(|fragment| fragment.held_by == held_by)
            .take(MAX_FRAGMENTS)
            .cloned()
            .take_while(fits)
            .collect(),
    )
}

/// The files of one table from which [`merge`] picks its inputs.
pub struct MergeCandidates<'a> {
    files: Vec<Candidate<'a>>,
    key_columns: usize,
    file_bytes: u64,
    /// A file that has had removed rows since before this time is due for a rewrite, which erases them.
    erase_before: u64,
}

struct Candidate<'a> {
    file: &'a File,
    /// `first` and `last` bound the file's values in the first `clusterBy` column, in Arrow's row encoding.
    first: Vec<u8>,
    last: Vec<u8>,
    is_sorted: bool,
    has_indexes: bool,
    has_hints: bool,
    has_dropped_column: bool,
    is_busy: bool,
}

impl Candidate<'_> {
    fn live_bytes(&self) -> u64 {
        (self.file.decoded_bytes as f64 * self.file.live_rows() as f64 / self.file.rows.max(1) as f64) as u64
    }
}

impl<'a> MergeCandidates<'a> {
    /// Skips any file that cannot be opened.
    pub fn new(
        storage: &Storage,
        layout: &Arc<Layout>,
        files: impl Iterator<Item = &'a File>,
        busy: &HashSet<FileId>,
        file_bytes: u64,
        erase_before: u64,
    ) -> Result<Self> {
        let (files, readers): (Vec<_>, Vec<_>) =
            files.filter_map(|file| Some((file, storage.files.open_once(layout, file).ok()?))).unzip();
        let sorted_by = layout.sorted_by();
        let candidate = |(file, reader): (&'a File, &eddyline_storage::ros::FileReader)| Candidate {
            file,
            first: Vec::new(),
            last: Vec::new(),
            is_sorted: sorted_by.is_empty() || file.sorted_by == sorted_by,
            has_indexes: reader.has_indexes(),
            has_hints: reader.has_hints(),
            has_dropped_column: reader.has_dropped_column(),
            is_busy: busy.contains(&file.id),
        };
        let mut files: Vec<_> = files.into_iter().zip(&readers).map(candidate).collect();
        if let Some(&key) = layout.cluster_by.first() {
            let (column, converter) = (&layout.columns[key], layout.ascending(&[key])?);
            let Zones { min, max, nulls } = Zones::new(column, readers.iter().map(|reader| reader.zone(column)))?;
            let bytes = |bounds| converter.convert_columns(std::slice::from_ref(bounds)).map_err(Error::internal);
            let (firsts, lasts) = (bytes(&min)?, bytes(&max)?);
            for (row, (candidate, nulls)) in files.iter_mut().zip(&nulls).enumerate() {
                candidate.first = match min.is_valid(row) {
                    true => firsts.row(row).data().into(),
                    false if nulls == Some(candidate.file.rows) => AFTER_ALL.into(),
                    false => Vec::new(),
                };
                candidate.last =
                    if max.is_valid(row) && nulls == Some(0) { lasts.row(row).data().into() } else { AFTER_ALL.into() };
            }
        }
        Ok(Self { files, key_columns: layout.cluster_by.len(), file_bytes, erase_before })
    }

    fn with_removed_rows(&self) -> impl Iterator<Item = &Candidate<'a>> {
        self.files.iter().filter(|candidate| !candidate.is_busy && !candidate.file.mask.removed.is_empty())
    }

    /// The time until the next file is due for a rewrite that erases its removed rows. Only files that a merge could
    /// lease now count. `None` if none of them has removed rows.
    pub fn until_erasure(&self) -> Option<Duration> {
        let first = self.with_removed_rows().map(|candidate| candidate.file.removed_at).min()?;
        Some(Duration::from_millis((first + 1).saturating_sub(self.erase_before)))
    }

    /// Whether any file is leased by a job, or is held back for a while because a job failed on it.
    pub fn has_busy_files(&self) -> bool {
        self.files.iter().any(|file| file.is_busy)
    }

    fn groups(&self) -> Vec<Vec<&Candidate<'a>>> {
        let is_small =
            |group: &[&Candidate<'_>]| group.iter().map(|file| file.live_bytes()).sum::<u64>() < self.file_bytes / 2;
        let mut files: Vec<_> = self.files.iter().filter(|file| file.is_sorted).collect();
        if self.key_columns == 0 {
            files.retain(|file| is_small(&[file]));
            return vec![files];
        }
        files.sort_by_key(|file| (&file.first, &file.last));
        let (mut overlapping, mut reach) = (Vec::<Vec<_>>::new(), &Vec::new());
        for file in files {
            // `reach` is the greatest `last` of the files so far. Both it and `file.first` are values of the first key
            // column only. So if they are equal and the key has more columns, the files may still overlap.
            let overlaps = file.first < *reach || (file.first == *reach && self.key_columns > 1);
            match overlapping.last_mut() {
                Some(group) if overlaps => group.push(file),
                _ => overlapping.push(vec![file]),
            }
            reach = reach.max(&file.last);
        }
        overlapping.chunk_by(|left, right| is_small(left) && is_small(right)).map(<[_]>::concat).collect()
    }
}

/// The inputs of the next merge, if one is due. That may be a single file, which is rewritten if it has too many
/// removed rows, has held removed rows for too long, is sorted by an outdated `clusterBy`, lacks an index, or has a
/// column that is dropped for good.
pub fn merge(survey: &MergeCandidates<'_>, effort: Effort) -> Option<Vec<FileId>> {
    // Erasing removed rows has a deadline, so an overdue file comes before any other merge. Otherwise it might never be
    // rewritten, because a busy table always has some other merge due.
    if let Some(overdue) = survey.with_removed_rows().find(|candidate| candidate.file.removed_at < survey.erase_before)
    {
        return Some(vec![overdue.file.id]);
    }
    let is_stale = |file: &&Candidate<'_>| {
        let is_current =
            file.is_sorted && file.has_indexes && !file.has_dropped_column && (file.has_hints || !effort.is_full());
        !(file.is_busy || is_current && effort.tolerates_removed(file.file))
    };
    let merges = survey.groups().into_iter().filter_map(|group| runs_to_merge(&group, effort));
    let smallest = merges.min_by_key(|files| files.iter().map(|file| file.live_bytes()).sum::<u64>());
    let unsorted = survey.files.iter().filter(is_stale).find(|file| !file.is_sorted);
    // Under `Full` effort, re-sort files first, so that they can join the merges that follow.
    let inputs = match unsorted.filter(|_| effort.is_full()) {
        Some(file) => vec![file],
        None => smallest.or_else(|| Some(vec![survey.files.iter().find(is_stale)?]))?,
    };
    Some(inputs.iter().map(|input| input.file.id).collect())
}

fn runs_to_merge<'s, 'a>(group: &[&'s Candidate<'a>], effort: Effort) -> Option<Vec<&'s Candidate<'a>>> {
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    group.iter().for_each(|file| runs.entry(file.file.run).or_default().push(*file));
    let free = runs.into_values().filter(|run| run.iter().all(|file| !file.is_busy));
    let mut runs: Vec<_> =
        free.map(|run| (run.iter().map(|file| file.live_bytes().max(1)).sum::<u64>(), run)).collect();
    runs.sort_by_key(|(bytes, _)| *bytes);
    if effort.is_full() && runs.len() > MAX_RUNS {
        // Merge just enough of the smallest runs that the later merges can each take `MAX_FULL_RUNS`.
        let count = (runs.len() - 2) % (MAX_FULL_RUNS - 1) + 2;
        return Some(runs[..count].iter().flat_map(|(_, run)| run.iter().copied()).collect());
    }
    // Find runs whose total size is at least `growth` times that of their largest. Try the `n` smallest runs, for `n`
    // from `MAX_RUNS` down to 2. Then slide a window of `MAX_RUNS` runs towards the larger ones.
    let window = |end: usize| &runs[end.saturating_sub(MAX_RUNS)..end];
    let grows_enough = |end: &usize| {
        window(*end).iter().map(|(bytes, _)| *bytes as f64).sum::<f64>() >= effort.growth() * runs[end - 1].0 as f64
    };
    let end = (2..=runs.len().min(MAX_RUNS)).rev().chain(MAX_RUNS + 1..=runs.len()).find(grows_enough)?;
    Some(window(end).iter().flat_map(|(_, run)| run.iter().copied()).collect())
}

#[cfg(test)]
mod tests;
