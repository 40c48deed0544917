//! The ledger as the database keeps it. The keys of these types are a released format.

use std::collections::{BTreeMap, BTreeSet};

use libpower::allocation::AllocationId;
use libpower::gpu::{Gpu, SlurmDevice};
use libpower::policy::Policy;
use libpower::protocol::groups::GroupSpec;
use libpower::protocol::sync::{Generation, GpuState, Mode, Term};
use libpower::request::Request;
use libpower::run::{GroupId, Run};
use libpower::units::{GpuIndex, JobId, Timestamp, Watts};
use serde::{Deserialize, Serialize};

use crate::Ledger;
use crate::cluster::{Cluster, Timing};
use crate::gate::{Gate, GateGpu};
use crate::groups::{AdminGroup, Member, Phase};
use crate::jobs::{JobGroup, NodeJobs, OpenAllocation};
use crate::maintenance::NodeMaintenance;
use crate::node_index::NodeIndex;
use crate::nodes::{GpuEntry, NodeEntry};
use crate::operations::{OperationRow, Operations};
use crate::partitioning::{MigChange, NodeMig, Partitioning};
use crate::site::{Site, SiteSettings};

#[derive(Clone, Debug, Default)]
pub struct Stored {
    /// The database was put back from a copy.
    pub is_restored: bool,
    pub term: Term,
    /// The newest generation of any node.
    pub newest_generation: Generation,
    /// The database was still in use at this time. It may be some seconds early.
    pub last_in_use: Timestamp,
    pub site: SiteRow,
    pub nodes: Vec<NodeRow>,
    /// Each outranks its node's row.
    pub grants: Vec<GrantRow>,
    pub groups: Vec<GroupRow>,
    /// In the order of their numbers.
    pub operations: Vec<OperationRow>,
    pub last_group_id: GroupId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SiteRow {
    #[serde(flatten)]
    settings: SiteSettings,
    mig: Option<MigChange>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeRow {
    pub name: String,
    generation: Generation,
    mode: Option<Mode>,
    preset: Request,
    #[serde(default)]
    gpu_presets: Vec<(GpuIndex, Request)>,
    absent: bool,
    slurm_boot: Option<Timestamp>,
    #[serde(default)]
    has_rebooted: bool,
    has_agent: bool,
    version: String,
    driver: Option<String>,
    unreadable: Vec<GpuIndex>,
    #[serde(default)]
    unseen: u32,
    slurm_order: Vec<Option<SlurmDevice>>,
    gpus: Vec<GpuRow>,
    #[serde(rename = "holds")]
    allocations: Vec<OpenAllocation>,
    released: Vec<AllocationId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    missed: Vec<(JobId, AllocationId)>,
    problem: Option<String>,
    last_report: Option<Timestamp>,
    mig: NodeMig,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    maintenance: Option<NodeMaintenance>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct GpuRow {
    info: Gpu,
    state: GpuState,
    charge: Watts,
    grant: Option<Watts>,
    granted_in: Generation,
    reserved: Option<GroupId>,
}

/// All of a node that a raise has to store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantRow {
    pub name: String,
    generation: Generation,
    /// In the order of the node's row: each GPU's charge, its grant, and that grant's generation.
    gpus: Vec<(Watts, Option<Watts>, Generation)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupRow {
    id: GroupId,
    name: String,
    admitted: bool,
    owner: Owner,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Owner {
    Job {
        run: Box<Run>,
        nodes: BTreeSet<String>,
        ending_since: Option<Timestamp>,
        last_release: Option<Timestamp>,
    },
    Admin {
        spec: GroupSpec,
        phase: Phase,
        members: BTreeMap<String, Member>,
    },
}

pub fn site(ledger: &Ledger) -> SiteRow {
    SiteRow {
        settings: ledger.cluster.site.settings().clone(),
        mig: ledger.partitioning.last_change().cloned(),
    }
}

pub fn node(ledger: &Ledger, index: NodeIndex) -> NodeRow {
    let node = ledger.cluster.nodes[index].clone();
    let jobs = ledger.cluster.jobs.on(index);
    let gpus = node.gpus.into_iter().zip(ledger.gate.on(index));
    let gpus = gpus.map(|(gpu, gated)| GpuRow {
        reserved: jobs.reservation(&gpu.info.uuid),
        info: gpu.info,
        state: gpu.state,
        charge: gated.charge,
        grant: gated.grant,
        granted_in: gated.granted_in,
    });
    NodeRow {
        name: node.name,
        generation: ledger.gate.generation(index),
        mode: node.mode,
        preset: node.preset,
        gpu_presets: node.gpu_presets,
        absent: node.absent,
        slurm_boot: node.slurm_boot,
        has_rebooted: node.has_rebooted,
        has_agent: node.has_agent,
        version: node.version,
        driver: node.driver,
        unreadable: node.unreadable,
        unseen: node.unseen,
        slurm_order: node.slurm_order,
        gpus: gpus.collect(),
        allocations: jobs.open.clone(),
        released: jobs.released.clone(),
        missed: jobs.missed.clone(),
        problem: node.problem,
        last_report: node.last_report,
        mig: ledger.partitioning.on(index).clone(),
        maintenance: ledger.cluster.maintenance.of(index).cloned(),
    }
}

pub fn grants(ledger: &Ledger, index: NodeIndex) -> GrantRow {
    let gpus = ledger.gate.on(index).iter();
    GrantRow {
        name: ledger.cluster.nodes[index].name.clone(),
        generation: ledger.gate.generation(index),
        gpus: gpus
            .map(|it| (it.charge, it.grant, it.granted_in))
            .collect(),
    }
}

pub fn group(ledger: &Ledger, id: GroupId) -> Option<GroupRow> {
    let cluster = &ledger.cluster;
    let owner = match cluster.jobs.get(id) {
        Some(job) => {
            let names = job.nodes.iter().map(|node| &cluster.nodes[*node].name);
            Owner::Job {
                run: Box::new(job.run.clone()),
                nodes: names.cloned().collect(),
                ending_since: job.ending_since,
                last_release: job.last_release,
            }
        }
        None => {
            let group = cluster.groups.get(id)?;
            Owner::Admin {
                spec: group.spec.clone(),
                phase: group.phase,
                members: group.members.clone(),
            }
        }
    };
    Some(GroupRow {
        id,
        name: cluster.group_name(id)?.to_owned(),
        admitted: cluster.is_admitted(id)?,
        owner,
    })
}

/// Hands each part its share of the rows.
pub fn load(stored: Stored, policy: Policy, timing: Timing, now: Timestamp) -> Ledger {
    let mut site = Site::new(stored.site.settings, now);
    site.set_cut_lead(timing.cut_lead());
    let cluster = Cluster {
        policy,
        timing,
        site,
        nodes: Default::default(),
        jobs: Default::default(),
        groups: Default::default(),
        maintenance: Default::default(),
    };
    let mut ledger = Ledger {
        cluster,
        plan: Default::default(),
        gate: Gate::new(stored.newest_generation, stored.term, now),
        meters: Default::default(),
        savings: Default::default(),
        operations: Default::default(),
        partitioning: Partitioning::new(stored.site.mig, now),
        unsaved: Default::default(),
        last_group_id: stored.last_group_id,
        config_error: None,
    };
    let mut grants = BTreeMap::from_iter(stored.grants.into_iter().map(|it| (it.name.clone(), it)));
    for mut row in stored.nodes {
        if let Some(newer) = grants.remove(&row.name) {
            row.generation = newer.generation;
            for (gpu, figures) in row.gpus.iter_mut().zip(newer.gpus) {
                (gpu.charge, gpu.grant, gpu.granted_in) = figures;
            }
        }
        load_node(&mut ledger, row, stored.last_in_use);
    }
    for row in stored.groups {
        load_group(&mut ledger.cluster, row);
    }
    ledger.operations = Operations::load(stored.operations, &mut ledger.cluster.nodes);
    ledger
}

fn load_node(ledger: &mut Ledger, row: NodeRow, last_in_use: Timestamp) {
    let mut jobs = NodeJobs {
        open: row.allocations,
        released: row.released,
        missed: row.missed,
        ..NodeJobs::default()
    };
    let mut gated_gpus = Vec::new();
    let mut gpus = Vec::new();
    for gpu in row.gpus {
        if let Some(group) = gpu.reserved {
            jobs.reservations.push((gpu.info.uuid.clone(), group));
        }
        gated_gpus.push(GateGpu {
            charge: gpu.charge,
            grant: gpu.grant,
            granted_in: gpu.granted_in,
            ..GateGpu::default()
        });
        gpus.push(GpuEntry {
            info: gpu.info,
            state: gpu.state,
            is_found_lost: false,
        });
    }
    let node = ledger.cluster.nodes.add(NodeEntry {
        name: row.name,
        mode: row.mode,
        preset: row.preset,
        gpu_presets: row.gpu_presets,
        absent: row.absent,
        slurm_boot: row.slurm_boot,
        has_rebooted: row.has_rebooted,
        has_agent: row.has_agent,
        version: row.version,
        driver: row.driver,
        unreadable: row.unreadable,
        unseen: row.unseen,
        slurm_order: row.slurm_order,
        gpus,
        problem: row.problem,
        last_report: row.last_report,
        ..NodeEntry::default()
    });
    ledger
        .plan
        .replace_gpus(node, &vec![None; gated_gpus.len()]);
    ledger.gate.load_node(node, row.generation, gated_gpus);
    ledger.cluster.jobs.load_node(node, jobs, last_in_use);
    ledger.partitioning.load_node(node, row.mig);
    ledger.cluster.maintenance.load_node(node, row.maintenance);
}

fn load_group(cluster: &mut Cluster, row: GroupRow) {
    match row.owner {
        Owner::Job {
            run,
            nodes,
            ending_since,
            last_release,
        } => cluster.jobs.put(JobGroup {
            name: row.name,
            admitted: row.admitted,
            run: *run,
            nodes: nodes.iter().map(|name| cluster.nodes.enrol(name)).collect(),
            ending_since,
            last_release,
        }),
        Owner::Admin {
            spec,
            phase,
            members,
        } => {
            let group = AdminGroup {
                id: row.id,
                name: row.name,
                admitted: row.admitted,
                spec,
                phase,
                members,
            };
            for (name, member) in &group.members {
                if group.is_active() || member.has_assignments() {
                    cluster.nodes.enrol(name);
                }
            }
            cluster.put_group(group);
        }
    }
}
