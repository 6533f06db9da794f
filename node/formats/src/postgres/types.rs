//! The types that clients send and receive, and how ours map to them.

use std::fmt;

use arrow::datatypes::{DataType, Field};
use eddyline_api::ColumnType;
use eddyline_storage::{arrow_field, is_json, is_uuid};

/// In the order of [`TYPES`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scalar {
    Bool,
    Bytea,
    Char,
    Name,
    Int8,
    Int2,
    Int4,
    Text,
    Oid,
    Json,
    Float4,
    Float8,
    Bpchar,
    Varchar,
    Date,
    Time,
    Timestamp,
    Timestamptz,
    Interval,
    Numeric,
    Uuid,
    Jsonb,
}

/// A row of `pg_type`.
pub struct TypeInfo {
    pub scalar: Scalar,
    pub oid: u32,
    pub array_oid: u32,
    pub name: &'static str,
    pub sql_name: &'static str,
    /// In bytes; -1 if it varies.
    pub length: i16,
    pub category: &'static str,
}

const fn info(
    scalar: Scalar,
    oids: [u32; 2],
    names: [&'static str; 2],
    length: i16,
    category: &'static str,
) -> TypeInfo {
    TypeInfo { scalar, oid: oids[0], array_oid: oids[1], name: names[0], sql_name: names[1], length, category }
}

pub const TYPES: [TypeInfo; 22] = [
    info(Scalar::Bool, [16, 1000], ["bool", "boolean"], 1, "B"),
    info(Scalar::Bytea, [17, 1001], ["bytea", "bytea"], -1, "U"),
    info(Scalar::Char, [18, 1002], ["char", "\"char\""], 1, "Z"),
    info(Scalar::Name, [19, 1003], ["name", "name"], 64, "S"),
    info(Scalar::Int8, [20, 1016], ["int8", "bigint"], 8, "N"),
    info(Scalar::Int2, [21, 1005], ["int2", "smallint"], 2, "N"),
    info(Scalar::Int4, [23, 1007], ["int4", "integer"], 4, "N"),
    info(Scalar::Text, [25, 1009], ["text", "text"], -1, "S"),
    info(Scalar::Oid, [26, 1028], ["oid", "oid"], 4, "N"),
    info(Scalar::Json, [114, 199], ["json", "json"], -1, "U"),
    info(Scalar::Float4, [700, 1021], ["float4", "real"], 4, "N"),
    info(Scalar::Float8, [701, 1022], ["float8", "double precision"], 8, "N"),
    info(Scalar::Bpchar, [1042, 1014], ["bpchar", "character"], -1, "S"),
    info(Scalar::Varchar, [1043, 1015], ["varchar", "character varying"], -1, "S"),
    info(Scalar::Date, [1082, 1182], ["date", "date"], 4, "D"),
    info(Scalar::Time, [1083, 1183], ["time", "time without time zone"], 8, "D"),
    info(Scalar::Timestamp, [1114, 1115], ["timestamp", "timestamp without time zone"], 8, "D"),
    info(Scalar::Timestamptz, [1184, 1185], ["timestamptz", "timestamp with time zone"], 8, "D"),
    info(Scalar::Interval, [1186, 1187], ["interval", "interval"], 16, "T"),
    info(Scalar::Numeric, [1700, 1231], ["numeric", "numeric"], -1, "N"),
    info(Scalar::Uuid, [2950, 2951], ["uuid", "uuid"], 16, "U"),
    info(Scalar::Jsonb, [3802, 3807], ["jsonb", "jsonb"], -1, "U"),
];

/// What PostgreSQL adds to the packed precision and scale in a `numeric`'s modifier.
const MODIFIER_BASE: i32 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PgType {
    pub scalar: Scalar,
    pub is_array: bool,
    /// The precision and scale of a `numeric`, or else -1.
    pub modifier: i32,
}

impl From<Scalar> for PgType {
    fn from(scalar: Scalar) -> Self {
        Self { scalar, is_array: false, modifier: -1 }
    }
}

impl PgType {
    pub fn of_oid(oid: u32) -> Option<Self> {
        let info = TYPES.iter().find(|info| info.oid == oid || info.array_oid == oid)?;
        Some(Self { is_array: info.array_oid == oid, ..info.scalar.into() })
    }

    pub fn of_column(column_type: &ColumnType) -> Self {
        Self::of(&arrow_field("", column_type, true))
    }

    /// The narrowest type that holds all the field's values. Structs, maps and lists of them are `jsonb`. So are lists
    /// of lists, since PostgreSQL's arrays cannot be ragged.
    pub fn of(field: &Field) -> Self {
        let numeric = |precision: u8, scale: i8| Self {
            modifier: (i32::from(precision) << 16 | i32::from(scale)) + MODIFIER_BASE,
            ..Scalar::Numeric.into()
        };
        Self::from(match field.data_type() {
            _ if is_json(field) => Scalar::Jsonb,
            _ if is_uuid(field) => Scalar::Uuid,
            DataType::List(element) if !element.data_type().is_nested() => {
                return Self { is_array: true, ..Self::of(element) };
            }
            nested if nested.is_nested() => Scalar::Jsonb,
            DataType::Boolean => Scalar::Bool,
            DataType::Int8 | DataType::Int16 | DataType::UInt8 => Scalar::Int2,
            DataType::Int32 | DataType::UInt16 => Scalar::Int4,
            DataType::Int64 | DataType::UInt32 => Scalar::Int8,
            DataType::UInt64 => return numeric(20, 0),
            DataType::Decimal128(precision, scale) => return numeric(*precision, *scale),
            DataType::Decimal256(..) => Scalar::Numeric,
            DataType::Float32 => Scalar::Float4,
            DataType::Float64 => Scalar::Float8,
            DataType::Binary => Scalar::Bytea,
            DataType::Date32 => Scalar::Date,
            DataType::Time64(_) => Scalar::Time,
            DataType::Timestamp(_, None) => Scalar::Timestamp,
            DataType::Timestamp(_, Some(_)) => Scalar::Timestamptz,
            DataType::Interval(_) => Scalar::Interval,
            _ => Scalar::Text,
        })
    }

    /// That of the elements, for an array.
    pub fn info(self) -> &'static TypeInfo {
        &TYPES[self.scalar as usize]
    }

    pub fn oid(self) -> u32 {
        if self.is_array { self.info().array_oid } else { self.info().oid }
    }

    pub fn length(self) -> i16 {
        if self.is_array { -1 } else { self.info().length }
    }

    /// The precision and scale of a `numeric` that has them.
    pub fn digits(self) -> Option<(i32, i32)> {
        let packed = self.modifier.checked_sub(MODIFIER_BASE).filter(|packed| *packed >= 0)?;
        (self.scalar == Scalar::Numeric).then_some((packed >> 16, packed & 0xFFFF))
    }
}

/// The name that `format_type` gives.
impl fmt::Display for PgType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = self.digits().map(|(precision, scale)| format!("({precision},{scale})")).unwrap_or_default();
        write!(formatter, "{}{digits}{}", self.info().sql_name, if self.is_array { "[]" } else { "" })
    }
}
