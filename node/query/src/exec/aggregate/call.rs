//! Prepares the arguments of one aggregate function, and decodes no more of them than the function needs.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter;
use datafusion::error::Result;
use datafusion::logical_expr::GroupsAccumulator;
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use eddyline_storage::Encoded;

use crate::exec::scan::expression::Expression;
use crate::exec::scan::plain::Matches;
use crate::functions::distinct::CountDistinct;
use crate::functions::float_list::FloatList;
use crate::functions::sum::IntegerSum;

#[derive(Debug)]
pub struct Call {
    pub function: Arc<AggregateFunctionExpr>,
    pub arguments: Vec<Expression>,
    pub filter: Option<Expression>,
}

impl Call {
    pub fn groups_accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.function.groups_accumulator_supported() {
            return self.function.create_groups_accumulator();
        }
        let function = self.function.clone();
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())))
    }

    /// Returns the values of the arguments, and of the FILTER if there is one.
    pub fn evaluate(&self, input: &Matches) -> Result<(Vec<ArrayRef>, Option<BooleanArray>)> {
        // These functions keep no array that they are given, so their arguments may point into the column cache.
        let is_brief =
            ["count", "sum", "avg", IntegerSum::NAME, FloatList::NAME].contains(&self.name()) || self.ignores_repeats();
        let decode = |values: &Encoded| match values.values.logical_null_count() {
            0 if self.only_counts() => Ok(without_nulls(input.rows)),
            _ if is_brief => values.decoded(),
            _ => values.detached(),
        };
        let arguments = match &self.arguments[..] {
            [argument] if self.only_counts() && argument.is_constant_and_not_null() => vec![without_nulls(input.rows)],
            arguments => evaluate(arguments, input)?.iter().map(decode).collect::<Result<_, _>>()?,
        };
        let kept = evaluate(self.filter.as_slice(), input)?.first().map(Encoded::decoded).transpose()?;
        Ok((arguments, kept.map(|kept| kept.as_boolean().clone())))
    }

    /// The values of the arguments in the rows that pass the FILTER, for a query without GROUP BY.
    pub fn filtered_arguments(&self, input: &Matches) -> Result<Vec<ArrayRef>> {
        if self.ignores_repeats() && self.filter.is_none() && self.arguments.len() == 1 {
            return Ok(vec![evaluate(&self.arguments, input)?[0].used_values()?]);
        }
        Ok(match self.evaluate(input)? {
            (arguments, Some(kept)) => {
                arguments.iter().map(|values| filter(values, &kept)).collect::<Result<_, _>>()?
            }
            (arguments, None) => arguments,
        })
    }

    /// Whether this is `min` or `max` of a plain column, in all rows.
    pub fn is_extreme_of_column(&self) -> bool {
        let is_plain = self.filter.is_none() && self.arguments.iter().all(|argument| argument.expr.is::<Column>());
        is_plain && ["min", "max"].contains(&self.name())
    }

    fn name(&self) -> &str {
        self.function.fun().name()
    }

    /// Whether the function looks only at which of its arguments are NULL.
    fn only_counts(&self) -> bool {
        self.name() == "count" && !self.function.is_distinct()
    }

    fn ignores_repeats(&self) -> bool {
        ["min", "max", "float_min", "float_max", CountDistinct::NAME].contains(&self.name())
            || self.name() == "count" && self.function.is_distinct()
    }
}

/// An array of arbitrary values that is cheap to make.
fn without_nulls(rows: usize) -> ArrayRef {
    Arc::new(BooleanArray::from(BooleanBuffer::new_unset(rows)))
}

pub fn evaluate(expressions: &[Expression], input: &Matches) -> Result<Vec<Encoded>> {
    let evaluate = |expression: &Expression| {
        expression.evaluate_on(&Vec::from_iter(expression.columns.iter().map(|it| &input.columns[*it])), input.rows)
    };
    expressions.iter().map(evaluate).collect()
}
