//! Finds the rows that have equal keys, without hashing.
//!
//! If every key is dictionary-encoded, a row's dictionary keys combine into one small number, its *code*. Rows with the
//! same code have the same keys, so the keys need to be looked up only for the first of them.

use arrow::array::{Array, ArrayRef, UInt16Array, UInt32Array};
use arrow::compute::{partition, take};
use datafusion::error::Result;
use eddyline_storage::Encoded;

/// Dictionary keys are combined only if that gives at most this many possible codes for each row.
const MAX_CODES_PER_ROW: usize = 2;
/// Plain keys get a code for each run of equal values, if the runs average at least this many rows.
const MIN_RUN_ROWS: usize = 8;
/// How many rows are tested for runs before all of them are.
const SAMPLE_ROWS: usize = 1_024;

pub struct Codes {
    /// The code of each row.
    codes: Vec<u32>,
    /// For each code, its position in `first_rows` plus 1, or 0 if no row has it.
    positions: Vec<u32>,
    /// The first row with each code.
    first_rows: UInt32Array,
}

impl Codes {
    /// `None` if the keys have neither small dictionaries nor long runs.
    pub fn of(keys: &[Encoded]) -> Result<Option<Self>> {
        let codes = match combined(keys)? {
            None if keys.len() > 1 => run_numbers(&Vec::from_iter(keys.iter().map(Encoded::by_row)))?
                .map(|(count, numbers)| (count, widened(&numbers))),
            codes => codes,
        };
        let Some((count, codes)) = codes else { return Ok(None) };
        let (mut positions, mut first_rows) = (vec![0_u32; count], Vec::new());
        for (code, row) in codes.iter().zip(0..) {
            let position = &mut positions[*code as usize];
            if *position == 0 {
                first_rows.push(row);
                *position = first_rows.len() as u32;
                if first_rows.len() == count {
                    break;
                }
            }
        }
        Ok(Some(Self { codes, positions, first_rows: first_rows.into() }))
    }

    /// Gives each row a code of its own.
    pub fn unique(rows: usize) -> Self {
        let codes = Vec::from_iter(0..rows as u32);
        Self { positions: Vec::from_iter(1..=rows as u32), first_rows: codes.clone().into(), codes }
    }

    /// Narrows `keys` to the first row with each code.
    pub fn first_rows_of(&self, keys: &[Encoded]) -> Result<Vec<Encoded>> {
        let values = keys.iter().map(|key| key.map_rows(|rows| take(rows, &self.first_rows, None)));
        Ok(values.collect::<Result<_, _>>()?)
    }

    /// The position of a row's keys in [`Self::first_rows_of`].
    pub fn position(&self, row: usize) -> usize {
        self.positions[self.codes[row] as usize] as usize - 1
    }

    /// Takes a value for each of the first rows, and returns for every row the value of the first row with its code.
    pub fn spread<T: Copy + Default>(&self, values: &[T]) -> impl Iterator<Item = T> {
        let value = |position: &u32| position.checked_sub(1).map_or_else(T::default, |it| values[it as usize]);
        let by_code = Vec::from_iter(self.positions.iter().map(value));
        self.codes.iter().map(move |code| by_code[*code as usize])
    }
}

/// Returns the number of possible codes, and each row's code. `None` if a key has no small dictionary, or if there
/// would be too many codes.
fn combined(keys: &[Encoded]) -> Result<Option<(usize, Vec<u32>)>> {
    let (mut dictionaries, mut count) = (Vec::new(), 1_usize);
    for key in keys {
        let Some((size, keys)) = dictionary_keys(key)? else { return Ok(None) };
        count = count.saturating_mul(size);
        if count > (MAX_CODES_PER_ROW * keys.len()).min(u32::MAX as usize) {
            return Ok(None);
        }
        dictionaries.push((size as u32, keys));
    }
    let Some(((_, first), later)) = dictionaries.split_first() else { return Ok(None) };
    let mut codes = widened(first);
    for (size, keys) in later {
        codes.iter_mut().zip(keys.values()).for_each(|(code, key)| *code = *code * size + u32::from(*key));
    }
    Ok(Some((count, codes)))
}

fn widened(keys: &UInt16Array) -> Vec<u32> {
    keys.values().iter().map(|key| u32::from(*key)).collect()
}

/// Returns the size of the column's dictionary, and each row's key into it. Rows with the same key have the same value.
/// A plain column gets a dictionary if that is cheap to build.
fn dictionary_keys(column: &Encoded) -> Result<Option<(usize, UInt16Array)>> {
    if let Some(keys) = &column.keys {
        return Ok(Some((column.values.len(), keys.clone())));
    }
    if let Some(runs) = run_numbers(std::slice::from_ref(&column.values))? {
        return Ok(Some(runs));
    }
    let encoded = Encoded::of_close_integers(&column.values)?;
    Ok(encoded.and_then(|encoded| Some((encoded.values.len(), encoded.keys?))))
}

/// Numbers the runs of equal values, such as the hours of rows that are in time order. Returns the number of runs and
/// each row's run, or `None` if the runs are short.
fn run_numbers(columns: &[ArrayRef]) -> Result<Option<(usize, UInt16Array)>> {
    let long_runs = |rows: usize| {
        let runs = partition(&Vec::from_iter(columns.iter().map(|values| values.slice(0, rows))))?;
        Result::<_>::Ok((runs.len() <= (rows / MIN_RUN_ROWS).min(u16::MAX.into())).then_some(runs))
    };
    let rows = columns[0].len();
    if columns.iter().any(|values| values.data_type().is_nested()) || long_runs(rows.min(SAMPLE_ROWS))?.is_none() {
        return Ok(None);
    }
    let Some(runs) = long_runs(rows)? else { return Ok(None) };
    let mut numbers = Vec::with_capacity(rows);
    for (run, number) in runs.ranges().into_iter().zip(0..) {
        numbers.resize(run.end, number);
    }
    Ok(Some((runs.len(), numbers.into())))
}
