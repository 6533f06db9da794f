//! The tables of `pg_catalog` that psql, SQLAlchemy, the JDBC driver and Grafana read. Those that describe what Eddyline
//! does not have are empty. The only index that is shown is a primary key's.

use eddyline_formats::postgres::{PgType, TYPES, TypeInfo};
use eddyline_query::{DATABASE, OBJECTS, quote_identifier};
use serde_json::{Value, json};

use super::relations::{PUBLIC, Relation, SCHEMAS};

const HEAP: i64 = 2;
const BTREE: i64 = 403;
/// PostgreSQL's numbers for the catalog tables that clients name in a cast to `regclass`.
const CATALOGS: [(i64, &str); 4] =
    [(1_247, "pg_type"), (1_259, "pg_class"), (2_606, "pg_constraint"), (2_615, "pg_namespace")];

pub const TABLES: [(&str, &str); 28] = [
    ("pg_am", "oid int64, amname string, amtype string"),
    ("pg_attrdef", "oid int64, adrelid int64, adnum int16, adbin string"),
    (
        "pg_attribute",
        "attrelid int64, attname string, atttypid int64, attlen int16, attnum int16, atttypmod int32, \
         attndims int16, attstorage string \"p\", attcompression string \"\", attnotnull bool, atthasdef bool, \
         attidentity string \"\", attgenerated string \"\", attisdropped bool false, attcollation int64 0, \
         attstattarget int16, attacl list<string>, attfdwoptions list<string>",
    ),
    (
        "pg_class",
        "oid int64, relname string, relnamespace int64, reltype int64 0, reloftype int64 0, relowner int64 10, \
         relam int64, reltablespace int64 0, relpages int32 0, reltuples float32 -1, reltoastrelid int64 0, \
         relhasindex bool false, relpersistence string \"p\", relkind string, relnatts int16, relchecks int16 0, \
         relhasrules bool false, relhastriggers bool false, relhassubclass bool false, relrowsecurity bool false, \
         relforcerowsecurity bool false, relreplident string \"d\", relispartition bool false, relacl list<string>, \
         reloptions list<string>, relpartbound string",
    ),
    ("pg_collation", "oid int64, collname string, collnamespace int64"),
    (
        "pg_constraint",
        "oid int64, conname string, connamespace int64, contype string \"p\", condeferrable bool false, \
         condeferred bool false, convalidated bool true, conrelid int64, contypid int64 0, conindid int64, \
         conparentid int64 0, confrelid int64 0, confupdtype string, confdeltype string, conislocal bool true, \
         connoinherit bool false, coninhcount int16 0, conkey list<int16>, confkey list<int16>, conbin string",
    ),
    (
        "pg_database",
        "oid int64 5, datname string, datdba int64 10, encoding int32 6, datlocprovider string \"c\", \
         datistemplate bool false, datallowconn bool true, datcollate string \"C\", datctype string \"C.UTF-8\", \
         datlocale string, daticulocale string, daticurules string, datacl list<string>",
    ),
    ("pg_description", "objoid int64, classoid int64, objsubid int32, description string"),
    ("pg_enum", "oid int64, enumtypid int64, enumsortorder float32, enumlabel string"),
    ("pg_extension", "oid int64, extname string, extnamespace int64, extversion string"),
    (
        "pg_index",
        "indexrelid int64, indrelid int64, indnatts int16, indnkeyatts int16, indisunique bool true, \
         indnullsnotdistinct bool false, indisprimary bool true, indisclustered bool false, indisvalid bool true, \
         indisreplident bool false, indkey list<int16>, indclass list<int64>, indoption list<int16>, \
         indexprs string, indpred string",
    ),
    ("pg_inherits", "inhrelid int64, inhparent int64, inhseqno int32, inhdetachpending bool"),
    ("pg_namespace", "oid int64, nspname string, nspowner int64 10, nspacl list<string>"),
    (
        OBJECTS,
        "oid int64, kind string, name string, key string, alias string, table_name string, definition string, \
         columns list<string>",
    ),
    ("pg_opclass", "oid int64, opcname string, opcdefault bool"),
    (
        "pg_policy",
        "polname string, polrelid int64, polcmd string, polpermissive bool, polroles list<int64>, polqual string, \
         polwithcheck string",
    ),
    ("pg_publication", "oid int64, pubname string, puballtables bool"),
    ("pg_publication_namespace", "pnpubid int64, pnnspid int64"),
    ("pg_publication_rel", "prpubid int64, prrelid int64, prqual string, prattrs list<int16>"),
    ("pg_rewrite", "oid int64, rulename string, ev_class int64"),
    ("pg_roles", "oid int64 10, rolname string"),
    (
        "pg_sequence",
        "seqrelid int64, seqstart int64, seqincrement int64, seqmax int64, seqmin int64, seqcache int64, \
         seqcycle bool",
    ),
    ("pg_settings", "name string, setting string"),
    (
        "pg_statistic_ext",
        "oid int64, stxrelid int64, stxname string, stxnamespace int64, stxstattarget int16, stxkind list<string>",
    ),
    ("pg_tables", "schemaname string, tablename string, tableowner string"),
    ("pg_tablespace", "oid int64, spcname string"),
    (
        "pg_type",
        "oid int64, typname string, typnamespace int64 11, typowner int64 10, typlen int16, typtype string \"b\", \
         typcategory string, typdelim string \",\", typrelid int64 0, typelem int64 0, typarray int64 0, \
         typinput string, typnotnull bool false, typbasetype int64 0, typtypmod int32 -1, typndims int32 0, \
         typcollation int64 0, typdefault string",
    ),
    ("pg_views", "schemaname string, viewname string, viewowner string, definition string"),
];

pub fn rows(table: &str, relations: &[Relation]) -> Vec<Value> {
    let mut rows = match table {
        "pg_am" => vec![
            json!({"oid": HEAP, "amname": "heap", "amtype": "t"}),
            json!({"oid": BTREE, "amname": "btree", "amtype": "i"}),
        ],
        "pg_database" => vec![json!({"datname": DATABASE})],
        "pg_namespace" => SCHEMAS.map(|(oid, name)| json!({"oid": oid, "nspname": name})).into(),
        "pg_roles" => vec![json!({"rolname": DATABASE})],
        "pg_type" => TYPES.iter().flat_map(types).collect(),
        OBJECTS => built_in_objects(),
        _ => Vec::new(),
    };
    for relation in relations {
        rows.extend(of_relation(table, relation));
        rows.extend((!relation.key.is_empty()).then(|| of_key(table, relation)).into_iter().flatten());
    }
    rows
}

fn types(&TypeInfo { oid, array_oid, name, length, category, .. }: &TypeInfo) -> [Value; 2] {
    [
        json!({"oid": oid, "typname": name, "typlen": length, "typcategory": category, "typarray": array_oid, "typinput": format!("{name}in")}),
        json!({"oid": array_oid, "typname": format!("_{name}"), "typlen": -1, "typcategory": "A", "typelem": oid, "typinput": "array_in"}),
    ]
}

/// An object is shown by its `name`, and found by its `key` or its `alias`.
fn built_in_objects() -> Vec<Value> {
    let object = |kind, (oid, name)| json!({"oid": oid, "kind": kind, "name": name, "key": name});
    let types = TYPES.iter().flat_map(|info| [false, true].map(|is_array| PgType { is_array, ..info.scalar.into() }));
    let types = types.map(|ty| {
        let alias = format!("{}{}", ty.info().name, if ty.is_array { "[]" } else { "" });
        json!({"oid": ty.oid(), "kind": "regtype", "name": ty.to_string(), "key": ty.to_string(), "alias": alias})
    });
    types.chain(CATALOGS.map(|it| object("regclass", it))).chain(SCHEMAS.map(|it| object("regnamespace", it))).collect()
}

fn of_relation(table: &str, relation: &Relation) -> Vec<Value> {
    let Relation { oid, schema, name, columns, key, is_view, query } = relation;
    let numbered = || columns.iter().zip(1..);
    match table {
        "pg_attrdef" => numbered()
            .filter_map(|(column, number)| {
                Some(json!({"adrelid": oid, "adnum": number, "adbin": column.default.as_ref()?}))
            })
            .collect(),
        "pg_attribute" => Vec::from_iter(numbered().map(|(column, number)| {
            json!({
                "attrelid": oid,
                "attname": column.name,
                "atttypid": column.ty.oid(),
                "attlen": column.ty.length(),
                "attnum": number,
                "atttypmod": column.ty.modifier,
                "attndims": u8::from(column.ty.is_array),
                "attnotnull": !column.is_nullable,
                "atthasdef": column.default.is_some(),
            })
        })),
        "pg_class" => vec![json!({
            "oid": oid,
            "relname": name,
            "relnamespace": schema.0,
            "relam": if *is_view { 0 } else { HEAP },
            "relhasindex": !key.is_empty(),
            "relkind": if *is_view { "v" } else { "r" },
            "relnatts": columns.len(),
        })],
        "pg_tables" if !is_view => vec![json!({"schemaname": schema.1, "tablename": name, "tableowner": DATABASE})],
        "pg_views" if *is_view => {
            vec![json!({"schemaname": schema.1, "viewname": name, "viewowner": DATABASE, "definition": query})]
        }
        OBJECTS => {
            let prefix = if *schema == PUBLIC { String::new() } else { format!("{}.", schema.1) };
            let [shown, key] = [name, &name.to_lowercase()].map(|name| prefix.clone() + &quote_identifier(name));
            let table_name = (!is_view).then_some(name);
            vec![
                json!({"oid": oid, "kind": "regclass", "name": shown, "key": key, "table_name": table_name, "definition": query}),
            ]
        }
        _ => Vec::new(),
    }
}

fn of_key(table: &str, relation: &Relation) -> Vec<Value> {
    let (index, constraint, name) = (relation.index_oid(), relation.constraint_oid(), relation.key_name());
    let (numbers, count) = (Vec::from_iter(relation.key.iter().map(|position| position + 1)), relation.key.len());
    match table {
        "pg_class" => {
            vec![json!({"oid": index, "relname": name, "relnamespace": PUBLIC.0, "relam": BTREE, "relkind": "i"})]
        }
        "pg_constraint" => vec![json!({
            "oid": constraint,
            "conname": name,
            "connamespace": PUBLIC.0,
            "conrelid": relation.oid,
            "conindid": index,
            "conkey": numbers,
        })],
        "pg_index" => {
            vec![
                json!({"indexrelid": index, "indrelid": relation.oid, "indnatts": count, "indnkeyatts": count, "indkey": numbers}),
            ]
        }
        OBJECTS => {
            let columns = Vec::from_iter(relation.key_columns().map(quote_identifier));
            let (list, name, table) = (columns.join(", "), quote_identifier(&name), quote_identifier(&relation.name));
            let create = format!("CREATE UNIQUE INDEX {name} ON {table} USING btree ({list})");
            vec![
                json!({"oid": index, "kind": "index", "name": name, "definition": create, "columns": columns}),
                json!({"oid": constraint, "kind": "constraint", "name": name, "definition": format!("PRIMARY KEY ({list})")}),
            ]
        }
        _ => Vec::new(),
    }
}
