//! The inventory: what state each GPU is in, the totals, and a filtered page of the list.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::GpuView;
use crate::hold::Hold;
use crate::hostlist::{Hostlist, fold};
use crate::inventory::Gpu;
use crate::ledger::node::{GpuEntry, NodeEntry};
use crate::ledger::{Ledger, Obstacle, Refusal};
use crate::text::quote;
use crate::units::Timestamp;

/// How a GPU is given out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Assignment {
    #[default]
    None,
    Whole,
    Partitions,
    /// Through shards or MPS.
    Shared,
}

impl Assignment {
    pub(in crate::ledger) fn by_jobs<'a>(
        gpu: &Gpu,
        partitions_assigned: u32,
        mut holds: impl Iterator<Item = &'a Hold>,
    ) -> Assignment {
        match holds.find_map(|hold| hold.gpu(&gpu.uuid)) {
            _ if partitions_assigned > 0 => Assignment::Partitions,
            Some(used) if used.shared => Assignment::Shared,
            Some(_) => Assignment::Whole,
            None => Assignment::None,
        }
    }
}

/// A GPU shows the first of these that is true of it, and a filter takes it for any that is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuStatus {
    /// Its node is powered down, or its agent has stopped reporting.
    Down,
    Faulty,
    Assigned,
    #[default]
    Unassigned,
    /// Only for filters.
    Partitioned,
}

impl GpuStatus {
    const NAMES: [(&str, GpuStatus); 7] = [
        ("assigned", GpuStatus::Assigned),
        ("unassigned", GpuStatus::Unassigned),
        ("partitioned", GpuStatus::Partitioned),
        ("down", GpuStatus::Down),
        ("faulty", GpuStatus::Faulty),
        ("free", GpuStatus::Unassigned),
        ("idle", GpuStatus::Unassigned),
    ];

    pub(in crate::ledger) fn of(
        is_down: bool,
        is_faulty: bool,
        assignment: Assignment,
    ) -> GpuStatus {
        match assignment {
            _ if is_down => GpuStatus::Down,
            _ if is_faulty => GpuStatus::Faulty,
            Assignment::None => GpuStatus::Unassigned,
            _ => GpuStatus::Assigned,
        }
    }

    pub fn name(self) -> &'static str {
        let named = GpuStatus::NAMES.iter().find(|(_, state)| *state == self);
        named.map_or("", |(name, _)| name)
    }
}

impl fmt::Display for GpuStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a GPU's state; write assigned, unassigned, partitioned, down or faulty")]
pub struct GpuStatusError(String);

impl FromStr for GpuStatus {
    type Err = GpuStatusError;

    fn from_str(text: &str) -> Result<GpuStatus, GpuStatusError> {
        let mut names = GpuStatus::NAMES.iter();
        let named = names.find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        named
            .map(|(_, state)| *state)
            .ok_or_else(|| GpuStatusError(quote(text)))
    }
}

/// What filters and totals need to know of a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub state: GpuStatus,
    pub assignment: Assignment,
    pub partitions: u32,
    pub partitions_assigned: u32,
}

impl Usage {
    fn is(self, state: GpuStatus) -> bool {
        match state {
            GpuStatus::Assigned => self.assignment != Assignment::None,
            GpuStatus::Unassigned => self.assignment == Assignment::None,
            GpuStatus::Partitioned => self.partitions > 0,
            GpuStatus::Down | GpuStatus::Faulty => self.state == state,
        }
    }
}

/// A GPU must pass each part that is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuFilter {
    pub nodes: Option<Vec<String>>,
    /// Any of these, each some words of NVML's name in any letter case: `h100`, `NVIDIA H100`.
    pub models: Vec<String>,
    /// Any of these.
    pub states: Vec<GpuStatus>,
    /// Each word must be part of its `NODE:INDEX`, model, UUID, group or an enforced profile, or be its state,
    /// its job or a hostlist with its node.
    pub search: String,
}

impl GpuFilter {
    pub fn accepts(&self, model: &str, usage: Usage) -> bool {
        (self.states.is_empty() || self.states.iter().any(|state| usage.is(*state)))
            && (self.models.is_empty() || self.models.iter().any(|named| names_model(named, model)))
    }
}

/// By whole words, so that `b200` is not a GB200 nor `a10` an A100.
fn names_model(named: &str, model: &str) -> bool {
    let is_gap = |c: char| !c.is_alphanumeric();
    let mut words = named.split(is_gap).filter(|word| !word.is_empty());
    words.all(|word| {
        model
            .split(is_gap)
            .any(|part| part.eq_ignore_ascii_case(word))
    })
}

/// `word` is in lower case.
fn has_part(text: &str, word: &str) -> bool {
    let (text, word) = (text.as_bytes(), word.as_bytes());
    let is_at =
        |part: &[u8]| part[0].to_ascii_lowercase() == word[0] && part.eq_ignore_ascii_case(word);
    word.is_empty() || text.windows(word.len()).any(is_at)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub total: u32,
    pub assigned: u32,
    pub unassigned: u32,
}

impl Tally {
    fn add(&mut self, total: u32, assigned: u32) {
        self.total += total;
        self.assigned += assigned;
        self.unassigned += total - assigned;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignments {
    pub whole_gpu: u32,
    /// Partitions that were given out one by one, not with their whole GPU.
    pub partition: u32,
    /// GPUs that jobs have through shards or MPS.
    pub shared_gpu: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// A GPU is assigned if any part of it is.
    pub gpus: Tally,
    pub partitions: Tally,
    pub assignments: Assignments,
    pub partitioned_gpus: u32,
    pub down_gpus: u32,
    pub faulty_gpus: u32,
    /// GPUs by NVML's name.
    pub models: BTreeMap<String, u32>,
}

impl Summary {
    pub fn add(&mut self, model: &str, usage: Usage) {
        self.gpus.add(1, usage.is(GpuStatus::Assigned).into());
        self.partitions
            .add(usage.partitions, usage.partitions_assigned);
        match usage.assignment {
            Assignment::None => {}
            Assignment::Whole => self.assignments.whole_gpu += 1,
            Assignment::Partitions => self.assignments.partition += usage.partitions_assigned,
            Assignment::Shared => self.assignments.shared_gpu += 1,
        }
        self.partitioned_gpus += u32::from(usage.is(GpuStatus::Partitioned));
        self.down_gpus += u32::from(usage.is(GpuStatus::Down));
        self.faulty_gpus += u32::from(usage.is(GpuStatus::Faulty));
        match self.models.get_mut(model) {
            Some(count) => *count += 1,
            None => drop(self.models.insert(model.to_owned(), 1)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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

impl Ledger {
    /// In the natural order of the nodes. Only the GPUs on the page cost more than a look.
    pub fn find_gpus(
        &self,
        filter: &GpuFilter,
        offset: usize,
        limit: Option<usize>,
        with_node_names: bool,
        now: Timestamp,
    ) -> Result<GpuPage, Refusal> {
        let search = filter.search.to_lowercase();
        let (lists, words): (Vec<&str>, Vec<&str>) = search
            .split_whitespace()
            .partition(|word| word.contains(['[', ',']));
        let lists: Vec<_> = lists
            .into_iter()
            .map(|list| Hostlist::parse(list).ok())
            .collect();
        let shown = offset..offset.saturating_add(limit.unwrap_or(usize::MAX));
        let mut page = GpuPage::default();
        let mut troubles: Vec<(Obstacle, Vec<&str>)> = Vec::new();
        for node in self.chosen_nodes(filter.nodes.as_deref())? {
            if let Some(trouble) = self.trouble_of(node, now) {
                match troubles.iter_mut().find(|(known, _)| *known == trouble) {
                    Some((_, nodes)) => nodes.push(&node.name),
                    None => troubles.push((trouble, vec![&node.name])),
                }
            }
            let is_on = |list: &Option<Hostlist>| {
                list.as_ref()
                    .is_some_and(|list| list.contains(&node.name.to_lowercase()))
            };
            if !lists.iter().all(is_on) {
                continue;
            }
            let found_before = page.summary.gpus.total;
            for gpu in &node.gpus {
                let usage = self.usage_of(node, gpu, now);
                if !filter.accepts(&gpu.info.model, usage)
                    || !words
                        .iter()
                        .all(|word| self.answers_to(node, gpu, usage, word))
                {
                    continue;
                }
                if shown.contains(&(page.summary.gpus.total as usize)) {
                    page.gpus.push(self.gpu_view(node, gpu, now));
                }
                page.summary.add(&gpu.info.model, usage);
            }
            if page.summary.gpus.total > found_before {
                page.nodes += 1;
                page.node_names
                    .extend(with_node_names.then(|| node.name.clone()));
            }
        }
        let notices = troubles
            .iter()
            .map(|(trouble, nodes)| format!("{}: {trouble}", fold(nodes)));
        page.notices = notices.collect();
        Ok(page)
    }

    fn answers_to(&self, node: &NodeEntry, gpu: &GpuEntry, usage: Usage, word: &str) -> bool {
        if let Some((name, index)) = word.split_once(':') {
            return node.name.eq_ignore_ascii_case(name)
                && (index.is_empty() || index.parse() == Ok(gpu.info.index.0));
        }
        // A few digits or letters are part of most UUIDs.
        const SHORTEST_OF_UUID: usize = 8;
        let info = &gpu.info;
        let uuids = std::iter::once(&info.uuid).chain(info.slices.iter().map(|slice| &slice.uuid));
        let has_job = |id| {
            let mut holds = node.open_holds();
            holds.any(|hold| hold.job.id.0 == id && hold.gpu(&info.uuid).is_some())
        };
        let profiles = gpu.state.reading.map(|reading| reading.enforced_profiles);
        has_part(&node.name, word)
            || has_part(&info.model, word)
            || word == usage.state.name()
            || word.len() >= SHORTEST_OF_UUID && { uuids }.any(|uuid| has_part(uuid, word))
            || word.parse().is_ok_and(has_job)
            || self
                .group_on(node, gpu)
                .is_some_and(|group| has_part(&group.name, word))
            || profiles.is_some_and(|set| {
                !set.is_empty() && has_part(&set.to_string(), &word.replace('-', "_"))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_named_by_whole_words() {
        for named in ["h100", "NVIDIA H100 80GB HBM3", "nvidia_h100", "H100-80gb"] {
            assert!(names_model(named, "NVIDIA H100 80GB HBM3"), "{named}");
        }
        assert!(!names_model("b200", "NVIDIA GB200"));
        assert!(!names_model("a10", "NVIDIA A100-SXM4-40GB"));
    }
}
