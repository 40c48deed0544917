//! A ledger and its nodes, joined by a network that loses, delays and reorders.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use serde_json::json;

use super::disk::Disk;
use super::node::{GPUS, Node};
use crate::hold::{Hold, HoldId};
use crate::ledger::{Actor, Ledger, Timing};
use crate::node::Contact;
use crate::policy::{Policy, Priorities};
use crate::sync::{Desired, Generation, Report};
use crate::units::{Priority, Timestamp, Watts};

pub const NODES: [&str; 4] = ["n0", "n1", "n2", "n3"];
pub const DOMAINS: [&str; 3] = ["rack0", "rack1", "row"];
pub const RATED_W: PerDomain = [3300.0, 3300.0, 6000.0];
pub const PARTITIONS: [&str; 3] = ["high", "middle", "low"];
const BASE_W: f64 = 100.0;
const EFFICIENCY: f64 = 0.95;
const TIMING: Timing = Timing {
    steering_step: Some(Duration::from_secs(1)),
    lower_deadline: Duration::from_secs(5),
    silent_after: Duration::from_secs(20),
};

/// One figure for each of `DOMAINS`.
pub type PerDomain = [f64; 3];

pub enum Message {
    Report(usize, Box<Report>),
    Reply {
        node: usize,
        desired: Desired,
        /// The ended holds that the server has stored.
        stored: Vec<HoldId>,
        /// The place in `World::limits` of those in force when it was sent.
        era: usize,
    },
}

pub struct World {
    pub ledger: Ledger,
    pub nodes: Vec<Node>,
    pub network: Vec<Message>,
    pub now: Timestamp,
    /// The domains' limits after each cut and reset.
    pub limits: Vec<PerDomain>,
    pub raises: usize,
    disk: Disk,
    /// The reports that the next commit answers.
    unanswered: Vec<(usize, Vec<HoldId>)>,
    /// Each node's long poll, with the generation that it has been sent.
    polls: [Generation; NODES.len()],
}

fn policy(default_bundle: &str) -> Policy {
    let priorities = Priorities {
        partition: (0..)
            .zip(PARTITIONS)
            .map(|(rank, name)| (name.to_owned(), Priority(rank)))
            .collect(),
        ..Priorities::default()
    };
    Policy::new(BTreeMap::new(), Some(default_bundle), None, priorities).unwrap()
}

/// The domains above a node, as places in `DOMAINS`. n1 hangs on both racks.
pub fn above(node: usize) -> &'static [usize] {
    [&[0, 2][..], &[0, 1, 2], &[1, 2], &[1, 2]][node]
}

impl World {
    pub fn new(default_bundle: &str) -> World {
        let (disk, now) = (Disk::default(), Timestamp(1_000_000));
        let rack = |at: usize| json!({"name": DOMAINS[at], "limit_w": RATED_W[at], "efficiency": EFFICIENCY, "parents": ["row"]});
        let node = |at: usize| {
            let racks = above(at).iter().map(|domain| DOMAINS[*domain]);
            let racks: Vec<&str> = racks.filter(|name| *name != "row").collect();
            json!({"name": NODES[at], "base_w": BASE_W, "parents": racks})
        };
        let topology = json!({
            "domains": [rack(0), rack(1), {"name": "row", "limit_w": RATED_W[2]}],
            "nodes": [node(0), node(1), node(2), node(3)],
        });
        let mut world = World {
            ledger: Ledger::new(disk.load(), policy(default_bundle), TIMING, now),
            nodes: NODES.map(Node::new).into(),
            network: Vec::new(),
            now,
            limits: vec![RATED_W],
            raises: 0,
            disk,
            unanswered: Vec::new(),
            polls: Default::default(),
        };
        let topology = serde_json::from_value(topology).unwrap();
        world.ledger.set_topology(topology, world.admin());
        world.commit();
        world
    }

    pub fn admin(&self) -> Actor<'static> {
        Actor {
            name: "root",
            now: self.now,
        }
    }

    /// From the GPUs' real limits, without the product's arithmetic.
    pub fn loads(&self) -> PerDomain {
        let load = |at: usize| BASE_W + self.nodes[at].limits().into_iter().sum::<Watts>().as_f64();
        let racks = [load(0) + load(1) / 2.0, load(1) / 2.0 + load(2) + load(3)];
        [racks[0], racks[1], (racks[0] + racks[1]) / EFFICIENCY]
    }

    pub fn pass(&mut self, milliseconds: u64) {
        self.now = self.now + Duration::from_millis(milliseconds);
        self.ledger.tick(self.now);
        self.commit();
    }

    /// The end of a batch: fit, store, and then answer.
    pub fn commit(&mut self) {
        self.ledger.settle(self.now);
        self.disk.commit(&mut self.ledger);
        let mut answers: BTreeMap<_, _> = self.unanswered.drain(..).collect();
        for (node, name) in NODES.iter().enumerate() {
            let (desired, stored) = (self.ledger.desired(name), answers.remove(&node));
            if stored.is_some() || desired.generation > self.polls[node] {
                self.polls[node] = desired.generation;
                self.network.push(Message::Reply {
                    node,
                    desired,
                    stored: stored.unwrap_or_default(),
                    era: self.limits.len() - 1,
                });
            }
        }
    }

    /// Long polls do not outlive the server, so nodes hear nothing more until they report.
    pub fn restart(&mut self) {
        self.commit();
        self.ledger = Ledger::new(
            self.disk.load(),
            self.ledger.policy().clone(),
            TIMING,
            self.now,
        );
        self.polls.fill(Generation(u64::MAX));
    }

    pub fn store_journal(&mut self) {
        self.disk.store_journal(&mut self.ledger);
    }

    /// Writes a node's GPUs one by one. A raise must fit the limits of some time since `era`,
    /// because no server can call back a grant that is on its way.
    fn align(&mut self, node: usize, contact: Contact, era: usize) {
        for slot in 0..GPUS {
            let is_raise = self.nodes[node].align(slot, self.ledger.policy(), contact);
            // A node that has never had an answer knows of no budget, and restores what it found.
            if !is_raise || !self.nodes[node].record.desired.budgeted {
                continue;
            }
            assert_eq!(contact, Contact::Fresh, "n{node} raised on its own");
            self.raises += 1;
            for &domain in above(node) {
                let limits = self.limits[era..].iter().map(|limits| limits[domain]);
                let (load, limit) = (self.loads()[domain], limits.fold(0.0, f64::max));
                let name = DOMAINS[domain];
                assert!(
                    load <= limit + 1e-6,
                    "a raise on n{node} took {name} to {load} W of {limit} W"
                );
            }
        }
    }

    pub fn send_report(&mut self, node: usize) {
        let report = Box::new(self.nodes[node].report());
        self.network.push(Message::Report(node, report));
    }

    /// What an agent or an Epilog does with no answer in hand.
    pub fn work_alone(&mut self, node: usize) {
        self.align(node, Contact::Lost, 0);
        self.send_report(node);
    }

    pub fn deliver(&mut self, message: Message) {
        match message {
            Message::Report(node, _) | Message::Reply { node, .. } if self.nodes[node].cut_off => {}
            Message::Report(node, report) => {
                let ended = report.holds.iter().filter(|hold| !hold.is_open());
                self.unanswered
                    .push((node, ended.map(|hold| hold.id.clone()).collect()));
                let look_up = |hold: &Hold| Ok::<_, Infallible>(self.disk.past_of(hold));
                let Ok(()) = self.ledger.take_report(*report, self.now, look_up);
                self.store_journal();
            }
            Message::Reply {
                node,
                desired,
                stored,
                era,
            } => {
                let record = &mut self.nodes[node].record;
                let is_news = desired.generation > record.desired.generation;
                record.holds.retain(|hold| !stored.contains(&hold.id));
                let contact = if record.accept(desired, self.now) {
                    Contact::Fresh
                } else {
                    Contact::Pending
                };
                self.align(node, contact, era);
                if is_news {
                    self.send_report(node);
                }
            }
        }
    }

    /// Mends every fault, and runs until all deadlines have passed and nothing more is sent.
    pub fn calm_down(&mut self) {
        for node in &mut self.nodes {
            (node.stuck, node.cut_off) = (false, false);
        }
        for _ in 0..3 {
            self.pass(4000);
            (0..NODES.len()).for_each(|node| self.send_report(node));
            for round in 0.. {
                assert!(round < 50, "the nodes and the ledger never agree");
                for message in std::mem::take(&mut self.network) {
                    self.deliver(message);
                }
                self.pass(1);
                if self.network.is_empty() {
                    break;
                }
            }
        }
    }
}
