//! Names the result columns that have no alias. Clients read rows by these names, so common expressions keep
//! DataFusion's naming: `count(*)`, `sum(logs.bytes)`, `logs.a + Int64(1)`. Others are named by their SQL text.

use sqlparser::ast::{self, DuplicateTreatment, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Value};

use super::Analyzer;

impl Analyzer<'_> {
    pub fn label(&self, written: &ast::Expr) -> String {
        match written {
            ast::Expr::Nested(inner) => self.label(inner),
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
