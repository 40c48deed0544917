//! A job's group from its admission to its end, and the check against Slurm for lost hooks.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::group::{Group, JobGroup, Owner};
use super::node::{GpuEntry, NodeEntry};
use super::{Entry, Ledger};
use crate::hold::{EndedBy, Hold, HoldId};
use crate::job::{Job, JobName, Queue, Whereabouts};
use crate::request::Request;
use crate::run::{GroupId, Run};
use crate::topology::Loads;
use crate::units::{JobId, SlurmIndex, Timestamp};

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
    /// The job's GPUs by node. Left empty where no budget calls for asking Slurm.
    pub gpus: Vec<(String, Vec<SlurmIndex>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "verdict")]
pub enum Admission {
    Admitted,
    Refused {
        reason: String,
        /// The job would not fit even on an otherwise idle cluster.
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
        if self.live_runs(start.job.id).any(is_repeat) {
            return Admission::Admitted;
        }
        self.end_job(
            &Job {
                restart_count: u32::MAX,
                ..start.job.clone()
            },
            now,
        );
        let run = Run {
            id: self.new_group_id(),
            bundle: self.policy.bundle_for(&start.request).name.clone(),
            priority: self.policy.priorities.of(&start.job),
            job: start.job,
            title: start.title,
            alias: start.alias,
            request: start.request,
            started: now,
            ended: None,
            refusal: None,
            pool: None,
        };
        let id = run.id;
        self.start_group(run.clone(), now);
        let places: Vec<usize> = start
            .gpus
            .iter()
            .filter_map(|(node, indices)| self.reserve(id, node, indices, now))
            .collect();

        let is_its = |_: &NodeEntry, gpu: &GpuEntry| gpu.reserved == Some(id);
        let shortfall = (run.request.strict && !places.is_empty())
            .then(|| self.shortfall(&self.trial(), &places, is_its))
            .flatten();
        let Some(shortfall) = shortfall else {
            return Admission::Admitted;
        };
        let for_good = !self.could_ever_fit(id, &places);
        let remedy = if for_good {
            "It would not fit on an idle cluster either: lower"
        } else {
            "Try again later, lower"
        };
        let reason = format!(
            "the strict job cannot have its target: {shortfall}. {remedy} --gpu-power-cap, or drop --gpu-power-strict"
        );
        for place in places {
            self.unreserve(id, place, now);
        }
        self.log_own(now, format!("refused job {}: {shortfall}", run.job.id));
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
        let node = &mut self.nodes[place];
        node.live.place.filter(|_| !node.absent)?;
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

    fn could_ever_fit(&self, group: GroupId, places: &[usize]) -> bool {
        let watts = |_: &NodeEntry, gpu: &GpuEntry| match (gpu.live.claim, gpu.info.range) {
            (Some(claim), _) if gpu.reserved == Some(group) => claim.target,
            (_, range) => range.map_or(gpu.charge, |range| range.min),
        };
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
        let run = ended.unwrap_or_else(|| Run {
            id: self.new_group_id(),
            ended: None,
            ..Run::of_hold(hold, &self.policy)
        });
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
        job.ending_since.get_or_insert(now);
        for node in job.nodes.clone() {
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
                    self.log_own(now, format!("released job {job_id} on {node}: Slurm shows it gone, and no Epilog has reported"));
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
