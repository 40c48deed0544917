//! Takes typed values out of a tree. A fault is noted and reading goes on, so that one run shows them all.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use libpower::text::edit_distance;
use libpower::units::parse_power;

use super::TopologyFinding;
use super::findings::Findings;
use super::tree::{Kind, Value};

const LONGEST_COMPARED: usize = 80;
/// Above the lines of any one file.
pub(super) const SECOND_FILE: usize = 1 << 30;

#[derive(Default)]
pub(super) struct Reader {
    file: PathBuf,
    /// A file whose lines are numbered from `SECOND_FILE` on.
    pub second_file: PathBuf,
    pub faults: Findings,
    pub warnings: Findings,
}

/// The keys that a table may have.
#[derive(Clone, Copy)]
pub(super) enum Keys {
    /// These and no others.
    Ours(&'static [&'static str]),
    /// DPS's, in any letter case. Its versions add keys, so only a near miss of these is a fault.
    Dps(&'static [&'static str]),
}

impl Keys {
    fn find(self, name: &str) -> Option<&'static str> {
        let (Keys::Ours(known) | Keys::Dps(known)) = self;
        let exact = known.iter().find(|key| **key == name);
        if exact.is_some() || matches!(self, Keys::Ours(_)) {
            return exact.copied();
        }
        let folded = fold_case(name);
        known.iter().find(|key| fold_case(key) == folded).copied()
    }
}

/// A table's known keys. A null counts as absent.
pub(super) struct Table<'a> {
    pub line: usize,
    fields: Vec<Field<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub key: &'static str,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn file(value: &'a Value) -> Field<'a> {
        let key = "the file";
        Field { key, value }
    }
}

impl<'a> Table<'a> {
    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        self.fields.iter().copied().find(|field| field.key == key)
    }
}

fn fold_case(key: &str) -> String {
    key.replace(['_', '-'], "").to_ascii_lowercase()
}

/// The candidate that `word` may be a misspelling of.
pub(super) fn near_miss<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word = fold_case(word);
    let most_edits = if word.chars().count() > 6 { 2 } else { 1 };
    let (_, nearest) = candidates
        .into_iter()
        // The distance takes the product of the lengths to work out.
        .filter(|candidate| word.len().max(candidate.len()) <= LONGEST_COMPARED)
        .map(|candidate| (edit_distance(&word, &fold_case(candidate)), candidate))
        .filter(|(distance, _)| *distance <= most_edits)
        .min()?;
    Some(nearest)
}

impl Reader {
    pub fn new(path: &Path) -> Reader {
        Reader {
            file: path.to_owned(),
            ..Reader::default()
        }
    }

    fn finding(&self, line: usize, message: impl Display) -> TopologyFinding {
        let file = if line < SECOND_FILE {
            &self.file
        } else {
            &self.second_file
        };
        TopologyFinding::new(file, line % SECOND_FILE, message)
    }

    pub fn fault(&mut self, line: usize, message: impl Display) {
        self.faults.add(self.finding(line, message));
    }

    /// Each warning is given once, at its first place.
    pub fn warn(&mut self, line: usize, message: impl Display) {
        let warning = self.finding(line, message);
        if !self.warnings.has(&warning.message) {
            self.warnings.add(warning);
        }
    }

    pub fn expected<T>(&mut self, field: Field, what: &str) -> Option<T> {
        self.fault(field.value.line, format!("{} must be {what}", field.key));
        None
    }

    pub fn table<'a>(&mut self, field: Field<'a>, keys: Keys) -> Option<Table<'a>> {
        let (Keys::Ours(known) | Keys::Dps(known)) = keys;
        let Kind::Table(pairs) = &field.value.kind else {
            let what = format!("a table with the keys {}", known.join(", "));
            return self.expected(field, &what);
        };
        let mut table = Table {
            line: field.value.line,
            fields: Vec::new(),
        };
        for (name, value) in pairs {
            match keys.find(name) {
                None => self.unknown_key(name, value.line, keys),
                Some(_) if matches!(value.kind, Kind::Null) => {}
                Some(key) if table.get(key).is_some() => {
                    self.fault(value.line, format!("{key} is given twice; keep one"));
                }
                Some(key) => table.fields.push(Field { key, value }),
            }
        }
        Some(table)
    }

    fn unknown_key(&mut self, name: &str, line: usize, keys: Keys) {
        let (Keys::Ours(known) | Keys::Dps(known)) = keys;
        match (near_miss(name, known.iter().copied()), keys) {
            (Some(key), _) => self.fault(line, format!("unknown key {name:?}; write {key}")),
            (None, Keys::Ours(_)) => {
                let known = known.join(", ");
                self.fault(line, format!("unknown key {name:?}; use one of {known}"));
            }
            (None, Keys::Dps(_)) if name.starts_with(['@', '$']) => {}
            (None, Keys::Dps(_)) => self.warn(line, format!("unknown key {name:?} is ignored")),
        }
    }

    /// The tables of a list that may be absent.
    pub fn tables<'a>(&mut self, list: Option<Field<'a>>, keys: Keys) -> Vec<Table<'a>> {
        let Some(list @ Field { key, value }) = list else {
            return Vec::new();
        };
        let Kind::List(items) = &value.kind else {
            let what = match keys {
                Keys::Ours(_) => format!("a list of tables; start each with [[{key}]]"),
                Keys::Dps(_) => "a list".to_owned(),
            };
            return self.expected(list, &what).unwrap_or_default();
        };
        let fields = items.iter().map(|value| Field { key, value });
        fields.filter_map(|field| self.table(field, keys)).collect()
    }

    pub fn required<'a>(&mut self, table: &Table<'a>, key: &str) -> Option<Field<'a>> {
        let field = table.get(key);
        if field.is_none() {
            self.fault(table.line, format!("{key} is missing here; add it"));
        }
        field
    }

    pub fn required_text<'a>(&mut self, table: &Table<'a>, key: &str) -> Option<(&'a str, usize)> {
        let field = self.required(table, key);
        Some((self.text(field)?, field?.value.line))
    }

    /// DPS writes a zero for a factor that is not set.
    pub fn dps_factor(&mut self, field: Option<Field>) -> Option<f64> {
        self.fraction(field.filter(|field| !matches!(field.value.kind, Kind::Number(0.0))))
    }

    pub fn text<'a>(&mut self, field: Option<Field<'a>>) -> Option<&'a str> {
        match &field?.value.kind {
            Kind::Text(text) => Some(text.trim()),
            _ => self.expected(field?, "text in quotes"),
        }
    }

    /// One text or a list of them, each with its line.
    pub fn texts<'a>(&mut self, field: Option<Field<'a>>) -> Vec<(&'a str, usize)> {
        let Some(Field { key, value }) = field else {
            return Vec::new();
        };
        let values = match &value.kind {
            Kind::List(items) => items.as_slice(),
            _ => std::slice::from_ref(value),
        };
        let fields = values.iter().map(|value| Field { key, value });
        let texts = fields.filter_map(|field| Some((self.text(Some(field))?, field.value.line)));
        texts.collect()
    }

    pub fn flag(&mut self, field: Option<Field>) -> Option<bool> {
        match field?.value.kind {
            Kind::Flag(flag) => Some(flag),
            _ => self.expected(field?, "true or false, without quotes"),
        }
    }

    pub fn number(&mut self, field: Option<Field>) -> Option<f64> {
        let number = match &field?.value.kind {
            Kind::Number(number) => Some(*number),
            Kind::Text(text) => text.trim().parse().ok(),
            _ => None,
        };
        number
            .filter(|number| number.is_finite() && *number >= 0.0)
            .or_else(|| self.expected(field?, "a number that is not negative"))
    }

    /// `0.95` or `"95%"`.
    pub fn fraction(&mut self, field: Option<Field>) -> Option<f64> {
        let fraction = match &field?.value.kind {
            Kind::Number(number) => Some(*number),
            Kind::Text(text) => match text.trim().strip_suffix('%') {
                Some(percent) => format!("{}e-2", percent.trim()).parse().ok(),
                None => text.trim().parse().ok(),
            },
            _ => None,
        };
        fraction
            .filter(|fraction| *fraction > 0.0 && *fraction <= 1.0)
            .or_else(|| self.expected(field?, "above 0 and at most 1, such as 0.95"))
    }

    /// Watts as a number, or text such as `"7.5 kW"`.
    pub fn power(&mut self, field: Option<Field>) -> Option<f64> {
        let Field { key, value } = field?;
        let watts = match &value.kind {
            Kind::Number(watts) => parse_power(&watts.to_string()),
            Kind::Text(text) => parse_power(text),
            _ => return self.expected(field?, "a power, such as \"500W\" or \"7.5kW\""),
        };
        watts
            .map_err(|error| self.fault(value.line, format!("{key}: {error}")))
            .ok()
    }
}
