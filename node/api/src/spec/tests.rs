//! Tests of spec validation and schema evolution.

use super::*;
use crate::ErrorCode;
use crate::yaml::from_yaml;

fn spec(yaml: &str) -> Result<TableSpec> {
    from_yaml::<TableSpec>(yaml.as_bytes()).and_then(|spec| spec.validate().map(|()| spec))
}

#[test]
fn a_bad_spec_is_refused_by_its_cause() {
    for (yaml, cause) in [
        ("columns: []", "1 to 2000"),
        ("columns: [{name: a, type: bool}, {name: A, type: bool}]", "twice"),
        ("columns: [{name: _Eddyline_x, type: bool}]", "reserved"),
        ("columns: [{name: a, type: bool, nulable: true}]", "nulable"),
        ("columns: [{name: a, type: int64, epochUnit: ms}]", "epochUnit"),
        ("{columns: [{name: a, type: json}], clusterBy: [a]}", "cannot sort"),
        ("{columns: [{name: a, type: bool}], clusterBy: [b]}", "not a column"),
        ("{columns: [{name: a, type: bool}], input: {unknownFields: keep, keepIn: a}}", "json column"),
        ("{columns: [{name: a, type: float64}], primaryKey: [a]}", "primaryKey cannot hold float"),
        ("{columns: [{name: a, type: bool}], primaryKey: [a, A]}", "twice"),
        ("{columns: [{name: a, type: int8}], versionColumn: a}", "need a primaryKey"),
        ("{columns: [{name: a, type: int8}], primaryKey: [a], versionColumn: A}", "part of the primaryKey"),
        ("{columns: [{name: a, type: json}], indexes: [{column: a, type: bloom}]}", "indexes cannot hold"),
        ("{columns: [{name: a, type: int8}], indexes: [{column: a, type: text}]}", "needs a string"),
        ("{columns: [{name: a, type: int8}], projections: [{name: p, clusterBy: []}]}", "1 to 32 columns"),
        ("columns: [{name: a, type: string, hints: {b: int8}}]", "only to json"),
        ("columns: [{name: a, type: json, hints: {b..c: int8}}]", "not a path"),
        ("columns: [{name: a, type: json, hints: {b: json}}]", "hints are bool"),
        ("{columns: [{name: a, type: int64}], retention: {column: a, period: 1d}}", "timestamp or a date"),
        ("{columns: [{name: a, type: date}], retention: {column: a, period: 6m}}", "whole hours or days"),
        ("{columns: [{name: a, type: bool}], encryption: {key: ../x}}", "key name"),
        ("{columns: [{name: a, type: bool}], settings: {no_such: 1}}", "no_such"),
    ] {
        let error = spec(yaml).unwrap_err();
        assert!(error.message.contains(cause), "{yaml}: {error}");
    }
}

#[test]
fn a_table_only_grows() {
    let old = spec("columns: [{name: a, type: int32, nullable: false}, {name: b, type: string}]").unwrap();
    let evolve = |columns: &str| old.check_evolves_to(&spec(&format!("columns: [{columns}]")).unwrap());
    evolve("{name: a, type: int64}, {name: c, type: bool, nullable: false, default: true}, {name: b, type: string}")
        .unwrap();
    for columns in [
        "{name: a, type: int32}",
        "{name: b, type: string}, {name: a, type: int32}",
        "{name: a, type: int16}, {name: b, type: string}",
        "{name: a, type: int32}, {name: b, type: string, nullable: false}",
        "{name: a, type: int32}, {name: b, type: string}, {name: c, type: bool, nullable: false}",
    ] {
        assert_eq!(evolve(columns).unwrap_err().code, ErrorCode::IncompatibleSchema, "{columns}");
    }
}
