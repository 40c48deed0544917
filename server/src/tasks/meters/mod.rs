//! Reads the domains' meters, once in each of the agents' intervals.

mod read;

use std::collections::{BTreeMap, HashMap};

use host::log::LastError;
use ledger::{MeterAnswer, Observation};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::Server;
use read::{MeterError, read};

/// A meter that is slow keeps its thread, and answers in a later round.
#[derive(Default)]
struct Reader {
    running: Option<oneshot::Receiver<Result<f64, MeterError>>>,
    last_error: LastError,
}

impl Reader {
    async fn answer(&mut self, domain: &str, deadline: Instant) -> MeterAnswer {
        let Some(running) = &mut self.running else {
            return MeterAnswer::Pending;
        };
        let Ok(result) = timeout_at(deadline, running).await else {
            return MeterAnswer::Pending;
        };
        self.running = None;
        match result.unwrap_or(Err(MeterError::NoThread)) {
            Ok(watts) => {
                self.last_error.clear();
                MeterAnswer::Watts(watts)
            }
            Err(error) => {
                let details = error.details();
                self.last_error
                    .warn(format!("the meter of {domain}: {error} {details}"));
                MeterAnswer::Failed(error.to_string())
            }
        }
    }
}

pub async fn run(server: &'static Server) {
    let mut readers = HashMap::<String, Reader>::new();
    loop {
        let (began, interval) = (Instant::now(), server.config.agent.interval.0);
        let meters = &server.config.meters;
        readers.retain(|domain, _| meters.contains_key(domain));
        for (domain, meter) in meters {
            let reader = readers.entry(domain.clone()).or_default();
            if reader.running.is_none() {
                let (sender, receiver) = oneshot::channel();
                reader.running = Some(receiver);
                // Without a thread, the sender is dropped, which is an answer too.
                let thread = std::thread::Builder::new();
                thread.spawn(move || sender.send(read(meter)).ok()).ok();
            }
        }
        let mut answers = BTreeMap::new();
        for (domain, reader) in &mut readers {
            answers.insert(
                domain.clone(),
                reader.answer(domain, began + interval / 2).await,
            );
        }
        // The engine logs a failure, and the next round tries again.
        server
            .engine
            .observe(Observation::Meters(answers))
            .await
            .ok();
        sleep_until(began + interval).await;
    }
}
