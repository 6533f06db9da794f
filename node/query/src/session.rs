//! Configures DataFusion: its options, optimizer rules, functions and spilling.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::prelude::SessionConfig;

use crate::exec::memory::QueryMemory;
use crate::functions::extreme::Extreme;
use crate::functions::{self, frame, hinted, limits, tokens};
use crate::optimizer;

pub struct Sessions {
    /// The session that each query clones.
    pub template: SessionState,
    without_spilling: Arc<RuntimeEnv>,
}

fn runtime(spilling: DiskManagerMode) -> Result<Arc<RuntimeEnv>> {
    RuntimeEnvBuilder::new().with_disk_manager_builder(DiskManagerBuilder::default().with_mode(spilling)).build_arc()
}

impl Sessions {
    pub fn new(spill_directory: &Path) -> Result<Self> {
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        // Scans choose their own partition count. Repartitioning would also reorder the rows of bulk reads and lookups.
        options.optimizer.enable_round_robin_repartition = false;
        // `enable_window_limits` puts a limit on each partition's sort. Those sorts share one threshold, so one
        // partition would drop rows that another needs.
        options.optimizer.enable_window_limits = false;
        // Top-K aggregation drops groups that a window above still needs, and mistakes a sort key for a group key of
        // the same name.
        options.optimizer.enable_topk_aggregation = false;
        options.optimizer.enable_distinct_aggregation_soft_limit = false;
        // DataFusion's dynamic filters match columns by name, which is ambiguous. `optimizer::dynamic_filter` replaces
        // them.
        options.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")?;
        // DataFusion's logical and physical planners disagree on nullability, and nothing here relies on it.
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut builder = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime(DiskManagerMode::Directories(vec![spill_directory.into()]))?)
            .with_default_features()
            .with_optimizer_rules(optimizer::repeated_rules())
            .with_physical_optimizer_rules(optimizer::physical_rules());
        builder.window_functions().get_or_insert_default().push(frame::function());
        let functions = functions::all().chain(tokens::functions()).chain([hinted::function()]);
        let stock = builder.scalar_functions().take().into_iter().flatten().map(limits::checked);
        *builder.scalar_functions() = Some(stock.chain(functions.map(Arc::new)).collect());
        builder
            .aggregate_functions()
            .get_or_insert_default()
            .extend(["min", "max"].into_iter().filter_map(Extreme::instead_of));
        let mut template = builder.build();
        datafusion_functions_json::register_all(&mut template)?;
        Ok(Self { template, without_spilling: runtime(DiskManagerMode::Disabled)? })
    }

    /// The runtime for one query. `is_encrypted` means that it reads an encrypted table. Such a query may not spill,
    /// because spill files are not encrypted.
    pub fn runtime(&self, memory: Arc<QueryMemory>, is_encrypted: bool) -> Arc<RuntimeEnv> {
        let shared = if is_encrypted { &self.without_spilling } else { self.template.runtime_env() };
        Arc::new(RuntimeEnv { memory_pool: memory, ..RuntimeEnv::clone(shared) })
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
