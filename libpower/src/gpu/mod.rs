//! What a node says of its GPUs.

pub mod mig;

use serde::{Deserialize, Serialize};

use crate::profile::{OfferedProfile, ProfileSet};
use crate::units::{Amount, GpuIndex, Milliwatts, MinorNumber, Watts};

/// A GPU whose utilization is beneath this percentage is idle.
pub const IDLE_UTILIZATION_PCT: u8 = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Inventory {
    pub driver: String,
    pub gpus: Vec<Gpu>,
    /// GPUs that NVML counts but cannot open.
    pub unreadable: Vec<GpuIndex>,
    /// How many more GPUs a device cgroup has hidden from every hook so far.
    #[serde(default)]
    pub unseen: u32,
    /// What each Slurm index means here. Empty where that is not known.
    pub slurm_order: Vec<Option<SlurmDevice>>,
}

/// One physical GPU's fixed facts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Gpu {
    pub index: GpuIndex,
    pub uuid: String,
    /// NVML's product name.
    pub model: String,
    pub minor: Option<MinorNumber>,
    pub pci_bus_id: Option<String>,
    /// Absent on a GPU whose limit cannot be set.
    pub range: Option<LimitRange>,
    /// The factory's limit. Where it is not known, the maximum stands in.
    pub default_limit: Option<Watts>,
    pub profiles: Vec<OfferedProfile>,
    pub slices: Vec<DetectedSlice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<Module>,
    /// A call failed, so some of these facts may be missing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_incomplete: bool,
}

/// The Grace module that a GPU shares with a CPU, its memory, and perhaps another GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Module {
    pub gpus: u32,
    /// The energy counter is the whole module's. Each of its GPUs is given an equal part.
    pub has_the_counter: bool,
}

impl Gpu {
    pub fn offered_profiles(&self) -> ProfileSet {
        self.profiles.iter().map(|profile| profile.id).collect()
    }

    /// Says so if a cap lies outside what the GPU takes.
    pub fn clamping_of(&self, cap: Amount) -> Option<String> {
        let Bounds { range, full, .. } = self.bounds(None)?;
        let limit = range.clamp(cap.of(full));
        (limit != cap.of(full)).then(|| {
            format!(
                "{} takes limits from {} to {}, so a cap of {cap} gives {limit}",
                self.model, range.min, range.max
            )
        })
    }

    /// The bounds of this GPU, when the site allows it `site_limit`.
    pub fn bounds(&self, site_limit: Option<Watts>) -> Option<Bounds> {
        let range = self.range?;
        // Where NVML does not tell the default, most GPUs were found at it.
        let default = range.clamp(self.default_limit.or(site_limit).unwrap_or(range.max));
        let ceiling = range.clamp(site_limit.unwrap_or(default));
        Some(Bounds {
            range,
            full: default.max(ceiling),
            ceiling,
            by_preset: false,
        })
    }

    pub fn detected(&self) -> DetectedGpu {
        DetectedGpu {
            index: self.index,
            minor: self.minor,
            uuid: self.uuid.clone(),
            name: self.model.clone(),
            slices: self.slices.clone(),
        }
    }
}

/// The limits that a GPU accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct LimitRange {
    pub min: Watts,
    pub max: Watts,
}

impl LimitRange {
    pub fn clamp(self, watts: Watts) -> Watts {
        watts.min(self.max).max(self.min)
    }
}

/// What the hardware and the site allow one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub range: LimitRange,
    /// What 100% means: the factory's default, or the ceiling where the site has raised that.
    pub full: Watts,
    /// No job or budget goes above it.
    pub ceiling: Watts,
    /// The ceiling is an admin's standing setting, and not the site limit.
    pub by_preset: bool,
}

impl From<LimitRange> for Bounds {
    fn from(range: LimitRange) -> Bounds {
        Bounds {
            range,
            full: range.max,
            ceiling: range.max,
            by_preset: false,
        }
    }
}

/// What gpupower may change on a GPU. A part is absent where the GPU lacks it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Settings"))]
pub struct GpuSettings {
    pub limit: Option<Milliwatts>,
    pub profiles: Option<ProfileSet>,
    pub persistence: Option<bool>,
}

/// What was read from a GPU at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Reading {
    pub settings: GpuSettings,
    /// The limit after every limiter, out-of-band ones included.
    pub enforced_limit: Option<Milliwatts>,
    /// The requested profiles that won arbitration.
    pub enforced_profiles: ProfileSet,
    pub draw: Option<Milliwatts>,
    /// The limit of the GPU's whole Grace module, which `enforced_limit` does not show.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module_limit: Option<Milliwatts>,
}

impl Reading {
    pub fn configured_watts(&self) -> Option<Watts> {
        self.settings.limit.map(Milliwatts::round_up)
    }

    pub fn enforced_watts(&self) -> Option<Watts> {
        Some(self.enforced_limit.or(self.settings.limit)?.round_up())
    }
}

/// A GPU as NVML shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DetectedGpu {
    pub index: GpuIndex,
    pub minor: Option<MinorNumber>,
    pub uuid: String,
    pub name: String,
    /// In NVML's order. Empty without MIG.
    pub slices: Vec<DetectedSlice>,
}

/// A MIG device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct DetectedSlice {
    pub uuid: String,
    /// NVML's name of the MIG device, such as `NVIDIA H100 80GB HBM3 MIG 1g.10gb`.
    pub name: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

/// What one of Slurm's indices stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct SlurmDevice {
    pub gpu_uuid: String,
    /// Set for a part of a GPU. A slice that gres.conf lists but NVML does not is named by its files.
    pub slice_uuid: Option<String>,
}
