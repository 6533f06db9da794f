//! Run-time implementations of the functions that DataFusion lacks, or in which it differs from PostgreSQL.
//!
//! Most of them are written as a [`Function`]: an internal scalar function that SQL cannot call by name. The analyzer
//! chooses the `Function` and casts its arguments, so the implementation may rely on their types. The implementation
//! gets one batch at a time, as [`Arguments`].
//!
//! Two kinds of argument are added by the analyzer. An *option* is a constant string that selects a variant, such as
//! `asc` or `desc`. And if the result type does not follow from the inputs, the last argument is a NULL of that type.
//!
//! [`distinct`], [`extreme`], [`float_list`], [`frame`], [`frequent`], [`hinted`], [`sum`] and [`tokens`] implement
//! DataFusion's function traits directly. [`limits`] wraps its functions that could use too much memory or time.

pub mod arithmetic;
pub mod cast;
pub mod catalog;
pub mod decimal;
pub mod distinct;
pub mod extreme;
pub mod float;
pub mod float_list;
pub mod frame;
pub mod frequent;
pub mod hinted;
pub mod json;
pub mod limits;
pub mod list;
pub mod pattern;
pub mod regexp;
pub mod search;
pub mod series;
pub mod sum;
pub mod text;
pub mod time;
pub mod tokens;
pub mod value;

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayAccessor, ArrayRef, AsArray, Datum, PrimitiveArray, Scalar, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Int64Type};
use arrow::error::ArrowError;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{ScalarValue, exec_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    AggregateUDF, ColumnarValue, Expr, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

/// Returns every [`Function`], for the session to register. A server that receives the plan of a distributed query
/// looks the plan's functions up by name.
pub fn all() -> impl Iterator<Item = ScalarUDF> {
    let modules = [
        arithmetic::ALL,
        cast::ALL,
        catalog::ALL,
        float::ALL,
        json::ALL,
        list::ALL,
        pattern::ALL,
        regexp::ALL,
        search::ALL,
        series::ALL,
        text::ALL,
        time::ALL,
        value::ALL,
    ];
    modules.into_iter().flatten().map(|function| (**function).into())
}

/// The internal aggregate functions, which SQL cannot call by name.
pub fn aggregates() -> impl Iterator<Item = Arc<AggregateUDF>> {
    let extremes = ["min", "max"].into_iter().filter_map(extreme::Extreme::instead_of);
    extremes.chain([
        distinct::CountDistinct::function(),
        float_list::FloatList::function(),
        frequent::MostFrequent::function(),
        sum::IntegerSum::function(),
    ])
}

/// Whether evaluating `expr` could raise an error for some row. If in doubt, it says yes.
pub fn can_fail(expr: &Expr) -> bool {
    use Expr::{Alias, Case, Column, InList, IsFalse, IsNotFalse, IsNotNull, IsNotTrue, IsNull, IsTrue, Literal, Not};
    use Operator::{And, Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq, Or};
    let never_fail =
        [json::GET, json::NUMBER, json::PRESENT, float::SORT_KEY, float::UNSIGNED_NAN, value::COALESCE, value::ROW_KEY];
    let is_safe = |node: &Expr| match node {
        Expr::BinaryExpr(binary) => {
            matches!(binary.op, And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
        }
        Expr::Like(like) => matches!(*like.pattern, Literal(..)),
        Expr::ScalarFunction(call) => never_fail.iter().any(|function| function.name == call.name()),
        Alias(_) | Case(_) | Column(_) | InList(_) | Literal(..) | Not(_) => true,
        IsFalse(_) | IsNotFalse(_) | IsNotNull(_) | IsNotTrue(_) | IsNull(_) | IsTrue(_) => true,
        _ => false,
    };
    expr.exists(|node| Ok(!is_safe(node))).unwrap_or(true)
}

/// An internal, immutable scalar function. Its `name` identifies it, and must be unique.
#[derive(Debug, Clone, Copy)]
pub struct Function {
    name: &'static str,
    returns: fn(&[DataType]) -> DataType,
    evaluate: fn(&Arguments) -> Result<ArrayRef>,
}

impl Function {
    pub const fn new(
        name: &'static str,
        returns: fn(&[DataType]) -> DataType,
        evaluate: fn(&Arguments) -> Result<ArrayRef>,
    ) -> Self {
        Self { name, returns, evaluate }
    }

    pub fn call(&self, arguments: Vec<Expr>) -> Expr {
        Expr::ScalarFunction(ScalarFunction::new_udf(Arc::new((*self).into()), arguments))
    }

    pub fn returns(&self, arguments: &[DataType]) -> DataType {
        (self.returns)(arguments)
    }

    /// The arguments of `expr`, if it calls this function.
    pub fn arguments<'a>(&self, expr: &'a Expr) -> Option<&'a [Expr]> {
        match expr {
            Expr::ScalarFunction(call) if call.name() == self.name => Some(&call.args),
            Expr::Alias(alias) => self.arguments(&alias.expr),
            _ => None,
        }
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(self.returns(arguments))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if call.number_rows == 0 {
            return Ok(arrow::array::new_empty_array(call.return_type()).into());
        }
        // To learn whether a filter rejects NULLs, DataFusion evaluates the filter on an untyped column named `?`. Our
        // functions rely on their arguments' types, so return an error, which DataFusion reads as "unknown".
        if call.arg_fields.iter().any(|field| field.data_type().is_null() && field.name().contains('?')) {
            return Err(exec_datafusion_err!("{} takes no value without a type", self.name));
        }
        let is_constant = call.args.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_)));
        let values = call.args.iter().map(|argument| {
            argument.to_array(match argument {
                ColumnarValue::Array(values) => values.len(),
                ColumnarValue::Scalar(_) => 1,
            })
        });
        let rows = if is_constant { 1 } else { call.number_rows };
        let arguments = Arguments { values: values.collect::<Result<_>>()?, rows, returns: call.return_type().clone() };
        let result = (self.evaluate)(&arguments)?;
        Ok(if is_constant { only_value(&result)?.into() } else { result.into() })
    }
}

/// The value in an array of one. DataFusion's own conversion drops the metadata of a list's elements, which marks JSON
/// and UUIDs.
pub fn only_value(array: &ArrayRef) -> Result<ScalarValue> {
    match array.as_list_opt() {
        Some(list) => Ok(ScalarValue::List(Arc::new(list.slice(0, 1)))),
        None => ScalarValue::try_from_array(array, 0),
    }
}

fn first(arguments: &[DataType]) -> DataType {
    arguments[0].clone()
}

fn last(arguments: &[DataType]) -> DataType {
    arguments[arguments.len() - 1].clone()
}

fn text(_: &[DataType]) -> DataType {
    DataType::Utf8
}

fn boolean(_: &[DataType]) -> DataType {
    DataType::Boolean
}

/// The arguments of one call, for one batch of rows.
pub struct Arguments {
    /// One array for each argument. A constant's array has length 1.
    values: Vec<ArrayRef>,
    rows: usize,
    returns: DataType,
}

impl Arguments {
    /// The argument at `position`, with a constant repeated for every row.
    fn array(&self, position: usize) -> Result<ArrayRef> {
        let values = &self.values[position];
        if values.len() == self.rows {
            return Ok(values.clone());
        }
        Ok(take(values, &UInt32Array::from(vec![0; self.rows]), None)?)
    }

    fn datum(&self, position: usize) -> Box<dyn Datum> {
        let values = self.values[position].clone();
        if values.len() == self.rows { Box::new(values) } else { Box::new(Scalar::new(values)) }
    }

    fn each<A: ArrayAccessor>(&self, values: A) -> impl Iterator<Item = Option<A::Item>> + use<A> {
        let step = usize::from(values.len() == self.rows);
        (0..self.rows).map(move |row| values.is_valid(row * step).then(|| values.value(row * step)))
    }

    fn texts(&self, position: usize) -> impl Iterator<Item = Option<&str>> {
        self.each(self.values[position].as_string::<i32>())
    }

    fn primitives<T: ArrowPrimitiveType>(&self, position: usize) -> impl Iterator<Item = Option<T::Native>> {
        self.each(self.values[position].as_primitive::<T>())
    }

    fn integers(&self, position: usize) -> impl Iterator<Item = Option<i64>> {
        self.primitives::<Int64Type>(position)
    }

    fn lists(&self, position: usize) -> impl Iterator<Item = Option<ArrayRef>> {
        self.each(self.values[position].as_list::<i32>())
    }

    /// The argument at `position`, which must be a constant string that the analyzer supplied.
    fn option(&self, position: usize) -> &str {
        self.values[position].as_string::<i32>().value(0)
    }

    /// Applies `compute` to each non-NULL value, and collects the results into a primitive array of the call's return
    /// type. NULLs stay NULL.
    fn map_to<T: ArrowPrimitiveType, In>(
        &self,
        values: impl Iterator<Item = Option<In>>,
        mut compute: impl FnMut(In) -> Result<T::Native>,
    ) -> Result<ArrayRef> {
        let results = values.map(|value| value.map(&mut compute).transpose()).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(PrimitiveArray::<T>::from_iter(results).with_data_type(self.returns.clone())))
    }
}

/// Zips two nullable columns. A pair is NULL if either value is.
fn both<A, B>(
    left: impl Iterator<Item = Option<A>>,
    right: impl Iterator<Item = Option<B>>,
) -> impl Iterator<Item = Option<(A, B)>> {
    left.zip(right).map(|(left, right)| left.zip(right))
}

/// Applies `compute` to each non-NULL value, and collects the results into an array. NULLs stay NULL.
fn map<Out, In, T>(
    values: impl Iterator<Item = Option<In>>,
    mut compute: impl FnMut(In) -> Result<Option<T>>,
) -> Result<ArrayRef>
where
    Out: Array + FromIterator<Option<T>> + 'static,
{
    let results = values.map(|value| value.map_or(Ok(None), &mut compute)).collect::<Result<Vec<_>>>()?;
    Ok(Arc::new(Out::from_iter(results)))
}

/// Memoizes `make` for the most recent key, since a pattern or a time zone is usually the same for all rows.
fn cached<'a, T: Clone>(make: impl Fn(&'a str) -> Result<T>) -> impl FnMut(&'a str) -> Result<T> {
    let mut latest: Option<(&str, T)> = None;
    move |key| match &latest {
        Some((known, value)) if *known == key => Ok(value.clone()),
        _ => Ok(latest.insert((key, make(key)?)).1.clone()),
    }
}

pub fn invalid(text: &str, type_name: &str) -> DataFusionError {
    ArrowError::ParseError(format!("'{text:.100}' is not a valid {type_name}")).into()
}

pub fn division_by_zero<T>() -> Result<T> {
    Err(ArrowError::DivideByZero.into())
}
