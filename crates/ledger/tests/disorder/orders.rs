//! What admins have ordered, kept from their commands and the answers alone, and compared with what the ledger shows.

mod cuts;
mod groups;

use ledger::{Ledger, views};
use libpower::job::Job;
use libpower::protocol::status::SteeringState;
use libpower::protocol::sync::Mode;
use libpower::units::{Amount, Timestamp, Watts};

use crate::clock::Clock;
use crate::config::Config;
use crate::site::{DOMAINS, NODES, PerDomain, RATED_W};

pub use cuts::{Cuts, DAY};
pub use groups::{Group, GroupOrder, Groups};

#[derive(Clone, Debug, PartialEq)]
pub struct Orders {
    pub config: Config,
    pub rated: PerDomain,
    pub cuts: Cuts,
    pub groups: Groups,
    pub modes: [Mode; NODES.len()],
    pub node_caps: [Option<Amount>; NODES.len()],
    /// The last entry of a job counts.
    pub job_caps: Vec<(Job, Amount)>,
    pub is_steering: bool,
}

impl Orders {
    pub fn new(config: Config) -> Orders {
        Orders {
            config,
            rated: RATED_W,
            cuts: Cuts::default(),
            groups: Groups::default(),
            modes: Default::default(),
            node_caps: Default::default(),
            job_caps: Vec::new(),
            is_steering: true,
        }
    }

    /// The most that each domain may have now.
    pub fn limits(&self) -> PerDomain {
        self.cuts.highest_limits(self.rated)
    }

    pub fn job_cap(&self, job: &Job) -> Option<Amount> {
        Some(self.job_caps.iter().rfind(|(set, _)| set == job)?.1)
    }

    pub fn node_cap(&self, node: usize) -> Option<Watts> {
        Some(self.node_caps[node]?.of(crate::site::RANGE.max))
    }

    /// A failure begins with `rule`. Jobs' caps and the limits of single GPUs are judged at rest.
    pub fn check(&self, ledger: &Ledger, clock: &Clock, now: Timestamp, rule: &str) {
        let (shown, highest) = (shown_limits(ledger, clock.wall(now)), self.limits());
        let lowest = self.cuts.lowest_limits(self.rated, clock);
        for (at, name) in DOMAINS.iter().enumerate() {
            assert!(
                shown[at] <= highest[at],
                "rule 8: a limit is lifted: {name} has {shown:?} at {now:?}, under {self:?}"
            );
            assert!(
                shown[at] >= lowest[at],
                "{rule}: {name} has a cut that nobody has ordered: {shown:?}, under {self:?}"
            );
        }
        self.cuts.check_listed(ledger, clock.wall(now), rule);
        self.groups.check(ledger, rule);
        for (node, name) in NODES.iter().enumerate() {
            let desired = views::desired_state(ledger, name);
            let mode = if desired.in_maintenance {
                Mode::Pause
            } else {
                self.modes[node]
            };
            assert_eq!(desired.mode, mode, "{rule}: {name}'s mode");
            assert_eq!(
                desired.preset.cap, self.node_caps[node],
                "{rule}: {name}'s cap"
            );
        }
        let is_steering = views::steering(ledger).state == SteeringState::On;
        assert_eq!(is_steering, self.is_steering, "{rule}: steering");
    }
}

pub fn shown_limits(ledger: &Ledger, wall: Timestamp) -> PerDomain {
    let domains = views::topology_view(ledger, wall).domains;
    DOMAINS.map(|name| {
        let domain = domains.iter().find(|it| it.name == name);
        domain.and_then(|it| it.limit_w).unwrap_or(f64::INFINITY)
    })
}
