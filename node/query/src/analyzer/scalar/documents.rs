//! Functions that build and edit JSON.

use datafusion::common::plan_err;
use datafusion::error::Result;
use eddyline_api::fold_case;
use sqlparser::ast::Ident;

use crate::analyzer::construct::list;
use crate::analyzer::scope::Reach;
use crate::analyzer::types::{Kind, Type, Typed};
use crate::analyzer::{Analyzer, unsupported};
use crate::functions::cast::Cast;
use crate::functions::json::{MEMBER, OBJECT, SET, STRIP_NULLS};

impl Typed {
    /// A JSON object whose only member has this key, and `value`.
    pub fn member(self, value: Self) -> Result<Self> {
        if self.ty.data.is_nested() || self.ty.kind == Kind::Json {
            return plan_err!("the key of a JSON object cannot be {}", self.ty);
        }
        let key = if self.ty.is_text() { self.to(&Type::TEXT)? } else { self.into_json()?.json_text() };
        Ok(Self::call(&MEMBER, [key, value.into_json()?]))
    }

    fn json_text(self) -> Self {
        Self::call(&crate::functions::json::TEXT, [self])
    }

    /// Merges a list of [members](Self::member).
    pub fn into_object(self) -> Result<Self> {
        Ok(Self::call(&OBJECT, [self.to(&Type::TEXT.list())?]).with(Kind::Json))
    }
}

impl Analyzer<'_> {
    pub(super) fn on_documents(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let name = name.strip_prefix("jsonb_").or(name.strip_prefix("json_")).unwrap_or_default();
        Ok(Some(match (name, arguments) {
            ("build_object", _) if arguments.len().is_multiple_of(2) => {
                let members = arguments.chunks(2).map(|pair| pair[0].clone().member(pair[1].clone()));
                list(members.collect::<Result<_>>()?)?.into_object()?
            }
            ("build_array", []) => Typed::constant("[]").with(Kind::Json),
            ("build_array", _) => {
                list(arguments.iter().cloned().map(Typed::into_json).collect::<Result<_>>()?)?.into_json()?
            }
            ("set", [document, path, value, adds @ ..]) if adds.len() < 2 => {
                let adds = adds.first().cloned().unwrap_or(Typed::constant(true)).into_boolean()?;
                let (path, value) =
                    (path.clone().to(&Type::TEXT.list())?, value.clone().cast(&Type::JSON, Cast::Strict)?);
                Typed::call(&SET, [document.clone().into_document()?, path, value, adds]).with(Kind::Json)
            }
            ("strip_nulls", [document]) => {
                Typed::call(&STRIP_NULLS, [document.clone().into_document()?]).with(Kind::Json)
            }
            _ => return Ok(None),
        }))
    }

    /// If `name` is a table in FROM and not a column: its row as a JSON object.
    pub fn whole_row(&self, name: &Ident) -> Result<Option<Typed>> {
        let mut scopes = self.levels.iter().rev().map(|level| &level.scope.0);
        let items = scopes.find(|items| items.iter().any(|item| item.is_in(&name.value)));
        let Some(items) = items.filter(|_| matches!(self.find_column(std::slice::from_ref(name)), Ok(None))) else {
            return Ok(None);
        };
        // A row that the join supplies would have to be NULL, and cannot be told from a row of NULLs.
        if self.padded_tables.contains(&fold_case(&name.value)) {
            return unsupported("the whole row of an outer join's table");
        }
        let own = items.iter().filter(|item| item.is_in(&name.value) && item.reach != Reach::OnlyByName);
        let members = own.map(|item| Typed::constant(item.name.as_str()).member(item.value.clone()));
        list(members.collect::<Result<_>>()?)?.into_object().map(Some)
    }
}
