//! The one thread that owns the ledger. It takes requests in batches: change, fit once, store, and only then answer.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use host::config::Config;
use host::system::now;
use ledger::{Entry, Ledger, Refusal, Timing};
use libpower::protocol::sync::{DesiredState, Generation};
use libpower::units::Timestamp;
use libpower::usage::IdleMeter;
use tokio::sync::oneshot;

use crate::log;
use crate::store::{Store, StoreError};

const TICK: Duration = Duration::from_millis(200);
const LARGEST_BATCH: usize = 256;
/// From this size on, a fit is too dear for every batch, and rests for a multiple of its own time.
const LARGE_SITE_NODES: usize = 500;
const REST_PER_FIT: u32 = 4;

/// Why a request has no answer.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    BadRequest(String),
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    TooOften(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("gpupowerd could not store the change, so it was not made; its log says why")]
    NotStored,
}

pub struct State {
    pub ledger: Ledger,
    pub store: Store,
    pub idle: IdleMeter,
    /// By node: the long polls, each with the generation that it already has.
    watchers: HashMap<String, Vec<(Generation, oneshot::Sender<DesiredState>)>>,
}

impl State {
    /// Gives the node's desired state once it is newer than `known`.
    pub fn watch(&mut self, node: String, known: Generation) -> oneshot::Receiver<DesiredState> {
        let (sender, receiver) = oneshot::channel();
        let watchers = self.watchers.entry(node).or_default();
        watchers.retain(|(_, sender)| !sender.is_closed());
        watchers.push((known, sender));
        receiver
    }
}

/// Runs once its batch is stored. If that fails it is dropped, and its caller learns so from the closed channel.
type Answer = Box<dyn FnOnce(&mut State) + Send>;
type Task = Box<dyn FnOnce(&mut State) -> Result<Answer, StoreError> + Send>;

pub struct Engine {
    tasks: mpsc::Sender<Task>,
}

impl Engine {
    pub fn start(config: &Config) -> Result<Engine, StoreError> {
        let store = Store::open(&config.state_dir)?;
        let state = State {
            ledger: load(&store, config)?,
            store,
            idle: IdleMeter::new(now()),
            watchers: HashMap::new(),
        };
        let (tasks, queue) = mpsc::channel();
        let config = config.clone();
        std::thread::spawn(move || {
            // A ledger that may be half changed must grant nothing. A restart loads the stored one.
            if !matches!(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(
                    state, &queue, &config
                ))),
                Ok(Ok(()))
            ) {
                std::process::exit(1);
            }
        });
        Ok(Engine { tasks })
    }

    /// Runs `change` in the next batch, and `then` once that batch is fitted and stored.
    pub async fn change_then<T: Send + 'static, R: Send + 'static>(
        &self,
        change: impl FnOnce(&mut State, Timestamp) -> Result<T, Fault> + Send + 'static,
        then: impl FnOnce(&mut State, T) -> R + Send + 'static,
    ) -> Result<R, Fault> {
        let (sender, receiver) = oneshot::channel();
        let task: Task = Box::new(move |state| match change(state, now()) {
            Err(Fault::Store(error)) => Err(error),
            result => Ok(Box::new(move |state: &mut State| {
                drop(sender.send(result.map(|value| then(state, value))))
            })),
        });
        self.tasks.send(task).map_err(|_| Fault::NotStored)?;
        receiver.await.map_err(|_| Fault::NotStored)?
    }

    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut State, Timestamp) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        self.change_then(change, |_, value| value).await
    }

    /// Also gives how long the read kept the ledger from other work.
    pub async fn read_timed<R: Send + 'static>(
        &self,
        read: impl FnOnce(&Ledger, Timestamp) -> R + Send + 'static,
    ) -> Result<(R, Duration), Fault> {
        self.read(|ledger, now| {
            let started = Instant::now();
            (read(ledger, now), started.elapsed())
        })
        .await
    }

    pub async fn read<R: Send + 'static>(
        &self,
        read: impl FnOnce(&Ledger, Timestamp) -> R + Send + 'static,
    ) -> Result<R, Fault> {
        self.change_then(|_, _| Ok(()), |state, ()| read(&state.ledger, now()))
            .await
    }
}

fn load(store: &Store, config: &Config) -> Result<Ledger, StoreError> {
    let timing = Timing {
        lower_deadline: config.server.lower_deadline.0,
        silent_after: config.server.silent_after.0,
        steering_step: config.steering.enabled.then_some(config.agent.interval.0),
    };
    Ok(Ledger::new(
        store.load()?,
        config.policy.clone(),
        timing,
        now(),
    ))
}

fn work(mut state: State, queue: &mpsc::Receiver<Task>, config: &Config) -> Result<(), StoreError> {
    let mut next_tick = Instant::now();
    let mut next_fit = next_tick;
    let mut last_error = None;
    loop {
        let first = match queue.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            first => first.ok(),
        };
        let is_tick = Instant::now() >= next_tick;
        if is_tick {
            next_tick = Instant::now() + TICK;
        }
        let error = run_batch(
            &mut state,
            first
                .into_iter()
                .chain(queue.try_iter().take(LARGEST_BATCH)),
            is_tick,
            &mut next_fit,
        )
        .err();
        let error = error.map(|error| error.to_string());
        if let Some(error) = &error {
            if last_error.as_ref() != Some(error) {
                log(format_args!(
                    "{error}; nothing changes until it can be stored"
                ));
            }
            state.store.roll_back();
            // A node that was answered before it next reports would seem ahead of the ledger, as after a restore.
            state.watchers.clear();
            state.ledger = load(&state.store, config).inspect_err(|error| log(error))?;
        }
        last_error = error;
    }
}

fn run_batch(
    state: &mut State,
    tasks: impl Iterator<Item = Task>,
    is_tick: bool,
    next_fit: &mut Instant,
) -> Result<(), StoreError> {
    let mut answers = Vec::new();
    for task in tasks {
        answers.push(task(state)?);
        // The next task may look in the history for what this one did.
        store_journal(state)?;
    }
    if is_tick {
        state.ledger.tick(now());
    }
    let started = Instant::now();
    if state.ledger.node_count() < LARGE_SITE_NODES || started >= *next_fit {
        state.ledger.settle(now());
        *next_fit = Instant::now() + started.elapsed() * REST_PER_FIT;
    }
    store_journal(state)?;
    let changes = state.ledger.take_changes();
    state.store.commit(&changes)?;

    let mut woken = Vec::new();
    for node in changes.reissued {
        if let Some(watchers) = state.watchers.get_mut(&node.name) {
            woken.extend(
                watchers
                    .extract_if(.., |(known, _)| *known < node.generation)
                    .map(|(_, sender)| (node.name.clone(), sender)),
            );
        }
    }
    for (node, sender) in woken {
        sender.send(state.ledger.desired(&node)).ok();
    }
    answers.into_iter().for_each(|answer| answer(state));
    Ok(())
}

fn store_journal(state: &mut State) -> Result<(), StoreError> {
    state
        .ledger
        .take_journal()
        .into_iter()
        .try_for_each(|entry| {
            if let Entry::Event(event) = &entry {
                log(format_args!("{}: {}", event.who, event.what));
            }
            state.store.record(entry)
        })
}
