//! What tells gpupower's own writes, and resets, from another writer's.

use serde::{Deserialize, Serialize};

use super::Record;
use crate::gpu::{GpuSettings, Inventory};
use crate::units::Milliwatts;

/// What is remembered of a GPU beyond its last reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LastSeen {
    /// The settings from before the GPU became unreadable.
    pub(super) settings: Option<GpuSettings>,
    /// The limit that gpupower last wrote.
    pub(super) written: Option<Milliwatts>,
    pub(super) energy_mj: Option<u64>,
}

impl Record {
    fn last_seen_mut(&mut self, uuid: &str) -> &mut LastSeen {
        self.last_seen.entry(uuid.to_owned()).or_default()
    }

    /// The GPU's settings as gpupower left them, if it knows them.
    pub fn settings_left(&self, uuid: &str) -> Option<GpuSettings> {
        match self.state(uuid).and_then(|state| state.reading) {
            Some(reading) => Some(reading.settings),
            None => self.last_seen.get(uuid)?.settings,
        }
    }

    /// Call it before the GPU's state loses its reading.
    pub fn note_unreadable(&mut self, uuid: &str) {
        self.last_seen_mut(uuid).settings = self.settings_left(uuid);
    }

    /// `limit` is absent if the write's outcome is unknown.
    pub fn note_write(&mut self, uuid: &str, limit: Option<Milliwatts>) {
        let seen = self.last_seen_mut(uuid);
        (seen.settings, seen.written) = (None, limit);
    }

    /// Has every GPU read afresh.
    pub fn drop_readings(&mut self) {
        for at in 0..self.gpus.len() {
            self.note_unreadable(&self.gpus[at].uuid.clone());
            self.gpus[at].reading = None;
        }
    }

    /// gpupower has written to the GPU since this record was saved, so whatever it is at counts as gpupower's.
    pub fn note_unsaved_write(&mut self, uuid: &str) {
        self.note_write(uuid, None);
        self.unread_since_boot.remove(uuid);
    }

    /// A reset leaves a GPU as a reboot does. Without a reading, gpupower may have written to it since.
    fn note_reset(&mut self, uuid: &str) {
        if self.settings_left(uuid).is_some() {
            self.unread_since_boot.insert(uuid.to_owned());
        }
    }

    /// A counter that has started again shows a reset.
    pub fn note_energy(&mut self, uuid: &str, energy_mj: Option<u64>) {
        let Some(energy_mj) = energy_mj else { return };
        let before = self.last_seen_mut(uuid).energy_mj.replace(energy_mj);
        if Some(energy_mj) < before {
            self.note_reset(uuid);
        }
    }

    /// Only Prolog and the agent work out Slurm's order. Others keep it while the GPUs are the same.
    pub fn note_inventory(&mut self, seen: &Inventory) {
        let earlier = std::mem::replace(&mut self.inventory, seen.clone());
        if earlier.driver != seen.driver {
            earlier
                .gpus
                .iter()
                .for_each(|gpu| self.note_reset(&gpu.uuid));
        }
        if seen.slurm_order.is_empty() && (earlier.gpus == seen.gpus || !seen.unreadable.is_empty())
        {
            self.inventory.slurm_order = earlier.slurm_order;
        }
    }
}
