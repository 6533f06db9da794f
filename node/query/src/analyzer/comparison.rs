//! Comparing values, lists of values and rows, and the keys by which values are sorted and grouped.

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Operator, binary_expr, lit, when};

use super::coercion::{common_type, unify};
use super::literal;
use super::types::{Kind, Type, Typed};
use crate::functions::time::{INTERVAL, interval};
use crate::functions::value::ROW_KEY;
use crate::functions::{float, json};
use crate::optimizer::simplified;

/// Up to so many values, comparing with each is faster than looking one up.
const MAX_SHORT_LIST: usize = 3;

impl Typed {
    /// What Arrow sorts and groups as SQL does this value. It is NULL where the value is.
    pub fn key(self) -> Result<Self> {
        match &self.ty.data {
            data if data.is_floating() => Ok(Self::call(&float::SORT_KEY, [self])),
            _ => self.comparable(),
        }
    }

    /// Like [`Self::key`], for a comparison. That takes -0.0 for 0 by itself.
    fn comparable(self) -> Result<Self> {
        Ok(match &self.ty.data {
            _ if self.ty.is_open() => self.settled()?,
            _ if self.ty.is_json() => Self::call(&json::KEY, [self]),
            &INTERVAL => Self::call(&interval::SPAN, [self]),
            data if data.is_nested() => {
                let is_present = self.expr.clone().is_not_null();
                Self::call(&ROW_KEY, [self]).only_if(is_present)
            }
            _ => self,
        })
    }

    /// This constant in the type of `other`, if that holds it exactly. Then zones and indexes can be held against it.
    fn fitted_to(self, other: &Self) -> Self {
        let is_exact = |ty: &Type| ty.digits().is_some() || ty.is_point_in_time();
        if self.literal().is_none() || !is_exact(&self.ty) || !is_exact(&other.ty) {
            return self;
        }
        let comes_back = |fitted: &Self| fitted.clone().to(&self.ty).is_ok_and(|back| back.expr == self.expr);
        self.clone().to(&other.ty).ok().filter(comes_back).unwrap_or(self)
    }
}

/// The two sides of a comparison, in one type that Arrow compares rightly.
pub fn operands(left: Typed, right: Typed) -> Result<(Typed, Typed)> {
    let side = |value: Typed, other: &Typed| match &other.ty.data {
        // A value that is no number gives NULL, as it does through a hint.
        data if data.is_numeric() && value.ty.is_json() => Ok(Typed::call(&json::NUMBER, [value]).with(Kind::Json)),
        _ if value.ty.data.is_numeric() && other.ty.is_json() => value.into_json(),
        data if value.ty.is_json() && !other.ty.is_text() && !data.is_null() => value.to(&other.ty),
        DataType::Float32 if value.ty.is_open() => value.to(&other.ty),
        data if data.is_floating() && (value.ty.data.is_numeric() || value.ty.is_text()) && value.ty.data != *data => {
            value.to(&Type::DOUBLE)
        }
        data if data.is_numeric() && value.ty.is_text() => Ok(value.into_number()?.fitted_to(other)),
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
    if left.ty.is_open() && right.ty.is_path() {
        return compare(op.swap().unwrap_or(op), right, left);
    }
    let written = right.literal_text().filter(|_| left.ty.is_path() && right.ty.is_open());
    let is_order = matches!(op, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq);
    // Beside a number, '5' is one.
    let as_number = match written.and_then(|digits| literal::number(digits).ok()).filter(|_| is_order) {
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

/// Rows are compared field by field, from the left.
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

/// True if any is. The tree is balanced, since planning recurses into it.
pub fn any(mut conditions: Vec<Expr>) -> Expr {
    if conditions.len() < 2 {
        return conditions.pop().unwrap_or(lit(false));
    }
    let second_half = conditions.split_off(conditions.len() / 2);
    simplified(any(conditions).or(any(second_half)))
}

/// PostgreSQL gives several constants of a list one type with `value`. That shows if the type is a float.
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
        if constants.len() <= MAX_SHORT_LIST {
            others.extend(constants.into_iter().map(|constant| simplified(sought.expr.clone().eq(constant))));
            continue;
        }
        // A long list is matched by the bits, but -0.0 equals 0.
        let zeros = [0.0, -0.0].map(|zero| ScalarValue::from(zero).cast_to(&sought.ty.data).map(lit).ok());
        if sought.ty.data.is_floating() && zeros.iter().flatten().any(|zero| constants.contains(zero)) {
            constants.extend(zeros.into_iter().flatten());
        }
        others.push(simplified(sought.expr.in_list(constants, false)));
    }
    Ok(any(others))
}
