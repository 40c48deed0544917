//! The calls that only the web page needs.

use std::collections::BTreeSet;

use libpower::job::JobName;
use libpower::profile::ProfileId;
use libpower::protocol::groups::AssignmentRequest;
use libpower::protocol::operation::Loss;
use libpower::protocol::settings::{PresentSetting, SettingsChange};
use libpower::protocol::status::Branch;
use libpower::report::{RunReport, RunState};
use libpower::units::{JobId, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct LoginLink {
    /// What follows the server's URL.
    pub path: String,
    pub user: String,
    pub valid_s: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Viewer {
    pub user: String,
    pub is_admin: bool,
    /// False for a session that has crossed a network without TLS.
    pub may_change: bool,
    pub profiles: Vec<ProfileName>,
}

#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ProfileName {
    pub id: ProfileId,
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PowerHistory {
    pub from_ms: Timestamp,
    pub until_ms: Timestamp,
    pub points: Vec<PowerPoint>,
    /// The newest sample by itself.
    pub latest: Option<PowerPoint>,
}

/// The means of some samples.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PowerPoint {
    pub from_ms: Timestamp,
    pub until_ms: Timestamp,
    /// The lowest of them, so that a short cut shows.
    pub limit_w: Option<f64>,
    pub charge_w: Option<f64>,
    pub draw_w: Option<f64>,
    pub peak_draw_w: Option<f64>,
    /// The share of the cluster's GPUs that were assigned, from 0 to 1.
    pub assigned: Option<f64>,
    /// The mean of NVML's utilization over the GPUs that report one, from 0 to 1.
    pub utilization: Option<f64>,
}

/// The mean draw of all of a job's GPUs together.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct DrawPoint {
    pub from_ms: Timestamp,
    pub until_ms: Timestamp,
    pub draw_w: f64,
}

#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct JobPage {
    pub jobs: Vec<JobRow>,
    pub has_more: bool,
    /// Words are looked for in this many of the newest runs.
    pub searched_runs: i64,
}

#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct JobRow {
    /// Without its GPUs, which are only counted.
    pub job: RunReport,
    pub gpus: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GresCheck {
    pub checked_ms: Timestamp,
    pub findings: Vec<GresFinding>,
    /// What could not be looked at.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GresFinding {
    pub severity: String,
    pub kind: String,
    pub nodes: String,
    pub file: Option<String>,
    pub line: Option<usize>,
    pub text: Option<String>,
    pub message: String,
    pub fix: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Job(JobName),
    Nodes(Vec<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Planned {
    Set {
        subject: Subject,
        change: Option<SettingsChange>,
    },
    Assign(AssignmentRequest),
    SteeringOff,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Preview {
    pub losses: Vec<Loss>,
    /// What the GPUs will not take as it is given.
    pub doubts: Vec<String>,
}

calls! {
    /// Makes a link that logs the caller in to the web page, once. A session cannot ask for one.
    Anyone "/v1/web/link" MakeLink {} -> LoginLink;
    /// Who the caller is, and the names of the profiles.
    Anyone "/v1/web/viewer" ShowViewer {} -> Viewer;
    /// The power of one of the outermost domains, or else of all GPUs, over the last `span_s` seconds.
    Anyone "/v1/web/power" ShowPower { domain: Option<String>, span_s: u64 } -> PowerHistory;
    /// The topology's domains, with their loads and without each node's.
    Anyone "/v1/web/domains" ListBranches {} -> Vec<Branch>;
    /// The newest runs whose id, name, user, account, pool or profiles match each word. Users see only their own.
    Anyone "/v1/web/jobs" SearchJobs { text: String, state: Option<RunState>, offset: u32, limit: u32 } -> JobPage;
    /// A job's sampled draw. Users see only their own jobs'.
    Anyone "/v1/web/job-draw" ShowJobDraw { job_id: JobId, since_ms: Timestamp } -> Vec<DrawPoint>;
    /// The setting in force of a job, or each one that some of these nodes have. Users see only their own jobs'.
    Anyone "/v1/web/settings" ShowSettings { subject: Subject } -> Vec<PresentSetting>;
    /// What a change would do. It takes the rights that the change itself takes, and changes nothing.
    Anyone "/v1/web/preview" PreviewChange { planned: Planned } -> Preview;
    /// The findings of `gpupower gres check` on the server's machine. A recent result serves, unless `again` is set.
    Admin "/v1/web/gres" CheckGres { again: bool } -> GresCheck;
    /// Slurm's accounts, and any others that a pool is bound to.
    Admin "/v1/web/accounts" ListAccounts {} -> BTreeSet<String>;
}
