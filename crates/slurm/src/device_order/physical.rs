//! How many physical GPUs stand behind a node's configured devices.

use std::collections::BTreeSet;

use libpower::gres::GpuModel;

use super::device_files::DeviceFiles;
use crate::detected::{Device, card_of_cap};

/// No GPU has more of the `g` in a MIG profile's name.
const PARTS_OF_A_GPU: usize = 7;

/// A device with no file is a whole GPU, unless its type names a MIG profile.
pub fn least_gpus<'a>(devices: impl Iterator<Item = &'a Device>, files: &DeviceFiles) -> usize {
    let (mut named, mut partitioned) = (BTreeSet::new(), BTreeSet::new());
    let (mut whole, mut parts) = (0, 0);
    for device in devices {
        if device.file.is_some() {
            named.extend(files.minors(device));
            partitioned.extend(files.caps(device).into_iter().filter_map(card_of_cap));
        } else if let Some(size) = device.kind.as_deref().and_then(slice_size) {
            parts += size.min(PARTS_OF_A_GPU);
        } else {
            whole += 1;
        }
    }
    // Slices without files may lie on the same cards as those with.
    let for_slices = partitioned.len().max(parts.div_ceil(PARTS_OF_A_GPU));
    named.difference(&partitioned).count() + whole + for_slices
}

/// 3 for `3g.20gb`, and 1 for `1c.3g.20gb`.
fn slice_size(kind: &str) -> Option<usize> {
    let model = GpuModel::from_spelling(kind);
    model.mig_profile()?.split(['c', 'g']).next()?.parse().ok()
}
