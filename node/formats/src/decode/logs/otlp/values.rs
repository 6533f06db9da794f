//! Writes OTLP's attributes and values as plain JSON.

use super::field::{ABSENT, Field, Outcome};

const MAX_DEPTH: usize = 32;
const VALUE: [&str; 7] =
    ["stringValue", "boolValue", "intValue", "doubleValue", "arrayValue", "kvlistValue", "bytesValue"];

/// A JSON object, or an array, that is being written.
#[derive(Clone, Default)]
pub struct Members(Vec<u8>);

impl Members {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn add(&mut self, name: &str, value: impl serde::Serialize) -> Outcome {
        self.begin(name)?;
        self.write(value)
    }

    /// Adds a `KeyValue`.
    pub fn add_attribute(&mut self, attribute: Field<'_>) -> Outcome {
        self.add_pair(attribute, 0)
    }

    pub fn add_object(&mut self, name: &str, object: &Self) -> Outcome {
        self.begin(name)?;
        self.0.extend(b"{".iter().chain(&object.0).chain(b"}"));
        Ok(())
    }

    pub fn extend(&mut self, other: &Self) {
        if !other.is_empty() {
            self.separate();
            self.0.extend_from_slice(&other.0);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` without members.
    pub fn to_object(&self) -> Option<String> {
        (!self.is_empty()).then(|| ["{", str::from_utf8(&self.0).unwrap_or_default(), "}"].concat())
    }

    fn separate(&mut self) {
        if self.0.last().is_some_and(|last| !b"[{".contains(last)) {
            self.0.push(b',');
        }
    }

    fn begin(&mut self, name: &str) -> Outcome {
        self.separate();
        self.write(name)?;
        self.0.push(b':');
        Ok(())
    }

    fn write(&mut self, value: impl serde::Serialize) -> Outcome {
        serde_json::to_writer(&mut self.0, &value).map_err(|error| error.to_string())
    }

    fn add_pair(&mut self, pair: Field<'_>, depth: usize) -> Outcome {
        let [key, value] = pair.last_values(&["key", "value"])?;
        self.begin(&key.unwrap_or(ABSENT).text()?)?;
        self.write_value(kind_of(value)?, depth)
    }

    fn write_value(&mut self, value: Option<(&str, Field<'_>)>, depth: usize) -> Outcome {
        match value {
            _ if depth > MAX_DEPTH => Err(format!("a value may nest at most {MAX_DEPTH} deep")),
            None => self.write(()),
            Some(("boolValue", value)) => self.write(value.integer()? != 0),
            Some(("intValue", value)) => self.write(value.integer()?.cast_signed()),
            Some(("doubleValue", value)) => match value.float()? {
                finite if finite.is_finite() => self.write(finite),
                other => self.write(other.to_string().replace("inf", "Infinity")),
            },
            Some(("arrayValue", list)) => self.write_list(*b"[]", list, |this, element| {
                this.separate();
                this.write_value(kind_of(Some(element))?, depth + 1)
            }),
            Some(("kvlistValue", list)) => self.write_list(*b"{}", list, |this, pair| this.add_pair(pair, depth + 1)),
            Some(("bytesValue", bytes @ Field::Bytes(_))) => self.write(bytes.raw().trim_matches('"')),
            Some((_, text)) => self.write(text.text()?),
        }
    }

    fn write_list(
        &mut self,
        brackets: [u8; 2],
        list: Field<'_>,
        write: impl Fn(&mut Self, Field<'_>) -> Outcome,
    ) -> Outcome {
        self.0.push(brackets[0]);
        list.walk(&["values"], |_, element| write(self, element))?;
        self.0.push(brackets[1]);
        Ok(())
    }
}

/// The kind and the content of an `AnyValue`, unless it is empty.
fn kind_of(value: Option<Field<'_>>) -> Outcome<Option<(&'static str, Field<'_>)>> {
    let mut found = None;
    value.unwrap_or(ABSENT).walk(&VALUE, |kind, content| {
        found = Some((kind, content));
        Ok(())
    })?;
    Ok(found)
}

/// An `AnyValue` as text: a string itself, and anything else as JSON.
pub fn text_of(value: Option<Field<'_>>) -> Outcome<Option<std::borrow::Cow<'_, str>>> {
    match kind_of(value)? {
        None => Ok(None),
        Some(("stringValue", text)) => text.text().map(Some),
        other => {
            let mut json = Members::default();
            json.write_value(other, 0)?;
            Ok(Some(String::from_utf8_lossy(&json.0).into_owned().into()))
        }
    }
}
