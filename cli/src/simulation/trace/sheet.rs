//! Reads jobs from rows and columns, as sacct prints them or a spreadsheet saves them.

use super::columns::Columns;
use super::header::{self, is_quoted, reader};
use super::unquoted::{self, Form, NumberedRow};
use super::{JobOrLeftOut, LineError};

/// `table` starts with its header, after so many lines.
fn split(
    table: &str,
    lines_before: usize,
    delimiter: u8,
    columns: &Columns,
) -> Result<Vec<NumberedRow>, LineError> {
    let forms = columns.forms();
    // sacct's lists of resources hold commas themselves.
    if !columns.is_of_sacct() || !forms.contains(&Form::FreeText) || delimiter == b',' {
        return quoted(table, lines_before, delimiter);
    }
    let unquoted = unquoted::table(table, lines_before as u64 + 1, &forms, delimiter.into());
    if !is_quoted(table, delimiter) || !table.contains('"') {
        return Ok(unquoted?.rows);
    }
    // The quotes are a spreadsheet's, or part of the jobs' own text. The wrong reading loses rows.
    let quoted = quoted(table, lines_before, delimiter)?;
    let whole = quoted
        .iter()
        .skip(1)
        .filter(|(_, row)| row.len() >= forms.len());
    match unquoted {
        Ok(unquoted) if unquoted.read >= whole.count().max(1) => Ok(unquoted.rows),
        _ => Ok(quoted),
    }
}

fn quoted(table: &str, lines_before: usize, delimiter: u8) -> Result<Vec<NumberedRow>, LineError> {
    let mut rows = Vec::new();
    for row in reader(table, delimiter).into_records() {
        let row = row.map_err(|error| (None, error.to_string()))?;
        let line = row.position().map(|at| {
            // A position lies before any blank lines that were skipped.
            let rest = table.as_bytes()[at.byte() as usize..].iter();
            let blank = rest.take_while(|byte| **byte == b'\n').count();
            at.line() + (lines_before + blank) as u64
        });
        rows.push((line, row));
    }
    Ok(rows)
}

pub fn entries(text: &str, notes: &mut Vec<String>) -> Result<Vec<JobOrLeftOut>, LineError> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (header_line, delimiter, mut columns) = header::find(&text)?;
    if columns.is_of_sacct() && columns.id.is_none() {
        notes.push("without a JobID column, steps count as jobs unless sacct had -X".to_owned());
    }
    let table = text.splitn(header_line + 1, '\n').last().unwrap_or("");
    let mut rows = split(table, header_line, delimiter, &columns)?;
    // Files that were joined repeat their header.
    rows.retain(|(_, row)| *row != columns.header && !row.iter().all(str::is_empty));
    for (line, row) in &rows {
        columns
            .check_width(row, delimiter)
            .map_err(|message| (*line, message))?;
    }
    columns.keep_jobs(&mut rows, delimiter == b'|');
    columns.learn_notation(&rows, delimiter);
    rows.iter()
        .map(|(line, row)| columns.entry(row).map_err(|why| (*line, why)))
        .collect()
}
