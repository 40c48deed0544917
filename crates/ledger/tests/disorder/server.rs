//! The real ledger, worked as gpupowerd works it: change, fit, store, and only then answer.

use std::convert::Infallible;
use std::time::Duration;

use ledger::views::desired_state;
use ledger::{Actor, Ledger, Stored, Timing};
use libpower::allocation::NodeAllocation;
use libpower::policy::Policy;
use libpower::protocol::sync::DesiredState;
use libpower::units::Timestamp;

use crate::database::{Database, Loss};
use crate::rules::Moment;
use crate::site::{self, NODES};
use crate::trace;
use crate::world::{Call, Message, World};

const TIMING: Timing = Timing {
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
    pub policy: Policy,
    pub ledger: Ledger,
    pub database: Database,
    /// The reports that the next commit answers.
    batch: Vec<Call>,
    polls: Vec<Poll>,
}

impl Server {
    pub fn new(policy: Policy, now: Timestamp) -> Server {
        let (mut ledger, mut database) = (
            Ledger::new(Stored::default(), policy.clone(), TIMING, now),
            Database::default(),
        );
        ledger.set_topology(site::topology(), Actor { name: "root", now });
        database.commit(ledger.settle(now));
        Server {
            policy,
            ledger,
            database,
            batch: Vec::new(),
            polls: Vec::new(),
        }
    }

    pub fn calls(&mut self) -> impl Iterator<Item = &mut Call> {
        self.batch
            .iter_mut()
            .chain(self.polls.iter_mut().map(|poll| &mut poll.call))
    }
}

impl World {
    pub fn take_report(&mut self, call: Call) {
        trace!(
            self,
            "the server takes report {} of n{}", call.made, call.node
        );
        let Server {
            ledger,
            database,
            batch,
            ..
        } = &mut self.server;
        let look_up =
            |allocation: &NodeAllocation| Ok::<_, Infallible>(database.past_of(allocation));
        let Ok(()) = ledger.take_report(call.report.clone(), self.now, look_up);
        database.store_history(ledger.take_history());
        batch.push(call);
    }

    pub fn pass(&mut self, milliseconds: u64) {
        self.now = self.now + Duration::from_millis(milliseconds);
        self.server.ledger.tick(self.now);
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

    pub fn commit(&mut self) {
        let Server {
            ledger,
            database,
            batch,
            polls,
            ..
        } = &mut self.server;
        let reissued = database.commit(ledger.settle(self.now));
        for call in batch.iter() {
            // The GPUs that nobody had to read are reported as they were last seen.
            let read = call
                .report
                .gpus
                .iter()
                .enumerate()
                .filter(|(_, gpu)| gpu.reading.is_some() && !gpu.has_old_draw);
            read.filter(|_| call.report.from_agent)
                .for_each(|(slot, _)| self.judge.note_told(call.node, slot, call.made));
            for allocation in call
                .report
                .allocations
                .iter()
                .filter(|allocation| !allocation.is_open())
            {
                assert!(
                    database.has_ended(&allocation.id),
                    "rule 7: {:?} is acknowledged and not stored",
                    allocation.id
                );
                self.nodes[call.node].owed.remove(&allocation.id);
            }
        }
        let made = self.judge.moment();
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

    pub fn restart_server(&mut self, loss: Loss) {
        let Server {
            ledger,
            database,
            batch,
            polls,
            policy,
        } = &mut self.server;
        let calls = batch.drain(..).chain(polls.drain(..).map(|poll| poll.call));
        self.network.extend(calls.map(Message::Failure));
        let (stored, limits) = database.reopen(loss);
        *ledger = Ledger::new(stored, policy.clone(), TIMING, self.now);
        self.judge.set_limits(limits);
        if !matches!(loss, Loss::Killed) {
            self.judge.note_amnesia();
        }
    }
}

fn summary(desired: &DesiredState) -> String {
    let limits: Vec<u32> = desired.grants.iter().map(|grant| grant.limit.0).collect();
    format!("{:?}, {}, {limits:?}", desired.generation, desired.mode)
}
