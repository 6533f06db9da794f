//! DataFusion, set up for our SQL.

use std::path::Path;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::prelude::SessionConfig;

use crate::functions::extreme::Extreme;
use crate::functions::{self, costly, frame, tokens};
use crate::memory::QueryMemory;
use crate::{hints, optimizer};

pub struct Sessions {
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
        // Scans choose their own partitions, and a part of a read or a lookup must keep the order of its rows.
        options.optimizer.enable_round_robin_repartition = false;
        // It puts a limit on the sort of each partition, and those share a threshold that drops rows of the others.
        options.optimizer.enable_window_limits = false;
        // It drops groups that a window above still needs, and takes a sort key for the group key of the same name.
        options.optimizer.enable_topk_aggregation = false;
        options.optimizer.enable_distinct_aggregation_soft_limit = false;
        // Those filters find their columns by name. Our scans get their thresholds from `feedback`.
        options.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")?;
        // The two planners disagree on which expressions can be NULL, and nothing here relies on it.
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut builder = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime(DiskManagerMode::Directories(vec![spill_directory.into()]))?)
            .with_default_features()
            .with_optimizer_rules(optimizer::logical_rules())
            .with_physical_optimizer_rules(optimizer::physical_rules());
        builder.window_functions().get_or_insert_default().push(frame::function());
        let functions = functions::all().chain(tokens::functions()).chain([hints::function()]);
        let stock = builder.scalar_functions().take().into_iter().flatten().map(costly::checked);
        *builder.scalar_functions() = Some(stock.chain(functions.map(Arc::new)).collect());
        builder
            .aggregate_functions()
            .get_or_insert_default()
            .extend(["min", "max"].into_iter().filter_map(Extreme::instead_of));
        let mut template = builder.build();
        datafusion_functions_json::register_all(&mut template)?;
        Ok(Self { template, without_spilling: runtime(DiskManagerMode::Disabled)? })
    }

    /// Spill files are not encrypted, so a query that `is_secret` makes none.
    pub fn runtime(&self, memory: Arc<QueryMemory>, is_secret: bool) -> Arc<RuntimeEnv> {
        let shared = if is_secret { &self.without_spilling } else { self.template.runtime_env() };
        Arc::new(RuntimeEnv { memory_pool: memory, ..RuntimeEnv::clone(shared) })
    }
}

/// A plan holds its functions, so it runs without another copy of their registry.
pub fn task_context(state: &SessionState, runtime: Arc<RuntimeEnv>) -> Arc<TaskContext> {
    let (scalar, higher_order, aggregate, window) = Default::default();
    Arc::new(TaskContext::new(
        None,
        String::new(),
        state.config().clone(),
        scalar,
        higher_order,
        aggregate,
        window,
        runtime,
    ))
}
