//! Lowers a [`Relation`] to a DataFusion logical plan, and prunes unused columns on the way.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::common::{Column, JoinConstraint, NullEquality, NullHandling, UnnestOptions};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Expr, Filter, GroupingSet, Join, LogicalPlan, LogicalPlanBuilder, Projection, RecursiveQuery, Sort, SortExpr,
    TableScanBuilder, Union, Window, lit,
};

use super::{Aggregate, Definition, Operator, Relation, distinct, scanned_column, unchanged};
use crate::exec::materialize::MaterializedCte;
use crate::functions::can_fail;

type Needed = HashSet<Column>;

impl Relation {
    pub fn into_plan(self) -> Result<LogicalPlan> {
        self.check_size()?;
        Lowering::default().whole(self)
    }
}

#[derive(Default)]
struct Lowering {
    /// For each recursive query, by name: the schema of its work table, which holds the previous iteration's rows.
    work_tables: HashMap<Column, SchemaRef>,
}

fn aliased((column, expr): Definition) -> Expr {
    if expr.try_as_col() == Some(&column) { expr } else { expr.alias_qualified(column.relation, column.name) }
}

fn project(input: LogicalPlan, definitions: impl IntoIterator<Item = Definition>) -> Result<LogicalPlan> {
    let exprs: Vec<_> = definitions.into_iter().map(aliased).collect();
    if exprs.iter().map(Expr::try_as_col).eq(input.schema().columns().iter().map(Some)) {
        return Ok(input);
    }
    Projection::try_new(exprs, Arc::new(input)).map(LogicalPlan::Projection)
}

fn limit(input: LogicalPlan, skip: usize, fetch: Option<usize>) -> Result<LogicalPlan> {
    LogicalPlanBuilder::from(input).limit(skip, fetch)?.build()
}

/// Adds a limit that drops no rows, to keep DataFusion from pushing a filter down into `input`. A limit is the only
/// plan node that stops a predicate without columns, such as `WHERE false`.
///
/// Pushing such a predicate down can be wrong. Below an aggregate, `WHERE false` would not remove the row that the
/// aggregate gives for empty input. Below a `MaterializedCte`, it would remove the rows for the CTE's other readers
/// too.
fn filter_barrier(input: LogicalPlan) -> Result<LogicalPlan> {
    limit(input, 0, Some(i64::MAX as usize))
}

/// Builds a filter. Unless `input` is a scan, a volatile condition such as `random() < 0.5` gets a [`filter_barrier`]
/// below it. DataFusion would otherwise push it below a join or an aggregate, where it would sample different rows.
fn lower_filter(condition: Expr, input: LogicalPlan) -> Result<LogicalPlan> {
    let filter = |input, condition| Filter::try_new(condition, Arc::new(input)).map(LogicalPlan::Filter);
    if !condition.is_volatile() || matches!(input, LogicalPlan::TableScan(_)) {
        return filter(input, condition);
    }
    // The non-volatile conjuncts go below the barrier, so that DataFusion can still push them down. The exception is a
    // conjunct that can fail and follows a volatile conjunct. It stays above the barrier, because the volatile conjunct
    // may remove the rows on which it would fail.
    let mut later = split_conjunction_owned(condition);
    let first_volatile = later.iter().position(Expr::is_volatile).unwrap_or_default();
    let mut first: Vec<_> = later.drain(..first_volatile).collect();
    first.extend(later.extract_if(.., |part| !part.is_volatile() && !can_fail(part)));
    let input = conjunction(first).into_iter().try_fold(input, filter)?;
    conjunction(later).into_iter().try_fold(filter_barrier(input)?, filter)
}

/// Removes the sort keys that cannot affect the order: constants and duplicates.
pub fn effective_sort_keys(keys: Vec<SortExpr>) -> Vec<SortExpr> {
    let mut seen = HashSet::new();
    keys.into_iter().filter(|key| key.expr.as_literal().is_none() && seen.insert(key.expr.clone())).collect()
}

impl Lowering {
    /// Lowers `relation` to a plan with exactly its columns, in order.
    fn whole(&mut self, relation: Relation) -> Result<LogicalPlan> {
        let columns = relation.columns();
        project(self.lower(relation, &columns.iter().cloned().collect())?, columns.iter().map(unchanged))
    }

    /// Lowers a relation to a plan that keeps at least its `needed` columns. `needed` may also list other relations'
    /// columns.
    fn lower(&mut self, Relation { mut operator, mut inputs }: Relation, needed: &Needed) -> Result<LogicalPlan> {
        if let Operator::Project(definitions) | Operator::Extend(definitions) | Operator::Window(definitions) =
            &mut operator
        {
            definitions.retain(|(column, _)| needed.contains(column));
        }
        let mut below = match &operator {
            Operator::Project(_) => Needed::new(),
            Operator::Aggregate(aggregate) => aggregate.keys.iter().cloned().collect(),
            Operator::Unnest(lists) => needed.iter().chain(lists).cloned().collect(),
            _ => needed.clone(),
        };
        below.extend(operator.exprs().into_iter().flat_map(Expr::column_refs).cloned());
        let mut input = |lowering: &mut Self| lowering.lower(inputs.remove(0), &below);
        Ok(match operator {
            Operator::Scan { name, source } => {
                let schema = source.schema();
                let is_needed =
                    |position: &usize| needed.contains(&scanned_column(&name, schema.field(*position).name()));
                let columns = (0..schema.fields().len()).filter(is_needed).collect();
                let scan = TableScanBuilder::new(datafusion::common::TableReference::bare(name), source);
                LogicalPlan::TableScan(scan.with_projection(Some(columns)).build()?)
            }
            Operator::OneRow => LogicalPlanBuilder::empty(true).build()?,
            Operator::Project(definitions) => project(input(self)?, definitions)?,
            Operator::Extend(definitions) if definitions.is_empty() => input(self)?,
            Operator::Extend(definitions) => {
                let input = input(self)?;
                let kept = input.schema().columns().into_iter().filter(|column| needed.contains(column));
                project(input, kept.map(|column| unchanged(&column)).chain(definitions))?
            }
            Operator::Filter(condition) => lower_filter(condition, input(self)?)?,
            Operator::Join(kind, condition) => {
                let (left, right) = (Arc::new(input(self)?), Arc::new(input(self)?));
                let (filter, nulls) =
                    (Some(condition).filter(|condition| *condition != lit(true)), NullEquality::NullEqualsNothing);
                LogicalPlan::Join(Join::try_new(
                    left,
                    right,
                    Vec::new(),
                    filter,
                    kind,
                    JoinConstraint::On,
                    nulls,
                    false,
                )?)
            }
            Operator::Aggregate(aggregate) => lower_aggregate(aggregate, input(self)?)?,
            Operator::Window(calls) => lower_windows(calls, input(self)?)?,
            Operator::Order { keys, skip, fetch } => {
                let (mut plan, expr) = (input(self)?, effective_sort_keys(keys));
                if !expr.is_empty() {
                    plan = LogicalPlan::Sort(Sort { expr, input: Arc::new(plan), fetch: None });
                }
                if skip == 0 && fetch.is_none() { plan } else { limit(plan, skip, fetch)? }
            }
            Operator::Union => {
                let branches = inputs.into_iter().map(|branch| self.lower(branch, needed).map(Arc::new));
                lower_union(branches.collect::<Result<_>>()?)?
            }
            Operator::Unnest(lists) => {
                let options = UnnestOptions { null_handling: NullHandling::Drop, recursions: Vec::new() };
                LogicalPlanBuilder::from(input(self)?).unnest_columns_with_options(lists, options)?.build()?
            }
            Operator::Recursive { name, is_distinct } => {
                let start = self.whole(inputs.remove(0))?;
                let fields = start.schema().fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
                self.work_tables.insert(name.clone(), Arc::new(Schema::new(fields.collect::<Vec<_>>())));
                let step = self.whole(inputs.remove(0))?;
                LogicalPlan::RecursiveQuery(RecursiveQuery::try_new(
                    name.name,
                    Arc::new(start),
                    Arc::new(step),
                    is_distinct,
                )?)
            }
            Operator::WorkTable { name, columns } => {
                let source =
                    provider_as_source(Arc::new(CteWorkTable::new(&name.name, self.work_tables[&name].clone())));
                let scan = LogicalPlanBuilder::scan(name.name, source, None)?.build()?;
                let scanned = scan.schema().columns().into_iter().map(Expr::Column);
                project(scan, columns.into_iter().zip(scanned))?
            }
            Operator::MaterializedCte(rows) => {
                filter_barrier(MaterializedCte::plan(rows, self.whole(inputs.remove(0))?))?
            }
        })
    }
}

/// Builds the UNION ALL of `branches`. DataFusion's union drops the table qualifier from a column such as `t.a`, so a
/// projection above the union restores the qualifiers.
fn lower_union(branches: Vec<Arc<LogicalPlan>>) -> Result<LogicalPlan> {
    if let [only] = &branches[..] {
        return Ok(LogicalPlan::clone(only));
    }
    let columns = branches[0].schema().columns();
    if columns.iter().all(|column| column.relation.is_none()) {
        return Union::try_new_with_loose_types(branches).map(LogicalPlan::Union);
    }
    let plain = || (0..columns.len()).map(|position| Column::new_unqualified(format!("branch${position}")));
    let rename = |branch| {
        project(Arc::unwrap_or_clone(branch), plain().zip(columns.iter().cloned().map(Expr::Column))).map(Arc::new)
    };
    let union = lower_union(branches.into_iter().map(rename).collect::<Result<_>>()?)?;
    project(union, columns.iter().cloned().zip(plain().map(Expr::Column)))
}

fn lower_aggregate(Aggregate { keys, sets, mut calls, .. }: Aggregate, mut input: LogicalPlan) -> Result<LogicalPlan> {
    let aggregate = |input, keys, calls: Vec<Definition>| {
        let calls = calls.into_iter().map(aliased).collect();
        datafusion::logical_expr::Aggregate::try_new(Arc::new(input), keys, calls).map(LogicalPlan::Aggregate)
    };
    let exprs = |columns: &[Column]| Vec::from_iter(columns.iter().cloned().map(Expr::Column));
    if let Some(sets) = sets {
        let sets = Expr::GroupingSet(GroupingSet::GroupingSets(sets.sets.iter().map(|set| exprs(set)).collect()));
        return filter_barrier(aggregate(input, vec![sets], calls)?);
    }
    if let Some(column) = distinct::take_column_to_group_by(&keys, &mut calls, &input)? {
        input = aggregate(input, exprs(&[keys.clone(), vec![column]].concat()), Vec::new())?;
    }
    let plan = aggregate(input, exprs(&keys), calls)?;
    // The limit drops nothing. It stops DataFusion from pushing a filter below the aggregate; see `filter_barrier`.
    if keys.is_empty() { limit(plan, 0, Some(1)) } else { Ok(plan) }
}

/// A window's PARTITION BY and ORDER BY.
type Sorting = (Vec<Expr>, Vec<SortExpr>);

/// Builds the plan nodes for window `calls`. Calls with the same PARTITION BY and ORDER BY share one node. Equal calls
/// are computed only once. Given the same call twice, DataFusion would move it into a projection as a common
/// subexpression, and a window function cannot run in a projection.
fn lower_windows(calls: Vec<Definition>, input: LogicalPlan) -> Result<LogicalPlan> {
    let mut nodes: Vec<(Sorting, Vec<Expr>)> = Vec::new();
    let mut first_columns = HashMap::new();
    let mut repeats: Vec<Definition> = Vec::new();
    for (column, call) in calls {
        let Expr::WindowFunction(mut call) = call else { continue };
        let WindowFunctionParams { partition_by, order_by, .. } = &mut call.params;
        let groups = effective_sort_keys(partition_by.drain(..).map(|key| key.sort(true, false)).collect());
        partition_by.extend(groups.into_iter().map(|key| key.expr));
        *order_by = effective_sort_keys(std::mem::take(order_by));
        let (sorting, call) = ((partition_by.clone(), order_by.clone()), Expr::WindowFunction(call));
        let first = first_columns.entry(call.clone()).or_insert(column.clone());
        if *first != column {
            repeats.push((column, first.clone().into()));
            continue;
        }
        let call = aliased((column, call));
        match nodes.iter_mut().find(|(known, _)| *known == sorting) {
            Some((_, calls)) => calls.push(call),
            None => nodes.push((sorting, vec![call])),
        }
    }
    let plan = nodes
        .into_iter()
        .try_fold(input, |input, (_, calls)| Window::try_new(calls, Arc::new(input)).map(LogicalPlan::Window))?;
    let columns = plan.schema().columns();
    project(plan, columns.iter().map(unchanged).chain(repeats))
}
