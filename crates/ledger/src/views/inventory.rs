//! The inventory: what state each GPU is in, the totals, and a filtered page of the list.

use libpower::hostlist::{Hostlist, fold};
use libpower::protocol::gpu_filter::{GpuFilter, Occupancy};
use libpower::protocol::gpus::GpuPage;
use libpower::protocol::obstacle::Obstacle;
use libpower::units::Timestamp;

use crate::node::{GpuEntry, NodeEntry};
use crate::{Ledger, Refusal};

/// `word` is in lower case.
fn has_part(text: &str, word: &str) -> bool {
    let (text, word) = (text.as_bytes(), word.as_bytes());
    let is_at =
        |part: &[u8]| part[0].to_ascii_lowercase() == word[0] && part.eq_ignore_ascii_case(word);
    word.is_empty() || text.windows(word.len()).any(is_at)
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

    fn answers_to(&self, node: &NodeEntry, gpu: &GpuEntry, usage: Occupancy, word: &str) -> bool {
        if let Some((name, index)) = word.split_once(':') {
            return node.name.eq_ignore_ascii_case(name)
                && (index.is_empty() || index.parse() == Ok(gpu.info.index.0));
        }
        // A few digits or letters are part of most UUIDs.
        const SHORTEST_OF_UUID: usize = 8;
        let info = &gpu.info;
        let uuids = std::iter::once(&info.uuid).chain(info.slices.iter().map(|slice| &slice.uuid));
        let has_job = |id: u32| {
            let mut allocations = node.open_allocations();
            allocations
                .any(|allocation| allocation.job.id.0 == id && allocation.gpu(&info.uuid).is_some())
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
