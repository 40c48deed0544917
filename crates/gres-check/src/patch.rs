//! Changes to configuration files, and their unified diff.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use slurm::conf::syntax::{Pair, SourceFile, Statement};

const CONTEXT_LINES: usize = 3;

/// New text for some bytes of a file.
#[derive(Clone, Debug)]
pub struct Edit {
    pub file: Arc<SourceFile>,
    pub range: Range<usize>,
    pub text: String,
}

impl Edit {
    fn key(&self) -> (&Path, usize, usize, &str) {
        (
            &self.file.path,
            self.range.start,
            self.range.end,
            &self.text,
        )
    }

    /// `\n` in the text becomes the file's own line break.
    fn new(file: &Arc<SourceFile>, range: Range<usize>, text: &str) -> Edit {
        let crlf = file
            .text
            .split_inclusive('\n')
            .next()
            .is_some_and(|line| line.ends_with("\r\n"));
        Edit {
            file: Arc::clone(file),
            range,
            text: if crlf {
                text.replace('\n', "\r\n")
            } else {
                text.to_owned()
            },
        }
    }

    /// Replaces a part of a statement's text.
    pub fn replace(statement: &Statement, part: Range<usize>, text: &str) -> Edit {
        Edit::new(&statement.file, statement.source_range(part), text)
    }

    pub fn set_value(pair: Pair, value: &str) -> Edit {
        Edit::replace(pair.statement, pair.value_span(), value)
    }

    /// Replaces a part of a pair's value.
    pub fn within_value(pair: Pair, part: Range<usize>, text: &str) -> Edit {
        let start = pair.value_span().start;
        Edit::replace(pair.statement, start + part.start..start + part.end, text)
    }

    pub fn rename(pair: Pair, key: &str) -> Edit {
        let start = pair.span().start;
        Edit::replace(pair.statement, start..start + pair.key.len(), key)
    }

    /// Removes a pair with the blanks before it.
    pub fn remove(pair: Pair) -> Edit {
        let mut edit = Edit::replace(pair.statement, pair.span(), "");
        edit.range.start = edit.file.text[..edit.range.start]
            .trim_end_matches([' ', '\t'])
            .len();
        edit
    }

    /// Adds ` text` after a statement's last word.
    pub fn extend(statement: &Statement, text: &str) -> Edit {
        let end = statement
            .source_range(0..statement.text.trim_end().len())
            .end;
        Edit::new(&statement.file, end..end, &format!(" {text}"))
    }

    /// Replaces a statement's whole lines; an empty text removes them.
    pub fn replace_lines(statement: &Statement, lines: &str) -> Edit {
        Edit::new(&statement.file, statement.source.clone(), lines)
    }

    pub fn insert_before(statement: &Statement, line: &str) -> Edit {
        let start = statement.source.start;
        Edit::new(&statement.file, start..start, &format!("{line}\n"))
    }

    pub fn append(file: &Arc<SourceFile>, line: &str) -> Edit {
        Edit::new(file, file.text.len()..file.text.len(), &format!("{line}\n"))
    }
}

impl PartialEq for Edit {
    fn eq(&self, other: &Edit) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Edit {}

impl Hash for Edit {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

/// The changes to one file.
pub struct FilePatch<'a> {
    pub file: &'a SourceFile,
    edits: Vec<&'a Edit>,
}

/// Whole lines that are replaced together.
struct Change {
    lines: Range<usize>,
    text: String,
}

/// Sorts edits by file. Of edits that overlap, the first stays.
pub fn by_file<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> Vec<FilePatch<'a>> {
    let mut edits: Vec<&Edit> = edits.into_iter().collect();
    edits.sort_by_key(|edit| edit.key());
    edits.dedup();
    let mut patches: BTreeMap<&Path, FilePatch> = BTreeMap::new();
    for edit in edits {
        let new = || FilePatch {
            file: &edit.file,
            edits: Vec::new(),
        };
        let patch = patches.entry(&edit.file.path).or_insert_with(new);
        if patch
            .edits
            .last()
            .is_none_or(|last| last.range.end <= edit.range.start)
        {
            patch.edits.push(edit);
        }
    }
    patches.into_values().collect()
}

impl FilePatch<'_> {
    /// The hunks of a unified diff, without the lines that name the file.
    pub fn hunks(&self) -> String {
        let lines: Vec<&str> = self.file.text.split_inclusive('\n').collect();
        let changes = self.changes(&lines);
        let mut diff = String::new();
        let mut growth = 0;
        for near in changes.chunk_by(|a, b| b.lines.start - a.lines.end <= 2 * CONTEXT_LINES) {
            let (first, end) = (near[0].lines.start, near[near.len() - 1].lines.end);
            let around =
                |context: usize| first.saturating_sub(context)..lines.len().min(end + context);
            // A line that was no UTF-8 cannot be quoted back, so the context stops short of it.
            let quotable = |shown: &Range<usize>| {
                !lines[shown.clone()]
                    .iter()
                    .any(|line| line.contains('\u{fffd}'))
            };
            let shown = (1..=CONTEXT_LINES)
                .rev()
                .map(around)
                .find(quotable)
                .unwrap_or(first..end);
            let mut body = String::new();
            let (mut next, mut new_length) = (shown.start, shown.len());
            for change in near {
                write_lines(&mut body, ' ', &lines[next..change.lines.start]);
                write_lines(&mut body, '-', &lines[change.lines.clone()]);
                let added: Vec<&str> = change.text.split_inclusive('\n').collect();
                write_lines(&mut body, '+', &added);
                new_length = new_length + added.len() - change.lines.len();
                next = change.lines.end;
            }
            write_lines(&mut body, ' ', &lines[next..shown.end]);
            let span = |start: usize, length: usize| format!("{},{length}", start + length.min(1));
            let old = span(shown.start, shown.len());
            let new = span(shown.start.saturating_add_signed(growth), new_length);
            let _ = write!(diff, "@@ -{old} +{new} @@\n{body}");
            growth += new_length as isize - shown.len() as isize;
        }
        diff
    }

    fn changes(&self, lines: &[&str]) -> Vec<Change> {
        let text = &self.file.text;
        let mut starts = vec![0];
        starts.extend(lines.iter().scan(0, |end, line| {
            *end += line.len();
            Some(*end)
        }));
        let unfinished = !text.is_empty() && !text.ends_with('\n');
        let touched = |edit: &Edit| {
            let first = starts.partition_point(|start| *start <= edit.range.start) - 1;
            let end = starts.partition_point(|start| *start < edit.range.end);
            let whole_lines = starts[end] == edit.range.end
                && (edit.text.ends_with('\n')
                    || edit.text.is_empty() && starts[first] == edit.range.start);
            match (first == lines.len() && unfinished, whole_lines) {
                (true, _) => first - 1..first,
                (_, true) => first..end,
                _ => {
                    first
                        ..lines
                            .len()
                            .min(starts.partition_point(|start| *start <= edit.range.end))
                }
            }
        };
        let mut groups: Vec<(Range<usize>, Vec<&Edit>)> = Vec::new();
        for edit in &self.edits {
            let touched = touched(edit);
            match groups.last_mut() {
                Some((lines, edits)) if touched.start < lines.end => {
                    lines.end = lines.end.max(touched.end);
                    edits.push(edit);
                }
                _ => groups.push((touched, vec![edit])),
            }
        }
        let change = |(lines, edits): (Range<usize>, Vec<&Edit>)| {
            let (mut new, mut next) = (String::new(), starts[lines.start]);
            for edit in edits {
                new += &text[next..edit.range.start];
                let appends = edit.range.start == text.len() && edit.text.ends_with('\n');
                if appends && !new.is_empty() && !new.ends_with('\n') {
                    new.push('\n');
                }
                new += &edit.text;
                next = edit.range.end;
            }
            new += &text[next..starts[lines.end]];
            Change { lines, text: new }
        };
        groups.into_iter().map(change).collect()
    }
}

fn write_lines(diff: &mut String, sign: char, lines: &[&str]) {
    for line in lines {
        diff.push(sign);
        *diff += line;
        if !line.ends_with('\n') {
            *diff += "\n\\ No newline at end of file\n";
        }
    }
}
