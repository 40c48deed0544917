//! What a hook or a step wants done on its node. The agent does it, or without one, the hook itself.

use std::path::PathBuf;

use api::hook_time::Hook;
use libpower::allocation::{JobDevices, JobStep};
use libpower::clock::Uptime;
use libpower::dps::DpsOutcome;
use libpower::job::Job;
use libpower::request::Request;
use libpower::units::{JobId, SlurmIndex};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct HookTask {
    pub job: JobId,
    pub work: Work,
    pub began: Uptime,
    /// slurmd tells its hooks where slurm.conf is, and nobody tells the agent.
    pub slurm_conf: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Work {
    Prolog(Box<Prolog>),
    Epilog(Job, JobDevices),
    /// Before a job's first task: adopt the job with these options if its Prolog was lost, and read its GPUs again.
    Check(Request),
    StartStep(JobStep, Vec<SlurmIndex>),
    EndStep {
        keeper_pid: u32,
    },
    /// Before a job's closing line.
    ReadTotals,
    /// Before a step with `--gpu-freq`.
    YieldClocks,
}

/// All that Prolog knows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Prolog {
    pub job: Job,
    pub request: Request,
    /// One for each part of the request that had to be ignored.
    pub notices: Vec<String>,
    pub devices: JobDevices,
    pub dps: Option<DpsOutcome>,
    /// A script has run the hook, and may go on after it.
    pub is_wrapped: bool,
    /// The job has GPUs on other nodes too.
    #[serde(default)]
    pub has_other_nodes: bool,
}

impl HookTask {
    /// `None` for the tasks that the plugin starts.
    pub fn hook(&self) -> Option<Hook> {
        match self.work {
            Work::Prolog(_) => Some(Hook::Prolog),
            Work::Epilog(..) => Some(Hook::Epilog),
            _ => None,
        }
    }

    /// Whether the job's processes are about to run with what this applies, so that it waits for a raise.
    pub fn starts_something(&self) -> bool {
        !matches!(
            self.work,
            Work::Epilog(..) | Work::ReadTotals | Work::YieldClocks
        )
    }
}
