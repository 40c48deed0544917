//! The jobs: each run's group from its first hook to its last, its allocations and its reserved GPUs.

mod on_node;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use libpower::allocation::{AllocatedGpu, AllocationId, EndedBy, Ending, NodeAllocation};
use libpower::counters::Gap;
use libpower::job::{Job, JobName};
use libpower::pool::Pools;
use libpower::rules::JobPolicy;
use libpower::run::{GroupId, Run};
use libpower::saving::SearchStage;
use libpower::units::{JobId, Timestamp};

use crate::change::Change;
use crate::history::HistoryEntry;
use crate::node_index::{NodeIndex, PerNode};
use crate::shared::Shared;
use crate::{Refusal, Result};

pub use on_node::{NodeJobs, OpenAllocation};

/// How long an ended run without GPUs is kept, in case a Prolog is still on its way.
const LINGER: Duration = Duration::from_secs(30);
pub const JOB_GROUP_PREFIX: &str = "slurm-";

/// One run's resource group. It has the run's id.
#[derive(Clone, Debug)]
pub struct JobGroup {
    pub name: String,
    /// Its floors have been met once.
    pub admitted: bool,
    pub run: Run,
    /// The nodes on which it has or has reserved GPUs. A job without GPUs never has any.
    pub nodes: BTreeSet<NodeIndex>,
    /// When EpilogSlurmctld came.
    pub ending_since: Option<Timestamp>,
    /// When the last of its allocations so far ended.
    pub last_release: Option<Timestamp>,
}

impl JobGroup {
    pub fn has_gpus(&self) -> bool {
        !self.nodes.is_empty()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Jobs {
    groups: BTreeMap<GroupId, Shared<JobGroup>>,
    by_job: BTreeSet<(JobId, GroupId)>,
    nodes: PerNode<NodeJobs>,
    history: Vec<HistoryEntry>,
    changes: Vec<Change>,
}

impl Jobs {
    pub fn get(&self, id: GroupId) -> Option<&JobGroup> {
        self.groups.get(&id).map(|job| &**job)
    }

    /// Oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &JobGroup> {
        self.groups.values().map(|job| &**job)
    }

    pub fn on(&self, node: NodeIndex) -> &NodeJobs {
        &self.nodes[node]
    }

    /// A job's runs that still have a group, newest first.
    pub fn runs_of(&self, job: JobId) -> impl Iterator<Item = &JobGroup> {
        let ids = self
            .by_job
            .range((job, GroupId(0))..=(job, GroupId(u64::MAX)));
        ids.rev().filter_map(|(_, id)| self.get(*id))
    }

    /// A job's run, while it has GPUs.
    pub fn running(&self, name: JobName) -> Result<&JobGroup> {
        let mut live = self
            .iter()
            .filter(|job| job.has_gpus() && job.ending_since.is_none());
        live.rfind(|job| name == JobName::Plain(job.run.job.id) || Some(name) == job.run.alias)
            .ok_or_else(|| Refusal(format!("job {name} is not running on any GPU")))
    }

    pub fn in_pool(&self, pool: &str) -> impl Iterator<Item = &JobGroup> {
        self.iter()
            .filter(move |job| job.run.pool.as_deref() == Some(pool) && job.has_gpus())
    }

    pub fn all_allocations(&self) -> impl Iterator<Item = &NodeAllocation> {
        self.nodes.iter().flat_map(NodeJobs::allocations)
    }

    pub fn allocations_of(&self, id: GroupId) -> impl Iterator<Item = &NodeAllocation> {
        let nodes = self.get(id).into_iter().flat_map(|job| &job.nodes);
        nodes.flat_map(move |node| self.nodes[*node].of_run(id))
    }

    /// What the server has decided about the node's allocations, where that is anything.
    pub fn policies_on(
        &self,
        node: NodeIndex,
    ) -> impl Iterator<Item = (&AllocationId, &JobPolicy)> {
        let open = self.nodes[node].open.iter();
        open.filter_map(|open| Some((&open.allocation.id, &self.get(open.group)?.run.job_policy)))
            .filter(|(_, policy)| **policy != JobPolicy::default())
    }

    /// `last_stored` is the last time at which the database is known to have been in use.
    pub fn load_node(&mut self, node: NodeIndex, mut jobs: NodeJobs, last_stored: Timestamp) {
        for open in jobs.open.iter_mut().filter(|it| it.last_known.is_none()) {
            open.last_known = Some(last_stored.max(last_sign_of(&open.allocation)));
            self.changes.push(Change::DeferredNodeRow(node));
        }
        self.nodes[node] = jobs;
    }

    pub fn put(&mut self, job: JobGroup) {
        self.changes.push(Change::GroupRow(job.run.id));
        self.by_job.insert((job.run.job.id, job.run.id));
        self.groups.insert(job.run.id, Shared::new(job));
    }

    fn remove(&mut self, id: GroupId) {
        if let Some(job) = self.groups.remove(&id) {
            self.by_job.remove(&(job.run.job.id, id));
            self.changes.push(Change::GroupRow(id));
        }
    }

    fn get_mut(&mut self, id: GroupId) -> Option<&mut JobGroup> {
        self.changes.push(Change::GroupRow(id));
        self.groups.get_mut(&id).map(|job| &mut **job)
    }

    /// Gives a run a group, if it has none. A run that had ended comes back.
    pub fn start(&mut self, run: Run) -> GroupId {
        let id = run.id;
        if self.groups.contains_key(&id) {
            return id;
        }
        let mut name = format!("{JOB_GROUP_PREFIX}{}", run.job.id);
        if self.runs_of(run.job.id).any(|other| other.name == name) {
            name = format!("{name}-{}", run.id.0);
        }
        self.put(JobGroup {
            name,
            admitted: false,
            nodes: BTreeSet::new(),
            ending_since: None,
            last_release: run.ended,
            run: Run { ended: None, ..run },
        });
        id
    }

    pub fn refuse(&mut self, mut run: Run, reason: String, now: Timestamp) {
        run.ended = Some(now);
        run.refusal = Some(reason);
        run.job_policy.refusal = None;
        self.history.push(HistoryEntry::Run(run));
    }

    /// Replaces a running job's options or rules.
    pub fn update_run(&mut self, run: Run) {
        let Some(job) = self.get_mut(run.id) else {
            return;
        };
        job.run = run.clone();
        let nodes = job.nodes.clone();
        self.changes.extend(nodes.into_iter().map(Change::Demands));
        self.history.push(HistoryEntry::Run(run));
    }

    pub fn mark_failed(&mut self, job: &Job) {
        let runs = self.runs_of(job.id).filter(|live| live.run.is_of(job));
        for id in Vec::from_iter(runs.map(|live| live.run.id)) {
            if let Some(live) = self.get_mut(id) {
                live.run.has_failed = true;
            }
        }
    }

    pub fn mark_admitted(&mut self, id: GroupId) {
        if let Some(job) = self.groups.get_mut(&id) {
            job.admitted = true;
            self.changes.push(Change::GroupRow(id));
        }
    }

    /// Drops a run's reservations. Its group ends with its last allocation.
    pub fn end_run(&mut self, id: GroupId, pools: &Pools, now: Timestamp) {
        let Some(job) = self.get_mut(id) else { return };
        let nodes = job.nodes.clone();
        if job.ending_since.is_none() {
            job.ending_since = Some(now);
            if nodes.is_empty() {
                let run = Run {
                    ended: Some(now),
                    without_gpus: true,
                    pool: Some(pools.name_for(&job.run.job, false).to_owned()),
                    ..job.run.clone()
                };
                self.history.push(HistoryEntry::Run(run));
            }
        }
        for node in nodes {
            self.unreserve(id, node, now);
        }
    }

    pub fn forget_empty_runs(&mut self, now: Timestamp) {
        let empty = self.iter().filter(|job| !job.has_gpus());
        let over = empty.filter(|job| job.ending_since.is_some_and(|at| now.since(at) > LINGER));
        for id in Vec::from_iter(over.map(|job| job.run.id)) {
            self.remove(id);
        }
    }

    /// Puts a run's GPUs into the fit ahead of its Prolog.
    pub fn reserve(&mut self, id: GroupId, node: NodeIndex, uuids: Vec<String>, now: Timestamp) {
        let reservations = &mut self.nodes[node].reservations;
        reservations.retain(|(uuid, _)| !uuids.contains(uuid));
        reservations.extend(uuids.into_iter().map(|uuid| (uuid, id)));
        self.changes.push(Change::Demands(node));
        self.recount(id, node, now);
    }

    pub fn unreserve(&mut self, id: GroupId, node: NodeIndex, now: Timestamp) {
        let reservations = &mut self.nodes[node].reservations;
        let dropped = reservations.extract_if(.., |(_, owner)| *owner == id);
        if dropped.count() > 0 {
            self.changes.push(Change::Demands(node));
        }
        self.recount(id, node, now);
    }

    /// Takes an allocation that the ledger does not have open. It may have ended already.
    pub fn add(
        &mut self,
        id: GroupId,
        node: NodeIndex,
        allocation: NodeAllocation,
        now: Timestamp,
    ) {
        self.nodes[node]
            .reservations
            .retain(|(_, owner)| *owner != id);
        if !allocation.is_open() {
            return self.close(id, node, allocation, now);
        }
        self.history
            .push(HistoryEntry::Allocation(id, allocation.clone()));
        self.nodes[node].open.push(OpenAllocation {
            allocation,
            group: id,
            last_known: None,
        });
        self.changes.push(Change::Demands(node));
        self.recount(id, node, now);
    }

    /// Takes the node's newer word on an allocation that is open here.
    pub fn update(&mut self, node: NodeIndex, mut new: NodeAllocation, now: Timestamp) {
        let open = &mut self.nodes[node].open;
        let Some(at) = open.iter().position(|open| open.allocation.id == new.id) else {
            return;
        };
        if open[at].last_known.take().is_some() {
            self.changes.push(Change::DeferredNodeRow(node));
        }
        let group = open[at].group;
        let old = &mut open[at].allocation;
        new.move_to(old.started);
        if !new.is_open() {
            open.remove(at);
            return self.close(group, node, new, now);
        }
        if !asks_the_same(old, &new) {
            self.changes.push(Change::Demands(node));
        }
        // Telemetry alone is not worth a write.
        if !differs_only_in_totals(old, &new) {
            self.changes.push(Change::DeferredNodeRow(node));
            self.history
                .push(HistoryEntry::Allocation(group, new.clone()));
        }
        *old = new;
    }

    /// Stores the final figures of an allocation whose group may be gone.
    pub fn amend_history(&mut self, mut run: Run, node: NodeIndex, mut allocation: NodeAllocation) {
        let missed = &mut self.nodes[node].missed;
        if let Some(at) = missed.iter().position(|(_, id)| *id == allocation.id) {
            missed.remove(at);
            self.changes.push(Change::DeferredNodeRow(node));
            let notice = "the job ended while gpupowerd was down or after its backup, so the timeline may lack changes";
            allocation.add_notice(notice.to_owned());
        }
        let ended = allocation.ending.map(|ending| ending.at);
        self.history
            .push(HistoryEntry::Allocation(run.id, allocation));
        // The ledger may have ended it too early.
        if self.groups.contains_key(&run.id)
            && let Some(job) = self.get_mut(run.id)
        {
            job.last_release = job.last_release.max(ended);
        } else if run.ended.is_some() && run.ended < ended {
            run.ended = ended;
            self.history.push(HistoryEntry::Run(run));
        }
    }

    /// What a node sends unasked, in its first report to this server, has waited in its outbox and is whole.
    pub fn find_in_outbox(&mut self, node: NodeIndex, sent: &[NodeAllocation]) {
        let missed = &mut self.nodes[node].missed;
        missed.retain(|(_, id)| sent.iter().all(|allocation| allocation.id != *id));
    }

    /// Stops asking the node for final figures, once it has had the question.
    pub fn forget_missed(&mut self, node: NodeIndex) {
        if !std::mem::take(&mut self.nodes[node].missed).is_empty() {
            self.changes.push(Change::DeferredNodeRow(node));
        }
    }

    /// Ends allocations without the node's word. Its final figures, if they come, replace these.
    /// Returns whether there were any.
    pub fn end_unseen(
        &mut self,
        node: NodeIndex,
        by: EndedBy,
        now: Timestamp,
        is_chosen: impl Fn(&NodeAllocation) -> bool,
    ) -> bool {
        let ended = self.nodes[node]
            .open
            .extract_if(.., |open| is_chosen(&open.allocation));
        let ended: Vec<OpenAllocation> = ended.collect();
        let has_any = !ended.is_empty();
        for OpenAllocation {
            mut allocation,
            group,
            last_known,
        } in ended
        {
            if let Some(last_known) = last_known {
                end_without_counters(&mut allocation, EndedBy::LostRecord, last_known.min(now));
                let missed = (allocation.job.id, allocation.id.clone());
                self.nodes[node].missed.push(missed);
                self.changes.push(Change::DesiredState(node));
            } else {
                end_without_counters(&mut allocation, by, now);
            }
            if by != EndedBy::LostRecord {
                self.release(node, allocation.id.clone());
            }
            self.close(group, node, allocation, now);
        }
        has_any
    }

    /// Ends all that an absent node had. Nothing is released, so if the node is alive after all, its jobs
    /// come back with its next report.
    pub fn abandon_node(&mut self, node: NodeIndex, now: Timestamp) {
        let reserved = self.nodes[node]
            .reservations
            .iter()
            .map(|(_, owner)| *owner);
        for id in BTreeSet::from_iter(reserved) {
            self.unreserve(id, node, now);
        }
        self.end_unseen(node, EndedBy::LostRecord, now, |_| true);
    }

    /// Tells the node to end an allocation.
    pub fn release(&mut self, node: NodeIndex, id: AllocationId) {
        let released = &mut self.nodes[node].released;
        if !released.contains(&id) {
            released.push(id);
            self.changes.push(Change::DesiredState(node));
        }
    }

    /// Stops telling the node to end allocations, except those that it still has open.
    pub fn confirm_releases(&mut self, node: NodeIndex, still_open: &[AllocationId]) {
        self.nodes[node]
            .released
            .retain(|id| still_open.contains(id));
    }

    /// Has the node's agent read a job's counters now.
    pub fn want_totals(&mut self, node: NodeIndex, job: JobId) {
        if !self.nodes[node].wanted_totals.contains(&job) {
            self.nodes[node].wanted_totals.push(job);
            self.changes.push(Change::DesiredState(node));
        }
    }

    /// The node has answered its latest desired state.
    pub fn note_totals_read(&mut self, node: NodeIndex) {
        if !self.nodes[node].wanted_totals.is_empty() {
            self.nodes[node].wanted_totals.clear();
        }
    }

    /// For reports. It changes nothing that the job has been given.
    pub fn note_qos(&mut self, job: JobId, qos: &str) {
        let lacking = self.runs_of(job).filter(|live| live.run.job.qos.is_none());
        for id in Vec::from_iter(lacking.map(|live| live.run.id)) {
            if let Some(live) = self.get_mut(id) {
                live.run.job.qos = Some(qos.to_owned());
            }
        }
    }

    pub fn set_unknown(&mut self, node: NodeIndex, jobs: Vec<JobId>) {
        if !jobs.is_empty() {
            self.changes.push(Change::DesiredState(node));
        }
        self.nodes[node].unknown = jobs;
    }

    pub fn mark_known(&mut self, node: NodeIndex, job: JobId) {
        self.nodes[node].unknown.retain(|unknown| *unknown != job);
    }

    fn close(&mut self, id: GroupId, node: NodeIndex, allocation: NodeAllocation, now: Timestamp) {
        let ended = allocation.ending.map_or(now, |ending| ending.at);
        if let Some(job) = self.get_mut(id) {
            job.last_release = job.last_release.max(Some(ended));
        }
        self.history.push(HistoryEntry::Allocation(id, allocation));
        self.changes.push(Change::Demands(node));
        self.recount(id, node, now);
    }

    /// Notes that a group has come to a node or may have left it. One that has left its last node ends.
    fn recount(&mut self, id: GroupId, node: NodeIndex, now: Timestamp) {
        let is_there = self.nodes[node].has_group(id);
        let Some(job) = self.get_mut(id) else { return };
        let had_gpus = job.has_gpus();
        if is_there {
            job.nodes.insert(node);
        } else {
            job.nodes.remove(&node);
        }
        if had_gpus && job.has_gpus() {
            return;
        }
        let mut run = job.run.clone();
        if !job.has_gpus() {
            run.ended = job.last_release.or(Some(now));
            self.remove(id);
        }
        self.history.push(HistoryEntry::Run(run));
    }

    pub fn take_history(&mut self) -> Vec<HistoryEntry> {
        std::mem::take(&mut self.history)
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}

/// Ends an allocation whose counters nobody read at its end.
pub fn end_without_counters(allocation: &mut NodeAllocation, by: EndedBy, now: Timestamp) {
    allocation.ending = Some(Ending { at: now, by });
    for gpu in &mut allocation.gpus {
        gpu.totals.interrupt(Gap::Missing);
    }
}

fn last_sign_of(allocation: &NodeAllocation) -> Timestamp {
    let mut last = allocation.started;
    for gpu in &allocation.gpus {
        last = last.max(gpu.totals.last_read());
        last = last.max(gpu.latest().map_or(last, |period| period.from));
    }
    last
}

fn asks_the_same(old: &NodeAllocation, new: &NodeAllocation) -> bool {
    old.steps == new.steps
        && old.request == new.request
        && old.settings_withdrawn == new.settings_withdrawn
        && old.gpus.len() == new.gpus.len()
        && old
            .gpus
            .iter()
            .map(search_of)
            .eq(new.gpus.iter().map(search_of))
}

fn search_of(gpu: &AllocatedGpu) -> Option<(SearchStage, bool)> {
    let saving = gpu.saving.as_ref()?;
    Some((saving.setting.stage, saving.is_searching()))
}

fn differs_only_in_totals(old: &NodeAllocation, new: &NodeAllocation) -> bool {
    old.notices == new.notices
        && new
            .step_uses
            .iter()
            .all(|step| old.step_uses.contains(step))
        && old.steps == new.steps
        && old.satisfied == new.satisfied
        && old.adopted == new.adopted
        && old.request == new.request
        && old.gpus.len() == new.gpus.len()
        && old
            .gpus
            .iter()
            .zip(&new.gpus)
            .all(|(old, new)| has_same_settings(old, new))
}

fn has_same_settings(old: &AllocatedGpu, new: &AllocatedGpu) -> bool {
    old.latest() == new.latest()
        && old.target == new.target
        && old.starved == new.starved
        && search_of(old) == search_of(new)
        && old.warnings == new.warnings
}
