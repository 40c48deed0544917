//! A node's side of the work: which holds are open, and what each GPU should be set to.

mod audit;
mod goal;
mod holds;
mod last_seen;
mod meters;
mod site_limit;
mod steps;
#[cfg(test)]
mod tests;
mod views;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::clock::NodeTime;
use crate::gpu::mig::Survey;
use crate::gpu::{Gpu, Inventory, Reading, Settings};
use crate::hold::{EndedBy, Hold};
use crate::protocol::sync::{Desired, GpuState, Mode};
use crate::units::{Milliwatts, Timestamp, Watts};

pub use goal::{Contact, Goal};
pub use last_seen::LastSeen;
pub use meters::ThrottleCounter;
pub use site_limit::{ProfileLimit, SiteLimit};

/// All that a node remembers between hooks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub boot_id: String,
    /// By UUID: the settings from before gpupower's first write, kept until a restore is verified.
    pub found: BTreeMap<String, Settings>,
    /// By UUID: the site limits that another writer has changed since `found`.
    #[serde(default)]
    pub site_limits: BTreeMap<String, SiteLimit>,
    #[serde(default)]
    pub profile_limits: BTreeMap<String, ProfileLimit>,
    /// The UUIDs of the GPUs whose entries in `found` and `gpus` are from before a reboot or a reset.
    #[serde(default)]
    pub unread_since_boot: BTreeSet<String>,
    #[serde(default)]
    pub last_seen: BTreeMap<String, LastSeen>,
    /// No record came before this one, and the server has yet to answer a report of the GPUs.
    #[serde(default)]
    pub is_new: bool,
    #[serde(default)]
    pub throttle_counters: BTreeMap<String, ThrottleCounter>,
    pub desired: Desired,
    /// The open holds, and ended ones on their way to the outbox.
    pub holds: Vec<Hold>,
    /// The GPUs as last seen.
    pub inventory: Inventory,
    pub gpus: Vec<GpuState>,
    /// When a hook without a server last checked the holds against Slurm.
    pub checked_with_slurm: Timestamp,
    /// What the agent knows beyond `inventory`. It is kept only where there is no server to tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub survey: Option<Survey>,
}

impl Record {
    pub fn open_holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.iter().filter(|hold| hold.is_open())
    }

    /// No job outlives a reboot, and no setting does.
    pub fn note_boot(&mut self, now: &NodeTime) {
        if self.boot_id != now.stamp.boot_id {
            self.end_holds(EndedBy::Reboot, now, |_| true);
            self.boot_id.clone_from(&now.stamp.boot_id);
            let seen = self.gpus.iter().map(|gpu| &gpu.uuid);
            self.unread_since_boot = seen.chain(self.found.keys()).cloned().collect();
            self.throttle_counters.clear();
            self.last_seen
                .values_mut()
                .for_each(|seen| seen.energy_mj = None);
        }
    }

    /// Stores a desired state, unless a newer one is there. Returns whether it was stored.
    pub fn accept(&mut self, desired: Desired, now: &NodeTime) -> bool {
        let is_current = desired.generation >= self.desired.generation;
        if is_current {
            self.end_holds(EndedBy::Slurm, now, |hold| {
                desired.released.contains(&hold.id)
            });
            for hold in &mut self.holds {
                if let Some((_, ruling)) = desired.rulings.iter().find(|(id, _)| *id == hold.id) {
                    hold.ruling.clone_from(ruling);
                } else if hold.is_open() {
                    hold.ruling = Default::default();
                }
            }
            if self.is_new {
                self.recover_found(&desired);
                self.is_new = self.gpus.iter().all(|gpu| gpu.reading.is_none());
            }
            self.desired = desired;
            self.follow_presets();
        }
        is_current
    }

    /// Lets the holds that the server has answered about, or cannot be asked about, have their settings.
    pub fn stop_awaiting(&mut self, chosen: impl Fn(&Hold) -> bool) {
        self.holds
            .iter_mut()
            .filter(|hold| chosen(hold))
            .for_each(|hold| hold.awaits_ruling = false);
    }

    /// Marks the waiting holds as unchecked, since the server that knows the pools is out of reach.
    pub fn go_on_without_ruling(&mut self) {
        for hold in self
            .holds
            .iter_mut()
            .filter(|hold| hold.awaits_ruling && hold.job.pool.is_some())
        {
            hold.add_notice(
                "gpupowerd is unreachable, so the pool's settings apply only once it is back"
                    .to_owned(),
            );
        }
        self.stop_awaiting(|_| true);
    }

    /// Whether a GPU must be left alone until the server has answered about a new hold on it.
    pub fn awaits_ruling(&self, uuid: &str) -> bool {
        self.open_holds()
            .any(|hold| hold.awaits_ruling && hold.gpu(uuid).is_some())
    }

    /// Drops the periods that the server has stored from `sent`, except each GPU's current one.
    pub fn forget_stored_periods(&mut self, sent: &[Hold]) {
        for hold in &mut self.holds {
            let Some(sent) = sent.iter().find(|sent| sent.id == hold.id) else {
                continue;
            };
            for gpu in &mut hold.gpus {
                if let Some(stored) = sent.gpu(&gpu.uuid).and_then(|gpu| gpu.latest()) {
                    gpu.timeline.retain(|period| period.from >= stored.from);
                }
            }
        }
    }

    /// Adds the parts that a GPU shows only now, as after a driver upgrade. gpupower cannot have changed them yet.
    pub fn complete_found(&mut self, uuid: &str, seen: Settings) {
        if let Some(found) = self.found.get_mut(uuid) {
            *found = Settings {
                limit: found.limit.or(seen.limit),
                profiles: found.profiles.or(seen.profiles),
                persistence: found.persistence.or(seen.persistence),
            };
        }
    }

    pub fn state(&self, uuid: &str) -> Option<&GpuState> {
        self.gpus.iter().find(|state| state.uuid == uuid)
    }

    /// The GPU as gpupower last saw it, unless that was in an earlier boot or in trouble.
    pub fn last_reading(&self, uuid: &str) -> Option<Reading> {
        let state = self.state(uuid)?;
        if state.fault.is_some() || self.unread_since_boot.contains(uuid) {
            return None;
        }
        state.reading
    }

    /// Replaces the states of these GPUs, and drops those of GPUs that are gone.
    pub fn update_states(&mut self, mut states: Vec<GpuState>) {
        states.append(&mut self.gpus);
        let newest = |gpu: &Gpu| states.iter().find(|state| state.uuid == gpu.uuid).cloned();
        self.gpus = self.inventory.gpus.iter().filter_map(newest).collect();
    }

    /// One GPU's entry in a report.
    pub fn gpu_state(
        &self,
        uuid: &str,
        reading: Option<Reading>,
        fault: Option<String>,
    ) -> GpuState {
        let found = self.settings_to_restore(uuid).unwrap_or_default();
        let found_limit = found.limit.map(Milliwatts::round_up);
        let profiles = reading.and_then(|reading| reading.settings.profiles);
        let lowered_to = [self.hand_limit(uuid), self.profile_limit(uuid, profiles)];
        let next_write = match self.desired.mode {
            Mode::Enforce if self.desired.budgeted => {
                self.desired.grant(uuid).map(|grant| grant.limit)
            }
            Mode::Enforce => found_limit.max(self.desired.grant(uuid).map(|grant| grant.limit)),
            Mode::Restore => found_limit,
            Mode::Observe | Mode::Pause => None,
        };
        let reach = reading
            .and_then(|reading| reading.configured_watts())
            .max(next_write)
            .unwrap_or(Watts(0));
        GpuState {
            uuid: uuid.to_owned(),
            reading,
            found_limit,
            found_profiles: found.profiles.filter(|profiles| !profiles.is_empty()),
            lowered_to: lowered_to
                .into_iter()
                .flatten()
                .min()
                .map(Milliwatts::round_up),
            has_old_draw: false,
            reach,
            energy_mj: None,
            utilization_pct: self.state(uuid).and_then(|state| state.utilization_pct),
            fault,
        }
    }
}
