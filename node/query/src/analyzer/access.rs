//! Field access and subscripts: struct fields, list elements and JSON paths.

use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, lit};
use eddyline_api::ColumnType;
use eddyline_storage::arrow_type;
use sqlparser::ast::{self, AccessExpr, Ident, Subscript};

use super::scope::same_name;
use super::types::{Kind, Type, Typed};
use super::{Analyzer, construct, unsupported};
use crate::functions::cast::Cast;
use crate::functions::{hinted, json, list};

impl Analyzer<'_> {
    /// Resolves `value.a.b`, as struct fields or as a JSON path.
    pub fn fields(&self, value: Typed, names: &[Ident]) -> Result<Typed> {
        match names {
            [] => Ok(value),
            _ if value.ty.is_json() => dotted_path(value, names),
            [name, rest @ ..] => self.fields(self.field(value, &name.value)?, rest),
        }
    }

    pub fn field(&self, value: Typed, name: &str) -> Result<Typed> {
        let field = match &value.ty.data {
            DataType::Struct(fields) => fields.iter().find(|field| same_name(field.name(), name)).cloned(),
            DataType::Map(..) => return self.builtin("get_field", vec![value, Typed::constant(name)]),
            _ => None,
        };
        let Some(field) = field else { return plan_err!("a value of type {} has no field {name:?}", value.ty) };
        // A field of a NULL struct must be NULL, but Arrow may still hold a value for it. So test the struct itself.
        let is_present = value.expr.clone().is_not_null();
        let inner = datafusion::functions::core::get_field().call(vec![value.expr, lit(field.name())]);
        Typed::new(inner, Type::of_field(&field)).only_if(is_present).normalized()
    }

    pub fn access(&mut self, root: &ast::Expr, chain: &[AccessExpr]) -> Result<Typed> {
        let name = |step: &AccessExpr| {
            if let AccessExpr::Dot(ast::Expr::Identifier(name)) = step { Some(name.clone()) } else { None }
        };
        let (mut value, mut rest) = match root {
            ast::Expr::Identifier(first) => {
                let parts: Vec<_> = [first.clone()].into_iter().chain(chain.iter().map_while(name)).collect();
                (self.name(&parts)?, &chain[parts.len() - 1..])
            }
            _ => (self.expr(root)?, chain),
        };
        while let Some(step) = rest.first() {
            let names: Vec<_> = rest.iter().map_while(name).collect();
            rest = &rest[names.len().max(1)..];
            value = match step {
                AccessExpr::Dot(ast::Expr::Identifier(_)) => self.fields(value, &names)?,
                AccessExpr::Dot(other) => return unsupported(format!("the field {other}")),
                AccessExpr::Subscript(subscript) => self.subscript(value, subscript)?,
            };
        }
        Ok(value)
    }

    fn subscript(&mut self, value: Typed, subscript: &Subscript) -> Result<Typed> {
        let (kind, ty) = (value.ty.kind, value.ty.clone());
        match subscript {
            Subscript::Index { index } => {
                let index = self.expr(index)?;
                match index.literal_text() {
                    _ if value.ty.is_list() => {
                        Ok(Typed::call(&list::ELEMENT, [value, index.into_integer()?]).with(kind).computed_from([&ty]))
                    }
                    _ if value.ty.is_json() => {
                        let found = json_step(value, construct::list(vec![index.to(&Type::TEXT)?])?)?;
                        Ok(if kind == Kind::Json { found } else { Typed::call(&json::PRESENT, [found]).with(kind) })
                    }
                    Some(name) => self.field(value, name),
                    None if value.ty.data.is_nested() => self.builtin("get_field", vec![value, index]),
                    None => plan_err!("a value of type {} has no elements", value.ty),
                }
            }
            Subscript::Slice { lower_bound, upper_bound, stride } => {
                let mut arguments = vec![value.with(Kind::Plain)];
                // Clamp the bounds, since DataFusion would count a negative bound from the end of the list.
                for (bound, least, open) in [(lower_bound, 1_i64, 1), (upper_bound, 0, i64::from(i32::MAX))] {
                    let bound =
                        bound.as_ref().map_or(Ok(Typed::constant(open)), |bound| self.expr(bound))?.into_integer()?;
                    arguments.push(construct::case_when(
                        vec![bound.expr.clone().lt(lit(least))],
                        vec![Typed::constant(least), bound],
                    )?);
                }
                arguments.extend(self.exprs(stride)?);
                Ok(self.builtin("array_slice", arguments)?.with(kind).computed_from([&ty]))
            }
        }
    }
}

/// Resolves a JSON path such as `doc.a.b`. If the path has a hint, the result has the hint's type.
fn dotted_path(documents: Typed, keys: &[Ident]) -> Result<Typed> {
    let keys: Vec<_> = keys.iter().map(|key| key.value.as_str()).collect();
    let hint = documents.ty.hints.as_ref().and_then(|hints| hints.get(&keys.join(".")));
    if let Some(hinted) = hint.filter(|_| keys.iter().all(|key| !key.contains('.'))) {
        return Ok(hinted_path(documents.expr.clone(), &keys, hinted));
    }
    let value = json_step(documents, construct::list(keys.into_iter().map(Typed::constant).collect())?)?;
    Ok(Typed::call(&json::PRESENT, [value]).with(Kind::Path))
}

fn hinted_path(documents: Expr, keys: &[&str], hinted: &ColumnType) -> Typed {
    Typed::new(
        hinted::function().call(vec![documents, lit(keys.join(".")), lit(hinted.to_string())]),
        arrow_type(hinted).into(),
    )
}

/// Casts `value` to `target`, in a form that can use a *hint*: a JSON path that the table stores as a typed column. The
/// casts `(doc -> 'a')::float8` and `(doc -> 'a')::boolean` become [`hinted`] calls, which give the same results. If
/// the table has a hint of that type for the path, the optimizer can then read the stored column instead of the JSON.
pub fn through_hint(value: Typed, target: &ast::DataType, mode: Cast) -> Result<Typed> {
    let cast = value.clone().cast_as(target, mode)?;
    let hinted = match cast.ty.data {
        DataType::Float64 => ColumnType::Float64,
        DataType::Boolean => ColumnType::Bool,
        _ => return Ok(cast),
    };
    Ok(hinted::object_path(&value.expr)
        .map_or(cast, |(documents, keys)| hinted_path(documents.clone(), &keys, &hinted)))
}

/// Looks up `step` in the JSON `documents`. A text or an integer is one key or index, as in `documents -> step`. A list
/// is a whole path, as in `documents #> step`.
pub fn json_step(documents: Typed, step: Typed) -> Result<Typed> {
    check_is_no_json_path(&step)?;
    let step = match &step.ty {
        ty if ty.is_list() => step,
        ty if ty.data.is_numeric() => step.into_integer()?,
        _ => step.into_text()?,
    };
    Ok(Typed::call(&json::GET, [documents.into_document()?, step]).with(Kind::Json))
}

/// Rejects a key like `'$.a.b'`. Other databases read it as a JSONPath; here it would be a single key, and silently
/// match nothing.
pub fn check_is_no_json_path(key: &Typed) -> Result<()> {
    match key.literal_text().filter(|key| key.starts_with("$.") || key.starts_with("$[")) {
        Some(key) => plan_err!(
            "'{key:.100}' is a JSONPath, which is not supported; write doc -> 'a' ->> 'b', or doc #>> '{{a,b}}'"
        ),
        None => Ok(()),
    }
}
