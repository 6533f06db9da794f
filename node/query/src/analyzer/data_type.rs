//! Explicit casts: maps SQL type names to our types, and applies modifiers such as `varchar(10)` and `timestamp(3)`.

use arrow::datatypes::{DataType, Field};
use datafusion::common::plan_err;
use datafusion::error::Result;
use eddyline_formats::postgres::TYPES;
use sqlparser::ast::{self, ArrayElemTypeDef, CharacterLength, ExactNumberInfo, StructField, TimezoneInfo};

use super::types::{Kind, Type, Typed};
use super::unsupported;
use crate::functions::cast::Cast;
use crate::functions::decimal::{MAX_DIGITS, NUMERIC};
use crate::functions::text::SUBSTRING;
use crate::functions::time::{self, TIME};

/// `float(p)` is a `real` if `p` is at most this.
const REAL_BITS: u64 = f32::MANTISSA_DIGITS as u64;

impl Typed {
    /// `CAST(self AS target)`.
    pub fn cast_as(self, target: &ast::DataType, mode: Cast) -> Result<Self> {
        use ast::DataType::{CharVarying, CharacterVarying, Dec, Decimal, Numeric, Timestamp, Varchar};
        let ty = named_type(target)?;
        match target {
            // A cast of an integer or a decimal to plain `numeric` keeps the number of digits after the point.
            Numeric(ExactNumberInfo::None) | Decimal(ExactNumberInfo::None) | Dec(ExactNumberInfo::None) => {
                let is_written = self.ty.kind == Kind::Unknown && self.ty.parameter.is_none();
                let value = if is_written && mode == Cast::Strict { self.into_number()? } else { self };
                let exact = value.ty.digits().map_or(ty, |(whole, scale)| Type::decimal(whole, scale));
                value.cast(&exact, mode)
            }
            Varchar(Some(length)) | CharacterVarying(Some(length)) | CharVarying(Some(length)) => {
                let CharacterLength::IntegerLength { length, unit: None } = length else { return unsupported(target) };
                Ok(Self::call(
                    &SUBSTRING,
                    [self.cast(&ty, mode)?, Self::constant(1_i64), Self::constant(*length as i64)],
                ))
            }
            Timestamp(Some(digits @ ..6), _) => {
                Ok(Self::call(&time::ROUND, [self.cast(&ty, mode)?, Self::constant(10_i64.pow(6 - *digits as u32))])
                    .with(ty.kind))
            }
            _ => self.cast(&ty, mode),
        }
    }
}

fn named_type(written: &ast::DataType) -> Result<Type> {
    use ast::DataType as Sql;
    let data = match written {
        Sql::Bool | Sql::Boolean => DataType::Boolean,
        Sql::TinyInt(None) => DataType::Int8,
        Sql::SmallInt(None) | Sql::Int2(None) | Sql::Int16 => DataType::Int16,
        Sql::Int(None) | Sql::Integer(None) | Sql::Int4(None) | Sql::Int32 => DataType::Int32,
        Sql::BigInt(None) | Sql::Int8(None) | Sql::Int64 => DataType::Int64,
        Sql::TinyIntUnsigned(None) | Sql::UInt8 => DataType::UInt8,
        Sql::SmallIntUnsigned(None) | Sql::Int2Unsigned(None) | Sql::UInt16 => DataType::UInt16,
        Sql::IntUnsigned(None) | Sql::IntegerUnsigned(None) | Sql::Int4Unsigned(None) | Sql::UInt32 => DataType::UInt32,
        Sql::BigIntUnsigned(None) | Sql::Int8Unsigned(None) | Sql::UInt64 => DataType::UInt64,
        Sql::Real | Sql::Float4 | Sql::Float32 | Sql::Float(ExactNumberInfo::Precision(1..=REAL_BITS)) => {
            DataType::Float32
        }
        Sql::Float(ExactNumberInfo::None | ExactNumberInfo::Precision(_)) | Sql::Double(ExactNumberInfo::None) => {
            DataType::Float64
        }
        Sql::DoublePrecision | Sql::Float8 | Sql::Float64 => DataType::Float64,
        Sql::Numeric(digits) | Sql::Decimal(digits) | Sql::Dec(digits) => decimal(digits)?,
        Sql::Text | Sql::String(None) | Sql::Varchar(_) | Sql::CharacterVarying(_) | Sql::CharVarying(_) => {
            DataType::Utf8
        }
        Sql::Char(_) | Sql::Character(_) => return plan_err!("{written} is not supported; cast to text"),
        Sql::Bytea | Sql::Bytes(None) => DataType::Binary,
        Sql::Date => DataType::Date32,
        Sql::Time(None, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => TIME,
        Sql::Timestamp(_, TimezoneInfo::WithTimeZone | TimezoneInfo::Tz) | Sql::Datetime(None) => {
            return Ok(Type::instant());
        }
        Sql::Timestamp(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => return Ok(Type::local()),
        Sql::Interval { fields: None, precision: None } => return Ok(Type::INTERVAL),
        Sql::JSON | Sql::JSONB => return Ok(Type::JSON),
        // The size in `int[3]` is ignored, as in PostgreSQL.
        Sql::Array(ArrayElemTypeDef::SquareBracket(element, _) | ArrayElemTypeDef::AngleBracket(element))
            if !matches!(
                **element,
                Sql::Varchar(Some(_))
                    | Sql::CharacterVarying(Some(_))
                    | Sql::CharVarying(Some(_))
                    | Sql::Timestamp(Some(_), _)
            ) =>
        {
            return Ok(named_type(element)?.list());
        }
        Sql::Struct(fields, _) => DataType::Struct(fields.iter().enumerate().map(struct_field).collect::<Result<_>>()?),
        other => {
            let name = other.to_string().to_ascii_lowercase().replace("pg_catalog.", "").replace('"', "");
            let known = TYPES.iter().find(|info| info.name == name && info.name != "bpchar");
            let unknown = || unsupported(format!("the type {other}"));
            return known.map_or_else(unknown, |info| Ok(Type::of_postgres(info.scalar.into())));
        }
    };
    Ok(data.into())
}

fn struct_field((position, field): (usize, &StructField)) -> Result<Field> {
    let StructField { field_name, field_type, options: None } = field else { return unsupported(field) };
    let name = field_name.as_ref().map_or(format!("c{position}"), |name| name.value.clone());
    Ok(Field::new(name, named_type(field_type)?.data, true))
}

fn decimal(digits: &ExactNumberInfo) -> Result<DataType> {
    let (precision, scale) = match *digits {
        ExactNumberInfo::None => return Ok(NUMERIC),
        ExactNumberInfo::Precision(precision) => (precision, 0),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
    };
    if !(1..=MAX_DIGITS.into()).contains(&precision) || !(0..=precision as i64).contains(&scale) {
        return plan_err!("a numeric has 1 to {MAX_DIGITS} digits, of which none to all are after the point");
    }
    Ok(DataType::Decimal128(precision as u8, scale as i8))
}
