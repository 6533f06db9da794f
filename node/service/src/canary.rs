//! Gives a random share of the queries the canary's settings, and records how each arm fares.

use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use eddyline_api::Canary;
use eddyline_api::canary::{Arms, CanaryReply, Sample};
use eddyline_api::{Error, ErrorCode, Result, SettingOverrides, config_revision};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{Caller, Service};

const MAX_SHAPES: usize = 1_000;

/// A canary, and its figures so far. They last as long as the config file does.
pub struct Trial {
    canary: Canary,
    figures: Mutex<CanaryReply>,
}

/// One query of a trial, which is recorded when this is dropped. So a query whose client gives up counts too, with the
/// time that the client waited.
pub struct Participant {
    trial: Arc<Trial>,
    is_canary: bool,
    shape: String,
    started: Instant,
    has_failed: bool,
}

impl Trial {
    pub fn new(canary: Canary) -> anyhow::Result<Self> {
        ensure!(canary.percent <= 100, "canary.percent is at most 100");
        Ok(Self { canary, figures: Mutex::default() })
    }

    /// Draws an arm for the query. If that is the canary, replaces `settings`.
    pub fn enrol(self: Arc<Self>, sql: &str, settings: &mut SettingOverrides) -> Participant {
        let is_canary = Uuid::new_v4().as_fields().0 % 100 < self.canary.percent.into();
        if is_canary {
            settings.clone_from(&self.canary.settings);
        }
        let shape = config_revision(eddyline_query::shape(sql).as_bytes());
        Participant { trial: self, is_canary, shape, started: Instant::now(), has_failed: false }
    }
}

impl Participant {
    pub fn end(mut self, error: Option<&Error>) {
        self.has_failed = error.is_some_and(|error| error.code != ErrorCode::QueryKilled);
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        let mut arms = Arms::default();
        let arm = if self.is_canary { &mut arms.canary } else { &mut arms.stable };
        *arm = if self.has_failed { Sample::FAILURE } else { Sample::of(self.started.elapsed()) };
        let mut figures = self.trial.figures.lock();
        figures.total += arms;
        if figures.shapes.len() < MAX_SHAPES || figures.shapes.contains_key(&self.shape) {
            *figures.shapes.entry(std::mem::take(&mut self.shape)).or_default() += arms;
        }
    }
}

impl Service {
    /// The figures of this node. They are empty if its config file has no canary.
    pub fn canary(&self, caller: &Caller) -> Result<CanaryReply> {
        caller.check_is_admin_of_all()?;
        let file = self.settings.get();
        let figures = file.trial.as_ref().map(|trial| trial.figures.lock().clone());
        Ok(CanaryReply { revision: file.revision.clone(), ..figures.unwrap_or_default() })
    }
}
