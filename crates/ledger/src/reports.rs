//! Takes in a node's report: its GPUs, what they were read back at, and its allocations.

use libpower::allocation::{AllocatedGpu, EndedBy, Ending, NodeAllocation};
use libpower::clock::Uptime;
use libpower::gpu::{Inventory, Reading};
use libpower::meter::Gap;
use libpower::protocol::sync::{GpuState, Mode, NodeReport};
use libpower::run::{GroupId, Run};
use libpower::units::Timestamp;

use crate::node::{GpuEntry, OpenAllocation};
use crate::{Entry, Ledger};

/// What the history knows of an allocation that the ledger does not.
#[derive(Clone, Debug)]
pub enum HistoryLookup {
    Stored {
        run: Box<Run>,
        started: Timestamp,
        ended_by: Option<EndedBy>,
    },
    /// The allocation is new. These runs of its job, newest first, have no allocation on its node.
    New(Vec<Run>),
}

impl Ledger {
    /// `look_up` is asked about each allocation that the ledger does not have open.
    pub fn take_report<E>(
        &mut self,
        mut report: NodeReport,
        now: Timestamp,
        mut look_up: impl FnMut(&NodeAllocation) -> Result<HistoryLookup, E>,
    ) -> Result<(), E> {
        let place = self.enrol(&report.node);
        let node = &self.nodes[place];
        let is_stale = node
            .live
            .uptime
            .as_ref()
            .is_some_and(|newest| report.uptime.is_before(newest));
        let (inventory, mut gpus) = (report.inventory.take(), std::mem::take(&mut report.gpus));
        let mut allocations = std::mem::take(&mut report.allocations);
        for allocation in &mut allocations {
            allocation.node.clone_from(&report.node);
        }

        let mut changed = false;
        if is_stale {
            self.take_overtaken_states(place, &gpus);
            allocations = self.overtaken_allocations(place, allocations, now, &mut look_up)?;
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
                self.take_mig_inventory(place, report.mig_inventory.take(), now);
            }
        }

        let reported: Vec<_> = allocations
            .iter()
            .map(|allocation| (allocation.id.clone(), allocation.is_open()))
            .collect();
        // Open ones first, so that a group that passes from one allocation to another is not ended in between.
        allocations.sort_by_key(|allocation| (!allocation.is_open(), allocation.started));
        for allocation in allocations {
            changed |=
                self.take_allocation(place, allocation, &report.uptime, now, &mut look_up)?;
        }
        if !is_stale {
            let lost =
                |allocation: &NodeAllocation| reported.iter().all(|(id, _)| *id != allocation.id);
            changed |= self.end_allocations(place, EndedBy::LostRecord, now, lost);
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
            if let Some(state) = state.filter(|state| state.max_pending_limit > gpu.charge) {
                gpu.charge = state.max_pending_limit;
                self.unsaved.nodes.insert(place);
                self.needs_fit = true;
            }
        }
    }

    /// Of an overtaken report, final figures still hold. So does an allocation that no other report has shown,
    /// which the node could not save: it is recorded as lost, as if the reports had come in order.
    fn overtaken_allocations<E>(
        &self,
        place: usize,
        allocations: Vec<NodeAllocation>,
        now: Timestamp,
        look_up: &mut impl FnMut(&NodeAllocation) -> Result<HistoryLookup, E>,
    ) -> Result<Vec<NodeAllocation>, E> {
        let (open, mut ended): (Vec<_>, Vec<_>) =
            allocations.into_iter().partition(NodeAllocation::is_open);
        for mut allocation in open {
            let is_known = self.nodes[place]
                .open_allocations()
                .any(|known| known.id == allocation.id);
            if !is_known && matches!(look_up(&allocation)?, HistoryLookup::New(_)) {
                end_unseen(&mut allocation, EndedBy::LostRecord, now);
                ended.push(allocation);
            }
        }
        Ok(ended)
    }

    /// Returns whether the node's standing has changed.
    fn note_contact(&mut self, place: usize, report: &NodeReport, now: Timestamp) -> bool {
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
        self.unsaved.needs_fsync = true;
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
        report: &NodeReport,
        now: Timestamp,
    ) {
        let is_first = self.nodes[place]
            .live
            .uptime
            .replace(report.uptime.clone())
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
            let max_pending_limit = gpu
                .configured()
                .filter(|_| node.live.place.is_none())
                .unwrap_or(gpu.state.max_pending_limit);
            let charge = max_pending_limit.max(still_owed);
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
    fn take_allocation<E>(
        &mut self,
        place: usize,
        mut allocation: NodeAllocation,
        uptime: &Uptime,
        now: Timestamp,
        look_up: impl FnOnce(&NodeAllocation) -> Result<HistoryLookup, E>,
    ) -> Result<bool, E> {
        let node = &mut self.nodes[place];
        if let Some(at) = node
            .allocations
            .iter()
            .position(|held| held.allocation.id == allocation.id)
        {
            let group = node.allocations[at].group;
            allocation.move_to(node.allocations[at].allocation.started);
            if !allocation.is_open() {
                node.allocations.remove(at);
                self.store_ended_allocation(place, group, allocation, now);
                return Ok(true);
            }
            if !differs_only_in_meters(&node.allocations[at].allocation, &allocation) {
                self.unhurried.insert(place);
                self.journal
                    .push(Entry::NodeAllocation(group, allocation.clone()));
            }
            let old = std::mem::replace(&mut node.allocations[at].allocation, allocation);
            let new = &node.allocations[at].allocation;
            return Ok(old.steps != new.steps
                || (old.settings_withdrawn, old.request, old.gpus.len())
                    != (new.settings_withdrawn, new.request, new.gpus.len()));
        }
        let past = look_up(&allocation)?;
        allocation.move_to(match &past {
            HistoryLookup::Stored { started, .. } => *started,
            HistoryLookup::New(_) => start_by_own_clock(&allocation, uptime, now),
        });
        node.live
            .unknown_jobs
            .retain(|job| *job != allocation.job.id);
        let group = match past {
            HistoryLookup::Stored { run, ended_by, .. } if !allocation.is_open() => {
                if allocation.replaces(ended_by) {
                    self.journal.push(Entry::NodeAllocation(run.id, allocation));
                }
                return Ok(false);
            }
            // The ledger gave the allocation up for lost, and here it is.
            HistoryLookup::Stored {
                run,
                ended_by: None | Some(EndedBy::LostRecord),
                ..
            } => self.revive(*run, now),
            HistoryLookup::Stored { .. } => {
                if !node.released.contains(&allocation.id) {
                    node.released.push(allocation.id);
                    self.reissue(place, now);
                }
                return Ok(false);
            }
            HistoryLookup::New(runs) => self.group_for_allocation(&allocation, runs, now),
        };
        let node = &mut self.nodes[place];
        for gpu in node
            .gpus
            .iter_mut()
            .filter(|gpu| gpu.reserved == Some(group))
        {
            gpu.reserved = None;
        }
        if allocation.is_open() {
            node.allocations.push(OpenAllocation {
                allocation: allocation.clone(),
                group,
            });
            self.journal.push(Entry::NodeAllocation(group, allocation));
            self.recount_node(group, place, now);
        } else {
            self.store_ended_allocation(place, group, allocation, now);
        }
        Ok(true)
    }

    fn store_ended_allocation(
        &mut self,
        place: usize,
        group: GroupId,
        allocation: NodeAllocation,
        now: Timestamp,
    ) {
        let ended = allocation.ending.map_or(now, |ending| ending.at);
        if let Some(job) = self.job_group_mut(group) {
            job.last_release = job.last_release.max(Some(ended));
        }
        self.journal.push(Entry::NodeAllocation(group, allocation));
        self.recount_node(group, place, now);
    }

    /// Ends holds without the node's word. Its final figures, if they come, replace these.
    pub(super) fn end_allocations(
        &mut self,
        place: usize,
        by: EndedBy,
        now: Timestamp,
        chosen: impl Fn(&NodeAllocation) -> bool,
    ) -> bool {
        let ended: Vec<OpenAllocation> = self.nodes[place]
            .allocations
            .extract_if(.., |held| chosen(&held.allocation))
            .collect();
        let any = !ended.is_empty();
        for OpenAllocation {
            mut allocation,
            group,
        } in ended
        {
            end_unseen(&mut allocation, by, now);
            if by != EndedBy::LostRecord {
                self.nodes[place].released.push(allocation.id.clone());
                self.reissue(place, now);
            }
            self.store_ended_allocation(place, group, allocation, now);
        }
        any
    }
}

/// A node's clock may be off, which would make its jobs end before they start, or in the future.
fn start_by_own_clock(allocation: &NodeAllocation, sent: &Uptime, now: Timestamp) -> Timestamp {
    /// A smaller difference is more likely the report's time on its way.
    const LEAST_SKEW_MS: u64 = 1000;
    let Some(start) = allocation
        .start_uptime
        .as_ref()
        .filter(|start| start.boot_id == sent.boot_id)
    else {
        return allocation.started;
    };
    let age_ms = sent.uptime_ns.saturating_sub(start.uptime_ns) / 1_000_000;
    let started = Timestamp(now.0.saturating_sub(age_ms));
    if started.0.abs_diff(allocation.started.0) < LEAST_SKEW_MS {
        allocation.started
    } else {
        started
    }
}

/// Nobody read the allocation's counters at its end.
fn end_unseen(allocation: &mut NodeAllocation, by: EndedBy, now: Timestamp) {
    allocation.ending = Some(Ending { at: now, by });
    allocation
        .gpus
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
fn differs_only_in_meters(old: &NodeAllocation, new: &NodeAllocation) -> bool {
    let same_gpu = |(old, new): (&AllocatedGpu, &AllocatedGpu)| {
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
