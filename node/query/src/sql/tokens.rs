//! Repairs to the tokens, where the parser would read our syntax in another way.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

pub fn keyword(token: &TokenWithSpan) -> Keyword {
    if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword }
}

pub fn repair(tokens: &mut Vec<TokenWithSpan>) {
    let mut position = 1;
    while position < tokens.len() {
        let (before, token) = (&tokens[..position], &tokens[position]);
        let after = |distance: usize| tokens.get(position + distance).map(|token| &token.token);
        match (keyword(token), &token.token) {
            // It would be taken for the table's alias.
            (Keyword::FINAL, _) if follows_table(before) => {
                tokens.remove(position);
                continue;
            }
            // It would be taken for the last column's alias, so a `LIMIT ALL` ends the list first.
            (Keyword::SETTINGS, _)
                if after(2) == Some(&Token::Eq)
                    && last_of(before, &[Keyword::SELECT, Keyword::LIMIT, Keyword::OFFSET])
                        == Some(Keyword::SELECT) =>
            {
                tokens.splice(
                    position..position,
                    ["LIMIT", "ALL"].map(|word| TokenWithSpan::wrap(Token::make_keyword(word))),
                );
            }
            // It would bind less tightly than `=`.
            (_, Token::Arrow | Token::LongArrow)
                if matches!(
                    after(1),
                    Some(Token::SingleQuotedString(_) | Token::Number(..) | Token::Placeholder(_))
                ) =>
            {
                let start = operand_start(before);
                tokens.insert(position + 2, TokenWithSpan::wrap(Token::RParen));
                tokens.insert(start, TokenWithSpan::wrap(Token::LParen));
                position += 1;
            }
            _ => {}
        }
        position += 1;
    }
}

/// The tokens from the last backwards, each with how deep it lies in brackets that close before the end.
fn backwards(tokens: &[TokenWithSpan]) -> impl Iterator<Item = (usize, i32)> {
    (0..tokens.len()).rev().scan(0, |depth, position| {
        *depth +=
            i32::from(tokens[position].token == Token::RParen) - i32::from(tokens[position].token == Token::LParen);
        Some((position, *depth))
    })
}

/// The last of `keywords` within the brackets that the tokens end in.
pub fn last_of(tokens: &[TokenWithSpan], keywords: &[Keyword]) -> Option<Keyword> {
    let same_level = backwards(tokens).take_while(|(_, depth)| *depth >= 0).filter(|(_, depth)| *depth == 0);
    same_level.map(|(position, _)| keyword(&tokens[position])).find(|found| keywords.contains(found))
}

fn follows_table(tokens: &[TokenWithSpan]) -> bool {
    use Keyword::{AS, BY, FROM, HAVING, JOIN, ON, PREWHERE, SELECT, WHERE};
    let is_name =
        |token: &TokenWithSpan| matches!(token.token, Token::Word(_)) && ![AS, FROM, JOIN].contains(&keyword(token));
    tokens.last().is_some_and(is_name)
        && matches!(last_of(tokens, &[SELECT, FROM, JOIN, ON, PREWHERE, WHERE, BY, HAVING]), Some(FROM | JOIN))
}

/// Where the name, the call or the brackets that the tokens end with begin.
fn operand_start(tokens: &[TokenWithSpan]) -> usize {
    let mut start = backwards(tokens).find(|(_, depth)| *depth <= 0).map_or(0, |(position, _)| position);
    let is_function = |token: &TokenWithSpan| {
        matches!(token.token, Token::Word(_))
            && matches!(keyword(token), Keyword::NoKeyword | Keyword::CAST | Keyword::COALESCE)
    };
    if tokens[start].token == Token::LParen && tokens[..start].last().is_some_and(is_function) {
        start -= 1;
    }
    while start >= 2 && matches!(tokens[start - 1].token, Token::Period | Token::DoubleColon) {
        start -= 2;
    }
    start
}
