//! The commands that load and remove the topology. No slip in a file may lift a limit.

#[cfg(test)]
mod tests;

use libpower::hostlist::fold;
use libpower::protocol::settings::BUDGET_DOMAIN;
use libpower::text::{count, join};
use libpower::topology::{NodeId, Topology};
use libpower::units::Timestamp;

use super::cuts;
use crate::cluster::Cluster;
use crate::operations::{Awaited, PendingOperation};
use crate::site::FileNotes;
use crate::{Actor, Ledger, Refusal, Result};

/// What `server.topology` leads to.
#[derive(Clone, Debug)]
pub enum ConfiguredTopology {
    NotSet,
    /// With the reason.
    Unreadable(String),
    File {
        topology: Topology,
        /// A hostlist.
        without_base_load: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reload {
    /// By a command, whose caller sees a refusal.
    Asked,
    /// The same, but the new topology may lift limits.
    Forced,
    /// By a start. A refusal stays in the status until a topology is loaded.
    Unattended,
}

pub fn load(
    ledger: &mut Ledger,
    configured: ConfiguredTopology,
    reload: Reload,
    actor: Actor,
) -> Result<()> {
    let site = &mut ledger.cluster.site;
    if site.settings().budget.is_some() && matches!(configured, ConfiguredTopology::NotSet) {
        site.set_file_notes(FileNotes::default());
        return Ok(());
    }
    let (topology, notes) = match checked(&ledger.cluster, configured, reload, actor.now) {
        Ok(loaded) => loaded,
        Err(Refusal(why)) => {
            if reload == Reload::Unattended {
                ledger.cluster.site.note_refusal(&why);
            }
            refuse!("{why}\nThe old topology stays in force");
        }
    };
    ledger.cluster.site.set_file_notes(notes);
    set(ledger, topology, actor);
    Ok(())
}

fn checked(
    cluster: &Cluster,
    configured: ConfiguredTopology,
    reload: Reload,
    now: Timestamp,
) -> Result<(Topology, FileNotes)> {
    let mut notes = FileNotes::default();
    match configured {
        ConfiguredTopology::Unreadable(why) => Err(Refusal(why)),
        // With [dps], the site has handed its limits to DPS.
        ConfiguredTopology::NotSet if cluster.site.has_topology() && !cluster.policy.under_dps => {
            refuse!(
                "gpupower.toml no longer sets server.topology; set it again and run `gpupower \
                 topology reload`, or end the budget with `gpupower topology remove`"
            )
        }
        ConfiguredTopology::NotSet => Ok((Topology::default(), notes)),
        ConfiguredTopology::File {
            topology,
            without_base_load,
        } => {
            if reload != Reload::Forced {
                check_lifts_nothing(cluster, &topology, now)?;
            }
            notes.without_base_load = without_base_load;
            Ok((topology, notes))
        }
    }
}

fn check_lifts_nothing(cluster: &Cluster, new: &Topology, now: Timestamp) -> Result<()> {
    let old = cluster.site.topology();
    if let Some(budget) = cluster.site.settings().budget
        && !budget.is_kept_by(new, old)
    {
        refuse!(
            "the file would lift the budget of {} that `gpupower budget set` has made; keep the \
             domain {BUDGET_DOMAIN} with its limit, nodes and base load, as `gpupower topology \
             init` prints them, or run `gpupower topology reload --force` if you mean that",
            budget.limit_w
        );
    }
    let (mut dropped, mut unlimited) = (Vec::new(), Vec::new());
    for node in cluster.nodes.iter() {
        let has_reported = node.driver.is_some() || node.last_report.is_some() && !node.absent;
        let Some(old_id) = node.topology_id.filter(|_| has_reported) else {
            continue;
        };
        match new.node_id(&node.name) {
            None => dropped.push(&node.name),
            Some(id) if is_limited(old, old_id) && !is_limited(new, id) => {
                unlimited.push(&node.name);
            }
            Some(_) => {}
        }
    }
    let mut lifts = Vec::new();
    if !dropped.is_empty() {
        let nodes = fold(dropped);
        lifts.push(format!("leaves out {nodes}, which would leave the budget"));
    }
    if !unlimited.is_empty() {
        lifts.push(format!("has no limit above {}", fold(unlimited)));
    }
    for view in cluster.site.cuts_void_under(new, now) {
        let (cut, domain) = (cuts::describe(&cluster.site, &view, now), &view.cut.domain);
        lifts.push(format!("has no limit for {domain}, which would end {cut}"));
    }
    if !lifts.is_empty() {
        refuse!(
            "the new topology {}; mend the file, or run `gpupower topology reload --force` if you \
             mean that",
            join(lifts, ", and ")
        );
    }
    Ok(())
}

fn is_limited(topology: &Topology, node: NodeId) -> bool {
    let mut above = topology.ancestors(node).into_iter();
    above.any(|domain| topology.domains()[domain.index()].limit_w.is_some())
}

pub fn set(ledger: &mut Ledger, topology: Topology, actor: Actor) {
    let site = &ledger.cluster.site;
    if topology == *site.topology() && site.settings().budget.is_none() {
        return;
    }
    let domains = count(topology.domains().len(), "domain");
    let nodes = count(topology.nodes().len(), "node");
    ledger.log_admin_change(actor, format!("loaded a topology of {domains} and {nodes}"));
    for view in ledger.cluster.site.set_topology(topology, actor.now) {
        let cut = cuts::describe(&ledger.cluster.site, &view, actor.now);
        let domain = &view.cut.domain;
        ledger.log_admin_change(actor, format!("dropped {cut} with the limit of {domain}"));
    }
}

pub fn remove(ledger: &mut Ledger, now: Timestamp) -> Result<PendingOperation> {
    let site = &ledger.cluster.site;
    if site.settings().budget.is_some() {
        refuse!("no topology file is in force; `gpupower budget unset` ends this budget");
    }
    if !site.has_topology() {
        refuse!("there is no topology to remove");
    }
    let message = "removed the topology".to_owned();
    Ok(clear(ledger, "topology-remove", message, now))
}

/// Ends the budget and its cuts.
pub fn clear(
    ledger: &mut Ledger,
    operation_type: &str,
    mut message: String,
    now: Timestamp,
) -> PendingOperation {
    let cluster = &mut ledger.cluster;
    let dropped = cluster.site.set_topology(Topology::default(), now);
    cluster.site.set_file_notes(FileNotes::default());
    for view in &dropped {
        let cut = cuts::describe(&cluster.site, view, now);
        message += &format!(", and {cut} of {}", view.cut.domain);
    }
    let mut pending = PendingOperation::new(operation_type, message);
    pending.operation.cuts = dropped;
    for node in cluster.nodes.iter() {
        if node.topology_id.is_some() && node.has_agent {
            pending.awaited.push(Awaited::node(node.index));
        }
    }
    pending
}
