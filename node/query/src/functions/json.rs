//! PostgreSQL's `jsonb` operators and functions, on JSON that is stored as text. If an object repeats a key, the first
//! value counts.
//!
//! Lookups such as `->` use [`path`], which scans the text and returns a slice of it. Comparisons and edits parse the
//! whole document into a [`Json`] value. [`convert`] turns SQL values into JSON.

mod convert;
mod path;
mod value;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Int32Array, StringArray};
use arrow::datatypes::DataType;
use datafusion::common::exec_err;
use datafusion::error::Result;
use path::Step;
use std::borrow::Cow;
use value::Json;

use super::list::{self, list_of};
use super::{Arguments, Function, boolean, both, first, map, text};

pub const ALL: &[&Function] = &[
    &CONCAT,
    &CONTAINS,
    &DELETE,
    &GET,
    &HAS_KEYS,
    &KEY,
    &LENGTH,
    &MEMBER,
    &MEMBERS,
    &NORMALIZE,
    &NUMBER,
    &OBJECT,
    &PRESENT,
    &SET,
    &STRIP_NULLS,
    &TEXT,
    &TO_JSON,
    &TYPE_NAME,
];

/// Looks up a value within JSON. Acts as `->` if the second argument is a key or an index, and as `#>` if it is a list
/// of keys.
pub const GET: Function = Function::new("json_at", text, |call| match call.values[1].data_type() {
    DataType::Utf8 => {
        map::<StringArray, _, _>(both(call.texts(0), call.texts(1)), |(json, key)| Ok(path::find(json, Step::Key(key))))
    }
    DataType::Int64 => map::<StringArray, _, _>(both(call.texts(0), call.integers(1)), |(json, index)| {
        Ok(path::find(json, Step::Index(index)))
    }),
    _ => map::<StringArray, _, _>(both(call.texts(0), call.lists(1)), |(json, keys)| {
        Ok(keys.as_string::<i32>().iter().try_fold(json, |json, key| path::find(json, Step::Either(key?))))
    }),
});

/// Turns JSON `null` into SQL NULL.
pub const PRESENT: Function = Function::new("json_present", text, |call| {
    map::<StringArray, _, _>(call.texts(0), |json| Ok((json != "null").then_some(json)))
});

/// Converts JSON to text as `->>` does: a string loses its quotes, and `null` becomes NULL. Given a SQL list of JSON
/// values, it converts each element.
pub const TEXT: Function = Function::new(
    "json_text",
    |arguments| with_plain_elements(&arguments[0]),
    |call| each_text(&call.array(0)?, as_text),
);

/// Validates JSON text, and reformats it as PostgreSQL prints `jsonb`.
pub const NORMALIZE: Function = Function::new(
    "json_normalize",
    |arguments| with_plain_elements(&arguments[0]),
    |call| each_text(&call.array(0)?, |json| Ok(Some(Json::parse(json)?.to_string().into()))),
);

/// The text of a JSON number, or of a JSON string that holds a number. Anything else gives NULL.
pub const NUMBER: Function = Function::new("json_number", text, |call| {
    map::<StringArray, _, _>(call.texts(0), |json| {
        Ok(Some(json.trim_matches('"')).filter(|digits| path::is_number(digits)))
    })
});

/// The sort key of a JSON value: bytes that compare in `jsonb` order.
pub const KEY: Function = Function::new(
    "json_key",
    |_| DataType::Binary,
    |call| map::<BinaryArray, _, _>(call.texts(0), |json| Ok(Some(Json::parse(json)?.key()))),
);

pub const CONTAINS: Function = Function::new("json_includes", boolean, |call| {
    map::<BooleanArray, _, _>(both(call.texts(0), call.texts(1)), |(whole, part)| {
        Ok(Some(Json::parse(whole)?.contains(&Json::parse(part)?)))
    })
});

/// Tests whether JSON has the given keys, for the operators `?`, `?|` and `?&`. Takes the JSON, a list of keys, and the
/// string `any` or `all`.
pub const HAS_KEYS: Function = Function::new("json_has_keys", boolean, |call| {
    let needs_all = call.option(2) == "all";
    map::<BooleanArray, _, _>(both(call.texts(0), call.lists(1)), |(json, keys)| {
        let (json, mut keys) = (Json::parse(json)?, keys.as_string::<i32>().iter().flatten());
        Ok(Some(if needs_all { keys.all(|key| json.has_key(key)) } else { keys.any(|key| json.has_key(key)) }))
    })
});

pub const CONCAT: Function = Function::new("json_concat", first, |call| {
    map::<StringArray, _, _>(both(call.texts(0), call.texts(1)), |(left, right)| {
        Ok(Some(Json::parse(left)?.concat(Json::parse(right)?).to_string()))
    })
});

/// Deletes part of a JSON value, for the operators `-` and `#-`. Takes three arguments: the JSON, what to delete (an
/// array index or a list of keys), and the operator as a string.
pub const DELETE: Function = Function::new("json_delete", first, |call| {
    if call.values[1].data_type().is_integer() {
        return edit(call, call.integers(1), |json, index| json.remove_at(index));
    }
    let is_path = call.option(2) == "#-";
    edit(call, call.lists(1), |json, keys| {
        let keys = keys.as_string::<i32>();
        match keys.iter().collect::<Option<Vec<_>>>() {
            Some(path) if is_path => json.remove_path(&path),
            None if is_path => exec_err!("a path cannot hold a NULL"),
            _ => json.remove_keys(&Vec::from_iter(keys.iter().flatten())),
        }
    })
});

pub const TYPE_NAME: Function = Function::new("json_type_name", text, |call| {
    map::<StringArray, _, _>(call.texts(0), |json| Ok(Some(path::type_name(json))))
});

pub const LENGTH: Function = Function::new(
    "json_elements",
    |_| DataType::Int32,
    |call| {
        map::<Int32Array, _, _>(call.texts(0), |json| match Json::parse(json)? {
            Json::Array(elements) => Ok(Some(elements.len() as i32)),
            _ => exec_err!("a JSON {} has no elements", path::type_name(json)),
        })
    },
);

/// Lists the members of a JSON value. Takes JSON and a constant string: `elements` for an array, and `keys` or `values`
/// for an object.
pub const MEMBERS: Function = Function::new(
    "json_members",
    |_| list_of(DataType::Utf8),
    |call| {
        let wanted = call.option(1);
        let members = |json: &str| match (Json::parse(json)?, wanted) {
            (Json::Array(elements), "elements") => {
                Ok(elements.iter().map(|element| Some(element.to_string())).collect())
            }
            (Json::Object(pairs), "keys") => Ok(pairs.into_iter().map(|(key, _)| Some(key)).collect()),
            (Json::Object(pairs), "values") => Ok(pairs.iter().map(|(_, value)| Some(value.to_string())).collect()),
            _ => exec_err!("a JSON {} has no {wanted}", path::type_name(json)),
        };
        Ok(list::of_texts(call.texts(0).map(|json| json.map(members).transpose()).collect::<Result<_>>()?))
    },
);

/// `to_jsonb`. Takes any value and a constant string: `json` if the value's strings are already JSON, and `plain`
/// otherwise.
pub const TO_JSON: Function =
    Function::new("as_json", text, |call| convert::to_json(&call.array(0)?, call.option(1) == "json"));

/// An object with one member. Takes its key and its JSON, in which NULL stands for `null`.
pub const MEMBER: Function = Function::new("json_member", text, |call| {
    map::<StringArray, _, _>(call.texts(0).zip(call.texts(1)).map(Some), |(key, json)| match key {
        Some(key) => Ok(Some(format!("{{{}: {}}}", serde_json::Value::from(key), json.unwrap_or("null")))),
        None => exec_err!("the key of a JSON object cannot be NULL"),
    })
});

/// Merges a list of objects. Of the members with one key, the last counts.
pub const OBJECT: Function = Function::new("json_merged", text, |call| {
    map::<StringArray, _, _>(call.lists(0), |objects| {
        let objects = objects.as_string::<i32>().iter().flatten().map(Json::parse).collect::<Result<_>>()?;
        Ok(Some(Json::merged(objects).to_string()))
    })
});

/// `jsonb_set`. Takes the JSON, a list of keys, the new value, and whether to add it if the last key is missing.
pub const SET: Function = Function::new("json_replace_at", first, |call| {
    let adds = call.each(call.values[3].as_boolean());
    edit(call, both(both(call.lists(1), call.texts(2)), adds), |json, ((keys, value), adds)| {
        match keys.as_string::<i32>().iter().collect::<Option<Vec<_>>>() {
            Some(path) => json.set_path(&path, Json::parse(value)?, adds),
            None => exec_err!("a path cannot hold a NULL"),
        }
    })
});

pub const STRIP_NULLS: Function = Function::new("json_without_nulls", first, |call| {
    edit(call, std::iter::repeat(Some(())), |json, ()| {
        json.strip_nulls();
        Ok(())
    })
});

fn edit<T>(
    call: &Arguments,
    operands: impl Iterator<Item = Option<T>>,
    change: impl Fn(&mut Json, T) -> Result<()>,
) -> Result<ArrayRef> {
    map::<StringArray, _, _>(both(call.texts(0), operands), |(json, operand)| {
        let mut json = Json::parse(json)?;
        change(&mut json, operand)?;
        Ok(Some(json.to_string()))
    })
}

fn as_text(json: &str) -> Result<Option<Cow<'_, str>>> {
    let is_canonical = match json.as_bytes() {
        b"null" => return Ok(None),
        [b'"', .., b'"'] if !json.contains('\\') => return Ok(Some(json[1..json.len() - 1].into())),
        b"true" | b"false" => true,
        digits => digits.iter().all(|digit| digit.is_ascii_digit() || *digit == b'.'),
    };
    if is_canonical {
        return Ok(Some(json.into()));
    }
    Ok(match Json::parse(json)? {
        Json::Null => None,
        Json::String(text) => Some(text.into()),
        other => Some(other.to_string().into()),
    })
}

fn with_plain_elements(texts: &DataType) -> DataType {
    if let DataType::List(element) = texts { list_of(with_plain_elements(element.data_type())) } else { DataType::Utf8 }
}

fn each_text(values: &ArrayRef, convert: fn(&str) -> Result<Option<Cow<'_, str>>>) -> Result<ArrayRef> {
    list::map_leaves(values, &|texts| map::<StringArray, _, _>(texts.as_string::<i32>().iter(), convert))
}
