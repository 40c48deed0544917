//! Findings that carry their own edit, from which `gpupower setup` makes its patch.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gres_check::TextEdit;
use gres_check::rules::Finding;
use slurm::conf::syntax::SourceFile;
use slurm::files::read_source;

use super::site::Installation;

pub fn with_edit(finding: Finding, edit: Option<TextEdit>) -> Finding {
    let edits = Vec::from_iter(edit);
    Finding { edits, ..finding }
}

/// A file that does not exist yet is empty.
pub fn source(path: &Path) -> Arc<SourceFile> {
    let (path, text) = (path.to_owned(), String::new());
    Arc::new(read_source(&path).unwrap_or(SourceFile { path, text }))
}

pub fn absolute(path: PathBuf) -> PathBuf {
    std::path::absolute(&path).unwrap_or(path)
}

/// Gives a key of slurm.conf this value, on its last line or on a new one.
pub fn set_value(site: &Installation, key: &str, new: &str) -> Option<TextEdit> {
    match site.setting(key) {
        Some(line) => Some(TextEdit::set_value(line, new)),
        None => Some(TextEdit::append(
            site.files.slurm_conf.root.as_ref()?,
            &format!("{key}={new}"),
        )),
    }
}

/// Makes that the finding's place and fix.
pub fn set_key(site: &Installation, finding: Finding, key: &str, new: &str) -> Finding {
    let fix = format!("Write {key}={new} in slurm.conf.");
    with_edit(
        Finding { fix, ..finding }.at(site.setting(key)),
        set_value(site, key, new),
    )
}
