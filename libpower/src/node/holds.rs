//! Opens and ends a node's holds, in whatever order the hooks come.

use super::Record;
use crate::clock::NodeTime;
use crate::hold::{EndedBy, Ending, GpuUse, Hold, HoldId};
use crate::job::Job;
use crate::request::Request;
use crate::units::JobId;

impl Record {
    pub fn hold_of(&self, job: JobId) -> Option<&Hold> {
        self.open_holds().find(|hold| hold.job.id == job)
    }

    pub fn hold_of_mut(&mut self, job: JobId) -> Option<&mut Hold> {
        let mut holds = self.holds.iter_mut();
        holds.find(|hold| hold.is_open() && hold.job.id == job)
    }

    pub fn end_holds(&mut self, by: EndedBy, now: &NodeTime, chosen: impl Fn(&Hold) -> bool) {
        for hold in &mut self.holds {
            if hold.is_open() && chosen(hold) {
                let at = hold.time_at(now);
                hold.ending = Some(Ending { at, by });
            }
        }
    }

    /// Opens a hold, and ends those that a lost Epilog left in its way.
    pub fn open(&mut self, new: Hold, now: &NodeTime) {
        if let Some(old) = self.hold_of_mut(new.job.id) {
            let is_same_run = old.job.restart_count == new.job.restart_count;
            if is_repeat(old, &new) || is_same_run && new.adopted {
                return;
            }
            if is_same_run && (old.adopted || old.gpus.is_empty()) {
                // The server knows the run by the id and the start that it has already been told.
                *old = Hold {
                    id: old.id.clone(),
                    started: old.started,
                    start_stamp: old.start_stamp.clone(),
                    ..new.clone()
                };
                let is_other = |old: &Hold| old.job.id != new.job.id;
                return self.end_holds(EndedBy::NextProlog, now, |old| {
                    is_other(old) && collide(old, &new)
                });
            }
        }
        // A slow driver can make a Prolog so late that its GPUs already have their next job.
        if self.is_overtaken(&new) {
            return;
        }
        self.end_holds(EndedBy::NextProlog, now, |old| {
            old.job.id == new.job.id || collide(old, &new)
        });
        self.holds.push(new);
    }

    /// Gives a hold all of its GPUs, now that they are identified.
    pub fn identify(&mut self, id: &HoldId, gpus: &[GpuUse], now: &NodeTime) {
        let Some(at) = self
            .holds
            .iter()
            .position(|hold| hold.is_open() && hold.id == *id)
        else {
            return;
        };
        let mut hold = self.holds[at].clone();
        let Some(unidentified) = hold.unidentified.take() else {
            return;
        };
        hold.notices
            .retain(|notice| !unidentified.notices.contains(notice));
        let with_past = |gpu: &GpuUse| hold.gpu(&gpu.uuid).unwrap_or(gpu).clone();
        hold.gpus = gpus.iter().map(with_past).collect();
        (hold.has_unknown_gpus, hold.adopted) = (false, true);
        if !self.is_overtaken(&hold) {
            self.end_holds(EndedBy::NextProlog, now, |old| {
                old.id != *id && collide(old, &hold)
            });
            self.holds[at] = hold;
        }
    }

    /// Whether one of the hold's GPUs already has its next job.
    fn is_overtaken(&self, hold: &Hold) -> bool {
        self.open_holds()
            .any(|other| collide(other, hold) && started_before(hold, other))
    }

    /// Before a job's task. A hold that was adopted without the job's options takes them now.
    pub fn check(&mut self, job: JobId, request: Request, has_server: bool) {
        let Some(hold) = self.hold_of_mut(job) else {
            return;
        };
        let is_first = std::mem::take(&mut hold.needs_check);
        if is_first && hold.adopted && hold.request == Request::NONE && request != Request::NONE {
            hold.request = request;
            hold.has_asked = true;
            hold.satisfied = false;
            hold.awaits_ruling = has_server;
        }
    }

    /// Whether an Epilog of `job` ends this hold. Slurm may have raised the restart count by then, never lowered it.
    pub fn is_ended_by_epilog(hold: &Hold, job: &Job) -> bool {
        hold.job.id == job.id && hold.job.restart_count <= job.restart_count
    }
}

fn is_repeat(old: &Hold, new: &Hold) -> bool {
    let new_gpus = new.gpus.iter().map(|gpu| &gpu.uuid);
    (&old.job, old.request, old.adopted) == (&new.job, new.request, new.adopted)
        && old.gpus.iter().map(|gpu| &gpu.uuid).eq(new_gpus)
}

fn collide(a: &Hold, b: &Hold) -> bool {
    a.gpus.iter().any(|gpu| {
        b.gpu(&gpu.uuid)
            .is_some_and(|other| !(other.shared && gpu.shared))
    })
}

fn started_before(a: &Hold, b: &Hold) -> bool {
    match (&a.start_stamp, &b.start_stamp) {
        (Some(a), Some(b)) => a.is_before(b),
        _ => false,
    }
}
