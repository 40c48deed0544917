//! A GPU's MIG mode and instances, and the profiles of the real boards.

use serde::{Deserialize, Serialize};

use crate::abi::{Error, Result};

pub const MAX_SLICES: u32 = 7;
const MEMORY_SLICES: u32 = 8;
const SMS_IN_A_SLICE: u32 = 16;
/// `NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1`.
const LARGER_ONE_SLICE: ComputeProfile = ComputeProfile { kind: 7, sms: 26 };

/// A kind of GPU instance. Every board has the same geometry.
pub struct Profile {
    /// `NVML_GPU_INSTANCE_PROFILE_*`, by which its info is asked for.
    pub kind: u32,
    /// What the other calls take.
    pub id: u32,
    pub compute_slices: u32,
    pub memory_slices: u32,
    pub decoders: u32,
    /// The ids that the driver gives its instances.
    pub instance_ids: &'static [u32],
}

const fn profile(
    kind: u32,
    id: u32,
    slices: (u32, u32),
    decoders: u32,
    instance_ids: &'static [u32],
) -> Profile {
    Profile {
        kind,
        id,
        compute_slices: slices.0,
        memory_slices: slices.1,
        decoders,
        instance_ids,
    }
}

pub const PROFILES: [Profile; 6] = [
    profile(0, 19, (1, 1), 1, &[7, 8, 9, 10, 11, 12, 13]),
    profile(9, 15, (1, 2), 1, &[3, 4, 5, 6]),
    profile(1, 14, (2, 2), 2, &[3, 4, 5]),
    profile(2, 9, (3, 4), 3, &[1, 2]),
    profile(3, 5, (4, 4), 4, &[1]),
    profile(4, 0, (7, 8), 7, &[0]),
];

/// A kind of compute instance that fills its GPU instance's slices. Its id is its kind.
#[derive(Clone, Copy)]
pub struct ComputeProfile {
    pub kind: u32,
    pub sms: u32,
}

/// What differs between boards.
pub struct Sizes {
    /// In the order of [`PROFILES`]: each one's name and MiB.
    pub profiles: [(&'static str, u64); 6],
    /// Before Hopper the mode is stored on the board. Since, it lasts as long as the driver.
    pub mode_outlasts_reboot: bool,
    /// Since Hopper, the one-slice instance with double memory has more SMs than a slice.
    pub has_larger_one_slice: bool,
}

impl Sizes {
    pub fn of(&self, profile: &Profile) -> (&'static str, u64) {
        let at = PROFILES.iter().position(|other| other.id == profile.id);
        self.profiles[at.unwrap_or_default()]
    }

    fn plain_compute_profile(profile: &Profile) -> ComputeProfile {
        // Those up to 7 slices are numbered like the plain GPU instance profiles.
        ComputeProfile {
            kind: profile.compute_slices.min(5) - 1,
            sms: SMS_IN_A_SLICE * profile.compute_slices,
        }
    }

    /// The one that has all of the GPU instance's SMs.
    pub fn largest_compute_profile(&self, profile: &Profile) -> ComputeProfile {
        if self.has_larger_one_slice && (profile.compute_slices, profile.memory_slices) == (1, 2) {
            return LARGER_ONE_SLICE;
        }
        Self::plain_compute_profile(profile)
    }

    pub fn compute_profile(&self, profile: &Profile, kind: u32) -> Result<ComputeProfile> {
        [
            Self::plain_compute_profile(profile),
            self.largest_compute_profile(profile),
        ]
        .into_iter()
        .find(|offered| offered.kind == kind)
        .ok_or(Error::NOT_SUPPORTED)
    }

    /// The profile of a MIG device's compute instance.
    pub fn compute_profile_of(&self, slice: &Slice) -> Result<ComputeProfile> {
        let profile = self.named(&slice.profile)?;
        match slice.compute_kind {
            Some(kind) => self.compute_profile(profile, kind),
            None => Ok(self.largest_compute_profile(profile)),
        }
    }

    pub fn named(&self, name: &str) -> Result<&'static Profile> {
        PROFILES
            .iter()
            .find(|profile| self.of(profile).0 == name)
            .ok_or(Error::NOT_SUPPORTED)
    }
}

pub fn profile_with_id(id: u32) -> Result<&'static Profile> {
    PROFILES
        .iter()
        .find(|profile| profile.id == id)
        .ok_or(Error::INVALID_ARGUMENT)
}

/// A GPU instance. It holds at most one compute instance, of its whole size.
#[derive(Clone, Serialize, Deserialize)]
pub struct Slice {
    pub uuid: String,
    pub profile: String,
    pub gpu_instance: u32,
    /// A device that was installed with its GPU has none, and is of the largest kind.
    pub compute_kind: Option<u32>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Mig {
    pub is_on: bool,
    pub will_be_on: bool,
    /// The mode changes only with a reset, as in a virtual machine.
    pub needs_reset: bool,
    /// GPU instances without a compute instance, which are no devices yet.
    pub empty: Vec<Slice>,
}

/// The id for one more instance of a profile, if it fits beside those that are there.
pub fn free_instance_id<'a>(
    sizes: &Sizes,
    present: impl Iterator<Item = &'a Slice> + Clone,
    new: &Profile,
) -> Result<u32> {
    let (mut compute, mut memory) = (new.compute_slices, new.memory_slices);
    for slice in present.clone() {
        let profile = sizes.named(&slice.profile)?;
        compute += profile.compute_slices;
        memory += profile.memory_slices;
    }
    let is_free = |id: &&u32| present.clone().all(|slice| slice.gpu_instance != **id);
    let id = new.instance_ids.iter().find(is_free).copied();
    id.filter(|_| compute <= MAX_SLICES && memory <= MEMORY_SLICES)
        .ok_or(Error::INSUFFICIENT_RESOURCES)
}
