//! The simulated cluster, and the processes on its nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use libpower::allocation::{AllocatedGpu, AllocationId, EndedBy, NodeAllocation};
use libpower::clock::NodeTime;
use libpower::converge::NodeStorage;
use libpower::converge::{AgentSyncState, ConvergeStep, HookSyncState, ReadScope, SyncStage};
use libpower::job::Job;
use libpower::node::Record;
use libpower::protocol::sync::{Generation, Mode};
use libpower::request::Request;
use libpower::units::{GpuIndex, Timestamp, Watts};

use crate::config::Config;
use crate::liveness::Liveness;
use crate::machine::{Machine, Reboot, Trouble};
use crate::network::{Caller, Message};
use crate::orders::Orders;
use crate::rules::{Judge, Moment, Warrant};
use crate::server::Server;
use crate::site::{self, GPUS, NODES, PerDomain, RANGE};
use crate::tally::{Event, Tally};

const START: Timestamp = Timestamp(1_800_000_000_000);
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

pub struct Node {
    pub machine: Machine,
    /// No message reaches it or leaves it.
    pub is_cut_off: bool,
    pub has_agent: bool,
    /// Its agent has a call under way.
    pub is_agent_busy: bool,
    rounds: usize,
    pub pace: AgentSyncState,
    /// The allocations that have been on its disk, and whose final record is yet to reach the server.
    pub owed: BTreeSet<AllocationId>,
    /// When the server first sent each generation that has reached the node.
    pub answers: BTreeMap<Generation, Moment>,
    pub is_unanswered_since_boot: bool,
}

pub struct World {
    pub server: Server,
    pub nodes: Vec<Node>,
    pub network: Vec<Message>,
    pub now: Timestamp,
    /// With the commands that the next commit answers.
    pub orders: Orders,
    pub acknowledged: Orders,
    pub judge: Judge,
    pub liveness: Liveness,
    /// The runs that Slurm has started and not ended.
    pub computing: Vec<Job>,
    pub is_traced: bool,
    pub tally: Tally,
}

impl World {
    pub fn new(default_bundle: &'static str) -> World {
        let config = Config::new(default_bundle);
        let node = |node| Node {
            machine: Machine::new(node, config.policy(), START),
            is_cut_off: false,
            has_agent: true,
            is_agent_busy: false,
            rounds: 0,
            pace: AgentSyncState::default(),
            owed: BTreeSet::new(),
            answers: BTreeMap::new(),
            is_unanswered_since_boot: true,
        };
        let mut world = World {
            server: Server::new(config, START),
            nodes: (0..NODES.len()).map(node).collect(),
            network: Vec::new(),
            now: START,
            orders: Orders::new(config),
            acknowledged: Orders::new(config),
            judge: Judge::new(),
            liveness: Liveness::default(),
            computing: Vec::new(),
            is_traced: false,
            tally: Tally::default(),
        };
        world.pass(0);
        world
    }

    pub fn loads(&self) -> PerDomain {
        site::loads(|node, slot| self.nodes[node].machine.limits()[slot])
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
        if self.nodes[node].has_agent && !self.nodes[node].is_agent_busy {
            self.agent_round(node, stage, None);
        }
    }

    pub fn agent_round(&mut self, node: usize, stage: SyncStage, warrant: Option<Warrant>) {
        // On a slow driver, the GPUs take turns.
        let mut due = Vec::from_iter((0..GPUS as u32).map(GpuIndex));
        let Node {
            rounds,
            is_agent_busy,
            ..
        } = &mut self.nodes[node];
        *rounds += 1;
        if *is_agent_busy && rounds.is_multiple_of(3) {
            due = vec![due[*rounds / 3 % GPUS]];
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
        self.nodes[node].machine.unsaved.clear();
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
        self.nodes[node].is_unanswered_since_boot = true;
        let Node { machine, owed, .. } = &mut self.nodes[node];
        machine.reboot(how, self.now);
        if machine.is_diskless || matches!(how, Reboot::PowerCut { .. }) {
            self.judge.forget_acknowledged(node);
            owed.clear();
        }
        for (slot, limit) in machine.limits().into_iter().enumerate() {
            self.judge.note_surprise(node, slot, limit);
        }
    }

    /// An allocation that was in the record alone is gone with it.
    pub fn damage_record(&mut self, node: usize) {
        self.nodes[node].is_unanswered_since_boot = false;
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

    /// An engineer raises the GPUs that the node says are theirs. The server must have made room for that.
    pub fn burn_in(&mut self, node: usize) {
        // An admin who has also stopped gpupower on the node has taken it out of the budget.
        if self.orders.modes[node] != Mode::Enforce {
            return;
        }
        let Node {
            machine, answers, ..
        } = &mut self.nodes[node];
        let Some(record) = machine.files.borrow().record.clone() else {
            return;
        };
        let generation = record.desired.generation;
        // On a full disk, the record may still show a maintenance that the node knows to be over.
        if generation < machine.newest_generation() {
            return;
        }
        let warrant = answers
            .get(&generation)
            .map(|&sent| Warrant { generation, sent });
        for (slot, state) in record.gpus.iter().enumerate() {
            if state.is_handed_over && record.desired.in_maintenance && warrant.is_some() {
                machine.settings[slot].get_mut().limit = Some(RANGE.max.into());
                machine.set_by_hand[slot].push(RANGE.max);
                self.judge.check_write(node, slot, RANGE.max, warrant);
                self.tally.note(Event::BurnIn);
            }
        }
    }

    pub fn mend(&mut self) {
        for node in &mut self.nodes {
            (node.machine.trouble, node.is_cut_off) = (Trouble::None, false);
            node.machine.fuse.set(None);
            node.has_agent = true;
        }
        self.server.fails_next_commit = false;
        if let Some(until) = self.server.down_until {
            self.pass(until.since(self.now).as_millis() as u64);
        }
    }
}

fn at(wall: Timestamp) -> NodeTime {
    NodeTime {
        wall,
        ..NodeTime::default()
    }
}
