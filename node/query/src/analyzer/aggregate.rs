//! Analyzes aggregate calls, with GROUP BY or with OVER. Where DataFusion's aggregate would give a different result
//! than PostgreSQL's, the call is built from other DataFusion aggregates. For example, `avg` of integers becomes an
//! exact `sum` divided by a `count`.

mod composed;

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::functions::core::r#struct;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::{AggregateUDF, Expr, Operator, SortExpr, lit};
use eddyline_api::Settings;
use sqlparser::ast;

use super::call::{Call, coerced, fields, no_such_function};
use super::construct::case_when;
use super::relation::effective_sort_keys;
use super::types::{Kind, Type, Typed};
use super::window::Window;
use super::{Analyzer, arithmetic, unsupported};
use crate::functions::decimal::MAX_DIGITS;
use crate::functions::distinct::CountDistinct;
use crate::functions::extreme::Extreme;
use crate::functions::float_list::FloatList;
use crate::functions::list::{ARRANGE, JOIN_TEXTS, MODE, PERCENTILE_CONT, PERCENTILE_DISC};
use crate::functions::sum::IntegerSum;
use crate::functions::time::interval;
use crate::functions::value::{FROM_ROW_KEY, ROW_KEY};
use crate::functions::{self, can_fail};
use datafusion::common::Column;

const OWN: [&str; 4] = ["every", "mode", "percentile_disc", "variance"];
/// The aggregates that return a 32-bit `integer` in PostgreSQL, or a list of them, if their input is no wider.
const KEEP_WIDTH: [&str; 9] =
    ["any_value", "array_agg", "bit_and", "bit_or", "bit_xor", "max", "min", "mode", "percentile_disc"];
/// The extra digits that a sum gets over its input type, so that no realistic number of rows overflows it.
const SUM_DIGITS: u8 = 12;

/// Which rows an aggregate call reads: its query level, its FILTER and its window.
pub struct Aggregation {
    /// The query that the aggregate belongs to, as an index into `Analyzer::levels`.
    level: usize,
    pub filter: Option<Expr>,
    pub window: Option<Window>,
}

impl Aggregation {
    pub fn of_level(level: usize) -> Self {
        Self { level, filter: None, window: None }
    }

    /// The same rows, except those where `value` is NULL.
    fn with_values(&self, value: &Typed) -> Self {
        let filter =
            self.filter.iter().cloned().fold(value.expr.clone().is_not_null(), |present, filter| filter.and(present));
        Self { level: self.level, filter: Some(filter), window: self.window.clone() }
    }
}

impl Analyzer<'_> {
    pub fn is_aggregate(&self, call: &Call<'_>) -> bool {
        let is_window_function =
            call.over.is_some() && self.catalog.session.window_functions().contains_key(&call.name);
        let is_internal = || call.name == "grouping" || functions::aggregates().any(|it| it.name() == call.name);
        let is_known = OWN.iter().chain(&composed::NAMES).any(|name| *name == call.name)
            || self.catalog.session.aggregate_functions().contains_key(&call.name);
        is_known && !is_window_function && !is_internal()
    }

    pub fn aggregate(&mut self, call: &Call<'_>) -> Result<Typed> {
        let preferred_aliases = std::mem::take(&mut self.level_mut().prefers_aliases);
        let arguments = self.arguments(call)?;
        let filter = call.filter.map(|filter| self.condition(filter)).transpose()?;
        let (mut order, sorted) = (self.sort_keys(call.order)?, self.sort_values(call.within_group)?);
        self.level_mut().prefers_aliases = preferred_aliases;

        let window = call.over.map(|over| self.over(over, call.written_name)).transpose()?;
        let values = arguments.iter().chain(sorted.iter().map(|(value, _)| value)).map(|value| &value.expr);
        let own_level = self.levels.len() - 1;
        let level = if window.is_some() {
            own_level
        } else {
            self.level_of(values.chain(&filter).chain(order.iter().map(|key| &key.expr)))?
        };
        if order.is_empty() && window.is_none() && !call.is_distinct {
            order.clone_from(&self.levels[level].input_order);
        }
        let rows = Aggregation { level, filter, window };
        let name = match call.name.as_str() {
            "every" => "bool_and",
            "variance" => "var",
            name => self.catalog.session.aggregate_functions().get(name).map_or(name, |function| function.name()),
        };
        let takes_nulls = ["array_agg", "first_value", "last_value"].contains(&name);
        call.refuse([
            (call.nulls.is_some() && !takes_nulls, "IGNORE NULLS or RESPECT NULLS"),
            (call.is_star && name != "count", "*"),
        ])?;
        if !sorted.is_empty() {
            call.refuse([(call.is_distinct, "DISTINCT"), (!call.order.is_empty(), "ORDER BY")])?;
        }
        let input = sorted.first().map(|(value, _)| value).or(arguments.first()).map(|value| value.ty.clone());
        let value = match (name, &sorted[..], &arguments[..]) {
            ("percentile_cont", [], [value, fraction]) if !call.is_distinct => {
                self.ordered_set(&rows, name, value.clone(), true, std::slice::from_ref(fraction))
            }
            ("mode", [], [value]) if !call.is_distinct => self.ordered_set(&rows, name, value.clone(), true, &[]),
            (_, [], _) if composed::NAMES.contains(&name) => self.composed(&rows, call, &arguments, order),
            (_, [], _) => self.plain_aggregate(&rows, call, name, arguments, order),
            (_, [(value, key)], _) => self.ordered_set(&rows, name, value.clone(), key.asc, &arguments),
            _ => plan_err!("WITHIN GROUP takes one value to sort by"),
        }?;
        self.names.note_floats(&value);
        Ok(if KEEP_WIDTH.contains(&name) { value.computed_from(&input) } else { value })
    }

    /// Finds the query that an aggregate of `exprs` belongs to, and returns its index in `self.levels`. It is the
    /// innermost query whose columns `exprs` refer to, or the current query if they refer to no column. For example, in
    /// `SELECT (SELECT max(a.x) FROM b) FROM a`, `max` aggregates the rows of the outer query.
    fn level_of<'e>(&self, exprs: impl Iterator<Item = &'e Expr>) -> Result<usize> {
        let own = self.levels.len() - 1;
        if own == 0 {
            return Ok(own);
        }
        let level_of = |column: &Column| {
            let has_column =
                |level: &super::Level| level.scope.0.iter().any(|item| item.value.expr.column_refs().contains(column));
            self.levels.iter().rposition(has_column)
        };
        let (mut level, mut has_subquery) = (None, false);
        for column in exprs.flat_map(Expr::column_refs) {
            let subquery = self.level().subqueries.iter().find(|subquery| subquery.columns.contains(column));
            has_subquery |= subquery.is_some();
            level = level.max(match subquery {
                Some(subquery) => {
                    let compared = subquery.outer_values.iter().flat_map(|(_, value)| value.column_refs());
                    subquery.relation.referenced_columns().into_iter().chain(compared).filter_map(level_of).max()
                }
                None => level_of(column).or(Some(own)),
            });
        }
        match level.unwrap_or(own) {
            outer if outer < own && has_subquery => unsupported("a subquery in an aggregate of an outer query"),
            level => Ok(level),
        }
    }

    fn plain_aggregate(
        &mut self,
        rows: &Aggregation,
        call: &Call<'_>,
        name: &str,
        arguments: Vec<Typed>,
        order: Vec<SortExpr>,
    ) -> Result<Typed> {
        let is_distinct = call.is_distinct;
        match (name, &arguments[..]) {
            ("count", []) => self.count(rows, Typed::constant(1_i64), false),
            ("count", [value]) => self.count(rows, value.clone(), is_distinct),
            ("count", _) => {
                let is_whole = arguments.iter().fold(lit(true), |all, value| all.and(value.expr.clone().is_not_null()));
                self.count(rows, self.scalar("struct", arguments)?.only_if(is_whole), is_distinct)
            }
            ("sum" | "avg", [value]) => self.total(rows, name == "avg", value.clone(), is_distinct),
            ("min" | "max", [value]) => self.extreme(rows, name, value.clone()),
            ("array_agg", [value]) => {
                let value = value.clone().or_text()?;
                match call.nulls == Some(ast::NullTreatment::IgnoreNulls) {
                    true => self.collect(&rows.with_values(&value), value, order, is_distinct),
                    false => self.collect(rows, value, order, is_distinct),
                }
            }
            ("string_agg", [text, delimiter]) => {
                let (text, delimiter) = (text.clone().into_text()?, delimiter.clone().into_text()?);
                let mut order = order;
                if is_distinct {
                    order.extend([&text, &delimiter].map(|value| value.expr.clone().sort(true, false)));
                }
                let parts =
                    self.sorted_list(&rows.with_values(&text), structure(vec![text, delimiter]), order, is_distinct)?;
                Ok(Typed::call(&JOIN_TEXTS, [parts]))
            }
            ("first_value" | "last_value", [value]) if rows.window.is_none() => {
                let value = value.clone().or_text()?;
                let mut function = AggregateFunction::new_udf(
                    self.builtin_aggregate(name)?,
                    vec![value.expr],
                    false,
                    None,
                    effective_sort_keys(order),
                    None,
                );
                function.params.null_treatment =
                    (call.nulls == Some(ast::NullTreatment::IgnoreNulls)).then_some(NullTreatment::IgnoreNulls);
                Ok(Typed { expr: self.define_aggregate(rows, function), ty: value.ty })
            }
            ("nth_value", [value, position]) => {
                let list = self.collect(rows, value.clone().or_text()?, order, is_distinct)?;
                self.builtin("array_element", vec![list, position.clone()])
            }
            ("median", [value]) if !value.ty.data.is_decimal() || value.ty.kind != Kind::Plain => {
                self.apply(rows, self.builtin_aggregate(name)?, vec![value.clone().into_double()?], is_distinct)
            }
            ("stddev" | "stddev_pop", [_]) if is_distinct => {
                let variance = self.plain_aggregate(rows, call, &name.replace("stddev", "var"), arguments, order)?;
                self.scalar("sqrt", vec![variance])
            }
            ("corr" | "regr_r2", [_, _]) if !is_distinct => self.correlation(rows, name == "regr_r2", arguments),
            ("mode" | "percentile_disc" | "percentile_cont", _) => plan_err!("{name} needs WITHIN GROUP (ORDER BY …)"),
            _ => {
                let ignores_repeats =
                    ["bool_and", "bool_or", "bit_and", "bit_or", "approx_distinct", "any_value"].contains(&name);
                let takes_distinct = ["var", "var_pop", "median"].contains(&name);
                call.refuse([(is_distinct && !ignores_repeats && !takes_distinct, "DISTINCT")])?;
                let function = self.builtin_aggregate(name)?;
                let arguments = coerced(&*function, arguments)?;
                let value = self.apply(rows, function, arguments, is_distinct && takes_distinct)?;
                if value.ty.data == DataType::UInt64 && !name.starts_with("bit_") {
                    value.to(&Type::BIGINT)
                } else {
                    value.normalized()
                }
            }
        }
    }

    /// Computes `corr`, or `regr_r2` if `is_squared`, from `regr_sxx`, `regr_syy` and `regr_sxy`. DataFusion's own
    /// `corr` and `regr_r2` are not used, because they lose all precision on values far from zero.
    fn correlation(&mut self, rows: &Aggregation, is_squared: bool, pair: Vec<Typed>) -> Result<Typed> {
        let pair = pair.into_iter().map(Typed::into_double).collect::<Result<Vec<_>>>()?;
        let mut sum =
            |name| Result::<_>::Ok(self.apply(rows, self.builtin_aggregate(name)?, pair.clone(), false)?.expr);
        let (xx, yy, xy) = (sum("regr_sxx")?, sum("regr_syy")?, sum("regr_sxy")?);
        let double = |expr| Typed::new(expr, Type::DOUBLE).with_unsigned_nan();
        let (x_varies, y_varies) = (xx.clone().not_eq(lit(0.0)), yy.clone().not_eq(lit(0.0)));
        if is_squared {
            let square = double(xy.clone() * xy / (xx * yy));
            return Ok(case_when(vec![y_varies], vec![square, Typed::constant(1.0)])?.only_if(x_varies));
        }
        let spread = self.builtin("sqrt", vec![double(xx * yy)])?;
        Ok(double(xy / spread.expr).only_if(x_varies.and(y_varies)))
    }

    /// An ordered-set aggregate: `name(arguments) WITHIN GROUP (ORDER BY value)`.
    fn ordered_set(
        &mut self,
        rows: &Aggregation,
        name: &str,
        value: Typed,
        ascends: bool,
        arguments: &[Typed],
    ) -> Result<Typed> {
        if let [fractions] = arguments
            && (fractions.ty.is_list()
                || fractions.literal_text().is_some_and(|text| text.trim_start().starts_with('{')))
        {
            return self.percentiles(rows, name, value, ascends, fractions.clone());
        }
        let sorted = |analyzer: &mut Self| {
            let value = value.clone().or_text()?;
            analyzer.collect(
                &rows.with_values(&value),
                value.clone(),
                vec![value.key()?.expr.sort(ascends, false)],
                false,
            )
        };
        match (name, arguments) {
            ("mode", []) => Ok(Typed::call(&MODE, [sorted(self)?]).with(value.ty.kind)),
            ("percentile_disc", [fraction]) => {
                Ok(Typed::call(&PERCENTILE_DISC, [sorted(self)?, fraction.clone().into_double()?]).with(value.ty.kind))
            }
            ("percentile_cont", [fraction]) => {
                let values = match rows.window.is_none() && self.all_tables(|it| it.optimize_aggregate_kernels) {
                    true => self.apply(rows, FloatList::function(), vec![value.into_double()?], false)?,
                    false => self.collect(rows, value.into_double()?, Vec::new(), false)?,
                };
                let direction = Typed::constant(if ascends { "asc" } else { "desc" });
                Ok(Typed::call(&PERCENTILE_CONT, [values, fraction.clone().into_double()?, direction])
                    .with_unsigned_nan())
            }
            ("approx_percentile_cont" | "approx_percentile_cont_with_weight", [_, ..]) => {
                let (function, mut arguments) = (self.builtin_aggregate(name)?, [&[value], arguments].concat());
                let fraction = 1 + usize::from(name.ends_with("weight"));
                if let Some(fraction) = arguments.get_mut(fraction).filter(|_| !ascends) {
                    *fraction = arithmetic::apply(Operator::Minus, Typed::constant(1_i64), fraction.clone())?;
                }
                let arguments = coerced(&*function, arguments)?;
                self.apply(rows, function, arguments, false)
            }
            ("mode" | "percentile_disc" | "percentile_cont", _) => no_such_function(name, arguments),
            _ => unsupported(format!("WITHIN GROUP after {name}")),
        }
    }

    /// Whether a setting is on for all the query's tables.
    fn all_tables(&self, is_on: fn(&Settings) -> bool) -> bool {
        self.catalog.tables.iter().all(|table| is_on(&table.settings))
    }

    fn builtin_aggregate(&self, name: &str) -> Result<Arc<AggregateUDF>> {
        self.catalog
            .session
            .aggregate_functions()
            .get(name)
            .cloned()
            .map_or_else(|| plan_err!("there is no aggregate {name}"), Ok)
    }

    /// Calls a DataFusion aggregate. The arguments must already have the types that it accepts.
    fn apply(
        &mut self,
        rows: &Aggregation,
        function: Arc<AggregateUDF>,
        arguments: Vec<Typed>,
        is_distinct: bool,
    ) -> Result<Typed> {
        let ty = Type::from(function.return_field(&fields(&arguments))?.data_type().clone());
        // DataFusion evaluates the arguments before FILTER, so `sum(1 / n) FILTER (WHERE n <> 0)` would divide by zero.
        // To prevent that, wrap each argument that can fail in `CASE WHEN filter THEN argument END`.
        let guard = |argument: Typed| match rows.filter.as_ref().filter(|_| can_fail(&argument.expr)) {
            Some(filter) => argument.only_if(filter.clone()),
            None => argument,
        };
        let arguments: Vec<_> = arguments.into_iter().map(guard).collect();
        let expr = match &rows.window {
            Some(window) => self.aggregate_over(window, rows.filter.clone(), function, arguments, is_distinct, &ty)?,
            None => {
                let is_exact = ["count", "min", "max", "bool_and", "bool_or"].contains(&function.name())
                    || ty.digits().is_some() && ["sum", IntegerSum::NAME].contains(&function.name());
                self.levels[rows.level].has_unrepeatable_aggregate |= !is_exact;
                let counts_integers = function.name() == "count"
                    && is_distinct
                    && arguments.iter().all(|it| it.ty.data.is_integer() && it.ty.data != DataType::UInt64)
                    && self.all_tables(|settings| settings.count_distinct_optimization);
                let function = match counts_integers {
                    true => CountDistinct::function(),
                    false => Extreme::instead_of(function.name()).filter(|_| ty.data.is_floating()).unwrap_or(function),
                };
                let arguments = arguments.into_iter().map(|argument| argument.expr).collect();
                self.define_aggregate(
                    rows,
                    AggregateFunction::new_udf(function, arguments, is_distinct, None, Vec::new(), None),
                )
            }
        };
        Ok(Typed { expr, ty }.with_unsigned_nan())
    }

    fn define_aggregate(&mut self, rows: &Aggregation, mut call: AggregateFunction) -> Expr {
        self.levels[rows.level].has_unrepeatable_aggregate |= call.func.name().ends_with("_value");
        call.params.filter = rows.filter.clone().map(|filter| Box::new(filter.is_true()));
        let hint = call.func.name().to_owned();
        self.define(rows.level, |level| &mut level.aggregates, &hint, Expr::AggregateFunction(call))
    }

    pub fn count(&mut self, rows: &Aggregation, value: Typed, is_distinct: bool) -> Result<Typed> {
        let value = if is_distinct { value.key()? } else { value.or_text()? };
        self.apply(rows, self.builtin_aggregate("count")?, vec![value], is_distinct)
    }

    /// `min` or `max`.
    pub fn extreme(&mut self, rows: &Aggregation, name: &str, value: Typed) -> Result<Typed> {
        let (value, function) = (value.or_text()?, self.builtin_aggregate(name)?);
        let (kind, key) = (if value.ty.is_path() { Kind::PathValue } else { value.ty.kind }, value.clone().key()?);
        if key == value || value.ty.data.is_floating() {
            return Ok(self.apply(rows, function, vec![value], false)?.with(kind));
        }
        // Arrow cannot order these values directly. So take the `min` or `max` of `(key, value)` pairs, encoded as
        // bytes that order by the sort key, and then decode the value from the winning pair.
        let (nulls, is_present) = ([Typed::null(&key.ty), Typed::null(&value.ty)], value.expr.clone().is_not_null());
        let best = self.apply(rows, function, vec![Typed::call(&ROW_KEY, [key, value]).only_if(is_present)], false)?;
        Ok(Typed::call(&FROM_ROW_KEY, [best].into_iter().chain(nulls)).with(kind))
    }

    /// `sum` or `avg`.
    fn total(&mut self, rows: &Aggregation, is_mean: bool, value: Typed, is_distinct: bool) -> Result<Typed> {
        if value.ty == Type::INTERVAL {
            return if is_distinct {
                unsupported("DISTINCT for intervals")
            } else {
                self.total_time(rows, is_mean, value)
            };
        }
        let value = value.into_number()?;
        if value.ty.data.is_floating() {
            let (ty, value) = (value.ty.clone(), value.into_double()?);
            let value = if is_distinct { value.key()? } else { value };
            let total = self.apply(
                rows,
                self.builtin_aggregate(if is_mean { "avg" } else { "sum" })?,
                vec![value],
                is_distinct,
            )?;
            return if ty.kind == Kind::SentAsInteger && !is_mean { Ok(total.with(ty.kind)) } else { Ok(total) };
        }
        if is_mean {
            // The mean needs at least as many digits after the point as the input has. `wide_sum` keeps all those
            // digits, while the final cast in `exact_sum` may drop some.
            let sum = self.wide_sum(rows, value.clone(), is_distinct)?;
            return arithmetic::apply(Operator::Divide, sum, self.count(rows, value, is_distinct)?);
        }
        let sum = self.exact_sum(rows, value.clone(), is_distinct)?;
        match value.ty.data {
            DataType::Int64 if !value.ty.is_widened => Ok(sum),
            DataType::UInt64 => sum.to(&value.ty),
            _ if value.ty.data.is_integer() => sum.to(&Type::BIGINT),
            _ => Ok(sum),
        }
    }

    /// Sums integers or decimals with [`Self::wide_sum`], and casts the sum to a type that other expressions accept.
    /// That type is a `Decimal128` where possible, and otherwise `numeric` without a precision.
    fn exact_sum(&mut self, rows: &Aggregation, value: Typed, is_distinct: bool) -> Result<Typed> {
        let (whole, scale) = summed_digits(&value.ty);
        let sum = self.wide_sum(rows, value, is_distinct)?;
        let ty = Type::checked_decimal(whole + SUM_DIGITS, scale).with(sum.ty.kind);
        sum.to(&ty)
    }

    /// Sums integers or decimals. DataFusion's `sum` wraps on overflow, so the input is first cast to a decimal that is
    /// wide enough.
    fn wide_sum(&mut self, rows: &Aggregation, value: Typed, is_distinct: bool) -> Result<Typed> {
        let kind = if value.ty.data.is_integer() { Kind::SentAsInteger } else { value.ty.kind };
        let is_optimized = self.all_tables(|settings| settings.optimize_aggregate_kernels);
        if is_optimized && value.ty.data.is_integer() && !is_distinct && rows.window.is_none() {
            return Ok(self.apply(rows, IntegerSum::function(), vec![value], false)?.with(kind));
        }
        let (whole, scale) = summed_digits(&value.ty);
        let addend = match whole + scale + SUM_DIGITS {
            ..=MAX_DIGITS => DataType::Decimal128(whole + scale, scale as i8),
            digits => DataType::Decimal256(digits.min(2 * MAX_DIGITS) - SUM_DIGITS, scale as i8),
        };
        let sum = self.apply(rows, self.builtin_aggregate("sum")?, vec![value.to(&addend.into())?], is_distinct)?;
        Ok(sum.with(kind))
    }

    fn total_time(&mut self, rows: &Aggregation, is_mean: bool, value: Typed) -> Result<Typed> {
        let mut parts = Vec::new();
        for part in ["months", "days", "micros"] {
            parts.push(self.exact_sum(
                rows,
                Typed::call(&interval::PART, [value.clone(), Typed::constant(part)]),
                false,
            )?);
        }
        parts.push(if is_mean { self.count(rows, value, false)? } else { Typed::constant(1_i64) });
        Ok(Typed::call(&interval::FROM_PARTS, parts))
    }

    /// `array_agg`.
    pub fn collect(
        &mut self,
        rows: &Aggregation,
        value: Typed,
        mut order: Vec<SortExpr>,
        is_distinct: bool,
    ) -> Result<Typed> {
        if is_distinct {
            order.push(value.clone().key()?.expr.sort(true, false));
        }
        self.sorted_list(rows, value, order, is_distinct)
    }

    /// Collects the values into a list sorted by `order`. With `is_distinct`, values that tie on all sort keys are kept
    /// once.
    fn sorted_list(
        &mut self,
        rows: &Aggregation,
        value: Typed,
        order: Vec<SortExpr>,
        is_distinct: bool,
    ) -> Result<Typed> {
        let (ty, function) = (value.ty.list(), self.builtin_aggregate("array_agg")?);
        if order.is_empty() {
            return Ok(self.apply(rows, function, vec![value], false)?.with(ty.kind));
        }
        let letter = |key: &SortExpr| ["d", "D", "a", "A"][2 * usize::from(key.asc) + usize::from(key.nulls_first)];
        let letters: String = order.iter().map(letter).chain(is_distinct.then_some("!")).collect();
        // Each value is collected in a struct together with its sort keys. The struct needs a type for each field, but
        // a `SortExpr` does not carry its type. So every sort key is encoded as bytes, whose type is known: `Binary`.
        let keys = order.into_iter().map(|key| {
            let is_present = key.expr.clone().is_not_null();
            Typed::new(ROW_KEY.call(vec![key.expr]), DataType::Binary.into()).only_if(is_present)
        });
        let list = self.apply(rows, function, vec![structure([value].into_iter().chain(keys).collect())], false)?;
        Ok(Typed::call(&ARRANGE, [list, Typed::constant(letters)]).with(ty.kind))
    }
}

/// Builds a struct of `values` without any type coercion.
fn structure(values: Vec<Typed>) -> Typed {
    let field = |(position, value): (usize, &Typed)| {
        arrow::datatypes::Field::new(format!("c{position}"), value.ty.data.clone(), true)
    };
    let data = DataType::Struct(values.iter().enumerate().map(field).collect());
    Typed::new(r#struct().call(values.into_iter().map(|value| value.expr).collect()), data.into())
}

/// How many digits a value of type `ty` may have before and after the point, for choosing the type of its sum.
fn summed_digits(ty: &Type) -> (u8, u8) {
    if ty.data.is_integer() { (20, 0) } else { ty.digits().unwrap_or_default() }
}
