//! The node's one writer. It does the hooks' tasks, follows the server's changes, repairs drift, adopts jobs whose
//! Prolog was lost, keeps the MIG layout and reports telemetry.
//!
//! The main thread alone calls NVML and writes the record. Other threads wait on the socket and on the server,
//! and pass on what they get as events.

mod attachment;
mod config;
mod round;
mod sampler;
mod slurm_watch;
mod start;
mod stop;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use api::client::ClientError;
use api::link::Link;
use host::config::Config;
use host::log::LastError;
use libpower::allocation::AllocationId;
use libpower::converge::{ReadScope, SyncStage};
use tracing::info;

use crate::exchange::{self, AnsweredReport};
use crate::handover::Receipt;
use crate::node::NodeContext;
use crate::outcome::{HookError, Status, log_error};
use crate::task::HookTask;
use round::Rounds;

enum AgentEvent {
    Task(Box<HookTask>, Receipt),
    Answer(Box<Result<AnsweredReport, ClientError>>),
    /// The plugin has marked the start or the end of a step.
    StepMark,
    Stop,
}

/// A task whose job waits for a raise.
struct Waiter {
    allocation: AllocationId,
    until: Instant,
    receipt: Receipt,
}

struct Agent {
    node: NodeContext,
    link: Option<Arc<Link>>,
    events: Sender<AgentEvent>,
    rounds: Rounds,
    waiters: Vec<Waiter>,
    /// When the next round is due. Absent while the server's answer will start it.
    next_round: Option<Instant>,
    last_error: LastError,
}

pub fn run(config: Config, name: Option<String>) -> Result<Status, HookError> {
    let (events, inbox) = mpsc::channel();
    stop::watch(events.clone());
    let link = Link::of(&config).transpose()?.map(Arc::new);
    let node = start::take_over_node(config, name, events.clone())?;
    let mut agent = Agent {
        rounds: Rounds::new(&node),
        node,
        link,
        events,
        waiters: Vec::new(),
        next_round: None,
        last_error: LastError::default(),
    };
    agent.round(SyncStage::Pending);
    loop {
        agent.take_events(&inbox);
    }
}

impl Agent {
    fn take_events(&mut self, inbox: &Receiver<AgentEvent>) {
        let deadlines = self.waiters.iter().map(|waiter| waiter.until);
        let timeout = match deadlines.chain(self.next_round).min() {
            Some(until) => until.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        };
        let first = inbox.recv_timeout(timeout);
        let mut tasks = Vec::new();
        let mut receipts = Vec::new();
        let mut answer = None;
        let mut has_marks = false;
        for event in first.into_iter().chain(inbox.try_iter()) {
            match event {
                AgentEvent::Task(task, receipt) => {
                    tasks.push(*task);
                    receipts.push(receipt);
                }
                AgentEvent::Answer(result) => answer = Some(*result),
                AgentEvent::StepMark => has_marks = true,
                AgentEvent::Stop => stop::leave(&mut self.node),
            }
        }
        config::follow(&mut self.node);
        if !tasks.is_empty() {
            self.carry_out(&tasks, receipts);
        }
        match answer {
            Some(Ok((desired, sent))) => {
                self.note_trouble(sent.problem.clone());
                let is_current = self.rounds.take_answer(&desired);
                let applied = desired.clone();
                self.round(SyncStage::answered(desired, sent));
                if is_current {
                    self.release_waiters(|waiter| !applied.is_waiting(&waiter.allocation));
                }
            }
            Some(Err(error)) => self.fail(error.to_string()),
            None if self.next_round.is_some_and(|due| due <= Instant::now()) => {
                self.round(SyncStage::Down);
                self.release_waiters(|_| true);
            }
            None => {}
        }
        // This only reads counters, and the next report carries them.
        if has_marks && self.node.files.marks().is_ok_and(|marks| !marks.is_empty()) {
            self.node
                .apply(&[], SyncStage::AboutToAsk, ReadScope::Nothing)
                .map_err(log_error)
                .ok();
        }
        self.release_waiters(|waiter| waiter.until <= Instant::now());
    }

    /// All tasks that have gathered share one pass over the GPUs, and one exchange with the server.
    fn carry_out(&mut self, tasks: &[HookTask], receipts: Vec<Receipt>) {
        self.rounds.before_tasks(&mut self.node);
        let link = Ok(self.link.as_deref());
        let answer = exchange::carry_out(&mut self.node, link, tasks, Instant::now());
        let answer = answer.unwrap_or_else(|error| {
            self.note_trouble(Some(error.to_string()));
            None
        });
        if let Some((desired, _)) = &answer {
            self.rounds.note_generation(desired);
            self.release_waiters(|waiter| !desired.is_waiting(&waiter.allocation));
        }
        let until = Instant::now() + exchange::raise_wait(&self.node);
        for (task, receipt) in tasks.iter().zip(receipts) {
            match waiting_allocation(task, answer.as_ref()) {
                Some(allocation) => self.waiters.push(Waiter {
                    allocation,
                    until,
                    receipt,
                }),
                None => receipt.send(),
            }
        }
    }

    fn release_waiters(&mut self, is_over: impl Fn(&Waiter) -> bool) {
        for waiter in self.waiters.extract_if(.., |waiter| is_over(waiter)) {
            waiter.receipt.send();
        }
    }

    /// Brings the GPUs in line, and then waits for the server's news or for the next round.
    fn round(&mut self, stage: SyncStage) {
        let (report, wait) = match self.rounds.run(&mut self.node, stage) {
            Ok(round) => round,
            Err(error) => return self.fail(error.to_string()),
        };
        let Some(link) = self.link.clone() else {
            self.note_trouble(report.problem);
            self.next_round = Some(Instant::now() + wait);
            return;
        };
        let files = self.node.files.clone();
        let events = self.events.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            let answer = exchange::poll(&files, &link, report, wait);
            events.send(AgentEvent::Answer(Box::new(answer))).ok();
        });
        match thread {
            Ok(_) => self.next_round = None,
            Err(error) => self.fail(error.to_string()),
        }
    }

    fn fail(&mut self, trouble: String) {
        self.note_trouble(Some(trouble));
        self.next_round = Some(Instant::now() + self.rounds.pause_after_failure());
    }

    fn note_trouble(&mut self, trouble: Option<String>) {
        if let Some(trouble) = trouble {
            self.last_error.warn(trouble);
        } else if self.last_error.clear() {
            info!("working again");
        }
    }
}

fn waiting_allocation(task: &HookTask, answer: Option<&AnsweredReport>) -> Option<AllocationId> {
    let (desired, sent) = answer?;
    if !task.starts_something() {
        return None;
    }
    let mut open = sent.allocations.iter().filter(|it| it.is_open());
    let waiting = open.find(|it| it.job.id == task.job && desired.is_waiting(&it.id))?;
    Some(waiting.id.clone())
}
