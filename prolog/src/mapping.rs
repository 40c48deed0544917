//! From the devices that Slurm gave a job to physical GPUs. Where that is in doubt, no GPU is touched.

use std::collections::BTreeSet;

use libpower::allocation::AllocatedGpu;
use libpower::gpu::{DetectedGpu, Gpu, Inventory, SlurmDevice};
use libpower::text::quote;
use libpower::units::SlurmIndex;
use slurm::node_gres::NodeGres;

pub type SlurmOrder = Result<Vec<Option<SlurmDevice>>, String>;

/// What each of Slurm's indices means on this node.
pub fn slurm_order(gres: Result<&NodeGres, &String>, inventory: &Inventory) -> SlurmOrder {
    let mut detected = Vec::from_iter(inventory.gpus.iter().map(Gpu::detected));
    let model = inventory.gpus.first().map_or("", |gpu| &gpu.model);
    // A lost GPU keeps its place in Slurm's list.
    detected.extend(inventory.unreadable.iter().map(|index| DetectedGpu {
        index: *index,
        minor: None,
        uuid: format!("lost GPU {index}"),
        name: model.to_owned(),
        slices: Vec::new(),
    }));
    detected.sort_by_key(|gpu| gpu.index);
    gres.map_err(String::clone)?
        .device_order(&detected)
        .map_err(|error| error.to_string())
}

fn gpu_named<'a>(inventory: &'a Inventory, uuid: &str) -> Option<&'a Gpu> {
    let mut gpus = inventory.gpus.iter();
    gpus.find(|gpu| gpu.uuid.eq_ignore_ascii_case(uuid))
}

/// The GPU behind a device, and the MIG slice of it if the device is one.
fn resolve<'a>(
    device: &str,
    inventory: &'a Inventory,
    order: &SlurmOrder,
) -> Result<(&'a Gpu, Option<String>), String> {
    let found = if let Ok(index) = device.parse::<usize>() {
        let order = order.as_ref().map_err(String::clone)?;
        let listed = order.get(index).and_then(Option::as_ref);
        listed.and_then(|it| Some((gpu_named(inventory, &it.gpu_uuid)?, it.slice_uuid.clone())))
    } else if let Some(rest) = device.strip_prefix("MIG-")
        && let Some((parent, _)) = rest.split_once('/')
    {
        gpu_named(inventory, parent).map(|gpu| (gpu, Some(device.to_owned())))
    } else if let Some(gpu) = gpu_named(inventory, device) {
        Some((gpu, None))
    } else {
        let parent = inventory.gpus.iter().find(|gpu| {
            let mut slices = gpu.slices.iter();
            slices.any(|slice| slice.uuid.eq_ignore_ascii_case(device))
        });
        parent.map(|gpu| (gpu, Some(device.to_owned())))
    };
    found.ok_or_else(|| {
        format!(
            "NVML cannot open the GPU that Slurm calls {}; an admin can run `gpupower gres check`",
            quote(device)
        )
    })
}

/// The job's GPUs in NVML's order, and a notice for devices that could not be identified.
/// `in_shares` says that the job has its GPUs through shards or MPS.
pub fn job_gpus(
    devices: &[String],
    indices: &[SlurmIndex],
    inventory: &Inventory,
    order: &SlurmOrder,
    in_shares: bool,
) -> (Vec<AllocatedGpu>, Vec<String>) {
    let mut notices = Vec::new();
    let mut parts = Vec::new();
    for (at, device) in devices.iter().enumerate() {
        // Slurm lists a job's UUIDs in the order of its indices.
        let index = device.parse().ok().map(SlurmIndex);
        match resolve(device, inventory, order) {
            Ok((gpu, slice)) => parts.push((&gpu.uuid, slice, index.or(indices.get(at).copied()))),
            Err(why) => notices.push(format!("a GPU is left untouched: {why}")),
        }
    }
    notices.dedup();
    let mut allocated = Vec::new();
    for gpu in &inventory.gpus {
        let own = Vec::from_iter(parts.iter().filter(|(uuid, ..)| **uuid == gpu.uuid));
        let Some((_, first_slice, _)) = own.first() else {
            continue;
        };
        let slices = BTreeSet::from_iter(own.iter().map(|(_, slice, _)| slice));
        let is_whole = match first_slice {
            Some(_) => slices.len() == gpu.slices.len(),
            None => gpu.slices.is_empty(),
        };
        allocated.push(AllocatedGpu {
            uuid: gpu.uuid.clone(),
            index: gpu.index,
            model: gpu.model.clone(),
            module: gpu.module,
            shared: in_shares || !is_whole,
            slurm_indices: own.iter().filter_map(|(.., index)| *index).collect(),
            ..AllocatedGpu::default()
        });
    }
    (allocated, notices)
}

#[cfg(test)]
mod tests {
    use libpower::gpu::DetectedSlice;
    use libpower::units::GpuIndex;

    use super::*;

    fn map(devices: &[&str], order: SlurmOrder) -> (Vec<(u32, bool)>, usize) {
        let slice = |uuid: &str| DetectedSlice {
            uuid: uuid.into(),
            name: String::new(),
            gpu_instance: 0,
            compute_instance: 0,
        };
        let gpu = |index, uuid: &str, slices| Gpu {
            index: GpuIndex(index),
            uuid: uuid.into(),
            slices,
            ..Gpu::default()
        };
        let gpus = vec![
            gpu(0, "GPU-a", vec![]),
            gpu(1, "GPU-b", vec![]),
            gpu(2, "GPU-c", vec![slice("MIG-1"), slice("MIG-2")]),
        ];
        let devices: Vec<String> = devices.iter().map(|device| (*device).to_owned()).collect();
        let (uses, notices) = job_gpus(
            &devices,
            &[],
            &Inventory {
                gpus,
                ..Inventory::default()
            },
            &order,
            false,
        );
        (
            uses.iter().map(|gpu| (gpu.index.0, gpu.shared)).collect(),
            notices.len(),
        )
    }

    #[test]
    fn an_index_goes_through_slurm_s_order_and_is_never_guessed() {
        let order = vec![Some(SlurmDevice {
            gpu_uuid: "GPU-b".into(),
            slice_uuid: None,
        })];
        assert_eq!(map(&["0", "1"], Ok(order)), (vec![(1, false)], 1));
        assert_eq!(map(&["0", "1"], Err("no gres.conf".into())), (vec![], 1));
    }

    #[test]
    fn uuids_need_no_order_and_only_all_slices_make_a_whole() {
        let unknown = || Err("no gres.conf".to_owned());
        assert_eq!(
            map(&["GPU-b", "MIG-2", "MIG-2"], unknown()),
            (vec![(1, false), (2, true)], 0)
        );
        assert_eq!(map(&["MIG-GPU-c/1/0"], unknown()), (vec![(2, true)], 0));
        assert_eq!(map(&["MIG-1", "MIG-2"], unknown()), (vec![(2, false)], 0));
        assert_eq!(map(&["GPU-c", "GPU-x"], unknown()), (vec![(2, true)], 1));
    }
}
