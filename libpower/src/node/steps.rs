//! A job's steps: when each ran, and the options that some have of their own.

use super::Record;
use crate::allocation::{JobStep, StepMark};
use crate::request::Request;
use crate::units::{JobId, SlurmIndex};

impl Record {
    /// Gives a step those of its GPUs that the job has whole, and on which no earlier step disagrees.
    pub fn start_step(&mut self, job: JobId, mut step: JobStep, devices: &[SlurmIndex]) {
        let Some(allocation) = self.allocation_of_mut(job) else {
            return;
        };
        allocation.steps.retain(|other| other.id != step.id);
        if allocation.dps.is_some() {
            step.notices.push(
                "its options are declined: DPS has one group for the whole job, so give them \
                 to sbatch or salloc"
                    .to_owned(),
            );
        } else if let Some(why) = allocation.job_policy.rules.forbids(step.request.profiles) {
            step.notices
                .push(format!("its options are declined: the job's pool {why}"));
        } else {
            for gpu in &allocation.gpus {
                if !gpu.slurm_indices.iter().any(|it| devices.contains(it)) {
                    continue;
                }
                let mut on_gpu = allocation.steps.iter().filter(|it| it.counts_on(&gpu.uuid));
                if gpu.shared {
                    step.notices.push(format!(
                        "GPU {}: its options are declined, because the job does not hold the \
                         whole GPU",
                        gpu.index
                    ));
                } else if let Some(earlier) = on_gpu.find(|other| disagree(other, &step)) {
                    step.notices.push(format!(
                        "GPU {}: step {} was first, and keeps its settings ({})",
                        gpu.index, earlier.id, earlier.request
                    ));
                } else {
                    step.gpus.push(gpu.uuid.clone());
                }
            }
        }
        if step.gpus.is_empty() && step.notices.is_empty() {
            step.notices
                .push("its options have no effect, because it has no GPUs here".to_owned());
        }
        allocation.has_step_asked = true;
        allocation.steps.push(step);
    }

    /// Marks must come oldest first.
    pub fn note_step(&mut self, mark: &StepMark) {
        if let Some(allocation) = self.allocation_of_mut(mark.job) {
            allocation.note_step(mark);
            self.totals_due.push(mark.job);
        }
    }

    pub fn end_steps(&mut self, chosen: impl Fn(&JobStep) -> bool) {
        for allocation in &mut self.allocations {
            allocation.steps.retain(|step| !chosen(step));
        }
    }
}

fn disagree(a: &JobStep, b: &JobStep) -> bool {
    let [a, b] = [a, b].map(|step| Request {
        strict: false,
        ..step.request
    });
    a != b
}
