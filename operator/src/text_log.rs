//! The log as text. Errors quote what users wrote in resources, which must not start a line or steer a terminal.

use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::debug_fn;

pub fn escaped_fields() -> impl for<'writer> FormatFields<'writer> {
    let field = debug_fn(|out, field, value| {
        if field.name() != "message" {
            write!(out, "{field}=")?;
        }
        format!("{value:?}").chars().try_for_each(|character| match character.is_control() {
            true => write!(out, "{}", character.escape_default()),
            false => out.write_char(character),
        })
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
