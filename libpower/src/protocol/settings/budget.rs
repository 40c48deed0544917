//! What the budget of `gpupower budget set` means for the cluster.

use serde::{Deserialize, Serialize};

use crate::units::Watts;

/// The name of that budget's only domain.
pub const BUDGET_DOMAIN: &str = "cluster";

/// Nodes that are powered down or forgotten count in none of the figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct BudgetView {
    pub limit_w: Watts,
    /// Present while a cut holds the cluster lower.
    pub cut_to_w: Option<Watts>,
    /// Each node's.
    pub base_load_w: Watts,
    /// A hostlist.
    pub nodes: String,
    pub node_count: usize,
    /// What the base loads leave of the limit.
    pub gpu_share_w: Watts,
    /// The GPUs that have reported, and the sum of their site limits.
    pub gpus: usize,
    pub site_limits_w: Watts,
    /// The sum of their floors in the default bundle.
    pub floors_w: Watts,
    /// Absent if that depends on the nodes that have not reported.
    pub floors_fit: Option<bool>,
    /// A hostlist of the nodes that have never reported, and what their GPUs are charged until they do.
    pub unreported: String,
    pub unreported_w: Watts,
    /// A hostlist of the other nodes that cannot be lowered: they have no agent, or are not in enforce mode.
    pub not_enforced: String,
}
