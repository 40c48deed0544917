//! Judges every limit that is written against rules 1 and 2, from the GPUs' real limits.
//!
//! No server can call back an answer that is on its way. So a raise is judged by what the server had been told when
//! it last fitted: a later cut does not count against it, nor does an excess that nobody had shown it yet.

use libpower::protocol::sync::Generation;
use libpower::units::Watts;

use crate::site::{DOMAINS, GPUS, NODES, PerDomain, RANGE, RATED_W, above, loads};

/// Orders the simulation's events.
pub type Moment = u64;

/// The answer that a process has in hand.
#[derive(Clone, Copy, Debug)]
pub struct Warrant {
    pub generation: Generation,
    pub sent: Moment,
}

/// A GPU was lifted by something other than a grant.
struct Surprise {
    from: Watts,
    at: Moment,
    /// When the server took a report that showed it.
    told: Option<Moment>,
}

struct Gpu {
    limit: Watts,
    surprises: Vec<Surprise>,
}

pub struct Judge {
    pub raises: usize,
    moment: Moment,
    gpus: [[Gpu; GPUS]; NODES.len()],
    /// The domains' limits, each from when it came into force.
    limits: Vec<(Moment, PerDomain)>,
    /// The newest generation that each node has told the server it has.
    /// Whether the database has been lost since the node's generation last rose. Its terms may then start lower.
    is_of_lost_database: [bool; NODES.len()],
    acknowledged: [Generation; NODES.len()],
}

impl Judge {
    pub fn new() -> Judge {
        let gpu = |_| Gpu {
            limit: RANGE.max,
            surprises: Vec::new(),
        };
        Judge {
            raises: 0,
            moment: 0,
            gpus: NODES.map(|_| std::array::from_fn(gpu)),
            limits: vec![(0, RATED_W)],
            is_of_lost_database: Default::default(),
            acknowledged: Default::default(),
        }
    }

    pub fn moment(&mut self) -> Moment {
        self.moment += 1;
        self.moment
    }

    fn limits(&self) -> PerDomain {
        self.limits.last().unwrap().1
    }

    pub fn set_limits(&mut self, limits: PerDomain) {
        if limits != self.limits() {
            let from = self.moment();
            self.limits.push((from, limits));
        }
    }

    /// A reboot, another writer or an admin's restore has set this limit.
    pub fn note_surprise(&mut self, node: usize, slot: usize, limit: Watts) {
        let at = self.moment();
        let gpu = &mut self.gpus[node][slot];
        let from = std::mem::replace(&mut gpu.limit, limit);
        if limit > from {
            gpu.surprises.push(Surprise {
                from,
                at,
                told: None,
            });
        }
    }

    /// The server has stored a report that was made at `made`, and in which this GPU was read,
    /// or Slurm's word of that time that the node has rebooted.
    pub fn note_told(&mut self, node: usize, slot: usize, made: Moment) {
        let now = self.moment();
        let surprises = self.gpus[node][slot].surprises.iter_mut();
        for surprise in surprises.filter(|surprise| surprise.at < made) {
            surprise.told.get_or_insert(now);
        }
    }

    /// The server has lost what it was told.
    pub fn note_amnesia(&mut self) {
        for surprise in self
            .gpus
            .iter_mut()
            .flatten()
            .flat_map(|gpu| &mut gpu.surprises)
        {
            surprise.told = None;
        }
    }

    pub fn note_acknowledged(&mut self, node: usize, generation: Generation) {
        // If the node has lost its record too, nobody knows the old generation.
        let is_forgotten = self.is_of_lost_database[node] && generation == Generation(0);
        if is_forgotten || generation > self.acknowledged[node] {
            self.acknowledged[node] = generation;
            self.is_of_lost_database[node] = false;
        }
    }

    pub fn note_lost_database(&mut self) {
        self.is_of_lost_database.fill(true);
    }

    pub fn forget_acknowledged(&mut self, node: usize) {
        self.acknowledged[node] = Generation(0);
    }

    pub fn check_write(
        &mut self,
        node: usize,
        slot: usize,
        limit: Watts,
        warrant: Option<Warrant>,
    ) {
        let gpu = &mut self.gpus[node][slot];
        if std::mem::replace(&mut gpu.limit, limit) >= limit {
            return;
        }
        self.raises += 1;
        gpu.surprises
            .iter_mut()
            .for_each(|surprise| surprise.from = surprise.from.max(limit));
        let Some(Warrant { generation, sent }) = warrant else {
            panic!("rule 2: n{node} raised GPU {slot} to {limit} with no answer in hand");
        };
        assert!(
            generation >= self.acknowledged[node],
            "rule 2: n{node} raised GPU {slot} to {limit} on {generation:?}, after it had reported {:?}",
            self.acknowledged[node]
        );

        let loads = loads(|node, slot| {
            let gpu = &self.gpus[node][slot];
            let untold = gpu
                .surprises
                .iter()
                .filter(|it| it.told.is_none_or(|told| told > sent));
            untold.fold(gpu.limit, |limit, surprise| limit.min(surprise.from))
        });
        let first = self
            .limits
            .iter()
            .rposition(|(from, _)| *from < sent)
            .unwrap();
        for &domain in above(node) {
            let most = self.limits[first..]
                .iter()
                .map(|(_, limits)| limits[domain])
                .fold(0.0, f64::max);
            assert!(
                loads[domain] <= most + 1e-6,
                "rule 1: raising GPU {slot} of n{node} to {limit} took {} to {} W of {most} W",
                DOMAINS[domain],
                loads[domain]
            );
        }
    }
}
