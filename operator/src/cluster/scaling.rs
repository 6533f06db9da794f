//! Autoscaling. Scales up at once, and scales down only after fewer pods were needed for a whole stabilization window.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const BACKLOG_SECONDS_PER_REPLICA: u64 = 120;

#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    pub replicas: u32,
    pub reason: String,
}

pub struct Bounds {
    pub min: u32,
    pub max: u32,
    pub window: Duration,
}

#[derive(Default)]
pub struct History {
    /// How many replicas were needed at recent times, oldest first. An entry is dropped once a later one is at least as
    /// high, so the first entry is the maximum over the stabilization window.
    needs: VecDeque<(Instant, u32)>,
    samples: VecDeque<(Instant, u64)>,
}

fn pods(amount: u64, per_replica: u64) -> u32 {
    u32::try_from(amount.div_ceil(per_replica.max(1))).unwrap_or(u32::MAX)
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.2} MiB", bytes as f64 / f64::from(1 << 20))
}

/// Keeps the current replica count, for when the load is unknown.
fn keep(current: Option<u32>) -> Decision {
    Decision { replicas: current.unwrap_or(0), reason: "the load is unknown".into() }
}

pub fn for_throughput(declared: u64, measured: Option<u64>, per_replica: u64, current: Option<u32>) -> Decision {
    let (source, load) = match measured {
        Some(measured) if measured > declared => ("measured load", measured),
        None if pods(declared, per_replica) < current.unwrap_or(0) => return keep(current),
        _ => ("declared throughput", declared),
    };
    let reason = format!("the {source} is {}/s, and one takes {}/s", mebibytes(load), mebibytes(per_replica));
    Decision { replicas: pods(load, per_replica), reason }
}

/// `running` is the mean number of running queries, in thousandths.
pub fn for_queries(running: Option<u64>, per_replica: u32, current: Option<u32>) -> Decision {
    let Some(running) = running else { return keep(current) };
    let reason = format!("{:.3} queries run at once, and one takes {per_replica}", running as f64 / 1_000.0);
    Decision { replicas: pods(running, u64::from(per_replica) * 1_000), reason }
}

/// How many compaction workers the backlog needs. `backlog` is `(size in bytes, age in seconds)`. The age counts too,
/// because many small log entries take long to convert although they have few bytes.
pub fn for_backlog(backlog: Option<(u64, u64)>, per_replica: u64, current: Option<u32>) -> Decision {
    let Some((backlog, age)) = backlog else { return keep(current) };
    let by_age = pods(age, BACKLOG_SECONDS_PER_REPLICA);
    if by_age > pods(backlog, per_replica) {
        let reason = format!("the backlog is {age} s old, and one is added for each {BACKLOG_SECONDS_PER_REPLICA} s");
        return Decision { replicas: by_age, reason };
    }
    Decision {
        replicas: pods(backlog, per_replica),
        reason: format!("the backlog is {backlog} bytes, and one takes {per_replica}"),
    }
}

impl History {
    /// Records `sample`, and returns the mean over the last `span`, so that a single burst does not count as the load.
    pub fn average(&mut self, now: Instant, sample: u64, span: Duration) -> u64 {
        self.samples.retain(|(at, _)| now - *at < span);
        self.samples.push_back((now, sample));
        self.samples.iter().map(|(_, sample)| sample).sum::<u64>() / self.samples.len() as u64
    }

    pub fn stabilize(&mut self, now: Instant, need: Decision, current: Option<u32>, bounds: &Bounds) -> Decision {
        // After an operator restart there is no history. Record the current replica count as a need, so that no
        // scale-down happens until a whole stabilization window has passed.
        let unknown_past = current.filter(|current| self.needs.is_empty() && *current > bounds.min);
        self.needs.extend(unknown_past.map(|current| (now, current)));
        self.needs.retain(|(at, replicas)| now - *at < bounds.window && *replicas > need.replicas);
        self.needs.push_back((now, need.replicas));
        // Hold the count at the highest need within the window. Cap a past need at `current`, so that it can delay a
        // scale-down but never cause a scale-up.
        let held = self.needs[0].1.min(current.unwrap_or(0)).max(need.replicas);
        match held {
            _ if held < bounds.min => {
                Decision { replicas: bounds.min, reason: format!("{}; minReplicas is {}", need.reason, bounds.min) }
            }
            _ if held > bounds.max => {
                Decision { replicas: bounds.max, reason: format!("{}; maxReplicas is {}", need.reason, bounds.max) }
            }
            _ => Decision { replicas: held, ..need },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The replica count after each backlog sample, with samples 10 s apart and a window of 25 s.
    fn workers(mut current: u32, backlogs: &[Option<u64>]) -> Vec<u32> {
        let (mut history, start) = (History::default(), Instant::now());
        let bounds = Bounds { min: 0, max: 4, window: Duration::from_secs(25) };
        let step = |(step, backlog): (u32, &Option<u64>)| {
            let need = for_backlog(backlog.map(|bytes| (bytes, 0)), 100, Some(current));
            current = history.stabilize(start + Duration::from_secs(10) * step, need, Some(current), &bounds).replicas;
            current
        };
        (0..).zip(backlogs).map(step).collect()
    }

    #[test]
    fn pods_come_at_once_and_go_after_the_window() {
        assert_eq!(workers(0, &[0, 1, 900, 150, 0, 0, 0, 0].map(Some)), [0, 1, 4, 4, 4, 2, 0, 0]);
    }

    #[test]
    fn neither_a_restart_nor_an_unknown_load_removes_pods() {
        assert_eq!(workers(3, &[Some(0); 4]), [3, 3, 3, 0]);
        assert_eq!(workers(3, &[None; 5]), [3; 5]);
    }

    #[test]
    fn workers_follow_the_larger_of_size_and_age() {
        let replicas = |bytes, seconds| for_backlog(Some((bytes, seconds)), 100, Some(1)).replicas;
        assert_eq!([replicas(0, 0), replicas(1, 100), replicas(1, 300), replicas(500, 300)], [0, 1, 3, 5]);
    }

    #[test]
    fn servers_follow_the_larger_of_declared_and_measured() {
        let replicas = |declared, measured| for_throughput(declared, measured, 10, Some(3)).replicas;
        assert_eq!([replicas(41, Some(5)), replicas(5, Some(20)), replicas(5, None), replicas(50, None)], [5, 2, 3, 5]);
    }
}
