//! The limits that each policy gives the GPUs that have jobs.

use libpower::fit::{Demand, ration_floors};
use libpower::policy::Policy;
use libpower::steering::{Batch, DrawSample, steer};
use libpower::topology::Loads;
use libpower::units::Watts;

use super::running::RunningJob;
use super::workload::Rng;
use super::{SimCluster, Strategy};

/// `batches` and `caps` list the running jobs' GPUs, job by job.
pub(super) struct GpuLimits<'a> {
    strategy: Strategy,
    cluster: &'a SimCluster,
    floor: Watts,
    /// The limit of a GPU without a job.
    pub idle_cap: Watts,
    /// By node: the base load, and the limits of the GPUs without a job.
    fixed: Vec<f64>,
    /// Each one's group is its job's index among the running jobs.
    batches: Vec<Batch>,
    /// In watts.
    pub caps: Vec<f32>,
    sensor: Rng,
}

impl<'a> GpuLimits<'a> {
    pub fn new(strategy: Strategy, cluster: &'a SimCluster) -> GpuLimits<'a> {
        let policy = Policy::default();
        let range = cluster.range;
        let bundle = policy.default_bundle();
        GpuLimits {
            strategy,
            cluster,
            floor: bundle.power_range("", range.into(), None).floor,
            idle_cap: match strategy {
                Strategy::Uncapped | Strategy::FewerGpus => range.max,
                Strategy::EqualCap => cluster.equal_cap(),
                _ => range.min,
            },
            fixed: Vec::new(),
            batches: Vec::new(),
            caps: Vec::new(),
            sensor: Rng(0),
        }
    }

    /// Call when jobs have started or ended.
    pub fn refit(&mut self, jobs: &[RunningJob]) {
        let GpuLimits { cluster, floor, .. } = *self;
        if let Strategy::Uncapped | Strategy::FewerGpus | Strategy::EqualCap = self.strategy {
            self.caps = vec![self.idle_cap.0 as f32; jobs.iter().map(|job| job.gpus.len()).sum()];
            return;
        }
        let mut demands = Vec::with_capacity(cluster.gpu_count());
        for (job, group) in jobs.iter().zip(0..) {
            demands.extend(job.gpus.iter().map(|gpu| Demand {
                node: cluster.gpus[*gpu].0,
                group,
                rank: 0,
                floor,
                target: cluster.range.max,
            }));
        }
        self.fixed = cluster.topology.base_loads();
        for (node, _) in &cluster.gpus {
            self.fixed[node.index()] += self.idle_cap.as_f64();
        }
        for demand in &demands {
            self.fixed[demand.node.index()] -= self.idle_cap.as_f64();
        }
        let mut answer = cluster.fit(&self.fixed, &demands);
        if !answer.overloaded.is_empty() {
            let mut rationed = demands.clone();
            ration_floors(
                &mut rationed,
                |_, _| (cluster.range.min, 0),
                |demands| cluster.fit(&self.fixed, demands),
            );
            answer = cluster.fit(&self.fixed, &rationed);
        }
        self.caps = answer.caps.iter().map(|cap| cap.0 as f32).collect();
        self.batches.clear();
        // Foresight tells a job's GPUs apart.
        let may_join = self.strategy != Strategy::Foresight;
        for (demand, cap) in demands.into_iter().zip(answer.caps) {
            Batch::add(&mut self.batches, demand, cap, may_join);
        }
    }

    /// Shows the controller what telemetry would: a reading of each GPU's draw, and its limit.
    /// Returns whether any job's estimated demand has changed.
    pub fn observe(&mut self, jobs: &mut [RunningJob], unlimited_w: &[f32]) -> bool {
        let mut gpus = self.caps.iter().zip(unlimited_w);
        let mut has_moved = false;
        for job in jobs {
            let mut sample = DrawSample::default();
            for (cap, watts) in gpus.by_ref().take(job.gpus.len()) {
                let reading = self.sensor.reading_of(watts.min(*cap));
                sample.add(reading, Watts(*cap as u32), self.cluster.range.max);
            }
            has_moved |= job.estimate.step(sample);
        }
        has_moved
    }

    pub fn steer_by_telemetry(&mut self, jobs: &[RunningJob]) {
        let range = self.cluster.range;
        for batch in &mut self.batches {
            let job = &jobs[batch.demand.group as usize];
            batch.want = job.estimate.want(range.min, range.max);
        }
        self.steer();
    }

    pub fn steer_by_truth(&mut self, unlimited_w: &[f32]) {
        let cluster = self.cluster;
        let mut loads = self.fixed.clone();
        for (batch, watts) in self.batches.iter_mut().zip(unlimited_w) {
            batch.want = cluster.range.clamp(Watts(*watts as u32 + 1));
        }
        for of_node in (self.batches).chunk_by(|a, b| a.demand.node == b.demand.node) {
            let wanted: u64 = of_node.iter().map(|batch| u64::from(batch.want.0)).sum();
            loads[of_node[0].demand.node.index()] += wanted as f64;
        }
        // Where all wants fit, the fit would grant them, and whatever it adds to them is never drawn.
        if (Loads::new(&cluster.topology, &cluster.limits, &loads).excesses()).is_empty() {
            for (cap, batch) in self.caps.iter_mut().zip(&self.batches) {
                *cap = batch.want.0 as f32;
            }
        } else {
            self.steer();
        }
    }

    fn steer(&mut self) {
        steer(&mut self.batches, |demands| {
            self.cluster.fit(&self.fixed, demands)
        });
        let mut caps = self.caps.iter_mut();
        for batch in &self.batches {
            (caps.by_ref().take(batch.gpus as usize)).for_each(|cap| *cap = batch.cap.0 as f32);
        }
    }
}
