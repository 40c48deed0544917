//! Nodes and their GPUs, as lists show them.

use serde::{Deserialize, Serialize};

use super::gpu_filter::{Assignment, GpuStatus, Occupancy, Summary};
use super::sync::{GpuState, Mode};
use crate::allocation::NodeAllocation;
use crate::gpu::mig::{GpuMigInfo, profile_name};
use crate::gpu::{DetectedSlice, Gpu, Inventory, SlurmDevice};
use crate::units::{GpuIndex, JobId, Milliwatts, Timestamp, Watts};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GpuView {
    pub node: String,
    pub index: GpuIndex,
    pub uuid: String,
    pub model: String,
    /// The enforced limit, as last read.
    pub limit_w: Option<Watts>,
    pub min_w: Option<Watts>,
    pub max_w: Option<Watts>,
    /// The factory's limit, of which shares such as 85% are taken.
    pub default_w: Option<Watts>,
    /// No job or budget goes above it.
    pub site_limit_w: Option<Watts>,
    /// The limit of the GPU's whole Grace module, with its CPU and memory.
    pub module_limit_w: Option<Watts>,
    /// Absent unless an agent keeps it fresh.
    pub draw_w: Option<Watts>,
    pub enforced_profiles: Vec<String>,
    /// The standing setting from `gpupower set`.
    pub node_setting: Option<String>,
    pub group: Option<String>,
    pub jobs: Vec<JobId>,
    /// What the server has granted and why, where it governs the GPU.
    pub granted_w: Option<Watts>,
    pub reason: Option<String>,
    pub fault: Option<String>,
    pub state: GpuStatus,
    pub assignment: Assignment,
    /// From the agent. NVML has none for a GPU in MIG mode.
    pub utilization_pct: Option<u8>,
    pub partitions: Vec<PartitionView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PartitionView {
    /// Its place in the GPU's list, as `nvidia-smi -L` shows it.
    pub index: u32,
    pub uuid: String,
    /// Such as `3g.40gb`.
    pub profile: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    /// These three come from the agent.
    pub memory_mib: Option<u64>,
    pub encoders: Option<u32>,
    pub decoders: Option<u32>,
    pub assigned: bool,
    /// The admin's group that has it.
    pub group: Option<String>,
    pub jobs: Vec<JobId>,
}

/// What a GPU's view needs to know of its node.
pub struct Surroundings<'a> {
    pub node: &'a str,
    pub allocations: Vec<&'a NodeAllocation>,
    pub slurm_order: &'a [Option<SlurmDevice>],
    pub mig_inventory: Option<&'a GpuMigInfo>,
}

impl Surroundings<'_> {
    fn partition(&self, gpu: &Gpu, slice: &DetectedSlice, index: u32) -> PartitionView {
        let sizes = self.mig_inventory.map_or(&[][..], |mig| &mig.sizes);
        let size = sizes.iter().find(|(uuid, _)| *uuid == slice.uuid);
        let allocations = self.allocations.iter();
        let tenants =
            allocations.filter(|it| has_partition(it, gpu, &slice.uuid, self.slurm_order));
        let jobs: Vec<JobId> = tenants.map(|allocation| allocation.job.id).collect();
        PartitionView {
            index,
            uuid: slice.uuid.clone(),
            profile: profile_name(&slice.name).to_owned(),
            gpu_instance: slice.gpu_instance,
            compute_instance: slice.compute_instance,
            memory_mib: size.map(|(_, size)| size.memory_mib),
            encoders: size.map(|(_, size)| size.encoders),
            decoders: size.map(|(_, size)| size.decoders),
            assigned: !jobs.is_empty(),
            group: None,
            jobs,
        }
    }

    /// The GPU as its node knows it, without groups and grants.
    pub fn view(&self, gpu: &Gpu, state: &GpuState) -> GpuView {
        let slices = gpu.slices.iter().zip(0..);
        let partitions = Vec::from_iter(slices.map(|(slice, at)| self.partition(gpu, slice, at)));
        let allocations = self.allocations.iter().copied();
        let assignment = Assignment::by_jobs(gpu, assigned_among(&partitions), allocations);
        let reading = state.reading.unwrap_or_default();
        GpuView {
            node: self.node.to_owned(),
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            model: gpu.model.clone(),
            limit_w: reading.enforced_watts(),
            min_w: gpu.range.map(|range| range.min),
            max_w: gpu.range.map(|range| range.max),
            default_w: gpu.default_limit,
            site_limit_w: state.site_limit(),
            module_limit_w: reading.module_limit.map(Milliwatts::round_up),
            draw_w: reading.draw.map(Milliwatts::round_down),
            enforced_profiles: reading.enforced_profiles.names(),
            group: None,
            jobs: self.allocations.iter().map(|it| it.job.id).collect(),
            granted_w: None,
            node_setting: None,
            reason: None,
            fault: state.fault.clone(),
            state: GpuStatus::of(false, state.fault.is_some(), assignment),
            assignment,
            utilization_pct: state.utilization_pct,
            partitions,
        }
    }
}

fn assigned_among(partitions: &[PartitionView]) -> u32 {
    partitions.iter().filter(|it| it.assigned).count() as u32
}

impl GpuView {
    pub fn usage(&self) -> Occupancy {
        Occupancy {
            state: self.state,
            assignment: self.assignment,
            partitions: self.partitions.len() as u32,
            partitions_assigned: assigned_among(&self.partitions),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct NodeView {
    pub node: String,
    /// The gpupower release that last reported. Empty if none has.
    pub version: String,
    pub agent_alive: bool,
    pub last_report_ms: Option<Timestamp>,
    /// Powered down or forgotten.
    pub absent: bool,
    pub budgeted: bool,
    pub mode: Mode,
    pub problem: Option<String>,
    /// Absent until NVML has first answered there.
    pub inventory: Option<Inventory>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GpuPage {
    /// Of all the GPUs that pass the filter, on this page or not.
    pub summary: Summary,
    pub gpus: Vec<GpuView>,
    /// How many nodes have a GPU that passes.
    pub nodes: u32,
    /// Those nodes, if they were asked for.
    pub node_names: Vec<String>,
    /// The nodes that are down or have no GPUs, each kind with its remedy.
    pub notices: Vec<String>,
}

/// Whether a job has one partition of a GPU.
pub fn has_partition(
    allocation: &NodeAllocation,
    gpu: &Gpu,
    partition_uuid: &str,
    slurm_order: &[Option<SlurmDevice>],
) -> bool {
    allocation.gpu(&gpu.uuid).is_some_and(|used| {
        let indices = used.slurm_indices.iter();
        let devices = indices.filter_map(|index| slurm_order.get(index.0 as usize)?.as_ref());
        let mut held = devices
            .filter_map(|device| device.slice_uuid.as_deref())
            .filter(|uuid| gpu.slices.iter().any(|slice| slice.uuid == *uuid))
            .peekable();
        // A job whose partition cannot be told may be on any of them.
        !used.shared || held.peek().is_none() || held.any(|uuid| uuid == partition_uuid)
    })
}
