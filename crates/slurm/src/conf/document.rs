//! A configuration file with everything that it includes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::syntax::{SourceFile, Statement, statements};

/// Bounds on files that include each other many times over without a loop.
const MAX_INCLUDES: usize = 20_000;
const MAX_DEPTH: usize = 64;
const MAX_BYTES: usize = 64 << 20;
/// Enough for a line of its own for each MIG slice of 100,000 GPUs.
const MAX_STATEMENTS: usize = 1_000_000;

/// Where included files come from.
pub trait Files {
    /// The file that an `Include` names, or why it cannot be read.
    fn read(&self, path: &Path) -> Result<SourceFile, String>;

    /// A name that is the same for every path to one file.
    fn identity(&self, path: &Path) -> PathBuf {
        path.to_owned()
    }

    /// The names in a folder.
    fn list(&self, folder: &Path) -> Vec<String>;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IncludeProblem {
    #[error("Include does not expand wildcards")]
    Glob {
        /// The paths that a shell would have given, as they would be written.
        matches: Vec<String>,
    },
    #[error("the included file {} cannot be read: {why}", path.display())]
    Unreadable { path: PathBuf, why: String },
    #[error("Include loop: {} is already being read, so the files include each other forever", .0.display())]
    Loop(PathBuf),
    #[error("the files include too much, or too deeply")]
    TooMuch,
    #[error("the files have over {MAX_STATEMENTS} lines, and the rest was not read")]
    TooLong,
    #[error("Include knows only the modifier %c, and only after ClusterName is set")]
    Modifier,
}

#[derive(Clone, Debug)]
pub struct IncludeFault {
    pub statement: Statement,
    pub problem: IncludeProblem,
}

/// The statements of a file and its includes, in the order that Slurm reads them.
#[derive(Clone, Debug, Default)]
pub struct Document {
    /// The file itself; `None` if there is none.
    pub root: Option<Arc<SourceFile>>,
    pub statements: Vec<Statement>,
    pub include_faults: Vec<IncludeFault>,
    /// In lower case, as `%c` gives it.
    pub cluster_name: Option<String>,
}

impl Document {
    /// Relative includes start from `folder`, which is slurm.conf's for both files.
    pub fn load(
        root: SourceFile,
        folder: &Path,
        cluster_name: Option<String>,
        files: &dyn Files,
    ) -> Document {
        let mut loader = Loader {
            document: Document {
                cluster_name,
                ..Document::default()
            },
            folder,
            files,
            open: Vec::new(),
            includes: 0,
            bytes: 0,
            gave_up: false,
        };
        loader.add(root);
        loader.document
    }
}

struct Loader<'a> {
    document: Document,
    folder: &'a Path,
    files: &'a dyn Files,
    open: Vec<PathBuf>,
    includes: usize,
    bytes: usize,
    gave_up: bool,
}

/// The path of an `Include` line, which must start in the first column.
pub fn include_path(text: &str) -> Option<&str> {
    let (word, rest) = text.split_once(|c: char| c.is_ascii_whitespace())?;
    if !word.eq_ignore_ascii_case("include") {
        return None;
    }
    rest.split_ascii_whitespace().next()
}

impl Loader<'_> {
    fn add(&mut self, file: SourceFile) {
        self.bytes += file.text.len();
        self.open.push(self.files.identity(&file.path));
        let file = Arc::new(file);
        self.document.root.get_or_insert_with(|| Arc::clone(&file));
        for statement in statements(&file) {
            if self.document.statements.len() >= MAX_STATEMENTS {
                let problem = IncludeProblem::TooLong;
                self.document
                    .include_faults
                    .push(IncludeFault { statement, problem });
                break;
            }
            let Some(path) = include_path(&statement.text) else {
                let first = statement.pairs().next();
                if let Some(name) = first.filter(|pair| pair.is("ClusterName")) {
                    self.document.cluster_name = Some(name.value.to_lowercase());
                }
                self.document.statements.push(statement);
                continue;
            };
            if self.gave_up {
                continue;
            }
            if let Err(problem) = self.include(path) {
                self.gave_up |=
                    matches!(problem, IncludeProblem::Loop(_) | IncludeProblem::TooMuch);
                let fault = IncludeFault { statement, problem };
                self.document.include_faults.push(fault);
            }
        }
        self.open.pop();
    }

    fn include(&mut self, written: &str) -> Result<(), IncludeProblem> {
        let written = match &self.document.cluster_name {
            Some(name) => written.replace("%c", name),
            None => written.to_owned(),
        };
        if written.contains('%') {
            return Err(IncludeProblem::Modifier);
        }
        if !written.contains('*') {
            return self.include_file(&written);
        }
        // The files that were meant are read anyway, or their nodes would be reported as undefined.
        let mut matches = glob(self.files, self.folder, &written);
        matches.retain(|path| !self.is_open(&self.folder.join(path)));
        for path in &matches {
            let _ = self.include_file(path);
        }
        Err(IncludeProblem::Glob { matches })
    }

    fn is_open(&self, path: &Path) -> bool {
        self.open.contains(&self.files.identity(path))
    }

    fn include_file(&mut self, written: &str) -> Result<(), IncludeProblem> {
        self.includes += 1;
        if self.includes > MAX_INCLUDES || self.bytes > MAX_BYTES || self.open.len() > MAX_DEPTH {
            return Err(IncludeProblem::TooMuch);
        }
        let path = self.folder.join(written);
        let file =
            (self.files.read(&path)).map_err(|why| IncludeProblem::Unreadable { path, why })?;
        if self.is_open(&file.path) {
            return Err(IncludeProblem::Loop(file.path));
        }
        self.add(file);
        Ok(())
    }
}

/// The paths that a `*` in the last part of `written` stands for, sorted and written alike.
pub(crate) fn glob(files: &dyn Files, folder: &Path, written: &str) -> Vec<String> {
    let (parent, pattern) = written.split_at(written.rfind('/').map_or(0, |slash| slash + 1));
    let Some((head, tail)) = pattern.split_once('*') else {
        return Vec::new();
    };
    let mut names = files.list(&folder.join(parent));
    names.retain(|name| {
        let rest = name.strip_prefix(head);
        !name.starts_with('.') && rest.is_some_and(|rest| rest.ends_with(tail))
    });
    names.sort();
    names.iter().map(|name| format!("{parent}{name}")).collect()
}
