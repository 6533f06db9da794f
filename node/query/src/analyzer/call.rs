//! Function calls: destructures the syntax, dispatches by the kind of function, and coerces the arguments of
//! DataFusion's functions.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::type_coercion::functions::{UDFCoercionExt, fields_with_udf};
use datafusion::logical_expr::{ReturnFieldArgs, ScalarUDF};
use eddyline_api::sqlstate;
use sqlparser::ast::{
    self, DuplicateTreatment, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArgumentList,
    FunctionArguments, Ident, NullTreatment, OrderByExpr, WindowType,
};

use super::types::{Kind, Type, Typed};
use super::{Analyzer, registry, unsupported};
use crate::failure::refused;
use crate::functions::Function;
use crate::sql::folded;

/// The syntax of a function call, with named arguments moved to their positions.
pub struct Call<'a> {
    /// In lower case.
    pub name: String,
    pub written_name: &'a Ident,
    pub arguments: Vec<&'a ast::Expr>,
    /// The only argument is `*`, as in `count(*)`.
    pub is_star: bool,
    pub is_distinct: bool,
    pub order: &'a [OrderByExpr],
    pub within_group: &'a [OrderByExpr],
    pub filter: Option<&'a ast::Expr>,
    pub nulls: Option<NullTreatment>,
    pub over: Option<&'a WindowType>,
}

impl Call<'_> {
    /// Rejects the clauses that only aggregates and window functions accept.
    pub fn check_is_plain(&self) -> Result<()> {
        self.reject_aggregate_clauses()?;
        self.refuse([(self.nulls.is_some(), "IGNORE NULLS or RESPECT NULLS"), (self.over.is_some(), "OVER")])
    }

    /// Rejects the clauses that only aggregates accept.
    pub fn reject_aggregate_clauses(&self) -> Result<()> {
        self.refuse([
            (self.is_star, "*"),
            (self.is_distinct, "DISTINCT"),
            (!self.order.is_empty(), "ORDER BY"),
            (!self.within_group.is_empty(), "WITHIN GROUP"),
            (self.filter.is_some(), "FILTER"),
        ])
    }

    pub fn refuse<const N: usize>(&self, parts: [(bool, &str); N]) -> Result<()> {
        parts
            .into_iter()
            .find(|(is_present, _)| *is_present)
            .map_or(Ok(()), |(_, part)| plan_err!("{} takes no {part}", self.name))
    }
}

impl Analyzer<'_> {
    pub fn call(&mut self, written: &ast::Function) -> Result<Typed> {
        match (&written.args, written.name.0.last().and_then(|name| name.as_ident())) {
            (FunctionArguments::Subquery(query), _) if written.name.to_string().eq_ignore_ascii_case("array") => {
                return self.array_subquery(query);
            }
            // sqlparser reads a bare `user` as a function call. Resolve it as a column name instead.
            (FunctionArguments::None, Some(name)) if name.value.eq_ignore_ascii_case("user") => {
                return self.name(std::slice::from_ref(name));
            }
            _ => {}
        }
        let call = self.parse_call(written)?;
        // Its arguments may not be SQL here, as the unit in BigQuery's `TIMESTAMP_TRUNC(at, DAY)` is not.
        if registry::is_foreign(&call.name) && self.builtin_function(&call.name).is_none() && !self.is_aggregate(&call)
        {
            return unknown_function(&call.name, &format!("there is no function {}", call.written_name));
        }
        if self.is_aggregate(&call) {
            return self.aggregate(&call);
        }
        if call.over.is_some() {
            return self.window_function(&call);
        }
        call.check_is_plain().or_else(|refusal| match self.builtin_function(&call.name) {
            None => unknown_function(&call.name, &format!("there is no aggregate function {}", call.name)),
            Some(_) => Err(refusal),
        })?;
        if call.name == "grouping" {
            return self.grouping(&call.arguments);
        }
        let arguments = self.arguments(&call)?;
        match self.set_returning(&call.name, arguments.clone())? {
            Some(lists) => self.elements_in_select(lists),
            None => self.scalar(&call.name, arguments),
        }
    }

    pub fn arguments(&mut self, call: &Call<'_>) -> Result<Vec<Typed>> {
        let wants_lists = ["unnest", "cardinality", "array_", "list_"].iter().any(|start| call.name.starts_with(start));
        if let ("to_json" | "to_jsonb" | "row_to_json" | "json_agg" | "jsonb_agg", [ast::Expr::Identifier(name)]) =
            (call.name.as_str(), &call.arguments[..])
            && let Some(row) = self.whole_row(name)?
        {
            return Ok(vec![row]);
        }
        let written = call.arguments.iter().copied();
        if wants_lists && call.name != "array_agg" { self.list_arguments(written) } else { self.exprs(written) }
    }

    /// Analyzes arguments where lists are expected. Here `generate_series(…)` returns a list, not a set of rows.
    pub fn list_arguments<'e>(&mut self, written: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Vec<Typed>> {
        let argument = |written: &ast::Expr| match written {
            ast::Expr::Function(series) if series.name.to_string().eq_ignore_ascii_case("generate_series") => {
                let arguments = self.plain_arguments(series)?;
                self.series(arguments)
            }
            other => self.expr(other),
        };
        written.into_iter().map(argument).collect()
    }

    pub fn plain_arguments(&mut self, written: &ast::Function) -> Result<Vec<Typed>> {
        let call = self.parse_call(written)?;
        call.check_is_plain()?;
        self.exprs(call.arguments)
    }

    pub fn parse_call<'c>(&self, written: &'c ast::Function) -> Result<Call<'c>> {
        let ast::Function { name, uses_odbc_syntax: _, parameters, args, within_group, filter, null_treatment, over } =
            written;
        if *parameters != FunctionArguments::None {
            let fault = format!("a second list of arguments for {name} is not supported");
            return unknown_function(&name.to_string().to_lowercase(), &fault);
        }
        let mut call = match args {
            FunctionArguments::None => self.positioned(name, &[])?,
            FunctionArguments::Subquery(_) => return unsupported(written),
            FunctionArguments::List(FunctionArgumentList { duplicate_treatment, args, clauses }) => {
                let mut call = self.positioned(name, args)?;
                call.is_distinct = *duplicate_treatment == Some(DuplicateTreatment::Distinct);
                for clause in clauses {
                    match clause {
                        FunctionArgumentClause::OrderBy(order) => call.order = order,
                        FunctionArgumentClause::IgnoreOrRespectNulls(nulls) => call.nulls = Some(*nulls),
                        other => return unsupported(format!("{other} within {name}")),
                    }
                }
                call
            }
        };
        (call.within_group, call.filter, call.over) = (within_group, filter.as_deref(), over.as_ref());
        call.nulls = call.nulls.or(*null_treatment);
        Ok(call)
    }

    pub fn positioned<'c>(&self, name: &'c ast::ObjectName, written: &'c [FunctionArg]) -> Result<Call<'c>> {
        let parts: Vec<_> = name.0.iter().filter_map(|part| part.as_ident()).collect();
        let written_name = match parts[..] {
            [only] => only,
            [schema, function] if matches!(&*folded(schema), "pg_catalog" | "information_schema") => function,
            _ => return plan_err!("there is no function {name}"),
        };
        let (name, mut arguments) = (written_name.value.to_lowercase(), Vec::new());
        let is_star = matches!(written, [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)]);
        for (position, argument) in written.iter().enumerate().filter(|_| !is_star) {
            arguments.push(match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => (position, expr),
                FunctionArg::Named { name: parameter, arg: FunctionArgExpr::Expr(expr), operator: _ } => {
                    (self.position_of(&name, parameter)?, expr)
                }
                other => return unsupported(format!("the argument {other}")),
            });
        }
        arguments.sort_by_key(|(position, _)| *position);
        if !arguments.iter().map(|(position, _)| *position).eq(0..arguments.len()) {
            return plan_err!("an argument of {name} is missing, or given twice");
        }
        let arguments = arguments.into_iter().map(|(_, expr)| expr).collect();
        Ok(Call {
            name,
            written_name,
            arguments,
            is_star,
            is_distinct: false,
            order: &[],
            within_group: &[],
            filter: None,
            nulls: None,
            over: None,
        })
    }

    fn position_of(&self, function: &str, parameter: &Ident) -> Result<usize> {
        let session = self.catalog.session;
        let signature = (session.scalar_functions().get(function).map(|found| found.signature()))
            .or(session.aggregate_functions().get(function).map(|found| found.signature()))
            .or(session.window_functions().get(function).map(|found| found.signature()));
        let mut names = signature.and_then(|signature| signature.parameter_names.as_ref()).into_iter().flatten();
        names.position(|name| name.eq_ignore_ascii_case(&parameter.value)).map_or_else(
            || unknown_function(function, &format!("there is no function {function} with a parameter {parameter}")),
            Ok,
        )
    }

    pub fn builtin_function(&self, name: &str) -> Option<&Arc<ScalarUDF>> {
        let is_public = |function: &&Arc<ScalarUDF>| !function.inner().is::<Function>() && !name.starts_with('_');
        self.catalog.session.scalar_functions().get(name).filter(is_public)
    }

    /// Calls DataFusion's scalar function `name`, bypassing the PostgreSQL overrides in [`Self::scalar`].
    pub fn builtin(&self, name: &str, arguments: Vec<Typed>) -> Result<Typed> {
        let Some(function) = self.builtin_function(name) else { return plan_err!("there is no function {name}") };
        let had_unsigned = arguments.iter().any(|argument| argument.ty.innermost().data == DataType::UInt64);
        let arguments = coerced(&**function, arguments)?;
        let constants: Vec<_> = arguments.iter().map(Typed::literal).collect();
        let result = function.return_field_from_args(ReturnFieldArgs {
            arg_fields: &fields(&arguments),
            scalar_arguments: &constants,
        })?;
        let value = Typed::new(
            function.call(arguments.into_iter().map(|argument| argument.expr).collect()),
            Type::of_field(&result),
        );
        // DataFusion returns counts as unsigned integers. Make them signed, so that `count - 1` can be negative.
        if value.ty.data == DataType::UInt64 && !had_unsigned {
            value.to(&Type::BIGINT)
        } else {
            Ok(value.normalized()?.with_unsigned_nan())
        }
    }
}

pub fn fields(arguments: &[Typed]) -> Vec<FieldRef> {
    arguments.iter().map(|argument| Arc::new(Field::new("", argument.ty.data.clone(), true))).collect()
}

/// Casts `arguments` to the types that `function` accepts. String literals and JSON paths are tried as text first, and
/// then as numbers.
pub fn coerced(function: &impl UDFCoercionExt, arguments: Vec<Typed>) -> Result<Vec<Typed>> {
    let is_either =
        |argument: &Typed| argument.ty.is_path() || argument.ty.kind == Kind::Unknown && argument.ty.is_text();
    let as_text = |argument: Typed| {
        if argument.ty.kind == Kind::PathValue { argument.with(Kind::Path) } else { argument }.into_sent_type()
    };
    let as_number = |argument: Typed| {
        if is_either(&argument) { argument.into_number()?.into_sent_type() } else { as_text(argument) }
    };
    let attempt = |convert: &dyn Fn(Typed) -> Result<Typed>| {
        let converted = arguments.iter().cloned().map(convert).collect::<Result<Vec<_>>>().ok()?;
        Some((fields_with_udf(&fields(&converted), function).ok()?, converted))
    };
    let Some((wanted, converted)) = attempt(&as_text).or_else(|| attempt(&as_number)) else {
        return no_such_function(function.name(), &arguments);
    };
    converted.into_iter().zip(wanted).map(|(argument, field)| argument.to(&field.data_type().clone().into())).collect()
}

pub fn no_such_function<T>(name: &str, arguments: &[Typed]) -> Result<T> {
    let types: Vec<_> = arguments.iter().map(|argument| argument.ty.to_string()).collect();
    unknown_function(name, &format!("there is no function {name}({})", types.join(", ")))
}

/// Adds our way to write it, if `name` is well known from another database.
pub fn unknown_function<T>(name: &str, fault: &str) -> Result<T> {
    let advice = registry::counterpart(name).map(|ours| format!("; write {ours}")).unwrap_or_default();
    refused(sqlstate::UNDEFINED_FUNCTION, format!("{fault}{advice}"))
}
