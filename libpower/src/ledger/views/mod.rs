//! What the ledger shows to people and scripts.

mod gpus;
mod groups;
mod pools;
mod status;
mod usage;

pub use gpus::{GpuView, NodeView};
pub use groups::GroupView;
pub use pools::PoolView;
pub use status::{DomainView, GroupTrouble, NodeCharge, NodeTrouble, StatusView, TopologyView};
