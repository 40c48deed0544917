//! Decides which job runs where, and when.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Arrivals, TraceJob};

/// How far into the queue the scheduler looks, as Slurm's `default_queue_depth`.
const DEPTH: usize = 100;

/// A job and the GPUs that it is given.
pub(super) struct Start {
    /// Its index in the trace.
    pub job: usize,
    pub gpus: Vec<usize>,
    /// Decides its phases. The same under every policy.
    pub seed: u64,
}

pub(super) enum Scheduler<'a> {
    Submitted(Submitted<'a>),
    Lanes(Lanes),
}

impl<'a> Scheduler<'a> {
    pub fn new(jobs: &'a [TraceJob], gpu_count: usize, arrivals: Arrivals) -> Scheduler<'a> {
        match arrivals {
            Arrivals::AsSubmitted => Scheduler::Submitted(Submitted {
                jobs,
                gpu_count,
                arrived: 0,
                waiting: VecDeque::new(),
                free: (0..gpu_count).collect(),
                has_changed: false,
            }),
            Arrivals::Saturated { .. } => Scheduler::Lanes(Lanes::new(jobs, gpu_count)),
        }
    }

    pub fn starts(&mut self, now_s: f64) -> Vec<Start> {
        match self {
            Scheduler::Submitted(queue) => queue.starts(now_s),
            Scheduler::Lanes(lanes) => lanes.starts(),
        }
    }

    pub fn release(&mut self, gpus: &[usize]) {
        match self {
            Scheduler::Submitted(queue) => {
                queue.free.extend(gpus);
                queue.has_changed = true;
            }
            Scheduler::Lanes(lanes) => lanes.free.push(gpus[0]),
        }
    }

    pub fn next_arrival_s(&self) -> Option<f64> {
        match self {
            Scheduler::Submitted(queue) => Some(queue.jobs.get(queue.arrived)?.submitted_s),
            Scheduler::Lanes(_) => None,
        }
    }
}

/// First come, first served, and a job that fits may pass one that does not.
pub(super) struct Submitted<'a> {
    jobs: &'a [TraceJob],
    gpu_count: usize,
    arrived: usize,
    waiting: VecDeque<usize>,
    free: BTreeSet<usize>,
    has_changed: bool,
}

impl Submitted<'_> {
    fn starts(&mut self, now_s: f64) -> Vec<Start> {
        while (self.jobs.get(self.arrived)).is_some_and(|job| job.submitted_s <= now_s) {
            self.waiting.push_back(self.arrived);
            self.arrived += 1;
            self.has_changed = true;
        }
        let mut starts = Vec::new();
        let mut place = 0;
        while self.has_changed && place < self.waiting.len().min(DEPTH) && !self.free.is_empty() {
            let job = self.waiting[place];
            let size = self.jobs[job].gpus.min(self.gpu_count);
            if size > self.free.len() {
                place += 1;
                continue;
            }
            self.waiting.remove(place);
            starts.push(Start {
                job,
                gpus: (0..size).filter_map(|_| self.free.pop_first()).collect(),
                seed: job as u64,
            });
        }
        self.has_changed = false;
        starts
    }
}

/// A queue that never empties. The GPUs are split into lanes, one job wide, in proportion to each
/// job size's GPU-hours. A lane runs jobs of its size back to back. So the mix is the trace's, and
/// no policy gains by luck in packing.
#[derive(Default)]
pub(super) struct Lanes {
    /// By size: the jobs, and the number of lanes that take turns at them.
    sizes: BTreeMap<usize, (Vec<usize>, usize)>,
    /// By first GPU.
    lanes: BTreeMap<usize, Lane>,
    free: Vec<usize>,
}

struct Lane {
    size: usize,
    turn: usize,
}

impl Lanes {
    fn new(jobs: &[TraceJob], gpu_count: usize) -> Lanes {
        let mut sizes = BTreeMap::<usize, (Vec<usize>, usize)>::new();
        if gpu_count == 0 {
            return Lanes::default();
        }
        for (place, job) in jobs.iter().enumerate() {
            let size = job.gpus.min(gpu_count);
            sizes.entry(size).or_default().0.push(place);
        }
        let whole = gpu_seconds(jobs);
        let mut left = gpu_count;
        let mut owed = 0.0;
        for (size, (members, lane_count)) in sizes.iter_mut().rev() {
            owed += gpu_seconds(members.iter().map(|job| &jobs[*job])) / whole * gpu_count as f64;
            *lane_count = ((owed / *size as f64).round() as usize).min(left / size);
            left -= *lane_count * size;
            owed -= (*lane_count * size) as f64;
        }
        for (size, (_, lane_count)) in sizes.iter_mut().rev() {
            *lane_count += left / size;
            left %= size;
        }
        let mut lanes = BTreeMap::new();
        let mut next_gpu = 0;
        for (&size, (_, lane_count)) in sizes.iter().rev() {
            for turn in 0..*lane_count {
                lanes.insert(next_gpu, Lane { size, turn });
                next_gpu += size;
            }
        }
        Lanes {
            sizes,
            free: lanes.keys().copied().collect(),
            lanes,
        }
    }

    fn starts(&mut self) -> Vec<Start> {
        let starts = self.free.drain(..).filter_map(|first| {
            let lane = self.lanes.get_mut(&first)?;
            let (members, lane_count) = &self.sizes[&lane.size];
            let turn = lane.turn;
            lane.turn += lane_count;
            Some(Start {
                job: members[turn % members.len()],
                gpus: (first..first + lane.size).collect(),
                seed: ((lane.size as u64) << 40) + turn as u64,
            })
        });
        starts.collect()
    }
}

pub(super) fn gpu_seconds<'a>(jobs: impl IntoIterator<Item = &'a TraceJob>) -> f64 {
    let jobs = jobs.into_iter();
    jobs.map(|job| job.duration_s * job.gpus as f64).sum()
}

/// How long the jobs would keep every GPU working at full power.
pub fn filling_time_s(jobs: &[TraceJob], gpu_count: usize) -> f64 {
    gpu_seconds(jobs) / gpu_count as f64
}
