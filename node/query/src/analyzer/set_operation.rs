//! UNION, INTERSECT and EXCEPT.

use arrow::datatypes::DataType;
use datafusion::common::{Column, plan_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::{Expr, lit};
use sqlparser::ast::{SetOperator, SetQuantifier};

use super::coercion::unify;
use super::grouping::Groups;
use super::relation::{Operator, Relation, substitute};
use super::scope::same_name;
use super::types::{Type, Typed};
use super::{Analyzer, ComputedColumns, Output, Table, unsupported};

impl Analyzer<'_> {
    pub fn set_operation(
        &self,
        mut left: Table,
        op: SetOperator,
        quantifier: SetQuantifier,
        mut right: Table,
    ) -> Result<Table> {
        use SetQuantifier::{All, AllByName, ByName, DistinctByName};
        if matches!(quantifier, ByName | AllByName | DistinctByName) {
            if op != SetOperator::Union {
                return unsupported(format!("{op} {quantifier}"));
            }
            align_by_name(&mut left.outputs, &mut right.outputs);
        }
        if left.outputs.len() != right.outputs.len() {
            return plan_err!("the sides of {op} have {} and {} columns", left.outputs.len(), right.outputs.len());
        }
        match (op, matches!(quantifier, All | AllByName)) {
            (SetOperator::Union, true) => self.union(left, right),
            (SetOperator::Union, false) => self.distinct(self.union(left, right)?),
            (_, keeps_repeats) => self.by_counts(left, right, op == SetOperator::Intersect, keeps_repeats),
        }
    }

    fn union(&self, left: Table, right: Table) -> Result<Table> {
        let (mut outputs, mut sides) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (Output { name, value }, other) in left.outputs.into_iter().zip(right.outputs) {
            let (column, values) = (self.names.column(&name), unify(vec![value, other.value])?);
            outputs.push(Output { name, value: Typed { expr: column.clone().into(), ty: values[0].ty.clone() } });
            sides.iter_mut().zip(values).for_each(|(side, value)| side.push((column.clone(), value.expr)));
        }
        let mut inputs = Vec::new();
        for (relation, definitions) in [left.relation, right.relation].into_iter().zip(sides) {
            inputs.extend(branches(relation, definitions)?);
        }
        Ok(Table { relation: Relation { operator: Operator::Union, inputs }, outputs, order: Vec::new() })
    }

    /// INTERSECT or EXCEPT. Counts how often each distinct row occurs on each side, and derives from the two counts how
    /// many times to output it.
    fn by_counts(&self, mut left: Table, mut right: Table, intersects: bool, keeps_repeats: bool) -> Result<Table> {
        let mark = |value: Typed| Output { name: "side".to_owned(), value };
        let (present, absent) = (mark(Typed::constant(true)), mark(Typed::null(&Type::BOOLEAN)));
        left.outputs.extend([present.clone(), absent.clone()]);
        right.outputs.extend([absent, present]);
        let Table { relation, mut outputs, .. } = self.union(left, right)?;
        let counts = [self.names.column("left"), self.names.column("right")];
        let marks = outputs.split_off(outputs.len() - 2).into_iter().map(|mark| count(mark.value.expr));
        let calls = counts.iter().cloned().zip(marks).collect();
        let mut groups = Groups {
            extension: ComputedColumns::of(&relation, &self.names),
            keys: Vec::new(),
            calls,
            later: Vec::new(),
        };
        for output in &mut outputs {
            output.value = output.value.clone().or_text()?;
            output.value.expr = groups.add_key(output.value.clone(), false)?.1.into();
        }
        let (relation, [left, right]) = (groups.apply(relation, None, true)?, counts.map(Expr::Column));
        let relation = match (intersects, keeps_repeats) {
            (true, false) => relation.filter(left.gt(lit(0_i64)).and(right.gt(lit(0_i64)))),
            (false, false) => relation.filter(left.gt(lit(0_i64)).and(right.eq(lit(0_i64)))),
            (true, true) => self.repeated(
                relation,
                self.scalar("least", [left, right].map(|count| Typed::new(count, Type::BIGINT)).into())?,
            )?,
            (false, true) => self.repeated(relation, Typed::new(left - right, Type::BIGINT))?,
        };
        Ok(Table { relation, outputs, order: Vec::new() })
    }

    fn repeated(&self, relation: Relation, times: Typed) -> Result<Relation> {
        let (copies, numbers) = (self.names.column("copy"), self.series(vec![Typed::constant(1_i64), times])?);
        Ok(relation.extend(vec![(copies.clone(), numbers.expr)]).then(Operator::Unnest(vec![copies])))
    }
}

/// Projects `relation` to `definitions`, as input for a union. If `relation` is itself a union, each of its branches is
/// projected and returned, so that a long chain of UNIONs stays flat.
fn branches(relation: Relation, definitions: Vec<(Column, Expr)>) -> Result<Vec<Relation>> {
    if !matches!(relation.operator, Operator::Union) {
        return Ok(vec![relation.then(Operator::Project(definitions))]);
    }
    let redefine = |mut branch: Relation| {
        let Operator::Project(own) = branch.operator else {
            return Ok(branch.then(Operator::Project(definitions.clone())));
        };
        let own = own.into_iter().collect();
        let composed = definitions.iter().map(|(column, expr)| Ok((column.clone(), substitute(expr.clone(), &own)?)));
        branch.operator = Operator::Project(composed.collect::<Result<_>>()?);
        Ok(branch)
    };
    relation.inputs.into_iter().map(redefine).collect()
}

/// For `UNION BY NAME`: gives both sides the same columns in the same order, with NULL for a column that a side lacks.
fn align_by_name(left: &mut Vec<Output>, right: &mut Vec<Output>) {
    let null = |name: &str| Output { name: name.to_owned(), value: Typed::null(&DataType::Null.into()) };
    let mut rest = std::mem::take(right);
    for Output { name, .. } in left.iter() {
        right.push(
            rest.iter()
                .position(|other| same_name(&other.name, name))
                .map_or_else(|| null(name), |position| rest.remove(position)),
        );
    }
    left.extend(rest.iter().map(|output| null(&output.name)));
    right.append(&mut rest);
}
