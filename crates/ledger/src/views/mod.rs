//! What the ledger shows to nodes, people and scripts. Every view is a function of a borrowed [`Ledger`].

mod budget;
mod config;
mod desired;
mod details;
mod domains;
mod gpus;
mod groups;
mod jobs;
mod maintenance;
mod meters;
pub mod metrics;
pub(crate) mod mig_plan;
mod mig_progress;
mod pilot;
mod pools;
mod preview;
mod prices;
mod queue;
mod search;
mod status;
mod troubles;
pub mod web;

use std::collections::BTreeSet;

use libpower::pool::Pools;
use libpower::protocol::settings::CutView;
use libpower::topology::Topology;
use libpower::units::Timestamp;

use crate::{Ledger, Result};

pub use crate::site::CutWindow;
pub use budget::budget;
pub(crate) use budget::budget_in;
pub use config::{broken_config, config};
pub use desired::desired_state;
pub use details::gpu_details;
pub use domains::topology_view;
pub use gpus::{counts_modules, gpus, installed_gpus, nodes, selected_nodes};
pub use groups::{groups, latest_operation, operation};
pub use jobs::{
    add_running_jobs, awaits_totals, has_unfinished_ending, jobs_without_allocations,
    open_allocations, privacy_of, runs_with_gpus, silent_nodes_of,
};
pub use meters::metered_base_load;
pub use mig_plan::mig_plan;
pub use mig_progress::{is_partitioning, mig_change, mig_work, partitioned_nodes};
pub use pilot::{is_observing, pilot_sample};
pub use pools::pool_views;
pub use preview::{
    doubts, job_setting, losses, losses_without_steering, node_settings, nodes_of_job,
};
pub use prices::{Card, NodePrices};
pub use queue::{JobWatts, QueueSnapshot, queue_snapshot};
pub use search::{GpuSearch, find_gpus};
pub use status::{status, steering};

pub fn topology(ledger: &Ledger) -> &Topology {
    ledger.cluster.site.topology()
}

pub fn has_topology(ledger: &Ledger) -> bool {
    ledger.cluster.site.has_topology()
}

/// The cuts of one domain or of all, those in force first.
pub fn cuts(ledger: &Ledger, domain: Option<&str>, now: Timestamp) -> Result<Vec<CutView>> {
    let site = &ledger.cluster.site;
    let mut cuts = site.cut_views(now);
    if let Some(name) = domain {
        site.known_domain(name)?;
        cuts.retain(|view| view.cut.domain == name);
    }
    Ok(cuts)
}

/// Every window of every cut that reaches into this time, by cut and then in order.
pub fn cut_windows(ledger: &Ledger, from: Timestamp, until: Timestamp) -> Vec<CutWindow> {
    ledger.cluster.site.cut_windows(from, until)
}

/// The time zones that cuts name, and whose rules the ledger has not been given.
pub fn missing_time_zones(ledger: &Ledger) -> BTreeSet<String> {
    ledger.cluster.site.settings().cuts.missing_zones()
}

pub fn pools(ledger: &Ledger) -> &Pools {
    ledger.cluster.site.pools()
}

pub fn node_count(ledger: &Ledger) -> usize {
    ledger.cluster.nodes.iter().len()
}

/// Whether agents that are alive may not yet have reported since the server started.
pub fn is_warming_up(ledger: &Ledger) -> bool {
    ledger.gate.is_warming_up()
}
