//! Follows the GPUs' site limits, and keeps them for a node that loses its record.

use libpower::protocol::sync::GpuState;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::gpu_ref::gpus_of;
use crate::node_index::NodeIndex;

/// A node without its record takes gpupower's own limits for the site's. If a GPU is still at the limit
/// that it last reported, under this node's name or an earlier one, what it was found with is put back.
pub fn recall(ledger: &mut Ledger, index: NodeIndex, states: &mut [GpuState]) {
    for state in states.iter_mut().filter(|state| state.reading.is_some()) {
        let node = &ledger.cluster.nodes[index];
        let Some((slot, gpu)) = node.find(&state.uuid) else {
            continue;
        };
        // gpupower has not lowered such a GPU.
        if state.site_limit() >= gpu.info.default_limit && gpu.state.found_limit.is_none() {
            continue;
        }
        let holders = ledger.cluster.nodes.with_gpu(&state.uuid);
        let earlier = gpus_of(ledger, node)
            .chain(holders.flat_map(|holder| gpus_of(ledger, holder)))
            .find(|earlier| {
                earlier.entry.info.uuid == state.uuid
                    && earlier.entry.state.found_limit.is_some()
                    && [earlier.entry.configured(), earlier.gate.grant]
                        .contains(&state.configured())
            });
        if let Some(earlier) = earlier {
            state.found_limit = earlier.entry.state.found_limit;
            state.found_profiles = earlier.entry.state.found_profiles;
            ledger.cluster.nodes.mark_found_lost(slot);
        }
    }
}

/// Logs the site limits that these states change. Under DPS, another writer is no news.
pub fn log_changes(ledger: &mut Ledger, index: NodeIndex, states: &[GpuState], now: Timestamp) {
    if ledger.cluster.policy.under_dps {
        return;
    }
    for state in states {
        let node = &ledger.cluster.nodes[index];
        if let Some((_, gpu)) = node.find(&state.uuid)
            && let (Some(old), Some(new)) = (gpu.state.site_limit(), state.site_limit())
            && old != new
        {
            let message = format!(
                "the site limit of GPU {} on {} went from {old} to {new}, because something else set the GPU",
                gpu.info.index, node.name
            );
            ledger.log(now, message);
        }
    }
}
