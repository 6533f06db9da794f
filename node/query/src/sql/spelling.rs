//! Names match in any case. DataFusion compares them exactly, so a query gets one spelling for each: the table's
//! if it is a column, and otherwise the first that the query uses.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::sql::sqlparser::keywords::{Keyword, RESERVED_FOR_COLUMN_ALIAS};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use eddyline_api::fold_case;
use eddyline_storage::is_json;

use super::tokens::keyword;

/// Keys are folded.
#[derive(Default)]
pub struct Spelling {
    names: HashMap<String, String>,
    /// By the name of the struct and of the field.
    fields: HashMap<(String, String), String>,
    /// The JSON columns and their aliases. The keys of a path into one keep their case.
    documents: HashSet<String>,
}

impl Spelling {
    /// Learns a table's names, and returns its schema as the query spells it.
    pub fn add_table(&mut self, schema: &Schema) -> SchemaRef {
        let respelled = schema.fields().iter().map(|field| {
            self.add_fields(field.name(), field.data_type());
            self.documents.extend(is_json(field).then(|| fold_case(field.name())));
            Field::clone(field).with_name(self.of(field.name()))
        });
        Arc::new(Schema::new(respelled.collect::<Vec<_>>()))
    }

    fn add_fields(&mut self, parent: &str, data_type: &DataType) {
        if let DataType::Struct(fields) = data_type {
            for field in fields {
                self.fields.insert((fold_case(parent), fold_case(field.name())), field.name().clone());
                self.add_fields(field.name(), field.data_type());
            }
        }
    }

    pub fn of(&mut self, name: &str) -> String {
        self.names.entry(fold_case(name)).or_insert_with(|| name.to_owned()).clone()
    }

    fn is_document(&self, token: &TokenWithSpan) -> bool {
        matches!(&token.token, Token::Word(word) if !self.documents.is_empty() && self.documents.contains(&fold_case(&word.value)))
    }

    /// An alias may be used before it is given, and may name another.
    fn add_document_aliases(&mut self, tokens: &[TokenWithSpan]) {
        let words: Vec<_> = tokens.iter().filter(|token| keyword(token) != Keyword::AS).collect();
        for pair in words.windows(2).chain(words.windows(2).rev()) {
            if let (true, Token::Word(alias)) = (self.is_document(pair[0]), &pair[1].token)
                && !RESERVED_FOR_COLUMN_ALIAS.contains(&alias.keyword)
                && ![Keyword::IS, Keyword::AND, Keyword::OR].contains(&alias.keyword)
            {
                self.documents.insert(fold_case(&alias.value));
            }
        }
    }

    pub(super) fn respell(&mut self, mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
        self.add_document_aliases(&tokens);
        let mut is_in_path = false;
        for position in 0..tokens.len() {
            let (before, rest) = tokens.split_at_mut(position);
            let is_key = is_in_path && before.last().is_some_and(|dot| dot.token == Token::Period);
            is_in_path = is_key || self.is_document(&rest[0]) || (is_in_path && rest[0].token == Token::Period);
            if is_key {
                // A key such as `user` would be taken for a function.
                if let Token::Word(key) = &mut rest[0].token {
                    (key.quote_style, key.keyword) = (Some('"'), Keyword::NoKeyword);
                }
                continue;
            }
            let is_call = rest.get(1).is_some_and(|next| next.token == Token::LParen);
            let Token::Word(word) = &mut rest[0].token else { continue };
            let field = match &*before {
                [.., TokenWithSpan { token: Token::Word(parent), .. }, dot] if dot.token == Token::Period => {
                    self.fields.get(&(fold_case(&parent.value), fold_case(&word.value)))
                }
                _ => None,
            };
            match field {
                Some(field) => word.value.clone_from(field),
                None if is_call => word.value = self.names.get(&fold_case(&word.value)).unwrap_or(&word.value).clone(),
                None => word.value = self.of(&word.value),
            }
        }
        tokens
    }
}
