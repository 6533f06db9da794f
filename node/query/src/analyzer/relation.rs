//! The analyzer's intermediate form: a tree of relational operators over DataFusion expressions.
//!
//! Every column has a name that is unique in the statement. So a correlated column needs no special form: it is a
//! column that an expression refers to, but that the operator's inputs do not produce. [`decorrelate`] removes such
//! references when a subquery is joined to its outer query, and [`lower`] turns the finished tree into a DataFusion
//! plan.

mod decorrelate;
mod distinct;
mod lower;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinType, plan_err};
use datafusion::error::Result;
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, SortExpr, TableSource, WindowFrame, WindowUDF, lit};

pub use self::lower::effective_sort_keys;
use super::types::Typed;
use crate::exec::materialize::SharedRows;

/// Limits the size of a relation. WITH queries and decorrelation copy subtrees, so each level of nesting can double the
/// size.
pub const MAX_OPERATORS: usize = 20_000;

/// A column, and the expression that computes it.
pub type Definition = (Column, Expr);

#[derive(Clone)]
pub struct Relation {
    pub operator: Operator,
    pub inputs: Vec<Relation>,
}

#[derive(Clone)]
pub enum Operator {
    /// `name` qualifies the source's columns.
    Scan {
        name: String,
        source: Arc<dyn TableSource>,
    },
    /// One row without columns.
    OneRow,
    /// Outputs only these columns, and none of the input's. One use is to rename the columns of a relation's copy, so
    /// that the copy can be joined to the original.
    Project(Vec<Definition>),
    /// Outputs the input's columns, followed by these.
    Extend(Vec<Definition>),
    Filter(Expr),
    Join(JoinType, Expr),
    Aggregate(Aggregate),
    /// Like `Extend`, for window functions.
    Window(Vec<Definition>),
    /// Sorts, then applies OFFSET and LIMIT. Only the root of the tree may sort without an OFFSET or a LIMIT. Below the
    /// root, such a sort would be useless, since other operators do not preserve order.
    Order {
        keys: Vec<SortExpr>,
        skip: usize,
        fetch: Option<usize>,
    },
    /// UNION ALL. Every input is a projection to the same columns.
    Union,
    /// Replaces these list columns with their elements, side by side: the n-th row gets the n-th element of each list.
    Unnest(Vec<Column>),
    /// A recursive query. Its two inputs are the non-recursive term and the recursive term, each a projection to the
    /// same columns. The recursive term reads the previous iteration's rows from the `WorkTable` with the same `name`.
    Recursive {
        name: Column,
        is_distinct: bool,
    },
    WorkTable {
        name: Column,
        columns: Vec<Column>,
    },
    /// Computes its input once. All clones of this operator read the same rows.
    MaterializedCte(SharedRows),
}

#[derive(Clone)]
pub struct Aggregate {
    pub keys: Vec<Column>,
    pub sets: Option<GroupingSets>,
    pub calls: Vec<Definition>,
    /// Whether the calls' results are independent of the order of the input rows.
    pub is_repeatable: bool,
}

#[derive(Clone)]
pub struct GroupingSets {
    pub sets: Vec<Vec<Column>>,
    /// For each of [`Aggregate::keys`], a NULL of its type: the key's value in a grouping set that omits it.
    pub nulls: Vec<Expr>,
}

/// Generates column names that are unique in the statement, such as `sum$7`.
#[derive(Default)]
pub struct Names {
    count: Cell<usize>,
    /// The columns that may hold floats. Decorrelation must know them, and a [`Relation`] has no types.
    floats: RefCell<HashSet<Column>>,
}

impl Names {
    /// A new column, named after `hint` to keep plans readable. Only the leading letters and underscores of `hint` are
    /// kept, since DataFusion parses some column names as SQL identifiers.
    pub fn column(&self, hint: &str) -> Column {
        self.count.set(self.count.get() + 1);
        let word: String =
            hint.chars().take_while(|char| char.is_ascii_alphabetic() || *char == '_').take(30).collect();
        Column::new_unqualified(format!(
            "{}${}",
            if word.is_empty() { "column" } else { &word }.to_lowercase(),
            self.count.get()
        ))
    }

    /// Call this for each value that a subquery could refer to.
    pub fn note_floats(&self, value: &Typed) {
        if value.ty.holds_floats() {
            self.floats.borrow_mut().extend(value.expr.column_refs().into_iter().cloned());
        }
    }
}

/// Replaces the columns in `expr` that have an entry in `replacements`.
pub fn substitute(expr: Expr, replacements: &HashMap<Column, Expr>) -> Result<Expr> {
    let replace = |expr: Expr| match expr.try_as_col().and_then(|column| replacements.get(column)) {
        Some(replacement) => Ok(Transformed::yes(replacement.clone())),
        None => Ok(Transformed::no(expr)),
    };
    Ok(expr.transform_up(replace)?.data)
}

pub fn unchanged(column: &Column) -> Definition {
    (column.clone(), Expr::Column(column.clone()))
}

impl Relation {
    pub fn leaf(operator: Operator) -> Self {
        Self { operator, inputs: Vec::new() }
    }

    pub fn then(self, operator: Operator) -> Self {
        Self { operator, inputs: vec![self] }
    }

    pub fn extend(self, definitions: Vec<Definition>) -> Self {
        if definitions.is_empty() { self } else { self.then(Operator::Extend(definitions)) }
    }

    pub fn filter(self, condition: Expr) -> Self {
        if condition == lit(true) { self } else { self.then(Operator::Filter(condition)) }
    }

    pub fn group(self, keys: Vec<Column>, calls: Vec<Definition>, is_repeatable: bool) -> Self {
        self.then(Operator::Aggregate(Aggregate { keys, sets: None, calls, is_repeatable }))
    }

    /// Ranks the rows within each group with the window function `function`, and keeps those whose rank satisfies
    /// `keeps`.
    pub fn keep_ranks(
        self,
        function: Arc<WindowUDF>,
        groups: Vec<Expr>,
        order: Vec<SortExpr>,
        keeps: impl Fn(Expr) -> Expr,
        names: &Names,
    ) -> Self {
        let rank = names.column("rank");
        self.ranked(rank.clone(), function, groups, order).filter(keeps(Expr::Column(rank)))
    }

    /// Adds the column `rank`, computed by the window function `function`.
    fn ranked(self, rank: Column, function: Arc<WindowUDF>, groups: Vec<Expr>, order: Vec<SortExpr>) -> Self {
        let mut call = WindowFunction::new(function, Vec::new());
        (call.params.partition_by, call.params.order_by) = (groups, order);
        call.params.window_frame = WindowFrame::new(Some(true));
        self.then(Operator::Window(vec![(rank, call.into())]))
    }

    /// Applies OFFSET and LIMIT within each group.
    pub fn keep_rows(
        self,
        groups: Vec<Expr>,
        order: Vec<SortExpr>,
        skip: usize,
        fetch: Option<usize>,
        names: &Names,
    ) -> Self {
        let keeps = |number: Expr| {
            let is_after = number.clone().gt(lit(skip as u64));
            fetch
                .into_iter()
                .fold(is_after, |is_after, fetch| is_after.and(number.clone().lt_eq(lit(skip as u64 + fetch as u64))))
        };
        self.keep_ranks(row_number_udwf(), groups, order, keeps, names)
    }

    pub fn columns(&self) -> Vec<Column> {
        let defined = |definitions: &[Definition]| Vec::from_iter(definitions.iter().map(|(column, _)| column.clone()));
        match &self.operator {
            Operator::Scan { name, source } => {
                source.schema().fields().iter().map(|field| scanned_column(name, field.name())).collect()
            }
            Operator::OneRow => Vec::new(),
            Operator::WorkTable { columns, .. } => columns.clone(),
            Operator::Project(definitions) => defined(definitions),
            Operator::Extend(added) | Operator::Window(added) => [self.inputs[0].columns(), defined(added)].concat(),
            Operator::Aggregate(aggregate) => [aggregate.keys.clone(), defined(&aggregate.calls)].concat(),
            Operator::Join(JoinType::RightSemi | JoinType::RightAnti, _) => self.inputs[1].columns(),
            Operator::Join(JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full, _) => {
                self.inputs.iter().flat_map(Self::columns).collect()
            }
            _ => self.inputs[0].columns(),
        }
    }

    /// This node and all its descendants.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || pending.pop().inspect(|next| pending.extend(&next.inputs)))
    }

    /// Every column that an expression in the tree refers to, plus the `name` of each `Operator::WorkTable` in it.
    pub fn referenced_columns(&self) -> HashSet<&Column> {
        let mut columns = HashSet::new();
        for Self { operator, .. } in self.parts() {
            operator.exprs().into_iter().for_each(|expr| expr.add_column_refs(&mut columns));
            if let Operator::WorkTable { name, .. } = operator {
                columns.insert(name);
            }
        }
        columns
    }

    pub fn substitute(&mut self, replacements: &HashMap<Column, Expr>) -> Result<()> {
        self.operator.substitute(replacements)?;
        self.inputs.iter_mut().try_for_each(|input| input.substitute(replacements))
    }

    /// Whether running the relation twice is sure to give the same rows.
    pub fn is_repeatable(&self) -> bool {
        let is_repeatable = match &self.operator {
            Operator::MaterializedCte(_) => return true,
            Operator::Window(_) | Operator::Order { .. } => false,
            Operator::Aggregate(aggregate) => aggregate.is_repeatable,
            _ => true,
        };
        is_repeatable
            && !self.operator.exprs().into_iter().any(Expr::is_volatile)
            && self.inputs.iter().all(Self::is_repeatable)
    }

    /// Whether the tree is free of volatile functions. This is weaker than [`Self::is_repeatable`]: a deterministic
    /// relation may still give different rows on each run if it depends on row order, as a LIMIT does.
    pub fn is_deterministic(&self) -> bool {
        !self.parts().flat_map(|part| part.operator.exprs()).any(Expr::is_volatile)
    }

    pub fn materialized(self) -> Self {
        self.then(Operator::MaterializedCte(SharedRows::default()))
    }

    pub fn check_size(&self) -> Result<()> {
        if self.parts().nth(MAX_OPERATORS).is_some() {
            return plan_err!("the query has too many subqueries and WITH queries within each other");
        }
        Ok(())
    }
}

pub fn scanned_column(scan: &str, field: &str) -> Column {
    Column::new(Some(datafusion::common::TableReference::bare(scan)), field)
}

impl Operator {
    pub fn exprs(&self) -> Vec<&Expr> {
        match self {
            Self::Project(definitions)
            | Self::Extend(definitions)
            | Self::Window(definitions)
            | Self::Aggregate(Aggregate { calls: definitions, .. }) => {
                definitions.iter().map(|(_, expr)| expr).collect()
            }
            Self::Filter(condition) | Self::Join(_, condition) => vec![condition],
            Self::Order { keys, .. } => keys.iter().map(|key| &key.expr).collect(),
            _ => Vec::new(),
        }
    }

    fn substitute(&mut self, replacements: &HashMap<Column, Expr>) -> Result<()> {
        let exprs: Vec<_> = match self {
            Self::Project(definitions)
            | Self::Extend(definitions)
            | Self::Window(definitions)
            | Self::Aggregate(Aggregate { calls: definitions, .. }) => {
                definitions.iter_mut().map(|(_, expr)| expr).collect()
            }
            Self::Filter(condition) | Self::Join(_, condition) => vec![condition],
            Self::Order { keys, .. } => keys.iter_mut().map(|key| &mut key.expr).collect(),
            _ => Vec::new(),
        };
        for expr in exprs {
            *expr = substitute(std::mem::take(expr), replacements)?;
        }
        Ok(())
    }
}
