//! The lines that tell a user what their job got on one node.

use super::{AllocatedGpu, NodeAllocation};
use crate::text::count;

/// Groups equal descriptions, in the order of their first appearance.
fn grouped<'a>(
    described: impl Iterator<Item = (String, &'a AllocatedGpu)>,
) -> Vec<(String, Vec<&'a AllocatedGpu>)> {
    let mut groups: Vec<(String, Vec<&AllocatedGpu>)> = Vec::new();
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
        Some((text, gpu))
    });
    let parts: Vec<String> = grouped(described)
        .iter()
        .map(|(text, gpus)| format!("{} {text}", count(gpus.len(), "GPU")))
        .collect();
    if parts.is_empty() {
        return None;
    }
    let line = parts.join("; ");
    match &allocation.dps {
        Some(dps) if dps.is_active() => Some(format!("{line}, in DPS group {}", dps.group)),
        _ => Some(line),
    }
}

/// Each difference from the request once, with the GPUs that it concerns.
pub fn warnings(allocation: &NodeAllocation) -> Vec<String> {
    let described = allocation.gpus.iter().flat_map(|gpu| {
        gpu.warnings
            .iter()
            .map(move |warning| (warning.clone(), gpu))
    });
    let per_gpu = grouped(described).into_iter().map(|(warning, gpus)| {
        let indices: Vec<String> = gpus.iter().map(|gpu| gpu.index.to_string()).collect();
        format!("GPU {}: {warning}", indices.join(","))
    });
    allocation.notices.iter().cloned().chain(per_gpu).collect()
}
