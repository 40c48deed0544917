//! In slurmstepd: tells the user what Prolog read back, and stops a strict job that did not get it.

use std::path::Path;

use host::config::Config;
use host::node_files::NodeFiles;
use libpower::hold::Hold;
use libpower::node::summary;
use libpower::request::Request;
use libpower::units::JobId;

use crate::spank::{self, Item, Spank};
use crate::{Refused, options};

/// The step that only holds the allocation's cgroup. Nobody reads its output.
const EXTERN_STEP: u32 = 0xffff_fffc;

pub fn before_task(spank: &Spank) -> Result<(), Refused> {
    let (Some(job), Some(step)) = (
        spank.item(Item::JobId),
        spank.item(Item::StepId).filter(|step| *step != EXTERN_STEP),
    ) else {
        return Ok(());
    };
    let typed = *options::request();
    let node = host::system::node_name();
    let is_first_task = spank.is_first_task_on_node();
    let say = |line: &str| spank::tell(&format!("{node}: {line}"));
    let has_gpus = || {
        [c"SLURM_JOB_GPUS", c"SLURM_STEP_GPUS"]
            .iter()
            .any(|name| spank.job_has_variable(name))
    };

    let (files, hold) = match find_hold(spank, &node, JobId(job)) {
        Ok(Some(found)) => found,
        _ if typed == Request::NONE => return Ok(()),
        Ok(None) if !has_gpus() => {
            if is_first_task && spank.item(Item::NodeInStep) == Some(0) {
                say(
                    "warning: the GPU power options have no effect, because the job has no GPUs here",
                );
            }
            return Ok(());
        }
        missing => {
            let why = missing.err().unwrap_or_else(|| {
                "its Prolog left no record; an admin can run `gpupower doctor`".to_owned()
            });
            if is_first_task {
                say(&format!(
                    "warning: the GPU power options were not applied: {why}"
                ));
            }
            return if typed.strict {
                refuse(&node, is_first_task)
            } else {
                Ok(())
            };
        }
    };

    let fails = hold.request.strict && !hold.satisfied;
    if is_first_task && (files.claim_telling(&hold.id) || fails) {
        report(&hold, spank.item(Item::NodeInStep) == Some(0), say);
    }
    let differs = typed.has_settings()
        && (typed.profiles, typed.cap) != (hold.request.profiles, hold.request.cap);
    if differs && is_first_task && spank.item(Item::NodeInStep) == Some(0) {
        say(&format!(
            "warning: step {step} asks for {typed}, but only the job's options count ({}); give them to sbatch or salloc",
            hold.request
        ));
    }
    if fails || (differs && typed.strict) {
        refuse(&node, is_first_task)
    } else {
        Ok(())
    }
}

fn find_hold(spank: &Spank, node: &str, job: JobId) -> Result<Option<(NodeFiles, Hold)>, String> {
    let config = Config::load_ignoring_environment(spank.argument("config").map(Path::new))
        .map_err(|error| error.to_string())?;
    let files = NodeFiles::new(&config.state_dir, node).map_err(|error| error.to_string())?;
    let latest = files
        .job_holds(job)
        .map_err(|error| error.to_string())?
        .pop();
    Ok(latest.filter(Hold::is_open).map(|hold| (files, hold)))
}

/// A job gets one line, from its first node, and warnings from any. One that asked for nothing hears only of a budget.
fn report(hold: &Hold, is_first_node: bool, say: impl Fn(&str)) {
    if hold.has_asked && is_first_node {
        summary::enforced(hold).inspect(|line| say(line));
    }
    if hold.has_asked || hold.gpus.iter().any(|gpu| gpu.target.is_some()) {
        summary::warnings(hold)
            .iter()
            .for_each(|warning| say(&format!("warning: {warning}")));
    }
}

fn refuse(node: &str, is_first_task: bool) -> Result<(), Refused> {
    if is_first_task {
        spank::error(&format!(
            "{node}: the job did not get all that it asked for, and --gpu-power-strict stops it"
        ));
    }
    Err(Refused)
}
