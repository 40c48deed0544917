//! The limits that each policy gives the GPUs that have jobs.

use libpower::fit::{Demand, ration_floors};
use libpower::policy::Policy;
use libpower::steering::{Batch, DrawSample, GpuDraw, steer};
use libpower::topology::Loads;
use libpower::units::Watts;

use super::running::{RunningGpu, RunningJob};
use super::workload::Rng;
use super::{STEP_S, SimCluster, Strategy};

/// A reading of the draw is off by up to this share, either way, and lags by this long.
const SENSOR_ERROR: f32 = 0.02;
const SENSOR_LAG_S: f64 = 1.0;
/// A limit that cuts less than this off the peaks leaves the clock too near its top to show.
const UNSEEN_CUT: f32 = 0.04;

pub(super) struct GpuLimits<'a> {
    strategy: Strategy,
    cluster: &'a SimCluster,
    /// By GPU of the cluster: its floor, and its limit while it has no job.
    floors: Vec<Watts>,
    pub idle_limits: Vec<Watts>,
    /// By node: the base load, and the limits of the GPUs without a job.
    fixed: Vec<f64>,
    /// The running jobs' GPUs, job by job. Each one's group is its job's index among them.
    batches: Vec<Batch>,
    minimums: Vec<Watts>,
    sensor: Rng,
}

impl<'a> GpuLimits<'a> {
    pub fn new(strategy: Strategy, cluster: &'a SimCluster) -> GpuLimits<'a> {
        let policy = Policy::default();
        let bundle = policy.default_bundle();
        let ranges = cluster.gpus.iter().map(|gpu| gpu.range);
        let floors = ranges
            .clone()
            .map(|range| bundle.power_range("", range.into(), None).floor);
        GpuLimits {
            strategy,
            cluster,
            floors: floors.collect(),
            idle_limits: match strategy {
                Strategy::Uncapped | Strategy::FewerGpus => ranges.map(|range| range.max).collect(),
                Strategy::EqualCap => cluster.equal_caps(),
                _ => ranges.map(|range| range.min).collect(),
            },
            fixed: Vec::new(),
            batches: Vec::new(),
            minimums: Vec::new(),
            sensor: Rng(0),
        }
    }

    /// Call when jobs have started or ended.
    pub fn refit(&mut self, jobs: &mut [RunningJob]) {
        let cluster = self.cluster;
        if let Strategy::Uncapped | Strategy::FewerGpus | Strategy::EqualCap = self.strategy {
            return gpus_of(jobs).for_each(|it| it.limit = self.idle_limits[it.index]);
        }
        self.fixed = cluster.node_loads(&self.idle_limits);
        let (mut demands, mut minimums) = (Vec::new(), Vec::new());
        for (job, group) in jobs.iter().zip(0..) {
            for &RunningGpu { index, gpu, .. } in &job.gpus {
                self.fixed[gpu.node.index()] -= self.idle_limits[index].as_f64();
                minimums.push(gpu.range.min);
                demands.push(Demand {
                    node: gpu.node,
                    group,
                    rank: 0,
                    floor: self.floors[index],
                    target: gpu.range.max,
                });
            }
        }
        let fit = |demands: &[Demand]| cluster.fit(&self.fixed, demands);
        let mut answer = fit(&demands);
        if !answer.overloaded.is_empty() {
            let mut rationed = demands.clone();
            ration_floors(&mut rationed, |at, _| (minimums[at], 0), fit);
            answer = fit(&rationed);
        }
        self.batches.clear();
        self.minimums.clear();
        for ((demand, cap), minimum) in demands.into_iter().zip(answer.caps).zip(minimums) {
            // Foresight tells a job's GPUs apart.
            let may_join =
                self.strategy != Strategy::Foresight && self.minimums.last() == Some(&minimum);
            Batch::add(&mut self.batches, demand, cap, may_join);
            self.minimums.resize(self.batches.len(), minimum);
        }
        self.hand_out(jobs);
    }

    /// Shows the controller what telemetry would. Returns whether any job's estimated demand has changed.
    pub fn observe(&mut self, jobs: &mut [RunningJob]) -> bool {
        let lag = (SENSOR_LAG_S / STEP_S) as f32;
        let mut has_moved = false;
        for job in jobs {
            let mut sample = DrawSample::default();
            for it in &mut job.gpus {
                let mean_w = it.draw_w + lag * (it.last_draw_w - it.draw_w);
                it.last_draw_w = it.draw_w;
                let draw = GpuDraw {
                    mean_w: mean_w * self.sensor.around_one(SENSOR_ERROR),
                    busy: 1.0,
                    is_held_back: (it.limit.0 as f32) < (1.0 - UNSEEN_CUT) * it.peak_w(&job.phases),
                    limit: it.limit,
                };
                sample.add(draw, it.gpu.range.max);
            }
            has_moved |= job.estimate.step(sample);
        }
        has_moved
    }

    pub fn steer_by_telemetry(&mut self, jobs: &mut [RunningJob]) {
        for (batch, minimum) in self.batches.iter_mut().zip(&self.minimums) {
            let job = &jobs[batch.demand.group as usize];
            batch.want = job.estimate.want(*minimum, batch.demand.target);
        }
        self.steer();
        self.hand_out(jobs);
    }

    pub fn steer_by_truth(&mut self, jobs: &mut [RunningJob]) {
        let cluster = self.cluster;
        let gpus = jobs
            .iter()
            .flat_map(|job| job.gpus.iter().map(move |it| (job, it)));
        let mut loads = self.fixed.clone();
        for (batch, (job, it)) in self.batches.iter_mut().zip(gpus) {
            batch.want = it.gpu.range.clamp(Watts(it.peak_w(&job.phases) as u32 + 1));
            batch.cap = batch.want;
            loads[batch.demand.node.index()] += batch.want.as_f64();
        }
        // Where all wants fit, the fit would grant them, and whatever it adds to them is never drawn.
        if !Loads::new(&cluster.topology, &cluster.limits, &loads)
            .excesses()
            .is_empty()
        {
            self.steer();
        }
        self.hand_out(jobs);
    }

    fn steer(&mut self) {
        steer(&mut self.batches, |demands| {
            self.cluster.fit(&self.fixed, demands)
        });
    }

    fn hand_out(&self, jobs: &mut [RunningJob]) {
        let mut batches = self.batches.iter();
        for job in jobs {
            let mut rest = &mut job.gpus[..];
            while !rest.is_empty()
                && let Some(batch) = batches.next()
            {
                let (its, others) = rest.split_at_mut(batch.gpus as usize);
                its.iter_mut().for_each(|it| it.limit = batch.cap);
                rest = others;
            }
        }
    }
}

fn gpus_of(jobs: &mut [RunningJob]) -> impl Iterator<Item = &mut RunningGpu> {
    jobs.iter_mut().flat_map(|job| &mut job.gpus)
}
