//! A node's side of the work: which allocations are open, and what each GPU should be set to.

mod allocations;
mod audit;
mod clocks;
mod counters;
mod gpu_record;
mod handover;
mod offline;
mod site_limit;
mod steps;
mod target_settings;
#[cfg(test)]
mod tests;
mod throttle_counter;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::allocation::{AllocationId, EndedBy, LocalState, NodeAllocation, POOL_IS_OFFLINE};
use crate::clock::NodeTime;
use crate::gpu::mig::MigInventory;
use crate::gpu::{GpuSettings, Inventory, Reading};
use crate::protocol::gpus::{GpuView, Surroundings};
use crate::protocol::sync::{DesiredState, GpuState, Mode};
use crate::units::{JobId, Milliwatts, Timestamp, Watts};

pub use gpu_record::{GpuRecord, SiteLimit};
pub use target_settings::{GrantFreshness, TargetSettings};

/// All that a node remembers between hooks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub boot_id: String,
    /// By UUID: the settings from before gpupower's first write, kept until a restore is verified.
    pub found: BTreeMap<String, GpuSettings>,
    /// By UUID.
    #[serde(default)]
    pub gpu_records: BTreeMap<String, GpuRecord>,
    /// No record came before this one, and the server has yet to answer a report of the GPUs.
    #[serde(default)]
    pub is_new: bool,
    /// The server has not answered since the node booted. It gives away the watts of a node that is powered down.
    #[serde(default)]
    pub is_unanswered_since_boot: bool,

    pub desired: DesiredState,
    /// The open allocations, and ended ones on their way to the outbox.
    #[serde(rename = "holds")]
    pub allocations: Vec<NodeAllocation>,
    /// An allocation with no entry has the default state.
    #[serde(default)]
    pub local_states: BTreeMap<AllocationId, LocalState>,
    /// The GPUs as last seen.
    pub inventory: Inventory,
    pub gpus: Vec<GpuState>,
    /// When a hook without a server last checked the allocations against Slurm.
    pub checked_with_slurm: Timestamp,
    /// What the agent knows beyond `inventory`. It is kept only where there is no server to tell.
    #[serde(rename = "survey", skip_serializing_if = "Option::is_none")]
    pub mig_inventory: Option<MigInventory>,
    /// The jobs whose counters are to be read in this step.
    #[serde(skip)]
    pub totals_due: Vec<JobId>,
}

impl Record {
    pub fn open_allocations(&self) -> impl Iterator<Item = &NodeAllocation> {
        self.allocations.iter().filter(|it| it.is_open())
    }

    /// The open allocations on one GPU.
    pub(crate) fn open_on(&self, uuid: &str) -> impl Iterator<Item = &NodeAllocation> {
        self.open_allocations().filter(|open| open.has_gpu(uuid))
    }

    pub(crate) fn open_allocations_mut(&mut self) -> impl Iterator<Item = &mut NodeAllocation> {
        self.allocations.iter_mut().filter(|it| it.is_open())
    }

    /// No job outlives a reboot, and no setting does.
    pub fn note_boot(&mut self, now: &NodeTime) {
        if self.boot_id == now.uptime.boot_id {
            return;
        }
        self.end_allocations(EndedBy::Reboot, now, |_| true);
        self.boot_id.clone_from(&now.uptime.boot_id);
        self.is_unanswered_since_boot = true;
        self.drop_offline_limits();
        for gpu in self.gpu_records.values_mut() {
            gpu.is_unread_since_boot = false;
            gpu.energy_mj = None;
            gpu.throttle_counter = None;
            (gpu.ceiling, gpu.ceiling_written_ns, gpu.last_sample) = (None, 0, None);
        }
        let seen = self.gpus.iter().map(|gpu| &gpu.uuid);
        for uuid in Vec::from_iter(seen.chain(self.found.keys()).cloned()) {
            self.gpu_record_mut(&uuid).is_unread_since_boot = true;
        }
    }

    /// Stores a desired state, unless a newer one is there. Returns whether it was stored.
    pub fn accept(&mut self, mut desired: DesiredState, now: &NodeTime) -> bool {
        if desired.generation < self.desired.generation {
            return false;
        }
        self.end_allocations(EndedBy::Slurm, now, |it| desired.released.contains(&it.id));
        for allocation in &mut self.allocations {
            let mut policies = desired.job_policies.iter();
            if let Some((_, job_policy)) = policies.find(|(id, _)| *id == allocation.id) {
                allocation.job_policy.clone_from(job_policy);
            } else if allocation.is_open() {
                allocation.job_policy = Default::default();
            }
        }
        if self.is_new {
            self.recover_found(&desired);
            self.is_new = self.gpus.iter().all(|gpu| gpu.reading.is_none());
        }
        self.totals_due.append(&mut desired.wanted_totals);
        self.desired = desired;
        self.is_unanswered_since_boot = false;
        self.follow_presets();
        true
    }

    /// Lets the allocations that wait for the server have their settings, because it is unreachable.
    pub(crate) fn go_on_without_job_policy(&mut self) {
        for allocation in &mut self.allocations {
            if allocation.awaits_job_policy && allocation.job.pool.is_some() {
                allocation.add_notice(POOL_IS_OFFLINE.to_owned());
            }
            allocation.awaits_job_policy = false;
        }
    }

    /// Whether a GPU must be left alone until the server has answered about a new allocation on it.
    pub(crate) fn awaits_job_policy(&self, uuid: &str) -> bool {
        self.open_on(uuid).any(|open| open.awaits_job_policy)
    }

    /// The server has stored `sent` and answered about it. Of the periods in it, only each GPU's current one is kept.
    pub(crate) fn note_answered(&mut self, sent: &[NodeAllocation]) {
        for allocation in &mut self.allocations {
            let Some(sent) = sent.iter().find(|sent| sent.id == allocation.id) else {
                continue;
            };
            allocation.awaits_job_policy = false;
            allocation
                .step_uses
                .retain(|step| !step.is_over() || !sent.step_uses.contains(step));
            for gpu in &mut allocation.gpus {
                if let Some(stored) = sent.gpu(&gpu.uuid).and_then(|gpu| gpu.latest()) {
                    gpu.timeline.retain(|period| period.from >= stored.from);
                }
            }
        }
    }

    /// Adds the parts that a GPU shows only now, as after a driver upgrade. gpupower cannot have changed them yet.
    pub(crate) fn complete_found(&mut self, uuid: &str, seen: GpuSettings) {
        if let Some(found) = self.found.get_mut(uuid) {
            found.limit = found.limit.or(seen.limit);
            found.profiles = found.profiles.or(seen.profiles);
            found.persistence = found.persistence.or(seen.persistence);
        }
    }

    pub fn state(&self, uuid: &str) -> Option<&GpuState> {
        self.gpus.iter().find(|state| state.uuid == uuid)
    }

    /// The GPU as gpupower last saw it, unless that was in an earlier boot or in trouble.
    pub(crate) fn last_reading(&self, uuid: &str) -> Option<Reading> {
        let state = self.state(uuid)?;
        if state.fault.is_some() || self.gpu_record(uuid).is_unread_since_boot {
            return None;
        }
        state.reading
    }

    /// Replaces the states of these GPUs, and drops those of GPUs that are gone.
    pub(crate) fn update_states(&mut self, mut states: Vec<GpuState>) {
        states.append(&mut self.gpus);
        for gpu in &self.inventory.gpus {
            let newest = states.iter().find(|state| state.uuid == gpu.uuid);
            self.gpus.extend(newest.cloned());
        }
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
        let lowerings = [self.hand_limit(uuid), self.profile_limit(uuid, profiles)];
        let lowered_to = lowerings.into_iter().flatten().min();
        let granted = self.desired.grant(uuid).map(|grant| grant.limit);
        let offline_limit = self.gpu_record(uuid).offline_limit;
        let is_handed_over = self.is_handed_over(uuid);
        let next_write = match self.desired.mode {
            // An engineer may set any limit at any time.
            _ if is_handed_over || self.desired.in_maintenance => {
                let gpu = self.inventory.gpus.iter().find(|gpu| gpu.uuid == uuid);
                gpu.and_then(|gpu| gpu.range).map(|range| range.max)
            }
            Mode::Enforce if self.desired.budgeted => granted,
            Mode::Enforce => found_limit.max(granted),
            Mode::Restore => found_limit,
            Mode::Observe | Mode::Pause => None,
        };
        let configured = reading.and_then(|reading| reading.configured_watts());
        GpuState {
            uuid: uuid.to_owned(),
            reading,
            found_limit,
            found_profiles: found.profiles.filter(|profiles| !profiles.is_empty()),
            lowered_to: lowered_to.map(Milliwatts::round_up),
            has_old_draw: false,
            max_pending_limit: configured
                .max(next_write)
                .max(offline_limit)
                .unwrap_or(Watts(0)),
            offline_limit,
            is_handed_over,
            energy_mj: None,
            utilization_pct: self.state(uuid).and_then(|state| state.utilization_pct),
            signals: self
                .state(uuid)
                .map(|state| state.signals)
                .unwrap_or_default(),
            fault,
        }
    }

    /// The node's GPUs by its own record, for a site without a server.
    pub fn gpu_views(&self, node: &str) -> Vec<GpuView> {
        let mig_inventory = self.mig_inventory.as_ref();
        let mut views = Vec::new();
        for gpu in &self.inventory.gpus {
            let surroundings = Surroundings {
                node,
                allocations: self.open_on(&gpu.uuid).collect(),
                slurm_order: &self.inventory.slurm_order,
                mig_inventory: mig_inventory.and_then(|mig| mig.of(&gpu.uuid)),
            };
            let state = self.state(&gpu.uuid);
            views.push(surroundings.view(gpu, state.unwrap_or(&GpuState::default())));
        }
        views
    }
}
