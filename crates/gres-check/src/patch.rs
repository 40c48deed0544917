//! The findings' fixes as unified diffs.

use std::fmt::Write;

use similar::udiff::UnifiedHunkHeader;
use similar::{Algorithm, DiffOp, capture_diff_slices, group_diff_ops};
use slurm::conf::syntax::SourceFile;

use crate::edit::TextEdit;
use crate::rules::Finding;

const CONTEXT_LINES: usize = 3;

/// A file, and its text with all fixes made.
pub struct FilePatch<'a> {
    pub file: &'a SourceFile,
    fixed: String,
}

pub fn by_file(findings: &[Finding]) -> Vec<FilePatch<'_>> {
    let mut edits: Vec<&TextEdit> = findings.iter().flat_map(|finding| &finding.edits).collect();
    edits.sort_by_key(|edit| edit.key());
    edits.dedup();
    let files = edits.chunk_by(|a, b| a.file.path == b.file.path);
    files.map(FilePatch::new).collect()
}

impl<'a> FilePatch<'a> {
    /// The edits are sorted, and all of one file. Of those that overlap, the first is made.
    fn new(edits: &[&'a TextEdit]) -> FilePatch<'a> {
        let file = &edits[0].file;
        let mut fixed = String::new();
        let mut copied = 0;
        for edit in edits {
            if edit.range.start < copied {
                continue;
            }
            fixed += &file.text[copied..edit.range.start];
            let appends_line = edit.range.start == file.text.len() && edit.text.ends_with('\n');
            if appends_line && !fixed.is_empty() && !fixed.ends_with('\n') {
                fixed.push('\n');
            }
            // Slurm would join the new line to a last line that ends in a backslash.
            if appends_line
                && fixed
                    .lines()
                    .last()
                    .is_some_and(|line| line.trim_end().ends_with('\\'))
            {
                fixed.push('\n');
            }
            fixed += &edit.text;
            copied = edit.range.end;
        }
        fixed += &file.text[copied..];
        FilePatch { file, fixed }
    }

    pub fn is_script(&self) -> bool {
        self.fixed.starts_with("#!")
    }

    /// The hunks of a unified diff, without the lines that name the file.
    pub fn hunks(&self) -> String {
        // `similar` would also end a line at a bare carriage return, which patch and git do not.
        let old: Vec<&str> = self.file.text.split_inclusive('\n').collect();
        let new: Vec<&str> = self.fixed.split_inclusive('\n').collect();
        let changes = capture_diff_slices(Algorithm::Myers, &old, &new);
        let hunks = group_diff_ops(changes, CONTEXT_LINES).into_iter();
        let mut diff = String::new();
        for hunk in hunks.flat_map(|hunk| quotable(hunk, &old)) {
            let _ = writeln!(diff, "{}", UnifiedHunkHeader::new(&hunk));
            for line in hunk.iter().flat_map(|op| op.iter_changes(&old, &new)) {
                let _ = write!(diff, "{}{}", line.tag(), line.value());
                if !line.value().ends_with('\n') {
                    diff += "\n\\ No newline at end of file\n";
                }
            }
        }
        diff
    }
}

/// A line that was not UTF-8 cannot be quoted back, so the context shrinks to leave it out.
fn quotable(hunk: Vec<DiffOp>, old: &[&str]) -> Vec<Vec<DiffOp>> {
    for context in (1..=CONTEXT_LINES).rev() {
        let hunks = group_diff_ops(hunk.clone(), context);
        let mut lines = hunks.iter().flatten().flat_map(|op| &old[op.old_range()]);
        if !lines.any(|line| line.contains(char::REPLACEMENT_CHARACTER)) {
            return hunks;
        }
    }
    group_diff_ops(hunk, 0)
}
