//! The aggregates that DataFusion lacks, put together from others.

use arrow::array::Array;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::SortExpr;

use super::Aggregation;
use crate::analyzer::call::{Call, no_such_function};
use crate::analyzer::construct::list;
use crate::analyzer::types::{Kind, Type, Typed};
use crate::analyzer::{Analyzer, unsupported};
use crate::functions::frequent::{MAX_K, MostFrequent};
use crate::functions::value::{FROM_ROW_KEY, FROM_ROW_KEYS, ROW_KEY};

pub const NAMES: [&str; 8] =
    ["approx_top_k", "arg_max", "arg_min", "count_if", "json_agg", "json_object_agg", "jsonb_agg", "jsonb_object_agg"];

impl Analyzer<'_> {
    pub(super) fn composed(
        &mut self,
        rows: &Aggregation,
        call: &Call<'_>,
        arguments: &[Typed],
        order: Vec<SortExpr>,
    ) -> Result<Typed> {
        call.refuse([(
            call.is_distinct && !call.name.ends_with("_agg") && !call.name.starts_with("arg_"),
            "DISTINCT",
        )])?;
        match (call.name.replace("jsonb_", "json_").as_str(), arguments) {
            ("count_if", [condition]) => {
                self.count(rows, Typed::constant(true).only_if(condition.clone().into_boolean()?.expr), false)
            }
            ("arg_max" | "arg_min", [value, by]) => {
                let (value, key) = (value.clone().or_text()?, by.clone().key()?);
                let is_present = value.expr.clone().is_not_null().and(key.expr.clone().is_not_null());
                let (kind, nulls) = (value.ty.kind, [Typed::null(&key.ty), Typed::null(&value.ty)]);
                let pairs = Typed::call(&ROW_KEY, [key, value]).only_if(is_present);
                let best = self.apply(rows, self.builtin_aggregate(&call.name["arg_".len()..])?, vec![pairs], false)?;
                Ok(Typed::call(&FROM_ROW_KEY, [best].into_iter().chain(nulls)).with(kind))
            }
            ("approx_top_k", [value, k]) if rows.window.is_none() => {
                let (value, k) = (value.clone().or_text()?, k.clone().into_integer()?);
                let k = if k.literal().is_some_and(ScalarValue::is_null) { Typed::constant(1_i64) } else { k };
                if !k.literal_integer().is_some_and(|k| (1..=MAX_K).contains(&k)) {
                    return plan_err!("approx_top_k takes a constant from 1 to {MAX_K}");
                }
                let keys = Typed::call(&ROW_KEY, [value.clone()]).only_if(value.expr.clone().is_not_null());
                let best = self.apply(rows, MostFrequent::function(), vec![keys, k], false)?;
                Ok(Typed::call(&FROM_ROW_KEYS, [best, Typed::null(&value.ty)]).with(value.ty.kind))
            }
            ("json_agg", [value]) => {
                // With DISTINCT, the values come in their own order, and not in that of their JSON.
                let own = call.is_distinct.then(|| value.clone().key()).transpose()?;
                let order = order.into_iter().chain(own.map(|key| key.expr.sort(true, false))).collect();
                self.sorted_list(rows, value.clone().into_json()?, order, call.is_distinct)?.into_json()
            }
            ("json_object_agg", [key, value]) => {
                self.collect(rows, key.clone().member(value.clone())?, order, call.is_distinct)?.into_object()
            }
            _ => no_such_function(&call.name, arguments),
        }
    }

    /// A percentile for each of `fractions`. They share one list of the values.
    pub(super) fn percentiles(
        &mut self,
        rows: &Aggregation,
        name: &str,
        value: Typed,
        ascends: bool,
        fractions: Typed,
    ) -> Result<Typed> {
        let fractions = fractions.with(Kind::Plain).to(&Type::DOUBLE.list())?;
        let Some(ScalarValue::List(fractions)) = fractions.literal() else { return unsupported("computed fractions") };
        let (is_given, fractions) = (fractions.is_valid(0), fractions.value(0));
        let mut percentile = |fraction| self.ordered_set(rows, name, value.clone(), ascends, &[fraction]);
        let ty = percentile(Typed::constant(0.5))?.ty.list();
        let each =
            (0..fractions.len()).map(|at| percentile(Typed::constant(ScalarValue::try_from_array(&fractions, at)?)));
        let results = list(each.collect::<Result<_>>()?)?.to(&ty)?;
        let has_rows = self.count(rows, value, false)?.expr.gt(datafusion::logical_expr::lit(0_i64));
        Ok(if is_given { results.only_if(has_rows) } else { Typed::null(&ty) })
    }
}
