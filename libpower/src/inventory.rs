//! What a node says of its GPUs.

use serde::{Deserialize, Serialize};

use crate::gres::{DetectedGpu, DetectedSlice, SlurmDevice};
use crate::profile::{OfferedProfile, ProfileSet};
use crate::units::{GpuIndex, Milliwatts, MinorNumber, Watts};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    pub driver: String,
    pub gpus: Vec<Gpu>,
    /// GPUs that NVML counts but cannot open.
    pub unreadable: Vec<GpuIndex>,
    /// What each Slurm index means here. Empty where that is not known.
    pub slurm_order: Vec<Option<SlurmDevice>>,
}

/// One physical GPU's fixed facts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: GpuIndex,
    pub uuid: String,
    /// NVML's product name.
    pub model: String,
    pub minor: Option<MinorNumber>,
    pub pci_bus_id: Option<String>,
    /// Absent on a GPU whose limit cannot be set.
    pub range: Option<LimitRange>,
    pub profiles: Vec<OfferedProfile>,
    pub slices: Vec<DetectedSlice>,
}

impl Gpu {
    pub fn offered_profiles(&self) -> ProfileSet {
        self.profiles.iter().map(|profile| profile.id).collect()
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
pub struct LimitRange {
    pub min: Watts,
    pub max: Watts,
}

impl LimitRange {
    pub fn clamp(self, watts: Watts) -> Watts {
        watts.min(self.max).max(self.min)
    }
}

/// What gpupower may change on a GPU. A part is absent where the GPU lacks it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub limit: Option<Milliwatts>,
    pub profiles: Option<ProfileSet>,
    pub persistence: Option<bool>,
}

/// One look at a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub settings: Settings,
    /// The limit after every limiter, out-of-band ones included.
    pub enforced_limit: Option<Milliwatts>,
    /// The requested profiles that won arbitration.
    pub enforced_profiles: ProfileSet,
    pub draw: Option<Milliwatts>,
}

impl Reading {
    pub fn configured_watts(&self) -> Option<Watts> {
        self.settings.limit.map(Milliwatts::round_up)
    }

    pub fn enforced_watts(&self) -> Option<Watts> {
        self.enforced_limit
            .or(self.settings.limit)
            .map(Milliwatts::round_up)
    }
}
