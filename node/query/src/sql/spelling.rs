//! Names match in any case. DataFusion compares them exactly, so a query gets one spelling for each: the table's
//! if it is a column, and otherwise the first that the query uses.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use eddyline_api::fold_case;

/// Keys are folded.
#[derive(Default)]
pub struct Spelling {
    names: HashMap<String, String>,
    /// By the name of the struct and of the field.
    fields: HashMap<(String, String), String>,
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

    pub(super) fn respell(&mut self, mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
        for position in 0..tokens.len() {
            let (before, rest) = tokens.split_at_mut(position);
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
