//! Functions on lists, structs and JSON.

use datafusion::error::Result;
use datafusion::logical_expr::lit;

use super::list;
use crate::analyzer::Analyzer;
use crate::analyzer::access::{check_is_no_json_path, json_step};
use crate::analyzer::coercion::unify;
use crate::analyzer::types::{Kind, Type, Typed};
use crate::functions::cast::Cast;
use crate::functions::json;

impl Analyzer<'_> {
    pub(super) fn on_collections(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        if name.starts_with("json_") {
            arguments.iter().skip(1).try_for_each(check_is_no_json_path)?;
        }
        let path = |keys: &[Typed]| {
            list(keys.iter().map(|key| key.clone().to(&Type::TEXT)).collect::<Result<_>>()?)?.to(&Type::TEXT.list())
        };
        Ok(Some(match (name, arguments) {
            ("make_array", _) => list(arguments.to_vec())?,
            ("array_length", [list, dimension]) if list.ty.is_list() => {
                let length = self.stock(name, vec![list.clone(), dimension.clone()])?;
                length.clone().only_if(length.expr.gt(lit(0_i64)))
            }
            ("array_to_string", [list, rest @ ..]) if list.ty.is_list() => {
                let texts = list.clone().cast(&list.ty.around(Type::TEXT), Cast::Strict)?;
                self.stock(name, [&[texts], rest].concat())?
            }
            ("array_append", [list, element]) | ("array_prepend", [element, list]) if list.ty.is_list() => {
                let (mut both, is_first) =
                    (unify(vec![list.clone(), super::list(vec![element.clone()])?])?, name == "array_prepend");
                both.rotate_left(is_first.into());
                let kind = both[0].ty.kind;
                self.stock("array_concat", both.into_iter().map(|list| list.with(Kind::Plain)).collect())?.with(kind)
            }
            ("map", [_, _, _, _, ..]) | ("make_map", [_, _, ..]) if arguments.len().is_multiple_of(2) => {
                let every_other = |first: usize| list(arguments.iter().skip(first).step_by(2).cloned().collect());
                self.stock("map", vec![every_other(0)?, every_other(1)?])?
            }
            ("json_get", [documents, keys @ ..]) => {
                keys.iter().cloned().try_fold(documents.clone().into_document()?, json_step)?
            }
            ("json_get_array", _) => self.stock(name, arguments.to_vec())?.with(Kind::PathValue),
            ("json_union_to_text", [value]) => value.clone().into_document()?,
            ("to_jsonb" | "to_json" | "json_from_scalar", [value]) => value.clone().into_json()?,
            ("jsonb_typeof" | "json_typeof", [value]) => {
                Typed::call(&json::TYPE_NAME, [value.clone().into_document()?])
            }
            ("jsonb_array_length" | "json_array_length", [value]) => {
                Typed::call(&json::LENGTH, [value.clone().into_document()?])
            }
            ("jsonb_extract_path" | "json_extract_path", [value, keys @ ..]) => json_step(value.clone(), path(keys)?)?,
            ("jsonb_extract_path_text" | "json_extract_path_text", [value, keys @ ..]) => {
                Typed::call(&json::TEXT, [json_step(value.clone(), path(keys)?)?])
            }
            _ => return Ok(None),
        }))
    }
}
