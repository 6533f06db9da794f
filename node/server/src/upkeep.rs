//! What a node does without being asked.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, ErrorCode, Result};
use eddyline_compaction::Lane;
use eddyline_storage::marker;
use tokio::task::JoinSet;

use crate::commands::serve::Role;
use crate::metrics::METRICS;
use crate::node::Node;

const SECOND: Duration = Duration::from_secs(1);
const COMPACTION_POLL: Duration = Duration::from_millis(200);

/// A task ends only with the reason why the node must stop.
pub fn start(node: &Arc<Node>) -> JoinSet<anyhow::Error> {
    let mut tasks = JoinSet::new();
    let (beat, role) = (node.membership.beat_interval(), node.flags.role);
    tasks.spawn(repeat("send a heartbeat", beat, node.clone(), |node| async move {
        node.membership.beat().await.map(|()| false)
    }));
    tasks.spawn(repeat(
        "sweep",
        beat / 2,
        node.clone(),
        |node| async move { node.streams.sweep().await.map(|()| false) },
    ));
    tasks.spawn(repeat("reload files", SECOND, node.clone(), reload));
    tasks.spawn(repeat("measure the backlog", SECOND, node.clone(), measure_backlog));
    // In any role, since workers may be scaled to zero.
    tasks.spawn(repeat("collect garbage", SECOND, node.clone(), |node| async move {
        Ok(node.membership.is_senior() && node.optimizer.collect_garbage(node.flags.garbage_grace).await?)
    }));
    tasks.spawn(repeat("look for due work", 10 * SECOND, node.clone(), |node| async move {
        node.optimizer.report_due_work().await.map(|()| false)
    }));
    for lane in Lane::ALL.into_iter().filter(|_| role != Role::StreamServer) {
        for _ in 0..node.optimizer.width(lane) {
            tasks.spawn(repeat("compact", COMPACTION_POLL, node.clone(), move |node| async move {
                Ok(!node.stopping.is_cancelled() && node.optimizer.step(lane).await?)
            }));
        }
    }
    tasks.spawn(keep_marker(node.clone()));
    tasks
}

/// Runs `step` again at once while it returns true, and otherwise after `pause`.
async fn repeat<F>(what: &str, pause: Duration, node: Arc<Node>, step: impl Fn(Arc<Node>) -> F) -> anyhow::Error
where
    F: Future<Output = Result<bool>>,
{
    let mut last_error: Option<Error> = None;
    loop {
        let outcome = step(node.clone()).await;
        if let Err(error) = &outcome
            && last_error.as_ref().is_none_or(|last| last.code != error.code)
        {
            tracing::warn!(%error, "cannot {what}");
        }
        if outcome != Ok(true) {
            tokio::time::sleep(pause).await;
        }
        last_error = outcome.err();
    }
}

async fn reload(node: Arc<Node>) -> Result<bool> {
    let reload = move || {
        node.config.reload();
        if let Some(tokens) = &node.tokens {
            tokens.reload();
        }
        if let Some(tls) = &node.tls {
            tls.reload();
        }
        let errors = [
            node.config.error(),
            node.tokens.as_ref().and_then(|tokens| tokens.error()),
            node.tls.as_ref().and_then(|tls| tls.error()),
        ];
        METRICS.invalid_files.set(errors.iter().flatten().count() as i64);
        false
    };
    Ok(tokio::task::spawn_blocking(reload).await?)
}

async fn measure_backlog(node: Arc<Node>) -> Result<bool> {
    let (bytes, age) = node.catalog.total_backlog().await?;
    METRICS.backlog_bytes.set(bytes.cast_signed());
    METRICS.backlog_age_seconds.set(age.as_secs_f64());
    Ok(false)
}

/// Keeps the store's marker up with the catalog, and ends if the catalog is swapped or rolled back.
async fn keep_marker(node: Arc<Node>) -> anyhow::Error {
    let mut highest_id = 0;
    loop {
        if let Ok(identity) = node.catalog.identity().await {
            if identity.last_id < highest_id || identity.node_secret != node.secret {
                return anyhow::anyhow!("the catalog was rolled back or replaced while this node ran");
            }
            highest_id = identity.last_id;
            if identity.marked_id != identity.last_id && node.membership.is_senior() {
                match marker::advance(&node.storage.store, &node.catalog).await {
                    Err(refusal) if refusal.code == ErrorCode::InvalidRequest => return refusal.into(),
                    Err(error) => tracing::warn!(%error, "cannot update the store's marker"),
                    Ok(()) => {}
                }
            }
        }
        tokio::time::sleep(SECOND).await;
    }
}
