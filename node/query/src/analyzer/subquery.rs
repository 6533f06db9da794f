//! Subqueries in expressions. Every kind (scalar, EXISTS, IN, ANY, ALL, ARRAY) is reduced to two primitives: whether a
//! relation has any row, and the values of its only row.

use datafusion::common::{JoinType, ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Operator, lit};
use sqlparser::ast::Query;

use super::aggregate::Aggregation;
use super::apply::{Shape, Subquery};
use super::coercion::unify;
use super::comparison::{compare, compare_rows, operands};
use super::relation::{self, Definition, Relation};
use super::types::{Type, Typed};
use super::{Analyzer, Table, construct};
use crate::functions::value::ONLY_VALUE;

/// If `relation` provably has at most one row, returns how to join it to the outer query: with an inner join if it
/// always has a row, and a left join otherwise. `None` if it may have several rows.
fn single_row_join(relation: &Relation) -> Option<JoinType> {
    use relation::Operator::{Aggregate, Extend, Filter, OneRow, Order, Project, Window};
    match &relation.operator {
        OneRow => Some(JoinType::Inner),
        Aggregate(aggregate) if aggregate.keys.is_empty() && aggregate.sets.is_none() => Some(JoinType::Inner),
        Order { fetch: Some(..=1), .. } => Some(JoinType::Left),
        Extend(_) | Project(_) | Window(_) => single_row_join(&relation.inputs[0]),
        Filter(_) | Order { .. } => single_row_join(&relation.inputs[0]).map(|_| JoinType::Left),
        _ => None,
    }
}

impl Analyzer<'_> {
    pub fn exists(&mut self, query: &Query) -> Result<Expr> {
        let Table { relation, .. } = self.query(query)?;
        Ok(self.has_row(relation, Vec::new()))
    }

    fn has_row(&mut self, relation: Relation, outer_values: Vec<Definition>) -> Expr {
        let marker = self.names.column("exists");
        self.level_mut().subqueries.push(Subquery {
            columns: vec![marker.clone()],
            outer_values,
            relation,
            shape: Shape::Exists,
        });
        Expr::Column(marker).is_not_null()
    }

    /// A scalar or row subquery: the values of its only row, or NULLs if it has none.
    pub fn row_subquery(&mut self, query: &Query) -> Result<Vec<Typed>> {
        let Table { relation, outputs, .. } = self.query(query)?;
        let values = outputs.into_iter().map(|output| output.value.or_text()).collect::<Result<_>>()?;
        Ok(self.only_row(relation, values, Vec::new()))
    }

    fn only_row(&mut self, relation: Relation, values: Vec<Typed>, outer_values: Vec<Definition>) -> Vec<Typed> {
        let mut columns: Vec<_> = values.iter().map(|_| self.names.column("subquery")).collect();
        let results = columns
            .iter()
            .zip(&values)
            .map(|(column, value)| Typed { expr: column.clone().into(), ty: value.ty.clone() });
        let (mut results, exprs) = (results.collect::<Vec<_>>(), values.into_iter().map(|value| value.expr));
        let (relation, shape) = match single_row_join(&relation) {
            Some(kind) => (
                relation.then(relation::Operator::Project(columns.iter().cloned().zip(exprs).collect())),
                Shape::Row(kind),
            ),
            None => {
                let rows = self.names.column("rows");
                for result in &mut results {
                    result.expr = ONLY_VALUE.call(vec![std::mem::take(&mut result.expr), rows.clone().into()]);
                }
                columns.push(rows);
                (relation, Shape::Rows(exprs.collect()))
            }
        };
        self.level_mut().subqueries.push(Subquery { columns, outer_values, relation, shape });
        results
    }

    /// Adds a subquery that aggregates all of `relation`, and returns its results. `calls` builds the aggregate calls.
    fn totals<const N: usize>(
        &mut self,
        relation: Relation,
        outer_values: Vec<Definition>,
        calls: impl FnOnce(&mut Self, &Aggregation) -> Result<[Typed; N]>,
    ) -> Result<[Typed; N]> {
        let (relation, values) = self.within(Default::default(), |analyzer| {
            let values = calls(analyzer, &Aggregation::of_level(analyzer.levels.len() - 1))?;
            let level = analyzer.level();
            Ok((relation.group(Vec::new(), level.aggregates.clone(), !level.has_unrepeatable_aggregate), values))
        })?;
        let mut results = self.only_row(relation, values.into(), outer_values).into_iter();
        Ok(std::array::from_fn(|_| results.next().expect("there is one for each value")))
    }

    /// `ARRAY(SELECT …)`.
    pub fn array_subquery(&mut self, query: &Query) -> Result<Typed> {
        let Table { relation, outputs, order } = self.query(query)?;
        let [output] = &outputs[..] else { return plan_err!("ARRAY takes a subquery of one column") };
        let value = output.value.clone().or_text()?;
        let [list] =
            self.totals(relation, Vec::new(), |analyzer, all| Ok([analyzer.collect(all, value, order, false)?]))?;
        let empty = construct::list(Vec::new())?.to(&list.ty)?;
        construct::coalesce(vec![list, empty])
    }

    /// `left op ANY (query)`, in three-valued logic: true if the comparison is true for some row, else NULL if it is
    /// NULL for some row, else false.
    pub fn any_row(&mut self, left: Vec<Typed>, op: Operator, query: &Query) -> Result<Expr> {
        let Table { mut relation, outputs, .. } = self.query(query)?;
        let right = outputs.into_iter().map(|output| output.value.or_text()).collect::<Result<Vec<_>>>()?;
        if left.len() != right.len() {
            return plan_err!("{} values cannot be compared with a subquery of {} columns", left.len(), right.len());
        }
        let pairs = left.into_iter().zip(right).map(|(left, right)| operands(left, right));
        let (mut left, right): (Vec<_>, Vec<_>) = pairs.collect::<Result<Vec<_>>>()?.into_iter().unzip();
        let is_simple = right.len() == 1 && !left[0].expr.is_volatile();
        let (is_true, is_unknown) = if is_simple && op != Operator::Eq {
            self.any_by_extremes(left.remove(0), op, relation, right[0].clone())?
        } else {
            if !relation.is_repeatable() {
                relation = relation.materialized();
            }
            let (sought, mut outer_values) = (left[0].clone(), Vec::new());
            for value in left.iter_mut().filter(|value| value.literal().is_none()) {
                let column = self.names.column("operand");
                outer_values.push((column.clone(), std::mem::replace(&mut value.expr, column.into())));
            }
            let condition = compare_rows(op, left, right.clone())?;
            let is_true = self.has_row(relation.clone().filter(condition.clone()), outer_values.clone());
            let is_unknown = if is_simple {
                let [rows, values] =
                    self.totals(relation, Vec::new(), |analyzer, all| analyzer.counts(all, right[0].clone()))?;
                meets_null(sought, rows, values)
            } else {
                self.has_row(relation.filter(condition.is_null()), outer_values)
            };
            (is_true, is_unknown)
        };
        // `is_true OR (is_unknown AND NULL)` is true if `is_true`, else NULL if `is_unknown`, else false. It is written
        // with AND and OR because in a filter, where NULL acts as false, that form simplifies to conditions that can
        // become semi and anti joins.
        Ok(is_true.or(is_unknown.and(lit(ScalarValue::Boolean(None)))))
    }

    /// Plans `sought op ANY (subquery)`, where `op` is `<`, `<=`, `>`, `>=` or `<>`. Such a comparison is true for some
    /// row exactly if it is true for the subquery's minimum or maximum, so `sought` is compared with only those two
    /// values. Returns two conditions: whether the comparison is true for some row, and whether it is NULL for some
    /// row.
    fn any_by_extremes(
        &mut self,
        sought: Typed,
        op: Operator,
        relation: Relation,
        value: Typed,
    ) -> Result<(Expr, Expr)> {
        let [rows, values, least, greatest] = self.totals(relation, Vec::new(), |analyzer, all| {
            let [rows, values] = analyzer.counts(all, value.clone())?;
            Ok([rows, values, analyzer.extreme(all, "min", value.clone())?, analyzer.extreme(all, "max", value)?])
        })?;
        let holds = |extreme| compare(op, sought.clone(), extreme);
        let is_true = holds(least)?.or(holds(greatest)?).is_true();
        Ok((is_true, meets_null(sought, rows, values)))
    }

    /// `count(*)` and `count(value)`.
    fn counts(&mut self, all: &Aggregation, value: Typed) -> Result<[Typed; 2]> {
        Ok([self.count(all, Typed::constant(1_i64), false)?, self.count(all, value, false)?])
    }

    /// `left op ANY (list)`.
    pub fn any_element(&mut self, left: Typed, op: Operator, list: Typed) -> Result<Expr> {
        let list = if list.ty.is_untyped() { list.to(&left.clone().or_text()?.ty.list())? } else { list };
        let Some(element) = list.ty.element() else {
            return plan_err!("ANY and ALL take a subquery or an array, not {}", list.ty);
        };
        let (left, list) = if left.ty.is_untyped() && element.holds_json() {
            (left, list.to(&Type::TEXT.list())?)
        } else {
            (left, list)
        };
        let common = unify(vec![left, Typed::null(&list.ty.innermost())])?.remove(0);
        if common.ty.is_json() || common.ty == Type::INTERVAL || common.ty.data.is_nested() || element.is_list() {
            return super::unsupported(format!("ANY or ALL over {}", list.ty));
        }
        let list = list.to(&common.ty.list())?;
        Ok(Typed::call(&crate::functions::list::QUANTIFY, [common, list, Typed::constant(op.to_string())]).expr)
    }
}

/// Whether comparing `sought` with some row of the subquery gives NULL. `rows` and `values` are the subquery's
/// `count(*)` and `count(value)`.
fn meets_null(sought: Typed, rows: Typed, values: Typed) -> Expr {
    rows.expr.clone().gt(lit(0_i64)).and(sought.expr.is_null().or(values.expr.lt(rows.expr)))
}
