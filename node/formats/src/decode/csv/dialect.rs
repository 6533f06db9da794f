//! Detects a CSV's delimiter and header line from a sample. Lines above the header are called *titles*.

use std::collections::HashSet;

use eddyline_api::{Error, Result, TableSpec, fold_case};

use super::header::{self, Line, MAX_TITLE_LINES};
use super::record::Record;
use crate::decode::Step;
use crate::decode::{ReadOptions, is_comment};

const DELIMITERS: [u8; 4] = *b",;\t|";
const SAMPLE_LINES: usize = 30;

pub struct Dialect {
    pub delimiter: u8,
    /// The number of non-blank lines above the header.
    pub title_lines: usize,
    pub width: usize,
}

pub fn detect(start: &[u8], options: &ReadOptions, spec: Option<&TableSpec>) -> Result<Dialect> {
    let names: HashSet<_> = spec.iter().flat_map(|spec| &spec.columns).map(|column| fold_case(&column.name)).collect();
    let has_header = options.header != Some(false);
    let candidate = |delimiter: u8| {
        let lines = sample(start, delimiter, options, &names);
        let title_lines = if has_header { header_line(&lines) } else { 0 };
        let (width, names) = lines.get(title_lines).map_or((0, 0), |header| (header.width, header.names));
        let alike = lines.iter().skip(title_lines).filter(|line| line.width == width && width > 1).count();
        // The best delimiter is the one under which the most header fields name a column of the table (`names`). Ties
        // go to the most lines as wide as the header (`alike`), and then to the widest header (`width`). In a
        // one-column CSV all delimiters tie, and the comma wins.
        ((names, alike, width), Dialect { delimiter, title_lines, width }, lines)
    };
    let (first, others) = options.delimiter.map_or((DELIMITERS[0], &DELIMITERS[1..]), |given| (given, &[]));
    let (_, mut dialect, lines) = (others.iter().copied().map(candidate))
        .fold(candidate(first), |best, other| if other.0 > best.0 { other } else { best });
    if let Some(spec) = spec {
        header::check_titles(&lines[..lines.len().min(dialect.title_lines + 1)], spec)?;
    }
    if spec.is_none() && has_header {
        dialect.title_lines += usize::from(starts_with_wide_title(&lines[dialect.title_lines..])?);
    }
    if spec.is_none() && options.header.is_none() {
        header::check(&lines[dialect.title_lines..], options.format.is_none())?;
    }
    Ok(dialect)
}

/// Whether the first line only looks like the header, and is really a title with delimiters in it, such as
/// `Sales, by town`. The question arises only if the second line could be the header instead.
///
/// A title has two signs: a space after each delimiter, and a blank line below it. A sign is ignored if the second line
/// has it too. The first line is a title if it shows both signs, and is not if it shows neither. If it shows just one,
/// the input is refused as ambiguous.
fn starts_with_wide_title(lines: &[Line]) -> Result<bool> {
    let [first, second, rows @ ..] = lines else { return Ok(false) };
    let could_be_header = second.width > 1
        && second.filled == second.width
        && !second.has_number
        && !rows.is_empty()
        && rows.iter().all(|row| row.has_number);
    match (first.is_spaced && !second.is_spaced, first.is_above_blank && !second.is_above_blank) {
        (is_sentence, is_apart) if !could_be_header || is_sentence == is_apart => Ok(could_be_header && is_apart),
        _ => Err(Error::invalid_request(
            "either of the CSV's first two lines could be its header; remove the title, or create the table first",
        )),
    }
}

fn sample(mut start: &[u8], delimiter: u8, options: &ReadOptions, names: &HashSet<String>) -> Vec<Line> {
    let mut record = Record::new(options);
    let mut lines = Vec::new();
    while lines.len() < SAMPLE_LINES && record.read(&mut start, delimiter, u64::MAX) == Ok(Step::Read) {
        let fields: Vec<_> =
            record.fields().map(|(field, _)| fold_case(String::from_utf8_lossy(field).trim())).collect();
        let filled = fields.iter().filter(|field| !field.is_empty()).count();
        lines.push(Line {
            text: String::from_utf8_lossy(record.raw()).into_owned(),
            width: fields.len(),
            filled,
            is_comment: is_comment(record.raw()),
            has_number: fields
                .iter()
                .any(|field| field.trim_start_matches('-').starts_with(|first: char| first.is_ascii_digit())),
            names: fields.iter().filter(|name| names.contains(*name)).count(),
            is_spaced: fields.len() > 1 && record.fields().skip(1).all(|(field, _)| field.starts_with(b" ")),
            is_above_blank: start.starts_with(b"\n") || start.starts_with(b"\r"),
            fields,
        });
    }
    lines
}

/// Returns the index of the header line. The caller skips all lines above the header. So a line other than the first is
/// chosen only if each line above it is clearly a title or a comment, and not a row.
fn header_line(lines: &[Line]) -> usize {
    let knows_names = lines.iter().take(MAX_TITLE_LINES + 1).any(|line| line.names > 0);
    let is_header = |position: &usize| {
        let (titles, header, rows) = (&lines[..*position], &lines[*position], &lines[position + 1..]);
        let is_above = |title: &Line| {
            let is_less =
                title.filled < header.filled && (title.filled <= 1 || title.width < header.width || knows_names);
            let is_remark = title.is_comment && !header.is_comment && title.names == 0;
            is_less || is_remark || (title.names == 0 && header.names == header.filled && header.names > 1)
        };
        let fits_rows = rows.iter().filter(|row| row.width == header.width).count() * 2 > rows.len();
        // Prefer the line that names the most columns of the table. If no line names any, the header must look unlike
        // the rows: it has no numbers, and some row does.
        let is_likely = match knows_names {
            true => lines.iter().take(MAX_TITLE_LINES + 1).all(|line| line.names <= header.names),
            false => {
                fits_rows
                    && header.filled * 2 > header.width
                    && !header.has_number
                    && rows.iter().any(|row| row.has_number)
            }
        };
        is_likely && titles.iter().all(is_above)
    };
    (0..lines.len().min(MAX_TITLE_LINES + 1)).find(is_header).unwrap_or(0)
}
