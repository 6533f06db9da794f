//! DataFusion, set up for our SQL.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList, SchemaProvider,
    TableProvider,
};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::Analyzer;
use datafusion::prelude::SessionConfig;
use eddyline_api::fold_case;

use crate::memory::QueryMemory;
use crate::nan::{self, Extreme, UnsignedNan};
use crate::operands::Operands;
use crate::scan::{OpenTable, Provider};
use crate::sql::{SYSTEM_SCHEMA, Spelling, TARGET_SCHEMA};
use crate::{costly, hints, markers, text};

pub struct Sessions {
    pub template: SessionState,
    without_spilling: Arc<RuntimeEnv>,
}

/// What a query sees beside its tables.
#[derive(Default)]
pub struct Scope {
    pub system_tables: Vec<(String, RecordBatch)>,
    /// Whether the tables are also in `TARGET_SCHEMA`, with their hidden columns.
    pub has_target: bool,
    /// What `now()` is, in milliseconds, if not the present.
    pub now: Option<u64>,
}

fn runtime(spilling: DiskManagerMode) -> Result<Arc<RuntimeEnv>> {
    RuntimeEnvBuilder::new().with_disk_manager_builder(DiskManagerBuilder::default().with_mode(spilling)).build_arc()
}

impl Sessions {
    pub fn new(spill_directory: &Path) -> Result<Self> {
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        // Names are respelled before DataFusion sees them.
        options.sql_parser.enable_ident_normalization = false;
        options.sql_parser.default_null_ordering = "nulls_last".into();
        options.sql_parser.map_string_types_to_utf8view = false;
        // It would drop the ORDER BY that carries a subquery's LIMIT BY or WITH TIES.
        options.sql_parser.enable_subquery_sort_elimination = false;
        // Scans choose their own partitions, and a part of a read or a lookup must keep the order of its rows.
        options.optimizer.enable_round_robin_repartition = false;
        // It gives fields of structs names that clash in joins, and scans read whole structs anyway.
        options.optimizer.enable_leaf_expression_pushdown = false;
        // It puts a limit on the sort of each partition, and those share a threshold that drops rows of the others.
        options.optimizer.enable_window_limits = false;
        options.optimizer.expand_views_at_output = true;
        let mut rules = Analyzer::new().rules;
        rules.insert(0, Arc::new(Operands));
        rules.push(Arc::new(UnsignedNan));
        let mut builder = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime(DiskManagerMode::Directories(vec![spill_directory.into()]))?)
            .with_default_features()
            .with_type_planner(Arc::new(Operands))
            .with_analyzer_rules(rules);
        builder.expr_planners().get_or_insert_default().insert(0, Arc::new(hints::DottedPaths));
        let functions = text::functions().into_iter().chain(nan::functions()).chain([hints::function()]);
        let stock = builder.scalar_functions().take().into_iter().flatten().map(costly::checked);
        *builder.scalar_functions() = Some(stock.chain(functions.map(Arc::new)).collect());
        builder
            .aggregate_functions()
            .get_or_insert_default()
            .extend(["min", "max"].into_iter().filter_map(Extreme::instead_of));
        let mut template = builder.build();
        datafusion_functions_json::register_all(&mut template)?;
        markers::register(&mut template)?;
        Ok(Self { template, without_spilling: runtime(DiskManagerMode::Disabled)? })
    }

    /// Spill files are not encrypted, so a query that `is_secret` makes none.
    pub fn runtime(&self, memory: Arc<QueryMemory>, is_secret: bool) -> Arc<RuntimeEnv> {
        let shared = if is_secret { &self.without_spilling } else { self.template.runtime_env() };
        Arc::new(RuntimeEnv { memory_pool: memory, ..RuntimeEnv::clone(shared) })
    }

    /// A copy of `template` that knows nothing but `tables` and `scope`.
    pub fn begin(
        &self,
        template: &SessionState,
        tables: &[Arc<OpenTable>],
        scope: Scope,
        spelling: &mut Spelling,
    ) -> Result<SessionState> {
        let names = &self.template.config_options().catalog;
        let (catalog, catalogs) = (MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
        let providers = |provider: fn(&Arc<OpenTable>) -> Provider| {
            Arc::new(QueryTables(
                tables.iter().map(|table| (fold_case(table.name()), Arc::new(provider(table)) as _)).collect(),
            ))
        };
        catalog.register_schema(&names.default_schema, providers(Provider::new))?;
        if scope.has_target {
            catalog.register_schema(TARGET_SCHEMA, providers(Provider::with_hidden_columns))?;
        }
        let mut system_tables = HashMap::new();
        for (name, rows) in scope.system_tables {
            let rows = RecordBatch::try_new(spelling.add_table(rows.schema_ref()), rows.columns().to_vec())?;
            system_tables.insert(fold_case(&name), Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows]])?) as _);
        }
        if !system_tables.is_empty() {
            catalog.register_schema(&spelling.of(SYSTEM_SCHEMA), Arc::new(QueryTables(system_tables)))?;
        }
        catalogs.register_catalog(names.default_catalog.clone(), Arc::new(catalog));
        let mut state = template.clone();
        state.register_catalog_list(Arc::new(catalogs));
        state.mark_start_execution();
        if let Some(now) = scope.now {
            state.execution_props_mut().query_execution_start_time =
                chrono::DateTime::from_timestamp_millis(now.cast_signed());
        }
        Ok(state)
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

#[derive(Debug)]
struct QueryTables(HashMap<String, Arc<dyn TableProvider>>);

#[async_trait]
impl SchemaProvider for QueryTables {
    fn table_names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        Ok(self.0.get(&fold_case(name)).cloned())
    }

    fn table_exist(&self, name: &str) -> bool {
        self.0.contains_key(&fold_case(name))
    }
}

/// Rewrites every expression of the plan from the leaves up, and keeps the names of its columns.
pub fn rewrite_expressions(
    plan: LogicalPlan,
    rewrite: impl Fn(Expr, &DFSchema) -> Transformed<Expr>,
) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| {
        let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
        plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr.transform_up(|expr| Ok(rewrite(expr, &schema)))?.update_data(|expr| name.restore(expr)))
        })
    });
    Ok(rewritten?.data)
}
