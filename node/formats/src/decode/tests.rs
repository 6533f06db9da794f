//! Tests decoding and inference in every input format.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, DictionaryArray, Float64Array, Int64Array, RecordBatch, StringArray, StructArray,
    TimestampNanosecondArray,
};
use arrow::datatypes::{Field, Int8Type};
use bytes::Bytes;
use eddyline_api::{Error, ErrorCode, Result, TableSpec};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Compression, Decoder, Input, ReadOptions, decompress, infer};
use crate::encode::JsonEncoder;

const MAX_BYTES: u64 = 1 << 24;

/// A table spec, from columns written as `name type; name type`.
fn table(columns: &str) -> TableSpec {
    let column = |column: &str| column.split_once(' ').map(|(name, kind)| json!({"name": name, "type": kind}));
    serde_json::from_value(json!({"columns": columns.split("; ").map(column).collect::<Vec<_>>()})).unwrap()
}

fn source(body: impl AsRef<[u8]>) -> Input {
    Input::Bytes(Bytes::copy_from_slice(body.as_ref()))
}

fn batches(spec: &TableSpec, body: impl AsRef<[u8]>, options: &[(&str, &str)]) -> Result<Vec<RecordBatch>> {
    let mut read_options = ReadOptions::default();
    options.iter().try_for_each(|(name, value)| read_options.set(name, value))?;
    let mut decoder = Decoder::new(source(body), &read_options, spec, eddyline_api::BadRows::Error, MAX_BYTES)?;
    std::iter::from_fn(|| decoder.next_batch().transpose()).map(|batch| Ok(batch?.0)).collect()
}

fn read_with(spec: &TableSpec, body: impl AsRef<[u8]>, options: &[(&str, &str)]) -> Result<Value> {
    let mut rows: Vec<Value> = Vec::new();
    for batch in batches(spec, body, options)? {
        let whole = StructArray::from(batch.clone());
        let field = Arc::new(Field::new_struct("row", batch.schema().fields().clone(), false));
        let mut encoder = JsonEncoder::new(&field, &whole).unwrap();
        rows.extend((0..batch.num_rows()).map(|row| serde_json::from_str::<Value>(encoder.text(row)).unwrap()));
    }
    Ok(rows.into())
}

fn read(columns: &str, body: impl AsRef<[u8]>) -> Result<Value> {
    read_with(&table(columns), body, &[])
}

fn value(kind: &str, json: &str) -> Result<Value> {
    read(&format!("v {kind}"), format!(r#"{{"v": {json}}}"#)).map(|rows| rows[0]["v"].clone())
}

#[track_caller]
fn assert_says(outcome: Result<impl std::fmt::Debug>, words: &str) -> Error {
    let error = outcome.unwrap_err();
    assert!(error.message.contains(words), "{error}");
    error
}

fn arrow_stream(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = arrow::ipc::writer::StreamWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn columnar_forms(batch: &RecordBatch) -> [Vec<u8>; 3] {
    let mut file = arrow::ipc::writer::FileWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
    let mut parquet = parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    file.write(batch).unwrap();
    parquet.write(batch).unwrap();
    [arrow_stream(batch), file.into_inner().unwrap(), parquet.into_inner().unwrap()]
}

#[test]
fn values_are_read_exactly() {
    for (kind, json, expected) in [
        ("int64", "9007199254740993", json!(9_007_199_254_740_993_i64)),
        ("int64", r#""9007199254740993""#, json!(9_007_199_254_740_993_i64)),
        ("int8", "-1.2e2", json!(-120)),
        ("uint64", "18446744073709551615", json!(u64::MAX)),
        ("decimal(20,9)", "12345678.123456789", json!("12345678.123456789")),
        ("decimal(5,2)", r#""-.500""#, json!("-0.50")),
        ("float64", "0.0", json!(0.0)),
        ("float32", "0.1", json!(0.1)),
        ("float64", "-Infinity", json!("-Infinity")),
        ("float64", r#""-nan""#, json!("NaN")),
        ("int32", r#""NA""#, Value::Null),
        ("string", r#""NA""#, json!("NA")),
        ("string", r#""\u0000\ud83d\ude00""#, json!("\0😀")),
        ("string", "1.50", json!("1.50")),
        ("bool", r#""YES""#, json!(true)),
        ("bytes", r#""AP8=""#, json!("AP8=")),
        ("date", r#""1 Mar 2024""#, json!("2024-03-01")),
        ("date", r#""13/04/2024""#, json!("2024-04-13")),
        ("date", "20240301", json!("2024-03-01")),
        ("timestamp", r#""1400-01-01T00:00:00.000001Z""#, json!("1400-01-01T00:00:00.000001Z")),
        ("timestamp", r#""2024-03-01 12:00:00+09:00""#, json!("2024-03-01T03:00:00Z")),
        ("timestamp", r#""2024-03-01 03:00:00 UTC""#, json!("2024-03-01T03:00:00Z")),
        ("timestamp", r#""Fri, 01 Mar 2024 12:05 AM -0130""#, json!("2024-03-01T01:35:00Z")),
        ("timestamp", r#""1969-12-31T23:59:59.9999999""#, json!("1969-12-31T23:59:59.999999Z")),
        ("timestamp", r#""01/Mar/2026:12:00:00 +0100""#, json!("2026-03-01T11:00:00Z")),
        ("timestamp", r#""20260301T120000.5+01:00""#, json!("2026-03-01T11:00:00.500Z")),
        ("string", r#""\ude00\ud83d\ud83d\ude00\\ud83d""#, json!("\u{fffd}\u{fffd}😀\\ud83d")),
        ("timestamp", "1696576740.25", json!("2023-10-06T07:19:00.250Z")),
        ("list<json>", r#"[{"a": 1}, 2, "x"]"#, json!([{"a": 1}, 2, "x"])),
        ("json", r#"{"a b": [1, null]}"#, json!({"a b": [1, null]})),
        ("list<struct<X int8, y string>>", r#"[{"x": 1}, null]"#, json!([{"X": 1, "y": null}, null])),
    ] {
        assert_eq!(value(kind, json), Ok(expected), "{json} as {kind}");
    }
}

#[test]
fn a_value_that_does_not_fit_is_a_row_error_with_its_cause() {
    for (kind, json, cause) in [
        ("int64", "9223372036854775808", "out of range"),
        ("int64", "1e999999999", "out of range"),
        ("int64", "1.5", "decimal places"),
        ("uint8", "-1", "out of range"),
        ("int64", r#""1,234""#, "thousands separators"),
        ("decimal(5,2)", "1.234", "decimal places"),
        ("decimal(5,2)", "1000", "out of range"),
        ("float32", "1e39", "too large"),
        ("timestamp", "1696576740250", "epochUnit"),
        ("timestamp", r#""10000-01-01""#, "9999"),
        ("timestamp", r#""2024-03-01 12:00 PST""#, "time zone"),
        ("date", r#""03/04/2024""#, "dateOrder"),
        ("date", r#""2023-02-29""#, "not a date"),
        ("date", r#""2024-03-01 12:00""#, "time of day"),
        ("bytes", r#""*""#, "base64"),
        ("string", "{}", "json column"),
        ("json", "NaN", "malformed"),
        ("list<int8>", "[1, 300]", "element 1"),
        ("struct<x int8>", r#"{"y": 1}"#, "no field"),
    ] {
        let error = assert_says(value(kind, json), cause);
        assert_eq!((error.row_errors[0].row, error.row_errors[0].column.as_deref()), (0, Some("v")));
    }
}

#[test]
fn a_default_fills_an_absent_field_and_nothing_else() {
    let spec = serde_json::from_value(json!({"columns": [{"name": "x", "type": "float64", "default": 7}]})).unwrap();
    let rows = read_with(&spec, r#"[{"x": 0.0}, {"x": null}, {}]"#, &[]);
    assert_eq!(rows, Ok(json!([{"x": 0.0}, {"x": null}, {"x": 7.0}])));
}

#[test]
fn an_unknown_field_fails_is_ignored_or_is_kept() {
    let with_input = |input| {
        let spec =
            json!({"columns": [{"name": "k", "type": "int8"}, {"name": "extra", "type": "json"}], "input": input});
        read_with(&serde_json::from_value(spec).unwrap(), r#"{"k": 1, "new": [2], "extra": {"own": 3}}"#, &[])
    };
    assert_says(with_input(json!({})), "column \"new\": the table has no such column");
    assert_eq!(with_input(json!({"unknownFields": "ignore"})), Ok(json!([{"k": 1, "extra": {"own": 3}}])));
    let kept = with_input(json!({"unknownFields": "keep", "keepIn": "extra"}));
    assert_eq!(kept, Ok(json!([{"k": 1, "extra": {"own": 3, "new": [2]}}])));
}

#[test]
fn csv_as_people_save_it_gives_the_same_rows() {
    let expected = json!([{"k": 1, "s": ""}, {"k": 2, "s": null}, {"k": null, "s": "é,\"x\"\n;"}]);
    let clean = "k,s\n1,\"\"\n2,\nNA,\"é,\"\"x\"\"\n;\"\n";
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for body in [
        clean.into(),
        format!("\u{feff}{clean}").into(),
        format!("Monthly report\n\n{clean}\n\n").into(),
        "k,s\r\n1,\"\"\r\n\r\n2,\r\nNULL,\"é,\"\"x\"\"\n;\"".into(),
        "sep=;\nS;K;\n\"\";1;\n;2;\n\"é,\"\"x\"\"\n;\";;\n".into(),
        "k\ts\r1\t\"\"\r2\t\r\t\"é,\"\"x\"\"\n;\"\r".into(),
        utf16(&format!("\u{feff}{clean}")),
    ] {
        assert_eq!(read("k int8; s string", &body).as_ref(), Ok(&expected), "{:?}", String::from_utf8_lossy(&body));
    }
    for marked in [format!("\u{feff}{clean}").into(), utf16(&format!("\u{feff}{clean}"))] {
        assert_eq!(read_with(&table("k int8; s string"), marked, &[("encoding", "latin1")]).as_ref(), Ok(&expected));
    }
    for text in [clean, "名前,k\nx,1\n"] {
        let unmarked = read("k int8; s string", utf16(text)).unwrap_err();
        assert!(unmarked.message.contains("encoding=utf-16le"), "{unmarked}");
    }
    assert_eq!(read_with(&table("k int8; s string"), utf16(clean), &[("encoding", "utf-16le")]), Ok(expected));
    let options =
        [("header", "false"), ("delimiter", ":"), ("null", "-"), ("dateOrder", "dmy"), ("encoding", "latin1")];
    let rows = read_with(&table("d date; s string"), b"03/04/2024:\xE9\n-:-\n", &options);
    assert_eq!(rows, Ok(json!([{"d": "2024-04-03", "s": "é"}, {"d": null, "s": null}])));
}

#[test]
fn with_one_column_a_blank_line_is_a_null() {
    for body in ["s\na\n\n\"\"\n\n", "s\r\na\r\n\r\n\"\"\r\n\r\n"] {
        assert_eq!(read("s string", body), Ok(json!([{"s": "a"}, {"s": null}, {"s": ""}, {"s": null}])));
    }
}

#[test]
fn json_may_be_an_array_lines_or_objects_in_a_row() {
    for body in
        ["[{\"k\":1},\n {\"K\":2}]", "{\"k\":1}\r\n\r\n{\"k\":2}", "{\"k\":1}{\"k\":2}", "{\n\"k\":1\n}\n{\n\"k\":2\n}"]
    {
        assert_eq!(read("k int8", body), Ok(json!([{"k": 1}, {"k": 2}])), "{body}");
    }
}

#[test]
fn broken_text_is_refused_with_its_cause() {
    let deep = format!("{{\"s\": {}{}}}", "[".repeat(10_000), "]".repeat(10_000));
    for (body, cause) in [
        (&b"k,s1,a2,b"[..], "--data-binary"),
        (b"1,a\n2,b\n", "header=false"),
        (b"k,K\n1,2\n", "twice"),
        (b"k,s\n1,\"a\n2,b\n", "never closed"),
        (b"k,s\n1,a,b\n", "3 fields instead of 2"),
        (b"k,s\n1\n", "1 fields instead of 2"),
        (b"k,s\n1,\xE9\n", "encoding="),
        (b"[{\"k\":1},", "cut short"),
        (b"[1]", "not a JSON object"),
        (b"{\"k\":1,\"K\":2}", "twice"),
        (b"{\"k\":1}\n{\"k\":\n{\"k\":3}", "1 row is invalid; row 1"),
        (deep.as_bytes(), "at most 100 deep"),
        (b"PK\x03\x04", "ZIP"),
        (b"", "empty"),
    ] {
        assert_says(read("k int8; s string", body), cause);
    }
}

#[test]
fn every_type_comes_back_unchanged_from_arrow_and_parquet() {
    let columns = "b bool; i int8; u uint64; f float32; d decimal(20,9); s string; y bytes; a date; t timestamp; \
                   j json; l list<struct<x float64, j json, y bytes, t timestamp>>";
    let rows = json!([
        {"b": true, "i": -1, "u": u64::MAX, "f": "NaN", "d": "1.000000001", "s": "", "y": "AP8=", "a": "0001-01-01",
         "t": "9999-12-31T23:59:59.999999Z", "j": "NA", "l": [{"x": "-Infinity", "j": {"k": [1]}, "y": "", "t": null}, null]},
        {"b": null, "i": null, "u": null, "f": null, "d": null, "s": null, "y": null, "a": null, "t": null, "j": null, "l": null},
    ]);
    for body in columnar_forms(&batches(&table(columns), rows.to_string(), &[]).unwrap()[0]) {
        assert_eq!(read(columns, &body).as_ref(), Ok(&rows));
        assert_eq!(infer([Ok(source(body))], &ReadOptions::default(), MAX_BYTES), Ok(table(columns)));
    }
}

#[test]
fn arrow_columns_of_other_types_are_converted_or_refused_like_text() {
    let one = |kind: &str, values: ArrayRef| {
        read(&format!("v {kind}"), arrow_stream(&RecordBatch::try_from_iter([("V", values)]).unwrap()))
            .map(|rows| rows[1]["v"].clone())
    };
    assert_eq!(
        one("timestamp", Arc::new(TimestampNanosecondArray::from(vec![0, -1]))),
        Ok(json!("1969-12-31T23:59:59.999999Z"))
    );
    assert_eq!(one("string", Arc::new(DictionaryArray::<Int8Type>::from_iter(["a", "b"]))), Ok(json!("b")));
    assert_eq!(one("int8", Arc::new(StringArray::from(vec!["1", "2"]))), Ok(json!(2)));
    let mut map =
        arrow::array::MapBuilder::new(None, arrow::array::Int8Builder::new(), arrow::array::StringBuilder::new());
    for key in [1, 2] {
        map.keys().append_value(key);
        map.values().append_value("a");
        map.append(true).unwrap();
    }
    assert_eq!(one("json", Arc::new(map.finish())), Ok(json!({"2": "a"})));
    assert_says(one("int8", Arc::new(Int64Array::from(vec![1, 300]))), "row 1, column \"v\"");
    assert_says(one("int8", Arc::new(Float64Array::from(vec![1.0, 1.5]))), "row 1, column \"v\"");
    assert_says(one("string", Arc::new(BinaryArray::from_iter_values([b"a", b"\xFF"]))), "not UTF-8");
}

#[test]
fn inference_loses_nothing() {
    let csv = "n,code,x,wide,flag,day,at,mixed,none\n1,007,1.5,12345678901234567890.5,true,2024-03-01,2024-03-01,1,\n\
               NA,8,2,1,FALSE,13/04/2024,2024-03-01 12:00,a,\n";
    let expected = "n int64; code string; x float64; wide decimal(38,1); flag bool; day date; at timestamp; mixed string; none string";
    assert_eq!(infer([Ok(source(format!("Title\n{csv}")))], &ReadOptions::default(), MAX_BYTES), Ok(table(expected)));
    for (number, kind) in [
        ("0.30000000000000004", "float64"),
        ("0.10000000000000001", "float64"),
        ("99999999999999.99", "decimal(38,2)"),
        ("1.000000000000000056e-01", "float64"),
        ("1.2345678901234567890123E5", "string"),
    ] {
        let spec = infer([Ok(source(format!("x\n{number}\n")))], &ReadOptions::default(), MAX_BYTES);
        assert_eq!(spec, Ok(table(&format!("x {kind}"))));
    }
    let json = [r#"{"a": "1", "b": 18446744073709551615}"#, r#"{"B": 1, "c": [1]}"#].map(|body| Ok(source(body)));
    assert_eq!(infer(json, &ReadOptions::default(), MAX_BYTES), Ok(table("a string; b uint64; c json")));
}

#[test]
fn files_that_disagree_on_a_number_type_get_one_that_rounds_nothing() {
    let file = |values: ArrayRef| arrow_stream(&RecordBatch::try_from_iter([("v", values)]).unwrap());
    let floats = file(Arc::new(Float64Array::from(vec![1.5])));
    for (integer, kind, stored) in [(7, "float64", json!(7.0)), ((1 << 53) + 1, "string", json!("9007199254740993"))] {
        let integers = file(Arc::new(Int64Array::from(vec![integer])));
        for files in [[&integers, &floats], [&floats, &integers]] {
            let spec = infer(files.map(|file| Ok(source(file))), &ReadOptions::default(), MAX_BYTES).unwrap();
            assert_eq!(spec, table(&format!("v {kind}")));
            assert_eq!(read_with(&spec, &integers, &[]).unwrap()[0]["v"], stored);
            assert!(read_with(&spec, &floats, &[]).is_ok());
        }
    }
}

#[test]
fn a_header_is_not_taken_for_a_title_when_that_would_cost_a_row() {
    let with_gaps = "id,,\n1,a,b\n2,c,d\n";
    let refusal = infer([Ok(source(with_gaps))], &ReadOptions::default(), MAX_BYTES).unwrap_err();
    assert!(refusal.message.contains("--header true"), "{refusal}");
    for (csv, header, columns) in [
        (",v\n0,10\n1,20\n", None, "column1 int64; v int64"),
        (with_gaps, Some(true), "id int64; column2 string; column3 string"),
        ("c\n1e5\n9007199254740993\n", None, "c string"),
    ] {
        let mut spec = infer([Ok(source(csv))], &ReadOptions { header, ..ReadOptions::default() }, MAX_BYTES).unwrap();
        spec.columns.sort_by_key(|column| table(columns).position(&column.name));
        assert_eq!(spec, table(columns));
    }
}

#[test]
fn a_title_as_wide_as_the_header_is_skipped_or_refused_but_never_a_header() {
    let inferred = |csv: &str| infer([Ok(source(csv))], &ReadOptions::default(), MAX_BYTES);
    assert_eq!(inferred("Sales, by town\r\n\r\nk,v\r\n0,a\r\n"), Ok(table("k int64; v string")));
    for csv in ["Sales, by town\nk,v\n0,a\n", "Sales,towns\n\nk,v\n0,a\n"] {
        assert!(inferred(csv).unwrap_err().message.contains("create the table first"));
        assert_eq!(read("k int64; v string", csv), Ok(json!([{"k": 0, "v": "a"}])));
    }
    assert_eq!(inferred("k,v\nNA,a\n0,b\n"), Ok(table("k int64; v string")));
}

#[test]
fn decompression_stops_as_soon_as_it_is_refused() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&[0; 1 << 20]).unwrap();
    let (gigabytes, mut largest) = (encoder.finish().unwrap().repeat(2_048), 0);
    let outcome = decompress(gigabytes.into(), Compression::Detect, |bytes| {
        largest = bytes;
        if bytes > 1 << 20 { Err(Error::too_large("it", 1 << 20, "")) } else { Ok(()) }
    });
    assert_eq!((outcome.unwrap_err().code, largest), (ErrorCode::TooLarge, 2 << 20));
}

const KINDS: [&str; 12] = [
    "bool",
    "int8",
    "uint64",
    "float32",
    "float64",
    "decimal(38,10)",
    "string",
    "bytes",
    "date",
    "timestamp",
    "list<int16>",
    "struct<a date>",
];

/// Random text that resembles a number, a time or a piece of JSON.
fn any_value() -> impl Strategy<Value = String> {
    let number = r"[-+]?[0-9]{1,42}(\.[0-9]{0,42})?([eE][-+]?[0-9]{1,12})?";
    let time = r"[-+]?[0-9]{1,6}[-/. ]([0-9]{1,2}|Mar)[-/. ][0-9]{1,4}([T ][0-9]{1,2}(:[0-9]{2}){1,2}(\.[0-9]{1,12})?( ?(Z|pm|[-+][0-9]{2}:?[0-9]{2}))?)?";
    let soup = r#"([-+.:/,eETZ %$()\[\]{}"\\]|[0-9]{1,4}|"a":|null|true|NaN|inf|\\ud800|\PC){0,10}"#;
    prop_oneof![number, time, soup]
}

/// Rows of `any_value`, formatted as CSV or JSON.
fn any_rows() -> impl Strategy<Value = String> {
    let rows = prop::collection::vec((any_value(), any_value()), 0..4);
    (rows, prop::sample::select(&[",", ";", "\t", "json"])).prop_map(|(rows, separator)| match separator {
        "json" => rows.iter().map(|(a, b)| format!("{{\"a\": {a}, \"b\": {}}}\n", json!(b))).collect(),
        _ => rows.iter().fold(format!("a{separator}b\n"), |text, (a, b)| format!("{text}{a}{separator}{b}\n")),
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(500))]

    #[test]
    fn damaged_input_is_read_or_refused_as_the_senders_fault(form in 0..5_usize, edits in prop::collection::vec((any::<usize>(), any::<u8>()), 1..4)) {
        let (spec, json) = (table("t timestamp; s string; l list<decimal(5,2)>"), r#"[{"t": "2024-03-01 12:00 +09:00", "s": "é", "l": [1.5]}]"#);
        let text = [json.into(), "t,s,l\n1 Mar 2024 1:00 pm,\"é\",[2e1]\n".into()];
        let mut body = columnar_forms(&batches(&spec, json, &[]).unwrap()[0]).into_iter().chain(text).nth(form).unwrap();
        for (position, byte) in edits {
            let position = position % body.len();
            body[position] = byte;
        }
        let status = read_with(&spec, body, &[]).map_or_else(|error| error.code.http_status(), |_| 200);
        prop_assert!([200, 400, 413].contains(&status));
    }

    #[test]
    fn a_table_inferred_from_any_text_takes_it_or_blames_the_sender(body in any_rows()) {
        let outcome = infer([Ok(source(&body))], &ReadOptions::default(), MAX_BYTES).and_then(|spec| read_with(&spec, &body, &[]));
        prop_assert!([200, 400].contains(&outcome.map_or_else(|error| error.code.http_status(), |_| 200)));
    }

    #[test]
    fn any_value_is_refused_or_reads_back_from_its_own_output(kind in prop::sample::select(&KINDS), value in any_value()) {
        let (columns, quoted) = (format!("v {kind}"), format!("v\n\"{}\"\n", value.replace('"', "\"\"")));
        for body in [format!(r#"{{"v": {value}}}"#), json!({"v": value}).to_string(), quoted] {
            match read(&columns, body) {
                Ok(rows) => prop_assert_eq!(read(&columns, rows.to_string()), Ok(rows)),
                Err(error) => prop_assert_eq!(error.code.http_status(), 400, "{}", error),
            }
        }
    }

    #[test]
    fn quoted_csv_fields_are_read_as_written(rows in prop::collection::vec(["[a,;\t\"\r\n é|\\\\]{0,6}"; 2], 1..5)) {
        let quote = |field: &String| format!("\"{}\"", field.replace('"', "\"\""));
        let lines: String = rows.iter().map(|[a, b]| format!("{},{}\r\n", quote(a), quote(b))).collect();
        let expected: Value = rows.iter().map(|[a, b]| json!({"a": a, "b": b})).collect();
        prop_assert_eq!(read("a string; b string", format!("a,b\r\n{lines}")), Ok(expected));
    }
}
