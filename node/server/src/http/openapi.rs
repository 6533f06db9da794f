//! Generates the OpenAPI document from the list of operations.

use eddyline_api::Rights;
use eddyline_api::wire::{ErrorReply, Format};
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::Access;
use super::operation::{Operation, SchemaOf};

pub fn document(operations: &[Operation]) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut schemas, mut paths) = (settings.into_generator(), json!({}));
    for operation in operations.iter().filter(|operation| operation.access != Access::Nodes) {
        paths[operation.path][operation.method.as_str().to_ascii_lowercase()] = describe(operation, &mut schemas);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Eddyline", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    })
}

fn describe(operation: &Operation, schemas: &mut SchemaGenerator) -> Value {
    let in_path = operation.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let in_path =
        in_path.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
    let in_query = (operation.parameters.iter()).map(
        |(name, meaning)| json!({"name": name, "in": "query", "description": meaning, "schema": {"type": "string"}}),
    );
    let mut content = |has_rows: bool, schema: Option<SchemaOf>| {
        let rows = Format::ALL.iter().filter(|_| has_rows).map(|format| (format.media_type().to_owned(), json!({})));
        let json = schema.map(|schema| (Format::Json.media_type().to_owned(), json!({"schema": schema(schemas)})));
        rows.chain(json).collect::<Map<_, _>>()
    };
    let mut description = json!({
        "operationId": operation.id,
        "summary": operation.summary,
        "parameters": in_path.chain(in_query).collect::<Vec<_>>(),
        "responses": {
            "200": {"description": "Success.", "content": content(operation.gives_rows, operation.reply)},
            "default": {"description": "An error.", "content": content(false, Some(SchemaGenerator::subschema_for::<ErrorReply>))},
        },
    });
    if operation.takes_rows || operation.request.is_some() {
        let mut bodies = content(operation.takes_rows, operation.request);
        if operation.takes_rows {
            // Plain text is accepted with `format=lines`.
            bodies.insert("text/plain".to_owned(), json!({}));
        }
        description["requestBody"] = json!({"content": bodies});
    }
    match operation.access {
        Access::Users(rights) => description["security"] = json!([{"token": [rights]}]),
        Access::ReadersAndWriters => {
            description["security"] = json!([{"token": [Rights::Read]}, {"token": [Rights::Append]}])
        }
        Access::Anyone | Access::Nodes => {}
    }
    description
}
