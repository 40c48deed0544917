//! What the rules report, before equal reports are merged into findings.

use std::collections::HashSet;
use std::fmt::Display;

use slurm::conf::syntax::{Pair, Statement};

use super::ConfNodeId;
use super::finding::{Finding, Severity};
use crate::edit::TextEdit;

/// One rule's report of one fault.
pub struct Lint<'a> {
    /// What it says. Its lines, and its nodes unless it has some, are filled in when it is merged.
    pub finding: Finding,
    /// `None` stands for the whole cluster.
    pub nodes: Option<Vec<ConfNodeId>>,
    /// A statement, and an offset in its text.
    pub at: Option<(&'a Statement, usize)>,
    pub related: Option<Pair<'a>>,
    /// Edits that are right only if every node that reads the statement needs them.
    pub shared_edits: Vec<(&'a Statement, TextEdit)>,
    pub is_harmless_if_supplied: bool,
}

impl<'a> Lint<'a> {
    pub fn new(severity: Severity, kind: &'static str, message: impl Display) -> Self {
        Lint {
            finding: Finding::new(severity, kind, message, ""),
            nodes: None,
            at: None,
            related: None,
            shared_edits: Vec::new(),
            is_harmless_if_supplied: false,
        }
    }

    pub fn error(kind: &'static str, message: impl Display) -> Self {
        Lint::new(Severity::Error, kind, message)
    }

    pub fn warning(kind: &'static str, message: impl Display) -> Self {
        Lint::new(Severity::Warning, kind, message)
    }

    pub fn advice(kind: &'static str, message: impl Display) -> Self {
        Lint::new(Severity::Advice, kind, message)
    }

    pub fn at(self, pair: impl Into<Option<Pair<'a>>>) -> Self {
        match pair.into() {
            Some(pair) => self.at_offset(pair.statement, pair.span().start),
            None => self,
        }
    }

    pub fn at_offset(mut self, statement: &'a Statement, offset: usize) -> Self {
        self.at = Some((statement, offset));
        self
    }

    pub fn related(mut self, pair: impl Into<Option<Pair<'a>>>) -> Self {
        self.related = pair.into();
        self
    }

    /// Marks something that Slurm only ignores, and that is an error only where a node then lacks GPUs.
    pub fn if_gpus_are_lost(mut self) -> Self {
        self.is_harmless_if_supplied = true;
        self
    }

    pub fn slurm_says(mut self, error: impl Into<String>) -> Self {
        self.finding.slurm_error = Some(error.into());
        self
    }

    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.finding.fix = fix.into();
        self
    }

    pub fn edit(mut self, edit: impl Into<Option<TextEdit>>) -> Self {
        self.finding.edits.extend(edit.into());
        self
    }

    /// An edit of `pair`'s line that suits these nodes, but may not suit others that read it.
    pub fn shared_edit(mut self, pair: Pair<'a>, edit: TextEdit) -> Self {
        self.shared_edits.push((pair.statement, edit));
        self
    }

    /// A [`Lint::shared_edit`] that gives `pair` a new value.
    pub fn set(self, pair: Pair<'a>, value: &str) -> Self {
        self.shared_edit(pair, TextEdit::set_value(pair, value))
    }

    /// A [`Lint::shared_edit`] that adds `text` to the end of `pair`'s line.
    pub fn extend(self, pair: Pair<'a>, text: &str) -> Self {
        self.shared_edit(pair, TextEdit::extend(pair.statement, text))
    }

    /// The fix, and its edit, that give `pair` a new value for all nodes.
    pub fn rewrite(self, pair: Pair, key: &str, value: &str) -> Self {
        self.fix(format!("Write {key}={value}."))
            .edit(TextEdit::set_value(pair, value))
    }
}

/// A file of nothing but faults must not take all the memory.
const MOST_BYTES: usize = 128 << 20;
const BYTES_OF_A_LINT: usize = 1000;

#[derive(Default)]
pub struct Lints<'a> {
    pub all: Vec<Lint<'a>>,
    failing: HashSet<ConfNodeId>,
    /// How many were only counted, and about how many bytes the others take.
    pub dropped: usize,
    size: usize,
    has_error: bool,
}

impl<'a> Lints<'a> {
    /// Adds the lints, if there are any, for these nodes.
    pub fn extend(&mut self, nodes: &[ConfNodeId], lints: impl IntoIterator<Item = Lint<'a>>) {
        for lint in lints {
            self.add(nodes, lint);
        }
    }

    pub fn add(&mut self, nodes: &[ConfNodeId], mut lint: Lint<'a>) {
        if lint.finding.severity == Severity::Error {
            self.failing.extend(nodes);
        }
        lint.nodes = Some(nodes.to_vec());
        self.size += size_of_val(nodes);
        self.add_for_all(lint);
    }

    pub fn add_for_all(&mut self, lint: Lint<'a>) {
        self.size += BYTES_OF_A_LINT;
        // The exit status depends on there being an error.
        let is_first_error = lint.finding.severity == Severity::Error && !self.has_error;
        self.has_error |= is_first_error;
        if self.size < MOST_BYTES || is_first_error {
            self.all.push(lint);
        } else {
            self.dropped += 1;
        }
    }

    /// Adds a lint for the nodes that read a statement, or for all if none does.
    pub fn add_for(&mut self, readers: &[ConfNodeId], lint: Lint<'a>) {
        match readers {
            [] => self.add_for_all(lint),
            nodes => self.add(nodes, lint),
        }
    }

    /// Makes a warning of each error that only [`Lint::if_gpus_are_lost`] holds, where none of its nodes is `short` of
    /// GPUs. Returns the nodes whose lack of GPUs the other such errors explain.
    pub fn pardon(&mut self, short: &HashSet<ConfNodeId>) -> HashSet<ConfNodeId> {
        let mut explained = HashSet::new();
        self.failing.clear();
        for lint in self
            .all
            .iter_mut()
            .filter(|it| it.finding.severity == Severity::Error)
        {
            if !lint.is_harmless_if_supplied {
                self.failing.extend(lint.nodes.iter().flatten());
                continue;
            }
            let losing = match &lint.nodes {
                Some(nodes) => {
                    Vec::from_iter(nodes.iter().copied().filter(|it| short.contains(it)))
                }
                None => Vec::from_iter(short.iter().copied()),
            };
            if losing.is_empty() {
                lint.finding.severity = Severity::Warning;
                lint.finding.message += " The nodes get their GPUs in another way.";
                lint.finding.slurm_error = None;
            }
            explained.extend(losing);
        }
        self.failing.extend(&explained);
        explained
    }

    /// Whether an error found so far can account for the node's symptoms.
    pub fn explains(&self, node: ConfNodeId) -> bool {
        self.failing.contains(&node)
    }
}
