//! The entry point for expressions: dispatches on the kind of syntax node, and limits an expression's depth and size.

use std::ops::ControlFlow;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Operator};
use sqlparser::ast::{self, CaseWhen, CastKind, CeilFloorKind, DateTimeField, InTarget, TrimWhereField, TypedString};

use super::comparison::{any, compare, compare_rows, in_list};
use super::construct::{self, case_when};
use super::operator::Pattern;
use super::types::{Kind, Typed};
use super::{Analyzer, unsupported};
use crate::expr::simplify::simplified;
use crate::functions::cast::Cast;

/// Limits the depth of an expression. Planning cannot be interrupted, and its time is at least quadratic in the depth.
const MAX_DEPTH: usize = 256;
/// Limits the size of an analyzed expression. BETWEEN and CASE repeat an operand, so each level of nesting can double
/// the size.
const MAX_NODES: usize = 50_000;

/// About how many copies of a plan's literals exist at once while it is optimized.
const PLAN_COPIES: u64 = 8;

/// The collations that compare bytes.
const BYTE_ORDERS: [&str; 5] = ["\"C\"", "\"POSIX\"", "ucs_basic", "default", "\"default\""];

fn negate_if(is_negated: bool, condition: Expr) -> Typed {
    Typed::boolean(if is_negated { !condition } else { condition })
}

impl Analyzer<'_> {
    pub fn expr(&mut self, written: &ast::Expr) -> Result<Typed> {
        if self.depth >= MAX_DEPTH {
            return plan_err!("an expression chains over {MAX_DEPTH} operators; use IN, or brackets");
        }
        let may_have_query = matches!(
            written,
            ast::Expr::Subquery(_)
                | ast::Expr::Exists { .. }
                | ast::Expr::In { .. }
                | ast::Expr::AnyOp { .. }
                | ast::Expr::AllOp { .. }
                | ast::Expr::Case { .. }
                | ast::Expr::BinaryOp { op: ast::BinaryOperator::Or, .. }
        );
        if let Some((_, known)) = self.level().known.iter().find(|(known, _)| may_have_query && known == written) {
            return Ok(known.clone());
        }
        let subqueries = self.level().subqueries.len();
        let in_siblings = std::mem::take(&mut self.volatile_calls);
        self.depth += 1;
        let value = self.any_expr(written);
        self.depth -= 1;
        let in_operands = std::mem::replace(&mut self.volatile_calls, in_siblings);
        let value = value?;
        if let Some(literal) = value.literal() {
            self.literal_bytes += (literal.size() - size_of_val(literal)) as u64;
            eddyline_memory::claim(PLAN_COPIES * self.literal_bytes).map_err(crate::failure::external)?;
        }
        let volatile_calls = count_volatile_calls(&value.expr)?;
        self.volatile_calls += volatile_calls;
        // Some expressions are planned by copying an operand. That is wrong for a volatile operand, since each copy of
        // `random()` gives a different value. Such copying shows as more volatile calls in the result than in the
        // operands. BETWEEN is exempt, because it evaluates its operand twice in PostgreSQL too.
        if (1..volatile_calls).contains(&in_operands) && !matches!(written, ast::Expr::Between { .. }) {
            return plan_err!("{:.200} takes no volatile value; select it under a name first", written.to_string());
        }
        let level = self.level_mut();
        let added = &level.subqueries[subqueries..];
        if may_have_query
            && !added.is_empty()
            && volatile_calls == 0
            && added.iter().all(|added| added.relation.is_deterministic())
            && !has_window_call(written)
        {
            level.known.push((written.clone(), value.clone()));
        }
        Ok(value)
    }

    pub fn exprs<'e>(&mut self, written: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Vec<Typed>> {
        written.into_iter().map(|expr| self.expr(expr)).collect()
    }

    pub fn condition(&mut self, written: &ast::Expr) -> Result<Expr> {
        Ok(self.expr(written)?.into_boolean()?.expr)
    }

    fn any_expr(&mut self, written: &ast::Expr) -> Result<Typed> {
        use ast::Expr as Sql;
        Ok(match written {
            Sql::Identifier(name) => self.name(std::slice::from_ref(name))?,
            Sql::CompoundIdentifier(parts) => self.name(parts)?,
            Sql::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain)?,
            Sql::Nested(inner) => self.expr(inner)?,
            Sql::Value(ast::ValueWithSpan { value, span: _ }) => self.literal(value)?,
            Sql::TypedString(TypedString { data_type, value, uses_odbc_syntax: _ }) => {
                self.literal(&value.value)?.cast_as(data_type, Cast::Strict)?
            }
            Sql::Interval(interval) => self.interval(interval)?,
            Sql::Cast { kind, expr, data_type, format: None } => {
                let mode =
                    if matches!(kind, CastKind::TryCast | CastKind::SafeCast) { Cast::Lenient } else { Cast::Strict };
                let value = self.expr(expr)?;
                match self.object_cast(&value, data_type)? {
                    Some(cast) => cast,
                    None => super::access::through_hint(value, data_type, mode)?,
                }
            }
            Sql::UnaryOp { op, expr } => self.unary(op, expr)?,
            Sql::BinaryOp { left, op, right } => self.binary(left, op, right)?,
            Sql::IsTrue(inner) => Typed::boolean(self.condition(inner)?.is_true()),
            Sql::IsNotTrue(inner) => Typed::boolean(self.condition(inner)?.is_not_true()),
            Sql::IsFalse(inner) => Typed::boolean(self.condition(inner)?.is_false()),
            Sql::IsNotFalse(inner) => Typed::boolean(self.condition(inner)?.is_not_false()),
            Sql::IsUnknown(inner) => Typed::boolean(self.condition(inner)?.is_null()),
            Sql::IsNotUnknown(inner) => Typed::boolean(self.condition(inner)?.is_not_null()),
            // A row IS NULL if all its fields are NULL, and IS NOT NULL if none is.
            Sql::IsNull(inner) => {
                negate_if(true, any(self.row(inner)?.into_iter().map(|field| field.expr.is_not_null()).collect()))
            }
            Sql::IsNotNull(inner) => {
                negate_if(true, any(self.row(inner)?.into_iter().map(|field| field.expr.is_null()).collect()))
            }
            Sql::IsDistinctFrom(left, right) => {
                Typed::boolean(self.comparison(left, Operator::IsDistinctFrom, right)?)
            }
            Sql::IsNotDistinctFrom(left, right) => {
                Typed::boolean(self.comparison(left, Operator::IsNotDistinctFrom, right)?)
            }
            Sql::Between { expr, negated, low, high } => negate_if(*negated, self.between(expr, low, high)?),
            Sql::In { expr, target: InTarget::List(list), negated, global: false } => {
                negate_if(*negated, self.in_list(expr, list)?)
            }
            Sql::In { expr, target: InTarget::Subquery(query), negated, global: false } => {
                let left = self.row(expr)?;
                negate_if(*negated, self.any_row(left, Operator::Eq, query)?)
            }
            Sql::AnyOp { left, compare_op, right, is_some: _ } => {
                Typed::boolean(self.quantified(left, compare_op, right, false)?)
            }
            Sql::AllOp { left, compare_op, right } => Typed::boolean(self.quantified(left, compare_op, right, true)?),
            Sql::Exists { subquery, negated } => negate_if(*negated, self.exists(subquery)?),
            Sql::Subquery(query) => match <[_; 1]>::try_from(self.row_subquery(query)?) {
                Ok([value]) => value,
                Err(values) => return plan_err!("a scalar subquery has {} columns", values.len()),
            },
            Sql::Like { negated, any, expr, pattern, escape_char } => {
                self.matches(Pattern::Like, *negated, *any, expr, pattern, escape_char)?
            }
            Sql::ILike { negated, any, expr, pattern, escape_char } => {
                self.matches(Pattern::ILike, *negated, *any, expr, pattern, escape_char)?
            }
            Sql::SimilarTo { negated, expr, pattern, escape_char } => {
                self.matches(Pattern::Similar, *negated, false, expr, pattern, escape_char)?
            }
            Sql::RLike { negated, expr, pattern, regexp: _ } => {
                self.matches(Pattern::Regex, *negated, false, expr, pattern, &None)?
            }
            Sql::Case { case_token: _, end_token: _, operand, conditions, else_result } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())?
            }
            Sql::Function(call) => self.call(call)?,
            Sql::Array(ast::Array { elem, named: _ }) => construct::list(self.exprs(elem)?)?,
            Sql::Collate { expr, collation }
                if BYTE_ORDERS.contains(&collation.to_string().trim_start_matches("pg_catalog.")) =>
            {
                self.expr(expr)?
            }
            other => {
                let (name, arguments) = self.special_call(other)?;
                self.scalar(name, arguments)?
            }
        })
    }

    /// Translates special syntax, such as `EXTRACT(… FROM …)` or `TRIM(LEADING …)`, to a function name and arguments.
    fn special_call(&mut self, written: &ast::Expr) -> Result<(&'static str, Vec<Typed>)> {
        use ast::Expr as Sql;
        let text = |text: &str| Typed::constant(text).with(Kind::Unknown);
        Ok(match written {
            Sql::AtTimeZone { timestamp, time_zone } => ("timezone", self.exprs([&**time_zone, timestamp])?),
            Sql::Extract { field, syntax: _, expr } => {
                ("extract", vec![text(field.to_string().trim_matches('\'')), self.expr(expr)?])
            }
            Sql::Ceil { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                ("ceil", self.exprs([&**expr])?)
            }
            Sql::Floor { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                ("floor", self.exprs([&**expr])?)
            }
            Sql::Position { expr, r#in } => ("strpos", self.exprs([&**r#in, expr])?),
            Sql::Substring { expr, substring_from, substring_for, special: _, shorthand } => {
                let from = substring_from.as_ref().map_or(Ok(Typed::constant(1_i64)), |from| self.expr(from))?;
                let arguments = [vec![self.expr(expr)?, from], self.exprs(substring_for.as_deref())?].concat();
                (if *shorthand { "substr" } else { "substring" }, arguments)
            }
            Sql::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    Some(TrimWhereField::Both) | None => "btrim",
                };
                (
                    name,
                    self.exprs(
                        [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()),
                    )?,
                )
            }
            Sql::Overlay { expr, overlay_what, overlay_from, overlay_for } => (
                "overlay",
                self.exprs([&**expr, overlay_what, overlay_from].into_iter().chain(overlay_for.as_deref()))?,
            ),
            Sql::Tuple(fields) => ("struct", self.exprs(fields)?),
            Sql::Struct { values, fields } if fields.is_empty() => {
                let mut arguments = Vec::new();
                for (position, value) in values.iter().enumerate() {
                    arguments.extend(match value {
                        Sql::Named { expr, name } => [text(&name.value), self.expr(expr)?],
                        value => [text(&format!("c{position}")), self.expr(value)?],
                    });
                }
                ("named_struct", arguments)
            }
            Sql::Dictionary(fields) => {
                let pairs =
                    fields.iter().map(|ast::DictionaryField { key, value }| Ok([text(&key.value), self.expr(value)?]));
                ("named_struct", pairs.collect::<Result<Vec<_>>>()?.concat())
            }
            Sql::Map(ast::Map { entries }) => {
                let (keys, values): (Vec<_>, Vec<_>) =
                    entries.iter().map(|ast::MapEntry { key, value }| (&**key, &**value)).unzip();
                ("map", vec![construct::list(self.exprs(keys)?)?, construct::list(self.exprs(values)?)?])
            }
            other => return unsupported(other),
        })
    }

    /// The fields of `(a, b)`, `ROW(a, b)` or a row subquery. Any other expression counts as a row with one field.
    pub fn row(&mut self, written: &ast::Expr) -> Result<Vec<Typed>> {
        match written {
            ast::Expr::Nested(inner) => self.row(inner),
            ast::Expr::Tuple(fields) => self.exprs(fields),
            ast::Expr::Function(call) if call.name.to_string().eq_ignore_ascii_case("row") => {
                self.plain_arguments(call)
            }
            ast::Expr::Subquery(query) if !has_one_column(&query.body) => self.row_subquery(query),
            other => Ok(vec![self.expr(other)?]),
        }
    }

    pub fn comparison(&mut self, left: &ast::Expr, op: Operator, right: &ast::Expr) -> Result<Expr> {
        let (left, right) = (self.row(left)?, self.row(right)?);
        match (&left[..], &right[..]) {
            ([whole], [_, _, ..]) if whole.ty.data.is_nested() => {
                compare(op, whole.clone(), self.scalar("struct", right)?)
            }
            _ => compare_rows(op, left, right),
        }
    }

    fn between(&mut self, value: &ast::Expr, low: &ast::Expr, high: &ast::Expr) -> Result<Expr> {
        let (low, is_symmetric) = match low {
            ast::Expr::Prefixed { prefix, value } if prefix.value == "SYMMETRIC" => (&**value, true),
            low => (low, false),
        };
        let (value, low, high) = (self.row(value)?, self.row(low)?, self.row(high)?);
        let within = |low: &[Typed], high: &[Typed]| {
            let is_above = compare_rows(Operator::GtEq, value.clone(), low.to_vec())?;
            Ok(is_above.and(compare_rows(Operator::LtEq, value.clone(), high.to_vec())?))
        };
        if is_symmetric { Ok(within(&low, &high)?.or(within(&high, &low)?)) } else { within(&low, &high) }
    }

    fn in_list(&mut self, value: &ast::Expr, list: &[ast::Expr]) -> Result<Expr> {
        let value = self.row(value)?;
        if let [only] = &value[..] {
            return in_list(only, self.exprs(list)?);
        }
        let matches = list.iter().map(|candidate| compare_rows(Operator::Eq, value.clone(), self.row(candidate)?));
        Ok(any(matches.collect::<Result<_>>()?))
    }

    fn case(
        &mut self,
        operand: Option<&ast::Expr>,
        branches: &[CaseWhen],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Typed> {
        let (operand, mut conditions, mut results) = (self.exprs(operand)?.pop(), Vec::new(), Vec::new());
        let none_holds = |conditions: &[Expr]| any(conditions.to_vec()).is_not_true();
        for CaseWhen { condition, result } in branches {
            let test = |analyzer: &mut Self| match &operand {
                Some(operand) => compare(Operator::Eq, operand.clone(), analyzer.expr(condition)?).map(Typed::boolean),
                None => analyzer.expr(condition)?.into_boolean(),
            };
            let condition =
                if conditions.is_empty() { test(self)? } else { self.guarded(|| none_holds(&conditions), test)? }.expr;
            let is_taken = || simplified(none_holds(&conditions)).and(condition.clone());
            results.push(self.guarded(is_taken, |analyzer| analyzer.expr(result))?);
            conditions.push(condition);
        }
        if let Some(otherwise) = otherwise {
            results.push(self.guarded(|| none_holds(&conditions), |analyzer| analyzer.expr(otherwise))?);
        }
        case_when(conditions, results)
    }
}

fn has_one_column(body: &ast::SetExpr) -> bool {
    use ast::SelectItem::{ExprWithAlias, UnnamedExpr};
    matches!(body, ast::SetExpr::Select(select) if matches!(select.projection[..], [UnnamedExpr(_) | ExprWithAlias { .. }]))
}

/// Whether `written` calls a window function. Such an expression must not be cached by its syntax tree: a frame's
/// EXCLUDE is kept outside the tree, so two window calls with equal trees may still differ.
fn has_window_call(written: &ast::Expr) -> bool {
    let is_window = |expr: &ast::Expr| matches!(expr, ast::Expr::Function(call) if call.over.is_some());
    ast::visit_expressions(
        written,
        |expr| if is_window(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) },
    )
    .is_break()
}

/// Counts the volatile calls in `expr`. Also checks its size: it fails at over [`MAX_NODES`] nodes, not counting
/// literals.
fn count_volatile_calls(expr: &Expr) -> Result<usize> {
    let (mut nodes, mut calls) = (0, 0);
    expr.apply(|node| {
        nodes += usize::from(node.as_literal().is_none());
        calls += usize::from(node.is_volatile_node());
        Ok(if nodes > MAX_NODES { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    if nodes > MAX_NODES {
        plan_err!("an expression is too large; select its parts under names first")
    } else {
        Ok(calls)
    }
}
