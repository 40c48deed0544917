//! The samples that the report of a pilot takes its peaks from.

use std::time::Duration;

use libpower::protocol::sync::Mode;
use libpower::topology::{DomainId, round_up};
use libpower::units::Timestamp;
use libpower::usage::Peak;

use super::domains::{finite, node_draws, node_draws_or};
use super::web::charted;
use crate::Ledger;

pub fn is_observing(ledger: &Ledger) -> bool {
    let cluster = &ledger.cluster;
    let mut nodes = cluster.nodes.present();
    nodes.any(|node| cluster.chosen_mode_of(node) == Mode::Observe)
}

/// The draw of all GPUs, of the outermost domains, and of any other that is over its limit. Each stands for `lasting`.
///
/// Some node of a large cluster is nearly always down, so a sample has what was heard, and is marked as partial.
pub fn pilot_sample(ledger: &Ledger, lasting: Duration, now: Timestamp) -> Vec<Peak> {
    let cluster = &ledger.cluster;
    let sample = |domain, draw_w, limit_w: Option<f64>, is_whole| Peak {
        domain,
        peak_w: draw_w,
        peak_ms: now,
        limit_w,
        over_limit_s: if limit_w.is_some_and(|limit| draw_w > limit) {
            lasting.as_secs_f64()
        } else {
            0.0
        },
        sampled_s: lasting.as_secs_f64(),
        partial_s: if is_whole { 0.0 } else { lasting.as_secs_f64() },
    };
    let draws = cluster.nodes.present().flat_map(|node| {
        let is_heard = cluster.agent_is_alive(node, now);
        let gpus = node.gpus.iter();
        gpus.map(move |gpu| gpu.draw().filter(|_| is_heard))
    });
    let draws = Vec::from_iter(draws);
    let Some(all_gpus) = draws
        .iter()
        .flatten()
        .copied()
        .reduce(|sum, draw| sum + draw)
    else {
        return Vec::new();
    };
    let mut peaks = vec![sample(None, all_gpus, None, !draws.contains(&None))];
    let site = &cluster.site;
    let heard = site.loads(&node_draws_or(0.0, cluster, now));
    let whole = site.loads(&node_draws(cluster, now));
    let domains = site.topology().domains();
    let outermost = charted(domains);
    for (domain, id) in domains.iter().zip((0..).map(DomainId)) {
        let peak = sample(
            Some(domain.name.clone()),
            round_up(heard.load(id)),
            finite(site.limits_in_force()[id.index()]),
            whole.load(id).is_finite(),
        );
        if outermost.contains(&id.index()) || peak.over_limit_s > 0.0 {
            peaks.push(peak);
        }
    }
    peaks
}
