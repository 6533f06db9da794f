//! Translates PostgreSQL's patterns, and matches text against the translated regexes. A LIKE pattern is translated for
//! Arrow's `LIKE`. A SIMILAR TO pattern or a regex is translated for the regex crate.

use std::rc::Rc;

use arrow::array::{ArrayRef, BooleanArray, StringArray};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use regex::Regex;

use super::{Arguments, Function, boolean, both, cached, map, text};

pub const ALL: &[&Function] = &[&LIKE_PATTERN, &SIMILAR_PATTERN, &REGEX_PATTERN, &MATCHES, &MATCHED_PART];

/// Translates a LIKE pattern for Arrow. Takes the pattern and its escape character.
pub const LIKE_PATTERN: Function =
    Function::new("like_pattern", text, |call| translate(call, |symbols| Ok(like(symbols))));
/// Translates a SIMILAR TO pattern into a regex. Takes the pattern and its escape character.
pub const SIMILAR_PATTERN: Function = Function::new("similar_pattern", text, |call| translate(call, similar));

/// Translates a PostgreSQL regex for the regex crate. Takes the pattern and its flags.
pub const REGEX_PATTERN: Function = Function::new("regex_pattern", text, |call| {
    map::<StringArray, _, _>(both(call.texts(0), call.texts(1)), |(pattern, flags)| {
        let translated =
            if flags.contains('q') { regex::escape(pattern) } else { regex(pattern, flags.contains(['m', 'n', 'p']))? };
        Ok(Some(
            flags
                .chars()
                .map(inline_flag)
                .collect::<Result<String>>()
                .map(|flags| format!("(?s){flags}{translated}"))?,
        ))
    })
});

/// Whether a text matches a translated regex.
pub const MATCHES: Function = Function::new("matches", boolean, |call| {
    let mut compiled = cached(compile);
    map::<BooleanArray, _, _>(both(call.texts(0), call.texts(1)), |(text, pattern)| {
        Ok(Some(compiled(pattern)?.is_match(text)))
    })
});
/// `substring(text FROM regex)`: the match of the first capture group, or the whole match if there is no group.
pub const MATCHED_PART: Function = Function::new("matched_part", text, |call| {
    let mut compiled = cached(compile);
    map::<StringArray, _, _>(both(call.texts(0), call.texts(1)), |(text, pattern)| {
        let groups = compiled(pattern)?.captures(text);
        Ok(groups.and_then(|groups| groups.get(usize::from(groups.len() > 1))).map(|part| part.as_str()))
    })
});

pub fn compile(pattern: &str) -> Result<Rc<Regex>> {
    // Keep only the end of the error. The rest shows the translated pattern, which the user did not write.
    let cause = |error: regex::Error| error.to_string().rsplit("error: ").next().unwrap_or_default().to_owned();
    Regex::new(pattern).map(Rc::new).map_err(|error| exec_datafusion_err!("the pattern is not valid: {}", cause(error)))
}

enum Symbol {
    Plain(char),
    Escaped(char),
}

fn translate(call: &Arguments, rewrite: fn(Vec<Symbol>) -> Result<String>) -> Result<ArrayRef> {
    map::<StringArray, _, _>(both(call.texts(0), call.texts(1)), |(pattern, escape)| {
        if escape.chars().count() > 1 {
            return exec_err!("ESCAPE takes one character or none, not '{escape:.20}'");
        }
        let (mut chars, mut symbols) = (pattern.chars(), Vec::new());
        while let Some(char) = chars.next() {
            let dangling = || exec_datafusion_err!("the pattern '{pattern:.100}' ends with its escape character");
            symbols.push(match escape.starts_with(char) {
                true => Symbol::Escaped(chars.next().ok_or_else(dangling)?),
                false => Symbol::Plain(char),
            });
        }
        rewrite(symbols).map(Some)
    })
}

fn like(symbols: Vec<Symbol>) -> String {
    let mut pattern = String::new();
    for symbol in symbols {
        match symbol {
            Symbol::Escaped(char @ ('%' | '_' | '\\')) | Symbol::Plain(char @ '\\') => pattern.extend(['\\', char]),
            Symbol::Escaped(char) | Symbol::Plain(char) => pattern.push(char),
        }
    }
    pattern
}

/// The parser's state with respect to a bracket expression such as `[^a-z[:digit:]]`.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Outside,
    /// After `[`, where `^` negates and `]` is literal.
    Opened,
    /// After `[^`, where `]` is literal.
    Negated,
    Inside,
    /// After an inner `[`, which is literal unless `:` follows.
    AtBracket,
    /// Within `[:name:]`.
    Named,
}

impl Class {
    fn after(self, symbol: &Symbol) -> Self {
        use Symbol::Plain;
        match (self, symbol) {
            (Self::Outside, Plain('[')) => Self::Opened,
            (Self::Outside, _) | (Self::Inside | Self::AtBracket, Plain(']')) => Self::Outside,
            (Self::Opened, Plain('^')) => Self::Negated,
            (Self::Named, Plain(']')) => Self::Inside,
            (Self::Named, _) | (Self::AtBracket, Plain(':')) => Self::Named,
            (_, Plain('[')) => Self::AtBracket,
            _ => Self::Inside,
        }
    }
}

fn similar(symbols: Vec<Symbol>) -> Result<String> {
    let mut pattern = "^(?:".to_owned();
    let mut class = Class::Outside;
    for symbol in symbols {
        let was_in_class = class != Class::Outside;
        class = class.after(&symbol);
        match symbol {
            // In SIMILAR TO, two escaped double quotes mark the part that `substring` returns. They cut the pattern
            // into sections, and a `|` applies only within its own section. So each section becomes a group.
            Symbol::Escaped('"') if !was_in_class => pattern.push_str(")(?:"),
            // An escaped letter keeps its regex meaning, as a character class or an anchor.
            Symbol::Escaped(char) if char.is_ascii() && !"<>".contains(char) => pattern.extend(['\\', char]),
            Symbol::Escaped(char) => pattern.push(char),
            Symbol::Plain('\\') => pattern.push_str("\\\\"),
            Symbol::Plain(char) if was_in_class => pattern.push(char),
            Symbol::Plain('%') => pattern.push_str(".*"),
            Symbol::Plain('_') => pattern.push('.'),
            Symbol::Plain('(') => pattern.push_str("(?:"),
            Symbol::Plain(char @ ('.' | '^' | '$')) => pattern.extend(['\\', char]),
            Symbol::Plain(char) => pattern.push(char),
        }
    }
    Ok(format!("(?s){}", regex(&(pattern + ")$"), false)?))
}

fn inline_flag(flag: char) -> Result<&'static str> {
    Ok(match flag {
        'i' => "(?i)",
        'c' => "(?-i)",
        'm' | 'n' => "(?m-s)",
        'p' => "(?-ms)",
        's' => "(?s-m)",
        'w' => "(?ms)",
        'x' => "(?x)",
        't' => "(?-x)",
        'q' => "",
        _ => return exec_err!("'{flag}' is not a flag for this pattern"),
    })
}

/// Translates a PostgreSQL regex into the regex crate's syntax. Anchors such as `\y` and `\m` are renamed. Within
/// brackets, characters such as `[` and `&` are escaped, since the regex crate would read them as a nested class or as
/// a set operator.
fn regex(pattern: &str, is_line_sensitive: bool) -> Result<String> {
    let (mut chars, mut translated) = (pattern.chars(), String::new());
    let mut class = Class::Outside;
    while let Some(char) = chars.next() {
        let escaped = (char == '\\').then(|| chars.next()).flatten();
        let (is_in_class, is_first) = (class != Class::Outside, matches!(class, Class::Opened | Class::Negated));
        if let Some((rest, members)) = named_class(chars.as_str()).filter(|_| is_in_class && char == '[') {
            translated.push_str(members);
            (chars, class) = (rest.chars(), Class::Inside);
            continue;
        }
        class = class.after(&escaped.map_or(Symbol::Plain(char), Symbol::Escaped));
        match (char, escaped) {
            ('^', _) if class == Class::Negated && is_line_sensitive => translated.push_str("^\\n"),
            (']' | '-', _) if is_first => translated.extend(['\\', char]),
            ('{', _) if !is_in_class && !chars.as_str().starts_with(|next: char| next.is_ascii_digit()) => {
                translated.push_str("\\{")
            }
            // In an escape such as `\p{Greek}`, the `{` is part of the escape. Copy it now, so that it is not taken for
            // a literal brace.
            (_, Some(letter @ ('p' | 'P' | 'x'))) if chars.as_str().starts_with('{') => {
                translated.extend([char, letter].into_iter().chain(chars.next()))
            }
            ('&' | '~', _) if is_in_class => translated.extend(['\\', char]),
            ('[', _) if is_in_class && chars.as_str().starts_with(['.', '=']) => {
                return exec_err!("collating elements, such as [.a.] and [=a=], are not supported");
            }
            ('[', _) if is_in_class && !chars.as_str().starts_with(':') => translated.push_str("\\["),
            ('-', _) if is_in_class && translated.ends_with('-') => translated.push_str("\\-"),
            (_, Some('y')) => translated.push_str("\\b"),
            (_, Some('Y')) => translated.push_str("\\B"),
            (_, Some('m')) => translated.push_str("\\b{start}"),
            (_, Some('M')) => translated.push_str("\\b{end}"),
            (_, Some('Z')) => translated.push_str("\\z"),
            (_, Some(literal @ ('<' | '>'))) => translated.push(literal),
            (char, escaped) => translated.extend([char].into_iter().chain(escaped)),
        }
    }
    Ok(translated)
}

/// If `text` starts with a class name such as `:alpha:]`, returns the text after it, and a regex that matches that
/// class in all of Unicode. The regex crate's own named classes match only ASCII.
fn named_class(text: &str) -> Option<(&str, &'static str)> {
    let (name, rest) = text.strip_prefix(':')?.split_once(":]")?;
    let members = match name {
        "alpha" => r"\p{Alphabetic}",
        "alnum" => r"[\p{Alphabetic}0-9]",
        "word" => r"\w",
        "upper" => r"\p{Uppercase}",
        "lower" => r"\p{Lowercase}",
        "space" => r"\s",
        "print" => r"\P{Cc}",
        "graph" => r"[^\s\p{Cc}]",
        "punct" => r"[^\s\p{Cc}\p{Alphabetic}0-9]",
        _ => return None,
    };
    Some((rest, members))
}
