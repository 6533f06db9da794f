//! Works out which words a row must have to meet a condition, so that text indexes can find the candidates.

use std::collections::BTreeSet;

use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator};
use eddyline_storage::index::{Words, tokens};

use crate::exec::table::OpenTable;
use crate::functions::tokens::{ALL, ANY, ONE, PHRASE, needles};

/// Stands for a pattern's wildcards. It is a letter, so a token that touches a wildcard has it.
const UNKNOWN_LETTER: char = '\u{1c3}';
/// The most tokens of a pattern that are looked up. The longest are probably the rarest.
const MAX_PATTERN_TOKENS: usize = 8;
const MAX_LONG_S: usize = 3;

/// The words that a row needs for `condition` to be true, with the indexed columns that those are in. `None` if a row
/// can match without any.
pub fn required(table: &OpenTable, condition: &Expr) -> Option<(Words, BTreeSet<usize>)> {
    if let Expr::BinaryExpr(BinaryExpr { op: operator @ (Operator::And | Operator::Or), .. }) = condition {
        let parts = split_binary(condition, *operator).into_iter().map(|part| required(table, part));
        return match operator {
            Operator::And => combined(Words::All, parts.flatten().collect()),
            _ => combined(Words::Any, parts.collect::<Option<_>>()?),
        };
    }
    let (text, groups) = groups_of(condition)?;
    let position = table.schema.index_of(&text.try_as_col()?.name).ok().filter(|it| table.layout.texts.contains(it))?;
    let any =
        |group: &Vec<String>| Words::Any(group.iter().map(|it| Words::token(table.column(position), it)).collect());
    (!groups.is_empty()).then(|| (Words::All(groups.iter().map(any).collect()), [position].into()))
}

pub fn combined(
    join: fn(Vec<Words>) -> Words,
    parts: Vec<(Words, BTreeSet<usize>)>,
) -> Option<(Words, BTreeSet<usize>)> {
    let (words, columns): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
    (!words.is_empty()).then(|| (join(words), columns.into_iter().flatten().collect()))
}

/// The text that `condition` tests, and groups of tokens of which that text must have one each.
fn groups_of(condition: &Expr) -> Option<(&Expr, Vec<Vec<String>>)> {
    match condition {
        Expr::ScalarFunction(call) if [ONE, ALL, ANY, PHRASE].contains(&call.name()) => {
            let needles = needles(call.name(), call.args.get(1)?.as_literal()?).ok()??;
            let groups =
                if call.name() == ANY { vec![needles] } else { needles.into_iter().map(|it| vec![it]).collect() };
            Some((&call.args[0], groups))
        }
        Expr::Like(Like { negated: false, expr, pattern, escape_char: None | Some('\\'), case_insensitive }) => {
            let words = whole_words(&without_wildcards(pattern.as_literal()?.try_as_str()??)).into_iter();
            let spellings = |word: String| if *case_insensitive { in_any_case(&word) } else { Some(vec![word]) };
            Some((expr, words.filter_map(spellings).collect()))
        }
        // The optimizer makes this of a LIKE that has no wildcard.
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
            Some((left, whole_words(right.as_literal()?.try_as_str()??).into_iter().map(|word| vec![word]).collect()))
        }
        _ => None,
    }
}

fn without_wildcards(pattern: &str) -> String {
    let (mut chars, mut text) = (pattern.chars(), String::new());
    while let Some(char) = chars.next() {
        text.push(match char {
            '%' | '_' => UNKNOWN_LETTER,
            '\\' => chars.next().unwrap_or(UNKNOWN_LETTER),
            literal => literal,
        });
    }
    text
}

fn whole_words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    tokens::for_each(text, |token| words.extend((!token.contains(UNKNOWN_LETTER)).then(|| token.to_owned())));
    words.sort_by_key(|word| std::cmp::Reverse(word.len()));
    words.truncate(MAX_PATTERN_TOKENS);
    words
}

/// The tokens of all the texts that ILIKE takes for `word`. That folds case and the tokenizer only lowers it, which
/// in ASCII differs for the long s alone. `None` for other letters with case, and for too many spellings.
fn in_any_case(word: &str) -> Option<Vec<String>> {
    let is_known = |letter: char| letter.is_ascii() || letter.to_uppercase().eq([letter]);
    if !word.chars().all(is_known) || word.matches('s').count() > MAX_LONG_S {
        return None;
    }
    let extended = |starts: Vec<String>, letter: char| {
        let letters = if letter == 's' { vec!['s', 'ſ'] } else { vec![letter] };
        starts.iter().flat_map(|start| letters.iter().map(move |letter| format!("{start}{letter}"))).collect()
    };
    Some(word.chars().fold(vec![String::new()], extended))
}

#[cfg(test)]
mod tests {
    use arrow::array::StringArray;
    use arrow::compute::kernels::comparison::{ilike, like};
    use datafusion::logical_expr::{col, lit};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Each piece is a part of a pattern, and a text that it may match.
        #[test]
        fn a_text_that_matches_a_pattern_has_its_words(
            pieces in prop::collection::vec(prop::sample::select(vec![
                ("%", ""), ("%", "a"), ("%", " "), ("_", "a"), ("_", "-"), (" ", " "), (" ", " "), ("\\_", "_"),
                ("a", "a"), ("a", "A"), ("s", "ſ"), ("ſ", "S"), ("k", "\u{212a}"), ("σ", "ς"), ("µ", "μ"), ("京", "京"),
                ("\u{301}", "\u{301}"), ("İ", "İ"),
            ]), 1..7),
            ignores_case: bool,
        ) {
            let (pattern, text): (String, String) = pieces.into_iter().unzip();
            let compare = if ignores_case { ilike } else { like };
            let is_match = compare(&StringArray::from(vec![text.as_str()]), &StringArray::new_scalar(&pattern)).unwrap().value(0);
            let condition = if ignores_case { col("t").ilike(lit(&pattern)) } else { col("t").like(lit(&pattern)) };
            let mut has = Vec::new();
            tokens::for_each(&text, |token| has.push(token.to_owned()));
            let groups = groups_of(&condition).unwrap().1;
            prop_assert!(!is_match || groups.iter().all(|group| group.iter().any(|word| has.contains(word))), "{groups:?}");
        }
    }
}
