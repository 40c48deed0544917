//! In slurmstepd: starts `gpupower-hook` to make sure of a job's settings, and to apply a step's own options.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use libpower::allocation::{LocalAllocation, NodeAllocation};
use libpower::request::{JobOption, Request};

use crate::job::{JobFiles, has_gpus, is_concerned};
use crate::options::{self, GivenOptions};
use crate::spank::{Spank, SpankItem};
use crate::submit::FOR_STEP;

/// Slurm numbers the batch, extern and interactive steps from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
pub const BATCH_STEP: u32 = 0xffff_fffb;

pub struct StepState {
    /// The step has options that differ from its job's.
    pub has_own_options: bool,
    /// Why they could not be passed on.
    pub failure: Option<String>,
    /// The hook process that gives the job its settings back when its input closes.
    keeper: Option<Child>,
    ended_tasks: u32,
}

static STATE: Mutex<StepState> = Mutex::new(StepState {
    has_own_options: false,
    failure: None,
    keeper: None,
    ended_tasks: 0,
});

pub fn state() -> MutexGuard<'static, StepState> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The options of this step's srun.
pub fn options(spank: &Spank) -> GivenOptions {
    GivenOptions::from_variables(|variable| spank.job_variable(&format!("{FOR_STEP}{variable}")))
}

/// The job's options as its environment has them. They count only if its Prolog was lost.
fn job_request(spank: &Spank, step: u32) -> Request {
    let of_job = GivenOptions::from_variables(|variable| {
        spank.job_variable(&format!("SLURM_SPANK_{variable}"))
    });
    // Only a first step can be the srun that made the job.
    if (1..FIRST_SPECIAL_STEP).contains(&step) {
        return of_job.request;
    }
    let candidates = [of_job, options(spank), options::given().clone()];
    let mut requests = candidates.iter().map(|given| given.request);
    requests.find(|it| *it != Request::NONE).unwrap_or_default()
}

/// Whether the job's Prolog may be lost, still at work, or undone by a later script.
fn is_in_doubt(spank: &Spank, entry: Option<&LocalAllocation>) -> bool {
    let Some(LocalAllocation { allocation, local }) = entry else {
        return has_gpus(spank);
    };
    local.needs_check && (allocation.adopted || is_concerned(allocation))
        || allocation.request.strict && !allocation.satisfied
}

/// Runs as root. It never fails: here that would drain the node.
pub fn start(spank: &Spank) {
    let Some(step) = spank.step_id() else {
        return;
    };
    let Ok(job) = JobFiles::open(spank) else {
        return;
    };
    let mut entry = job.open_entry().ok().flatten();
    if is_in_doubt(spank, entry.as_ref()) {
        // The task tells the user whatever is still missing after this.
        run_hook(&job, "check", job_request(spank, step), &[]).ok();
        entry = job.open_entry().ok().flatten();
    }
    if let Some(entry) = entry
        && step < FIRST_SPECIAL_STEP
    {
        apply_own_options(spank, &job, step, &entry.allocation);
    }
}

/// Starts the step's keeper, if the step's options differ from its job's.
fn apply_own_options(spank: &Spank, job: &JobFiles, step: u32, allocation: &NodeAllocation) {
    let request = options(spank).request;
    let replacement = allocation.job_policy.replacement;
    let of_job = replacement.unwrap_or(allocation.request);
    let merged = Request {
        strict: of_job.strict,
        ..request.over(of_job)
    };
    if !request.has_settings() || merged == of_job {
        return;
    }
    // The user can forge this, but it only chooses among the job's own GPUs.
    let gpus = spank.job_variable("SLURM_STEP_GPUS").unwrap_or_default();
    let variables = [
        ("SLURM_STEP_ID", step.to_string()),
        ("SLURM_STEP_GPUS", gpus),
    ];
    let started = run_hook(job, "step", request, &variables);
    *state() = StepState {
        has_own_options: true,
        failure: started.as_ref().err().map(ToString::to_string),
        keeper: started.ok(),
        ended_tasks: 0,
    };
}

/// Returns whether Slurm has taken the job back into its queue.
pub fn requeue(job: &JobFiles) -> bool {
    run_hook(job, "requeue", Request::NONE, &[]).is_ok()
}

/// Runs one of the hook's commands as Prolog was run, and waits until it lets the plugin go on.
fn run_hook(
    job: &JobFiles,
    name: &str,
    request: Request,
    variables: &[(&str, String)],
) -> Result<Child, Box<dyn std::error::Error>> {
    let launcher = job.files.launcher()?;
    let launcher = launcher.ok_or("Prolog has not said where gpupower-hook is")?;
    let mut command = Command::new(&launcher.program);
    command.arg(name);
    if let Some(config) = &launcher.config {
        command.arg("--config").arg(config);
    }
    command
        .current_dir("/")
        .env_clear()
        .envs(launcher.environment)
        .envs(variables.iter().cloned())
        .env("SLURMD_NODENAME", &job.files.node)
        .env("SLURM_JOB_ID", job.id.to_string());
    for option in JobOption::ALL {
        if let Some(value) = request.get(option) {
            command.env(format!("SPANK_{}", option.variable()), value);
        }
    }
    let mut hook = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    // The program forks, so that Slurm does not take it for a task. slurmstepd may reap this half first.
    let input = hook.stdin.take();
    hook.wait().ok();
    hook.stdin = input;
    let output = hook.stdout.as_mut().ok_or("no pipe")?;
    output
        .read_exact(&mut [0])
        .map_err(|_| "gpupower-hook ended without an answer")?;
    Ok(hook)
}

/// srun hears of the last task's end only after this, so the next command finds the job's settings back.
pub fn after_task(spank: &Spank) {
    state().ended_tasks += 1;
    if Some(state().ended_tasks) == spank.item(SpankItem::LocalTaskCount) {
        finish();
    }
}

pub fn finish() {
    let Some(Child {
        stdin: Some(mut input),
        stdout: Some(mut output),
        ..
    }) = state().keeper.take()
    else {
        return;
    };
    // A keeper that has died has nothing left to do. slurmstepd blocks SIGPIPE.
    input.write_all(b"\n").ok();
    drop(input);
    output.read_to_end(&mut Vec::new()).ok();
}
