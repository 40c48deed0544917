//! In slurmstepd: makes sure of a job's settings, applies a step's own options, and marks its start and its end.

use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use libpower::allocation::{LocalAllocation, NodeAllocation, StepMark};
use libpower::request::Request;
use libpower::units::{SlurmIndex, StepId};

use crate::environment::{FOR_STEP, SETS_CLOCKS};
use crate::helper;
use crate::job::{JobFiles, has_gpus, is_concerned};
use crate::options::{self, GivenOptions};
use crate::spank::{Spank, SpankItem};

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
    /// Its start is marked, and its end is not yet.
    is_marked: bool,
}

static STATE: Mutex<StepState> = Mutex::new(StepState {
    has_own_options: false,
    failure: None,
    keeper: None,
    ended_tasks: 0,
    is_marked: false,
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

fn may_get_ceiling(spank: &Spank, allocation: &NodeAllocation) -> bool {
    let is_asked = options(spank).request.has_settings()
        || allocation.gpus.iter().any(|gpu| gpu.saving.is_some());
    is_asked && allocation.clock_obstacle.is_none()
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
    // Slurm sets the step's clocks after this.
    let signs = ["SLURM_GPU_FREQ", SETS_CLOCKS];
    if signs.iter().any(|name| spank.job_variable(name).is_some())
        && entry
            .as_ref()
            .is_some_and(|it| may_get_ceiling(spank, &it.allocation))
    {
        run_hook(&job, "yield-clocks", Request::NONE, &[]).ok();
    }
    if let Some(entry) = entry
        && step < FIRST_SPECIAL_STEP
    {
        apply_own_options(spank, &job, step, &entry.allocation);
        let devices = spank.job_variable("SLURM_STEP_GPUS").unwrap_or_default();
        let devices = devices.split(',').filter_map(|index| index.parse().ok());
        state().is_marked = mark(&job, step, Some(devices.map(SlurmIndex).collect()));
    }
}

/// Returns whether the mark was left. Without it, the step only lacks figures of its own.
fn mark(job: &JobFiles, step: u32, devices: Option<Vec<SlurmIndex>>) -> bool {
    let mark = StepMark {
        job: job.id,
        step: StepId(step),
        at: host::system::uptime(),
        devices,
    };
    job.files.leave_mark(&mark).is_ok()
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
        is_marked: false,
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
    let mut command = helper::on_node(job, name)?;
    command.envs(variables.iter().cloned());
    helper::pass_request(&mut command, request);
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

/// Call it once for each task that ends.
pub fn has_ended_last_task(spank: &Spank) -> bool {
    state().ended_tasks += 1;
    Some(state().ended_tasks) == spank.item(SpankItem::LocalTaskCount)
}

pub fn finish(spank: &Spank) {
    if std::mem::take(&mut state().is_marked)
        && let (Ok(job), Some(step)) = (JobFiles::open(spank), spank.step_id())
    {
        mark(&job, step, None);
    }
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
