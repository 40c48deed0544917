//! A node's side of the work: which holds are open, and what each GPU should be set to.

mod allocations;
mod audit;
mod last_seen;
mod meters;
mod site_limit;
mod steps;
mod target_settings;
#[cfg(test)]
mod tests;
mod views;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::allocation::{EndedBy, NodeAllocation};
use crate::clock::NodeTime;
use crate::gpu::mig::MigInventory;
use crate::gpu::{Gpu, GpuSettings, Inventory, Reading};
use crate::protocol::sync::{DesiredState, GpuState, Mode};
use crate::units::{Milliwatts, Timestamp, Watts};

pub use last_seen::LastSeen;
pub use meters::ThrottleCounter;
pub use site_limit::{ProfileLimit, SiteLimit};
pub use target_settings::{Contact, TargetSettings};

/// All that a node remembers between hooks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub boot_id: String,
    /// By UUID: the settings from before gpupower's first write, kept until a restore is verified.
    pub found: BTreeMap<String, GpuSettings>,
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
    pub desired: DesiredState,
    /// The open allocations, and ended ones on their way to the outbox.
    #[serde(rename = "holds")]
    pub allocations: Vec<NodeAllocation>,
    /// The GPUs as last seen.
    pub inventory: Inventory,
    pub gpus: Vec<GpuState>,
    /// When a hook without a server last checked the allocations against Slurm.
    pub checked_with_slurm: Timestamp,
    /// What the agent knows beyond `inventory`. It is kept only where there is no server to tell.
    #[serde(rename = "survey", skip_serializing_if = "Option::is_none")]
    pub mig_inventory: Option<MigInventory>,
}

impl Record {
    pub fn open_allocations(&self) -> impl Iterator<Item = &NodeAllocation> {
        self.allocations
            .iter()
            .filter(|allocation| allocation.is_open())
    }

    /// No job outlives a reboot, and no setting does.
    pub fn note_boot(&mut self, now: &NodeTime) {
        if self.boot_id != now.uptime.boot_id {
            self.end_allocations(EndedBy::Reboot, now, |_| true);
            self.boot_id.clone_from(&now.uptime.boot_id);
            let seen = self.gpus.iter().map(|gpu| &gpu.uuid);
            self.unread_since_boot = seen.chain(self.found.keys()).cloned().collect();
            self.throttle_counters.clear();
            self.last_seen
                .values_mut()
                .for_each(|seen| seen.energy_mj = None);
        }
    }

    /// Stores a desired state, unless a newer one is there. Returns whether it was stored.
    pub fn accept(&mut self, desired: DesiredState, now: &NodeTime) -> bool {
        let is_current = desired.generation >= self.desired.generation;
        if is_current {
            self.end_allocations(EndedBy::Slurm, now, |allocation| {
                desired.released.contains(&allocation.id)
            });
            for allocation in &mut self.allocations {
                if let Some((_, job_policy)) = desired
                    .job_policies
                    .iter()
                    .find(|(id, _)| *id == allocation.id)
                {
                    allocation.job_policy.clone_from(job_policy);
                } else if allocation.is_open() {
                    allocation.job_policy = Default::default();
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

    /// Lets the allocations that the server has answered about, or cannot be asked about, have their settings.
    pub fn stop_awaiting(&mut self, chosen: impl Fn(&NodeAllocation) -> bool) {
        self.allocations
            .iter_mut()
            .filter(|allocation| chosen(allocation))
            .for_each(|allocation| allocation.awaits_job_policy = false);
    }

    /// Marks the waiting holds as unchecked, since the server that knows the pools is out of reach.
    pub fn go_on_without_job_policy(&mut self) {
        for allocation in self
            .allocations
            .iter_mut()
            .filter(|allocation| allocation.awaits_job_policy && allocation.job.pool.is_some())
        {
            allocation.add_notice(
                "gpupowerd is unreachable, so the pool's settings apply only once it is back"
                    .to_owned(),
            );
        }
        self.stop_awaiting(|_| true);
    }

    /// Whether a GPU must be left alone until the server has answered about a new allocation on it.
    pub fn awaits_job_policy(&self, uuid: &str) -> bool {
        self.open_allocations()
            .any(|allocation| allocation.awaits_job_policy && allocation.gpu(uuid).is_some())
    }

    /// Drops the periods that the server has stored from `sent`, except each GPU's current one.
    pub fn forget_stored_periods(&mut self, sent: &[NodeAllocation]) {
        for allocation in &mut self.allocations {
            let Some(sent) = sent.iter().find(|sent| sent.id == allocation.id) else {
                continue;
            };
            for gpu in &mut allocation.gpus {
                if let Some(stored) = sent.gpu(&gpu.uuid).and_then(|gpu| gpu.latest()) {
                    gpu.timeline.retain(|period| period.from >= stored.from);
                }
            }
        }
    }

    /// Adds the parts that a GPU shows only now, as after a driver upgrade. gpupower cannot have changed them yet.
    pub fn complete_found(&mut self, uuid: &str, seen: GpuSettings) {
        if let Some(found) = self.found.get_mut(uuid) {
            *found = GpuSettings {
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
        let max_pending_limit = reading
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
            max_pending_limit,
            energy_mj: None,
            utilization_pct: self.state(uuid).and_then(|state| state.utilization_pct),
            fault,
        }
    }
}
