//! A filtered page of the list of GPUs, with its totals.

use std::ops::Range;

use libpower::hostlist::{Hostlist, fold};
use libpower::protocol::gpu_filter::{GpuFilter, Occupancy};
use libpower::protocol::gpus::GpuPage;
use libpower::protocol::obstacle::Obstacle;
use libpower::units::Timestamp;

use super::gpus::gpu_view;
use crate::gpu_ref::{GpuRef, gpus_of};
use crate::nodes::NodeEntry;
use crate::occupancy::{occupancy_of, trouble_of};
use crate::{Ledger, Result};

/// A few digits or letters are part of most UUIDs, so a shorter word is not looked for in them.
const SHORTEST_PART_OF_UUID: usize = 8;

/// The GPUs come in the natural order of their nodes. Only those at the positions in `shown` get a full view.
pub fn find_gpus(
    ledger: &Ledger,
    filter: &GpuFilter,
    shown: Range<usize>,
    with_node_names: bool,
    now: Timestamp,
) -> Result<GpuPage> {
    let search = filter.search.to_lowercase();
    let (lists, words): (Vec<&str>, Vec<&str>) = search
        .split_whitespace()
        .partition(|word| word.contains(['[', ',']));
    let lists = Vec::from_iter(lists.into_iter().map(Hostlist::parse));
    let nodes = ledger.cluster.nodes.select(filter.nodes.as_deref())?;
    let mut page = GpuPage {
        notices: notices_about(ledger, &nodes, now),
        ..GpuPage::default()
    };
    for node in nodes {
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
                && words.iter().all(|word| matches_word(gpu, occupancy, word))
            {
                if shown.contains(&(page.summary.gpus.total as usize)) {
                    page.gpus.push(gpu_view(ledger, gpu, now));
                }
                page.summary.add(model, occupancy);
            }
        }
        if page.summary.gpus.total > found_before {
            page.nodes += 1;
            if with_node_names {
                page.node_names.push(node.name.clone());
            }
        }
    }
    Ok(page)
}

/// Each kind of trouble once, behind the nodes that have it.
fn notices_about(ledger: &Ledger, nodes: &[&NodeEntry], now: Timestamp) -> Vec<String> {
    let mut troubles: Vec<(Obstacle, Vec<&str>)> = Vec::new();
    for node in nodes {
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
fn matches_word(gpu: GpuRef, occupancy: Occupancy, word: &str) -> bool {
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
        || word
            .parse()
            .is_ok_and(|id: u32| gpu.allocations().any(|it| it.job.id.0 == id))
        || gpu.group_name().is_some_and(|group| contains(group, word))
        || !profiles.is_empty() && contains(&profiles.to_string(), &word.replace('-', "_"))
}

/// Ignores the text's letter case, and allocates no memory. `word` is in lower case, and not empty.
fn contains(text: &str, word: &str) -> bool {
    let word = word.as_bytes();
    let mut parts = text.as_bytes().windows(word.len());
    parts.any(|part| part[0].to_ascii_lowercase() == word[0] && part.eq_ignore_ascii_case(word))
}
