//! When the agent is a client of the driver.
//!
//! Any client makes a GPU reset and the unloading of the driver fail. So on a node without jobs where someone
//! is likely to be at work, the agent lets go of NVML, and only looks in now and then.

use std::time::{Duration, Instant};

use libpower::allocation::NodeAllocation;
use libpower::protocol::sync::NodeReport;
use libpower::units::GpuIndex;

use crate::log;
use crate::node::Node;

/// Starting NVML again finds GPUs that have come back, and Slurm's files are read again with it.
const RESTART_INTERVAL: Duration = Duration::from_secs(60);
/// A node that was let go of is left alone for at least this many times as long as a look at it takes.
const ABSENCE_PER_LOOK: u32 = 20;

pub struct Attachment {
    /// When NVML was last started.
    started: Instant,
    /// When Slurm's order of the GPUs was last worked out.
    mapped: Instant,
    /// While the agent has let go: when it looks in next.
    next_look: Option<Instant>,
}

impl Attachment {
    pub fn new() -> Attachment {
        Attachment {
            started: Instant::now(),
            mapped: Instant::now(),
            next_look: None,
        }
    }

    /// Whether the agent has let go, and it is not yet time to look in.
    pub fn is_away(&self) -> bool {
        self.next_look.is_some_and(|next| Instant::now() < next)
    }

    pub fn stay(&mut self) {
        self.next_look = None;
    }

    /// Starts NVML unless it runs. Returns whether it had to.
    pub fn attach(&mut self, node: &mut Node) -> bool {
        if node.driver.is_some() {
            return false;
        }
        self.started = Instant::now();
        self.list(node);
        true
    }

    pub fn list(&mut self, node: &mut Node) {
        node.attach();
        self.map_devices(node);
    }

    fn map_devices(&mut self, node: &mut Node) {
        node.map_devices(node.load_gres().as_ref()).1.ok();
        self.mapped = Instant::now();
    }

    pub fn has_trouble(node: &Node) -> bool {
        node.inventory.as_ref().is_ok_and(|inventory| {
            !inventory.unreadable.is_empty() || inventory.gpus.iter().any(|gpu| gpu.is_incomplete)
        })
    }

    /// Lists the GPUs again if one of those that are `due` has changed or is in trouble.
    pub fn follow_hardware(&mut self, node: &mut Node, due: &[GpuIndex]) {
        let Ok((driver, inventory)) = node.gpus() else {
            return;
        };
        let mut due_gpus = inventory.gpus.iter().filter(|gpu| due.contains(&gpu.index));
        let includes_first = inventory
            .gpus
            .first()
            .is_none_or(|gpu| due.contains(&gpu.index));
        let has_changed = due_gpus.any(|gpu| !driver.is_as_listed(gpu))
            || includes_first
                && (Attachment::has_trouble(node) || driver.count() != Some(inventory.gpus.len()));
        if !inventory.unreadable.is_empty() && self.started.elapsed() > RESTART_INTERVAL {
            node.detach();
            self.attach(node);
        } else if has_changed {
            self.list(node);
        } else if self.mapped.elapsed() > RESTART_INTERVAL {
            self.map_devices(node);
        }
    }

    /// Lets go if there is a `reason` and nothing on the node needs NVML.
    pub fn let_go_for(&mut self, reason: Option<&str>, node: &mut Node, report: &NodeReport) {
        let would_forget_settings = report.gpus.iter().any(|gpu| {
            let persistence = gpu.reading.and_then(|reading| reading.settings.persistence);
            gpu.found_limit.is_some() && persistence == Some(false)
        });
        let is_needed =
            report.allocations.iter().any(NodeAllocation::is_open) || would_forget_settings;
        let Some(reason) = reason.filter(|_| !is_needed) else {
            return self.stay();
        };
        if node.driver.is_none() && self.is_away() {
            return;
        }
        node.detach();
        let mut absence = node.config.agent.interval.0 * 2;
        match self.next_look {
            Some(_) => {
                absence = absence
                    .max(self.started.elapsed() * ABSENCE_PER_LOOK)
                    .min(RESTART_INTERVAL * 10)
            }
            None => log::problem(format_args!("letting go of NVML, because {reason}")),
        }
        self.next_look = Some(Instant::now() + absence);
    }
}
