//! All that is known of one GPU.

use libpower::protocol::gpu_details::{GpuDetails, Workload};
use libpower::units::{GpuIndex, Timestamp};

use super::gpus::gpu_view;
use crate::cluster::Cluster;
use crate::gpu_ref::{GpuRef, gpus_of};
use crate::jobs::JobGroup;
use crate::occupancy::trouble_of;
use crate::{Ledger, Result};

/// `viewer` is the uid of a caller who is no admin.
pub fn gpu_details(
    ledger: &Ledger,
    name: &str,
    index: GpuIndex,
    viewer: Option<u32>,
    now: Timestamp,
) -> Result<GpuDetails> {
    let node = ledger.cluster.nodes.known(name)?;
    let trouble = trouble_of(ledger, node, now);
    let Some(gpu) = gpus_of(ledger, node).find(|gpu| gpu.entry.info.index == index) else {
        return Err(match trouble {
            Some(trouble) if node.gpus.is_empty() => node.refusal(trouble),
            _ => node.no_such_gpu(index),
        });
    };
    let driver = node.driver.as_deref().unwrap_or_default();
    let view = gpu_view(ledger, gpu, now);
    let mut details = GpuDetails::new(view, &gpu.entry.info, driver, node.mig_info_of(gpu.entry));
    details.workloads = workloads_on(&ledger.cluster, gpu, viewer);

    details.notices.extend(trouble.map(|it| it.to_string()));
    details.notices.extend(node.problem.clone());
    details.notices.extend(node.mig_trouble());
    Ok(details)
}

fn workloads_on(cluster: &Cluster, gpu: GpuRef, viewer: Option<u32>) -> Vec<Workload> {
    let info = &gpu.entry.info;
    let open = gpu.open_allocations();
    let running = open.filter_map(|open| cluster.jobs.get(open.group));
    let mut workloads = Vec::from_iter(running.map(|job| job_workload(job, "RUNNING", viewer)));
    if let Some(job) = gpu.reserved_for() {
        workloads.push(job_workload(job, "CONFIGURING", viewer));
    }
    for tenant in gpu.tenants() {
        if tenant.owns(info.index) || tenant.member.has_part_of(info.index) {
            workloads.push(Workload {
                group: Some(tenant.group.name.clone()),
                state: tenant.group.phase.name().to_owned(),
                ..Workload::default()
            });
        }
    }
    workloads
}

/// `state` is the job's until it ends.
fn job_workload(job: &JobGroup, state: &str, viewer: Option<u32>) -> Workload {
    let run = &job.run;
    let mut workload = Workload {
        job_id: Some(run.job.id),
        group: Some(job.name.clone()),
        state: if job.ending_since.is_some() {
            "COMPLETING"
        } else {
            state
        }
        .to_owned(),
        ..Workload::default()
    };
    if viewer.is_none_or(|uid| uid == run.job.uid) {
        workload.user = Some(run.job.user.clone());
        workload.name.clone_from(&run.title);
    }
    workload
}
