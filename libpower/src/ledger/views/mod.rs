//! What the ledger shows to people and scripts.

mod details;
mod gpus;
mod groups;
mod inventory;
pub mod metrics;
mod pools;
mod status;
mod usage;
pub mod web;

pub use details::{GpuDetails, Workload};
pub use gpus::{GpuView, NodeView, PartitionView};
pub use groups::GroupView;
pub use inventory::{
    Assignment, Assignments, GpuFilter, GpuPage, GpuStatus, GpuStatusError, Summary, Tally, Usage,
};
pub use pools::PoolView;
pub use status::{DomainView, GroupTrouble, NodeCharge, NodeTrouble, StatusView, TopologyView};
