//! What a change of the partition count would do, and what stands in its way.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use libpower::gpu::mig::{profile_for, profile_name};
use libpower::hostlist::fold;
use libpower::job::SlurmJob;
use libpower::protocol::mig::{MigPlan, MigRequest, NodePlan};
use libpower::protocol::obstacle::Obstacle;
use libpower::protocol::sync::Mode;
use libpower::text::count;
use libpower::units::{JobId, Timestamp};

use crate::node::{GpuEntry, NodeEntry};
use crate::{Ledger, Refusal};

/// A message names no more jobs, groups or kinds of trouble than this.
const MOST_NAMED: usize = 20;

/// Who has GPUs on some nodes, and on which.
#[derive(Default)]
pub(super) struct Occupants<'a> {
    jobs: BTreeMap<JobId, (&'a str, BTreeSet<&'a str>)>,
    groups: BTreeMap<&'a str, BTreeSet<&'a str>>,
}

impl Occupants<'_> {
    pub fn refusal(&self) -> Option<String> {
        let jobs = self.jobs.iter();
        let jobs = jobs.map(|(id, (user, nodes))| format!("job {id} of {user} on {}", fold(nodes)));
        let groups = self.groups.iter();
        let groups =
            groups.map(|(name, nodes)| format!("resource group {name} on {}", fold(nodes)));
        let remedy = match (self.jobs.is_empty(), self.groups.is_empty()) {
            (true, true) => return None,
            (false, true) => "Wait for the jobs or cancel them",
            (true, false) => "Take the GPUs back with `gpupower unassign`",
            (false, false) => {
                "Wait for the jobs, take the groups' GPUs back with `gpupower unassign`"
            }
        };
        Some(format!(
            "partitioning is refused while GPUs are assigned: {}. {remedy}, or choose other nodes \
             with -n",
            shortened(jobs.chain(groups).collect(), "; ")
        ))
    }
}

fn shortened(mut items: Vec<String>, separator: &str) -> String {
    if items.len() > MOST_NAMED {
        let more = items.split_off(MOST_NAMED).len();
        items.push(format!("and {more} more"));
    }
    items.join(separator)
}

/// The distinct descriptions of a node's GPUs.
fn per_gpu(node: &NodeEntry, describe: impl Fn(&GpuEntry) -> String) -> String {
    let kinds = BTreeSet::from_iter(node.gpus.iter().map(describe));
    Vec::from_iter(kinds).join(" / ")
}

pub(super) fn present_layout(node: &NodeEntry) -> String {
    per_gpu(node, |gpu| {
        let mut profiles: BTreeMap<&str, usize> = BTreeMap::new();
        for slice in &gpu.info.slices {
            *profiles.entry(profile_name(&slice.name)).or_default() += 1;
        }
        let is_on = node
            .mig_info_of(gpu)
            .and_then(|it| it.mode)
            .is_some_and(|mode| mode.is_on);
        match (profiles.is_empty(), is_on) {
            (true, false) => "whole".to_owned(),
            (true, true) => "MIG without partitions".to_owned(),
            _ => {
                Vec::from_iter(profiles.iter().map(|(name, n)| format!("{n} x {name}"))).join(" + ")
            }
        }
    })
}

fn planned_layout(node: &NodeEntry, partitions: u32) -> String {
    per_gpu(node, |gpu| {
        let mig_inventory = node.mig_info_of(gpu);
        let Some(mig_inventory) = mig_inventory.filter(|it| partitions > 0 && it.mode.is_some())
        else {
            return "whole".to_owned();
        };
        profile_for(&mig_inventory.profiles, partitions).map_or_else(
            || count(partitions as usize, "partition"),
            |profile| format!("{partitions} x {}", profile.name),
        )
    })
}

impl Ledger {
    /// `jobs` are those with GPUs that Slurm shows on the nodes.
    pub fn mig_plan(
        &self,
        request: &MigRequest,
        jobs: &[SlurmJob],
        now: Timestamp,
    ) -> Result<MigPlan, Refusal> {
        for name in request.nodes.iter().flatten() {
            self.known_node(name)?;
        }
        let mut nodes = self.chosen_nodes(request.nodes.as_deref())?;
        if request.nodes.is_none() && nodes.iter().any(|node| !node.gpus.is_empty()) {
            nodes.retain(|node| {
                !node.gpus.is_empty() || node.driver.is_none() && node.problem.is_none()
            });
        }
        let plan_of = |node: &&NodeEntry| {
            let obstacle = self.mig_obstacle(node, request.count, now);
            let from = present_layout(node);
            NodePlan {
                node: node.name.clone(),
                gpus: node.gpus.len(),
                to: match obstacle {
                    Some(_) => from.clone(),
                    None => planned_layout(node, request.count),
                },
                from,
                obstacle,
            }
        };
        let plans: Vec<NodePlan> = nodes.iter().map(plan_of).collect();
        let able = nodes
            .iter()
            .zip(&plans)
            .filter(|(_, plan)| plan.obstacle.is_none());
        let able: Vec<&NodeEntry> = able.map(|(node, _)| *node).collect();
        let occupants = self.occupants(&able, jobs);
        let refusal = match self.open_change() {
            Some(other) => Some(format!(
                "{} has started another change of the partitions; try again when `gpupower mig \
                 status` shows it finished",
                other.who
            )),
            None if able.is_empty() => Some(nothing_to_do(&plans)),
            None => occupants.refusal(),
        };
        Ok(MigPlan {
            count: request.count,
            jobs: occupants.jobs.keys().copied().collect(),
            groups: occupants
                .groups
                .keys()
                .map(|name| (*name).to_owned())
                .collect(),
            nodes: plans,
            refusal,
        })
    }

    fn mig_obstacle(&self, node: &NodeEntry, partitions: u32, now: Timestamp) -> Option<String> {
        if let Some(obstacle) = self.obstacle_of(node, now) {
            return Some(obstacle.to_string());
        }
        if let Some(index) = node.unreadable.first() {
            return Some(format!(
                "NVML cannot open GPU {index}; look for Xid errors in dmesg, and reset it or reboot"
            ));
        }
        let mode = self.mode_of(node);
        if mode != Mode::Enforce {
            return Some(format!(
                "the node is in {mode} mode, in which gpupower writes nothing; `gpupower mode \
                 enforce` changes that"
            ));
        }
        // Without a survey, the node's own result says whether it can be done.
        node.live
            .mig_inventory
            .as_ref()
            .filter(|_| partitions > 0)?;
        let most = |gpu: &GpuEntry| node.mig_info_of(gpu).map_or(0, |it| it.most_partitions());
        let capable = node.gpus.iter().filter(|gpu| most(gpu) > 0);
        match capable.min_by_key(|gpu| most(gpu)) {
            None => Some(Obstacle::NoMig(node.gpus.first()?.info.model.clone()).to_string()),
            Some(gpu) => (most(gpu) < partitions).then(|| {
                format!(
                    "{} has room for at most {} partitions; choose a count from 0 to that",
                    gpu.info.model,
                    most(gpu)
                )
            }),
        }
    }

    pub(super) fn occupants<'a>(
        &'a self,
        nodes: &[&'a NodeEntry],
        jobs: &'a [SlurmJob],
    ) -> Occupants<'a> {
        let mut found = Occupants::default();
        let mut add_job = |id, user: &'a str, node: &'a str| {
            found
                .jobs
                .entry(id)
                .or_insert((user, BTreeSet::new()))
                .1
                .insert(node);
        };
        let names: HashSet<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
        for job in jobs.iter().filter(|job| names.contains(job.node.as_str())) {
            add_job(job.id, &job.user, &job.node);
        }
        for node in nodes {
            let reserved = node
                .gpus
                .iter()
                .filter_map(|gpu| Some(&self.groups.get(&gpu.reserved?)?.job()?.run.job));
            for job in node
                .open_allocations()
                .map(|allocation| &allocation.job)
                .chain(reserved)
            {
                add_job(job.id, &job.user, &node.name);
            }
            for (group, ..) in self.tenants(node) {
                found
                    .groups
                    .entry(&group.name)
                    .or_default()
                    .insert(&node.name);
            }
        }
        found
    }
}

fn nothing_to_do(plans: &[NodePlan]) -> String {
    if plans.is_empty() {
        return "no GPUs were found, because no node has reported; start `gpupower-hook agent` on \
                the GPU nodes"
            .to_owned();
    }
    let mut by_obstacle: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for plan in plans {
        let obstacle = plan.obstacle.as_deref().unwrap_or_default();
        by_obstacle.entry(obstacle).or_default().push(&plan.node);
    }
    let lines = by_obstacle
        .iter()
        .map(|(why, nodes)| format!("{}: {why}", fold(nodes)));
    format!(
        "no node can be changed:\n  {}",
        shortened(lines.collect(), "\n  ")
    )
}
