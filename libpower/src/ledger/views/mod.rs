//! What the ledger shows to people and scripts.

mod gpus;
mod groups;
mod status;

pub use gpus::{GpuView, NodeView};
pub use groups::GroupView;
pub use status::{DomainView, GroupTrouble, NodeCharge, NodeTrouble, StatusView, TopologyView};
