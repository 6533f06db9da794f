//! Builds the expressions whose inputs are coerced to a common type: `CASE`, `COALESCE` and `ARRAY[…]`.

use arrow::array::ListArray;
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Case, Expr, lit};

use super::coercion::unify;
use super::types::{Kind, Type, Typed};
use crate::functions::can_fail;
use crate::functions::value::COALESCE;

/// `CASE WHEN conditions[0] THEN results[0] … END`. An extra result at the end is the ELSE.
pub fn case_when(conditions: Vec<Expr>, results: Vec<Typed>) -> Result<Typed> {
    let results = unify(results)?;
    let ty = results[0].ty.clone();
    let (mut branches, mut otherwise) = (Vec::new(), None);
    for (condition, result) in conditions.into_iter().chain([lit(true)]).zip(results) {
        if condition == lit(true) {
            otherwise = Some(result.expr);
            break;
        }
        branches.extend(condition.as_literal().is_none().then(|| (Box::new(condition), Box::new(result.expr))));
    }
    Ok(match (branches.is_empty(), otherwise) {
        (true, Some(expr)) => Typed { expr, ty },
        (true, None) => Typed::null(&ty),
        (false, otherwise) => Typed::new(Expr::Case(Case::new(None, branches, otherwise.map(Box::new))), ty),
    })
}

/// `ARRAY[…]`.
pub fn list(elements: Vec<Typed>) -> Result<Typed> {
    let elements = unify(elements)?;
    let ty = elements.first().map_or(DataType::Null.into(), |first| Type { hints: None, ..first.ty.clone() });
    let Some(constants) = elements.iter().map(|element| element.literal().cloned()).collect::<Option<Vec<_>>>() else {
        let call = datafusion::functions_nested::make_array::make_array(
            elements.into_iter().map(|element| element.expr).collect(),
        );
        return Ok(Typed::new(call, ty.list()));
    };
    let values = if constants.is_empty() {
        arrow::array::new_empty_array(&ty.data)
    } else {
        ScalarValue::iter_to_array(constants)?
    };
    let list = ListArray::try_new(
        Field::new_list_field(ty.data.clone(), true).into(),
        OffsetBuffer::from_lengths([values.len()]),
        values,
        None,
    )?;
    let list = Typed::constant(ScalarValue::List(list.into()));
    Ok(list.with(if ty.data.is_null() { Kind::Plain } else { ty.kind }).computed_from([&ty]))
}

/// Builds `COALESCE(values)`. If an argument after the first could fail, as `1 / n` can, a CASE is built instead,
/// because a CASE evaluates each argument only on the rows that need it. The exception is a call with a volatile
/// argument: the CASE would evaluate that argument twice, once to test it for NULL and once to return it.
pub fn coalesce(values: Vec<Typed>) -> Result<Typed> {
    let values = unify(values)?;
    let is_lazy =
        values[1..].iter().any(|value| can_fail(&value.expr)) && !values.iter().any(|value| value.expr.is_volatile());
    if is_lazy {
        return case_when(
            values[..values.len() - 1]
                .iter()
                .map(|value| Typed::boolean(value.expr.clone().is_not_null()).expr)
                .collect(),
            values,
        );
    }
    let ty = values[0].ty.clone();
    Ok(Typed { ty, ..Typed::call(&COALESCE, values) })
}
