//! A node's side of `--gpu-power-slowdown`: which ceiling each GPU should have, and the signals that it reports.

use std::collections::BTreeMap;

use super::Record;
use crate::allocation::NodeAllocation;
use crate::clock::NodeTime;
use crate::effective::EffectiveRequest;
use crate::gpu::Gpu;
use crate::policy::Policy;
use crate::protocol::sync::Mode;
use crate::saving::{GpuLoad, Saving, Setting, Signals};
use crate::units::{GpuIndex, JobId, Megahertz, Milliwatts};

const NO_AGENT: &str = "this node runs no gpupower agent";
const UNDER_DPS: &str = "DPS owns the GPUs' settings";
const OWN_CLOCKS: &str = "the job sets its own clocks with --gpu-freq";
const STUCK: &str = "the driver failed to lift a ceiling on a GPU's clock, so the job may be slow; an admin finds \
                     more in `gpupower status`";
/// The energy counter moves in steps of up to 100 ms.
const SHORTEST_MEAN_NS: u64 = 150_000_000;

impl Record {
    pub(crate) fn ceilings(&self) -> BTreeMap<String, Megahertz> {
        let gpus = self.gpu_records.iter();
        BTreeMap::from_iter(gpus.filter_map(|(uuid, gpu)| Some((uuid.clone(), gpu.ceiling?))))
    }

    pub fn gpus_with_ceilings(&self) -> Vec<GpuIndex> {
        let gpus = self.inventory.gpus.iter();
        let locked = gpus.filter(|gpu| self.gpu_record(&gpu.uuid).ceiling.is_some());
        locked.map(|gpu| gpu.index).collect()
    }

    /// Call it before a step that sets the clocks itself, since lifting a ceiling later would undo them.
    pub fn yield_clocks(&mut self, job: JobId) {
        if let Some(allocation) = self.allocation_of_mut(job) {
            allocation.clock_obstacle = Some(OWN_CLOCKS.to_owned());
        }
    }

    pub(crate) fn give_up_clocks(&mut self, uuid: &str, why: &str) {
        for allocation in self.open_allocations_mut().filter(|it| it.has_gpu(uuid)) {
            allocation.clock_obstacle = Some(why.to_owned());
        }
    }

    /// A ceiling that could not be lifted slows every job on the GPU, whatever it asked for.
    pub(crate) fn note_stuck_ceiling(&mut self, uuid: &str) {
        for allocation in self.open_allocations_mut().filter(|it| it.has_gpu(uuid)) {
            allocation.has_asked = true;
            allocation.add_notice(STUCK.to_owned());
        }
    }

    /// Notes in the GPU's allocation what its job wants of the clocks, and gives the ceiling that follows.
    pub(crate) fn follow_search(
        &mut self,
        uuid: &str,
        own_policy: &Policy,
        is_agent: bool,
    ) -> Option<Megahertz> {
        let (policy, mode) = (self.desired.policy_or(own_policy), self.desired.mode);
        let mut open = self
            .allocations
            .iter_mut()
            .filter(|it| it.is_open() && !it.awaits_job_policy);
        let allocation = open.find(|it| it.gpu(uuid).is_some_and(|gpu| !gpu.shared))?;
        let effective = EffectiveRequest::on_gpu(allocation, &allocation.job_policy, uuid);
        let is_asked = effective.request.slowdown.is_some() || effective.request.bundle.is_some();
        let may_have_settings =
            !allocation.settings_withdrawn && allocation.job_policy.refusal.is_none();
        let bound = policy.slowdown_for(effective).filter(|_| may_have_settings);
        let obstacle = match mode {
            _ if policy.under_dps => Some(UNDER_DPS.to_owned()),
            _ if !is_agent => Some(NO_AGENT.to_owned()),
            Mode::Enforce => allocation.clock_obstacle.clone(),
            _ => Some(format!("the node is in {mode} mode")),
        };
        let mut settings = self.desired.clock_settings.iter();
        let setting = match settings.find(|(id, _)| *id == allocation.id) {
            Some((_, setting)) if bound.is_some() && obstacle.is_none() => *setting,
            _ => Setting::default(),
        };
        let gpu = allocation.gpu_mut(uuid)?;
        if bound.is_some() || gpu.saving.is_some() {
            let saving = gpu.saving.get_or_insert_with(|| Box::new(Saving::new()));
            saving.take(setting);
            (saving.bound, saving.obstacle) = (bound, obstacle.clone());
        }
        if let (Some(_), Some(why), true) = (bound, obstacle, is_asked) {
            let warning = format!("--gpu-power-slowdown does nothing, because {why}");
            if !gpu.warnings.contains(&warning) {
                gpu.warnings.push(warning);
            }
        }
        setting.ceiling
    }

    pub(crate) fn note_ceiling(&mut self, uuid: &str, ceiling: Option<Megahertz>, now: &NodeTime) {
        let gpu = self.gpu_record_mut(uuid);
        (gpu.ceiling, gpu.ceiling_written_ns) = (ceiling, now.uptime.uptime_ns);
    }

    pub(crate) fn takes_part_in_search(&self, uuid: &str) -> bool {
        let saving =
            |open: &NodeAllocation| Some(open.gpu(uuid)?.saving.as_ref()?.obstacle.is_none());
        self.open_on(uuid).any(|open| saving(open) == Some(true))
    }

    /// Ends one sample of the GPU and begins the next. `energy_mj` is its counter as just read.
    pub(crate) fn signals(
        &mut self,
        gpu: &Gpu,
        load: GpuLoad,
        energy_mj: Option<u64>,
        now: &NodeTime,
    ) -> Signals {
        let is_searching = self.takes_part_in_search(&gpu.uuid);
        let record = self.gpu_record_mut(&gpu.uuid);
        let now_ns = now.uptime.uptime_ns;
        // A module's energy says little of one GPU's draw.
        let energy_mj =
            energy_mj.filter(|_| gpu.module.is_none_or(|module| !module.has_the_counter));
        let (last_ns, last_mj) = record
            .last_sample
            .replace((now_ns, energy_mj))
            .unwrap_or((now_ns, None));
        let length_ns = now_ns.saturating_sub(last_ns);
        let mut signals = Signals {
            is_held_back: load.is_held_back(record.ceiling) == Some(true),
            ..Signals::default()
        };
        if let (Some(energy_mj), Some(last_mj)) = (energy_mj, last_mj)
            && energy_mj > last_mj
            && length_ns >= SHORTEST_MEAN_NS
        {
            let mean_mw = (energy_mj - last_mj) as f64 * 1e9 / length_ns as f64;
            signals.mean_draw = Some(Milliwatts(mean_mw as u32));
        }
        if !is_searching {
            return signals;
        }
        Signals {
            clock: load.clock,
            memory_pct: load.memory_pct,
            pipes: load.pipes,
            dram: load.dram,
            ceiling: record.ceiling,
            is_unsettled: record.ceiling_written_ns > last_ns + length_ns / 4,
            has_other_clocks: load.has_clock_setting && record.ceiling.is_none(),
            ..signals
        }
    }
}
