//! `gpupower assign` and `unassign`: one GPU or one partition for a resource group.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist::fold;
use libpower::protocol::gpu_filter::Assignment;
use libpower::protocol::groups::{Assigned, AssignmentRequest, Terms};
use libpower::protocol::obstacle::Obstacle;
use libpower::units::{GpuIndex, Timestamp};

use super::group_change::{Proposal, carry_out};
use super::record;
use crate::groups::{AdminGroup, Member, Partition, Phase};
use crate::nodes::{GpuEntry, NodeEntry};
use crate::occupancy::{is_partition_taken, obstacle_of, occupancy_of};
use crate::{Actor, Ledger, Refusal, Result};

/// A GPU, or one partition of it.
struct GpuPart {
    node: String,
    gpu: GpuIndex,
    partition: Option<u32>,
}

impl GpuPart {
    fn describe(&self) -> String {
        let GpuPart {
            node,
            gpu,
            partition,
        } = self;
        match partition {
            Some(index) => format!("partition {index} of GPU {node}:{gpu}"),
            None => format!("GPU {node}:{gpu}"),
        }
    }

    fn as_member(&self) -> Member {
        let mut member = Member::default();
        match self.partition {
            Some(index) => member.partitions.insert(Partition {
                gpu: self.gpu,
                index,
            }),
            None => member.assigned.insert(self.gpu),
        };
        member.assigned_part()
    }

    fn uuid_on(&self, node: &NodeEntry) -> Option<String> {
        let gpu = &node.gpu(self.gpu)?.info;
        match self.partition {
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
        return Err(Refusal("name the node whose GPU is to be assigned".into()));
    };
    if let Some(reason) = down_in_slurm {
        return Err(Refusal(format!(
            "{name}: {}",
            Obstacle::DownInSlurm(reason)
        )));
    }
    let node = ledger.cluster.nodes.known(name)?;
    if let Some(obstacle) = obstacle_of(ledger, node, actor.now) {
        return Err(node.refusal(obstacle));
    }
    ledger.partitioning.refuse_while_changing(node)?;
    let gpus = Vec::from_iter(
        node.gpus
            .iter()
            .filter(|gpu| request.gpu.is_none_or(|index| index == gpu.info.index)),
    );
    if gpus.is_empty() {
        return Err(node.no_such_gpu(request.gpu.unwrap_or_default()));
    }
    let part = if request.is_partition() {
        free_partition(ledger, node, &gpus, request)?
    } else {
        free_gpu(ledger, node, &gpus, actor.now)?
    };
    group.add(name, part.as_member());
    let mut message = format!(
        "assigned {} to resource group {}",
        part.describe(),
        group.name
    );
    if group.phase == Phase::Inactive {
        message += ", which gets its power once it is activated";
    }
    reassign(ledger, group, part, "assign", message, actor)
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
        (None, []) => return Err(Refusal(format!("resource group {} has no GPU", group.name))),
        (None, several) => {
            return Err(Refusal(format!(
                "resource group {} has GPUs on {}; name one node with --node",
                group.name,
                fold(several)
            )));
        }
    };
    let node = ledger.cluster.nodes.known(name)?;
    let Some(part) = last_part(node, &group, request) else {
        let kind = if request.is_partition() {
            "partition"
        } else {
            "GPU"
        };
        return Err(Refusal(format!(
            "resource group {} has no such {kind} on {name}; `gpupower gpus -n {name}` shows who has which",
            group.name
        )));
    };
    group.remove(&node.name, &node.gpus, &part.as_member());
    let message = format!(
        "took {} back from resource group {}",
        part.describe(),
        group.name
    );
    reassign(ledger, group, part, "unassign", message, actor)
}

fn reassign(
    ledger: &mut Ledger,
    group: AdminGroup,
    part: GpuPart,
    operation_type: &'static str,
    message: String,
    actor: Actor,
) -> Result<Assigned> {
    group.check_settled()?;
    let name = group.name.clone();
    let whole_gpu = Member {
        gpus: Some(BTreeSet::from([part.gpu])),
        ..Member::default()
    };
    let proposal = Proposal {
        group,
        operation_type,
        message,
        scope: BTreeMap::from([(part.node.clone(), whole_gpu)]),
        asks_for_power: operation_type == "assign",
        rejected: BTreeMap::new(),
    };
    let pending = carry_out(ledger, proposal, Terms::default())?;
    Ok(Assigned {
        operation: record(ledger, pending, actor),
        uuid: ledger
            .cluster
            .nodes
            .named(&part.node)
            .and_then(|node| part.uuid_on(node)),
        group: name,
        node: part.node,
        index: part.gpu,
        partition_index: part.partition,
    })
}

/// `gpus` are those that the request allows. There is at least one.
fn free_partition(
    ledger: &Ledger,
    node: &NodeEntry,
    gpus: &[&GpuEntry],
    request: &AssignmentRequest,
) -> Result<GpuPart> {
    let name = &node.name;
    if gpus.iter().all(|gpu| gpu.info.slices.is_empty()) {
        if gpus.iter().all(|gpu| {
            node.mig_info_of(gpu)
                .is_some_and(|info| info.mode.is_none())
        }) {
            return Err(node.refusal(Obstacle::NoMig(gpus[0].info.model.clone())));
        }
        return Err(Refusal(format!(
            "{name} has no partitions; make some with `gpupower mig set --count N -n {name}`, or \
             leave out --partition"
        )));
    }
    for GpuEntry { info, .. } in gpus.iter().filter(|gpu| !node.is_faulty(gpu)) {
        for at in 0..info.slices.len() {
            let partition = Some(at as u32);
            if request.allows(info.index, partition)
                && !is_partition_taken(&ledger.cluster, node, info, at)
            {
                return Ok(GpuPart {
                    node: name.clone(),
                    gpu: info.index,
                    partition,
                });
            }
        }
    }
    Err(none_free(name, "partition"))
}

/// `gpus` are those that the request allows. There is at least one.
fn free_gpu(
    ledger: &Ledger,
    node: &NodeEntry,
    gpus: &[&GpuEntry],
    now: Timestamp,
) -> Result<GpuPart> {
    let name = &node.name;
    if gpus.iter().all(|gpu| gpu.info.range.is_none()) {
        return Err(node.refusal(Obstacle::NoLimit(gpus[0].info.model.clone())));
    }
    if gpus.iter().all(|gpu| !gpu.info.slices.is_empty()) {
        return Err(Refusal(format!(
            "{name} has no whole GPU to give, because of MIG; add --partition, or turn MIG off with \
             `gpupower mig set --count 0 -n {name}`"
        )));
    }
    for gpu in gpus {
        // A group keeps its partition while a reboot has taken it away.
        let mut tenants = ledger.cluster.groups.tenants(node);
        let is_promised = tenants.any(|tenant| tenant.member.has_part_of(gpu.info.index));
        if !is_promised
            && !node.is_faulty(gpu)
            && gpu.info.range.is_some()
            && gpu.info.slices.is_empty()
            && occupancy_of(ledger, node, gpu, now).assignment == Assignment::None
        {
            return Ok(GpuPart {
                node: name.clone(),
                gpu: gpu.info.index,
                partition: None,
            });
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
    let mut parts = Vec::from_iter(
        member
            .partitions
            .iter()
            .map(|part| (part.gpu, Some(part.index))),
    );
    if !request.is_partition() {
        parts.extend(
            member
                .whole_gpus(&node.gpus)
                .into_iter()
                .map(|gpu| (gpu, None)),
        );
    }
    let (gpu, partition) = parts
        .into_iter()
        .rfind(|(gpu, partition)| request.allows(*gpu, *partition))?;
    Some(GpuPart {
        node: node.name.clone(),
        gpu,
        partition,
    })
}
