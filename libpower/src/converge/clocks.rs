//! Samples a GPU's load, and sets or lifts the ceiling on its clock.

use super::machine::{LoadDetail, NodeStorage};
use super::plan::Aligner;
use crate::gpu::Gpu;
use crate::node::Record;
use crate::protocol::sync::GpuState;
use crate::units::Megahertz;

impl<D: NodeStorage> Aligner<'_, D> {
    pub(super) fn sample(&self, gpu: &Gpu, state: &mut GpuState, record: &mut Record) {
        let uuid = &gpu.uuid;
        let grant = record.desired.grant(uuid);
        let detail = if record.takes_part_in_search(uuid) {
            LoadDetail::All
        } else if grant.is_some_and(|it| it.is_for_admin_group || !it.allocations.is_empty()) {
            LoadDetail::Clock
        } else {
            LoadDetail::Utilization
        };
        let load = self.driver.load(gpu, detail);
        let now = self.writer.system.now();
        if detail == LoadDetail::All
            && state.reading.is_some()
            && load.clock.and(load.utilization_pct).is_none()
        {
            record.give_up_clocks(
                uuid,
                "the driver does not tell this GPU's clock and utilization",
            );
        }
        let read = self.energies.iter().find(|(sampled, ..)| sampled == uuid);
        let (energy_mj, read_at) = match read {
            Some((_, energy_mj, read_at)) => (*energy_mj, read_at),
            None => (None, &now),
        };
        state.utilization_pct = load.utilization_pct;
        state.signals = record.signals(gpu, load, energy_mj, read_at);
        record.note_utilization(uuid, load.utilization_pct, &now);
    }

    /// Only the agent sets a ceiling. Any writer lifts one that no search wants any more.
    pub(super) fn align_clock(
        &self,
        gpu: &Gpu,
        state: &mut GpuState,
        saved: &mut Record,
        record: &mut Record,
    ) {
        if self.freshness.is_none() {
            return;
        }
        let (uuid, writer) = (&gpu.uuid, self.writer);
        let wanted = record.follow_search(uuid, writer.policy, writer.is_agent);
        let before = record.gpu_record(uuid).ceiling;
        if wanted == before {
            return;
        }
        if let Some(ceiling) = wanted {
            let Err(why) = self.set_ceiling(gpu, ceiling, saved, record) else {
                return;
            };
            self.log(gpu, &why);
            record.give_up_clocks(uuid, &why);
            record.follow_search(uuid, writer.policy, writer.is_agent);
        }
        match self.driver.set_clock_ceiling(gpu, None) {
            // A GPU that cannot be locked cannot be unlocked either.
            Err(why) if before.is_some() => {
                record.note_stuck_ceiling(uuid);
                state.fault = Some(why);
            }
            _ => record.note_ceiling(uuid, None, &writer.system.now()),
        }
    }

    fn set_ceiling(
        &self,
        gpu: &Gpu,
        ceiling: Megahertz,
        saved: &mut Record,
        record: &mut Record,
    ) -> Result<(), String> {
        record.note_ceiling(&gpu.uuid, Some(ceiling), &self.writer.system.now());
        let stored = self.writer.disk.save(saved, record);
        stored.map_err(|error| format!("the ceiling cannot be saved: {error}"))?;
        saved.clone_from(record);
        self.driver.set_clock_ceiling(gpu, Some(ceiling))
    }
}
