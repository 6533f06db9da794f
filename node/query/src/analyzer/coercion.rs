//! Type coercion: the common type of several values, for CASE, UNION, lists and comparisons, and the implicit casts to
//! a number, a boolean and so on.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;

use super::number::number;
use super::types::{Kind, Type, Typed};
use crate::functions::decimal::NUMERIC;
use crate::functions::time::{INTERVAL, TIME};

/// Casts the values to their common type. If they are all untyped strings, that type is text.
pub fn unify(values: Vec<Typed>) -> Result<Vec<Typed>> {
    let has_number = values.iter().any(|value| value.ty.data.is_numeric());
    let is_number =
        |value: &Typed| has_number && (value.ty.kind == Kind::Unknown && value.ty.is_text() || value.ty.is_path());
    let values = values.into_iter().map(|value| if is_number(&value) { value.into_number() } else { Ok(value) });
    let values = values.collect::<Result<Vec<_>>>()?;
    let common = common_type(values.iter().map(|value| &value.ty))?;
    values.into_iter().map(|value| value.to(&common)).collect()
}

pub fn common_type<'a>(mut types: impl Iterator<Item = &'a Type>) -> Result<Type> {
    let first = types.next().cloned().unwrap_or(DataType::Null.into());
    let common = types.try_fold(first, |common, next| common_of(&common, next))?;
    Ok(if common.kind == Kind::Unknown { common.with(Kind::Plain) } else { common })
}

fn common_of(left: &Type, right: &Type) -> Result<Type> {
    let either = |test: &dyn Fn(&Type) -> bool| [left, right].into_iter().find(|ty| test(ty));
    let all = |test: &dyn Fn(&Type) -> bool| test(left) && test(right);
    if let (Some(left), Some(right)) = (left.element(), right.element()) {
        return Ok(common_of(&left, &right)?.list());
    }
    Ok(match (left, right) {
        _ if left == right => left.clone(),
        (null, other) | (other, null) if null.data.is_null() => other.clone(),
        (open, path) | (path, open) if open.is_untyped() && path.is_path() => Type::TEXT,
        (open, other) | (other, open) if open.is_untyped() => other.clone(),
        _ if all(&Type::is_json) => Type::JSON.with(if left.kind == right.kind { left.kind } else { Kind::Json }),
        _ if all(&|ty| ty.data.is_numeric()) => common_number(left, right),
        _ if all(&Type::is_point_in_time) => match either(&|ty| ty.is_timestamp() && ty.kind == Kind::Plain) {
            Some(instant) => instant.clone(),
            None => Type::local(),
        },
        (text, other) | (other, text) if text.is_text() && other.data.is_temporal() => other.clone(),
        (text, other) | (other, text) if text.is_text() && (other.is_text() || other.data.is_numeric()) => Type::TEXT,
        _ => match comparison_coercion(&left.data, &right.data).filter(|_| all(&|ty| !ty.data.is_primitive())) {
            Some(common) => common.into(),
            None => return plan_err!("{left} and {right} have no common type; cast one of them"),
        },
    })
}

fn common_number(left: &Type, right: &Type) -> Type {
    let (Some((left_whole, left_scale)), Some((right_whole, right_scale))) = (left.digits(), right.digits()) else {
        let is_wide = [left, right].iter().any(|ty| ty.data == DataType::Float64);
        return if is_wide { DataType::Float64 } else { DataType::Float32 }.into();
    };
    common_integer(&left.data, &right.data).map(|data| Type::from(data).computed_from([left, right])).unwrap_or_else(
        || Type::decimal(left_whole.max(right_whole), left_scale.max(right_scale)).with(common_kind(left, right)),
    )
}

pub fn common_integer(left: &DataType, right: &DataType) -> Option<DataType> {
    if !left.is_integer() || !right.is_integer() {
        return None;
    }
    let is_unsigned = left.is_unsigned_integer() && right.is_unsigned_integer();
    let bytes = |data: &DataType| {
        data.primitive_width().map(|width| width << u8::from(!is_unsigned && data.is_unsigned_integer()))
    };
    let types = match is_unsigned {
        true => [DataType::UInt8, DataType::UInt16, DataType::UInt32, DataType::UInt64],
        false => [DataType::Int8, DataType::Int16, DataType::Int32, DataType::Int64],
    };
    types.into_iter().find(|data| data.primitive_width() == bytes(left).max(bytes(right)))
}

/// The [`Kind`] of a `numeric` that is computed from operands of the types `left` and `right`. The kind decides whether
/// the client gets the result as an integer, a float or a decimal.
pub fn common_kind(left: &Type, right: &Type) -> Kind {
    let kind =
        |ty: &Type| if ty.data.is_integer() && ty.data != DataType::UInt64 { Kind::SentAsInteger } else { ty.kind };
    match (kind(left), kind(right)) {
        (Kind::Plain, _) | (_, Kind::Plain) => Kind::Plain,
        (Kind::SentAsInteger, Kind::SentAsInteger) => Kind::SentAsInteger,
        _ => Kind::SentAsFloat,
    }
}

impl Typed {
    /// Coerces to a numeric type, for arithmetic. Text and JSON are parsed as numbers.
    pub fn into_number(self) -> Result<Self> {
        match self.literal_text().filter(|_| self.ty.kind == Kind::Unknown) {
            Some(digits) => number(digits.trim()),
            None if self.ty.data.is_numeric() => Ok(self),
            None if self.ty.is_untyped() => self.to(&Type::BIGINT),
            None if self.ty.is_text() => self.to(&Type::from(NUMERIC).with(Kind::SentAsFloat)),
            None => plan_err!("a number is needed here, not {}", self.ty),
        }
    }

    /// Coerces to `bigint`, for a count or a position.
    pub fn into_integer(self) -> Result<Self> {
        self.into_number()?.to(&Type::BIGINT)
    }

    pub fn into_double(self) -> Result<Self> {
        if self.ty.is_text() { self } else { self.into_number()? }.to(&Type::DOUBLE)
    }

    pub fn into_boolean(self) -> Result<Self> {
        match self.ty.data == DataType::Boolean || self.ty.is_untyped() || self.ty.is_json() {
            true => self.to(&Type::BOOLEAN),
            false => plan_err!("a condition must be boolean, not {}", self.ty),
        }
    }

    /// Gives an untyped literal the type text, for a context that implies no type. Other values are unchanged.
    pub fn or_text(self) -> Result<Self> {
        if self.ty.is_untyped() { self.to(&Type::TEXT) } else { Ok(self) }
    }

    /// Casts to the type in which the value is sent to a client or passed to a DataFusion function; see [`Kind`].
    pub fn into_sent_type(self) -> Result<Self> {
        let innermost = match self.ty.kind {
            Kind::SentAsInteger => Type::BIGINT,
            Kind::SentAsFloat => Type::DOUBLE,
            Kind::Path => Type::TEXT,
            Kind::Unknown => return Ok(self.with(Kind::Plain)),
            _ => return Ok(self),
        };
        let target = self.ty.around(innermost);
        self.to(&target)
    }

    /// Casts the result of a DataFusion function to the one Arrow type that we use for its SQL type. For example,
    /// `Utf8View` becomes `Utf8`.
    pub fn normalized(self) -> Result<Self> {
        let data = normal_form(&self.ty.data);
        let target = Type { data, ..self.ty.clone() };
        self.to(&target)
    }
}

fn normal_form(data: &DataType) -> DataType {
    match data {
        DataType::LargeUtf8 | DataType::Utf8View => DataType::Utf8,
        DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => DataType::Binary,
        DataType::Float16 => DataType::Float32,
        DataType::Decimal32(precision, scale) | DataType::Decimal64(precision, scale) => {
            DataType::Decimal128(*precision, *scale)
        }
        DataType::Decimal256(..) => NUMERIC,
        DataType::Date64 => DataType::Date32,
        DataType::Timestamp(TimeUnit::Microsecond, Some(zone)) if &**zone == "UTC" => data.clone(),
        DataType::Timestamp(..) => Type::instant().data,
        DataType::Time32(_) | DataType::Time64(_) => TIME,
        DataType::Duration(_) | DataType::Interval(_) => INTERVAL,
        DataType::Dictionary(_, values) => normal_form(values),
        DataType::RunEndEncoded(_, values) => normal_form(values.data_type()),
        DataType::List(element)
        | DataType::LargeList(element)
        | DataType::FixedSizeList(element, _)
        | DataType::ListView(element) => {
            DataType::List(element.as_ref().clone().with_data_type(normal_form(element.data_type())).into())
        }
        other => other.clone(),
    }
}
