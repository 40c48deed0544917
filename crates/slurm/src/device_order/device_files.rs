//! Which GPUs and slices stand behind the devices in Slurm's configuration.

use std::collections::{BTreeMap, BTreeSet};

use libpower::gres::GpuModel;
use libpower::units::MinorNumber;

use crate::conf::settings::paths;
use crate::detected::{Device, cap_of, card_of_cap, minor_of};

/// No GPU has more of the `g` in a MIG profile's name.
const PARTS_OF_A_GPU: usize = 7;

/// The driver's name for each path that has one. Any other path is taken at its word.
#[derive(Clone, Debug, Default)]
pub struct DeviceFiles(BTreeMap<String, String>);

impl DeviceFiles {
    pub fn look_up<'a>(
        devices: impl Iterator<Item = &'a Device>,
        driver_name: impl Fn(&str) -> Option<String>,
    ) -> DeviceFiles {
        let written = devices.flat_map(paths_of);
        let named = written.filter_map(|path| driver_name(&path).map(|name| (path, name)));
        DeviceFiles(named.collect())
    }

    /// The GPUs among a device's files.
    pub fn minors(&self, device: &Device) -> Vec<MinorNumber> {
        self.numbers(device, minor_of)
    }

    /// The MIG capabilities among a device's files.
    pub fn caps(&self, device: &Device) -> Vec<u64> {
        self.numbers(device, cap_of)
    }

    /// The least number of physical GPUs that stand behind these devices.
    /// A device with no file is a whole GPU, unless its type names a MIG profile.
    pub fn least_gpus<'a>(&self, devices: impl Iterator<Item = &'a Device>) -> usize {
        let (mut named, mut partitioned) = (BTreeSet::new(), BTreeSet::new());
        let (mut whole, mut parts) = (0, 0);
        for device in devices {
            if device.file.is_some() {
                named.extend(self.minors(device));
                partitioned.extend(self.caps(device).into_iter().filter_map(card_of_cap));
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

    fn numbers<T>(&self, device: &Device, number_of: fn(&str) -> Option<T>) -> Vec<T> {
        let paths = paths_of(device);
        let names = paths.iter().map(|path| self.0.get(path).unwrap_or(path));
        names.filter_map(|name| number_of(name)).collect()
    }
}

fn paths_of(device: &Device) -> Vec<String> {
    device.file.as_deref().map(paths).unwrap_or_default()
}

/// 3 for `3g.20gb`, and 1 for `1c.3g.20gb`.
fn slice_size(kind: &str) -> Option<usize> {
    let model = GpuModel::from_spelling(kind);
    model.mig_profile()?.split(['c', 'g']).next()?.parse().ok()
}
