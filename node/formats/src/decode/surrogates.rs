//! Repairs lone UTF-16 surrogates in JSON. Log shippers produce them by truncating text in the middle of a character.

use std::borrow::Cow;

/// The length of one JSON Unicode escape, such as `\ud83d`.
const ESCAPE_BYTES: usize = 6;

/// Replaces each lone surrogate escape with `\ufffd`, in both keys and values.
pub fn replace_lone(json: &str) -> Cow<'_, str> {
    let mut mended = Cow::Borrowed(json);
    let mut position = 0;
    while let Some(distance) = json.as_bytes().get(position..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        let escape = position + distance;
        position = match (code_unit(json, escape), code_unit(json, escape + ESCAPE_BYTES)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => escape + 2 * ESCAPE_BYTES,
            (Some(0xD800..=0xDFFF), _) => {
                mended.to_mut().replace_range(escape..escape + ESCAPE_BYTES, "\\ufffd");
                escape + ESCAPE_BYTES
            }
            // Skip the escaped character too: if it is a backslash, it does not start another escape.
            _ => escape + 2,
        };
    }
    mended
}

/// The value of the `\u` escape at `position`, if there is one.
fn code_unit(json: &str, position: usize) -> Option<u16> {
    let digits = json.get(position..position + ESCAPE_BYTES)?.strip_prefix("\\u")?;
    u16::from_str_radix(digits, 16).ok()
}
