//! The nodes: what each has reported, whether it is alive, and what admins have set for it.

mod entry;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;

use libpower::clock::ClockStep;
use libpower::gpu::{Inventory, Reading};
use libpower::hostlist::{fold, natural_cmp};
use libpower::protocol::settings::SettingsChange;
use libpower::protocol::sync::{GpuState, Mode, NodeReport};
use libpower::request::Request;
use libpower::text::quote;
use libpower::topology::Topology;
use libpower::units::{GpuIndex, Timestamp};

use crate::change::Change;
use crate::node_index::{GpuSlot, NodeIndex};
use crate::shared::Shared;
use crate::{Refusal, Result};

pub use entry::{GpuEntry, NodeEntry};

#[derive(Clone, Debug, Default)]
pub struct Nodes {
    entries: Vec<Shared<NodeEntry>>,
    by_name: Shared<HashMap<String, NodeIndex>>,
    /// The nodes that have had a GPU, by its UUID. A renamed node leaves its GPUs under the old name too.
    by_uuid: Shared<HashMap<String, BTreeSet<NodeIndex>>>,
    natural_order: Vec<NodeIndex>,
    changes: Vec<Change>,
}

impl Index<NodeIndex> for Nodes {
    type Output = NodeEntry;

    fn index(&self, node: NodeIndex) -> &NodeEntry {
        &self.entries[node.0]
    }
}

impl Index<GpuSlot> for Nodes {
    type Output = GpuEntry;

    fn index(&self, GpuSlot(node, at): GpuSlot) -> &GpuEntry {
        &self[node].gpus[at]
    }
}

impl Nodes {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &NodeEntry> + Clone {
        self.entries.iter().map(|entry| &**entry)
    }

    pub fn in_natural_order(&self) -> impl Iterator<Item = &NodeEntry> {
        self.natural_order.iter().map(|node| &self[*node])
    }

    pub fn named(&self, name: &str) -> Option<&NodeEntry> {
        self.by_name.get(name).map(|node| &self[*node])
    }

    pub fn known(&self, name: &str) -> Result<&NodeEntry> {
        self.named(name).ok_or_else(|| {
            Refusal(format!(
                "node {} is not in the topology and has never reported; check its name, or start \
                 `gpupower-hook agent` on it",
                quote(name)
            ))
        })
    }

    /// The known nodes among these.
    pub fn among(
        &self,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> impl Iterator<Item = &NodeEntry> {
        let names = names.into_iter();
        names.filter_map(|name| self.named(name.as_ref()))
    }

    pub fn present(&self) -> impl Iterator<Item = &NodeEntry> {
        self.iter().filter(|node| !node.absent)
    }

    pub fn all_known(&self, names: &[String]) -> Result<Vec<NodeIndex>> {
        names.iter().map(|it| Ok(self.known(it)?.index)).collect()
    }

    /// The named nodes, or all, in natural order. Unknown names are skipped, unless all of them are unknown.
    pub fn select(&self, names: Option<&[String]>) -> Result<Vec<&NodeEntry>> {
        let Some(names) = names else {
            return Ok(self.in_natural_order().collect());
        };
        let mut nodes = Vec::from_iter(self.among(names));
        if nodes.is_empty() {
            self.all_known(names)?;
        }
        nodes.sort_by(|a, b| natural_cmp(&a.name, &b.name));
        nodes.dedup_by_key(|node| node.index);
        Ok(nodes)
    }

    pub fn hostlist<'a>(&self, nodes: impl IntoIterator<Item = &'a NodeIndex>) -> String {
        fold(nodes.into_iter().map(|node| &self[*node].name))
    }

    /// Since the server started.
    pub fn have_all_agents_reported(&self) -> bool {
        let mut agents = self.present().filter(|node| node.has_agent);
        agents.all(|node| node.uptime.is_some())
    }

    pub fn add(&mut self, entry: NodeEntry) -> NodeIndex {
        let index = NodeIndex(self.entries.len());
        let order = &self.natural_order;
        let at =
            order.partition_point(|other| natural_cmp(&self[*other].name, &entry.name).is_lt());
        self.natural_order.insert(at, index);
        self.by_name.insert(entry.name.clone(), index);
        self.entries.push(Shared::new(NodeEntry { index, ..entry }));
        self.note_uuids(index);
        index
    }

    fn note_uuids(&mut self, index: NodeIndex) {
        for gpu in &self.entries[index.0].gpus {
            let nodes = self.by_uuid.entry(gpu.info.uuid.clone()).or_default();
            nodes.insert(index);
        }
    }

    /// The nodes that have, or have had, the GPU with this UUID.
    pub fn with_gpu(&self, uuid: &str) -> impl Iterator<Item = &NodeEntry> {
        let nodes = self.by_uuid.get(uuid).into_iter().flatten();
        nodes.map(|node| &self[*node])
    }

    /// Finds a node, and adds it if it is new.
    pub fn enrol(&mut self, name: &str) -> NodeIndex {
        match self.by_name.get(name) {
            Some(node) => *node,
            None => self.add(NodeEntry {
                name: name.to_owned(),
                ..NodeEntry::default()
            }),
        }
    }

    /// Ties the nodes to a topology, whose numbering may have changed.
    pub fn follow_topology(&mut self, topology: &Topology) {
        for node in topology.nodes() {
            self.enrol(&node.name);
        }
        for node in &mut self.entries {
            node.topology_id = topology.node_id(&node.name);
        }
    }

    /// Takes what a report says of the node as a whole.
    pub fn hear(
        &mut self,
        index: NodeIndex,
        report: &NodeReport,
        now: Timestamp,
        until: Timestamp,
    ) {
        self.expect_until(index, until);
        self.mark_present(index);
        let node = &mut *self.entries[index.0];
        let is_new_agent = report.from_agent && !node.has_agent;
        if is_new_agent || node.problem != report.problem || node.version != report.version {
            self.changes.push(Change::Demands(index));
        }
        node.problem.clone_from(&report.problem);
        node.version.clone_from(&report.version);
        node.is_outdated = false;
        node.config.clone_from(&report.config);
        node.last_report = Some(now);
        if std::mem::take(&mut node.has_rebooted) {
            self.changes.push(Change::DeferredNodeRow(index));
        }
        node.awake_until = Some(until);
        node.uptime = Some(report.uptime.clone());
        if report.from_agent {
            node.has_agent = true;
            node.agent_heard = Some(now);
            node.config_error.clone_from(&report.config_error);
        }
    }

    pub fn mark_outdated(&mut self, name: &str) {
        let index = self.enrol(name);
        self.entries[index.0].is_outdated = true;
    }

    /// A node without an agent may have got the new file too, and cannot say so before its next job.
    pub fn forget_configs(&mut self) {
        for node in &mut self.entries {
            node.config = None;
        }
    }

    /// Counts the node as awake until then, at least.
    pub fn expect_until(&mut self, index: NodeIndex, until: Timestamp) {
        let node = &mut *self.entries[index.0];
        if node.is_silent() {
            self.changes.push(Change::FixedLoad(index));
        }
        node.awake_until = node.awake_until.max(Some(until));
    }

    pub fn follow_step(&mut self, step: ClockStep) {
        for node in &mut self.entries {
            node.last_report += step;
            node.awake_until += step;
            node.agent_heard += step;
        }
    }

    pub fn notice_silence(&mut self, now: Timestamp) {
        for node in &mut self.entries {
            if node.awake_until.is_some_and(|until| until <= now) {
                node.awake_until = None;
                self.changes.push(Change::FixedLoad(node.index));
            }
        }
    }

    pub fn take_inventory(&mut self, index: NodeIndex, inventory: Inventory) {
        let node = &mut *self.entries[index.0];
        if has_inventory(node, &inventory) {
            return;
        }
        // A GPU that NVML cannot open may still draw power, so it stays. One that is simply gone was taken out.
        let (lost, mut others): (Vec<_>, Vec<_>) = node
            .slots()
            .partition(|(_, gpu)| inventory.unreadable.contains(&gpu.info.index));
        let mut gpus = Vec::new();
        for (slot, gpu) in lost {
            if inventory.gpus.iter().all(|info| info.uuid != gpu.info.uuid) {
                gpus.push((gpu.clone(), Some(slot)));
            }
        }
        for info in inventory.gpus {
            let old = others
                .extract_if(.., |(_, gpu)| gpu.info.uuid == info.uuid)
                .next();
            let entry = old.map(|(_, gpu)| gpu.clone()).unwrap_or_default();
            gpus.push((GpuEntry { info, ..entry }, old.map(|(slot, _)| slot)));
        }
        gpus.sort_by_key(|(gpu, _)| gpu.info.index);
        let (gpus, old_slots) = gpus.into_iter().unzip();
        node.gpus = gpus;
        node.driver = Some(inventory.driver);
        node.unreadable = inventory.unreadable;
        node.unseen = inventory.unseen;
        node.slurm_order = inventory.slurm_order;
        self.note_uuids(index);
        self.changes.push(Change::Gpus(index, old_slots));
    }

    /// Takes the GPUs' states out of a report. A GPU that it leaves out counts as unread.
    pub fn take_states(&mut self, index: NodeIndex, report: &mut NodeReport) {
        let node = &mut *self.entries[index.0];
        for gpu in &mut node.gpus {
            let mut state = match report.gpus.iter().position(|it| it.uuid == gpu.info.uuid) {
                Some(at) => report.gpus.swap_remove(at),
                None => GpuState {
                    reading: None,
                    utilization_pct: None,
                    ..gpu.state.clone()
                },
            };
            if !report.from_agent {
                state.utilization_pct = gpu.state.utilization_pct;
                state.signals = gpu.state.signals;
            }
            let old = &gpu.state;
            if without_draw(&state) != without_draw(old) || state.fault != old.fault {
                self.changes.push(Change::Reading(index));
            }
            if state.reading.is_some() != old.reading.is_some()
                || state.is_handed_over != old.is_handed_over
            {
                self.changes.push(Change::FixedLoad(index));
            }
            if state.site_limit() != old.site_limit() || state.lowered_to != old.lowered_to {
                self.changes.push(Change::Demands(index));
            }
            // A node that loses its record gets back from the row what its GPUs were found with.
            if state.found_limit != old.found_limit && node.topology_id.is_some() {
                self.changes.push(Change::NodeRow(index));
            }
            gpu.state = state;
            gpu.is_found_lost &= report.has_new_record;
        }
    }

    pub fn mark_found_lost(&mut self, GpuSlot(index, at): GpuSlot) {
        let gpu = &mut self.entries[index.0].gpus[at];
        if !gpu.is_found_lost {
            gpu.is_found_lost = true;
            self.changes.push(Change::DesiredState(index));
        }
    }

    /// Takes the MIG inventory out of a report, unless a newer report has brought one.
    pub fn take_mig_inventory(&mut self, index: NodeIndex, report: &mut NodeReport) {
        let node = &mut *self.entries[index.0];
        let newest = node.mig_inventory_uptime.as_ref();
        if let Some(inventory) = report.mig_inventory.take()
            && !newest.is_some_and(|newest| report.uptime.is_before(newest))
        {
            node.mig_inventory = Some(Box::new(inventory));
            node.mig_inventory_uptime = Some(report.uptime.clone());
        }
    }

    /// Takes all nodes on which Slurm starts no job. Their agents let go of NVML, for whoever is at work there.
    pub fn set_drained(&mut self, drained: &BTreeSet<String>) {
        for node in &mut self.entries {
            let is_drained = node.has_agent && drained.contains(&node.name);
            if node.is_drained != is_drained {
                node.is_drained = is_drained;
                self.changes.push(Change::FixedLoad(node.index));
                self.changes.push(Change::DesiredState(node.index));
            }
        }
    }

    pub fn set_slurm_boot(&mut self, index: NodeIndex, at: Timestamp, is_after_last_report: bool) {
        let node = &mut *self.entries[index.0];
        node.slurm_boot = Some(at);
        node.has_rebooted |= is_after_last_report;
        self.changes.push(Change::NodeRow(index));
    }

    pub fn mark_present(&mut self, index: NodeIndex) {
        if std::mem::take(&mut self.entries[index.0].absent) {
            self.changes.push(Change::Demands(index));
        }
    }

    pub fn mark_absent(&mut self, index: NodeIndex) {
        let node = &mut *self.entries[index.0];
        node.absent = true;
        node.has_rebooted = false;
        node.awake_until = None;
        self.changes.push(Change::Demands(index));
    }

    /// Drops what the node has reported of its GPUs. If it is alive after all, it is asked for that again.
    pub fn forget_gpus(&mut self, index: NodeIndex) {
        let node = &mut *self.entries[index.0];
        node.gpus.clear();
        node.slurm_order.clear();
        node.driver = None;
        node.has_agent = false;
        self.changes
            .extend([Change::Gpus(index, Vec::new()), Change::DesiredState(index)]);
    }

    /// Without a mode, the node follows the cluster's.
    pub fn set_mode(&mut self, index: NodeIndex, mode: Option<Mode>) {
        self.entries[index.0].mode = mode;
        self.changes.extend([
            Change::Constraints,
            Change::DesiredState(index),
            Change::NodeRow(index),
        ]);
    }

    /// Changes the standing setting of some GPUs, or else of the node. Without a change, it is dropped.
    pub fn change_presets(
        &mut self,
        index: NodeIndex,
        gpus: Option<&BTreeSet<GpuIndex>>,
        change: Option<&SettingsChange>,
    ) {
        let node = &mut *self.entries[index.0];
        if let Some(gpus) = gpus {
            let mut presets = BTreeMap::from_iter(node.gpu_presets.drain(..));
            for gpu in gpus {
                let preset = presets.entry(*gpu).or_default();
                *preset = change.map_or(Request::NONE, |change| change.clone().apply(*preset));
            }
            presets.retain(|_, preset| preset.has_settings());
            node.gpu_presets.extend(presets);
        } else if let Some(change) = change {
            node.preset = change.clone().apply(node.preset);
        } else {
            node.preset = Request::NONE;
            node.gpu_presets.clear();
        }
        self.changes
            .extend([Change::Demands(index), Change::DesiredState(index)]);
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}

fn has_inventory(node: &NodeEntry, inventory: &Inventory) -> bool {
    let known = node.gpus.iter().map(|gpu| &gpu.info);
    node.driver.as_ref() == Some(&inventory.driver)
        && node.unreadable == inventory.unreadable
        && node.unseen == inventory.unseen
        && node.slurm_order == inventory.slurm_order
        && known
            .filter(|gpu| !inventory.unreadable.contains(&gpu.index))
            .eq(&inventory.gpus)
}

fn without_draw(state: &GpuState) -> Option<Reading> {
    state.reading.map(|reading| Reading {
        draw: None,
        ..reading
    })
}
