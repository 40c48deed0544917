//! The nodes' processes, and the network that joins them to the server.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ledger::{Actor, AdminCommand, Observation, Refusal};
use libpower::allocation::{AllocatedGpu, AllocationId, EndedBy, NodeAllocation};
use libpower::clock::NodeTime;
use libpower::converge::{
    AgentSyncState, ConvergeStep, HookSyncState, NodeStorage, ReadScope, SyncStage,
};
use libpower::job::Job;
use libpower::node::Record;
use libpower::protocol::operation::Operation;
use libpower::protocol::sync::{DesiredState, Generation, Mode, NodeReport};
use libpower::request::Request;
use libpower::units::{GpuIndex, Timestamp, Watts};

use crate::machine::{Machine, Reboot, Trouble};
use crate::rules::{Judge, Moment, Warrant};
use crate::server::Server;
use crate::site::{self, GPUS, NODES, OUTSIDER, PerDomain};

const AGENT_INTERVAL: Duration = Duration::from_secs(1);
const PROLOG_PATIENCE: Duration = Duration::from_secs(7);

/// Prints a line of the story of a seed that is being traced.
#[macro_export]
macro_rules! trace {
    ($world:expr, $($line:tt)*) => {
        if $world.is_traced {
            println!("{} {}", $world.now.0, format_args!($($line)*));
        }
    };
}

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

pub struct Node {
    pub machine: Machine,
    /// No message reaches it or leaves it.
    pub is_cut_off: bool,
    /// Its agent has a call under way.
    is_agent_busy: bool,
    next_sample: usize,
    pace: AgentSyncState,
    /// The allocations that have been on its disk, and whose final record is yet to reach the server.
    pub owed: BTreeSet<AllocationId>,
    /// When the server first sent each generation that has reached the node.
    answers: BTreeMap<Generation, Moment>,
}

pub struct World {
    pub server: Server,
    pub nodes: Vec<Node>,
    pub network: Vec<Message>,
    pub now: Timestamp,
    pub judge: Judge,
    /// The runs that Slurm has started and not ended.
    pub computing: Vec<Job>,
    pub is_traced: bool,
    /// How many processes died between two writes.
    pub kills: usize,
    /// How many GPUs rose on watts that their node had kept.
    pub offline_raises: usize,
}

impl World {
    pub fn new(default_bundle: &str) -> World {
        let now = Timestamp(1_000_000);
        let node = |node| Node {
            machine: Machine::new(node),
            is_cut_off: false,
            is_agent_busy: false,
            next_sample: 0,
            pace: AgentSyncState::default(),
            owed: BTreeSet::new(),
            answers: BTreeMap::new(),
        };
        World {
            server: Server::new(site::policy(default_bundle), now),
            nodes: (0..NODES.len()).map(node).collect(),
            network: Vec::new(),
            now,
            judge: Judge::new(),
            computing: Vec::new(),
            is_traced: false,
            kills: 0,
            offline_raises: 0,
        }
    }

    /// Makes an admin's change.
    pub fn apply(&mut self, command: AdminCommand) -> Result<Operation, Refusal> {
        let admin = Actor {
            name: "root",
            now: self.now,
        };
        self.server.ledger.apply(command, admin)
    }

    pub fn observe(&mut self, observation: Observation) {
        self.server.ledger.observe(observation, self.now);
    }

    pub fn loads(&self) -> PerDomain {
        site::loads(|node, slot| self.nodes[node].machine.limits()[slot])
    }

    /// Runs the real converge function, and judges what it wrote and reported.
    fn converge(
        &mut self,
        node: usize,
        step: ConvergeStep,
        warrant: Option<Warrant>,
    ) -> Option<NodeReport> {
        let is_restoring =
            matches!(&step.stage, SyncStage::Answered(desired, _) if desired.mode == Mode::Restore);
        let is_agent =
            self.nodes[node].is_agent_busy || matches!(step.scope, ReadScope::Telemetry(_));
        let is_offline = matches!(step.stage, SyncStage::Down);
        let Node {
            machine,
            owed,
            answers,
            ..
        } = &mut self.nodes[node];
        // Each node's clock is off by its own amount.
        let clock = Timestamp(self.now.0 + 700 * node as u64 - 1400);
        let report = machine.converge(&self.server.policy, clock, is_agent, step);
        for write in machine.writes.take() {
            trace!(
                self,
                "n{node} sets GPU {} to {} on {warrant:?}", write.slot, write.limit
            );
            let spare = machine.rebuild().desired;
            let stored_mode = machine
                .files
                .borrow()
                .record
                .as_ref()
                .map(|record| record.desired.mode);
            if node == OUTSIDER {
                assert!(
                    Some(write.limit.into()) <= machine.as_found.limit,
                    "a job lifted a GPU above the site's limit"
                );
            } else if is_restoring
                || [Some(spare.mode), stored_mode].contains(&Some(Mode::Restore))
                || !spare.budgeted
            {
                // A node that has never stored an answer knows of no budget, and restores what it found.
                self.judge.note_surprise(node, write.slot, write.limit);
            } else if is_offline {
                // Its warrant is the answer that it has on its disk.
                let generation = machine.load().unwrap().desired.generation;
                let kept = answers
                    .get(&generation)
                    .map(|&sent| Warrant { generation, sent });
                let raises = self.judge.raises;
                self.judge.check_write(node, write.slot, write.limit, kept);
                self.offline_raises += self.judge.raises - raises;
            } else {
                self.judge
                    .check_write(node, write.slot, write.limit, warrant);
            }
        }
        for allocation in machine
            .files
            .borrow()
            .record
            .iter()
            .flat_map(Record::open_allocations)
        {
            if !owed.contains(&allocation.id) && !self.server.database.has_ended(&allocation.id) {
                owed.insert(allocation.id.clone());
            }
        }
        for allocation in report.iter().flat_map(|report| &report.allocations) {
            let is_released = allocation
                .ending
                .is_some_and(|ending| matches!(ending.by, EndedBy::Epilog | EndedBy::Slurm));
            assert!(
                !is_released || !self.computing.contains(&allocation.job),
                "job {} was released while it ran",
                allocation.job.id
            );
        }
        match &report {
            Some(report) if report.from_agent => check_rule_4(machine, report),
            Some(_) => {}
            None => {
                trace!(self, "the process on n{node} is killed");
                self.kills += 1;
            }
        }
        report
    }

    fn send(&mut self, node: usize, caller: Caller, report: NodeReport, wait: Duration) {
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

    /// A running agent does a hook's work, and reads only the GPUs that it changes.
    fn hook_step<'a>(
        &mut self,
        node: usize,
        stage: SyncStage,
        change: &'a dyn Fn(&mut Record),
    ) -> ConvergeStep<'a> {
        self.nodes[node].pace.forget();
        let (stage, scope) = if self.nodes[node].is_agent_busy {
            (SyncStage::Pending, ReadScope::Nothing)
        } else {
            (stage, ReadScope::Governed)
        };
        ConvergeStep {
            stage,
            scope,
            change,
        }
    }

    pub fn prolog(&mut self, node: usize, job: &Job, request: Request, slots: &[usize]) {
        let gpus = &self.nodes[node].machine.inventory.gpus;
        let used = |slot: &usize| AllocatedGpu {
            uuid: gpus[*slot].uuid.clone(),
            index: gpus[*slot].index,
            ..AllocatedGpu::default()
        };
        let allocation = NodeAllocation {
            id: AllocationId(format!("{:06}", self.judge.moment())),
            node: NODES[node].to_owned(),
            job: job.clone(),
            request,
            started: self.now,
            gpus: slots.iter().map(used).collect(),
            awaits_job_policy: true,
            ..NodeAllocation::default()
        };
        let open = |record: &mut Record| {
            record.open(allocation.clone(), &at(allocation.started));
        };
        let step = self.hook_step(node, SyncStage::AboutToAsk, &open);
        if let Some(report) = self.converge(node, step, None) {
            let caller = Caller::Hook(
                HookSyncState::new(Some(job.id)),
                Some(self.now + PROLOG_PATIENCE),
            );
            self.send(node, caller, report, Duration::ZERO);
        }
    }

    pub fn epilog(&mut self, node: usize, job: &Job) {
        let now = self.now;
        let end = |record: &mut Record| {
            record.end_allocations(EndedBy::Epilog, &at(now), |allocation| {
                Record::is_ended_by_epilog(allocation, job)
            })
        };
        let step = self.hook_step(node, SyncStage::Pending, &end);
        if let Some(report) = self.converge(node, step, None) {
            self.send(
                node,
                Caller::Hook(HookSyncState::new(None), None),
                report,
                Duration::ZERO,
            );
        }
    }

    /// Starts a node's agent, unless it has a call under way.
    pub fn wake_agent(&mut self, node: usize, stage: SyncStage) {
        if !self.nodes[node].is_agent_busy {
            self.agent_round(node, stage, None);
        }
    }

    fn agent_round(&mut self, node: usize, stage: SyncStage, warrant: Option<Warrant>) {
        // On a slow driver, the GPUs take turns.
        let mut due = Vec::from_iter((0..GPUS as u32).map(GpuIndex));
        let is_slow = self.nodes[node].is_agent_busy && self.judge.moment().is_multiple_of(3);
        let turn = &mut self.nodes[node].next_sample;
        if is_slow {
            due = vec![due[*turn]];
            *turn = (*turn + 1) % GPUS;
        }
        let report = self.converge(
            node,
            ConvergeStep {
                scope: ReadScope::Telemetry(&due),
                ..ConvergeStep::after(stage)
            },
            warrant,
        );
        let Node {
            is_agent_busy,
            pace,
            ..
        } = &mut self.nodes[node];
        *is_agent_busy = report.is_some();
        match report.map(|report| pace.shorten(report)) {
            Some(report) => self.send(node, Caller::Agent, report, AGENT_INTERVAL),
            None => *pace = AgentSyncState::default(),
        }
    }

    /// Kills a node's hooks and agent. The reports that they have sent travel on.
    pub fn kill_processes(&mut self, node: usize) {
        let calls = self
            .network
            .iter_mut()
            .map(Message::call)
            .chain(self.server.calls());
        calls
            .filter(|call| call.node == node)
            .for_each(|call| call.caller = Caller::Dead);
        (self.nodes[node].is_agent_busy, self.nodes[node].pace) = Default::default();
    }

    /// No message outlasts a reboot.
    pub fn reboot(&mut self, node: usize, how: Reboot) {
        self.kill_processes(node);
        self.network
            .retain_mut(|message| message.call().node != node);
        let Node { machine, owed, .. } = &mut self.nodes[node];
        machine.reboot(how);
        if let Reboot::PowerCut { .. } = how {
            self.judge.forget_acknowledged(node);
            owed.clear();
        }
        for (slot, limit) in machine.limits().into_iter().enumerate() {
            self.judge.note_surprise(node, slot, limit);
        }
    }

    /// An allocation that was in the record alone is gone with it.
    pub fn damage_record(&mut self, node: usize) {
        let Node { machine, owed, .. } = &mut self.nodes[node];
        let files = machine.files.get_mut();
        files.record = None;
        owed.retain(|id| files.published.contains_key(id) || files.outbox.contains_key(id));
    }

    /// Another writer changes a GPU that gpupower already holds.
    pub fn meddle(&mut self, node: usize, slot: usize, limit: Watts) {
        let machine = &mut self.nodes[node].machine;
        let settings = machine.settings[slot].get_mut();
        if settings.persistence == Some(true) {
            settings.limit = Some(limit.into());
            machine.set_by_hand[slot].push(limit);
            self.judge.note_surprise(node, slot, limit);
        }
    }

    pub fn deliver(&mut self, mut message: Message) {
        let node = message.call().node;
        match if self.nodes[node].is_cut_off {
            message.lost()
        } else {
            message
        } {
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

    pub fn mend(&mut self) {
        for node in &mut self.nodes {
            (node.machine.trouble, node.is_cut_off) = (Trouble::None, false);
            node.machine.fuse.set(None);
        }
    }
}

fn at(wall: Timestamp) -> NodeTime {
    NodeTime {
        wall,
        ..NodeTime::default()
    }
}

/// What an agent reports and records of a GPU that it has sampled is what the GPU has.
fn check_rule_4(machine: &Machine, report: &NodeReport) {
    assert!(report.gpus.is_empty() || report.gpus.len() == GPUS);
    for (state, settings) in report.gpus.iter().zip(&machine.settings) {
        let Some(reading) = state.reading.filter(|_| !state.has_old_draw) else {
            continue;
        };
        assert_eq!(
            reading.settings,
            settings.get(),
            "rule 4: the report on {}",
            state.uuid
        );
        let applied = report
            .allocations
            .iter()
            .filter(|allocation| allocation.is_open() && !allocation.awaits_job_policy);
        for used in applied.filter_map(|allocation| allocation.gpu(&state.uuid)) {
            let recorded = used.latest().map(|period| (period.limit, period.profiles));
            assert_eq!(
                recorded,
                Some((reading.enforced_watts(), reading.enforced_profiles)),
                "rule 4: the record of {}",
                state.uuid
            );
        }
    }
}
