//! In slurmstepd: tells the user what was read back, and stops a job that must not run.

use host::system::node_name;
use libpower::allocation::{NodeAllocation, summary};
use libpower::job::JobName;
use libpower::text::quote;
use libpower::units::{JobId, StepId};

use crate::job::{JobFiles, has_gpus, is_concerned};
use crate::options::{self, GivenOptions};
use crate::spank::{self, Spank, SpankItem};
use crate::{Refused, step};

const STRICT: &str = "it did not get all that it asked for, and --gpu-power-strict stops it";

/// Prints for the user. Only the first task on each node does, so that no line is repeated.
struct TaskOutput {
    node: String,
    is_first_task: bool,
    is_first_node: bool,
}

impl TaskOutput {
    fn warn(&self, warning: &str) {
        if self.is_first_task {
            spank::tell(&format!("{}: warning: {warning}", self.node));
        }
    }

    /// One line from the first node, and warnings from any.
    fn report(&self, prefix: &str, allocation: &NodeAllocation, with_summary: bool) {
        if with_summary
            && self.is_first_task
            && self.is_first_node
            && let Some(line) = summary::enforced(allocation)
        {
            spank::tell(&format!("{}: {prefix}{line}", self.node));
        }
        for warning in summary::warnings(allocation) {
            self.warn(&format!("{prefix}{warning}"));
        }
    }

    fn refuse(&self, what: &str, why: &str) -> Result<(), Refused> {
        if self.is_first_task {
            spank::error(&format!("{}: the {what} does not run: {why}", self.node));
        }
        Err(Refused)
    }
}

pub fn before_task(spank: &Spank) -> Result<(), Refused> {
    let Some(step) = spank.step_id() else {
        return Ok(());
    };
    let output = TaskOutput {
        node: node_name(),
        is_first_task: spank.is_first_task_on_node(),
        is_first_node: spank.item(SpankItem::NodeInStep) == Some(0),
    };
    let found = JobFiles::open(spank).and_then(|job| Ok((job.open_entry()?, job)));
    let (allocation, job) = match found {
        Ok((Some(entry), job)) => (entry.allocation, job),
        Ok((None, _)) => return check_unrecorded_job(spank, &output, None),
        Err(error) => return check_unrecorded_job(spank, &output, Some(&error.to_string())),
    };
    if output.is_first_task
        && let Some(alias) = array_task(spank)
        && job.files.job_named(alias) != Some(allocation.job.id)
    {
        // Without it, `gpupower job` asks Slurm.
        job.files.set_alias(alias, allocation.job.id).ok();
    }
    check_job(&output, &job, &allocation, step)?;
    check_step(&output, StepId(step), &step::options(spank), allocation)
}

/// The job has no open allocation here, or `error` says why its file cannot be read.
fn check_unrecorded_job(
    spank: &Spank,
    output: &TaskOutput,
    error: Option<&str>,
) -> Result<(), Refused> {
    let request = options::given().request;
    if !request.has_settings() && !request.strict {
        return Ok(());
    }
    if error.is_none() && !has_gpus(spank) {
        if output.is_first_node {
            output.warn("the GPU power options have no effect, because the job has no GPUs here");
        }
        return Ok(());
    }
    let why = error.unwrap_or("its Prolog left no record; an admin can run `gpupower doctor`");
    output.warn(&format!("the GPU power options were not applied: {why}"));
    if request.strict {
        return output.refuse("job", STRICT);
    }
    Ok(())
}

fn array_task(spank: &Spank) -> Option<JobName> {
    const NO_VALUE: u32 = 0xffff_fffe;
    let task = spank
        .item(SpankItem::ArrayTask)
        .filter(|task| *task < NO_VALUE)?;
    let job = spank.item(SpankItem::ArrayJob).filter(|job| *job != 0)?;
    Some(JobName::ArrayTask(JobId(job), task))
}

fn check_job(
    output: &TaskOutput,
    job: &JobFiles,
    allocation: &NodeAllocation,
    step: u32,
) -> Result<(), Refused> {
    if let Some(refusal) = &allocation.job_policy.refusal {
        return output.refuse("job", refusal);
    }
    let fails = allocation.request.strict && !allocation.satisfied;
    if output.is_first_task
        && is_concerned(allocation)
        && (job.files.claim_telling(allocation) || fails)
        && !step::state().has_own_options
    {
        let with_summary = allocation.has_asked
            || allocation.job_policy != Default::default()
            || !allocation.node_profiles.is_empty();
        output.report("", allocation, with_summary);
        if allocation.has_asked
            && let Some(error) = &job.config_error
        {
            output.warn(&format!("the site's last good config was used: {error}"));
        }
    }
    if !fails {
        return Ok(());
    }
    let refused = output.refuse("job", STRICT);
    if output.is_first_task && allocation.must_wait_for_power() {
        wait_in_queue(job, step == step::BATCH_STEP);
    }
    refused
}

/// Any step may be a batch job's first on its node, and only Slurm knows whether it is.
fn wait_in_queue(job: &JobFiles, is_batch_script: bool) {
    // A requeue kills this process, so the user is told first.
    if is_batch_script {
        spank::tell("the job goes back to the queue, and runs once its power is there");
    }
    if !step::requeue(job) && is_batch_script {
        spank::error("Slurm did not requeue the job; submit it with --requeue to let it wait");
    }
}

fn check_step(
    output: &TaskOutput,
    id: StepId,
    given: &GivenOptions,
    mut allocation: NodeAllocation,
) -> Result<(), Refused> {
    if output.is_first_node
        && given.pool != allocation.job.pool
        && let Some(pool) = &given.pool
    {
        output.warn(&format!(
            "step {id} stays in its job's pool; give --gpu-power-pool={} to sbatch or salloc",
            quote(pool)
        ));
    }
    if !step::state().has_own_options {
        return Ok(());
    }
    if let Some(step) = allocation.steps.iter().find(|step| step.id == id) {
        allocation.gpus.retain(|gpu| step.gpus.contains(&gpu.uuid));
        allocation.notices.clone_from(&step.notices);
    } else {
        let failure = step::state().failure.clone();
        let why = failure.unwrap_or("gpupower-hook could not record them".to_owned());
        allocation.gpus.clear();
        allocation.notices = vec![format!("its options were not applied: {why}")];
    }
    output.report(&format!("step {id}: "), &allocation, true);
    if given.request.strict && !summary::warnings(&allocation).is_empty() {
        return output.refuse("step", STRICT);
    }
    Ok(())
}
