//! Files that are reloaded while the node runs, and the format of the `--config` file.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use eddyline_api::yaml::from_yaml;
use eddyline_api::{ConfigFile, SettingOverrides, config_revision};
use parking_lot::Mutex;

use crate::canary::Trial;

pub trait Reload: Send + Sync {
    /// Reads the files again, with blocking I/O.
    fn reload(&self);
    /// The error of the last reload, if it failed and the earlier content is still in force.
    fn error(&self) -> Option<String>;
}

/// A value that is parsed from some files. If they become invalid, the last valid value stays in force.
pub struct Reloadable<T> {
    paths: Vec<PathBuf>,
    parse: fn(&[Vec<u8>]) -> Result<T>,
    state: Mutex<State<T>>,
}

struct State<T> {
    contents: Vec<Vec<u8>>,
    value: Arc<T>,
    error: Option<String>,
}

fn read_all(paths: &[PathBuf]) -> Result<Vec<Vec<u8>>> {
    paths.iter().map(|path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))).collect()
}

fn invalid(paths: &[PathBuf]) -> String {
    format!("cannot use {}", paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" and "))
}

impl<T> Reloadable<T> {
    /// Reads and parses the files. `parse` receives their contents in the order of `paths`.
    pub fn load(paths: Vec<PathBuf>, parse: fn(&[Vec<u8>]) -> Result<T>) -> Result<Arc<Self>> {
        let contents = read_all(&paths)?;
        let value = Arc::new(parse(&contents).with_context(|| invalid(&paths))?);
        Ok(Arc::new(Self { paths, parse, state: Mutex::new(State { contents, value, error: None }) }))
    }

    pub fn get(&self) -> Arc<T> {
        self.state.lock().value.clone()
    }
}

impl<T: Send + Sync> Reload for Reloadable<T> {
    fn error(&self) -> Option<String> {
        self.state.lock().error.clone()
    }

    fn reload(&self) {
        let contents = read_all(&self.paths);
        let mut state = self.state.lock();
        let outcome = contents.and_then(|contents| {
            if contents != state.contents {
                state.value = Arc::new((self.parse)(&contents).with_context(|| invalid(&self.paths))?);
                state.contents = contents;
                tracing::info!(files = ?self.paths, "reloaded");
            }
            Ok(())
        });
        let error = outcome.err().map(|error| format!("{error:#}"));
        if error.is_some() && error != state.error {
            tracing::error!(error, "keeping the earlier content in force");
        }
        state.error = error;
    }
}

/// The parsed `--config` file.
pub struct SettingsFile {
    pub settings: SettingOverrides,
    pub trial: Option<Arc<Trial>>,
    pub revision: String,
}

impl SettingsFile {
    /// `contents` holds one file, or none if `--config` was not given.
    pub fn parse(contents: &[Vec<u8>]) -> Result<Self> {
        let text = &contents.concat();
        let file = from_yaml::<Option<ConfigFile>>(text)?.unwrap_or_default();
        let trial = file.canary.map(Trial::new).transpose()?.map(Arc::new);
        Ok(Self { settings: file.settings.unwrap_or_default(), trial, revision: config_revision(text) })
    }
}
