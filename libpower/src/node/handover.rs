//! A node's side of a maintenance. Each GPU is put back as it was found, once, and is then the engineer's.
//!
//! Its site limit is kept meanwhile. Of all that the engineer sets, only what is left at the end counts.

use std::collections::BTreeMap;

use super::Record;
use super::gpu_record::SiteLimit;
use crate::gpu::{Gpu, GpuSettings};

impl Record {
    pub(crate) fn is_handed_over(&self, uuid: &str) -> bool {
        self.gpu_record(uuid).handed_over.is_some()
    }

    /// Whether the GPU has yet to be put back for the engineer.
    pub(crate) fn awaits_handover(&self, uuid: &str) -> bool {
        self.desired.in_maintenance && !self.is_handed_over(uuid)
    }

    /// By UUID, what the engineer's GPUs were at when they were handed over.
    pub(crate) fn handed_over(&self) -> BTreeMap<String, GpuSettings> {
        let gpus = self.gpu_records.iter();
        BTreeMap::from_iter(gpus.filter_map(|(uuid, gpu)| Some((uuid.clone(), gpu.handed_over?))))
    }

    /// A GPU that could not be put back is handed over too, since it may be the one that needs the engineer.
    pub(crate) fn hand_over(&mut self, uuid: &str, read_back: Option<GpuSettings>) {
        if let Some(settings) = read_back {
            self.found.entry(uuid.to_owned()).or_insert(settings);
        }
        let settings = read_back.or(self.settings_left(uuid));
        self.gpu_record_mut(uuid).handed_over = Some(settings.unwrap_or_default());
    }

    /// Nobody knows what the engineer's GPUs are at, unless this process has just read them.
    pub(crate) fn drop_handed_over_readings(&mut self, is_read: impl Fn(&str) -> bool) {
        for state in &mut self.gpus {
            if state.is_handed_over && !is_read(&state.uuid) {
                state.reading = None;
                state.utilization_pct = None;
            }
        }
    }

    /// Takes a GPU back with the settings that the engineer has `left`. A lower limit becomes its site limit, and
    /// the result is then a line for the log. A higher one may come from a burn-in or a reset, so it lifts nothing.
    pub(crate) fn take_back(&mut self, gpu: &Gpu, left: GpuSettings) -> Option<String> {
        let uuid = &gpu.uuid;
        let record = self.gpu_record_mut(uuid);
        let handed = record.handed_over.take()?;
        record.is_unread_since_boot = false;
        self.note_write(uuid, None);

        let found = self.found.get_mut(uuid)?;
        if has_changed(handed.profiles, left.profiles) {
            found.profiles = left.profiles;
        }
        if has_changed(handed.persistence, left.persistence) {
            found.persistence = left.persistence;
        }
        let limit = left.limit?;
        if !has_changed(handed.limit, left.limit)
            || limit >= self.settings_to_restore(uuid)?.limit?
        {
            return None;
        }
        self.gpu_record_mut(uuid).site_limit = Some(SiteLimit {
            limit,
            outranked_cap: self.desired.preset_of(gpu.index).cap,
        });
        let limit = limit.round_up();
        Some(format!(
            "the maintenance has left it at {limit}, which is now its site limit"
        ))
    }
}

/// Where either is unknown, the setting may be gpupower's own.
fn has_changed<T: PartialEq>(before: Option<T>, after: Option<T>) -> bool {
    before.is_some() && after.is_some() && before != after
}
