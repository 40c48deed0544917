//! The samples that the report of a pilot takes its peaks from.

use std::time::Duration;

use libpower::protocol::sync::Mode;
use libpower::units::Timestamp;
use libpower::usage::Peak;

use super::domains::domain_views;
use super::web::charted;
use crate::Ledger;

pub fn is_observing(ledger: &Ledger) -> bool {
    let cluster = &ledger.cluster;
    let mut nodes = cluster.nodes.present();
    nodes.any(|node| cluster.chosen_mode_of(node) == Mode::Observe)
}

/// The draw of all GPUs, of the outermost domains, and of any other that is over its limit. Each stands for `lasting`.
pub fn pilot_sample(ledger: &Ledger, lasting: Duration, now: Timestamp) -> Vec<Peak> {
    let cluster = &ledger.cluster;
    let sample = |domain, draw_w, limit_w: Option<f64>| Peak {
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
    };
    let heard = cluster
        .nodes
        .present()
        .filter(|node| cluster.agent_is_alive(node, now));
    let draws = heard
        .flat_map(|node| &node.gpus)
        .filter_map(|gpu| gpu.draw());
    let all_gpus = draws.reduce(|sum, draw| sum + draw);
    let mut peaks = Vec::from_iter(all_gpus.map(|draw_w| sample(None, draw_w, None)));
    let outermost = charted(cluster.site.topology().domains());
    for (at, domain) in domain_views(ledger, now).into_iter().enumerate() {
        if let Some(draw_w) = domain.draw_w {
            let peak = sample(Some(domain.name), draw_w, domain.limit_w);
            if outermost.contains(&at) || peak.over_limit_s > 0.0 {
                peaks.push(peak);
            }
        }
    }
    peaks
}
