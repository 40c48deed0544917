//! Opens and ends a node's allocations, in whatever order the hooks come.

use super::Record;
use crate::allocation::{
    AllocatedGpu, AllocationId, EndedBy, LocalAllocation, LocalState, NodeAllocation,
};
use crate::clock::NodeTime;
use crate::job::Job;
use crate::request::Request;
use crate::units::JobId;

impl Record {
    pub fn allocation_of(&self, job: JobId) -> Option<&NodeAllocation> {
        self.open_allocations().find(|open| open.job.id == job)
    }

    pub(super) fn allocation_of_mut(&mut self, job: JobId) -> Option<&mut NodeAllocation> {
        self.open_allocations_mut().find(|open| open.job.id == job)
    }

    pub fn local_state(&self, id: &AllocationId) -> LocalState {
        self.local_states.get(id).cloned().unwrap_or_default()
    }

    pub(crate) fn local_state_mut(&mut self, id: &AllocationId) -> &mut LocalState {
        self.local_states.entry(id.clone()).or_default()
    }

    pub(crate) fn with_local_state(&self, allocation: &NodeAllocation) -> LocalAllocation {
        LocalAllocation {
            allocation: allocation.clone(),
            local: self.local_state(&allocation.id),
        }
    }

    /// Whether the driver has dropped what a hook set on this GPU for an open allocation.
    pub(crate) fn is_forgetful(&self, uuid: &str) -> bool {
        let mut states = self.open_allocations().map(|it| self.local_state(&it.id));
        states.any(|local| local.forgetful_gpus.contains(uuid))
    }

    pub(crate) fn drop_ended_allocations(&mut self) {
        self.allocations.retain(NodeAllocation::is_open);
        self.local_states
            .retain(|id, _| self.allocations.iter().any(|open| open.id == *id));
    }

    pub fn end_allocations(
        &mut self,
        by: EndedBy,
        now: &NodeTime,
        chosen: impl Fn(&NodeAllocation) -> bool,
    ) {
        for allocation in self.open_allocations_mut() {
            if chosen(allocation) {
                allocation.end(by, now);
            }
        }
    }

    /// Opens an allocation, and ends those that a lost Epilog left in its way.
    pub fn open(&mut self, new: impl Into<LocalAllocation>, now: &NodeTime) {
        let LocalAllocation {
            allocation: new,
            local,
        } = new.into();
        if let Some(old) = self.allocation_of_mut(new.job.id) {
            let is_same_run = old.job.restart_count == new.job.restart_count;
            if is_repeat(old, &new) || is_same_run && new.adopted {
                return;
            }
            if is_same_run && (old.adopted || old.gpus.is_empty()) {
                // The server knows the run by the id and the start that it has already been told.
                *old = NodeAllocation {
                    id: old.id.clone(),
                    started: old.started,
                    start_uptime: old.start_uptime.clone(),
                    ..new.clone()
                };
                let id = old.id.clone();
                self.local_states.insert(id, local);
                return self.end_allocations(EndedBy::NextProlog, now, |old| {
                    old.job.id != new.job.id && collide(old, &new)
                });
            }
        }
        // A slow driver can make a Prolog so late that its GPUs already have their next job.
        if self.is_overtaken(&new) {
            return;
        }
        self.end_allocations(EndedBy::NextProlog, now, |old| {
            old.job.id == new.job.id || collide(old, &new)
        });
        self.local_states.insert(new.id.clone(), local);
        self.allocations.push(new);
    }

    /// Gives an allocation all of its GPUs, now that they are identified.
    pub fn identify(&mut self, id: &AllocationId, gpus: &[AllocatedGpu], now: &NodeTime) {
        let mut allocations = self.allocations.iter();
        let at = allocations.position(|it| it.is_open() && it.id == *id);
        let (Some(at), Some(unidentified)) = (at, self.local_state(id).unidentified) else {
            return;
        };
        let old = &self.allocations[at];
        // A GPU that was known already keeps its totals and its timeline.
        let gpus = gpus.iter().map(|gpu| old.gpu(&gpu.uuid).unwrap_or(gpu));
        let mut new = NodeAllocation {
            gpus: gpus.cloned().collect(),
            has_unknown_gpus: false,
            adopted: true,
            ..old.clone()
        };
        new.notices.retain(|it| !unidentified.notices.contains(it));
        if !self.is_overtaken(&new) {
            self.end_allocations(EndedBy::NextProlog, now, |old| {
                old.id != *id && collide(old, &new)
            });
            self.allocations[at] = new;
            self.local_state_mut(id).unidentified = None;
        }
    }

    /// Whether one of the allocation's GPUs already has its next job.
    fn is_overtaken(&self, allocation: &NodeAllocation) -> bool {
        self.open_allocations()
            .any(|other| collide(other, allocation) && started_before(allocation, other))
    }

    /// Before a job's task. An allocation that was adopted without the job's options takes them now.
    pub fn check(&mut self, job: JobId, request: Request, has_server: bool) {
        let Some(id) = self.allocation_of(job).map(|open| open.id.clone()) else {
            return;
        };
        let is_first = std::mem::take(&mut self.local_state_mut(&id).needs_check);
        if is_first
            && let Some(allocation) = self.allocation_of_mut(job)
            && allocation.adopted
            && allocation.request == Request::NONE
            && request != Request::NONE
        {
            allocation.request = request;
            allocation.has_asked = true;
            allocation.satisfied = false;
            allocation.awaits_job_policy = has_server;
        }
    }

    /// Whether an Epilog of `job` ends this allocation. Slurm may have raised the restart count by then, never lowered it.
    pub fn is_ended_by_epilog(allocation: &NodeAllocation, job: &Job) -> bool {
        allocation.job.id == job.id && allocation.job.restart_count <= job.restart_count
    }
}

fn is_repeat(old: &NodeAllocation, new: &NodeAllocation) -> bool {
    let new_gpus = new.gpus.iter().map(|gpu| &gpu.uuid);
    (&old.job, old.request, old.adopted) == (&new.job, new.request, new.adopted)
        && old.gpus.iter().map(|gpu| &gpu.uuid).eq(new_gpus)
}

fn collide(a: &NodeAllocation, b: &NodeAllocation) -> bool {
    let mut in_both = (a.gpus.iter()).filter_map(|gpu| Some((gpu, b.gpu(&gpu.uuid)?)));
    in_both.any(|(of_a, of_b)| !(of_a.shared && of_b.shared))
}

fn started_before(a: &NodeAllocation, b: &NodeAllocation) -> bool {
    matches!((&a.start_uptime, &b.start_uptime), (Some(a), Some(b)) if a.is_before(b))
}
