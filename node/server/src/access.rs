//! Who is calling, and what they may do.

use std::sync::Arc;

use anyhow::ensure;
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use eddyline_api::yaml::from_secret_yaml;
use eddyline_api::{Error, ErrorCode, Result, Rights, Token, fold_case};
use subtle::ConstantTimeEq;

pub struct Tokens(Vec<Arc<Token>>);

impl Tokens {
    pub fn parse(contents: &[Vec<u8>]) -> anyhow::Result<Self> {
        let expected = "a list of entries with name, token, rights (read, write or admin) and perhaps tables";
        let tokens: Vec<Token> = from_secret_yaml(&contents.concat(), expected)?;
        for (position, token) in tokens.iter().enumerate() {
            token.validate()?;
            let twin = tokens[..position].iter().find(|earlier| earlier.token == token.token);
            ensure!(twin.is_none(), "{:?} has the same token as an earlier entry", token.name);
        }
        Ok(Self(tokens.into_iter().map(Arc::new).collect()))
    }

    pub fn caller(&self, headers: &HeaderMap) -> Result<Caller> {
        let known = self.0.iter().find(|known| presents(headers, &known.token));
        known.map(|token| Caller(Some(token.clone()))).ok_or_else(unauthenticated)
    }
}

pub fn unauthenticated() -> Error {
    Error::new(ErrorCode::Unauthenticated, "send a valid token, as in Authorization: Bearer TOKEN")
}

pub fn presents(headers: &HeaderMap, token: &str) -> bool {
    let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    value.is_some_and(|(scheme, sent)| {
        scheme.eq_ignore_ascii_case("bearer") && sent.trim().as_bytes().ct_eq(token.as_bytes()).into()
    })
}

/// Without a token, on a node that has none, everything is allowed.
#[derive(Clone, Default)]
pub struct Caller(Option<Arc<Token>>);

impl Caller {
    pub fn name(&self) -> Option<&str> {
        self.0.as_ref().map(|token| token.name.as_str())
    }

    /// A query's text may tell of any table, so only an admin of all sees those of others.
    pub fn may_see_queries_of(&self, caller: Option<&str>) -> bool {
        self.0
            .as_ref()
            .is_none_or(|token| (token.rights == Rights::Admin && token.tables.is_none()) || self.name() == caller)
    }

    pub fn may_see(&self, table: &str) -> bool {
        let tables = self.0.as_ref().and_then(|token| token.tables.as_ref());
        tables.is_none_or(|tables| tables.iter().any(|allowed| fold_case(allowed) == fold_case(table)))
    }

    pub fn check(&self, needed: Rights, table: Option<&str>) -> Result<()> {
        let Some(token) = &self.0 else { return Ok(()) };
        let fault = match table {
            _ if token.rights < needed => format!("has {} rights, and this needs {needed}", token.rights),
            Some(table) if !self.may_see(table) => format!("has no rights on table {table:?}"),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorCode::Forbidden, format!("the token {:?} {fault}", token.name)))
    }
}

/// Refuses what a web page may have sent without its visitor's say. `own_host` is given on a node that only
/// loopback protects, where a page could also point its own name at this machine.
pub fn check_not_cross_site(headers: &HeaderMap, own_host: Option<&str>) -> Result<()> {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_foreign_origin = header(ORIGIN.as_str())
        .is_some_and(|origin| origin.split_once("://").map(|(_, host)| host) != header(HOST.as_str()));
    if is_foreign_origin || matches!(header("sec-fetch-site"), Some("cross-site" | "same-site")) {
        return Err(Error::new(ErrorCode::Forbidden, "requests from another site's pages are refused"));
    }
    let (Some(own_host), Some(host)) = (own_host, header(HOST.as_str())) else { return Ok(()) };
    match url::Url::parse(&format!("http://{host}")).as_ref().map(url::Url::host) {
        Ok(Some(url::Host::Domain(name))) if name != "localhost" && name != own_host => Err(Error::new(
            ErrorCode::Forbidden,
            format!("without --tokens or --no-auth, the server answers only as localhost, not as {name:?}"),
        )),
        _ => Ok(()),
    }
}
