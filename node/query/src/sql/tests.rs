//! Checks that the parser accepts a randomly edited query or rejects it as a client error, and never panics.

use eddyline_api::ErrorCode;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::json;

use super::*;

/// Valid queries that cover our syntax extensions. All tokens are separated by spaces, so that they are easy to edit.
const QUERIES: [&str; 16] = [
    "SELECT a , b AS c FROM t PREWHERE a > 1 WHERE b = $text ORDER BY a DESC LIMIT 2 BY b , 1 LIMIT $n OFFSET 1",
    "SELECT * FROM ( SELECT * FROM t FINAL ORDER BY a LIMIT 1 , 2 WITH TIES ) u SETTINGS use_skip_indexes = 0",
    "SELECT DISTINCT ON ( a ) a , p . q . r , p -> 'q' ->> 0 FROM t ORDER BY a , b FETCH FIRST 3 ROWS WITH TIES",
    "EXPLAIN ANALYZE WITH w AS ( SELECT 1 AS a ) SELECT a , a FROM w UNION ALL SELECT * FROM system . files ;",
    "EXPLAIN PLAN actions = 1 SELECT count ( * ) FROM t JOIN generate_series ( 1 , 3 ) g ON g . value = t . a",
    "DELETE FROM t WHERE a IN ( SELECT a FROM u ) SETTINGS max_execution_time = 5",
    "UPDATE t SET a = a + 1 , b = $text WHERE a < $n",
    "DESCRIBE t",
    "SHOW TABLES",
    "CREATE TABLE t ( a int [ ] NOT NULL DEFAULT '{1}' , b struct < c list < text > > ) WITH ( cluster_by = 'a' )",
    "ALTER TABLE t ADD COLUMN c numeric ( 5 , 2 ) , ALTER b SET DEFAULT - 1.5 , RESET ( settings . use_primary_key )",
    "CREATE OR REPLACE VIEW v ( a ) AS SELECT a FROM t ASOF LEFT JOIN u USING ( a ) ORDER BY ALL",
    "INSERT INTO t ( a , b ) VALUES ( 1 , DEFAULT ) , ( $1 , 'x' )",
    "COPY t ( a ) FROM STDIN WITH ( FORMAT csv , HEADER , NULL 'x' )",
    "COPY ( SELECT 1 ) TO STDOUT CSV DELIMITER AS ';'",
    "DROP VIEW IF EXISTS v , w CASCADE",
];

fn parse(text: &str) -> Result<()> {
    let request = json!({"sql": text, "params": {"n": 3, "text": "'; --"}});
    let request = Request::from(serde_json::from_value::<eddyline_api::wire::QueryRequest>(request).unwrap());
    let session = crate::Session::of_postgres("me".into()).into();
    split(text)?;
    Sql::parse(&Request { session, ..request }).map(drop)
}

fn any_token() -> impl Strategy<Value = String> {
    let known = select(Vec::from_iter(QUERIES.iter().flat_map(|query| query.split(' ')))).prop_map(str::to_owned);
    prop_oneof![8 => known, 1 => r#"-?[0-9]{1,22}|\$[a-z0-9]?|["'`]\PC{0,2}["'`]?|\PC"#]
}

#[test]
fn the_queries_that_get_edited_are_valid() {
    QUERIES.iter().for_each(|query| assert_eq!(parse(query), Ok(()), "{query}"));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2_000))]

    #[test]
    fn an_edited_query_is_parsed_or_refused_as_the_senders_fault(
        query in select(&QUERIES),
        edits in prop::collection::vec((any::<Index>(), 0..4_usize, prop::collection::vec(any_token(), 0..3)), 1..4),
    ) {
        let mut tokens = Vec::from_iter(query.split(' ').map(str::to_owned));
        for (start, length, inserted) in edits {
            let start = start.index(tokens.len() + 1);
            tokens.splice(start..tokens.len().min(start + length), inserted);
        }
        if let Err(error) = parse(&tokens.join(" ")) {
            prop_assert!(matches!(error.code, ErrorCode::InvalidQuery | ErrorCode::TableNotFound), "{}", error);
        }
    }
}
