//! Whether a job may start, and the GPUs that are reserved for it until its Prolog.

#[cfg(test)]
mod tests;

use libpower::dps::{DpsStage, can_be_met};
use libpower::job::Job;
use libpower::protocol::admission::{Admission, Gpus, JobStart};
use libpower::run::Run;
use libpower::units::{SlurmIndex, Timestamp};

use crate::Ledger;
use crate::cluster::Cluster;
use crate::plan::{Reservations, Trial, WhatIf};
use crate::propagate::propagate;

pub fn admit(ledger: &mut Ledger, start: JobStart, now: Timestamp) -> Admission {
    let cluster = &ledger.cluster;
    if start.dps != DpsStage::Planned && is_repeat(cluster, &start) {
        return Admission::Admitted;
    }
    let mut run = Run {
        priority: cluster.policy.priorities.of(&start.job),
        node_count: start.nodes.len(),
        job: start.job,
        title: start.title,
        alias: start.alias,
        request: start.request,
        started: now,
        ..Run::default()
    };
    cluster.assign_pool(&mut run, &start.nodes, start.gpus != Gpus::None);
    let is_refused_by_pool = run.job_policy.refusal.is_some();
    if start.dps == DpsStage::Planned && !is_refused_by_pool {
        return Admission::AskDps {
            profiles: run.profiles(),
            bundle: run.bundle,
            priority: run.priority,
        };
    }
    if let DpsStage::Tried(outcome) = start.dps {
        run.dps = Some(outcome);
    }
    let mut reservations = match start.gpus {
        Gpus::NotAsked if is_refused_by_pool || has_budget(cluster, &run, &start.nodes) => {
            return Admission::AskForGpus;
        }
        Gpus::At(gpus) => reservations_for(cluster, &run, &gpus),
        _ => Reservations::new(),
    };

    // Slurm runs a job once at a time, so all its earlier runs are over.
    ledger.cluster.end_job(run.job.id, u32::MAX, now);
    propagate(ledger, now);
    run.id = ledger.new_group_id();

    let never_fits = objection_once_powered_up(ledger, &run, &reservations);
    reservations.retain(|node, _| !ledger.cluster.nodes[*node].absent);
    if let Some((reason, for_good)) =
        never_fits.or_else(|| objection_to(ledger, &run, &reservations))
    {
        ledger.log(now, format!("refused job {}: {reason}", run.job.id));

        ledger.cluster.jobs.refuse(run, reason.clone(), now);
        return Admission::Refused { reason, for_good };
    }
    let cluster = &mut ledger.cluster;

    let prolog_due = now + cluster.timing.lower_deadline;
    let id = cluster.jobs.start(run);
    for (node, uuids) in reservations {
        cluster.jobs.reserve(id, node, uuids, now);
        // Even a node without an agent is about to speak, through its Prolog.
        cluster.nodes.expect_until(node, prolog_due);
    }
    Admission::Admitted
}

fn is_repeat(cluster: &Cluster, start: &JobStart) -> bool {
    cluster.jobs.runs_of(start.job.id).any(|live| {
        // The server may have looked the QOS up since.
        let qos = start.job.qos.clone();
        live.ending_since.is_none()
            && Job {
                qos,
                ..live.run.job.clone()
            } == start.job
            && live.run.request == start.request
    })
}

fn has_budget(cluster: &Cluster, run: &Run, nodes: &[String]) -> bool {
    let topology = cluster.site.topology();
    cluster.pool_budget_of(run).is_some()
        || nodes.iter().any(|node| topology.node_id(node).is_some())
}

/// The job's whole GPUs on the nodes where a budget counts them.
fn reservations_for(
    cluster: &Cluster,
    run: &Run,
    gpus: &[(String, Vec<SlurmIndex>)],
) -> Reservations {
    let has_pool_budget = cluster.pool_budget_of(run).is_some();
    let mut reservations = Reservations::new();
    for (name, indices) in gpus {
        let Some(node) = cluster.nodes.named(name) else {
            continue;
        };
        if node.topology_id.is_none() && !has_pool_budget {
            continue;
        }
        for index in indices {
            if let Some(Some(device)) = node.slurm_order.get(index.0 as usize)
                && device.slice_uuid.is_none()
                && node.find(&device.gpu_uuid).is_some()
            {
                let uuids = reservations.entry(node.index).or_default();
                uuids.push(device.gpu_uuid.clone());
            }
        }
    }
    reservations
}

/// Nothing is reserved on a powered-down node, which requeues a strict job itself if the power is not there.
/// That would go on for ever with a job that can never fit.
fn objection_once_powered_up(
    ledger: &Ledger,
    run: &Run,
    gpus: &Reservations,
) -> Option<(String, bool)> {
    let has_absent_nodes = gpus.keys().any(|node| ledger.cluster.nodes[*node].absent);
    if !run.request.strict
        || !has_absent_nodes
        || Trial::new(ledger, WhatIf::JobStarts(run, gpus)).could_ever_fit(run, gpus)
    {
        return None;
    }
    let reason = "the strict job cannot have its target, which would not fit even on an idle \
                  cluster: lower --gpu-power-cap, or drop --gpu-power-strict";
    Some((reason.to_owned(), true))
}

/// Why a job may not start, and whether that is for good.
fn objection_to(ledger: &Ledger, run: &Run, reservations: &Reservations) -> Option<(String, bool)> {
    if let Some(reason) = run.job_policy.refusal.clone() {
        return Some((reason, true));
    }
    if let Some(reason) = run.dps.as_ref().and_then(|dps| dps.refusal(&run.request)) {
        return Some((reason, !can_be_met(&run.request)));
    }
    if !run.request.strict || reservations.is_empty() {
        return None;
    }
    let trial = Trial::new(ledger, WhatIf::JobStarts(run, reservations));
    let nodes = Vec::from_iter(reservations.keys().copied());
    let shortfall = trial.shortfall(&nodes, |node, gpu, _| {
        reservations[&node.index].contains(&gpu.info.uuid)
    })?;
    let for_good = !trial.could_ever_fit(run, reservations);
    let remedy = if for_good {
        "It would not fit on an idle cluster either: lower"
    } else {
        "Try again later, lower"
    };
    let reason = format!(
        "the strict job cannot have its target: {shortfall}. {remedy} --gpu-power-cap, or drop \
         --gpu-power-strict"
    );
    Some((reason, for_good))
}
