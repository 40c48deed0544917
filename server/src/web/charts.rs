//! Samples power and use for the charts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use api::calls::web::{DrawPoint, PowerHistory, ShowJobDraw, ShowPower};
use host::system::now;
use ledger::views::web::JobDraw;
use ledger::{Ledger, Refusal};
use libpower::run::GroupId;
use libpower::units::Timestamp;
use libpower::usage::Interval;
use tokio::sync::Semaphore;

use super::samples::Samples;
use crate::Server;
use crate::engine::Fault;
use crate::http::{Caller, blocking};

const KEPT: Duration = Duration::from_secs(7 * 24 * 3600);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
/// Sampling takes at most this part of the ledger's time.
const REST_PER_SAMPLE: u32 = 200;
/// A job's stretches grow with its age, so that a day makes a few hundred of them.
const STRETCHES_PER_AGE: u32 = 50;
const POINTS: u32 = 240;
const SHORTEST_SPAN: Duration = Duration::from_secs(60);

/// Anyone may ask for a chart, and the hooks need the other blocking threads.
static TURN: Semaphore = Semaphore::const_new(1);

/// The samples of a job that have not been stored yet.
struct Stretch {
    job: JobDraw,
    from: Timestamp,
    joules: f64,
}

/// Turns the running jobs' draws into means over ever longer stretches.
#[derive(Default)]
struct Stretches {
    open: HashMap<GroupId, Stretch>,
    sampled: Option<Timestamp>,
}

impl Stretches {
    /// Gives the stretches that are complete. A job's last one is, once it is no longer sampled.
    fn add(&mut self, draws: Vec<JobDraw>, now: Timestamp) -> Vec<(JobDraw, DrawPoint)> {
        let before = self.sampled.replace(now).unwrap_or(now);
        let mut older = std::mem::take(&mut self.open);
        let mut complete = Vec::new();
        for job in draws {
            let since = before.max(job.started);
            let (from, joules) = older
                .remove(&job.run)
                .map_or((since, 0.0), |stretch| (stretch.from, stretch.joules));
            let joules = joules + job.draw_w * now.since(since).as_secs_f64();
            let stretch = Stretch { job, from, joules };
            if now.since(from) * STRETCHES_PER_AGE >= now.since(job.started) {
                complete.extend(stretch.close(now));
            } else {
                self.open.insert(job.run, stretch);
            }
        }
        complete.extend(older.into_values().filter_map(|last| last.close(before)));
        complete
    }
}

impl Stretch {
    fn close(self, until: Timestamp) -> Option<(JobDraw, DrawPoint)> {
        let point = || DrawPoint {
            from_ms: self.from,
            until_ms: until,
            draw_w: self.joules / until.since(self.from).as_secs_f64(),
        };
        (self.from < until).then(|| (self.job, point()))
    }
}

pub async fn record(server: Arc<Server>) {
    let retention = server.config.history.retention;
    let kept = retention.map_or(KEPT, |retention| retention.0.min(KEPT));
    let (mut stretches, mut pause) = (Stretches::default(), server.config.agent.interval.0);
    let (mut writer, mut last_error, mut next_prune) = (None, None, Instant::now());
    loop {
        tokio::time::sleep(pause).await;
        let sampled = server.engine.read_timed(Ledger::power_sample);
        let Ok((mut sample, cost)) = sampled.await else {
            continue;
        };
        pause = server.config.agent.interval.0.max(cost * REST_PER_SAMPLE);
        let draws = stretches.add(std::mem::take(&mut sample.jobs), sample.at);
        let cutoff = (Instant::now() >= next_prune).then(|| sample.at - kept);
        if cutoff.is_some() {
            next_prune = Instant::now() + PRUNE_INTERVAL.min(kept);
        }
        let (open, state_dir) = (writer.take(), server.config.state_dir.clone());
        let store = move || {
            let mut samples = open.map_or_else(|| Samples::create(&state_dir), Ok)?;
            samples.add(&sample, pause, &draws)?;
            cutoff.map(|cutoff| samples.prune(cutoff)).transpose()?;
            Ok::<_, super::samples::SampleError>(samples)
        };
        match blocking(store).await {
            Ok(samples) => (writer, last_error) = (Some(samples), None),
            Err(error) => {
                error.discard_damaged(&server.config.state_dir);
                if last_error.replace(error.to_string()) != last_error {
                    crate::log(error);
                }
            }
        }
    }
}

async fn read<T: Default + Send + 'static>(
    server: &Server,
    query: impl FnOnce(&Samples) -> rusqlite::Result<T> + Send + 'static,
) -> Result<T, Fault> {
    let (turn, state_dir) = (TURN.acquire().await, server.config.state_dir.clone());
    let answer = blocking(move || {
        let _turn = turn;
        Samples::read(&state_dir, query)
    });
    Ok(answer.await.map_err(|error| Refusal(error.to_string()))?)
}

pub async fn show_power(
    server: Arc<Server>,
    _: Caller,
    ShowPower { domain, span_s }: ShowPower,
) -> Result<PowerHistory, Fault> {
    let span = Duration::from_secs(span_s).clamp(SHORTEST_SPAN, KEPT);
    let until_ms = now();
    let from_ms = until_ms - span;
    let query = move |samples: &Samples| {
        samples.power(
            domain.as_deref(),
            Interval {
                from: from_ms,
                until: until_ms,
            },
            POINTS,
        )
    };
    Ok(PowerHistory {
        from_ms,
        until_ms,
        points: read(&server, query).await?,
    })
}

pub async fn show_job_draw(
    server: Arc<Server>,
    caller: Caller,
    ShowJobDraw { job_id, since_ms }: ShowJobDraw,
) -> Result<Vec<DrawPoint>, Fault> {
    let owner = (!caller.is_admin).then_some(caller.uid);
    read(&server, move |samples| {
        samples.job_draw(job_id, since_ms, owner)
    })
    .await
}

#[cfg(test)]
mod tests {
    use libpower::units::JobId;

    use super::*;

    #[test]
    fn a_day_makes_few_stretches_that_keep_its_energy() {
        let (mut stretches, mut points, mut joules) = (Stretches::default(), Vec::new(), 0.0);
        stretches.add(Vec::new(), Timestamp(0));
        for step in 1..=17_280 {
            let job = JobDraw {
                run: GroupId(1),
                job_id: JobId(7),
                uid: 0,
                started: Timestamp(0),
                draw_w: (step * 37 % 500) as f64,
            };
            joules += job.draw_w * 5.0;
            points.extend(stretches.add(vec![job], Timestamp(step * 5000)));
        }
        points.extend(stretches.add(Vec::new(), Timestamp(90_000_000)));
        assert!((100..400).contains(&points.len()), "{}", points.len());
        let energy =
            |point: &DrawPoint| point.draw_w * point.until_ms.since(point.from_ms).as_secs_f64();
        let stored: f64 = points.iter().map(|(_, point)| energy(point)).sum();
        assert!((stored - joules).abs() < 1e-3, "{stored} J, not {joules}");
        assert!(stretches.open.is_empty());
    }
}
