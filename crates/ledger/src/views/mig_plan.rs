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

use crate::cluster::Cluster;
use crate::nodes::{GpuEntry, NodeEntry};
use crate::occupancy::obstacle_of;
use crate::{Ledger, Result};

/// A message names no more jobs, groups or kinds of trouble than this.
const MOST_NAMED: usize = 20;

/// `jobs` are those with GPUs that Slurm shows on the nodes.
pub fn mig_plan(
    ledger: &Ledger,
    request: &MigRequest,
    jobs: &[SlurmJob],
    now: Timestamp,
) -> Result<MigPlan> {
    let cluster = &ledger.cluster;
    let mut nodes = cluster.nodes.select(request.nodes.as_deref())?;
    if let Some(names) = &request.nodes {
        cluster.nodes.all_known(names)?;
    } else if nodes.iter().any(|node| !node.gpus.is_empty()) {
        nodes.retain(|node| {
            !node.gpus.is_empty() || node.driver.is_none() && node.problem.is_none()
        });
    }
    let mut plans = Vec::new();
    let mut able = Vec::new();
    for node in nodes {
        let obstacle = mig_obstacle(ledger, node, request.count, now);
        let from = present_layout(node);
        let mut to = from.clone();
        if obstacle.is_none() {
            to = planned_layout(node, request.count);
            able.push(node);
        }
        plans.push(NodePlan {
            node: node.name.clone(),
            gpus: node.gpus.len(),
            from,
            to,
            obstacle,
        });
    }
    let occupants = Occupants::of(cluster, &able, jobs);
    let refusal = match ledger.partitioning.open_change() {
        Some(other) => Some(format!(
            "{} has started another change of the partitions; try again when `gpupower mig status` \
             shows it finished",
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

fn mig_obstacle(
    ledger: &Ledger,
    node: &NodeEntry,
    partitions: u32,
    now: Timestamp,
) -> Option<String> {
    if ledger.cluster.maintenance.of(node.index).is_some() {
        return Some("the node is in maintenance; `gpupower maintenance end` ends that".to_owned());
    }
    if let Some(obstacle) = obstacle_of(ledger, node, now) {
        return Some(obstacle.to_string());
    }
    if let Some(index) = node.unreadable.first() {
        return Some(format!(
            "NVML cannot open GPU {index}; look for Xid errors in dmesg, and reset it or reboot"
        ));
    }
    let mode = ledger.cluster.mode_of(node);
    if mode != Mode::Enforce {
        return Some(format!(
            "the node is in {mode} mode, in which gpupower writes nothing; `gpupower mode enforce` \
             changes that"
        ));
    }
    // Without a MIG inventory, the node's own result says whether it can be done.
    if partitions == 0 || node.mig_inventory.is_none() {
        return None;
    }
    let rooms = node
        .gpus
        .iter()
        .filter_map(|gpu| Some((node.mig_info_of(gpu)?.most_partitions(), &gpu.info.model)));
    match rooms
        .filter(|(most, _)| *most > 0)
        .min_by_key(|(most, _)| *most)
    {
        None => Some(Obstacle::NoMig(node.gpus.first()?.info.model.clone()).to_string()),
        Some((most, model)) if most < partitions => Some(format!(
            "{model} has room for at most {most} partitions; choose a count from 0 to that"
        )),
        Some(_) => None,
    }
}

/// Who has GPUs on some nodes, and on which.
#[derive(Default)]
pub struct Occupants<'a> {
    jobs: BTreeMap<JobId, (&'a str, BTreeSet<&'a str>)>,
    groups: BTreeMap<&'a str, BTreeSet<&'a str>>,
}

impl<'a> Occupants<'a> {
    pub fn of(
        cluster: &'a Cluster,
        nodes: &[&'a NodeEntry],
        shown: &'a [SlurmJob],
    ) -> Occupants<'a> {
        let mut found = Occupants::default();
        let names: HashSet<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
        for job in shown.iter().filter(|job| names.contains(job.node.as_str())) {
            found.add_job(job.id, &job.user, &job.node);
        }
        for node in nodes {
            let jobs = cluster.jobs.on(node.index);
            let reserved = jobs
                .reservations
                .iter()
                .filter_map(|(_, id)| Some(&cluster.jobs.get(*id)?.run.job));
            for job in jobs.allocations().map(|it| &it.job).chain(reserved) {
                found.add_job(job.id, &job.user, &node.name);
            }
            for tenant in cluster.groups.tenants(node) {
                let nodes = found.groups.entry(&tenant.group.name).or_default();
                nodes.insert(&node.name);
            }
        }
        found
    }

    fn add_job(&mut self, id: JobId, user: &'a str, node: &'a str) {
        let (_, nodes) = self.jobs.entry(id).or_insert((user, BTreeSet::new()));
        nodes.insert(node);
    }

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
            "partitioning is refused while GPUs are assigned: {}. {remedy}, or choose other nodes",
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

pub fn present_layout(node: &NodeEntry) -> String {
    per_gpu(node, |gpu| {
        let mut profiles: BTreeMap<&str, usize> = BTreeMap::new();
        for slice in &gpu.info.slices {
            *profiles.entry(profile_name(&slice.name)).or_default() += 1;
        }
        match (profiles.is_empty(), node.is_in_mig_mode(gpu)) {
            (true, false) => "whole".to_owned(),
            (true, true) => "MIG without partitions".to_owned(),
            _ => {
                Vec::from_iter(profiles.iter().map(|(name, n)| format!("{n} x {name}"))).join(" + ")
            }
        }
    })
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
    let lines = shortened(lines.collect(), "\n  ");
    format!("no node can be changed:\n  {lines}")
}

fn planned_layout(node: &NodeEntry, partitions: u32) -> String {
    per_gpu(node, |gpu| match node.mig_info_of(gpu) {
        Some(mig) if partitions > 0 && mig.mode.is_some() => {
            match profile_for(&mig.profiles, partitions) {
                Some(profile) => format!("{partitions} x {}", profile.name),
                None => count(partitions as usize, "partition"),
            }
        }
        _ => "whole".to_owned(),
    })
}
