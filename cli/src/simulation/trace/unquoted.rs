//! Splits sacct's output into rows. It quotes nothing, so a user's text may hold the separator or a line break.
//!
//! The columns whose form is known tell where the text ends.

use csv::StringRecord;

use super::LineError;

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
            Form::FreeText | Form::Other => true,
        }
    }

    fn is_known(self) -> bool {
        !matches!(self, Form::State | Form::FreeText | Form::Other)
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

    /// Whether the row may go on in the next lines. A text that ends in a separator looks like an empty last cell.
    fn may_go_on(&self) -> bool {
        self.best
            .as_ref()
            .is_none_or(|(cells, _)| self.ends_empty(cells))
    }

    fn ends_empty(&self, cells: &[&str]) -> bool {
        self.forms.last() != Some(&Form::FreeText) && cells.last() == Some(&"")
    }

    /// Prefers the reading that leaves the fewest known cells empty, and then the one of the fewest lines.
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
                !self.ends_empty(cells),
                rest.len(),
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
    cells.len() >= forms.len() && cells.iter().filter(|cell| is_figure(cell)).count() * 2 > known
}

/// Each row with its line. `text` starts with the header, on `first_line`.
pub fn rows(
    text: &str,
    first_line: u64,
    forms: &[Form],
    separator: char,
) -> Result<Vec<(Option<u64>, StringRecord)>, LineError> {
    let lines = Vec::from_iter(text.split_inclusive('\n'));
    let is_row = |line: &str| Search::of(line, forms, separator).best.is_some();
    let edges_are_text = forms[0] == Form::FreeText || forms.last() == Some(&Form::FreeText);
    let (mut rows, mut at, mut offset) = (Vec::new(), 0, 0);
    while let Some(&line) = lines.get(at) {
        let number = Some(first_line + at as u64);
        let mut length = line.len();
        let mut search = Search::of(line, forms, separator);
        // Text may go on for lines, but not into one that is a row by itself.
        if search.may_go_on() && line != lines[0] && line.contains(separator) {
            for next in lines[at + 1..]
                .iter()
                .take_while(|next| **next != lines[0] && !is_row(next))
            {
                length += next.len();
                if length > LONGEST_ROW {
                    break;
                }
            }
            search = Search::of(&text[offset..offset + length], forms, separator);
        }
        if search.is_ambiguous {
            let why = "a job's own text makes this row readable in two ways; leave JobName, Comment and SubmitLine out of \
                       sacct's -o, or use sacct --json";
            return Err((number, why.to_owned()));
        }
        let end = offset
            + search
                .best
                .as_ref()
                .map_or(line.len(), |(_, rest)| length - rest.len());
        match search.best {
            Some((cells, _)) => rows.push((number, cells.into())),
            None if edges_are_text && !resembles_row(line, forms, separator) => {}
            // The usual checks then name its fault.
            None => rows.push((number, line.split(separator).map(str::trim).collect())),
        }
        while offset < end {
            (offset, at) = (offset + lines[at].len(), at + 1);
        }
    }
    Ok(rows)
}
