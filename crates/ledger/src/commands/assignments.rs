//! `gpupower assign` and `unassign`: one GPU or one partition for a resource group.

use std::collections::BTreeMap;

use libpower::hostlist::fold;
use libpower::protocol::gpu_filter::Assignment;
use libpower::protocol::groups::{Assigned, AssignmentRequest, Terms};
use libpower::protocol::obstacle::Obstacle;
use libpower::units::{GpuIndex, Timestamp};

use super::group_change::{Proposal, carry_out};
use super::record;
use crate::gpu_ref::{GpuRef, gpus_of};
use crate::groups::{AdminGroup, Member, Partition, Phase};
use crate::nodes::NodeEntry;
use crate::occupancy::{obstacle_of, occupancy_of};
use crate::{Actor, Ledger, Refusal, Result};

/// A GPU, or one partition of it.
#[derive(Clone, Copy)]
struct GpuPart(GpuIndex, Option<u32>);

impl GpuPart {
    fn describe(self, node: &str) -> String {
        match self {
            GpuPart(gpu, Some(index)) => format!("partition {index} of GPU {node}:{gpu}"),
            GpuPart(gpu, None) => format!("GPU {node}:{gpu}"),
        }
    }

    fn as_member(self) -> Member {
        let mut member = Member::default();
        match self {
            GpuPart(gpu, Some(index)) => member.partitions.insert(Partition { gpu, index }),
            GpuPart(gpu, None) => member.assigned.insert(gpu),
        };
        member.assigned_part()
    }

    fn uuid_on(self, node: &NodeEntry) -> Option<String> {
        let gpu = &node.gpu(self.0)?.info;
        match self.1 {
            Some(at) => Some(gpu.slices.get(at as usize)?.uuid.clone()),
            None => Some(gpu.uuid.clone()),
        }
    }
}

pub fn assign(
    ledger: &mut Ledger,
    request: &AssignmentRequest,
    down_in_slurm: Option<String>,
    actor: Actor,
) -> Result<Assigned> {
    ledger.refit(actor.now);
    let mut group = ledger.cluster.admin_group_named(&request.group)?.clone();
    let Some(name) = &request.node else {
        refuse!("name the node whose GPU is to be assigned");
    };
    if let Some(reason) = down_in_slurm {
        refuse!("{name}: {}", Obstacle::DownInSlurm(reason));
    }
    let node = ledger.cluster.nodes.known(name)?;
    if let Some(obstacle) = obstacle_of(ledger, node, actor.now) {
        return Err(node.refusal(obstacle));
    }
    ledger.partitioning.refuse_while_changing(node)?;
    let mut gpus = Vec::from_iter(gpus_of(ledger, node));
    gpus.retain(|gpu| request.gpu.is_none_or(|it| it == gpu.entry.info.index));
    if gpus.is_empty() {
        return Err(node.no_such_gpu(request.gpu.unwrap_or_default()));
    }
    if let [gpu] = gpus[..]
        && node.is_faulty(gpu.entry)
    {
        let index = gpu.entry.info.index;
        refuse!(
            "GPU {name}:{index} is faulty, and `gpupower gpu {name}:{index}` says why; choose another"
        );
    }
    let part = if request.is_partition() {
        free_partition(&gpus, request)?
    } else {
        free_gpu(ledger, &gpus, actor.now)?
    };
    group.add(name, part.as_member());
    let what = part.describe(name);
    let mut message = format!("assigned {what} to resource group {}", group.name);
    if group.phase == Phase::Inactive {
        message += ", which gets its power once it is activated";
    }
    let proposal = Proposal::new(group, "assign", message);
    reassign(ledger, proposal, name.clone(), part, actor)
}

pub fn unassign(
    ledger: &mut Ledger,
    request: &AssignmentRequest,
    actor: Actor,
) -> Result<Assigned> {
    ledger.refit(actor.now);
    let mut group = ledger.cluster.admin_group_named(&request.group)?.clone();
    let name = match (&request.node, &Vec::from_iter(group.members.keys())[..]) {
        (Some(name), _) | (None, &[name]) => name,
        (None, []) => refuse!("resource group {} has no GPU", group.name),
        (None, several) => {
            refuse!(
                "resource group {} has GPUs on {}; name one node with --node",
                group.name,
                fold(several)
            );
        }
    };
    let name = name.clone();
    let node = ledger.cluster.nodes.known(&name)?;
    let Some(part) = last_part(node, &group, request) else {
        let kind = if request.is_partition() {
            "partition"
        } else {
            "GPU"
        };
        refuse!(
            "resource group {} has no such {kind} on {name}; `gpupower gpus -n {name}` shows who has which",
            group.name
        );
    };
    group.remove(&node.name, &node.gpus, &part.as_member());
    let what = part.describe(&name);
    let message = format!("took {what} back from resource group {}", group.name);
    let proposal = Proposal::new(group, "unassign", message);
    reassign(ledger, proposal, name, part, actor)
}

fn reassign(
    ledger: &mut Ledger,
    mut proposal: Proposal,
    node: String,
    part: GpuPart,
    actor: Actor,
) -> Result<Assigned> {
    proposal.group.check_settled()?;
    let GpuPart(index, partition_index) = part;
    proposal.scope = BTreeMap::from([(node.clone(), GpuPart(index, None).as_member())]);
    let group = proposal.group.name.clone();
    let pending = carry_out(ledger, proposal, Terms::default())?;
    Ok(Assigned {
        operation: record(ledger, pending, actor),
        uuid: part.uuid_on(ledger.cluster.nodes.known(&node)?),
        group,
        node,
        index,
        partition_index,
    })
}

/// `gpus` are those that the request allows. There is at least one.
fn free_partition(gpus: &[GpuRef], request: &AssignmentRequest) -> Result<GpuPart> {
    let node = gpus[0].node;
    let name = &node.name;
    if gpus.iter().all(|gpu| gpu.entry.info.slices.is_empty()) {
        let mut migs = gpus.iter().map(|gpu| node.mig_info_of(gpu.entry));
        if migs.all(|mig| mig.is_some_and(|mig| mig.mode.is_none())) {
            return Err(node.refusal(Obstacle::NoMig(gpus[0].entry.info.model.clone())));
        }
        refuse!(
            "{name} has no partitions; make some with `gpupower mig set --count N -n {name}`, or \
             leave out --partition"
        );
    }
    for gpu in gpus.iter().filter(|gpu| !node.is_faulty(gpu.entry)) {
        let info = &gpu.entry.info;
        for index in 0..info.slices.len() as u32 {
            if request.allows(info.index, Some(index)) && !gpu.is_partition_taken(index) {
                return Ok(GpuPart(info.index, Some(index)));
            }
        }
    }
    Err(none_free(name, "partition"))
}

/// `gpus` are those that the request allows. There is at least one.
fn free_gpu(ledger: &Ledger, gpus: &[GpuRef], now: Timestamp) -> Result<GpuPart> {
    let node = gpus[0].node;
    let name = &node.name;
    if gpus.iter().all(|gpu| gpu.entry.info.range.is_none()) {
        return Err(node.refusal(Obstacle::NoLimit(gpus[0].entry.info.model.clone())));
    }
    if gpus.iter().all(|gpu| !gpu.entry.info.slices.is_empty()) {
        refuse!(
            "{name} has no whole GPU to give, because of MIG; add --partition, or turn MIG off with \
             `gpupower mig set --count 0 -n {name}`"
        );
    }
    for gpu in gpus.iter().filter(|gpu| !node.is_faulty(gpu.entry)) {
        let info = &gpu.entry.info;
        // A group keeps its partition while a reboot has taken it away.
        let is_promised = gpu.tenants().any(|it| it.member.has_part_of(info.index));
        let is_free = occupancy_of(ledger, *gpu, now).assignment == Assignment::None;
        if is_free && !is_promised && info.range.is_some() && info.slices.is_empty() {
            return Ok(GpuPart(info.index, None));
        }
    }
    Err(none_free(name, "whole GPU"))
}

fn none_free(node: &str, kind: &str) -> Refusal {
    Refusal(format!(
        "{node} has no such {kind} that is free; `gpupower gpus -n {node}` shows who has them. \
         Unassign one, wait for a job to end, or choose another node"
    ))
}

/// The last of a group's whole GPUs that the request allows, else the last of its partitions.
fn last_part(node: &NodeEntry, group: &AdminGroup, request: &AssignmentRequest) -> Option<GpuPart> {
    let member = group.on(node)?.member;
    let partitions = member.partitions.iter();
    let mut parts = Vec::from_iter(partitions.map(|it| GpuPart(it.gpu, Some(it.index))));
    if !request.is_partition() {
        let whole = member.whole_gpus(&node.gpus);
        parts.extend(whole.into_iter().map(|gpu| GpuPart(gpu, None)));
    }
    parts.retain(|GpuPart(gpu, partition)| request.allows(*gpu, *partition));
    parts.pop()
}
