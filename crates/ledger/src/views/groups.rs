//! Resource groups and their operations, with dpsctl's keys.

use std::collections::BTreeMap;

use libpower::hostlist::natural_cmp;
use libpower::profile::DpsProfileId;
use libpower::protocol::groups::{GroupSpec, GroupView};
use libpower::protocol::operation::{Operation, OperationId, OperationStatus};
use libpower::run::GroupId;
use libpower::units::Watts;

use crate::gpu_ref::{GpuRef, gpus_of};
use crate::groups::Phase;
use crate::jobs::JobGroup;
use crate::{Ledger, Result};

/// The groups of admins and of jobs with GPUs, oldest first.
pub fn groups(ledger: &Ledger, only_active: bool) -> Vec<GroupView> {
    let mut views = BTreeMap::new();
    for group in ledger.cluster.groups.iter() {
        let nodes = group.members.keys().cloned().collect();
        let view = group_view(ledger, group.id, &group.spec, group.phase, nodes);
        views.insert(group.id, view);
    }
    for job in ledger.cluster.jobs.iter().filter(|job| job.has_gpus()) {
        views.insert(job.run.id, job_view(ledger, job));
    }
    let views = views.into_values();
    views
        .filter(|view| !only_active || view.activation_status == Phase::Active.name())
        .collect()
}

fn job_view(ledger: &Ledger, job: &JobGroup) -> GroupView {
    let run = &job.run;
    let spec = GroupSpec {
        external_id: run.job.id.0.into(),
        bundle: Some(run.bundle.clone()),
        priority: run.priority,
        profiles: run.request.profiles,
        shared_gpu: true,
        prs_enabled: true,
        dpm_enable: true,
    };
    let nodes = &ledger.cluster.nodes;
    let nodes = job.nodes.iter().map(|node| nodes[*node].name.clone());
    group_view(ledger, run.id, &spec, phase_of(job), nodes.collect())
}

fn phase_of(job: &JobGroup) -> Phase {
    if job.ending_since.is_some() {
        Phase::Deactivating
    } else {
        Phase::Active
    }
}

fn group_view(
    ledger: &Ledger,
    id: GroupId,
    spec: &GroupSpec,
    phase: Phase,
    mut nodes: Vec<String>,
) -> GroupView {
    nodes.sort_by(|a, b| natural_cmp(a, b));
    let mut gpus = BTreeMap::<String, Vec<_>>::new();
    let mut limit_w = Watts(0);
    for node in ledger.cluster.nodes.among(&nodes) {
        for gpu in gpus_of(ledger, node).filter(|gpu| belongs_to(gpu, id)) {
            gpus.entry(node.name.clone())
                .or_default()
                .push(gpu.entry.info.index);
            limit_w.0 += gpu.entry.configured().unwrap_or_default().0;
        }
    }
    GroupView {
        group_name: ledger.cluster.group_name(id).unwrap_or_default().to_owned(),
        external_id: spec.external_id,
        activation_status: phase.name().to_owned(),
        policy_name: String::new(),
        resource_names: nodes,
        properties: BTreeMap::from([("prs-enabled".to_owned(), spec.prs_enabled)]),
        prs_enabled: spec.prs_enabled,
        dpm_enable: spec.dpm_enable,
        priority: spec.priority,
        policy_bundle: spec.bundle.clone().unwrap_or_default(),
        shared_gpu_enable: spec.shared_gpu,
        workload_profile_ids: spec.profiles.iter().map(DpsProfileId::from).collect(),
        job_id: ledger.cluster.jobs.get(id).map(|job| job.run.job.id),
        gpus,
        limit_w,
    }
}

fn belongs_to(gpu: &GpuRef, id: GroupId) -> bool {
    let index = gpu.entry.info.index;
    let mut own = gpu.tenants().filter(|tenant| tenant.group.id == id);
    gpu.plan.demand.is_some_and(|demand| demand.group == id)
        || gpu.open_allocations().any(|open| open.group == id)
        || own.any(|it| it.member.assigned.contains(&index) || it.member.has_part_of(index))
}

pub fn operation<'a>(ledger: &'a Ledger, id: &OperationId) -> Result<&'a Operation> {
    let operation = ledger.operations.known(id)?;
    if !operation.completed
        && let Some(error) = ledger.unsaved.store_error()
    {
        refuse!("the operation goes on once gpupowerd can store again: {error}");
    }
    Ok(operation)
}

/// A group's latest operation, of one type or of any.
pub fn latest_operation(
    ledger: &Ledger,
    group: &str,
    operation_type: Option<&str>,
) -> Result<Operation> {
    let mut operations = ledger.operations.of_group(group);
    if let Some(latest) =
        operations.rfind(|it| operation_type.is_none_or(|wanted| it.operation_type == wanted))
    {
        return Ok(latest.clone());
    }
    let phase = match ledger.cluster.jobs.iter().find(|job| job.name == group) {
        Some(job) => phase_of(job).name(),
        None => ledger.cluster.admin_group_named(group)?.phase.name(),
    };
    Ok(Operation {
        operation_type: operation_type.unwrap_or("activate").to_owned(),
        completed: true,
        status: OperationStatus::ok(format!(
            "resource group {group} is {phase}; no such operation is on record"
        )),
        ..Operation::default()
    })
}
