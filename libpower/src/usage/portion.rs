//! An allocation, cut down to what reports need.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Interval;
use super::report::Sums;
use crate::allocation::NodeAllocation;
use crate::counters::Readings;
use crate::units::{GpuIndex, Timestamp};

/// A running job counts up to its last reading. Once that is older than this, the time since counts as unmeasured.
const FRESH: Duration = Duration::from_secs(60);

/// The GPUs that a job had to itself on one node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WholeGpus {
    /// Absent where the node could not tell which GPUs the job had.
    pub count: Option<u32>,
    /// How many of them `joules` covers.
    pub measured: u32,
    pub joules: f64,
    /// What the others counted before their measurement broke.
    pub partial_joules: f64,
    /// How many of them `throttled_s` covers.
    pub timed: u32,
    pub throttled_s: f64,
}

impl WholeGpus {
    pub const NONE: WholeGpus = WholeGpus {
        count: Some(0),
        measured: 0,
        joules: 0.0,
        partial_joules: 0.0,
        timed: 0,
        throttled_s: 0.0,
    };

    pub(super) fn sums(&self, time: Interval) -> Sums {
        let seconds = time.seconds();
        Sums {
            gpu_s: f64::from(self.count.unwrap_or(0)) * seconds,
            measured_s: f64::from(self.measured) * seconds,
            joules: self.joules,
            partial_joules: self.partial_joules,
            lacks_energy: self.count != Some(self.measured),
            timed_s: f64::from(self.timed) * seconds,
            throttled_s: self.throttled_s,
            lacks_throttled: self.count != Some(self.timed),
            ..Sums::default()
        }
    }
}

/// A GPU that other jobs may have used too, with its energy and throttled counters where they were measured.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedGpu(pub GpuIndex, pub Option<Readings>, pub Option<Readings>);

#[derive(Clone, Debug, PartialEq)]
pub struct Portion {
    pub time: Interval,
    pub whole: WholeGpus,
    pub shares: Vec<SharedGpu>,
}

impl Portion {
    /// `None` while the allocation is open.
    pub fn of_ended(allocation: &NodeAllocation) -> Option<Portion> {
        Some(Portion::measured(allocation, allocation.ending?.at))
    }

    pub(super) fn all_of(allocation: &NodeAllocation, now: Timestamp) -> Vec<Portion> {
        if let Some(ended) = Portion::of_ended(allocation) {
            return vec![ended];
        }
        let readings = allocation.gpus.iter().map(|gpu| gpu.totals);
        let last_read = readings
            .filter(|totals| totals.joules().is_ok() || totals.throttled().is_some())
            .map(|totals| totals.last_read())
            .max();
        let Some(last_read) = last_read else {
            return vec![Portion::measured(allocation, now)];
        };
        let mut rest = Portion {
            time: Interval {
                from: last_read,
                until: now,
            },
            whole: WholeGpus::NONE,
            shares: Vec::new(),
        };
        let measured = Portion::measured(allocation, last_read);
        if now.since(last_read) > FRESH {
            rest.whole.count = measured.whole.count;
            let shares = measured.shares.iter();
            rest.shares = shares.map(|share| SharedGpu(share.0, None, None)).collect();
        }
        vec![measured, rest]
    }

    fn measured(allocation: &NodeAllocation, until: Timestamp) -> Portion {
        let mut whole = WholeGpus::NONE;
        let mut shares = Vec::new();
        for gpu in &allocation.gpus {
            let joules = gpu.totals.joules().ok();
            let throttled = gpu.totals.throttled();
            if gpu.shared {
                shares.push(SharedGpu(
                    gpu.index,
                    joules.and(gpu.totals.energy_readings()),
                    throttled.and(gpu.totals.throttled_readings()),
                ));
                continue;
            }
            whole.measured += u32::from(joules.is_some());
            match joules {
                Some(joules) => whole.joules += joules,
                None => whole.partial_joules += gpu.totals.counted_joules(),
            }
            whole.timed += u32::from(throttled.is_some());
            whole.throttled_s += throttled.unwrap_or_default().as_secs_f64();
        }
        whole.count = match allocation.gpus.len() {
            0 => None,
            all => Some((all - shares.len()) as u32),
        };
        let (from, until) = (allocation.started, until.max(allocation.started));
        Portion {
            time: Interval { from, until },
            whole,
            shares,
        }
    }
}
