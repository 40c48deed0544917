//! Keeps small jobs from starving a large one, where Slurm's backfill does not.
//!
//! As soon as the cluster has any reservation, backfill stops planning for a job whose licences are in use:
//! see `job_test_resv` in Slurm's source. So its watts are reserved here, at the time when running jobs will
//! have freed them. Only jobs that end before then, or that leave enough, can still go first.

use std::time::Duration;

use libpower::job::JobName;
use libpower::units::{Timestamp, Watts};
use slurm::commands::{QueuedJob, Reservation, Stage, YEAR};
use slurm::licence::FIRST_IN_LINE;

const LENGTH: Duration = Duration::from_secs(60);
/// Bounds the work on a long queue of jobs that a cut holds back.
const MOST_TRIED: usize = 50;

/// The parts of a heterogeneous job start together.
fn whole_watts(job: &QueuedJob, jobs: &[QueuedJob]) -> Watts {
    let Some(JobName::HetPart(leader, _)) = job.name else {
        return job.watts;
    };
    let parts = jobs
        .iter()
        .filter(|it| matches!(it.name, Some(JobName::HetPart(own, _)) if own == leader));
    parts.map(|part| part.watts).sum()
}

/// What running jobs will still hold from each time on, starting now.
fn held_from(jobs: &[QueuedJob], now: Timestamp) -> Vec<(Timestamp, Watts)> {
    let started = jobs
        .iter()
        .filter(|job| matches!(job.stage, Stage::Running | Stage::Paused) && job.watts > Watts(0));
    let mut ends = Vec::from_iter(started.map(|job| (job.end.unwrap_or(now + YEAR), job.watts)));
    ends.sort();
    let mut held: Watts = ends.iter().map(|(_, watts)| *watts).sum();
    let mut steps = vec![(now, held)];
    for alike in ends.chunk_by(|a, b| a.0 == b.0) {
        held = held.above(alike.iter().map(|(_, watts)| *watts).sum());
        steps.push((alike[0].0.max(now), held));
    }
    steps
}

/// `jobs` has the most important first, and `reservations` has all others, with or without the licence.
pub fn reservation(
    jobs: &[QueuedJob],
    reservations: &[Reservation],
    total: Watts,
    now: Timestamp,
) -> Option<Reservation> {
    if reservations.is_empty() {
        return None;
    }
    let steps = held_from(jobs, now);
    let waiting = jobs
        .iter()
        .filter(|job| job.stage == Stage::Waiting && job.watts > Watts(0));
    for job in waiting.take(MOST_TRIED) {
        let needed = whole_watts(job, jobs);
        for (at, (time, held)) in steps.iter().enumerate() {
            let end = *time + job.time_limit;
            let touched = reservations
                .iter()
                .filter(|it| it.start < end && it.end > *time);
            let free = total.above(touched.map(|it| it.watts).sum()).above(*held);
            if free < needed {
                continue;
            }
            let watts = needed.above(free.above(needed));
            let is_planned = *time < now + YEAR / 2;
            if at == 0 || watts == Watts(0) || !is_planned {
                return None;
            }
            let start = Timestamp(time.0 / 1000 * 1000);
            return Some(Reservation {
                name: FIRST_IN_LINE.to_owned(),
                start,
                // While a job overruns, the end stays the same from one round to the next.
                end: Timestamp((start.0 / 60_000 + 1) * 60_000) + LENGTH,
                watts,
            });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::counts::tests::job;
    use super::*;

    const NOW: Timestamp = Timestamp(6_000_000);

    fn minutes(count: u64) -> Timestamp {
        NOW + Duration::from_secs(60 * count)
    }

    /// Two jobs hold 300 W each, for 10 and for 20 minutes, and a cut takes 200 of the 1000 W.
    fn hold_for(waiting: &[u32]) -> Option<(Timestamp, u32)> {
        let running = [10, 20].map(|end| QueuedJob {
            end: Some(minutes(end)),
            ..job(1, Stage::Running, 300)
        });
        let waiting = waiting.iter().map(|watts| job(2, Stage::Waiting, *watts));
        let jobs = Vec::from_iter(waiting.chain(running));
        let cut = Reservation {
            name: "cut".to_owned(),
            start: NOW,
            end: NOW + YEAR,
            watts: Watts(200),
        };
        assert_eq!(reservation(&jobs, &[], Watts(1000), NOW), None);
        reservation(&jobs, &[cut], Watts(1000), NOW).map(|it| (it.start, it.watts.0))
    }

    #[test]
    fn the_watts_are_kept_from_when_they_come_free() {
        assert_eq!(hold_for(&[500, 100]), Some((minutes(10), 500)));
        // 200 W will be left over then.
        assert_eq!(hold_for(&[600, 100]), Some((minutes(20), 400)));
    }

    #[test]
    fn nothing_stands_in_the_way_of_a_job_that_fits_now() {
        assert_eq!(hold_for(&[200, 500]), None);
    }

    #[test]
    fn a_job_that_the_cut_holds_back_is_passed_over() {
        assert_eq!(hold_for(&[900, 500]), Some((minutes(10), 500)));
    }
}
