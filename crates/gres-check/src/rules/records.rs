//! Lines of gres.conf that cannot stand together on one node.

use slurm::conf::settings::GresLine;
use slurm::device_order::merge::{merge_files, repeated_file};
use slurm::gres::{Wanted, is_shared, wanted};

use super::cluster::NodeGroup;
use super::devices::{amount, has_type};
use super::gres_lines::env_flags;
use super::lint::{Lint, Lints};
use crate::edit::TextEdit;

/// Says whether the lines agree well enough for their counts to mean something.
pub fn check<'a>(group: &NodeGroup<'a>, lints: &mut Lints<'a>) -> bool {
    let mut agree = true;
    for name in group.resources() {
        let records = group.lines.records(&name);
        let lint = partly_filed(&name, &records)
            .or_else(|| partly_typed(group, &name, &records))
            .or_else(|| duplicates(group, &name, &records))
            .or_else(|| repeated(group, &name, &records));
        agree &= lint.is_none();
        lints.extend(&group.nodes, lint);
        lints.extend(&group.nodes, mixed_env_flags(&records));
    }
    agree
}

/// Only some of a resource's lines have a key, which slurmd's message calls `quoted`.
fn mixed<'a>(name: &str, key: &str, quoted: &str) -> Lint<'a> {
    let cause = format!(
        "Some {name} lines of these nodes have {key} and this one has none, which stops slurmd."
    );
    Lint::error("mixed-records", cause).slurm_says(format!(
"fatal: gres.conf for {name}, some records have {quoted:?} specification while others do not"))
}

fn partly_filed<'a>(name: &str, records: &[&GresLine<'a>]) -> Option<Lint<'a>> {
    let with = records.iter().find_map(|record| record.any_file())?;
    let without = records.iter().find(|record| record.any_file().is_none())?;
    let lint = mixed(name, "File=", "File").at(without.name).related(with);
    Some(lint.fix("Give every line a File=, or remove the line without one."))
}

fn partly_typed<'a>(group: &NodeGroup, name: &str, records: &[&GresLine<'a>]) -> Option<Lint<'a>> {
    let with = records.iter().find_map(|record| record.kind)?;
    let without = records.iter().find(|record| record.kind.is_none())?;
    let lint = mixed(name, "Type=", "Type=").at(without.name).related(with);
    let mut short_types = Vec::new();
    for Wanted { kind, count } in wanted(&group.items, name) {
        if let Some(kind) = kind
            && amount(records.iter().filter(|it| has_type(it, &kind))) < count
        {
            short_types.push(kind);
        }
    }
    let ([kind], Some(pair)) = (&short_types[..], without.name) else {
        return Some(lint.fix("Give every line a Type=, or none of them."));
    };
    let lint = lint.fix(format!("Add Type={kind}."));
    Some(lint.extend(pair, &format!("Type={kind}")))
}

fn duplicates<'a>(group: &NodeGroup, name: &str, records: &[&GresLine<'a>]) -> Option<Lint<'a>> {
    let [first, second, ..] = records else {
        return None;
    };
    if first.any_file().is_some() || first.kind.is_some() && !is_shared(name) {
        return None;
    }
    let cause = format!(
        "Several Name={name} lines have no File= to tell them apart, and slurmd stops on them as \
         duplicate records."
    );
    let lint = Lint::error("duplicate-records", cause)
        .at(second.name)
        .related(first.name)
        .slurm_says(format!("fatal: gres.conf duplicate records for {name}"));
    if name != "gpu" || !group.detects() || records.iter().any(|record| record.autodetect.is_some())
    {
        return Some(lint.fix("Merge them into one line with Count=, or give each a File=."));
    }
    let mut lint = lint.fix("Remove these lines and keep AutoDetect, which needs none.");
    for record in records {
        lint = lint.edit(TextEdit::replace_lines(record.statement, ""));
    }
    Some(lint)
}

fn repeated<'a>(group: &NodeGroup, name: &str, records: &[&GresLine<'a>]) -> Option<Lint<'a>> {
    if is_shared(name) {
        return None;
    }
    let others;
    let devices = if name == "gpu" {
        &group.configured
    } else {
        others = merge_files(&wanted(&group.items, name), records);
        &others
    };
    let again = repeated_file(devices)?;
    let first = devices.iter().find(|device| device.file == again.file)?;
    let file = again.file.as_deref()?;
    let cause = format!("{file} is listed twice for these nodes, which stops slurmd.");
    let lint = Lint::error("device-file", cause)
        .at(records[again.record?].any_file())
        .slurm_says(format!("{name} duplicate device file name ({file})"))
        .fix("List each device file once; a line without NodeName= counts for every node.");
    if first.record == again.record {
        return Some(lint);
    }
    Some(lint.related(records[first.record?].any_file()))
}

/// A line without flags inherits those before it, but a first GPU line without any sets them all.
fn mixed_env_flags<'a>(records: &[&GresLine<'a>]) -> Option<Lint<'a>> {
    // Statements lie in memory in the order of the file, which `records` does not keep.
    let gpu_lines = records.iter().filter(|record| record.is_for("gpu"));
    let first = gpu_lines.min_by_key(|record| std::ptr::from_ref(record.statement))?;
    let expected = env_flags(first);
    let other = records.iter().find(|record| {
        let flags = env_flags(record);
        !flags.is_empty() && flags != expected
    })?;
    let cause =
        "The GPU lines of these nodes choose different environment flags, which stops slurmd.";
    let lint = Lint::error("env-flags", cause)
        .slurm_says("fatal: Flags does not match env flags for previous GRES of same node and name")
        .fix("Give all GPU lines of a node the same Flags=.");
    Some(lint.at(other.flags).related(first.flags.or(first.name)))
}
