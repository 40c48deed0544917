//! The messages between the nodes and the server, and what their arrival sets off.

use std::time::Duration;

use libpower::allocation::NodeAllocation;
use libpower::converge::{ConvergeStep, HookSyncState, SyncStage};
use libpower::protocol::sync::{DesiredState, NodeReport};
use libpower::units::Timestamp;

use crate::machine::Trouble;
use crate::rules::{Moment, Warrant};
use crate::site::NODES;
use crate::trace;
use crate::world::{Node, World};

/// Who waits for the answer to a report.
pub enum Caller {
    Agent,
    /// A Prolog may wait for a raise until some time.
    Hook(HookSyncState, Option<Timestamp>),
    /// It applies an answer that the network has repeated.
    Echo,
    Dead,
}

pub struct Call {
    pub node: usize,
    pub caller: Caller,
    pub report: NodeReport,
    pub made: Moment,
    /// How long the server may hold the answer while it has no news.
    pub wait: Duration,
}

pub enum Message {
    Report(Call),
    Answer(Call, Box<DesiredState>, Moment),
    /// The caller learns that no answer will come.
    Failure(Call),
}

impl Message {
    pub fn call(&mut self) -> &mut Call {
        let (Message::Report(call) | Message::Answer(call, ..) | Message::Failure(call)) = self;
        call
    }

    /// What its caller sees if it is lost.
    pub fn lost(self) -> Message {
        let (Message::Report(call) | Message::Answer(call, ..) | Message::Failure(call)) = self;
        Message::Failure(call)
    }
}

impl World {
    pub fn send(&mut self, node: usize, caller: Caller, report: NodeReport, wait: Duration) {
        let wait = if report.allocations.iter().all(NodeAllocation::is_open) {
            wait
        } else {
            Duration::ZERO
        };
        let made = self.judge.moment();
        let reaches = report.gpus.iter().map(|gpu| {
            (
                gpu.reading
                    .and_then(|it| it.configured_watts())
                    .unwrap_or_default()
                    .0,
                gpu.max_pending_limit.0,
            )
        });
        trace!(
            self,
            "n{node} makes report {made}: {:?}, limits and reaches {:?}",
            report.generation,
            reaches.collect::<Vec<_>>()
        );
        self.judge.note_acknowledged(node, report.generation);
        self.network.push(Message::Report(Call {
            node,
            caller,
            report,
            made,
            wait,
        }));
    }

    pub fn deliver(&mut self, mut message: Message) {
        let node = message.call().node;
        let is_refused = self.server.is_down() && matches!(message, Message::Report(_));
        if self.nodes[node].is_cut_off || is_refused {
            message = message.lost();
        }
        match message {
            Message::Report(call) => self.take_report(call),
            Message::Answer(call, desired, sent) => self.take_answer(call, *desired, sent),
            Message::Failure(call) => match call.caller {
                Caller::Agent => {
                    self.nodes[node].pace.failed(0);
                    self.nodes[node].is_agent_busy = false;
                }
                Caller::Hook(_, Some(_)) => {
                    drop(self.converge(node, ConvergeStep::after(SyncStage::Down), None))
                }
                _ => {}
            },
        }
    }

    fn take_answer(&mut self, call: Call, desired: DesiredState, sent: Moment) {
        let Call {
            node,
            caller,
            report,
            ..
        } = call;
        if matches!(caller, Caller::Dead) {
            return;
        }
        trace!(
            self,
            "n{node} gets the answer {sent} to report {}", call.made
        );
        for allocation in report
            .allocations
            .iter()
            .filter(|allocation| !allocation.is_open())
        {
            self.nodes[node]
                .machine
                .files
                .get_mut()
                .outbox
                .remove(&allocation.id);
        }
        self.nodes[node].is_unanswered_since_boot = false;
        let first_sent = self.nodes[node]
            .answers
            .entry(desired.generation)
            .or_insert(sent);
        *first_sent = sent.min(*first_sent);
        let warrant = Some(Warrant {
            generation: desired.generation,
            sent,
        });
        match caller {
            Caller::Agent => {
                self.nodes[node].pace.answered(&desired);
                self.agent_round(node, SyncStage::answered(desired, report), warrant);
            }
            Caller::Hook(mut exchange, until) => {
                let time_left = until.map_or(Duration::ZERO, |until| until.since(self.now));
                if !exchange.must_apply(&desired, &report, time_left) {
                    return;
                }
                let next = self.converge(
                    node,
                    ConvergeStep::after(SyncStage::answered(desired, report)),
                    warrant,
                );
                if let Some(report) = next.filter(|_| !exchange.is_over()) {
                    let wait = exchange.wait;
                    self.send(node, Caller::Hook(exchange, until), report, wait);
                }
            }
            _ => drop(self.converge(
                node,
                ConvergeStep::after(SyncStage::answered(desired, report)),
                warrant,
            )),
        }
    }

    /// Lets time pass while every agent runs and every message arrives.
    pub fn run_smoothly(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds / 250 {
            (0..NODES.len()).for_each(|node| self.wake_agent(node, SyncStage::Pending));
            for round in 0.. {
                // A node that cannot store its news sends it again and again.
                let is_full = |node: &Node| node.machine.trouble == Trouble::FullDisk;
                if round > 3 && self.nodes.iter().any(is_full) {
                    break;
                }
                assert!(round < 100, "the nodes and the ledger never agree");
                for message in std::mem::take(&mut self.network) {
                    self.deliver(message);
                }
                self.commit();
                if self.network.is_empty() {
                    break;
                }
            }
            self.pass(250);
        }
    }
}
