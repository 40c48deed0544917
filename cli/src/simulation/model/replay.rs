//! Runs one policy through a history, step by step.

use libpower::steering::DemandEstimate;
use libpower::units::Watts;

use super::limits::GpuLimits;
use super::queue::{Scheduler, Start, gpu_seconds};
use super::running::{RunningGpu, RunningJob};
use super::workload::IDLE_DRAW;
use super::{Arrivals, Replayed, STEP_S, Scenario, Strategy};

/// Progress is told once in this many rounds.
const ROUNDS_PER_REPORT: u64 = 256;

struct Replay<'a> {
    scenario: Scenario<'a>,
    strategy: Strategy,
    queue: Scheduler<'a>,
    limits: GpuLimits<'a>,
    running: Vec<RunningJob>,
    /// The load on the budget without the running jobs' GPUs: as drawn, and if every limit were drawn.
    rest_draw_w: f64,
    rest_charge_w: f64,
    draw_w: f64,
    now_s: f64,
    jobs_changed: bool,
    phases_changed: bool,
    wants_changed: bool,
    result: Replayed,
}

/// `progress` is told, now and then, the share of the replay that is done.
pub fn replay(scenario: Scenario, strategy: Strategy, progress: impl Fn(f64)) -> Replayed {
    let cluster = match strategy {
        Strategy::FewerGpus => &scenario.cluster.with_fewer_gpus(),
        _ => scenario.cluster,
    };
    let Scenario { jobs, arrivals, .. } = scenario;
    let mut replay = Replay {
        scenario: Scenario {
            cluster,
            ..scenario
        },
        strategy,
        queue: Scheduler::new(jobs, cluster.gpu_count(), arrivals),
        limits: GpuLimits::new(strategy, cluster),
        running: Vec::new(),
        rest_draw_w: 0.0,
        rest_charge_w: 0.0,
        draw_w: 0.0,
        now_s: 0.0,
        jobs_changed: true,
        phases_changed: false,
        wants_changed: false,
        result: Replayed::default(),
    };
    let window_s = match arrivals {
        Arrivals::Saturated { window_s } => window_s,
        Arrivals::AsSubmitted => {
            replay.result.delays = vec![f64::NAN; jobs.len()];
            f64::INFINITY
        }
    };
    let all_work_h = gpu_seconds(jobs) / 3600.0;
    for round in 0.. {
        replay.start_jobs();
        replay.set_limits();
        let Some(length_s) = replay.time_to_next_change(window_s) else {
            break;
        };
        replay.advance(length_s);
        if round % ROUNDS_PER_REPORT == 0 {
            progress(match arrivals {
                Arrivals::Saturated { .. } => replay.now_s / window_s,
                Arrivals::AsSubmitted => replay.result.work_gpu_h / all_work_h,
            });
        }
    }
    progress(1.0);
    let cut_short = replay.running.iter();
    let delays = cut_short.map(|job| (replay.now_s - job.started_s) / (job.work_s - job.left_s));
    replay.result.delays.extend(delays);
    Replayed {
        gpus: cluster.gpu_count(),
        length_s: replay.now_s,
        ..replay.result
    }
}

impl Replay<'_> {
    fn start_jobs(&mut self) {
        for Start { job, gpus, seed } in self.queue.starts(self.now_s) {
            let asked = self.scenario.jobs[job];
            // On fewer GPUs than it asked for, a job takes as much longer.
            let work_s = asked.duration_s * asked.gpus as f64 / gpus.len() as f64;
            let mut phases = self.scenario.workload.phases(seed);
            let gpus = gpus.into_iter().map(|index| RunningGpu {
                index,
                gpu: self.scenario.cluster.gpus[index],
                factor: phases.gpu_factor(),
                limit: Watts(0),
                draw_w: 0.0,
                last_draw_w: 0.0,
            });
            self.running.push(RunningJob {
                gpus: gpus.collect(),
                estimate: DemandEstimate::default(),
                job,
                phases,
                started_s: self.now_s,
                work_s,
                left_s: work_s,
                speed: 1.0,
            });
            self.jobs_changed = true;
        }
    }

    fn set_limits(&mut self) {
        let jobs_changed = std::mem::take(&mut self.jobs_changed);
        let phases_changed = std::mem::take(&mut self.phases_changed) || jobs_changed;
        let wants_changed = std::mem::take(&mut self.wants_changed) || jobs_changed;
        if jobs_changed {
            self.limits.refit(&mut self.running);
            self.measure_rest();
        }
        if self.strategy == Strategy::Steered && wants_changed {
            self.limits.steer_by_telemetry(&mut self.running);
        } else if !phases_changed {
            return;
        } else if self.strategy == Strategy::Foresight {
            self.limits.steer_by_truth(&mut self.running);
        }
        self.measure();
    }

    fn measure_rest(&mut self) {
        let cluster = self.scenario.cluster;
        let mut idle_limits = self.limits.idle_limits.clone();
        for it in self.running.iter().flat_map(|job| &job.gpus) {
            idle_limits[it.index] = Watts(0);
        }
        (self.rest_draw_w, self.rest_charge_w) = (cluster.base_w, cluster.base_w);
        for (gpu, limit) in cluster.gpus.iter().zip(idle_limits) {
            let idle_w = f64::from(IDLE_DRAW) * gpu.range.max.as_f64();
            self.rest_draw_w += gpu.weight * idle_w.min(limit.as_f64());
            self.rest_charge_w += gpu.weight * limit.as_f64();
        }
    }

    /// Works out the draw and each job's speed under the limits in force.
    fn measure(&mut self) {
        let (mut draw_w, mut charge_w) = (self.rest_draw_w, self.rest_charge_w);
        for job in &mut self.running {
            let mut supplied: f32 = 1.0;
            for it in &mut job.gpus {
                let (peak_w, limit_w) = (it.peak_w(&job.phases), it.limit.0 as f32);
                supplied = supplied.min(limit_w / peak_w);
                it.draw_w = job.phases.draw_w(peak_w, limit_w);
                draw_w += it.gpu.weight * f64::from(it.draw_w);
                charge_w += it.gpu.weight * it.limit.as_f64();
            }
            job.speed = f64::from(job.phases.speed(supplied));
        }
        self.draw_w = draw_w;
        self.result.peak_w = self.result.peak_w.max(draw_w);
        self.result.peak_charge_w = self.result.peak_charge_w.max(charge_w);
    }

    /// Whole steps, up to the end of the window. Absent at the end of the replay.
    fn time_to_next_change(&self, window_s: f64) -> Option<f64> {
        let is_steering = self.strategy == Strategy::Steered && !self.running.is_empty();
        let soonest_s = if is_steering {
            STEP_S
        } else {
            let arrival = self.queue.next_arrival_s().unwrap_or(window_s) - self.now_s;
            let jobs = self.running.iter();
            jobs.map(|job| job.left_s.min(job.phases.left_s) / job.speed)
                .fold(arrival, f64::min)
        };
        let steps = (soonest_s / STEP_S).ceil().max(1.0);
        Some((steps * STEP_S).min(window_s - self.now_s)).filter(|s| s.is_finite() && *s > 0.0)
    }

    fn advance(&mut self, length_s: f64) {
        if self.strategy == Strategy::Steered {
            self.wants_changed = self.limits.observe(&mut self.running);
        }
        let from_s = self.now_s;
        let result = &mut self.result;
        self.now_s += length_s;
        result.energy_kwh += self.draw_w * length_s / 3.6e6;
        result.draw.add(from_s, self.now_s, self.draw_w);

        let mut work_gpu_s = 0.0;
        for job in &mut self.running {
            let work_s = (job.speed * length_s).min(job.left_s);
            work_gpu_s += work_s * job.gpus.len() as f64;
            job.left_s -= work_s;
            if job.left_s <= 0.0 {
                let ended_s = from_s + work_s / job.speed;
                match self.scenario.arrivals {
                    Arrivals::AsSubmitted => {
                        result.delays[job.job] = ended_s - self.scenario.jobs[job.job].submitted_s;
                    }
                    Arrivals::Saturated { .. } => {
                        result.delays.push((ended_s - job.started_s) / job.work_s);
                    }
                }
                result.jobs_finished += 1;
                self.queue
                    .release(&Vec::from_iter(job.gpus.iter().map(|it| it.index)));
                self.jobs_changed = true;
            } else if job.phases.advance(work_s) {
                self.phases_changed = true;
            }
        }
        result.work_gpu_h += work_gpu_s / 3600.0;
        if self.jobs_changed {
            self.running.retain(|job| job.left_s > 0.0);
        }
    }
}
