//! One GPU: its settings, and the draw and counters that follow from them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::events::{Cause, Event};
use crate::mig::{Mig, Slice};
use crate::model::{Board, Model, profile_ids};
use crate::module::Module;
use crate::sensor::{Counter, Sensor, clock_us};
use crate::work::{self, IDLE_MHZ, Pace, Work};

/// Shares are in thousandths.
const WHOLE: u32 = 1000;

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
    pub out_of_band_limit_mw: Option<u32>,
    requested_profiles: u32,
    persistence: bool,
    /// What the work on the GPU would draw with no limit, while it is busy.
    pub demand_mw: u32,
    pub work: Work,
    pub pace: Pace,
    /// Seconds of work at full speed, in thousandths of a microsecond.
    done: Counter,
    ceiling_mhz: Option<u32>,
    /// The share of its cap that it draws while it is capped.
    pub cap_fill: u32,
    /// Its draw is read at an instant, even on a model that gives the mean of the last second.
    pub instant_draw: bool,
    /// The share of the time without a cap that the driver counts as throttled.
    pub false_throttle: u32,
    /// Where a firmware profile moves the limit.
    pub profile_limit_mw: Option<u32>,
    pub sensor: Sensor,
    /// Whether any limit holds it back, its module's included.
    is_capped: bool,
    /// The time for which its own enforced limit has held it back.
    held_back_ns: Counter,
    /// The driver's figure.
    violation_ns: Counter,
    pub module_members: Option<Range<usize>>,
    /// It has a file of its own, since GPUs share it.
    #[serde(skip)]
    pub module: Option<Module>,
    /// Stored with the change itself, so that a kill cannot part a change from its log line.
    pub unlogged: Vec<Event>,
}

impl Gpu {
    pub fn install(identity: Identity, module_members: Option<Range<usize>>) -> Self {
        let board = identity.model.board();
        let is_on = !identity.slices.is_empty();
        let mut gpu = Self {
            identity,
            mig: Mig {
                is_on,
                will_be_on: is_on,
                ..Mig::default()
            },
            processes: 0,
            limit_mw: board.default_mw,
            out_of_band_limit_mw: None,
            requested_profiles: 0,
            persistence: false,
            demand_mw: board.max_mw,
            work: Work::default(),
            pace: Pace::default(),
            done: Counter::default(),
            ceiling_mhz: None,
            cap_fill: 970,
            instant_draw: false,
            false_throttle: 600,
            profile_limit_mw: None,
            sensor: Sensor::new(),
            is_capped: false,
            held_back_ns: Counter::default(),
            violation_ns: Counter::default(),
            module_members,
            module: board.module.as_ref().map(Module::new),
            unlogged: Vec::new(),
        };
        gpu.record(
            Cause::Install,
            "limit_w",
            Value::Null,
            watts(board.default_mw),
        );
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

    /// What it would take of its module's limit.
    pub fn wanted_mw(&self) -> u32 {
        self.demand_under_ceiling_mw()
            .min(self.enforced_limit_mw())
            .max(self.board().idle_mw)
    }

    pub fn top_mhz(&self) -> u32 {
        self.identity.model.top_mhz()
    }

    pub fn ceiling_mhz(&self) -> Option<u32> {
        self.ceiling_mhz
    }

    fn highest_mhz(&self) -> u32 {
        self.ceiling_mhz.unwrap_or(u32::MAX).min(self.top_mhz())
    }

    fn demand_under_ceiling_mw(&self) -> u32 {
        let idle_mw = self.board().idle_mw;
        let share = work::draw_share(f64::from(self.highest_mhz()) / f64::from(self.top_mhz()));
        idle_mw + (f64::from(self.demand_mw.saturating_sub(idle_mw)) * share) as u32
    }

    pub fn work_done_s(&self, now_us: u64) -> f64 {
        self.done.at(now_us) as f64 / 1e9
    }

    pub fn set_ceiling(&mut self, ceiling_mhz: Option<u32>, cause: Cause) {
        self.record(
            cause,
            "ceiling_mhz",
            json!(self.ceiling_mhz),
            json!(ceiling_mhz),
        );
        self.ceiling_mhz = ceiling_mhz;
    }

    pub fn is_busy(&self) -> bool {
        self.demand_mw > self.board().idle_mw
    }

    pub fn is_capped(&self) -> bool {
        self.is_capped
    }

    /// What the driver's counter shows, which on Grace is the whole module's energy.
    pub fn energy_mj(&self, now_us: u64) -> u64 {
        match &self.module {
            Some(module) => module.sensor.energy_mj(now_us),
            None => self.sensor.energy_mj(now_us),
        }
    }

    pub fn held_back_ns(&self, now_us: u64) -> u64 {
        self.held_back_ns.at(now_us)
    }

    pub fn violation_ns(&self) -> u64 {
        self.violation_ns.at(clock_us())
    }

    /// Makes the draw and the counters follow the settings. `share_mw` is what its module leaves it.
    pub fn settle(&mut self, share_mw: u32, now_us: u64) {
        let cap_mw = self.enforced_limit_mw().min(share_mw);
        let idle_mw = self.board().idle_mw;
        let (mut draw_mw, mut violation) = (self.demand_under_ceiling_mw(), self.false_throttle);
        let mut clock_mhz = self.highest_mhz();
        self.is_capped = self.is_busy() && draw_mw > cap_mw;
        if self.is_capped {
            draw_mw = (u64::from(cap_mw) * u64::from(self.cap_fill) / u64::from(WHOLE)) as u32;
            violation = WHOLE;
            let share =
                f64::from(cap_mw.saturating_sub(idle_mw)) / f64::from(self.demand_mw - idle_mw);
            clock_mhz = clock_mhz.min(work::clock_within(share, self.top_mhz()));
        }
        self.pace = self.work.pace(clock_mhz, self.top_mhz());
        if !self.is_busy() {
            self.pace = Pace {
                clock_mhz: IDLE_MHZ,
                ..Pace::default()
            };
        }
        let is_held_back = self.is_capped && cap_mw == self.enforced_limit_mw();
        let above_idle_mw = f64::from(draw_mw.saturating_sub(idle_mw)) * self.pace.busy;
        self.sensor
            .set_draw(idle_mw + above_idle_mw.round() as u32, now_us);
        self.done
            .set_rate((self.pace.speed * f64::from(WHOLE)).round() as u32, now_us);
        self.violation_ns.set_rate(violation, now_us);
        self.held_back_ns
            .set_rate(WHOLE * u32::from(is_held_back), now_us);
    }

    pub fn set_limit(&mut self, limit_mw: u32, cause: Cause) {
        self.record(cause, "limit_w", watts(self.limit_mw), watts(limit_mw));
        self.limit_mw = limit_mw;
    }

    pub fn request_profiles(&mut self, mask: u32, cause: Cause) {
        if mask == 0 {
            return self.clear_profiles(u32::MAX, cause);
        }
        self.set_profiles(mask, cause);
        if let Some(limit_mw) = self.profile_limit_mw {
            self.move_limit(limit_mw, Cause::Firmware);
        }
    }

    pub fn clear_profiles(&mut self, mask: u32, cause: Cause) {
        let had_any = self.requested_profiles != 0;
        self.set_profiles(self.requested_profiles & !mask, cause);
        if had_any && self.requested_profiles == 0 && self.profile_limit_mw.is_some() {
            self.move_limit(self.board().default_mw, Cause::Firmware);
        }
    }

    fn move_limit(&mut self, limit_mw: u32, cause: Cause) {
        if self.limit_mw != limit_mw {
            self.set_limit(limit_mw, cause);
        }
    }

    fn set_profiles(&mut self, mask: u32, cause: Cause) {
        let old = profile_ids(self.requested_profiles);
        self.record(cause, "profiles", json!(old), json!(profile_ids(mask)));
        self.requested_profiles = mask;
    }

    pub fn set_persistence(&mut self, on: bool, cause: Cause) {
        self.record(cause, "persistence", json!(self.persistence), json!(on));
        self.persistence = on;
    }

    pub fn reset_counters(&mut self) {
        self.sensor.reset_energy();
        // They stand still until the next settling gives them their new rates.
        self.held_back_ns = Counter::default();
        self.violation_ns = Counter::default();
        if let Some(module) = &mut self.module {
            module.sensor.reset_energy();
        }
    }

    pub fn reset(&mut self, cause: Cause) {
        self.lose_settings(cause);
        self.reset_mig(cause);
        self.reset_counters();
    }

    pub fn lose_settings(&mut self, cause: Cause) {
        self.move_limit(self.board().default_mw, cause);
        if self.requested_profiles != 0 {
            self.set_profiles(0, cause);
        }
        if self.ceiling_mhz.is_some() {
            self.set_ceiling(None, cause);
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
                compute_kind: None,
            })
        });
    }

    pub fn remove_instance(&mut self, id: u32) {
        self.change_mig(Cause::Nvml, |gpu| {
            gpu.mig.empty.retain(|slice| slice.gpu_instance != id)
        });
    }

    /// Makes a compute instance of a kind, or without one destroys it.
    pub fn set_compute_instance(&mut self, id: u32, kind: Option<u32>) {
        self.change_mig(Cause::Nvml, |gpu| {
            let (full, empty) = (&mut gpu.identity.slices, &mut gpu.mig.empty);
            let (from, to) = if kind.is_some() {
                (empty, full)
            } else {
                (full, empty)
            };
            for slice in from.extract_if(.., |slice| slice.gpu_instance == id) {
                to.push(Slice {
                    compute_kind: kind,
                    ..slice
                });
            }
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
    fn reset_mig(&mut self, cause: Cause) {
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

    fn record(&mut self, cause: Cause, what: &str, old: Value, new: Value) {
        self.unlogged
            .push(Event::new(cause, what, &self.identity.uuid, old, new));
    }
}

pub fn watts(milliwatts: u32) -> Value {
    json!(f64::from(milliwatts) / 1000.0)
}
