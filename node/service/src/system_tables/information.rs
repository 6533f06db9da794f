//! The tables of `information_schema`.

use eddyline_formats::postgres::Scalar;
use eddyline_query::DATABASE;
use serde_json::{Value, json};

use super::relations::{Attribute, Relation, SCHEMAS};

pub const TABLES: [(&str, &str); 7] = [
    (
        "columns",
        "table_catalog string, table_schema string, table_name string, column_name string, ordinal_position int32, \
         column_default string, is_nullable string, data_type string, character_maximum_length int32, \
         numeric_precision int32, numeric_precision_radix int32, numeric_scale int32, datetime_precision int32, \
         collation_name string, udt_schema string \"pg_catalog\", udt_name string, is_identity string \"NO\", \
         is_generated string \"NEVER\"",
    ),
    (
        "key_column_usage",
        "constraint_catalog string, constraint_schema string, constraint_name string, table_catalog string, \
         table_schema string, table_name string, column_name string, ordinal_position int32",
    ),
    (
        "referential_constraints",
        "constraint_catalog string, constraint_schema string, constraint_name string, unique_constraint_name string",
    ),
    ("schemata", "catalog_name string, schema_name string, schema_owner string"),
    (
        "table_constraints",
        "constraint_catalog string, constraint_schema string, constraint_name string, table_catalog string, \
         table_schema string, table_name string, constraint_type string \"PRIMARY KEY\"",
    ),
    (
        "tables",
        "table_catalog string, table_schema string, table_name string, table_type string, is_insertable_into string",
    ),
    ("views", "table_catalog string, table_schema string, table_name string, view_definition string"),
];

fn yes_or_no(flag: bool) -> &'static str {
    if flag { "YES" } else { "NO" }
}

/// A row may have members that its table has no column for.
pub fn rows(table: &str, relations: &[Relation]) -> Vec<Value> {
    if table == "schemata" {
        return SCHEMAS
            .map(|(_, name)| json!({"catalog_name": DATABASE, "schema_name": name, "schema_owner": DATABASE}))
            .into();
    }
    let of_relation = |relation: &Relation| {
        let own = match table {
            "columns" => relation.columns.iter().zip(1..).map(column).collect(),
            "key_column_usage" => relation
                .key_columns()
                .zip(1..)
                .map(|(name, at)| json!({"column_name": name, "ordinal_position": at}))
                .collect(),
            "table_constraints" if !relation.key.is_empty() => vec![json!({})],
            "tables" => {
                let kind = if relation.is_view { "VIEW" } else { "BASE TABLE" };
                vec![json!({"table_type": kind, "is_insertable_into": yes_or_no(!relation.is_view)})]
            }
            "views" if relation.is_view => vec![json!({"view_definition": relation.query})],
            _ => Vec::new(),
        };
        let with_names = |mut row: Value| {
            for (owner, name) in [("table", relation.name.clone()), ("constraint", relation.key_name())] {
                for (part, value) in [("catalog", DATABASE), ("schema", relation.schema.1), ("name", &name)] {
                    row[format!("{owner}_{part}")] = value.into();
                }
            }
            row
        };
        Vec::from_iter(own.into_iter().map(with_names))
    };
    relations.iter().flat_map(of_relation).collect()
}

fn column((Attribute { name, ty, is_nullable, default }, position): (&Attribute, u32)) -> Value {
    let scalar = (!ty.is_array).then_some(ty.scalar);
    let (precision, radix, scale) = match scalar {
        Some(Scalar::Int2 | Scalar::Int4 | Scalar::Int8) => (Some(8 * i32::from(ty.length())), Some(2), Some(0)),
        Some(Scalar::Float4) => (Some(24), Some(2), None),
        Some(Scalar::Float8) => (Some(53), Some(2), None),
        Some(Scalar::Numeric) => (ty.digits().map(|it| it.0), Some(10), ty.digits().map(|it| it.1)),
        _ => (None, None, None),
    };
    let time_digits = match scalar {
        Some(Scalar::Date) => Some(0),
        Some(Scalar::Time | Scalar::Timestamp | Scalar::Timestamptz | Scalar::Interval) => Some(6),
        _ => None,
    };
    json!({
        "column_name": name,
        "ordinal_position": position,
        "column_default": default,
        "is_nullable": yes_or_no(*is_nullable),
        "data_type": if ty.is_array { "ARRAY" } else { ty.info().sql_name },
        "numeric_precision": precision,
        "numeric_precision_radix": radix,
        "numeric_scale": scale,
        "datetime_precision": time_digits,
        "udt_name": format!("{}{}", if ty.is_array { "_" } else { "" }, ty.info().name),
    })
}
