//! Defers columns past a *cut*, a plan node that drops most rows. The scan returns a row id instead of these *late*
//! columns, and a `Lookup` above the cut fetches them.
//!
//! ```text
//! SELECT o.item, o.address, o.note FROM orders o JOIN users u ON o.user_id = u.id ORDER BY o.at LIMIT 10
//!
//! Before                                                After
//! Sort o.at, fetch=10                                   Lookup orders [item, address, note]
//!   Join o.user_id = u.id                                 Sort o.at, fetch=10
//!     Scan orders [at, user_id, item, address, note]        Join o.user_id = u.id
//!     Scan users [id]                                         Scan orders [at, user_id, row id]
//!                                                             Scan users [id]
//! ```
//!
//! The rewrite walks down from the cut, tracking the *free* columns: those that no node on the way uses. Each scan
//! defers its free columns, unless a setting or a cost check forbids it (see [`Decision`]). On the way back up, each
//! node is rebuilt to pass the row ids through.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchemaRef, JoinType};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::{
    Aggregate, Expr, Extension, Join, LogicalPlan, Projection, SubqueryAlias, TableScan, TableScanBuilder, Union,
    Window, build_join_schema, ident, lit,
};

use super::Decision;
use super::cut::{Cut, first_values};
use crate::exec::fetch::Origin;
use crate::exec::fetch::lookup::{Fetch, Lookup};
use crate::exec::provider::Provider;
use crate::exec::table::part::RowId;
use crate::expr::is_row_wise;

/// The columns that were removed from a plan node's output, for a `Lookup` to fetch later. In their place, the node
/// returns one row id column for each of `fetches`.
#[derive(Default)]
pub struct Late {
    /// For each removed column, the expression that computes it from the fetched columns.
    values: HashMap<Column, Expr>,
    fetches: Vec<Fetch>,
}

impl Late {
    /// Puts a `Lookup` above `plan` that fetches the removed columns, and so restores `schema`. If no column was
    /// removed, returns `plan` as it is.
    pub fn look_up_above(mut self, plan: LogicalPlan, schema: DFSchemaRef) -> LogicalPlan {
        if self.fetches.is_empty() {
            return plan;
        }
        let outputs = schema
            .columns()
            .into_iter()
            .map(|column| self.values.remove(&column).unwrap_or(Expr::Column(column)))
            .collect();
        LogicalPlan::Extension(Extension {
            node: Arc::new(Lookup { input: plan, fetches: self.fetches, outputs, schema }),
        })
    }

    fn ids(&self, plan: &LogicalPlan) -> Result<Vec<Expr>> {
        let id =
            |fetch: &Fetch| Ok(Expr::Column(plan.schema().qualified_field_with_unqualified_name(&fetch.id)?.into()));
        self.fetches.iter().map(id).collect()
    }
}

/// Describes the plan nodes that lie between the place where the `Lookup` will go and the current node.
#[derive(Clone, Copy, Default)]
struct Path {
    joins: usize,
    /// Whether the `Lookup` may only fetch columns, and must not compute expressions on them. This is set below a UNION
    /// ALL, and on the NULL-padded side of an outer join.
    ///
    /// For example, if that side computes `coalesce(x, 0)`, the join pads the result with NULL in an unmatched row. A
    /// `Lookup` that computed it above the join would return 0 instead.
    needs_plain_columns: bool,
}

type Rewritten = (LogicalPlan, Late);

/// Rewrites the plan below `cut`, a node that drops most rows. Each scan then returns a row id in place of the columns
/// that are needed only above `cut`.
pub struct Deferral<'a> {
    cut: Cut,
    ids: &'a mut usize,
    pub decisions: Vec<Decision>,
}

impl<'a> Deferral<'a> {
    pub fn new(cut: Cut, ids: &'a mut usize) -> Self {
        Self { cut, ids, decisions: Vec::new() }
    }

    /// Rewrites `plan`, the node that drops most rows. The `Lookup` goes directly above it, so any of its output
    /// columns may be left for the `Lookup` to fetch.
    pub fn start(&mut self, plan: &LogicalPlan) -> Result<Rewritten> {
        self.defer(plan, plan.schema().columns().into_iter().collect(), Path::default())
    }

    /// Replaces as many of the columns `free` as possible with row ids. `free` has the output columns of `plan` that no
    /// node between `plan` and the `Lookup` uses.
    fn defer(&mut self, plan: &LogicalPlan, mut free: HashSet<Column>, path: Path) -> Result<Rewritten> {
        let rewritten = match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan, &free, path)?,
            LogicalPlan::Projection(projection) => self.projection(projection, &free, path)?,
            LogicalPlan::SubqueryAlias(alias) => self.alias(alias, &free, path)?,
            LogicalPlan::Aggregate(aggregate) => self.first_values(aggregate, &free, path)?,
            LogicalPlan::Union(union) => self.union(union, &free, path)?,
            LogicalPlan::Join(join) => self.join(join, without_used(free, &plan.expressions()), path)?,
            LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) | LogicalPlan::Window(_) => {
                free = without_used(free, &plan.expressions());
                let (input, late) = self.defer(plan.inputs()[0], free, path)?;
                Some(match plan {
                    LogicalPlan::Window(window) => {
                        (LogicalPlan::Window(Window::try_new(window.window_expr.clone(), Arc::new(input))?), late)
                    }
                    _ => (plan.clone().map_children(|_| Ok(Transformed::yes(input.clone())))?.data, late),
                })
            }
            _ => None,
        };
        Ok(rewritten.filter(|(_, late)| !late.fetches.is_empty()).unwrap_or_else(|| (plan.clone(), Late::default())))
    }

    fn new_id(&mut self) -> String {
        *self.ids += 1;
        format!("_eddyline_row_{}", self.ids)
    }

    fn scan(&mut self, scan: &TableScan, free: &HashSet<Column>, path: Path) -> Result<Option<Rewritten>> {
        let is_untouched = |provider: &Provider| !provider.returns_ids(scan) && provider.top_n.is_none();
        let provider =
            Provider::of(scan).filter(|provider| is_untouched(provider) && path.joins >= self.cut.fewest_joins());
        let Some(Provider { table, .. }) = provider else { return Ok(None) };
        // A local scan has read its filter's columns anyway, so it returns them. A scan that may be distributed leaves
        // them to the `Lookup`, so that only keys and row ids cross the network.
        let filters = scan.filters.iter().filter(|_| !table.is_large);
        let filtered: HashSet<_> = filters.flat_map(Expr::column_refs).map(|column| &column.name).collect();
        let columns = scan.projected_schema.columns().into_iter().zip(Provider::columns_of(scan));
        let (late, early): (Vec<_>, Vec<_>) =
            columns.partition(|(column, _)| free.contains(column) && !filtered.contains(&column.name));
        let [late_positions, early_positions] =
            [&late, &early].map(|columns| Vec::from_iter(columns.iter().map(|(_, position)| *position)));
        let decision = Decision::new(&table, self.cut, path.joins, &early_positions, &late_positions);
        let is_lazy = matches!(decision, Decision::Lazy(_));
        self.decisions.push(decision);
        if !is_lazy {
            return Ok(None);
        }
        let source = provider_as_source(Arc::new(Provider::with_hidden_columns(&table)));
        let with_ids = TableScanBuilder::new(scan.table_name.clone(), source)
            .with_filters(scan.filters.clone())
            .with_fetch(scan.fetch);
        let with_ids =
            with_ids.with_projection(Some([early_positions, vec![table.row_id_column()]].concat())).build()?;
        let id = self.new_id();
        let mut outputs: Vec<_> = with_ids.projected_schema.columns().into_iter().map(Expr::Column).collect();
        outputs[early.len()] = outputs[early.len()].clone().alias(&id);
        let plan = LogicalPlan::Projection(Projection::try_new(outputs, Arc::new(LogicalPlan::TableScan(with_ids)))?);
        let origins = vec![Origin { table, columns: late_positions.into() }];
        Ok(Some((plan, fetched_by(id, origins, late.into_iter().map(|(column, _)| column)))))
    }

    fn projection(&mut self, projection: &Projection, free: &HashSet<Column>, path: Path) -> Result<Option<Rewritten>> {
        let values = projection.schema.columns().into_iter().zip(&projection.expr).collect();
        let (input, late, early) = self.compute_late(&projection.input, values, &[], free, path)?;
        let kept =
            early.into_iter().map(|position| projection.expr[position].clone()).chain(late.ids(&input)?).collect();
        Ok(Some((LogicalPlan::Projection(Projection::try_new(kept, Arc::new(input))?), late)))
    }

    /// Moves as many of a node's `values` as possible to the `Lookup`, and rewrites the node's `input` to match. A
    /// value can move if it depends on just one column, as `lower(x)` does, and that column can be fetched late.
    /// `needed` has the node's other expressions, such as grouping keys, whose columns must stay.
    ///
    /// Returns the new input, what moved to the `Lookup`, and the positions of the values that the node still computes.
    fn compute_late(
        &mut self,
        input: &LogicalPlan,
        values: Vec<(Column, &Expr)>,
        needed: &[Expr],
        free: &HashSet<Column>,
        path: Path,
    ) -> Result<(LogicalPlan, Late, Vec<usize>)> {
        let (mut candidates, mut needed) = (HashMap::new(), needed.to_vec());
        for (position, (output, expr)) in values.iter().enumerate() {
            let expr = Expr::clone(expr).unalias_nested().data;
            let can_wait = matches!(expr, Expr::Column(_)) || (!path.needs_plain_columns && is_row_wise(&expr));
            match &Vec::from_iter(expr.column_refs().into_iter().cloned())[..] {
                [only] if can_wait && free.contains(output) => drop(candidates.insert(position, (only.clone(), expr))),
                _ => needed.push(expr),
            }
        }
        let free = without_used(candidates.values().map(|(column, _)| column.clone()).collect(), &needed);
        let (input, Late { values: below, fetches }) = self.defer(input, free, path)?;
        let (mut late, mut early) = (Late { values: HashMap::new(), fetches }, Vec::new());
        for (position, (output, _)) in values.into_iter().enumerate() {
            let Some((value, expr)) =
                candidates.remove(&position).and_then(|(column, expr)| Some((below.get(&column)?, expr)))
            else {
                early.push(position);
                continue;
            };
            let substitute = |expr| {
                Ok(if matches!(expr, Expr::Column(_)) {
                    Transformed::yes(value.clone())
                } else {
                    Transformed::no(expr)
                })
            };
            late.values.insert(output, expr.transform_up(substitute)?.data);
        }
        Ok((input, late, early))
    }

    fn alias(&mut self, alias: &SubqueryAlias, free: &HashSet<Column>, path: Path) -> Result<Option<Rewritten>> {
        let renamed: Vec<_> = alias.schema.columns().into_iter().zip(alias.input.schema().columns()).collect();
        let free = renamed.iter().filter(|(outer, _)| free.contains(outer)).map(|(_, inner)| inner.clone()).collect();
        let (input, mut late) = self.defer(&alias.input, free, path)?;
        late.values =
            renamed.into_iter().filter_map(|(outer, inner)| Some((outer, late.values.remove(&inner)?))).collect();
        Ok(Some((LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(Arc::new(input), alias.alias.clone())?), late)))
    }

    fn join(&mut self, join: &Join, free: HashSet<Column>, path: Path) -> Result<Option<Rewritten>> {
        use JoinType::{Full, Left, LeftAnti, LeftMark, LeftSemi, Right, RightAnti, RightMark, RightSemi};
        let mut side = |input: &LogicalPlan, is_returned: bool, is_padded: bool| {
            if !is_returned {
                return Ok((input.clone(), Late::default()));
            }
            let free = input.schema().columns().into_iter().filter(|column| free.contains(column)).collect();
            self.defer(
                input,
                free,
                Path { joins: path.joins + 1, needs_plain_columns: path.needs_plain_columns || is_padded },
            )
        };
        let kind = join.join_type;
        let (left, mut late) =
            side(&join.left, !matches!(kind, RightSemi | RightAnti | RightMark), matches!(kind, Right | Full))?;
        let (right, right_late) =
            side(&join.right, !matches!(kind, LeftSemi | LeftAnti | LeftMark), matches!(kind, Left | Full))?;
        late.values.extend(right_late.values);
        late.fetches.extend(right_late.fetches);
        let schema = Arc::new(build_join_schema(left.schema(), right.schema(), &kind)?);
        Ok(Some((
            LogicalPlan::Join(Join { left: Arc::new(left), right: Arc::new(right), schema, ..join.clone() }),
            late,
        )))
    }

    /// Rewrites DISTINCT ON to take `first_value` of the row id, instead of `first_value` of each lazily read column.
    fn first_values(&mut self, aggregate: &Aggregate, free: &HashSet<Column>, path: Path) -> Result<Option<Rewritten>> {
        let Some(calls) = first_values(aggregate) else { return Ok(None) };
        let outputs = aggregate.schema.columns().split_off(aggregate.group_expr.len());
        let keys = calls[0].params.order_by.iter().map(|key| &key.expr);
        let needed: Vec<_> = aggregate.group_expr.iter().chain(keys).cloned().collect();
        let values = outputs.into_iter().zip(calls.iter().flat_map(|call| &call.params.args)).collect();
        let (input, late, early) = self.compute_late(&aggregate.input, values, &needed, free, path)?;
        let mut kept: Vec<_> = early.into_iter().map(|position| aggregate.aggr_expr[position].clone()).collect();
        for (id, fetch) in late.ids(&input)?.into_iter().zip(&late.fetches) {
            let mut call = calls[0].clone();
            call.params.args = vec![id];
            kept.push(Expr::AggregateFunction(call).alias(&fetch.id));
        }
        Ok(Some((
            LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), aggregate.group_expr.clone(), kept)?),
            late,
        )))
    }

    /// Rewrites a UNION ALL. A column is read lazily only if every branch can read it lazily. Within each branch, all
    /// the lazily read columns must come from the same scan.
    fn union(&mut self, union: &Union, free: &HashSet<Column>, path: Path) -> Result<Option<Rewritten>> {
        if union.inputs.len() > RowId::BRANCHES {
            return Ok(None);
        }
        let (outputs, decided) = (union.schema.columns(), self.decisions.len());
        let mut positions: Vec<_> = (0..outputs.len()).filter(|position| free.contains(&outputs[*position])).collect();
        // The first pass tries to defer all of `positions`, and keeps only those that every branch could defer. If that
        // removed any, a second pass rewrites the branches again for the remaining positions.
        for _ in 0..2 {
            let mut branches = Vec::new();
            for input in &union.inputs {
                let columns = input.schema().columns();
                let free = positions.iter().map(|position| columns[*position].clone()).collect();
                branches.push((self.defer(input, free, Path { needs_plain_columns: true, ..path })?, columns));
            }
            let count = positions.len();
            positions.retain(|position| {
                branches.iter().all(|((_, late), columns)| late.values.contains_key(&columns[*position]))
            });
            if positions.len() == count
                && let Some(united) = self.unite(branches, &outputs, &positions)?
            {
                return Ok(Some(united));
            }
            self.decisions.truncate(decided);
            if positions.is_empty() || positions.len() == count {
                break;
            }
        }
        Ok(None)
    }

    /// Rebuilds a UNION ALL from rewritten branches, with one row id column that is tagged with the branch number.
    fn unite(
        &mut self,
        branches: Vec<(Rewritten, Vec<Column>)>,
        outputs: &[Column],
        late: &[usize],
    ) -> Result<Option<Rewritten>> {
        let (id, mut inputs, mut origins) = (self.new_id(), Vec::new(), Vec::<Origin>::new());
        let early: Vec<_> = (0..outputs.len()).filter(|position| !late.contains(position)).collect();
        for (branch, ((input, branch_late), columns)) in branches.into_iter().enumerate() {
            let [Fetch { origins: only, names, .. }] = &branch_late.fetches[..] else { return Ok(None) };
            let [Origin { table, columns: stored }] = &only[..] else { return Ok(None) };
            let stored_at = |position: &usize| {
                Some(stored[names.iter().position(|name| branch_late.values[&columns[*position]] == ident(name))?])
            };
            let Some(stored) = late.iter().map(stored_at).collect() else { return Ok(None) };
            origins.push(Origin { table: table.clone(), columns: stored });

            let renamed = |position: &usize| Expr::Column(columns[*position].clone()).alias(&outputs[*position].name);
            let tagged =
                branch_late.ids(&input)?.into_iter().map(|ids| (ids + lit(RowId::of_branch(branch))).alias(&id));
            let exprs = early.iter().map(renamed).chain(tagged).collect();
            inputs.push(Arc::new(LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(input))?)));
        }
        let types = |Origin { table, columns }: &Origin| {
            Vec::from_iter(columns.iter().map(|column| table.schema.field(*column).data_type().clone()))
        };
        if origins.iter().any(|origin| types(origin) != types(&origins[0])) {
            return Ok(None);
        }
        let plan = LogicalPlan::Union(Union::try_new_with_loose_types(inputs)?);
        // A union drops its columns' qualifiers. Restore them, since the nodes above use them.
        let requalified = early
            .iter()
            .map(|position| &outputs[*position])
            .map(|column| ident(&column.name).alias_qualified(column.relation.clone(), &column.name));
        let plan =
            LogicalPlan::Projection(Projection::try_new(requalified.chain([ident(&id)]).collect(), Arc::new(plan))?);
        Ok(Some((plan, fetched_by(id, origins, late.iter().map(|position| outputs[*position].clone())))))
    }
}

/// Builds the [`Late`] that fetches `columns` by the row ids in column `id`. Each [`Origin`] must list its table's
/// columns in the same order as `columns`.
fn fetched_by(id: String, origins: Vec<Origin>, columns: impl Iterator<Item = Column>) -> Late {
    let names: Vec<_> = (0..origins[0].columns.len()).map(|position| format!("{id}_{position}")).collect();
    Late { values: columns.zip(names.iter().map(ident)).collect(), fetches: vec![Fetch { id, origins, names }] }
}

/// Removes the columns that `exprs` refer to. An unqualified reference removes every column of that name.
fn without_used(mut columns: HashSet<Column>, exprs: &[Expr]) -> HashSet<Column> {
    for used in exprs.iter().flat_map(Expr::column_refs) {
        let may_be_meant = |column: &Column| match (&used.relation, &column.relation) {
            (Some(used), Some(own)) => used.resolved_eq(own),
            _ => true,
        };
        columns.retain(|column| column.name != used.name || !may_be_meant(column));
    }
    columns
}
