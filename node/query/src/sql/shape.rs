//! The shape of a query, by which a canary compares like with like.

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;

use super::all_tokens;
use super::dialect::Eddyline;

/// The statement without its constants, comments, spacing and case. A list of constants counts as one. The number after
/// `LIMIT` stays, since plans depend on it.
pub fn shape(sql: &str) -> String {
    const CONSTANT: &str = "?";
    let (mut words, mut is_limit) = (Vec::<String>::new(), false);
    for token in all_tokens(&Eddyline::default(), sql).into_iter().flatten().map(|it| it.token) {
        let is_constant =
            matches!(token, Token::Number(..) | Token::SingleQuotedString(_) | Token::EscapedStringLiteral(_));
        if !is_constant || is_limit {
            words.push(token.to_string().to_lowercase());
        } else if matches!(&words[..], [.., constant, comma] if constant == CONSTANT && comma == ",") {
            words.pop();
        } else {
            words.push(CONSTANT.into());
        }
        is_limit = matches!(token, Token::Word(word) if word.keyword == Keyword::LIMIT);
    }
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::shape;

    #[test]
    fn only_constants_and_spelling_are_ignored() {
        let first = shape("SELECT * FROM t WHERE k IN (1, 2, 3) AND v = 'a' LIMIT 10");
        assert_eq!(first, shape("select *\nfrom T /* again */ where k in (7) and v = 'it''s' limit 10"));
        assert_ne!(first, shape("SELECT * FROM t WHERE k IN (1, 2, 3) AND v = 'a' LIMIT 10000"));
        assert_ne!(first, shape("SELECT k FROM t WHERE k IN (1, 2, 3) AND v = 'a' LIMIT 10"));
    }
}
