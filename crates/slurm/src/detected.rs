//! A node's real GPUs, and how AutoDetect and device files name them.

use libpower::gpu::{DetectedGpu, DetectedSlice};
use libpower::gres::autodetect::{detected_slice_type, detected_type};
use libpower::units::MinorNumber;

/// One entry of slurmd's list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub kind: Option<String>,
    /// A path, or the comma-separated paths of one MIG slice.
    pub file: Option<String>,
    /// The position of -1 in Links, which slurmd sorts by.
    pub link_position: Option<usize>,
    /// Which of the node's records it came from.
    pub record: Option<usize>,
    /// Which of the detected devices it is.
    pub detected: Option<usize>,
}

/// M in `/dev/nvidia-caps/nvidia-capM` for the GPU instance and the compute instance.
///
/// The driver numbers them in a fixed table (`/proc/driver/nvidia-caps/mig-minors`): after
/// three of its own, each card has 15 GPU instances, each followed by 8 compute instances.
pub(crate) fn cap_numbers(slice: &DetectedSlice, parent: MinorNumber) -> [u64; 2] {
    let instance = 3 + 135 * u64::from(parent.0) + 9 * u64::from(slice.gpu_instance);
    [instance, instance + 1 + u64::from(slice.compute_instance)]
}

/// The card that a capability's number belongs to; see [`cap_numbers`].
pub(crate) fn card_of_cap(cap: u64) -> Option<MinorNumber> {
    let minor = cap.checked_sub(3)? / 135;
    minor.try_into().ok().map(MinorNumber)
}

/// The ways in which slurmd lists the same GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detector {
    Nvml,
    /// Before 23.02.7, slices carry Links by their number within the card.
    OldNvml,
    /// `AutoDetect=nvidia` reads /proc, which shows neither MIG nor Links.
    Proc,
}

impl Detector {
    /// Where a GPU's minor number is unknown, its index stands in.
    pub fn list(self, gpus: &[DetectedGpu]) -> Vec<Device> {
        let mut devices = Vec::new();
        for gpu in gpus {
            let minor = gpu.minor.unwrap_or(MinorNumber(gpu.index.0));
            let file = format!("/dev/nvidia{minor}");
            if self == Detector::Proc || gpu.slices.is_empty() {
                devices.push(Device {
                    kind: Some(detected_type(&gpu.name)),
                    file: Some(file),
                    link_position: match self {
                        Detector::Proc => None,
                        _ => Some(gpu.index.0 as usize),
                    },
                    ..Device::default()
                });
                continue;
            }
            devices.extend(gpu.slices.iter().enumerate().map(|(position, slice)| {
                let caps = cap_numbers(slice, minor);
                let caps = caps.map(|cap| format!(",/dev/nvidia-caps/nvidia-cap{cap}"));
                Device {
                    kind: Some(detected_slice_type(&gpu.name, &slice.name)),
                    file: Some(file.clone() + &caps.concat()),
                    link_position: match self {
                        Detector::OldNvml => Some(position),
                        _ => None,
                    },
                    ..Device::default()
                }
            }));
        }
        devices
    }
}

fn number_after<T: std::str::FromStr>(path: &str, prefix: &str) -> Option<T> {
    let digits = path.rsplit('/').next()?.strip_prefix(prefix)?;
    if !digits.bytes().all(|c| c.is_ascii_digit()) {
        return None;
    }
    digits.parse().ok()
}

/// N for a file named `nvidiaN`, in any folder.
pub fn minor_of(path: &str) -> Option<MinorNumber> {
    number_after(path, "nvidia").map(MinorNumber)
}

/// M for a file named `nvidia-capM`, in any folder.
pub(crate) fn cap_of(path: &str) -> Option<u64> {
    number_after(path, "nvidia-cap")
}

/// Whether the driver gives this name to a GPU's file, or to a MIG slice's.
pub(crate) fn is_driver_file(name: &str) -> bool {
    minor_of(name).is_some() || cap_of(name).is_some()
}
