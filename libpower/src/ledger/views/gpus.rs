//! Nodes and their GPUs.

use serde::{Deserialize, Serialize};

use super::{Assignment, GpuStatus, Usage};
use crate::gres::{DetectedSlice, SlurmDevice};
use crate::hold::{Hold, holders};
use crate::hostlist::natural_cmp;
use crate::inventory::{Gpu, Inventory};
use crate::ledger::node::{GpuEntry, Standing};
use crate::ledger::occupancy::holds_partition;
use crate::ledger::{Group, Ledger, NodeEntry, Refusal};
use crate::mig::{GpuSurvey, profile_name};
use crate::node::Record;
use crate::run::GroupId;
use crate::sync::{GpuState, Mode};
use crate::units::{GpuIndex, JobId, Milliwatts, Timestamp, Watts};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    pub draw_w: Option<Watts>,
    pub enforced_profiles: Vec<String>,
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
struct Surroundings<'a> {
    node: &'a str,
    holds: Vec<&'a Hold>,
    slurm_order: &'a [Option<SlurmDevice>],
    survey: Option<&'a GpuSurvey>,
}

impl Surroundings<'_> {
    fn partition(&self, gpu: &Gpu, slice: &DetectedSlice, index: u32) -> PartitionView {
        let mut sizes = self.survey.iter().flat_map(|survey| &survey.sizes);
        let size = sizes
            .find(|(uuid, _)| *uuid == slice.uuid)
            .map(|(_, size)| size);
        let holders = self
            .holds
            .iter()
            .filter(|hold| holds_partition(hold, gpu, &slice.uuid, self.slurm_order));
        let jobs: Vec<JobId> = holders.map(|hold| hold.job.id).collect();
        PartitionView {
            index,
            uuid: slice.uuid.clone(),
            profile: profile_name(&slice.name).to_owned(),
            gpu_instance: slice.gpu_instance,
            compute_instance: slice.compute_instance,
            memory_mib: size.map(|size| size.memory_mib),
            encoders: size.map(|size| size.encoders),
            decoders: size.map(|size| size.decoders),
            assigned: !jobs.is_empty(),
            group: None,
            jobs,
        }
    }

    /// The GPU as its node knows it, without groups and grants.
    fn view(&self, gpu: &Gpu, state: &GpuState) -> GpuView {
        let partitions = gpu
            .slices
            .iter()
            .zip(0..)
            .map(|(slice, index)| self.partition(gpu, slice, index));
        let partitions: Vec<PartitionView> = partitions.collect();
        let assignment =
            Assignment::by_jobs(gpu, assigned_among(&partitions), self.holds.iter().copied());
        let reading = state.reading;
        GpuView {
            node: self.node.to_owned(),
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            model: gpu.model.clone(),
            limit_w: reading.and_then(|reading| reading.enforced_watts()),
            min_w: gpu.range.map(|range| range.min),
            max_w: gpu.range.map(|range| range.max),
            default_w: gpu.default_limit,
            site_limit_w: state.site_limit(),
            module_limit_w: reading
                .and_then(|reading| reading.module_limit)
                .map(Milliwatts::round_up),
            draw_w: reading
                .and_then(|reading| reading.draw)
                .map(Milliwatts::round_down),
            enforced_profiles: reading
                .map(|reading| reading.enforced_profiles.names())
                .unwrap_or_default(),
            group: None,
            jobs: self.holds.iter().map(|hold| hold.job.id).collect(),
            granted_w: None,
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
    pub fn usage(&self) -> Usage {
        Usage {
            state: self.state,
            assignment: self.assignment,
            partitions: self.partitions.len() as u32,
            partitions_assigned: assigned_among(&self.partitions),
        }
    }

    /// A node's GPUs by its own record, where there is no server.
    pub fn of_record(node: &str, record: &Record) -> Vec<GpuView> {
        let view = |gpu: &Gpu| {
            let state = record.state(&gpu.uuid);
            let surroundings = Surroundings {
                node,
                holds: holders(record.open_holds(), &gpu.uuid),
                slurm_order: &record.inventory.slurm_order,
                survey: record
                    .survey
                    .as_ref()
                    .and_then(|survey| survey.of(&gpu.uuid)),
            };
            surroundings.view(gpu, state.unwrap_or(&GpuState::default()))
        };
        record.inventory.gpus.iter().map(view).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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

impl Ledger {
    /// The named nodes, or all, in natural order.
    pub(in crate::ledger) fn chosen_nodes(
        &self,
        names: Option<&[String]>,
    ) -> Result<Vec<&NodeEntry>, Refusal> {
        let mut nodes: Vec<&NodeEntry> = match names {
            None => {
                return Ok(self
                    .node_order
                    .iter()
                    .map(|place| &self.nodes[*place])
                    .collect());
            }
            Some(names) => names
                .iter()
                .filter_map(|name| self.node_named(name))
                .collect(),
        };
        if let Some(first) = names
            .and_then(<[String]>::first)
            .filter(|_| nodes.is_empty())
        {
            self.known_node(first)?;
        }
        nodes.sort_by(|a, b| natural_cmp(&a.name, &b.name));
        nodes.dedup_by(|a, b| a.name == b.name);
        Ok(nodes)
    }

    /// The group that a GPU is fitted under, else any that has it or a part of it.
    pub(super) fn group_on<'a>(&'a self, node: &'a NodeEntry, gpu: &GpuEntry) -> Option<&'a Group> {
        let info = &gpu.info;
        let holder = || {
            node.holds
                .iter()
                .find(|held| held.hold.gpu(&info.uuid).is_some())
        };
        let in_force = gpu
            .live
            .claim
            .map(|claim| claim.group)
            .or_else(|| Some(holder()?.group));
        (in_force.and_then(|id| self.groups.get(&id)))
            .or_else(|| self.whole_owner(node, info))
            .or_else(|| (0..info.slices.len()).find_map(|at| self.partition_owner(node, info, at)))
    }

    pub(super) fn gpu_view(&self, node: &NodeEntry, gpu: &GpuEntry, now: Timestamp) -> GpuView {
        let surroundings = Surroundings {
            node: &node.name,
            holds: holders(node.open_holds(), &gpu.info.uuid),
            slurm_order: &node.slurm_order,
            survey: node.survey_of(gpu),
        };
        let mut view = surroundings.view(&gpu.info, &gpu.state);
        for (at, partition) in view.partitions.iter_mut().enumerate() {
            partition.group = self
                .partition_owner(node, &gpu.info, at)
                .map(|group| group.name.clone());
            partition.assigned |= partition.group.is_some();
        }
        let is_observed = matches!(gpu.live.standing, Standing::Observed(_));
        let usage = self.usage_of(node, gpu, now);
        GpuView {
            group: self.group_on(node, gpu).map(|group| group.name.clone()),
            granted_w: gpu.grant,
            reason: (gpu.grant.is_some() || is_observed).then(|| self.cause_of(gpu).to_string()),
            state: usage.state,
            assignment: usage.assignment,
            utilization_pct: view
                .utilization_pct
                .filter(|_| self.agent_is_alive(node, now)),
            ..view
        }
    }

    pub fn gpu_views(&self, names: Option<&[String]>) -> Result<Vec<GpuView>, Refusal> {
        let nodes = self.chosen_nodes(names)?.into_iter();
        Ok(nodes
            .flat_map(|node| {
                node.gpus
                    .iter()
                    .map(move |gpu| self.gpu_view(node, gpu, self.last_tick))
            })
            .collect())
    }

    pub fn node_views(
        &self,
        names: Option<&[String]>,
        now: Timestamp,
    ) -> Result<Vec<NodeView>, Refusal> {
        let view = |node: &NodeEntry| NodeView {
            node: node.name.clone(),
            version: node.version.clone(),
            agent_alive: self.agent_is_alive(node, now),
            last_report_ms: node.last_report,
            absent: node.absent,
            budgeted: node.live.place.is_some(),
            mode: self.mode_of(node),
            problem: node.problem.clone().or(node.live.config_error.clone()),
            inventory: node.driver.clone().map(|driver| Inventory {
                driver,
                gpus: node
                    .gpus
                    .iter()
                    .map(|gpu| gpu.info.clone())
                    .filter(|gpu| !node.unreadable.contains(&gpu.index))
                    .collect(),
                unreadable: node.unreadable.clone(),
                unseen: node.unseen,
                slurm_order: node.slurm_order.clone(),
            }),
        };
        Ok(self.chosen_nodes(names)?.into_iter().map(view).collect())
    }

    /// A running job's holds, with telemetry that is newer than the history's.
    pub fn open_holds_of(&self, run: GroupId) -> Vec<&Hold> {
        let nodes = self
            .groups
            .get(&run)
            .and_then(|group| group.job())
            .into_iter()
            .flat_map(|job| &job.nodes);
        let held = nodes
            .filter_map(|name| self.node_named(name))
            .flat_map(|node| &node.holds);
        held.filter(|held| held.group == run)
            .map(|held| &held.hold)
            .collect()
    }
}
