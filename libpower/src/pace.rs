//! The former names of the agent's side of a sync.

pub use crate::converge::{AGENT_PATIENCE as PATIENCE, AgentSyncState as Pace};
