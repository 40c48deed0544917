//! The server's state machine: which groups exist, what each GPU is charged, and what it is granted.
//!
//! The [`Ledger`] takes commands and returns [`Effects`]. It reads no file, clock or socket. Its caller
//! stores the effects, and only then hands out a desired state, so a raise is stored before it is sent.
//!
//! | Part | Owns |
//! |---|---|
//! | `site` | The topology, its cuts, the cluster's mode and the pools |
//! | `nodes` | What each node has reported, and what admins have set for it |
//! | `jobs` | The runs, their allocations and their reserved GPUs |
//! | `groups` | The admins' resource groups |
//! | `maintenance` | The nodes that engineers have |
//! | `meters` | The meters' latest readings |
//! | `plan` | What each GPU demands, and its planned limit from the fit and from steering |
//! | `gate` | Every charge, grant and generation |
//! | `operations`, `partitioning` | Admins' changes that are still in progress |
//!
//! The first five together are the `Cluster`. Only a part changes its own fields, and it notes each `Change`
//! that it makes. `propagate` says what a change means for the other parts. [`views`] only read.

#![forbid(unsafe_code)]

/// Returns a [`Refusal`] with this message from the calling function.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Refusal(format!($($message)*)))
    };
}

mod admission;
mod change;
mod clock;
mod cluster;
mod commands;
mod effects;
mod gate;
mod gpu_ref;
mod groups;
mod handover;
mod history;
mod jobs;
mod loads;
mod maintenance;
mod meters;
mod node_index;
mod nodes;
mod observations;
mod occupancy;
mod operations;
mod partitioning;
mod plan;
mod propagate;
mod reason;
mod reports;
mod rows;
mod savings;
mod shared;
mod site;
#[cfg(test)]
mod testing;
pub mod views;

use libpower::allocation::NodeAllocation;
use libpower::clock::NodeTime;
use libpower::gpu::mig::ChangeId;
use libpower::hostlist::fold;
use libpower::job::SlurmJob;
use libpower::policy::Policy;
use libpower::protocol::admission::{Admission, JobStart};
use libpower::protocol::groups::{Assigned, AssignmentRequest};
use libpower::protocol::mig::MigRequest;
use libpower::protocol::operation::Operation;
use libpower::protocol::sync::NodeReport;
use libpower::run::GroupId;
use libpower::topology::{SlurmNodes, Topology};
use libpower::units::Timestamp;

use cluster::Cluster;
use effects::Unsaved;
use gate::Gate;
use meters::Meters;
use operations::Operations;
use partitioning::Partitioning;
use plan::Plan;
use propagate::propagate;
use savings::Savings;

pub use cluster::Timing;
pub use commands::AdminCommand;
pub use commands::topology::{ConfiguredTopology, Reload};
pub use effects::Effects;
pub use history::{HistoryEntry, HistoryLookup};
pub use meters::MeterAnswer;
pub use observations::{Observation, ReconcileSnapshot};
pub use rows::{GrantRow, GroupRow, NodeRow, SiteRow, Stored};

/// The name under which the ledger logs what it does by itself.
const SERVER_NAME: &str = "gpupowerd";

/// Why the ledger did nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

impl Refusal {
    fn of(error: impl std::error::Error) -> Refusal {
        Refusal(error.to_string())
    }
}

pub type Result<T, E = Refusal> = std::result::Result<T, E>;

/// Who acts, and when.
#[derive(Clone, Copy, Debug)]
pub struct Actor<'a> {
    pub name: &'a str,
    pub now: Timestamp,
}

#[derive(Debug)]
pub struct Ledger {
    cluster: Cluster,
    plan: Plan,
    gate: Gate,
    meters: Meters,
    operations: Operations,
    partitioning: Partitioning,
    savings: Savings,
    unsaved: Unsaved,
    /// Jobs and admins' groups are numbered together.
    last_group_id: GroupId,
    /// Why the server's config file cannot be read any more.
    config_error: Option<String>,
}

impl Ledger {
    pub fn new(stored: Stored, policy: Policy, timing: Timing, now: Timestamp) -> Ledger {
        let is_restored = stored.is_restored;
        let mut ledger = rows::load(stored, policy, timing, now);
        propagate(&mut ledger, now);
        ledger.cluster.rank_jobs_again(&Default::default());
        if is_restored {
            reports::distrust_unheard_nodes(&mut ledger, now);
        }
        operations::resume(&mut ledger, now);
        // Only the gate can tell which nodes lie beneath an excess, and no answer may go out without that.
        ledger.unsaved.require_fit(now);
        propagate(&mut ledger, now);
        ledger
    }

    /// Takes a node's report. `look_up` is asked about each allocation that the ledger does not have open.
    pub fn take_report<E>(
        &mut self,
        report: NodeReport,
        now: Timestamp,
        look_up: impl FnMut(&NodeAllocation) -> Result<HistoryLookup, E>,
    ) -> Result<(), E> {
        let result = reports::take(self, report, now, look_up);
        propagate(self, now);
        result
    }

    /// Decides whether a job may start, for PrologSlurmctld.
    pub fn admit(&mut self, start: JobStart, now: Timestamp) -> Admission {
        let admission = admission::admit(self, start, now);
        propagate(self, now);
        admission
    }

    /// Takes a fact from Slurm or from the server, which needs no answer.
    pub fn observe(&mut self, observation: Observation, now: Timestamp) {
        observations::take(self, observation, now);
        propagate(self, now);
    }

    /// Makes an admin's change, or only tries it. A refusal or a dry run changes nothing.
    pub fn apply(&mut self, command: AdminCommand, actor: Actor) -> Result<Operation> {
        commands::apply(self, command, actor)
    }

    /// Gives a group one GPU or partition. `down_in_slurm` is Slurm's reason, if it shows the node down.
    pub fn assign(
        &mut self,
        request: &AssignmentRequest,
        down_in_slurm: Option<String>,
        actor: Actor,
    ) -> Result<Assigned> {
        commands::assignments::assign(self, request, down_in_slurm, actor)
    }

    pub fn unassign(&mut self, request: &AssignmentRequest, actor: Actor) -> Result<Assigned> {
        commands::assignments::unassign(self, request, actor)
    }

    /// Starts a change of MIG partitions. `jobs` are those with GPUs that Slurm shows on its nodes.
    pub fn start_partitioning(
        &mut self,
        request: &MigRequest,
        jobs: &[SlurmJob],
        actor: Actor,
    ) -> Result<ChangeId> {
        let id = commands::mig::start(self, request, jobs, actor)?;
        propagate(self, actor.now);
        Ok(id)
    }

    /// Takes the topology that the config names, unless that would lift a limit by accident.
    pub fn load_topology(
        &mut self,
        configured: ConfiguredTopology,
        reload: Reload,
        actor: Actor,
    ) -> Result<()> {
        let result = commands::topology::load(self, configured, reload, actor);
        propagate(self, actor.now);
        result
    }

    /// Takes a topology without those checks.
    pub fn set_topology(&mut self, topology: Topology, actor: Actor) {
        commands::topology::set(self, topology, actor);
        propagate(self, actor.now);
    }

    pub fn set_slurm_nodes(&mut self, nodes: SlurmNodes, now: Timestamp) {
        self.cluster.site.set_slurm_nodes(nodes);
        self.cluster.site.follow_nodes(&self.cluster.nodes, now);
        propagate(self, now);
    }

    /// Takes a reading of the server's clocks, so that a step of the wall clock ends nothing early or late.
    /// Call it after [`Ledger::new`], and before any `now` that may lie beyond a step.
    pub fn follow_clock(&mut self, time: &NodeTime) {
        clock::follow(self, time);
        propagate(self, time.wall);
    }

    /// Lets time pass: deadlines, silences and scheduled cuts. Call it a few times a second.
    pub fn tick(&mut self, now: Timestamp) {
        self.unsaved.take_up_deferred_nodes();
        for message in self.cluster.site.follow_schedule(now) {
            self.log(now, message);
        }
        self.cluster.jobs.forget_empty_runs(now);
        handover::end_expired(self, now);
        self.cluster.nodes.notice_silence(now);
        self.plan.tick(&self.cluster, now);
        self.savings.tick(&self.cluster, now);
        self.partitioning.tick(&self.cluster.nodes, now);
        let overdue = self.gate.tick(&self.cluster.nodes, now);
        if !overdue.is_empty() {
            let nodes = fold(overdue);
            let message =
                format!("GPUs on {nodes} missed their deadline to lower, and count as fixed load");
            self.log(now, message);
        }
        propagate(self, now);
    }

    /// Works out every GPU's planned limit, and grants nothing. This is the first half of [`Ledger::settle`].
    pub fn replan(&mut self, now: Timestamp) {
        self.refit(now);
        self.plan.share_unused_watts(&self.cluster, &self.gate, now);
        propagate(self, now);
    }

    /// Fits and grants, if anything that matters to them has changed.
    pub fn settle(&mut self, now: Timestamp) -> Effects {
        loop {
            if self.plan.is_stale() {
                handover::follow_limits(self, now);
                propagate(self, now);
            }
            self.replan(now);
            self.gate.issue_grants(&self.cluster, &self.plan, now);
            handover::hand_over(self, now);
            operations::finish(self, now);
            propagate(self, now);
            if !self.plan.is_stale() {
                return effects::take(self);
            }
        }
    }

    /// The effects so far, with a new fit only if an answer cannot do without. A large site may call
    /// this in place of `settle` for a while.
    pub fn take_effects(&mut self) -> Effects {
        match self.unsaved.fit_required_at() {
            Some(now) => self.settle(now),
            None => effects::take(self),
        }
    }

    /// A copy for [`views`] to read on another thread. It shares all that neither has changed since.
    pub fn snapshot(&self) -> Ledger {
        Ledger {
            cluster: self.cluster.clone(),
            plan: self.plan.snapshot(),
            gate: self.gate.clone(),
            meters: self.meters.clone(),
            operations: self.operations.clone(),
            partitioning: self.partitioning.clone(),
            savings: Savings::default(),
            unsaved: self.unsaved.snapshot(),
            last_group_id: self.last_group_id,
            config_error: self.config_error.clone(),
        }
    }

    /// The history's part of the effects, for a caller whose next look-up must find it.
    pub fn take_history(&mut self) -> Vec<HistoryEntry> {
        let mut history = self.cluster.jobs.take_history();
        history.extend(self.unsaved.take_events());
        history
    }

    fn refit(&mut self, now: Timestamp) {
        while self.plan.is_stale() {
            let served = self.plan.refit(&self.cluster, &self.gate);
            for id in served.have_floors {
                self.cluster.jobs.mark_admitted(id);
                self.cluster.groups.mark_admitted(id);
            }
            for id in served.stop_yielding {
                self.cluster.groups.stop_yielding(id, &self.cluster.nodes);
            }
            propagate(self, now);
        }
    }

    fn new_group_id(&mut self) -> GroupId {
        self.last_group_id.0 += 1;
        self.last_group_id
    }

    /// Logs what the ledger did by itself.
    fn log(&mut self, now: Timestamp, what: String) {
        self.unsaved.add_event(now, SERVER_NAME, what);
    }

    /// Logs an admin's change, and has it fitted and flushed to the disk before it is acknowledged.
    fn log_admin_change(&mut self, actor: Actor, what: String) {
        self.unsaved.add_event(actor.now, actor.name, what);
        self.unsaved.require_fsync();
        self.unsaved.require_fit(actor.now);
    }
}
