//! How much of the licence each job should have, where the Lua module could not know.

use std::collections::BTreeMap;

use ledger::views::JobWatts;
use libpower::units::{JobId, Watts};
use slurm::commands::{QueuedJob, Stage};

#[derive(Default)]
pub struct Counts {
    /// What each corrected job first asked for. If it is requeued, it may get other GPUs.
    asked: BTreeMap<JobId, Watts>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Corrections {
    /// The positions of the jobs whose watts have changed.
    pub changed: Vec<usize>,
    /// What running jobs need and do not hold.
    pub waived: Watts,
}

impl Counts {
    /// Sets each job's watts to what it should have.
    ///
    /// Only slurm.conf can raise the licence's total. So where the budget has a `surplus` over that,
    /// running jobs hold as much less, which lets others start.
    pub fn correct(
        &mut self,
        jobs: &mut [QueuedJob],
        running: &BTreeMap<JobId, JobWatts>,
        surplus: Watts,
    ) -> Corrections {
        let mut corrections = Corrections::default();
        let asked = std::mem::take(&mut self.asked);
        for (at, job) in jobs.iter_mut().enumerate() {
            let first = asked.get(&job.id).copied();
            let watts = match (job.stage, running.get(&job.id)) {
                (Stage::Running, Some(held)) if held.is_complete => {
                    let waived = held.watts.min(surplus.above(corrections.waived));
                    corrections.waived.0 += waived.0;
                    held.watts.above(waived)
                }
                (Stage::Running, Some(held)) => held.watts.max(job.watts),
                (Stage::Running | Stage::Paused, _) => job.watts,
                _ if job.watts == Watts(0) => first.or(job.noted_watts).unwrap_or_default(),
                _ => first.unwrap_or(job.watts),
            };
            // Slurm cannot combine a choice of licences with another licence.
            let is_changed = watts != job.watts && !job.licences.contains('|');
            let has_started = matches!(job.stage, Stage::Running | Stage::Paused);
            if is_changed || has_started && first.is_some() {
                let first = first.unwrap_or(if has_started { job.watts } else { watts });
                // A job that asked for nothing keeps what it turned out to need.
                if first > Watts(0) {
                    self.asked.insert(job.id, first);
                }
            }
            if is_changed {
                job.watts = watts;
                corrections.changed.push(at);
            }
        }
        corrections
    }
}

#[cfg(test)]
pub mod tests {
    use slurm::commands::YEAR;

    use super::*;

    pub fn job(id: u32, stage: Stage, watts: u32) -> QueuedJob {
        QueuedJob {
            id: JobId(id),
            name: None,
            stage,
            end: None,
            time_limit: YEAR,
            licences: String::new(),
            watts: Watts(watts),
            noted_watts: None,
        }
    }

    fn running(jobs: &[(u32, u32, bool)]) -> BTreeMap<JobId, JobWatts> {
        let jobs = jobs.iter().map(|&(id, watts, is_complete)| {
            let watts = Watts(watts);
            (JobId(id), JobWatts { watts, is_complete })
        });
        jobs.collect()
    }

    #[test]
    fn a_count_falls_only_once_all_the_job_s_gpus_are_known() {
        let mut jobs = [1, 2, 3, 4].map(|id| job(id, Stage::Running, 600));
        let needs = running(&[(1, 300, true), (2, 300, false), (3, 900, false)]);
        let corrections = Counts::default().correct(&mut jobs, &needs, Watts(0));
        assert_eq!(jobs.map(|job| job.watts.0), [300, 600, 900, 600]);
        assert_eq!(corrections.changed, [0, 2]);
    }

    #[test]
    fn a_surplus_is_waived_and_a_requeued_job_asks_as_before() {
        let mut counts = Counts::default();
        let mut jobs = [1, 2].map(|id| job(id, Stage::Running, 600));
        let needs = running(&[(1, 600, true), (2, 600, true)]);
        for _ in 0..2 {
            let corrections = counts.correct(&mut jobs, &needs, Watts(700));
            assert_eq!(corrections.waived, Watts(700));
            assert_eq!(jobs.each_ref().map(|job| job.watts.0), [0, 500]);
        }
        jobs.iter_mut().for_each(|job| job.stage = Stage::Waiting);
        counts.correct(&mut jobs, &BTreeMap::new(), Watts(700));
        assert_eq!(jobs.map(|job| job.watts.0), [600, 600]);
    }
}
