//! The lines that tell a user what their job got on one node.

use super::NodeAllocation;
use crate::text::{count, join};
use crate::units::GpuIndex;

/// Groups equal descriptions, in the order of their first appearance.
fn grouped(described: impl Iterator<Item = (String, GpuIndex)>) -> Vec<(String, Vec<GpuIndex>)> {
    let mut groups: Vec<(String, Vec<GpuIndex>)> = Vec::new();
    for (text, gpu) in described {
        match groups.iter_mut().find(|(known, _)| *known == text) {
            Some((_, gpus)) => gpus.push(gpu),
            None => groups.push((text, vec![gpu])),
        }
    }
    groups
}

/// `2 GPUs at 850 W with MAX_Q`, if anything was read back.
pub fn enforced(allocation: &NodeAllocation) -> Option<String> {
    let described = allocation.gpus.iter().filter_map(|gpu| {
        let period = gpu.latest()?;
        let mut text = period
            .limit
            .map_or("with no limit".to_owned(), |limit| format!("at {limit}"));
        if !period.profiles.is_empty() {
            text += &format!(" with {}", period.profiles);
        }
        Some((text, gpu.index))
    });
    let parts = grouped(described).into_iter();
    let parts = parts.map(|(text, gpus)| format!("{} {text}", count(gpus.len(), "GPU")));
    let line = join(parts, "; ");
    match &allocation.dps {
        _ if line.is_empty() => None,
        Some(dps) if dps.is_active() => Some(format!("{line}, in DPS group {}", dps.group)),
        _ => Some(line),
    }
}

/// Each difference from the request once, with the GPUs that it concerns.
pub fn warnings(allocation: &NodeAllocation) -> Vec<String> {
    let gpus = allocation.gpus.iter();
    let described = gpus.flat_map(|gpu| gpu.warnings.iter().map(|text| (text.clone(), gpu.index)));
    [allocation.notices.clone(), by_gpus(described)].concat()
}

/// Each text once, behind the GPUs that it concerns.
pub fn by_gpus(described: impl Iterator<Item = (String, GpuIndex)>) -> Vec<String> {
    let groups = grouped(described).into_iter();
    Vec::from_iter(groups.map(|(text, indices)| format!("GPU {}: {text}", join(indices, ","))))
}
