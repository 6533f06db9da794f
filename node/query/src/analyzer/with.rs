//! WITH queries, including recursive ones. A WITH query is inlined at each reference, but is materialized instead if:
//! - it says `MATERIALIZED`;
//! - it calls a volatile function; or
//! - it is not repeatable, is referenced more than once, and does not say `NOT MATERIALIZED`.

use std::collections::HashMap;

use datafusion::common::{Column, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use sqlparser::ast::{self, Cte, CteAsMaterialized, SetExpr, SetOperator, SetQuantifier};

use super::coercion::common_type;
use super::relation::{MAX_OPERATORS, Operator, Relation, substitute, unchanged};
use super::scope::{Scope, same_name};
use super::types::{Type, Typed};
use super::{Analyzer, Output, Table, refuse_any, unsupported};

/// Limits how often the recursive term of a WITH query is analyzed again. The term reads its own output, so whenever it
/// returns a wider type than it read, such as a `bigint` for an `integer`, it is analyzed again with the wider type as
/// input.
const MAX_WIDENINGS: usize = 3;

pub struct WithQuery {
    name: String,
    table: Table,
    uses: usize,
}

impl Analyzer<'_> {
    pub fn define_with_queries(
        &mut self,
        ast::With { with_token: _, recursive, cte_tables }: &ast::With,
    ) -> Result<()> {
        let first = self.with_queries.len();
        for written in cte_tables {
            let Cte { alias, query, from: None, materialized, closing_paren_token: _ } = written else {
                return unsupported(written);
            };
            let name = &alias.name.value;
            if self.with_queries[first..].iter().any(|known| same_name(&known.name, name)) {
                return plan_err!("WITH names {name:?} twice");
            }
            let mut table =
                if *recursive && names_table(query, name) { self.recursive(alias, query)? } else { self.query(query)? };
            table.outputs = renamed(table.outputs, alias)?;
            let is_once = match materialized {
                Some(CteAsMaterialized::Materialized) => true,
                Some(CteAsMaterialized::NotMaterialized) => !table.relation.is_deterministic(),
                None if !table.relation.is_deterministic() => true,
                None => !table.relation.is_repeatable() && self.sql.times_named(name) > 1,
            };
            if is_once {
                let columns = used_columns(&table).iter().map(unchanged).collect();
                table.relation = table.relation.then(Operator::Project(columns)).materialized();
            }
            self.with_queries.push(WithQuery { name: name.clone(), table, uses: 0 });
        }
        Ok(())
    }

    /// Inlines the WITH query `name`, if there is one, with fresh names for its output columns.
    pub fn with_query(&mut self, name: &str) -> Result<Option<Table>> {
        let Some(query) = self.with_queries.iter_mut().rfind(|query| same_name(&query.name, name)) else {
            return Ok(None);
        };
        query.uses += 1;
        self.copied_operators += query.table.relation.parts().count();
        if self.copied_operators > MAX_OPERATORS {
            return plan_err!("the query has too many WITH queries within each other");
        }
        let mut table = query.table.clone();
        let copies: Vec<_> =
            used_columns(&table).into_iter().map(|column| (self.names.column(&column.name), column)).collect();
        let replacements: HashMap<_, _> =
            copies.iter().map(|(copy, column)| (column.clone(), Expr::Column(copy.clone()))).collect();
        for expr in table
            .outputs
            .iter_mut()
            .map(|output| &mut output.value.expr)
            .chain(table.order.iter_mut().map(|key| &mut key.expr))
        {
            *expr = substitute(std::mem::take(expr), &replacements)?;
        }
        table.relation = table
            .relation
            .then(Operator::Project(copies.into_iter().map(|(copy, column)| (copy, column.into())).collect()));
        Ok(Some(table))
    }

    fn recursive(&mut self, alias: &ast::TableAlias, query: &ast::Query) -> Result<Table> {
        let ast::Query {
            with,
            body,
            order_by,
            limit_clause,
            fetch,
            locks,
            for_clause,
            settings: _,
            format_clause,
            pipe_operators,
        } = query;
        let has_tail = order_by.is_some()
            || limit_clause.is_some()
            || fetch.is_some()
            || !locks.is_empty()
            || for_clause.is_some()
            || format_clause.is_some();
        refuse_any([
            (with.is_some(), "WITH within a recursive query"),
            (has_tail || !pipe_operators.is_empty(), "a clause after a recursive UNION"),
        ])?;
        let SetExpr::SetOperation {
            left,
            op: SetOperator::Union,
            set_quantifier: quantifier @ (SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None),
            right,
        } = &**body
        else {
            return plan_err!(
                "the recursive query {} must be a non-recursive term, UNION, and a recursive term",
                alias.name
            );
        };
        let start = self.body(left)?;
        let values = renamed(start.outputs, alias)?;
        let mut types =
            values.iter().map(|output| Ok(output.value.clone().or_text()?.ty)).collect::<Result<Vec<_>>>()?;
        let name = self.names.column("recursive");
        let typed = |columns: &[Column], types: &[Type]| {
            let output = |((Output { name, .. }, column), ty): ((&Output, &Column), &Type)| Output {
                name: name.clone(),
                value: Typed { expr: column.clone().into(), ty: ty.clone() },
            };
            values.iter().zip(columns).zip(types).map(output).collect()
        };
        let [latest, columns] =
            [(); 2].map(|()| Vec::from_iter(values.iter().map(|output| self.names.column(&output.name))));
        let mut widenings = 0;
        let step = loop {
            let relation = Relation::leaf(Operator::WorkTable { name: name.clone(), columns: latest.clone() });
            let table = Table { relation, outputs: typed(&latest, &types), order: Vec::new() };
            self.with_queries.push(WithQuery { name: alias.name.value.clone(), table, uses: 0 });
            let step = self.body(right)?;
            if self.with_queries.pop().is_some_and(|query| query.uses > 1) || step.outputs.len() != types.len() {
                return plan_err!(
                    "the recursive term of {} must name it once, and have as many columns as the first term",
                    alias.name
                );
            }
            let wider = types
                .iter()
                .zip(&step.outputs)
                .map(|(ty, output)| widened(ty, &output.value.ty))
                .collect::<Result<Vec<_>>>()?;
            if wider == types || widenings == MAX_WIDENINGS {
                break step;
            }
            (types, widenings) = (wider, widenings + 1);
        };
        let branch = |relation: Relation, outputs: &[Output]| {
            let values = outputs.iter().zip(&types).map(|(output, ty)| Ok(output.value.clone().to(ty)?.expr));
            Ok(relation
                .then(Operator::Project(columns.iter().cloned().zip(values.collect::<Result<Vec<_>>>()?).collect())))
        };
        let inputs = [branch(start.relation, &values), branch(step.relation, &step.outputs)]
            .into_iter()
            .collect::<Result<_>>()?;
        let is_distinct = *quantifier != SetQuantifier::All;
        let is_keyed = |ty: &Type| ty.is_json() || *ty == Type::INTERVAL;
        refuse_any([(
            is_distinct && types.iter().any(is_keyed),
            "a recursive UNION without ALL on JSON or intervals",
        )])?;
        Ok(Table {
            relation: Relation { operator: Operator::Recursive { name, is_distinct }, inputs },
            outputs: typed(&columns, &types),
            order: Vec::new(),
        })
    }
}

/// Returns the type to give a recursive query's column when its recursive term is analyzed again. `known` is the type
/// that the term read, and `step` is the type that it returned. A decimal that has grown goes straight to the widest
/// decimal type, because a sum or a product would add more digits on every further analysis.
fn widened(known: &Type, step: &Type) -> Result<Type> {
    let common = common_type([known, step].into_iter())?;
    Ok(if common.data.is_decimal() && common.data != known.data {
        Type::from(crate::functions::decimal::NUMERIC).with(common.kind)
    } else {
        common
    })
}

fn renamed(outputs: Vec<Output>, alias: &ast::TableAlias) -> Result<Vec<Output>> {
    Ok(Scope::of(None, outputs).renamed(Some(alias))?.all().map(super::scope::Item::output).collect())
}

/// The columns of the relation that the outputs or the order refer to.
fn used_columns(table: &Table) -> Vec<Column> {
    let exprs = table.outputs.iter().map(|output| &output.value.expr).chain(table.order.iter().map(|key| &key.expr));
    let used: std::collections::HashSet<_> = exprs.flat_map(Expr::column_refs).collect();
    table.relation.columns().into_iter().filter(|column| used.contains(column)).collect()
}

fn names_table(query: &ast::Query, name: &str) -> bool {
    crate::sql::times_named(query, name) > 0
}
