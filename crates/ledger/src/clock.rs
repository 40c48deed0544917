//! Steps of the server's wall clock. Every deadline moves with the clock, so that a step ends no wait.

#[cfg(test)]
mod tests;

use libpower::clock::NodeTime;
use libpower::span::Span;

use crate::Ledger;

pub fn follow(ledger: &mut Ledger, time: &NodeTime) {
    ledger.cluster.maintenance.follow_clock(time);
    let Some(step) = ledger.cluster.site.follow_clock(time) else {
        return;
    };
    ledger.cluster.nodes.follow_step(step);
    ledger.gate.follow_step(step);
    ledger.operations.follow_step(step);
    ledger.partitioning.follow_step(step);
    let way = if step.0 < 0 { "back" } else { "forward" };
    let length = Span(step.length());
    ledger.log(
        time.wall,
        format!("the server's clock was set {way} by {length}"),
    );
}
