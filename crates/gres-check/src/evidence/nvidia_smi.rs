//! The output of `nvidia-smi -L`, `nvidia-smi -q` and `nvidia-smi -q -x`.

use std::collections::BTreeMap;

use libpower::gpu::{DetectedGpu, DetectedSlice};
use libpower::units::{GpuIndex, MinorNumber};
use slurm::paste;

use super::{EvidenceError, check_whole, no_answer};

const FAILURES: [&str; 8] = [
    "NVIDIA-SMI has failed",
    "Failed to initialize NVML",
    "No devices were found",
    "No devices found",
    "NVIDIA-SMI couldn",
    "GPU is lost",
    "GPU requires reset",
    "Unable to determine the device handle",
];

/// A node's GPUs as its driver shows them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    pub gpus: Vec<DetectedGpu>,
    pub driver: Option<String>,
    /// The GPUs in MIG mode whose slices the source does not name, each with their number if it gives that.
    pub unnamed_slices: BTreeMap<GpuIndex, Option<usize>>,
    /// What the driver said instead of listing a GPU.
    pub failure: Option<String>,
}

impl Hardware {
    /// Reads any form, or several pasted together.
    pub fn parse(text: &str) -> Result<Hardware, EvidenceError> {
        let is_failure = |line: &str| FAILURES.iter().any(|failure| line.contains(failure));
        let mut lines = paste::lines(text, |line| {
            line.starts_with("GPU ")
                || line.contains(" : ")
                || line.starts_with("  ")
                || is_failure(line)
        });
        if text.contains("<product_name>") {
            lines = lines
                .join(" ")
                .split('<')
                .filter_map(query_line_of)
                .collect();
        }
        let mut hardware = from_query(&lines);
        let listed = from_list(&lines.join(" "));
        let uuids = BTreeMap::from_iter(listed.iter().map(|gpu| (gpu.index, &gpu.uuid)));
        if listed.iter().any(|gpu| *uuids[&gpu.index] != gpu.uuid) {
            let why = "it lists the GPUs of several nodes";
            return Err(EvidenceError::NoAnswer(why.to_owned()));
        }
        hardware.absorb(Hardware {
            gpus: listed,
            ..Hardware::default()
        });
        hardware.failure = lines
            .iter()
            .find(|line| is_failure(line))
            .map(|line| line.trim().to_owned());
        if !hardware.gpus.is_empty() {
            if hardware.failure.is_none() {
                check_whole(&lines, |line| line.contains("(UUID:"))?;
                check_attached(&lines, hardware.gpus.len())?;
            }
            return Ok(hardware);
        }
        match no_answer(&lines) {
            Some(error) => Err(error),
            None if hardware.failure.is_some() => Ok(hardware),
            None => Err(EvidenceError::NoGpus),
        }
    }

    /// Adds another view of the same node: `-L` has the slices, and `-q` the minor numbers.
    pub fn absorb(&mut self, other: Hardware) {
        for gpu in other.gpus {
            let Some(known) = self.gpus.iter_mut().find(|known| known.index == gpu.index) else {
                self.gpus.push(gpu);
                continue;
            };
            known.minor = known.minor.or(gpu.minor);
            if known.slices.is_empty() {
                known.slices = gpu.slices;
            }
        }
        self.driver = self.driver.take().or(other.driver);
        self.failure = self.failure.take().or(other.failure);
        self.unnamed_slices.extend(other.unnamed_slices);
        if self.gpus.iter().any(|gpu| !gpu.slices.is_empty()) {
            self.unnamed_slices.clear();
        }
    }

    pub fn names_its_slices(&self) -> bool {
        self.unnamed_slices.values().all(|count| *count == Some(0))
    }

    pub(crate) fn is_split(&self, gpu: &DetectedGpu) -> bool {
        let unnamed = self.unnamed_slices.get(&gpu.index);
        !gpu.slices.is_empty() || unnamed.is_some_and(|count| *count > Some(0))
    }

    pub(crate) fn slice_count(&self) -> Option<usize> {
        let named: usize = self.gpus.iter().map(|gpu| gpu.slices.len()).sum();
        Some(
            named
                + self
                    .unnamed_slices
                    .values()
                    .copied()
                    .sum::<Option<usize>>()?,
        )
    }

    /// Slurm counts each slice as a GPU, and each card that has none.
    pub(crate) fn device_count(&self) -> Option<usize> {
        let count = |gpu: &DetectedGpu| match self.unnamed_slices.get(&gpu.index) {
            Some(slices) => Some((*slices)?.max(1)),
            None => Some(gpu.slices.len().max(1)),
        };
        self.gpus.iter().map(count).sum()
    }

    pub(crate) fn knows_minors(&self) -> bool {
        self.gpus.iter().all(|gpu| gpu.minor.is_some())
    }
}

/// `-q` counts all GPUs, also where it is cut short or asked for one.
fn check_attached(lines: &[String], shown: usize) -> Result<(), EvidenceError> {
    let attached = lines.iter().find_map(|line| {
        let (_, count) = line.trim().strip_prefix("Attached GPUs")?.split_once(':')?;
        count.trim().parse::<usize>().ok()
    });
    match attached {
        Some(attached) if attached > shown => Err(EvidenceError::NoAnswer(format!(
            "it describes only {shown} of the {attached} attached GPUs"
        ))),
        _ => Ok(()),
    }
}

/// `GPU 0: NAME (UUID: GPU-…)`, each followed by its `MIG 1g.5gb Device 0: (UUID: MIG-…)`.
fn from_list(text: &str) -> Vec<DetectedGpu> {
    let mut gpus: Vec<DetectedGpu> = Vec::new();
    let pieces: Vec<&str> = text.split("(UUID:").collect();
    for (head, tail) in pieces.iter().zip(&pieces[1..]) {
        let uuid = paste::squeezed(tail.split(')').next().unwrap_or_default());
        let words: Vec<&str> = head.split_whitespace().collect();
        if let [.., "MIG", profile, "Device", _] = words[..] {
            let Some(gpu) = gpus.last_mut() else { continue };
            gpu.slices.push(DetectedSlice {
                uuid,
                name: format!("{} MIG {profile}", gpu.name),
                // The list has no instance ids; any distinct numbers keep the slices apart.
                gpu_instance: gpu.slices.len() as u32,
                compute_instance: 0,
            });
            continue;
        }
        for at in (1..words.len()).rev() {
            if words[at - 1].ends_with("GPU")
                && let Some(Ok(index)) = words[at].strip_suffix(':').map(str::parse)
            {
                gpus.push(new_gpu(index, uuid, words[at + 1..].join(" ")));
                break;
            }
        }
    }
    gpus
}

fn new_gpu(index: u32, uuid: String, name: String) -> DetectedGpu {
    DetectedGpu {
        index: GpuIndex(index),
        minor: None,
        uuid,
        name,
        slices: Vec::new(),
    }
}

/// `Key : value` lines, under one `GPU <PCI address>` heading for each GPU in NVML's order.
fn from_query(lines: &[String]) -> Hardware {
    let mut hardware = Hardware::default();
    let mut previous = "";
    for (at, line) in lines.iter().enumerate() {
        let line = line.trim();
        let (key, value) = line.split_once(':').unwrap_or((line, ""));
        let is_heading = key.strip_prefix("GPU ").is_some_and(is_pci_domain);
        let key = key.trim_end();
        // Output that went through grep has no headings.
        let last_is_named = hardware.gpus.last().is_none_or(|gpu| !gpu.name.is_empty());
        if is_heading || key == "Product Name" && last_is_named {
            let index = hardware.gpus.len() as u32;
            let unnamed = new_gpu(index, String::new(), String::new());
            hardware.gpus.push(unnamed);
        }
        let mut words = wrapped_words(value, &lines[at + 1..]);
        match (key, hardware.gpus.last_mut()) {
            ("Driver Version", _) => hardware.driver = Some(words.next().unwrap_or("").to_owned()),
            ("Product Name", Some(gpu)) => gpu.name = Vec::from_iter(words).join(" "),
            ("GPU UUID", Some(gpu)) => gpu.uuid = words.collect(),
            ("Minor Number", Some(gpu)) => {
                gpu.minor = words.next().unwrap_or("").parse().ok().map(MinorNumber);
            }
            ("Current", Some(gpu)) if previous == "MIG Mode" && words.next() == Some("Enabled") => {
                hardware.unnamed_slices.insert(gpu.index, None);
            }
            // The second key follows the MIG devices, so the list before it is whole.
            ("MIG Device" | "Accounting Mode", Some(gpu)) => {
                if let Some(count) = hardware.unnamed_slices.get_mut(&gpu.index) {
                    *count.get_or_insert(0) += usize::from(key == "MIG Device");
                }
            }
            _ => {}
        }
        previous = line;
    }
    hardware.gpus.retain(|gpu| !gpu.name.is_empty());
    hardware
}

/// What `-q` prints in the place of one XML tag and its text.
fn query_line_of(element: &str) -> Option<String> {
    let (tag, text) = element.split_once('>')?;
    let key = match tag {
        "driver_version" => "Driver Version",
        "attached_gpus" => "Attached GPUs",
        "product_name" => "Product Name",
        "uuid" => "GPU UUID",
        "minor_number" => "Minor Number",
        "mig_mode" => return Some("MIG Mode".to_owned()),
        "current_mig" => "Current",
        "mig_device" => "MIG Device",
        "accounting_mode" => "Accounting Mode",
        _ if FAILURES.iter().any(|failure| text.contains(failure)) => tag,
        _ => return None,
    };
    Some(format!("{key} : {}", text.trim()))
}

fn is_pci_domain(text: &str) -> bool {
    text.len() >= 4 && text.bytes().all(|c| c.is_ascii_hexdigit())
}

/// A value's words, with those that a narrow terminal pushed onto the following lines.
fn wrapped_words<'t>(value: &'t str, following: &'t [String]) -> impl Iterator<Item = &'t str> {
    let wrapped = following
        .iter()
        .take_while(|next| !next.is_empty() && !next.contains(':') && !next.starts_with(' '));
    let wrapped = wrapped.flat_map(|next| next.split_whitespace());
    value.split_whitespace().chain(wrapped)
}
