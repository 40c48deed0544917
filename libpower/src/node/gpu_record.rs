//! What a node remembers of each GPU, above all to tell its own writes, and resets, from another writer's.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Record;
use super::throttle_counter::ThrottleCounter;
use crate::gpu::{GpuSettings, Inventory};
use crate::profile::ProfileSet;
use crate::units::{Amount, Megahertz, Milliwatts, Watts};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuRecord {
    /// Present once another writer has changed the limit that the GPU was found with.
    pub(crate) site_limit: Option<SiteLimit>,
    pub(super) profile_limit: Option<ProfileLimit>,
    /// The GPU's settings as found and its last reading are from before a reboot or a reset.
    pub(crate) is_unread_since_boot: bool,
    /// The settings from before the GPU became unreadable.
    pub(super) last_settings: Option<GpuSettings>,
    /// The limit that gpupower last wrote.
    pub(super) written_limit: Option<Milliwatts>,
    /// Stands in for the GPU's grant, until the server has heard that the node moved watts.
    pub(super) offline_limit: Option<Watts>,
    /// Present while the GPU is an engineer's: what it was at when it was handed over.
    pub(crate) handed_over: Option<GpuSettings>,
    pub(super) energy_mj: Option<u64>,
    pub(super) throttle_counter: Option<ThrottleCounter>,
    /// gpupower may have locked the clock at this ceiling. NVML cannot read that back, so it is saved first.
    pub(crate) ceiling: Option<Megahertz>,
    /// The uptime when the ceiling last changed.
    #[serde(default)]
    pub(super) ceiling_written_ns: u64,
    /// The uptime and the energy counter at the agent's last sample.
    pub(super) last_sample: Option<(u64, Option<u64>)>,
}

/// What another writer has set while gpupower held the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteLimit {
    pub limit: Milliwatts,
    /// The admin's standing cap at that time. The limit came later, so it holds until that cap changes.
    pub outranked_cap: Option<Amount>,
}

/// The limit that a GPU's firmware has set with some profiles. It holds for as long as they do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProfileLimit {
    pub profiles: ProfileSet,
    pub limit: Milliwatts,
}

impl Record {
    pub(crate) fn gpu_record(&self, uuid: &str) -> GpuRecord {
        self.gpu_records.get(uuid).copied().unwrap_or_default()
    }

    pub(crate) fn gpu_record_mut(&mut self, uuid: &str) -> &mut GpuRecord {
        self.gpu_records.entry(uuid.to_owned()).or_default()
    }

    pub(crate) fn site_limits(&self) -> BTreeMap<String, SiteLimit> {
        let gpus = self.gpu_records.iter();
        BTreeMap::from_iter(gpus.filter_map(|(uuid, gpu)| Some((uuid.clone(), gpu.site_limit?))))
    }

    pub(crate) fn unread_since_boot(&self) -> BTreeSet<String> {
        let gpus = self.gpu_records.iter();
        let unread = gpus.filter(|(_, gpu)| gpu.is_unread_since_boot);
        unread.map(|(uuid, _)| uuid.clone()).collect()
    }

    /// The GPU's settings as gpupower left them, if it knows them.
    pub(crate) fn settings_left(&self, uuid: &str) -> Option<GpuSettings> {
        match self.state(uuid).and_then(|state| state.reading) {
            Some(reading) => Some(reading.settings),
            None => self.gpu_record(uuid).last_settings,
        }
    }

    /// Call it before the GPU's state loses its reading.
    pub(crate) fn note_unreadable(&mut self, uuid: &str) {
        self.gpu_record_mut(uuid).last_settings = self.settings_left(uuid);
    }

    /// `limit` is absent if the write's outcome is unknown.
    pub(crate) fn note_write(&mut self, uuid: &str, limit: Option<Milliwatts>) {
        let gpu = self.gpu_record_mut(uuid);
        gpu.last_settings = None;
        gpu.written_limit = limit;
    }

    /// Has every GPU read afresh.
    pub(crate) fn drop_readings(&mut self) {
        for at in 0..self.gpus.len() {
            self.note_unreadable(&self.gpus[at].uuid.clone());
            self.gpus[at].reading = None;
        }
    }

    /// gpupower has written to the GPU since this record was saved, so whatever it is at counts as gpupower's.
    pub(crate) fn note_unsaved_write(&mut self, uuid: &str) {
        self.note_write(uuid, None);
        let gpu = self.gpu_record_mut(uuid);
        gpu.is_unread_since_boot = false;
        if gpu.handed_over.is_some() {
            gpu.handed_over = Some(GpuSettings::default());
        }
    }

    /// A reset leaves a GPU as a reboot does. Without a reading, gpupower may have written to it since.
    fn note_reset(&mut self, uuid: &str) {
        if self.settings_left(uuid).is_some() {
            self.gpu_record_mut(uuid).is_unread_since_boot = true;
        }
    }

    /// A counter that has started again shows a reset.
    pub(crate) fn note_energy(&mut self, uuid: &str, energy_mj: Option<u64>) {
        let Some(energy_mj) = energy_mj else { return };
        let before = self.gpu_record_mut(uuid).energy_mj.replace(energy_mj);
        if Some(energy_mj) < before {
            self.note_reset(uuid);
        }
    }

    /// Only Prolog and the agent work out Slurm's order. Others keep it while the GPUs are the same.
    pub(crate) fn note_inventory(&mut self, seen: &Inventory) {
        let earlier = std::mem::replace(&mut self.inventory, seen.clone());
        if earlier.driver != seen.driver {
            for gpu in &earlier.gpus {
                self.note_reset(&gpu.uuid);
            }
        }
        if seen.slurm_order.is_empty() && (earlier.gpus == seen.gpus || !seen.unreadable.is_empty())
        {
            self.inventory.slurm_order = earlier.slurm_order;
        }
    }
}
