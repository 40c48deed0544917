//! When each of a job's steps ran on a node, and its GPUs' energy at those times.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Activity, AllocatedGpu, EndedBy, Ending, NodeAllocation};
use crate::clock::Uptime;
use crate::counters::{CounterTotals, Counters, Gap};
use crate::units::{GpuIndex, JobId, SlurmIndex, StepId, Timestamp};

/// A node keeps this many of a job's steps until the server has stored them, or for good where there is none.
const MOST_STEPS: usize = 2000;
/// An edge that lies further than this from both readings around it is only an estimate.
const NEAR_A_READING_MS: u64 = 1000;

/// The plugin's note that a step has started or ended on this node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepMark {
    pub job: JobId,
    pub step: StepId,
    pub at: Uptime,
    /// The step's devices. Absent at its end.
    pub devices: Option<Vec<SlurmIndex>>,
}

/// Its times are in milliseconds from the allocation's start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct StepUse {
    pub id: StepId,
    pub from_ms: u64,
    pub until_ms: Option<u64>,
    pub gpus: Vec<StepGpu>,
    /// The counters were not read at its start or its end.
    pub is_estimate: bool,
    /// Another step ran on one of its GPUs meanwhile.
    pub has_overlap: bool,
}

/// The job's energy on one GPU at a step's start and at its end, once the counter has been read after them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct StepGpu {
    pub index: GpuIndex,
    pub before_mj: Option<u64>,
    pub after_mj: Option<u64>,
}

impl StepUse {
    pub fn is_over(&self) -> bool {
        self.until_ms.is_some() && self.gpus.iter().all(|gpu| gpu.after_mj.is_some())
    }

    fn gpu(&self, index: GpuIndex) -> Option<&StepGpu> {
        self.gpus.iter().find(|gpu| gpu.index == index)
    }

    /// Takes two readings of a GPU in a row, each a time and the job's energy by then.
    pub(crate) fn note_readings(&mut self, index: GpuIndex, last: (u64, u64), new: (u64, u64)) {
        let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.index == index) else {
            return;
        };
        let edges = [
            (Some(self.from_ms), &mut gpu.before_mj),
            (self.until_ms, &mut gpu.after_mj),
        ];
        for (at_ms, energy_mj) in edges {
            let (Some(at_ms), None) = (at_ms, *energy_mj) else {
                continue;
            };
            let (behind, ahead) = (at_ms.saturating_sub(last.0), new.0.saturating_sub(at_ms));
            let part = behind as f64 / (behind + ahead).max(1) as f64;
            *energy_mj = Some(last.1 + (new.1.saturating_sub(last.1) as f64 * part) as u64);
            self.is_estimate |= behind.min(ahead) > NEAR_A_READING_MS;
        }
    }
}

impl NodeAllocation {
    /// Marks must come oldest first, and may come twice.
    pub(crate) fn note_step(&mut self, mark: &StepMark) {
        let Some(start) = self.start_uptime.as_ref() else {
            return;
        };
        // The mark is of an earlier run of the job.
        if mark.at.boot_id != start.boot_id || mark.at.is_before(start) {
            return;
        }
        let at_ms = (mark.at.uptime_ns - start.uptime_ns) / 1_000_000;
        let known = self.step_uses.iter_mut().find(|step| step.id == mark.step);
        match (known, &mark.devices) {
            (Some(step), None) => step.until_ms = step.until_ms.or(Some(at_ms)),
            (None, Some(devices)) => self.start_step(mark.step, devices, at_ms),
            _ => {}
        }
    }

    fn start_step(&mut self, id: StepId, devices: &[SlurmIndex], from_ms: u64) {
        let mut new = StepUse {
            id,
            from_ms,
            until_ms: None,
            gpus: Vec::new(),
            is_estimate: false,
            has_overlap: false,
        };
        for gpu in &self.gpus {
            if gpu.slurm_indices.iter().any(|it| devices.contains(it)) {
                new.gpus.push(StepGpu {
                    index: gpu.index,
                    before_mj: None,
                    after_mj: None,
                });
            }
        }
        for other in self.step_uses.iter_mut().filter(|it| it.until_ms.is_none()) {
            if other.gpus.iter().any(|gpu| new.gpu(gpu.index).is_some()) {
                (other.has_overlap, new.has_overlap) = (true, true);
            }
        }
        if self.step_uses.len() >= MOST_STEPS {
            self.step_uses.remove(0);
        }
        self.step_uses.push(new);
    }

    /// The part of this allocation that one step had, if the step ran here. The timelines must be whole.
    pub fn of_step(&self, id: StepId) -> Option<NodeAllocation> {
        let step = self.step_uses.iter().find(|step| step.id == id)?;
        let from = self.started + Duration::from_millis(step.from_ms);
        let ending = match step.until_ms {
            Some(until_ms) => Some(Ending {
                at: self.started + Duration::from_millis(until_ms),
                by: EndedBy::Epilog,
            }),
            None => self.ending,
        };
        let until = ending.map(|ending| ending.at);
        let gpus = self.gpus.iter();
        let gpus = gpus.filter_map(|gpu| Some(during(gpu, step.gpu(gpu.index)?, from, until)));
        let mut part = NodeAllocation {
            started: from,
            ending,
            gpus: gpus.collect(),
            adopted: false,
            notices: Vec::new(),
            step_uses: Vec::new(),
            ..self.clone()
        };
        if step.is_estimate {
            part.add_notice(
                "the step's energy is an estimate: no agent read the counters when it started \
                 and ended, so it has its share by time"
                    .to_owned(),
            );
        }
        if step.has_overlap {
            part.add_notice(
                "another step ran on the same GPUs meanwhile, and its energy is in these \
                 figures too"
                    .to_owned(),
            );
        }
        Some(part)
    }
}

fn during(
    gpu: &AllocatedGpu,
    used: &StepGpu,
    from: Timestamp,
    until: Option<Timestamp>,
) -> AllocatedGpu {
    let counters = |energy_mj| Counters {
        energy_mj,
        throttled_ns: None,
    };
    let mut totals = CounterTotals::start(counters(used.before_mj), from);
    match (used.after_mj, until) {
        (Some(after_mj), Some(until)) => totals.advance(counters(Some(after_mj)), until),
        _ if gpu.totals.last_read() > from => {
            totals.advance(
                counters(Some(gpu.totals.counted_mj())),
                gpu.totals.last_read(),
            );
        }
        _ => {}
    }
    if gpu.totals.joules() == Err(Gap::Reset) {
        totals.interrupt(Gap::Reset);
    }
    let first = gpu
        .timeline
        .partition_point(|period| period.from <= from)
        .saturating_sub(1);
    let mut timeline = gpu.timeline[first..].to_vec();
    timeline.retain(|period| until.is_none_or(|until| period.from < until));
    for period in &mut timeline {
        period.from = period.from.max(from);
        let both = period.joules_before.zip(used.before_mj);
        period.joules_before =
            both.map(|(joules, before_mj)| (joules - before_mj as f64 / 1000.0).max(0.0));
    }
    AllocatedGpu {
        totals,
        timeline,
        starved: false,
        warnings: Vec::new(),
        shortfall: None,
        would_be: None,
        saving: None,
        activity: Activity::default(),
        ..gpu.clone()
    }
}
