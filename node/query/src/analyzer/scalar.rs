//! Resolves calls of scalar functions.
//!
//! Functions are grouped by *topic*, such as numbers or texts, and each topic has an `on_…` method.
//! [`Analyzer::scalar`] offers a call to each of these methods in turn. A topic handles the functions that
//! DataFusion lacks or that differ from PostgreSQL's, and builds them from our own [`functions`](crate::functions) and
//! from DataFusion's. It returns `None` for other calls. A call that no topic handles goes to the DataFusion function
//! of that name.

mod catalog;
mod collections;
mod documents;
mod numbers;
mod patterns;
mod periods;
mod texts;
mod times;

use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::Operator;

pub use catalog::FIRST_USER_OID;

use super::call::no_such_function;
use super::coercion::unify;
use super::comparison::compare;
use super::construct::case_when;
use super::construct::coalesce;
use super::types::{Kind, Type, Typed};
use super::{Analyzer, unsupported};
use crate::functions::cast::Cast;
use crate::functions::value::EXTREME;

/// The functions that return `int64` here, but a 32-bit `integer`, or a list of them, in PostgreSQL.
const RETURN_INTEGER: [&str; 10] = [
    "array_lower",
    "array_upper",
    "width_bucket",
    "array_length",
    "array_ndims",
    "array_position",
    "array_positions",
    "cardinality",
    "regexp_count",
    "regexp_instr",
];
/// The functions that return a 32-bit `integer` in PostgreSQL, or a list of them, if their arguments are no wider.
const KEEP_WIDTH: [&str; 13] = [
    "abs",
    "array_append",
    "array_concat",
    "array_prepend",
    "array_remove",
    "array_replace",
    "array_reverse",
    "array_sort",
    "gcd",
    "greatest",
    "lcm",
    "least",
    "mod",
];

impl Analyzer<'_> {
    pub fn scalar(&self, name: &str, arguments: Vec<Typed>) -> Result<Typed> {
        let name = self.builtin_function(name).map_or(name, |function| function.name());
        let topics = [
            Self::on_any,
            Self::on_numbers,
            Self::on_texts,
            Self::on_patterns,
            Self::on_times,
            Self::on_periods,
            Self::on_collections,
            Self::on_documents,
            Self::on_catalog,
        ];
        let overridden = topics.into_iter().find_map(|topic| topic(self, name, &arguments).transpose());
        let value = match overridden {
            Some(value) => value?,
            None if self.builtin_function(name).is_none() => return no_such_function(name, &arguments),
            None => self.builtin(name, arguments.clone())?,
        };
        Ok(match name {
            _ if RETURN_INTEGER.contains(&name) => value.widened(),
            _ if KEEP_WIDTH.contains(&name) => value.computed_from(arguments.iter().map(|argument| &argument.ty)),
            _ => value,
        })
    }

    fn on_any(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let cast_mode = if name.contains("try_") { Cast::Lenient } else { Cast::Strict };
        Ok(Some(match (name, arguments) {
            ("coalesce", [_, ..]) | ("nvl", [_, _]) => coalesce(arguments.to_vec())?,
            ("if", [condition, then, otherwise]) => {
                case_when(vec![condition.clone().into_boolean()?.expr], vec![then.clone(), otherwise.clone()])?
            }
            ("nvl2", [tested, present, absent]) => {
                case_when(vec![tested.expr.clone().is_not_null()], vec![present.clone(), absent.clone()])?
            }
            ("nullif", [value, _]) if value.expr.is_volatile() => self.builtin(name, unify(arguments.to_vec())?)?,
            ("nullif", [value, other]) => {
                let is_kept = compare(Operator::Eq, value.clone(), other.clone())?.is_not_true();
                // The result usually has the type of `value`. But for some pairs of types, such as an integer and a
                // decimal, PostgreSQL casts `value` to compare it with `other`, and returns the cast value.
                let is_cast = value.ty.is_untyped()
                    || other.ty.data.is_floating() && !value.ty.data.is_floating()
                    || value.ty.data.is_integer() && other.ty.data.is_decimal();
                let value = match is_cast {
                    true if other.ty.data.is_floating() && !value.ty.is_untyped() => value.clone().into_double()?,
                    true => unify(arguments.to_vec())?.remove(0),
                    false => value.clone(),
                };
                value.only_if(is_kept)
            }
            ("greatest" | "least", [_, ..]) => {
                let values = unify(arguments.to_vec())?.into_iter().map(Typed::or_text).collect::<Result<Vec<_>>>()?;
                let pairs = values.iter().map(|value| Ok([value.clone(), value.clone().key()?]));
                match values.iter().any(|value| value.expr.is_volatile()) {
                    true => self.builtin(name, values)?,
                    false => Typed::call(
                        &EXTREME,
                        [pairs.collect::<Result<Vec<_>>>()?.concat(), vec![Typed::constant(name)]].concat(),
                    )
                    .with(values[0].ty.kind),
                }
            }
            ("arrow_cast" | "arrow_try_cast", [value, target]) => {
                match target.literal_text().map(str::parse::<DataType>) {
                    Some(Ok(data)) => {
                        let value = value.clone().into_sent_type()?;
                        let converted = if cast_mode == Cast::Strict {
                            datafusion::logical_expr::cast
                        } else {
                            datafusion::logical_expr::try_cast
                        };
                        match data.is_numeric() && value.ty.data.is_numeric() {
                            true => value.cast(&Typed::null(&data.into()).normalized()?.ty, cast_mode)?,
                            false => Typed::new(converted(value.expr, data.clone()), data.into()).normalized()?,
                        }
                    }
                    _ => return plan_err!("{name} takes the name of an Arrow type"),
                }
            }
            ("cast_to_type" | "try_cast_to_type", [value, like]) => {
                value.clone().cast(&like.clone().or_text()?.ty, cast_mode)?
            }
            (
                "coalesce" | "nvl" | "nvl2" | "arrow_cast" | "arrow_try_cast" | "cast_to_type" | "try_cast_to_type",
                _,
            ) => {
                return no_such_function(name, arguments);
            }
            ("uuid" | "gen_random_uuid", []) => self.builtin("uuid", Vec::new())?.with(Kind::Uuid),
            ("input_file_name" | "file_row_index", _) => return unsupported(name),
            _ => return Ok(None),
        }))
    }
}
