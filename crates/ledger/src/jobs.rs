//! A job's group, from its first hook to its last.

use std::collections::BTreeSet;
use std::time::Duration;

use libpower::allocation::NodeAllocation;
use libpower::job::Job;
use libpower::run::{GroupId, Run};
use libpower::units::{JobId, Timestamp};

use crate::group::{Group, JobGroup, Owner};
use crate::{Entry, Ledger};

/// How long an ended run without GPUs is kept, in case a Prolog is still on its way.
const LINGER: Duration = Duration::from_secs(30);

pub(super) const JOB_GROUP_PREFIX: &str = "slurm-";

impl Ledger {
    /// A job's runs that still have a group, newest first.
    pub(super) fn live_runs(&self, job: JobId) -> impl Iterator<Item = &JobGroup> {
        let ids = self
            .job_groups
            .range((job, GroupId(0))..=(job, GroupId(u64::MAX)))
            .rev();
        ids.filter_map(|(_, id)| self.groups.get(id)?.job())
    }

    pub(super) fn start_group(&mut self, run: Run, now: Timestamp) {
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

    pub(super) fn unreserve(&mut self, group: GroupId, place: usize, now: Timestamp) {
        let reserved = self.nodes[place]
            .gpus
            .iter_mut()
            .filter(|gpu| gpu.reserved == Some(group));
        if reserved.map(|gpu| gpu.reserved = None).count() > 0 {
            self.refresh_claims(place, now);
        }
        self.recount_node(group, place, now);
    }

    /// The group that a new allocation belongs to. It is made, or brought back, if it is missing.
    pub(super) fn group_for_allocation(
        &mut self,
        allocation: &NodeAllocation,
        stored: Vec<Run>,
        now: Timestamp,
    ) -> GroupId {
        // If both controller hooks of a requeue were lost, the earlier run still has its GPUs reserved.
        if let Some(restart_count) = allocation.job.restart_count.checked_sub(1) {
            let earlier = Job {
                restart_count,
                ..allocation.job.clone()
            };
            self.end_job(&earlier, now);
        }
        let has_room = |live: &JobGroup| {
            live.last_release.is_none() && live.nodes.is_empty()
                || stored.iter().any(|run| run.id == live.run.id)
        };
        if let Some(live) = self
            .live_runs(allocation.job.id)
            .find(|live| live.run.could_include(allocation) && has_room(live))
        {
            return live.run.id;
        }
        let ended = stored
            .into_iter()
            .find(|run| run.could_include(allocation) && !self.groups.contains_key(&run.id));
        let mut run = ended.unwrap_or_else(|| Run {
            id: self.new_group_id(),
            ended: None,
            ..Run::of_allocation(allocation, &self.policy)
        });
        if run.without_gpus || (run.pool.is_none() && run.job_policy.refusal.is_none()) {
            self.place_run(&mut run, std::slice::from_ref(&allocation.node), true);
            // The job has started without the server. It may go on, in the pool that it would have had by default.
            if run.job_policy.refusal.is_some() && !allocation.awaits_job_policy {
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
                run.job_policy.rules = self
                    .site
                    .pools
                    .get(&default_pool)
                    .map(|pool| pool.rules.clone())
                    .unwrap_or_default();
                (run.pool, run.job_policy.refusal) = (Some(default_pool), None);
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

    pub(super) fn end_group(&mut self, id: GroupId, now: Timestamp) {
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
}
