//! Unary and binary operators: logic, bits, text, patterns, lists and JSON. Arithmetic and comparisons are passed on to
//! their own modules.

use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Like, Operator, binary_expr, lit};
use sqlparser::ast::{self, BinaryOperator, UnaryOperator};

use super::coercion::unify;
use super::comparison::check_is_comparable;
use super::comparison::{any, compare};
use super::number::number;
use super::types::{Kind, Type, Typed};
use super::{Analyzer, access, arithmetic, construct, unsupported};
use crate::functions::cast::Cast;
use crate::functions::json;
use crate::functions::pattern::{LIKE_PATTERN, MATCHES, REGEX_PATTERN, SIMILAR_PATTERN};

#[derive(Clone, Copy, PartialEq)]
pub enum Pattern {
    Like,
    ILike,
    Similar,
    Regex,
    IRegex,
}

fn comparison_of(op: &BinaryOperator) -> Option<Operator> {
    Some(match op {
        BinaryOperator::Eq => Operator::Eq,
        BinaryOperator::NotEq => Operator::NotEq,
        BinaryOperator::Lt => Operator::Lt,
        BinaryOperator::LtEq => Operator::LtEq,
        BinaryOperator::Gt => Operator::Gt,
        BinaryOperator::GtEq => Operator::GtEq,
        BinaryOperator::Spaceship => Operator::IsNotDistinctFrom,
        _ => return None,
    })
}

/// The kind of pattern that `op` matches, and whether the match is negated.
fn pattern_of(op: &BinaryOperator) -> Option<(Pattern, bool)> {
    Some(match op {
        BinaryOperator::PGLikeMatch => (Pattern::Like, false),
        BinaryOperator::PGNotLikeMatch => (Pattern::Like, true),
        BinaryOperator::PGILikeMatch => (Pattern::ILike, false),
        BinaryOperator::PGNotILikeMatch => (Pattern::ILike, true),
        BinaryOperator::PGRegexMatch => (Pattern::Regex, false),
        BinaryOperator::PGRegexNotMatch => (Pattern::Regex, true),
        BinaryOperator::PGRegexIMatch => (Pattern::IRegex, false),
        BinaryOperator::PGRegexNotIMatch => (Pattern::IRegex, true),
        _ => return None,
    })
}

impl Analyzer<'_> {
    pub fn unary(&mut self, op: &UnaryOperator, operand: &ast::Expr) -> Result<Typed> {
        // Parse the sign with the digits: the minimum `bigint` has no positive counterpart to negate.
        if let (UnaryOperator::Minus, ast::Expr::Value(value)) = (op, operand)
            && let ast::Value::Number(digits, false) = &value.value
        {
            return number(&format!("-{digits}"));
        }
        let value = self.expr(operand)?;
        match op {
            UnaryOperator::Not => Ok(Typed::boolean(!value.into_boolean()?.expr)),
            UnaryOperator::Minus => arithmetic::negate(value),
            UnaryOperator::Plus if value.ty == Type::INTERVAL => Ok(value),
            UnaryOperator::Plus => value.into_number(),
            UnaryOperator::BitwiseNot => bitwise(Operator::BitwiseXor, value, Typed::constant(-1_i8)),
            UnaryOperator::PGAbs => self.scalar("abs", vec![value]),
            UnaryOperator::PGSquareRoot => self.scalar("sqrt", vec![value]),
            UnaryOperator::PGCubeRoot => self.scalar("cbrt", vec![value]),
            other => unsupported(format!("the operator {other}")),
        }
    }

    /// Analyzes AND or OR. A subquery on the right of an OR is [guarded](Self::guarded), so that it does not fail on
    /// the rows where the left side is already true. A subquery on the right of an AND gets no guard. Instead,
    /// [`Self::filter`] applies the conjuncts that have no subquery first, so the rows that they reject never reach the
    /// subquery.
    fn connective(&mut self, left: &ast::Expr, op: &BinaryOperator, right: &ast::Expr) -> Result<Expr> {
        let left = self.condition(left)?;
        if *op == BinaryOperator::And {
            return Ok(left.and(self.condition(right)?));
        }
        let right = self.guarded(|| left.clone().is_not_true(), |analyzer| analyzer.expr(right))?;
        Ok(left.or(right.into_boolean()?.expr))
    }

    pub fn binary(&mut self, left: &ast::Expr, op: &BinaryOperator, right: &ast::Expr) -> Result<Typed> {
        use BinaryOperator as Sql;
        if let Sql::PGCustomBinaryOperator(parts) = op {
            let known =
                [Sql::PGRegexMatch, Sql::PGRegexNotMatch, Sql::PGLikeMatch, Sql::Eq, Sql::NotEq, Sql::StringConcat];
            let found = known.iter().find(|known| parts.join(".") == format!("pg_catalog.{known}"));
            return found.map_or_else(|| unsupported(op), |op| self.binary(left, op, right));
        }
        if let Some(op) = comparison_of(op) {
            return self.comparison(left, op, right).map(Typed::boolean);
        }
        if matches!(op, Sql::And | Sql::Or) {
            return self.connective(left, op, right).map(Typed::boolean);
        }
        let (left, right) = (self.expr(left)?, self.expr(right)?);
        if let Some((kind, is_negated)) = pattern_of(op) {
            return matches(kind, is_negated, left, right, None);
        }
        let (is_json, has_list) = (left.ty.is_json(), left.ty.is_list() || right.ty.is_list());
        let keys = |keys: Typed| {
            if keys.ty.is_list() { keys.to(&Type::TEXT.list()) } else { construct::list(vec![keys.to(&Type::TEXT)?]) }
        };
        match op {
            Sql::Minus if left.ty.kind == Kind::Json && is_json => {
                let removed = if right.ty.data.is_integer() { right.into_integer()? } else { keys(right)? };
                Ok(Typed::call(&json::DELETE, [left, removed, Typed::constant("-")]).with(Kind::Json))
            }
            Sql::Plus => arithmetic::apply(Operator::Plus, left, right),
            Sql::Minus => arithmetic::apply(Operator::Minus, left, right),
            Sql::Multiply => arithmetic::apply(Operator::Multiply, left, right),
            Sql::Divide => arithmetic::apply(Operator::Divide, left, right),
            Sql::Modulo => arithmetic::apply(Operator::Modulo, left, right),
            Sql::PGExp => self.scalar("power", vec![left, right]),
            Sql::BitwiseAnd => bitwise(Operator::BitwiseAnd, left, right),
            Sql::BitwiseOr => bitwise(Operator::BitwiseOr, left, right),
            Sql::Xor if left.ty == Type::BOOLEAN => compare(Operator::NotEq, left, right).map(Typed::boolean),
            Sql::PGBitwiseXor | Sql::Xor => bitwise(Operator::BitwiseXor, left, right),
            Sql::PGBitwiseShiftLeft => shift(Operator::BitwiseShiftLeft, left, right),
            Sql::PGBitwiseShiftRight => shift(Operator::BitwiseShiftRight, left, right),
            Sql::PGStartsWith => self.scalar("starts_with", vec![left, right]),
            Sql::StringConcat if has_list => self.join_lists(left, right),
            Sql::StringConcat => concatenate(left, right),
            Sql::AtArrow if has_list => self.holds_elements("array_has_all", left, right),
            Sql::ArrowAt if has_list => self.holds_elements("array_has_all", right, left),
            Sql::PGOverlap if has_list => self.holds_elements("array_has_any", left, right),
            Sql::AtArrow => Ok(Typed::call(&json::CONTAINS, [left.into_document()?, right.into_document()?])),
            Sql::ArrowAt => Ok(Typed::call(&json::CONTAINS, [right.into_document()?, left.into_document()?])),
            Sql::Arrow => access::json_step(left, right),
            Sql::LongArrow => Ok(Typed::call(&json::TEXT, [access::json_step(left, right)?])),
            Sql::HashArrow => access::json_step(left, right.to(&Type::TEXT.list())?),
            Sql::HashLongArrow => {
                Ok(Typed::call(&json::TEXT, [access::json_step(left, right.to(&Type::TEXT.list())?)?]))
            }
            Sql::HashMinus => {
                let arguments = [left.into_document()?, right.to(&Type::TEXT.list())?, Typed::constant("#-")];
                Ok(Typed::call(&json::DELETE, arguments).with(Kind::Json))
            }
            Sql::Question => {
                let is_given = right.expr.clone().is_not_null();
                Ok(Typed::call(&json::HAS_KEYS, [left.into_document()?, keys(right)?, Typed::constant("any")])
                    .only_if(is_given))
            }
            Sql::QuestionPipe | Sql::QuestionAnd => {
                let quantifier = Typed::constant(if *op == Sql::QuestionAnd { "all" } else { "any" });
                Ok(Typed::call(&json::HAS_KEYS, [left.into_document()?, right.to(&Type::TEXT.list())?, quantifier]))
            }
            other => unsupported(format!("the operator {other}")),
        }
    }

    /// `left op ANY (right)`, or `ALL` if `is_all`. `x < ALL (…)` is planned as `NOT (x >= ANY (…))`.
    pub fn quantified(
        &mut self,
        left: &ast::Expr,
        op: &BinaryOperator,
        right: &ast::Expr,
        is_all: bool,
    ) -> Result<Expr> {
        let negate_all = |any: Expr| if is_all { !any } else { any };
        if let Some((kind, is_negated)) = pattern_of(op) {
            return self.matches_any(kind, is_negated != is_all, left, right).map(negate_all);
        }
        let op = comparison_of(op).and_then(|op| if is_all { op.negate() } else { Some(op) });
        let Some(op) = op else { return unsupported("this operator before ANY or ALL") };
        let any = match strip_parens(right) {
            ast::Expr::Subquery(query) => {
                let left = self.row(left)?;
                self.any_row(left, op, query)?
            }
            ast::Expr::Array(array) if !array.elem.iter().any(|element| matches!(element, ast::Expr::Array(_))) => {
                let (left, elements) = (self.expr(left)?, self.exprs(&array.elem)?);
                any(elements.into_iter().map(|element| compare(op, left.clone(), element)).collect::<Result<_>>()?)
            }
            list => {
                let (left, list) = (self.expr(left)?, self.expr(list)?);
                self.any_element(left, op, list)?
            }
        };
        Ok(negate_all(any))
    }

    pub fn matches(
        &mut self,
        kind: Pattern,
        is_negated: bool,
        is_any: bool,
        text: &ast::Expr,
        pattern: &ast::Expr,
        escape: &Option<Box<ast::Expr>>,
    ) -> Result<Typed> {
        match (is_any, escape) {
            (true, None) => self.matches_any(kind, is_negated, text, pattern).map(Typed::boolean),
            (true, Some(_)) => unsupported("ESCAPE after ANY"),
            (false, _) => {
                matches(kind, is_negated, self.expr(text)?, self.expr(pattern)?, self.exprs(escape.as_deref())?.pop())
            }
        }
    }

    fn matches_any(&mut self, kind: Pattern, is_negated: bool, text: &ast::Expr, patterns: &ast::Expr) -> Result<Expr> {
        let ast::Expr::Array(array) = strip_parens(patterns) else {
            return plan_err!("a pattern after ANY or ALL takes ARRAY[…]");
        };
        let (text, patterns) = (self.expr(text)?, self.exprs(&array.elem)?);
        let each = patterns.into_iter().map(|pattern| Ok(matches(kind, is_negated, text.clone(), pattern, None)?.expr));
        Ok(any(each.collect::<Result<_>>()?))
    }

    fn join_lists(&mut self, left: Typed, right: Typed) -> Result<Typed> {
        let as_list = |value: Typed| {
            if value.ty.is_list() || value.ty.is_untyped() { Ok(value) } else { construct::list(vec![value]) }
        };
        let lists = unify(vec![as_list(left)?, as_list(right)?])?;
        let ty = lists[0].ty.clone();
        let joined = self.builtin("array_concat", lists.into_iter().map(|list| list.with(Kind::Plain)).collect())?;
        Ok(joined.with(ty.kind).computed_from([&ty]))
    }

    /// `@>` and `&&` on lists. DataFusion's functions match NULL with NULL, which SQL does not, so the NULLs are
    /// removed from `whole` first.
    fn holds_elements(&mut self, function: &str, whole: Typed, part: Typed) -> Result<Typed> {
        let mut lists = unify(vec![whole, part])?;
        check_is_comparable(&lists[0].ty)?;
        // The result must be NULL if either list is NULL. DataFusion's functions do not return NULL when one list is
        // NULL and the other is empty.
        let are_present = lists[0].expr.clone().is_not_null().and(lists[1].expr.clone().is_not_null());
        lists[0] = self.builtin("array_compact", vec![lists[0].clone()])?;
        Ok(self.builtin(function, lists)?.only_if(are_present))
    }
}

fn strip_parens(expr: &ast::Expr) -> &ast::Expr {
    if let ast::Expr::Nested(inner) = expr { strip_parens(inner) } else { expr }
}

impl Typed {
    /// Coerces the operand of a text operator. Only text, JSON and untyped literals are accepted.
    pub fn into_text(self) -> Result<Self> {
        if self.ty.is_text() || self.ty.is_untyped() {
            self.to(&Type::TEXT)
        } else {
            plan_err!("a text is needed here, not {}", self.ty)
        }
    }

    /// Coerces the operand of a JSON operator to JSON. An untyped literal must be valid JSON. Any other text is
    /// accepted unchecked: if it is not JSON, looking up a key in it gives NULL.
    pub fn into_document(self) -> Result<Self> {
        match self.ty.is_untyped() {
            true => self.to(&Type::JSON),
            false if self.ty.is_text() => Ok(self.with(Kind::Json)),
            false => plan_err!("JSON is needed here, not {}", self.ty),
        }
    }
}

pub fn matches(kind: Pattern, is_negated: bool, text: Typed, pattern: Typed, escape: Option<Typed>) -> Result<Typed> {
    let text = if text.ty.data == DataType::Binary { text.cast_bytes_to_text() } else { text.into_text()? };
    let (pattern, escape) = (pattern.into_text()?, escape.unwrap_or(Typed::constant("\\")).into_text()?);
    let regex = match kind {
        Pattern::Like | Pattern::ILike => {
            let pattern = Box::new(Typed::call(&LIKE_PATTERN, [pattern, escape]).expr);
            return Ok(Typed::boolean(Expr::Like(Like::new(
                is_negated,
                Box::new(text.expr),
                pattern,
                None,
                kind == Pattern::ILike,
            ))));
        }
        Pattern::Similar => Typed::call(&SIMILAR_PATTERN, [pattern, escape]),
        Pattern::Regex => Typed::call(&REGEX_PATTERN, [pattern, Typed::constant("")]),
        Pattern::IRegex => Typed::call(&REGEX_PATTERN, [pattern, Typed::constant("i")]),
    };
    let found = Typed::call(&MATCHES, [text, regex]).expr;
    Ok(Typed::boolean(if is_negated { !found } else { found }))
}

impl Typed {
    fn cast_bytes_to_text(self) -> Self {
        Self::new(datafusion::logical_expr::cast(self.expr, DataType::Utf8), Type::TEXT)
    }
}

pub fn concatenate(left: Typed, right: Typed) -> Result<Typed> {
    let takes = |test: &dyn Fn(&Type) -> bool| {
        [&left, &right].iter().all(|value| test(&value.ty) || value.ty.is_untyped())
            && (test(&left.ty) || test(&right.ty))
    };
    if takes(&|ty| ty.kind == Kind::Json) {
        return Ok(Typed::call(&json::CONCAT, [left.into_document()?, right.into_document()?]).with(Kind::Json));
    }
    let ty = if takes(&|ty| ty.data == DataType::Binary) { DataType::Binary.into() } else { Type::TEXT };
    Ok(Typed::new(
        binary_expr(left.cast(&ty, Cast::Strict)?.expr, Operator::StringConcat, right.cast(&ty, Cast::Strict)?.expr),
        ty,
    ))
}

fn bitwise(op: Operator, left: Typed, right: Typed) -> Result<Typed> {
    let right = if left.ty.data == DataType::UInt64 && right.literal().is_some() { right.to(&left.ty)? } else { right };
    match &unify(vec![left, right])?[..] {
        [left, right] if left.ty.data.is_integer() => {
            Ok(Typed::new(binary_expr(left.expr.clone(), op, right.expr.clone()), left.ty.clone()))
        }
        _ => plan_err!("an operator on bits takes integers"),
    }
}

/// `<<` and `>>`. The result has the type of `bits`. As in PostgreSQL, `count` is taken modulo the type's width, and an
/// 8- or 16-bit value is shifted as 32 bits and then truncated.
fn shift(op: Operator, bits: Typed, count: Typed) -> Result<Typed> {
    let (bits, count) = (bits.into_number()?, count.into_integer()?);
    let Some(bytes) = bits.ty.data.primitive_width().filter(|_| bits.ty.data.is_integer()) else {
        return plan_err!("an operator on bits takes integers");
    };
    let (width, narrow) = (8 * bytes.max(4) as i64, bits.ty.clone());
    let ty = match narrow.data.is_signed_integer() {
        _ if bytes >= 4 => narrow.clone(),
        true => DataType::Int32.into(),
        false => DataType::UInt32.into(),
    };
    let by = |bits: Expr, op, count: Typed| Result::map(count.to(&ty), |count| binary_expr(bits, op, count.expr));
    let mut shifted = by(bits.to(&ty)?.expr, op, Typed::new(count.expr & lit(width - 1), Type::BIGINT))?;
    if bytes < 4 {
        let spare = Typed::constant(width - 8 * bytes as i64);
        shifted = by(by(shifted, Operator::BitwiseShiftLeft, spare.clone())?, Operator::BitwiseShiftRight, spare)?;
    }
    Typed::new(shifted, ty).to(&narrow)
}
