//! Nodes and their GPUs.

use serde::{Deserialize, Serialize};

use crate::hold::{Hold, holders};
use crate::hostlist::natural_cmp;
use crate::inventory::{Gpu, Inventory};
use crate::ledger::{Ledger, NodeEntry, Refusal};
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
    pub draw_w: Option<Watts>,
    pub enforced_profiles: Vec<String>,
    pub group: Option<String>,
    pub jobs: Vec<JobId>,
    /// What the server has granted and why, where it governs the GPU.
    pub granted_w: Option<Watts>,
    pub reason: Option<String>,
    pub fault: Option<String>,
}

impl GpuView {
    fn new<'a>(
        node: &str,
        gpu: &Gpu,
        state: &GpuState,
        holds: impl Iterator<Item = &'a Hold>,
    ) -> GpuView {
        GpuView {
            node: node.to_owned(),
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            model: gpu.model.clone(),
            limit_w: state.reading.and_then(|reading| reading.enforced_watts()),
            min_w: gpu.range.map(|range| range.min),
            max_w: gpu.range.map(|range| range.max),
            draw_w: state
                .reading
                .and_then(|reading| reading.draw)
                .map(Milliwatts::round_down),
            enforced_profiles: state
                .reading
                .map(|reading| reading.enforced_profiles.names())
                .unwrap_or_default(),
            group: None,
            jobs: holders(holds, &gpu.uuid)
                .iter()
                .map(|hold| hold.job.id)
                .collect(),
            granted_w: None,
            reason: None,
            fault: state.fault.clone(),
        }
    }

    /// A node's GPUs by its own record, where there is no server.
    pub fn of_record(node: &str, record: &Record) -> Vec<GpuView> {
        let view = |gpu: &Gpu| {
            let state = record
                .gpus
                .iter()
                .find(|state| state.uuid == gpu.uuid)
                .cloned()
                .unwrap_or_default();
            GpuView::new(node, gpu, &state, record.open_holds())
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
    pub(super) fn chosen_nodes(
        &self,
        names: Option<&[String]>,
    ) -> Result<Vec<&NodeEntry>, Refusal> {
        let mut nodes: Vec<&NodeEntry> = match names {
            None => self.nodes.iter().collect(),
            Some(names) => names
                .iter()
                .filter_map(|name| Some(&self.nodes[self.known_node(name).ok()?]))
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

    pub fn gpu_views(&self, names: Option<&[String]>) -> Result<Vec<GpuView>, Refusal> {
        let views = self.chosen_nodes(names)?.into_iter().flat_map(|node| {
            node.gpus.iter().map(move |gpu| {
                let holder = || {
                    node.holds
                        .iter()
                        .find(|held| held.hold.gpu(&gpu.info.uuid).is_some())
                        .map(|held| held.group)
                };
                let group = gpu
                    .live
                    .claim
                    .map(|claim| claim.group)
                    .or_else(holder)
                    .and_then(|id| self.groups.get(&id));
                let observed = matches!(
                    gpu.live.standing,
                    crate::ledger::node::Standing::Observed(_)
                );
                GpuView {
                    group: group.map(|group| group.name.clone()),
                    granted_w: gpu.grant,
                    reason: (gpu.grant.is_some() || observed)
                        .then(|| self.cause_of(gpu).to_string()),
                    ..GpuView::new(&node.name, &gpu.info, &gpu.state, node.open_holds())
                }
            })
        });
        Ok(views.collect())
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
            problem: node.problem.clone(),
            inventory: node.driver.clone().map(|driver| Inventory {
                driver,
                gpus: node
                    .gpus
                    .iter()
                    .map(|gpu| gpu.info.clone())
                    .filter(|gpu| !node.unreadable.contains(&gpu.index))
                    .collect(),
                unreadable: node.unreadable.clone(),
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
            .filter_map(|name| self.known_node(name).ok())
            .flat_map(|place| &self.nodes[place].holds);
        held.filter(|held| held.group == run)
            .map(|held| &held.hold)
            .collect()
    }
}
