//! Converts a type's JSON Schema to a "structural" schema, the restricted form that Kubernetes requires in a
//! CustomResourceDefinition.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

pub fn structural<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    restrict(&mut schema);
    schema
}

fn restrict(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        return *schema = json!({"x-kubernetes-preserve-unknown-fields": true});
    };
    drop_null(keywords);
    if let Some(Value::Array(variants)) = keywords.remove("oneOf") {
        keywords.insert("type".into(), "string".into());
        keywords.insert("enum".into(), variants.iter().map(|variant| variant["const"].clone()).collect());
    }
    if let Some(Value::String(text)) = keywords.get_mut("description") {
        *text = text.replace('\n', " ");
    }
    let is_integer = keywords.get("type") == Some(&json!("integer"));
    keywords.retain(|keyword, value| match keyword.as_str() {
        "$schema" | "title" | "examples" => false,
        "format" => !is_integer,
        // Drop null, object and array defaults. The API server would copy object and array defaults into every
        // resource, which is clutter: the operator applies them anyway when it parses the spec.
        "default" => !(value.is_null() || value.is_object() || value.is_array()),
        "additionalProperties" | "unevaluatedProperties" => *value != json!(false),
        _ => true,
    });
    let is_open = keywords.get("additionalProperties") == Some(&json!(true));
    if is_open || !(keywords.contains_key("type") || keywords.contains_key("x-kubernetes-int-or-string")) {
        keywords.remove("additionalProperties");
        keywords.insert("x-kubernetes-preserve-unknown-fields".into(), true.into());
    }
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(restrict),
            ("items" | "additionalProperties", inner) => restrict(inner),
            _ => {}
        }
    }
}

/// Removes the `null` alternative from the schema of an `Option` field. In a Kubernetes resource, an unset field is
/// left out instead of being null.
fn drop_null(keywords: &mut Map<String, Value>) {
    if let Some(Value::Array(mut variants)) = keywords.remove("anyOf")
        && let Value::Object(inner) = variants.swap_remove(0)
    {
        for (keyword, value) in inner {
            keywords.entry(keyword).or_insert(value);
        }
    }
    if let Some(Value::Array(types)) = keywords.get("type") {
        keywords.insert("type".into(), types[0].clone());
    }
    if let Some(Value::Array(values)) = keywords.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
}
