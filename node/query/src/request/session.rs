//! The variables of a session, which `SET` changes and `SHOW` and `current_setting` read.
//!
//! A value is accepted only if it is honoured, or if it cannot make a difference.

use std::collections::BTreeMap;
use std::time::Duration;

use eddyline_api::{Error, Result, SettingOverrides, Settings, sqlstate};
use serde_json::Value as Json;

use crate::functions::time::zone::{Zone, session_name};

pub const DATABASE: &str = "eddyline";
const MAX_VALUE_BYTES: usize = 200;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Protocol {
    #[default]
    Http,
    /// Result columns get PostgreSQL's names, and only types that its protocol has.
    Postgres,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Session {
    pub protocol: Protocol,
    pub user: Option<String>,
    pub settings: SettingOverrides,
    /// The variables that were set.
    values: BTreeMap<&'static str, String>,
}

/// Checks a variable's new value, and returns it as `SHOW` gives it.
type Check = fn(&str) -> Option<String>;

/// Each variable's name, its default, and its check. One without a check takes only its default.
const VARIABLES: [(&str, &str, Option<Check>); 31] = [
    ("DateStyle", "ISO, MDY", Some(date_style)),
    ("IntervalStyle", "postgres", None),
    ("TimeZone", "UTC", Some(session_name)),
    ("application_name", "", Some(any)),
    ("bytea_output", "hex", None),
    ("client_encoding", "UTF8", Some(encoding)),
    ("client_min_messages", "notice", Some(any)),
    ("default_table_access_method", "heap", None),
    ("default_transaction_isolation", "read committed", None),
    ("default_transaction_read_only", "off", Some(switch)),
    ("extra_float_digits", "1", Some(|digits| ["1", "2", "3"].contains(&digits).then(|| digits.to_owned()))),
    ("idle_in_transaction_session_timeout", "0", Some(time_limit)),
    ("in_hot_standby", "off", None),
    ("integer_datetimes", "on", None),
    ("is_superuser", "off", None),
    ("jit", "off", Some(switch)),
    ("lc_collate", "C", None),
    ("lc_ctype", "C.UTF-8", None),
    ("lock_timeout", "0", None),
    ("max_identifier_length", "200", None),
    ("max_index_keys", "32", None),
    ("row_security", "on", Some(switch)),
    ("search_path", "\"$user\", public", Some(search_path)),
    ("server_encoding", "UTF8", None),
    ("server_version", "17.0", None),
    ("server_version_num", "170000", None),
    ("standard_conforming_strings", "on", None),
    ("statement_timeout", "0", Some(time_limit)),
    ("synchronous_commit", "on", Some(switch)),
    ("transaction_isolation", "read committed", None),
    ("transaction_read_only", "off", Some(switch)),
];

fn any(value: &str) -> Option<String> {
    Some(value.to_owned())
}

fn switch(value: &str) -> Option<String> {
    match value.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => any("on"),
        "off" | "false" | "no" | "0" => any("off"),
        _ => None,
    }
}

/// The order of day and month does not matter, since an ambiguous date is refused.
fn date_style(value: &str) -> Option<String> {
    let words = value.to_ascii_uppercase();
    words.split(',').all(|word| ["ISO", "MDY", "DMY", "YMD"].contains(&word.trim())).then(|| "ISO, MDY".to_owned())
}

/// `SQL_ASCII` asks for the bytes as they are.
fn encoding(value: &str) -> Option<String> {
    match value.to_ascii_uppercase().replace(['-', '_', '\''], "").as_str() {
        "UTF8" | "UNICODE" => any("UTF8"),
        "SQLASCII" => any("SQL_ASCII"),
        _ => None,
    }
}

fn search_path(value: &str) -> Option<String> {
    let schemas = Vec::from_iter(value.split(',').map(|schema| schema.trim().trim_matches('"')));
    let is_harmless = |schema: &&str| ["public", "$user", "pg_catalog"].contains(schema);
    (schemas.contains(&"public") && schemas.iter().all(is_harmless)).then(|| value.to_owned())
}

fn duration(value: &str) -> Option<Duration> {
    let unit = value.trim_start_matches(|digit: char| digit.is_ascii_digit());
    let units = [("", 1), ("ms", 1), ("s", 1_000), ("min", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    let (_, millis) = units.into_iter().find(|(name, _)| *name == unit.trim())?;
    Some(Duration::from_millis(u64::from(value.strip_suffix(unit)?.parse::<u32>().ok()?) * millis))
}

fn time_limit(value: &str) -> Option<String> {
    duration(value).map(|_| value.to_owned())
}

fn unknown(name: &str) -> Error {
    Error::sql(sqlstate::UNDEFINED_OBJECT, format!("there is no setting {name:?}; SHOW ALL lists them"))
}

impl Session {
    pub fn of_postgres(user: String) -> Self {
        Self { protocol: Protocol::Postgres, user: Some(user), ..Self::default() }
    }

    /// Sets a variable, or one of the query settings.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let Some((name, default, check)) = VARIABLES.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name)) else {
            let name = name.to_ascii_lowercase();
            let value = serde_json::from_str(value).ok().or_else(|| Some(Json::Bool(switch(value)? == "on")));
            return match Settings::NAMES.contains(&name.as_str()) {
                true => self.settings.set(&name, &value.unwrap_or_default()),
                false => Err(unknown(&name)),
            };
        };
        let checked = match check {
            Some(check) => check(value).filter(|value| value.len() <= MAX_VALUE_BYTES),
            None => any(default).filter(|default| default.eq_ignore_ascii_case(value)),
        };
        let refused = || {
            let fault = format!("{name} cannot be '{value:.200}' in Eddyline; its default is '{default}'");
            Error::sql(sqlstate::INVALID_VALUE, fault)
        };
        self.values.insert(name, checked.ok_or_else(refused)?);
        Ok(())
    }

    /// Gives a variable or a setting the value that it has in `other`.
    pub fn reset(&mut self, name: &str, other: &Self) -> Result<()> {
        if let Some((name, ..)) = VARIABLES.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name)) {
            self.values.remove(name);
            self.values.extend(other.values.get(name).map(|value| (*name, value.clone())));
            return Ok(());
        }
        let name =
            Settings::NAMES.iter().find(|known| known.eq_ignore_ascii_case(name)).ok_or_else(|| unknown(name))?;
        let mut settings = members(&self.settings);
        settings.remove(*name);
        settings.extend(members(&other.settings).remove_entry(*name));
        self.settings = settings.try_into()?;
        Ok(())
    }

    /// The value of one of PostgreSQL's variables, whose name is spelled as in [`VARIABLES`].
    pub fn variable(&self, name: &str) -> &str {
        let default = || VARIABLES.iter().find(|(known, ..)| *known == name).map_or("", |(_, default, _)| default);
        self.values.get(name).map_or_else(default, String::as_str)
    }

    /// Every variable and setting, by name. `cluster` has the settings of the config file.
    pub fn all(&self, cluster: &SettingOverrides) -> Vec<(String, String)> {
        let text = |value: Json| match value {
            Json::Bool(is_on) => if is_on { "on" } else { "off" }.to_owned(),
            other => other.to_string(),
        };
        let settings = members(&Settings::default().with(cluster).with(&self.settings));
        let variables = VARIABLES.iter().map(|(name, ..)| ((*name).to_owned(), self.variable(name).to_owned()));
        let mut all = Vec::from_iter(variables.chain(settings.into_iter().map(|(name, value)| (name, text(value)))));
        all.sort_by_key(|(name, _)| name.to_ascii_lowercase());
        all
    }

    /// The name, as it is properly spelled, and the value.
    pub fn get(&self, name: &str, cluster: &SettingOverrides) -> Result<(String, String)> {
        self.all(cluster).into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).ok_or_else(|| unknown(name))
    }

    /// `None` if there is no limit.
    pub fn time_limit(&self, name: &str) -> Option<Duration> {
        duration(self.variable(name)).filter(|limit| !limit.is_zero())
    }

    /// The name of the time zone, unless it is UTC.
    pub fn zone(&self) -> Option<&str> {
        self.values.get("TimeZone").map(String::as_str).filter(|name| !name.parse().is_ok_and(Zone::is_utc))
    }
}

fn members(settings: &impl serde::Serialize) -> serde_json::Map<String, Json> {
    if let Ok(Json::Object(members)) = serde_json::to_value(settings) { members } else { serde_json::Map::new() }
}
