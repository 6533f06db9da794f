//! Parses the LIMIT clause. sqlparser's tree cannot hold `LIMIT … WITH TIES`, nor a plain LIMIT after `LIMIT BY`.

use std::fmt;

use sqlparser::ast::Expr;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

#[derive(Debug, Clone, Default)]
pub struct RowLimit {
    pub per_group: Option<PerGroup>,
    pub count: Option<Expr>,
    pub offset: Option<Expr>,
    pub with_ties: bool,
}

/// `LIMIT count OFFSET offset BY keys`.
#[derive(Debug, Clone)]
pub struct PerGroup {
    pub count: Option<Expr>,
    pub offset: Option<Expr>,
    pub keys: Vec<Expr>,
}

impl RowLimit {
    /// Parses the clause. The LIMIT keyword has already been consumed.
    pub(super) fn parse(parser: &mut Parser<'_>) -> Result<Self, ParserError> {
        let mut limit = Self::default();
        limit.parse_count(parser)?;
        if parser.parse_keyword(Keyword::BY) {
            let keys = parser.parse_comma_separated(Parser::parse_expr)?;
            limit.per_group = Some(PerGroup { count: limit.count.take(), offset: limit.offset.take(), keys });
            limit.parse_offset(parser)?;
            if parser.parse_keyword(Keyword::LIMIT) {
                limit.parse_count(parser)?;
            }
        }
        limit.with_ties = parser.parse_keywords(&[Keyword::WITH, Keyword::TIES]);
        limit.parse_offset(parser)?;
        Ok(limit)
    }

    /// `count`, `offset, count` or `count OFFSET offset`.
    fn parse_count(&mut self, parser: &mut Parser<'_>) -> Result<(), ParserError> {
        self.count = parser.parse_limit()?;
        if self.offset.is_none() && parser.consume_token(&Token::Comma) {
            self.offset = self.count.replace(parser.parse_expr()?);
        }
        self.parse_offset(parser)
    }

    fn parse_offset(&mut self, parser: &mut Parser<'_>) -> Result<(), ParserError> {
        if self.offset.is_none() && parser.parse_keyword(Keyword::OFFSET) {
            self.offset = Some(parser.parse_offset()?.value);
        }
        Ok(())
    }
}

/// The text of the placeholder that stands in for the LIMIT clause in the syntax tree. It spells out the whole clause,
/// so that two subqueries that differ only in their limits do not compare equal.
impl fmt::Display for RowLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = |count: &Option<Expr>, offset: &Option<Expr>| {
            let offset = offset.as_ref().map(|offset| format!(" OFFSET {offset}")).unwrap_or_default();
            count.as_ref().map_or("ALL".to_owned(), Expr::to_string) + &offset
        };
        if let Some(PerGroup { count, offset, keys }) = &self.per_group {
            let keys: Vec<_> = keys.iter().map(Expr::to_string).collect();
            write!(formatter, "{} BY {} LIMIT ", counts(count, offset), keys.join(", "))?;
        }
        write!(formatter, "{}{}", counts(&self.count, &self.offset), if self.with_ties { " WITH TIES" } else { "" })
    }
}
