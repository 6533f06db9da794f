//! The text search functions `has_token`, `has_token_prefix`, `has_all_tokens`, `has_any_tokens` and `has_phrase`.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, exec_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use eddyline_storage::index::tokens;

pub const ONE: &str = "has_token";
pub const ALL: &str = "has_all_tokens";
pub const ANY: &str = "has_any_tokens";
pub const PHRASE: &str = "has_phrase";
const PREFIX: &str = "has_token_prefix";

pub fn functions() -> [ScalarUDF; 5] {
    [ONE, ALL, ANY, PHRASE, PREFIX].map(|name| HasTokens(name, Signature::any(2, Volatility::Immutable)).into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct HasTokens(&'static str, Signature);

/// The tokens to search for in `argument`, a text or a list of texts. Except for a phrase, they are sorted and
/// deduplicated. `None` for NULL.
pub fn needles(function: &str, argument: &ScalarValue) -> Result<Option<Vec<String>>> {
    let texts = match argument {
        _ if argument.is_null() => return Ok(None),
        ScalarValue::List(list) => list.value(0),
        text => text.to_array()?,
    };
    let (mut needles, takes_one) = (Vec::new(), [ONE, PREFIX].contains(&function));
    for text in cast(&texts, &DataType::Utf8)?.as_string::<i32>().iter().flatten() {
        if has_wildcard(text, if takes_one { "*%?" } else { "*" }) {
            return exec_err!(
                "{function} takes no wildcard, and '{text:.100}' has one; use LIKE for parts of words, or {PREFIX} with a word's first letters"
            );
        }
        tokens::for_each(text, |token| needles.push(token.to_owned()));
    }
    if takes_one && needles.len() != 1 {
        return exec_err!(
            "{function} takes one word, and '{argument}' has {}; use {ALL}, {ANY} or {PHRASE}",
            needles.len()
        );
    }
    if function != PHRASE {
        needles.sort_unstable();
        needles.dedup();
    }
    Ok(Some(needles))
}

/// `found` has a flag for each needle, all false.
fn matches(function: &str, text: &str, needles: &[String], found: &mut [bool]) -> bool {
    match function {
        PREFIX => tokens::for_each(text, |token| found[0] |= token.starts_with(&needles[0])),
        // Each flag says whether the tokens so far end with the phrase up to that needle.
        PHRASE => tokens::for_each(text, |token| {
            if found.last() == Some(&false) {
                for (position, needle) in needles.iter().enumerate().rev() {
                    found[position] = (position == 0 || found[position - 1]) && needle == token;
                }
            }
        }),
        _ => tokens::for_each(text, |token| {
            if let Ok(needle) = needles.binary_search_by(|needle| needle.as_str().cmp(token)) {
                found[needle] = true;
            }
        }),
    }
    match function {
        ANY => found.contains(&true),
        PHRASE => found.last() != Some(&false),
        _ => !found.contains(&false),
    }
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
        let is_match = |text: &str| {
            found.fill(false);
            matches(self.0, text, &needles, &mut found)
        };
        let texts = cast(&texts.to_array(call.number_rows)?, &DataType::Utf8)?;
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::from_unary(texts.as_string::<i32>(), is_match))))
    }
}
