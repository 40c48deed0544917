//! The one thread that owns the ledger.
//!
//! It takes requests in batches. It applies a batch's changes, fits the budget once, stores the
//! result, and only then answers.

use std::collections::HashMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use host::config::Config;
use ledger::{HistoryEntry, Ledger, Observation, views};
use libpower::protocol::sync::{DesiredState, Generation};
use libpower::units::Timestamp;
use libpower::usage::IdleEnergy;
use tokio::sync::oneshot;
use tracing::{error, info, warn};

use crate::blocking::blocking;
use crate::clock::Clock;
use crate::error::ApiError;
use crate::live_config::{LiveConfig, timing_of};
use crate::step_down::step_down;
use crate::store::{Store, StoreError};
use crate::time_zones;

const TICK: Duration = Duration::from_millis(200);
const WAIT_POLL: Duration = Duration::from_millis(20);
const LARGEST_BATCH: usize = 256;
/// From this size on, a fit takes too long to run in every batch.
const LARGE_SITE_NODES: usize = 500;
/// The pause after such a fit, as a multiple of the time that it took.
const REST_PER_FIT: u32 = 4;
/// A store that keeps failing is logged this often.
const WARNING_PAUSE: Duration = Duration::from_secs(60);

pub struct EngineState {
    pub ledger: Ledger,
    pub store: Store,
    pub idle: IdleEnergy,
    config: &'static LiveConfig,
    /// It is read once for each batch.
    clock: Clock,
    /// The reads of one batch share it.
    snapshot: Option<Arc<Ledger>>,
    /// By node: the long polls, each with the generation that it already has.
    watchers: HashMap<String, Vec<(Generation, oneshot::Sender<DesiredState>)>>,
    /// Present once the server is to stop. It gets the result of closing the store.
    stopping: Option<oneshot::Sender<Result<(), StoreError>>>,
}

impl EngineState {
    /// Gives the node's desired state once it is newer than `known`.
    pub fn watch(&mut self, node: String, known: Generation) -> oneshot::Receiver<DesiredState> {
        let (sender, receiver) = oneshot::channel();
        let watchers = self.watchers.entry(node).or_default();
        watchers.retain(|(_, sender)| !sender.is_closed());
        watchers.push((known, sender));
        receiver
    }
}

/// Runs after its batch, and is told whether that was stored. If not, the ledger is back at the last commit.
type AfterCommit = Box<dyn FnOnce(&mut EngineState, bool) + Send>;
/// It adds its answer to those of the batch, also if it fails.
type EngineTask =
    Box<dyn FnOnce(&mut EngineState, &mut Vec<AfterCommit>) -> Result<(), StoreError> + Send>;

pub struct Engine {
    tasks: mpsc::Sender<EngineTask>,
}

impl Engine {
    pub fn start(store: Store, config: &'static LiveConfig) -> Result<Engine, StoreError> {
        let clock = Clock::read();
        let state = EngineState {
            ledger: load(&store, config, &clock)?,
            store,
            idle: IdleEnergy::new(clock.now()),
            config,
            clock,
            snapshot: None,
            watchers: HashMap::new(),
            stopping: None,
        };
        let (tasks, queue) = mpsc::channel();
        std::thread::spawn(move || {
            if catch_unwind(AssertUnwindSafe(|| run(state, &queue))).is_err() {
                exit("the ledger's thread has panicked");
            }
        });
        Ok(Engine { tasks })
    }

    /// Runs `change` in the next batch, and `then` once that batch is fitted and stored.
    pub async fn change_then<T: Send + 'static, R: Send + 'static>(
        &self,
        change: impl FnOnce(&mut EngineState, Timestamp) -> Result<T, ApiError> + Send + 'static,
        then: impl FnOnce(&mut EngineState, T) -> R + Send + 'static,
    ) -> Result<R, ApiError> {
        let (sender, receiver) = oneshot::channel();
        let task: EngineTask = Box::new(move |state, answers| {
            let now = state.clock.now();
            let (result, written) = match change(state, now) {
                Err(ApiError::Store(error)) => (Err(ApiError::NotStored), Err(error)),
                result => (result, Ok(())),
            };
            answers.push(Box::new(move |state, is_stored| {
                let result = if is_stored {
                    result.map(|value| then(state, value))
                } else {
                    Err(ApiError::NotStored)
                };
                sender.send(result).ok();
            }));
            written
        });
        self.tasks.send(task).map_err(|_| ApiError::NotStored)?;
        receiver.await.map_err(|_| ApiError::Unconfirmed)?
    }

    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut EngineState, Timestamp) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.change_then(change, |_, value| value).await
    }

    pub async fn observe(&self, observation: Observation<'static>) -> Result<(), ApiError> {
        let stored = self.change(|state, now| {
            state.ledger.observe(observation, now);
            Ok(())
        });
        stored.await
    }

    /// The ledger as it was last stored. Also gives the time, and how long taking it kept the ledger from other work.
    pub async fn snapshot(&self) -> Result<(Arc<Ledger>, Timestamp, Duration), ApiError> {
        let taken = self.after_batch(|state| {
            let started = Instant::now();
            let EngineState {
                snapshot, ledger, ..
            } = state;
            let snapshot = snapshot.get_or_insert_with(|| Arc::new(ledger.snapshot()));
            (snapshot.clone(), state.clock.now(), started.elapsed())
        });
        taken.await
    }

    /// Reads a snapshot on another thread, so that it holds up no job however long it takes.
    pub async fn read<R: Send + 'static>(
        &self,
        read: impl FnOnce(&Ledger, Timestamp) -> R + Send + 'static,
    ) -> Result<R, ApiError> {
        let (ledger, now, _) = self.snapshot().await?;
        Ok(blocking(move || read(&ledger, now)).await)
    }

    /// Waits for as long as the ledger is busy, but not past a deadline.
    pub async fn wait_while(
        &self,
        is_busy: impl Fn(&Ledger) -> bool + Clone + Send + 'static,
        deadline: Option<Instant>,
    ) -> Result<(), ApiError> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline)
            && self.peek(is_busy.clone()).await?
        {
            tokio::time::sleep(WAIT_POLL).await;
        }
        Ok(())
    }

    /// Reads the ledger on its own thread, which is only for what takes microseconds on a site of any size.
    pub async fn peek<R: Send + 'static>(
        &self,
        peek: impl FnOnce(&Ledger) -> R + Send + 'static,
    ) -> Result<R, ApiError> {
        self.after_batch(|state| peek(&state.ledger)).await
    }

    /// It sees only what is stored, and works even while the store fails.
    async fn after_batch<R: Send + 'static>(
        &self,
        look: impl FnOnce(&mut EngineState) -> R + Send + 'static,
    ) -> Result<R, ApiError> {
        let (sender, receiver) = oneshot::channel();
        let task: EngineTask = Box::new(move |_, answers| {
            answers.push(Box::new(move |state, _| {
                sender.send(look(state)).ok();
            }));
            Ok(())
        });
        self.tasks.send(task).map_err(|_| ApiError::Unconfirmed)?;
        receiver.await.map_err(|_| ApiError::Unconfirmed)
    }

    /// Finishes the requests that have come so far, and closes the store.
    pub async fn stop(&self) -> Result<(), StoreError> {
        let (sender, receiver) = oneshot::channel();
        let task: EngineTask = Box::new(move |state, _| {
            state.stopping = Some(sender);
            Ok(())
        });
        self.tasks.send(task).ok();
        receiver.await.unwrap_or(Ok(()))
    }
}

/// A ledger that may differ from the stored one must grant and answer nothing. A restart loads the stored one.
fn exit(why: impl Display) -> ! {
    error!("{why}");
    std::process::exit(1);
}

fn give_up(error: &StoreError) -> ! {
    if error.allows_standby() {
        step_down(error);
    }
    exit(error)
}

fn load(store: &Store, config: &Config, clock: &Clock) -> Result<Ledger, StoreError> {
    let timing = timing_of(config);
    let stored = store.load()?;
    let mut ledger = Ledger::new(stored, config.policy.clone(), timing, clock.now());
    time_zones::hand_over(&mut ledger, clock.now());
    ledger.follow_clock(&clock.reading);
    Ok(ledger)
}

fn run(mut state: EngineState, queue: &mpsc::Receiver<EngineTask>) {
    let mut next_tick = Instant::now();
    let mut next_fit = next_tick;
    let mut next_warning = next_tick;
    loop {
        let first = match queue.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        let is_tick = Instant::now() >= next_tick;
        if is_tick {
            next_tick = Instant::now() + TICK;
        }
        let waiting = queue.try_iter().take(LARGEST_BATCH);
        let batch = first.into_iter().chain(waiting);
        let mut answers = Vec::new();
        let stored = run_batch(&mut state, batch, &mut answers, is_tick, &mut next_fit);
        if let Err(error) = &stored {
            go_back(&mut state, error);
            if Instant::now() >= next_warning {
                next_warning = Instant::now() + WARNING_PAUSE;
                warn!("{error}; nothing changes until it can be stored");
            }
        }
        for answer in answers {
            answer(&mut state, stored.is_ok());
        }
        state.snapshot = None;
        if let Some(stopping) = state.stopping.take() {
            stopping.send(state.store.close()).ok();
            return;
        }
    }
}

/// Goes back to the last commit, after a batch that could not be stored.
fn go_back(state: &mut EngineState, error: &StoreError) {
    if error.is_fatal() {
        give_up(error);
    }
    state.store.roll_back();
    // The long polls fail. If one were answered, its node would seem to be ahead of the
    // reloaded ledger, as if the database had been restored from a backup.
    state.watchers.clear();
    state.ledger =
        load(&state.store, state.config, &state.clock).unwrap_or_else(|error| give_up(&error));
    let failure = Observation::StoreError(Some(error.to_string()));
    state.ledger.observe(failure, state.clock.now());
}

fn run_batch(
    state: &mut EngineState,
    tasks: impl Iterator<Item = EngineTask>,
    answers: &mut Vec<AfterCommit>,
    is_tick: bool,
    next_fit: &mut Instant,
) -> Result<(), StoreError> {
    state.clock = Clock::read();
    state.ledger.follow_clock(&state.clock.reading);
    for task in tasks {
        task(state, answers)?;
        // The next task may look in the history for what this one did.
        let history = state.ledger.take_history();
        store_history(state, history)?;
    }
    if is_tick {
        state.store.check_files()?;
        state.ledger.tick(state.clock.now());
    }
    let started = Instant::now();
    let mut effects;
    if views::node_count(&state.ledger) < LARGE_SITE_NODES || started >= *next_fit {
        effects = state.ledger.settle(state.clock.now());
        *next_fit = Instant::now() + started.elapsed() * REST_PER_FIT;
    } else {
        effects = state.ledger.take_effects();
    }
    store_history(state, std::mem::take(&mut effects.history))?;
    if state.store.commit(&effects)? {
        state
            .ledger
            .observe(Observation::StoreError(None), state.clock.now());
    }

    for (node, generation) in effects.reissued {
        let Some(watchers) = state.watchers.get_mut(&node) else {
            continue;
        };
        for (_, sender) in watchers.extract_if(.., |(known, _)| *known < generation) {
            sender.send(views::desired_state(&state.ledger, &node)).ok();
        }
    }
    Ok(())
}

fn store_history(state: &EngineState, history: Vec<HistoryEntry>) -> Result<(), StoreError> {
    for entry in history {
        match &entry {
            HistoryEntry::Event(event) => info!("{}: {}", event.who, event.what),
            HistoryEntry::Allocation(_, it) if !it.is_open() && state.config.jobs.admin_comment => {
                state.store.want_comment(it.job.id, state.clock.now())?;
            }
            _ => {}
        }
        state.store.record(entry)?;
    }
    Ok(())
}
