//! Lines that Slurm cannot parse.

use std::collections::HashSet;

use slurm::conf::document::include_path;
use slurm::conf::settings::GRES_CONF_KEYS;
use slurm::conf::syntax::{Pair, Statement};

use super::cluster::ClusterConfig;
use super::lint::{Lint, Lints};
use super::nearest;
use crate::edit::TextEdit;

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

pub fn check<'a>(cluster: &mut ClusterConfig<'a>, lints: &mut Lints<'a>) {
    let mut previous = None;
    for statement in &cluster.input.slurm_conf.statements {
        if let Some(lint) = false_separator(statement) {
            cluster.slurm_conf_incomplete = true;
            cluster.distrust(statement);
            lints.add_for_all(lint);
            continue;
        }
        if let Some(lint) = unparsed(statement).or_else(|| slurm_conf_key(statement, previous)) {
            note_damage(cluster, statement, previous);
            lints.add_for(cluster.readers(statement), lint);
        } else if let Some(lint) = repeated_key(statement) {
            lints.add_for(cluster.readers(statement), lint);
        }
        previous = Some(statement);
    }
    for statement in &cluster.input.gres_conf.statements {
        if let Some(lint) = false_separator(statement) {
            cluster.gres_conf_incomplete = true;
            cluster.distrust(statement);
            lints.add_for_all(lint);
            continue;
        }
        if let Some(lint) = unparsed(statement).or_else(|| gres_conf_key(statement)) {
            cluster.distrust(statement);
            lints.add_for(cluster.readers(statement), lint);
        } else if let Some(lint) = repeated_key(statement) {
            lints.add_for(cluster.readers(statement), lint);
        }
    }
}

/// Records what later checks cannot rely on after a faulty line of slurm.conf.
fn note_damage(cluster: &mut ClusterConfig, statement: &Statement, previous: Option<&Statement>) {
    cluster.distrust(statement);
    let mut words = statement.text.split(|c: char| !c.is_ascii_alphanumeric());
    let first = words.find(|word| !word.is_empty()).unwrap_or_default();
    let known = GPU_SETTINGS.iter().copied().chain(["Include", "NodeName"]);
    match nearest(first, known) {
        Some("NodeName") if !cluster.readers(statement).is_empty() => {}
        Some("Include" | "NodeName") => cluster.slurm_conf_incomplete = true,
        Some(setting) => cluster.garbled_settings.extend([setting.to_lowercase()]),
        None => {}
    }
    for pair in statement.pairs().skip(1) {
        if is_one_of(pair, GPU_SETTINGS) {
            cluster.garbled_settings.insert(pair.key.to_lowercase());
        }
    }
    // A node's key at the start of a line was meant to continue the line above.
    if let Some(previous) = previous
        && NODE_KEYS.iter().any(|key| key.eq_ignore_ascii_case(first))
    {
        cluster.distrust(previous);
    }
}

/// A character that looks like a blank or a line break in an editor, and is none to Slurm.
fn false_separator(statement: &Statement) -> Option<Lint<'_>> {
    let text = statement.text.trim_end_matches('\r');
    let (found, meant, cause) = if text.contains('\u{a0}') && !text.contains('"') {
        let cause = "The line holds no-break spaces, as text copied from a web page does, and \
                     Slurm takes them as part of a value.";
        ("\u{a0}", " ", cause)
    } else if text.contains('\r') && !statement.file.text.trim_end().contains('\n') {
        let cause = "The lines end in bare carriage returns, so Slurm reads the file as one line.";
        ("\r", "\n", cause)
    } else {
        return None;
    };
    let mut lint = Lint::error("syntax", cause)
        .at_offset(statement, text.find(found)?)
        .fix("Replace them with plain blanks and line feeds.");
    for (at, _) in text.match_indices(found) {
        lint = lint.edit(TextEdit::replace(statement, at..at + found.len(), meant));
    }
    Some(lint)
}

/// Text that is no `Key=value`.
fn unparsed(statement: &Statement) -> Option<Lint<'_>> {
    let at = statement.leftover()?;
    let lint = explain_leftover(statement, at).at_offset(statement, at);
    Some(lint.slurm_says(NOT_PARSED))
}

fn explain_leftover(statement: &Statement, at: usize) -> Lint<'_> {
    let (before, rest) = statement.text.split_at(at);
    let word = rest.split_ascii_whitespace().next().unwrap_or(rest);
    let mut words = rest.split(|c: char| !c.is_ascii_alphanumeric());
    let key = words.next().unwrap_or_default();
    let after_key = rest[key.len()..].trim_ascii_start();
    let blanks = before.trim_ascii_end().len()..at;
    let starts_line = blanks.start == 0;
    let end = statement.text.len();
    if rest.starts_with('\u{feff}') {
        let cause = "The file starts with a byte order mark, which Slurm takes as text.";
        Lint::error("syntax", cause)
            .fix("Save the file as UTF-8 without the mark.")
            .edit(TextEdit::replace(statement, at..at + 3, ""))
    } else if rest.contains('\0') {
        Lint::error("syntax", "The file holds zero bytes, as UTF-16 text does.")
            .fix("Save the file as UTF-8.")
    } else if starts_line && include_path(rest).is_some() {
        Lint::error("syntax", "Include must start in the first column.")
            .fix("Remove the blanks before it.")
            .edit(TextEdit::replace(statement, blanks, ""))
    } else if !key.is_empty() && after_key == "=" {
        let edit = if starts_line {
            TextEdit::replace_lines(statement, "")
        } else {
            TextEdit::replace(statement, blanks.start..end, "")
        };
        Lint::error("syntax", format!("{key}= has no value."))
            .fix(format!("Give it a value, or remove {key}=."))
            .edit(edit)
    } else if before.trim_ascii_end().ends_with(',') || rest.starts_with(',') {
        let cause = format!("A blank ends a value, so {word} is left over.");
        Lint::error("syntax", cause)
            .fix("Remove the blank beside the comma.")
            .edit(TextEdit::replace(statement, blanks, ""))
    } else if !key.is_empty() && after_key.starts_with(':') && (starts_line || is_known_key(key)) {
        let after_colon = after_key[1..].trim_ascii_start();
        let value = after_colon.split_ascii_whitespace().next().unwrap_or("");
        let colon = at + key.len()..end - after_colon.len();
        let cause = format!(
            "{key} is followed by a colon where Slurm needs =, so the file does not parse."
        );
        Lint::error("syntax", cause)
            .fix(format!("Write {key}={value}."))
            .edit(TextEdit::replace(statement, colon, "="))
    } else {
        let cause = format!("{word:?} is not of the form Key=value, so the file does not parse.");
        Lint::error("syntax", cause).fix(
            "Write Key=value, with double quotes around a value that has blanks, or start a \
             comment with #.",
        )
    }
}

fn is_known_key(key: &str) -> bool {
    let mut known = NODE_KEYS.iter().chain(GRES_CONF_KEYS);
    known.any(|known| known.eq_ignore_ascii_case(key))
}

fn is_one_of(pair: Pair, keys: &[&str]) -> bool {
    keys.iter().any(|key| pair.is(key))
}

fn bad_key<'a>(pair: Pair<'a>, cause: String) -> Lint<'a> {
    Lint::error("unknown-key", cause)
        .at(pair)
        .slurm_says(format!("Parsing error at unrecognized key: {}", pair.key))
}

fn unknown_key<'a>(pair: Pair<'a>, place: &str, keys: &[&str]) -> Lint<'a> {
    let Pair { key, value, .. } = pair;
    let cause = format!("{key}= is not a key of {place}, so the file does not parse.");
    match nearest(key, keys.iter().copied()) {
        Some(meant) => bad_key(pair, cause)
            .fix(format!("Write {meant}={value}."))
            .edit(TextEdit::rename(pair, meant)),
        None => bad_key(pair, cause).fix(format!("Remove {key}={value} from the line.")),
    }
}

/// A second setting on a line that may hold one.
fn crowded<'a>(first: Pair, second: Pair<'a>) -> Lint<'a> {
    let (key, next) = (first.key, second.key);
    let cause = format!("{key}= must stand alone on its line, but {next}= follows it.");
    let gap = first.span().end..second.span().start;
    Lint::error("syntax", cause)
        .at(second)
        .slurm_says(NOT_PARSED)
        .fix(format!("Start a new line before {next}=."))
        .edit(TextEdit::replace(second.statement, gap, "\n"))
}

fn node_key<'a>(names: Pair, pair: Pair<'a>) -> Option<Lint<'a>> {
    if !is_one_of(pair, NODE_KEYS) {
        return Some(unknown_key(pair, "a NodeName line", NODE_KEYS));
    }
    let is_address = is_one_of(pair, &["NodeAddr", "NodeHostname", "BcastAddr"]);
    if !is_address || !names.value.eq_ignore_ascii_case("DEFAULT") {
        return None;
    }
    let lint = bad_key(pair, format!("NodeName=DEFAULT may not set {}.", pair.key))
        .slurm_says(format!("{} not allowed with NodeName=DEFAULT", pair.key));
    Some(lint.fix("Move it to each node's own line."))
}

/// A key that a `NodeSet` or `PartitionName` line does not take.
fn key_of_nodes<'a>(first: Pair, pair: Pair<'a>) -> Lint<'a> {
    let Pair { key, value, .. } = pair;
    let kind = first.key;
    let cause = format!("A {kind} line does not take {key}=, so slurm.conf does not parse.");
    let fix = format!("Move {key}={value} to the NodeName line of these nodes.");
    bad_key(pair, cause).fix(fix).edit(TextEdit::remove(pair))
}

fn missing_backslash<'a>(first: Pair<'a>, previous: Option<&Statement>) -> Lint<'a> {
    let key = first.key;
    let cause = format!("{key}= belongs on a NodeName line, and here it starts a line of its own.");
    let lint = bad_key(first, cause)
        .fix("End the line above with a backslash, with no comment line between them.");
    if let Some(above) = previous
        && above.source.end == first.statement.source.start
        && above.get("NodeName").is_some()
        && !above.file.text[above.source.clone()].contains('#')
    {
        return lint.edit(TextEdit::extend(above, "\\"));
    }
    lint
}

fn slurm_conf_key<'a>(statement: &'a Statement, previous: Option<&Statement>) -> Option<Lint<'a>> {
    // Only these are guessed at: AccountingStorageUser is a real key, and not a mistyped one.
    const GUESSED: &[&str] = &["GresTypes", "NodeName", "AccountingStorageTRES"];
    let mut pairs = statement.pairs();
    let first = pairs.next()?;
    if first.is("NodeName") {
        pairs.find_map(|pair| node_key(first, pair))
    } else if first.is("NodeSet") {
        let pair = pairs.find(|pair| !is_one_of(*pair, &["Nodes", "Feature"]))?;
        Some(key_of_nodes(first, pair))
    } else if first.is("PartitionName") {
        Some(key_of_nodes(first, pairs.find(|pair| pair.is("Gres"))?))
    } else if is_one_of(first, &["Name", "AutoDetect"]) {
        let cause = format!("{}= belongs in gres.conf, not in slurm.conf.", first.key);
        Some(bad_key(first, cause).fix("Move the line to gres.conf."))
    } else if first.is("Include") {
        let cause = "Include takes a blank before its path, not =.".to_owned();
        let lint = bad_key(first, cause).fix(format!("Write Include {}.", first.value));
        let line = format!("Include {}\n", first.value);
        Some(lint.edit(TextEdit::replace_lines(statement, &line)))
    } else if is_one_of(first, NODE_KEYS) && !is_one_of(first, &["SuspendTime", "Topology"]) {
        Some(missing_backslash(first, previous))
    } else if is_one_of(first, GPU_SETTINGS) {
        Some(crowded(first, pairs.next()?))
    } else if nearest(first.key, GUESSED.iter().copied()).is_some() {
        Some(unknown_key(first, "slurm.conf", GUESSED))
    } else {
        None
    }
}

fn gres_conf_key(statement: &Statement) -> Option<Lint<'_>> {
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
        let cause = format!(
            "A gres.conf line must start with NodeName= if it has one, else with Name=; this one \
             starts with {}=.",
            first.key
        );
        let Some(opener) = opener else {
            let fix = "Start the line with Name=, or end the line above with a backslash.";
            return Some(bad_key(first, cause).fix(fix));
        };
        let moved = format!("{} ", &statement.text[opener.span()]);
        let start = first.span().start;
        let lint = bad_key(first, cause)
            .fix(format!("Move {moved}to the start of the line."))
            .edit(TextEdit::replace(statement, start..start, &moved));
        return Some(lint.edit(TextEdit::remove(opener)));
    }
    let unknown = pairs.find(|pair| !is_one_of(*pair, GRES_CONF_KEYS))?;
    Some(unknown_key(unknown, "gres.conf", GRES_CONF_KEYS))
}

fn repeated_key(statement: &Statement) -> Option<Lint<'_>> {
    const WATCHED: [&str; 5] = ["Gres", "Type", "File", "Count", "Cores"];
    let mut seen = HashSet::new();
    let pair = statement
        .pairs()
        .find(|pair| WATCHED.iter().any(|key| pair.is(key) && !seen.insert(key)))?;
    let key = pair.key;
    let cause = format!("{key}= stands twice on the line, and only the last value counts.");
    let lint = Lint::warning("repeated-key", cause)
        .slurm_says(format!("{key} specified more than once, latest value used"))
        .fix(format!("Keep one {key}=; a list takes commas."));
    Some(lint.at(pair))
}
