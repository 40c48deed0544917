//! A node's GPUs by its own record, for a site without a server.

use super::Record;
use crate::allocation::allocations_on;
use crate::protocol::gpus::{GpuView, Surroundings};
use crate::protocol::sync::GpuState;

impl Record {
    pub fn gpu_views(&self, node: &str) -> Vec<GpuView> {
        let mut views = Vec::new();
        for gpu in &self.inventory.gpus {
            let surroundings = Surroundings {
                node,
                allocations: allocations_on(self.open_allocations(), &gpu.uuid),
                slurm_order: &self.inventory.slurm_order,
                mig_inventory: self
                    .mig_inventory
                    .as_ref()
                    .and_then(|mig| mig.of(&gpu.uuid)),
            };
            let state = self.state(&gpu.uuid);
            views.push(surroundings.view(gpu, state.unwrap_or(&GpuState::default())));
        }
        views
    }
}
