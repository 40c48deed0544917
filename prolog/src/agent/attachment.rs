//! When the agent is a client of the driver.
//!
//! Any client makes a GPU reset and the unloading of the driver fail. So where a node has no jobs and an
//! admin is likely to be at work, the agent lets go of NVML, and starts it only now and then to read the GPUs.
//! On a node in maintenance it does not even do that.

use std::time::{Duration, Instant};

use libpower::allocation::NodeAllocation;
use libpower::protocol::sync::NodeReport;
use libpower::units::GpuIndex;
use tracing::info;

use crate::node::NodeContext;

/// Starting NVML again finds GPUs that have come back, and Slurm's files are read again with it.
const RESTART_INTERVAL: Duration = Duration::from_secs(60);
/// After letting go, the agent stays detached for at least this many times as long as it was last attached.
const DETACHED_PER_ATTACHED: u32 = 20;

pub struct Attachment {
    /// When NVML was last started.
    started: Instant,
    /// When Slurm's order of the GPUs was last worked out.
    mapped: Instant,
    /// While the agent has let go: when it attaches next.
    next_attach: Option<Instant>,
    /// The GPUs are an engineer's, so only a job or the end of the maintenance attaches the agent.
    is_handed_over: bool,
}

impl Attachment {
    pub fn new() -> Attachment {
        Attachment {
            started: Instant::now(),
            mapped: Instant::now(),
            next_attach: None,
            is_handed_over: false,
        }
    }

    /// Whether the agent has let go, and it is not yet time to attach again.
    pub fn is_detached(&self) -> bool {
        self.next_attach.is_some_and(|next| Instant::now() < next)
    }

    pub fn stay_attached(&mut self) {
        self.next_attach = None;
        self.is_handed_over = false;
    }

    pub fn is_handed_over(&self) -> bool {
        self.is_handed_over
    }

    /// Whether every GPU is an engineer's, and no job needs their counters read.
    pub fn can_hand_over(node: &NodeContext, report: &NodeReport) -> bool {
        !report.gpus.is_empty()
            && report.gpus.iter().all(|gpu| gpu.is_handed_over)
            && !report.allocations.iter().any(NodeAllocation::is_open)
            && node.record().desired.in_maintenance
    }

    pub fn hand_over(&mut self, node: &mut NodeContext) {
        node.detach();
        self.next_attach = None;
        if !std::mem::replace(&mut self.is_handed_over, true) {
            info!("letting go of NVML, because the node is in maintenance");
        }
    }

    /// Starts NVML unless it runs. Returns whether it had to.
    pub fn attach(&mut self, node: &mut NodeContext) -> bool {
        if node.driver.is_some() {
            return false;
        }
        self.started = Instant::now();
        self.list(node);
        true
    }

    pub fn list(&mut self, node: &mut NodeContext) {
        node.attach();
        self.map_devices(node);
    }

    fn map_devices(&mut self, node: &mut NodeContext) {
        node.map_devices(node.load_gres().as_ref()).1.ok();
        self.mapped = Instant::now();
    }

    pub fn has_trouble(node: &NodeContext) -> bool {
        node.inventory.as_ref().is_ok_and(|inventory| {
            !inventory.unreadable.is_empty() || inventory.gpus.iter().any(|gpu| gpu.is_incomplete)
        })
    }

    /// Lists the GPUs again if one of those that are `due` has changed or is in trouble.
    pub fn follow_hardware(&mut self, node: &mut NodeContext, due: &[GpuIndex]) {
        let Ok((driver, inventory)) = node.gpus() else {
            return;
        };
        let mut due_gpus = inventory.gpus.iter().filter(|gpu| due.contains(&gpu.index));
        let first = inventory.gpus.first();
        let includes_first = first.is_none_or(|gpu| due.contains(&gpu.index));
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
    pub fn let_go_for(
        &mut self,
        reason: Option<&str>,
        node: &mut NodeContext,
        report: &NodeReport,
    ) {
        self.is_handed_over = false;
        let would_forget_settings = report.gpus.iter().any(|gpu| {
            let persistence = gpu.reading.and_then(|reading| reading.settings.persistence);
            gpu.found_limit.is_some() && persistence == Some(false)
        });
        let is_needed =
            report.allocations.iter().any(NodeAllocation::is_open) || would_forget_settings;
        let (Some(reason), false) = (reason, is_needed) else {
            return self.stay_attached();
        };
        if node.driver.is_none() && self.is_detached() {
            return;
        }
        node.detach();
        let mut pause = node.config.agent.interval.0 * 2;
        if self.next_attach.is_some() {
            pause = pause
                .max(self.started.elapsed() * DETACHED_PER_ATTACHED)
                .min(RESTART_INTERVAL * 10);
        } else {
            info!("letting go of NVML, because {reason}");
        }
        self.next_attach = Some(Instant::now() + pause);
    }
}
