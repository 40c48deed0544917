//! In slurmstepd: has `gpupower-hook step` apply a step's own options for as long as its tasks run.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use libpower::request::{JobOption, Request};

use crate::options::Typed;
use crate::remote::find_hold;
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

/// Runs as root, outside the job's device cgroup. It never fails: here that would drain the node.
pub fn start(spank: &Spank) {
    let Some(step) = spank
        .item(Item::StepId)
        .filter(|step| *step < FIRST_SPECIAL_STEP)
    else {
        return;
    };
    let typed = typed(spank).request;
    if !typed.has_settings() {
        return;
    }
    let Ok(Some((files, hold))) = find_hold(spank) else {
        return;
    };
    let in_force = hold.ruling.replacement.unwrap_or(hold.request);
    if (Request {
        strict: in_force.strict,
        ..typed.over(in_force)
    }) == in_force
    {
        return;
    }
    let spawn = || -> Result<Child, Box<dyn std::error::Error>> {
        let launcher = files
            .launcher()?
            .ok_or("Prolog has not said where gpupower-hook is")?;
        let mut command = Command::new(&launcher.program);
        command.arg("step").args(
            launcher
                .config
                .iter()
                .flat_map(|path| ["--config".as_ref(), path.as_os_str()]),
        );
        command
            .current_dir("/")
            .env_clear()
            .envs(launcher.environment);
        command
            .env("SLURM_JOB_ID", hold.job.id.to_string())
            .env("SLURM_STEP_ID", step.to_string());
        // The user can forge this, but it only chooses among the job's own GPUs.
        command.env(
            "SLURM_STEP_GPUS",
            spank.job_variable("SLURM_STEP_GPUS").unwrap_or_default(),
        );
        command.envs(JobOption::ALL.into_iter().filter_map(|option| {
            Some((format!("SPANK_{}", option.variable()), typed.get(option)?))
        }));
        let mut keeper = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        // The program forks, so that Slurm does not take it for a task. slurmstepd may reap this half first.
        let input = keeper.stdin.take();
        keeper.wait().ok();
        keeper.stdin = input;
        keeper
            .stdout
            .as_mut()
            .ok_or("no pipe")?
            .read_exact(&mut [0])
            .map_err(|_| "gpupower-hook ended without an answer")?;
        Ok(keeper)
    };
    let started = spawn().map_err(|error| error.to_string());
    *state() = State {
        has_own_options: true,
        failure: started.as_ref().err().cloned(),
        keeper: started.ok(),
        ended_tasks: 0,
    };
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
