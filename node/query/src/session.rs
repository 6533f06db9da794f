//! DataFusion, set up for our SQL.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList, SchemaProvider,
    TableProvider,
};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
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
use crate::nan::UnsignedNan;
use crate::operands::Operands;
use crate::scan::{OpenTable, Provider};

pub struct Sessions {
    template: SessionState,
    without_spilling: Arc<RuntimeEnv>,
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
        options.optimizer.expand_views_at_output = true;
        let mut rules = Analyzer::new().rules;
        rules.insert(0, Arc::new(Operands));
        rules.push(Arc::new(UnsignedNan::default()));
        let mut template = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime(DiskManagerMode::Directories(vec![spill_directory.into()]))?)
            .with_default_features()
            .with_type_planner(Arc::new(Operands))
            .with_analyzer_rules(rules)
            .build();
        datafusion_functions_json::register_all(&mut template)?;
        Ok(Self { template, without_spilling: runtime(DiskManagerMode::Disabled)? })
    }

    /// A session that knows nothing but `tables`, and the context to run its plan in.
    pub fn begin(
        &self,
        tables: &[Arc<OpenTable>],
        memory: Arc<QueryMemory>,
    ) -> Result<(SessionState, Arc<TaskContext>)> {
        // Spill files are not encrypted.
        let is_secret = tables.iter().any(|table| table.layout.is_encrypted());
        let shared = if is_secret { &self.without_spilling } else { self.template.runtime_env() };
        let runtime = RuntimeEnv { memory_pool: memory, ..RuntimeEnv::clone(shared) };

        let names = &self.template.config_options().catalog;
        let (catalog, catalogs) = (MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
        let tables = tables.iter().map(|table| (fold_case(table.name()), table.clone())).collect();
        catalog.register_schema(&names.default_schema, Arc::new(QueryTables(tables)))?;
        catalogs.register_catalog(names.default_catalog.clone(), Arc::new(catalog));
        let mut state = self.template.clone();
        state.register_catalog_list(Arc::new(catalogs));
        state.mark_start_execution();
        // A plan holds its functions, so it runs without another copy of their registry.
        let (scalar, higher_order, aggregate, window) = Default::default();
        let context = TaskContext::new(
            None,
            String::new(),
            state.config().clone(),
            scalar,
            higher_order,
            aggregate,
            window,
            Arc::new(runtime),
        );
        Ok((state, Arc::new(context)))
    }
}

#[derive(Debug)]
struct QueryTables(HashMap<String, Arc<OpenTable>>);

#[async_trait]
impl SchemaProvider for QueryTables {
    fn table_names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        Ok(self.0.get(&fold_case(name)).map(|table| Arc::new(Provider { table: table.clone(), top_n: None }) as _))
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
