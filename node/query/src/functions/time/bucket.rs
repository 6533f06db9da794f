//! `time_bucket`, for the widths that `date_bin` does not take.

use arrow::datatypes::TimestampMicrosecondType;
use chrono::NaiveDate;
use datafusion::common::exec_err;

use super::{checked, civil, micros, month_number, out_of_range};
use crate::functions::{Function, both, first};

/// Takes a timestamp, a width in whole months, and an origin, of which only the month counts.
pub const MONTH_BUCKET: Function = Function::new("month_bucket", first, |call| {
    let rows = both(both(call.timestamps(0), call.intervals(1)), call.timestamps(2));
    call.map_to::<TimestampMicrosecondType, _>(rows, |((time, width), origin)| {
        if width.months <= 0 || width.days != 0 || width.micros != 0 {
            return exec_err!("a bucket is a positive number of months, or else of days and hours");
        }
        let month = month_number(civil(time)?);
        let start = month - (month - month_number(civil(origin)?)).rem_euclid(width.months);
        let date = NaiveDate::from_ymd_opt(start.div_euclid(12) as i32, start.rem_euclid(12) as u32 + 1, 1);
        checked(micros(date.ok_or_else(out_of_range)?.into()))
    })
});
