//! Finds a table's header, and says what a file is that has none.

use csv::{ReaderBuilder, StringRecord, Trim};
use libpower::text::quote;

use super::columns::Columns;
use super::{LineError, SACCT};

/// A title may stand above the header, on at most this many lines.
const HEADER_WITHIN: usize = 30;

pub fn is_quoted(text: &str, delimiter: u8) -> bool {
    // A quote in sacct's output is part of a job's name.
    delimiter != b'|' || text.starts_with('"')
}

pub fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .quoting(is_quoted(text, delimiter))
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes())
}

/// Whether the header's real separator is longer than the one that it was split at.
fn has_longer_separator(header: &StringRecord) -> bool {
    let is_odd = |c: char| !c.is_alphanumeric();
    let mut gaps = header.iter().zip(header.iter().skip(1));
    gaps.all(|(before, after)| before.ends_with(is_odd) || after.starts_with(is_odd))
}

fn other_form(text: &str, cells: &StringRecord) -> String {
    let start = Vec::from_iter(text.lines().take(HEADER_WITHIN))
        .join("\n")
        .to_lowercase();
    let is_of_sacct =
        start.contains("jobid") && (start.contains("tres") || start.contains("elapsed"));
    let has_id = cells.iter().any(|cell| cell.eq_ignore_ascii_case("jobid"));
    let is_yaml = start
        .lines()
        .any(|line| ["%yaml 1.1", "meta:", "jobs:"].contains(&line.trim_end()));
    let form = if is_yaml {
        "the output of sacct --yaml"
    } else if start.contains("--- ---") {
        "sacct's output without -P, which cuts its cells short"
    } else if is_of_sacct && (!has_id || has_longer_separator(cells)) {
        "sacct's output with a --delimiter"
    } else if !has_id && (start.contains("cpu=") || start.contains("gres/")) {
        "sacct's output without its header, as -n prints it"
    } else {
        let found = quote(&Vec::from_iter(cells).join(", ")).to_string();
        return format!(
            "found no header that names a job's time, length and GPUs, only {found}. Name those columns submission_time, \
             duration and num_gpu, or give the output of {SACCT} or `gpupower jobs --json`"
        );
    };
    format!("this looks like {form}; give the output of {SACCT}")
}

/// The text from its opening brace on, if it is JSON. The command that printed it may stand above.
pub fn json_in(text: &str) -> Option<&str> {
    let lines = text.split_inclusive('\n').take(HEADER_WITHIN);
    let above = lines.take_while(|line| !line.trim_start().starts_with('{'));
    let (above, rest) = text.split_at(above.map(str::len).sum());
    // A table's row may start with a brace too.
    let is_json =
        rest.trim_start().starts_with('{') && !above.contains(['|', '\t']) && find(above).is_err();
    is_json.then_some(rest)
}

/// The header's line, counted from 0, with its delimiter.
pub fn find(text: &str) -> Result<(usize, u8, Columns), LineError> {
    let lines = text.lines().take(HEADER_WITHIN).enumerate();
    let candidates = lines.flat_map(|(number, line)| {
        b"|,;\t".iter().filter_map(move |&delimiter| {
            let header = reader(line, delimiter).into_records().next()?.ok()?;
            Some((number, delimiter, Columns::new(header)))
        })
    });
    let best = candidates
        .min_by_key(|(_, _, columns)| (columns.missing().len(), columns.header.len() == 1));
    let (number, delimiter, columns) = best.ok_or((None, "it is empty".to_owned()))?;
    match columns.missing()[..] {
        [] if !columns.is_of_sacct() || !has_longer_separator(&columns.header) => {
            Ok((number, delimiter, columns))
        }
        [names] => Err((
            Some(number as u64 + 1),
            format!("the header lacks a column; add {names}"),
        )),
        _ => Err((None, other_form(text, &columns.header))),
    }
}
