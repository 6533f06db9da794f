//! Builds three tables with the same columns and a random history of changes. In each, `id` is unique.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::server::{Server, noise, spec_with};

pub const TABLES: [&str; 3] = ["plain", "other", "keyed"];
const COLUMNS: &str = "id int64; v int64; link int32; small int8; medium int16; byte uint8; word uint16; \
    count uint32; big uint64; ratio float32; x float64; price decimal(12,2); flag bool; tag string; long string; \
    raw bytes; day date; at timestamp; doc json; list list<int32>; pair struct<n int32, s string>; body string; words string";

/// A random JSON value for the column `doc`. The values are of many types, so that they often do not fit the type that
/// a hint declares for their path.
fn json_value(random: &mut Rng) -> Value {
    let odd = json!([null, true, "true", "7", "-0", " 7", "text", "é\n", "NaN", 7.0, 2.5, -3, 300, 1e19, u64::MAX, [7], {"n": 7}]);
    if random.bool() { json!(random.u8(..9)) } else { odd[random.usize(..17)].clone() }
}

fn word(random: &mut Rng) -> String {
    match random.u8(..3) {
        0 => format!("w{}", random.u16(..300)),
        _ => ["the", "The", "Straße", "ÉCHEC", "東京"][random.usize(..5)].to_owned(),
    }
}

fn row(random: &mut Rng, id: u64, ids: u64) -> Value {
    let float = |random: &mut Rng| match random.u8(..30) {
        0 => json!("NaN"),
        1 => json!(random.choice(["Infinity", "-Infinity"])),
        2 | 3 => json!(random.choice([0.0, -0.0])),
        _ => json!(f64::from(random.i16(-200..200)) / 4.0),
    };
    let mut row = json!({
        "link": random.u64(..ids + ids / 4),
        "small": random.i8(..),
        "medium": id as i64 / 10 + random.i64(-3..3),
        "byte": random.u8(..4),
        "word": random.u16(..),
        "count": random.u32(..50),
        "big": u64::MAX - random.u64(..100),
        "ratio": float(random),
        "x": float(random),
        "price": format!("{}.{:02}", random.i32(-50..50), random.u8(..100)),
        "flag": random.bool(),
        "tag": random.choice(["", "a", "b", "é", "B"]),
        "long": format!("{}{}", "z".repeat(60), random.u8(..)),
        "raw": random.choice(["", "AA==", "/w==", "YWJj"]),
        "day": format!("20{:02}-01-01", id * 20 / ids),
        "at": 1_700_000_000 + id / 3 + random.u64(..20),
        "doc": {"n": json_value(random), "S": json_value(random), "in": {"list": [0, json_value(random)]}},
        "words": Vec::from_iter((0..random.u8(..5)).map(|_| word(random))).join([" ", ", ", "-"][random.usize(..3)]),
        "list": Vec::from_iter((0..random.u8(..3)).map(|_| random.i8(..))),
        "pair": {"n": random.u8(..9), "s": null},
    });
    row.as_object_mut().unwrap().values_mut().filter(|_| random.u8(..12) == 0).for_each(|value| *value = Value::Null);
    (row["id"], row["v"], row["body"]) =
        (json!(id), json!(random.u8(..)), json!(format!("{id}:{}", noise(random, 96))));
    row
}

pub async fn create(server: &Server, random: &mut Rng, most_rows: u64) {
    for table in TABLES {
        let rows = if table == "other" { most_rows / 5 } else { most_rows };
        let cluster_by = random.choice([&["id"][..], &["tag", "at"], &["x"], &["medium"], &[]]);
        let indexes = ["link", "word", "price", "tag"].map(|column| json!({"column": column, "type": "bloom"}));
        let mut spec = spec_with(COLUMNS, json!({"clusterBy": cluster_by, "indexes": indexes}));
        spec["indexes"].as_array_mut().unwrap().push(json!({"column": "words", "type": "text"}));
        spec["projections"] = json!([{"name": "a", "clusterBy": ["word"]}, {"name": "b", "clusterBy": ["small", "flag"]}, {"name": "c", "clusterBy": ["x"]}]);
        spec["columns"][18]["hints"] = json!({"n": "int8", "S": "string"});
        if table == "keyed" {
            (spec["primaryKey"], spec["versionColumn"]) = (json!(["id"]), json!(random.bool().then_some("v")));
        }
        server.put(table, &spec).await.unwrap();
        let (mut next_id, evolves_at) = (0, random.u8(..5));
        for (step, percent) in (0..).zip([70, 12, 10, 5, 3]) {
            if step == evolves_at {
                spec["columns"][18]["hints"] = json!({"n": "int64", "S": "string", "in.list.1": "float64"});
                spec["columns"][3]["type"] = json!("int32");
                spec["columns"].as_array_mut().unwrap().push(json!({"name": "added", "type": "int32", "default": 7}));
                server.put(table, &spec).await.unwrap();
            }
            let mut lines = Vec::new();
            for _ in 0..(rows * percent).div_ceil(100) {
                let is_again = table == "keyed" && step > 0 && random.bool();
                let id = if is_again { random.u64(..next_id) } else { next_id };
                next_id += u64::from(!is_again);
                let mut row = row(random, id, rows);
                if step >= evolves_at {
                    row["added"] = json!(random.choice([None, Some(1), Some(7), Some(9)]));
                }
                if is_again && random.u8(..4) == 0 {
                    row["_change_type"] = json!("delete");
                }
                lines.push(row.to_string());
            }
            server.post(&format!("{table}/rows"), lines.join("\n")).await.unwrap();
            change(server, random, table, step == 4).await;
        }
    }
}

async fn change(server: &Server, random: &mut Rng, table: &str, is_last: bool) {
    let condition = format!("id % {} = 1", random.u8(5..40));
    match random.u8(..if is_last { 20 } else { 6 }) {
        0 => drop(server.client.optimize(table).await.unwrap()),
        1 | 2 => _ = server.change(&format!("DELETE FROM {table} WHERE {condition}")).await,
        3 => {
            _ = server
                .change(&format!(
                    "UPDATE {table} SET x = x + 1, doc = '{{\"n\": 4}}', tag = 'b', link = id WHERE {condition}"
                ))
                .await
        }
        4 => server.convert(table).await,
        _ => {}
    }
}
