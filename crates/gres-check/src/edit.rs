//! One change to a configuration file, as part of a finding's fix.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use slurm::conf::syntax::{Pair, SourceFile, Statement};

/// New text for some bytes of a file.
#[derive(Clone, Debug)]
pub struct TextEdit {
    pub(crate) file: Arc<SourceFile>,
    pub(crate) range: Range<usize>,
    pub(crate) text: String,
}

impl TextEdit {
    pub(crate) fn key(&self) -> (&Path, usize, usize, &str) {
        let Range { start, end } = self.range;
        (&self.file.path, start, end, &self.text)
    }

    /// `\n` in the text becomes the file's own line break.
    pub fn new(file: &Arc<SourceFile>, range: Range<usize>, text: &str) -> TextEdit {
        let first_line = file.text.split_inclusive('\n').next().unwrap_or_default();
        let mut text = text.to_owned();
        if first_line.ends_with("\r\n") {
            text = text.replace('\n', "\r\n");
        }
        let file = Arc::clone(file);
        TextEdit { file, range, text }
    }

    /// Its line, once it alone is made.
    pub(crate) fn edited_line(&self) -> String {
        let (before, after) = (
            &self.file.text[..self.range.start],
            &self.file.text[self.range.end..],
        );
        let (before, after) = (before.rsplit('\n').next(), after.lines().next());
        format!(
            "{}{}{}",
            before.unwrap_or_default(),
            self.text,
            after.unwrap_or_default()
        )
    }

    /// Replaces a part of a statement's text.
    pub(crate) fn replace(statement: &Statement, part: Range<usize>, text: &str) -> TextEdit {
        TextEdit::new(&statement.file, statement.source_range(part), text)
    }

    pub fn set_value(pair: Pair, value: &str) -> TextEdit {
        TextEdit::replace(pair.statement, pair.value_span(), value)
    }

    /// Replaces a part of a pair's value.
    pub(crate) fn within_value(pair: Pair, part: Range<usize>, text: &str) -> TextEdit {
        let start = pair.value_span().start;
        TextEdit::replace(pair.statement, start + part.start..start + part.end, text)
    }

    pub(crate) fn rename(pair: Pair, key: &str) -> TextEdit {
        let start = pair.span().start;
        TextEdit::replace(pair.statement, start..start + pair.key.len(), key)
    }

    /// Removes a pair with the blanks before it.
    pub fn remove(pair: Pair) -> TextEdit {
        let mut edit = TextEdit::replace(pair.statement, pair.span(), "");
        let before = &edit.file.text[..edit.range.start];
        edit.range.start = before.trim_end_matches([' ', '\t']).len();
        edit
    }

    /// Adds ` text` after a statement's last word.
    pub(crate) fn extend(statement: &Statement, text: &str) -> TextEdit {
        let words = 0..statement.text.trim_end().len();
        let end = statement.source_range(words).end;
        TextEdit::new(&statement.file, end..end, &format!(" {text}"))
    }

    /// Replaces a statement's whole lines; an empty text removes them.
    pub(crate) fn replace_lines(statement: &Statement, lines: &str) -> TextEdit {
        TextEdit::new(&statement.file, statement.source.clone(), lines)
    }

    pub fn insert_before(statement: &Statement, line: &str) -> TextEdit {
        let start = statement.source.start;
        TextEdit::new(&statement.file, start..start, &format!("{line}\n"))
    }

    pub fn insert_after(statement: &Statement, line: &str) -> TextEdit {
        let end = statement.source.end;
        TextEdit::new(&statement.file, end..end, &format!("{line}\n"))
    }

    pub fn append(file: &Arc<SourceFile>, line: &str) -> TextEdit {
        TextEdit::new(file, file.text.len()..file.text.len(), &format!("{line}\n"))
    }
}

impl PartialEq for TextEdit {
    fn eq(&self, other: &TextEdit) -> bool {
        self.key() == other.key()
    }
}

impl Eq for TextEdit {}

impl Hash for TextEdit {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
