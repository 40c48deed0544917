//! Makes a job's group: create, add, activate, read back, and roll back.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use libpower::dps::{DpsOutcome, DpsResult, DpsSettings};
use libpower::hostlist::fold;
use libpower::units::JobId;
use serde_json::Value;

use crate::reply::{self, DpsRefusal};
use crate::transport::{DpsCall, GroupStep};
use crate::{Dps, DpsError, DpsGroup, JobStatus, LockSubject};

/// Beyond `dps.timeout`. What a rollback leaves, EpilogSlurmctld deletes.
const ROLLBACK_LIMIT: Duration = Duration::from_secs(2);
/// Two jobs that start together on one node both find it free, and the loser tries again without it.
const MOST_RETRIES: usize = 2;
/// Keeps dpsctl's `--entities` under the kernel's limit on one argument.
const NODES_IN_A_CALL: usize = 1000;

/// The group that a job should have.
pub struct GroupPlan {
    pub job: JobId,
    pub nodes: Vec<String>,
    pub settings: DpsSettings,
    pub strict: bool,
}

/// The job's nodes that another group holds.
struct Overlap {
    group: String,
    /// The job of that group, if this cluster's hooks made it.
    job: Option<JobId>,
    nodes: Vec<String>,
}

/// Those of `nodes` that the group has.
fn nodes_in(group: &DpsGroup, nodes: &[String]) -> Vec<String> {
    let held: HashSet<&String> = group.nodes.iter().collect();
    Vec::from_iter(nodes.iter().filter(|node| held.contains(node)).cloned())
}

fn describe(shared: &[Overlap]) -> Option<String> {
    let (first, others) = shared.split_first()?;
    Some(format!(
        "it shares {} with group {}{}, and DPS groups hold whole nodes; --exclusive avoids that",
        fold(shared.iter().flat_map(|overlap| &overlap.nodes)),
        first.group,
        if others.is_empty() { "" } else { " and others" },
    ))
}

fn already_exists(error: &DpsError) -> bool {
    error.refusal().is_some_and(DpsRefusal::is_already_there)
}

/// One job's group, while it is being made.
struct Setup<'a> {
    dps: &'a mut Dps,
    plan: &'a GroupPlan,
    name: String,
    deadline: Instant,
    /// DPS's groups as last listed.
    groups: Vec<DpsGroup>,
    /// Whether DPS may have a group of this name.
    may_exist: bool,
    /// The plan's, until DPS lists others.
    settings: DpsSettings,
}

impl Dps {
    /// Leaves the job with an active group, or with none. Also gives whether other jobs' groups were seen.
    pub fn establish(&mut self, plan: &GroupPlan) -> (DpsOutcome, bool) {
        let name = self.controller.names.of(plan.job);
        let mut outcome = DpsOutcome::new(name.clone(), Some(plan.settings.clone()));
        let deadline = self.deadline();
        let subject = LockSubject::GroupOf(plan.job);
        let Some(_lock) = self.controller.folder.lock(subject, deadline) else {
            let outcome = outcome.short_of(DpsResult::Failed, DpsError::Busy(name));
            return (outcome, false);
        };
        let mut setup = Setup {
            dps: self,
            plan,
            name,
            deadline,
            groups: Vec::new(),
            may_exist: false,
            settings: plan.settings.clone(),
        };
        let shortfall = setup.run();
        let shortfall = shortfall.unwrap_or_else(|why| Some((DpsResult::Failed, why.to_string())));
        outcome.settings = Some(setup.settings.clone());
        let outcome = match shortfall {
            None => outcome,
            Some((DpsResult::Partial, reason)) => outcome.short_of(DpsResult::Partial, reason),
            Some((result, reason)) => outcome.short_of(result, reason + setup.roll_back()),
        };
        let names = &setup.dps.controller.names;
        let mut jobs = setup.groups.iter().filter_map(|group| names.job_of(group));
        (outcome, jobs.any(|job| job != plan.job))
    }
}

impl Setup<'_> {
    /// Gives how and why the job has less than its plan.
    fn run(&mut self) -> Result<Option<(DpsResult, String)>, DpsError> {
        self.refresh_groups()?;
        let mut refusals: Vec<DpsError> = Vec::new();
        loop {
            let shared = self.free_nodes(!refusals.is_empty());
            let taken: HashSet<&String> = shared.iter().flat_map(|other| &other.nodes).collect();
            let mut free = self.plan.nodes.clone();
            free.retain(|node| !taken.contains(node));
            let sharing = describe(&shared);
            if let Some(reason) = &sharing
                && (free.is_empty() || self.plan.strict)
            {
                let said = refusals.last().map(|error| format!(" ({error})"));
                let reason = format!("{reason}{}", said.unwrap_or_default());
                return Ok(Some((DpsResult::Shared, reason)));
            }
            match self.build(&free) {
                Ok(profiles) => {
                    let reasons = [sharing, profiles, self.read_back()];
                    let reasons = Vec::from_iter(reasons.into_iter().flatten());
                    if reasons.is_empty() {
                        return Ok(None);
                    }
                    if self.plan.strict {
                        return Err(DpsError::Nodes(reasons.join("; ")));
                    }
                    return Ok(Some((DpsResult::Partial, reasons.join("; "))));
                }
                Err(error) => {
                    let is_contested =
                        error.refusal().is_some() && !self.overlaps(&free).is_empty();
                    if !is_contested || refusals.len() == MOST_RETRIES {
                        return Err(error);
                    }
                    refusals.push(error);
                }
            }
        }
    }

    /// Lists DPS's groups. The job does not need the list, so only an error that would stop every
    /// other call too is passed on.
    fn refresh_groups(&mut self) -> Result<(), DpsError> {
        let share = self.deadline.saturating_duration_since(Instant::now()) / 2;
        match self.dps.list(Instant::now() + share) {
            Ok(groups) => self.groups = groups,
            Err(error @ (DpsError::Login(_) | DpsError::Spawn { .. })) => return Err(error),
            Err(_) => self.groups.clear(),
        }
        self.may_exist |= self.own().is_some();
        Ok(())
    }

    fn own(&self) -> Option<&DpsGroup> {
        self.groups.iter().find(|group| group.name == self.name)
    }

    fn overlaps(&self, nodes: &[String]) -> Vec<Overlap> {
        let others = self.groups.iter().filter(|group| group.name != self.name);
        let held = others.map(|group| (group, nodes_in(group, nodes)));
        let held = held.filter(|(_, nodes)| !nodes.is_empty());
        Vec::from_iter(held.map(|(group, nodes)| Overlap {
            group: group.name.clone(),
            job: self.dps.controller.names.job_of(group),
            nodes,
        }))
    }

    /// Takes a step on this job's group.
    fn take_step(&mut self, step: GroupStep) -> Result<Value, DpsError> {
        let call = DpsCall::OnGroup(&self.name, step);
        self.dps.call(&call, self.deadline)
    }

    /// Frees the nodes that earlier jobs' groups still hold, and gives those that are really shared.
    /// Whether a group that is not ours is in the way is for DPS to say, so it counts only `after_refusal`.
    fn free_nodes(&mut self, after_refusal: bool) -> Vec<Overlap> {
        let mut shared = self.overlaps(&self.plan.nodes);
        shared.retain_mut(|overlap| {
            let taken = overlap.job.map(|job| self.take_from(job, overlap));
            match taken {
                Some(Ok(())) => !overlap.nodes.is_empty(),
                Some(Err(_)) | None => after_refusal,
            }
        });
        shared
    }

    /// Leaves in `overlap` the nodes on which `job` still runs. Slurm hands out an ending job's nodes
    /// before its EpilogSlurmctld is done, and a job that shrinks has none.
    fn take_from(&mut self, job: JobId, overlap: &mut Overlap) -> Result<(), DpsError> {
        let status = JobStatus::ask(&self.dps.slurm, job)?;
        let Some(status) = status.filter(|status| status.is_running) else {
            if self.dps.release_if_ended(job, self.deadline)? {
                overlap.nodes.clear();
            }
            return Ok(());
        };
        let nodes = overlap.nodes.iter().cloned();
        let (kept, left): (Vec<_>, Vec<_>) = nodes.partition(|node| status.nodes.contains(node));
        for nodes in left.chunks(NODES_IN_A_CALL) {
            let remove = DpsCall::OnGroup(&overlap.group, GroupStep::Remove { nodes });
            self.dps.call(&remove, self.deadline)?;
        }
        overlap.nodes = kept;
        Ok(())
    }

    /// Gives why the group lacks its profiles, if it does. After a refusal, `groups` is fresh.
    fn build(&mut self, nodes: &[String]) -> Result<Option<String>, DpsError> {
        let strict = self.plan.strict;
        let present: HashSet<String> = self.create(nodes)?.into_iter().collect();
        let mut missing = nodes.to_vec();
        missing.retain(|node| !present.contains(node));
        for nodes in missing.chunks(NODES_IN_A_CALL) {
            if let Err(error) = self.take_step(GroupStep::Add { nodes, strict }) {
                self.tolerate_repeat(error, nodes, |refusal, _| refusal.is_already_done())?;
            }
        }
        let reply = match self.take_step(GroupStep::Activate { strict }) {
            Ok(reply) => reply,
            Err(error) => {
                // DPS gives FailedPrecondition for other causes too.
                self.tolerate_repeat(error, nodes, |refusal, is_active| {
                    refusal.is_already_active() || (refusal.is_failed_precondition() && is_active)
                })?;
                return Ok(None);
            }
        };
        let shortfall = reply::shortfall(&reply, nodes);
        match shortfall.policy {
            Some(reason) => Err(DpsError::Nodes(reason)),
            None => Ok(shortfall.profiles),
        }
    }

    /// Gives how the group differs from its plan. A gateway may drop fields that it does not know, and
    /// the group would then have the default bundle and the top priority.
    fn read_back(&mut self) -> Option<String> {
        const UNCONFIRMED: &str = "its bundle and priority could not be read back";
        let listed = match self.dps.find(&self.name, self.deadline) {
            Ok(Some(group)) => group.settings,
            Ok(None) => return Some(format!("{UNCONFIRMED}: DPS does not list the group")),
            Err(error) => return Some(format!("{UNCONFIRMED}: {error}")),
        };
        let mut differences = Vec::new();
        let asked = &self.plan.settings;
        if !listed.bundle.eq_ignore_ascii_case(&asked.bundle) {
            differences.push(match &*listed.bundle {
                "" => format!("no bundle instead of {}", asked.bundle),
                bundle => format!("the bundle {bundle} instead of {}", asked.bundle),
            });
            self.settings.bundle = listed.bundle;
        }
        if listed.priority != asked.priority {
            differences.push(format!(
                "priority {} instead of {}",
                listed.priority, asked.priority
            ));
            self.settings.priority = listed.priority;
        }
        if differences.is_empty() {
            return None;
        }
        Some(format!("DPS gave it {}", differences.join(", and ")))
    }

    /// Ignores a refusal that only says that this group has done the step before.
    fn tolerate_repeat(
        &mut self,
        error: DpsError,
        nodes: &[String],
        is_repeat: impl Fn(&DpsRefusal, bool) -> bool,
    ) -> Result<(), DpsError> {
        let Some(refusal) = error.refusal() else {
            return Err(error);
        };
        self.refresh_groups()?;
        let own = self.own();
        let is_active = own.is_some_and(|own| own.is_active);
        let is_uncontested = is_active || self.overlaps(nodes).is_empty();
        if is_repeat(refusal, is_active) && is_uncontested {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// Gives the nodes that the group has already. A repeated hook's group is taken over, and an earlier run's replaced.
    fn create(&mut self, nodes: &[String]) -> Result<Vec<String>, DpsError> {
        if let Some(own) = self.own()
            && own.settings == self.plan.settings
            && nodes_in(own, nodes).len() == own.nodes.len()
        {
            return Ok(own.nodes.clone());
        }
        let create = GroupStep::Create(self.plan.job, &self.plan.settings);
        self.may_exist = true;
        let mut result = self.take_step(create);
        if result.as_ref().is_err_and(already_exists) {
            self.dps.delete(&self.name, self.deadline)?;
            result = self.take_step(create);
        }
        match result {
            Err(error) if !already_exists(&error) => Err(error),
            _ => Ok(Vec::new()),
        }
    }

    /// Gives what to add to the reason.
    fn roll_back(&mut self) -> &'static str {
        if !self.may_exist {
            return "";
        }
        match self.dps.delete(&self.name, Instant::now() + ROLLBACK_LIMIT) {
            Ok(()) | Err(DpsError::Unreachable { .. }) => "",
            Err(_) => "; the group could not be rolled back, and is deleted when the job ends",
        }
    }
}
