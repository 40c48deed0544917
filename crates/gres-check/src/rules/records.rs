//! Lines of gres.conf that cannot stand together on one node.

use slurm::conf::settings::GresLine;
use slurm::device_order::merge::{merge_files, repeated_file};
use slurm::gres::{is_shared, wanted};

use super::cluster::Group;
use super::finding::{Fault, Faults};
use super::gres_lines::ENV_FLAGS;
use crate::patch::Edit;

/// Says whether the lines agree well enough for their counts to mean something.
pub fn check<'a>(group: &Group<'a>, faults: &mut Faults<'a>) -> bool {
    let mut agree = true;
    for name in group.resources() {
        let records = group.lines.records(&name);
        let fault = partly_filed(&name, &records)
            .or_else(|| partly_typed(group, &name, &records))
            .or_else(|| duplicates(group, &name, &records))
            .or_else(|| repeated(group, &name, &records));
        agree &= fault.is_none();
        for fault in fault.into_iter().chain(env_flags(&records)) {
            faults.add(&group.nodes, fault);
        }
    }
    agree
}

fn partly_filed<'a>(name: &str, records: &[&GresLine<'a>]) -> Option<Fault<'a>> {
    let with = records.iter().find_map(|record| record.any_file())?;
    let without = records.iter().find(|record| record.any_file().is_none())?;
    Some(
        Fault::error(
            "mixed-records",
            format!(
                "Some {name} lines of these nodes have File= and this one has none, which stops \
                 slurmd."
            ),
        )
        .at(without.name)
        .related(with)
        .slurm_says(format!(
            "fatal: gres.conf for {name}, some records have \"File\" specification while others \
             do not"
        ))
        .fix("Give every line a File=, or remove the line without one."),
    )
}

fn partly_typed<'a>(group: &Group, name: &str, records: &[&GresLine<'a>]) -> Option<Fault<'a>> {
    let with = records.iter().find_map(|record| record.kind)?;
    let without = records.iter().find(|record| record.kind.is_none())?;
    let fault = Fault::error(
        "mixed-records",
        format!(
            "Some {name} lines of these nodes have Type= and this one has none, which stops \
             slurmd."
        ),
    )
    .at(without.name)
    .related(with)
    .slurm_says(format!(
        "fatal: gres.conf for {name}, some records have \"Type=\" specification while others do \
         not"
    ));
    let described = |kind: &str| {
        records
            .iter()
            .filter(|record| {
                record
                    .kind
                    .is_some_and(|own| own.value.eq_ignore_ascii_case(kind))
            })
            .map(|record| record.amount())
            .fold(0, u64::saturating_add)
    };
    let mut short = wanted(&group.items, name)
        .into_iter()
        .filter_map(|each| each.kind.filter(|kind| described(kind) < each.count));
    Some(match (short.next(), short.next(), without.name) {
        (Some(kind), None, Some(pair)) => fault.fix(format!("Add Type={kind}.")).shared_edit(
            pair,
            Edit::extend(without.statement, &format!("Type={kind}")),
        ),
        _ => fault.fix("Give every line a Type=, or none of them."),
    })
}

fn duplicates<'a>(group: &Group, name: &str, records: &[&GresLine<'a>]) -> Option<Fault<'a>> {
    let [first, second, ..] = records else {
        return None;
    };
    if first.any_file().is_some() || first.kind.is_some() && !is_shared(name) {
        return None;
    }
    let fault = Fault::error(
        "duplicate-records",
        format!(
            "Several Name={name} lines have no File= to tell them apart, and slurmd stops on them \
             as duplicate records."
        ),
    )
    .at(second.name)
    .related(first.name)
    .slurm_says(format!("fatal: gres.conf duplicate records for {name}"));
    if name != "gpu" || !group.detects() || records.iter().any(|record| record.autodetect.is_some())
    {
        return Some(fault.fix("Merge them into one line with Count=, or give each a File=."));
    }
    let lines = records.iter().filter_map(|record| record.name);
    let fault = fault.fix("Remove these lines and keep AutoDetect, which needs none.");
    Some(lines.fold(fault, |fault, name| {
        fault.edit(Edit::replace_lines(name.statement, ""))
    }))
}

fn repeated<'a>(group: &Group, name: &str, records: &[&GresLine<'a>]) -> Option<Fault<'a>> {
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
    Some(
        Fault::error(
            "device-file",
            format!("{file} is listed twice for these nodes, which stops slurmd."),
        )
        .at(records[again.record?].any_file())
        .related(
            records[first.record?]
                .any_file()
                .filter(|_| first.record != again.record),
        )
        .slurm_says(format!("{name} duplicate device file name ({file})"))
        .fix("List each device file once; a line without NodeName= counts for every node."),
    )
}

/// A line without flags inherits those before it, but a first GPU line without any sets them all.
fn env_flags<'a>(records: &[&GresLine<'a>]) -> Option<Fault<'a>> {
    let chosen = |record: &GresLine| {
        let flags = record.flags?.value.to_lowercase();
        let chosen: Vec<&str> = ENV_FLAGS
            .into_iter()
            .chain(["no_gpu_env"])
            .filter(|flag| flags.contains(flag))
            .collect();
        (!chosen.is_empty()).then_some(chosen)
    };
    let first = records
        .iter()
        .filter(|record| record.is_for("gpu"))
        .min_by_key(|record| std::ptr::from_ref(record.statement))?;
    let expected = chosen(first);
    let other = records
        .iter()
        .find(|record| chosen(record).is_some_and(|flags| Some(flags) != expected))?;
    Some(
        Fault::error(
            "env-flags",
            "The GPU lines of these nodes choose different environment flags, which stops slurmd.",
        )
        .at(other.flags)
        .related(first.flags.or(first.name))
        .slurm_says("fatal: Flags does not match env flags for previous GRES of same node and name")
        .fix("Give all GPU lines of a node the same Flags=."),
    )
}
