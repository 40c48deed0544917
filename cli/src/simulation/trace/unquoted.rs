//! Splits sacct's output into rows. It quotes nothing, so a user's text may hold the separator or a line break.
//!
//! The columns whose form is known tell where the text ends.

use std::cmp::Reverse;
use std::ops::Range;

use csv::StringRecord;

use super::LineError;

/// A line's number, and its cells.
pub type NumberedRow = (Option<u64>, StringRecord);

/// The longest text of one row that is searched, and the most ways to split it that are tried.
const LONGEST_ROW: usize = 1 << 17;
const MOST_TRIES: usize = 20_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    FreeText,
    Id,
    /// A date, or seconds since 1970. A short number in a user's text is neither.
    Time,
    /// A length or a count.
    Figure,
    Resources,
    /// Such as `CANCELLED by 5`.
    State,
    /// What `sacct -p` prints after its last separator.
    Empty,
    /// A figure that is not used, and may be a word such as `UNLIMITED`.
    OtherFigure,
    /// Anything without the separator.
    Other,
}

impl Form {
    fn fits(self, cell: &str) -> bool {
        let is_item = |item: &str| {
            !item.contains(' ')
                && item
                    .rsplit(['=', ':'])
                    .next()
                    .is_some_and(|end| end == "gpu" || starts_with_digit(end))
                && item.starts_with(char::is_alphabetic)
        };
        match self {
            Form::Time if starts_with_digit(cell) && cell.len() < "1/2/2026".len() => false,
            Form::Id | Form::Time | Form::Figure => {
                starts_with_digit(cell) && !cell.contains('=')
                    || matches!(cell, "Unknown" | "None" | "INVALID")
            }
            Form::Resources => cell.is_empty() || cell.split(',').all(is_item),
            Form::State => {
                let word = cell.split(' ').next().unwrap_or_default();
                word.len() > 1 && !word.contains(|c: char| c.is_lowercase() || c.is_ascii_digit())
            }
            Form::Empty => cell.is_empty(),
            Form::FreeText | Form::OtherFigure | Form::Other => true,
        }
    }

    /// Tells sacct's own cell from a piece of a user's text that also fits.
    fn is_usual(self, cell: &str) -> bool {
        match self {
            Form::Resources => ["cpu=", "gpu=", "gpu:"].iter().any(|it| cell.contains(it)),
            Form::OtherFigure => starts_with_digit(cell),
            _ => false,
        }
    }

    fn is_known(self) -> bool {
        matches!(self, Form::Id | Form::Time | Form::Figure | Form::Resources)
    }
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

/// The ways to read the row at the start of a text.
struct Search<'a> {
    forms: &'a [Form],
    separator: char,
    cells: Vec<&'a str>,
    tries: usize,
    /// The cells of the best reading, and the text after it.
    best: Option<(Vec<&'a str>, &'a str)>,
    is_ambiguous: bool,
}

impl<'a> Search<'a> {
    fn of(text: &'a str, forms: &'a [Form], separator: char) -> Search<'a> {
        let mut search = Search {
            forms,
            separator,
            cells: Vec::new(),
            tries: 0,
            best: None,
            is_ambiguous: false,
        };
        search.read_on(text);
        search
    }

    fn read_on(&mut self, text: &'a str) {
        let form = self.forms[self.cells.len()];
        let is_last = self.cells.len() + 1 == self.forms.len();
        let ends = text.match_indices([self.separator, '\n']).map(|(at, _)| at);
        for end in ends.chain([text.len()]) {
            self.tries += 1;
            if self.tries > MOST_TRIES {
                return;
            }
            let ends_cell = text[end..].starts_with(self.separator) != is_last;
            if ends_cell && (is_last || end < text.len()) && form.fits(text[..end].trim()) {
                self.cells.push(text[..end].trim());
                let rest = text.get(end + 1..).unwrap_or_default();
                if is_last {
                    self.weigh(rest)
                } else {
                    self.read_on(rest)
                }
                self.cells.pop();
            }
            if form != Form::FreeText || is_last && ends_cell {
                return;
            }
        }
    }

    fn fills_known_cells(&self) -> bool {
        self.best.as_ref().is_some_and(|(cells, _)| {
            let mut cells = cells.iter().zip(self.forms);
            cells.all(|(cell, form)| !form.is_known() || !cell.is_empty())
        })
    }

    /// Prefers the reading that leaves the fewest known cells empty, then the one with the most usual cells, and then
    /// the one that leaves the least of the text over.
    fn weigh(&mut self, rest: &'a str) {
        let known = |cells: &[&'a str]| {
            let known = cells
                .iter()
                .zip(self.forms)
                .filter(|(_, form)| form.is_known());
            // Of an id, it matters only whether it is a step's.
            Vec::from_iter(known.map(|(cell, form)| match form {
                Form::Id if !cell.contains('.') => "job",
                _ => *cell,
            }))
        };
        let rank = |cells: &[&'a str], rest: &str| {
            (
                known(cells).iter().filter(|it| !it.is_empty()).count(),
                (cells.iter().zip(self.forms))
                    .filter(|(cell, form)| form.is_usual(cell))
                    .count(),
                Reverse(rest.len()),
            )
        };
        if let Some((best, after)) = &self.best {
            let order = rank(&self.cells, rest).cmp(&rank(best, after));
            self.is_ambiguous |= order.is_eq() && known(&self.cells) != known(best);
            if order.is_le() {
                return;
            }
        }
        (self.best, self.is_ambiguous) = (Some((self.cells.clone(), rest)), false);
    }
}

/// Whether a line looks like a row, even if one of its cells is wrong.
fn resembles_row(line: &str, forms: &[Form], separator: char) -> bool {
    let cells = Vec::from_iter(line.split(separator).map(str::trim));
    let is_figure =
        |cell: &str| !cell.is_empty() && (Form::Figure.fits(cell) || Form::Resources.fits(cell));
    let known = forms.iter().filter(|form| form.is_known()).count();
    let fitting = forms
        .iter()
        .zip(&cells)
        .take_while(|(form, cell)| form.fits(cell));
    let start = Vec::from_iter(fitting.map(|(form, _)| *form));
    let is_cut_short = start.contains(&Form::Id) && start.contains(&Form::Time);
    is_cut_short
        || cells.len() >= forms.len()
            && cells.iter().filter(|cell| is_figure(cell)).count() * 2 > known
}

/// A row that was read.
struct Row<'a> {
    span: Range<usize>,
    line: u64,
    cells: Vec<&'a str>,
    fills_known_cells: bool,
}

pub struct Table {
    /// With those that could not be read, whose faults the usual checks then name.
    pub rows: Vec<NumberedRow>,
    pub read: usize,
}

/// `text` starts with the header, on `first_line`.
pub fn table(
    text: &str,
    first_line: u64,
    forms: &[Form],
    separator: char,
) -> Result<Table, LineError> {
    let lines = Vec::from_iter(text.split_inclusive('\n'));
    // The text is read from its end, so that each row is known to end before the next one starts.
    let mut rows = Vec::<Row>::new();
    let mut loose = Vec::<(usize, u64, &str)>::new();
    let (mut offset, mut next_like_row) = (text.len(), text.len());
    for (at, &line) in lines.iter().enumerate().rev() {
        offset -= line.len();
        let number = first_line + at as u64;
        let read = |end: usize| {
            let is_open =
                line != lines[0] && line.contains(separator) && end - offset <= LONGEST_ROW;
            let end = if is_open { end } else { offset + line.len() };
            (Search::of(&text[offset..end], forms, separator), end)
        };
        // A faulty row must not vanish into the text of the one before it.
        let (mut search, mut end) = read(next_like_row);
        let next_row = rows.last().map_or(text.len(), |next| next.span.start);
        if !search.fills_known_cells() && next_like_row < next_row {
            (search, end) = read(next_row);
        }
        // The end of this row may have passed for one that lacks a cell.
        if search.best.is_none()
            && let Some(next) = rows.last().filter(|next| !next.fills_known_cells)
        {
            (search, end) = read(next.span.end);
        }
        if search.is_ambiguous {
            let why = "a job's own text makes this row readable in two ways; leave the columns of free text, such as \
                       JobName and Constraints, out of sacct's -o, or use sacct --json";
            return Err((Some(number), why.to_owned()));
        }
        let fills_known_cells = search.fills_known_cells();
        let Some((cells, rest)) = search.best else {
            loose.push((offset, number, line));
            if resembles_row(line, forms, separator) {
                next_like_row = offset;
            }
            continue;
        };
        let span = offset..end - rest.len();
        while loose.pop_if(|(start, ..)| span.contains(start)).is_some() {}
        rows.pop_if(|next| span.contains(&next.span.start));
        rows.push(Row {
            span,
            line: number,
            cells,
            fills_known_cells,
        });
        next_like_row = offset;
    }

    // Lines of text that comes before all known cells, or last, belong to no row.
    let mut before_known = forms.iter().take_while(|form| !form.is_known());
    if before_known.any(|form| *form == Form::FreeText) || forms.last() == Some(&Form::FreeText) {
        loose.retain(|(.., line)| resembles_row(line, forms, separator));
    }
    let read = rows.len();
    let mut rows = Vec::from_iter(
        rows.into_iter()
            .map(|row| (Some(row.line), row.cells.into())),
    );
    for (_, number, line) in loose {
        rows.push((Some(number), line.split(separator).map(str::trim).collect()));
    }
    rows.sort_by_key(|(number, _)| *number);
    Ok(Table { rows, read })
}
