//! The schema that other programs find in a file. Field ids let them follow a column through a change of name.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use crate::Layout;
use crate::schema::layout::FIRST_HINT_ID;

/// Iceberg reserves the ids above this.
const MAX_ID: u32 = 2_147_483_447;
/// A table's columns have ids below this, and all other fields from it on.
const FIRST_DERIVED_ID: u32 = 1 << 30;

/// The layout's `file_schema` with an id on every field, and no extension types, which some readers fail on.
pub fn schema(layout: &Layout) -> SchemaRef {
    let mut taken = HashSet::new();
    let fields = layout.file_columns.iter().map(|column| match column.id {
        id @ ..FIRST_HINT_ID => with_ids(&column.field, id + 1, &mut taken),
        _ => with_ids(&column.field, derived_id(0, column.field.name(), &mut taken), &mut taken),
    });
    Arc::new(Schema::new(Vec::from_iter(fields)))
}

/// An id from the field's parent and name, so that it stays the same when other fields are added.
fn derived_id(parent: u32, name: &str, taken: &mut HashSet<u32>) -> u32 {
    let hash = crc32fast::hash(&[&parent.to_le_bytes(), name.as_bytes()].concat());
    let mut ids = (0..).map(|step| FIRST_DERIVED_ID + hash.wrapping_add(step) % (MAX_ID - FIRST_DERIVED_ID));
    ids.find(|id| taken.insert(*id)).unwrap_or(MAX_ID)
}

fn with_ids(field: &Field, id: u32, taken: &mut HashSet<u32>) -> Field {
    let mut child = |child: &Arc<Field>| with_ids(child, derived_id(id, child.name(), taken), taken);
    let data_type = match field.data_type() {
        DataType::List(element) => DataType::List(child(element).into()),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(child).collect()),
        scalar => scalar.clone(),
    };
    let metadata = HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string())]);
    Field::new(field.name(), data_type, field.is_nullable()).with_metadata(metadata)
}
