//! Every call is a POST of one JSON object to its own path, and has one type of reply.

use libpower::job::{Job, JobName};
use libpower::pool::PoolChange;
use libpower::protocol::admission::{Admission, JobStart};
use libpower::protocol::config::{ConfigReload, ConfigView};
use libpower::protocol::gpus::{GpuView, NodeView};
use libpower::protocol::groups::{GpuPolicy, GroupChange, GroupView, Terms};
use libpower::protocol::operation::{Event, Operation, OperationId};
use libpower::protocol::settings::{BudgetView, Cut, CutId, CutView, PoolView, SettingsChange};
use libpower::protocol::status::{StatusView, TopologyView};
use libpower::protocol::sync::{DesiredState, Mode, NodeReport};
use libpower::report::{Closing, ComparisonReport, RunReport};
use libpower::run::GroupId;
use libpower::units::{StepId, Timestamp, Watts};
use libpower::usage::{Interval, PilotReport, RunFilter, UsageQuery, UsageReport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Any user that MUNGE, a token or a web session vouches for.
    Anyone,
    Admin,
    /// An admin's hook or agent, and never a browser.
    Daemon,
}

/// A request's body, with its path, who may send it, and the type of its reply.
pub trait Call: Serialize + DeserializeOwned + Send + 'static {
    const PATH: &'static str;
    const ACCESS: Access;
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

/// Goes through the types of all calls, to describe them.
#[cfg(feature = "schema")]
pub trait Visitor {
    fn call<C: Call<Reply: schemars::JsonSchema> + schemars::JsonSchema>(&mut self);
}

#[cfg(feature = "schema")]
pub fn visit_all(visitor: &mut impl Visitor) {
    visit(visitor);
    inventory::visit(visitor);
    web::visit(visitor);
}

/// The body of every reply whose status is not 200.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ErrorReply {
    pub error: String,
}

/// A part of a backup.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct BackupPiece {
    pub base64: String,
    pub is_last: bool,
}

macro_rules! calls {
    ($($(#[doc = $doc:literal])* $access:ident $path:literal $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? } -> $reply:ty;)*) => {
        $(
            $(#[doc = $doc])*
            #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
            #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
            pub struct $name {
                $($(#[$field_meta])* pub $field: $type),*
            }

            impl $crate::calls::Call for $name {
                const PATH: &'static str = $path;
                const ACCESS: $crate::calls::Access = $crate::calls::Access::$access;
                type Reply = $reply;
            }
        )*

        #[cfg(feature = "schema")]
        pub(crate) fn visit(visitor: &mut impl $crate::calls::Visitor) {
            $(visitor.call::<$name>();)*
        }
    };
}

pub mod inventory;
pub mod web;

calls! {
    /// A hook's report, answered with its node's desired state. An agent keeps a connection of its own instead.
    Daemon "/v1/nodes/sync" SyncNode {
        report: NodeReport,
        /// How long the server may delay the answer while it has nothing newer than the report's generation.
        wait_ms: u64,
    } -> DesiredState;
    Daemon "/v1/jobs/start" StartJob { start: JobStart } -> Admission;
    Daemon "/v1/jobs/end" EndJob { job: Job, #[serde(default)] has_failed: bool } -> ();

    /// A job's latest run. Users see only their own.
    Anyone "/v1/jobs/show" ShowJob {
        job: JobName,
        /// Another of its runs, by its `run_id`.
        run_id: Option<GroupId>,
        /// Each GPU's timeline has only its latest period, which is far cheaper for a long job.
        #[serde(default)]
        only_latest_period: bool,
    } -> Option<RunReport>;
    /// All runs of a job, newest first. The id of an array or a heterogeneous job gives those of all its parts.
    Anyone "/v1/jobs/runs" ListRuns {
        job: JobName,
        /// Gives this step's figures alone, for the runs that had it.
        step: Option<StepId>,
        #[serde(default)]
        only_latest_period: bool,
    } -> Vec<RunReport>;
    /// The line that ends a job's output, if one is due. The job's GPUs are read first.
    Anyone "/v1/jobs/close" CloseJob { closing: Closing } -> Option<String>;
    /// In the filter's order. A reply that would have more than 100,000 is refused, so ask in pages.
    Anyone "/v1/jobs/list" ListJobs {
        filter: RunFilter,
        limit: u32,
        /// How many of the first to leave out.
        #[serde(default)]
        offset: u32,
    } -> Vec<RunReport>;
    /// Users see only their own jobs.
    Anyone "/v1/report" ShowUsage { #[serde(flatten)] query: UsageQuery } -> UsageReport;
    /// What was measured in observe mode, and what the budget would have done. Users see only their own jobs.
    Anyone "/v1/report/pilot" ShowPilot { window: Interval } -> PilotReport;
    /// Compares runs of the same name with and without a setting. Users see only their own.
    Anyone "/v1/report/compare" CompareRuns { filter: RunFilter } -> ComparisonReport;
    /// Starts a copy of the database, and gives its id.
    Admin "/v1/backup/start" StartBackup {} -> u64;
    /// Gives nothing while the copy is still being made.
    Admin "/v1/backup/read" ReadBackup { id: u64, offset: u64 } -> Option<BackupPiece>;
    Anyone "/v1/gpus" ListGpus { nodes: Option<Vec<String>> } -> Vec<GpuView>;
    Anyone "/v1/nodes" ListNodes { nodes: Option<Vec<String>> } -> Vec<NodeView>;
    Anyone "/v1/groups/list" ListGroups { only_active: bool } -> Vec<GroupView>;
    Anyone "/v1/groups/status" GroupStatus { group: String, operation_type: Option<String> } -> Operation;
    /// Answers once the operation is complete, or after `wait_ms`.
    Anyone "/v1/operations/show" ShowOperation { id: OperationId, wait_ms: u64 } -> Operation;
    Anyone "/v1/pools/list" ListPools { only: Option<String> } -> Vec<PoolView>;
    /// For the job's owner or an admin. Without a change, the job gets its own options back.
    Anyone "/v1/jobs/set" SetJob { job: JobName, change: Option<SettingsChange> } -> Operation;
    Anyone "/v1/status" ShowStatus {} -> StatusView;
    /// The bundles in force, and the machines whose files differ from what is in force.
    Anyone "/v1/config/show" ShowConfig {} -> ConfigView;
    Anyone "/v1/topology/show" ShowTopology {} -> TopologyView;
    /// Gives nothing where there is no budget, or a topology file gives it.
    Anyone "/v1/budget/show" ShowBudget {} -> Option<BudgetView>;
    /// The cuts of one domain or of all, those in force first.
    Anyone "/v1/domains/list" ListCuts { domain: Option<String> } -> Vec<CutView>;
    /// The last `limit` events, oldest first. A reply that would have more than 100,000 is refused, so ask in pages.
    Anyone "/v1/events" ListEvents { since_ms: Option<Timestamp>, before_id: Option<u64>, limit: u32 } -> Vec<Event>;

    Admin "/v1/groups/change" ChangeGroup { group: String, change: GroupChange, terms: Terms } -> Operation;
    Admin "/v1/gpu-policy" SetGpuPolicy { policies: Vec<GpuPolicy>, dry_run: bool } -> Operation;
    /// Reads the server's own `server.topology` again.
    Admin "/v1/topology/reload" ReloadTopology {
        /// Take a topology that drops a node which has reported, or the domain of a cut.
        #[serde(default)]
        force: bool,
    } -> TopologyView;
    /// Ends the topology's budget and its cuts. `server.topology` must be unset first.
    Admin "/v1/topology/remove" RemoveTopology {} -> Operation;
    /// Puts every GPU node under the domain `cluster`. Without a base load, that domain's meter gives it.
    Admin "/v1/budget/set" SetBudget { limit_w: Watts, base_load_w: Option<Watts>, dry_run: bool } -> Operation;
    /// Ends that budget and its cuts.
    Admin "/v1/budget/unset" UnsetBudget {} -> Operation;
    /// Without a length, it lasts until it is ended.
    Admin "/v1/maintenance/start" StartMaintenance { nodes: Vec<String>, length_ms: Option<u64>, dry_run: bool } -> Operation;
    Admin "/v1/maintenance/end" EndMaintenance { nodes: Vec<String> } -> Operation;
    Admin "/v1/domains/set" CutDomain { cut: Cut, dry_run: bool } -> Operation;
    /// Without `cut`, it drops all of the domain's cuts.
    Admin "/v1/domains/reset" ResetDomain { domain: String, cut: Option<CutId>, dry_run: bool } -> Operation;
    /// Without nodes, for the whole cluster.
    Admin "/v1/mode" SetMode { mode: Mode, nodes: Option<Vec<String>> } -> Operation;
    /// Reads the server's own gpupower.toml again.
    Admin "/v1/config/reload" ReloadConfig {} -> ConfigReload;
    Admin "/v1/steering" SetSteering { on: bool } -> Operation;
    Admin "/v1/pools/change" ChangePools { change: PoolChange } -> Operation;
    /// A node may be followed by some of its GPUs, as in `n2:0-1`. Without a change, the standing setting is dropped.
    Admin "/v1/nodes/set" SetNodes { nodes: Vec<String>, change: Option<SettingsChange> } -> Operation;
    Admin "/v1/nodes/forget" ForgetNodes { nodes: Vec<String> } -> Operation;
}
