//! Tests of parsing, printing and widening column types.

use proptest::prelude::*;

use super::*;

fn any_type() -> impl Strategy<Value = ColumnType> {
    let simple = prop::sample::select(SIMPLE_TYPES.map(|(_, simple)| simple).to_vec());
    let decimal = (1..=38_u8, 0..=38_u8).prop_map(|(p, s)| ColumnType::Decimal { precision: p, scale: s.min(p) });
    prop_oneof![simple, decimal].prop_recursive(4, 16, 3, |inner| {
        let fields = prop::collection::btree_map("[a-zé \",<>]{1,5}", inner.clone(), 1..4);
        prop_oneof![
            inner.prop_map(|element| ColumnType::List(Box::new(element))),
            fields.prop_map(|fields| ColumnType::Struct(fields.into_iter().collect())),
        ]
    })
}

proptest! {
    #[test]
    fn a_printed_type_parses_back(column_type in any_type()) {
        prop_assert_eq!(column_type.to_string().parse(), Ok(column_type));
    }

    #[test]
    fn a_cut_nested_type_is_an_error(column_type in any_type(), keep in 0..200_usize) {
        let text = format!("list<{column_type}>");
        let cut: String = text.chars().take(keep.min(text.chars().count() - 1)).collect();
        prop_assert!(cut.parse::<ColumnType>().is_err());
    }

    #[test]
    fn an_edited_type_is_refused_or_prints_as_what_it_parsed_to(
        column_type in any_type(),
        (start, length) in (any::<prop::sample::Index>(), 0..4_usize),
        inserted in r#"(list<|struct<|decimal\(|int8|[<>(),"' ]|-?[0-9]{1,22}|\PC){0,3}"#,
    ) {
        let mut text: Vec<_> = column_type.to_string().chars().collect();
        let start = start.index(text.len());
        text.splice(start..text.len().min(start + length), inserted.chars());
        if let Ok(parsed) = String::from_iter(text).parse::<ColumnType>() {
            prop_assert_eq!(parsed.to_string().parse(), Ok(parsed));
        }
    }
}

#[test]
fn errors_name_the_rule() {
    let deep = format!("{}bool{}", "list<".repeat(10_000), ">".repeat(10_000));
    for (text, rule) in [("int", "int64"), ("decimal(39,0)", "38"), ("struct<a bool, A bool>", "name"), (&deep, "16")] {
        assert!(text.parse::<ColumnType>().unwrap_err().contains(rule));
    }
}

#[test]
fn only_exact_widenings_are_allowed() {
    let widens = |old: &str, new: &str| old.parse::<ColumnType>().unwrap().widens_to(&new.parse().unwrap());
    let exact = [
        ("int8", "int64"),
        ("uint32", "int64"),
        ("int32", "float64"),
        ("int64", "decimal(19,0)"),
        ("decimal(5,2)", "decimal(7,3)"),
        ("list<float32>", "list<float64>"),
    ];
    for (old, new) in exact {
        assert!(widens(old, new) && !widens(new, old), "{old} to {new}");
    }
    let lossy = [("int8", "uint64"), ("int64", "float64"), ("decimal(5,2)", "decimal(5,3)"), ("int64", "string")];
    for (old, new) in lossy {
        assert!(!widens(old, new), "{old} to {new}");
    }
}
