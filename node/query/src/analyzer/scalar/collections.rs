//! Functions on lists, structs and JSON.

use datafusion::error::Result;
use datafusion::logical_expr::lit;

use crate::analyzer::Analyzer;
use crate::analyzer::access::{check_is_no_json_path, json_step};
use crate::analyzer::coercion::unify;
use crate::analyzer::comparison::check_is_comparable;
use crate::analyzer::construct::{self, case_when, list};
use crate::analyzer::operator::concatenate;
use crate::analyzer::types::{Kind, Type, Typed};
use crate::functions::cast::Cast;
use crate::functions::list::ELEMENT;
use crate::functions::{json, search};

impl Analyzer<'_> {
    pub(super) fn on_collections(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        if name.starts_with("json_") && !name.starts_with("json_build") {
            arguments.iter().skip(1).try_for_each(check_is_no_json_path)?;
        }
        let path = |keys: &[Typed]| {
            list(keys.iter().map(|key| key.clone().to(&Type::TEXT)).collect::<Result<_>>()?)?.to(&Type::TEXT.list())
        };
        Ok(Some(match (name, arguments) {
            ("make_array", _) => list(arguments.to_vec())?,
            ("array_length", [list, dimension]) if list.ty.is_list() => {
                let length = self.builtin(name, vec![list.clone(), dimension.clone()])?;
                length.clone().only_if(length.expr.gt(lit(0_i64)))
            }
            ("array_upper", [_, _]) => self.scalar("array_length", arguments.to_vec())?,
            ("array_lower", [_, _]) => {
                Typed::constant(1_i64).only_if(self.scalar("array_length", arguments.to_vec())?.expr.is_not_null())
            }
            ("array_to_string", [list, rest @ ..]) if list.ty.is_list() => {
                // Booleans must print as `t` and `f`, but casting each one gives `true` or `false`. So cast the whole
                // list to text, as in `{t,f}`, and parse that as a list of texts.
                let between = if list.ty.innermost() == Type::BOOLEAN { &Type::TEXT } else { &list.ty };
                let texts = list.clone().to(between)?.cast(&list.ty.around(Type::TEXT), Cast::Strict)?;
                self.builtin(name, [&[texts], rest].concat())?
            }
            ("array_append", [list, element]) | ("array_prepend", [element, list]) if list.ty.is_list() => {
                let (mut both, is_first) =
                    (unify(vec![list.clone(), construct::list(vec![element.clone()])?])?, name == "array_prepend");
                both.rotate_left(is_first.into());
                let kind = both[0].ty.kind;
                self.builtin("array_concat", both.into_iter().map(|list| list.with(Kind::Plain)).collect())?.with(kind)
            }
            ("array_concat", _)
                if arguments.iter().any(|list| list.ty.is_untyped())
                    && arguments.iter().any(|list| list.ty.is_list()) =>
            {
                self.scalar(name, unify(arguments.to_vec())?)?
            }
            ("array_position", [list, sought] | [list, sought, _]) if list.ty.is_list() => {
                let start = arguments.get(2).cloned().unwrap_or(Typed::constant(1_i64)).into_integer()?;
                Typed::call(&search::POSITION, [searched(list, std::slice::from_ref(sought))?, vec![start]].concat())
            }
            ("array_positions", [list, sought @ ..]) if list.ty.is_list() && sought.len() == 1 => {
                Typed::call(&search::POSITIONS, searched(list, sought)?)
            }
            ("array_remove", [list, _]) | ("array_replace", [list, _, _]) if list.ty.is_list() => {
                let values = searched(list, &arguments[1..])?;
                let (function, kind) =
                    (if values.len() == 2 { &search::REMOVE } else { &search::REPLACE }, values[0].ty.kind);
                Typed::call(function, values).with(kind)
            }
            ("array_ndims", [list]) if list.ty.is_list() => {
                let has_elements = self.builtin("cardinality", vec![list.clone()])?.expr.gt(lit(0_i64));
                self.builtin(name, vec![list.clone()])?.only_if(has_elements)
            }
            ("array_dims", [list]) if list.ty.is_list() => {
                let (mut bounds, mut inner) = (Typed::constant(""), list.clone());
                while inner.ty.is_list() {
                    let length = self.scalar("array_length", vec![inner.clone(), Typed::constant(1_i64)])?;
                    bounds = [Typed::constant("[1:"), length, Typed::constant("]")]
                        .into_iter()
                        .try_fold(bounds, concatenate)?;
                    inner = Typed::call(&ELEMENT, [inner, Typed::constant(1_i64)]);
                }
                bounds
            }
            ("array_sort", [list, options @ ..]) if list.ty.is_list() && options.len() <= 2 => {
                check_is_comparable(&list.ty)?;
                let word = |position: usize, if_true: &str, if_false: &str| match options.get(position) {
                    Some(flag) if flag.ty == Type::BOOLEAN => {
                        case_when(vec![flag.expr.clone()], [if_true, if_false].map(Typed::constant).into())
                    }
                    other => Ok(other.cloned().unwrap_or(Typed::constant(if_false))),
                };
                // `nulls` is the index of the option that places the NULLs, normally the second. A lone boolean option
                // serves for both: `true` means DESC and NULLS FIRST.
                let nulls = usize::from(!matches!(options, [only] if only.ty == Type::BOOLEAN));
                let arguments = vec![list.clone(), word(0, "DESC", "ASC")?, word(nulls, "NULLS FIRST", "NULLS LAST")?];
                self.builtin(name, arguments)?
            }
            ("map", [_, _, _, _, ..]) | ("make_map", [_, _, ..]) if arguments.len().is_multiple_of(2) => {
                let every_other = |first: usize| list(arguments.iter().skip(first).step_by(2).cloned().collect());
                self.builtin("map", vec![every_other(0)?, every_other(1)?])?
            }
            ("json_get", [documents, keys @ ..]) => {
                keys.iter().cloned().try_fold(documents.clone().into_document()?, json_step)?
            }
            ("json_get_array", _) => self.builtin(name, arguments.to_vec())?.with(Kind::PathValue),
            ("json_union_to_text", [value]) => value.clone().into_document()?,
            ("to_jsonb" | "to_json" | "row_to_json" | "array_to_json" | "json_from_scalar", [value]) => {
                value.clone().into_json()?
            }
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

/// Coerces the elements of `list`, and `values`, to their common type. Returns the list, followed by the values.
fn searched(list: &Typed, values: &[Typed]) -> Result<Vec<Typed>> {
    let element = Typed::null(&list.ty.element().unwrap_or(Type::TEXT));
    let mut values = unify([&[element], values].concat())?;
    values[0] = list.clone().to(&values[0].ty.list())?;
    check_is_comparable(&values[0].ty).map(|()| values)
}
