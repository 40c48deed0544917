//! Feeds the agents' telemetry to the steering controller, and lays its answer over the fit's.
//!
//! Admission, strict changes and dry runs look only at the fit beneath, since steered watts are a loan.

use std::collections::HashMap;
use std::time::Duration;

use libpower::protocol::operation::Operation;
use libpower::protocol::status::{SteeringState, SteeringView};
use libpower::run::GroupId;
use libpower::steering::{Batch, DemandEstimate, DrawSample, steer};
use libpower::units::{Timestamp, Watts};

use crate::node::{GpuEntry, Standing};
use crate::operations::Made;
use crate::solve::{Problem, Share};
use crate::{Actor, Ledger, Refusal};

/// Telemetry is stale after this many steps, but never sooner than a busy machine can be late.
const STALE_AFTER_STEPS: u32 = 3;
const SOONEST_STALE: Duration = Duration::from_secs(3);
/// Jobs that wake are served together, after this part of a step.
const WAKING_PARTS: u32 = 10;

/// A GPU's draw, and the limit that it had then.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    draw_w: f32,
    limit: Watts,
    at: Timestamp,
}

/// The latest samples of one job's GPUs on one node.
#[derive(Clone, Copy, Debug)]
struct Glimpse {
    job: GroupId,
    look: DrawSample,
    /// Absent if one of the GPUs has no sample.
    oldest: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub(super) struct Steering {
    /// A job that is absent wants its target.
    estimates: HashMap<GroupId, DemandEstimate>,
    /// By node. Kept up to date, so that a step need not visit every GPU.
    glimpses: Vec<Vec<Glimpse>>,
    /// The last fit, which a step reuses.
    fitted: Option<(Problem, Vec<Share>)>,
    /// The last fit's GPUs, in its order. Made when a step first needs them.
    batches: Vec<Batch>,
    /// By batch: its job, if that is steered, and its GPUs' hardware minimum.
    owners: Vec<Option<(GroupId, Watts)>>,
    next_step: Timestamp,
    serve_woken_at: Option<Timestamp>,
    is_due: bool,
}

impl Steering {
    pub fn start_from(&mut self, problem: Problem, shares: Vec<Share>) {
        self.fitted = Some((problem, shares));
        self.batches.clear();
        self.owners.clear();
        self.is_due |= !self.estimates.is_empty();
    }
}

impl GpuEntry {
    fn steered_with(&self) -> Option<GroupId> {
        self.live.claim?.steered_with
    }
}

impl Ledger {
    fn steering_state(&self) -> SteeringState {
        match (self.timing.steering_step, self.site.steering_is_off) {
            (None, _) => SteeringState::OffInConfig,
            (_, true) => SteeringState::Off,
            (_, false) => SteeringState::On,
        }
    }

    fn steering_step(&self) -> Option<Duration> {
        (self.timing.steering_step).filter(|_| !self.site.steering_is_off)
    }

    pub fn set_steering(&mut self, on: bool, actor: Actor) -> Result<Operation, Refusal> {
        if on && self.steering_state() == SteeringState::OffInConfig {
            return Err(Refusal(
                "steering is off in gpupowerd's config; set enabled = true under [steering] and \
                 restart it"
                    .to_owned(),
            ));
        }
        self.site.steering_is_off = !on;
        self.unsaved.site = true;
        let message = format!("turned steering {}", if on { "on" } else { "off" });
        self.log(actor, message.clone());
        let mut made = Made::new("steering", message);
        if !on {
            self.steering.estimates.clear();
            self.needs_fit = true;
            let is_steered = |gpu: &GpuEntry| gpu.live.steered.is_some();
            let nodes = self.nodes.iter().enumerate();
            let moving = nodes.filter(|(_, node)| node.gpus.iter().any(is_steered));
            made.nodes = moving
                .map(|(place, _)| (place, Default::default()))
                .collect();
        }
        Ok(self.track(made, actor.now))
    }

    pub fn steering_view(&self) -> SteeringView {
        let gpus = || self.nodes.iter().flat_map(|node| &node.gpus);
        let lent = |gpu: &GpuEntry| Some(gpu.live.fitted?.0.above(gpu.live.steered?.0));
        let loans = || gpus().filter_map(lent).filter(|watts| *watts > Watts(0));
        SteeringView {
            state: self.steering_state(),
            gpus: (gpus().filter(|gpu| gpu.live.fitted.is_some()))
                .filter_map(GpuEntry::steered_with)
                .count(),
            lowered_gpus: loans().count(),
            lent_w: loans().sum(),
        }
    }

    /// Call with each report of an agent. A job that has woken does not wait for the next step.
    pub(super) fn take_samples(&mut self, place: usize, now: Timestamp) {
        let Some(step) = self.steering_step() else {
            return;
        };
        let gpus = self.nodes[place].gpus.iter_mut();
        for gpu in gpus.filter(|gpu| !gpu.state.has_old_draw) {
            let draw = gpu.state.reading.and_then(|reading| reading.draw);
            let Some((draw, limit)) = draw.zip(gpu.configured()) else {
                continue;
            };
            gpu.live.sample = Some(Sample {
                draw_w: draw.0 as f32 / 1000.0,
                limit,
                at: now,
            });
        }
        self.refresh_glimpses(place);
        let steering = &mut self.steering;
        for glimpse in &steering.glimpses[place] {
            if glimpse.look.is_pressed()
                && let Some(estimate) = steering.estimates.get_mut(&glimpse.job)
                && !estimate.wants_all()
            {
                estimate.step(glimpse.look);
                (steering.serve_woken_at).get_or_insert(now + step / WAKING_PARTS);
            }
        }
    }

    /// Call when a node's samples or claims have changed.
    pub(super) fn refresh_glimpses(&mut self, place: usize) {
        let glimpse = |gpus: &[GpuEntry]| {
            let (job, mut look) = (gpus[0].steered_with()?, DrawSample::default());
            for (claim, sample) in gpus
                .iter()
                .filter_map(|gpu| gpu.live.claim.zip(gpu.live.sample))
            {
                look.add(sample.draw_w, sample.limit, claim.target);
            }
            let oldest = gpus.iter().map(|gpu| Some(gpu.live.sample?.at)).min()?;
            Some(Glimpse { job, look, oldest })
        };
        let by_job = (self.nodes[place].gpus).chunk_by(|a, b| a.steered_with() == b.steered_with());
        let glimpses = &mut self.steering.glimpses;
        glimpses.resize_with(self.nodes.len(), Vec::new);
        glimpses[place].clear();
        glimpses[place].extend(by_job.filter_map(glimpse));
    }

    /// Takes a step if one is due.
    pub(super) fn watch_appetites(&mut self, now: Timestamp) {
        let Some(step) = self.steering_step() else {
            return;
        };
        let steering = &mut self.steering;
        // Neither wait may be drawn out by a clock that was set back.
        let has_come = |time: Timestamp| time <= now || time.since(now) > step;
        steering.is_due |= (steering.serve_woken_at.take_if(|at| has_come(*at))).is_some();
        if !has_come(steering.next_step) {
            return;
        }
        steering.next_step = now + step;

        // A job's look is absent if any of its GPUs has no fresh sample.
        let mut looks: HashMap<GroupId, Option<DrawSample>> = HashMap::new();
        let stale_after = (step * STALE_AFTER_STEPS).max(SOONEST_STALE);
        let is_fresh = |at: Timestamp| now.since(at).max(at.since(now)) < stale_after;
        for glimpse in steering.glimpses.iter().flatten() {
            let look = looks
                .entry(glimpse.job)
                .or_insert(Some(DrawSample::default()));
            *look = (look.filter(|_| glimpse.oldest.is_some_and(is_fresh)))
                .map(|look| look.with(glimpse.look));
        }
        steering.estimates.retain(|job, estimate| {
            let is_seen = looks.get(job).is_some_and(Option::is_some);
            steering.is_due |= !is_seen && !estimate.wants_all();
            is_seen
        });
        for (job, look) in looks {
            if let Some(look) = look {
                steering.is_due |= steering.estimates.entry(job).or_default().step(look);
            }
        }
    }

    /// Sets `steered` on every GPU whose cap steering moves. Call it after `refit`.
    pub(super) fn resteer(&mut self) {
        let steering = &mut self.steering;
        let (true, Some((problem, shares))) =
            (std::mem::take(&mut steering.is_due), &steering.fitted)
        else {
            return;
        };
        if steering.batches.is_empty() {
            for (share, demand) in shares.iter().zip(&problem.demands) {
                let gpu = self.nodes[share.node].gpus.get(share.gpu);
                let owner = gpu.and_then(|gpu| Some((gpu.steered_with()?, gpu.info.range?.min)));
                let may_join = steering.owners.last() == Some(&owner);
                Batch::add(&mut steering.batches, *demand, share.cap, may_join);
                steering.owners.resize(steering.batches.len(), owner);
            }
        }
        for (batch, owner) in steering.batches.iter_mut().zip(&steering.owners) {
            let target = batch.demand.target;
            let wanted = |(job, minimum)| Some(steering.estimates.get(&job)?.want(minimum, target));
            batch.want = owner.and_then(wanted).unwrap_or(target);
        }
        let answer_of = |batch: &Batch| (batch.cap, batch.limited_by);
        let before = Vec::from_iter(steering.batches.iter().map(answer_of));
        steer(&mut steering.batches, |demands| problem.fit(demands));

        let mut end = 0;
        for (batch, before) in steering.batches.iter().zip(before) {
            end += batch.gpus as usize;
            if answer_of(batch) == before {
                continue;
            }
            for share in &shares[end - batch.gpus as usize..end] {
                let standing = match batch.limited_by.map(|domain| problem.limiter(domain)) {
                    Some(full) if batch.cap < batch.demand.floor => Standing::Starved(full),
                    Some(full) => Standing::Throttled(full),
                    None if batch.cap < batch.demand.target => Standing::Steered,
                    None if share.standing == Standing::Blocked => Standing::Blocked,
                    None => Standing::Satisfied,
                };
                if let Some(gpu) = self.nodes[share.node].gpus.get_mut(share.gpu) {
                    let steered = (batch.cap != batch.fitted).then_some((batch.cap, standing));
                    self.needs_grants |=
                        std::mem::replace(&mut gpu.live.steered, steered) != steered;
                }
            }
        }
    }
}
