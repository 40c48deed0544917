//! Lines that Slurm cannot parse, and includes that it cannot follow.

use std::collections::HashSet;

use slurm::conf::document::{IncludeFault, IncludeProblem, include_path};
use slurm::conf::settings::GRES_CONF_KEYS;
use slurm::conf::syntax::{Pair, Statement};

use super::cluster::Cluster;
use super::finding::{Fault, Faults};
use super::nearest;
use crate::patch::Edit;

const NODE_KEYS: &[&str] = &[
    "BcastAddr",
    "Boards",
    "CoreSpecCount",
    "CoresPerSocket",
    "CPUs",
    "CPUSpecList",
    "CpuBind",
    "Feature",
    "Features",
    "Gres",
    "GresConf",
    "MemSpecLimit",
    "NodeAddr",
    "NodeHostname",
    "Parameters",
    "Port",
    "Procs",
    "RealMemory",
    "Reason",
    "RestrictedCoresPerGPU",
    "Sockets",
    "SocketsPerBoard",
    "State",
    "SuspendTime",
    "ThreadsPerCore",
    "TmpDisk",
    "Topology",
    "TRESWeights",
    "Weight",
];
/// The cluster-wide keys that bear on GPUs. Others are left to Slurm, whose list changes.
const GPU_SETTINGS: &[&str] = &[
    "GresTypes",
    "AccountingStorageTRES",
    "AccountingStorageType",
    "SelectType",
];
const NOT_PARSED: &str = "Parse error in file, and the daemon does not start";

pub fn check<'a>(cluster: &mut Cluster<'a>, faults: &mut Faults<'a>) {
    let (slurm_conf, gres_conf) = (cluster.input.slurm_conf, cluster.input.gres_conf);
    for fault in &slurm_conf.include_faults {
        cluster.slurm_conf_incomplete |= !was_read(fault);
        faults.add_for_all(include_fault(fault));
    }
    for fault in &gres_conf.include_faults {
        cluster.gres_conf_incomplete |= !was_read(fault);
        let silenced = cluster
            .setting("DebugFlags")
            .is_some_and(|flags| flags.value.to_uppercase().contains("GLOB_SILENCE"));
        if !(silenced && matches!(fault.problem, IncludeProblem::Glob { .. })) {
            faults.add_for_all(include_fault(fault));
        }
    }

    let mut previous = None;
    for statement in &slurm_conf.statements {
        if let Some(fault) = false_separator(statement) {
            cluster.slurm_conf_incomplete = true;
            cluster.distrust(statement);
            faults.add_for_all(fault);
            continue;
        }
        if let Some(fault) = unparsed(statement).or_else(|| slurm_conf_key(statement, previous)) {
            note_damage(cluster, statement, previous);
            faults.add_for(cluster, statement, fault);
        } else if let Some(fault) = repeated_key(statement) {
            faults.add_for(cluster, statement, fault);
        }
        previous = Some(statement);
    }
    for statement in &gres_conf.statements {
        if let Some(fault) = false_separator(statement) {
            cluster.gres_conf_incomplete = true;
            cluster.distrust(statement);
            faults.add_for_all(fault);
            continue;
        }
        if let Some(fault) = unparsed(statement).or_else(|| gres_conf_key(statement)) {
            cluster.distrust(statement);
            faults.add_for(cluster, statement, fault);
        } else if let Some(fault) = repeated_key(statement) {
            faults.add_for(cluster, statement, fault);
        }
    }
}

fn was_read(fault: &IncludeFault) -> bool {
    matches!(&fault.problem, IncludeProblem::Glob { matches } if !matches.is_empty())
}

/// Records what later checks cannot rely on after a faulty line of slurm.conf.
fn note_damage(cluster: &mut Cluster, statement: &Statement, previous: Option<&Statement>) {
    cluster.distrust(statement);
    let first = statement
        .text
        .split(|c: char| !c.is_ascii_alphanumeric())
        .find(|word| !word.is_empty())
        .unwrap_or_default();
    let meant = nearest(
        first,
        GPU_SETTINGS.iter().copied().chain(["Include", "NodeName"]),
    );
    match meant {
        Some("NodeName") if !cluster.readers(statement).is_empty() => {}
        Some("Include" | "NodeName") => cluster.slurm_conf_incomplete = true,
        Some(setting) => cluster.garbled_settings.extend([setting.to_lowercase()]),
        None => {}
    }
    let strays = statement
        .pairs()
        .skip(1)
        .filter(|pair| is_one_of(*pair, GPU_SETTINGS));
    cluster
        .garbled_settings
        .extend(strays.map(|pair| pair.key.to_lowercase()));
    if let Some(previous) =
        previous.filter(|_| NODE_KEYS.iter().any(|key| key.eq_ignore_ascii_case(first)))
    {
        cluster.distrust(previous);
    }
}

fn include_fault(IncludeFault { statement, problem }: &IncludeFault) -> Fault<'_> {
    let mut message = format!("{problem}.");
    message[..1].make_ascii_uppercase();
    let fault = Fault::error("include", message).at_offset(statement, 0);
    let path = include_path(&statement.text).unwrap_or_default();
    match problem {
        IncludeProblem::Glob { matches } => {
            let fault = Fault::error(
                "include",
                format!(
                    "Include does not expand the wildcard *, so Slurm looks for a file named \
                     {path} and reads none of those meant."
                ),
            )
            .at_offset(statement, 0)
            .slurm_says(
                "s_p_parse_file: cannot stat file; from 23.11.4, Slurm does not support glob \
                 parsing",
            );
            if matches.is_empty() {
                return fault.fix("Write one Include line for each file.");
            }
            let lines: Vec<String> = matches
                .iter()
                .map(|path| format!("Include {path}"))
                .collect();
            let edit = Edit::replace_lines(statement, &(lines.join("\n") + "\n"));
            fault
                .fix(format!(
                    "Write one line for each file: {}.",
                    lines.join(", ")
                ))
                .edit(edit)
        }
        IncludeProblem::Unreadable { .. } if path.starts_with(['"', '\'']) => {
            let bare = path.trim_matches(['"', '\'']);
            let edit = Edit::replace_lines(statement, &format!("Include {bare}\n"));
            fault
                .fix(format!(
                    "Quotes are taken as part of the path; write Include {bare}."
                ))
                .edit(edit)
        }
        IncludeProblem::Unreadable { .. } => {
            fault.slurm_says("s_p_parse_file: cannot stat file").fix(
                "Correct the path, which starts from slurm.conf's folder, or put a copy of the \
                 file beside slurm.conf.",
            )
        }
        IncludeProblem::Loop(_) => fault
            .fix("Remove this Include line.")
            .edit(Edit::replace_lines(statement, "")),
        IncludeProblem::TooMuch => fault.fix("Include each file once."),
        IncludeProblem::Modifier => {
            fault.fix("Put ClusterName= above this line, or write the path in full.")
        }
    }
}

/// A character that looks like a blank or a line break in an editor, and is none to Slurm.
fn false_separator(statement: &Statement) -> Option<Fault<'_>> {
    let text = statement.text.trim_end_matches('\r');
    let (found, meant, cause) = if text.contains('\u{a0}') && !text.contains('"') {
        (
            "\u{a0}",
            " ",
            "The line holds no-break spaces, as text copied from a web page does, and Slurm takes \
             them as part of a value.",
        )
    } else if text.contains('\r') && !statement.file.text.trim_end().contains('\n') {
        (
            "\r",
            "\n",
            "The lines end in bare carriage returns, so Slurm reads the file as one line.",
        )
    } else {
        return None;
    };
    let fault = Fault::error("syntax", cause)
        .at_offset(statement, text.find(found)?)
        .fix("Replace them with plain blanks and line feeds.");
    let edit = |(at, _)| Edit::replace(statement, at..at + found.len(), meant);
    Some(text.match_indices(found).map(edit).fold(fault, Fault::edit))
}

/// Text that is no `Key=value`.
fn unparsed(statement: &Statement) -> Option<Fault<'_>> {
    let at = statement.leftover()?;
    let (before, rest) = statement.text.split_at(at);
    let word = rest.split_ascii_whitespace().next().unwrap_or(rest);
    let key = rest
        .split(|c: char| !c.is_ascii_alphanumeric())
        .next()
        .unwrap_or_default();
    let after_key = rest[key.len()..].trim_ascii_start();
    let blanks = before.trim_ascii_end().len()..at;
    let replace = |part, text: &str| Some(Edit::replace(statement, part, text));
    let (cause, fix, edit) = if rest.starts_with('\u{feff}') {
        (
            "The file starts with a byte order mark, which Slurm takes as text.".to_owned(),
            "Save the file as UTF-8 without the mark.".to_owned(),
            replace(at..at + 3, ""),
        )
    } else if rest.contains('\0') {
        (
            "The file holds zero bytes, as UTF-16 text does.".to_owned(),
            "Save the file as UTF-8.".to_owned(),
            None,
        )
    } else if at == blanks.len() && include_path(rest).is_some() {
        (
            "Include must start in the first column.".to_owned(),
            "Remove the blanks before it.".to_owned(),
            replace(blanks, ""),
        )
    } else if !key.is_empty() && after_key == "=" {
        let edit = if at == blanks.len() {
            Some(Edit::replace_lines(statement, ""))
        } else {
            replace(blanks.start..statement.text.len(), "")
        };
        (
            format!("{key}= has no value."),
            format!("Give it a value, or remove {key}=."),
            edit,
        )
    } else if before.trim_ascii_end().ends_with(',') || rest.starts_with(',') {
        (
            format!("A blank ends a value, so {word} is left over."),
            "Remove the blank beside the comma.".to_owned(),
            replace(blanks, ""),
        )
    } else if !key.is_empty()
        && after_key.starts_with(':')
        && (at == blanks.len() || is_known_key(key))
    {
        let value = after_key[1..].trim_ascii_start();
        let fix = format!(
            "Write {key}={}.",
            value.split_ascii_whitespace().next().unwrap_or_default()
        );
        (
            format!(
                "{key} is followed by a colon where Slurm needs =, so the file does not parse."
            ),
            fix,
            replace(at + key.len()..statement.text.len() - value.len(), "="),
        )
    } else {
        (
            format!("{word:?} is not of the form Key=value, so the file does not parse."),
            "Write Key=value, with double quotes around a value that has blanks, or start a \
             comment with #."
                .to_owned(),
            None,
        )
    };
    Some(
        Fault::error("syntax", cause)
            .at_offset(statement, at)
            .slurm_says(NOT_PARSED)
            .fix(fix)
            .edit(edit),
    )
}

fn is_known_key(key: &str) -> bool {
    NODE_KEYS
        .iter()
        .chain(GRES_CONF_KEYS)
        .any(|known| known.eq_ignore_ascii_case(key))
}

fn is_one_of(pair: Pair, keys: &[&str]) -> bool {
    keys.iter().any(|key| pair.is(key))
}

fn bad_key<'a>(pair: Pair<'a>, cause: String) -> Fault<'a> {
    Fault::error("unknown-key", cause)
        .at(pair)
        .slurm_says(format!("Parsing error at unrecognized key: {}", pair.key))
}

fn unknown_key<'a>(pair: Pair<'a>, place: &str, keys: &[&str]) -> Fault<'a> {
    let fault = bad_key(
        pair,
        format!(
            "{}= is not a key of {place}, so the file does not parse.",
            pair.key
        ),
    );
    match nearest(pair.key, keys.iter().copied()) {
        Some(meant) => fault
            .fix(format!("Write {meant}={}.", pair.value))
            .edit(Edit::rename(pair, meant)),
        None => fault.fix(format!("Remove {}={} from the line.", pair.key, pair.value)),
    }
}

/// A second setting on a line that may hold one.
fn crowded<'a>(first: Pair, second: Pair<'a>) -> Fault<'a> {
    let edit = Edit::replace(
        second.statement,
        first.span().end..second.span().start,
        "\n",
    );
    Fault::error(
        "syntax",
        format!(
            "{}= must stand alone on its line, but {}= follows it.",
            first.key, second.key
        ),
    )
    .at(second)
    .slurm_says(NOT_PARSED)
    .fix(format!("Start a new line before {}=.", second.key))
    .edit(edit)
}

fn slurm_conf_key<'a>(
    statement: &'a Statement,
    previous: Option<&'a Statement>,
) -> Option<Fault<'a>> {
    let mut pairs = statement.pairs();
    let first = pairs.next()?;
    if first.is("NodeName") {
        let is_default = first.value.eq_ignore_ascii_case("DEFAULT");
        return pairs.find_map(|pair| {
            if is_default && is_one_of(pair, &["NodeAddr", "NodeHostname", "BcastAddr"]) {
                let fault = Fault::error(
                    "unknown-key",
                    format!("NodeName=DEFAULT may not set {}.", pair.key),
                );
                return Some(
                    fault
                        .at(pair)
                        .slurm_says(format!("{} not allowed with NodeName=DEFAULT", pair.key))
                        .fix("Move it to each node's own line."),
                );
            }
            (!is_one_of(pair, NODE_KEYS)).then(|| unknown_key(pair, "a NodeName line", NODE_KEYS))
        });
    }
    if first.is("NodeSet") || first.is("PartitionName") {
        let takes = |pair: &Pair| {
            is_one_of(*pair, &["Nodes", "Feature"]) || first.is("PartitionName") && !pair.is("Gres")
        };
        let pair = pairs.find(|pair| !takes(pair))?;
        let cause = format!(
            "A {} line does not take {}=, so slurm.conf does not parse.",
            first.key, pair.key
        );
        let fix = format!(
            "Move {}={} to the NodeName line of these nodes.",
            pair.key, pair.value
        );
        return Some(bad_key(pair, cause).fix(fix).edit(Edit::remove(pair)));
    }
    if is_one_of(first, &["Name", "AutoDetect"]) {
        return Some(
            bad_key(
                first,
                format!("{}= belongs in gres.conf, not in slurm.conf.", first.key),
            )
            .fix("Move the line to gres.conf."),
        );
    }
    if first.is("Include") {
        let fault = bad_key(
            first,
            "Include takes a blank before its path, not =.".to_owned(),
        );
        return Some(fault.fix(format!("Write Include {}.", first.value)).edit(
            Edit::replace_lines(statement, &format!("Include {}\n", first.value)),
        ));
    }
    if is_one_of(first, NODE_KEYS) && !is_one_of(first, &["SuspendTime", "Topology"]) {
        let fault = bad_key(
            first,
            format!(
                "{}= belongs on a NodeName line, and here it starts a line of its own.",
                first.key
            ),
        );
        let follows = |above: &&Statement| {
            above.source.end == statement.source.start && above.get("NodeName").is_some()
        };
        let edit = previous
            .filter(follows)
            .map(|above| Edit::extend(above, "\\"));
        return Some(
            fault
                .fix("End the line above with a backslash, with no comment line between them.")
                .edit(edit),
        );
    }
    if is_one_of(first, GPU_SETTINGS) {
        return pairs.next().map(|second| crowded(first, second));
    }
    // Real keys lie close to the others: AccountingStorageUser is not a mistyped …TRES.
    let near = &["GresTypes", "NodeName", "AccountingStorageTRES"];
    let mistyped = nearest(first.key, near.iter().copied()).is_some() && !first.is("NodeSet");
    mistyped.then(|| unknown_key(first, "slurm.conf", near))
}

fn gres_conf_key(statement: &Statement) -> Option<Fault<'_>> {
    const OPENERS: &[&str] = &["NodeName", "Name", "AutoDetect"];
    let mut pairs = statement.pairs();
    let first = pairs.next()?;
    if first.is("AutoDetect") {
        return pairs.next().map(|second| crowded(first, second));
    }
    if !is_one_of(first, OPENERS) && !is_one_of(first, GRES_CONF_KEYS) {
        return Some(unknown_key(first, "gres.conf", OPENERS));
    }
    let opener = statement.get("NodeName").or(statement.get("Name"));
    if !first.is(opener.map_or("Name", |opener| opener.key)) {
        let fault = bad_key(
            first,
            format!(
                "A gres.conf line must start with NodeName= if it has one, else with Name=; this \
                 one starts with {}=.",
                first.key
            ),
        );
        let Some(opener) = opener else {
            return Some(
                fault.fix("Start the line with Name=, or end the line above with a backslash."),
            );
        };
        let moved = format!("{} ", &statement.text[opener.span()]);
        let start = first.span().start;
        return Some(
            fault
                .fix(format!("Move {moved}to the start of the line."))
                .edit(Edit::replace(statement, start..start, &moved))
                .edit(Edit::remove(opener)),
        );
    }
    let unknown = pairs.find(|pair| !is_one_of(*pair, GRES_CONF_KEYS))?;
    Some(unknown_key(unknown, "gres.conf", GRES_CONF_KEYS))
}

fn repeated_key(statement: &Statement) -> Option<Fault<'_>> {
    const WATCHED: [&str; 5] = ["Gres", "Type", "File", "Count", "Cores"];
    let mut seen = HashSet::new();
    let pair = statement
        .pairs()
        .find(|pair| WATCHED.iter().any(|key| pair.is(key) && !seen.insert(key)))?;
    Some(
        Fault::warning(
            "repeated-key",
            format!(
                "{}= stands twice on the line, and only the last value counts.",
                pair.key
            ),
        )
        .at(pair)
        .slurm_says(format!(
            "{} specified more than once, latest value used",
            pair.key
        ))
        .fix(format!("Keep one {}=; a list takes commas.", pair.key)),
    )
}
