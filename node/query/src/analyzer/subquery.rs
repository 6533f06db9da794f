//! Subqueries in expressions. Each kind comes down to two: whether a relation has a row, and its only row.

use datafusion::common::{Column, JoinType, ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::{Expr, Operator, lit};
use sqlparser::ast::Query;

use super::aggregate::Aggregation;
use super::coercion::unify;
use super::comparison::{compare, compare_rows, operands};
use super::level::Level;
use super::types::{Type, Typed};
use super::{Analyzer, Table, scalar};
use crate::functions::value::ONLY_VALUE;
use crate::relation::{self, Definition, Names, Relation};

pub struct Subquery {
    /// What the outer query's expressions name.
    pub columns: Vec<Column>,
    /// Values of the outer query, which `relation` names as it would columns.
    pub operands: Vec<Definition>,
    pub relation: Relation,
    shape: Shape,
}

enum Shape {
    /// The only column is NULL unless the relation has a row.
    Exists,
    /// The relation has `columns`, and no more than one row. It lacks that row only for a left join.
    Row(JoinType),
    /// The columns are these values of the relation's first row, and then the number of its rows.
    Rows(Vec<Expr>),
}

impl Subquery {
    pub fn is_exists(&self) -> bool {
        matches!(self.shape, Shape::Exists)
    }

    /// `relation` cut down to one row for each row of `outer`, and the join that adds it.
    pub fn one_row_at_most(&self, relation: Relation, outer: &Relation, names: &Names) -> (Relation, JoinType) {
        let first = |rows: usize, relation: Relation| {
            let is_correlated = outer.columns().iter().any(|column| relation.mentioned().contains(column));
            let limit = relation::Operator::Order { keys: Vec::new(), skip: 0, fetch: Some(rows) };
            if is_correlated { relation } else { relation.then(limit) }
        };
        // Grouping by a constant gives no row where there is none. So no domain is needed to make one.
        let by_constant = |relation: Relation, key: Column, calls| {
            relation.extend(vec![(key.clone(), lit(true))]).group(vec![key], calls, true)
        };
        match &self.shape {
            Shape::Row(kind) => (relation, *kind),
            Shape::Exists => (by_constant(first(1, relation), self.columns[0].clone(), Vec::new()), JoinType::Left),
            Shape::Rows(values) => {
                let calls =
                    values.iter().map(|value| first_value(value.clone(), Vec::new())).chain([count(lit(1_i64))]);
                let calls = self.columns.iter().cloned().zip(calls).collect();
                (by_constant(first(2, relation), names.column("group"), calls), JoinType::Left)
            }
        }
    }
}

/// The join that adds the relation's only row, if it can have no more.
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

    fn has_row(&mut self, relation: Relation, operands: Vec<Definition>) -> Expr {
        let marker = self.names.column("exists");
        self.level_mut().subqueries.push(Subquery {
            columns: vec![marker.clone()],
            operands,
            relation,
            shape: Shape::Exists,
        });
        Expr::Column(marker).is_not_null()
    }

    /// The values of a subquery's only row, or NULLs if it has none.
    pub fn row_subquery(&mut self, query: &Query) -> Result<Vec<Typed>> {
        let Table { relation, outputs, .. } = self.query(query)?;
        let values = outputs.into_iter().map(|output| output.value.settled()).collect::<Result<_>>()?;
        Ok(self.only_row(relation, values, Vec::new()))
    }

    fn only_row(&mut self, relation: Relation, values: Vec<Typed>, operands: Vec<Definition>) -> Vec<Typed> {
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
        self.level_mut().subqueries.push(Subquery { columns, operands, relation, shape });
        results
    }

    /// The aggregates that `calls` makes over all of `relation`.
    fn totals<const N: usize>(
        &mut self,
        relation: Relation,
        operands: Vec<Definition>,
        calls: impl FnOnce(&mut Self, &Aggregation) -> Result<[Typed; N]>,
    ) -> Result<[Typed; N]> {
        let (relation, values) = self.within(Level::default(), |analyzer| {
            let values = calls(analyzer, &Aggregation::of_level(analyzer.levels.len() - 1))?;
            let level = analyzer.level();
            Ok((relation.group(Vec::new(), level.aggregates.clone(), !level.has_unrepeatable_aggregate), values))
        })?;
        let mut results = self.only_row(relation, values.into(), operands).into_iter();
        Ok(std::array::from_fn(|_| results.next().expect("there is one for each value")))
    }

    /// `ARRAY(SELECT …)`.
    pub fn array_subquery(&mut self, query: &Query) -> Result<Typed> {
        let Table { relation, outputs, order } = self.query(query)?;
        let [output] = &outputs[..] else { return plan_err!("ARRAY takes a subquery of one column") };
        let value = output.value.clone().settled()?;
        let [list] =
            self.totals(relation, Vec::new(), |analyzer, all| Ok([analyzer.collect(all, value, order, false)?]))?;
        let empty = scalar::list(Vec::new())?.to(&list.ty)?;
        scalar::coalesce(vec![list, empty])
    }

    /// `left op ANY (query)`: true if it holds for some row, else NULL if it is NULL for some row, else false.
    pub fn any_row(&mut self, left: Vec<Typed>, op: Operator, query: &Query) -> Result<Expr> {
        let Table { mut relation, outputs, .. } = self.query(query)?;
        let right = outputs.into_iter().map(|output| output.value.settled()).collect::<Result<Vec<_>>>()?;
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
            let (sought, mut operands) = (left[0].clone(), Vec::new());
            for value in left.iter_mut().filter(|value| value.literal().is_none()) {
                let column = self.names.column("operand");
                operands.push((column.clone(), std::mem::replace(&mut value.expr, column.into())));
            }
            let condition = compare_rows(op, left, right.clone())?;
            let is_true = self.has_row(relation.clone().filter(condition.clone()), operands.clone());
            let is_unknown = if is_simple {
                let [rows, values] =
                    self.totals(relation, Vec::new(), |analyzer, all| analyzer.counts(all, right[0].clone()))?;
                meets_null(sought, rows, values)
            } else {
                self.has_row(relation.filter(condition.is_null()), operands)
            };
            (is_true, is_unknown)
        };
        // In a filter this simplifies to conditions that joins can test.
        Ok(is_true.or(is_unknown.and(lit(ScalarValue::Boolean(None)))))
    }

    /// An order holds for some value if it holds for the least or for the greatest.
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

    /// Of the rows, and of the values that are not NULL.
    fn counts(&mut self, all: &Aggregation, value: Typed) -> Result<[Typed; 2]> {
        Ok([self.count(all, Typed::constant(1_i64), false)?, self.count(all, value, false)?])
    }

    /// `left op ANY (list)`.
    pub fn any_element(&mut self, left: Typed, op: Operator, list: Typed) -> Result<Expr> {
        let list = if list.ty.is_open() { list.to(&left.clone().settled()?.ty.list())? } else { list };
        let Some(element) = list.ty.element() else {
            return plan_err!("ANY and ALL take a subquery or an array, not {}", list.ty);
        };
        let (left, list) =
            if left.ty.is_open() && element.holds_json() { (left, list.to(&Type::TEXT.list())?) } else { (left, list) };
        let common = unify(vec![left, Typed::null(&list.ty.innermost())])?.remove(0);
        if common.ty.is_json() || common.ty == Type::INTERVAL || common.ty.data.is_nested() || element.is_list() {
            return super::unsupported(format!("ANY or ALL over {}", list.ty));
        }
        let list = list.to(&common.ty.list())?;
        Ok(Typed::call(&crate::functions::list::QUANTIFY, [common, list, Typed::constant(op.to_string())]).expr)
    }
}

/// Whether some comparison is NULL, given the subquery's counts of rows and of values.
fn meets_null(sought: Typed, rows: Typed, values: Typed) -> Expr {
    rows.expr.clone().gt(lit(0_i64)).and(sought.expr.is_null().or(values.expr.lt(rows.expr)))
}
