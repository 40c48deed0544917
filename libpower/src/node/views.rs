//! A node's GPUs by its own record, for a site without a server.

use super::Record;
use crate::gpu::Gpu;
use crate::hold::holders;
use crate::protocol::gpus::{GpuView, Surroundings};
use crate::protocol::sync::GpuState;

impl Record {
    pub fn gpu_views(&self, node: &str) -> Vec<GpuView> {
        let view = |gpu: &Gpu| {
            let state = self.state(&gpu.uuid);
            let surroundings = Surroundings {
                node,
                holds: holders(self.open_holds(), &gpu.uuid),
                slurm_order: &self.inventory.slurm_order,
                survey: self.survey.as_ref().and_then(|survey| survey.of(&gpu.uuid)),
            };
            surroundings.view(gpu, state.unwrap_or(&GpuState::default()))
        };
        self.inventory.gpus.iter().map(view).collect()
    }
}
