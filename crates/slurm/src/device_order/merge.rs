//! How slurmd builds a node's list of GPUs from slurm.conf, gres.conf and detection.

use std::cmp::{Ordering, Reverse};

use libpower::gres::autodetect::autodetect_accepts;
use libpower::hostlist::natural_cmp;

use crate::conf::settings::{GresLine, MAX_DEVICES};
use crate::detected::Device;
use crate::gres::Wanted;

/// The position of the one -1 in a valid `Links=` value.
pub fn link_position(links: &str) -> Option<usize> {
    let numbers: Vec<i32> = (links.split(','))
        .map(|link| link.parse().ok().filter(|link| (-2..=1023).contains(link)))
        .collect::<Option<_>>()?;
    let position = numbers.iter().position(|link| *link == -1)?;
    if numbers[position + 1..].contains(&-1) {
        return None;
    }
    Some(position)
}

/// The devices that a record describes.
pub(super) fn record_devices(record: &GresLine, index: usize) -> Vec<Device> {
    let device = Device {
        kind: record.kind.map(|kind| kind.value.to_owned()),
        link_position: record.links.and_then(|links| link_position(links.value)),
        record: Some(index),
        ..Device::default()
    };
    if record.device_files().is_empty() {
        return vec![device; bounded(record.amount())];
    }
    let each = record.device_files().iter().map(|file| Device {
        file: Some(file.clone()),
        ..device.clone()
    });
    each.collect()
}

fn bounded(count: u64) -> usize {
    count.min(MAX_DEVICES as u64) as usize
}

/// Any record fits a count that has no type.
fn has_type(record: &GresLine, kind: Option<&str>) -> bool {
    let own = record.kind.map(|own| own.value);
    kind.is_none_or(|kind| own.is_some_and(|own| own.eq_ignore_ascii_case(kind)))
}

/// Merges the two files. slurm.conf sets the order of types and the ceiling; gres.conf's spelling
/// is kept; a shortfall becomes devices without a file.
pub fn merge_files(wanted: &[Wanted], records: &[&GresLine]) -> Vec<Device> {
    let mut unused: Vec<_> = records.iter().enumerate().collect();
    let mut devices = Vec::new();
    for Wanted { kind, count } in wanted {
        let kind = kind.as_deref();
        let end = devices.len() + bounded(*count);
        while devices.len() < end
            && let Some(at) = unused.iter().position(|(_, it)| has_type(it, kind))
        {
            let (index, record) = unused.remove(at);
            for mut device in record_devices(record, index) {
                if kind.is_none() {
                    device.kind = None;
                }
                devices.push(device);
            }
        }
        let placeholder = Device {
            kind: kind.map(str::to_owned),
            ..Device::default()
        };
        devices.resize(end, placeholder);
    }
    devices
}

/// What is left when nothing is detected: GPUs without a file are dropped, and nothing is sorted.
pub fn without_detection(configured: &[Device]) -> Vec<Device> {
    let with_file = configured.iter().filter(|device| device.file.is_some());
    with_file.cloned().collect()
}

/// The outcome of matching configured devices with detected ones.
#[derive(Clone, Debug, Default)]
pub struct Merged {
    /// In the order of Slurm's indices.
    pub devices: Vec<Device>,
    /// Configured without a file, and not detected.
    pub missing: Vec<Device>,
    /// Detected, and not configured.
    pub ignored: Vec<Device>,
}

fn by_file(a: &Device, b: &Device) -> Ordering {
    match (&a.file, &b.file) {
        (Some(a), Some(b)) => natural_cmp(a, b),
        (a, b) => a.is_none().cmp(&b.is_none()),
    }
}

fn longest_type_first(a: &Device, b: &Device) -> Ordering {
    let (Some(x), Some(y)) = (&a.kind, &b.kind) else {
        return a.kind.is_some().cmp(&b.kind.is_some());
    };
    let order = (Reverse(x.len()), x).cmp(&(Reverse(y.len()), y));
    order.then_with(|| by_file(a, b))
}

pub fn merge_detected(configured: &[Device], detected: &[Device]) -> Merged {
    let mut configured = configured.to_vec();
    let mut system = detected.to_vec();
    for (index, device) in system.iter_mut().enumerate() {
        device.detected = Some(index);
    }
    configured.sort_by(longest_type_first);
    system.sort_by(longest_type_first);
    // Each configured entry lends its type to one detected device, whatever the files of the two.
    let mut types: Vec<&String> = configured.iter().flat_map(|device| &device.kind).collect();
    for device in &mut system {
        let name = device.kind.as_deref().unwrap_or_default();
        if let Some(at) = types.iter().position(|kind| autodetect_accepts(kind, name)) {
            device.kind = Some(types.remove(at).clone());
        }
    }
    configured.sort_by(by_file);
    system.sort_by(by_file);

    let mut merged = Merged::default();
    for entry in configured {
        let found = system.iter().position(|device| {
            (entry.kind.is_none() || entry.kind == device.kind)
                && (entry.file.is_none() || entry.file == device.file)
        });
        match found {
            Some(at) => merged.devices.push(Device {
                kind: entry.kind,
                record: entry.record,
                ..system.remove(at)
            }),
            None if entry.file.is_some() => merged.devices.push(entry),
            None => merged.missing.push(entry),
        }
    }
    merged.ignored = system;
    let devices = &mut merged.devices;
    devices.sort_by(by_file);
    devices.sort_by_key(|device| device.link_position.unwrap_or(usize::MAX));
    merged
}

/// A file that two devices name, which stops slurmd. The files of `MultipleFiles` may repeat.
pub fn repeated_file(devices: &[Device]) -> Option<&Device> {
    let mut seen = std::collections::HashSet::new();
    devices.iter().find(|device| {
        let file = device.file.as_ref();
        file.is_some_and(|file| !file.contains([',', '[']) && !seen.insert(file))
    })
}
