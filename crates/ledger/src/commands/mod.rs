//! What admins ask of the ledger. Each command is checked in full before it changes anything.

pub mod assignments;
mod budget;
mod config;
mod cuts;
mod gpu_policy;
mod group_change;
mod groups;
mod maintenance;
pub mod mig;
mod settings;
mod site;
#[cfg(test)]
mod tests;
pub mod topology;

use std::collections::BTreeMap;
use std::time::Duration;

use libpower::job::JobName;
use libpower::policy::Policy;
use libpower::pool::PoolChange;
use libpower::protocol::groups::{GpuPolicy, GroupChange, Terms};
use libpower::protocol::operation::Operation;
use libpower::protocol::settings::{Cut, CutId, SettingsChange};
use libpower::protocol::sync::Mode;
use libpower::units::{JobId, Watts};

use crate::operations::{self, PendingOperation};
use crate::site::Budget;
use crate::{Actor, Ledger, Result, Timing};

#[derive(Clone, Debug)]
pub enum AdminCommand {
    ChangeGroup {
        name: String,
        change: GroupChange,
        terms: Terms,
    },
    /// Sets the limits of single GPUs, within their group's budget.
    SetGpuPolicy {
        policies: Vec<GpuPolicy>,
        dry_run: bool,
    },
    /// Cuts stack, and the lowest holds.
    CutDomain {
        cut: Cut,
        dry_run: bool,
    },
    /// Drops a domain's cuts, scheduled ones too, or only one of them.
    ResetDomain {
        domain: String,
        cut: Option<CutId>,
        dry_run: bool,
    },
    /// Ends the topology's budget, and its cuts.
    RemoveTopology,
    /// One domain over every GPU node, where no file gives a topology.
    SetBudget {
        limit: Watts,
        base_load: Watts,
        dry_run: bool,
    },
    UnsetBudget,
    /// Without a length, it lasts until it is ended.
    StartMaintenance {
        nodes: Vec<String>,
        length: Option<Duration>,
        dry_run: bool,
    },
    EndMaintenance {
        nodes: Vec<String>,
    },
    /// Without nodes, it sets the mode of the cluster and so of every node.
    SetMode {
        mode: Mode,
        nodes: Option<Vec<String>>,
    },
    SetSteering {
        on: bool,
    },
    ReloadConfig {
        policy: Box<Policy>,
        timing: Timing,
        /// By running job. A hook looks the QOS up only while some priority depends on it.
        qos: BTreeMap<JobId, String>,
        /// What the events say of it.
        message: String,
    },
    /// Stops charging silent nodes, and ends what they had.
    ForgetNodes {
        nodes: Vec<String>,
    },
    /// Running jobs keep the rules that they started under. Only a new budget reaches them.
    ChangePools {
        change: PoolChange,
    },
    /// Without a change, the job gets its own options back. With `owner`, it must be that user's job.
    SetJob {
        job: JobName,
        change: Option<SettingsChange>,
        owner: Option<u32>,
    },
    /// `nodes` may name some of a node's GPUs, as in `n2:0-1`. Without a change, the standing setting is dropped.
    SetNodes {
        nodes: Vec<String>,
        change: Option<SettingsChange>,
    },
}

pub fn apply(ledger: &mut Ledger, command: AdminCommand, actor: Actor) -> Result<Operation> {
    let now = actor.now;
    // These are tried against the last fit, which a large site may have put off.
    if let AdminCommand::ChangeGroup { .. }
    | AdminCommand::SetGpuPolicy { .. }
    | AdminCommand::CutDomain { .. }
    | AdminCommand::ResetDomain { .. }
    | AdminCommand::SetBudget { .. }
    | AdminCommand::StartMaintenance { .. } = command
    {
        ledger.refit(now);
    }
    let pending = match command {
        AdminCommand::ChangeGroup {
            name,
            change,
            terms,
        } => groups::change(ledger, &name, change, terms),
        AdminCommand::SetGpuPolicy { policies, dry_run } => {
            gpu_policy::set(ledger, &policies, dry_run)
        }
        AdminCommand::CutDomain { cut, dry_run } => cuts::cut_domain(ledger, cut, dry_run, now),
        AdminCommand::ResetDomain {
            domain,
            cut,
            dry_run,
        } => cuts::reset_domain(ledger, &domain, cut, dry_run, now),
        AdminCommand::RemoveTopology => topology::remove(ledger, now),
        AdminCommand::SetBudget {
            limit,
            base_load,
            dry_run,
        } => {
            let budget = Budget {
                limit_w: limit,
                base_load_w: base_load,
            };
            budget::set(ledger, budget, dry_run, now)
        }
        AdminCommand::UnsetBudget => budget::unset(ledger, now),
        AdminCommand::StartMaintenance {
            nodes,
            length,
            dry_run,
        } => maintenance::start(ledger, &nodes, length, dry_run, actor),
        AdminCommand::EndMaintenance { nodes } => maintenance::end(ledger, &nodes, now),
        AdminCommand::SetMode { mode, nodes } => {
            site::set_mode(ledger, mode, nodes.as_deref(), now)
        }
        AdminCommand::ReloadConfig {
            policy,
            timing,
            qos,
            message,
        } => config::reload(ledger, *policy, timing, &qos, message, now),
        AdminCommand::SetSteering { on } => site::set_steering(ledger, on),
        AdminCommand::ForgetNodes { nodes } => site::forget_nodes(ledger, &nodes, now),
        AdminCommand::ChangePools { change } => settings::change_pools(&mut ledger.cluster, change),
        AdminCommand::SetJob { job, change, owner } => {
            settings::set_job(&mut ledger.cluster, job, change, owner)
        }
        AdminCommand::SetNodes { nodes, change } => {
            settings::set_nodes(&mut ledger.cluster.nodes, &nodes, change)
        }
    }?;
    Ok(record(ledger, pending, actor))
}

/// Logs a change and starts to follow it. A dry run is complete at once.
fn record(ledger: &mut Ledger, pending: PendingOperation, actor: Actor) -> Operation {
    if pending.operation.dry_run {
        let mut operation = pending.operation;
        operation.status.ok &= operation.node_statuses.values().all(|status| status.ok);
        operation.completed = true;
        return operation;
    }
    ledger.log_admin_change(actor, pending.event.clone());
    operations::start(ledger, pending, actor.now)
}
