//! What Slurm knows of nodes that do not report: that they are powered down, or have rebooted.

use std::collections::HashMap;
use std::time::Duration;

use libpower::job::NodePower;
use libpower::units::Timestamp;

use super::ReconcileSnapshot;
use crate::Ledger;
use crate::node_index::NodeIndex;
use crate::nodes::NodeEntry;

/// slurmctld works a boot time out afresh from the uptime whenever slurmd registers, so it wavers.
const SAME_BOOT_MS: u64 = 5000;

/// Whether Slurm must be asked about the node. A reboot shows only against an earlier boot time.
pub fn is_needed(node: &NodeEntry) -> bool {
    node.topology_id.is_some() && (node.is_silent() || node.slurm_boot.is_none())
}

pub fn take(
    ledger: &mut Ledger,
    snapshot: &ReconcileSnapshot,
    shown: &HashMap<String, NodePower>,
    now: Timestamp,
) {
    let nodes = ledger.cluster.nodes.iter();
    let budgeted = nodes.filter(|node| node.topology_id.is_some());
    for index in Vec::from_iter(budgeted.map(|node| node.index)) {
        let node = &ledger.cluster.nodes[index];
        match shown.get(&node.name) {
            Some(NodePower::Down) if snapshot.silent_nodes.contains(&node.name) => {
                note_powered_down(ledger, index, now);
            }
            Some(NodePower::BootedAt(at)) => note_boot(ledger, index, *at, now),
            _ => {}
        }
        let node = &ledger.cluster.nodes[index];
        if node.has_rebooted && node.is_silent() {
            ledger.gate.charge_for_reboot(node);
            ledger.cluster.nodes.mark_present(index);
        }
    }
}

fn note_powered_down(ledger: &mut Ledger, index: NodeIndex, now: Timestamp) {
    let node = &ledger.cluster.nodes[index];
    // An engineer may power it on again at any time.
    if node.is_silent() && !node.absent && !ledger.cluster.maintenance.is_handed_over(index) {
        let name = &node.name;
        let message =
            format!("{name} is powered down, so the budget counts nothing for it until it reports");
        ledger.cluster.mark_absent(index, now);
        ledger.log(now, message);
    }
}

fn note_boot(ledger: &mut Ledger, index: NodeIndex, at: Timestamp, now: Timestamp) {
    let node = &ledger.cluster.nodes[index];
    let is_news = match node.slurm_boot {
        Some(known) if known.0.abs_diff(at.0) <= SAME_BOOT_MS => return,
        Some(known) => !has_reported_from(node, at, known),
        // With no boot time to compare, only the clocks of the server and of slurmctld can tell.
        None => node.last_report.is_some_and(|heard| heard < at),
    };
    // A node that has never reported, or was forgotten, has no limits that a reboot could reset.
    let is_news = is_news && !node.gpus.is_empty();
    if is_news && node.is_silent() {
        let message = format!(
            "{} has rebooted, so the budget counts it at its default limits until it reports",
            node.name
        );
        ledger.log(now, message);
    }
    ledger.cluster.nodes.set_slurm_boot(index, at, is_news);
}

/// Whether the uptime in the node's last report points to this boot, and not to the earlier one.
fn has_reported_from(node: &NodeEntry, boot: Timestamp, earlier: Timestamp) -> bool {
    let (Some(heard), Some(uptime)) = (node.last_report, &node.uptime) else {
        return false;
    };
    let booted = heard - Duration::from_nanos(uptime.uptime_ns);
    // Where the two clocks disagree, the report matches neither boot and counts as the older.
    booted.0.abs_diff(boot.0) <= 2 * SAME_BOOT_MS
        && booted.0.abs_diff(boot.0) < booted.0.abs_diff(earlier.0)
}
