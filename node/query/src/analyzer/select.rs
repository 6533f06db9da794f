//! Analyzes one SELECT, clause by clause in SQL's logical order of evaluation.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, lit};
use sqlparser::ast::{
    self, Distinct, ExceptSelectItem, ExcludeSelectItem, GroupByExpr, IlikeSelectItem, NamedWindowDefinition,
    ReplaceSelectElement, ReplaceSelectItem, SelectFlavor, SelectItem, SelectItemQualifiedWildcardKind,
    WildcardAdditionalOptions,
};

use super::Input;
use super::level::Level;
use super::operator::{Pattern, matches};
use super::scope::{Item, Reach, same_name};
use super::tail::Tail;
use super::types::Typed;
use super::{Analyzer, ComputedColumns, Output, Table, refuse_any, unsupported};
use crate::expr::simplify;
use crate::functions::value::{PREWHERE, TAGGED};

/// The clauses of a SELECT, other than FROM, ORDER BY and the limits.
#[derive(Default)]
pub struct Clauses<'a> {
    /// Whether the select list starts with an implicit `*`, before `items`.
    pub keeps_input: bool,
    pub items: &'a [SelectItem],
    pub distinct: Option<&'a Distinct>,
    pub prewhere: Option<&'a ast::Expr>,
    pub condition: Option<&'a ast::Expr>,
    pub group_by: Option<&'a GroupByExpr>,
    pub having: Option<&'a ast::Expr>,
    pub windows: &'a [NamedWindowDefinition],
    pub qualify: Option<&'a ast::Expr>,
}

impl Analyzer<'_> {
    pub fn select(&mut self, select: &ast::Select, tail: &Tail<'_>) -> Result<Table> {
        let ast::Select {
            select_token: _,
            optimizer_hints,
            distinct,
            select_modifiers,
            top,
            top_before_distinct: _,
            projection,
            exclude,
            into,
            from,
            lateral_views,
            prewhere,
            selection,
            connect_by,
            group_by,
            cluster_by,
            distribute_by,
            sort_by,
            having,
            named_window,
            qualify,
            window_before_qualify: _,
            value_table_mode,
            flavor,
        } = select;
        refuse_any([
            (!optimizer_hints.is_empty(), "a hint for the optimizer"),
            (select_modifiers.is_some(), "a modifier after SELECT"),
            (top.is_some(), "TOP"),
            (exclude.is_some(), "EXCLUDE after a select list"),
            (into.is_some(), "SELECT INTO, which is DDL,"),
            (!lateral_views.is_empty(), "LATERAL VIEW"),
            (!connect_by.is_empty(), "CONNECT BY"),
            (!cluster_by.is_empty(), "CLUSTER BY"),
            (!distribute_by.is_empty(), "DISTRIBUTE BY"),
            (!sort_by.is_empty(), "SORT BY"),
            (value_table_mode.is_some(), "SELECT AS"),
        ])?;
        let clauses = Clauses {
            keeps_input: *flavor == SelectFlavor::FromFirstNoSelect,
            items: projection,
            distinct: distinct.as_ref(),
            prewhere: prewhere.as_ref(),
            condition: selection.as_ref(),
            group_by: Some(group_by),
            having: having.as_ref(),
            windows: named_window,
            qualify: qualify.as_ref(),
        };
        let input = self.from(from)?;
        self.select_from(input, &clauses, tail)
    }

    pub fn select_from(
        &mut self,
        Input { joins, scope, order }: Input,
        clauses: &Clauses<'_>,
        tail: &Tail<'_>,
    ) -> Result<Table> {
        self.within(Level { input_order: order, ..Level::of(scope) }, |analyzer| {
            let first = clauses.prewhere.map(|condition| analyzer.condition(condition)).transpose()?;
            let first = first
                .map(|first| if analyzer.level().subqueries.is_empty() { PREWHERE.call(vec![first]) } else { first });
            let condition = clauses.condition.map_or(Ok(lit(true)), |condition| analyzer.condition(condition))?;
            let simplified = simplify::condition(condition.clone())?;
            let relation = joins.into_relation(&split_conjunction(&simplified), &analyzer.names)?;
            let relation = analyzer.filter(
                relation,
                first.into_iter().rfold(condition, |rest, first| first.and(rest)),
                "WHERE",
            )?;
            analyzer.select_rows(relation, clauses, tail)
        })
    }

    /// Analyzes everything that is evaluated after WHERE.
    fn select_rows(
        &mut self,
        mut relation: crate::analyzer::relation::Relation,
        clauses: &Clauses<'_>,
        tail: &Tail<'_>,
    ) -> Result<Table> {
        self.name_windows(clauses.windows)?;
        let mut outputs: Vec<_> = self.level().scope.all().filter(|_| clauses.keeps_input).map(Item::output).collect();
        for item in clauses.items {
            outputs.extend(self.select_item(item)?);
        }
        tag_repeated_draws(&mut outputs);
        self.level_mut().aliases.clone_from(&outputs);
        let grouping = self.group_by(clauses.group_by, &relation)?;
        let after_grouping = |analyzer: &mut Self, condition| {
            Result::<_>::Ok(analyzer.in_groups(condition, &grouping)?.into_boolean()?.expr)
        };
        let having = clauses.having.map(|condition| after_grouping(self, condition)).transpose()?;
        let qualify = clauses.qualify.map(|condition| after_grouping(self, condition)).transpose()?;
        let mut keys = self.tail_keys(tail, clauses.distinct, &grouping)?;

        let level = self.level();
        if grouping.is_written || having.is_some() || !level.aggregates.is_empty() || !level.grouping_marks.is_empty() {
            relation = self.add_groups(relation, grouping)?;
            relation = self.filter(relation, having.unwrap_or(lit(true)), "HAVING")?;
        } else if keys.order.is_empty() && matches!(clauses.distinct, None | Some(Distinct::All)) {
            keys.order.clone_from(&level.input_order);
        }
        relation = self.add_windows(relation)?;
        relation = self.filter(relation, qualify.unwrap_or(lit(true)), "QUALIFY")?;
        let is_distinct_on = matches!(clauses.distinct, Some(Distinct::On(_)));
        refuse_any([(
            is_distinct_on && !tail.order.is_empty() && !self.level().elements.is_empty(),
            "a set-returning function with DISTINCT ON and ORDER BY",
        )])?;
        relation = self.add_elements(relation)?;

        let mut values: Vec<_> = outputs
            .iter_mut()
            .filter(|output| !output.value.ty.is_untyped() || output.value.literal().is_none())
            .map(|output| (output.name.as_str(), &mut output.value.expr))
            .collect();
        values.extend(keys.values_mut().map(|value| ("key", value)));
        relation = self.prepare(relation, values.iter_mut().map(|(_, value)| &mut **value), "the select list")?;
        let mut extension = ComputedColumns::of(&relation, &self.names);
        // Equal expressions share one column, even if they are volatile. So `SELECT random() … ORDER BY random()` sorts
        // by the value that it returns.
        let mut stored = HashMap::new();
        for (name, value) in values {
            *value =
                stored.entry(value.clone()).or_insert_with(|| extension.column(name, value.clone())).clone().into();
        }
        let table = Table { relation: relation.extend(extension.definitions), outputs, order: Vec::new() };
        self.finish_select(table, keys, clauses.distinct, tail)
    }

    fn select_item(&mut self, item: &SelectItem) -> Result<Vec<Output>> {
        let (written, name) = match item {
            SelectItem::UnnamedExpr(expr) => (expr, None),
            SelectItem::ExprWithAlias { expr, alias } => (expr, Some(self.alias(alias))),
            SelectItem::Wildcard(_) if self.level().scope.0.is_empty() => return plan_err!("SELECT * needs a FROM"),
            SelectItem::Wildcard(options) => {
                return self.wildcard(self.level().scope.all().map(Item::output).collect(), options);
            }
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                let table = name.0.last().and_then(|table| table.as_ident()).map_or("", |table| &table.value);
                let of_table = |level: &Level| {
                    Vec::from_iter(
                        level
                            .scope
                            .0
                            .iter()
                            .filter(|item| item.is_in(table) && item.reach != Reach::OnlyByName)
                            .map(Item::output),
                    )
                };
                let outputs = self.levels.iter().rev().map(of_table).find(|outputs| !outputs.is_empty());
                return self
                    .wildcard(outputs.map_or_else(|| plan_err!("there is no table {name} in FROM"), Ok)?, options);
            }
            other => return unsupported(other),
        };
        if let Some(fields) = self.unnested_struct(written)? {
            return Ok(fields);
        }
        let value = self.expr(written)?;
        Ok(vec![Output { name: name.unwrap_or_else(|| self.label(written, &value)), value }])
    }

    /// Expands `unnest(a_struct)` to one output for each field, as DataFusion does. `None` for any other expression.
    fn unnested_struct(&mut self, written: &ast::Expr) -> Result<Option<Vec<Output>>> {
        let ast::Expr::Function(call) = written else { return Ok(None) };
        if !call.name.to_string().eq_ignore_ascii_case("unnest")
            || call.to_string().to_lowercase().contains("generate_series")
        {
            return Ok(None);
        }
        let [value] = &self.plain_arguments(call)?[..] else { return Ok(None) };
        let DataType::Struct(fields) = &value.ty.data else { return Ok(None) };
        let output = |name: &String| Ok(Output { name: name.clone(), value: self.field(value.clone(), name)? });
        fields.iter().map(|field| output(field.name())).collect::<Result<_>>().map(Some)
    }

    fn wildcard(&mut self, mut outputs: Vec<Output>, options: &WildcardAdditionalOptions) -> Result<Vec<Output>> {
        let WildcardAdditionalOptions {
            wildcard_token: _,
            opt_ilike,
            opt_exclude,
            opt_except,
            opt_replace,
            opt_rename: None,
            opt_alias: None,
        } = options
        else {
            return unsupported(format!("*{options}"));
        };
        let position = |outputs: &[Output], name: &str| {
            outputs
                .iter()
                .position(|output| same_name(&output.name, name))
                .map_or_else(|| plan_err!("there is no column {name:?}"), Ok)
        };
        let excluded = match opt_exclude {
            Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => &[],
        };
        let excepted = opt_except.iter().flat_map(|ExceptSelectItem { first_element, additional_elements }| {
            [first_element].into_iter().chain(additional_elements)
        });
        for name in excluded.iter().filter_map(|name| name.0.last()?.as_ident()).chain(excepted) {
            outputs.remove(position(&outputs, &name.value)?);
        }
        for replacement in opt_replace.iter().flat_map(|ReplaceSelectItem { items }| items) {
            let ReplaceSelectElement { expr, column_name, as_keyword: _ } = &**replacement;
            let position = position(&outputs, &column_name.value)?;
            outputs[position].value = self.expr(expr)?;
        }
        if let Some(IlikeSelectItem { pattern }) = opt_ilike {
            let is_like = |name: &str| {
                matches(Pattern::ILike, false, Typed::constant(name), Typed::constant(pattern.as_str()), None)
            };
            outputs.retain(|output| {
                is_like(&output.name).is_ok_and(|found| found.expr == Expr::Literal(true.into(), None))
            });
        }
        Ok(outputs)
    }
}

/// Makes repeated volatile items of the select list, as in `SELECT random(), random()`, differ from each other, by
/// wrapping each repeat in a call that holds its position. Each item then gets its own value, and `ORDER BY 2` sorts by
/// the second item's value.
fn tag_repeated_draws(outputs: &mut [Output]) {
    for position in 0..outputs.len() {
        let value = &outputs[position].value.expr;
        if value.is_volatile() && outputs[..position].iter().any(|earlier| earlier.value.expr == *value) {
            outputs[position].value.expr = TAGGED.call(vec![value.clone(), lit(position as u64)]);
        }
    }
}
