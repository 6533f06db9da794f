//! Keeps the Secret with the nodes' token file.
//!
//! Pods load a new file at different moments. So the old value of a rotated token stays in the file until every server
//! has the new one. A token that leaves the spec, or whose rights change, gets no such overlap.

use eddyline_api::yaml::{from_secret_yaml, to_yaml};
use eddyline_api::{Rights, Token, config_revision};
use eddyline_crds::Cluster;
use k8s_openapi::api::core::v1::Secret;

use super::Parsed;
use super::build::{self, TOKENS_KEY};
use super::secrets::Secrets;
use super::survey::Survey;
use crate::context::Context;
use crate::reconcile::{Fault, Faults};

pub struct TokenFile {
    pub revision: String,
    /// An admin token that every server accepts.
    pub for_operator: String,
}

/// A token that cannot be used is noted in `faults` and left out. The admin's keeps its last good value.
pub async fn apply(
    context: &Context,
    cluster: &Cluster,
    parsed: &Parsed,
    faults: &mut Faults,
) -> Result<TokenFile, Fault> {
    let live = context.scope.in_namespace_of::<Secret>(cluster).get_opt(&build::named(cluster, "tokens")).await?;
    let live = live.and_then(|secret| secret.data?.remove(TOKENS_KEY)).unwrap_or_default().0;
    let is_loaded = context.with_state(cluster, |memory| memory.loaded_tokens == config_revision(&live));
    let (live, secrets): (Vec<Token>, _) =
        (from_secret_yaml(&live, "tokens").unwrap_or_default(), Secrets::new(context, cluster));

    let admin = match (secrets.admin().await, live.first()) {
        (Err(fault), Some(last_good)) => {
            faults.extend([fault]);
            last_good.clone()
        }
        (outcome, _) => outcome?,
    };
    let mut tokens = vec![admin];
    for token in &parsed.spec.tokens {
        match secrets.token(token).await {
            Ok(token) if tokens.iter().all(|other| other.token != token.token) => tokens.push(token),
            Ok(_) => faults.extend([Fault::waiting(format!("the token {} has the same value as another", token.name))]),
            // Kubernetes could not be asked, which is no reason to shut a client out.
            Err(fault) if fault.reason == "KubernetesError" => return Err(fault),
            Err(fault) => faults.extend([Fault::waiting(format!("the token {}: {}", token.name, fault.message))]),
        }
    }
    let is_revoked = |old: &&Token| {
        parsed.is_valid("tokens")
            && parsed.spec.tokens.iter().all(|new| new.name != old.name)
            && tokens.iter().all(|new| new.token != old.token)
    };
    for revoked in Vec::from_iter(live.iter().filter(is_revoked)) {
        faults.note(secrets.renew(revoked).await);
    }
    let retiring = retiring(&tokens, &live, is_loaded);
    let is_admin =
        |token: &&Token| token.name == tokens[0].name && token.rights == Rights::Admin && token.tables.is_none();
    let for_operator = retiring.iter().rfind(is_admin).unwrap_or(&tokens[0]).token.clone();
    let text = to_yaml(&[tokens, retiring].concat())?;
    crate::apply::apply(context, cluster, build::token_secret(cluster, &text)).await?;
    Ok(TokenFile { revision: config_revision(text.as_bytes()), for_operator })
}

/// The old values to keep beside `wanted`. In `live`, a token's newest value comes first. If every server has loaded
/// `live`, its older values have served their purpose.
fn retiring(wanted: &[Token], live: &[Token], is_loaded: bool) -> Vec<Token> {
    let is_same =
        |one: &Token, other: &Token| (&one.name, one.rights, &one.tables) == (&other.name, other.rights, &other.tables);
    let is_kept = |(position, old): &(usize, &Token)| {
        let is_spent = is_loaded && live[..*position].iter().any(|newer| is_same(newer, old));
        !is_spent && wanted.iter().any(|new| is_same(new, old)) && wanted.iter().all(|new| new.token != old.token)
    };
    live.iter().enumerate().filter(is_kept).map(|(_, old)| old.clone()).collect()
}

impl TokenFile {
    /// Lets the next pass end any overlap. A server that does not answer cannot prolong one.
    pub fn note_whether_loaded(&self, context: &Context, cluster: &Cluster, survey: &Survey<'_>) {
        if !survey.servers.iter().any(|server| server.lacks_tokens(&self.revision)) {
            context.with_state(cluster, |memory| memory.loaded_tokens.clone_from(&self.revision));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(wanted: &[(&str, Rights)], live: &[&str], is_loaded: bool) -> Vec<String> {
        let token = |value: &str, rights| Token { name: "a".into(), token: value.into(), rights, tables: None };
        let wanted = Vec::from_iter(wanted.iter().map(|(value, rights)| token(value, *rights)));
        let live = Vec::from_iter(live.iter().map(|value| token(value, Rights::Write)));
        retiring(&wanted, &live, is_loaded).into_iter().map(|token| token.token).collect()
    }

    #[test]
    fn an_old_value_stays_until_every_server_has_a_newer_one() {
        assert_eq!(kept(&[("2", Rights::Write)], &["1"], true), ["1"]);
        assert_eq!(kept(&[("2", Rights::Write)], &["2", "1"], false), ["1"]);
        assert_eq!(kept(&[("3", Rights::Write)], &["2", "1"], true), ["2"]);
        assert!(kept(&[("2", Rights::Write)], &["2", "1"], true).is_empty());
    }

    #[test]
    fn a_revoked_or_narrowed_token_has_no_overlap() {
        assert!(kept(&[], &["2", "1"], false).is_empty());
        assert!(kept(&[("2", Rights::Read)], &["1"], false).is_empty());
    }
}
