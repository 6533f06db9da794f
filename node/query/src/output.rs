//! The names of a result's columns.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use eddyline_api::{ColumnType, fold_case};
use eddyline_storage::arrow_field;

use crate::hints::METADATA_PREFIX;
use crate::sql::REPEAT_MARK;

/// `schema` with aliases as the query wrote them, and `_1`, `_2` after repeated names.
pub fn result_schema(schema: &Schema, aliases: &HashMap<String, String>, are_json: &[bool]) -> SchemaRef {
    let written = |field: &Field| {
        let name = field.name().split(REPEAT_MARK).next().unwrap_or_default();
        aliases.get(&fold_case(name)).map_or(name, String::as_str).to_owned()
    };
    let names: Vec<_> = schema.fields().iter().map(|field| written(field)).collect();
    let mut taken: HashSet<_> = names.iter().map(|name| fold_case(name)).collect();
    let mut seen = HashSet::new();
    let fields = schema.fields().iter().zip(names).zip(are_json).map(|((field, name), is_json)| {
        let numbered = (!seen.insert(fold_case(&name))).then(|| {
            (1_u32..).map(|number| format!("{name}_{number}")).find(|numbered| taken.insert(fold_case(numbered)))
        });
        let json = is_json.then(|| arrow_field("", &ColumnType::Json, true).with_data_type(field.data_type().clone()));
        let mut field = json.unwrap_or_else(|| Field::clone(field));
        field.metadata_mut().retain(|key, _| !key.starts_with(METADATA_PREFIX));
        field.with_name(numbered.flatten().unwrap_or(name)).with_nullable(true)
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}
