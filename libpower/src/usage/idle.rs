//! The energy of GPUs that no job holds, from the agents' readings and those at each allocation's start and end.

use std::collections::HashMap;
use std::time::Duration;

use super::Interval;
use crate::allocation::NodeAllocation;
use crate::clock::Uptime;
use crate::counters::Readings;
use crate::protocol::sync::NodeReport;
use crate::units::Timestamp;

/// Over a longer time between readings, a counter may have been reset and have caught up unseen.
const LONGEST_GAP: Duration = Duration::from_secs(600);
/// Far above any GPU.
const MOST_WATTS: f64 = 10_000.0;

/// The whole cluster's idle GPUs over a short time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct IdleStretch {
    pub time: Interval,
    /// How many GPUs there were, idle or not.
    pub gpus: u32,
    /// The GPU-seconds that `joules` covers.
    pub measured_s: f64,
    pub joules: f64,
}

/// The point on a GPU's counter up to which everything is accounted for.
#[derive(Clone, Copy, Debug)]
struct EnergyMark {
    at: Timestamp,
    energy_mj: u64,
    /// Whether the GPU has been idle since, as far as is known.
    is_idle: bool,
}

impl EnergyMark {
    fn new(at: Timestamp, energy_mj: u64, is_idle: bool) -> EnergyMark {
        EnergyMark {
            at,
            energy_mj,
            is_idle,
        }
    }

    fn move_to(&mut self, next: EnergyMark, stretch: &mut IdleStretch) {
        let length = next.at.since(self.at);
        if let Some(millijoules) = next.energy_mj.checked_sub(self.energy_mj)
            && self.is_idle
            && length <= LONGEST_GAP
        {
            stretch.joules += millijoules as f64 / 1e3;
            stretch.measured_s += length.as_secs_f64();
        }
        *self = next;
    }

    /// Steps over an allocation. Each is reported many times, and its counter tells if it is behind the mark.
    fn pass(
        &mut self,
        allocation: &NodeAllocation,
        uuid: &str,
        now: Timestamp,
        stretch: &mut IdleStretch,
    ) {
        let readings = match allocation.gpu(uuid) {
            Some(gpu) => gpu.totals.energy_readings(),
            // The node could not tell which GPUs the job has.
            None if allocation.gpus.is_empty() => None,
            None => return,
        };
        // An allocation that is reported late may have its readings from before a reset.
        let most_mj = MOST_WATTS * 1e3 * (now.since(self.at).as_secs_f64() + 1.0);
        let plausible =
            readings.filter(|readings| readings.1.saturating_sub(self.energy_mj) as f64 <= most_mj);
        let Some(Readings(first, last)) = plausible else {
            self.is_idle = false;
            return;
        };
        // An allocation's times are by its node's clock, so they are kept between the mark and now.
        let earliest = self.at;
        if first >= self.energy_mj {
            let at = allocation.started.min(now).max(earliest);
            self.move_to(EnergyMark::new(at, first, false), stretch);
        }
        match allocation.ending {
            Some(ending) if last >= self.energy_mj => {
                *self = EnergyMark::new(ending.at.min(now).max(earliest), last, true)
            }
            Some(_) => {}
            None => self.is_idle = false,
        }
    }
}

/// An allocation whose GPUs are unknown may hold any of them.
fn is_idle(report: &NodeReport, uuid: &str) -> bool {
    let mut open = report.allocations.iter().filter(|it| it.is_open());
    !open.any(|allocation| allocation.gpus.is_empty() || allocation.has_gpu(uuid))
}

#[derive(Debug, Default)]
struct NodeMarks {
    uptime: Uptime,
    by_uuid: HashMap<String, EnergyMark>,
}

/// Adds up all nodes' idle energy in memory, so that a report costs no write.
#[derive(Debug, Default)]
pub struct IdleEnergy {
    nodes: HashMap<String, NodeMarks>,
    stretch: IdleStretch,
}

impl IdleEnergy {
    pub fn new(now: Timestamp) -> IdleEnergy {
        let mut idle = IdleEnergy::default();
        idle.stretch.time.from = now;
        idle
    }

    /// Takes every report, from hooks too: a job can come and go between two of the agent's.
    pub fn observe(&mut self, report: &NodeReport, now: Timestamp) {
        if report.from_agent && !self.nodes.contains_key(&report.node) {
            self.nodes.insert(report.node.clone(), NodeMarks::default());
        }
        let node = self.nodes.get_mut(&report.node);
        let Some(node) = node.filter(|node| !report.uptime.is_before(&node.uptime)) else {
            return;
        };
        if node.uptime.boot_id != report.uptime.boot_id {
            node.by_uuid.clear();
        }
        node.uptime.clone_from(&report.uptime);

        let mut allocations: Vec<&NodeAllocation> = report.allocations.iter().collect();
        allocations.sort_by_key(|allocation| allocation.started);
        for (uuid, mark) in &mut node.by_uuid {
            for allocation in &allocations {
                mark.pass(allocation, uuid, now, &mut self.stretch);
            }
            mark.is_idle &= is_idle(report, uuid);
        }
        if !report.from_agent {
            return;
        }
        for gpu in &report.gpus {
            let Some(energy_mj) = gpu.energy_mj else {
                continue;
            };
            let next = EnergyMark::new(now, energy_mj, is_idle(report, &gpu.uuid));
            match node.by_uuid.get_mut(&gpu.uuid) {
                Some(mark) => mark.move_to(next, &mut self.stretch),
                None => drop(node.by_uuid.insert(gpu.uuid.clone(), next)),
            }
        }
    }

    /// What has gathered since the last `take`, in a cluster of `gpus`.
    pub fn so_far(&self, gpus: u32, now: Timestamp) -> IdleStretch {
        let mut stretch = self.stretch;
        stretch.time.until = now.max(stretch.time.from);
        IdleStretch { gpus, ..stretch }
    }

    pub fn take(&mut self, gpus: u32, now: Timestamp) -> IdleStretch {
        let taken = self.so_far(gpus, now);
        self.stretch = IdleStretch::default();
        self.stretch.time.from = now;
        taken
    }
}
