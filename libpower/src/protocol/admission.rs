//! What PrologSlurmctld asks, and the answer.

use serde::{Deserialize, Serialize};

use crate::dps::DpsStage;
use crate::job::{Job, JobName};
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::units::{Priority, SlurmIndex};

/// What PrologSlurmctld knows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct JobStart {
    pub job: Job,
    pub title: Option<String>,
    pub alias: Option<JobName>,
    pub request: Request,
    pub nodes: Vec<String>,
    pub gpus: Gpus,
    #[serde(default)]
    pub dps: DpsStage,
}

/// Slurm does not tell PrologSlurmctld a job's GPUs, and asking costs more than all the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Gpus {
    #[default]
    NotAsked,
    /// Slurm did not answer.
    Unknown,
    None,
    /// By node. Shards and MPS have no indices.
    At(Vec<(String, Vec<SlurmIndex>)>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", tag = "verdict")]
pub enum Admission {
    Admitted,
    /// The answer depends on the job's GPUs. Nothing was recorded.
    AskForGpus,
    /// The job may ask DPS for these settings, which follow its pool. Nothing was recorded.
    AskDps {
        bundle: String,
        priority: Priority,
        profiles: ProfileSet,
    },
    Refused {
        reason: String,
        /// Trying again would not help.
        for_good: bool,
    },
}
