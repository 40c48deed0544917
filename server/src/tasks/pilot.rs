//! Keeps the peaks of the draw while any node is in observe mode. The charts keep only a week, and a pilot may last months.

use std::time::{Duration, Instant};

use ledger::views;

use crate::Server;

/// The least pause after a sample, as a multiple of the time that it took.
const REST_PER_SAMPLE: u32 = 200;

pub async fn run(server: &'static Server) {
    let mut cost = Duration::ZERO;
    loop {
        let pause = server.config.agent.interval.0.max(cost * REST_PER_SAMPLE);
        tokio::time::sleep(pause).await;
        if !matches!(server.engine.peek(views::is_observing).await, Ok(true)) {
            continue;
        }
        let sampled = server.engine.read(move |ledger, now| {
            let started = Instant::now();
            (views::pilot_sample(ledger, pause, now), started.elapsed())
        });
        let Ok(sampled) = sampled.await else { continue };
        cost = sampled.1;
        let stored = server.engine.change(move |state, _| {
            Ok(sampled
                .0
                .iter()
                .try_for_each(|peak| state.store.record_peak(peak))?)
        });
        // The engine logs a failure.
        stored.await.ok();
    }
}
