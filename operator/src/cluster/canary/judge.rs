//! Decides whether a canary's queries fare worse than the rest, beyond what chance explains.
//!
//! Each query draws its arm at random, so both arms get the same mix. Latency is still compared within each shape of
//! query, since otherwise a few heavy queries in one arm would decide.

use std::collections::BTreeMap;

use eddyline_api::canary::{Arms, CanaryReply, Sample};
use eddyline_crds::CanaryFigures;
use eddyline_crds::cluster::SettingsRollout;

/// A surplus of errors counts if chance explains it less than once in this many times.
const ERROR_ODDS: f64 = 1_000.0;
/// A canary is not promoted while its rate of errors is this much above the rest's, even if chance may explain that.
const DOUBTFUL_ERROR_RATE: f64 = 0.1;
/// A slowdown counts if it is this many standard errors. That is strict, since each pass looks at each shape anew.
const STANDARD_ERRORS: f64 = 4.0;
/// The fewest durations in each arm from which a slowdown is worked out.
const MIN_DURATIONS: f64 = 8.0;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    TooEarly,
    TooFewQueries,
    Promote(String),
    RollBack(String),
}

/// The logarithm of a ratio of durations, and its standard error.
#[derive(Clone, Copy)]
struct Slowdown {
    log: f64,
    error: f64,
}

/// `is_due` once the canary has run for its whole duration.
pub fn judge<'a>(
    replies: impl Iterator<Item = &'a CanaryReply>,
    policy: &SettingsRollout,
    is_due: bool,
) -> (CanaryFigures, Verdict) {
    let (mut total, mut shapes) = (Arms::default(), BTreeMap::<&str, Arms>::new());
    for reply in replies {
        total += reply.total;
        reply.shapes.iter().for_each(|(shape, arms)| *shapes.entry(shape).or_default() += *arms);
    }
    let (Arms { stable, canary }, shapes) = (total, Vec::from_iter(shapes.into_values()));
    // Before the canary is due, it must be clearly over the limit. Then it is enough to be over it, and clearly slower.
    let limit = policy.max_slowdown.ln();
    let is_harmful =
        |it: &Slowdown| it.log > limit && it.log - STANDARD_ERRORS * it.error > if is_due { 0.0 } else { limit };
    let overall = Slowdown::of(&shapes);
    let each = shapes.iter().filter_map(|shape| Slowdown::of(&[*shape]));
    let harm = each.chain(overall).filter(is_harmful).max_by(|one, other| one.log.total_cmp(&other.log));
    let figures = CanaryFigures {
        canary_queries: canary.queries,
        canary_errors: canary.errors,
        stable_queries: stable.queries,
        stable_errors: stable.errors,
        compared_queries: shapes
            .iter()
            .filter(|shape| shape.stable.queries > 0)
            .map(|shape| shape.canary.queries)
            .sum(),
        slowdown: harm.or(overall).map(|it| (it.log.exp() * 100.0).round() / 100.0),
    };
    let errors = format!(
        "{} of its {} queries failed, against {} of the other {}",
        canary.errors, canary.queries, stable.errors, stable.queries
    );
    let latency = figures.slowdown.map(|ratio| format!("like queries took {ratio} times as long under it"));
    let is_in_doubt = shapes.iter().chain([&total]).any(fails_more_often) || overall.is_some_and(|it| it.log > limit);
    let verdict = match latency {
        _ if has_more_errors(total) => Verdict::RollBack(errors),
        Some(latency) if harm.is_some() => {
            let counts = format!("{} queries against {}", canary.queries, stable.queries);
            Verdict::RollBack(format!("{latency}, and maxSlowdown is {} ({counts})", policy.max_slowdown))
        }
        _ if !is_due => Verdict::TooEarly,
        _ if figures.compared_queries < policy.min_queries || is_in_doubt => Verdict::TooFewQueries,
        Some(latency) => Verdict::Promote(format!("{errors}, and {latency}")),
        None => Verdict::Promote(errors),
    };
    (figures, verdict)
}

fn fails_more_often(Arms { stable, canary }: &Arms) -> bool {
    let rate = |arm: &Sample| arm.errors as f64 / arm.queries as f64;
    stable.queries.min(canary.queries) > 0 && rate(canary) > rate(stable) + DOUBTFUL_ERROR_RATE
}

/// If the settings made no difference, each error would fall to the canary with its share of the queries. This is
/// Chernoff's bound on the chance that it then got as many as it did.
fn has_more_errors(Arms { stable, canary }: Arms) -> bool {
    let (errors, queries) = ((stable.errors + canary.errors) as f64, (stable.queries + canary.queries) as f64);
    let expected = |arm: Sample| errors * arm.queries as f64 / queries;
    let surprise =
        |arm: Sample| if arm.errors == 0 { 0.0 } else { arm.errors as f64 * (arm.errors as f64 / expected(arm)).ln() };
    canary.errors as f64 > expected(canary) && surprise(canary) + surprise(stable) > ERROR_ODDS.ln()
}

impl Slowdown {
    /// The weighted mean over the shapes that have durations in both arms. `None` if those are too few.
    fn of(shapes: &[Arms]) -> Option<Self> {
        let count = |arm: Sample| (arm.queries - arm.errors) as f64;
        let mean = |arm: Sample| arm.log_sum / count(arm);
        let squares = |arm: Sample| (arm.log_square_sum - arm.log_sum * mean(arm)).max(0.0);
        let weight = |shape: &Arms| 1.0 / (1.0 / count(shape.canary) + 1.0 / count(shape.stable));
        let sum = |term: &dyn Fn(&Arms) -> f64| -> f64 {
            shapes.iter().filter(|shape| count(shape.canary).min(count(shape.stable)) > 0.0).map(term).sum()
        };
        let (weights, freedom) = (sum(&weight), sum(&|shape| count(shape.canary) + count(shape.stable) - 2.0));
        let fewest = sum(&|shape| count(shape.canary)).min(sum(&|shape| count(shape.stable))).min(freedom);
        (fewest >= MIN_DURATIONS).then(|| Self {
            log: sum(&|shape| weight(shape) * (mean(shape.canary) - mean(shape.stable))) / weights,
            error: (sum(&|shape| squares(shape.canary) + squares(shape.stable)) / freedom / weights).sqrt(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// `count` queries that take from half to twice `millis`, and then `errors` that fail.
    fn arm(count: u32, millis: f64, errors: u32) -> Sample {
        let durations =
            (0..count).map(|n| Sample::of(Duration::from_secs_f64(millis * [1.0, 0.5, 2.0][n as usize % 3] / 1e3)));
        let mut sum = Sample::default();
        durations.chain((0..errors).map(|_| Sample::FAILURE)).for_each(|sample| sum += sample);
        sum
    }

    /// Each shape is `(stable, canary)`, and is reported by a server of its own.
    fn verdict(shapes: &[(Sample, Sample)], is_due: bool) -> String {
        let reply = |(shape, (stable, canary)): (usize, &(Sample, Sample))| {
            let total = Arms { stable: *stable, canary: *canary };
            CanaryReply { revision: String::new(), total, shapes: [(shape.to_string(), total)].into() }
        };
        let replies = Vec::from_iter(shapes.iter().enumerate().map(reply));
        let verdict = judge(replies.iter(), &SettingsRollout::default(), is_due).1;
        format!("{verdict:?}").split('(').next().unwrap().to_owned()
    }

    #[test]
    fn an_uneven_mix_is_no_slowdown() {
        let shapes = [(arm(900, 5.0, 0), arm(30, 5.0, 0)), (arm(30, 5_000.0, 0), arm(90, 5_000.0, 0))];
        assert_eq!([verdict(&shapes, false), verdict(&shapes, true)], ["TooEarly", "Promote"]);
    }

    #[test]
    fn one_slow_shape_is_not_hidden_by_many_quick_queries() {
        assert_eq!(
            verdict(&[(arm(9_000, 5.0, 0), arm(2_100, 5.0, 0)), (arm(48, 50.0, 0), arm(12, 400.0, 0))], false),
            "RollBack"
        );
    }

    #[test]
    fn a_slowdown_that_chance_may_explain_waits_for_more_queries() {
        assert_eq!(verdict(&[(arm(9, 100.0, 0), arm(30, 170.0, 0))], true), "TooFewQueries");
        assert_eq!(verdict(&[(arm(360, 100.0, 0), arm(90, 170.0, 0))], true), "RollBack");
        assert_eq!(verdict(&[(arm(360, 100.0, 0), arm(90, 130.0, 0))], true), "Promote");
    }

    #[test]
    fn only_a_surplus_of_errors_counts() {
        assert_eq!(verdict(&[(arm(24, 5.0, 0), arm(0, 5.0, 6))], false), "RollBack");
        assert_eq!(verdict(&[(arm(360, 5.0, 40), arm(87, 5.0, 13))], true), "Promote");
        assert_eq!(verdict(&[(arm(0, 5.0, 200), arm(50, 5.0, 0))], true), "Promote");
    }

    #[test]
    fn errors_that_chance_may_explain_wait_for_more_queries() {
        assert_eq!(verdict(&[(arm(5, 5.0, 0), arm(0, 5.0, 30))], true), "TooFewQueries");
        let rare = (arm(4, 5_000.0, 0), arm(0, 5.0, 1));
        assert_eq!(verdict(&[(arm(400, 5.0, 0), arm(99, 5.0, 0)), rare], true), "TooFewQueries");
        assert_eq!(verdict(&[(arm(400, 5.0, 0), arm(99, 5.0, 2))], true), "Promote");
    }

    #[test]
    fn queries_without_their_like_are_too_few() {
        assert_eq!(verdict(&[], true), "TooFewQueries");
        assert_eq!(
            verdict(&[(arm(400, 5.0, 0), arm(0, 5.0, 0)), (arm(0, 5.0, 0), arm(99, 5.0, 0))], true),
            "TooFewQueries"
        );
    }
}
