//! Reads jobs from rows and columns, as sacct prints them or a spreadsheet saves them.

use std::collections::HashSet;

use cli::simulation::TraceJob;
use csv::{ReaderBuilder, StringRecord, Trim};
use libpower::text::quote;

use super::cells::{self, Notation};
use super::{Entry, LeftOut, Problem, checked_length};

/// A title may stand above the header, on at most this many lines.
const HEADER_WITHIN: usize = 30;

const NO_HEADER: &str = "found no header that names a job's time, length and GPUs. Give it the \
                         output of `sacct -a -X -P -o JobID,Submit,Start,End,AllocTRES` or \
                         `gpupower jobs --json`, or CSV with the columns submission_time, \
                         duration and num_gpu";

/// A line's number, and its cells.
type Row = (Option<u64>, StringRecord);

/// Where each fact stands in a row.
struct Columns {
    header: StringRecord,
    id: Option<usize>,
    submitted: Option<usize>,
    start: Option<usize>,
    end: Option<usize>,
    length: Option<usize>,
    gpus: Option<usize>,
    resources: Option<usize>,
    /// sacct does not quote, so a bar in this column splits it.
    free_text: Option<usize>,
}

impl Columns {
    fn new(header: StringRecord) -> Columns {
        let plain = |name: &str| {
            let name = name.to_lowercase().replace("(s)", "");
            name.replace(|c: char| !c.is_alphanumeric(), "")
        };
        let names: Vec<String> = header.iter().map(plain).collect();
        let find = |wanted: &[&str]| {
            (wanted.iter()).find_map(|wanted| names.iter().position(|name| name == wanted))
        };
        Columns {
            id: find(&["jobid", "jobidraw"]),
            submitted: find(&["submissiontime", "submit", "submittime"]),
            start: find(&["start"]),
            end: find(&["end"]),
            length: find(&["duration", "elapsedraw", "elapsed"]),
            gpus: find(&["numgpu", "numgpus", "gpus"]),
            resources: find(&["alloctres", "allocgres", "reqtres", "reqgres"]),
            free_text: find(&["jobname", "comment", "submitline", "constraints"]),
            header,
        }
    }

    fn missing(&self) -> Vec<&'static str> {
        let needs = [
            (
                self.submitted.or(self.start),
                "submission_time, Submit or Start",
            ),
            (
                self.length.or(self.start.and(self.end)),
                "duration, Elapsed, or Start and End",
            ),
            (self.gpus.or(self.resources), "num_gpu or AllocTRES"),
        ];
        let unmet = needs.into_iter().filter(|(column, _)| column.is_none());
        unmet.map(|(_, names)| names).collect()
    }

    /// Drops the rows that would count a job twice: a sum of rows, and sacct's steps.
    fn keep_jobs(&self, rows: &mut Vec<Row>, delimiter: u8) {
        let is_sum = |cell: &str| {
            let words = ["total", "totals", "grand total", "sum"];
            words.iter().any(|word| cell.eq_ignore_ascii_case(word))
        };
        rows.retain(|(_, row)| !row.get(self.id.unwrap_or(0)).is_some_and(is_sum));
        let Some(column) = self.resources.and(self.id) else {
            return;
        };
        let id = |row: &StringRecord| row.get(column).unwrap_or_default().to_owned();
        let (all, mut seen): (HashSet<String>, _) = (
            rows.iter().map(|(_, row)| id(row)).collect(),
            HashSet::new(),
        );
        // A spreadsheet takes ids for numbers, so step 7.0 may have become 7, and job 7 may have become 7.0.
        rows.retain(|(_, row)| match id(row).split_once(['.', ',']) {
            Some((job, step)) => step == "0" && !all.contains(job) && seen.insert(id(row)),
            None => delimiter == b'|' || seen.insert(id(row)),
        });
    }

    fn entry(&self, row: &StringRecord, notation: Notation) -> Result<Entry, String> {
        let cell = |column: Option<usize>| Some(row.get(column?).unwrap_or_default());
        let read = |column: Option<usize>, reader: &dyn Fn(&str) -> Result<f64, &'static str>| {
            let value = |(column, text)| {
                reader(text)
                    .map_err(|why| format!("{} {} {why}", &self.header[column], quote(text)))
            };
            column.zip(cell(column)).map(value).transpose()
        };
        let is_unset = |column: Option<usize>| {
            matches!(
                column.and_then(|at| row.get(at)),
                Some("Unknown" | "None" | "")
            )
        };
        if is_unset(self.start) {
            return Ok(Err(LeftOut::NeverRan));
        }
        if is_unset(self.end) {
            return Ok(Err(LeftOut::Unfinished));
        }
        // sacct's times count from 1970, so a small one is a spreadsheet's count of days.
        let in_seconds = |time: f64| match time {
            30_000.0..100_000.0 if self.resources.is_some() => (time * 86_400.0).round(),
            _ => time,
        };
        let time = |column| read(column, &|text| notation.time(text).map(in_seconds));
        let duration_s = match read(self.length, &|text| notation.length(text))? {
            Some(length) => length,
            None => (time(self.end)?.zip(time(self.start)?)).map_or(0.0, |(end, start)| {
                // sacct prints local times, and clocks go back an hour in autumn.
                let length = end - start;
                length
                    + if (-3600.0..0.0).contains(&length) {
                        3600.0
                    } else {
                        0.0
                    }
            }),
        };
        let gpus = match read(self.gpus, &|text| notation.count(text))? {
            Some(gpus) => gpus,
            None => read(self.resources, &cells::gpus_among)?.unwrap_or_default(),
        };
        Ok(Ok(TraceJob {
            submitted_s: time(self.submitted.or(self.start))?.unwrap_or_default(),
            duration_s: checked_length(duration_s)?,
            gpus: gpus as usize,
        }))
    }

    /// Puts a row's cells back under their headings, if it has too many.
    fn aligned(&self, row: StringRecord, delimiter: u8) -> Result<StringRecord, String> {
        let (width, extra) = (
            self.header.len(),
            row.len().saturating_sub(self.header.len()),
        );
        match self.free_text {
            Some(column) if extra > 0 && delimiter == b'|' => {
                let (before, after) = (
                    row.iter().take(column + 1),
                    row.iter().skip(column + 1 + extra),
                );
                Ok(before.chain(after).collect())
            }
            _ if row.iter().skip(width).all(str::is_empty) => Ok(row),
            _ => Err(format!(
                "the row has {} cells and the header {width}; quote any cell that holds {}",
                row.len(),
                quote(&char::from(delimiter).to_string())
            )),
        }
    }
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        // A quote in sacct's output is part of a job's name.
        .quoting(delimiter != b'|' || text.starts_with('"'))
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes())
}

/// The header's line, counted from 0, with its delimiter.
fn find_header(text: &str) -> Result<(usize, u8, Columns), Problem> {
    let lines = text.lines().take(HEADER_WITHIN).enumerate();
    let candidates = lines.flat_map(|(number, line)| {
        b"|,;\t".iter().filter_map(move |&delimiter| {
            let header = reader(line, delimiter).into_records().next()?.ok()?;
            Some((number, delimiter, Columns::new(header)))
        })
    });
    let best = candidates.min_by_key(|(_, _, columns)| columns.missing().len());
    let (number, delimiter, columns) = best.ok_or((None, "it is empty".to_owned()))?;
    match columns.missing()[..] {
        [] => Ok((number, delimiter, columns)),
        [names] => Err((
            Some(number as u64 + 1),
            format!("the header lacks a column; add {names}"),
        )),
        _ => Err((None, NO_HEADER.to_owned())),
    }
}

pub fn entries(text: &str, notes: &mut Vec<String>) -> Result<Vec<Entry>, Problem> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (header_line, delimiter, columns) = find_header(&text)?;
    if columns.resources.is_some() && columns.id.is_none() {
        notes.push("without a JobID column, steps count as jobs unless sacct had -X".to_owned());
    }
    let table = text
        .splitn(header_line + 1, '\n')
        .last()
        .unwrap_or_default();
    let mut rows = Vec::new();
    for row in reader(table, delimiter).into_records() {
        let row = row.map_err(|error| (None, error.to_string()))?;
        let line = row.position().map(|at| {
            // A position lies before any blank lines that were skipped.
            let rest = table.as_bytes()[at.byte() as usize..].iter();
            let blank = rest.take_while(|byte| **byte == b'\n').count();
            at.line() + (header_line + blank) as u64
        });
        // Files that were joined repeat their header.
        if row != columns.header && !row.iter().all(str::is_empty) {
            let row = columns.aligned(row, delimiter);
            rows.push((line, row.map_err(|message| (line, message))?));
        }
    }
    columns.keep_jobs(&mut rows, delimiter);
    let used = [
        columns.submitted,
        columns.start,
        columns.end,
        columns.length,
        columns.gpus,
    ];
    let all_cells = (rows.iter()).flat_map(|(_, row)| used.iter().filter_map(|at| row.get((*at)?)));
    let notation = Notation::of(all_cells, delimiter);
    let entry = |(line, row): &Row| {
        let entry = columns.entry(row, notation);
        entry.map_err(|message| (*line, message))
    };
    rows.iter().map(entry).collect()
}
