//! Extracts a JSON path as the type that its hint declares. Where it can, the optimizer replaces the call with the
//! hint's stored column.

use std::sync::Arc;

use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{ScalarValue, exec_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use eddyline_api::ColumnType;
use eddyline_storage::{arrow_field, hints};

use super::json;
use crate::failure::external;

/// The name of the function, which takes JSON, a dotted path, and the name of a type.
pub const FUNCTION: &str = "_eddyline_json_path";

pub fn function() -> ScalarUDF {
    JsonPath(Signature::any(3, Volatility::Immutable)).into()
}

/// Splits `doc -> 'a' -> 'b'` into `doc` and the keys `a` and `b`. A key that has a dot or is a number is not split
/// off, since it would mean something else in a hint's dotted path. So `doc -> 'x.y' -> 'b'` splits into `doc -> 'x.y'`
/// and the key `b`.
pub fn object_path(expr: &Expr) -> Option<(&Expr, Vec<&str>)> {
    let [inner, key] = json::GET.arguments(expr)? else { return None };
    let is_plain = |key: &&str| !key.contains('.') && key.parse::<usize>().is_err();
    let key = text_of(key.as_literal()?).filter(is_plain)?;
    let (documents, keys) = object_path(inner).unwrap_or((inner, Vec::new()));
    Some((documents, [keys, vec![key]].concat()))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct JsonPath(Signature);

pub fn text_of(literal: &ScalarValue) -> Option<&str> {
    literal.try_as_str().flatten()
}

fn type_of(name: Option<&ScalarValue>) -> Result<ColumnType> {
    name.and_then(text_of)
        .and_then(|name| name.parse().ok())
        .ok_or_else(|| plan_datafusion_err!("{FUNCTION} needs a type"))
}

impl ScalarUDFImpl for JsonPath {
    fn name(&self) -> &str {
        FUNCTION
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        exec_err!("{FUNCTION} takes its type from a literal")
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        Ok(Arc::new(arrow_field(FUNCTION, &type_of(call.scalar_arguments.get(2).copied().flatten())?, true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [documents, ColumnarValue::Scalar(path), ColumnarValue::Scalar(name)] = &call.args[..] else {
            return exec_err!("{FUNCTION} takes literals");
        };
        let documents = cast(&documents.to_array(call.number_rows)?, &DataType::Utf8)?;
        hints::extract(&documents, text_of(path).unwrap_or_default(), &type_of(Some(name))?)
            .map(ColumnarValue::Array)
            .map_err(external)
    }
}
