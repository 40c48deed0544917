//! The real ledger, worked as server/src/engine.rs works it: change, fit, store, and only then answer.

use std::convert::Infallible;
use std::time::Duration;

use ledger::views::desired_state;
use ledger::{Actor, Ledger, Observation, Stored, Timing};
use libpower::allocation::NodeAllocation;
use libpower::protocol::sync::{DesiredState, Generation};
use libpower::units::Timestamp;

use crate::clock::Clock;
use crate::config::{Config, TopologyFile};
use crate::database::Database;
use crate::network::{Call, Message};
use crate::rules::Moment;
use crate::site::{NODES, RATED_W};
use crate::tally::Event;
use crate::trace;
use crate::world::World;

pub const TIMING: Timing = Timing {
    steering_step: Some(Duration::from_secs(1)),
    lower_deadline: Duration::from_secs(5),
    silent_after: Duration::from_secs(20),
};

/// A long poll, with the answer that it gets if no news comes in time.
struct Poll {
    call: Call,
    desired: DesiredState,
    made: Moment,
    until: Timestamp,
}

pub struct Server {
    pub ledger: Ledger,
    pub database: Database,
    pub clock: Clock,
    pub config_file: Config,
    pub topology_file: TopologyFile,
    pub down_until: Option<Timestamp>,
    /// How long a large site goes without a fit after each one.
    pub fit_pause: Duration,
    pub next_fit: Timestamp,
    /// What the server knew then is in its grants.
    last_fit: Moment,
    pub fails_next_commit: bool,
    /// The next commit answers an admin.
    pub has_commands: bool,
    /// The reports that the next commit answers.
    batch: Vec<Call>,
    polls: Vec<Poll>,
}

impl Server {
    /// It is yet to start.
    pub fn new(config: Config, now: Timestamp) -> Server {
        Server {
            ledger: Ledger::new(Stored::default(), config.policy(), TIMING, now),
            database: Database::default(),
            clock: Clock::default(),
            config_file: config,
            topology_file: TopologyFile::Sound(RATED_W),
            down_until: Some(now),
            fit_pause: Duration::ZERO,
            next_fit: now,
            last_fit: 0,
            fails_next_commit: false,
            has_commands: false,
            batch: Vec::new(),
            polls: Vec::new(),
        }
    }

    pub fn is_down(&self) -> bool {
        self.down_until.is_some()
    }

    pub fn calls(&mut self) -> impl Iterator<Item = &mut Call> {
        self.batch
            .iter_mut()
            .chain(self.polls.iter_mut().map(|poll| &mut poll.call))
    }

    /// A frozen server still answers its long polls once it thaws.
    pub fn answer_polls_late(&mut self) -> impl Iterator<Item = Message> {
        let polls = self.polls.drain(..);
        polls.map(|poll| Message::Answer(poll.call, Box::new(poll.desired), poll.made))
    }

    pub fn fail_calls(&mut self) -> impl Iterator<Item = Message> {
        let polls = self.polls.drain(..).map(|poll| poll.call);
        self.batch.drain(..).chain(polls).map(Message::Failure)
    }
}

impl World {
    /// The time that the ledger is given.
    pub fn wall(&self) -> Timestamp {
        self.server.clock.wall(self.now)
    }

    pub fn admin(&self) -> Actor<'static> {
        Actor {
            name: "root",
            now: self.wall(),
        }
    }

    pub fn observe(&mut self, observation: Observation) {
        if !self.server.is_down() {
            let wall = self.wall();
            self.server.ledger.observe(observation, wall);
        }
    }

    pub fn take_report(&mut self, call: Call) {
        trace!(
            self,
            "the server takes report {} of n{}", call.made, call.node
        );
        self.liveness.note_heard(call.node, self.now);
        let wall = self.wall();
        let Server {
            ledger,
            database,
            batch,
            ..
        } = &mut self.server;
        let look_up =
            |allocation: &NodeAllocation| Ok::<_, Infallible>(database.past_of(allocation));
        let Ok(()) = ledger.take_report(call.report.clone(), wall, look_up);
        database.store_history(ledger.take_history());
        batch.push(call);
    }

    pub fn pass(&mut self, milliseconds: u64) {
        self.now = self.now + Duration::from_millis(milliseconds);
        match self.server.down_until {
            Some(until) if until <= self.now => self.start_server(),
            Some(_) => return,
            None => {}
        }
        let time = self.server.clock.read(self.now);
        let ledger = &mut self.server.ledger;
        ledger.follow_clock(&time);
        ledger.tick(time.wall);
        self.liveness.check_silences(ledger, self.now, time.wall);
        self.commit();
        for poll in self
            .server
            .polls
            .extract_if(.., |poll| poll.until <= self.now)
        {
            self.network.push(Message::Answer(
                poll.call,
                Box::new(poll.desired),
                poll.made,
            ));
        }
    }

    /// Ends a batch. Returns whether it was stored.
    pub fn commit(&mut self) -> bool {
        if self.server.is_down() {
            return false;
        }
        let (wall, server) = (self.wall(), &mut self.server);
        let is_fit = server.next_fit <= self.now;
        let effects = if is_fit {
            server.next_fit = self.now + server.fit_pause;
            server.ledger.settle(wall)
        } else {
            self.tally.note(Event::DeferredFit);
            server.ledger.take_effects()
        };
        if std::mem::take(&mut server.fails_next_commit) {
            self.go_back();
            return false;
        }
        server.ledger.observe(Observation::StoreError(None), wall);

        self.orders.cuts.follow(&server.clock, self.now);
        let undone = self.orders.groups.follow(&server.ledger);
        self.tally.add(Event::StrictUndo, undone);
        let has_news = std::mem::take(&mut server.has_commands)
            || effects.site.is_some()
            || !effects.operations.is_empty();
        let has_new_orders = self.orders != self.acknowledged;
        if has_new_orders {
            self.acknowledged = self.orders.clone();
            server.database.note_orders(&self.orders);
        }
        let reissued = server.database.commit(effects);
        if has_news || has_new_orders {
            self.check_orders("rule 7: an acknowledged change does not hold");
        }

        self.judge.set_limits(self.orders.limits());
        self.note_stored_reports();
        if is_fit {
            self.server.last_fit = self.judge.moment();
            self.liveness
                .check_operations(&self.server.ledger, self.now);
        }
        self.answer(reissued);
        true
    }

    pub fn check_orders(&self, rule: &str) {
        let Server { ledger, clock, .. } = &self.server;
        self.orders.check(ledger, clock, self.now, rule);
    }

    fn note_stored_reports(&mut self) {
        for call in &self.server.batch {
            // The GPUs that nobody had to read are reported as they were last seen.
            for (slot, gpu) in call.report.gpus.iter().enumerate() {
                if call.report.from_agent && gpu.reading.is_some() && !gpu.has_old_draw {
                    self.judge.note_told(call.node, slot, call.made);
                }
            }
            for allocation in call.report.allocations.iter().filter(|it| !it.is_open()) {
                assert!(
                    self.server.database.has_ended(&allocation.id),
                    "rule 7: {:?} is acknowledged and not stored",
                    allocation.id
                );
                self.nodes[call.node].owed.remove(&allocation.id);
            }
        }
    }

    fn answer(&mut self, reissued: Vec<(String, Generation)>) {
        let Server {
            ledger,
            batch,
            polls,
            last_fit,
            ..
        } = &mut self.server;
        let made = *last_fit;
        for (name, generation) in reissued {
            trace!(
                self,
                "answer {made} for {name}: {}",
                summary(&desired_state(ledger, &name))
            );
            let has_news = |poll: &mut Poll| {
                NODES[poll.call.node] == name && poll.desired.generation < generation
            };
            for poll in polls.extract_if(.., has_news) {
                self.network.push(Message::Answer(
                    poll.call,
                    Box::new(desired_state(ledger, &name)),
                    made,
                ));
            }
        }
        for call in batch.drain(..) {
            let desired = desired_state(ledger, NODES[call.node]);
            if call.wait.is_zero() || desired.generation > call.report.generation {
                self.network
                    .push(Message::Answer(call, Box::new(desired), made));
            } else {
                let until = self.now + call.wait;
                polls.push(Poll {
                    call,
                    desired,
                    made,
                    until,
                });
            }
        }
    }
}

fn summary(desired: &DesiredState) -> String {
    let grants = desired.grants.iter().map(|it| (it.limit.0, &it.cause));
    let grants = Vec::from_iter(grants);
    format!("{:?}, {}, {grants:?}", desired.generation, desired.mode)
}
