//! The series that come from the ledger. docs/monitoring.md lists them.

use std::collections::{BTreeMap, BTreeSet};

use ledger::views::metrics::{MetricsView, NodeMetrics};
use libpower::hostlist::expand;
use libpower::profile::ProfileId;
use libpower::protocol::meter::MeterView;
use libpower::protocol::status::{DomainView, NodeTrouble};
use libpower::protocol::sync::Mode;

use super::text::{Labels, Page};

/// Base Command Manager's name for the label.
const PROFILE: &str = "gpu_workload_power_profile";

pub fn cluster(page: &mut Page, view: &MetricsView) {
    let help = "Always 1, with the server's release.";
    let version = Labels::of("version", env!("CARGO_PKG_VERSION"));
    page.gauges("gpupower_build_info", help, [(version, 1)]);

    let help = "1 for the cluster's mode, and 0 for the others.";
    let modes = [Mode::Enforce, Mode::Observe, Mode::Pause, Mode::Restore].map(|mode| {
        let labels = Labels::of("mode", &mode.to_string());
        (labels, u8::from(mode == view.mode))
    });
    page.gauges("gpupower_mode", help, modes);

    let help = "GPUs on nodes that are neither powered down nor forgotten.";
    page.gauge("gpupower_gpus", help, view.gpus);
    let help = "What steering has taken from GPUs that draw less than their share.";
    page.gauge("gpupower_steering_lent_watts", help, view.steering.lent_w.0);
    domains(page, &view.domains);
    meters(page, &view.meters);
    let nodes = view
        .in_maintenance
        .iter()
        .map(|node| (Labels::of("node", node), 1));
    page.gauges(
        "gpupower_node_maintenance",
        "1 for each node in maintenance.",
        nodes,
    );
    shortages(page, view);
    troubled_nodes(page, "silent", "whose agent is missing", &view.silent);
    troubled_nodes(page, "faulty", "with a fault", &view.faults);
    job_profiles(page, view);
    idle_jobs(page, view);
}

fn domains(page: &mut Page, domains: &[DomainView]) {
    let help = "A domain's limit, with any cut in force.";
    let limits = by_domain(domains, |domain| domain.limit_w);
    page.gauges("gpupower_domain_limit_watts", help, limits);

    let help = "A domain's limit in the topology.";
    let ratings = by_domain(domains, |domain| domain.rated_w);
    page.gauges("gpupower_domain_rated_watts", help, ratings);

    let help = "A domain's load if every GPU beneath it drew its whole limit.";
    let charges = by_domain(domains, |domain| Some(domain.charge_w));
    let charges = charges.filter(|(_, watts)| watts.is_finite());
    page.gauges("gpupower_domain_charge_watts", help, charges);

    let help = "Base loads plus the GPUs' measured draw. Absent while any node beneath is silent.";
    let draws = by_domain(domains, |domain| domain.draw_w);
    page.gauges("gpupower_domain_draw_watts", help, draws);
}

fn by_domain(
    domains: &[DomainView],
    watts: fn(&DomainView) -> Option<f64>,
) -> impl Iterator<Item = (Labels, f64)> {
    let domains = domains.iter();
    domains.filter_map(move |domain| Some((Labels::of("domain", &domain.name), watts(domain)?)))
}

fn meters(page: &mut Page, meters: &[MeterView]) {
    let help = "What a domain's meter reads. Absent while the reading cannot be used.";
    page.gauges(
        "gpupower_meter_watts",
        help,
        by_meter(meters, |it| Some(it.reading_w?.0)),
    );

    let help = "What the base loads and the GPUs' draw came to at that reading.";
    page.gauges(
        "gpupower_meter_model_watts",
        help,
        by_meter(meters, |it| Some(it.model_w?.0)),
    );

    let help = "Each node's base load, as that reading implies it.";
    let implied = by_meter(meters, |it| Some(it.implied_base_load_w?.0));
    page.gauges("gpupower_meter_implied_base_load_watts", help, implied);

    let help = "The load that only the meter knows of, which the GPUs make room for.";
    let unknown = by_meter(meters, |it| Some(it.unknown_load_w.0));
    page.gauges("gpupower_meter_unknown_load_watts", help, unknown);

    let help = "1 while a domain's meter fails, or its reading is stale or absurd.";
    let failing = by_meter(meters, |it| Some(it.fault.is_some().into()));
    page.gauges("gpupower_meter_failing", help, failing);
}

fn by_meter(
    meters: &[MeterView],
    value: fn(&MeterView) -> Option<u32>,
) -> impl Iterator<Item = (Labels, u32)> {
    let meters = meters.iter();
    meters.filter_map(move |meter| Some((Labels::of("domain", &meter.domain), value(meter)?)))
}

fn shortages(page: &mut Page, view: &MetricsView) {
    let help = "Jobs that hold GPUs.";
    page.gauge("gpupower_running_jobs", help, view.running_jobs);
    let starved = "a GPU beneath its floor";
    let throttled = "a GPU beneath its target, and none beneath its floor";
    for (state, shortage, meaning) in [
        ("starved", &view.starved, starved),
        ("throttled", &view.throttled, throttled),
    ] {
        let help = format!("Jobs with {meaning}.");
        page.gauge(&format!("gpupower_{state}_jobs"), &help, shortage.jobs);
        let help = format!("Admins' resource groups with {meaning}.");
        let groups = shortage.admin_groups;
        page.gauge(&format!("gpupower_{state}_groups"), &help, groups);
    }
}

fn troubled_nodes(page: &mut Page, state: &str, meaning: &str, troubles: &[NodeTrouble]) {
    let mut nodes = BTreeSet::new();
    for trouble in troubles {
        nodes.extend(expand(&trouble.nodes).unwrap_or_default());
    }
    let help = format!("Nodes {meaning}.");
    page.gauge(&format!("gpupower_{state}_nodes"), &help, nodes.len());
    let help = format!("1 for each node {meaning}.");
    let series = nodes.iter().map(|node| (Labels::of("node", node), 1));
    page.gauges(&format!("gpupower_node_{state}"), &help, series);
}

fn idle_jobs(page: &mut Page, view: &MetricsView) {
    let help = "GPUs that jobs hold, and that are idle now.";
    page.gauge("gpupower_held_idle_gpus", help, view.held_idle_gpus);
    let help = "The GPUs that a running job holds, and that are idle now.";
    let series = view.idle_jobs.iter().map(|(id, job)| {
        (
            Labels::of("job_id", &id.to_string()).and("user", &job.user),
            job.gpus,
        )
    });
    page.gauges("gpupower_job_idle_gpus", help, series);
}

/// These two keep the names that Base Command Manager's users query.
fn job_profiles(page: &mut Page, view: &MetricsView) {
    let mut of_jobs = Vec::new();
    let mut of_users = BTreeMap::<(&str, ProfileId), usize>::new();
    for (id, job) in &view.profiled_jobs {
        for profile in job.profiles.iter() {
            let labels = profile_labels(&job.user, profile).and("job_id", &id.to_string());
            of_jobs.push((labels, 1));
            *of_users.entry((&job.user, profile)).or_default() += 1;
        }
    }
    let help = "1 for each running job and each workload profile enforced on its GPUs.";
    page.gauges("job_gpu_workload_power_profile_for_job_id", help, of_jobs);
    let help = "A user's running jobs that have this workload profile enforced.";
    let counts = of_users.into_iter();
    let counts = counts.map(|((user, profile), jobs)| (profile_labels(user, profile), jobs));
    page.gauges("job_gpu_workload_power_profile_for_user", help, counts);
}

fn profile_labels(user: &str, profile: ProfileId) -> Labels {
    Labels::of(PROFILE, &profile.to_string()).and("user", user)
}

pub fn gpus(page: &mut Page, nodes: &[NodeMetrics]) {
    let mut gpus = Vec::new();
    for node in nodes {
        let of_node = Labels::of("node", &node.name);
        gpus.extend(node.gpus.iter().map(|gpu| {
            let labels = of_node.and("gpu", &gpu.index.to_string());
            (labels.and("uuid", &gpu.uuid), gpu)
        }));
    }
    page.gauges(
        "gpupower_gpu_limit_watts",
        "A GPU's enforced power limit, as last read.",
        gpus.iter()
            .filter_map(|(labels, gpu)| Some((labels, gpu.limit?.0))),
    );
    page.gauges(
        "gpupower_gpu_draw_watts",
        "A GPU's measured draw. Absent while its node is silent.",
        gpus.iter()
            .filter_map(|(labels, gpu)| Some((labels, f64::from(gpu.draw?.0) / 1000.0))),
    );
    let names: Vec<String> = (0..=u8::MAX).map(|id| ProfileId(id).to_string()).collect();
    let names = &names;
    page.gauges(
        "gpupower_gpu_profile_enforced",
        "1 for each workload profile that a GPU enforces, as last read.",
        gpus.iter().flat_map(|(labels, gpu)| {
            let profiles = gpu.profiles.iter();
            profiles.map(move |id| (labels.and("profile", &names[usize::from(id.0)]), 1))
        }),
    );
}
