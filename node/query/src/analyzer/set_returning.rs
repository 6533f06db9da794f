//! Set-returning functions, in the select list and in FROM. A call computes a list for each output column, and the
//! lists are then unnested.

use arrow::datatypes::DataType;
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::plan_err;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use sqlparser::ast::{self, TableAlias};

use super::Input;
use super::access::json_step;
use super::call::no_such_function;
use super::coercion::unify;
use super::join_tree::JoinTree;
use super::relation::{self, Relation};
use super::scope::{Item, Reach, Scope};
use super::types::{Kind, Type, Typed};
use super::zone::session_zone;
use super::{Analyzer, Output, Table, construct};
use crate::functions::cast::Cast;
use crate::functions::catalog::KEYWORDS;
use crate::functions::json;
use crate::functions::series::SERIES;
use crate::sql::folded;

/// The name that DataFusion gives to the column of a series.
const SERIES_COLUMN: &str = "value";

impl Analyzer<'_> {
    /// Analyzes a call of the set-returning function `name`. Returns one list for each column that the function
    /// outputs, whose elements are that column's values. Returns `None` if `name` is not a set-returning function.
    pub fn set_returning(&self, name: &str, arguments: Vec<Typed>) -> Result<Option<Vec<Output>>> {
        let output = |name: &str, value| Output { name: name.to_owned(), value };
        let members = |documents: &Typed, which: &str| {
            Result::<_>::Ok(Typed::call(&json::MEMBERS, [documents.clone().into_document()?, Typed::constant(which)]))
        };
        let values = |list: Typed| {
            if name.ends_with("_text") { Typed::call(&json::TEXT, [list]) } else { list.with(Kind::Json) }
        };
        Ok(Some(match (name.replace("jsonb_", "json_").as_str(), &arguments[..]) {
            ("unnest", [_, ..]) if arguments.iter().all(|list| list.ty.is_list()) => {
                arguments.into_iter().map(|list| output(name, list)).collect()
            }
            ("unnest", _) => return no_such_function(name, &arguments),
            ("generate_series", _) => vec![output(name, self.series(arguments)?)],
            ("generate_subscripts", [list, dimension]) => {
                let length = self.scalar("array_length", vec![list.clone(), dimension.clone()])?;
                vec![output(name, self.series(vec![Typed::constant(1_i64).widened(), length])?)]
            }
            ("pg_partition_ancestors", [_]) => vec![output("relid", Typed::null(&Type::BIGINT.list()))],
            ("pg_get_keywords", []) => {
                vec![output("word", construct::list(KEYWORDS.split(' ').map(Typed::constant).collect())?)]
            }
            ("_pg_expandarray", [list]) => {
                let length = self.scalar("array_length", vec![list.clone(), Typed::constant(1_i64)])?;
                vec![output("x", list.clone()), output("n", self.series(vec![Typed::constant(1_i64), length])?)]
            }
            ("json_array_elements" | "json_array_elements_text", [documents]) => {
                vec![output("value", values(members(documents, "elements")?))]
            }
            ("json_each" | "json_each_text", [documents]) => {
                vec![output("key", members(documents, "keys")?), output("value", values(members(documents, "values")?))]
            }
            ("json_object_keys", [documents]) if name.starts_with("jsonb") => {
                vec![output(name, members(documents, "keys")?)]
            }
            _ => return Ok(None),
        }))
    }

    /// `generate_series` as a list.
    pub fn series(&self, mut arguments: Vec<Typed>) -> Result<Typed> {
        if arguments.len() == 1 {
            arguments.insert(0, Typed::constant(0_i64));
        }
        if !(2..=3).contains(&arguments.len()) {
            return no_such_function("generate_series", &arguments);
        }
        if !arguments[..2].iter().any(|bound| bound.ty.is_point_in_time()) {
            arguments.resize(3, Typed::constant(1_i64).widened());
            let numbers = unify(arguments.into_iter().map(Typed::into_number).collect::<Result<_>>()?)?;
            let ty = if numbers[0].ty.data.is_integer() { Type::BIGINT } else { numbers[0].ty.clone() };
            if ty.digits().is_none() {
                return no_such_function("generate_series", &numbers);
            }
            let bounds = numbers.iter().map(|number| number.clone().to(&ty)).collect::<Result<Vec<_>>>()?;
            return Ok(Typed::call(&SERIES, bounds).with(ty.kind).computed_from([&numbers[0].ty]));
        }
        let Some(step) = arguments.get(2).cloned() else {
            return plan_err!("a series of times needs an interval as its step");
        };
        let bounds = unify(arguments[..2].to_vec())?;
        let ty = if bounds[0].ty.is_timestamp() { bounds[0].ty.clone() } else { Type::instant() };
        let arguments = [bounds[0].clone().to(&ty)?, bounds[1].clone().to(&ty)?, step.to(&Type::INTERVAL)?];
        Ok(Typed::call(&SERIES, arguments.into_iter().chain(session_zone().filter(|_| ty.is_instant()))).with(ty.kind))
    }

    /// A function of several columns gives a struct.
    pub fn elements_in_select(&mut self, lists: Vec<Output>) -> Result<Typed> {
        if lists.len() > 1 && lists.iter().any(|list| list.name == "unnest" || list.value.ty.holds_json()) {
            return plan_err!("a function of several columns stands only in FROM");
        }
        let mut fields = Vec::new();
        for Output { name, value: list } in lists {
            let expr = self.define(self.levels.len() - 1, |level| &mut level.elements, &name, list.expr);
            fields.extend([
                Typed::constant(name),
                Typed { expr, ty: list.ty.element().unwrap_or(DataType::Null.into()) },
            ]);
        }
        if fields.len() == 2 { Ok(fields.swap_remove(1)) } else { self.builtin("named_struct", fields) }
    }

    /// `jsonb_to_record` and `jsonb_to_recordset`, whose alias lists the members to take, with their types.
    fn records(&mut self, name: &str, document: Typed, alias: Option<&TableAlias>) -> Result<Input> {
        let Some(alias) =
            alias.filter(|it| !it.columns.is_empty() && it.columns.iter().all(|it| it.data_type.is_some()))
        else {
            return plan_err!("{name} needs columns, as in AS r (id bigint, name text)");
        };
        let document = document.into_document()?;
        let documents =
            if name.ends_with("set") { document } else { self.scalar("jsonb_build_array", vec![document])? };
        let Input { joins, scope, .. } = self.table_function("jsonb_array_elements", vec![documents], false, None)?;
        let member = |column: &ast::TableAliasColumnDef| {
            let (name, ty) = (folded(&column.name), column.data_type.as_ref().unwrap_or(&ast::DataType::Text));
            let member = json_step(scope.0[0].value.clone(), Typed::constant(name.as_str()))?;
            let is_json = matches!(ty, ast::DataType::JSON | ast::DataType::JSONB);
            let text = Typed::call(if is_json { &json::PRESENT } else { &json::TEXT }, [member]);
            Ok(Output { name, value: text.cast_as(ty, Cast::Strict)? })
        };
        let outputs = alias.columns.iter().map(member).collect::<Result<_>>()?;
        let table = Table { relation: joins.into_relation(&[], &self.names)?, outputs, order: Vec::new() };
        self.input_of(table, Some(&alias.name.value))
    }

    /// Analyzes a function call in FROM. A scalar function gives one row.
    pub fn table_function(
        &mut self,
        name: &str,
        mut arguments: Vec<Typed>,
        with_ordinality: bool,
        alias: Option<&TableAlias>,
    ) -> Result<Input> {
        if let ("json_to_record" | "json_to_recordset", [document], false) =
            (name.replace("jsonb_", "json_").as_str(), &arguments[..], with_ordinality)
        {
            return self.records(name, document.clone(), alias);
        }
        let is_series = ["range", "generate_series"].contains(&name);
        let is_streamed =
            is_series && !with_ordinality && arguments.iter().all(|argument| argument.literal_integer().is_some());
        let (relation, outputs) = if is_streamed {
            self.streamed_series(name, arguments)?
        } else {
            let relation = Relation::leaf(relation::Operator::OneRow);
            let relation = self.prepare(relation, arguments.iter_mut().map(|argument| &mut argument.expr), "FROM")?;
            let one = |value| vec![Output { name: name.to_owned(), value }];
            let lists = match self.set_returning(&name.replace("json_object", "jsonb_object"), arguments.clone())? {
                Some(lists) => lists,
                None if is_series => one(self.scalar(name, arguments)?),
                None => one(construct::list(vec![self.scalar(name, arguments)?])?),
            };
            self.unnested(relation, lists, with_ordinality)?
        };
        let is_one_column = outputs.len() == 1 + usize::from(with_ordinality);
        let mut scope = Scope::of(Some(name), outputs).renamed(alias)?;
        if is_one_column && alias.is_none_or(|alias| alias.columns.is_empty()) {
            // PostgreSQL names a function's only column after the table's alias, while DataFusion names the column of a
            // series `value`. Accept both names.
            let (first, table) = (&mut scope.0[0], alias.map_or(name, |alias| &alias.name.value));
            let own_name = match first.name.as_str() {
                _ if is_series && !self.has_postgres_names => SERIES_COLUMN,
                own if own != name && !is_series => own,
                _ => table,
            };
            first.name = own_name.to_owned();
            let other_name = if is_series && self.has_postgres_names { SERIES_COLUMN } else { table };
            let second = Item { name: other_name.to_owned(), reach: Reach::OnlyByName, ..first.clone() };
            scope.0.push(second);
        }
        Ok(Input { joins: JoinTree::Item(relation), scope, order: Vec::new() })
    }

    /// Scans a series with constant bounds. It is streamed and never built as a list, so its length is unlimited.
    fn streamed_series(&mut self, name: &str, arguments: Vec<Typed>) -> Result<(Relation, Vec<Output>)> {
        let bounds = arguments.iter().map(|argument| Ok(argument.clone().into_integer()?.expr));
        let bounds = bounds.collect::<Result<Vec<_>>>()?;
        let session = self.catalog.session;
        let provider = session.table_functions()[name]
            .create_table_provider_with_args(TableFunctionArgs::new(&bounds, session))?;
        let (relation, mut outputs) = self.scan(name, provider_as_source(provider));
        if name == "generate_series" {
            outputs[0].value = outputs[0].value.clone().computed_from(arguments.iter().map(|argument| &argument.ty));
        }
        Ok((relation, outputs))
    }

    fn unnested(
        &self,
        relation: Relation,
        mut lists: Vec<Output>,
        with_ordinality: bool,
    ) -> Result<(Relation, Vec<Output>)> {
        let (mut definitions, mut outputs) = (Vec::new(), Vec::new());
        let mut extension = super::ComputedColumns::of(&relation, &self.names);
        lists.iter_mut().for_each(|list| extension.store(&list.name, &mut list.value.expr));
        if with_ordinality {
            let lengths = lists.iter().map(|list| self.builtin("array_length", vec![list.value.clone()]));
            let longest = self.scalar("greatest", lengths.collect::<Result<_>>()?)?;
            let numbers = self.series(vec![Typed::constant(1_i64), longest])?;
            lists.push(Output { name: "ordinality".to_owned(), value: numbers });
        }
        for Output { name, value: list } in lists {
            let column = self.names.column(&name);
            let ty = list.ty.element().unwrap_or(DataType::Null.into());
            outputs.push(Output { name, value: Typed { expr: Expr::Column(column.clone()), ty } });
            definitions.push((column, list.expr));
        }
        let columns = definitions.iter().map(|(column, _)| column.clone()).collect();
        Ok((
            relation.extend(extension.definitions).extend(definitions).then(relation::Operator::Unnest(columns)),
            outputs,
        ))
    }
}
