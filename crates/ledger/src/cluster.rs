//! All that the ledger has been told. The plan and the gate read it, and change none of it.

use std::collections::BTreeMap;
use std::time::Duration;

use libpower::effective::EffectiveRequest;
use libpower::gpu::Bounds;
use libpower::hostlist::fold;
use libpower::job::Job;
use libpower::policy::{Bundle, Policy, PowerRange};
use libpower::pool::PoolId;
use libpower::protocol::operation::Loss;
use libpower::protocol::sync::Mode;
use libpower::rules::JobPolicy;
use libpower::run::{GroupId, Run};
use libpower::text::quote;
use libpower::units::{JobId, Timestamp, Watts};

use crate::groups::{AdminGroup, Groups};
use crate::jobs::Jobs;
use crate::maintenance::Maintenance;
use crate::node_index::NodeIndex;
use crate::nodes::{GpuEntry, NodeEntry, Nodes};
use crate::site::Site;
use crate::{Refusal, Result};

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub lower_deadline: Duration,
    pub silent_after: Duration,
    /// Absent where the config turns steering off.
    pub steering_step: Option<Duration>,
}

impl Timing {
    /// How long before a cut its lowering begins. A slow node has one deadline, the others that make up for it
    /// have the next, and the third is spare.
    pub fn cut_lead(&self) -> Duration {
        self.lower_deadline.saturating_mul(3)
    }
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub policy: Policy,
    pub timing: Timing,
    pub site: Site,
    pub nodes: Nodes,
    pub jobs: Jobs,
    pub groups: Groups,
    pub maintenance: Maintenance,
}

impl Cluster {
    /// Ends a job's runs up to this restart count. It releases no GPU that a Prolog has taken, since the
    /// job may still be computing.
    pub fn end_job(&mut self, job: JobId, restart_count: u32, now: Timestamp) {
        let runs = self.jobs.runs_of(job).map(|live| &live.run);
        let ended = runs.filter(|run| run.job.restart_count <= restart_count);
        for id in Vec::from_iter(ended.map(|run| run.id)) {
            self.jobs.end_run(id, self.site.pools(), now);
        }
    }

    pub fn put_group(&mut self, group: AdminGroup) {
        self.groups.put(group, &self.nodes);
    }

    /// Stops charging a node, and ends what it had.
    pub fn mark_absent(&mut self, node: NodeIndex, now: Timestamp) {
        self.nodes.mark_absent(node);
        self.jobs.abandon_node(node, now);
    }

    /// A node that an engineer has is paused.
    pub fn mode_of(&self, node: &NodeEntry) -> Mode {
        if self.maintenance.is_handed_over(node.index) {
            return Mode::Pause;
        }
        self.chosen_mode_of(node)
    }

    pub fn chosen_mode_of(&self, node: &NodeEntry) -> Mode {
        node.mode.unwrap_or(self.site.settings().mode)
    }

    pub fn agent_is_alive(&self, node: &NodeEntry, now: Timestamp) -> bool {
        node.agent_heard
            .is_some_and(|heard| now.since(heard) < self.timing.silent_after)
    }

    /// Absent while steering is off.
    pub fn steering_step(&self) -> Option<Duration> {
        if self.site.settings().steering_is_off {
            None
        } else {
            self.timing.steering_step
        }
    }

    /// Absent for a GPU whose limit cannot be set.
    pub fn bounds_of(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<Bounds> {
        self.bounds_for(node, gpu, EffectiveRequest::NONE)
    }

    /// The same under a job, which may have asked its way out of the node's standing profile.
    pub fn bounds_for(
        &self,
        node: &NodeEntry,
        gpu: &GpuEntry,
        job: EffectiveRequest,
    ) -> Option<Bounds> {
        let preset = job.within(node.preset_of(gpu.info.index));
        let site_limit = gpu.state.site_limit();
        let mut bounds = self.policy.bounds(&gpu.info, site_limit, preset)?;
        if let Some(lowered) = gpu.state.lowered_to
            && lowered < bounds.ceiling
        {
            bounds.ceiling = bounds.range.clamp(lowered);
            bounds.by_preset = false;
        }
        Some(bounds)
    }

    pub fn idle_limit(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<Watts> {
        Some(self.policy.idle_limit(self.bounds_of(node, gpu)?))
    }

    /// The name of a job's group or of an admin's.
    pub fn group_name(&self, id: GroupId) -> Option<&str> {
        match self.jobs.get(id) {
            Some(job) => Some(&job.name),
            None => Some(&self.groups.get(id)?.name),
        }
    }

    /// What each group loses, from each GPU's group and its limit before and after.
    pub fn losses(&self, changes: impl Iterator<Item = (GroupId, Watts, Watts)>) -> Vec<Loss> {
        let mut lost = BTreeMap::<_, Vec<Watts>>::new();
        for (group, old, new) in changes.filter(|(_, old, new)| new < old) {
            lost.entry(group).or_default().push(old.above(new));
        }
        let named = lost.into_iter().filter_map(|(id, watts)| {
            Some(Loss {
                group: self.group_name(id)?.to_owned(),
                gpus: watts.len(),
                lost_w: watts.into_iter().sum(),
            })
        });
        named.collect()
    }

    /// A group in words, for people who do not know that each job has one.
    pub fn describe_group(&self, id: GroupId) -> String {
        let Some(job) = self.jobs.get(id) else {
            return format!("resource group {}", self.group_name(id).unwrap_or_default());
        };
        let nodes = fold(job.nodes.iter().map(|node| &self.nodes[*node].name));
        format!("job {} of {} on {nodes}", job.run.job.id, job.run.job.user)
    }

    /// The load of a node without its GPUs, if the topology or the config gives one.
    pub fn base_load_of(&self, node: &NodeEntry) -> Option<Watts> {
        match node
            .topology_id
            .map(|id| self.site.topology().nodes()[id.index()].base_w)
        {
            Some(watts) if watts >= 1.0 => Some(Watts(watts as u32)),
            _ => self.policy.base_load,
        }
    }

    /// Where floors do not fit, the groups whose floors were met once keep them before newcomers get any.
    pub fn is_admitted(&self, id: GroupId) -> Option<bool> {
        match self.jobs.get(id) {
            Some(job) => Some(job.admitted),
            None => Some(self.groups.get(id)?.admitted),
        }
    }

    pub fn admin_group_named(&self, name: &str) -> Result<&AdminGroup> {
        if let Some(group) = self.groups.named(name) {
            return Ok(group);
        }
        Err(Refusal(
            match self.jobs.iter().find(|job| job.name == name) {
                Some(job) => format!(
                    "resource group {name} belongs to Slurm job {}, and ends with it",
                    job.run.job.id
                ),
                None => format!(
                    "resource group {} not found; `gpupower resource-group list` shows them all",
                    quote(name)
                ),
            },
        ))
    }

    /// A bundle that has left the config since the group was made gives way to the default.
    pub fn bundle_of(&self, group: &AdminGroup) -> &Bundle {
        let name = group.spec.bundle.as_deref().unwrap_or_default();
        let default = self.policy.default_bundle();
        self.policy.bundle(name).unwrap_or(default)
    }

    /// What the group's bundle gives one GPU.
    pub fn bundle_range(
        &self,
        group: &AdminGroup,
        node: &NodeEntry,
        gpu: &GpuEntry,
    ) -> Option<PowerRange> {
        let bounds = self.bounds_of(node, gpu)?;
        let bundle = self.bundle_of(group);
        Some(bundle.power_range(&gpu.info.model, bounds, None))
    }

    /// The run's pool, if that has a budget.
    pub fn pool_budget_of(&self, run: &Run) -> Option<(PoolId, Watts)> {
        if self.policy.under_dps {
            return None;
        }
        let pool = self.site.pools().get(run.pool.as_ref()?)?;
        Some((pool.id, pool.budget?))
    }

    pub fn pool_budgets(&self) -> Vec<(PoolId, Watts)> {
        if self.policy.under_dps {
            return Vec::new();
        }
        let pools = self.site.pools().iter();
        pools
            .filter_map(|(_, pool)| Some((pool.id, pool.budget?)))
            .collect()
    }

    /// Puts a new run in its pool, under the pool's present rules. If it may not run, its policy says why.
    pub fn assign_pool(&self, run: &mut Run, nodes: &[String], has_gpus: bool) {
        run.pool = None;
        run.is_ranked_by_pool = false;
        run.job_policy = JobPolicy::default();
        run.without_gpus = !has_gpus;
        let pools = self.site.pools();
        let mut job = run.job.clone();
        if has_gpus && job.pool.is_none() {
            job.pool = self.default_pool_of(&job);
        }
        match pools.place(&job, &run.request, nodes, has_gpus) {
            Ok((name, pool)) => {
                run.pool = Some(name.to_owned());
                run.priority = pool.priority.unwrap_or(run.priority);
                run.is_ranked_by_pool = pool.priority.is_some();
                run.job_policy.rules = pool.rules.clone();
                self.policy
                    .defaults()
                    .apply(&job, &mut run.job_policy.rules);
                let effective = EffectiveRequest::of_job(run.request, &run.job_policy);
                run.job_policy.refusal = self.policy.named_bundle(effective).err();
            }
            Err(error) => run.job_policy.refusal = Some(error.to_string()),
        }
        run.bundle = self.bundle_name_of(run);
    }

    /// The pool of the job's QOS or partition, if there is one and the job's account may use it.
    fn default_pool_of(&self, job: &Job) -> Option<String> {
        let (pools, name) = (self.site.pools(), self.policy.defaults().pool_of(job)?);
        let is_open = pools.is_open_to(pools.get(name)?, job.account.as_deref());
        is_open.then(|| name.to_owned())
    }

    /// Gives a run the priority and the bundle of the config that is now in force.
    pub fn follow_policy(&self, run: &mut Run) {
        // A group in DPS keeps what it was made with.
        if run.dps.is_some() {
            return;
        }
        // Release 0.1.0 did not store where a priority came from.
        let pool = self
            .site
            .pools()
            .get(run.pool.as_deref().unwrap_or_default());
        let is_the_pool_s = pool.is_some_and(|pool| pool.priority == Some(run.priority));
        if !run.is_ranked_by_pool && !is_the_pool_s {
            run.priority = self.policy.priorities.of(&run.job);
        }
        run.bundle = self.bundle_name_of(run);
    }

    /// The same for every running job. `qos` fills in those that no hook has looked up.
    pub fn rank_jobs_again(&mut self, qos: &BTreeMap<JobId, String>) {
        let mut changed = Vec::new();
        for job in self
            .jobs
            .iter()
            .filter(|job| job.ending_since.is_none() || job.has_gpus())
        {
            let mut run = job.run.clone();
            if run.job.qos.is_none() {
                run.job.qos = qos.get(&run.job.id).cloned();
            }
            self.follow_policy(&mut run);
            if run != job.run {
                changed.push(run);
            }
        }
        for run in changed {
            self.jobs.update_run(run);
        }
    }

    pub fn bundle_name_of(&self, run: &Run) -> String {
        let request = EffectiveRequest::of_job(run.request, &run.job_policy);
        self.policy.bundle_for(request).name.clone()
    }
}
