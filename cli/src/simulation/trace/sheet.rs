//! Reads jobs from rows and columns, as sacct prints them or a spreadsheet saves them.

use std::collections::HashSet;

use csv::{ReaderBuilder, StringRecord, Trim};
use libpower::text::quote;

use super::cells::{self, Notation};
use super::{JobOrLeftOut, LeftOut, LineError, checked_length};
use crate::simulation::model::TraceJob;

/// A title may stand above the header, on at most this many lines.
const HEADER_WITHIN: usize = 30;

const NO_HEADER: &str = "found no header that names a job's time, length and GPUs. Give it the \
                         output of `sacct -a -X -P -o JobID,Submit,Start,End,AllocTRES` or \
                         `gpupower jobs --json`, or CSV with the columns submission_time, \
                         duration and num_gpu";

/// A line's number, and its cells.
type NumberedRow = (Option<u64>, StringRecord);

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
    /// How the cells are written, which is known once all rows have been seen.
    notation: Notation,
}

/// The column with the first of these names that the header has, in any case and punctuation.
fn find(header: &StringRecord, names: &[&str]) -> Option<usize> {
    let plain = Vec::from_iter(header.iter().map(|name| {
        let name = name.to_lowercase().replace("(s)", "");
        name.replace(|c: char| !c.is_alphanumeric(), "")
    }));
    names
        .iter()
        .find_map(|name| plain.iter().position(|own| own == name))
}

fn is_sum(cell: &str) -> bool {
    let words = ["total", "totals", "grand total", "sum"];
    words.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

fn is_unset(row: &StringRecord, column: Option<usize>) -> bool {
    let cell = column.and_then(|at| row.get(at));
    matches!(cell, Some("Unknown" | "None" | ""))
}

impl Columns {
    fn new(header: StringRecord) -> Columns {
        Columns {
            id: find(&header, &["jobid", "jobidraw"]),
            submitted: find(&header, &["submissiontime", "submit", "submittime"]),
            start: find(&header, &["start"]),
            end: find(&header, &["end"]),
            length: find(&header, &["duration", "elapsedraw", "elapsed"]),
            gpus: find(&header, &["numgpu", "numgpus", "gpus"]),
            resources: find(&header, &["alloctres", "allocgres", "reqtres", "reqgres"]),
            free_text: find(
                &header,
                &["jobname", "comment", "submitline", "constraints"],
            ),
            header,
            notation: Notation::default(),
        }
    }

    fn missing(&self) -> Vec<&'static str> {
        let time = self.submitted.or(self.start);
        let length = self.length.or(self.start.and(self.end));
        let needs = [
            (time, "submission_time, Submit or Start"),
            (length, "duration, Elapsed, or Start and End"),
            (self.gpus.or(self.resources), "num_gpu or AllocTRES"),
        ];
        let unmet = needs.into_iter().filter(|(column, _)| column.is_none());
        unmet.map(|(_, names)| names).collect()
    }

    /// Drops the rows that would count a job twice: a sum of rows, and sacct's steps.
    fn keep_jobs(&self, rows: &mut Vec<NumberedRow>, delimiter: u8) {
        rows.retain(|(_, row)| !row.get(self.id.unwrap_or(0)).is_some_and(is_sum));
        let Some(column) = self.resources.and(self.id) else {
            return;
        };
        let ids = rows.iter().map(|(_, row)| row.get(column).unwrap_or(""));
        let all: HashSet<String> = ids.map(str::to_owned).collect();
        let mut seen = HashSet::new();
        // A spreadsheet takes ids for numbers, so step 7.0 may have become 7, and job 7 may have
        // become 7.0.
        rows.retain(|(_, row)| {
            let id = row.get(column).unwrap_or("");
            match id.split_once(['.', ',']) {
                Some((job, step)) => step == "0" && !all.contains(job) && seen.insert(id.into()),
                None => delimiter == b'|' || seen.insert(id.to_owned()),
            }
        });
    }

    /// A cell's value, which is 0 if the table lacks the column.
    fn read(
        &self,
        row: &StringRecord,
        column: Option<usize>,
        parse: impl Fn(&str) -> Result<f64, &'static str>,
    ) -> Result<f64, String> {
        let Some(column) = column else { return Ok(0.0) };
        let text = row.get(column).unwrap_or_default();
        parse(text).map_err(|why| format!("{} {} {why}", &self.header[column], quote(text)))
    }

    fn time(&self, row: &StringRecord, column: Option<usize>) -> Result<f64, String> {
        let time = self.read(row, column, |text| self.notation.time(text))?;
        // sacct's times count from 1970, so a small one is a spreadsheet's count of days.
        if self.resources.is_some() && (30_000.0..100_000.0).contains(&time) {
            return Ok((time * 86_400.0).round());
        }
        Ok(time)
    }

    fn duration_s(&self, row: &StringRecord) -> Result<f64, String> {
        if self.length.is_some() {
            return self.read(row, self.length, |text| self.notation.length(text));
        }
        let length = self.time(row, self.end)? - self.time(row, self.start)?;
        // sacct prints local times, and clocks go back an hour in autumn.
        if (-3600.0..0.0).contains(&length) {
            return Ok(length + 3600.0);
        }
        Ok(length)
    }

    fn entry(&self, row: &StringRecord) -> Result<JobOrLeftOut, String> {
        if is_unset(row, self.start) {
            return Ok(Err(LeftOut::NeverRan));
        }
        if is_unset(row, self.end) {
            return Ok(Err(LeftOut::Unfinished));
        }
        let duration_s = self.duration_s(row)?;
        let gpus = match self.gpus {
            Some(_) => self.read(row, self.gpus, |text| self.notation.count(text))?,
            None => self.read(row, self.resources, cells::gpus_among)?,
        };
        Ok(Ok(TraceJob {
            submitted_s: self.time(row, self.submitted.or(self.start))?,
            duration_s: checked_length(duration_s)?,
            gpus: gpus as usize,
        }))
    }

    /// Puts a row's cells back under their headings, if it has too many.
    fn aligned(&self, row: StringRecord, delimiter: u8) -> Result<StringRecord, String> {
        let width = self.header.len();
        let extra = row.len().saturating_sub(width);
        if extra > 0
            && delimiter == b'|'
            && let Some(column) = self.free_text
        {
            let after = row.iter().skip(column + 1 + extra);
            return Ok(row.iter().take(column + 1).chain(after).collect());
        }
        if row.iter().skip(width).all(str::is_empty) {
            return Ok(row);
        }
        Err(format!(
            "the row has {} cells and the header {width}; quote any cell that holds {}",
            row.len(),
            quote(&char::from(delimiter).to_string())
        ))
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
fn find_header(text: &str) -> Result<(usize, u8, Columns), LineError> {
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

pub fn entries(text: &str, notes: &mut Vec<String>) -> Result<Vec<JobOrLeftOut>, LineError> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (header_line, delimiter, mut columns) = find_header(&text)?;
    if columns.resources.is_some() && columns.id.is_none() {
        notes.push("without a JobID column, steps count as jobs unless sacct had -X".to_owned());
    }
    let table = text.splitn(header_line + 1, '\n').last().unwrap_or("");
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
    columns.notation = Notation::of(all_cells, delimiter);
    rows.iter()
        .map(|(line, row)| columns.entry(row).map_err(|why| (*line, why)))
        .collect()
}
