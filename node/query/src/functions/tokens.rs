//! The text search functions `has_token`, `has_all_tokens` and `has_any_tokens`.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::{Column, ScalarValue, exec_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use eddyline_storage::index::Words;
use eddyline_storage::index::tokens;

const ONE: &str = "has_token";
const ALL: &str = "has_all_tokens";
const ANY: &str = "has_any_tokens";

pub fn functions() -> [ScalarUDF; 3] {
    [ONE, ALL, ANY].map(|name| HasTokens(name, Signature::any(2, Volatility::Immutable)).into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct HasTokens(&'static str, Signature);

/// The tokens to search for in `argument`, a text or a list of texts, sorted and deduplicated. `None` for NULL.
fn needles(function: &str, argument: &ScalarValue) -> Result<Option<Vec<String>>> {
    let texts = match argument {
        _ if argument.is_null() => return Ok(None),
        ScalarValue::List(list) => list.value(0),
        text => text.to_array()?,
    };
    let mut needles = Vec::new();
    for text in cast(&texts, &DataType::Utf8)?.as_string::<i32>().iter().flatten() {
        if has_wildcard(text, if function == ONE { "*%?" } else { "*" }) {
            return exec_err!(
                "{function} finds whole words, and '{text:.100}' has a wildcard; use LIKE for parts of words"
            );
        }
        tokens::for_each(text, |token| needles.push(token.to_owned()));
    }
    if function == ONE && needles.len() != 1 {
        return exec_err!("{ONE} takes one word, and '{argument}' has {}; use {ALL} or {ANY}", needles.len());
    }
    needles.sort_unstable();
    needles.dedup();
    Ok(Some(needles))
}

fn has_wildcard(text: &str, wildcards: &str) -> bool {
    let is_pair = |letter: char, wildcard: char| letter.is_alphanumeric() && wildcards.contains(wildcard);
    text.chars().zip(text.chars().skip(1)).any(|(left, right)| is_pair(left, right) || is_pair(right, left))
}

impl ScalarUDFImpl for HasTokens {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let is_text = |kind: &DataType| kind.is_string() || kind.is_null();
        match arguments {
            [text, DataType::List(word)] if is_text(text) && is_text(word.data_type()) => Ok(DataType::Boolean),
            [text, words] if is_text(text) && is_text(words) => Ok(DataType::Boolean),
            _ => plan_err!("{} takes a text, and words as a text or a list of texts", self.0),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [texts, ColumnarValue::Scalar(words)] = &call.args[..] else {
            return exec_err!("{} takes the same words for every row", self.0);
        };
        let Some(needles) = needles(self.0, words)? else { return Ok(ScalarValue::Boolean(None).into()) };
        let mut found = vec![false; needles.len()];
        let matches = |text: &str| {
            found.fill(false);
            tokens::for_each(text, |token| {
                if let Ok(needle) = needles.binary_search_by(|needle| needle.as_str().cmp(token)) {
                    found[needle] = true;
                }
            });
            if self.0 == ANY { found.contains(&true) } else { !found.contains(&false) }
        };
        let texts = cast(&texts.to_array(call.number_rows)?, &DataType::Utf8)?;
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::from_unary(texts.as_string::<i32>(), matches))))
    }
}

/// A call of `has_token`, `has_all_tokens` or `has_any_tokens` that searches a column for constant words. A text index
/// can serve such a call.
pub struct TokenSearch<'a> {
    pub column: &'a Column,
    needles: Vec<String>,
    needs_all: bool,
}

impl<'a> TokenSearch<'a> {
    pub fn of(condition: &'a Expr) -> Option<Self> {
        let Expr::ScalarFunction(call) = condition else { return None };
        let ([Expr::Column(column), Expr::Literal(words, _)], ONE | ALL | ANY) = (&call.args[..], call.name()) else {
            return None;
        };
        Some(Self { column, needles: needles(call.name(), words).ok()??, needs_all: call.name() != ANY })
    }

    pub fn add_to(&self, words: &mut Words) {
        match self.needs_all {
            true => self.needles.chunks(1).for_each(|needle| words.require_one_of(needle)),
            false => words.require_one_of(&self.needles),
        }
    }
}
