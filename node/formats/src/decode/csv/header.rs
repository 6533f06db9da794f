//! Sanity checks on the line chosen as a CSV's header. A wrong choice would lose rows, or load the real header as a
//! row, so a doubtful header is refused. Lines above the header are called *titles*.

use eddyline_api::{ColumnSpec, ColumnType, Error, Result, TableSpec};

use crate::decode::column::{ColumnBuilder, Context};
use crate::decode::{BATCH_BYTES, DateOrder, LINES_ADVICE, Value, numbers, quoted, time};

pub const MAX_TITLE_LINES: usize = 10;

pub struct Line {
    pub text: String,
    /// The fields, trimmed and in lower case.
    pub fields: Vec<String>,
    pub width: usize,
    pub filled: usize,
    pub is_comment: bool,
    /// Whether any field starts with a digit, as numbers and dates do.
    pub has_number: bool,
    /// How many fields match a column name of the table.
    pub names: usize,
    /// Whether a space follows each delimiter, as in prose.
    pub is_spaced: bool,
    pub is_above_blank: bool,
}

/// What a field looks like.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Text that could be a column name.
    Word,
    Year,
    Time,
    /// A number, a boolean, an email address, a URL or a UUID.
    Other,
}

/// Fails if a line above the header could be a row of the table, as when a file was sorted along with its header. The
/// last of `lines` is the header.
pub fn check_titles(lines: &[Line], spec: &TableSpec) -> Result<()> {
    let [titles @ .., header] = lines else { return Ok(()) };
    let could_be_row = |line: &&Line| {
        let filled = line.fields.iter().zip(&header.fields).filter(|(field, _)| !field.is_empty());
        let typed: Vec<_> = filled
            .filter_map(|(field, name)| Some((field, &spec.columns[spec.position(name)?])))
            .filter(|(_, column)| column.column_type != ColumnType::String)
            .collect();
        let is_set_off = line.filled * 2 <= line.width || line.is_spaced || line.is_above_blank;
        let is_alike = line.width == header.width && !line.is_comment;
        is_alike && typed.iter().all(|(field, column)| fits(field, column)) && !(typed.is_empty() && is_set_off)
    };
    titles.iter().find(could_be_row).map_or(Ok(()), |line| {
        Err(Error::invalid_request(format!(
            "the line {} above the CSV's header could be a row; move the header to the top, or remove the line",
            quoted(&line.text)
        )))
    })
}

fn fits(field: &str, column: &ColumnSpec) -> bool {
    [DateOrder::DayFirst, DateOrder::MonthFirst].into_iter().any(|order| {
        let mut builder = ColumnBuilder::new(&column.column_type, column.epoch_unit);
        builder.append(Value::Text(field), &mut Context::new(Some(order), BATCH_BYTES)).is_ok()
    })
}

/// Checks the header when there is no table to compare it with. `lines` starts with the supposed header.
/// `may_be_plain_text` means that the format was detected, not declared.
pub fn check(lines: &[Line], may_be_plain_text: bool) -> Result<()> {
    let [header, rows @ ..] = lines else { return Ok(()) };
    let doubt = if header.is_comment && rows.first().is_some_and(|next| next.is_comment || !has_values(next)) {
        "looks like a comment; remove it".to_owned()
    } else if is_title(header, rows) {
        "looks like a title above the header; remove it".to_owned()
    } else if is_row(header, rows) {
        format!("looks like a row; if the CSV has no header, give --header false; {LINES_ADVICE}")
    } else if lacks_a_name(header, rows) {
        "has no name for a column with values; if it is a row, give --header false; if a title, remove it".to_owned()
    } else if may_be_plain_text && is_prose(header) && (rows.is_empty() || rows.iter().any(is_prose)) {
        format!("looks like prose; {LINES_ADVICE}")
    } else {
        return Ok(());
    };
    let line = quoted(&header.text);
    Err(Error::invalid_request(format!("the line {line} {doubt}; if it is the CSV's header, give --header true")))
}

/// Whether `header` is really a title above the true header, such as a line of headings over groups of columns. The
/// sign is a line below it that has only words, and fewer blank fields than `header`.
fn is_title(header: &Line, rows: &[Line]) -> bool {
    let worded = rows.iter().take(MAX_TITLE_LINES).take_while(|row| !has_values(row)).count();
    // If only the first field is blank, `header` may be a real header that leaves a column of row labels unnamed. So
    // ask for more evidence: exactly one line of words follows, and every later line has a value such as a number.
    let has_gaps = header.fields.iter().skip(1).any(String::is_empty);
    let is_above_values = worded == 1 && rows.len() > 1 && rows[1..].iter().all(has_values);
    (has_gaps || is_above_values)
        && rows[..worded].iter().any(|row| row.width == header.width && row.filled > header.filled)
}

fn is_row(header: &Line, rows: &[Line]) -> bool {
    let kinds: Vec<_> = header.fields.iter().map(|field| kind_of(field)).collect();
    let is_series = kinds.iter().filter(|kind| matches!(kind, Kind::Year | Kind::Time)).count() > 1;
    header.fields.iter().zip(kinds).enumerate().any(|(position, (field, kind))| {
        let mut below =
            rows.iter().filter(|row| row.fields != header.fields).filter_map(|row| row.fields.get(position));
        match kind {
            Kind::Word => !field.is_empty() && below.any(|value| value == field),
            // A header may have several years or dates as column names, as in `name,2023,2024`. So such a field
            // suggests that the line is a row only if its column has years or dates further down too.
            Kind::Year | Kind::Time if is_series && !rows.is_empty() => below.any(|value| kind_of(value) == kind),
            Kind::Year | Kind::Time | Kind::Other => true,
        }
    })
}

/// Whether `header` has a blank or a word such as `NA` above a column that has values. That suggests that `header` is a
/// row with a missing value. A blank first field does not count, since a column of row labels often has no name.
fn lacks_a_name(header: &Line, rows: &[Line]) -> bool {
    let is_filled = |position: usize| rows.iter().any(|row| row.fields.get(position).is_some_and(|it| !it.is_empty()));
    let is_null = |position: usize, field: &str| numbers::means_null(field) && (position > 0 || !field.is_empty());
    header.fields.iter().enumerate().any(|(position, field)| is_null(position, field) && is_filled(position))
}

fn is_prose(line: &Line) -> bool {
    match line.fields.as_slice() {
        [only] => only.contains(' ') && only.contains(char::is_alphabetic) && kind_of(only) != Kind::Time,
        [first, ..] => first.contains(' ') && line.is_spaced && !has_values(line),
        [] => false,
    }
}

fn has_values(line: &Line) -> bool {
    line.fields.iter().any(|field| kind_of(field) != Kind::Word)
}

/// Classifies `field`, which must be in lower case.
fn kind_of(field: &str) -> Kind {
    let has_digits = field.contains(|digit: char| digit.is_ascii_digit());
    let is_figure = has_digits && (field.parse::<f64>().is_ok() || !field.contains(char::is_alphabetic));
    let has_clock = field.as_bytes().windows(5).any(|part| matches!(part, [b'0'..=b'9', b':', _, b'0'..=b'9', b':']));
    let is_email = field.split_once('@').is_some_and(|(user, host)| !user.is_empty() && host.contains('.'));
    let is_address = is_email || field.contains("://") || uuid::Uuid::try_parse(field).is_ok();
    let is_short_date = is_figure && field.matches('/').count() == 2;
    if matches!(field.parse::<u16>(), Ok(1900..=2100)) {
        Kind::Year
    } else if is_short_date || time::is_written_time(field) {
        Kind::Time
    } else if is_figure || has_clock || is_address || matches!(field, "true" | "false") {
        Kind::Other
    } else {
        Kind::Word
    }
}
