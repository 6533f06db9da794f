//! Authentication and rights checks.

use std::sync::Arc;

use anyhow::ensure;
use eddyline_api::yaml::from_secret_yaml;
use eddyline_api::{Error, ErrorCode, Result, Rights, Token, config_revision, fold_case};
use eddyline_catalog::Author;
use subtle::ConstantTimeEq;

use crate::Service;

pub struct Tokens {
    entries: Vec<Arc<Token>>,
    pub revision: String,
}

impl Tokens {
    pub fn parse(contents: &[Vec<u8>]) -> anyhow::Result<Self> {
        let expected = "a list of entries with name, token, rights (append, read, write or admin) and perhaps tables";
        let tokens: Vec<Token> = from_secret_yaml(&contents.concat(), expected)?;
        for (position, token) in tokens.iter().enumerate() {
            token.validate()?;
            let twin = tokens[..position].iter().find(|earlier| earlier.token == token.token);
            ensure!(twin.is_none(), "{:?} has the same token as an earlier entry", token.name);
        }
        Ok(Self { entries: tokens.into_iter().map(Arc::new).collect(), revision: config_revision(&contents.concat()) })
    }
}

impl Service {
    /// Looks up the caller that holds `token`. On a node without a token file, every caller has all rights.
    pub fn authenticate(&self, token: Option<&str>) -> Result<Caller> {
        let Some(tokens) = &self.tokens else { return Ok(Caller(Grant::Everything)) };
        let known = tokens.get().entries.iter().find(|known| is_same_secret(token, &known.token)).cloned();
        known.map(|token| Caller(Grant::Token(token))).ok_or_else(unauthenticated)
    }

    /// The caller with the rights that its token has now.
    pub(crate) fn authenticate_again(&self, caller: &Caller) -> Result<Caller> {
        if let Grant::Token(token) = &caller.0 { self.authenticate(Some(&token.token)) } else { Ok(caller.clone()) }
    }
}

pub fn unauthenticated() -> Error {
    Error::new(ErrorCode::Unauthenticated, "send a valid token, as in Authorization: Bearer TOKEN")
}

/// Compares in constant time, so that timing does not reveal where `sent` differs from `known`.
pub fn is_same_secret(sent: Option<&str>, known: &str) -> bool {
    sent.is_some_and(|sent| sent.as_bytes().ct_eq(known.as_bytes()).into())
}

/// Who made a request. `Caller::default()` is unauthenticated and has no rights.
#[derive(Clone, Default)]
pub struct Caller(Grant);

#[derive(Clone, Default)]
enum Grant {
    #[default]
    Nothing,
    Token(Arc<Token>),
    Everything,
}

impl Caller {
    /// The node itself, which has all rights.
    pub(crate) fn node() -> Self {
        Self(Grant::Everything)
    }

    /// The name of the caller's token, if it has one.
    pub fn name(&self) -> Option<&str> {
        if let Grant::Token(token) = &self.0 { Some(&token.name) } else { None }
    }

    /// Who is behind `statement`, for `system.mutations`.
    pub(crate) fn author(&self, statement: impl Into<String>) -> Author {
        Author { caller: self.name().unwrap_or_default().to_owned(), statement: statement.into() }
    }

    pub(crate) fn check_is_admin_of_all(&self) -> Result<()> {
        self.check(Rights::Admin, None)?;
        self.tables().map_or(Ok(()), |_| Err(Error::new(ErrorCode::Forbidden, "this needs an admin of all tables")))
    }

    /// The tables that the caller's token is limited to. `None` if there is no such limit.
    pub(crate) fn tables(&self) -> Option<&[String]> {
        if let Grant::Token(token) = &self.0 { token.tables.as_deref() } else { None }
    }

    /// Whether the caller may see a query that was sent with the token called `name`. That token was limited to
    /// `tables`; `None` means all tables.
    ///
    /// An admin of all tables sees every query. Any other caller needs a token that is also called `name`, and the
    /// right to read all of `tables`, because a query's text can reveal data.
    pub(crate) fn may_see_queries_of(&self, name: Option<&str>, tables: Option<&[String]>) -> bool {
        let covers = tables.map_or(self.tables().is_none(), |tables| tables.iter().all(|table| self.may_see(table)));
        match &self.0 {
            Grant::Nothing => false,
            Grant::Token(token) => {
                (token.rights == Rights::Admin && token.tables.is_none()) || (self.name() == name && covers)
            }
            Grant::Everything => true,
        }
    }

    pub(crate) fn is_admin(&self) -> bool {
        self.check(Rights::Admin, None).is_ok()
    }

    /// Fails unless the caller may read the table or append to it. Readers and appenders both need to see the table's
    /// spec and streams.
    pub fn check_may_use(&self, table: Option<&str>) -> Result<()> {
        let appends_only = matches!(&self.0, Grant::Token(token) if token.rights == Rights::Append);
        self.check(if appends_only { Rights::Append } else { Rights::Read }, table)
    }

    pub(crate) fn may_see(&self, table: &str) -> bool {
        self.check(Rights::Read, Some(table)).is_ok()
    }

    /// Fails unless the caller has the `needed` rights, on `table` if one is given. The service makes this check for
    /// every request. A protocol, such as HTTP, may also check earlier, to refuse a request before reading its body.
    pub fn check(&self, needed: Rights, table: Option<&str>) -> Result<()> {
        let token = match &self.0 {
            Grant::Nothing => return Err(unauthenticated()),
            Grant::Token(token) => token,
            Grant::Everything => return Ok(()),
        };
        let covers = |table: &str| {
            token.tables.as_ref().is_none_or(|tables| tables.iter().any(|name| fold_case(name) == fold_case(table)))
        };
        let fault = match table {
            _ if !token.rights.includes(needed) => format!("has {} rights, and this needs {needed}", token.rights),
            Some(table) if !covers(table) => format!("has no rights on table {table:?}"),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorCode::Forbidden, format!("the token {:?} {fault}", token.name)))
    }
}
