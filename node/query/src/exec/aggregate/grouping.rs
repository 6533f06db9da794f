//! Finds the group of each row. If the rows have [`Codes`], only one row with each code is looked up in the hash table
//! of groups.

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use eddyline_storage::Encoded;

use crate::exec::scan::codes::Codes;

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
        let Some(codes) = Codes::of(keys)? else {
            return self.values.intern(&keys.iter().map(Encoded::decoded).collect::<Result<Vec<_>, _>>()?, groups);
        };
        let mut found = Vec::new();
        self.values.intern(&codes.first_values(keys)?, &mut found)?;
        let found = &found[..];
        groups.extend(codes.positions().map(|position| found[position]));
        Ok(())
    }
}
