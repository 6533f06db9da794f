//! Escapes text for logs and terminals. Errors quote user input, which must not be able to forge a log line or send
//! escape sequences to a terminal.

use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::debug_fn;

/// The text with its control characters escaped, except for line feeds.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() && character != '\n' {
            true => printable.extend(character.escape_default()),
            false => printable.push(character),
        }
    }
    printable
}

/// A `tracing` field formatter that escapes control characters, line feeds included, so each event stays on one line.
pub fn escaped_fields() -> impl for<'writer> FormatFields<'writer> {
    let field = debug_fn(|out, field, value| {
        let text = printable(&format!("{value:?}")).replace('\n', "\\n");
        if field.name() == "message" { write!(out, "{text}") } else { write!(out, "{field}={text}") }
    });
    field.delimited(" ")
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        let (reader, writer) = std::io::pipe().unwrap();
        let log = tracing_subscriber::fmt().with_ansi(false).with_writer(Mutex::new(writer));
        let text = "é\nERROR \x1b[2J";
        tracing::subscriber::with_default(log.fmt_fields(escaped_fields()).finish(), || {
            tracing::warn!(error = %text, "{text}");
        });

        let line = std::io::read_to_string(reader).unwrap();
        assert!(line.ends_with(": é\\nERROR \\u{1b}[2J error=é\\nERROR \\u{1b}[2J\n"), "{line}");
    }
}
