//! Decorrelation: turns a dependent join, whose right side refers to columns of its left side, into plain joins. Every
//! subquery and every LATERAL item goes through it.
//!
//! The method is that of Neumann and Kemper's "Unnesting Arbitrary Queries". The *outer*, or correlated, columns are
//! the left side's columns that the right side refers to. The *domain* is the set of their distinct values.
//!
//! 1. The domain is pushed down the right side, and cross-joined to the subtrees that have no correlated column.
//! 2. Each operator above is rewritten to process all domain values at once. Every row carries its domain value in
//!    extra columns, the *domain columns*, which aggregates group by and which windows and limits partition by.
//! 3. The left side is joined to the result on `outer IS NOT DISTINCT FROM domain_columns`. This join drops any extra
//!    values, so the domain may be a superset of the left side's values.
//!
//! ```text
//! SELECT (SELECT max(y) FROM b WHERE b.k < a.k) FROM a
//!
//! a LEFT JOIN (d LEFT JOIN (SELECT d.k, max(y) FROM d, b WHERE b.k < d.k GROUP BY d.k) USING (k)) USING (k)
//! where d is SELECT DISTINCT k FROM a, and NULL keys match
//! ```

use std::collections::HashMap;

use datafusion::common::{Column, JoinType, ScalarValue};
use datafusion::error::Result;
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, binary_expr, lit};

use super::{Aggregate, Definition, GroupingSets, Names, Operator, Relation, unchanged};
use crate::exec::materialize::SharedRows;
use crate::functions::value::{COALESCE, EXACT_KEY, FROM_ROW_KEY};

impl Relation {
    /// Joins `right` to this relation, decorrelating it if necessary. If `right` refers to this relation's columns,
    /// `kind` must not be a right or a full join.
    pub fn join(mut self, mut right: Self, kind: JoinType, condition: Expr, names: &Names) -> Result<Self> {
        let referenced_columns = right.referenced_columns();
        let mut outer: Vec<_> =
            self.columns().into_iter().filter(|column| referenced_columns.contains(column)).collect();
        // A correlated right side normally runs once for each distinct value of the `outer` columns. If it calls a
        // volatile function, it must run once for each left row instead. Adding a row number to `outer` makes every
        // left row distinct.
        let runs_per_row = !outer.is_empty() && !right.is_deterministic();
        if runs_per_row {
            let number = names.column("row");
            self = self.ranked(number.clone(), row_number_udwf(), Vec::new(), Vec::new());
            outer.push(number);
        }
        let pushdown = Pushdown::new(&mut self, &outer, names);
        let (right, mut conditions) = if !runs_per_row && pushdown.only_filters_depend(&right) {
            pushdown.pull_filters(right)
        } else {
            self = self.with_exact_floats(&mut right, &mut outer, names)?;
            let mut pushdown = Pushdown::new(&mut self, &outer, names);
            let Pushed { relation, domain_columns } = pushdown.push(right)?;
            relation.check_size()?;
            (relation, vec![same(&outer, &domain_columns)])
        };
        conditions.push(condition);
        Ok(self.plain_join(right, kind, all(conditions)))
    }

    /// Keeps 0 and -0 apart in the `outer` columns, which `right` refers to. The two are equal, so finding the distinct
    /// values of those columns would merge them, yet `right` may give different results for them. So each float column
    /// gets a companion that holds its exact bits. The companion is added to `outer`, and `right` reads the float from
    /// it.
    fn with_exact_floats(self, right: &mut Self, outer: &mut Vec<Column>, names: &Names) -> Result<Self> {
        let (mut companions, mut replacements) = (Vec::new(), HashMap::new());
        for column in outer.iter().filter(|column| names.floats.borrow().contains(column)) {
            let (bits, value) = (names.column("bits"), Expr::Column(column.clone()));
            replacements.insert(column.clone(), FROM_ROW_KEY.call(vec![bits.clone().into(), value.clone()]));
            companions.push((bits, EXACT_KEY.call(vec![value])));
        }
        outer.extend(companions.iter().map(|(bits, _)| bits.clone()));
        right.substitute(&replacements)?;
        Ok(self.extend(companions))
    }

    fn plain_join(self, right: Self, kind: JoinType, condition: Expr) -> Self {
        Self { operator: Operator::Join(kind, condition), inputs: vec![self, right] }
    }

    /// Returns the subtree of `self` from which the caller computes the distinct values of the correlated `columns`.
    /// The subtree gives every value that `self` gives, and perhaps more.
    ///
    /// The plan thus runs the subtree more than once: within `self`, and for those values. If the subtree could give
    /// different rows on each run, it is materialized, and `self` is changed to read the materialized rows too.
    fn source_of(&mut self, columns: &[Column]) -> Self {
        use JoinType::{Inner, Left, LeftAnti, LeftSemi, Right};
        let is_repeatable = self.is_repeatable();
        // Choose the inputs in which to look for a smaller subtree. The input of a filter, aggregate or inner join may
        // have more distinct values than its output, and each extra value is more work for the subquery. So look in
        // such an input only if `self` is not repeatable, and would otherwise have to be materialized.
        let sides = match &self.operator {
            Operator::Extend(_) | Operator::Window(_) | Operator::Join(Left | LeftSemi | LeftAnti, _) => 0..1,
            _ if is_repeatable => 0..0,
            Operator::Filter(_) | Operator::Aggregate(Aggregate { sets: None, .. }) => 0..1,
            Operator::Join(Inner, _) => 0..2,
            Operator::Join(Right, _) => 1..2,
            _ => 0..0,
        };
        let has_all = |side: &usize| {
            let available = self.inputs[*side].columns();
            columns.iter().all(|column| available.contains(column))
        };
        if let Some(side) = sides.into_iter().find(has_all) {
            return self.inputs[side].source_of(columns);
        }
        if !is_repeatable {
            *self = self.clone().materialized();
        }
        self.clone()
    }
}

fn all(conditions: Vec<Expr>) -> Expr {
    conjunction(conditions.into_iter().filter(|condition| *condition != lit(true))).unwrap_or(lit(true))
}

fn same(left: &[Column], right: &[Column]) -> Expr {
    let operator = datafusion::logical_expr::Operator::IsNotDistinctFrom;
    all(exprs(left).zip(exprs(right)).map(|(left, right)| binary_expr(left, operator, right)).collect())
}

fn exprs(columns: &[Column]) -> impl Iterator<Item = Expr> {
    columns.iter().cloned().map(Expr::Column)
}

/// A decorrelated subtree. It produces its rows for all values of the correlated columns (the *domain*) at once.
struct Pushed {
    relation: Relation,
    /// Each row of `relation` was produced for one value of the correlated columns. These columns of `relation` hold
    /// that value. There is one for each correlated column.
    domain_columns: Vec<Column>,
}

struct Pushdown<'a> {
    left: &'a mut Relation,
    outer: &'a [Column],
    names: &'a Names,
    /// The names of the recursive queries that decorrelation has reached. The work table of each, which holds the
    /// previous iteration's rows, must also get [`Pushed::domain_columns`].
    recursions: Vec<Column>,
    /// Maps each `MaterializedCte` to its decorrelated replacement, so that its clones still share their rows.
    materialized: Vec<(SharedRows, SharedRows)>,
}

impl<'a> Pushdown<'a> {
    fn new(left: &'a mut Relation, outer: &'a [Column], names: &'a Names) -> Self {
        Self { left, outer, names, recursions: Vec::new(), materialized: Vec::new() }
    }

    fn depends(&self, relation: &Relation) -> bool {
        let referenced_columns = relation.referenced_columns();
        self.outer.iter().chain(&self.recursions).any(|column| referenced_columns.contains(column))
    }

    fn names_outer(&self, expr: &Expr) -> bool {
        expr.column_refs().into_iter().any(|column| self.outer.contains(column))
    }

    /// Whether correlated columns appear only in filters that can be pulled up into the join condition. If so, pulling
    /// them up is all that decorrelation has to do.
    fn only_filters_depend(&self, relation: &Relation) -> bool {
        match &relation.operator {
            _ if !self.depends(relation) => true,
            Operator::Filter(_) => self.only_filters_depend(&relation.inputs[0]),
            Operator::Extend(definitions) => {
                !definitions.iter().any(|(_, expr)| self.names_outer(expr) || expr.is_volatile())
                    && self.only_filters_depend(&relation.inputs[0])
            }
            _ => false,
        }
    }

    fn pull_filters(&self, mut relation: Relation) -> (Relation, Vec<Expr>) {
        if !self.depends(&relation) {
            return (relation, Vec::new());
        }
        let (input, mut conditions) = self.pull_filters(relation.inputs.remove(0));
        let Operator::Filter(condition) = relation.operator else { return (input.then(relation.operator), conditions) };
        let (pulled, kept): (Vec<_>, _) =
            split_conjunction(&condition).into_iter().cloned().partition(|part| self.names_outer(part));
        conditions.extend(pulled);
        (input.filter(all(kept)), conditions)
    }

    fn new_domain_columns(&self) -> Vec<Column> {
        self.outer.iter().map(|column| self.names.column(&column.name)).collect()
    }

    fn domain(&mut self) -> Pushed {
        let domain_columns = self.new_domain_columns();
        let values = Operator::Project(domain_columns.iter().cloned().zip(exprs(self.outer)).collect());
        Pushed {
            relation: self.left.source_of(self.outer).then(values).group(domain_columns.clone(), Vec::new(), true),
            domain_columns,
        }
    }

    /// Rewrites `operator` to refer to `domain_columns` instead of the correlated columns. `domain_columns` are columns
    /// of the operator's own input, which hold the values of the correlated columns.
    fn on_domain_columns(&self, mut operator: Operator, domain_columns: &[Column]) -> Result<Operator> {
        operator.substitute(&HashMap::from_iter(self.outer.iter().cloned().zip(exprs(domain_columns))))?;
        Ok(operator)
    }

    fn push(&mut self, relation: Relation) -> Result<Pushed> {
        if !self.depends(&relation) {
            let Pushed { relation: domain, domain_columns } = self.domain();
            return Ok(Pushed { relation: domain.plain_join(relation, JoinType::Inner, lit(true)), domain_columns });
        }
        let Relation { operator, mut inputs } = relation;
        match operator {
            Operator::Join(kind, condition) => self.push_join(kind, condition, inputs),
            Operator::Union => self.push_branches(Operator::Union, inputs),
            Operator::Recursive { ref name, .. } => {
                self.recursions.push(name.clone());
                self.push_branches(operator, inputs)
            }
            Operator::WorkTable { name, columns } => {
                let domain_columns = self.new_domain_columns();
                let columns = [columns, domain_columns.clone()].concat();
                Ok(Pushed { relation: Relation::leaf(Operator::WorkTable { name, columns }), domain_columns })
            }
            Operator::Aggregate(aggregate) => self.push_aggregate(aggregate, inputs.remove(0)),
            Operator::Filter(ref condition) if !self.depends(&inputs[0]) => match self.equated(condition) {
                Some(values) => {
                    let domain_columns = self.new_domain_columns();
                    let relation = inputs.remove(0).extend(domain_columns.iter().cloned().zip(values).collect());
                    Ok(Pushed {
                        relation: relation.then(self.on_domain_columns(operator, &domain_columns)?),
                        domain_columns,
                    })
                }
                None => self.push_unary(operator, inputs.remove(0)),
            },
            _ => self.push_unary(operator, inputs.remove(0)),
        }
    }

    /// If `condition` equates every correlated column with an uncorrelated expression, returns those expressions. For
    /// example, if `a.k` is the correlated column, `b.k = a.k` gives `b.k`. The subquery can then use `b.k` in place of
    /// `a.k`, and needs no join with the distinct values of `a.k`.
    fn equated(&self, condition: &Expr) -> Option<Vec<Expr>> {
        let sides = split_conjunction(condition).into_iter().flat_map(|part| match part {
            Expr::BinaryExpr(BinaryExpr { left, op: datafusion::logical_expr::Operator::Eq, right }) => {
                vec![(left, right), (right, left)]
            }
            _ => Vec::new(),
        });
        let sides: Vec<_> = sides.filter(|(_, value)| !self.names_outer(value) && !value.is_volatile()).collect();
        let value_of = |column| {
            sides.iter().find(|(side, _)| side.try_as_col() == Some(column)).map(|(_, value)| Expr::clone(value))
        };
        self.outer.iter().map(value_of).collect()
    }

    fn push_unary(&mut self, operator: Operator, input: Relation) -> Result<Pushed> {
        let Pushed { relation, domain_columns } = self.push(input)?;
        let relation = match self.on_domain_columns(operator, &domain_columns)? {
            Operator::Project(mut definitions) => {
                definitions.extend(domain_columns.iter().map(unchanged));
                relation.then(Operator::Project(definitions))
            }
            Operator::Window(mut calls) => {
                for (_, call) in &mut calls {
                    if let Expr::WindowFunction(call) = call {
                        call.params.partition_by.splice(0..0, exprs(&domain_columns));
                    }
                }
                relation.then(Operator::Window(calls))
            }
            Operator::Order { keys, skip, fetch } => {
                relation.keep_rows(exprs(&domain_columns).collect(), keys, skip, fetch, self.names)
            }
            Operator::MaterializedCte(rows) => {
                let known = self.materialized.iter().find(|(original, _)| *original == rows);
                let replacement = known.map(|(_, replacement)| replacement.clone()).unwrap_or_default();
                self.materialized.push((rows, replacement.clone()));
                relation.then(Operator::MaterializedCte(replacement))
            }
            other => relation.then(other),
        };
        Ok(Pushed { relation, domain_columns })
    }

    fn push_branches(&mut self, operator: Operator, branches: Vec<Relation>) -> Result<Pushed> {
        let (domain_columns, mut inputs) = (self.new_domain_columns(), Vec::new());
        for branch in branches {
            let own = branch.columns();
            let pushed = self.push(branch)?;
            let definitions =
                own.iter().map(unchanged).chain(domain_columns.iter().cloned().zip(exprs(&pushed.domain_columns)));
            inputs.push(pushed.relation.then(Operator::Project(definitions.collect())));
        }
        Ok(Pushed { relation: Relation { operator, inputs }, domain_columns })
    }

    /// Decorrelates a join within the subquery. An outer join keeps the unmatched rows of a side, and those rows must
    /// appear once for each value of the correlated columns. So that side is cross-joined with those values even if it
    /// refers to no correlated column.
    fn push_join(&mut self, kind: JoinType, condition: Expr, mut sides: Vec<Relation>) -> Result<Pushed> {
        use JoinType::{Full, Inner, Right, RightAnti, RightSemi};
        let leads_right = match kind {
            Inner => self.depends(&sides[1]) && !self.depends(&sides[0]),
            _ => matches!(kind, Right | RightSemi | RightAnti),
        };
        let Pushed { relation: leading, domain_columns } = self.push(sides.remove(leads_right.into()))?;
        let (mut other, mut conditions, mut merged) = (sides.remove(0), vec![condition], Vec::<Definition>::new());
        if kind == Full || self.depends(&other) {
            let pushed = self.push(other)?;
            conditions.push(same(&domain_columns, &pushed.domain_columns));
            other = pushed.relation;
            if kind == Full {
                let either = exprs(&domain_columns)
                    .zip(exprs(&pushed.domain_columns))
                    .map(|(left, right)| COALESCE.call(vec![left, right]));
                merged = self.new_domain_columns().into_iter().zip(either).collect();
            }
        }
        let operator = self.on_domain_columns(Operator::Join(kind, all(conditions)), &domain_columns)?;
        let inputs = if leads_right { vec![other, leading] } else { vec![leading, other] };
        let domain_columns =
            if kind == Full { merged.iter().map(|(column, _)| column.clone()).collect() } else { domain_columns };
        Ok(Pushed { relation: Relation { operator, inputs }.extend(merged), domain_columns })
    }

    fn push_aggregate(&mut self, mut aggregate: Aggregate, input: Relation) -> Result<Pushed> {
        if let Some(GroupingSets { sets, nulls }) = aggregate.sets.take_if(|sets| sets.sets.iter().any(Vec::is_empty)) {
            return self.push(without_empty_sets(aggregate, sets, nulls, input));
        }
        let (Pushed { relation, domain_columns }, is_total) = (self.push(input)?, aggregate.keys.is_empty());
        aggregate.keys.extend(domain_columns.iter().cloned());
        aggregate
            .sets
            .iter_mut()
            .flat_map(|sets| &mut sets.sets)
            .for_each(|set| set.extend(domain_columns.iter().cloned()));
        if !is_total {
            return Ok(Pushed {
                relation: relation.then(self.on_domain_columns(Operator::Aggregate(aggregate), &domain_columns)?),
                domain_columns,
            });
        }
        // An aggregate without GROUP BY must give a row, with counts of 0, even if no input row matches the value of
        // the correlated columns. Such a value has no group. So start from all values of the correlated columns, and
        // left-join the groups to them. Leaving this join out is known as the "count bug".
        let mut counts = Vec::new();
        for (column, call) in &mut aggregate.calls {
            if let Some(zero) = of_no_rows(call) {
                let result = std::mem::replace(column, self.names.column(&column.name));
                counts.push((result, COALESCE.call(vec![Expr::Column(column.clone()), lit(zero)])));
            }
        }
        let (groups, domain) =
            (relation.then(self.on_domain_columns(Operator::Aggregate(aggregate), &domain_columns)?), self.domain());
        let relation = domain
            .relation
            .plain_join(groups, JoinType::Left, same(&domain.domain_columns, &domain_columns))
            .extend(counts);
        Ok(Pushed { relation, domain_columns: domain.domain_columns })
    }
}

/// An aggregate's result on empty input, or `None` if that is NULL.
fn of_no_rows(call: &Expr) -> Option<ScalarValue> {
    let Expr::AggregateFunction(call) = call else { return None };
    match call.func.name() {
        "count" | "integer_count_distinct" => Some(0_i64.into()),
        "approx_distinct" | "regr_count" => Some(0_u64.into()),
        _ => None,
    }
}

/// Rewrites an aggregate as a union in which each empty grouping set is a separate aggregate without GROUP BY.
fn without_empty_sets(aggregate: Aggregate, sets: Vec<Vec<Column>>, nulls: Vec<Expr>, input: Relation) -> Relation {
    let (empty, others): (Vec<_>, Vec<_>) = sets.into_iter().partition(Vec::is_empty);
    let input = if input.is_repeatable() { input } else { input.materialized() };
    let calls = aggregate.calls.iter().map(|(column, _)| unchanged(column));
    let padded = aggregate.keys.iter().cloned().zip(nulls.clone()).chain(calls.clone()).collect();
    let total = input.clone().group(Vec::new(), aggregate.calls.clone(), aggregate.is_repeatable);
    let mut inputs = vec![total.then(Operator::Project(padded)); empty.len()];
    if !others.is_empty() {
        let columns = Operator::Project(aggregate.keys.iter().map(unchanged).chain(calls).collect());
        let sets = Some(GroupingSets { sets: others, nulls });
        inputs.push(input.then(Operator::Aggregate(Aggregate { sets, ..aggregate.clone() })).then(columns));
    }
    Relation { operator: Operator::Union, inputs }
}
