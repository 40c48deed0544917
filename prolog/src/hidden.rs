//! A hook in a job's device cgroup sees only that job's GPUs, and NVML numbers them from 0.

use libpower::gpu::Inventory;
use libpower::units::GpuIndex;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

/// How many of the GPUs' device files this process is denied.
pub fn denied_gpus() -> usize {
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let denied = entries.filter(|entry| {
        let name = entry.file_name();
        let minor = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        // Unlike opening the file, `access` starts no cold GPU.
        minor.is_some_and(|minor| minor.parse::<u32>().is_ok())
            && access(&entry.path(), AccessFlags::R_OK) == Err(Errno::EPERM)
    });
    denied.count()
}

/// Adds to what a hook has `seen` the GPUs that it cannot see. `known` is from earlier in this boot,
/// and `configured` is the number that Slurm expects.
pub fn complete(
    mut seen: Inventory,
    known: &Inventory,
    denied: usize,
    configured: usize,
) -> Inventory {
    if denied > 0 {
        // Some drivers count a denied GPU, and refuse its handle.
        seen.unreadable
            .truncate(seen.unreadable.len().saturating_sub(denied));
    }
    let counted = seen.gpus.len() + seen.unreadable.len();
    let mut uuids = seen.gpus.iter().map(|gpu| &gpu.uuid);
    let has_shrunk = counted < known.gpus.len()
        && uuids.all(|uuid| known.gpus.iter().any(|known| known.uuid == *uuid));
    // Slurm's count may be of MIG slices.
    let slices = seen.gpus.iter().map(|gpu| gpu.slices.len());
    let more_slices: usize = slices.map(|count| count.saturating_sub(1)).sum();
    if denied == 0 && !has_shrunk && counted + more_slices >= configured {
        return seen;
    }
    let mut gpus = known.gpus.clone();
    gpus.retain(|gpu| !seen.unreadable.contains(&gpu.index));
    for mut gpu in std::mem::take(&mut seen.gpus) {
        if let Some(known) = gpus.iter_mut().find(|known| known.uuid == gpu.uuid) {
            gpu.index = known.index;
            *known = gpu;
            continue;
        }
        // Its true index cannot be told from here. On most boards it is the minor number.
        if denied > 0
            && let Some(minor) = gpu.minor
        {
            gpu.index = GpuIndex(minor.0);
        }
        while gpus.iter().any(|other| other.index == gpu.index) {
            gpu.index.0 += 1;
        }
        gpus.push(gpu);
    }
    gpus.sort_by_key(|gpu| gpu.index);
    let expected = match configured {
        0 => counted + denied,
        _ => configured.saturating_sub(more_slices),
    };
    Inventory {
        unseen: expected.saturating_sub(gpus.len() + seen.unreadable.len()) as u32,
        gpus,
        ..seen
    }
}

#[cfg(test)]
mod tests {
    use libpower::gpu::Gpu;

    use super::*;

    fn inventory(uuids: &[&str]) -> Inventory {
        let gpu = |(index, uuid): (u32, &&str)| Gpu {
            index: GpuIndex(index),
            uuid: (*uuid).to_owned(),
            ..Gpu::default()
        };
        Inventory {
            gpus: (0..).zip(uuids).map(gpu).collect(),
            ..Inventory::default()
        }
    }

    #[test]
    fn a_hook_never_shrinks_the_inventory_or_renumbers_it() {
        let known = inventory(&["a", "b", "c"]);
        assert_eq!(complete(inventory(&["c"]), &known, 0, 0), known);
    }

    #[test]
    fn gpus_that_nobody_has_seen_are_counted() {
        let first = complete(inventory(&["c"]), &Inventory::default(), 2, 3);
        let second = complete(inventory(&["a"]), &first, 2, 3);
        assert_eq!((first.unseen, second.unseen, second.gpus.len()), (2, 1, 2));
    }

    #[test]
    fn a_new_tray_replaces_the_old() {
        let new = inventory(&["x", "y"]);
        assert_eq!(complete(new.clone(), &inventory(&["a", "b"]), 0, 2), new);
    }
}
