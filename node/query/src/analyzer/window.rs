//! Window definitions, window frames and window functions.

use std::sync::Arc;

use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::{NullTreatment, WindowFunction};
use datafusion::logical_expr::{
    AggregateUDF, Expr, Operator, SortExpr, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition,
    cast, lit,
};
use sqlparser::ast::{self, Ident, NamedWindowDefinition, NamedWindowExpr, WindowSpec, WindowType};

use super::call::{Call, no_such_function};
use super::coercion::unify;
use super::comparison::compare;
use super::construct::case_when;
use super::scope::same_name;
use super::types::{Type, Typed};
use super::{Analyzer, arithmetic, unsupported};
use crate::functions::frame::{self, Bound, Evaluation, Exclusion, Frame};

/// The size limit for the `default` in `lag(value, offset, default)` and `lead`, above which DataFusion's versions are
/// not used. They copy the default for each row without checking the query's memory limit.
const MAX_DEFAULT_BYTES: usize = 1 << 10;

#[derive(Clone)]
pub struct Window {
    partitions: Vec<Expr>,
    /// Each ORDER BY value, with its sort key.
    order: Vec<(Typed, SortExpr)>,
    start: Bound,
    end: Bound,
    /// What is compared to find a bound such as `RANGE 5 PRECEDING`. Each such bound adds two expressions: with
    /// `ORDER BY x`, they are `x` and `x - 5`.
    compared: Vec<Expr>,
    exclusion: Exclusion,
    has_frame: bool,
}

impl Default for Window {
    fn default() -> Self {
        let (start, end, exclusion) = (Bound::Unbounded, Bound::Groups(0), Exclusion::NoOthers);
        Self {
            partitions: Vec::new(),
            order: Vec::new(),
            start,
            end,
            compared: Vec::new(),
            exclusion,
            has_frame: false,
        }
    }
}

impl Window {
    /// The equivalent DataFusion frame, or `None` if DataFusion would not evaluate this frame correctly. DataFusion's
    /// operator is preferred because it streams, while our [`frame`] function needs a whole partition at once.
    fn builtin_frame(&self) -> Option<WindowFrame> {
        let rows = |bound: Bound, unbounded: fn(ScalarValue) -> WindowFrameBound| match bound {
            Bound::Unbounded => Some(unbounded(ScalarValue::UInt64(None))),
            Bound::Rows(offset @ -1_000_000..0) => Some(WindowFrameBound::Preceding(offset.unsigned_abs().into())),
            Bound::Rows(0) => Some(WindowFrameBound::CurrentRow),
            _ => None,
        };
        let is_sorted = self.order.iter().any(|(_, key)| key.expr.as_literal().is_none());
        let (units, end) = match (self.start, self.end) {
            _ if self.exclusion != Exclusion::NoOthers => return None,
            (Bound::Unbounded, Bound::Groups(0)) if is_sorted => (WindowFrameUnits::Groups, Bound::Rows(0)),
            (Bound::Unbounded, Bound::Groups(0) | Bound::Unbounded) => (WindowFrameUnits::Rows, Bound::Unbounded),
            (_, Bound::Rows(0)) => (WindowFrameUnits::Rows, self.end),
            _ => return None,
        };
        Some(WindowFrame::new_bounds(
            units,
            rows(self.start, WindowFrameBound::Preceding)?,
            rows(end, WindowFrameBound::Following)?,
        ))
    }
}

impl Analyzer<'_> {
    pub fn name_windows(&mut self, definitions: &[NamedWindowDefinition]) -> Result<()> {
        for NamedWindowDefinition(name, definition) in definitions {
            if self.named_window(name).is_ok() {
                return plan_err!("the window {name} is defined twice");
            }
            let window = match definition {
                NamedWindowExpr::NamedWindow(other) => self.named_window(other)?,
                NamedWindowExpr::WindowSpec(spec) => self.window(spec, name)?,
            };
            self.level_mut().named_windows.push((name.value.clone(), window));
        }
        Ok(())
    }

    fn named_window(&self, name: &Ident) -> Result<Window> {
        let found = self.level().named_windows.iter().find(|(known, _)| same_name(known, &name.value));
        found.map(|(_, window)| window.clone()).ok_or_else(|| plan_datafusion_err!("there is no window {name}"))
    }

    pub fn over(&mut self, over: &WindowType, function: &Ident) -> Result<Window> {
        match over {
            WindowType::NamedWindow(name) => self.named_window(name),
            WindowType::WindowSpec(spec) => self.window(spec, function),
        }
    }

    /// Analyzes a window definition. `owner` is the window's name in a WINDOW clause, or the function's name before
    /// OVER. The frame's EXCLUDE option is not in the syntax tree, so it is looked up by the position of `owner` in the
    /// SQL text.
    fn window(&mut self, spec: &WindowSpec, owner: &Ident) -> Result<Window> {
        let WindowSpec { window_name, partition_by, order_by, window_frame } = spec;
        let mut window = Window::default();
        if let Some(base) = window_name {
            window = self.named_window(base)?;
            if window.has_frame || !partition_by.is_empty() || !order_by.is_empty() && !window.order.is_empty() {
                return plan_err!(
                    "a window that extends {base} can only add an ORDER BY and a frame that {base} lacks"
                );
            }
        }
        for partition in self.exprs(partition_by)? {
            window.partitions.push(partition.key()?.expr);
        }
        window.order.extend(self.sort_values(order_by)?);
        let Some(ast::WindowFrame { units, start_bound, end_bound }) = window_frame else { return Ok(window) };
        let end_bound = end_bound.as_ref().unwrap_or(&ast::WindowFrameBound::CurrentRow);
        let rank = |bound: &ast::WindowFrameBound| match bound {
            ast::WindowFrameBound::Preceding(offset) => i8::from(offset.is_some()),
            ast::WindowFrameBound::CurrentRow => 2,
            ast::WindowFrameBound::Following(offset) => 3 + i8::from(offset.is_none()),
        };
        if rank(start_bound) > rank(end_bound) || rank(start_bound) == 4 || rank(end_bound) == 0 {
            return plan_err!("a frame cannot start at {start_bound} and end at {end_bound}");
        }
        window.start = self.bound(*units, start_bound, &mut window)?;
        window.end = self.bound(*units, end_bound, &mut window)?;
        Ok(Window { exclusion: self.sql.extensions.exclusion(owner), has_frame: true, ..window })
    }

    fn bound(
        &mut self,
        units: ast::WindowFrameUnits,
        written: &ast::WindowFrameBound,
        window: &mut Window,
    ) -> Result<Bound> {
        use ast::WindowFrameBound::{CurrentRow, Following, Preceding};
        let (offset, precedes) = match written {
            Preceding(None) | Following(None) => return Ok(Bound::Unbounded),
            CurrentRow => {
                return Ok(if units == ast::WindowFrameUnits::Rows { Bound::Rows(0) } else { Bound::Groups(0) });
            }
            Preceding(Some(offset)) => (offset, true),
            Following(Some(offset)) => (offset, false),
        };
        let is_temporal = window.order.first().is_some_and(|(value, _)| value.ty.data.is_temporal());
        let is_range = units == ast::WindowFrameUnits::Range;
        let offset = match &**offset {
            // sqlparser reads any string literal in a frame bound as an interval. Undo that where a number is needed.
            ast::Expr::Interval(interval) if interval.leading_field.is_none() && !(is_range && is_temporal) => {
                self.expr(&interval.value)?
            }
            offset => self.expr(offset)?,
        };
        let offset = if is_range && is_temporal { offset.to(&Type::INTERVAL)? } else { offset.into_number()? };
        let zero = Typed::constant(ScalarValue::new_zero(&offset.ty.data)?);
        if compare(Operator::GtEq, offset.clone(), zero)? != lit(true) {
            return plan_err!("the offset of a frame must be a constant that is neither negative nor NULL");
        }
        if is_range {
            return range_bound(offset, precedes, window);
        }
        let Some(count) = offset.into_integer()?.literal_integer() else {
            return plan_err!("the offset of a frame is out of range");
        };
        let count = if precedes { -count } else { count };
        Ok(if units == ast::WindowFrameUnits::Rows { Bound::Rows(count) } else { Bound::Groups(count) })
    }

    fn define_window(
        &mut self,
        window: &Window,
        function: impl Into<WindowFunctionDefinition>,
        arguments: Vec<Expr>,
        change: impl FnOnce(&mut WindowFunction),
    ) -> Expr {
        let mut call = WindowFunction::new(function, arguments);
        call.params.partition_by.clone_from(&window.partitions);
        call.params.order_by = window.order.iter().map(|(_, key)| key.clone()).collect();
        call.params.window_frame = WindowFrame::new(Some(true));
        change(&mut call);
        let hint = call.fun.name().to_owned();
        self.define(self.levels.len() - 1, |level| &mut level.windows, &hint, call.into())
    }

    /// Evaluates `function` over `window` with our own [`frame`] implementation rather than DataFusion's. `counts` is a
    /// condition that says which rows take part, as FILTER or IGNORE NULLS requires.
    fn over_frame(
        &mut self,
        window: &Window,
        function: Evaluation,
        counts: Expr,
        arguments: Vec<Typed>,
        result: &Type,
    ) -> Result<Expr> {
        let Window { start, end, exclusion, .. } = *window;
        let frame = Frame { function, arguments: arguments.len(), keys: window.order.len(), start, end, exclusion };
        let frame = serde_json::to_string(&frame).map_err(|error| plan_datafusion_err!("{error}"))?;
        let own = arguments.into_iter().map(|argument| argument.expr);
        let keys = window.order.iter().map(|(_, key)| key.expr.clone()).chain(window.compared.iter().cloned());
        let arguments = [lit(frame), Typed::null(result).expr, counts].into_iter().chain(own).chain(keys).collect();
        Ok(self.define_window(window, frame::function(), arguments, |_| {}))
    }

    pub fn aggregate_over(
        &mut self,
        window: &Window,
        filter: Option<Expr>,
        function: Arc<AggregateUDF>,
        arguments: Vec<Typed>,
        is_distinct: bool,
        result: &Type,
    ) -> Result<Expr> {
        // As a frame slides, DataFusion updates the aggregate by taking out the rows that leave the frame. The result
        // is exact only for the aggregates below, and only without floats or DISTINCT.
        let is_exact =
            ["count", "sum", "min", "max"].contains(&function.name()) && !result.data.is_floating() && !is_distinct;
        // Use DataFusion only for results of a fixed size. It would copy a long result, such as a text, for every row
        // without checking the memory limit.
        let is_small = result.data.is_primitive() || result.data == Type::BOOLEAN.data;
        let Some(frame) = window.builtin_frame().filter(|_| is_exact && is_small) else {
            let function = Evaluation::Aggregate { name: function.name().to_owned(), is_distinct };
            return self.over_frame(window, function, filter.unwrap_or(lit(true)), arguments, result);
        };
        let arguments =
            arguments.into_iter().map(|argument| filter.iter().cloned().fold(argument, Typed::only_if).expr).collect();
        Ok(self.define_window(window, function, arguments, |call| call.params.window_frame = frame))
    }

    pub fn window_function(&mut self, call: &Call<'_>) -> Result<Typed> {
        call.reject_aggregate_clauses()?;
        let (name, arguments) = (call.name.as_str(), self.exprs(call.arguments.iter().copied())?);
        let (Some(function), Some(over)) = (self.catalog.session.window_functions().get(name), call.over) else {
            return plan_err!("there is no window function {name}");
        };
        let (window, ignores_nulls) =
            (self.over(over, call.written_name)?, call.nulls == Some(ast::NullTreatment::IgnoreNulls));
        call.refuse([(
            call.nulls.is_some() && !(name.ends_with("_value") || name == "lag" || name == "lead"),
            "IGNORE NULLS or RESPECT NULLS",
        )])?;
        let mut ranking = |arguments| self.define_window(&window, function.clone(), arguments, |_| {});
        // Cast a rank to `bigint` with DataFusion's cast rather than our own cast function. The optimizer looks for
        // filters such as `rank <= n` to plan lazy reads, and it recognizes only DataFusion's cast in them. The cast
        // cannot fail, since no rank overflows a `bigint`.
        let as_bigint = |rank| Typed::new(cast(rank, Type::BIGINT.data), Type::BIGINT);
        match (name, &arguments[..]) {
            ("row_number" | "rank" | "dense_rank", []) => Ok(as_bigint(ranking(Vec::new()))),
            ("percent_rank" | "cume_dist", []) => Ok(Typed::new(ranking(Vec::new()), Type::DOUBLE)),
            ("ntile", [buckets]) => match buckets.clone().into_integer()? {
                buckets if buckets.literal().is_some_and(ScalarValue::is_null) => Ok(buckets),
                buckets if buckets.literal_integer().is_some_and(|count| count > 0) => {
                    Ok(as_bigint(ranking(vec![buckets.expr])).widened())
                }
                _ => plan_err!("ntile takes a constant above zero"),
            },
            ("lag" | "lead", [_] | [_, _] | [_, _, _]) => self.shifted(&window, name, &arguments, ignores_nulls),
            ("first_value" | "last_value", [value]) | ("nth_value", [value, _]) => {
                let value = value.clone().or_text()?;
                let position = arguments.get(1).cloned().unwrap_or(Typed::constant(1_i64)).into_integer()?;
                let (ty, counts) =
                    (value.ty.clone(), if ignores_nulls { value.expr.clone().is_not_null() } else { lit(true) });
                let expr = self.over_frame(
                    &window,
                    Evaluation::Nth { from_end: name == "last_value" },
                    counts,
                    vec![value, position],
                    &ty,
                )?;
                Ok(Typed { expr, ty })
            }
            _ => no_such_function(name, &arguments),
        }
    }

    /// `lag` and `lead`.
    fn shifted(&mut self, window: &Window, name: &str, arguments: &[Typed], ignores_nulls: bool) -> Result<Typed> {
        let offset = arguments.get(1).cloned().unwrap_or(Typed::constant(1_i64)).into_integer()?;
        let values = unify([&arguments[0]].into_iter().chain(arguments.get(2)).cloned().collect())?;
        let value = values[0].clone().or_text()?;
        let (ty, default) = (value.ty.clone(), values.get(1).cloned().unwrap_or(Typed::null(&value.ty)).to(&value.ty)?);
        if offset.literal_integer().is_some_and(|rows| (1..=i32::MAX.into()).contains(&rows))
            && default.literal().is_some_and(|default| default.size() <= MAX_DEFAULT_BYTES)
        {
            let function = self.catalog.session.window_functions()[name].clone();
            let nulls = |call: &mut WindowFunction| {
                call.params.null_treatment = ignores_nulls.then_some(NullTreatment::IgnoreNulls)
            };
            return Ok(Typed {
                expr: self.define_window(window, function, vec![value.expr, offset.expr, default.expr], nulls),
                ty,
            });
        }
        if ignores_nulls {
            return unsupported(format!(
                "IGNORE NULLS for {name} without a constant offset above zero and a constant default"
            ));
        }
        let ahead = if name == "lag" { arithmetic::negate(offset.clone())? } else { offset.clone() };
        let mut lead = |value: Typed| {
            self.over_frame(window, Evaluation::Lead, lit(true), vec![value.clone(), ahead.clone()], &value.ty)
        };
        let is_beyond = lead(Typed::constant(true))?.is_null().and(offset.expr.is_not_null());
        case_when(vec![is_beyond], vec![default, Typed { expr: lead(value)?, ty }])
    }
}

/// Builds the frame bound `RANGE offset PRECEDING` or `RANGE offset FOLLOWING`. The bound lies at the ORDER BY value
/// plus or minus `offset`. That sum is computed in a wider type, since it could overflow the value's own type.
fn range_bound(offset: Typed, precedes: bool, window: &mut Window) -> Result<Bound> {
    let [(value, key)] = &window.order[..] else { return plan_err!("RANGE with an offset needs exactly one sort key") };
    let value = match &value.ty {
        ty if ty.data == crate::functions::time::TIME => value.clone().to(&Type::TEXT)?.to(&Type::INTERVAL)?,
        ty if ty.data.is_temporal() => value.clone(),
        ty if ty.data.is_floating() => value.clone().into_double()?,
        _ => value.clone().into_number()?.into_decimal()?,
    };
    let target =
        arithmetic::apply(if precedes == key.asc { Operator::Minus } else { Operator::Plus }, value.clone(), offset)?;
    let bound = Bound::Value { descending: !key.asc, nulls_first: key.nulls_first };
    for compared in unify(vec![value, target])? {
        window.compared.push(compared.key()?.expr);
    }
    Ok(bound)
}
