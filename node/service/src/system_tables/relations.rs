//! The tables and views that a caller may see, with PostgreSQL's types and numbers.

use eddyline_api::{Error, Result};
use eddyline_catalog::{Table, View};
use eddyline_formats::postgres::{PgType, Scalar};
use eddyline_query::{FIRST_USER_OID, default_text};

use super::parse_columns;
use crate::Service;
use crate::access::Caller;

pub const PG_CATALOG: (i64, &str) = (11, "pg_catalog");
pub const PUBLIC: (i64, &str) = (2_200, "public");
const SYSTEM: (i64, &str) = (13_000, "system");
pub const SCHEMAS: [(i64, &str); 4] = [PG_CATALOG, PUBLIC, (12_000, "information_schema"), SYSTEM];

pub struct Relation {
    pub oid: i64,
    pub schema: (i64, &'static str),
    pub name: String,
    pub columns: Vec<Attribute>,
    /// The positions of the primary key's columns, from 0.
    pub key: Vec<usize>,
    pub is_view: bool,
    /// A view's query, if it can be decrypted.
    pub query: Option<String>,
}

pub struct Attribute {
    pub name: String,
    pub ty: PgType,
    pub is_nullable: bool,
    pub default: Option<String>,
}

/// Each id has three numbers: those of the relation, of its primary key's index, and of the key's constraint.
fn oid_of(id: u64) -> i64 {
    FIRST_USER_OID + 3 * id.cast_signed()
}

impl Relation {
    pub fn index_oid(&self) -> i64 {
        self.oid + 1
    }

    pub fn constraint_oid(&self) -> i64 {
        self.oid + 2
    }

    pub fn key_name(&self) -> String {
        format!("{}_pkey", self.name)
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &str> {
        self.key.iter().map(|position| self.columns[*position].name.as_str())
    }

    fn of_table(Table { id, name, definition, .. }: Table) -> Self {
        let (spec, required) = (&definition.spec, definition.spec.key_and_version());
        let columns = spec.columns.iter().enumerate().map(|(position, column)| Attribute {
            name: column.name.clone(),
            ty: PgType::of_column(&column.column_type),
            is_nullable: column.nullable && !required.contains(&position),
            default: default_text(column),
        });
        let (columns, key) = (columns.collect(), spec.positions(&spec.primary_key));
        Self { oid: oid_of(id.0), schema: PUBLIC, name, columns, key, is_view: false, query: None }
    }

    fn of_view(View { id, name, definition }: View, query: Option<String>) -> Self {
        let columns = definition.columns.into_iter().map(|column| {
            let ty = PgType::of_oid(column.type_oid).unwrap_or(Scalar::Text.into());
            Attribute::plain(column.name, PgType { modifier: column.type_modifier, ..ty })
        });
        Self {
            oid: oid_of(id),
            schema: PUBLIC,
            name,
            columns: columns.collect(),
            key: Vec::new(),
            is_view: true,
            query,
        }
    }
}

impl Attribute {
    fn plain(name: String, ty: PgType) -> Self {
        Self { name, ty, is_nullable: true, default: None }
    }
}

/// `system` has the name and the columns of each table of that schema.
pub async fn visible(service: &Service, caller: &Caller, system: &[(&str, &str)]) -> Result<Vec<Relation>> {
    let mut relations = Vec::new();
    for table in service.catalog.tables().await?.into_iter().filter(|table| caller.may_see(&table.name)) {
        // Without its key, a table is listed without its defaults.
        relations.push(Relation::of_table(service.storage.keys.decrypted(table.clone()).await.unwrap_or(table)));
    }
    for view in service.visible_views(caller).await? {
        let query = service.decrypted_view(view.clone()).await.ok().map(|view| view.definition.query);
        relations.push(Relation::of_view(view, query));
    }
    for (oid, (name, columns)) in (SYSTEM.0 + 1..).zip(system) {
        let columns = parse_columns(columns).map_err(Error::internal)?.into_iter();
        let columns = columns.map(|(name, ty, _)| Attribute::plain(name.to_owned(), PgType::of_column(&ty))).collect();
        let name = (*name).to_owned();
        relations.push(Relation { oid, schema: SYSTEM, name, columns, key: Vec::new(), is_view: true, query: None });
    }
    Ok(relations)
}
