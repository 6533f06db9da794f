//! Parses a cluster's spec field by field, so that an invalid field holds up only what depends on it.

use eddyline_api::from_json;
use eddyline_crds::Cluster;
use eddyline_crds::cluster::ClusterSpec;
use serde_json::{Map, Value, json};

use crate::reconcile::Fault;

/// The fields that at most one role's pods depend on.
const SELF_CONTAINED: [&str; 9] = [
    "backup",
    "compactionWorkers",
    "queryServers",
    "service",
    "settings",
    "settingsRollout",
    "streamServers",
    "tokens",
    "volume",
];

pub struct Parsed {
    /// Has the default in place of each invalid field.
    pub spec: ClusterSpec,
    /// The name of each invalid field, and what is wrong.
    invalid: Vec<(String, String)>,
}

fn parse(fields: &Value) -> eddyline_api::Result<ClusterSpec> {
    from_json(fields.to_string().as_bytes())
}

impl Parsed {
    pub fn of(cluster: &Cluster) -> Self {
        let (mut valid, mut invalid) = (Map::new(), Vec::new());
        for (name, value) in cluster.spec.as_object().into_iter().flatten() {
            match parse(&json!({name: value})) {
                Ok(_) => drop(valid.insert(name.clone(), value.clone())),
                // The line and the column are of a text that no user sees.
                Err(error) => invalid.push((name.clone(), error.message.split(" at line ").take(1).collect())),
            }
        }
        Self { spec: parse(&valid.into()).unwrap_or_default(), invalid }
    }

    pub fn is_valid(&self, field: &str) -> bool {
        self.invalid.iter().all(|(name, _)| name != field)
    }

    /// Whether a field that shapes all pods is invalid, so that `spec` must not be used to build any.
    pub fn has_unsound_pods(&self) -> bool {
        self.invalid.iter().any(|(name, _)| !SELF_CONTAINED.contains(&name.as_str()))
    }

    /// What is wrong with the first invalid field that is of interest.
    pub fn fault(&self, is_of_interest: impl Fn(&str) -> bool) -> Option<Fault> {
        let (name, message) = self.invalid.iter().find(|(name, _)| is_of_interest(name))?;
        Some(Fault::invalid(format!("{name} keeps its last good value, because of {message}")))
    }
}
