//! A filtered page of the list of GPUs, with its totals.

use std::ops::Range;

use libpower::hostlist::{Hostlist, fold};
use libpower::privacy::Privacy;
use libpower::profile::ProfileSet;
use libpower::protocol::gpu_filter::{GpuFilter, GpuStatus, Occupancy};
use libpower::protocol::gpus::GpuPage;
use libpower::protocol::obstacle::Obstacle;
use libpower::units::{JobId, Timestamp};

use super::gpus::gpu_view;
use crate::Ledger;
use crate::gpu_ref::{GpuRef, gpus_of};
use crate::occupancy::{occupancy_of, trouble_of};

/// A few digits or letters are part of most UUIDs, so a shorter word is not looked for in them.
const SHORTEST_PART_OF_UUID: usize = 8;

pub struct GpuSearch {
    pub filter: GpuFilter,
    /// Only the GPUs at these positions get a full view.
    pub shown: Range<usize>,
    pub with_node_names: bool,
    pub privacy: Privacy,
}

pub fn find_gpus(ledger: &Ledger, search: &GpuSearch, nodes: &[String], now: Timestamp) -> GpuPage {
    let mut page = GpuPage {
        notices: gpu_notices(ledger, nodes, now),
        ..GpuPage::default()
    };
    let GpuSearch {
        filter,
        shown,
        privacy,
        ..
    } = search;
    let text = filter.search.to_lowercase();
    let (lists, words): (Vec<&str>, Vec<&str>) = text
        .split_whitespace()
        .partition(|word| word.contains(['[', ',']));
    let lists = Vec::from_iter(lists.into_iter().map(Hostlist::parse));
    let words = read_words(ledger, &words, privacy);
    for node in ledger.cluster.nodes.among(nodes) {
        if !lists.iter().all(|list| {
            list.as_ref()
                .is_ok_and(|list| list.contains(&node.name.to_lowercase()))
        }) {
            continue;
        }
        let found_before = page.summary.gpus.total;
        for gpu in gpus_of(ledger, node) {
            let model = &gpu.entry.info.model;
            let occupancy = occupancy_of(ledger, gpu, now);
            if filter.accepts(model, occupancy)
                && words
                    .iter()
                    .all(|word| word.matches(gpu, occupancy, privacy))
            {
                if shown.contains(&(page.summary.gpus.total as usize)) {
                    let mut view = gpu_view(ledger, gpu, now);
                    privacy.redact_gpu(&mut view);
                    page.gpus.push(view);
                }
                page.summary.add(model, occupancy);
            }
        }
        if page.summary.gpus.total > found_before {
            page.nodes += 1;
            if search.with_node_names {
                page.node_names.push(node.name.clone());
            }
        }
    }
    page
}

/// Each kind of trouble once, behind the nodes that have it.
fn gpu_notices(ledger: &Ledger, nodes: &[String], now: Timestamp) -> Vec<String> {
    let mut troubles: Vec<(Obstacle, Vec<&str>)> = Vec::new();
    for node in ledger.cluster.nodes.among(nodes) {
        let Some(trouble) = trouble_of(ledger, node, now) else {
            continue;
        };
        match troubles.iter_mut().find(|(known, _)| *known == trouble) {
            Some((_, names)) => names.push(&node.name),
            None => troubles.push((trouble, vec![&node.name])),
        }
    }
    troubles
        .iter()
        .map(|(trouble, names)| format!("{}: {trouble}", fold(names)))
        .collect()
}

/// One word of a search, in lower case.
enum Word<'a> {
    Job(JobId),
    State(GpuStatus),
    /// With the profiles that it names in any of their spellings.
    Text(&'a str, Option<ProfileSet>),
}

/// A number stands for a job if it follows `job`, or if such a job runs. Else it is part of a name.
fn read_words<'a>(ledger: &Ledger, words: &[&'a str], privacy: &Privacy) -> Vec<Word<'a>> {
    let mut read = Vec::new();
    for &word in words {
        let follows_job = matches!(read.last(), Some(Word::Text("job", _)));
        let is_running =
            |id| !privacy.hides(id) && ledger.cluster.jobs.iter().any(|it| it.run.job.id == id);
        match (word.parse().map(JobId), word.parse()) {
            (Ok(id), _) if follows_job || is_running(id) => {
                read.truncate(read.len() - usize::from(follows_job));
                read.push(Word::Job(id));
            }
            (_, Ok(state)) => read.push(Word::State(state)),
            _ => read.push(Word::Text(word, word.parse().ok())),
        }
    }
    read
}

impl Word<'_> {
    fn matches(&self, gpu: GpuRef, occupancy: Occupancy, privacy: &Privacy) -> bool {
        match *self {
            Word::Job(id) => !privacy.hides(id) && gpu.allocations().any(|it| it.job.id == id),
            Word::State(state) => occupancy.is(state),
            Word::Text(word, profiles) => {
                has_text(gpu, word, privacy) || has_profile(gpu, word, profiles, privacy)
            }
        }
    }
}

fn has_text(gpu: GpuRef, word: &str, privacy: &Privacy) -> bool {
    let GpuRef { node, entry, .. } = gpu;
    let info = &entry.info;
    if let Some((name, index)) = word.split_once(':') {
        return node.name.eq_ignore_ascii_case(name)
            && (index.is_empty() || index.parse() == Ok(info.index.0));
    }
    let mut uuids = std::iter::once(&info.uuid).chain(info.slices.iter().map(|slice| &slice.uuid));
    let owners =
        (0..info.slices.len() as u32).filter_map(|it| Some(gpu.partition_owner(it)?.name.as_str()));
    let mut groups = gpu.group_name().into_iter().chain(owners);
    contains(&node.name, word)
        || contains(&info.model, word)
        || word.len() >= SHORTEST_PART_OF_UUID && uuids.any(|uuid| contains(uuid, word))
        || groups.any(|group| contains(group, word) && !privacy.hides_text(group))
}

/// Among those that the GPU enforces, and those of its standing setting.
fn has_profile(gpu: GpuRef, word: &str, named: Option<ProfileSet>, privacy: &Privacy) -> bool {
    let mut profiles = gpu.node.preset_of(gpu.entry.info.index).profiles;
    let enforced = gpu
        .entry
        .state
        .reading
        .unwrap_or_default()
        .enforced_profiles;
    if !enforced.is_empty() && !gpu.allocations().any(|it| privacy.hides(it.job.id)) {
        profiles = profiles.iter().chain(enforced.iter()).collect();
    }
    !profiles.is_empty() && profiles.answers_to(word, named)
}

/// Ignores the text's letter case, and allocates no memory. `word` is in lower case, and not empty.
fn contains(text: &str, word: &str) -> bool {
    let word = word.as_bytes();
    let mut parts = text.as_bytes().windows(word.len());
    parts.any(|part| part[0].to_ascii_lowercase() == word[0] && part.eq_ignore_ascii_case(word))
}
