//! Feeds the agents' telemetry to `libpower::steering`, and lays its answer over the fit's.
//!
//! Admission, strict changes and dry runs look only at the fit beneath, since steered watts are a loan.

use std::collections::HashMap;
use std::time::Duration;

use libpower::run::GroupId;
use libpower::steering::{Batch, DemandEstimate, DrawSample, steer};
use libpower::units::{Timestamp, Watts};

use super::solve::Solution;
use super::{GpuPlan, PlannedLimit};
use crate::node_index::{NodeIndex, PerNode};
use crate::nodes::Nodes;
use crate::reason::Reason;

/// Telemetry is stale after this many steps, but never sooner than a busy machine can be late.
const STALE_AFTER_STEPS: u32 = 3;
const SOONEST_STALE: Duration = Duration::from_secs(3);
/// Jobs that wake are served together, after this part of a step.
const WAKING_PARTS: u32 = 10;

/// The latest draw of one job's GPUs on one node.
#[derive(Clone, Copy, Debug)]
struct JobSample {
    job: GroupId,
    draw: DrawSample,
    /// Absent if the draw of one of the GPUs has never been read.
    oldest: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub struct Steering {
    /// A job that is absent wants its target.
    estimates: HashMap<GroupId, DemandEstimate>,
    /// These are kept up to date, so that a step need not visit every GPU.
    samples: PerNode<Vec<JobSample>>,
    /// The last fit, which every step reuses.
    solution: Solution,
    /// That fit's GPUs, in its order. They are batched when a step first needs them.
    batches: Vec<Batch>,
    /// By batch: its job, if that is steered, and its GPUs' hardware minimum.
    owners: Vec<Option<(GroupId, Watts)>>,
    next_step: Timestamp,
    serve_woken_at: Option<Timestamp>,
    is_due: bool,
}

impl Steering {
    pub fn start_from(&mut self, solution: Solution) {
        self.solution = solution;
        self.batches.clear();
        self.owners.clear();
        self.is_due |= !self.estimates.is_empty();
    }

    pub fn stop(&mut self) {
        self.estimates.clear();
    }

    /// Sums up the draw of a node's GPUs by job.
    pub fn resample(&mut self, node: NodeIndex, gpus: &[GpuPlan]) {
        let by_job = gpus.chunk_by(|a, b| a.steered_with() == b.steered_with());
        self.samples[node].clear();
        self.samples[node].extend(by_job.filter_map(job_sample));
    }

    /// A job that has woken on this node does not wait for the next step.
    pub fn notice_waking(&mut self, node: NodeIndex, step: Duration, now: Timestamp) {
        for sample in &self.samples[node] {
            if sample.draw.is_pressed()
                && let Some(estimate) = self.estimates.get_mut(&sample.job)
                && !estimate.wants_all()
            {
                estimate.step(sample.draw);
                self.serve_woken_at.get_or_insert(now + step / WAKING_PARTS);
            }
        }
    }

    /// Updates the estimates, if a step is due.
    pub fn tick(&mut self, step: Duration, now: Timestamp) {
        if let Some(time) = self.serve_woken_at
            && has_come(time, step, now)
        {
            self.serve_woken_at = None;
            self.is_due = true;
        }
        if !has_come(self.next_step, step, now) {
            return;
        }
        self.next_step = now + step;
        let draws = self.fresh_draws((step * STALE_AFTER_STEPS).max(SOONEST_STALE), now);
        self.estimates.retain(|job, estimate| {
            let is_seen = matches!(draws.get(job), Some(Some(_)));
            self.is_due |= !is_seen && !estimate.wants_all();
            is_seen
        });
        for (job, draw) in draws {
            if let Some(draw) = draw {
                self.is_due |= self.estimates.entry(job).or_default().step(draw);
            }
        }
    }

    /// Each job's draw over all its nodes. It is absent if any of its GPUs has no fresh sample.
    fn fresh_draws(
        &self,
        stale_after: Duration,
        now: Timestamp,
    ) -> HashMap<GroupId, Option<DrawSample>> {
        let mut draws = HashMap::new();
        for sample in self.samples.iter().flatten() {
            let draw = draws
                .entry(sample.job)
                .or_insert(Some(DrawSample::default()));
            let is_fresh = sample
                .oldest
                .is_some_and(|at| now.since(at).max(at.since(now)) < stale_after);
            *draw = if is_fresh {
                draw.map(|draw| draw.with(sample.draw))
            } else {
                None
            };
        }
        draws
    }

    /// Sets `steered` on every GPU whose planned limit steering moves. Returns whether any has changed.
    pub fn apply(&mut self, nodes: &Nodes, plans: &mut PerNode<Vec<GpuPlan>>) -> bool {
        if !std::mem::take(&mut self.is_due) {
            return false;
        }
        if self.batches.is_empty() {
            self.make_batches(nodes, plans);
        }
        for (batch, owner) in self.batches.iter_mut().zip(&self.owners) {
            batch.want = batch.demand.target;
            if let Some((job, minimum)) = owner
                && let Some(estimate) = self.estimates.get(job)
            {
                batch.want = estimate.want(*minimum, batch.demand.target);
            }
        }
        let before = Vec::from_iter(self.batches.iter().map(|it| (it.cap, it.limited_by)));
        steer(&mut self.batches, |demands| {
            self.solution.constraints.fit(demands)
        });

        let mut has_changed = false;
        let mut rest = &self.solution.gpus[..];
        for (batch, before) in self.batches.iter().zip(before) {
            let gpus;
            (gpus, rest) = rest.split_at(batch.gpus as usize);
            if (batch.cap, batch.limited_by) == before {
                continue;
            }
            for gpu in gpus {
                let steered = self.steered_limit(batch, gpu.planned.reason);
                let plan = &mut plans[gpu.slot];
                has_changed |= plan.steered != steered;
                plan.steered = steered;
            }
        }
        has_changed
    }

    fn make_batches(&mut self, nodes: &Nodes, plans: &PerNode<Vec<GpuPlan>>) {
        for (gpu, demand) in self.solution.gpus.iter().zip(&self.solution.demands) {
            let minimum = nodes[gpu.slot].info.range.map(|range| range.min);
            let owner = plans[gpu.slot].steered_with().zip(minimum);
            let may_join = self.owners.last() == Some(&owner);
            Batch::add(&mut self.batches, *demand, gpu.planned.watts, may_join);
            self.owners.resize(self.batches.len(), owner);
        }
    }

    /// Absent where steering leaves the fitted limit as it is.
    fn steered_limit(&self, batch: &Batch, fitted_reason: Reason) -> Option<PlannedLimit> {
        if batch.cap == batch.fitted {
            return None;
        }
        let limiter = batch
            .limited_by
            .map(|domain| self.solution.constraints.limiter(domain));
        let reason = match limiter {
            Some(full) if batch.cap < batch.demand.floor => Reason::Starved(full),
            Some(full) => Reason::Throttled(full),
            None if batch.cap < batch.demand.target => Reason::Steered,
            None if fitted_reason == Reason::Blocked => Reason::Blocked,
            None => Reason::Satisfied,
        };
        Some(PlannedLimit {
            watts: batch.cap,
            reason,
        })
    }
}

/// No wait is longer than a step, so one that seems to be comes from a clock that was set back.
fn has_come(time: Timestamp, step: Duration, now: Timestamp) -> bool {
    time <= now || time.since(now) > step
}

/// `gpus` are neighbours that are steered with the same job, or not at all.
fn job_sample(gpus: &[GpuPlan]) -> Option<JobSample> {
    let job = gpus.first()?.steered_with()?;
    let mut draw = DrawSample::default();
    for gpu in gpus {
        if let (Some(demand), Some((last, _))) = (gpu.demand, gpu.last_draw) {
            draw.add(last, demand.target);
        }
    }
    let oldest = gpus.iter().map(|gpu| Some(gpu.last_draw?.1)).min()?;
    Some(JobSample { job, draw, oldest })
}
