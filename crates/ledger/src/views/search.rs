//! A filtered page of the list of GPUs, with its totals.

use std::ops::Range;

use libpower::hostlist::{Hostlist, fold};
use libpower::privacy::Privacy;
use libpower::protocol::gpu_filter::{GpuFilter, Occupancy};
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
                    .all(|word| matches_word(gpu, occupancy, word, privacy))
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

/// `word` is in lower case.
fn matches_word(gpu: GpuRef, occupancy: Occupancy, word: &str, privacy: &Privacy) -> bool {
    let GpuRef { node, entry, .. } = gpu;
    let info = &entry.info;
    if let Some((name, index)) = word.split_once(':') {
        return node.name.eq_ignore_ascii_case(name)
            && (index.is_empty() || index.parse() == Ok(info.index.0));
    }
    let mut uuids = std::iter::once(&info.uuid).chain(info.slices.iter().map(|slice| &slice.uuid));

    let profiles = entry.state.reading.unwrap_or_default().enforced_profiles;
    contains(&node.name, word)
        || contains(&info.model, word)
        || word == occupancy.state.name()
        || word.len() >= SHORTEST_PART_OF_UUID && uuids.any(|uuid| contains(uuid, word))
        || word.parse().is_ok_and(|id| {
            !privacy.hides(JobId(id)) && gpu.allocations().any(|it| it.job.id.0 == id)
        })
        || gpu
            .group_name()
            .is_some_and(|group| contains(group, word) && !privacy.hides_text(group))
        || !profiles.is_empty()
            && !gpu.allocations().any(|it| privacy.hides(it.job.id))
            && contains(&profiles.to_string(), &word.replace('-', "_"))
}

/// Ignores the text's letter case, and allocates no memory. `word` is in lower case, and not empty.
fn contains(text: &str, word: &str) -> bool {
    let word = word.as_bytes();
    let mut parts = text.as_bytes().windows(word.len());
    parts.any(|part| part[0].to_ascii_lowercase() == word[0] && part.eq_ignore_ascii_case(word))
}
