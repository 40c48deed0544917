//! In slurmstepd: starts `gpupower-hook` to make sure of a job's settings, and to apply a step's own options.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use host::node_files::NodeFiles;
use libpower::allocation::NodeAllocation;
use libpower::request::{JobOption, Request};
use libpower::units::JobId;

use crate::options::{self, Typed};
use crate::remote::{EXTERN_STEP, JobFiles, has_gpus, is_concerned};
use crate::spank::{Item, Spank};
use crate::submit::FOR_STEP;

/// Slurm numbers the batch, extern and interactive steps from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

#[derive(Default)]
pub struct State {
    /// The step has options that differ from its job's.
    pub has_own_options: bool,
    /// Why they could not be passed on.
    pub failure: Option<String>,
    keeper: Option<Child>,
    ended_tasks: u32,
}

static STATE: Mutex<State> = Mutex::new(State {
    has_own_options: false,
    failure: None,
    keeper: None,
    ended_tasks: 0,
});

pub fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What was typed on this step's srun.
pub fn typed(spank: &Spank) -> Typed {
    Typed::from_variables(|variable| spank.job_variable(&format!("{FOR_STEP}{variable}")))
}

/// The job's options as its environment has them. They count only if its Prolog was lost.
fn job_request(spank: &Spank, step: u32) -> Request {
    let of_job =
        Typed::from_variables(|variable| spank.job_variable(&format!("SLURM_SPANK_{variable}")));
    // Only a first step can be the srun that made the job.
    if (1..FIRST_SPECIAL_STEP).contains(&step) {
        return of_job.request;
    }
    let candidates = [
        of_job.request,
        typed(spank).request,
        options::typed().request,
    ];
    candidates
        .into_iter()
        .find(|request| *request != Request::NONE)
        .unwrap_or_default()
}

/// Whether the job's Prolog may be lost, still at work, or undone by a later script.
fn is_in_doubt(spank: &Spank, allocation: Option<&NodeAllocation>) -> bool {
    match allocation {
        Some(allocation) => {
            allocation.needs_check && (allocation.adopted || is_concerned(allocation))
                || allocation.request.strict && !allocation.satisfied
        }
        None => has_gpus(spank),
    }
}

/// Runs as root. It never fails: here that would drain the node.
pub fn start(spank: &Spank) {
    let Some(step) = spank.item(Item::StepId).filter(|step| *step != EXTERN_STEP) else {
        return;
    };
    let Ok(job) = JobFiles::open(spank) else {
        return;
    };
    let mut allocation = job.allocation().ok().flatten();
    if is_in_doubt(spank, allocation.as_ref()) {
        // The task tells the user whatever is still missing after this.
        run_hook(&job.files, "check", job.id, job_request(spank, step), &[]).ok();
        allocation = job.allocation().ok().flatten();
    }
    let typed = typed(spank).request;
    let Some(allocation) = allocation.filter(|_| step < FIRST_SPECIAL_STEP && typed.has_settings())
    else {
        return;
    };
    let in_force = allocation
        .job_policy
        .replacement
        .unwrap_or(allocation.request);
    if (Request {
        strict: in_force.strict,
        ..typed.over(in_force)
    }) == in_force
    {
        return;
    }
    let of_step = [
        ("SLURM_STEP_ID", step.to_string()),
        // The user can forge this, but it only chooses among the job's own GPUs.
        (
            "SLURM_STEP_GPUS",
            spank.job_variable("SLURM_STEP_GPUS").unwrap_or_default(),
        ),
    ];
    let started =
        run_hook(&job.files, "step", job.id, typed, &of_step).map_err(|error| error.to_string());
    *state() = State {
        has_own_options: true,
        failure: started.as_ref().err().cloned(),
        keeper: started.ok(),
        ended_tasks: 0,
    };
}

/// Runs one of the hook's commands as Prolog was run, and waits until it lets the tasks start.
fn run_hook(
    files: &NodeFiles,
    name: &str,
    job: JobId,
    request: Request,
    variables: &[(&str, String)],
) -> Result<Child, Box<dyn std::error::Error>> {
    let launcher = files
        .launcher()?
        .ok_or("Prolog has not said where gpupower-hook is")?;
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
        .env("SLURMD_NODENAME", &files.node)
        .env("SLURM_JOB_ID", job.to_string());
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
    if Some(state().ended_tasks) == spank.item(Item::LocalTaskCount) {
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
