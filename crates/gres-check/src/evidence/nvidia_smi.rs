//! The output of `nvidia-smi -L` and `nvidia-smi -q`.

use libpower::gpu::{DetectedGpu, DetectedSlice};
use libpower::units::{GpuIndex, MinorNumber};
use slurm::paste;

use super::EvidenceError;

const FAILURES: [&str; 4] = [
    "NVIDIA-SMI has failed",
    "Failed to initialize NVML",
    "No devices were found",
    "Unable to determine the device handle",
];

/// A node's GPUs as its driver shows them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    pub gpus: Vec<DetectedGpu>,
    pub driver: Option<String>,
    /// MIG is on, but the source does not name the slices.
    pub slices_unknown: bool,
    /// What the driver said instead of listing a GPU.
    pub failure: Option<String>,
}

impl Hardware {
    /// Reads either form, or both pasted together.
    pub fn parse(text: &str) -> Result<Hardware, EvidenceError> {
        let lines = paste::lines(text, |line| {
            line.starts_with("GPU ") || line.contains(" : ") || line.starts_with("  ")
        });
        let mut hardware = from_query(&lines);
        hardware.absorb(Hardware {
            gpus: from_list(&lines.join(" ")),
            ..Hardware::default()
        });
        hardware.failure = lines
            .iter()
            .find(|line| FAILURES.iter().any(|failure| line.contains(failure)))
            .map(|line| line.trim().to_owned());
        if hardware.gpus.is_empty() && hardware.failure.is_none() {
            return Err(EvidenceError::NoGpus);
        }
        Ok(hardware)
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
        self.slices_unknown = (self.slices_unknown || other.slices_unknown)
            && self.gpus.iter().all(|gpu| gpu.slices.is_empty());
    }

    pub(crate) fn knows_minors(&self) -> bool {
        self.gpus.iter().all(|gpu| gpu.minor.is_some())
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
            ("Current", _) if previous == "MIG Mode" => {
                hardware.slices_unknown |= words.eq(["Enabled"])
            }
            _ => {}
        }
        previous = line;
    }
    hardware.gpus.retain(|gpu| !gpu.name.is_empty());
    hardware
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
