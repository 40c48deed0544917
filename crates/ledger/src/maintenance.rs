//! Which nodes are in maintenance, at what stage, and until when. `handover` moves them between the stages.

use std::collections::{BTreeMap, BTreeSet};

use libpower::clock::{ClockStep, NodeTime};
use libpower::protocol::maintenance::MaintenanceStage;
use libpower::units::Timestamp;
use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::node_index::NodeIndex;

/// One node's maintenance. It is stored in the node's row, and so always together with its charges.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeMaintenance {
    pub stage: MaintenanceStage,
    /// The node has been handed over at least once.
    pub has_begun: bool,
    pub who: String,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
    /// The reading of the server's clocks by which those times hold.
    clock: Option<NodeTime>,
}

impl NodeMaintenance {
    /// `--for` gives a length, so the times move with every step of the wall clock. Returns whether to store them.
    fn follow_clock(&mut self, time: &NodeTime) -> bool {
        let step = match &self.clock {
            None => Some(ClockStep::default()),
            Some(last) if last.uptime.boot_id == time.uptime.boot_id => time.step_since(last),
            // Only the wall clock tells how long a reboot took, but that was no less than nothing.
            Some(last) => Some(ClockStep::between(last.wall, time.wall.min(last.wall))),
        };
        let Some(step) = step else {
            return false;
        };
        self.since += step;
        self.until += step;
        self.clock = Some(time.clone());
        true
    }
}

#[derive(Clone, Debug, Default)]
pub struct Maintenance {
    nodes: BTreeMap<NodeIndex, NodeMaintenance>,
    /// The server's clocks as they were last read.
    clock: Option<NodeTime>,
    changes: Vec<Change>,
}

impl Maintenance {
    pub fn load_node(&mut self, node: NodeIndex, stored: Option<NodeMaintenance>) {
        self.nodes.extend(stored.map(|stored| (node, stored)));
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeIndex, &NodeMaintenance)> {
        self.nodes.iter().map(|(node, entry)| (*node, entry))
    }

    pub fn of(&self, node: NodeIndex) -> Option<&NodeMaintenance> {
        self.nodes.get(&node)
    }

    pub fn stage_of(&self, node: NodeIndex) -> Option<MaintenanceStage> {
        Some(self.of(node)?.stage)
    }

    pub fn is_handed_over(&self, node: NodeIndex) -> bool {
        self.stage_of(node) == Some(MaintenanceStage::HandedOver)
    }

    pub fn is_making_room(&self, node: NodeIndex) -> bool {
        self.stage_of(node) == Some(MaintenanceStage::MakingRoom)
    }

    pub fn nodes_in(&self, stage: MaintenanceStage) -> BTreeSet<NodeIndex> {
        let chosen = self.iter().filter(|(_, entry)| entry.stage == stage);
        chosen.map(|(node, _)| node).collect()
    }

    /// The nodes that the plan counts at their maximum before the gate does.
    pub fn making_room(&self) -> BTreeSet<NodeIndex> {
        self.nodes_in(MaintenanceStage::MakingRoom)
    }

    /// A node that is in maintenance already only gets the new end.
    pub fn start(&mut self, node: NodeIndex, who: &str, now: Timestamp, until: Option<Timestamp>) {
        let entry = self.nodes.entry(node).or_insert_with(|| NodeMaintenance {
            stage: MaintenanceStage::MakingRoom,
            has_begun: false,
            who: who.to_owned(),
            since: now,
            until,
            clock: None,
        });
        entry.until = until;
        entry.clock.clone_from(&self.clock);
        self.note_change(node);
    }

    pub fn set_stage(&mut self, node: NodeIndex, stage: MaintenanceStage) {
        if let Some(entry) = self.nodes.get_mut(&node) {
            entry.stage = stage;
            entry.has_begun |= stage == MaintenanceStage::HandedOver;
            self.note_change(node);
        }
    }

    pub fn end(&mut self, node: NodeIndex) {
        if self.nodes.remove(&node).is_some() {
            self.note_change(node);
        }
    }

    fn note_change(&mut self, node: NodeIndex) {
        self.changes.extend([
            Change::Constraints,
            Change::DesiredState(node),
            Change::NodeRow(node),
            Change::NeedsFsync,
        ]);
    }

    pub fn follow_clock(&mut self, time: &NodeTime) {
        for (node, entry) in &mut self.nodes {
            if entry.follow_clock(time) {
                self.changes.push(Change::NodeRow(*node));
            }
        }
        self.clock = Some(time.clone());
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}
