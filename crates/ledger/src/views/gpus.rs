//! Nodes and their GPUs.

use libpower::allocation::{NodeAllocation, allocations_on};
use libpower::gpu::Inventory;
use libpower::hostlist::natural_cmp;
use libpower::protocol::gpus::{GpuView, NodeView, Surroundings};
use libpower::run::GroupId;
use libpower::units::Timestamp;

use crate::node::{GpuEntry, Standing};
use crate::{Group, Ledger, NodeEntry, Refusal};

impl Ledger {
    /// The named nodes, or all, in natural order.
    pub(crate) fn chosen_nodes(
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
            node.allocations
                .iter()
                .find(|held| held.allocation.gpu(&info.uuid).is_some())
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
            allocations: allocations_on(node.open_allocations(), &gpu.info.uuid),
            slurm_order: &node.slurm_order,
            mig_inventory: node.mig_info_of(gpu),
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

    /// A running job's allocations, with telemetry that is newer than the history's.
    pub fn open_allocations_of(&self, run: GroupId) -> Vec<&NodeAllocation> {
        let nodes = self
            .groups
            .get(&run)
            .and_then(|group| group.job())
            .into_iter()
            .flat_map(|job| &job.nodes);
        let held = nodes
            .filter_map(|name| self.node_named(name))
            .flat_map(|node| &node.allocations);
        held.filter(|held| held.group == run)
            .map(|held| &held.allocation)
            .collect()
    }
}
