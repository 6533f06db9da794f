//! Configures DataFusion: its options, optimizer rules, functions and spilling.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::prelude::SessionConfig;

use crate::exec::memory::{QueryMemory, track_spawned_tasks};
use crate::functions::{self, frame, hinted, limits, tokens};
use crate::optimizer;

/// The most spill files that a sort merges at once. The limit bounds the sort's memory, since the sort holds a few
/// batches of each file.
const MAX_MERGED_FILES: usize = 12;

/// The directory for spill files, and the limit on their total size for all queries.
#[derive(Debug, Clone)]
pub struct Spill {
    pub directory: PathBuf,
    pub max_bytes: u64,
}

pub struct Sessions {
    /// The session that each query clones.
    pub template: SessionState,
    without_spilling: Arc<RuntimeEnv>,
    spill: Spill,
}

fn runtime(spilling: DiskManagerMode) -> Result<Arc<RuntimeEnv>> {
    let disk = DiskManagerBuilder::default().with_mode(spilling).with_max_spill_merge_fan_in(MAX_MERGED_FILES);
    RuntimeEnvBuilder::new().with_disk_manager_builder(disk).build_arc()
}

impl Sessions {
    pub fn new(spill: Spill) -> Result<Self> {
        track_spawned_tasks();
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        // Scans choose their own partition count, so round-robin repartitioning is not needed. It would also reorder
        // the rows of bulk reads and lookups.
        options.optimizer.enable_round_robin_repartition = false;
        // `enable_window_limits` would push a LIMIT below a window, into the sort of each partition. Those sorts share
        // one top-K threshold, so the threshold from one partition would drop rows that another partition needs.
        options.optimizer.enable_window_limits = false;
        // DataFusion's top-K aggregation gives wrong results in two ways. It drops groups that a window function above
        // it still needs. And it mistakes a sort key for a group key of the same name.
        options.optimizer.enable_topk_aggregation = false;
        options.optimizer.enable_distinct_aggregation_soft_limit = false;
        // DataFusion's dynamic filters match columns by name, which is ambiguous. `optimizer::dynamic_filter` replaces
        // them.
        options.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")?;
        // Skip the check that an aggregate's logical and physical input schemas match. DataFusion's two planners can
        // disagree on whether a column is nullable, and Eddyline does not rely on their answer.
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut builder = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime(DiskManagerMode::Directories(vec![spill.directory.clone()]))?)
            .with_default_features()
            .with_optimizer_rules(optimizer::repeated_rules())
            .with_physical_optimizer_rules(optimizer::physical_rules());
        builder.window_functions().get_or_insert_default().push(frame::function());
        let functions = functions::all().chain(tokens::functions()).chain([hinted::function()]);
        let stock = builder.scalar_functions().take().into_iter().flatten().map(limits::checked);
        *builder.scalar_functions() = Some(stock.chain(functions.map(Arc::new)).collect());
        builder.aggregate_functions().get_or_insert_default().extend(functions::aggregates());
        let mut template = builder.build();
        datafusion_functions_json::register_all(&mut template)?;
        let sessions = Self { template, without_spilling: runtime(DiskManagerMode::Disabled)?, spill };
        sessions.fit_spill_to_disk().map(|()| sessions)
    }

    /// Sets the limit on the total size of spill files. To leave room for appends, the limit is half of the disk space
    /// that would be free without any spill files. It is at most `Spill::max_bytes`. Call this regularly, since the
    /// free space changes.
    pub fn fit_spill_to_disk(&self) -> Result<()> {
        let disk = &self.template.runtime_env().disk_manager;
        let free = rustix::fs::statvfs(&self.spill.directory).map_or(0, |volume| volume.f_bavail * volume.f_frsize);
        disk.set_max_temp_directory_size(self.spill.max_bytes.min((free + disk.used_disk_space()) / 2))
    }

    /// The runtime for one query.
    pub fn runtime(&self, memory: Arc<QueryMemory>) -> Arc<RuntimeEnv> {
        let shared = if memory.may_spill() { self.template.runtime_env() } else { &self.without_spilling };
        Arc::new(RuntimeEnv { memory_pool: memory, ..RuntimeEnv::clone(shared) })
    }
}

/// Fits a query's session to its memory limit, by lowering the number of partitions and the memory that each sort
/// reserves for merging. At least `least_partitions` partitions remain. Also sets the batch size, if `batch_rows` is
/// given.
pub fn fit_to_memory(
    state: &mut SessionState,
    memory: &QueryMemory,
    least_partitions: usize,
    batch_rows: Option<usize>,
) {
    let options = &mut state.config_mut().options_mut().execution;
    options.target_partitions = options.target_partitions.min(memory.partitions()).max(least_partitions);
    let for_merging = (memory.limit() / 4 / options.target_partitions).min(memory.step_bytes() as usize);
    options.sort_spill_reservation_bytes = options.sort_spill_reservation_bytes.min(for_merging);
    if let Some(rows) = batch_rows {
        *state.config_mut() = state.config().clone().with_batch_size(rows);
    }
}

/// The context for running a plan. Its function registries are empty, which saves copying them: a physical plan already
/// holds the functions that it calls.
pub fn task_context(state: &SessionState, runtime: Arc<RuntimeEnv>) -> Arc<TaskContext> {
    let config = state.config().clone();
    Arc::new(TaskContext::new(
        None,
        String::new(),
        config,
        HashMap::new(),
        HashMap::new(),
        HashMap::new(),
        HashMap::new(),
        runtime,
    ))
}

#[cfg(test)]
mod tests {
    use eddyline_memory::{Budget, Limits};

    use super::*;

    #[test]
    fn a_sort_on_64_cores_reserves_a_small_part_of_a_default_pods_memory() {
        let limits = Limits { total: 2 << 30, appends: 512 << 20, queries: 819 << 20, caches: 256 << 20 };
        let memory = QueryMemory::new(Budget::new(limits).track_query().unwrap(), None, true);
        let mut state = SessionStateBuilder::new().with_config(SessionConfig::new().with_target_partitions(64)).build();
        fit_to_memory(&mut state, &memory, 1, None);
        let options = &state.config_options().execution;
        assert!(options.target_partitions > 1);
        assert!((options.target_partitions * options.sort_spill_reservation_bytes) as u64 <= limits.queries / 4);
    }
}
