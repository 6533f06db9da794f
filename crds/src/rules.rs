//! The checks that the API server makes beyond the types: CEL rules, patterns and bounds. They refuse only what a node
//! would refuse too. The API server limits a rule's estimated cost, so lists and names have bounds here.

use eddyline_api::ColumnType;
use serde_json::{Value, json};

const MAX_NAME_LENGTH: usize = 200;
const MAX_SORT_COLUMNS: usize = 32;

fn rule(rule: impl Into<String>, message: impl Into<String>) -> Value {
    json!({"rule": rule.into(), "message": message.into()})
}

pub fn bounds_in_order() -> Value {
    json!([rule("self.minReplicas <= self.maxReplicas", "minReplicas is above maxReplicas")])
}

pub fn more_than_zero() -> Value {
    json!([rule("type(self) == int ? self > 0 : self.matches('[1-9]')", "it must be more than 0")])
}

/// Adds the checks of a Table to the schema of the whole resource.
pub fn check_table(schema: &mut Value) {
    let (same_encryption, renames) = (
        "has(self.spec.encryption) == has(oldSelf.spec.encryption)",
        "self.spec.columns.exists(column, has(column.renamedFrom))",
    );
    // The nodes check that a renamed key is still the same columns.
    let only_renamed =
        |field| fixed(field, &format!(" || has(self.spec.{field}) && has(oldSelf.spec.{field}) && {renames}"));
    schema["x-kubernetes-validations"] = json!([
        fixed("cluster", ""),
        fixed("name", ""),
        only_renamed("primaryKey"),
        only_renamed("versionColumn"),
        once_bound(same_encryption, "whether a table is encrypted never changes"),
    ]);

    let spec = &mut schema["properties"]["spec"];
    let all_sortable = |field| {
        let condition = format!("!has(self.{field}) || self.{field}.all(name, {})", is_sortable("name"));
        rule(condition, format!("{field} must name columns, and none of type json, list or struct"))
    };
    let sortable = |field: &str, path: &str| {
        let condition = format!("!has(self.{field}) || {}", is_sortable(&format!("self.{path}")));
        rule(condition, format!("{path} must name a column, and none of type json, list or struct"))
    };
    spec["x-kubernetes-validations"] = json!([
        all_sortable("clusterBy"),
        all_sortable("primaryKey"),
        sortable("versionColumn", "versionColumn"),
        sortable("retention", "retention.column"),
        rule(
            "has(self.primaryKey) || !has(self.versionColumn) && !has(self.tombstoneRetention)",
            "versionColumn and tombstoneRetention need a primaryKey"
        ),
        rule(
            "!has(self.input) || (self.input.unknownFields == 'keep') == has(self.input.keepIn)",
            "input.unknownFields: keep and input.keepIn go together"
        ),
    ]);

    let name = json!({"minLength": 1, "maxLength": MAX_NAME_LENGTH});
    let whole_hours = "self.endsWith('d') ? self.matches('[1-9]') : self.matches('[1-9]') && duration(self).getMilliseconds() % 3600000 == 0";
    let short = "self.endsWith('d') ? !self.matches('[1-9]') : duration(self) <= duration('10s')";
    for (path, keywords) in [
        ("columns", json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]})),
        ("columns/items/properties/name", name.clone()),
        ("columns/items/properties/type", json!({"pattern": column_type_pattern()})),
        ("clusterBy", json!({"maxItems": MAX_SORT_COLUMNS})),
        ("clusterBy/items", name.clone()),
        ("versionColumn", name.clone()),
        ("retention/properties/column", name),
        (
            "retention/properties/period",
            json!({"x-kubernetes-validations": [rule(whole_hours, "it takes whole hours or days")]}),
        ),
        ("commitDelay", json!({"x-kubernetes-validations": [rule(short, "it is at most 10s")]})),
    ] {
        let field = spec["properties"].pointer_mut(&format!("/{path}")).expect("the spec has this field");
        keywords.as_object().into_iter().flatten().for_each(|(keyword, value)| field[keyword] = value.clone());
    }
}

/// Adds the checks of a Stream to the schema of the whole resource.
pub fn check_stream(schema: &mut Value) {
    let stays_finalized =
        once_bound("self.spec.finalized || !oldSelf.spec.finalized", "a finalized stream cannot be opened again");
    schema["x-kubernetes-validations"] =
        json!([fixed("table", ""), fixed("name", ""), fixed("type", ""), stays_finalized]);
}

/// A rule that holds only once the resource is *bound*: it has created or adopted its table or stream. Until then any
/// mistake can be corrected.
fn once_bound(condition: &str, message: impl Into<String>) -> Value {
    rule(format!("!has(oldSelf.status) || !has(oldSelf.status.table) || {condition}"), message)
}

fn fixed(field: &str, exception: &str) -> Value {
    let (new, old) = (format!("self.spec.{field}"), format!("oldSelf.spec.{field}"));
    let is_same = format!("has({new}) == has({old}) && (!has({new}) || {new} == {old}){exception}");
    once_bound(&is_same, format!("{field} never changes once the resource is bound; make another resource"))
}

/// CEL can ignore only the case of ASCII, so other names are left to the nodes.
fn is_sortable(name: &str) -> String {
    let is_scalar = "it.type != 'json' && !it.type.startsWith('list') && !it.type.startsWith('struct')";
    format!(
        "{name}.matches('[^ -~]') || {name}.lowerAscii() in self.columns.map(it, {is_scalar}, it.name.lowerAscii())"
    )
}

/// Checks each word of a type. Whether its brackets pair up is beyond a regular expression.
fn column_type_pattern() -> String {
    let simple = Vec::from_iter(ColumnType::simple_names()).join("|");
    let (field, decimal) = (r#"([^\s<>,"]+|("[^"]*")+)\s*"#, r"decimal\s*\(\s*0*([1-9]|[12]\d|3[0-8])\s*,\s*\d+\s*\)");
    let leaf = format!(r"(list\s*<\s*|struct\s*<\s*{field})*({simple}|{decimal})[\s>]*");
    format!(r"(?i)^\s*{leaf}(,\s*{field}{leaf})*$")
}
