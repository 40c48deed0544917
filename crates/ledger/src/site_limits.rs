//! Follows the GPUs' site limits, and keeps them for a node that loses its record.

use libpower::protocol::sync::GpuState;
use libpower::units::Timestamp;

use crate::Ledger;

impl Ledger {
    /// A node without its record takes gpupower's own limits for the site's. If a GPU is still at the limit
    /// that it last reported, under this node's name or an earlier one, what it was found with is put back.
    pub(super) fn recall_found(&mut self, place: usize, states: &mut [GpuState], now: Timestamp) {
        for state in states {
            let mut own = self.nodes[place].gpus.iter();
            let Some(slot) = own.position(|gpu| gpu.info.uuid == state.uuid) else {
                continue;
            };
            let gpu = &self.nodes[place].gpus[slot];
            // This spares a large site's first start a search of all nodes for each GPU.
            if state.site_limit() >= gpu.info.default_limit && gpu.state.found_limit.is_none() {
                continue;
            }
            let others = self.nodes.iter().flat_map(|node| &node.gpus);
            let earlier = std::iter::once(gpu).chain(others).find(|earlier| {
                earlier.info.uuid == state.uuid
                    && earlier.state.found_limit.is_some()
                    && [earlier.configured(), earlier.grant].contains(&state.configured())
            });
            let Some(earlier) = earlier.filter(|_| state.reading.is_some()) else {
                continue;
            };
            state.found_limit = earlier.state.found_limit;
            state.found_profiles = earlier.state.found_profiles;
            let live = &mut self.nodes[place].gpus[slot].live;
            if !std::mem::replace(&mut live.is_found_lost, true) {
                self.reissue(place, now);
            }
        }
    }

    /// Logs the site limits that these states change. Returns whether any GPU's bounds have changed.
    pub(super) fn note_site_limits(
        &mut self,
        place: usize,
        states: &[GpuState],
        now: Timestamp,
    ) -> bool {
        let (mut has_changed, mut lines) = (false, Vec::new());
        let node = &self.nodes[place];
        for gpu in &node.gpus {
            let Some(new) = states.iter().find(|state| state.uuid == gpu.info.uuid) else {
                continue;
            };
            let (old_limit, new_limit) = (gpu.state.site_limit(), new.site_limit());
            has_changed |= (old_limit, gpu.state.lowered_to) != (new_limit, new.lowered_to);
            if let (Some(old), Some(new)) = (old_limit, new_limit)
                && old != new
                && !self.policy.under_dps
            {
                lines.push(format!(
                    "the site limit of GPU {} on {} went from {old} to {new}, because something else set the GPU",
                    gpu.info.index, node.name
                ));
            }
        }
        for line in lines {
            self.log_own(now, line);
        }
        has_changed
    }
}
