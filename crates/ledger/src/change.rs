//! What a part says about its own changes. `propagate` acts on them.

use libpower::run::GroupId;

use crate::node_index::{GpuSlot, NodeIndex};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The node has other GPUs. For each of them, this is its slot in the old list, if it had one.
    Gpus(NodeIndex, Vec<Option<GpuSlot>>),
    /// Something that decides what the node's GPUs demand: its jobs, its groups or its bounds.
    Demands(NodeIndex),
    /// Which of the node's GPUs the fit can move, or the load of one that it cannot move.
    FixedLoad(NodeIndex),
    /// The charge of one of the node's GPUs, by the node's report.
    Charge(NodeIndex),
    /// What one of the node's GPUs was read back at, apart from its draw.
    Reading(NodeIndex),
    /// Something else that the node must be told.
    DesiredState(NodeIndex),
    /// The node has a new generation.
    Generation(NodeIndex),
    /// The node's row must be stored before any answer leaves.
    NodeRow(NodeIndex),
    /// The same for the narrow row of its charges and grants.
    GrantRow(NodeIndex),
    /// The node's row has changed in a way that is safe to lose.
    DeferredNodeRow(NodeIndex),
    GroupRow(GroupId),
    SiteRow,
    /// Losing the changes so far in a power cut could break a limit.
    NeedsFsync,
    Topology,
    /// The config's bundles or priorities.
    Policy,
    /// A domain's limit or a mode, on which the whole fit depends.
    Constraints,
    /// The budget of the pool with this name.
    PoolBudget(String),
    SteeringOff,
    /// The fit or steering has given the node's GPUs new limits.
    PlannedLimits(NodeIndex),
}
