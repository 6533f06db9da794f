//! GROUP BY and grouping sets, and the rewriting of later clauses to refer to the grouping keys.

use std::collections::HashSet;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, plan_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::first_value;
use datafusion::logical_expr::{Expr, Operator, lit};
use sqlparser::ast::{self, GroupByExpr, GroupByWithModifier};

use super::construct::case_when;
use super::relation::{self, Aggregate, Definition, GroupingSets, Relation};
use super::scope::Scope;
use super::types::Typed;
use super::{Analyzer, ComputedColumns, arithmetic, unsupported};

const MAX_SETS: usize = 4_096;

/// Grouping sets, each as indexes into the list of keys.
type Sets = Vec<Vec<usize>>;

/// An analyzed GROUP BY clause.
pub struct Grouping {
    pub is_written: bool,
    keys: Vec<Typed>,
    sets: Sets,
    /// The columns of the aggregation's input.
    columns: HashSet<Column>,
}

/// Rewrites expressions over an aggregation's input into expressions over its output.
pub struct Grouped {
    /// Each GROUP BY expression, and the output column that replaces it.
    keys: Vec<(Expr, Expr)>,
    /// The input columns that the output lacks. Referring to one is an error.
    lost: HashSet<Column>,
}

impl Grouped {
    pub fn rewrite(&self, expr: Expr, scope: &Scope) -> Result<Expr> {
        let replace = |expr: Expr| match (self.keys.iter().find(|(key, _)| *key == expr), expr.try_as_col()) {
            (Some((_, grouped)), _) => Ok(Transformed::new(grouped.clone(), true, TreeNodeRecursion::Jump)),
            (None, Some(column)) if self.lost.contains(column) => {
                let name = scope
                    .0
                    .iter()
                    .find(|item| item.value.expr.column_refs().contains(column))
                    .map_or(&column.name, |item| &item.name);
                plan_err!("the column {name:?} must be in GROUP BY, or within an aggregate")
            }
            _ => Ok(Transformed::no(expr)),
        };
        Ok(expr.transform_down(replace)?.data)
    }
}

fn product(left: &Sets, right: &Sets) -> Result<Sets> {
    if left.len() * right.len() > MAX_SETS {
        return plan_err!("GROUP BY makes over {MAX_SETS} grouping sets");
    }
    Ok(left.iter().flat_map(|first| right.iter().map(move |second| [&first[..], second].concat())).collect())
}

fn rollup(parts: &Sets) -> Sets {
    (0..=parts.len()).rev().map(|length| parts[..length].concat()).collect()
}

fn cube(parts: &Sets) -> Result<Sets> {
    parts.iter().try_fold(vec![Vec::new()], |sets, part| product(&sets, &vec![part.clone(), Vec::new()]))
}

impl Analyzer<'_> {
    pub fn group_by(&mut self, written: Option<&GroupByExpr>, rows: &Relation) -> Result<Grouping> {
        let (mut keys, mut parts) = (Vec::new(), Vec::new());
        let modifiers = match written {
            None => &[][..],
            Some(GroupByExpr::Expressions(exprs, modifiers)) => {
                for expr in exprs {
                    parts.push(self.grouping_sets(expr, &mut keys)?);
                }
                modifiers
            }
            Some(GroupByExpr::All(modifiers)) => {
                let level = self.level();
                let is_computed =
                    |column: &Column| level.aggregates.iter().chain(&level.windows).any(|(known, _)| known == column);
                let is_key =
                    |value: &Typed| value.literal().is_none() && !value.expr.column_refs().into_iter().any(is_computed);
                let values = level.aliases.iter().map(|output| output.value.clone()).filter(is_key);
                parts.extend(values.map(|value| vec![vec![position_of(value, &mut keys)]]));
                modifiers
            }
        };
        let plain_parts: Option<Sets> =
            parts.iter().map(|part| <&[_; 1]>::try_from(&part[..]).ok().map(|[only]| only.clone())).collect();
        let sets = match (modifiers, plain_parts) {
            ([], _) => parts.iter().try_fold(vec![Vec::new()], |sets, part| product(&sets, part))?,
            ([GroupByWithModifier::Rollup], Some(parts)) => rollup(&parts),
            ([GroupByWithModifier::Cube], Some(parts)) => cube(&parts)?,
            ([.., modifier], _) => return unsupported(format!("GROUP BY … {modifier}")),
        };
        Ok(Grouping { is_written: !parts.is_empty(), keys, sets, columns: rows.columns().into_iter().collect() })
    }

    fn grouping_sets(&mut self, written: &ast::Expr, keys: &mut Vec<Typed>) -> Result<Sets> {
        let mut parts = |analyzer: &mut Self, lists: &[Vec<ast::Expr>]| {
            lists.iter().map(|list| analyzer.key_list(list, keys)).collect::<Result<Sets>>()
        };
        match written {
            ast::Expr::Rollup(lists) => Ok(rollup(&parts(self, lists)?)),
            ast::Expr::Cube(lists) => cube(&parts(self, lists)?),
            ast::Expr::GroupingSets(lists) => {
                let mut sets = Vec::new();
                for list in lists {
                    sets.extend(match &list[..] {
                        [only] => self.grouping_sets(only, keys)?,
                        list => vec![self.key_list(list, keys)?],
                    });
                }
                Ok(sets)
            }
            // Within GROUPING SETS, the parser reads ROLLUP and CUBE as function calls.
            ast::Expr::Function(call)
                if ["rollup", "cube"].contains(&call.name.to_string().to_lowercase().as_str()) =>
            {
                let call = self.parse_call(call)?;
                call.check_is_plain()?;
                let parts = parts(self, &Vec::from_iter(call.arguments.into_iter().map(|part| vec![part.clone()])))?;
                if call.name == "cube" { cube(&parts) } else { Ok(rollup(&parts)) }
            }
            key => Ok(vec![self.key_list(std::slice::from_ref(key), keys)?]),
        }
    }

    fn key_list(&mut self, list: &[ast::Expr], keys: &mut Vec<Typed>) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        for key in list {
            match key {
                ast::Expr::Tuple(inner) => positions.extend(self.key_list(inner, keys)?),
                // A name resolves to a FROM column first, then to a select alias, then to an outer query's column.
                ast::Expr::Identifier(name) if self.level().scope.find(None, &name.value)?.is_some() => {
                    positions.push(position_of(self.expr(key)?, keys))
                }
                _ => {
                    let value = self.output_named(key, "GROUP BY")?.map_or_else(|| self.expr(key), Ok)?;
                    positions.push(position_of(value, keys));
                }
            }
        }
        Ok(positions)
    }

    /// Analyzes an expression of HAVING or a later clause. A name normally means a FROM column rather than a select
    /// alias. If the expression then refers to a column that is neither grouped nor aggregated, it is analyzed again
    /// with aliases taking precedence. So in `SELECT sum(x) AS x … HAVING x > 1`, the last `x` means the sum.
    pub fn in_groups(&mut self, written: &ast::Expr, grouping: &Grouping) -> Result<Typed> {
        let value = self.expr(written)?;
        if !grouping.is_written && self.level().aggregates.is_empty() {
            return Ok(value);
        }
        let keys = grouping.keys.iter().map(|key| (key.expr.clone(), lit(true))).collect();
        if (Grouped { keys, lost: grouping.columns.clone() }).rewrite(value.expr.clone(), &self.level().scope).is_ok() {
            return Ok(value);
        }
        self.level_mut().prefers_aliases = true;
        let value = self.expr(written);
        self.level_mut().prefers_aliases = false;
        value
    }

    /// `GROUPING(a, b)`: a bit mask, with a 1 for each argument that is not in the row's grouping set.
    pub fn grouping(&mut self, keys: &[&ast::Expr]) -> Result<Typed> {
        let bits = keys.iter().try_fold(Typed::constant(0_i64), |bits, key| {
            let key = self.expr(key)?.expr;
            let mark = self.define(self.levels.len() - 1, |level| &mut level.grouping_marks, "grouping", key);
            let bit = case_when(vec![mark.is_null()], vec![Typed::constant(1_i64), Typed::constant(0_i64)])?;
            arithmetic::apply(Operator::Plus, arithmetic::apply(Operator::Multiply, bits, Typed::constant(2_i64))?, bit)
        });
        bits.map(Typed::widened)
    }

    pub fn add_groups(
        &mut self,
        relation: Relation,
        Grouping { keys, sets, mut columns, .. }: Grouping,
    ) -> Result<Relation> {
        let relation = self.add_elements_of(relation, keys.iter().map(|key| &key.expr))?;
        columns.extend(relation.columns());
        let (mut values, mut calls) =
            (keys.iter().cloned().map(Typed::or_text).collect::<Result<Vec<_>>>()?, self.level().aggregates.clone());
        let relation = self.prepare(relation, values.iter_mut().map(|value| &mut value.expr), "GROUP BY")?;
        let relation = self.prepare(relation, calls.iter_mut().map(|(_, call)| call), "an aggregate")?;
        // `add_key` may use a value twice: to group by it, and to output it. So compute a volatile value once,
        // beforehand.
        let mut volatile = ComputedColumns::of(&relation, &self.names);
        values
            .iter_mut()
            .filter(|value| value.expr.is_volatile())
            .for_each(|value| volatile.store("key", &mut value.expr));
        let relation = relation.extend(volatile.definitions);
        let mut groups = Groups {
            extension: ComputedColumns::of(&relation, &self.names),
            keys: Vec::new(),
            calls,
            later: Vec::new(),
        };
        let (mut replacements, mut columns_of_key) = (Vec::new(), Vec::new());
        for (written, value) in keys.iter().zip(values) {
            let (key, grouped) = groups.add_key(value, sets.len() > 1)?;
            columns_of_key.push(vec![key]);
            replacements.extend(written.literal().is_none().then(|| (written.expr.clone(), Expr::Column(grouped))));
        }
        for (mark, key) in &self.level().grouping_marks {
            let Some(position) = keys.iter().position(|known| known.expr == *key) else {
                return plan_err!("GROUPING takes keys of GROUP BY");
            };
            groups.extension.definitions.push((mark.clone(), lit(true)));
            groups.keys.push((mark.clone(), Typed::null(&super::types::Type::BOOLEAN).expr));
            columns_of_key[position].push(mark.clone());
        }
        let set_columns = |set: &Vec<usize>| {
            let mut seen = HashSet::new();
            set.iter()
                .flat_map(|position| columns_of_key[*position].clone())
                .filter(|column| seen.insert(column.clone()))
                .collect()
        };
        let sets = (sets.len() > 1).then(|| sets.iter().map(set_columns).collect());
        let relation = groups.apply(relation, sets, !self.level().has_unrepeatable_aggregate)?;
        for column in relation.columns() {
            columns.remove(&column);
        }
        self.level_mut().grouped = Some(Grouped { keys: replacements, lost: columns });
        Ok(relation)
    }
}

fn position_of(key: Typed, keys: &mut Vec<Typed>) -> usize {
    keys.iter().position(|known| known.expr == key.expr).unwrap_or_else(|| {
        keys.push(key);
        keys.len() - 1
    })
}

/// Builds an aggregation, with the projections below and above it.
pub struct Groups<'a> {
    /// The columns computed before the aggregation.
    pub extension: ComputedColumns<'a>,
    /// The grouping columns, each paired with a NULL of its type, for the grouping sets that omit the column.
    pub keys: Vec<Definition>,
    pub calls: Vec<Definition>,
    /// The columns computed after the aggregation.
    pub later: Vec<Definition>,
}

impl Groups<'_> {
    /// Adds `value` as a grouping key. Returns two columns: the one to group by, and the one that holds `value` in the
    /// output. They differ if `value` is grouped by another form of itself; see [`Typed::key`]. `may_be_left_out` says
    /// that some grouping set may omit this key.
    pub fn add_key(&mut self, value: Typed, may_be_left_out: bool) -> Result<(Column, Column)> {
        let (key, names) = (value.clone().key()?, self.extension.names);
        let column = self.extension.column("key", key.expr.clone());
        if !self.keys.iter().any(|(known, _)| *known == column) {
            self.keys.push((column.clone(), Typed::null(&key.ty).expr));
        }
        if key == value {
            return Ok((column.clone(), column));
        }
        // Different values can fall in one group, as '1 day' and '24 hours' do. Output any one of them.
        let (any, grouped) = (names.column("any"), names.column("grouped"));
        self.calls.push((any.clone(), first_value(value.expr, Vec::new())));
        let any_value = Typed { expr: any.into(), ty: value.ty };
        let any_value =
            if may_be_left_out { any_value.only_if(Expr::Column(column.clone()).is_not_null()) } else { any_value };
        self.later.push((grouped.clone(), any_value.expr));
        Ok((column, grouped))
    }

    pub fn apply(
        mut self,
        relation: Relation,
        sets: Option<Vec<Vec<Column>>>,
        is_repeatable: bool,
    ) -> Result<Relation> {
        let is_repeatable = is_repeatable && self.later.is_empty();
        // The optimizer can read a hinted JSON path from its stored column, but only if the path appears in the plan
        // node directly above the scan. When there are grouping keys to compute, that node is the projection that
        // computes them. So move the aggregates' arguments into that projection too.
        if !self.extension.definitions.is_empty() {
            for (_, call) in &mut self.calls {
                let Expr::AggregateFunction(call) = call else { continue };
                let is_computed = |argument: &&mut Expr| argument.as_literal().is_none();
                call.params
                    .args
                    .iter_mut()
                    .filter(is_computed)
                    .for_each(|argument| self.extension.store("argument", argument));
            }
        }
        let (keys, nulls): (Vec<_>, Vec<_>) = self.keys.into_iter().unzip();
        let relation = relation.extend(self.extension.definitions);
        if keys.is_empty() {
            // DataFusion needs at least one key or call in an aggregate, and at least one key for grouping sets.
            self.calls.extend(self.calls.is_empty().then(|| {
                (self.extension.names.column("rows"), datafusion::functions_aggregate::expr_fn::count(lit(1_i64)))
            }));
            let total = relation.group(keys, self.calls, is_repeatable);
            let columns = relation::Operator::Project(total.columns().iter().map(relation::unchanged).collect());
            return Ok(match sets {
                Some(sets) => {
                    Relation { operator: relation::Operator::Union, inputs: vec![total.then(columns); sets.len()] }
                }
                None => total,
            });
        }
        let sets = sets.map(|sets| GroupingSets { sets, nulls });
        Ok(relation
            .then(relation::Operator::Aggregate(Aggregate { keys, sets, calls: self.calls, is_repeatable }))
            .extend(self.later))
    }
}
