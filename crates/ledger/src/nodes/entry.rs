//! What is known of one node and its GPUs. `Nodes` lends these out for reading only.

use std::collections::BTreeSet;

use libpower::clock::Uptime;
use libpower::gpu::mig::{GpuMigInfo, MigInventory};
use libpower::gpu::{Gpu, SlurmDevice};
use libpower::protocol::obstacle::Obstacle;
use libpower::protocol::sync::{GpuState, Mode, NodeConfig, preset_of};
use libpower::request::Request;
use libpower::topology::NodeId;
use libpower::units::{GpuIndex, Timestamp, Watts};

use crate::Refusal;
use crate::node_index::{GpuSlot, NodeIndex};

#[derive(Clone, Debug, Default)]
pub struct NodeEntry {
    pub index: NodeIndex,
    pub name: String,
    /// Present if the node lies inside the topology.
    pub topology_id: Option<NodeId>,

    /// Overrides the cluster's mode.
    pub mode: Option<Mode>,
    /// An admin's standing setting for the node, and those for single GPUs.
    pub preset: Request,
    pub gpu_presets: Vec<(GpuIndex, Request)>,

    /// The node is powered down or forgotten, and so is charged nothing until it reports again.
    pub absent: bool,
    pub is_drained: bool,
    /// When the node last booted, by slurmctld's clock.
    pub slurm_boot: Option<Timestamp>,
    /// The node's last report may be from before that boot.
    pub has_rebooted: bool,
    pub has_agent: bool,
    pub last_report: Option<Timestamp>,
    /// The node's uptime in its newest report since the server started.
    pub uptime: Option<Uptime>,
    /// When the node will count as silent. Absent while it does.
    pub awake_until: Option<Timestamp>,
    pub agent_heard: Option<Timestamp>,

    pub version: String,
    /// Its last report was of a release that this server does not speak with.
    pub is_outdated: bool,
    pub problem: Option<String>,
    pub config_error: Option<String>,
    /// Absent until the node has reported under the present policy.
    pub config: Option<NodeConfig>,
    /// Absent until NVML has first answered.
    pub driver: Option<String>,
    /// In the order of their indices.
    pub gpus: Vec<GpuEntry>,
    pub unreadable: Vec<GpuIndex>,
    /// How many more GPUs a device cgroup has hidden from the node's hooks.
    pub unseen: u32,
    pub slurm_order: Vec<Option<SlurmDevice>>,
    pub mig_inventory: Option<Box<MigInventory>>,
    /// The node's uptime in the report that brought it.
    pub mig_inventory_uptime: Option<Uptime>,
}

#[derive(Clone, Debug, Default)]
pub struct GpuEntry {
    pub info: Gpu,
    pub state: GpuState,
    /// The node has lost its record, so only the server knows what the GPU was found with.
    pub is_found_lost: bool,
}

impl GpuEntry {
    /// The limit that was last read back.
    pub fn configured(&self) -> Option<Watts> {
        self.state.configured()
    }

    /// In whole watts, as last reported.
    pub fn draw(&self) -> Option<f64> {
        Some(self.state.reading?.draw?.round_down().as_f64())
    }
}

impl NodeEntry {
    pub fn is_silent(&self) -> bool {
        self.awake_until.is_none()
    }

    pub fn gpu(&self, index: GpuIndex) -> Option<&GpuEntry> {
        self.gpus.iter().find(|gpu| gpu.info.index == index)
    }

    pub fn slots(&self) -> impl Iterator<Item = (GpuSlot, &GpuEntry)> {
        (0..).map(|at| GpuSlot(self.index, at)).zip(&self.gpus)
    }

    pub fn find(&self, uuid: &str) -> Option<(GpuSlot, &GpuEntry)> {
        self.slots().find(|(_, gpu)| gpu.info.uuid == uuid)
    }

    /// The first of these GPUs that the node does not have.
    pub fn first_missing(&self, gpus: &Option<BTreeSet<GpuIndex>>) -> Option<GpuIndex> {
        let mut indices = gpus.iter().flatten().copied();
        indices.find(|index| self.gpu(*index).is_none())
    }

    /// What is wrong with the node as a whole.
    pub fn trouble(&self) -> Option<String> {
        if self.is_outdated {
            let why =
                "it runs gpupower 0.1.0, and keeps its limits and its records until you upgrade it";
            return Some(why.to_owned());
        }
        self.problem.clone()
    }

    /// Whether the node has put every GPU back for an engineer.
    pub fn has_let_go(&self) -> bool {
        self.gpus.iter().all(|gpu| gpu.state.is_handed_over)
    }

    pub fn mig_trouble(&self) -> Option<String> {
        self.mig_inventory.as_ref()?.trouble.clone()
    }

    pub fn preset_of(&self, gpu: GpuIndex) -> Request {
        preset_of(gpu, self.preset, &self.gpu_presets)
    }

    pub fn mig_info_of(&self, gpu: &GpuEntry) -> Option<&GpuMigInfo> {
        self.mig_inventory.as_ref()?.of(&gpu.info.uuid)
    }

    pub fn is_in_mig_mode(&self, gpu: &GpuEntry) -> bool {
        let mode = self.mig_info_of(gpu).and_then(|info| info.mode);
        mode.is_some_and(|mode| mode.is_on)
    }

    pub fn is_faulty(&self, gpu: &GpuEntry) -> bool {
        gpu.state.fault.is_some() || self.unreadable.contains(&gpu.info.index)
    }

    pub fn refusal(&self, obstacle: Obstacle) -> Refusal {
        Refusal(format!("{}: {obstacle}", self.name))
    }

    pub fn no_such_gpu(&self, index: GpuIndex) -> Refusal {
        let name = &self.name;
        Refusal(if self.unreadable.contains(&index) {
            format!("NVML cannot open GPU {index} of {name}; look for Xid errors in dmesg there")
        } else {
            format!("{name} has no GPU {index}; `gpupower gpus -n {name}` lists them")
        })
    }
}
