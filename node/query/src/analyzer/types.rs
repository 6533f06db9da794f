//! SQL types and typed expressions. SQL distinguishes more types than Arrow does, so a [`Type`] is an Arrow type plus a
//! [`Kind`].

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, lit};
use eddyline_api::ColumnType;
use eddyline_formats::postgres::{PgType, Scalar};
use eddyline_storage::{is_json, is_uuid};

use crate::expr::simplify::simplified;
use crate::functions::decimal::{MAX_DIGITS, NUMERIC};
use crate::functions::list::list_of;
use crate::functions::time::{INTERVAL, TIME, timestamp_type};
use crate::functions::{Function, float};

/// The most digits after the point for which [`Type::checked_decimal`] always picks a `Decimal128`. Of that type's 38
/// digits, at least 30 then remain for the whole part.
const MAX_NARROW_SCALE: u8 = 8;

#[derive(Debug, Clone, PartialEq)]
pub struct Type {
    pub data: DataType,
    /// Tells apart the SQL types that share the Arrow type `data`. For a list, it describes the elements.
    pub kind: Kind,
    /// For a JSON column, the type of each path that has a hint.
    pub hints: Option<Arc<BTreeMap<String, ColumnType>>>,
    /// Whether this `int64` would be a 32-bit `integer` in PostgreSQL, as the constant `1` would. This matters to
    /// `sum`: the sum of `integer` values is a `bigint` rather than a `numeric`, so `sum(1) / 2` is integer division.
    /// For a list, the flag describes the elements.
    pub is_widened: bool,
    /// For a parameter of a statement that is being described: where to record the type that it is first cast to.
    pub parameter: Option<Arc<OnceLock<PgType>>>,
}

/// Distinguishes the SQL types that share an Arrow type. "Sent" refers to the type that a client gets.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// An untyped string literal or NULL. It takes the type that its context requires.
    Unknown,
    Json,
    /// JSON from a dotted path such as `doc.a.b`. It coerces to text or to a number, and is sent as text.
    Path,
    /// JSON that coerces to text or to a number, as a `Path` does, but is sent to the client as JSON. For example,
    /// `max(doc.a)` has this kind.
    PathValue,
    /// Text that is a UUID in its usual spelling.
    Uuid,
    /// A timestamp without time zone.
    Local,
    /// A whole number that is sent to the client as an `int64`, though it is computed in another type. For example,
    /// `sum(id)` is computed as a `numeric`. A `numeric` that comes from a decimal column or an explicit cast never has
    /// this kind: it is `Plain`, and is sent as a decimal.
    SentAsInteger,
    /// A `numeric` that is computed exactly, but sent as the nearest `float64`, such as `avg(id)` or `id * 1.5`.
    SentAsFloat,
    /// The number of a table, a schema or a type, as a cast to `regclass` gives. As text, it is the object's name.
    ObjectId,
}

impl From<DataType> for Type {
    fn from(data: DataType) -> Self {
        Self::of(data, Kind::Plain)
    }
}

impl Type {
    pub const BOOLEAN: Self = Self::of(DataType::Boolean, Kind::Plain);
    pub const BIGINT: Self = Self::of(DataType::Int64, Kind::Plain);
    pub const DOUBLE: Self = Self::of(DataType::Float64, Kind::Plain);
    pub const TEXT: Self = Self::of(DataType::Utf8, Kind::Plain);
    pub const JSON: Self = Self::of(DataType::Utf8, Kind::Json);
    pub const UUID: Self = Self::of(DataType::Utf8, Kind::Uuid);
    pub const INTERVAL: Self = Self::of(INTERVAL, Kind::Plain);

    const fn of(data: DataType, kind: Kind) -> Self {
        Self { data, kind, hints: None, is_widened: false, parameter: None }
    }

    /// Whether PostgreSQL would have an integer of at most 32 bits here.
    pub fn is_small_integer(&self) -> bool {
        self.is_widened || (self.data.is_integer() && self.data.primitive_width() < Some(8))
    }

    /// Sets `is_widened` on this type, which is the result of an operation on `operands`. The flag says that PostgreSQL
    /// would have a 32-bit `integer` here. It is true for an `int64` whose operands are all untyped or
    /// [small](Self::is_small_integer).
    pub fn computed_from<'a>(self, operands: impl IntoIterator<Item = &'a Self>) -> Self {
        let is_small = |operand: &Self| operand.innermost().is_small_integer() || operand.is_untyped();
        Self { is_widened: self.innermost().data == DataType::Int64 && operands.into_iter().all(is_small), ..self }
    }

    /// Whether a value of this type is a float, or may have one inside it.
    pub fn holds_floats(&self) -> bool {
        match &self.data {
            DataType::List(field) | DataType::Map(field, _) => Self::of_field(field).holds_floats(),
            DataType::Struct(fields) => fields.iter().any(|field| Self::of_field(field).holds_floats()),
            other => other.is_floating(),
        }
    }

    pub fn of_field(field: &Field) -> Self {
        let kind = match field.data_type() {
            DataType::List(element) => Self::of_field(element).kind,
            _ if is_json(field) => Kind::Json,
            _ if is_uuid(field) => Kind::Uuid,
            _ => Kind::Plain,
        };
        Self::from(field.data_type().clone()).with(kind)
    }

    pub fn of_postgres(ty: PgType) -> Self {
        let scalar = match ty.scalar {
            Scalar::Bool => Self::BOOLEAN,
            Scalar::Bytea => DataType::Binary.into(),
            Scalar::Int2 => DataType::Int16.into(),
            Scalar::Int4 => DataType::Int32.into(),
            Scalar::Int8 | Scalar::Oid => Self::BIGINT,
            Scalar::Float4 => DataType::Float32.into(),
            Scalar::Float8 => Self::DOUBLE,
            Scalar::Numeric => NUMERIC.into(),
            Scalar::Date => DataType::Date32.into(),
            Scalar::Time => TIME.into(),
            Scalar::Timestamp => Self::local(),
            Scalar::Timestamptz => Self::instant(),
            Scalar::Interval => Self::INTERVAL,
            Scalar::Json | Scalar::Jsonb => Self::JSON,
            Scalar::Text | Scalar::Varchar | Scalar::Bpchar | Scalar::Name | Scalar::Char => Self::TEXT,
            Scalar::Uuid => Self::UUID,
        };
        if ty.is_array { scalar.list() } else { scalar }
    }

    pub fn in_postgres(&self) -> PgType {
        let ty = PgType::of(&Field::new("", self.data.clone(), true));
        match ty.scalar {
            Scalar::Text if self.holds_json() => PgType { scalar: Scalar::Jsonb, ..ty },
            Scalar::Text if self.kind == Kind::Uuid => PgType { scalar: Scalar::Uuid, ..ty },
            Scalar::Timestamptz if self.kind == Kind::Local => PgType { scalar: Scalar::Timestamp, ..ty },
            _ => ty,
        }
    }

    pub fn instant() -> Self {
        timestamp_type(&[]).into()
    }

    pub fn local() -> Self {
        Self::instant().with(Kind::Local)
    }

    /// The decimal type with `whole` digits before the point and `scale` after it, or [`NUMERIC`] if that is over 38
    /// digits.
    pub fn decimal(whole: u8, scale: u8) -> Self {
        if whole + scale <= MAX_DIGITS { DataType::Decimal128((whole + scale).max(1), scale as i8) } else { NUMERIC }
            .into()
    }

    /// Like [`Self::decimal`], for a result that is checked for overflow at run time, so that its type need not hold
    /// every possible value. If `scale` is at most [`MAX_NARROW_SCALE`], `whole` is reduced as far as needed to fit a
    /// `Decimal128`.
    pub fn checked_decimal(whole: u8, scale: u8) -> Self {
        Self::decimal(if scale <= MAX_NARROW_SCALE { whole.min(MAX_DIGITS - scale) } else { whole }, scale)
    }

    pub fn with(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn list(&self) -> Self {
        Self { is_widened: self.is_widened, ..Self::of(list_of(self.data.clone()), self.kind) }
    }

    pub fn element(&self) -> Option<Self> {
        if let DataType::List(element) = &self.data {
            Some(Self { is_widened: self.is_widened, ..Self::of(element.data_type().clone(), self.kind) })
        } else {
            None
        }
    }

    /// The element type under all levels of list, or this type itself if it is not a list.
    pub fn innermost(&self) -> Self {
        self.element().map_or_else(|| self.clone(), |element| element.innermost())
    }

    /// Wraps `innermost` in as many levels of list as this type has.
    pub fn around(&self, innermost: Self) -> Self {
        match self.element() {
            Some(element) => element.around(innermost).list(),
            None => innermost,
        }
    }

    /// For an integer or a decimal: the maximum number of digits before the point, and the scale.
    pub fn digits(&self) -> Option<(u8, u8)> {
        Some(match self.data {
            DataType::Int8 | DataType::UInt8 => (3, 0),
            DataType::Int16 | DataType::UInt16 => (5, 0),
            DataType::Int32 | DataType::UInt32 => (10, 0),
            DataType::Int64 => (19, 0),
            DataType::UInt64 => (20, 0),
            DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
                (precision.saturating_sub(scale.unsigned_abs()).min(MAX_DIGITS), scale.unsigned_abs())
            }
            _ => return None,
        })
    }

    /// Whether this is the type of an untyped literal or NULL, which coerces to any type.
    pub fn is_untyped(&self) -> bool {
        self.kind == Kind::Unknown || self.data.is_null()
    }

    pub fn holds_json(&self) -> bool {
        matches!(self.kind, Kind::Json | Kind::Path | Kind::PathValue)
    }

    pub fn is_json(&self) -> bool {
        self.data == DataType::Utf8 && self.holds_json()
    }

    pub fn is_path(&self) -> bool {
        self.is_json() && self.kind != Kind::Json
    }

    pub fn is_text(&self) -> bool {
        self.data == DataType::Utf8
    }

    pub fn is_list(&self) -> bool {
        matches!(self.data, DataType::List(_))
    }

    pub fn is_timestamp(&self) -> bool {
        matches!(self.data, DataType::Timestamp(..))
    }

    /// A date or a timestamp.
    pub fn is_point_in_time(&self) -> bool {
        self.is_timestamp() || self.data == DataType::Date32
    }
}

/// The SQL name of the type, for error messages.
impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(element) = self.element() {
            return write!(formatter, "{element}[]");
        }
        formatter.write_str(match &self.data {
            _ if self.is_untyped() => "unknown",
            _ if self.kind == Kind::Json => "json",
            _ if self.kind == Kind::Uuid => "uuid",
            _ if self.kind == Kind::Local => "timestamp",
            DataType::Boolean => "boolean",
            DataType::Int8 => "tinyint",
            DataType::Int16 => "smallint",
            DataType::Int32 => "integer",
            DataType::Int64 => "bigint",
            DataType::Float32 => "real",
            DataType::Float64 => "double precision",
            DataType::Utf8 => "text",
            DataType::Binary => "bytea",
            DataType::Date32 => "date",
            DataType::Timestamp(..) => "timestamptz",
            DataType::Struct(_) => "struct",
            DataType::Map(..) => "map",
            &TIME => "time",
            &INTERVAL => "interval",
            data if data.is_decimal() => "numeric",
            other => return formatter.write_str(&other.to_string().to_lowercase()),
        })
    }
}

/// An analyzed expression and its SQL type.
#[derive(Debug, Clone, PartialEq)]
pub struct Typed {
    pub expr: Expr,
    pub ty: Type,
}

impl Typed {
    /// Pairs `expr` with its type, and simplifies it. A constant expression becomes a literal.
    pub fn new(expr: Expr, ty: Type) -> Self {
        Self { expr: simplified(expr), ty }
    }

    pub fn constant(value: impl Into<ScalarValue>) -> Self {
        let value = value.into();
        Self { ty: value.data_type().into(), expr: lit(value) }
    }

    /// Applies [`Type::computed_from`] to the value's type.
    pub fn computed_from<'a>(self, operands: impl IntoIterator<Item = &'a Type>) -> Self {
        Self { ty: self.ty.computed_from(operands), ..self }
    }

    /// Marks an `int64` that PostgreSQL computes as a 32-bit `integer`, whatever it is computed from.
    pub fn widened(self) -> Self {
        self.computed_from([])
    }

    pub fn null(ty: &Type) -> Self {
        Self { expr: lit(ScalarValue::try_from(&ty.data).unwrap_or(ScalarValue::Null)), ty: ty.clone() }
    }

    pub fn boolean(expr: Expr) -> Self {
        Self::new(expr, Type::BOOLEAN)
    }

    pub fn call(function: &Function, arguments: impl IntoIterator<Item = Self>) -> Self {
        let (exprs, types): (Vec<_>, Vec<_>) =
            arguments.into_iter().map(|argument| (argument.expr, argument.ty.data)).unzip();
        Self::new(function.call(exprs), function.returns(&types).into())
    }

    pub fn with(self, kind: Kind) -> Self {
        Self { expr: self.expr, ty: Type::from(self.ty.data).with(kind) }
    }

    pub fn literal(&self) -> Option<&ScalarValue> {
        self.expr.as_literal()
    }

    pub fn literal_text(&self) -> Option<&str> {
        self.literal()?.try_as_str()?
    }

    pub fn literal_integer(&self) -> Option<i64> {
        let value = self.literal().filter(|_| self.ty.data.is_integer())?;
        i64::try_from(value.cast_to(&DataType::Int64).ok()?).ok()
    }

    /// Clears the sign bit of a NaN, which Arrow would otherwise sort first. Every computed float needs this; see
    /// [`float`].
    pub fn with_unsigned_nan(self) -> Self {
        if self.ty.data.is_floating() { Self::call(&float::UNSIGNED_NAN, [self]) } else { self }
    }

    /// `CASE WHEN condition THEN self END`.
    pub fn only_if(self, condition: Expr) -> Self {
        let case = datafusion::logical_expr::Case::new(None, vec![(Box::new(condition), Box::new(self.expr))], None);
        Self::new(Expr::Case(case), self.ty)
    }
}
