//! Which column of a table holds what, and the job in one row.

use std::collections::HashSet;

use csv::StringRecord;
use libpower::text::quote;

use super::cells::{self, HeldGpus, Notation};
use super::unquoted::{Form, NumberedRow};
use super::{JobOrLeftOut, LeftOut, SACCT, checked_length};

/// sacct's columns that hold what a user or an admin has typed.
const FREE_TEXT: [&str; 19] = [
    "jobname",
    "comment",
    "admincomment",
    "systemcomment",
    "submitline",
    "constraints",
    "workdir",
    "extra",
    "stdin",
    "stdout",
    "stderr",
    "container",
    "wckey",
    "licenses",
    "reservation",
    "reqreservation",
    "reason",
    "mcslabel",
    "name",
];

const OTHER_FIGURES: [&str; 12] = [
    "timelimit",
    "timelimitraw",
    "elapsed",
    "cputime",
    "totalcpu",
    "ncpus",
    "nnodes",
    "alloccpus",
    "allocnodes",
    "reqcpus",
    "reqmem",
    "exitcode",
];

/// Where each fact stands in a row.
pub struct Columns {
    pub header: StringRecord,
    pub id: Option<usize>,
    submitted: Option<usize>,
    start: Option<usize>,
    end: Option<usize>,
    length: Option<usize>,
    gpus: Option<usize>,
    resources: Option<usize>,
    /// Where a site does not track GPUs as TRES, only this older column has them.
    gres: Option<usize>,

    /// How the cells are written, which is known once all rows have been seen.
    notation: Notation,
}

fn plain(name: &str) -> String {
    let name = name.to_lowercase().replace("(s)", "");
    name.replace(|c: char| !c.is_alphanumeric(), "")
}

/// The column with the first of these names that the header has, in any case and punctuation.
fn find(header: &StringRecord, names: &[&str]) -> Option<usize> {
    let own = Vec::from_iter(header.iter().map(plain));
    names
        .iter()
        .find_map(|name| own.iter().position(|own| own == name))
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
    pub fn new(header: StringRecord) -> Columns {
        Columns {
            id: find(&header, &["jobid", "jobidraw"]),
            submitted: find(
                &header,
                &[
                    "submissiontime",
                    "submit",
                    "submittime",
                    "submittedtime",
                    "timestamp",
                ],
            ),
            start: find(&header, &["start", "starttime"]),
            end: find(&header, &["end", "endtime"]),
            length: find(&header, &["duration", "elapsedraw", "elapsed", "runtime"]),
            gpus: find(
                &header,
                &[
                    "numgpu",
                    "numgpus",
                    "gpus",
                    "gpunum",
                    "gpucount",
                    "ngpus",
                    "gpusalloc",
                    "gpusreq",
                ],
            ),
            resources: find(&header, &["alloctres", "allocgres", "reqtres", "reqgres"]),
            gres: find(&header, &["allocgres"]),
            header,
            notation: Notation::default(),
        }
    }

    pub fn missing(&self) -> Vec<&'static str> {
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

    pub fn is_of_sacct(&self) -> bool {
        self.resources.is_some()
    }

    pub fn forms(&self) -> Vec<Form> {
        let times = [self.submitted, self.start, self.end];
        let form = |(at, name): (usize, &str)| match Some(at) {
            column if column == self.id => Form::Id,
            column if times.contains(&column) => Form::Time,
            column if [self.length, self.gpus].contains(&column) => Form::Figure,
            column if column == self.resources => Form::Resources,
            _ if plain(name) == "state" => Form::State,
            _ if name.is_empty() && at + 1 == self.header.len() => Form::Empty,
            _ if OTHER_FIGURES.contains(&plain(name).as_str()) => Form::OtherFigure,
            _ if FREE_TEXT.contains(&plain(name).as_str()) => Form::FreeText,
            _ => Form::Other,
        };
        self.header.iter().enumerate().map(form).collect()
    }

    pub fn learn_notation(&mut self, rows: &[NumberedRow], delimiter: u8) {
        let used = [self.submitted, self.start, self.end, self.length, self.gpus];
        let all_cells =
            (rows.iter()).flat_map(|(_, row)| used.iter().filter_map(|at| row.get((*at)?)));
        self.notation = Notation::of(all_cells, delimiter);
    }

    /// Drops the rows that would count a job twice: a sum of rows, and sacct's steps.
    pub fn keep_jobs(&self, rows: &mut Vec<NumberedRow>, is_raw: bool) {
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
                None => is_raw || seen.insert(id.to_owned()),
            }
        });
    }

    /// A cell's value, which is 0 if the table lacks the column.
    fn read<T: Default>(
        &self,
        row: &StringRecord,
        column: Option<usize>,
        parse: impl Fn(&str) -> Result<T, &'static str>,
    ) -> Result<T, String> {
        let Some(column) = column else {
            return Ok(T::default());
        };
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

    pub fn entry(&self, row: &StringRecord) -> Result<JobOrLeftOut, String> {
        if is_unset(row, self.start) {
            return Ok(Err(LeftOut::NeverRan));
        }
        if is_unset(row, self.end) {
            return Ok(Err(LeftOut::Unfinished));
        }
        let duration_s = self.duration_s(row)?;
        let mut gpus = match self.gpus {
            Some(_) => HeldGpus {
                whole: self.read(row, self.gpus, |text| self.notation.count(text))? as usize,
                parts: 0,
            },
            None => self.read(row, self.resources, cells::gpus_among)?,
        };
        if gpus.whole + gpus.parts == 0 {
            gpus = self.read(row, self.gres, cells::gpus_among)?;
        }
        let submitted_s = self.time(row, self.submitted.or(self.start))?;
        Ok(gpus.job(submitted_s, checked_length(duration_s)?))
    }

    pub fn check_width(&self, row: &StringRecord, delimiter: u8) -> Result<(), String> {
        let width = self.header.len();
        if row.iter().skip(width).all(str::is_empty) {
            return Ok(());
        }
        let mut message = format!(
            "the row has {} cells and the header {width}; quote any cell that holds {}",
            row.len(),
            quote(&char::from(delimiter).to_string())
        );
        if self.is_of_sacct() {
            message +=
                &format!(". sacct does not, with any --delimiter, so give the output of {SACCT}");
        }
        Err(message)
    }
}
