//! Finds a value within JSON text, without parsing the document into a tree.

use jiter::{Jiter, Peek};

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Key(&'a str),
    /// An array index from 0, or from the end if it is negative.
    Index(i64),
    /// An element of a `#>` path: a key for an object, or parsed as an index for an array.
    Either(&'a str),
}

/// The text of the value that `step` leads to.
pub fn find<'a>(json: &'a str, step: Step<'_>) -> Option<&'a str> {
    let mut reader = Jiter::new(json.as_bytes());
    match (reader.peek().ok()?, step) {
        (Peek::Object, Step::Key(key) | Step::Either(key)) => {
            let mut is_found = reader.known_object().ok()?? == key;
            while !is_found {
                reader.next_skip().ok()?;
                is_found = reader.next_key().ok()?? == key;
            }
            next_value(json, &mut reader)
        }
        (Peek::Array, Step::Either(digits)) => find(json, Step::Index(digits.trim_start().parse().ok()?)),
        (Peek::Array, Step::Index(index)) => {
            let mut has_more = reader.known_array().ok()?.is_some();
            let mut elements = std::iter::from_fn(|| {
                let element = has_more.then(|| next_value(json, &mut reader))??;
                has_more = reader.array_step().ok()?.is_some();
                Some(element)
            });
            match usize::try_from(index) {
                Ok(index) => elements.nth(index),
                Err(_) => elements.collect::<Vec<_>>().into_iter().nth_back(index.unsigned_abs() as usize - 1),
            }
        }
        // An object has no indexes. A scalar is found at index 0 or -1, since PostgreSQL stores it as a one-element
        // array.
        (Peek::Object, _) => None,
        (_, Step::Index(0 | -1)) => Some(json),
        _ => None,
    }
}

fn next_value<'a>(json: &'a str, reader: &mut Jiter<'_>) -> Option<&'a str> {
    let next = reader.peek().ok()?;
    let start = reader.current_index();
    reader.known_skip(next).ok()?;
    json.get(start..reader.current_index())
}

pub fn is_number(text: &str) -> bool {
    let mut reader = Jiter::new(text.as_bytes());
    reader.next_number_bytes().is_ok_and(|digits| digits.len() == text.len())
}

pub fn type_name(json: &str) -> &'static str {
    match json.trim_start().bytes().next() {
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b'"') => "string",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}
