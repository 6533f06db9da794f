//! Reading the hinted paths of JSON columns from columns of their own.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue, exec_err, plan_datafusion_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, LogicalPlan, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TableScan, TableScanBuilder, Volatility, binary_expr, lit,
};
use eddyline_api::ColumnType;
use eddyline_storage::{arrow_field, hints};

use crate::failure::external;
use crate::functions::cast::CAST;
use crate::functions::json;
use crate::scan::{OpenTable, Provider};

const SETTING: &str = "allow_experimental_json_lazy_type_hints";
/// Takes JSON, a path and the name of a type.
const FUNCTION: &str = "_eddyline_json_path";

pub fn function() -> ScalarUDF {
    JsonPath(Signature::any(3, Volatility::Immutable)).into()
}

/// The documents and the keys of `doc -> 'a' -> 'b'`, if a hint's path would lead to the same value.
pub fn object_path(expr: &Expr) -> Option<(&Expr, Vec<&str>)> {
    let [inner, key] = json::GET.arguments(expr)? else { return None };
    let is_plain = |key: &&str| !key.contains('.') && key.parse::<usize>().is_err();
    let key = text_of(key.as_literal()?).filter(is_plain)?;
    let (documents, keys) = object_path(inner).unwrap_or((inner, Vec::new()));
    Some((documents, [keys, vec![key]].concat()))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct JsonPath(Signature);

fn text_of(literal: &ScalarValue) -> Option<&str> {
    literal.try_as_str().flatten()
}

fn type_of(name: Option<&ScalarValue>) -> Result<ColumnType> {
    name.and_then(text_of)
        .and_then(|name| name.parse().ok())
        .ok_or_else(|| plan_datafusion_err!("{FUNCTION} needs a type"))
}

impl ScalarUDFImpl for JsonPath {
    fn name(&self) -> &str {
        FUNCTION
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        exec_err!("{FUNCTION} takes its type from a literal")
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        Ok(Arc::new(arrow_field(FUNCTION, &type_of(call.scalar_arguments.get(2).copied().flatten())?, true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [documents, ColumnarValue::Scalar(path), ColumnarValue::Scalar(name)] = &call.args[..] else {
            return exec_err!("{FUNCTION} takes literals");
        };
        let documents = cast(&documents.to_array(call.number_rows)?, &DataType::Utf8)?;
        hints::extract(&documents, text_of(path).unwrap_or_default(), &type_of(Some(name))?)
            .map(ColumnarValue::Array)
            .map_err(external)
    }
}

/// The hinted paths of one scan's table, by the name of their column and their path.
pub struct Hinted<'a> {
    table: &'a OpenTable,
    columns: HashMap<(&'a str, &'a str), usize>,
}

impl<'a> Hinted<'a> {
    /// `None` if the table has no hints, or they are not to be used.
    pub fn of(table: &'a OpenTable) -> Option<Self> {
        let hints = table
            .layout
            .hints()
            .map(|(column, source, hint)| ((table.schema.field(source).name().as_str(), hint.path.as_str()), column));
        let columns: HashMap<_, _> = hints.filter(|_| table.settings.allow_experimental_json_lazy_type_hints).collect();
        (!columns.is_empty()).then_some(Self { table, columns })
    }

    /// Replaces each call that gives just what a hinted path's column holds by that column.
    pub fn substitute(&self, expr: Expr) -> Result<Transformed<Expr>> {
        expr.transform_down(|expr| Ok(self.column_for(&expr, false).map_or(Transformed::no(expr), Transformed::yes)))
    }

    /// In a filter, NULL and false are alike. So `->>` can be compared through a string hint, with a text that no
    /// other kind of value is written as.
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

    /// For `(doc -> 'a')::bigint > 7`, a condition on the hint's column that it implies. The cast itself must still be
    /// tested where the hint has no value, since it also takes fractions.
    fn implied_by(&self, condition: &Expr) -> Option<Expr> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
        let ([exact, _], true) = (CAST.arguments(left)?, op.negate().is_some()) else { return None };
        let ([digits, _], bound) = (CAST.arguments(exact)?, right.as_literal()?) else { return None };
        let ([value], Ok(bound)) = (json::NUMBER.arguments(digits)?, i64::try_from(bound.clone())) else { return None };
        let (documents, keys) = object_path(value)?;
        // A hint may round a number that a float cannot hold.
        let is_exact = bound.unsigned_abs() < 1 << f64::MANTISSA_DIGITS;
        let is_null_safe = matches!(op, Operator::IsDistinctFrom | Operator::IsNotDistinctFrom);
        let column =
            (is_exact && !is_null_safe).then(|| self.column(documents, &keys.join("."), &ColumnType::Int64))??;
        Some(binary_expr(column.clone(), *op, lit(bound)).or(column.is_null()))
    }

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
            self.table.notes.add_once(SETTING, "used", format!("{}.{path}", source.name));
            Expr::Column(Column::new(source.relation.clone(), column.field.name()))
        })
    }
}

/// Makes scans, and the steps right above them, read hinted paths from their columns.
pub fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|step| match &step {
        LogicalPlan::TableScan(scan) => {
            rewrite_filters(scan).map(|scan| scan.map_or(Transformed::no(step), Transformed::yes))
        }
        LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) => rewrite_above_scan(step),
        _ => Ok(Transformed::no(step)),
    });
    Ok(rewritten?.data)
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
            provider.table.notes.add_once(SETTING, "disabled", String::new());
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

/// The scan then returns just the columns that the step still names.
fn rewrite_above_scan(step: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::TableScan(scan) = step.inputs()[0].clone() else { return Ok(Transformed::no(step)) };
    let Some(provider) = Provider::of(&scan) else { return Ok(Transformed::no(step)) };
    let Some(hinted) = Hinted::of(&provider.table) else { return Ok(Transformed::no(step)) };
    let names = NamePreserver::new(&step);
    let step = step.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(hinted.substitute(expr)?.update_data(|expr| name.restore(expr)))
    })?;
    if !step.transformed {
        return Ok(step);
    }
    let exprs = step.data.expressions();
    let columns = exprs.iter().flat_map(Expr::column_refs).map(|column| provider.table.schema.index_of(&column.name));
    let input = rebuilt(
        &scan,
        &provider,
        columns.collect::<Result<BTreeSet<_>, _>>()?.into_iter().collect(),
        scan.filters.clone(),
    )?;
    step.data.map_children(|_| Ok(Transformed::yes(input.clone())))
}
