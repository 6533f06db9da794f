//! `eddyline apply`: applies Table and Stream manifests without Kubernetes.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use eddyline_api::manifest::{GROUP, StreamResourceSpec, TableResourceSpec, VERSION, default_table_name};
use eddyline_api::{from_json, yaml};
use serde::Deserialize;
use serde_json::Value;

use super::{Connection, read};

#[derive(clap::Args)]
pub struct Flags {
    /// A YAML file, a directory of them, or - for standard input. May be repeated.
    #[arg(short, long = "filename", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    api_version: Option<String>,
    kind: String,
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
}

#[derive(Default)]
struct Resources {
    /// Each item is `(resource name, table name, spec)`. In `streams`, it is `(resource name, stream name, spec)`.
    tables: Vec<(String, String, TableResourceSpec)>,
    streams: Vec<(String, String, StreamResourceSpec)>,
}

/// Parses and validates all files before it changes anything.
pub async fn run(flags: Flags) -> Result<()> {
    let mut resources = Resources::default();
    for path in expand(flags.files)? {
        let text =
            if path.as_os_str() == "-" { std::io::read_to_string(std::io::stdin())?.into() } else { read(&path)? };
        resources.add_file(&text).with_context(|| path.display().to_string())?;
    }
    ensure!(!resources.tables.is_empty() || !resources.streams.is_empty(), "the files hold no Table or Stream");

    let client = flags.connection.impatient()?;
    for (resource, name, spec) in &resources.tables {
        client.put_table(name, &spec.table).await.with_context(|| format!("Table {resource}"))?;
        println!("table {name} applied");
    }
    for (resource, name, spec) in &resources.streams {
        let table = resources.tables.iter().find(|(resource, ..)| *resource == spec.table);
        let table = table.map_or_else(|| default_table_name(&spec.table), |(_, name, _)| name.clone());
        client.put_stream(&table, name, spec.stream_spec()).await.with_context(|| format!("Stream {resource}"))?;
        if spec.finalized {
            client.finalize(&table, name).await.with_context(|| format!("Stream {resource}"))?;
        }
        println!("stream {table}/{name} applied");
    }
    Ok(())
}

fn expand(paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    let (directories, mut files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
    for directory in directories {
        let mut inside = directory.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        inside.retain(|path| {
            path.extension().is_some_and(|extension| ["yaml", "yml", "json"].iter().any(|known| extension == *known))
        });
        inside.sort();
        files.extend(inside);
    }
    Ok(files)
}

impl Resources {
    fn add_file(&mut self, text: &[u8]) -> Result<()> {
        for manifest in yaml::documents::<Option<Manifest>>(text)?.into_iter().flatten() {
            let context = format!("{} {}", manifest.kind, manifest.metadata.name);
            self.add(manifest).context(context)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        Manifest { api_version, kind, metadata: Metadata { name: resource }, spec }: Manifest,
    ) -> Result<()> {
        let (ours, spec) = (format!("{GROUP}/{VERSION}"), spec.to_string());
        match (api_version.as_deref().unwrap_or(&ours), kind.as_str()) {
            (version, "Table") if version == ours => {
                let spec: TableResourceSpec = from_json(spec.as_bytes())?;
                spec.table.validate()?;
                let name = spec.table_name(&resource)?;
                if let Some((other, ..)) = self.tables.iter().find(|(_, other, _)| other.eq_ignore_ascii_case(&name)) {
                    bail!("the Table {other} names the table {name} too");
                }
                self.tables.push((resource, name, spec));
            }
            (version, "Stream") if version == ours => {
                let spec: StreamResourceSpec = from_json(spec.as_bytes())?;
                self.streams.push((resource.clone(), spec.stream_name(&resource)?, spec));
            }
            (version, _) if version.starts_with(GROUP) && kind != "EddylineCluster" => {
                bail!("the kinds are Table and Stream, of {ours}")
            }
            _ => eprintln!("skipping {kind:?} {resource:?}, which is for Kubernetes"),
        }
        Ok(())
    }
}
