//! Analyzes calls of the `regexp_` functions, and fills in the defaults of omitted arguments.

use datafusion::error::Result;
use datafusion::logical_expr::lit;

use crate::analyzer::Analyzer;
use crate::analyzer::call::no_such_function;
use crate::analyzer::construct::case_when;
use crate::analyzer::types::Typed;
use crate::functions::pattern::{MATCHES, REGEX_PATTERN};
use crate::functions::regexp::{COUNT, GROUPS, PART, POSITION, REPLACE};

impl Analyzer<'_> {
    pub(super) fn on_patterns(&self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        if !name.starts_with("regexp_") {
            return Ok(None);
        }
        let text = |position: usize| arguments.get(position).cloned().unwrap_or(Typed::constant("")).into_text();
        let integer = |position: usize, default: i64| {
            arguments.get(position).cloned().unwrap_or(Typed::constant(default)).into_integer()
        };
        let regex = |flags: Typed| text(1).map(|pattern| Typed::call(&REGEX_PATTERN, [pattern, flags]));
        Ok(Some(match (name, arguments.len()) {
            ("regexp_like", 2..=3) => Typed::call(&MATCHES, [text(0)?, regex(text(2)?)?]),
            ("regexp_match", 2..=3) => Typed::call(&GROUPS, [text(0)?, regex(text(2)?)?]),
            ("regexp_count", 2..=4) => Typed::call(&COUNT, [text(0)?, regex(text(3)?)?, integer(2, 1)?]),
            ("regexp_substr", 2..=6) => {
                Typed::call(&PART, [text(0)?, regex(text(4)?)?, integer(2, 1)?, integer(3, 1)?, integer(5, 0)?])
            }
            ("regexp_extract", 2..=4) => {
                let (regex, one) = (regex(text(3)?)?, Typed::constant(1_i64));
                let is_known = text(0)?.expr.is_not_null().and(regex.expr.clone().is_not_null());
                let part = Typed::call(&PART, [text(0)?, regex, one.clone(), one, integer(2, 0)?]);
                Typed::call(&crate::functions::value::COALESCE, [part, Typed::constant("")]).only_if(is_known)
            }
            ("regexp_instr", 2..=7) => {
                // The fifth argument is the integer `endoption` in PostgreSQL, but the flags in DataFusion. Accept
                // both.
                let has_option = arguments.get(4).is_none_or(|option| !option.ty.is_text());
                let (flags, edge) = if has_option { (5, integer(4, 0)?) } else { (4, Typed::constant(0_i64)) };
                let search = [text(0)?, regex(text(flags)?)?, integer(2, 1)?, integer(3, 1)?, integer(flags + 1, 0)?];
                Typed::call(&POSITION, search.into_iter().chain([edge]))
            }
            ("regexp_replace", 3..=6) => {
                let has_start = arguments.len() > 4 || arguments.get(3).is_some_and(|start| start.ty.data.is_numeric());
                let (start, flags) =
                    if has_start { (integer(3, 1)?, text(5)?) } else { (Typed::constant(1_i64), text(3)?) };
                let is_global =
                    self.builtin("strpos", vec![flags.clone(), Typed::constant("g")])?.to(&super::Type::BIGINT)?;
                let occurrence = match arguments.len() {
                    5.. => integer(4, 1)?,
                    _ => case_when(
                        vec![Typed::boolean(is_global.expr.gt(lit(0_i64))).expr],
                        [0_i64, 1].map(Typed::constant).into(),
                    )?,
                };
                let flags = self.builtin("replace", vec![flags, Typed::constant("g"), Typed::constant("")])?;
                Typed::call(&REPLACE, [text(0)?, regex(flags)?, start, occurrence, text(2)?])
            }
            _ => return no_such_function(name, arguments),
        }))
    }
}
