//! Generates the CustomResourceDefinitions of EddylineCluster, Table and Stream.

use eddyline_api::manifest::{GROUP, StreamResourceSpec, TableResourceSpec, VERSION};
use serde_json::{Value, json};

use crate::cluster::ClusterSpec;
use crate::schema::structural;
use crate::{Kind, Status, rules};

/// A column in the output of `kubectl get`, as `(title, type, JSON path of the value, shown only with -o wide)`.
type Column = (&'static str, &'static str, &'static str, bool);

pub fn definitions() -> [Value; 3] {
    [cluster(), table(), stream()]
}

fn cluster() -> Value {
    let mut schema = schema::<ClusterSpec>();
    schema["properties"]["spec"]["default"] = json!({});
    schema["x-kubernetes-validations"] = json!([{
        "rule": "self.metadata.name.size() <= 40 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
        "message": "the name must suit a Service: at most 40 lower-case letters, digits and '-', with a letter first",
    }]);
    let columns = [
        ("Servers", "integer", ".status.streamServers.ready", false),
        ("Workers", "integer", ".status.compactionWorkers.ready", false),
        ("Query Servers", "integer", ".status.queryServers.ready", true),
        ("Canary", "string", ".status.settings.canary.phase", true),
        ("Backed Up", "date", ".status.backup.lastSuccessfulTime", true),
        ("Settings", "string", ".status.settings.revision", true),
        ("URL", "string", ".status.url", false),
    ];
    definition::<ClusterSpec>("edc", schema, &columns)
}

fn table() -> Value {
    let mut schema = schema::<TableResourceSpec>();
    rules::check_table(&mut schema);
    let columns = [
        ("Cluster", "string", ".spec.cluster", false),
        ("Table", "string", ".status.table", false),
        ("Rows", "integer", ".status.rows", false),
        ("Bytes", "integer", ".status.rosBytes", false),
        ("Backlog", "integer", ".status.wosBytes", false),
        ("Files", "integer", ".status.rosFiles", true),
    ];
    definition::<TableResourceSpec>("edt", schema, &columns)
}

fn stream() -> Value {
    let mut schema = schema::<StreamResourceSpec>();
    rules::check_stream(&mut schema);
    let columns = [
        ("Table", "string", ".spec.table", false),
        ("Type", "string", ".spec.type", false),
        ("State", "string", ".status.state", false),
        ("Next Offset", "integer", ".status.nextOffset", false),
        ("Server", "string", ".status.server", true),
        ("URL", "string", ".status.url", true),
    ];
    definition::<StreamResourceSpec>("eds", schema, &columns)
}

fn schema<K: Kind>() -> Value {
    let spec = structural::<K>();
    json!({
        "description": spec["description"],
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec, "status": structural::<Status<K::Details>>()},
    })
}

fn definition<K: Kind>(short_name: &str, schema: Value, own_columns: &[Column]) -> Value {
    let first: [Column; 2] = [
        ("Ready", "string", ".status.conditions[?(@.type=='Ready')].status", false),
        ("Reason", "string", ".status.conditions[?(@.type=='Ready')].reason", false),
    ];
    let columns = first.iter().chain(own_columns).chain(&[("Age", "date", ".metadata.creationTimestamp", false)]);
    let columns = columns.map(|(name, kind, path, is_wide)| json!({"name": name, "type": kind, "jsonPath": path, "priority": u8::from(*is_wide)}));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{GROUP}", K::PLURAL)},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": K::KIND, "plural": K::PLURAL, "singular": K::KIND.to_lowercase(), "shortNames": [short_name], "categories": ["eddyline"]},
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns.collect::<Vec<_>>(),
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}
