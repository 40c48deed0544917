//! One GPU: its settings, and the draw and counters that follow from them.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::events::{Cause, Event, now_us};
use crate::model::{Board, Model, profile_ids};

/// A new GPU has been running for a while, so that a reset of its counter shows.
const FIRST_ENERGY_NJ: u64 = 5_000_000 * 1_000_000_000;

#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub model: Model,
    pub uuid: String,
    pub minor: u32,
    /// MIG mode is on if there are any.
    pub slices: Vec<Slice>,
}

#[derive(Serialize, Deserialize)]
pub struct Slice {
    pub uuid: String,
    pub profile: String,
    pub gpu_instance: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Gpu {
    pub identity: Identity,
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
        let mut gpu = Self {
            identity,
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
