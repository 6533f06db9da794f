//! Differential test: random queries on random tables must give the same rows with a random subset of the optimizations
//! as with none.
//!
//! For a long run, set `EDDYLINE_DIFFERENTIAL_QUERIES`, and point `EDDYLINE_BINARY` at a release build. Each seed makes
//! one set of [`tables`] and up to 500 [`queries`]. `EDDYLINE_DIFFERENTIAL_SEED` sets the first seed.

mod queries;
mod tables;

use std::collections::BTreeSet;

use eddyline_api::wire::Format;
use fastrand::Rng;
use queries::{AGGREGATE_SHAPE, Generator, Query, SHAPES};

use crate::server::{SWITCHES, Server, all_off, number_from};

const QUERIES_PER_SEED: u64 = 500;

/// One metric per optimization, given as substrings of its name and labels. Each must rise above 0 during the test, to
/// prove that the optimization was exercised.
const EFFECTS: [&[&str]; 18] = [
    &["scan_decisions_total", "per_group"],
    &["skipped_rows_total", "text_index"],
    &["skipped_rows_total", "projection"],
    &["scan_decisions_total", "type_hints", "\"used\""],
    &["skipped_rows_total", "file_zones"],
    &["skipped_rows_total", "granule_zones"],
    &["skipped_rows_total", "bloom"],
    &["skipped_rows_total", "condition_cache"],
    &["skipped_rows_total", "masks"],
    &["skipped_rows_total", "prewhere"],
    &["skipped_rows_total", "top_n"],
    &["scan_decisions_total", "use_primary_key", "\"used\""],
    &["scan_decisions_total", "use_skip_indexes", "\"used\""],
    &["scan_decisions_total", "lazy_final", "\"used\""],
    &["scan_decisions_total", "lazy_top_k_final", "\"used\""],
    &["scan_decisions_total", "optimize_aggregation_in_scan", "\"used\""],
    &["scan_decisions_total", "group_by_two_level_threshold", "\"used\""],
    &["column_cache_reads_total", "\"hit\""],
];

fn random_settings(random: &mut Rng) -> String {
    let mut settings = Vec::from(SWITCHES.map(|switch| format!("{switch} = {}", random.u8(..5) > 0)));
    for (setting, values) in [
        ("query_plan_min_columns_for_join_lazy_indexing", &["1", "1", "3", "0"][..]),
        ("query_plan_max_limit_for_lazy_materialization", &["0", "0", "10000", "5"]),
        ("min_filtered_ratio_for_lazy_final", &["0", "0", "0.5"]),
        ("min_rows_for_distributed_query", &["0", "1", "1500"]),
        ("group_by_two_level_threshold", &["1", "20", "100000"]),
        ("max_rows_for_lazy_final", &["10000000", "10000000", "20"]),
    ] {
        settings.push(format!("{setting} = {}", values[random.usize(..values.len())]));
    }
    settings.join(", ")
}

async fn lines(server: &Server, query: &Query, settings: &str) -> Vec<String> {
    let sql = format!("{} SETTINGS {settings}", query.sql);
    let response = server.client.query_as(&sql.as_str().into(), Format::Ndjson).await;
    let text = response.unwrap_or_else(|error| panic!("{sql}: {error}")).text().await.unwrap();
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    if !query.is_ordered {
        lines.sort_unstable();
    }
    lines
}

#[tokio::test]
async fn no_optimization_changes_an_answer() {
    let (total, first_seed) =
        (number_from("EDDYLINE_DIFFERENTIAL_QUERIES", 280), number_from("EDDYLINE_DIFFERENTIAL_SEED", 0));
    let (mut unseen_effects, mut slow_shapes) = (BTreeSet::from(EFFECTS), BTreeSet::from_iter(0..SHAPES.len()));
    let mut with_rows = 0;
    for (seed, first) in (first_seed..).zip((0..total).step_by(QUERIES_PER_SEED as usize)) {
        let (server, mut random) = (Server::start().await, Rng::with_seed(seed));
        // Most seeds use small tables, which find as many bugs in less time.
        tables::create(&server, &mut random, if seed.is_multiple_of(8) { 5_000 } else { 300 }).await;
        let mut generator = Generator::new(random.fork());
        for number in first..total.min(first + QUERIES_PER_SEED) {
            let shape = number as usize % SHAPES.len();
            let (query, settings) = (SHAPES[shape](&mut generator), random_settings(&mut random));
            let (expected, found) = (lines(&server, &query, &all_off()).await, lines(&server, &query, &settings).await);
            let first_difference = expected.iter().zip(&found).find(|(expected, found)| expected != found);
            let counts = (expected.len(), found.len());
            assert!(
                expected == found,
                "seed {seed}: {} SETTINGS {settings}\n{counts:?} rows; {first_difference:?}",
                query.sql
            );
            with_rows += u64::from(!found.is_empty());
            let fast_path = if shape == AGGREGATE_SHAPE { "ScanAggregate" } else { "Lazily" };
            if slow_shapes.contains(&shape)
                && server.explain(&format!("{} SETTINGS {settings}", query.sql)).await.contains(fast_path)
            {
                slow_shapes.remove(&shape);
            }
        }
        // The server retries a failed distributed query locally, so only this metric would show such a failure.
        assert_eq!(server.metric(&["distributed_queries_total", "failed"]).await, 0.0, "{}", server.log());
        for effect in unseen_effects.clone() {
            if server.metric(effect).await > 0.0 {
                unseen_effects.remove(effect);
            }
        }
    }
    assert!(
        unseen_effects.is_empty() && slow_shapes.is_empty(),
        "never fired: {unseen_effects:?}, shapes {slow_shapes:?}"
    );
    assert!(with_rows * 2 > total, "only {with_rows} queries gave rows");
    println!("{total} queries agreed, and {with_rows} of them gave rows");
}
