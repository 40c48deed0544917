//! What real boards report.

use serde::{Deserialize, Serialize};

use crate::mig::Sizes;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Model {
    A100,
    H100,
    B200,
    L40S,
}

pub struct Board {
    pub name: &'static str,
    pub architecture: u32,
    pub pci_device_id: u32,
    pub min_mw: u32,
    /// The default limit too.
    pub max_mw: u32,
    pub idle_mw: u32,
    /// Strongest first.
    pub profiles: &'static [Profile],
    pub memory_mib: u64,
    pub mig: Option<Sizes>,
}

/// Sets of profiles are bit masks. Every real id fits NVML's first word.
pub struct Profile {
    pub id: u32,
    pub priority: u32,
    pub conflicts: u32,
}

const fn profile(id: u32, priority: u32, conflicts: u32) -> Profile {
    Profile {
        id,
        priority,
        conflicts,
    }
}

const B200_PROFILES: &[Profile] = &[
    profile(13, 0, 0x00f3), // HPC
    profile(7, 1, 0x2040),  // LLM_TRAINING
    profile(6, 2, 0x2080),  // LLM_INFERENCE
    profile(5, 3, 0x2012),  // BALANCED
    profile(4, 4, 0x2022),  // NETWORK
    profile(0, 5, 0x2002),  // MAX_P
    profile(1, 6, 0x2031),  // MAX_Q
];

impl Model {
    pub fn board(self) -> &'static Board {
        match self {
            Self::A100 => &Board {
                name: "NVIDIA A100-SXM4-40GB",
                architecture: 7,
                pci_device_id: 0x20b0_10de,
                min_mw: 100_000,
                max_mw: 400_000,
                idle_mw: 50_000,
                memory_mib: 40_960,
                mig: Some(Sizes {
                    profiles: [
                        ("1g.5gb", 4864),
                        ("1g.10gb", 9856),
                        ("2g.10gb", 9856),
                        ("3g.20gb", 19968),
                        ("4g.20gb", 19968),
                        ("7g.40gb", 40192),
                    ],
                    mode_outlasts_reboot: true,
                }),
                profiles: &[],
            },
            Self::H100 => &Board {
                name: "NVIDIA H100 80GB HBM3",
                architecture: 9,
                pci_device_id: 0x2330_10de,
                min_mw: 200_000,
                max_mw: 700_000,
                idle_mw: 69_000,
                memory_mib: 81_559,
                mig: Some(Sizes {
                    profiles: [
                        ("1g.10gb", 9984),
                        ("1g.20gb", 20096),
                        ("2g.20gb", 20096),
                        ("3g.40gb", 40448),
                        ("4g.40gb", 40448),
                        ("7g.80gb", 81152),
                    ],
                    mode_outlasts_reboot: false,
                }),
                profiles: &[],
            },
            Self::B200 => &Board {
                name: "NVIDIA B200",
                architecture: 10,
                pci_device_id: 0x2901_10de,
                min_mw: 200_000,
                max_mw: 1_000_000,
                idle_mw: 195_000,
                profiles: B200_PROFILES,
                memory_mib: 183_359,
                mig: Some(Sizes {
                    profiles: [
                        ("1g.23gb", 20992),
                        ("1g.45gb", 45312),
                        ("2g.45gb", 45312),
                        ("3g.90gb", 91136),
                        ("4g.90gb", 91136),
                        ("7g.180gb", 182784),
                    ],
                    mode_outlasts_reboot: false,
                }),
            },
            Self::L40S => &Board {
                name: "NVIDIA L40S",
                architecture: 8,
                pci_device_id: 0x26b9_10de,
                min_mw: 100_000,
                max_mw: 350_000,
                idle_mw: 66_000,
                profiles: &[],
                memory_mib: 46_068,
                mig: None,
            },
        }
    }
}

impl Board {
    pub fn supported_profiles(&self) -> u32 {
        self.profiles
            .iter()
            .fold(0, |mask, profile| mask | 1 << profile.id)
    }

    /// A requested profile is enforced unless it conflicts with a stronger one that is.
    pub fn arbitrate(&self, requested: u32) -> u32 {
        self.profiles
            .iter()
            .fold(0, |enforced, profile| match profile.conflicts & enforced {
                0 => enforced | requested & 1 << profile.id,
                _ => enforced,
            })
    }
}

pub fn profile_ids(mask: u32) -> Vec<u32> {
    (0..u32::BITS).filter(|id| mask >> id & 1 == 1).collect()
}
