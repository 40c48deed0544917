//! Runs the replays side by side, and shows how far they are.

use std::io::IsTerminal;
use std::panic::resume_unwind;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use super::model::{Replayed, Scenario, Strategy, replay};

/// One scenario's results, in the order of [`Strategy::ALL`].
pub struct Results(Vec<Replayed>);

impl Results {
    pub fn of(&self, strategy: Strategy) -> &Replayed {
        &self.0[strategy as usize]
    }
}

pub fn replay_all(title: &str, scenarios: &[Scenario]) -> Vec<Results> {
    let is_terminal = std::io::stderr().is_terminal();
    let pause = Duration::from_secs(if is_terminal { 1 } else { 3 });
    let percents = Vec::from_iter(scenarios.iter().map(|_| <[AtomicU32; 6]>::default()));
    // Nothing is sent: the channel closes with the last replay.
    let (running, all_done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (scenario, percents) in scenarios.iter().zip(&percents) {
            threads.push(Strategy::ALL.map(|strategy| {
                let running = running.clone();
                scope.spawn(move || {
                    let _running = running;
                    replay(*scenario, strategy, |share| {
                        percents[strategy as usize].store((share * 100.0) as u32, Relaxed);
                    })
                })
            }));
        }
        drop(running);
        let mut has_shown = false;
        while all_done.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let each = percents.iter().flatten().map(|it| it.load(Relaxed));
            let end = if is_terminal { '\r' } else { '\n' };
            eprint!("{title}: {}%{end}", each.min().unwrap_or_default());
            has_shown = true;
        }
        if has_shown && is_terminal {
            eprint!("\x1b[K");
        }
        let results = threads.into_iter().map(|six| Results(six.map(join).into()));
        results.collect()
    })
}

fn join(thread: ScopedJoinHandle<Replayed>) -> Replayed {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
