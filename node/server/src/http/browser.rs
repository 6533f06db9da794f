//! Protects against cross-site request forgery and DNS rebinding from web pages.

use axum::http::HeaderMap;
use axum::http::header::{HOST, ORIGIN};
use eddyline_api::{Error, ErrorCode, Result};

/// Refuses a request that comes from another site's page. If `own_host` is given, the `Host` header must also be
/// `own_host`, `localhost` or an IP address. That stops DNS rebinding, in which another site makes its own name resolve
/// to loopback, so that its requests look same-origin.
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
