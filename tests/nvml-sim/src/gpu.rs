//! One GPU: its settings, and the draw and counters that follow from them.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::events::{Cause, Event, now_us};
use crate::mig::{Mig, Slice};
use crate::model::{Board, Model, profile_ids};

/// A new GPU has been running for a while, so that a reset of its counter shows.
const FIRST_ENERGY_NJ: u64 = 5_000_000 * 1_000_000_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub model: Model,
    pub uuid: String,
    pub minor: u32,
    /// The MIG devices. A GPU that is installed with any is in MIG mode.
    pub slices: Vec<Slice>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Gpu {
    pub identity: Identity,
    pub mig: Mig,
    /// Programs that compute on it.
    pub processes: u32,
    limit_mw: u32,
    out_of_band_limit_mw: Option<u32>,
    requested_profiles: u32,
    persistence: bool,
    /// What the work on the GPU would draw with no limit.
    demand_mw: u32,
    /// The counters as they stood at `counted_us`. The draw has been constant since.
    energy_nj: u64,
    throttled_us: u64,
    counted_us: u64,
    /// Stored with the change itself, so that a kill cannot part a change from its log line.
    pub unlogged: Vec<Event>,
}

impl Gpu {
    pub fn install(identity: Identity) -> Self {
        let max_mw = identity.model.board().max_mw;
        let is_on = !identity.slices.is_empty();
        let mut gpu = Self {
            identity,
            mig: Mig {
                is_on,
                will_be_on: is_on,
                ..Mig::default()
            },
            processes: 0,
            limit_mw: max_mw,
            out_of_band_limit_mw: None,
            requested_profiles: 0,
            persistence: false,
            demand_mw: max_mw,
            energy_nj: FIRST_ENERGY_NJ,
            throttled_us: 0,
            counted_us: now_us(),
            unlogged: Vec::new(),
        };
        gpu.record(Cause::Install, "limit_w", Value::Null, watts(max_mw));
        gpu
    }

    pub fn remove(&mut self) {
        self.record(Cause::Install, "limit_w", watts(self.limit_mw), Value::Null);
    }

    pub fn board(&self) -> &'static Board {
        self.identity.model.board()
    }

    pub fn limit_mw(&self) -> u32 {
        self.limit_mw
    }

    pub fn enforced_limit_mw(&self) -> u32 {
        self.limit_mw
            .min(self.out_of_band_limit_mw.unwrap_or(u32::MAX))
    }

    pub fn requested_profiles(&self) -> u32 {
        self.requested_profiles
    }

    pub fn enforced_profiles(&self) -> u32 {
        self.board().arbitrate(self.requested_profiles)
    }

    pub fn persistence(&self) -> bool {
        self.persistence
    }

    pub fn draw_mw(&self) -> u32 {
        self.demand_mw
            .min(self.enforced_limit_mw())
            .max(self.board().idle_mw)
    }

    pub fn is_busy(&self) -> bool {
        self.demand_mw > self.board().idle_mw
    }

    pub fn is_throttled(&self) -> bool {
        self.demand_mw > self.enforced_limit_mw()
    }

    pub fn energy_mj(&self) -> u64 {
        self.counters_at(now_us()).0 / 1_000_000
    }

    pub fn throttled_ns(&self) -> u64 {
        self.counters_at(now_us()).1 * 1000
    }

    pub fn set_limit(&mut self, limit_mw: u32, cause: Cause) {
        self.count();
        self.record(cause, "limit_w", watts(self.limit_mw), watts(limit_mw));
        self.limit_mw = limit_mw;
    }

    pub fn set_profiles(&mut self, mask: u32, cause: Cause) {
        let old = profile_ids(self.requested_profiles);
        self.record(cause, "profiles", json!(old), json!(profile_ids(mask)));
        self.requested_profiles = mask;
    }

    pub fn set_persistence(&mut self, on: bool, cause: Cause) {
        self.record(cause, "persistence", json!(self.persistence), json!(on));
        self.persistence = on;
    }

    pub fn set_out_of_band_limit(&mut self, limit_mw: Option<u32>) {
        self.count();
        self.out_of_band_limit_mw = limit_mw;
    }

    pub fn set_demand(&mut self, demand_mw: u32) {
        self.count();
        self.demand_mw = demand_mw;
    }

    pub fn reset_counters(&mut self) {
        (self.energy_nj, self.throttled_us, self.counted_us) = (0, 0, now_us());
    }

    pub fn lose_settings(&mut self, cause: Cause) {
        if self.limit_mw != self.board().max_mw {
            self.set_limit(self.board().max_mw, cause);
        }
        if self.requested_profiles != 0 {
            self.set_profiles(0, cause);
        }
        if self.persistence {
            self.set_persistence(false, cause);
        }
    }

    /// The GPU instances, with a compute instance or without.
    pub fn instances(&self) -> impl Iterator<Item = &Slice> + Clone {
        self.identity.slices.iter().chain(&self.mig.empty)
    }

    pub fn has_compute_instance(&self, id: u32) -> bool {
        self.identity
            .slices
            .iter()
            .any(|slice| slice.gpu_instance == id)
    }

    pub fn add_instance(&mut self, profile: &str, id: u32) {
        // Like the driver's, the UUID follows from the GPU and the place on it.
        let tail = self.identity.uuid.get(8..).unwrap_or_default();
        let uuid = format!("MIG-{id:02x}{:02x}{tail}", profile.as_bytes()[0]);
        self.change_mig(Cause::Nvml, |gpu| {
            gpu.mig.empty.push(Slice {
                uuid,
                profile: profile.to_owned(),
                gpu_instance: id,
            })
        });
    }

    pub fn remove_instance(&mut self, id: u32) {
        self.change_mig(Cause::Nvml, |gpu| {
            gpu.mig.empty.retain(|slice| slice.gpu_instance != id)
        });
    }

    pub fn set_compute_instance(&mut self, id: u32, exists: bool) {
        self.change_mig(Cause::Nvml, |gpu| {
            let (full, empty) = (&mut gpu.identity.slices, &mut gpu.mig.empty);
            let (from, to) = if exists { (empty, full) } else { (full, empty) };
            to.extend(from.extract_if(.., |slice| slice.gpu_instance == id));
            to.sort_by_key(|slice| slice.gpu_instance);
        });
    }

    pub fn set_mig_mode(&mut self, on: bool, at_once: bool) {
        self.change_mig(Cause::Nvml, |gpu| {
            gpu.mig.will_be_on = on;
            if at_once {
                gpu.mig.is_on = on;
            }
        });
    }

    /// A reset or a reboot destroys every instance, and brings in a pending mode.
    pub fn reset_mig(&mut self, cause: Cause) {
        let is_stored = self
            .board()
            .mig
            .as_ref()
            .is_some_and(|sizes| sizes.mode_outlasts_reboot);
        let keeps_mode = is_stored || self.mig.needs_reset || !matches!(cause, Cause::Reboot);
        self.change_mig(cause, |gpu| {
            let is_on = gpu.mig.will_be_on && keeps_mode;
            gpu.mig = Mig {
                is_on,
                will_be_on: is_on,
                needs_reset: gpu.mig.needs_reset,
                empty: Vec::new(),
            };
            gpu.identity.slices.clear();
        });
        self.processes = 0;
    }

    fn change_mig(&mut self, cause: Cause, change: impl FnOnce(&mut Gpu)) {
        let outline = |gpu: &Gpu| {
            json!([
                gpu.mig.is_on,
                gpu.mig.will_be_on,
                gpu.instances().count(),
                gpu.identity.slices.len()
            ])
        };
        let old = outline(self);
        change(self);
        let new = outline(self);
        if old != new {
            self.record(cause, "mig", old, new);
        }
    }

    fn counters_at(&self, time_us: u64) -> (u64, u64) {
        let elapsed_us = time_us.saturating_sub(self.counted_us);
        (
            self.energy_nj + u64::from(self.draw_mw()) * elapsed_us,
            self.throttled_us + u64::from(self.is_throttled()) * elapsed_us,
        )
    }

    /// Brings the counters up to now. It comes before anything that changes the draw.
    fn count(&mut self) {
        let now = now_us();
        (self.energy_nj, self.throttled_us) = self.counters_at(now);
        self.counted_us = now;
    }

    fn record(&mut self, cause: Cause, what: &str, old: Value, new: Value) {
        self.unlogged
            .push(Event::new(cause, what, &self.identity.uuid, old, new));
    }
}

pub fn watts(milliwatts: u32) -> Value {
    json!(f64::from(milliwatts) / 1000.0)
}
