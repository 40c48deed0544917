//! Includes that Slurm cannot follow.

use slurm::conf::document::{IncludeFault, IncludeProblem, include_path};

use super::cluster::ClusterConfig;
use super::lint::{Lint, Lints};
use crate::edit::TextEdit;

pub fn check<'a>(cluster: &mut ClusterConfig<'a>, lints: &mut Lints<'a>) {
    for include in &cluster.input.slurm_conf.include_faults {
        cluster.slurm_conf_incomplete |= !was_read(include);
        lints.add_for_all(explain(include).at_offset(&include.statement, 0));
    }
    let debug_flags = cluster.value("DebugFlags").to_uppercase();
    let globs_silenced = debug_flags.contains("GLOB_SILENCE");
    for include in &cluster.input.gres_conf.include_faults {
        cluster.gres_conf_incomplete |= !was_read(include);
        if !(globs_silenced && matches!(include.problem, IncludeProblem::Glob { .. })) {
            lints.add_for_all(explain(include).at_offset(&include.statement, 0));
        }
    }
}

fn was_read(include: &IncludeFault) -> bool {
    matches!(&include.problem, IncludeProblem::Glob { matches } if !matches.is_empty())
}

fn explain(IncludeFault { statement, problem }: &IncludeFault) -> Lint<'_> {
    let mut message = format!("{problem}.");
    message[..1].make_ascii_uppercase();
    let lint = Lint::error("include", message);
    let path = include_path(&statement.text).unwrap_or_default();
    match problem {
        IncludeProblem::Glob { matches } => {
            let cause = format!(
                "Include does not expand the wildcard *, so Slurm looks for a file named {path} \
                 and reads none of those meant."
            );
            let said = "s_p_parse_file: cannot stat file; from 23.11.4, Slurm does not support \
                        glob parsing";
            let lint = Lint::error("include", cause).slurm_says(said);
            if matches.is_empty() {
                return lint.fix("Write one Include line for each file.");
            }
            let lines = Vec::from_iter(matches.iter().map(|path| format!("Include {path}")));
            let edit = TextEdit::replace_lines(statement, &(lines.join("\n") + "\n"));
            let fix = format!("Write one line for each file: {}.", lines.join(", "));
            lint.fix(fix).edit(edit)
        }
        IncludeProblem::Unreadable { .. } if path.starts_with(['"', '\'']) => {
            let bare = path.trim_matches(['"', '\'']);
            let edit = TextEdit::replace_lines(statement, &format!("Include {bare}\n"));
            let fix = format!("Quotes are taken as part of the path; write Include {bare}.");
            lint.fix(fix).edit(edit)
        }
        IncludeProblem::Unreadable { .. } => {
            let fix = "Correct the path, which starts from slurm.conf's folder, or put a copy of \
                       the file beside slurm.conf.";
            lint.slurm_says("s_p_parse_file: cannot stat file").fix(fix)
        }
        IncludeProblem::Loop(_) => lint
            .fix("Remove this Include line.")
            .edit(TextEdit::replace_lines(statement, "")),
        IncludeProblem::TooMuch => lint.fix("Include each file once."),
        IncludeProblem::TooLong => lint.fix("Check that this is the right file."),
        IncludeProblem::Modifier => {
            lint.fix("Put ClusterName= above this line, or write the path in full.")
        }
    }
}
