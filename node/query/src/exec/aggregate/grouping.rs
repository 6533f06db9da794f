//! Finds the group of each row.
//!
//! If every grouping key is dictionary-encoded, a row's dictionary keys combine into one small number, its *code*. Only
//! the first row with each code is looked up in the hash table of groups. The other rows just index an array.

use arrow::array::{Array, ArrayRef, UInt16Array, UInt32Array};
use arrow::compute::{partition, take};
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use eddyline_storage::Encoded;

/// Codes are used only if the number of possible codes is at most this many times the number of rows.
const MAX_CODES_PER_ROW: usize = 16;
/// A plain key is encoded by its runs of equal values if they average at least this many rows.
const MIN_RUN_ROWS: usize = 8;
/// How many rows are tested for runs before all of them are.
const SAMPLE_ROWS: usize = 1_024;

/// The groups seen so far, numbered from 0.
pub struct Groups {
    values: Box<dyn GroupValues>,
    schema: SchemaRef,
}

impl Groups {
    /// `schema` has a field for each grouping key.
    pub fn new(schema: SchemaRef) -> Result<Self> {
        Ok(Self { values: new_group_values(schema.clone(), &GroupOrdering::None)?, schema })
    }

    pub fn count(&self) -> usize {
        self.values.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.values.size()
    }

    /// Returns the keys of all groups in order, and forgets the groups.
    pub fn take(&mut self) -> Result<Vec<ArrayRef>> {
        std::mem::replace(self, Self::new(self.schema.clone())?).values.emit(EmitTo::All)
    }

    /// Sets `groups` to the group number of each row, and adds the groups that are new.
    pub fn find(&mut self, keys: &[Encoded], groups: &mut Vec<usize>) -> Result<()> {
        groups.clear();
        let Some(count) = write_codes(keys, groups)? else {
            return self.values.intern(&keys.iter().map(Encoded::decoded).collect::<Result<Vec<_>, _>>()?, groups);
        };
        // For each code, its position in `first_rows` plus 1, or 0 if no row has it.
        let (mut positions, mut first_rows) = (vec![0_u32; count], Vec::new());
        for (code, row) in groups.iter_mut().zip(0..) {
            if positions[*code] == 0 {
                first_rows.push(row);
                positions[*code] = first_rows.len() as u32;
            }
            *code = positions[*code] as usize - 1;
        }
        let (first_rows, mut found) = (UInt32Array::from(first_rows), Vec::new());
        let values = keys.iter().map(|key| key.map_rows(|rows| take(rows, &first_rows, None))?.decoded());
        self.values.intern(&values.collect::<Result<Vec<_>, _>>()?, &mut found)?;
        groups.iter_mut().for_each(|position| *position = found[*position]);
        Ok(())
    }
}

/// Writes each row's code to `codes`, and returns the number of possible codes. Returns `None` and writes nothing if a
/// key has no small dictionary, or if there would be too many codes.
fn write_codes(keys: &[Encoded], codes: &mut Vec<usize>) -> Result<Option<usize>> {
    let (mut dictionaries, mut count) = (Vec::new(), 1_usize);
    for key in keys {
        let Some((size, keys)) = dictionary_keys(key)? else { return Ok(None) };
        count = count.saturating_mul(size);
        if count > MAX_CODES_PER_ROW * keys.len() {
            return Ok(None);
        }
        dictionaries.push((size, keys));
    }
    codes.extend(dictionaries[0].1.values().iter().map(|key| usize::from(*key)));
    for (size, keys) in &dictionaries[1..] {
        codes.iter_mut().zip(keys.values()).for_each(|(code, key)| *code = *code * size + usize::from(*key));
    }
    Ok(Some(count))
}

/// Returns the size of the column's dictionary, and each row's key into it. Rows with the same key have the same value.
/// A plain column gets a dictionary if that is cheap to build.
fn dictionary_keys(column: &Encoded) -> Result<Option<(usize, UInt16Array)>> {
    if let Some(keys) = &column.keys {
        return Ok(Some((column.values.len(), keys.clone())));
    }
    if let Some(runs) = run_numbers(&column.values)? {
        return Ok(Some(runs));
    }
    let encoded = Encoded::of_close_integers(&column.values)?;
    Ok(encoded.and_then(|encoded| Some((encoded.values.len(), encoded.keys?))))
}

/// Numbers the runs of equal values, such as the hours of rows that are in time order. Returns the number of runs and
/// each row's run, or `None` if the runs are short.
fn run_numbers(values: &ArrayRef) -> Result<Option<(usize, UInt16Array)>> {
    let long_runs = |values: ArrayRef| {
        let most = (values.len() / MIN_RUN_ROWS).min(u16::MAX.into());
        Result::<_>::Ok(Some(partition(&[values])?).filter(|runs| runs.len() <= most))
    };
    if values.data_type().is_nested() || long_runs(values.slice(0, values.len().min(SAMPLE_ROWS)))?.is_none() {
        return Ok(None);
    }
    let Some(runs) = long_runs(values.clone())? else { return Ok(None) };
    let mut numbers = Vec::with_capacity(values.len());
    for (run, number) in runs.ranges().into_iter().zip(0..) {
        numbers.resize(run.end, number);
    }
    Ok(Some((runs.len(), numbers.into())))
}
