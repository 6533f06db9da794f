//! From JSON Schema to the "structural" subset that Kubernetes takes.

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
        // The operator fills in absent objects itself, so that they do not clutter every resource.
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

/// An optional field is simply absent.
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
