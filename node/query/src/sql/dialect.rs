//! Our sqlparser dialect: PostgreSQL's operators and precedence, plus some clauses from ClickHouse and DataFusion.

use std::any::TypeId;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use eddyline_api::{Error, sqlstate};
use sqlparser::ast::{BinaryOperator, Expr, UnaryOperator, Value};
use sqlparser::dialect::{Dialect, GenericDialect, PostgreSqlDialect, Precedence};
use sqlparser::keywords::{Keyword, RESERVED_FOR_TABLE_ALIAS};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use super::{RowLimit, keyword};

/// Our SQL dialect. It collects LIMIT clauses while parsing, so each statement needs its own instance.
#[derive(Debug, Default)]
pub struct Eddyline {
    pub limits: RefCell<HashMap<Location, RowLimit>>,
    is_in_limit: Cell<bool>,
}

macro_rules! supports {
    ($($feature:ident)*) => { $(fn $feature(&self) -> bool { true })* };
}

impl Dialect for Eddyline {
    /// Poses as `GenericDialect`, since sqlparser enables some syntax, such as `E'…'` and `UNNEST`, by the dialect's
    /// type.
    fn dialect(&self) -> TypeId {
        TypeId::of::<GenericDialect>()
    }

    supports! {
        allow_extract_custom allow_extract_single_quotes support_map_literal_syntax supports_array_typedef_with_brackets
        supports_bitwise_shift_operators supports_comma_separated_trim supports_cte_materialization
        supports_dictionary_syntax supports_empty_projections supports_extract_comma_syntax
        supports_filter_during_aggregation supports_from_first_select supports_geometric_types supports_group_by_expr
        supports_group_by_with_modifier supports_interval_options supports_limit_comma
        supports_named_fn_args_with_assignment_operator supports_nested_comments supports_notnull_operator
        supports_numeric_literal_underscores supports_non_decimal_integer_literals supports_order_by_all
        supports_parens_around_table_factor
        supports_pipe_operator supports_prewhere supports_projection_trailing_commas supports_select_format
        supports_select_wildcard_except supports_select_wildcard_exclude supports_select_wildcard_ilike
        supports_select_wildcard_replace supports_settings supports_string_escape_constant supports_struct_literal
        supports_tilde_like_match_operator supports_unicode_string_literal supports_values_as_table_factor
        supports_window_clause_named_window_reference supports_window_function_null_treatment_arg
    }

    fn is_identifier_start(&self, char: char) -> bool {
        char.is_alphabetic() || char == '_'
    }

    fn is_identifier_part(&self, char: char) -> bool {
        char.is_alphanumeric() || char == '_' || char == '$'
    }

    /// A string literal can be an alias only after AS. Otherwise `'a'` and `'b'` on two lines, which PostgreSQL
    /// concatenates, would parse as a value and its alias.
    fn supports_string_literal_column_alias(&self, is_explicit: bool) -> bool {
        is_explicit
    }

    fn is_interval_qualifier(&self, word: Keyword) -> bool {
        GenericDialect.is_interval_qualifier(word)
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        PostgreSqlDialect {}.prec_value(precedence)
    }

    fn get_next_precedence(&self, parser: &Parser<'_>) -> Option<Result<u8, ParserError>> {
        use Token::{
            DoubleTilde, DoubleTildeAsterisk, ExclamationMarkDoubleTilde, ExclamationMarkDoubleTildeAsterisk,
            ExclamationMarkTilde, ExclamationMarkTildeAsterisk, Tilde, TildeAsterisk,
        };
        match &parser.peek_token_ref().token {
            Tilde
            | TildeAsterisk
            | ExclamationMarkTilde
            | ExclamationMarkTildeAsterisk
            | DoubleTilde
            | DoubleTildeAsterisk
            | ExclamationMarkDoubleTilde
            | ExclamationMarkDoubleTildeAsterisk => Some(Ok(self.prec_value(Precedence::PgOther))),
            _ if is_word(parser, "isnull") => Some(Ok(self.prec_value(Precedence::Is))),
            _ => PostgreSqlDialect {}.get_next_precedence(parser),
        }
    }

    fn parse_prefix(&self, parser: &mut Parser<'_>) -> Option<Result<Expr, ParserError>> {
        if keyword(parser.get_current_token()) == Keyword::LIMIT && !self.is_in_limit.get() {
            return Some(self.parse_limit(parser));
        }
        if keyword(parser.get_current_token()) == Keyword::BETWEEN
            && let Some(low) = self.parse_symmetry(parser).transpose()
        {
            return Some(low);
        }
        if begins_set_operation(parser) {
            return Some(parser.parse_query().map(Expr::Subquery));
        }
        let (op, precedence) = match (&parser.peek_token_ref().token, keyword(parser.peek_token_ref())) {
            // As in PostgreSQL, a sign binds more tightly than `^`, and `NOT EXISTS` has the precedence of any NOT.
            (Token::Minus, _) => (UnaryOperator::Minus, self.prec_value(Precedence::AtTz) + 1),
            (Token::Plus, _) => (UnaryOperator::Plus, self.prec_value(Precedence::AtTz) + 1),
            (Token::Tilde, _) => (UnaryOperator::BitwiseNot, self.prec_value(Precedence::PgOther)),
            (Token::AtSign, _) => (UnaryOperator::PGAbs, self.prec_value(Precedence::PgOther)),
            (Token::PGSquareRoot, _) => (UnaryOperator::PGSquareRoot, self.prec_value(Precedence::PgOther)),
            (Token::PGCubeRoot, _) => (UnaryOperator::PGCubeRoot, self.prec_value(Precedence::PgOther)),
            (_, Keyword::NOT) => (UnaryOperator::Not, self.prec_value(Precedence::UnaryNot)),
            // This dialect turns on `supports_geometric_types` only to get the `?` operator. As a side effect,
            // sqlparser takes the words below for type names. They are common column names, so parse them as
            // identifiers.
            (_, Keyword::BOX | Keyword::CIRCLE | Keyword::LINE | Keyword::PATH | Keyword::POINT | Keyword::POLYGON) => {
                return Some(parser.parse_identifier().map(Expr::Identifier));
            }
            _ if names_column(parser) => return Some(parser.parse_identifier().map(Expr::Identifier)),
            _ => return None,
        };
        parser.advance_token();
        Some(parser.parse_subexpr(precedence).map(|operand| Expr::UnaryOp { op, expr: Box::new(operand) }))
    }

    fn parse_infix(&self, parser: &mut Parser<'_>, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        if is_word(parser, "isnull") {
            parser.advance_token();
            return Some(Ok(Expr::IsNull(Box::new(left.clone()))));
        }
        let op = match parser.peek_token_ref().token {
            Token::Caret => BinaryOperator::PGExp,
            Token::Sharp => BinaryOperator::PGBitwiseXor,
            _ => return None,
        };
        parser.advance_token();
        Some(parser.parse_subexpr(precedence).map(|right| Expr::BinaryOp {
            left: Box::new(left.clone()),
            op,
            right: Box::new(right),
        }))
    }

    /// Whether `word` can be an alias without AS. sqlparser also asks this after a comma in the select list: a word
    /// that cannot be an alias ends the list.
    fn is_column_alias(&self, word: &Keyword, parser: &mut Parser<'_>) -> bool {
        let next = parser.peek_token_ref();
        match word {
            Keyword::SETTINGS => parser.peek_nth_token_ref(1).token != Token::Eq,
            Keyword::WINDOW => false,
            Keyword::CLUSTER | Keyword::DISTRIBUTE | Keyword::SORT => keyword(next) != Keyword::BY,
            Keyword::EXPLAIN | Keyword::TOP | Keyword::VALUES | Keyword::VIEW => true,
            Keyword::EXCLUDE | Keyword::MINUS | Keyword::QUALIFY => {
                next.token == Token::Comma || [Keyword::AS, Keyword::FROM].contains(&keyword(next))
            }
            _ => GenericDialect.is_column_alias(word, parser),
        }
    }

    /// Whether `word`, which follows a table in FROM, is the table's alias. Also skips ClickHouse's keyword `FINAL`
    /// after an alias, as in `t AS u FINAL`. In `t FINAL`, the word `FINAL` is itself parsed as the alias.
    fn is_table_factor_alias(&self, is_explicit: bool, word: &Keyword, parser: &mut Parser<'_>) -> bool {
        // Also reserve the first words of ClickHouse's `ANY JOIN`, `ASOF JOIN` and so on. If they were read as aliases,
        // those joins would silently become plain ones.
        let is_reserved = RESERVED_FOR_TABLE_ALIAS.contains(word)
            || [Keyword::ANY, Keyword::ALL, Keyword::ASOF, Keyword::ARRAY, Keyword::GLOBAL].contains(word);
        let is_alias = is_explicit || !is_reserved;
        if is_alias && parser.peek_keyword(Keyword::FINAL) {
            parser.advance_token();
        }
        is_alias
    }
}

impl Eddyline {
    /// Parses `SYMMETRIC low` or `ASYMMETRIC low` after BETWEEN. The syntax tree has no field for SYMMETRIC, so it is
    /// recorded by wrapping `low` in an `Expr::Prefixed`.
    fn parse_symmetry(&self, parser: &mut Parser<'_>) -> Result<Option<Expr>, ParserError> {
        let is_symmetric = parser.parse_keyword(Keyword::SYMMETRIC);
        if !is_symmetric && !parser.parse_keyword(Keyword::ASYMMETRIC) {
            return Ok(None);
        }
        let low = parser.parse_subexpr(self.prec_value(Precedence::Between))?;
        Ok(Some(if is_symmetric { Expr::Prefixed { prefix: "SYMMETRIC".into(), value: Box::new(low) } } else { low }))
    }

    fn parse_limit(&self, parser: &mut Parser<'_>) -> Result<Expr, ParserError> {
        let span = parser.peek_token_ref().span;
        self.is_in_limit.set(true);
        let limit = RowLimit::parse(parser);
        self.is_in_limit.set(false);
        let limit = limit?;
        let stand_in = Value::Placeholder(limit.to_string()).with_span(span);
        self.limits.borrow_mut().insert(span.start, limit);
        Ok(Expr::Value(stand_in))
    }
}

/// sqlparser knows only Snowflake's ASOF JOIN. DuckDB's has the grammar of ClickHouse's GLOBAL JOIN, which is not
/// supported, so ASOF is parsed as GLOBAL.
pub fn mark_asof_joins(mut tokens: Vec<TokenWithSpan>) -> Result<Vec<TokenWithSpan>, Error> {
    use Keyword::{CROSS, FULL, INNER, JOIN, LEFT, NATURAL, RIGHT};
    for position in 1..tokens.len() {
        let is_alias = position > 1 && keyword(&tokens[position - 2]) == Keyword::AS;
        if is_alias || ![CROSS, FULL, INNER, JOIN, LEFT, NATURAL, RIGHT].contains(&keyword(&tokens[position])) {
            continue;
        }
        match keyword(&tokens[position - 1]) {
            Keyword::ASOF => tokens[position - 1].token = Token::make_keyword("GLOBAL"),
            Keyword::GLOBAL => return Err(Error::sql(sqlstate::NOT_SUPPORTED, "GLOBAL JOIN is not supported")),
            _ => {}
        }
    }
    Ok(tokens)
}

/// Whether the next word is a non-reserved keyword that is used as a column name, judging by the tokens after it. For
/// example, `interval` in `SELECT interval FROM t`.
fn names_column(parser: &Parser<'_>) -> bool {
    let after = |distance: usize| parser.peek_nth_token_ref(distance);
    let is_unit = |distance: usize| GenericDialect.is_interval_qualifier(keyword(after(distance)));
    match (keyword(after(0)), &after(1).token) {
        (Keyword::INTERVAL, Token::Plus | Token::Minus) => !is_unit(3),
        (Keyword::INTERVAL, Token::Word(word)) if word.keyword == Keyword::FROM => true,
        (Keyword::INTERVAL, Token::Word(_)) => !is_unit(2) && after(2).token != Token::LParen,
        (Keyword::INTERVAL, next) => {
            use Token::{DollarQuotedString, EscapedStringLiteral, LParen, Number, Placeholder, SingleQuotedString};
            !matches!(
                next,
                DollarQuotedString(_)
                    | EscapedStringLiteral(_)
                    | LParen
                    | Number(..)
                    | Placeholder(_)
                    | SingleQuotedString(_)
            )
        }
        (Keyword::EXISTS | Keyword::STRUCT | Keyword::TRIM, next) => *next != Token::LParen,
        _ => false,
    }
}

/// Whether the parser is just inside the first parenthesis of something like `((SELECT 1) UNION SELECT 2)`. sqlparser
/// would read `(SELECT 1)` there as a scalar subquery.
fn begins_set_operation(parser: &Parser<'_>) -> bool {
    if parser.get_current_token().token != Token::LParen || parser.peek_token_ref().token != Token::LParen {
        return false;
    }
    let (mut depth, mut tokens) = (0, (parser.index()..).map(|position| parser.token_at(position)));
    tokens.find(|token| {
        depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
        depth == 0 || token.token == Token::EOF
    });
    tokens.next().is_some_and(|after| [Keyword::UNION, Keyword::INTERSECT, Keyword::EXCEPT].contains(&keyword(after)))
}

fn is_word(parser: &Parser<'_>, word: &str) -> bool {
    matches!(&parser.peek_token_ref().token, Token::Word(next) if next.quote_style.is_none() && next.value.eq_ignore_ascii_case(word))
}
