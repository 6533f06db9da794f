//! The clients of S3, GCS and Azure, and their errors in plain words.

use std::error::Error;
use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ObjectStore, RetryConfig};

/// Takes the credentials from the environment. If any variable starts with `variable_prefix`, only such variables
/// count, so that one bucket's keys never go to another's endpoint. `None` for an unknown scheme.
pub fn connect(
    scheme: &str,
    url: &str,
    variable_prefix: Option<&str>,
) -> Option<object_store::Result<Arc<dyn ObjectStore>>> {
    let own = Vec::from_iter(std::env::vars_os().filter_map(|(name, value)| {
        Some((name.to_str()?.strip_prefix(variable_prefix?)?.to_ascii_lowercase(), value.into_string().ok()?))
    }));
    // Turn off the client's own retries: a log writer must know whether an earlier attempt may have succeeded.
    let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    // The three builders share no trait.
    macro_rules! build {
        ($builder:ty) => {{
            let start = if own.is_empty() { <$builder>::from_env() } else { <$builder>::new() };
            let options = own.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value)));
            let builder = options.fold(start, |builder, (key, value)| builder.with_config(key, value));
            Some(builder.with_url(url).with_retry(once).build().map(|client| Arc::new(client) as _))
        }};
    }
    match scheme {
        "s3" => build!(AmazonS3Builder),
        "gs" => build!(GoogleCloudStorageBuilder),
        "az" => build!(MicrosoftAzureBuilder),
        _ => None,
    }
}

/// The innermost cause. Of a reply's XML, only the message and the code are kept.
pub fn cause(error: &object_store::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
    let text = causes.last().map(ToString::to_string).unwrap_or_default();
    let element = |name: &str| Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let status = text.split('<').next().unwrap_or_default().trim_end_matches([':', ' ', '\n']);
    let status = status.replace("Server returned non-2xx status code:", "it answers");
    let (message, code) =
        (element("Message").map(|it| format!(": {it}")), element("Code").map(|it| format!(" ({it})")));
    [Some(status), message, code].into_iter().flatten().collect()
}
