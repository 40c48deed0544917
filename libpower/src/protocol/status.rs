//! The cluster's health, and the load on its topology.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::maintenance::MaintenanceView;
use super::meter::MeterView;
use super::settings::CutView;
use super::sync::Mode;
use crate::topology::{Concern, Topology};
use crate::units::Watts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum SteeringState {
    On,
    /// By `gpupower steering off`.
    Off,
    OffInConfig,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct SteeringView {
    pub state: SteeringState,
    /// The GPUs under a budget whose groups ask for steering.
    pub gpus: usize,
    /// Those of them that are beneath their fitted shares, and by how much together.
    pub lowered_gpus: usize,
    pub lent_w: Watts,
}

/// The watts for which jobs can wait in Slurm's queue. All count from the GPUs' minimum limits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct QueueView {
    /// Whether `queue.licence` is set.
    pub is_on: bool,
    /// What jobs could have with no cut and no fixed load. Absent without a budget.
    pub most_w: Option<Watts>,
    /// What they can have now. Absent while no budget is enforced.
    pub offered_w: Option<Watts>,
    /// What the running jobs need for their floors, or strict ones for their targets.
    pub used_w: Watts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct DomainView {
    pub name: String,
    /// With any cut in force.
    pub limit_w: Option<f64>,
    pub rated_w: Option<f64>,
    /// With any load that only a meter knows of.
    pub charge_w: f64,
    /// Base loads plus the GPUs' measured draw. Absent unless every node beneath has an agent reporting it.
    pub draw_w: Option<f64>,
    /// Negative when the domain is over its limit.
    pub headroom_w: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct NodeCharge {
    pub name: String,
    pub charge_w: f64,
    pub draw_w: Option<f64>,
}

/// `domains` and `nodes` are in the topology's order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TopologyView {
    pub topology: Topology,
    pub domains: Vec<DomainView>,
    pub nodes: Vec<NodeCharge>,
    /// For every node that has reported, in the topology or not: its GPUs' floors in the default bundle.
    pub gpu_floors_w: BTreeMap<String, f64>,
    pub concerns: Vec<Concern>,
    pub meters: Vec<MeterView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GroupTrouble {
    pub group: String,
    /// The job and its nodes, or the admin's group, in words.
    pub description: String,
    pub gpus: usize,
    pub granted_w: Watts,
    pub target_w: Watts,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct NodeTrouble {
    /// A hostlist.
    pub nodes: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct StatusView {
    /// Nothing is over its limit, starved, silent or faulty. Throttling is the budget at work, and no fault.
    pub healthy: bool,
    pub mode: Mode,
    /// Hostlists of the nodes that have a mode of their own.
    pub node_modes: BTreeMap<String, String>,
    pub steering: SteeringView,
    pub queue: QueueView,
    pub nodes: usize,
    pub gpus: usize,
    pub gpus_in_use: usize,
    pub groups: usize,
    /// The domains with a limit, the fullest first.
    pub domains: Vec<DomainView>,
    pub over_limit: Vec<DomainView>,
    /// The pools that have a budget of their own.
    pub budgeted_pools: Vec<String>,
    /// Those in force come first.
    pub cuts: Vec<CutView>,
    pub meters: Vec<MeterView>,
    pub maintenance: Vec<MaintenanceView>,
    /// What idle GPUs in the budget have above their minimum. They give it up to any job.
    pub idle_spare_w: Watts,
    pub throttled: Vec<GroupTrouble>,
    pub starved: Vec<GroupTrouble>,
    pub silent: Vec<NodeTrouble>,
    pub faults: Vec<NodeTrouble>,
    /// What may be wrong with the topology. These do not make the cluster unhealthy.
    pub warnings: Vec<NodeTrouble>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Branch {
    pub domain: DomainView,
    /// Positions in the same list.
    pub children: Vec<usize>,
    /// A hostlist of the nodes directly beneath it.
    pub nodes: String,
    /// Whether its power is kept over time.
    pub is_charted: bool,
}
