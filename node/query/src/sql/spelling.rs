//! Names match in any case. DataFusion compares them exactly, so a query gets one spelling for each: the table's
//! if it is a column, and otherwise the first that the query uses. The keys of a JSON path keep their case.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::sql::sqlparser::ast::{Statement, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use eddyline_api::fold_case;

/// Keys are folded.
#[derive(Default)]
pub struct Spelling {
    names: HashMap<String, String>,
    /// By the name of the struct and of the field.
    fields: HashMap<(String, String), String>,
    /// The query's tables, their schemas and their aliases.
    relations: HashSet<String>,
}

impl Spelling {
    /// Learns a table's names, and returns its schema as the query spells it.
    pub fn add_table(&mut self, schema: &Schema) -> SchemaRef {
        let respelled = schema.fields().iter().map(|field| {
            self.add_fields(field.name(), field.data_type());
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

    pub(super) fn add_relations(&mut self, names: &[String]) {
        self.relations.extend(names.iter().cloned());
    }

    pub(super) fn respell(&mut self, mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
        let mut chain = Chain::Keys;
        for position in 0..tokens.len() {
            let follows_dot = position > 0 && tokens[position - 1].token == Token::Period;
            let is_call = tokens.get(position + 1).is_some_and(|next| next.token == Token::LParen);
            let word = match &mut tokens[position].token {
                Token::Word(word) => word,
                Token::Period => continue,
                _ => {
                    chain = Chain::Keys;
                    continue;
                }
            };
            let folded = fold_case(&word.value);
            let field = chain
                .last_name()
                .filter(|_| follows_dot)
                .and_then(|parent| self.fields.get(&(parent.clone(), folded.clone())));
            chain = match field {
                Some(field) => {
                    word.value.clone_from(field);
                    Chain::Value(folded)
                }
                None if is_call => {
                    word.value = self.names.get(&folded).unwrap_or(&word.value).clone();
                    Chain::Keys
                }
                None if follows_dot && !matches!(chain, Chain::Relation(_)) => Chain::Keys,
                None => {
                    word.value = self.of(&word.value);
                    if self.relations.contains(&folded) { Chain::Relation(folded) } else { Chain::Value(folded) }
                }
            };
            if follows_dot && !is_call {
                // A name such as `user` would be taken for a function.
                (word.quote_style, word.keyword) = (word.quote_style.or(Some('"')), Keyword::NoKeyword);
            }
        }
        tokens
    }
}

/// What some names joined by dots have led to so far, with the last one folded.
enum Chain {
    Relation(String),
    /// A column, or a field of a struct.
    Value(String),
    Keys,
}

impl Chain {
    fn last_name(&self) -> Option<&String> {
        if let Self::Relation(name) | Self::Value(name) = self { Some(name) } else { None }
    }
}

/// The folded names of the statement's tables, their schemas and their aliases.
pub fn relations(statement: &Statement) -> Vec<String> {
    let mut relations = Relations(Vec::new());
    let ControlFlow::Continue(()) = statement.visit(&mut relations);
    relations.0
}

struct Relations(Vec<String>);

impl Visitor for Relations {
    type Break = std::convert::Infallible;

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<Self::Break> {
        use TableFactor::{Derived, Function, NestedJoin, Table, TableFunction, UNNEST};
        if let Table { name, .. } = table {
            self.0.extend(name.0.iter().filter_map(|part| Some(fold_case(&part.as_ident()?.value))));
        }
        if let Table { alias, .. }
        | Derived { alias, .. }
        | TableFunction { alias, .. }
        | Function { alias, .. }
        | UNNEST { alias, .. }
        | NestedJoin { alias, .. } = table
        {
            self.0.extend(alias.iter().map(|alias| fold_case(&alias.name.value)));
        }
        ControlFlow::Continue(())
    }
}
