//! What `gpupower job` shows of a run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{GpuReport, Saved, Slowed};
use crate::allocation::{NodeAllocation, summary};
use crate::dps::{DpsOutcome, DpsResult};
use crate::hostlist::{fold, natural_cmp};
use crate::job::JobName;
use crate::request::Request;
use crate::run::{GroupId, Run};
use crate::text::count;
use crate::units::{Amount, JobId, Priority, StepId, Timestamp};
use crate::usage::{Bill, BillTerms, Findings, HOUR_S, Interval, Tariffs};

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
    /// Names this run of the job, where there is a server.
    pub run_id: GroupId,
    /// Present where the report is of one step alone.
    pub step: Option<StepId>,
    pub alias: Option<JobName>,
    pub name: Option<String>,
    pub restart_count: u32,
    pub user: String,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub nodes: String,
    pub state: RunState,
    pub refusal: Option<String>,
    pub started_ms: Timestamp,
    pub ended_ms: Option<Timestamp>,
    pub length_s: f64,
    /// While it runs: the oldest of the readings that its figures come from.
    pub read_ms: Option<Timestamp>,
    /// An agent of the running job has stopped reporting, so the figures end at `read_ms`.
    #[serde(default)]
    pub is_stale: bool,
    pub requested_profiles: Vec<String>,
    pub requested_cap: Option<Amount>,
    pub requested_bundle: Option<String>,
    pub requested_slowdown: Option<String>,
    pub strict: bool,
    /// What `gpupower set` has put in place of the job's options.
    pub changed_to: Option<String>,
    pub pool: Option<String>,
    pub bundle: String,
    pub priority: Priority,
    /// Absent on a cluster without DPS.
    pub dps: Option<DpsOutcome>,
    pub starved: bool,
    /// Absent if no limit was ever beneath its target.
    pub slowed: Option<Slowed>,
    /// Present for a job with a bound on its slowdown.
    pub saving: Option<Saved>,
    /// The record lacks the job's start on a node, whose Prolog was lost, or its end.
    pub partial: bool,
    /// Absent unless every GPU's energy is known.
    pub energy_j: Option<f64>,
    /// What was measured, whatever is missing.
    pub energy_at_least_j: f64,
    /// Of one GPU.
    pub mean_power_w: Option<f64>,
    pub gpu_hours: f64,
    /// The GPUs that the job hardly used, and their idle time.
    pub idle_gpus: usize,
    pub wasted_gpu_hours: f64,
    /// These two are absent without a rate, and where its energy is unknown or shared.
    pub cost: Option<f64>,
    pub co2_kg: Option<f64>,
    #[serde(flatten)]
    pub terms: BillTerms,
    pub notices: Vec<String>,
    pub gpus: Vec<GpuReport>,
}

impl RunReport {
    pub fn new(
        run: Run,
        mut allocations: Vec<NodeAllocation>,
        tariffs: &Tariffs,
        now: Timestamp,
    ) -> RunReport {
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
        let open = allocations.iter().filter(|it| it.is_open());
        let readings = open
            .flat_map(|it| &it.gpus)
            .map(|gpu| gpu.totals.last_read());
        let mut report = RunReport {
            job_id: run.job.id,
            run_id: run.id,
            step: None,
            qos: run.job.qos,
            length_s: run.ended.unwrap_or(now).since(run.started).as_secs_f64(),
            read_ms: readings.min(),
            is_stale: false,
            requested_bundle: request.bundle.map(String::from),
            slowed: None,
            saving: Saved::of(&allocations, now),
            requested_slowdown: request.slowdown.map(String::from),
            mean_power_w: None,
            gpu_hours: 0.0,
            idle_gpus: 0,
            wasted_gpu_hours: 0.0,
            cost: None,
            co2_kg: None,
            terms: BillTerms::default(),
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
        };
        report.sum_up_gpus();
        report.add_bill(&allocations, tariffs, now);
        report
    }

    /// The report of one step, if that has run. The timelines must be whole.
    pub fn of_step(
        mut run: Run,
        allocations: &[NodeAllocation],
        step: StepId,
        tariffs: &Tariffs,
        now: Timestamp,
    ) -> Option<RunReport> {
        let parts = Vec::from_iter(allocations.iter().filter_map(|it| it.of_step(step)));
        run.started = parts.iter().map(|part| part.started).min()?;
        let ends: Option<Vec<Timestamp>> = parts.iter().map(|part| Some(part.ending?.at)).collect();
        run.ended = ends.into_iter().flatten().max();
        run.node_count = 0;
        let report = RunReport::new(run, parts, tariffs, now);
        Some(RunReport {
            step: Some(step),
            ..report
        })
    }

    pub fn mark_stale(&mut self, silent_nodes: &str) {
        (self.is_stale, self.energy_j, self.cost, self.co2_kg) = (true, None, None, None);
        self.notices.insert(
            0,
            format!(
                "{silent_nodes}: the agent has stopped reporting, so the figures there are as of \
                 its last report"
            ),
        );
    }

    /// The job as Slurm shows it.
    pub fn shown_id(&self) -> JobName {
        self.alias.unwrap_or(JobName::Plain(self.job_id))
    }

    pub(super) fn sum_up_gpus(&mut self) {
        let gpus = self.gpus.iter();
        self.slowed = Slowed::worst(gpus.clone().flat_map(|gpu| &gpu.slowed));
        self.gpu_hours = gpus.clone().fold(0.0, |sum, gpu| sum + gpu.held_s) / HOUR_S;
        self.idle_gpus = gpus.clone().filter(|gpu| gpu.wasted_s > 0.0).count();
        self.wasted_gpu_hours = gpus.clone().fold(0.0, |sum, gpu| sum + gpu.wasted_s) / HOUR_S;
        let (mut joules, mut seconds) = (0.0, 0.0);
        for gpu in gpus {
            if let Some(mean_w) = gpu.mean_power_w {
                joules += mean_w * gpu.held_s;
                seconds += gpu.held_s;
            }
        }
        self.mean_power_w = (seconds > 0.0).then(|| joules / seconds);
    }

    fn add_bill(&mut self, allocations: &[NodeAllocation], tariffs: &Tariffs, now: Timestamp) {
        let times = allocations.iter().map(|it| Findings::of(it, now).0);
        let Some(whole_time) = times.clone().reduce(Interval::joined) else {
            return;
        };
        let (tariffs, notice) = tariffs.within(whole_time);
        self.notices.extend(notice.map(str::to_owned));
        self.terms = tariffs.terms();
        if self.terms.bill_includes.is_none() || self.energy_j.is_none() {
            return;
        }
        if self.gpus.iter().any(|gpu| gpu.shared) {
            let notice = "the job has no cost of its own here, because it shared a GPU; `gpupower \
                          report` divides that among its jobs";
            return self.notices.push(notice.to_owned());
        }
        let mut bill = Bill::default();
        for (allocation, time) in allocations.iter().zip(times) {
            let joules = allocation
                .gpus
                .iter()
                .map(|gpu| gpu.totals.counted_joules());
            let gpu_ms = allocation.gpus.len() as f64 * allocation.age_ms(now) as f64;
            let base_load_j = allocation
                .base_load_share
                .map(|share| f64::from(share.0) * gpu_ms / 1e6);
            bill.add(&tariffs.bill(time, joules.sum(), base_load_j));
        }
        self.notices.extend(bill.notices());
        (self.cost, self.co2_kg) = (bill.cost.value(), bill.co2_kg.value());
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
