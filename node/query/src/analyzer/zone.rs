//! Applies the session's time zone to the casts that depend on it.
//!
//! Casts are planned in many places that have no [`Analyzer`](super::Analyzer) at hand. Analysis never yields, so the
//! zone is kept in a variable of the thread.

use std::cell::RefCell;

use arrow::datatypes::DataType;
use datafusion::error::Result;

use super::types::{Kind, Type, Typed};
use crate::functions::cast::Cast;
use crate::functions::time::TIME;
use crate::functions::time::session::CONVERT;

/// The names of zones; `None` is UTC.
#[derive(Clone, Default)]
struct Zones {
    session: Option<String>,
    /// The zone of a time that is written as a constant. Within a view, it is that of the session that created it.
    constants: Option<String>,
}

thread_local!(static ZONES: RefCell<Zones> = RefCell::default());

/// Puts the earlier zones back when it is dropped.
pub struct Entered(Zones);

impl Drop for Entered {
    fn drop(&mut self) {
        ZONES.set(std::mem::take(&mut self.0));
    }
}

pub fn enter(zone: Option<&str>) -> Entered {
    Entered(ZONES.replace(Zones { session: zone.map(str::to_owned), constants: zone.map(str::to_owned) }))
}

pub fn enter_view(zone: Option<String>) -> Entered {
    Entered(ZONES.replace(Zones { constants: zone, ..ZONES.with_borrow(Zones::clone) }))
}

/// The zone's name as a constant, unless it is UTC.
pub fn session_zone() -> Option<Typed> {
    ZONES.with_borrow(|zones| zones.session.as_deref().map(Typed::constant))
}

impl Type {
    /// Whether this is `timestamptz`.
    pub fn is_instant(&self) -> bool {
        matches!(self.data, DataType::Timestamp(_, Some(_))) && self.kind != Kind::Local
    }
}

impl Typed {
    /// Converts the value, or the elements of a list, to `result`. Returns it unchanged in UTC.
    pub fn in_zone(self, conversion: &str, result: Type) -> Self {
        let Some(zone) = session_zone() else { return self };
        let ty = self.ty.around(result);
        Self::call(&CONVERT, [self, zone, Self::constant(conversion), Self::null(&ty)]).with(ty.kind)
    }

    /// The local time of an instant. Any other value is unchanged.
    pub fn into_local(self) -> Self {
        if self.ty.is_instant() { self.in_zone("local", Type::local()) } else { self }
    }

    /// Does the part of a cast to `target` that depends on the zone. The rest of the cast is as in UTC.
    pub(super) fn zoned_toward(self, target: &Type, mode: Cast) -> Result<Self> {
        let (from, to) = (self.ty.innermost(), target.innermost());
        let is_constant_time = from.kind == Kind::Unknown && to.is_instant();
        let _zone = is_constant_time.then(|| enter(ZONES.with_borrow(|zones| zones.constants.clone()).as_deref()));
        Ok(match (from.is_instant(), to.is_instant()) {
            _ if session_zone().is_none() || target.holds_json() => self,
            (true, false) if to.is_text() => self.in_zone("text", Type::TEXT),
            (true, false) if to.kind == Kind::Local || [DataType::Date32, TIME].contains(&to.data) => {
                self.in_zone("local", Type::local())
            }
            (false, true) if from.is_text() => {
                let is_json = self.ty.is_json();
                let texts = if is_json { Self::call(&crate::functions::json::TEXT, [self]) } else { self };
                let conversion = if mode == Cast::Strict { "parse" } else { "try_parse" };
                texts.cast(&target.around(Type::TEXT), mode)?.in_zone(conversion, Type::instant())
            }
            (false, true) if from.kind == Kind::Local || from.data == DataType::Date32 => {
                let local = self.ty.around(Type::local());
                self.cast(&local, mode)?.in_zone("instant", Type::instant())
            }
            _ => self,
        })
    }
}
