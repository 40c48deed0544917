//! Opens and ends a node's allocations, in whatever order the hooks come.

use super::Record;
use crate::allocation::{AllocatedGpu, AllocationId, EndedBy, Ending, NodeAllocation};
use crate::clock::NodeTime;
use crate::job::Job;
use crate::request::Request;
use crate::units::JobId;

impl Record {
    pub fn allocation_of(&self, job: JobId) -> Option<&NodeAllocation> {
        self.open_allocations()
            .find(|allocation| allocation.job.id == job)
    }

    pub fn allocation_of_mut(&mut self, job: JobId) -> Option<&mut NodeAllocation> {
        let mut allocations = self.allocations.iter_mut();
        allocations.find(|allocation| allocation.is_open() && allocation.job.id == job)
    }

    pub fn end_allocations(
        &mut self,
        by: EndedBy,
        now: &NodeTime,
        chosen: impl Fn(&NodeAllocation) -> bool,
    ) {
        for allocation in &mut self.allocations {
            if allocation.is_open() && chosen(allocation) {
                let at = allocation.time_at(now);
                allocation.ending = Some(Ending { at, by });
            }
        }
    }

    /// Opens an allocation, and ends those that a lost Epilog left in its way.
    pub fn open(&mut self, new: NodeAllocation, now: &NodeTime) {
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
                let is_other = |old: &NodeAllocation| old.job.id != new.job.id;
                return self.end_allocations(EndedBy::NextProlog, now, |old| {
                    is_other(old) && collide(old, &new)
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
        self.allocations.push(new);
    }

    /// Gives an allocation all of its GPUs, now that they are identified.
    pub fn identify(&mut self, id: &AllocationId, gpus: &[AllocatedGpu], now: &NodeTime) {
        let Some(at) = self
            .allocations
            .iter()
            .position(|allocation| allocation.is_open() && allocation.id == *id)
        else {
            return;
        };
        let mut allocation = self.allocations[at].clone();
        let Some(unidentified) = allocation.unidentified.take() else {
            return;
        };
        allocation
            .notices
            .retain(|notice| !unidentified.notices.contains(notice));
        let with_past = |gpu: &AllocatedGpu| allocation.gpu(&gpu.uuid).unwrap_or(gpu).clone();
        allocation.gpus = gpus.iter().map(with_past).collect();
        (allocation.has_unknown_gpus, allocation.adopted) = (false, true);
        if !self.is_overtaken(&allocation) {
            self.end_allocations(EndedBy::NextProlog, now, |old| {
                old.id != *id && collide(old, &allocation)
            });
            self.allocations[at] = allocation;
        }
    }

    /// Whether one of the allocation's GPUs already has its next job.
    fn is_overtaken(&self, allocation: &NodeAllocation) -> bool {
        self.open_allocations()
            .any(|other| collide(other, allocation) && started_before(allocation, other))
    }

    /// Before a job's task. An allocation that was adopted without the job's options takes them now.
    pub fn check(&mut self, job: JobId, request: Request, has_server: bool) {
        let Some(allocation) = self.allocation_of_mut(job) else {
            return;
        };
        let is_first = std::mem::take(&mut allocation.needs_check);
        if is_first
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
    a.gpus.iter().any(|gpu| {
        b.gpu(&gpu.uuid)
            .is_some_and(|other| !(other.shared && gpu.shared))
    })
}

fn started_before(a: &NodeAllocation, b: &NodeAllocation) -> bool {
    match (&a.start_uptime, &b.start_uptime) {
        (Some(a), Some(b)) => a.is_before(b),
        _ => false,
    }
}
