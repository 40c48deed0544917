//! Tells a driver that hangs from one that is slow, by timing each call to it and not the whole work.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Starting a cold driver takes seconds for each GPU, so a Prolog gives it this many of `hook.deadline`.
pub const DEADLINES_TO_START: u32 = 3;

/// What the driver is being asked, which decides how long it may take.
#[derive(Clone, Copy)]
pub enum DriverCall {
    Plain,
    Start,
    /// All the calls that change or list one GPU's MIG layout.
    Mig,
}

#[derive(Clone, Copy)]
pub struct TimeLimits {
    pub plain: Duration,
    pub start: Duration,
}

/// There is at most one, because only one thread of a process calls the driver.
static IN_PROGRESS: Mutex<Option<(DriverCall, Instant)>> = Mutex::new(None);

fn in_progress() -> MutexGuard<'static, Option<(DriverCall, Instant)>> {
    IN_PROGRESS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn watch<T>(call: DriverCall, work: impl FnOnce() -> T) -> T {
    let outer = in_progress().replace((call, Instant::now()));
    let result = work();
    *in_progress() = outer.map(|(call, _)| (call, Instant::now()));
    result
}

impl TimeLimits {
    /// The limit that the call in progress has passed, if it has.
    pub fn exceeded(self) -> Option<Duration> {
        let (call, since) = (*in_progress())?;
        let limit = match call {
            DriverCall::Plain => self.plain,
            DriverCall::Start => self.start,
            DriverCall::Mig => self.plain.max(libpower::gpu::mig::TIME_PER_GPU * 2),
        };
        if since.elapsed() > limit {
            Some(limit)
        } else {
            None
        }
    }
}

/// Calls `on_hang` on another thread, with the limit that was passed. It has to end or replace the process.
pub fn start(limits: TimeLimits, on_hang: impl FnOnce(Duration) + Send + 'static) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(CHECK_INTERVAL);
            if let Some(limit) = limits.exceeded() {
                return on_hang(limit);
            }
        }
    });
}
