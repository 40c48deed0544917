//! In slurmstepd: tells the user what was read back, and stops a job that must not run.

use std::path::Path;

use host::config::Config;
use host::node_files::NodeFiles;
use host::system::node_name;
use libpower::allocation::{JobStep, NodeAllocation, summary};
use libpower::job::JobName;
use libpower::text::quote;
use libpower::units::{JobId, StepId};

use crate::options::{self, Typed};
use crate::spank::{self, Item, Spank};
use crate::{Refused, step};

/// The step that only holds the allocation's cgroup. Nobody reads its output.
pub const EXTERN_STEP: u32 = 0xffff_fffc;
const STRICT: &str = "it did not get all that it asked for, and --gpu-power-strict stops it";

/// Speaks for a node through its first task alone.
struct Voice {
    node: String,
    is_first_task: bool,
    is_first_node: bool,
}

impl Voice {
    fn warn(&self, warning: &str) {
        if self.is_first_task {
            spank::tell(&format!("{}: warning: {warning}", self.node));
        }
    }

    /// One line from the first node, and warnings from any.
    fn report(&self, prefix: &str, allocation: &NodeAllocation, with_summary: bool) {
        if let Some(line) = summary::enforced(allocation)
            .filter(|_| with_summary && self.is_first_task && self.is_first_node)
        {
            spank::tell(&format!("{}: {prefix}{line}", self.node));
        }
        summary::warnings(allocation)
            .iter()
            .for_each(|warning| self.warn(&format!("{prefix}{warning}")));
    }

    fn refuse(&self, what: &str, why: &str) -> Result<(), Refused> {
        if self.is_first_task {
            spank::error(&format!("{}: the {what} does not run: {why}", self.node));
        }
        Err(Refused)
    }
}

/// Where this node keeps what it knows of the job.
pub struct JobFiles {
    pub id: JobId,
    pub files: NodeFiles,
    config_error: Option<String>,
}

impl JobFiles {
    pub fn open(spank: &Spank) -> Result<JobFiles, String> {
        let id = spank
            .item(Item::JobId)
            .ok_or("Slurm does not give the job's id")?;
        let config = Config::load_ignoring_environment(spank.argument("config").map(Path::new))
            .or_else(Config::last_good)
            .map_err(|error| error.to_string())?;
        Ok(JobFiles {
            id: JobId(id),
            files: NodeFiles::new(&config.state_dir, &node_name())
                .map_err(|error| error.to_string())?,
            config_error: config.error,
        })
    }

    pub fn allocation(&self) -> Result<Option<NodeAllocation>, String> {
        let mut allocations = self
            .files
            .job_allocations(self.id)
            .map_err(|error| error.to_string())?;
        Ok(allocations.pop().filter(NodeAllocation::is_open))
    }
}

/// By the job's own environment.
pub fn has_gpus(spank: &Spank) -> bool {
    ["SLURM_JOB_GPUS", "SLURM_STEP_GPUS"]
        .iter()
        .any(|name| spank.job_variable(name).is_some())
}

/// A job that asked for nothing hears only of what a budget or a pool does to it.
pub fn is_concerned(allocation: &NodeAllocation) -> bool {
    allocation.has_asked || allocation.gpus.iter().any(|gpu| gpu.target.is_some())
}

pub fn before_task(spank: &Spank) -> Result<(), Refused> {
    let Some(step) = spank
        .item(Item::StepId)
        .filter(|step| *step != EXTERN_STEP)
        .map(StepId)
    else {
        return Ok(());
    };
    let typed = options::typed().clone();
    let voice = Voice {
        node: node_name(),
        is_first_task: spank.is_first_task_on_node(),
        is_first_node: spank.item(Item::NodeInStep) == Some(0),
    };
    match JobFiles::open(spank)
        .and_then(|job| Ok(job.allocation()?.map(|allocation| (job, allocation))))
    {
        Ok(Some((job, allocation))) => {
            let files = &job.files;
            if let Some(alias) = array_task(spank).filter(|alias| {
                voice.is_first_task && files.job_named(*alias) != Some(allocation.job.id)
            }) {
                // Without it, `gpupower job` asks Slurm.
                files.set_alias(alias, allocation.job.id).ok();
            }
            check_job(&voice, &job, &allocation)?;
            check_step(&voice, step, &step::typed(spank), allocation)
        }
        _ if !typed.request.has_settings() && !typed.request.strict => Ok(()),
        Ok(None) if !has_gpus(spank) => {
            if voice.is_first_node {
                voice
                    .warn("the GPU power options have no effect, because the job has no GPUs here");
            }
            Ok(())
        }
        missing => {
            let why = missing.err().unwrap_or_else(|| {
                "its Prolog left no record; an admin can run `gpupower doctor`".to_owned()
            });
            voice.warn(&format!("the GPU power options were not applied: {why}"));
            if typed.request.strict {
                voice.refuse("job", STRICT)
            } else {
                Ok(())
            }
        }
    }
}

fn array_task(spank: &Spank) -> Option<JobName> {
    const NO_VALUE: u32 = 0xffff_fffe;
    let task = spank
        .item(Item::ArrayTask)
        .filter(|task| *task < NO_VALUE)?;
    Some(JobName::ArrayTask(
        JobId(spank.item(Item::ArrayJob).filter(|job| *job != 0)?),
        task,
    ))
}

fn check_job(voice: &Voice, job: &JobFiles, allocation: &NodeAllocation) -> Result<(), Refused> {
    if let Some(refusal) = &allocation.job_policy.refusal {
        return voice.refuse("job", refusal);
    }
    let fails = allocation.request.strict && !allocation.satisfied;
    if voice.is_first_task
        && is_concerned(allocation)
        && (job.files.claim_telling(allocation) || fails)
        && !step::state().has_own_options
    {
        voice.report(
            "",
            allocation,
            allocation.has_asked || allocation.job_policy != Default::default(),
        );
        if let Some(error) = job.config_error.as_ref().filter(|_| allocation.has_asked) {
            voice.warn(&format!("the site's last good config was used: {error}"));
        }
    }
    if fails {
        voice.refuse("job", STRICT)
    } else {
        Ok(())
    }
}

fn check_step(
    voice: &Voice,
    id: StepId,
    typed: &Typed,
    mut allocation: NodeAllocation,
) -> Result<(), Refused> {
    if let Some(pool) = typed
        .pool
        .as_ref()
        .filter(|_| typed.pool != allocation.job.pool && voice.is_first_node)
    {
        voice.warn(&format!(
            "step {id} stays in its job's pool; give --gpu-power-pool={} to sbatch or salloc",
            quote(pool)
        ));
    }
    if !step::state().has_own_options {
        return Ok(());
    }
    let JobStep { gpus, notices, .. } = allocation
        .steps
        .iter()
        .find(|step| step.id == id)
        .cloned()
        .unwrap_or_else(|| {
            let why = step::state()
                .failure
                .clone()
                .unwrap_or_else(|| "gpupower-hook could not record them".to_owned());
            JobStep {
                notices: vec![format!("its options were not applied: {why}")],
                ..JobStep::default()
            }
        });
    allocation.gpus.retain(|gpu| gpus.contains(&gpu.uuid));
    allocation.notices = notices;
    voice.report(&format!("step {id}: "), &allocation, true);
    if typed.request.strict && !summary::warnings(&allocation).is_empty() {
        voice.refuse("step", STRICT)
    } else {
        Ok(())
    }
}
