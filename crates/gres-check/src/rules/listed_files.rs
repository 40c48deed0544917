//! The device files that gres.conf lists, against the cards that the driver shows.
//!
//! slurmd waits for every one of them, also for those that `Gres=` has no use for.

use std::collections::BTreeSet;

use libpower::hostlist;
use slurm::conf::settings::paths;
use slurm::detected::minor_of;
use slurm::gres::total;

use super::cluster::NodeGroup;
use super::gpus;
use super::lint::Lint;
use super::messages::NO_SUCH_FILE;
use crate::evidence::Hardware;

pub fn check<'a>(group: &NodeGroup<'a>, hardware: &Hardware) -> Option<Lint<'a>> {
    let mut listed = Vec::new();
    for line in &group.lines.lines {
        let Some(pair) = line.any_file() else {
            continue;
        };
        listed.extend(
            paths(pair.value)
                .iter()
                .filter_map(|path| Some((minor_of(path)?, line, pair))),
        );
    }
    let minors = BTreeSet::from_iter(listed.iter().map(|(minor, ..)| *minor));
    let mut present = minors.clone();
    if hardware.knows_minors() {
        present.retain(|minor| hardware.gpus.iter().any(|gpu| gpu.minor == Some(*minor)));
    } else {
        present = minors.iter().copied().take(hardware.gpus.len()).collect();
    }
    let (absent, line, pair) = *listed.iter().find(|(minor, ..)| !present.contains(minor))?;
    let which = if hardware.knows_minors() {
        format!(", and none is /dev/nvidia{absent}")
    } else {
        String::new()
    };
    let cause = format!(
        "gres.conf lists {} device files, but the node has {}{which}. slurmd stops if a file does not exist, and jobs \
         get a dead GPU if it does.",
        minors.len(),
        gpus(hardware.gpus.len())
    );
    let lint = Lint::error("missing-gpus", cause)
        .at(pair)
        .related(group.gres)
        .slurm_says(NO_SUCH_FILE);
    let mut kept = paths(pair.value);
    kept.retain(|path| minor_of(path).is_none_or(|minor| present.contains(&minor)));
    if total(&group.wanted_gpus) > present.len() as u64 {
        return Some(lint.fix(
            "Find out why the GPU is missing (nvidia-smi, dmesg), or remove it from File= and \
             Gres=.",
        ));
    }
    if kept.is_empty() || line.file.is_none() {
        return Some(lint.fix("Remove this line. Gres= has no use for it."));
    }
    let files = hostlist::compress(&kept);
    let lint = lint
        .fix(format!(
            "Write File={files}. Gres= has no use for the others."
        ))
        .set(pair, &files);
    Some(match line.count.filter(|_| line.is_for("gpu")) {
        Some(count) => lint.set(count, &kept.len().to_string()),
        None => lint,
    })
}
