//! The FROM clause: tables, subqueries, table functions and joins.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{JoinType, plan_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Operator, TableSource, lit};
use eddyline_api::{Error, fold_case};
use sqlparser::ast::{self, JoinConstraint, JoinOperator, TableFactor, TableFunctionArgs, TableWithJoins};

use super::coercion::unify;
use super::comparison::compare;
use super::join_tree::JoinTree;
use super::level::Level;
use super::relation::{self, Relation, scanned_column};
use super::scope::{Item, Reach, Scope, same_name};
use super::types::{Type, Typed};
use super::{Analyzer, ComputedColumns, Input, Output, Table, construct, refuse_any, unsupported};
use crate::exec::provider::Provider;
use crate::exec::table::OpenTable;
use crate::failure::external;
use crate::sql::{Schema, TableName};

impl Analyzer<'_> {
    pub fn from(&mut self, items: &[TableWithJoins]) -> Result<Input> {
        let Some((first, rest)) = items.split_first() else {
            return Ok(Input {
                joins: JoinTree::Item(Relation::leaf(relation::Operator::OneRow)),
                scope: Scope::default(),
                order: Vec::new(),
            });
        };
        let first = self.joined(first, &Scope::default())?;
        rest.iter().try_fold(first, |left, item| {
            let right = self.joined(item, &left.scope)?;
            self.join(left, right, JoinType::Inner, &JoinConstraint::None)
        })
    }

    /// Analyzes one comma-separated item of FROM. `before` has the earlier items' columns, which LATERAL may reference.
    fn joined(&mut self, TableWithJoins { relation, joins }: &TableWithJoins, before: &Scope) -> Result<Input> {
        let first = self.table_factor(relation, before)?;
        joins.iter().try_fold(first, |left, join| self.join_to(left, join, before))
    }

    pub fn join_to(&mut self, left: Input, join: &ast::Join, before: &Scope) -> Result<Input> {
        use JoinOperator as Sql;
        let (kind, constraint) = match join {
            ast::Join { relation, global: true, join_operator } => {
                let right = self.table_factor(relation, before)?;
                return self.asof_join(left, right, join_operator);
            }
            ast::Join { relation: _, global: false, join_operator } => match join_operator {
                Sql::Join(on) | Sql::Inner(on) | Sql::CrossJoin(on) => (JoinType::Inner, on),
                Sql::Left(on) | Sql::LeftOuter(on) => (JoinType::Left, on),
                Sql::Right(on) | Sql::RightOuter(on) => (JoinType::Right, on),
                Sql::FullOuter(on) => (JoinType::Full, on),
                Sql::LeftSemi(on) => (JoinType::LeftSemi, on),
                Sql::RightSemi(on) => (JoinType::RightSemi, on),
                Sql::LeftAnti(on) => (JoinType::LeftAnti, on),
                Sql::RightAnti(on) => (JoinType::RightAnti, on),
                _ => return unsupported(join),
            },
        };
        let sees_left = matches!(kind, JoinType::Inner | JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti);
        let visible = Scope(before.0.iter().chain(left.scope.0.iter().filter(|_| sees_left)).cloned().collect());
        let right = self.table_factor(&join.relation, &visible)?;
        self.join(left, right, kind, constraint)
    }

    fn join(&mut self, left: Input, right: Input, kind: JoinType, constraint: &JoinConstraint) -> Result<Input> {
        let shared = |item: &&Item| right.scope.all().any(|other| same_name(&other.name, &item.name));
        let using: Vec<_> = match constraint {
            JoinConstraint::Using(names) => names
                .iter()
                .map(|name| {
                    name.0.last().and_then(|name| name.as_ident()).map_or(String::new(), |name| name.value.clone())
                })
                .collect(),
            JoinConstraint::Natural => left.scope.all().filter(shared).map(|item| item.name.clone()).collect(),
            JoinConstraint::On(_) | JoinConstraint::None => Vec::new(),
            JoinConstraint::UsingAlias(..) => return unsupported("an alias after USING"),
        };
        if matches!(kind, JoinType::Right | JoinType::Full) {
            self.note_padded(&left.scope);
        }
        if matches!(kind, JoinType::Left | JoinType::Full) {
            self.note_padded(&right.scope);
        }
        let (mut merged, mut condition) = (Vec::new(), lit(true));
        let mut scopes = [left.scope, right.scope];
        for name in using {
            let [left, right] = scopes.each_mut().map(|scope| scope.merge(&name));
            let (left, right) = (left?, right?);
            condition = condition.and(compare(Operator::Eq, left.value.clone(), right.value.clone())?);
            let mut values = unify(vec![left.value, right.value])?;
            let value = match kind {
                JoinType::Full => construct::coalesce(values)?,
                JoinType::Right | JoinType::RightSemi | JoinType::RightAnti => values.remove(1),
                _ => values.remove(0),
            };
            merged.push(Item { tables: Vec::new(), name: left.name, value, reach: Reach::Everywhere });
        }
        let [Scope(left_items), Scope(right_items)] = scopes;
        let both = Scope([&merged[..], &left_items, &right_items].concat());
        let joins = self.within(Level::of(both.clone()), |analyzer| {
            let mut condition =
                if let JoinConstraint::On(on) = constraint { analyzer.condition(on)? } else { condition };
            if condition.is_volatile() && kind != JoinType::Inner {
                return unsupported("a volatile function in the condition of an outer join");
            }
            if analyzer.level().subqueries.is_empty() && !condition.is_volatile() {
                // With no subquery to join, `prepare` is called only to reject aggregates and window functions in ON.
                analyzer.prepare(Relation::leaf(relation::Operator::OneRow), [&mut condition], "ON")?;
                return Ok(JoinTree::Join {
                    left: Box::new(left.joins),
                    right: Box::new(right.joins),
                    kind,
                    condition,
                });
            }
            let [left, right] = [left.joins, right.joins].map(|side| side.into_relation(&[], &analyzer.names));
            analyzer.join_on(left?, right?, kind, condition).map(JoinTree::Item)
        })?;
        let scope = match kind {
            JoinType::LeftSemi | JoinType::LeftAnti => Scope([merged, left_items].concat()),
            JoinType::RightSemi | JoinType::RightAnti => Scope([merged, right_items].concat()),
            _ => both,
        };
        Ok(Input { joins, scope, order: Vec::new() })
    }

    pub fn note_padded(&mut self, scope: &Scope) {
        self.padded_tables.extend(scope.0.iter().flat_map(|item| &item.tables).map(|table| fold_case(table)));
    }

    /// Builds a join whose ON `condition` has a subquery or a volatile function.
    ///
    /// - An inner join becomes a cross join, with the condition as a filter above it.
    /// - In `a LEFT JOIN b`, or a left semi or anti join, the condition becomes a filter on `b` that refers to the
    ///   columns of `a`, as in a LATERAL join. The right joins are the mirror image.
    /// - A full join keeps the condition as its join condition.
    fn join_on(&self, left: Relation, right: Relation, kind: JoinType, condition: Expr) -> Result<Relation> {
        match kind {
            JoinType::Inner => self.filter(left.join(right, kind, lit(true), &self.names)?, condition, "ON"),
            JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti => {
                left.join(self.filter(right, condition, "ON")?, kind, lit(true), &self.names)
            }
            JoinType::Full => {
                // A full join keeps the unmatched rows of both sides, so the condition cannot become a filter. Instead,
                // join each subquery beforehand to the one side that it references.
                let (right_columns, mut sides) = (right.columns(), [left, right]);
                for subquery in &self.level().subqueries {
                    let outer_values = subquery.outer_values.iter().flat_map(|(_, expr)| expr.column_refs());
                    let named: Vec<_> =
                        subquery.relation.referenced_columns().into_iter().chain(outer_values).collect();
                    let is_right = right_columns.iter().any(|column| named.contains(&column));
                    if is_right && sides[0].columns().iter().any(|column| named.contains(&column)) {
                        return unsupported("a subquery on both sides of a FULL JOIN in its condition");
                    }
                    let side = &mut sides[usize::from(is_right)];
                    *side = self.prepare(side.clone(), [&mut Expr::Column(subquery.columns[0].clone())], "ON")?;
                }
                let [left, right] = sides;
                left.join(right, kind, condition, &self.names)
            }
            _ => self.join_on(right, left, kind.swap(), condition),
        }
    }

    pub fn table_factor(&mut self, factor: &TableFactor, before: &Scope) -> Result<Input> {
        let lateral = || Level::of(before.clone());
        let (input, alias) = match factor {
            TableFactor::Table {
                name,
                alias,
                args,
                with_hints,
                version: None,
                with_ordinality,
                partitions,
                json_path: None,
                sample,
                index_directives,
                inheritance: None,
            } if with_hints.is_empty() && partitions.is_empty() && index_directives.is_empty() => {
                match (args, sample) {
                    (_, Some(_)) => return plan_err!("sampling is not supported; filter by random() instead"),
                    (Some(TableFunctionArgs { args, settings: None }), None) => {
                        return self.within(lateral(), |analyzer| {
                            analyzer.function_in_from(name, args, *with_ordinality, alias.as_ref())
                        });
                    }
                    (None, None) if !with_ordinality => (self.named(TableName::of(name).map_err(external)?)?, alias),
                    _ => return unsupported(factor),
                }
            }
            TableFactor::Function { lateral: _, name, args, with_ordinality, alias } => {
                return self.within(lateral(), |analyzer| {
                    analyzer.function_in_from(name, args, *with_ordinality, alias.as_ref())
                });
            }
            TableFactor::UNNEST { alias, array_exprs, with_offset, with_offset_alias: _, with_ordinality } => {
                refuse_any([(*with_offset, "WITH OFFSET")])?;
                return self.within(lateral(), |analyzer| {
                    let lists = analyzer.list_arguments(array_exprs)?;
                    analyzer.table_function("unnest", lists, *with_ordinality, alias.as_ref())
                });
            }
            TableFactor::Derived { lateral: is_lateral, subquery, alias, sample: None } => {
                let table = self.within(if *is_lateral { lateral() } else { Level::default() }, |analyzer| {
                    let table = analyzer.query(subquery)?;
                    refuse_any([(
                        !analyzer.level().aggregates.is_empty(),
                        "an aggregate of the columns before LATERAL",
                    )])
                    .map(|()| table)
                })?;
                (self.input_of(table, None)?, alias)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => (self.joined(table_with_joins, before)?, alias),
            other => return unsupported(other),
        };
        Ok(Input { scope: input.scope.renamed(alias.as_ref())?, ..input })
    }

    fn function_in_from(
        &mut self,
        name: &ast::ObjectName,
        arguments: &[ast::FunctionArg],
        with_ordinality: bool,
        alias: Option<&ast::TableAlias>,
    ) -> Result<Input> {
        let call = self.positioned(name, arguments)?;
        call.check_is_plain()?;
        let arguments = self.arguments(&call)?;
        self.table_function(&call.name, arguments, with_ordinality, alias)
    }

    /// Turns a subquery's result into a FROM item, in which every output has a column of its own. A constant output
    /// needs a column so that an outer join can make it NULL. Equal outputs, as in `SELECT x AS a, x AS b`, need
    /// separate columns so that a grouping set can include `a` and omit `b`.
    pub fn input_of(&self, Table { relation, mut outputs, order }: Table, name: Option<&str>) -> Result<Input> {
        let mut extension = ComputedColumns::of(&relation, &self.names);
        let mut seen = std::collections::HashSet::new();
        for Output { name, value } in &mut outputs {
            if value.ty.is_untyped() {
                *value = if value.ty.data.is_null() {
                    value.clone().with(super::types::Kind::Plain)
                } else {
                    value.clone().or_text()?
                };
            }
            if seen.insert(value.expr.clone()) {
                extension.store(name, &mut value.expr);
            } else {
                let copy = self.names.column(name);
                extension.definitions.push((copy.clone(), std::mem::replace(&mut value.expr, copy.into())));
            }
        }
        Ok(Input {
            joins: JoinTree::Item(relation.extend(extension.definitions)),
            scope: Scope::of(name, outputs),
            order,
        })
    }

    pub fn named(&mut self, name: TableName<'_>) -> Result<Input> {
        if let TableName::Plain(name) = name
            && let Some(table) = self.with_query(name)?
        {
            return self.input_of(table, Some(name));
        }
        if let TableName::Plain(name) | TableName::Public(name) = name
            && let Some(table) = self.view(name)?
        {
            return self.input_of(table, Some(name));
        }
        let is_stored = |name| self.catalog.tables.iter().any(|table| same_name(table.name(), name));
        let name = match name {
            TableName::Plain(name) if !is_stored(name) => TableName::System(Schema::PgCatalog, name),
            name => name,
        };
        let (name, (relation, outputs)) = match name {
            TableName::Plain(name) | TableName::Public(name) => (name, self.scan_table(name, Provider::new)?),
            TableName::System(schema, name) => {
                let rows = self.system_table(schema, name)?;
                (
                    name,
                    self.scan(
                        name,
                        provider_as_source(Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows.clone()]])?)),
                    ),
                )
            }
        };
        Ok(Input { joins: JoinTree::Item(relation), scope: Scope::of(Some(name), outputs), order: Vec::new() })
    }

    pub fn system_table(&self, schema: Schema, name: &str) -> Result<RecordBatch> {
        let found = self.catalog.system_tables.iter().find(|(known, _)| known.0 == schema && same_name(&known.1, name));
        found.map(|(_, rows)| rows.clone()).ok_or_else(|| external(Error::table_not_found(name)))
    }

    pub fn scan_table(
        &mut self,
        name: &str,
        provider: fn(&Arc<OpenTable>) -> Provider,
    ) -> Result<(Relation, Vec<Output>)> {
        let table = self.catalog.tables.iter().find(|table| same_name(table.name(), name));
        let table = table.ok_or_else(|| external(Error::table_not_found(name)))?;
        let (relation, mut outputs) = self.scan(name, provider_as_source(Arc::new(provider(table))));
        for (column, source, hint) in table.layout.hints() {
            let hints = Arc::make_mut(outputs[source].value.ty.hints.get_or_insert_default());
            hints.insert(hint.path.clone(), table.layout.file_columns[column].column_type.clone());
        }
        Ok((relation, outputs))
    }

    pub fn scan(&mut self, table: &str, source: Arc<dyn TableSource>) -> (Relation, Vec<Output>) {
        let plain = table.to_lowercase();
        let name = if self.scans.insert(plain.clone()) { plain } else { self.names.column(table).name };
        let output = |field: &arrow::datatypes::FieldRef| Output {
            name: field.name().clone(),
            value: Typed { expr: scanned_column(&name, field.name()).into(), ty: Type::of_field(field) },
        };
        let outputs = source.schema().fields().iter().map(output).collect();
        (Relation::leaf(relation::Operator::Scan { name, source }), outputs)
    }
}

impl Scope {
    /// Returns this side's column for `USING (name)`. In this scope, the column is from now on reachable only as
    /// `table.name`, because the bare name will mean the column that the join merges from both sides.
    pub fn merge(&mut self, name: &str) -> Result<Item> {
        let Some(item) = self.find(None, name)?.cloned() else {
            return plan_err!("the column {name:?} of USING is not on both sides");
        };
        for merged in self.0.iter_mut().filter(|known| same_name(&known.name, name)) {
            merged.reach = Reach::OnlyQualified;
        }
        Ok(item)
    }
}
