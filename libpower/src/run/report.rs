//! What `gpupower job` shows of a run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Run;
use crate::allocation::{AllocatedGpu, NodeAllocation, summary};
use crate::counters::Gap;
use crate::dps::{DpsOutcome, DpsResult};
use crate::hostlist::{fold, natural_cmp};
use crate::job::JobName;
use crate::request::Request;
use crate::text::count;
use crate::units::{Amount, GpuIndex, JobId, Priority, StepId, Timestamp, Watts};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Running,
    Ended,
    Refused,
}

/// What `gpupower job` shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct RunReport {
    pub job_id: JobId,
    pub alias: Option<JobName>,
    pub name: Option<String>,
    pub restart_count: u32,
    pub user: String,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub nodes: String,
    pub state: RunState,
    pub refusal: Option<String>,
    pub started_ms: Timestamp,
    pub ended_ms: Option<Timestamp>,
    pub requested_profiles: Vec<String>,
    pub requested_cap: Option<Amount>,
    pub strict: bool,
    /// What `gpupower set` has put in place of the job's options.
    pub changed_to: Option<String>,
    pub pool: Option<String>,
    pub bundle: String,
    pub priority: Priority,
    /// Absent on a cluster without DPS.
    pub dps: Option<DpsOutcome>,
    pub starved: bool,
    /// The record lacks the job's start on a node, whose Prolog was lost, or its end.
    pub partial: bool,
    /// Absent unless every GPU's energy is known.
    pub energy_j: Option<f64>,
    /// What was measured, whatever is missing.
    pub energy_at_least_j: f64,
    pub notices: Vec<String>,
    pub gpus: Vec<GpuReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GpuReport {
    pub node: String,
    pub index: GpuIndex,
    pub uuid: String,
    pub model: String,
    pub requested_profiles: Vec<String>,
    pub enforced_profiles: Vec<String>,
    pub target_w: Option<Watts>,
    /// The last limit enforced in the job.
    pub limit_w: Option<Watts>,
    pub energy_j: Option<f64>,
    /// Why `energy_j` is absent.
    pub energy_gap: Option<Gap>,
    /// `energy_j` is this GPU's part of its Grace module's, with the CPU and memory.
    pub energy_is_of_module: bool,
    /// The limit of the GPU's whole Grace module.
    pub module_limit_w: Option<Watts>,
    /// The figures are those of a whole GPU that other jobs may have used too.
    pub shared: bool,
    pub mean_power_w: Option<f64>,
    pub throttled_s: Option<f64>,
    pub starved: bool,
    pub timeline: Vec<PeriodReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PeriodReport {
    pub from_ms: Timestamp,
    pub duration_s: f64,
    pub limit_w: Option<Watts>,
    pub enforced_profiles: Vec<String>,
    pub reason: String,
    /// The step whose own options were in force.
    pub step: Option<StepId>,
    pub energy_j: Option<f64>,
}

impl RunReport {
    pub fn new(run: Run, mut allocations: Vec<NodeAllocation>, now: Timestamp) -> RunReport {
        allocations.sort_by(|a, b| natural_cmp(&a.node, &b.node));
        let mut gpus = Vec::new();
        let mut energy_at_least_j = 0.0;
        for allocation in &allocations {
            for gpu in &allocation.gpus {
                gpus.push(GpuReport::new(allocation, gpu, now));
                energy_at_least_j += gpu.totals.counted_joules();
            }
        }
        let mut of_nodes = allocations
            .iter()
            .filter_map(|it| it.job_policy.refusal.clone());
        let refusal = run.refusal.or(run.job_policy.refusal).or(of_nodes.next());
        let refusal = refusal.or_else(|| allocations.iter().find_map(lack_of_power));
        let unheard = run.node_count.saturating_sub(allocations.len());
        let every_gpu_known =
            !gpus.is_empty() && unheard == 0 && allocations.iter().all(|it| !it.has_unknown_gpus);
        // An adopted job's options may have come only with its first task.
        let request = match allocations.iter().find(|allocation| allocation.adopted) {
            Some(allocation) if run.request == Request::NONE => allocation.request,
            _ => run.request,
        };
        let mut notices = notices(&allocations);
        if unheard > 0 && refusal.is_none() {
            let nodes = count(unheard, "node");
            notices.push(format!("{nodes} of the job did not report"));
        }
        let heard = allocations.iter().filter_map(|it| it.dps.as_ref());
        let heard = heard.min_by_key(|dps| dps.result == DpsResult::Unknown);
        RunReport {
            job_id: run.job.id,
            dps: run.dps.or(heard.cloned()),
            alias: run.alias,
            name: run.title,
            restart_count: run.job.restart_count,
            user: run.job.user,
            account: run.job.account,
            partition: run.job.partition,
            nodes: fold(allocations.iter().map(|allocation| &allocation.node)),
            state: match (&refusal, run.ended) {
                (Some(_), _) => RunState::Refused,
                (None, Some(_)) => RunState::Ended,
                (None, None) => RunState::Running,
            },
            refusal,
            started_ms: run.started,
            ended_ms: run.ended,
            requested_profiles: request.profiles.names(),
            requested_cap: request.cap,
            strict: request.strict,
            changed_to: run.job_policy.replacement.map(|it| it.to_string()),
            pool: run.pool,
            bundle: run.bundle,
            priority: run.priority,
            partial: allocations.iter().any(NodeAllocation::is_partial),
            starved: gpus.iter().any(|gpu| gpu.starved),
            energy_j: if every_gpu_known {
                gpus.iter().map(|gpu| gpu.energy_j).sum()
            } else {
                None
            },
            energy_at_least_j,
            notices,
            gpus,
        }
    }
}

/// Why a node has stopped a strict job that PrologSlurmctld let through.
fn lack_of_power(allocation: &NodeAllocation) -> Option<String> {
    if allocation.is_open() || !allocation.must_wait_for_power() {
        return None;
    }
    let why = summary::warnings(allocation).into_iter().next()?;
    Some(format!(
        "the strict job could not have its power on {} at this try: {why}",
        allocation.node
    ))
}

/// Each notice once, behind the nodes that it concerns.
fn notices(allocations: &[NodeAllocation]) -> Vec<String> {
    let mut nodes_by_notice = BTreeMap::<String, Vec<&str>>::new();
    for allocation in allocations {
        let warnings = summary::warnings(allocation);
        for notice in warnings.into_iter().chain(allocation.caveats()) {
            let nodes = nodes_by_notice.entry(notice).or_default();
            nodes.push(&allocation.node);
        }
    }
    let notices = nodes_by_notice.into_iter();
    Vec::from_iter(notices.map(|(notice, nodes)| format!("{}: {notice}", fold(nodes))))
}

impl GpuReport {
    fn new(allocation: &NodeAllocation, gpu: &AllocatedGpu, now: Timestamp) -> GpuReport {
        let end = allocation.ending.map_or(now, |ending| ending.at);
        let mut timeline = Vec::with_capacity(gpu.timeline.len());
        for (at, period) in gpu.timeline.iter().enumerate() {
            let (until, joules_after) = match gpu.timeline.get(at + 1) {
                Some(next) => (next.from, next.joules_before),
                None => (end, gpu.totals.joules().ok()),
            };
            let joules = period.joules_before.zip(joules_after);
            timeline.push(PeriodReport {
                from_ms: period.from,
                duration_s: until.since(period.from).as_secs_f64(),
                limit_w: period.limit,
                enforced_profiles: period.profiles.names(),
                reason: period.cause.to_string(),
                step: period.step,
                energy_j: joules.map(|(before, after)| after - before),
            });
        }
        GpuReport {
            node: allocation.node.clone(),
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            model: gpu.model.clone(),
            requested_profiles: allocation.request.profiles.names(),
            enforced_profiles: gpu.latest().map_or(Vec::new(), |it| it.profiles.names()),
            target_w: gpu.target,
            limit_w: gpu.latest().and_then(|period| period.limit),
            energy_j: gpu.totals.joules().ok(),
            energy_gap: gpu.totals.joules().err(),
            energy_is_of_module: gpu.module.is_some_and(|module| module.has_the_counter),
            module_limit_w: gpu.module_limit,
            shared: gpu.shared,
            mean_power_w: gpu.totals.mean_watts(),
            throttled_s: gpu.totals.throttled().map(|time| time.as_secs_f64()),
            starved: gpu.starved,
            timeline,
        }
    }
}
