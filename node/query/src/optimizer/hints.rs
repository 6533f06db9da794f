//! Reads hinted JSON paths from their own columns, instead of parsing the documents.
//!
//! A *hint* declares the type of a path in a JSON column. Files store that path's values in a hidden *hint column*.
//!
//! ```text
//! SELECT extra.user.id FROM logs WHERE extra.region = 'eu'
//!
//! Before                                                 After
//! Projection json_path(extra, 'user.id')                 Projection hint:user.id
//!   Scan [extra], json_path(extra, 'region') = 'eu'        Scan [hint:user.id], hint:region = 'eu'
//! ```

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    BinaryExpr, Expr, LogicalPlan, Operator, TableScan, TableScanBuilder, binary_expr, lit,
};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};
use eddyline_api::ColumnType;

use crate::exec::provider::Provider;
use crate::exec::table::OpenTable;
use crate::functions::cast::CAST;
use crate::functions::hinted::{FUNCTION, object_path, text_of};
use crate::functions::json;

const SETTING: &str = "allow_experimental_json_lazy_type_hints";

/// Rewrites expressions to use one table's hint columns.
pub struct Hinted<'a> {
    table: &'a OpenTable,
    /// Maps `(JSON column name, path)` to the hint column's position in `file_columns`.
    columns: HashMap<(&'a str, &'a str), usize>,
}

impl<'a> Hinted<'a> {
    /// Returns `None` if the table has no hints, or `allow_experimental_json_lazy_type_hints` is off.
    pub fn of(table: &'a OpenTable) -> Option<Self> {
        let hints = table
            .layout
            .hints()
            .map(|(column, source, hint)| ((table.schema.field(source).name().as_str(), hint.path.as_str()), column));
        let columns: HashMap<_, _> = hints.filter(|_| table.settings.allow_experimental_json_lazy_type_hints).collect();
        (!columns.is_empty()).then_some(Self { table, columns })
    }

    /// Replaces each function call that computes exactly a hint column's value with that column.
    pub fn substitute(&self, expr: Expr) -> Result<Transformed<Expr>> {
        expr.transform_down(|expr| Ok(self.column_for(&expr, false).map_or(Transformed::no(expr), Transformed::yes)))
    }

    /// Like `substitute`, but also rewrites `doc ->> 'a' = 'text'` to use a string hint.
    ///
    /// `->>` and the hint column differ only where the JSON value is not a string. There, `->>` gives text such as `7`
    /// or `true`, while the hint column is NULL. Neither equals an ordinary word like `'text'`, so the filter drops the
    /// row either way. A comparison with a literal like `'7'` or `'true'` could change its result, so it is not
    /// rewritten.
    fn substitute_in_filter(&self, condition: Expr) -> Result<Transformed<Expr>> {
        if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = &condition
            && let Some(text) = right.as_literal().and_then(text_of)
            && text.starts_with(char::is_alphabetic)
            && !["true", "false", "null", "NaN", "Infinity"].contains(&text)
            && let Some(column) = self.column_for(&left.clone().unalias_nested().data, true)
        {
            return Ok(Transformed::yes(column.eq(Expr::clone(right))));
        }
        self.substitute(condition)
    }

    /// Derives an extra condition on a hint column from a comparison that casts the hinted path. For example,
    /// `(doc -> 'a')::bigint > 7` gives `hint > 7 OR hint IS NULL`.
    ///
    /// The caller must keep the original condition too. The cast accepts a fraction such as 8.5, for which the hint
    /// column is NULL, so only the original can decide such a row.
    fn implied_by(&self, condition: &Expr) -> Option<Expr> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
        let ([exact, _], true) = (CAST.arguments(left)?, op.negate().is_some()) else { return None };
        let ([digits, _], bound) = (CAST.arguments(exact)?, right.as_literal()?) else { return None };
        let ([value], Ok(bound)) = (json::NUMBER.arguments(digits)?, i64::try_from(bound.clone())) else { return None };
        let (documents, keys) = object_path(value)?;
        // From 2^53 up, floats lose precision and the hint column may hold rounded values. So derive a condition only
        // if the magnitude of `bound` is below 2^53.
        let is_exact = bound.unsigned_abs() < 1 << f64::MANTISSA_DIGITS;
        let is_null_safe = matches!(op, Operator::IsDistinctFrom | Operator::IsNotDistinctFrom);
        let column =
            (is_exact && !is_null_safe).then(|| self.column(documents, &keys.join("."), &ColumnType::Int64))??;
        Some(binary_expr(column.clone(), *op, lit(bound)).or(column.is_null()))
    }

    /// The hint column that can replace `expr`, if any. With `takes_any_text`, a string hint also matches `->>`.
    fn column_for(&self, expr: &Expr, takes_any_text: bool) -> Option<Expr> {
        let Expr::ScalarFunction(call) = expr else { return None };
        let (documents, keys) = match json::TEXT.arguments(expr) {
            Some([value]) => object_path(value)?,
            _ => {
                let (documents, keys) = call.args.split_first()?;
                (documents, keys.iter().map(|key| text_of(key.as_literal()?)).collect::<Option<_>>()?)
            }
        };
        let (path, wanted) = match (call.name(), &keys[..]) {
            (FUNCTION, [path, name]) => (path.to_string(), name.parse().ok()?),
            _ if keys.iter().any(|key| key.contains('.')) => return None,
            ("json_get_int", _) => (keys.join("."), ColumnType::Int64),
            ("json_get_float", _) => (keys.join("."), ColumnType::Float64),
            ("json_get_bool", _) => (keys.join("."), ColumnType::Bool),
            ("json_get_str", _) => (keys.join("."), ColumnType::String),
            ("json_as_text" | "json_text", _) if takes_any_text => (keys.join("."), ColumnType::String),
            _ => return None,
        };
        self.column(documents, &path, &wanted)
    }

    fn column(&self, documents: &Expr, path: &str, wanted: &ColumnType) -> Option<Expr> {
        let source = documents.try_as_col()?;
        let column = &self.table.layout.file_columns[*self.columns.get(&(source.name.as_str(), path))?];
        (column.column_type == *wanted).then(|| {
            self.table.annotations.add_once(SETTING, "used", format!("{}.{path}", source.name));
            Expr::Column(Column::new(source.relation.clone(), column.field.name()))
        })
    }
}

/// The rule that substitutes hint columns in a scan's filters, and in a projection or aggregate directly above a scan.
#[derive(Debug)]
pub struct HintedColumns;

impl OptimizerRule for HintedColumns {
    fn name(&self) -> &str {
        "hinted_columns"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        plan.transform_up_with_subqueries(|node| match &node {
            LogicalPlan::TableScan(scan) => {
                rewrite_filters(scan).map(|scan| scan.map_or(Transformed::no(node), Transformed::yes))
            }
            LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) => rewrite_above_scan(node),
            _ => Ok(Transformed::no(node)),
        })
    }
}

fn rebuilt(scan: &TableScan, provider: &Provider, columns: Vec<usize>, filters: Vec<Expr>) -> Result<LogicalPlan> {
    let source = provider_as_source(Arc::new(Provider::with_hidden_columns(&provider.table)));
    let scan = TableScanBuilder::new(scan.table_name.clone(), source).with_fetch(scan.fetch);
    scan.with_projection(Some(columns)).with_filters(filters).build().map(LogicalPlan::TableScan)
}

fn rewrite_filters(scan: &TableScan) -> Result<Option<LogicalPlan>> {
    let Some(provider) = Provider::of(scan) else { return Ok(None) };
    let Some(hinted) = Hinted::of(&provider.table) else {
        if provider.table.layout.hints().next().is_some() {
            provider.table.annotations.add_once(SETTING, "disabled", String::new());
        }
        return Ok(None);
    };
    let mut filters = Vec::new();
    for filter in &scan.filters {
        filters.extend(hinted.implied_by(filter));
        filters.push(hinted.substitute_in_filter(filter.clone())?.data);
    }
    (filters != scan.filters).then(|| rebuilt(scan, &provider, Provider::columns_of(scan), filters)).transpose()
}

/// Substitutes hint columns in a projection or aggregate, then makes the scan below return only the columns that are
/// still used.
fn rewrite_above_scan(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::TableScan(scan) = node.inputs()[0].clone() else { return Ok(Transformed::no(node)) };
    let Some(provider) = Provider::of(&scan) else { return Ok(Transformed::no(node)) };
    let Some(hinted) = Hinted::of(&provider.table) else { return Ok(Transformed::no(node)) };
    let names = NamePreserver::new(&node);
    let node = node.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(hinted.substitute(expr)?.update_data(|expr| name.restore(expr)))
    })?;
    if !node.transformed {
        return Ok(node);
    }
    let exprs = node.data.expressions();
    let columns = exprs.iter().flat_map(Expr::column_refs).map(|column| provider.table.schema.index_of(&column.name));
    let input = rebuilt(
        &scan,
        &provider,
        columns.collect::<Result<BTreeSet<_>, _>>()?.into_iter().collect(),
        scan.filters.clone(),
    )?;
    node.data.map_children(|_| Ok(Transformed::yes(input.clone())))
}
