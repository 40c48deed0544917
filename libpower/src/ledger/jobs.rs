//! A job's group from its admission to its end, and the check against Slurm for lost hooks.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::group::{Group, JobGroup, Owner};
use super::node::{GpuEntry, NodeEntry};
use super::{Entry, Ledger};
use crate::dps::{Stage, can_be_met};
use crate::hold::{EndedBy, Hold, HoldId};
use crate::job::{Job, JobName, Queue, Whereabouts};
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::run::{GroupId, Run};
use crate::topology::Loads;
use crate::units::{JobId, Priority, SlurmIndex, Timestamp, Watts};

/// How long an ended run without GPUs is kept, in case a Prolog is still on its way.
const LINGER: Duration = Duration::from_secs(30);

pub(super) const JOB_GROUP_PREFIX: &str = "slurm-";

/// What PrologSlurmctld knows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobStart {
    pub job: Job,
    pub title: Option<String>,
    pub alias: Option<JobName>,
    pub request: Request,
    pub nodes: Vec<String>,
    pub gpus: Gpus,
    #[serde(default)]
    pub dps: Stage,
}

/// Slurm does not tell PrologSlurmctld a job's GPUs, and asking costs more than all the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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

/// What the ledger held before Slurm was asked. Anything newer may be missing from Slurm's answer.
#[derive(Clone, Debug, Default)]
pub struct Suspects {
    groups: Vec<GroupId>,
    holds: BTreeSet<HoldId>,
    /// Silent nodes inside a budget, which may have been powered down.
    silent_nodes: BTreeSet<String>,
}

impl Suspects {
    pub fn has_jobs(&self) -> bool {
        !self.groups.is_empty()
    }

    pub fn has_silent_nodes(&self) -> bool {
        !self.silent_nodes.is_empty()
    }
}

impl Ledger {
    /// A job's runs that still have a group, newest first.
    pub(super) fn live_runs(&self, job: JobId) -> impl Iterator<Item = &JobGroup> {
        let ids = self
            .job_groups
            .range((job, GroupId(0))..=(job, GroupId(u64::MAX)))
            .rev();
        ids.filter_map(|(_, id)| self.groups.get(id)?.job())
    }

    fn start_group(&mut self, run: Run, now: Timestamp) {
        let mut name = format!("{JOB_GROUP_PREFIX}{}", run.job.id);
        if self.group_names.contains_key(&name) {
            name = format!("{name}-{}", run.id.0);
        }
        let (id, last_release) = (run.id, run.ended);
        let job = JobGroup {
            run: Run { ended: None, ..run },
            nodes: BTreeSet::new(),
            ending_since: None,
            last_release,
        };
        self.put_group(
            id,
            Some(Group {
                id,
                name,
                admitted: false,
                owner: Owner::Job(Box::new(job)),
            }),
            now,
        );
    }

    /// PrologSlurmctld.
    pub fn admit(&mut self, start: JobStart, now: Timestamp) -> Admission {
        let is_repeat = |live: &JobGroup| {
            live.ending_since.is_none()
                && (&live.run.job, live.run.request) == (&start.job, start.request)
        };
        if start.dps != Stage::Planned && self.live_runs(start.job.id).any(is_repeat) {
            return Admission::Admitted;
        }
        let priority = self.policy.priorities.of(&start.job);
        let mut run = Run {
            priority,
            node_count: start.nodes.len(),
            job: start.job,
            title: start.title,
            alias: start.alias,
            request: start.request,
            started: now,
            ..Run::default()
        };
        self.place_run(&mut run, &start.nodes, start.gpus != Gpus::None);
        let mut dps_refusal = None;
        match start.dps {
            Stage::Planned if run.ruling.refusal.is_none() => {
                return Admission::AskDps {
                    profiles: run.profiles(),
                    bundle: run.bundle,
                    priority: run.priority,
                };
            }
            Stage::Tried(outcome) => {
                dps_refusal = outcome.refusal(&run.request);
                run.dps = Some(outcome);
            }
            _ => {}
        }
        let is_under_domain = |node: &String| self.site.topology.node_id(node).is_some();
        let has_budget = self.budget_of(&run).is_some() || start.nodes.iter().any(is_under_domain);
        let gpus = match start.gpus {
            Gpus::NotAsked if has_budget || run.ruling.refusal.is_some() => {
                return Admission::AskForGpus;
            }
            Gpus::At(gpus) => gpus,
            _ => Vec::new(),
        };

        self.end_job(
            &Job {
                restart_count: u32::MAX,
                ..run.job.clone()
            },
            now,
        );
        run.id = self.new_group_id();
        if let Some(reason) = run.ruling.refusal.take() {
            return self.refuse(run, reason, true, now);
        }
        if let Some(reason) = dps_refusal {
            let for_good = !can_be_met(&run.request);
            return self.refuse(run, reason, for_good, now);
        }
        self.start_group(run.clone(), now);
        let places: Vec<usize> = gpus
            .iter()
            .filter_map(|(node, indices)| self.reserve(run.id, node, indices, now))
            .collect();
        let is_its = |_: &NodeEntry, gpu: &GpuEntry| gpu.reserved == Some(run.id);
        let shortfall = (run.request.strict && !places.is_empty())
            .then(|| self.shortfall(&self.trial(), &places, is_its))
            .flatten();
        let Some(shortfall) = shortfall else {
            return Admission::Admitted;
        };

        let for_good = !self.could_ever_fit(&run, &places);
        let remedy = if for_good {
            "It would not fit on an idle cluster either: lower"
        } else {
            "Try again later, lower"
        };
        for place in places {
            self.unreserve(run.id, place, now);
        }
        self.refuse(
            run,
            format!(
                "the strict job cannot have its target: {shortfall}. {remedy} --gpu-power-cap, or \
                 drop --gpu-power-strict"
            ),
            for_good,
            now,
        )
    }

    fn refuse(&mut self, run: Run, reason: String, for_good: bool, now: Timestamp) -> Admission {
        self.log_own(now, format!("refused job {}: {reason}", run.job.id));
        self.journal.push(Entry::Run(Run {
            ended: Some(now),
            refusal: Some(reason.clone()),
            ..run
        }));
        Admission::Refused { reason, for_good }
    }

    /// Puts a job's whole GPUs on one budgeted node into the fit ahead of its Prolog.
    fn reserve(
        &mut self,
        group: GroupId,
        name: &str,
        indices: &[SlurmIndex],
        now: Timestamp,
    ) -> Option<usize> {
        let place = *self.node_places.get(name)?;
        let in_pool_budget = self
            .budget_of(&self.groups.get(&group)?.job()?.run)
            .is_some();
        let node = &mut self.nodes[place];
        (!node.absent && (node.live.place.is_some() || in_pool_budget)).then_some(())?;
        let devices = indices
            .iter()
            .filter_map(|index| node.slurm_order.get(index.0 as usize)?.as_ref());
        for device in devices.filter(|device| device.slice_uuid.is_none()) {
            node.gpus
                .iter_mut()
                .filter(|gpu| gpu.info.uuid == device.gpu_uuid)
                .for_each(|gpu| gpu.reserved = Some(group));
        }
        node.has_group(group).then_some(())?;
        // Even a node without an agent is about to speak, through its Prolog.
        node.live.awake_until = node
            .live
            .awake_until
            .max(Some(now + self.timing.lower_deadline));
        self.recount_node(group, place, now);
        self.refresh_claims(place, now);
        Some(place)
    }

    fn unreserve(&mut self, group: GroupId, place: usize, now: Timestamp) {
        let reserved = self.nodes[place]
            .gpus
            .iter_mut()
            .filter(|gpu| gpu.reserved == Some(group));
        if reserved.map(|gpu| gpu.reserved = None).count() > 0 {
            self.refresh_claims(place, now);
        }
        self.recount_node(group, place, now);
    }

    fn could_ever_fit(&self, run: &Run, places: &[usize]) -> bool {
        let watts = |_: &NodeEntry, gpu: &GpuEntry| match (gpu.live.claim, gpu.info.range) {
            (Some(claim), _) if gpu.reserved == Some(run.id) => claim.target,
            (_, range) => range.map_or(gpu.charge, |range| range.min),
        };
        let targets = places
            .iter()
            .flat_map(|place| &self.nodes[*place].gpus)
            .filter(|gpu| gpu.reserved == Some(run.id))
            .filter_map(|gpu| Some(gpu.live.claim?.target));
        if self
            .budget_of(run)
            .is_some_and(|(_, budget)| targets.sum::<Watts>() > budget)
        {
            return false;
        }
        let mut loads = self.node_loads(watts);
        let topology = &self.site.topology;
        // A node that has not reported yet may turn out to need far less than it is charged.
        for place in self
            .nodes
            .iter()
            .filter(|node| node.driver.is_none())
            .filter_map(|node| node.live.place)
        {
            loads.watts[place.index()] = topology.nodes()[place.index()].base_w;
        }
        let mut loads = Loads::new(topology, &topology.limits(), &loads.watts);
        places
            .iter()
            .filter_map(|place| self.nodes[*place].live.place)
            .all(|node| loads.try_add(node, 0.0).is_ok())
    }

    /// The group that a new hold belongs to. It is made, or brought back, if it is missing.
    pub(super) fn group_for_hold(
        &mut self,
        hold: &Hold,
        stored: Vec<Run>,
        now: Timestamp,
    ) -> GroupId {
        // If both controller hooks of a requeue were lost, the earlier run still has its GPUs reserved.
        if let Some(restart_count) = hold.job.restart_count.checked_sub(1) {
            let earlier = Job {
                restart_count,
                ..hold.job.clone()
            };
            self.end_job(&earlier, now);
        }
        let has_room = |live: &JobGroup| {
            live.last_release.is_none() && live.nodes.is_empty()
                || stored.iter().any(|run| run.id == live.run.id)
        };
        if let Some(live) = self
            .live_runs(hold.job.id)
            .find(|live| live.run.could_include(hold) && has_room(live))
        {
            return live.run.id;
        }
        let ended = stored
            .into_iter()
            .find(|run| run.could_include(hold) && !self.groups.contains_key(&run.id));
        let mut run = ended.unwrap_or_else(|| Run {
            id: self.new_group_id(),
            ended: None,
            ..Run::of_hold(hold, &self.policy)
        });
        if run.without_gpus || (run.pool.is_none() && run.ruling.refusal.is_none()) {
            self.place_run(&mut run, std::slice::from_ref(&hold.node), true);
            // The job has started without the server. It may go on, in the pool that it would have had by default.
            if run.ruling.refusal.is_some() && !hold.awaits_ruling {
                let default_pool = self
                    .site
                    .pools
                    .name_for(
                        &Job {
                            pool: None,
                            ..run.job.clone()
                        },
                        true,
                    )
                    .to_owned();
                run.ruling.rules = self
                    .site
                    .pools
                    .get(&default_pool)
                    .map(|pool| pool.rules.clone())
                    .unwrap_or_default();
                (run.pool, run.ruling.refusal) = (Some(default_pool), None);
            }
        }
        self.revive(run, now)
    }

    /// Gives a run a group, if it has none.
    pub(super) fn revive(&mut self, run: Run, now: Timestamp) -> GroupId {
        let id = run.id;
        if !self.groups.contains_key(&id) {
            self.start_group(run, now);
        }
        id
    }

    /// Call when a group has come to a node or may have left it. A group that has left its last node ends.
    pub(super) fn recount_node(&mut self, id: GroupId, place: usize, now: Timestamp) {
        let (name, is_there) = (
            self.nodes[place].name.clone(),
            self.nodes[place].has_group(id),
        );
        let Some(job) = self.job_group_mut(id) else {
            return;
        };
        let was_empty = job.nodes.is_empty();
        if is_there {
            job.nodes.insert(name);
        } else {
            job.nodes.remove(&name);
        }
        if job.nodes.is_empty() {
            let run = Run {
                ended: job.last_release.or(Some(now)),
                ..job.run.clone()
            };
            self.journal.push(Entry::Run(run));
            self.put_group(id, None, now);
        } else if was_empty {
            let run = job.run.clone();
            self.journal.push(Entry::Run(run));
        }
    }

    /// EpilogSlurmctld. It releases no GPU that a Prolog has taken: the job may still be computing.
    pub fn end_job(&mut self, job: &Job, now: Timestamp) {
        let is_ended = |live: &&JobGroup| live.run.job.restart_count <= job.restart_count;
        let ids: Vec<GroupId> = self
            .live_runs(job.id)
            .filter(is_ended)
            .map(|live| live.run.id)
            .collect();
        for id in ids {
            self.end_group(id, now);
        }
    }

    fn end_group(&mut self, id: GroupId, now: Timestamp) {
        let Some(job) = self.job_group_mut(id) else {
            return;
        };
        let nodes = job.nodes.clone();
        let is_news = job.ending_since.is_none();
        job.ending_since.get_or_insert(now);
        if is_news && nodes.is_empty() {
            let run = Run {
                ended: Some(now),
                without_gpus: true,
                ..job.run.clone()
            };
            let pool = Some(self.site.pools.name_for(&run.job, false).to_owned());
            self.journal.push(Entry::Run(Run { pool, ..run }));
        }
        for node in nodes {
            let place = self.enrol(&node);
            self.unreserve(id, place, now);
        }
    }

    pub(super) fn forget_empty_runs(&mut self, now: Timestamp) {
        let is_over = |job: &JobGroup| {
            job.nodes.is_empty()
                && job
                    .ending_since
                    .is_some_and(|since| now.since(since) > LINGER)
        };
        let over: Vec<GroupId> = self
            .groups
            .values()
            .filter(|group| group.job().is_some_and(is_over))
            .map(|group| group.id)
            .collect();
        for id in over {
            self.put_group(id, None, now);
        }
    }

    /// Whether a job has ended on the controller and, `patience` later, still holds GPUs.
    pub fn has_unfinished_ending(&self, patience: Duration, now: Timestamp) -> bool {
        let mut jobs = self
            .groups
            .values()
            .filter_map(Group::job)
            .filter(|job| !job.nodes.is_empty());
        jobs.any(|job| {
            job.ending_since
                .is_some_and(|since| now.since(since) >= patience)
        })
    }

    /// Take this before asking Slurm, and give it to [`Ledger::reconcile`] with the answer.
    pub fn suspects(&self) -> Suspects {
        let is_suspect = |job: &JobGroup| !job.nodes.is_empty() || job.ending_since.is_none();
        let silent = self
            .nodes
            .iter()
            .filter(|node| node.is_silent() && !node.absent && node.live.place.is_some());
        Suspects {
            groups: self
                .groups
                .values()
                .filter(|group| group.job().is_some_and(is_suspect))
                .map(|group| group.id)
                .collect(),
            holds: self
                .nodes
                .iter()
                .flat_map(NodeEntry::open_holds)
                .map(|hold| hold.id.clone())
                .collect(),
            silent_nodes: silent.map(|node| node.name.clone()).collect(),
        }
    }

    /// Releases what Slurm shows gone.
    pub fn reconcile(&mut self, suspects: &Suspects, queue: &Queue, now: Timestamp) {
        for id in &suspects.groups {
            let Some(job) = self.groups.get(id).and_then(Group::job) else {
                continue;
            };
            let (job_id, nodes) = (job.run.job.id, job.nodes.clone());
            for node in nodes.iter().filter(|node| queue.is_gone_from(job_id, node)) {
                let place = self.enrol(node);
                if self.end_holds(place, EndedBy::Slurm, now, |hold| {
                    hold.job.id == job_id && suspects.holds.contains(&hold.id)
                }) {
                    self.refresh_claims(place, now);
                    self.log_own(
                        now,
                        format!(
                            "released job {job_id} on {node}: Slurm shows it gone, and no Epilog \
                             has reported"
                        ),
                    );
                }
                self.unreserve(*id, place, now);
            }
            if *queue.whereabouts(job_id) == Whereabouts::Gone {
                self.end_group(*id, now);
            }
        }
    }

    /// Stops charging the silent nodes that Slurm shows powered down.
    pub fn note_powered_down(&mut self, suspects: &Suspects, nodes: &[String], now: Timestamp) {
        for name in nodes
            .iter()
            .filter(|name| suspects.silent_nodes.contains(*name))
        {
            let place = self.enrol(name);
            if self.nodes[place].is_silent() && !self.nodes[place].absent {
                self.mark_absent(place, now);
                self.log_own(
                    now,
                    format!("{name} is powered down, and is charged nothing until it reports"),
                );
            }
        }
    }
}
