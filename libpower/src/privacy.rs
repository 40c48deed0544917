//! Takes other users' jobs out of what a user is shown, where Slurm has `PrivateData=jobs`.

use std::collections::HashSet;

use crate::protocol::gpu_details::{GpuDetails, Workload};
use crate::protocol::gpus::GpuView;
use crate::protocol::operation::{Event, Loss, Operation};
use crate::protocol::status::{GroupTrouble, StatusView};
use crate::units::{JobId, Watts};

pub const JOB_GROUP_PREFIX: &str = "slurm-";
const HIDDEN_TEXT: &str =
    "this concerns another user's job, and PrivateData=jobs shows it only to admins";
const OTHERS: &str = "(other users' jobs)";

/// Which jobs someone may know of.
#[derive(Clone, Debug)]
pub enum Privacy {
    SeesAll,
    SeesOnly(HashSet<JobId>),
}

fn leading_id(text: &str) -> Option<JobId> {
    let digits = text.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok().map(JobId)
}

/// gpupower's messages name a job as `job 12`, or by its group, `slurm-12`.
pub fn jobs_named_in(text: &str) -> impl Iterator<Item = JobId> {
    let words = ["job ", JOB_GROUP_PREFIX].into_iter();
    words.flat_map(|word| text.split(word).skip(1).filter_map(leading_id))
}

impl Privacy {
    pub fn hides(&self, job: JobId) -> bool {
        matches!(self, Privacy::SeesOnly(own) if !own.contains(&job))
    }

    /// Whether a message, or a group's name, tells of a hidden job.
    pub fn hides_text(&self, text: &str) -> bool {
        matches!(self, Privacy::SeesOnly(_)) && jobs_named_in(text).any(|job| self.hides(job))
    }

    pub fn redact_text(&self, text: &mut String) {
        if self.hides_text(text) {
            HIDDEN_TEXT.clone_into(text);
        }
    }

    pub fn redact_event(&self, event: &mut Event) {
        if self.hides_text(&event.what) {
            "(hidden)".clone_into(&mut event.who);
            HIDDEN_TEXT.clone_into(&mut event.what);
        }
    }

    /// That the GPU is in use stays public, as it is in sinfo, and so do its watts.
    pub fn redact_gpu(&self, gpu: &mut GpuView) {
        let hidden_group = gpu.group.take_if(|group| self.hides_text(group));
        let has_own_job = gpu.jobs.iter().any(|job| !self.hides(*job));
        if !has_own_job && (hidden_group.is_some() || !gpu.jobs.is_empty()) {
            gpu.enforced_profiles.clear();
            gpu.reason = None;
        }
        gpu.jobs.retain(|job| !self.hides(*job));
        for partition in &mut gpu.partitions {
            partition.jobs.retain(|job| !self.hides(*job));
        }
    }

    pub fn redact_details(&self, details: &mut GpuDetails) {
        self.redact_gpu(&mut details.gpu);
        let workloads = &mut details.workloads;
        let hidden = workloads.extract_if(.., |it| it.job_id.is_some_and(|job| self.hides(job)));
        if hidden.count() > 0 {
            workloads.push(Workload {
                group: Some(OTHERS.to_owned()),
                state: "RUNNING".to_owned(),
                ..Workload::default()
            });
        }
        for notice in &mut details.notices {
            self.redact_text(notice);
        }
    }

    pub fn redact_status(&self, status: &mut StatusView) {
        self.merge_hidden(&mut status.throttled);
        self.merge_hidden(&mut status.starved);
        for fault in &mut status.faults {
            self.redact_text(&mut fault.message);
        }
    }

    /// One entry stands for all hidden jobs, so that an unhealthy cluster still shows why.
    fn merge_hidden(&self, troubles: &mut Vec<GroupTrouble>) {
        let hidden = troubles.extract_if(.., |it| self.hides_text(&it.group));
        let merged = hidden.reduce(|sum, it| GroupTrouble {
            gpus: sum.gpus + it.gpus,
            granted_w: Watts(sum.granted_w.0 + it.granted_w.0),
            target_w: Watts(sum.target_w.0 + it.target_w.0),
            ..sum
        });
        troubles.extend(merged.map(|merged| GroupTrouble {
            group: OTHERS.to_owned(),
            description: OTHERS.to_owned(),
            ..merged
        }));
    }

    pub fn redact_operation(&self, operation: &mut Operation) {
        // The nodes of an operation on a job are the job's.
        if self.hides_text(&operation.status.diag_msg) {
            operation.node_statuses.clear();
        }
        self.redact_text(&mut operation.status.diag_msg);
        for status in operation.node_statuses.values_mut() {
            self.redact_text(&mut status.diag_msg);
        }
        let losses = &mut operation.losses;
        let hidden = Vec::from_iter(losses.extract_if(.., |it| self.hides_text(&it.group)));
        if !hidden.is_empty() {
            losses.push(Loss {
                group: OTHERS.to_owned(),
                gpus: hidden.iter().map(|it| it.gpus).sum(),
                lost_w: hidden.iter().map(|it| it.lost_w).sum(),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_hidden_if_it_names_any_job_of_another_user() {
        let privacy = Privacy::SeesOnly(HashSet::from([JobId(12)]));
        for text in [
            "refused job 123: no",
            "set job 1_12",
            "slurm-7-12",
            "job 12 and job 3 of bob",
        ] {
            assert!(privacy.hides_text(text), "{text}");
            assert!(!Privacy::SeesAll.hides_text(text), "{text}");
        }
        for text in [
            "refused job 12: no",
            "slurm-12-7",
            "the job wants 3 GPUs",
            "job ",
        ] {
            assert!(!privacy.hides_text(text), "{text}");
        }
    }

    #[test]
    fn hidden_jobs_are_summed_under_one_name() {
        let losses = ["slurm-1", "lab", "slurm-2", "slurm-3"].map(|group| Loss {
            group: group.to_owned(),
            gpus: 1,
            lost_w: Watts(100),
        });
        let mut operation = Operation {
            losses: losses.to_vec(),
            ..Operation::default()
        };
        Privacy::SeesOnly(HashSet::from([JobId(2)])).redact_operation(&mut operation);
        let shown = Vec::from_iter(operation.losses.iter().map(|it| (&*it.group, it.lost_w.0)));
        assert_eq!(shown, [("lab", 100), ("slurm-2", 100), (OTHERS, 200)]);
    }
}
