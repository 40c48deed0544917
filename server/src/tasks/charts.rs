//! Samples power and utilization for the web page's charts.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use api::calls::web::DrawPoint;
use host::log::LastError;
use ledger::views;
use ledger::views::web::JobDraw;
use libpower::run::GroupId;
use libpower::units::Timestamp;

use crate::Server;
use crate::blocking::{blocking, lock};
use crate::store::charts::{ChartError, ChartStore, KEPT};

const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
/// The least pause after a sample, as a multiple of the time that it took.
const REST_PER_SAMPLE: u32 = 200;
/// A point spans this fraction of its job's age, so that a day makes a few hundred points.
const POINTS_PER_AGE: u32 = 50;

/// Absent before the first sample, and after a failure.
static OPEN_STORE: Mutex<Option<ChartStore>> = Mutex::new(None);

/// The samples of a job that have not been stored yet.
struct OpenPoint {
    job: JobDraw,
    from: Timestamp,
    joules: f64,
}

impl OpenPoint {
    fn close(self, until: Timestamp) -> Option<(JobDraw, DrawPoint)> {
        if until <= self.from {
            return None;
        }
        let point = DrawPoint {
            from_ms: self.from,
            until_ms: until,
            draw_w: self.joules / until.since(self.from).as_secs_f64(),
        };
        Some((self.job, point))
    }
}

/// Turns the running jobs' draws into means over ever longer times.
#[derive(Default)]
struct DrawAverager {
    open: HashMap<GroupId, OpenPoint>,
    last: HashMap<GroupId, JobDraw>,
    sampled: Option<Timestamp>,
}

impl DrawAverager {
    /// Gives the points that are complete, including the last one of each job that has ended.
    fn add(&mut self, draws: Vec<JobDraw>, now: Timestamp) -> Vec<(JobDraw, DrawPoint)> {
        let before = self.sampled.replace(now).unwrap_or(now);
        let mut older = std::mem::take(&mut self.open);
        let mut complete = Vec::new();
        let last = std::mem::replace(
            &mut self.last,
            draws.iter().map(|it| (it.run, *it)).collect(),
        );
        for mut job in draws {
            let since = before.max(job.started);
            // The limit has changed at some time between two samples. Only the lower draw is sure to have lain beneath both.
            let changed = last
                .get(&job.run)
                .filter(|last| last.limit_w != job.limit_w);
            if let Some(last) = changed {
                complete.extend(older.remove(&job.run).and_then(|point| point.close(before)));
                job.draw_w = job.draw_w.min(last.draw_w);
            }
            let mut point = older.remove(&job.run).unwrap_or(OpenPoint {
                job,
                from: since,
                joules: 0.0,
            });
            point.job = job;
            point.joules += job.draw_w * now.since(since).as_secs_f64();
            if changed.is_some() || now.since(point.from) * POINTS_PER_AGE >= now.since(job.started)
            {
                complete.extend(point.close(now));
            } else {
                self.open.insert(job.run, point);
            }
        }
        complete.extend(older.into_values().filter_map(|last| last.close(before)));
        complete
    }
}

pub async fn run(server: &'static Server) {
    let state_dir = &server.config.state_dir;
    let mut averager = DrawAverager::default();
    let mut pause = server.config.agent.interval.0;
    let mut last_error = LastError::default();
    let mut next_prune = Instant::now();
    loop {
        tokio::time::sleep(pause).await;
        let sampled = server.engine.read(|ledger, now| {
            let started = Instant::now();
            (views::web::power_sample(ledger, now), started.elapsed())
        });
        let Ok((mut sample, cost)) = sampled.await else {
            continue;
        };
        pause = server.config.agent.interval.0.max(cost * REST_PER_SAMPLE);
        let draws = averager.add(std::mem::take(&mut sample.jobs), sample.at);
        let retention = server.config.history.retention;
        let kept = retention.map_or(KEPT, |retention| retention.0.min(KEPT));
        let should_prune = Instant::now() >= next_prune;
        if should_prune {
            next_prune = Instant::now() + PRUNE_INTERVAL.min(kept);
        }
        let stored = blocking(move || {
            let mut open = lock(&OPEN_STORE);
            let mut store = open
                .take()
                .map_or_else(|| ChartStore::create(state_dir), Ok)?;
            store.add(&sample, pause, &draws)?;
            if should_prune {
                store.prune(sample.at - kept)?;
            }
            *open = Some(store);
            Ok::<_, ChartError>(())
        });
        match stored.await {
            Ok(()) => {
                last_error.clear();
            }
            Err(error) => {
                error.discard_damaged(state_dir);
                last_error.warn(error);
            }
        }
    }
}

/// Call once the engine has stopped, so that no sample follows.
pub fn close(state_dir: &Path) {
    if let Err(error) = ChartStore::close(state_dir, lock(&OPEN_STORE).take()) {
        tracing::warn!("{error}");
    }
}

#[cfg(test)]
mod tests {
    use libpower::units::JobId;

    use super::*;

    #[test]
    fn a_day_makes_few_points_that_keep_its_energy() {
        let (mut averager, mut points, mut joules) = (DrawAverager::default(), Vec::new(), 0.0);
        averager.add(Vec::new(), Timestamp(0));
        for step in 1..=17_280 {
            let job = JobDraw {
                run: GroupId(1),
                job_id: JobId(7),
                uid: 0,
                started: Timestamp(0),
                draw_w: (step * 37 % 500) as f64,
                limit_w: 500.0,
            };
            joules += job.draw_w * 5.0;
            points.extend(averager.add(vec![job], Timestamp(step * 5000)));
        }
        points.extend(averager.add(Vec::new(), Timestamp(90_000_000)));
        assert!((100..400).contains(&points.len()), "{}", points.len());
        let energy =
            |point: &DrawPoint| point.draw_w * point.until_ms.since(point.from_ms).as_secs_f64();
        let stored: f64 = points.iter().map(|(_, point)| energy(point)).sum();
        assert!((stored - joules).abs() < 1e-3, "{stored} J, not {joules}");
        assert!(averager.open.is_empty());
    }

    #[test]
    fn no_draw_is_shown_before_the_limit_that_allows_it() {
        let (mut averager, mut points) = (DrawAverager::default(), Vec::new());
        for (step, watts) in (0..).zip([400.0, 400.0, 1000.0, 1000.0, 400.0]) {
            let job = JobDraw {
                run: GroupId(1),
                job_id: JobId(7),
                uid: 0,
                started: Timestamp(0),
                draw_w: watts,
                limit_w: watts,
            };
            points.extend(averager.add(vec![job], Timestamp(9_000_000 + step * 5000)));
        }
        let shown = Vec::from_iter(
            points
                .iter()
                .map(|(_, it)| (it.from_ms.0 - 9_000_000, it.draw_w)),
        );
        assert_eq!(
            shown,
            [(0, 400.0), (5000, 400.0), (10_000, 1000.0), (15_000, 400.0)]
        );
    }
}
