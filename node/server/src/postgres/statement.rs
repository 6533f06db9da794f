//! A prepared statement, and the values of its parameters.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use eddyline_api::{Error, Result, sqlstate};
use eddyline_formats::postgres::{PgType, text_of_binary};
use eddyline_service::{Parameter, Piece, split};

use super::allowance::{Allowance, Held};
use super::wire::violation;

/// PostgreSQL's `unknown`, which like 0 leaves the type open.
const UNKNOWN: u32 = 705;
/// About what a statement, a portal or a parameter takes beyond its text.
const OVERHEAD_BYTES: usize = 100;

pub struct Statement {
    /// `None` if the text has only comments.
    pub piece: Option<Piece>,
    pub types: Vec<Arc<OnceLock<PgType>>>,
    /// The types of the result's columns, once the client has been told them.
    pub described: OnceLock<Vec<u32>>,
    _held: Held,
}

/// Whether the value at `position` is binary. There is a code for each value, one for all, or none.
pub fn is_binary(codes: &[i16], position: usize) -> bool {
    codes.get(if codes.len() == 1 { 0 } else { position }) == Some(&1)
}

pub fn check_codes(codes: &[i16], values: usize) -> Result<()> {
    match (codes.len() < 2 || codes.len() == values) && codes.iter().all(|code| [0, 1].contains(code)) {
        true => Ok(()),
        false => Err(violation(format!("the {} format codes do not fit {values} values", codes.len()))),
    }
}

impl Statement {
    pub fn prepare(name: &str, text: &str, oids: &[u32], allowance: &Allowance) -> Result<Self> {
        let mut pieces = split(text)?;
        if pieces.len() > 1 {
            return Err(Error::sql(sqlstate::SYNTAX_ERROR, "a prepared statement holds one statement"));
        }
        let count = oids.len().max(pieces.first().map_or(0, |piece| piece.parameters));
        let held = allowance.hold(name.len() + text.len() + OVERHEAD_BYTES * (4 + count))?;
        let declared = |position: usize| match oids.get(position) {
            None | Some(&(0 | UNKNOWN)) => Ok(Arc::default()),
            Some(oid) => PgType::of_oid(*oid).map(|ty| Arc::new(ty.into())).ok_or_else(|| {
                Error::sql(
                    sqlstate::NOT_SUPPORTED,
                    format!("${} has the type {oid}, which is not supported", position + 1),
                )
            }),
        };
        let types = (0..count).map(declared).collect::<Result<_>>()?;
        Ok(Self { piece: pieces.pop(), types, described: OnceLock::new(), _held: held })
    }

    /// One of the statements of a simple query.
    pub fn simple(piece: Piece) -> Self {
        Self { piece: Some(piece), types: Vec::new(), described: OnceLock::new(), _held: Held::default() }
    }

    pub fn bind(
        &self,
        values: &[Option<Bytes>],
        codes: &[i16],
        allowance: &Allowance,
    ) -> Result<(Vec<Parameter>, Vec<Held>)> {
        if values.len() != self.types.len() {
            return Err(violation(format!("the statement has {} parameters, not {}", self.types.len(), values.len())));
        }
        check_codes(codes, values.len())?;
        let (mut parameters, mut held) = (Vec::new(), Vec::new());
        for (position, (bytes, ty)) in values.iter().zip(&self.types).enumerate() {
            let text = |bytes: &Bytes| match ty.get().filter(|_| is_binary(codes, position)) {
                Some(ty) => text_of_binary(bytes, *ty),
                None if is_binary(codes, position) && self.described.get().is_none() => {
                    Err(violation("a binary value needs a type"))
                }
                None => str::from_utf8(bytes)
                    .map(str::to_owned)
                    .map_err(|_| Error::sql(sqlstate::NOT_UTF8, "it is not UTF-8")),
            };
            let value =
                bytes.as_ref().map(text).transpose().map_err(|error| error.within(format!("${}", position + 1)))?;
            held.push(allowance.hold(OVERHEAD_BYTES + value.as_ref().map_or(0, String::len))?);
            parameters.push(Parameter { ty: ty.clone(), value });
        }
        Ok((parameters, held))
    }
}
