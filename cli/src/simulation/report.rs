//! The comparison of the policies, as JSON and as text.

use libpower::text::count;
use libpower::units::Watts;
use serde::{Serialize, Serializer};

use super::Hardware;
use super::model::{Arrivals, STEP_S, Scenario, Strategy};
use super::runner::Results;
use crate::display::{or_dash, printable, seconds};
use crate::table::table;

#[derive(Serialize)]
pub struct Comparison {
    budget_w: f64,
    binding_domains: Vec<String>,
    gpus: usize,
    /// Of the largest model.
    gpu_max_w: Watts,
    gpu_models: Vec<GpuModel>,
    jobs: usize,
    /// Absent unless the queue was kept full.
    window_s: Option<f64>,
    work_unit: &'static str,
    /// The first of `scenarios`.
    #[serde(flatten)]
    first: Compared,
    scenarios: Vec<Compared>,
    notes: Vec<String>,
    assumptions: Vec<String>,
}

#[derive(Serialize)]
struct GpuModel {
    count: usize,
    min_w: Watts,
    max_w: Watts,
}

/// The policies on one workload.
#[derive(Clone, Serialize)]
struct Compared {
    workload: &'static str,
    busy_share: f64,
    #[serde(serialize_with = "by_name")]
    policies: [PolicyRow; 6],
    steered_gain_over_equal_cap: f64,
    /// Absent if not even one GPU fits at full power.
    steered_gain_over_fewer_gpus: Option<f64>,
}

#[derive(Clone, Serialize)]
struct PolicyRow {
    work_done: f64,
    energy_kwh: f64,
    mean_slowdown: Option<f64>,
    p99_slowdown: Option<f64>,
    peak_w: f64,
    peak_charge_w: f64,
    gpus: usize,
    jobs_finished: usize,
    length_s: f64,
}

fn by_name<S: Serializer>(rows: &[PolicyRow; 6], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(Strategy::ALL.iter().map(Strategy::to_string).zip(rows))
}

/// Leaves out the digits that only float error fills.
fn rounded(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

impl Compared {
    fn new(scenario: &Scenario, results: &Results) -> Compared {
        let policies = Strategy::ALL.map(|strategy| {
            let result = results.of(strategy);
            let slowdowns = result.slowdowns(results.of(Strategy::Uncapped), scenario.arrivals);
            PolicyRow {
                work_done: rounded(result.work_gpu_h),
                energy_kwh: rounded(result.energy_kwh),
                mean_slowdown: slowdowns.map(|all| rounded(all.mean)),
                p99_slowdown: slowdowns.map(|all| rounded(all.p99)),
                peak_w: result.peak_w.round(),
                peak_charge_w: result.peak_charge_w.round(),
                gpus: result.gpus,
                jobs_finished: result.jobs_finished,
                length_s: result.length_s,
            }
        });
        let work = |strategy: Strategy| policies[strategy as usize].work_done;
        let gain = |over| rounded(work(Strategy::Steered) / work(over) - 1.0);
        Compared {
            workload: scenario.workload.name,
            busy_share: rounded(scenario.workload.busy_share()),
            steered_gain_over_equal_cap: gain(Strategy::EqualCap),
            steered_gain_over_fewer_gpus: Some(gain(Strategy::FewerGpus))
                .filter(|it| it.is_finite()),
            policies,
        }
    }

    fn of(&self, strategy: Strategy) -> &PolicyRow {
        &self.policies[strategy as usize]
    }
}

impl Comparison {
    /// The scenarios differ only in their workload.
    pub fn new(
        scenarios: &[Scenario],
        results: &[Results],
        hardware: &Hardware,
        trace_notes: &[String],
    ) -> Comparison {
        let compared = Vec::from_iter(
            scenarios
                .iter()
                .zip(results)
                .map(|(it, results)| Compared::new(it, results)),
        );
        let Scenario {
            cluster,
            jobs,
            arrivals,
            ..
        } = scenarios[0];
        let models = cluster.models().into_iter();
        let gpu_models = Vec::from_iter(models.map(|((min_w, max_w), count)| GpuModel {
            count,
            min_w,
            max_w,
        }));
        Comparison {
            budget_w: cluster.budget_w,
            binding_domains: cluster.binding_domains.clone(),
            gpus: cluster.gpu_count(),
            gpu_max_w: gpu_models
                .iter()
                .map(|it| it.max_w)
                .max()
                .unwrap_or_default(),
            jobs: jobs.len(),
            window_s: match arrivals {
                Arrivals::Saturated { window_s } => Some(window_s),
                Arrivals::AsSubmitted => None,
            },
            work_unit: "GPU-hours at full power",
            first: compared[0].clone(),
            scenarios: compared,
            notes: [&hardware.notes, trace_notes].concat(),
            assumptions: assumptions(scenarios[0], &gpu_models, hardware.site.is_some()),
            gpu_models,
        }
    }

    /// One figure for each workload.
    fn side_by_side(&self, figure: impl Fn(&Compared) -> String) -> String {
        Vec::from_iter(self.scenarios.iter().map(figure)).join(" / ")
    }

    fn heading(&self) -> String {
        let models = self
            .gpu_models
            .iter()
            .map(|it| format!("{} of {}", count(it.count, "GPU"), it.max_w));
        let mut text = format!(
            "A model of {} on {} within {:.1} kW",
            count(self.jobs, "job"),
            Vec::from_iter(models).join(" and "),
            self.budget_w / 1e3
        );
        let names =
            printable(&self.binding_domains[..self.binding_domains.len().min(3)].join(", "));
        match self.binding_domains.len() {
            0 => {}
            1..=3 => text += &format!(", held back by the limit of {names}"),
            more => text += &format!(", held back by the limits of {names} and {} more", more - 3),
        }
        match self.window_s {
            Some(window_s) => {
                text += &format!(", with the queue kept full for {}\n", seconds(window_s))
            }
            None => text += ", as they were submitted\n",
        }
        let workloads = self.side_by_side(|it| {
            format!(
                "a {} cluster, whose jobs are {:.0}% busy",
                it.workload,
                it.busy_share * 100.0
            )
        });
        format!("{text}Each figure is for {workloads}\n\n")
    }

    fn verdict(&self) -> String {
        if self.first.steered_gain_over_fewer_gpus.is_none() {
            return "Not even one GPU fits at full power.\n".to_owned();
        }
        if self.window_s.is_none() {
            return "Every job runs to its end, so the cost shows as slowdown. --saturate compares work.\n".to_owned();
        }
        let percent = |gain: f64| format!("{:+.1}%", gain * 100.0);
        format!(
            "Work of steered against equal-cap:  {}\nWork of steered against fewer-gpus: {}\n",
            self.side_by_side(|it| percent(it.steered_gain_over_equal_cap)),
            self.side_by_side(|it| or_dash(it.steered_gain_over_fewer_gpus.map(percent))),
        )
    }

    pub fn text(&self) -> String {
        let rows = Strategy::ALL.map(|strategy| {
            let cell =
                |figure: fn(&PolicyRow) -> String| self.side_by_side(|it| figure(it.of(strategy)));
            [
                strategy.to_string(),
                self.first.of(strategy).gpus.to_string(),
                cell(|row| format!("{:.1}", row.work_done)),
                self.side_by_side(|it| {
                    let whole = it.of(Strategy::Uncapped).work_done;
                    format!("{:.1}", it.of(strategy).work_done / whole * 100.0)
                }),
                cell(|row| format!("{:.1}", row.energy_kwh)),
                cell(|row| or_dash(row.mean_slowdown.map(|mean| format!("{mean:.3}")))),
                cell(|row| or_dash(row.p99_slowdown.map(|p99| format!("{p99:.3}")))),
                cell(|row| format!("{:.1}", row.peak_w / 1e3)),
            ]
        });
        #[rustfmt::skip]
        let header = ["POLICY", "GPUS", "WORK GPU-h", "WORK %", "ENERGY kWh", "SLOWDOWN", "P99", "PEAK kW"];
        let mut text = format!(
            "{}{}\n{}",
            self.heading(),
            table(header, rows),
            self.verdict()
        );
        for note in &self.notes {
            text += &format!("Note: {note}\n");
        }
        text += "\nThe model's assumptions:\n";
        for assumption in &self.assumptions {
            text += &format!("- {assumption}\n");
        }
        text
    }
}

fn assumptions(scenario: Scenario, models: &[GpuModel], has_site: bool) -> Vec<String> {
    let ranges = Vec::from_iter(
        models
            .iter()
            .map(|it| format!("{} to {}", it.min_w, it.max_w)),
    );
    let load = if has_site {
        let base_kw = scenario.cluster.base_w / 1e3;
        format!(
            "Power is the load at the top of the topology, with its losses and {base_kw:.1} kW of base load."
        )
    } else {
        "Power is that of the GPUs alone.".to_owned()
    };
    let jobs = if scenario.workload.name == "custom" {
        "All jobs alternate between work and pauses as --busy and --phase say, independently of each other."
    } else {
        "A job is steady training, training with checkpoints or with stalls, light work, or idle. The quiet cluster \
         draws what the Acme clusters did, and the busy one runs almost only training. Most sites lie between them."
    };
    let scheduling = match scenario.arrivals {
        Arrivals::AsSubmitted => {
            "Jobs start in order where they fit. Slowdown is the time from submission to the end, against uncapped."
        }
        Arrivals::Saturated { .. } => {
            "Jobs run back to back, in the trace's mix of sizes. Slowdown is running time alone, against uncapped."
        }
    };
    vec![
        format!(
            "GPUs take limits of {}. Any job runs on any GPU, and all have one priority and the MaxLPS bundle. {load}",
            ranges.join(", or of ")
        ),
        "The trace gives only each job's submission, GPUs and length, which is taken to be at full power.".to_owned(),
        jobs.to_owned(),
        "Speed under a limit follows one of six measured LLM jobs, at the pace of the job's slowest GPU.".to_owned(),
        format!(
            "Steering sees each GPU's limit, whether its clock is held down, and its mean draw, which is 2% off and \
             lags by 1 s. It acts one step of {STEP_S} s late. No GPU exceeds its limit."
        ),
        scheduling.to_owned(),
    ]
}
