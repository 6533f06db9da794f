//! Comparisons of values and of rows, `IN` lists, and the keys by which values are sorted and grouped.

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Operator, binary_expr, lit, when};

use super::coercion::{common_type, unify};
use super::number::number;
use super::types::{Kind, Type, Typed};
use super::unsupported;
use super::zone::session_zone;
use crate::expr::simplify::simplified;
use crate::functions::time::{INTERVAL, interval};
use crate::functions::value::ROW_KEY;
use crate::functions::{float, json};

/// An `IN` list of up to this many constants becomes a chain of `=`, which is faster than a set lookup.
const MAX_SHORT_LIST: usize = 3;

impl Typed {
    /// Returns the value's *key*, which is the expression to sort or group by in place of the value. Arrow orders the
    /// keys as SQL orders the values. For example, the intervals `'1 day'` and `'24 hours'` are equal in SQL, so they
    /// have the same key. The key is NULL exactly where the value is NULL.
    pub fn key(self) -> Result<Self> {
        match &self.ty.data {
            data if data.is_floating() => Ok(Self::call(&float::SORT_KEY, [self])),
            _ => self.comparable(),
        }
    }

    /// Like [`Self::key`], but leaves floats alone, since the comparison operators already treat -0.0 as 0.
    fn comparable(self) -> Result<Self> {
        Ok(match &self.ty.data {
            _ if self.ty.is_untyped() => self.or_text()?,
            _ if self.ty.is_json() => Self::call(&json::KEY, [self]),
            &INTERVAL => Self::call(&interval::SPAN, [self]),
            data if data.is_nested() => {
                check_is_comparable(&self.ty)?;
                let is_present = self.expr.clone().is_not_null();
                Self::call(&ROW_KEY, [self]).only_if(is_present)
            }
            _ => self,
        })
    }

    /// Casts a constant to the type of `other`, the value that it is compared with. `other` then needs no cast, so a
    /// scan can still use its zones and indexes. `self` is returned unchanged unless the cast is lossless, and both
    /// types are integers, decimals, dates or timestamps.
    fn fitted_to(self, other: &Self) -> Self {
        let is_exact = |ty: &Type| ty.digits().is_some() || ty.is_point_in_time();
        // Local times are not in the order of their instants while the clocks change.
        let leaves_zone = session_zone().is_some() && self.ty.is_instant() && !other.ty.is_instant();
        if leaves_zone || self.literal().is_none() || !is_exact(&self.ty) || !is_exact(&other.ty) {
            return self;
        }
        let comes_back = |fitted: &Self| fitted.clone().to(&self.ty).is_ok_and(|back| back.expr == self.expr);
        self.clone().to(&other.ty).ok().filter(comes_back).unwrap_or(self)
    }
}

/// Coerces both sides of a comparison to one type, which Arrow compares as SQL requires.
pub fn operands(left: Typed, right: Typed) -> Result<(Typed, Typed)> {
    let side = |value: Typed, other: &Typed| match &other.ty.data {
        // JSON that is not a number gives NULL. A numeric hint, which stores the JSON path as a column, gives NULL
        // there too. So the result is the same with or without a hint.
        data if data.is_numeric() && value.ty.is_json() => Ok(Typed::call(&json::NUMBER, [value]).with(Kind::Json)),
        _ if value.ty.data.is_numeric() && other.ty.is_json() => value.into_json(),
        data if value.ty.is_json() && !other.ty.is_text() && !data.is_null() => value.to(&other.ty),
        DataType::Float32 if value.ty.is_untyped() => value.to(&other.ty),
        data if data.is_floating() && (value.ty.data.is_numeric() || value.ty.is_text()) && value.ty.data != *data => {
            value.to(&Type::DOUBLE)
        }
        data if data.is_numeric() && value.ty.is_text() => Ok(value.into_number()?.fitted_to(other)),
        _ if other.ty == Type::UUID && other.literal().is_none() && value.literal_text().is_some() => {
            value.to(&Type::UUID)
        }
        DataType::Boolean if value.ty.is_text() => value.to(&other.ty),
        _ => Ok(value.fitted_to(other)),
    };
    let first = side(left.clone(), &right)?;
    let second = side(right, if left.ty.is_json() { &left } else { &first })?;
    let [left, right] =
        <[_; 2]>::try_from(unify(vec![first, second])?).unwrap_or_else(|_| unreachable!("there are two"));
    Ok((left.comparable()?, right.comparable()?))
}

pub fn compare(op: Operator, left: Typed, right: Typed) -> Result<Expr> {
    if left.ty.is_untyped() && right.ty.is_path() {
        return compare(op.swap().unwrap_or(op), right, left);
    }
    let written = right.literal_text().filter(|_| left.ty.is_path() && right.ty.is_untyped());
    let is_order = matches!(op, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq);
    // `doc.a < '5'` compares as numbers where the JSON value is a number, and as text elsewhere.
    let as_number = match written.and_then(|digits| number(digits).ok()).filter(|_| is_order) {
        Some(number) => Some((
            Typed::call(&json::TYPE_NAME, [left.clone()]).expr.eq(lit("number")),
            compare(op, left.clone(), number)?,
        )),
        None => None,
    };
    let (left, right) = operands(left, right)?;
    let plain = simplified(binary_expr(left.expr, op, right.expr));
    as_number.map_or(Ok(plain.clone()), |(is_number, by_number)| when(is_number, by_number).otherwise(plain))
}

/// Compares two rows, such as `(a, b) < (1, 2)`, field by field from the left.
pub fn compare_rows(op: Operator, left: Vec<Typed>, right: Vec<Typed>) -> Result<Expr> {
    if left.len() != right.len() {
        return plan_err!("a row of {} values cannot be compared with one of {}", left.len(), right.len());
    }
    let mut outcome = None;
    for (left, right) in left.into_iter().zip(right).rev() {
        let field = |op| compare(op, left.clone(), right.clone());
        outcome = Some(match (outcome, op) {
            (None, _) => field(op)?,
            (Some(rest), Operator::Eq | Operator::IsNotDistinctFrom) => simplified(field(op)?.and(rest)),
            (Some(rest), Operator::NotEq | Operator::IsDistinctFrom) => simplified(field(op)?.or(rest)),
            (Some(rest), _) => {
                let decides =
                    field(if matches!(op, Operator::Lt | Operator::LtEq) { Operator::Lt } else { Operator::Gt })?;
                simplified(decides.or(simplified(field(Operator::Eq)?.and(rest))))
            }
        });
    }
    outcome.map_or_else(|| plan_err!("an empty row cannot be compared"), Ok)
}

/// The OR of `conditions`, as a balanced tree, so that a long list does not make planning recurse deeply.
pub fn any(mut conditions: Vec<Expr>) -> Expr {
    if conditions.len() < 2 {
        return conditions.pop().unwrap_or(lit(false));
    }
    let second_half = conditions.split_off(conditions.len() / 2);
    simplified(any(conditions).or(any(second_half)))
}

/// Prepares the list of `value IN (candidates)`. If the list has several constants, PostgreSQL casts them to the type
/// that they have in common with `value`. This function makes that cast only when the common type is a float, since a
/// cast to any other type would not change the result.
fn with_common_float(value: &Typed, candidates: Vec<Typed>) -> Result<Vec<Typed>> {
    let is_constant = |candidate: &Typed| candidate.literal().is_some();
    let constants: Vec<_> = candidates.iter().filter(|candidate| is_constant(candidate)).map(|it| &it.ty).collect();
    match common_type(constants.iter().copied().chain([&value.ty])) {
        Ok(common) if common.data.is_floating() && constants.len() > 1 => {
            candidates.into_iter().map(|it| if is_constant(&it) { it.to(&common) } else { Ok(it) }).collect()
        }
        _ => Ok(candidates),
    }
}

pub fn in_list(value: &Typed, candidates: Vec<Typed>) -> Result<Expr> {
    let (mut lists, mut others) = (Vec::<(Typed, Vec<Expr>)>::new(), Vec::new());
    for candidate in with_common_float(value, candidates)? {
        let (sought, candidate) = operands(value.clone(), candidate)?;
        match (
            candidate.literal().filter(|constant| !constant.is_null()),
            lists.iter_mut().find(|(known, _)| *known == sought),
        ) {
            (Some(_), Some((_, constants))) => constants.push(candidate.expr),
            (Some(_), None) => lists.push((sought, vec![candidate.expr])),
            (None, _) => others.push(simplified(sought.expr.eq(candidate.expr))),
        }
    }
    for (sought, mut constants) in lists {
        if constants.len() <= MAX_SHORT_LIST && !sought.expr.is_volatile() {
            others.extend(constants.into_iter().map(|constant| simplified(sought.expr.clone().eq(constant))));
            continue;
        }
        // DataFusion's `IN` compares floats by their bits, so a list with either 0.0 or -0.0 needs both.
        let zeros = [0.0, -0.0].map(|zero| ScalarValue::from(zero).cast_to(&sought.ty.data).map(lit).ok());
        if sought.ty.data.is_floating() && zeros.iter().flatten().any(|zero| constants.contains(zero)) {
            constants.extend(zeros.into_iter().flatten());
        }
        others.push(simplified(sought.expr.in_list(constants, false)));
    }
    Ok(any(others))
}

/// Fails if `ty` is a list of JSON, or a list or struct that holds intervals. Lists and structs are compared by their
/// bytes, but two equal JSON values or intervals, such as `'1 day'` and `'24 hours'`, can have different bytes.
pub fn check_is_comparable(ty: &Type) -> Result<()> {
    fn has_interval(data: &DataType) -> bool {
        match data {
            DataType::List(element) => has_interval(element.data_type()),
            DataType::Struct(fields) => fields.iter().any(|field| has_interval(field.data_type())),
            other => *other == INTERVAL,
        }
    }
    if ty.innermost().is_json() || has_interval(&ty.data) {
        return unsupported(format!("comparing the elements of {ty}"));
    }
    Ok(())
}
