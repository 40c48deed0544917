//! The comparison of the policies, as JSON and as text.

use libpower::text::count;
use libpower::units::Watts;
use serde::{Serialize, Serializer};

use super::model::{Arrivals, BusyPattern, STEP_S, Scenario, Strategy};
use super::runner::Results;
use super::trace::Trace;
use crate::display::{or_dash, seconds};
use crate::table::table;

#[derive(Serialize)]
pub struct Comparison {
    budget_w: f64,
    gpus: usize,
    gpu_max_w: Watts,
    jobs: usize,
    /// Absent unless the queue was kept full.
    window_s: Option<f64>,
    work_unit: &'static str,
    #[serde(serialize_with = "by_name")]
    policies: [PolicyRow; 6],
    /// Absent if not even one GPU fits at full power.
    steered_gain_over_fewer_gpus: Option<f64>,
    notes: Vec<String>,
    assumptions: Vec<String>,
}

#[derive(Serialize)]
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

impl Comparison {
    pub fn new(scenario: Scenario, trace: &Trace, results: &Results, has_site: bool) -> Comparison {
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
        let steered = policies[Strategy::Steered as usize].work_done;
        let gain = steered / policies[Strategy::FewerGpus as usize].work_done - 1.0;
        Comparison {
            budget_w: scenario.cluster.budget_w,
            gpus: scenario.cluster.gpu_count(),
            gpu_max_w: scenario.cluster.range.max,
            jobs: trace.jobs.len(),
            window_s: match scenario.arrivals {
                Arrivals::Saturated { window_s } => Some(window_s),
                Arrivals::AsSubmitted => None,
            },
            work_unit: "GPU-hours at full power",
            policies,
            steered_gain_over_fewer_gpus: Some(rounded(gain)).filter(|gain| gain.is_finite()),
            notes: trace.notes.clone(),
            assumptions: assumptions(scenario, has_site),
        }
    }

    pub fn text(&self) -> String {
        let arrivals = self.window_s.map_or_else(
            || "as they were submitted".to_owned(),
            |window_s| format!("with the queue kept full for {}", seconds(window_s)),
        );
        let mut text = format!(
            "A model of {} on {} of {} within {:.1} kW, {arrivals}\n\n",
            count(self.jobs, "job"),
            count(self.gpus, "GPU"),
            self.gpu_max_w,
            self.budget_w / 1e3
        );
        let whole = self.policies[Strategy::Uncapped as usize].work_done;
        let rows = Strategy::ALL.map(|strategy| {
            let row = &self.policies[strategy as usize];
            [
                strategy.to_string(),
                row.gpus.to_string(),
                format!("{:.1}", row.work_done),
                format!("{:.1}", row.work_done / whole * 100.0),
                format!("{:.1}", row.energy_kwh),
                or_dash(row.mean_slowdown.map(|mean| format!("{mean:.3}"))),
                or_dash(row.p99_slowdown.map(|p99| format!("{p99:.3}"))),
                format!("{:.1}", row.peak_w / 1e3),
            ]
        });
        #[rustfmt::skip]
        let header = ["POLICY", "GPUS", "WORK GPU-h", "WORK %", "ENERGY kWh", "SLOWDOWN", "P99", "PEAK kW"];
        text += &table(header, rows);
        text += &match (self.window_s, self.steered_gain_over_fewer_gpus) {
            (_, None) => "\nNot even one GPU fits at full power.\n".to_owned(),
            (Some(_), Some(gain)) => {
                let percent = gain * 100.0;
                format!("\nWork of steered against fewer-gpus: {percent:+.1}%\n")
            }
            (None, _) => "\nEvery job runs to its end, so the cost shows as slowdown. --saturate \
                          compares work.\n"
                .to_owned(),
        };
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

fn assumptions(scenario: Scenario, has_site: bool) -> Vec<String> {
    let range = scenario.cluster.range;
    let workload = scenario.workload;
    let distribution = if workload.busy_share == BusyPattern::default().busy_share {
        "That reproduces the draw of the Acme clusters, idle GPUs included, so busier jobs gain \
         less (--busy)."
    } else {
        "The draw within a phase comes from the Acme clusters."
    };
    let load = if has_site {
        format!(
            "Power is the load at the top of the topology, with its losses and {:.1} kW of base \
             load.",
            scenario.cluster.base_w / 1e3
        )
    } else {
        "Power is that of the GPUs alone.".to_owned()
    };
    let scheduling = match scenario.arrivals {
        Arrivals::AsSubmitted => {
            "Jobs start in order where they fit. Slowdown is the time from submission to the end, \
             against uncapped."
        }
        Arrivals::Saturated { .. } => {
            "Jobs run back to back, in the trace's mix of sizes. Slowdown is running time alone, \
             against uncapped."
        }
    };
    vec![
        format!(
            "All GPUs take limits of {} to {}, and all jobs have one priority and the MaxLPS \
             bundle. {load}",
            range.min, range.max
        ),
        "The trace gives only each job's submission, GPUs and length, which is taken to be at \
         full power."
            .to_owned(),
        format!(
            "A job is busy {:.0}% of the time, in independent phases of {} on average (--phase; \
             this length is a guess).",
            workload.busy_share * 100.0,
            seconds(workload.busy_phase_s)
        ),
        distribution.to_owned(),
        "Speed under a limit follows one of five measured training curves, at the pace of the \
         job's slowest GPU."
            .to_owned(),
        format!(
            "Steering sees only each GPU's limit and its draw (±2%), one step of {STEP_S} s late. \
             No GPU exceeds its limit."
        ),
        scheduling.to_owned(),
    ]
}
