//! Takes in a node's report: its GPUs, what they were read back at, and its holds.

use libpower::clock::Stamp;
use libpower::gpu::{Inventory, Reading};
use libpower::hold::{EndedBy, Ending, GpuUse, Hold};
use libpower::meter::Gap;
use libpower::protocol::sync::{GpuState, Mode, Report};
use libpower::run::{GroupId, Run};
use libpower::units::Timestamp;

use crate::node::{GpuEntry, Held};
use crate::{Entry, Ledger};

/// What the history knows of a hold that the ledger does not.
#[derive(Clone, Debug)]
pub enum Past {
    Stored {
        run: Box<Run>,
        started: Timestamp,
        ended_by: Option<EndedBy>,
    },
    /// The hold is new. These runs of its job, newest first, have no hold on its node.
    New(Vec<Run>),
}

impl Ledger {
    /// `look_up` is asked about each hold that the ledger does not have open.
    pub fn take_report<E>(
        &mut self,
        mut report: Report,
        now: Timestamp,
        mut look_up: impl FnMut(&Hold) -> Result<Past, E>,
    ) -> Result<(), E> {
        let place = self.enrol(&report.node);
        let node = &self.nodes[place];
        let is_stale = node
            .live
            .stamp
            .as_ref()
            .is_some_and(|newest| report.stamp.is_before(newest));
        let (inventory, mut gpus) = (report.inventory.take(), std::mem::take(&mut report.gpus));
        let mut holds = std::mem::take(&mut report.holds);
        for hold in &mut holds {
            hold.node.clone_from(&report.node);
        }

        let mut changed = false;
        if is_stale {
            self.take_overtaken_states(place, &gpus);
            holds = self.overtaken_holds(place, holds, now, &mut look_up)?;
        } else {
            changed |= self.note_contact(place, &report, now);
            changed |= inventory.is_some_and(|inventory| self.take_inventory(place, inventory));
            if report.has_new_record {
                self.recall_found(place, &mut gpus, now);
            }
            changed |= self.note_site_limits(place, &gpus, now);
            self.take_states(place, gpus, &report, now);
            if report.from_agent {
                self.take_samples(place, now);
                self.take_survey(place, report.survey.take(), now);
            }
        }

        let reported: Vec<_> = holds
            .iter()
            .map(|hold| (hold.id.clone(), hold.is_open()))
            .collect();
        // Open ones first, so that a group that passes from one hold to another is not ended in between.
        holds.sort_by_key(|hold| (!hold.is_open(), hold.started));
        for hold in holds {
            changed |= self.take_hold(place, hold, &report.stamp, now, &mut look_up)?;
        }
        if !is_stale {
            let lost = |hold: &Hold| reported.iter().all(|(id, _)| *id != hold.id);
            changed |= self.end_holds(place, EndedBy::LostRecord, now, lost);
            self.nodes[place].released.retain(|id| {
                reported
                    .iter()
                    .any(|(other, is_open)| other == id && *is_open)
            });
        }
        if changed {
            self.refresh_claims(place, now);
        }
        Ok(())
    }

    /// An overtaken report is still the last word on a GPU that could not be read since.
    fn take_overtaken_states(&mut self, place: usize, states: &[GpuState]) {
        let node = &mut self.nodes[place];
        let in_topology = node.live.place.is_some();
        let unread = node
            .gpus
            .iter_mut()
            .filter(|gpu| in_topology && gpu.state.reading.is_none());
        for gpu in unread {
            let state = states.iter().find(|state| state.uuid == gpu.info.uuid);
            if let Some(state) = state.filter(|state| state.reach > gpu.charge) {
                gpu.charge = state.reach;
                self.unsaved.nodes.insert(place);
                self.needs_fit = true;
            }
        }
    }

    /// Of an overtaken report, final figures still hold. So does a hold that no other report has shown,
    /// which the node could not save: it is recorded as lost, as if the reports had come in order.
    fn overtaken_holds<E>(
        &self,
        place: usize,
        holds: Vec<Hold>,
        now: Timestamp,
        look_up: &mut impl FnMut(&Hold) -> Result<Past, E>,
    ) -> Result<Vec<Hold>, E> {
        let (open, mut ended): (Vec<_>, Vec<_>) = holds.into_iter().partition(Hold::is_open);
        for mut hold in open {
            let is_known = self.nodes[place]
                .open_holds()
                .any(|known| known.id == hold.id);
            if !is_known && matches!(look_up(&hold)?, Past::New(_)) {
                end_unseen(&mut hold, EndedBy::LostRecord, now);
                ended.push(hold);
            }
        }
        Ok(ended)
    }

    /// Returns whether the node's standing has changed.
    fn note_contact(&mut self, place: usize, report: &Report, now: Timestamp) -> bool {
        let stored_generation = self.nodes[place].live.stored_generation.take();
        if stored_generation.is_some_and(|stored| report.generation > stored) {
            self.distrust_unheard_nodes(now);
        }
        if report.generation > self.nodes[place].generation {
            self.nodes[place].generation = report.generation;
            self.reissue(place, now);
        }
        let node = &mut self.nodes[place];
        let changed = (node.absent, &node.problem, &node.version)
            != (false, &report.problem, &report.version)
            || (report.from_agent && !node.has_agent);
        self.needs_fit |= node.is_silent() && node.is_fitted();
        node.absent = false;
        node.has_agent |= report.from_agent;
        node.problem.clone_from(&report.problem);
        node.version.clone_from(&report.version);
        node.last_report = Some(now);
        node.live.awake_until = Some(now + self.timing.silent_after);
        node.live.acknowledged = report.generation;
        if report.from_agent {
            node.live.agent_heard = Some(now);
            node.live.config_error.clone_from(&report.config_error);
        }
        changed
    }

    /// The database is older than what the nodes were told, so any of them may be above its stored charge.
    pub(super) fn distrust_unheard_nodes(&mut self, now: Timestamp) {
        for place in 0..self.nodes.len() {
            let node = &mut self.nodes[place];
            if node.live.stored_generation.take().is_some() {
                node.absent = false;
                node.gpus.iter_mut().for_each(|gpu| gpu.charge = gpu.most());
                self.unsaved.nodes.insert(place);
            }
        }
        self.unsaved.vital = true;
        self.needs_fit = true;
        self.log_own(
            now,
            "the database comes from a backup, so nodes count as full until they report".to_owned(),
        );
    }

    fn take_inventory(&mut self, place: usize, inventory: Inventory) -> bool {
        let node = &mut self.nodes[place];
        let is_lost = |gpu: &GpuEntry| inventory.unreadable.contains(&gpu.info.index);
        let unchanged = node.driver.as_ref() == Some(&inventory.driver)
            && (&node.unreadable, node.unseen, &node.slurm_order)
                == (
                    &inventory.unreadable,
                    inventory.unseen,
                    &inventory.slurm_order,
                )
            && node
                .gpus
                .iter()
                .filter(|gpu| !is_lost(gpu))
                .map(|gpu| &gpu.info)
                .eq(&inventory.gpus);
        if unchanged {
            return false;
        }
        // A lost GPU may still draw power, so it keeps its charge. One that is simply gone was taken out.
        let (mut gpus, mut others): (Vec<_>, Vec<_>) = std::mem::take(&mut node.gpus)
            .into_iter()
            .partition(is_lost);
        gpus.retain(|lost| inventory.gpus.iter().all(|gpu| gpu.uuid != lost.info.uuid));
        for info in inventory.gpus {
            let known = others
                .iter()
                .position(|gpu| gpu.info.uuid == info.uuid)
                .map(|at| others.swap_remove(at));
            let new = GpuEntry {
                charge: info.range.map(|range| range.max).unwrap_or_default(),
                ..GpuEntry::default()
            };
            gpus.push(GpuEntry {
                info,
                ..known.unwrap_or(new)
            });
        }
        gpus.sort_by_key(|gpu| gpu.info.index);
        node.gpus = gpus;
        node.driver = Some(inventory.driver);
        node.unreadable = inventory.unreadable;
        node.unseen = inventory.unseen;
        node.slurm_order = inventory.slurm_order;
        true
    }

    fn take_states(
        &mut self,
        place: usize,
        mut states: Vec<GpuState>,
        report: &Report,
        now: Timestamp,
    ) {
        let is_first = self.nodes[place]
            .live
            .stamp
            .replace(report.stamp.clone())
            .is_none();
        let has_grants = self.nodes[place].gpus.iter().any(|gpu| gpu.grant.is_some());
        if is_first && (has_grants || self.nodes[place].is_fitted()) {
            self.reissue(place, now);
            self.nodes[place].live.first_generation = self.nodes[place].generation;
        }
        let node = &mut self.nodes[place];
        let (mut charge_moved, mut state_moved, mut mobility_changed) = (false, false, false);
        let (mut charge_rose, mut found_moved) = (false, false);
        for gpu in &mut node.gpus {
            let state = states
                .iter()
                .position(|state| state.uuid == gpu.info.uuid)
                .map(|at| states.swap_remove(at));
            let mut state = state.unwrap_or_else(|| GpuState {
                reading: None,
                utilization_pct: None,
                ..gpu.state.clone()
            });
            if !report.from_agent {
                state.utilization_pct = gpu.state.utilization_pct;
            }
            state_moved |= without_draw(&state) != without_draw(&gpu.state);
            mobility_changed |= state.reading.is_some() != gpu.state.reading.is_some();
            found_moved |= state.found_limit != gpu.state.found_limit;
            gpu.state = state;
            gpu.live.is_found_lost &= report.has_new_record;

            // A stored grant may be older than what the node last had, so it has to pass the gate again.
            if let Some((grant, configured)) = gpu
                .grant
                .zip(gpu.configured())
                .filter(|(grant, configured)| is_first && configured < grant)
            {
                (gpu.grant, gpu.granted_in) = (Some(grant.min(configured)), node.generation);
            }
            let is_acknowledged = gpu.configured().is_some()
                && report.generation >= gpu.granted_in.max(node.live.first_generation);
            let still_owed = if is_acknowledged {
                gpu.grant.unwrap_or_default()
            } else {
                gpu.charge
            };
            // Outside the topology only a pool counts the GPU, and what it goes back to after the job is not the pool's.
            let reach = gpu
                .configured()
                .filter(|_| node.live.place.is_none())
                .unwrap_or(gpu.state.reach);
            let charge = reach.max(still_owed);
            charge_rose |= charge > gpu.charge;
            if charge < gpu.charge {
                gpu.live.lower_by = None;
            }
            charge_moved |= std::mem::replace(&mut gpu.charge, charge) != charge;
            if gpu.live.overdue && gpu.grant.is_none_or(|grant| charge <= grant) {
                gpu.live.overdue = false;
                mobility_changed = true;
            }
            mobility_changed |= charge_moved && gpu.live.fitted.is_none();
        }
        // A node that loses its record gets back from here what its GPUs were found with.
        if charge_rose || found_moved && node.live.place.is_some() {
            self.unsaved.nodes.insert(place);
        } else if charge_moved || state_moved {
            self.unhurried.insert(place);
        }
        if node.is_fitted() {
            let is_enforced = node.mode.unwrap_or(self.site.mode) == Mode::Enforce;
            self.needs_grants |= charge_moved || state_moved || is_first;
            self.needs_fit |= mobility_changed || (charge_moved && !is_enforced);
        }
    }

    /// Returns whether the node's claims may have changed.
    fn take_hold<E>(
        &mut self,
        place: usize,
        mut hold: Hold,
        stamp: &Stamp,
        now: Timestamp,
        look_up: impl FnOnce(&Hold) -> Result<Past, E>,
    ) -> Result<bool, E> {
        let node = &mut self.nodes[place];
        if let Some(at) = node.holds.iter().position(|held| held.hold.id == hold.id) {
            let group = node.holds[at].group;
            hold.move_to(node.holds[at].hold.started);
            if !hold.is_open() {
                node.holds.remove(at);
                self.store_ended_hold(place, group, hold, now);
                return Ok(true);
            }
            if !differs_only_in_meters(&node.holds[at].hold, &hold) {
                self.unhurried.insert(place);
                self.journal.push(Entry::Hold(group, hold.clone()));
            }
            let old = std::mem::replace(&mut node.holds[at].hold, hold);
            let new = &node.holds[at].hold;
            return Ok(old.steps != new.steps
                || (old.settings_withdrawn, old.request, old.gpus.len())
                    != (new.settings_withdrawn, new.request, new.gpus.len()));
        }
        let past = look_up(&hold)?;
        hold.move_to(match &past {
            Past::Stored { started, .. } => *started,
            Past::New(_) => start_by_own_clock(&hold, stamp, now),
        });
        node.live.unknown_jobs.retain(|job| *job != hold.job.id);
        let group = match past {
            Past::Stored { run, ended_by, .. } if !hold.is_open() => {
                if hold.replaces(ended_by) {
                    self.journal.push(Entry::Hold(run.id, hold));
                }
                return Ok(false);
            }
            // The ledger gave the hold up for lost, and here it is.
            Past::Stored {
                run,
                ended_by: None | Some(EndedBy::LostRecord),
                ..
            } => self.revive(*run, now),
            Past::Stored { .. } => {
                if !node.released.contains(&hold.id) {
                    node.released.push(hold.id);
                    self.reissue(place, now);
                }
                return Ok(false);
            }
            Past::New(runs) => self.group_for_hold(&hold, runs, now),
        };
        let node = &mut self.nodes[place];
        for gpu in node
            .gpus
            .iter_mut()
            .filter(|gpu| gpu.reserved == Some(group))
        {
            gpu.reserved = None;
        }
        if hold.is_open() {
            node.holds.push(Held {
                hold: hold.clone(),
                group,
            });
            self.journal.push(Entry::Hold(group, hold));
            self.recount_node(group, place, now);
        } else {
            self.store_ended_hold(place, group, hold, now);
        }
        Ok(true)
    }

    fn store_ended_hold(&mut self, place: usize, group: GroupId, hold: Hold, now: Timestamp) {
        let ended = hold.ending.map_or(now, |ending| ending.at);
        if let Some(job) = self.job_group_mut(group) {
            job.last_release = job.last_release.max(Some(ended));
        }
        self.journal.push(Entry::Hold(group, hold));
        self.recount_node(group, place, now);
    }

    /// Ends holds without the node's word. Its final figures, if they come, replace these.
    pub(super) fn end_holds(
        &mut self,
        place: usize,
        by: EndedBy,
        now: Timestamp,
        chosen: impl Fn(&Hold) -> bool,
    ) -> bool {
        let ended: Vec<Held> = self.nodes[place]
            .holds
            .extract_if(.., |held| chosen(&held.hold))
            .collect();
        let any = !ended.is_empty();
        for Held { mut hold, group } in ended {
            end_unseen(&mut hold, by, now);
            if by != EndedBy::LostRecord {
                self.nodes[place].released.push(hold.id.clone());
                self.reissue(place, now);
            }
            self.store_ended_hold(place, group, hold, now);
        }
        any
    }
}

/// A node's clock may be off, which would make its jobs end before they start, or in the future.
fn start_by_own_clock(hold: &Hold, sent: &Stamp, now: Timestamp) -> Timestamp {
    /// A smaller difference is more likely the report's time on its way.
    const LEAST_SKEW_MS: u64 = 1000;
    let Some(start) = hold
        .start_stamp
        .as_ref()
        .filter(|start| start.boot_id == sent.boot_id)
    else {
        return hold.started;
    };
    let age_ms = sent.uptime_ns.saturating_sub(start.uptime_ns) / 1_000_000;
    let started = Timestamp(now.0.saturating_sub(age_ms));
    if started.0.abs_diff(hold.started.0) < LEAST_SKEW_MS {
        hold.started
    } else {
        started
    }
}

/// Nobody read the hold's counters at its end.
fn end_unseen(hold: &mut Hold, by: EndedBy, now: Timestamp) {
    hold.ending = Some(Ending { at: now, by });
    hold.gpus
        .iter_mut()
        .for_each(|gpu| gpu.meter.interrupt(Gap::Missing));
}

fn without_draw(state: &GpuState) -> (Option<Reading>, &Option<String>) {
    (
        state.reading.map(|reading| Reading {
            draw: None,
            ..reading
        }),
        &state.fault,
    )
}

/// Telemetry alone is not worth a write.
fn differs_only_in_meters(old: &Hold, new: &Hold) -> bool {
    let same_gpu = |(old, new): (&GpuUse, &GpuUse)| {
        (old.latest(), old.target, old.starved, &old.warnings)
            == (new.latest(), new.target, new.starved, &new.warnings)
    };
    (
        &old.notices,
        &old.steps,
        old.satisfied,
        (old.adopted, old.request),
        old.gpus.len(),
    ) == (
        &new.notices,
        &new.steps,
        new.satisfied,
        (new.adopted, new.request),
        new.gpus.len(),
    ) && old.gpus.iter().zip(&new.gpus).all(same_gpu)
}
