//! Tells a driver that hangs from one that is slow, by timing each call to it and not the whole work.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const PULSE: Duration = Duration::from_millis(250);
/// Starting a cold driver takes seconds for each GPU, so a Prolog gives it this many of `hook.deadline`.
pub const DEADLINES_TO_START: u32 = 3;

/// What the driver is being asked, which decides how long it may take.
#[derive(Clone, Copy)]
pub enum Call {
    Plain,
    Start,
    /// All the calls that change or survey one GPU's MIG layout.
    Mig,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub plain: Duration,
    pub start: Duration,
}

/// One thread of a process calls the driver.
static IN_PROGRESS: Mutex<Option<(Call, Instant)>> = Mutex::new(None);

fn in_progress() -> MutexGuard<'static, Option<(Call, Instant)>> {
    IN_PROGRESS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn watch<T>(call: Call, work: impl FnOnce() -> T) -> T {
    let outer = in_progress().replace((call, Instant::now()));
    let result = work();
    *in_progress() = outer.map(|(call, _)| (call, Instant::now()));
    result
}

impl Limits {
    /// The limit that the call in progress has passed, if it has.
    pub fn exceeded(self) -> Option<Duration> {
        let (call, since) = (*in_progress())?;
        let limit = match call {
            Call::Plain => self.plain,
            Call::Start => self.start,
            Call::Mig => self.plain.max(libpower::gpu::mig::TIME_PER_GPU * 2),
        };
        (since.elapsed() > limit).then_some(limit)
    }
}

/// Calls `on_hang` on another thread, with the limit that was passed. It has to end or replace the process.
pub fn start(limits: Limits, on_hang: impl FnOnce(Duration) + Send + 'static) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(PULSE);
            if let Some(limit) = limits.exceeded() {
                return on_hang(limit);
            }
        }
    });
}
