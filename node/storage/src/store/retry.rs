//! When to send a request to a bucket again: after it fails, or while it hangs.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

/// The pauses between the attempts of a failing request. Only a request made inside [`patiently`] goes through all of
/// them. Any other request may have a client waiting for it, so it uses only the first `URGENT_PAUSES` pauses and then
/// gives up.
const PAUSE_MILLIS: [u64; 7] = [20, 200, 1_200, 2_000, 4_000, 8_000, 16_000];
const URGENT_PAUSES: usize = 3;
/// A request counts as hung after this long, plus the time to transfer its bytes at `SLOW_BYTES_PER_SECOND`.
const HUNG_AFTER: Duration = Duration::from_secs(2);
const SLOW_BYTES_PER_SECOND: f64 = (8 << 20) as f64;
const MAX_COPIES: usize = 3;

tokio::task_local! {
    static PATIENT: ();
}

/// Runs `work`, retrying each of its failed bucket requests for about half a minute. This is for jobs, which lose all
/// their work if one request fails.
pub fn patiently<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
    PATIENT.scope((), work)
}

/// The pauses after each failed attempt. They vary a little, so that nodes that failed together do not retry together.
pub fn pauses() -> impl Iterator<Item = Duration> {
    let count = PATIENT.try_with(|()| PAUSE_MILLIS.len()).unwrap_or(URGENT_PAUSES);
    PAUSE_MILLIS[..count].iter().map(|millis| Duration::from_millis(millis - fastrand::u64(..=millis / 8)))
}

/// Sends a request of about `bytes`. While no answer comes, sends further copies at growing intervals, up to
/// `MAX_COPIES` in all. The earlier copies keep running, since the store may only be slow. Returns the first answer,
/// and the number of copies sent.
pub async fn hedged<F: Future>(bytes: u64, send: impl Fn() -> F) -> (F::Output, usize) {
    let mut patience = HUNG_AFTER + Duration::from_secs_f64(bytes as f64 / SLOW_BYTES_PER_SECOND);
    let mut running = FuturesUnordered::new();
    loop {
        let copies = running.len() + 1;
        running.push(send());
        tokio::select! {
            biased;
            answer = running.select_next_some() => return (answer, copies),
            () = tokio::time::sleep(patience), if copies < MAX_COPIES => patience *= 2,
        }
    }
}
