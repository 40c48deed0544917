//! A node's side of the work: which holds are open, and what each GPU should be set to.

mod audit;
mod goal;
mod steps;
pub mod summary;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use goal::{Contact, Goal};

use crate::hold::{EndedBy, Ending, Hold, holders};
use crate::inventory::{Gpu, Inventory, Reading, Settings};
use crate::job::Job;
use crate::mig::Survey;
use crate::sync::{Desired, GpuState, Mode};
use crate::units::{Milliwatts, Timestamp, Watts};

/// All that a node remembers between hooks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub boot_id: String,
    /// By UUID: the settings from before gpupower's first write, kept until a restore is verified.
    pub found: BTreeMap<String, Settings>,
    pub desired: Desired,
    /// The open holds, and ended ones on their way to the outbox.
    pub holds: Vec<Hold>,
    /// The GPUs as last seen.
    pub inventory: Inventory,
    pub gpus: Vec<GpuState>,
    /// When a node without a server last checked its holds against Slurm.
    pub checked_with_slurm: Timestamp,
    /// What the agent knows beyond `inventory`. It is kept only where there is no server to tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub survey: Option<Survey>,
}

impl Record {
    pub fn open_holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.iter().filter(|hold| hold.is_open())
    }

    pub fn end_holds(&mut self, by: EndedBy, now: Timestamp, chosen: impl Fn(&Hold) -> bool) {
        for hold in self
            .holds
            .iter_mut()
            .filter(|hold| hold.is_open() && chosen(hold))
        {
            hold.ending = Some(Ending { at: now, by });
        }
    }

    /// No job outlives a reboot.
    pub fn note_boot(&mut self, boot_id: &str, now: Timestamp) {
        if self.boot_id != boot_id {
            self.end_holds(EndedBy::Reboot, now, |_| true);
            boot_id.clone_into(&mut self.boot_id);
        }
    }

    /// Opens a hold at Prolog, and ends those that a lost Epilog left in its way.
    /// A repeated Prolog finds its own hold, which is returned in place of the new one.
    pub fn open(&mut self, new: Hold, now: Timestamp) -> &Hold {
        let uuids = |hold: &Hold| {
            hold.gpus
                .iter()
                .map(|gpu| gpu.uuid.clone())
                .collect::<Vec<_>>()
        };
        let is_repeat = |old: &Hold| {
            old.is_open()
                && old.job == new.job
                && old.request == new.request
                && uuids(old) == uuids(&new)
        };
        let place = self.holds.iter().position(is_repeat).unwrap_or_else(|| {
            self.end_holds(EndedBy::NextProlog, now, |old| {
                let collides = new.gpus.iter().any(|gpu| {
                    old.gpu(&gpu.uuid)
                        .is_some_and(|held| !(held.shared && gpu.shared))
                });
                old.job.id == new.job.id || collides
            });
            self.holds.push(new);
            self.holds.len() - 1
        });
        &self.holds[place]
    }

    /// Whether an Epilog of `job` ends this hold. Slurm may have raised the restart count by then, never lowered it.
    pub fn is_ended_by_epilog(hold: &Hold, job: &Job) -> bool {
        hold.job.id == job.id && hold.job.restart_count <= job.restart_count
    }

    /// Stores a desired state, unless a newer one is there. Returns whether it was stored.
    pub fn accept(&mut self, desired: Desired, now: Timestamp) -> bool {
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
            self.desired = desired;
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

    /// Whether a hook has to read this GPU, given the record as it was `before`. Other jobs' GPUs are left to the agent.
    pub fn needs_look(&self, before: &Record, uuid: &str) -> bool {
        let (holds, holds_before) = (holders(&self.holds, uuid), holders(&before.holds, uuid));
        let was_sound = before
            .gpus
            .iter()
            .any(|gpu| gpu.uuid == uuid && gpu.reading.is_some() && gpu.fault.is_none());
        let is_settled = match &holds[..] {
            [] => !self.found.contains_key(uuid),
            holds => holds.iter().all(|hold| {
                hold.is_open()
                    && hold.steps.is_empty()
                    && hold
                        .gpu(uuid)
                        .and_then(|gpu| gpu.latest())
                        .is_some_and(|period| period.step.is_none())
            }),
        };
        let is_governed = self.desired.budgeted
            || !self.desired.grants.is_empty()
            || self.desired.preset.has_settings();
        is_governed
            || !was_sound
            || !is_settled
            || self.desired != before.desired
            || self.boot_id != before.boot_id
            || holds != holds_before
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
        let found_limit = self
            .found
            .get(uuid)
            .and_then(|found| found.limit)
            .map(Milliwatts::round_up);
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
            reach,
            energy_mj: None,
            utilization_pct: None,
            fault,
        }
    }
}
