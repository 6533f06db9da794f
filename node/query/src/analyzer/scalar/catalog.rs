//! The functions and casts by which PostgreSQL's clients learn about the session and the tables.

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::error::Result;
use datafusion::logical_expr::{Operator, lit};
use eddyline_api::{Error, fold_case, sqlstate};
use sqlparser::ast;

use crate::analyzer::arithmetic::apply;
use crate::analyzer::construct::{coalesce, list};
use crate::analyzer::types::{Kind, Type, Typed};
use crate::analyzer::{Analyzer, unsupported};
use crate::failure::{external, refused};
use crate::functions::cast::Cast;
use crate::functions::catalog::{FORMAT_TYPE, LOOKUP, SIZE_PRETTY, name_parts, quote_identifier};
use crate::request::DATABASE;
use crate::sql::{OBJECTS, Schema};

/// As in PostgreSQL, lower numbers are those of built-in objects.
pub const FIRST_USER_OID: i64 = 16_384;

/// They describe what Eddyline does not have, such as comments and sequences.
const ALWAYS_NULL: [&str; 9] = [
    "col_description",
    "obj_description",
    "pg_advisory_unlock_all",
    "pg_get_partkeydef",
    "pg_get_ruledef",
    "pg_get_serial_sequence",
    "pg_get_statisticsobjdef_columns",
    "pg_get_triggerdef",
    "shobj_description",
];

/// The value in the column `to` of the row of `rows` that has `key` in the column `from`.
fn look_up(key: Typed, rows: &RecordBatch, from: &str, to: &str) -> Result<Typed> {
    let constant = |name: &str| {
        let values: ArrayRef = rows.column(rows.schema_ref().index_of(name)?).clone();
        Result::<_>::Ok(Typed::constant(SingleRowListArrayBuilder::new(values).build_list_scalar()))
    };
    let (keys, values) = (constant(from)?, constant(to)?);
    Ok(Typed::call(&LOOKUP, [key.to(&keys.ty.innermost())?, keys, values]))
}

impl Analyzer<'_> {
    pub(super) fn on_catalog(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let session = &self.catalog.request.session;
        let integer = |value: &Typed| value.clone().into_integer();
        let objects = || self.system_table(Schema::PgCatalog, OBJECTS);
        Ok(Some(match (name, arguments) {
            ("version", []) => {
                let (theirs, ours) = (session.variable("server_version"), env!("CARGO_PKG_VERSION"));
                Typed::constant(format!("PostgreSQL {theirs} (Eddyline {ours})"))
            }
            ("current_database" | "current_catalog", []) | ("pg_get_userbyid", [_]) => Typed::constant(DATABASE),
            ("current_schema", []) => Typed::constant("public"),
            ("current_schemas", [flag]) => {
                let has_implicit = flag.clone().into_boolean()?.expr == lit(true);
                list(
                    ["pg_catalog", "public"][usize::from(!has_implicit)..]
                        .iter()
                        .copied()
                        .map(Typed::constant)
                        .collect(),
                )?
            }
            ("current_user" | "session_user" | "current_role" | "user", []) => {
                Typed::constant(session.user.as_deref().unwrap_or(DATABASE))
            }
            ("current_setting", [name, lenient @ ..]) if lenient.len() < 2 => {
                match name.literal_text().map(|name| session.get(name, self.catalog.cluster)) {
                    Some(Ok((_, value))) => Typed::constant(value),
                    Some(Err(error)) if lenient.iter().all(|flag| flag.expr != lit(true)) => {
                        return Err(external(error));
                    }
                    None if name.literal().is_none() => return unsupported("current_setting of a computed name"),
                    _ => Typed::null(&Type::TEXT),
                }
            }
            ("format_type", [oid, modifier]) => Typed::call(&FORMAT_TYPE, [integer(oid)?, integer(modifier)?]),
            ("pg_typeof", [value]) => Typed::constant(value.clone().into_sent_type()?.ty.in_postgres().to_string()),
            ("pg_table_is_visible", [oid]) => Typed::boolean(integer(oid)?.expr.gt_eq(lit(FIRST_USER_OID))),
            ("pg_type_is_visible" | "pg_collation_is_visible", [_]) => Typed::constant(true),
            ("pg_relation_is_publishable", [_]) | ("pg_is_in_recovery", []) => Typed::constant(false),
            ("pg_encoding_to_char", [_]) => Typed::constant("UTF8"),
            // The catalog's expressions are already text.
            ("pg_get_expr", [text, _, ..]) => text.clone().into_text()?,
            ("pg_get_indexdef", [oid, column, _]) => {
                let whole = look_up(integer(oid)?, &objects()?, "oid", "definition")?;
                let columns = look_up(integer(oid)?, &objects()?, "oid", "columns")?;
                coalesce(vec![Typed::call(&crate::functions::list::ELEMENT, [columns, integer(column)?]), whole])?
            }
            ("pg_get_viewdef" | "pg_get_constraintdef" | "pg_get_indexdef", [object, ..]) => {
                look_up(self.object_id("regclass", object, Cast::Strict)?, &objects()?, "oid", "definition")?
            }
            ("pg_table_size" | "pg_relation_size" | "pg_total_relation_size", [table]) => {
                let name = look_up(self.object_id("regclass", table, Cast::Strict)?, &objects()?, "oid", "table_name")?;
                let bytes =
                    |column| look_up(name.clone(), &self.system_table(Schema::System, "tables")?, "name", column);
                apply(Operator::Plus, bytes("file_bytes")?, bytes("log_bytes")?)?.to(&Type::BIGINT)?
            }
            ("pg_size_pretty", [bytes]) => Typed::call(&SIZE_PRETTY, [integer(bytes)?]),
            ("to_regclass" | "to_regtype", [text]) => self.object_id(&name["to_".len()..], text, Cast::Lenient)?,
            _ if ALWAYS_NULL.contains(&name) => Typed::null(&Type::TEXT),
            _ => return Ok(None),
        }))
    }

    /// A cast to `regclass` or its like, or from one to text. `None` for any other cast.
    pub fn object_cast(&self, value: &Typed, target: &ast::DataType) -> Result<Option<Typed>> {
        if value.ty.kind != Kind::ObjectId && !matches!(target, ast::DataType::Regclass | ast::DataType::Custom(..)) {
            return Ok(None);
        }
        Ok(Some(match target.to_string().to_ascii_lowercase().trim_start_matches("pg_catalog.") {
            kind @ ("regclass" | "regtype" | "regnamespace") => self.object_id(kind, value, Cast::Strict)?,
            // The catalog names functions by their text.
            "regproc" => {
                self.builtin("replace", vec![value.clone(), Typed::constant("pg_catalog."), Typed::constant("")])?
            }
            "text" | "varchar" | "name" if value.ty.kind == Kind::ObjectId => self.named_if_object(value.clone())?,
            _ => return Ok(None),
        }))
    }

    /// Turns an object's number into its name, and leaves other values alone.
    pub fn named_if_object(&self, value: Typed) -> Result<Typed> {
        if value.ty.kind != Kind::ObjectId || value.ty.data != DataType::Int64 {
            return Ok(value);
        }
        let number = value.with(Kind::Plain);
        let name = look_up(number.clone(), &self.system_table(Schema::PgCatalog, OBJECTS)?, "oid", "name")?;
        coalesce(vec![name, number.to(&Type::TEXT)?])
    }

    /// The number of the object that `value` names or numbers. `kind` is the type of the cast, such as `regclass`.
    fn object_id(&self, kind: &str, value: &Typed, mode: Cast) -> Result<Typed> {
        let written = value.literal_text();
        if !value.ty.is_text() && !value.ty.data.is_null() || written.is_some_and(|text| text.parse::<u32>().is_ok()) {
            return Ok(value.clone().into_integer()?.with(Kind::ObjectId));
        }
        let objects = self.system_table(Schema::PgCatalog, OBJECTS)?;
        let kinds = objects.column(objects.schema_ref().index_of("kind")?).as_string::<i32>();
        let objects = filter_record_batch(&objects, &BooleanArray::from_unary(kinds, |known| known == kind))?;
        let key = match written {
            Some(name) if kind == "regtype" => Typed::constant(fold_case(name.trim()).replace("pg_catalog.", "")),
            Some(name) => match &name_parts(name)?[..] {
                [name] => Typed::constant(quote_identifier(&fold_case(name))),
                [schema, name] if ["public", "pg_catalog"].contains(&schema.as_str()) => {
                    Typed::constant(quote_identifier(&fold_case(name)))
                }
                [schema, name] => Typed::constant(fold_case(&format!("{schema}.{name}"))),
                _ => return plan_err!("{name:?} has too many parts"),
            },
            None => self.builtin("lower", vec![value.clone().to(&Type::TEXT)?])?,
        };
        let oid =
            coalesce(vec![look_up(key.clone(), &objects, "key", "oid")?, look_up(key, &objects, "alias", "oid")?])?;
        match written.filter(|_| mode == Cast::Strict && oid.literal().is_some_and(|oid| oid.is_null())) {
            Some(name) if kind == "regclass" => Err(external(Error::table_not_found(name))),
            Some(name) => refused(sqlstate::UNDEFINED_OBJECT, format!("there is no {} {name:?}", &kind["reg".len()..])),
            None => Ok(oid.with(Kind::ObjectId)),
        }
    }
}
