//! Which inputs make the next job.

use eddyline_catalog::{FileSize, Fragment, Inputs};

/// A job takes inputs until it has this much decoded data.
const JOB_BYTES: u64 = 64 << 20;
const MAX_INPUTS: usize = 64;
/// Files of a similar size merge once there are this many, so a row is rewritten once per tier.
const FAN_IN: u64 = 4;
/// The smallest tier holds all the files below this size.
const FIRST_TIER_BYTES: u64 = 64 << 10;

fn first_that_fit<T>(inputs: impl Iterator<Item = T>, bytes: impl Fn(&T) -> u64) -> Vec<T> {
    let mut total = 0;
    let fits = |input: &T| {
        let is_first = total == 0;
        total += bytes(input).max(1);
        is_first || total <= JOB_BYTES
    };
    inputs.take(MAX_INPUTS).take_while(fits).collect()
}

/// The oldest fragments that become visible together.
pub fn convert(fragments: &[Fragment]) -> Option<Inputs> {
    let held_by = fragments.first()?.held_by;
    let alike = fragments.iter().filter(|fragment| fragment.held_by == held_by).cloned();
    Some(Inputs::Fragments(first_that_fit(alike, |fragment| fragment.decoded_bytes)))
}

/// The smallest files of a full tier, or with `force` any small files.
pub fn merge(files: &[FileSize], force: bool) -> Option<Inputs> {
    let mut files: Vec<_> = files.iter().filter(|file| file.decoded_bytes <= JOB_BYTES / 2).collect();
    files.sort_by_key(|file| file.decoded_bytes);
    let tier = |file: &FileSize| (file.decoded_bytes / FIRST_TIER_BYTES).checked_ilog(FAN_IN).filter(|_| !force);
    let needed = if force { 2 } else { FAN_IN as usize };
    let full = files.chunk_by(|left, right| tier(left) == tier(right)).find(|tier| tier.len() >= needed)?;
    Some(Inputs::Files(first_that_fit(full.iter(), |file| file.decoded_bytes).iter().map(|file| file.id).collect()))
}

#[cfg(test)]
mod tests {
    use eddyline_catalog::FileId;

    use super::*;

    #[test]
    fn a_trickle_of_small_files_leaves_few_and_rewrites_each_row_a_few_times() {
        let (mut files, mut written) = (Vec::new(), 0);
        for id in 0..2_000 {
            files.push(FileSize { id: FileId(id), decoded_bytes: 100_000 });
            while let Some(Inputs::Files(inputs)) = merge(&files, false) {
                assert!(inputs.len() >= 2);
                let merged = files.extract_if(.., |file| inputs.contains(&file.id));
                let decoded_bytes = merged.map(|file| file.decoded_bytes).sum();
                files.push(FileSize { id: inputs[0], decoded_bytes });
                written += decoded_bytes;
            }
        }
        assert!(files.len() <= 16, "{}", files.len());
        assert!(written <= 5 * 2_000 * 100_000, "{written}");
    }
}
