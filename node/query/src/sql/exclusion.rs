//! Parses the `EXCLUDE` option of a window frame. sqlparser does not support the option and has no dialect hook for it,
//! so it is removed from the tokens before parsing. [`references`](super::references) later checks that each removed
//! option belongs to a window frame in the syntax tree.

use std::collections::HashMap;

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use super::keyword;
use crate::functions::frame::Exclusion;

/// Removes the EXCLUDE clauses from `tokens`. Returns the remaining tokens, and each clause keyed by the position of
/// its function's or window's name.
pub fn take(tokens: Vec<TokenWithSpan>) -> (Vec<TokenWithSpan>, HashMap<Location, Exclusion>) {
    let (mut kept, mut exclusions, mut rest) = (Vec::new(), HashMap::new(), &tokens[..]);
    while let [next, after @ ..] = rest {
        rest = after;
        let follows_bound = || {
            kept.last()
                .is_some_and(|last| [Keyword::PRECEDING, Keyword::FOLLOWING, Keyword::ROW].contains(&keyword(last)))
        };
        if keyword(next) == Keyword::EXCLUDE
            && follows_bound()
            && let Some((exclusion, length)) = exclusion(after)
            && let Some(owner) = owner(&kept)
        {
            exclusions.insert(owner, exclusion);
            rest = &after[length..];
        } else {
            kept.push(next.clone());
        }
    }
    (kept, exclusions)
}

/// Parses the option after EXCLUDE, which must be followed by `)`. Returns it with its length in tokens.
fn exclusion(tokens: &[TokenWithSpan]) -> Option<(Exclusion, usize)> {
    let words: Vec<_> = tokens.iter().take(3).map(|token| token.to_string().to_ascii_lowercase()).collect();
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["current", "row", ")"] => Some((Exclusion::CurrentRow, 2)),
        ["no", "others", ")"] => Some((Exclusion::NoOthers, 2)),
        ["group", ")", ..] => Some((Exclusion::Group, 1)),
        ["ties", ")", ..] => Some((Exclusion::Ties, 1)),
        _ => None,
    }
}

/// The position of the name that owns a window definition: `name` in `name(…) [FILTER (…)] [IGNORE NULLS] OVER (…)` or
/// in `name AS (…)`. `tokens` must end inside the definition, which is the last pair of parentheses.
fn owner(tokens: &[TokenWithSpan]) -> Option<Location> {
    let mut before = before_open_bracket(tokens)?;
    loop {
        let (last, rest) = before.split_last()?;
        before = match keyword(last) {
            _ if last.token == Token::RParen => before_open_bracket(rest)?,
            Keyword::AS => return Some(rest.last()?.span.start),
            Keyword::OVER | Keyword::FILTER | Keyword::NULLS | Keyword::IGNORE | Keyword::RESPECT => rest,
            _ => return Some(last.span.start),
        };
    }
}

/// The tokens before the last unclosed `(`.
fn before_open_bracket(tokens: &[TokenWithSpan]) -> Option<&[TokenWithSpan]> {
    let mut depth = 0;
    let opening = tokens.iter().rposition(|token| {
        depth += i32::from(token.token == Token::RParen) - i32::from(token.token == Token::LParen);
        depth < 0
    });
    opening.map(|opening| &tokens[..opening])
}
