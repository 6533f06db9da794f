//! Names the result columns that have no alias. Clients read rows by these names, so common expressions keep
//! DataFusion's naming: `count(*)`, `sum(logs.bytes)`, `logs.a + Int64(1)`. Others are named by their SQL text.
//!
//! PostgreSQL's clients expect its names instead, such as `count` and `?column?`. Views and new tables get those too.

use sqlparser::ast::{self, DuplicateTreatment, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Value};

use super::Analyzer;
use super::types::Typed;
use crate::sql::folded;

/// PostgreSQL's name for an expression that has none of its own.
fn weak_label(written: &ast::Expr, value: &Typed) -> &'static str {
    match written {
        ast::Expr::Nested(inner) => weak_label(inner, value),
        ast::Expr::Cast { .. } | ast::Expr::TypedString(_) | ast::Expr::Interval(_) => {
            value.ty.in_postgres().info().name
        }
        ast::Expr::Case { .. } => "case",
        _ => "?column?",
    }
}

impl Analyzer<'_> {
    pub fn alias(&self, written: &Ident) -> String {
        if self.has_postgres_names { folded(written) } else { written.value.clone() }
    }

    pub fn label(&self, written: &ast::Expr, value: &Typed) -> String {
        if !self.has_postgres_names {
            return self.own_label(written);
        }
        self.postgres_label(written).unwrap_or_else(|| weak_label(written, value).to_owned())
    }

    /// The name of an expression that has one of its own, which it keeps through a cast or a CASE.
    fn postgres_label(&self, written: &ast::Expr) -> Option<String> {
        use ast::Expr as Sql;
        let column = |parts: &[Ident]| match self.find_column(parts) {
            Ok(Some((item, []))) => Some(item.name.clone()),
            _ => parts.last().map(folded),
        };
        let name = match written {
            Sql::Identifier(name) => return column(std::slice::from_ref(name)),
            Sql::CompoundIdentifier(parts) => return column(parts),
            Sql::Function(call) => return call.name.0.last()?.as_ident().map(folded),
            Sql::Nested(inner) | Sql::Cast { expr: inner, .. } | Sql::Collate { expr: inner, .. } => {
                return self.postgres_label(inner);
            }
            Sql::Case { else_result, .. } => return self.postgres_label(else_result.as_ref()?),
            Sql::CompoundFieldAccess { root, access_chain } => {
                let field = |step: &ast::AccessExpr| match step {
                    ast::AccessExpr::Dot(Sql::Identifier(name)) => Some(folded(name)),
                    _ => None,
                };
                return access_chain.iter().rev().find_map(field).or_else(|| self.postgres_label(root));
            }
            Sql::Subquery(query) => {
                return match query.body.as_select()?.projection.first()? {
                    ast::SelectItem::UnnamedExpr(expr) => self.postgres_label(expr),
                    ast::SelectItem::ExprWithAlias { alias, .. } => Some(folded(alias)),
                    _ => None,
                };
            }
            Sql::Array(_) => "array",
            Sql::AtTimeZone { .. } => "timezone",
            Sql::Ceil { .. } => "ceil",
            Sql::Exists { negated: false, .. } => "exists",
            Sql::Extract { .. } => "extract",
            Sql::Floor { .. } => "floor",
            Sql::Overlay { .. } => "overlay",
            Sql::Position { .. } => "position",
            Sql::Substring { shorthand: true, .. } => "substr",
            Sql::Substring { .. } => "substring",
            Sql::Trim { trim_where: Some(ast::TrimWhereField::Leading), .. } => "ltrim",
            Sql::Trim { trim_where: Some(ast::TrimWhereField::Trailing), .. } => "rtrim",
            Sql::Trim { .. } => "btrim",
            Sql::Tuple(_) => "row",
            _ => return None,
        };
        Some(name.to_owned())
    }

    fn own_label(&self, written: &ast::Expr) -> String {
        match written {
            ast::Expr::Nested(inner) => self.own_label(inner),
            ast::Expr::Identifier(name) => self.column_label(std::slice::from_ref(name), false),
            ast::Expr::CompoundIdentifier(parts) => self.column_label(parts, false),
            other => self.operand_label(other),
        }
    }

    fn column_label(&self, parts: &[Ident], is_qualified: bool) -> String {
        let written = || Vec::from_iter(parts.iter().map(|part| part.value.as_str())).join(".");
        let Ok(Some((item, rest))) = self.find_column(parts) else { return written() };
        let table = item.tables.first().map(|table| format!("{table}.")).unwrap_or_default();
        match rest {
            [] if !is_qualified => item.name.clone(),
            [_, ..] if item.value.ty.is_json() => {
                rest.iter().fold(item.name.clone(), |path, key| format!("{path}.{}", key.value))
            }
            _ => rest.iter().fold(table + &item.name, |path, field| format!("{path}[{}]", field.value)),
        }
    }

    fn operand_label(&self, written: &ast::Expr) -> String {
        match written {
            ast::Expr::Identifier(name) => self.column_label(std::slice::from_ref(name), true),
            ast::Expr::CompoundIdentifier(parts) => self.column_label(parts, true),
            ast::Expr::Nested(inner) | ast::Expr::Cast { expr: inner, .. } => self.operand_label(inner),
            ast::Expr::BinaryOp { left, op, right } => {
                format!("{} {op} {}", self.operand_label(left), self.operand_label(right))
            }
            ast::Expr::Value(value) => match &value.value {
                Value::Number(digits, _) => {
                    digits.parse::<i64>().map_or(format!("Float64({})", digits.trim_end_matches(".0")), |integer| {
                        format!("Int64({integer})")
                    })
                }
                Value::SingleQuotedString(text) => format!("Utf8(\"{text}\")"),
                Value::Boolean(flag) => format!("Boolean({flag})"),
                other => other.to_string(),
            },
            ast::Expr::Function(call) => self.call_label(call).unwrap_or_else(|| call.to_string()),
            other => other.to_string(),
        }
    }

    fn call_label(&self, call: &ast::Function) -> Option<String> {
        let FunctionArguments::List(list) = &call.args else { return None };
        if call.over.is_some() || call.filter.is_some() || !call.within_group.is_empty() || !list.clauses.is_empty() {
            return None;
        }
        let argument = |argument: &FunctionArg| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => self.operand_label(expr),
            other => other.to_string(),
        };
        let distinct = if list.duplicate_treatment == Some(DuplicateTreatment::Distinct) { "DISTINCT " } else { "" };
        Some(format!(
            "{}({distinct}{})",
            call.name.to_string().to_lowercase(),
            Vec::from_iter(list.args.iter().map(argument)).join(",")
        ))
    }
}
