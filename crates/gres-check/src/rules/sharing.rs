//! A node's shards and MPS against its GPUs.

use std::cmp::Ordering;

use libpower::hostlist;
use slurm::conf::settings::GresLine;
use slurm::gres::{Wanted, total};

use super::cluster::NodeGroup;
use super::devices::amount;
use super::lint::Lint;
use super::messages::EXTRA_IGNORED;

/// Shards and MPS are spread over the GPUs, or tied to them by file.
pub fn check<'a>(
    group: &NodeGroup<'a>,
    name: &str,
    wanted: &[Wanted],
    records: &[&GresLine<'a>],
) -> Option<Lint<'a>> {
    foreign_file(group, name, records)
        .or_else(|| foreign_type(group, name, wanted))
        .or_else(|| other_count(group, name, total(wanted), records))
}

fn foreign_file<'a>(group: &NodeGroup, name: &str, records: &[&GresLine<'a>]) -> Option<Lint<'a>> {
    let gpu_files = Vec::from_iter(group.configured.iter().flat_map(|gpu| &gpu.file));
    if gpu_files.is_empty() || gpu_files.len() < group.configured.len() {
        return None;
    }
    let (pair, foreign) = records.iter().find_map(|record| {
        let mut files = record.device_files().iter();
        Some((record.file?, files.find(|file| !gpu_files.contains(file))?))
    })?;
    let cause = format!(
        "The {name} line names {foreign}, which is not the file of one of the node's GPUs, so \
         slurmd discards that share."
    );
    let files = hostlist::compress(gpu_files);
    let lint = Lint::error("sharing", cause)
        .slurm_says(format!("gres/{name} count reported lower than configured"))
        .fix(format!("Use only the GPUs' files: {files}."));
    Some(lint.at(pair))
}

fn foreign_type<'a>(group: &NodeGroup<'a>, name: &str, wanted: &[Wanted]) -> Option<Lint<'a>> {
    let mut kinds = wanted.iter().filter_map(|each| each.kind.as_deref());
    let kind = kinds.find(|kind| group.gpu_types().all(|own| own != *kind))?;
    let cause = format!(
        "{name} takes its type from the GPU, and these nodes have no gpu:{kind} of that exact \
         spelling."
    );
    let lint = Lint::warning("sharing", cause).at(group.gres);
    Some(lint.fix(format!("Give {name} the GPU's type, or none.")))
}

fn other_count<'a>(
    group: &NodeGroup<'a>,
    name: &str,
    declared: u64,
    records: &[&GresLine<'a>],
) -> Option<Lint<'a>> {
    let first = records.first()?;
    let listed = amount(records);
    let cause =
        format!("slurm.conf has {declared} {name}, but gres.conf's lines add up to {listed}");
    let lint = match listed.cmp(&declared) {
        Ordering::Equal => return None,
        Ordering::Less => Lint::error("sharing", cause + ", which stops slurmd.")
            .slurm_says("fatal: bad configuration, multiple configurations without \"File\""),
        Ordering::Greater => Lint::warning("sharing", cause + ", so slurmd ignores the rest.")
            .slurm_says(EXTRA_IGNORED),
    };
    let lint = lint
        .at(first.count.or(first.name))
        .related(group.gres)
        .fix(format!(
            "Make the counts add up to {declared}; Count= is for all of a line's files together."
        ));
    Some(match (first.count, records.len()) {
        (Some(count), 1) => lint.set(count, &declared.to_string()),
        _ => lint,
    })
}
