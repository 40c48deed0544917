//! What real boards report.

use serde::{Deserialize, Serialize};

use crate::mig::Sizes;
use crate::module::ModuleKind;

// NVML's numbers for architectures.
const PASCAL: u32 = 4;
const TURING: u32 = 6;
pub const AMPERE: u32 = 7;
const ADA: u32 = 8;
const HOPPER: u32 = 9;
const BLACKWELL: u32 = 10;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Model {
    A100,
    H100,
    B200,
    L40S,
    #[serde(rename = "H100NVL")]
    H100Nvl,
    T4,
    P2000,
    P400,
    GH200,
    GB200,
}

pub struct Board {
    pub name: &'static str,
    pub architecture: u32,
    pub pci_device_id: u32,
    pub min_mw: u32,
    pub default_mw: u32,
    pub max_mw: u32,
    pub idle_mw: u32,
    /// Strongest first.
    pub profiles: &'static [Profile],
    pub memory_mib: u64,
    pub mig: Option<Sizes>,
    pub module: Option<ModuleKind>,
    /// Without it, the limits above only give the board a draw.
    pub has_power_management: bool,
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
    /// The highest SM clock.
    pub fn top_mhz(self) -> u32 {
        match self {
            Self::A100 => 1410,
            Self::H100 | Self::GH200 => 1980,
            Self::H100Nvl => 1785,
            Self::B200 => 1965,
            Self::GB200 => 2062,
            Self::L40S => 2520,
            Self::T4 | Self::P2000 | Self::P400 => 1590,
        }
    }

    pub fn board(self) -> &'static Board {
        match self {
            Self::A100 => &Board {
                name: "NVIDIA A100-SXM4-40GB",
                architecture: AMPERE,
                pci_device_id: 0x20b0_10de,
                min_mw: 100_000,
                default_mw: 400_000,
                max_mw: 400_000,
                idle_mw: 50_000,
                profiles: &[],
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
                    has_larger_one_slice: false,
                }),
                module: None,
                has_power_management: true,
            },
            Self::H100 => &Board {
                name: "NVIDIA H100 80GB HBM3",
                architecture: HOPPER,
                pci_device_id: 0x2330_10de,
                min_mw: 200_000,
                default_mw: 700_000,
                max_mw: 700_000,
                idle_mw: 69_000,
                profiles: &[],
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
                    has_larger_one_slice: true,
                }),
                module: None,
                has_power_management: true,
            },
            Self::B200 => &Board {
                name: "NVIDIA B200",
                architecture: BLACKWELL,
                pci_device_id: 0x2901_10de,
                min_mw: 200_000,
                default_mw: 1_000_000,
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
                    has_larger_one_slice: true,
                }),
                module: None,
                has_power_management: true,
            },
            Self::L40S => &Board {
                name: "NVIDIA L40S",
                architecture: ADA,
                pci_device_id: 0x26b9_10de,
                min_mw: 100_000,
                default_mw: 350_000,
                max_mw: 350_000,
                idle_mw: 66_000,
                profiles: &[],
                memory_mib: 46_068,
                mig: None,
                module: None,
                has_power_management: true,
            },
            Self::H100Nvl => &Board {
                name: "NVIDIA H100 NVL",
                architecture: HOPPER,
                pci_device_id: 0x2321_10de,
                min_mw: 200_000,
                default_mw: 310_000,
                max_mw: 400_000,
                idle_mw: 62_000,
                profiles: &[],
                memory_mib: 95_830,
                mig: Some(Sizes {
                    profiles: [
                        ("1g.12gb", 11008),
                        ("1g.24gb", 22144),
                        ("2g.24gb", 22144),
                        ("3g.47gb", 47488),
                        ("4g.47gb", 47488),
                        ("7g.94gb", 95360),
                    ],
                    mode_outlasts_reboot: false,
                    has_larger_one_slice: true,
                }),
                module: None,
                has_power_management: true,
            },
            Self::T4 => &Board {
                name: "Tesla T4",
                architecture: TURING,
                pci_device_id: 0x1eb8_10de,
                min_mw: 60_000,
                default_mw: 70_000,
                max_mw: 70_000,
                idle_mw: 30_000,
                profiles: &[],
                memory_mib: 15_360,
                mig: None,
                module: None,
                has_power_management: true,
            },
            Self::P2000 => &Board {
                name: "Quadro P2000",
                architecture: PASCAL,
                pci_device_id: 0x1c30_10de,
                min_mw: 75_000,
                default_mw: 75_000,
                max_mw: 75_000,
                idle_mw: 5_000,
                profiles: &[],
                memory_mib: 5_120,
                mig: None,
                module: None,
                has_power_management: true,
            },
            Self::P400 => &Board {
                name: "Quadro P400",
                architecture: PASCAL,
                pci_device_id: 0x1cb3_10de,
                min_mw: 30_000,
                default_mw: 30_000,
                max_mw: 30_000,
                idle_mw: 5_000,
                profiles: &[],
                memory_mib: 2_048,
                mig: None,
                module: None,
                has_power_management: false,
            },
            Self::GH200 => &Board {
                name: "NVIDIA GH200 480GB",
                architecture: HOPPER,
                pci_device_id: 0x2342_10de,
                min_mw: 100_000,
                default_mw: 900_000,
                max_mw: 900_000,
                idle_mw: 86_000,
                profiles: &[],
                memory_mib: 97_871,
                mig: Some(Sizes {
                    profiles: [
                        ("1g.12gb", 11264),
                        ("1g.24gb", 23552),
                        ("2g.24gb", 23552),
                        ("3g.48gb", 47616),
                        ("4g.48gb", 47616),
                        ("7g.96gb", 95232),
                    ],
                    mode_outlasts_reboot: false,
                    has_larger_one_slice: true,
                }),
                module: Some(ModuleKind {
                    gpus: 1,
                    min_mw: 300_000,
                    max_mw: 1_000_000,
                }),
                has_power_management: true,
            },
            Self::GB200 => &Board {
                name: "NVIDIA GB200",
                architecture: BLACKWELL,
                pci_device_id: 0x2941_10de,
                min_mw: 200_000,
                default_mw: 1_200_000,
                max_mw: 1_200_000,
                idle_mw: 165_000,
                profiles: B200_PROFILES,
                memory_mib: 189_471,
                mig: Some(Sizes {
                    profiles: [
                        ("1g.23gb", 23552),
                        ("1g.47gb", 47360),
                        ("2g.47gb", 47360),
                        ("3g.93gb", 94720),
                        ("4g.93gb", 94720),
                        ("7g.186gb", 188928),
                    ],
                    mode_outlasts_reboot: false,
                    has_larger_one_slice: true,
                }),
                module: Some(ModuleKind {
                    gpus: 2,
                    min_mw: 500_000,
                    max_mw: 2_500_000,
                }),
                has_power_management: true,
            },
        }
    }
}

impl Board {
    /// It came with Volta.
    pub fn has_energy_counter(&self) -> bool {
        self.architecture > PASCAL
    }

    /// The A100 is the one Ampere board that still reads an instant, and the only one here.
    pub fn reads_mean_draw(&self) -> bool {
        self.architecture > AMPERE
    }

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
