//! `gpupower assign` and `unassign`: one GPU or one partition for a resource group.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist::fold;
use libpower::protocol::gpu_filter::Assignment;
use libpower::protocol::groups::{Assigned, AssignmentRequest, Terms};
use libpower::protocol::obstacle::Obstacle;
use libpower::units::{GpuIndex, Timestamp};

use crate::group::{AdminGroup, Member, Partition, Phase};
use crate::group_changes::Proposal;
use crate::node::{GpuEntry, NodeEntry};
use crate::{Actor, Ledger, Refusal};

/// A GPU, or one partition of it.
type Part = (GpuIndex, Option<u32>);

fn describe(node: &str, (gpu, partition): Part) -> String {
    match partition {
        Some(index) => format!("partition {index} of GPU {node}:{gpu}"),
        None => format!("GPU {node}:{gpu}"),
    }
}

fn member_of((gpu, partition): Part) -> Member {
    let whole = BTreeSet::from_iter(partition.is_none().then_some(gpu));
    Member {
        gpus: Some(whole.clone()),
        assigned: whole,
        partitions: BTreeSet::from_iter(partition.map(|index| Partition { gpu, index })),
        ..Member::default()
    }
}

impl Ledger {
    /// `down_in_slurm` is Slurm's reason, if it shows the node down.
    pub fn assign(
        &mut self,
        share: &AssignmentRequest,
        down_in_slurm: Option<String>,
        actor: Actor,
    ) -> Result<Assigned, Refusal> {
        let mut group = self.admin_group_named(&share.group)?.1.clone();
        let name = (share.node.as_ref())
            .ok_or_else(|| Refusal("name the node whose GPU is to be assigned".into()))?;
        let in_slurm = down_in_slurm.map(Obstacle::DownInSlurm);
        if let Some(down) = in_slurm {
            return Err(Refusal(format!("{name}: {down}")));
        }
        let node = &self.nodes[self.known_node(name)?];
        if let Some(obstacle) = self.obstacle_of(node, actor.now) {
            return Err(node.refusal(obstacle));
        }
        self.refuse_while_partitioning(node)?;
        let part = self.free_part(node, share, actor.now)?;
        let given = member_of(part);
        let member = group.members.entry(name.clone());
        member.and_modify(|had| had.join(&given)).or_insert(given);
        let what = describe(name, part);
        let message = format!("assigned {what} to resource group {}", share.group);
        self.reassign(share, group, (name, part), ("assign", message), actor)
    }

    pub fn unassign(
        &mut self,
        share: &AssignmentRequest,
        actor: Actor,
    ) -> Result<Assigned, Refusal> {
        let mut group = self.admin_group_named(&share.group)?.1.clone();
        let name = match (&share.node, &Vec::from_iter(group.members.keys())[..]) {
            (Some(name), _) | (None, &[name]) => name.clone(),
            (None, []) => {
                return Err(Refusal(format!(
                    "resource group {} has no GPU",
                    share.group
                )));
            }
            (None, several) => {
                return Err(Refusal(format!(
                    "resource group {} has GPUs on {}; name one node with --node",
                    share.group,
                    fold(several)
                )));
            }
        };
        let node = &self.nodes[self.known_node(&name)?];
        let held = group.members.get(&name);
        let part = held.and_then(|member| last_part(node, member, share));
        let part = part.ok_or_else(|| {
            let kind = if share.is_partition() {
                "partition"
            } else {
                "GPU"
            };
            Refusal(format!(
                "resource group {} has no such {kind} on {name}; `gpupower gpus -n {name}` shows \
                 who has which",
                share.group
            ))
        })?;
        self.remove_member(&mut group, &name, &member_of(part));
        let what = describe(&name, part);
        let message = format!("took {what} back from resource group {}", share.group);
        self.reassign(share, group, (&name, part), ("unassign", message), actor)
    }

    fn reassign(
        &mut self,
        share: &AssignmentRequest,
        mut group: AdminGroup,
        (node, (index, partition_index)): (&str, Part),
        (kind, mut message): (&'static str, String),
        actor: Actor,
    ) -> Result<Assigned, Refusal> {
        group.check_settled(&share.group)?;
        let asks_for_power = kind == "assign";
        if asks_for_power && group.phase == Phase::Inactive {
            message += ", which gets its power once it is activated";
        }
        self.drop_pins_beyond_budget(&mut group);
        let proposal = Proposal {
            group,
            kind,
            message,
            scope: BTreeMap::from([(node.to_owned(), member_of((index, None)))]),
            asks_for_power,
            rejected: BTreeMap::new(),
        };
        let operation = self.carry_out(&share.group, proposal, Terms::default(), actor)?;
        let mut gpus = self.nodes[self.known_node(node)?].gpus.iter();
        let gpu = gpus.find(|gpu| gpu.info.index == index);
        let uuid = gpu.and_then(|gpu| match partition_index {
            Some(at) => Some(gpu.info.slices.get(at as usize)?.uuid.clone()),
            None => Some(gpu.info.uuid.clone()),
        });
        Ok(Assigned {
            group: share.group.clone(),
            node: node.to_owned(),
            index,
            partition_index,
            uuid,
            operation,
        })
    }

    fn free_part(
        &self,
        node: &NodeEntry,
        share: &AssignmentRequest,
        now: Timestamp,
    ) -> Result<Part, Refusal> {
        let name = &node.name;
        let is_chosen = |gpu: &&GpuEntry| share.gpu.is_none_or(|index| index == gpu.info.index);
        let gpus: Vec<&GpuEntry> = node.gpus.iter().filter(is_chosen).collect();
        let Some(first) = gpus.first() else {
            return Err(node.lacks(share.gpu.unwrap_or_default()));
        };
        let model = first.info.model.clone();
        let is_split = |gpu: &&GpuEntry| !gpu.info.slices.is_empty();
        let mut sound = gpus.iter().filter(|gpu| !node.is_faulty(gpu));
        let none_free = |kind: &str| {
            Refusal(format!(
                "{name} has no such {kind} that is free; `gpupower gpus -n {name}` shows who has \
                 them. Unassign one, wait for a job to end, or choose another node"
            ))
        };
        if share.is_partition() {
            let lacks_mig =
                |gpu: &&GpuEntry| node.mig_info_of(gpu).is_some_and(|it| it.mode.is_none());
            if !gpus.iter().any(is_split) {
                return Err(if gpus.iter().all(lacks_mig) {
                    node.refusal(Obstacle::NoMig(model))
                } else {
                    Refusal(format!(
                        "{name} has no partitions; make some with `gpupower mig set --count N -n \
                         {name}`, or leave out --partition"
                    ))
                });
            }
            let free = sound.find_map(|gpu| {
                let is_free = |at: &usize| {
                    share.allows(gpu.info.index, Some(*at as u32))
                        && !self.is_partition_taken(node, &gpu.info, *at)
                };
                let at = (0..gpu.info.slices.len()).find(is_free)?;
                Some((gpu.info.index, Some(at as u32)))
            });
            return free.ok_or_else(|| none_free("partition"));
        }
        if gpus.iter().all(|gpu| gpu.info.range.is_none()) {
            return Err(node.refusal(Obstacle::NoLimit(model)));
        }
        if gpus.iter().all(is_split) {
            return Err(Refusal(format!(
                "{name} has no whole GPU to give, because of MIG; add --partition, or turn MIG \
                 off with `gpupower mig set --count 0 -n {name}`"
            )));
        }
        let free = sound.find(|gpu| {
            // A group keeps its partition while a reboot has taken it away.
            let is_promised = |(.., member): (_, _, &Member)| member.has_part_of(gpu.info.index);
            gpu.info.range.is_some()
                && !is_split(gpu)
                && self.usage_of(node, gpu, now).assignment == Assignment::None
                && !self.tenants(node).any(is_promised)
        });
        free.map(|gpu| (gpu.info.index, None))
            .ok_or_else(|| none_free("whole GPU"))
    }
}

/// The last of a group's whole GPUs, else of its partitions.
fn last_part(node: &NodeEntry, member: &Member, share: &AssignmentRequest) -> Option<Part> {
    let all = || node.gpus.iter().map(|gpu| gpu.info.index).collect();
    let whole = member.gpus.clone().unwrap_or_else(all).into_iter();
    let whole = whole
        .filter(|_| !share.is_partition())
        .map(|gpu| (gpu, None));
    let partitions = member.partitions.iter().map(|it| (it.gpu, Some(it.index)));
    let mut parts = partitions.chain(whole);
    parts.rfind(|(gpu, partition)| share.allows(*gpu, *partition))
}
