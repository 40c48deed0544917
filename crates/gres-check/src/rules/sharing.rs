//! A node's shards and MPS against its GPUs.

use libpower::hostlist;
use slurm::conf::settings::GresLine;
use slurm::gres::{Wanted, total};

use super::cluster::Group;
use super::counts::{EXTRA_IGNORED, amount};
use super::finding::Fault;

/// Shards and MPS are spread over the GPUs, or tied to them by file.
pub fn fault<'a>(
    group: &Group<'a>,
    name: &str,
    wanted: &[Wanted],
    records: &[&GresLine<'a>],
) -> Option<Fault<'a>> {
    let gpu_files: Vec<&str> = group
        .configured
        .iter()
        .filter_map(|device| device.file.as_deref())
        .collect();
    let all_known = !gpu_files.is_empty() && gpu_files.len() == group.configured.len();
    for record in records
        .iter()
        .filter(|record| all_known && record.file.is_some())
    {
        if let Some(stray) = record
            .device_files()
            .iter()
            .find(|file| !gpu_files.contains(&file.as_str()))
        {
            let fault = Fault::error(
                "sharing",
                format!(
                    "The {name} line names {stray}, which is not the file of one of the node's \
                     GPUs, so slurmd discards that share."
                ),
            )
            .slurm_says(format!("gres/{name} count reported lower than configured"));
            return Some(fault.at(record.file).fix(format!(
                "Use only the GPUs' files: {}.",
                hostlist::compress(&gpu_files)
            )));
        }
    }
    let has_gpus_of = |kind: &str| {
        group
            .wanted_gpus
            .iter()
            .any(|each| each.kind.as_deref() == Some(kind))
    };
    if let Some(kind) = wanted
        .iter()
        .filter_map(|each| each.kind.as_deref())
        .find(|kind| !has_gpus_of(kind))
    {
        let fault = Fault::warning(
            "sharing",
            format!(
                "{name} takes its type from the GPU, and these nodes have no gpu:{kind} of that \
                 exact spelling."
            ),
        );
        return Some(
            fault
                .at(group.gres)
                .fix(format!("Give {name} the GPU's type, or none.")),
        );
    }
    let (listed, declared) = (amount(records), total(wanted));
    let first = records.first().filter(|_| listed != declared)?;
    let cause =
        format!("slurm.conf has {declared} {name}, but gres.conf's lines add up to {listed}");
    let fault = match listed < declared {
        true => Fault::error("sharing", cause + ", which stops slurmd.")
            .slurm_says("fatal: bad configuration, multiple configurations without \"File\""),
        false => Fault::warning("sharing", cause + ", so slurmd ignores the rest.")
            .slurm_says(EXTRA_IGNORED),
    };
    let fault = fault
        .at(first.count.or(first.name))
        .related(group.gres)
        .fix(format!(
            "Make the counts add up to {declared}; Count= is for all of a line's files together."
        ));
    Some(match (first.count, records.len()) {
        (Some(count), 1) => fault.set(count, &declared.to_string()),
        _ => fault,
    })
}
