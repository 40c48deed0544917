//! A small site for the parts' unit tests: nodes of two 200-700 W GPUs under one rack.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use libpower::allocation::{AllocatedGpu, AllocationId, NodeAllocation};
use libpower::gpu::{Gpu, GpuSettings, Inventory, LimitRange, Reading, SlurmDevice};
use libpower::job::Job;
use libpower::policy::{Policy, Priorities};
use libpower::protocol::admission::{Gpus, JobStart};
use libpower::protocol::entity::Entity;
use libpower::protocol::groups::{GroupChange, GroupSpec, Terms};
use libpower::protocol::operation::Operation;
use libpower::protocol::sync::{GpuState, NodeReport};
use libpower::topology::Topology;
use libpower::units::{Amount, GpuIndex, JobId, Milliwatts, SlurmIndex, Timestamp, Watts};
use serde_json::json;

use crate::{Actor, AdminCommand, HistoryLookup, Ledger, Result, Stored, Timing, rows, views};

pub const NOW: Timestamp = Timestamp(1_000_000);
pub const ADMIN: Actor = Actor {
    name: "root",
    now: NOW,
};
pub const NODES: [&str; 2] = ["n1", "n2"];
pub const TIMING: Timing = Timing {
    lower_deadline: Duration::from_secs(5),
    silent_after: Duration::from_secs(20),
    steering_step: None,
};

pub fn later(seconds: u64) -> Timestamp {
    NOW + Duration::from_secs(seconds)
}

/// Idle GPUs stay at their minimum, so that every watt that moves is a job's.
pub fn policy() -> Policy {
    let idle_limit = Some(Amount::Watts(Watts(200)));
    Policy::new(BTreeMap::new(), None, idle_limit, Priorities::default()).unwrap()
}

pub fn rack(limit_w: u32) -> Topology {
    let nodes = NODES.map(|name| json!({"name": name, "base_w": 0, "parents": ["rack"]}));
    serde_json::from_value(
        json!({"domains": [{"name": "rack", "limit_w": limit_w}], "nodes": nodes}),
    )
    .unwrap()
}

pub fn inventory(uuids: &[&str]) -> Inventory {
    let mut inventory = Inventory::default();
    for (uuid, index) in uuids.iter().zip(0..) {
        inventory.gpus.push(Gpu {
            index: GpuIndex(index),
            uuid: (*uuid).to_owned(),
            range: Some(LimitRange {
                min: Watts(200),
                max: Watts(700),
            }),
            ..Gpu::default()
        });
        inventory.slurm_order.push(Some(SlurmDevice {
            gpu_uuid: (*uuid).to_owned(),
            slice_uuid: None,
        }));
    }
    inventory
}

/// An agent's report of GPUs that were found at 700 W and are at these limits now.
pub fn report(node: &str, limits: [u32; 2]) -> NodeReport {
    let uuids = [0, 1].map(|index| format!("{node}/{index}"));
    let gpus = uuids.iter().zip(limits).map(|(uuid, limit)| GpuState {
        uuid: uuid.clone(),
        reading: Some(Reading {
            settings: GpuSettings {
                limit: Some(Milliwatts(limit * 1000)),
                ..GpuSettings::default()
            },
            ..Reading::default()
        }),
        found_limit: Some(Watts(700)),
        max_pending_limit: Watts(limit),
        ..GpuState::default()
    });
    NodeReport {
        node: node.to_owned(),
        from_agent: true,
        inventory: Some(inventory(&[&uuids[0], &uuids[1]])),
        gpus: gpus.collect(),
        ..NodeReport::default()
    }
}

pub fn job(id: u32) -> Job {
    Job {
        id: JobId(id),
        ..Job::default()
    }
}

/// A job with both GPUs of a node.
pub fn job_start(id: u32, node: &str) -> JobStart {
    JobStart {
        job: job(id),
        nodes: vec![node.to_owned()],
        gpus: Gpus::At(vec![(node.to_owned(), vec![SlurmIndex(0), SlurmIndex(1)])]),
        ..JobStart::default()
    }
}

pub fn allocation(id: u32, uuid: &str) -> NodeAllocation {
    NodeAllocation {
        id: AllocationId(format!("{id} on {uuid}")),
        job: job(id),
        gpus: vec![AllocatedGpu {
            uuid: uuid.to_owned(),
            ..AllocatedGpu::default()
        }],
        ..NodeAllocation::default()
    }
}

/// Both nodes rest at 200 W a GPU, and all effects have been taken.
pub fn idle_site(rack_w: u32) -> Ledger {
    let mut ledger = Ledger::new(Stored::default(), policy(), TIMING, NOW);
    ledger.set_topology(rack(rack_w), ADMIN);
    for node in NODES {
        take(&mut ledger, report(node, [200, 200]));
    }
    obey(&mut ledger);
    ledger
}

/// What a restart finds, apart from the operations.
pub fn stored(ledger: &Ledger) -> Stored {
    let cluster = &ledger.cluster;
    let of_jobs = cluster.jobs.iter().map(|it| it.run.id);
    let groups = of_jobs.chain(cluster.groups.iter().map(|it| it.id));
    Stored {
        site: rows::site(ledger),
        nodes: Vec::from_iter(cluster.nodes.iter().map(|it| rows::node(ledger, it.index))),
        groups: groups.flat_map(|id| rows::group(ledger, id)).collect(),
        newest_generation: ledger.gate.newest_generation(),
        ..Stored::default()
    }
}

pub fn take(ledger: &mut Ledger, report: NodeReport) {
    let Ok(()) = ledger.take_report(report, NOW, |_| {
        Ok::<_, Infallible>(HistoryLookup::New(Vec::new()))
    });
}

pub fn grants(ledger: &Ledger, node: &str) -> [u32; 2] {
    let grants = views::desired_state(ledger, node).grants;
    [0, 1].map(|index| grants[index].limit.0)
}

/// The node acknowledges its desired state, and reports these limits.
pub fn read_back(ledger: &mut Ledger, node: &str, limits: [u32; 2]) {
    let generation = views::desired_state(ledger, node).generation;
    take(
        ledger,
        NodeReport {
            generation,
            ..report(node, limits)
        },
    );
}

/// Lets both nodes follow their grants until nothing moves any more.
pub fn obey(ledger: &mut Ledger) {
    ledger.tick(NOW);
    while !ledger.settle(NOW).reissued.is_empty() {
        for node in NODES {
            read_back(ledger, node, grants(ledger, node));
        }
        ledger.tick(NOW);
    }
}

pub fn change_group(ledger: &mut Ledger, change: GroupChange, terms: Terms) -> Result<Operation> {
    ledger.apply(
        AdminCommand::ChangeGroup {
            name: "lab".to_owned(),
            change,
            terms,
        },
        ADMIN,
    )
}

/// Makes the inactive group `lab`, with all of a node.
pub fn create_group(ledger: &mut Ledger, node: &str) {
    let spec = GroupSpec {
        dpm_enable: true,
        ..GroupSpec::default()
    };
    for change in [
        GroupChange::Create(spec),
        GroupChange::Add(Entity::parse_list(node).unwrap()),
    ] {
        change_group(ledger, change, Terms::default()).unwrap();
    }
}
