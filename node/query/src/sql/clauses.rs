//! Clauses that DataFusion parses and then drops without a word, parameters, and repeated result columns.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Array, BinaryOperator, CastKind, DataType, ExactNumberInfo, Expr, Function, FunctionArg, FunctionArgumentList,
    FunctionArguments, Ident, LimitClause, Query, Select, SelectItem, SetExpr, TableFactor, Value, ValueWithSpan,
    VisitMut, VisitorMut,
};
use eddyline_api::{Error, Result, SettingOverrides, fold_case};
use serde_json::{Map, Value as Json};

use super::REPEAT_MARK;
use crate::markers::PREWHERE;

/// Planning cannot be interrupted, and its time grows with the square of an expression's depth or faster.
const MAX_DEPTH: usize = 256;

/// Moves SETTINGS into `settings`, PREWHERE into WHERE, and `params` into their places. Returns the names of the
/// table functions that the query calls.
pub fn rewrite(query: &mut Query, params: &Map<String, Json>, settings: &mut SettingOverrides) -> Result<Vec<String>> {
    let mut rewriter = Rewriter { params, settings, functions: Vec::new(), depth: 0 };
    query.visit(&mut rewriter).break_value().map_or(Ok(rewriter.functions), Err)
}

struct Rewriter<'a> {
    params: &'a Map<String, Json>,
    settings: &'a mut SettingOverrides,
    functions: Vec<String>,
    depth: usize,
}

fn flow(outcome: Result<()>) -> ControlFlow<Error> {
    outcome.map_or_else(|error| ControlFlow::Break(Error::invalid_query(error)), ControlFlow::Continue)
}

fn refuse_if(is_present: bool, message: &str) -> ControlFlow<Error> {
    if is_present { ControlFlow::Break(Error::invalid_query(message)) } else { ControlFlow::Continue(()) }
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        refuse_if(query.format_clause.is_some(), "FORMAT is not supported; choose the format with the Accept header")?;
        refuse_if(query.for_clause.is_some(), "FOR JSON and FOR XML are not supported")?;
        let has_limit_by =
            matches!(&query.limit_clause, Some(LimitClause::LimitOffset { limit_by, .. }) if !limit_by.is_empty());
        refuse_if(has_limit_by, "LIMIT BY takes whole numbers or parameters, as in LIMIT 3 OFFSET 1 BY tag")?;
        for setting in query.settings.take().unwrap_or_default() {
            let text = setting.value.to_string().to_ascii_lowercase();
            let value = serde_json::from_str(text.trim_matches('\'')).unwrap_or(Json::String(text));
            flow(self.settings.set(&fold_case(&setting.key.value), &value))?;
        }
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        let nested = |condition| Box::new(Expr::Nested(Box::new(condition)));
        let conditions = select.prewhere.take().map(as_prewhere).into_iter().chain(select.selection.take());
        select.selection = conditions.reduce(|left, right| Expr::BinaryOp {
            left: nested(left),
            op: BinaryOperator::And,
            right: nested(right),
        });
        refuse_if(!select.connect_by.is_empty(), "CONNECT BY is not supported; use WITH RECURSIVE")
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::Table { name, args: Some(_), .. } | TableFactor::Function { name, .. } = table {
            let function = name.to_string().to_lowercase();
            *name = vec![Ident::new(&function)].into();
            self.functions.push(function);
        }
        let is_sampled =
            matches!(table, TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. });
        refuse_if(is_sampled, "sampling is not supported; filter by random() instead")
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        if let Some(exact) = beyond_floats(expr) {
            *expr = exact;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return refuse_if(true, &format!("an expression chains over {MAX_DEPTH} operators; use IN, or brackets"));
        }
        let Expr::Value(value) = expr else { return ControlFlow::Continue(()) };
        let Value::Placeholder(name) = &value.value else { return ControlFlow::Continue(()) };
        let missing =
            || Error::invalid_query(format!("{name} has no value; write $name in the query, and give name in params"));
        let value = name.strip_prefix('$').and_then(|name| self.params.get(name)).ok_or_else(missing).map(literal);
        flow(value.map(|value| *expr = value))
    }
}

fn as_prewhere(condition: Expr) -> Expr {
    let args = vec![FunctionArg::Unnamed(condition.into())];
    Expr::Function(Function {
        name: vec![Ident::new(PREWHERE)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// A number with more digits than a float keeps, as a decimal.
fn beyond_floats(expr: &Expr) -> Option<Expr> {
    let Expr::Value(ValueWithSpan { value: Value::Number(text, _), .. }) = expr else { return None };
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = (whole.len() + fraction.len()) as u64;
    let is_kept = text.parse::<u64>().is_ok() || text.parse::<f64>().ok()?.to_string() == *text;
    ((16..=38).contains(&digits) && !is_kept && text.bytes().all(|digit| digit.is_ascii_digit() || digit == b'.')).then(
        || Expr::Cast {
            kind: CastKind::Cast,
            expr: Box::new(Expr::value(Value::SingleQuotedString(text.clone()))),
            data_type: DataType::Decimal(ExactNumberInfo::PrecisionAndScale(digits, fraction.len() as i64)),
            array: false,
            format: None,
        },
    )
}

/// A node of the syntax tree, so that no parameter is ever parsed as SQL.
fn literal(value: &Json) -> Expr {
    Expr::value(match value {
        Json::Null => Value::Null,
        Json::Bool(flag) => Value::Boolean(*flag),
        Json::Number(number) => Value::Number(number.to_string(), false),
        Json::String(text) => Value::SingleQuotedString(text.clone()),
        Json::Object(_) => Value::SingleQuotedString(value.to_string()),
        Json::Array(elements) => {
            return Expr::Array(Array { elem: elements.iter().map(literal).collect(), named: false });
        }
    })
}

/// The SELECTs whose columns are the query's result.
fn result_selects(body: &mut SetExpr) -> Vec<&mut Select> {
    let (mut pending, mut selects) = (vec![body], Vec::new());
    while let Some(body) = pending.pop() {
        match body {
            SetExpr::Select(select) => selects.push(&mut **select),
            SetExpr::Query(query) => pending.push(&mut query.body),
            SetExpr::SetOperation { left, right, .. } => pending.extend([&mut **left, &mut **right]),
            _ => {}
        }
    }
    selects
}

/// DataFusion refuses a result with two columns of one name, so the later ones get a marked alias.
pub fn keep_repeats_apart(query: &mut Query) {
    for select in result_selects(&mut query.body) {
        let has_wildcard = select
            .projection
            .iter()
            .any(|item| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
        let mut names = HashSet::new();
        for (position, item) in select.projection.iter_mut().enumerate() {
            let (expr, name, is_column) = match &*item {
                SelectItem::ExprWithAlias { expr, alias } => (expr, alias.value.clone(), false),
                SelectItem::UnnamedExpr(expr @ Expr::Identifier(name)) => (expr, name.value.clone(), true),
                SelectItem::UnnamedExpr(expr @ Expr::CompoundIdentifier(parts)) => {
                    (expr, parts.last().map(|name| name.value.clone()).unwrap_or_default(), true)
                }
                SelectItem::UnnamedExpr(expr) => (expr, expr.to_string(), false),
                _ => continue,
            };
            if !names.insert(fold_case(&name)) || (is_column && has_wildcard) {
                let alias = Ident::with_quote('"', format!("{name}{REPEAT_MARK}{position}"));
                *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
            }
        }
    }
}
