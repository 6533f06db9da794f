//! `ASOF JOIN`: pairs each left row with the nearest right row of its keys, before or after it.
//!
//! Comparing all pairs with equal keys would take quadratic time. So the rows of both sides are put together, and sorted
//! by keys and time. Each right row then begins a *run* of the left rows that it is nearest to, and a window function
//! copies its columns to them.

use datafusion::common::{Column, plan_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_window::nth_value::first_value_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, SortExpr, WindowFrame, WindowFunctionDefinition, lit};
use sqlparser::ast::{self, BinaryOperator, JoinConstraint, JoinOperator};

use super::Input;
use super::comparison::operands;
use super::join_tree::JoinTree;
use super::level::Level;
use super::relation::{Operator, Relation};
use super::scope::{Item, Reach, Scope};
use super::types::{Type, Typed};
use super::{Analyzer, unsupported};

const FORM: &str =
    "ASOF JOIN takes equalities and one inequality, each between a left and a right value, joined by AND";

/// `left op right`.
struct Comparison {
    left: Typed,
    op: BinaryOperator,
    right: Typed,
}

fn conjuncts(condition: &ast::Expr) -> Vec<&ast::Expr> {
    match condition {
        ast::Expr::Nested(inner) => conjuncts(inner),
        ast::Expr::BinaryOp { left, op: BinaryOperator::And, right } => [conjuncts(left), conjuncts(right)].concat(),
        other => vec![other],
    }
}

fn window(function: impl Into<WindowFunctionDefinition>, value: Expr, groups: &[Expr], order: &[SortExpr]) -> Expr {
    let mut call = WindowFunction::new(function, vec![value]);
    (call.params.partition_by, call.params.order_by) = (groups.to_vec(), order.to_vec());
    call.params.window_frame = WindowFrame::new(Some(true));
    call.into()
}

impl Analyzer<'_> {
    pub fn asof_join(&mut self, left: Input, right: Input, operator: &JoinOperator) -> Result<Input> {
        let (keeps_unmatched, constraint) = match operator {
            JoinOperator::Join(on) | JoinOperator::Inner(on) => (false, on),
            JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (true, on),
            _ => return unsupported("an ASOF JOIN that is neither inner nor left"),
        };
        if keeps_unmatched {
            self.note_padded(&right.scope);
        }
        let sides = [left.joins.into_relation(&[], &self.names)?, right.joins.into_relation(&[], &self.names)?];
        let (mut scopes, mut comparisons) = ([left.scope, right.scope], Vec::new());
        match constraint {
            JoinConstraint::Using(names) => {
                let mut merged = Vec::new();
                for (position, name) in names.iter().enumerate() {
                    let name = name.0.last().and_then(|name| name.as_ident()).map_or("", |name| &name.value);
                    let (left, right) = (scopes[0].merge(name)?, scopes[1].merge(name)?);
                    let op = if position + 1 < names.len() { BinaryOperator::Eq } else { BinaryOperator::GtEq };
                    comparisons.push(Comparison { left: left.value.clone(), op, right: right.value });
                    merged.push(Item { tables: Vec::new(), reach: Reach::Everywhere, ..left });
                }
                scopes[0].0.splice(0..0, merged);
            }
            JoinConstraint::On(condition) => {
                let both = Level::of(Scope([&scopes[0].0[..], &scopes[1].0].concat()));
                comparisons = self.within(both, |analyzer| {
                    conjuncts(condition).into_iter().map(|written| analyzer.across(written, &sides)).collect()
                })?;
            }
            _ => return plan_err!("{FORM}"),
        }
        let inequalities = Vec::from_iter(comparisons.extract_if(.., |it| it.op != BinaryOperator::Eq));
        let Ok([time]) = <[_; 1]>::try_from(inequalities) else { return plan_err!("{FORM}") };
        self.nearest(sides, scopes, comparisons, time, keeps_unmatched)
    }

    /// Analyzes one comparison of ON, and turns it so that its left operand is of the left side.
    fn across(&mut self, written: &ast::Expr, sides: &[Relation; 2]) -> Result<Comparison> {
        use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq};
        let ast::Expr::BinaryOp { left, op, right } = written else { return plan_err!("{FORM}") };
        let pairs = [(Eq, Eq), (Gt, Lt), (GtEq, LtEq), (Lt, Gt), (LtEq, GtEq)];
        let Some((op, swapped)) = pairs.into_iter().find(|(known, _)| known == op) else { return plan_err!("{FORM}") };
        let (left, right) = (self.expr(left)?, self.expr(right)?);
        let is_of = |value: &Typed, side: usize| {
            let (columns, available) = (value.expr.column_refs(), sides[side].columns());
            !columns.is_empty() && columns.iter().all(|column| available.contains(column)) && !value.expr.is_volatile()
        };
        match (is_of(&left, 0) && is_of(&right, 1), is_of(&right, 0) && is_of(&left, 1)) {
            (true, _) => Ok(Comparison { left, op, right }),
            (_, true) => Ok(Comparison { left: right, op: swapped, right: left }),
            _ => plan_err!("{FORM}"),
        }
    }

    fn nearest(
        &self,
        [left, right]: [Relation; 2],
        mut scopes: [Scope; 2],
        equalities: Vec<Comparison>,
        time: Comparison,
        keeps_unmatched: bool,
    ) -> Result<Input> {
        let ascends = matches!(time.op, BinaryOperator::Gt | BinaryOperator::GtEq);
        let takes_ties = matches!(time.op, BinaryOperator::GtEq | BinaryOperator::LtEq);
        let (mut definitions, mut can_match) = ([Vec::new(), Vec::new()], lit(true));
        let mut define = |hint: &str, values: [Expr; 2]| -> Column {
            let column = self.names.column(hint);
            definitions.iter_mut().zip(values).for_each(|(side, value)| side.push((column.clone(), value)));
            column
        };
        let mut keys = Vec::new();
        for Comparison { left, op: _, right } in equalities.into_iter().chain([time]) {
            let (left, right) = operands(left, right)?;
            can_match = can_match.and(right.expr.clone().is_not_null());
            keys.push(Expr::Column(define("key", [left.key()?.expr, right.key()?.expr])));
        }
        let time = keys.pop().unwrap_or_default();
        let marker = Expr::Column(define("is_right", [Typed::null(&Type::BOOLEAN).expr, lit(true)]));
        for (side, scope) in scopes.iter_mut().enumerate() {
            for item in &mut scope.0 {
                let mut values = [item.value.expr.clone(), Typed::null(&item.value.ty).expr];
                values.rotate_left(side);
                item.value.expr = define(&item.name, values).into();
            }
        }
        let sides = [left, right.filter(can_match)].into_iter().zip(definitions);
        let inputs = sides.map(|(side, definitions)| side.then(Operator::Project(definitions))).collect();

        // A left row without a time sorts first, where no run has begun.
        let (run, order) =
            (self.names.column("run"), [time.sort(ascends, true), marker.clone().sort(true, !takes_ties)]);
        let runs = vec![(run.clone(), window(count_udaf(), marker.clone(), &keys, &order))];
        keys.push(run.clone().into());
        let mut copies = Vec::new();
        for item in &mut scopes[1].0 {
            let copy = self.names.column(&item.name);
            let value = std::mem::replace(&mut item.value.expr, copy.clone().into());
            copies.push((copy, window(first_value_udwf(), value, &keys, &[marker.clone().sort(true, false)])));
        }
        let is_kept =
            if keeps_unmatched { marker.is_null() } else { marker.is_null().and(Expr::from(run).gt(lit(0_i64))) };
        let union = Relation { operator: Operator::Union, inputs };
        let relation = union.then(Operator::Window(runs)).then(Operator::Window(copies)).filter(is_kept);
        let [Scope(left), Scope(right)] = scopes;
        Ok(Input { joins: JoinTree::Item(relation), scope: Scope([left, right].concat()), order: Vec::new() })
    }
}
