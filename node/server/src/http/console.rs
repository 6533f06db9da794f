//! Serves the console's files, which are compiled in. They hold no data, and so need no token.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// Trusted Types with no policy make the browser refuse every way of turning text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),+) => { [$((concat!("/console/", $name), include_str!(concat!("../../console/", $name)))),+] };
}

pub fn router() -> Router {
    let files = files![
        "api.js",
        "chart.js",
        "console.css",
        "dom.js",
        "format.js",
        "icon.svg",
        "log-rows.js",
        "logs.js",
        "main.js",
        "results.js",
        "search.js",
        "sql.js",
        "tables.js",
        "why.js"
    ];
    let page = ("/", include_str!("../../console/index.html"));
    files.into_iter().chain([page]).fold(Router::new(), |router, (path, text)| {
        let media_type = match path.rsplit_once('.') {
            Some((_, "js")) => "text/javascript; charset=utf-8",
            Some((_, "css")) => "text/css; charset=utf-8",
            Some((_, "svg")) => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (CONTENT_TYPE, media_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "same-origin"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(move || async move { (headers, text) }))
    })
}
