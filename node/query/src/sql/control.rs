//! Parses the statements that control a session: transactions, `SET`, and what connection pools send.

use eddyline_api::{Error, Result, sqlstate};
use sqlparser::tokenizer::{Token, TokenWithSpan};

/// None of these statements is longer.
const MAX_TOKENS: usize = 100;

#[derive(Debug, Clone, PartialEq)]
pub enum Control {
    Begin {
        read_only: Option<bool>,
    },
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// A value of `None` is `DEFAULT`. A local one lasts until the transaction ends.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    Reset(String),
    ResetAll,
    /// `None` is `ALL`.
    Deallocate(Option<String>),
    DiscardAll,
    /// It asks for what is already the case.
    Nothing {
        tag: &'static str,
    },
}

/// A token's text. Words are in lower case, unless they are quoted.
fn text(token: &TokenWithSpan) -> String {
    match &token.token {
        Token::Word(word) if word.quote_style.is_none() => word.value.to_lowercase(),
        Token::Word(word) => word.value.clone(),
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => text.clone(),
        other => other.to_string(),
    }
}

fn unsupported(fault: &str) -> Error {
    Error::sql(sqlstate::NOT_SUPPORTED, fault)
}

impl Control {
    /// `None` for any other kind of statement.
    pub fn parse(tokens: &[TokenWithSpan]) -> Result<Option<Self>> {
        let texts = Vec::from_iter(tokens.iter().take(MAX_TOKENS).map(text));
        let mut words = Vec::from_iter(texts.iter().map(String::as_str));
        if let ["begin" | "commit" | "end" | "rollback" | "abort", "work" | "transaction", ..] = words[..] {
            words.remove(1);
        }
        Ok(Some(match words[..] {
            ["begin", ref modes @ ..] | ["start", "transaction", ref modes @ ..] => {
                Self::Begin { read_only: read_only(modes)? }
            }
            ["commit" | "end"] => Self::Commit,
            ["rollback" | "abort"] => Self::Rollback,
            ["savepoint", name] => Self::Savepoint(name.to_owned()),
            ["release", name] | ["release", "savepoint", name] => Self::Release(name.to_owned()),
            ["rollback", "to", name] | ["rollback", "to", "savepoint", name] => Self::RollbackTo(name.to_owned()),
            ["set", "transaction", ref modes @ ..] => set_mode("transaction_read_only", modes, true)?,
            ["set", "session", "characteristics", "as", "transaction", ref modes @ ..] => {
                set_mode("default_transaction_read_only", modes, false)?
            }
            ["set", "local", ref rest @ ..] => set(rest, true)?,
            ["set", "session", ref rest @ ..] | ["set", ref rest @ ..] => set(rest, false)?,
            ["reset", "all"] => Self::ResetAll,
            ["reset", "time", "zone"] => Self::Reset("TimeZone".to_owned()),
            ["reset", name] => Self::Reset(name.to_owned()),
            ["deallocate", name] | ["deallocate", "prepare", name] => {
                Self::Deallocate((name != "all").then(|| name.to_owned()))
            }
            ["discard", "all"] => Self::DiscardAll,
            ["close", "all"] => Self::Nothing { tag: "CLOSE CURSOR ALL" },
            ["unlisten", _] => Self::Nothing { tag: "UNLISTEN" },
            ["declare" | "fetch", ..] => return Err(unsupported("cursors are not supported; results are streamed")),
            _ => return Ok(None),
        }))
    }
}

/// Reads the modes of a transaction.
fn read_only(mut modes: &[&str]) -> Result<Option<bool>> {
    let mut read_only = None;
    loop {
        modes = match modes {
            [] => return Ok(read_only),
            ["read", access @ ("only" | "write"), rest @ ..] => {
                read_only = Some(*access == "only");
                rest
            }
            ["isolation", "level", "read", "committed" | "uncommitted", rest @ ..]
            | ["not", "deferrable", rest @ ..]
            | ["," | "deferrable", rest @ ..] => rest,
            _ => return Err(unsupported("each statement has its own snapshot, so the only level is READ COMMITTED")),
        };
    }
}

fn set_mode(name: &str, modes: &[&str], is_local: bool) -> Result<Control> {
    Ok(match read_only(modes)? {
        Some(is_on) => Control::Set { name: name.to_owned(), value: Some(is_on.to_string()), is_local },
        None => Control::Nothing { tag: "SET" },
    })
}

fn set(words: &[&str], is_local: bool) -> Result<Control> {
    let (name, value) = match words {
        ["time", "zone", "local"] => ("TimeZone", &["default"][..]),
        ["time", "zone", value @ ..] => ("TimeZone", value),
        ["names", value @ ..] => ("client_encoding", value),
        ["schema", value @ ..] => ("search_path", value),
        [name, "=" | "to", value @ ..] if !value.is_empty() => (*name, value),
        _ => return Err(Error::sql(sqlstate::SYNTAX_ERROR, "write SET name = value")),
    };
    let part = |word: &&str| if *word == "," { ", ".to_owned() } else { (*word).to_owned() };
    let value = (value != ["default"]).then(|| value.iter().map(part).collect());
    Ok(Control::Set { name: name.to_owned(), value, is_local })
}
