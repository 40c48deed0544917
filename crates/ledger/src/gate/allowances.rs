//! The times in which the gate holds raises back, or is patient with a node that is late.

use std::time::Duration;

use libpower::clock::ClockStep;
use libpower::units::Timestamp;

use crate::Timing;
use crate::cluster::Cluster;
use crate::nodes::Nodes;

/// After a start, raises wait this long for the agents, whose reports reveal a database from a backup.
const START_UP_GRACE: Duration = Duration::from_secs(3);

/// A backlog counts as over once no report has waited for this long.
const BACKLOG_TAIL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub struct Allowances {
    warming_up_until: Option<Timestamp>,
    /// When the server started, for as long as agents that it knows are still on their way back.
    starting_since: Option<Timestamp>,
    /// No deadline is missed before this, because acknowledgements queue behind all those first reports.
    deadlines_count_from: Timestamp,
    /// Until when reports queue at the server, and by how much that puts off every deadline.
    backlog: (Timestamp, Duration),
    raises_paused_until: Option<Timestamp>,
}

impl Allowances {
    pub fn at_start(now: Timestamp) -> Allowances {
        Allowances {
            warming_up_until: Some(now + START_UP_GRACE),
            starting_since: Some(now),
            ..Allowances::default()
        }
    }

    pub fn is_warming_up(&self) -> bool {
        self.warming_up_until.is_some()
    }

    pub fn may_raise(&self) -> bool {
        self.warming_up_until.is_none() && self.raises_paused_until.is_none()
    }

    pub fn pause_raises(&mut self, until: Timestamp) {
        self.raises_paused_until = Some(until);
    }

    /// Returns whether it has ended just now.
    pub fn end_warm_up(&mut self, nodes: &Nodes, now: Timestamp) -> bool {
        let is_over = |until: &mut Timestamp| *until <= now || nodes.have_all_agents_reported();
        self.warming_up_until.take_if(is_over).is_some()
    }

    /// Returns whether it has ended just now.
    pub fn end_pause(&mut self, now: Timestamp) -> bool {
        self.raises_paused_until
            .take_if(|until| *until <= now)
            .is_some()
    }

    pub fn allow_for_start(&mut self, cluster: &Cluster, now: Timestamp) {
        let Some(since) = self.starting_since else {
            return;
        };
        if now.since(since) >= cluster.timing.silent_after
            || cluster.nodes.have_all_agents_reported()
        {
            self.starting_since = None;
        } else {
            self.deadlines_count_from = now + cluster.timing.lower_deadline;
        }
    }

    pub fn do_deadlines_count(&self, now: Timestamp) -> bool {
        self.deadlines_count_from <= now
    }

    /// A node still has no more than three times `lower_deadline`, which is how early a later cut begins.
    pub fn note_backlog(&mut self, timing: &Timing, now: Timestamp) {
        self.backlog = (now + BACKLOG_TAIL, 2 * timing.lower_deadline);
    }

    pub fn is_missed(&self, deadline: Timestamp, now: Timestamp) -> bool {
        let (until, extension) = self.backlog;
        deadline <= now && (until <= now || deadline + extension <= now)
    }

    pub fn follow_step(&mut self, step: ClockStep) {
        self.warming_up_until += step;
        self.starting_since += step;
        self.deadlines_count_from += step;
        self.backlog.0 += step;
        self.raises_paused_until += step;
    }
}
