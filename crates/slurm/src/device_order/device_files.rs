//! Which GPU or slice the device files in Slurm's configuration lead to.

use std::collections::BTreeMap;

use libpower::units::MinorNumber;

use crate::conf::settings::paths;
use crate::detected::{Device, cap_of, minor_of};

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

    fn numbers<T>(&self, device: &Device, number_of: fn(&str) -> Option<T>) -> Vec<T> {
        let paths = paths_of(device);
        let names = paths.iter().map(|path| self.0.get(path).unwrap_or(path));
        names.filter_map(|name| number_of(name)).collect()
    }
}

fn paths_of(device: &Device) -> Vec<String> {
    device.file.as_deref().map(paths).unwrap_or_default()
}
