//! `gpupower simulate`: what a budget would cost, on a site's own job history.
//!
//! [`trace`] reads the history, `runner` replays it through the `model` under each policy, and
//! `report` and `plot` show the results.

mod model;
mod plot;
mod report;
mod runner;
pub mod trace;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use libpower::gpu::LimitRange;
use libpower::span::Span;
use libpower::topology::Topology;
use libpower::units::{Amount, Watts, parse_power};

use crate::outcome::{Failure, Outcome};
use model::filling_time_s;
use plot::BudgetSweep;
use report::Comparison;

pub use model::{
    Arrivals, BusyPattern, Phases, STEP_S, Scenario, SimCluster, Strategy, TraceJob, replay,
};

const DAY_S: f64 = 86_400.0;
/// The shortest and longest window of a saturated replay, unless `--window` is given.
const WINDOW_S: (f64, f64) = (2.0 * DAY_S, 14.0 * DAY_S);
/// The plot's budgets, in percent, and the longest window over which each is tried.
const SWEPT_BUDGETS: [u32; 7] = [40, 50, 60, 70, 80, 90, 100];
const SWEEP_WINDOW_S: f64 = DAY_S / 2.0;

const FORMATS: &str = "The trace is one of these; docs/simulate.md describes the model.
  sacct -a -X -P -S 2026-01-01 -o JobID,Submit,Start,End,AllocTRES
  gpupower jobs --json --limit 1000000
  a CSV file with the columns submission_time, duration (both in seconds) and num_gpu";

#[derive(Args)]
#[command(after_help = FORMATS)]
pub struct SimulateArgs {
    /// The job history; - reads standard input
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// How many GPUs the cluster has
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    gpus: u32,
    /// A share of the GPUs' maximum (70%), or the whole load (150kW) [default with --topology: 100%]
    #[arg(long, value_name = "POWER", required_unless_present = "topology")]
    budget: Option<Amount>,
    /// Keep the queue full, and count the work done in one window
    #[arg(long)]
    saturate: bool,
    /// That window [default: as long as the trace fills the cluster, from 2d to 14d]
    #[arg(long, value_name = "TIME", requires = "saturate")]
    window: Option<Span>,
    /// Also keep this topology's limits, with the GPUs spread evenly over its nodes
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Draw the load over time, and work against budget, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Each GPU's highest power limit
    #[arg(long, value_name = "POWER", default_value = "400W", value_parser = gpu_limit)]
    gpu_max: Watts,
    /// Each GPU's lowest power limit [default: a quarter of the highest]
    #[arg(long, value_name = "POWER", value_parser = gpu_limit)]
    gpu_min: Option<Watts>,
    /// The share of its time that a job is busy [default: 34%, as in the Acme clusters]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    busy: Option<f64>,
    /// The mean length of a busy phase [default: 5m]
    #[arg(long, value_name = "TIME")]
    phase: Option<Span>,
}

fn gpu_limit(text: &str) -> Result<Watts, &'static str> {
    match parse_power(text) {
        Ok(watts @ 10.0..=10_000.0) => Ok(Watts(watts as u32)),
        _ => Err("write watts from 10W to 10kW, such as 700W"),
    }
}

fn share(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(share @ Amount::Share(_)) => Ok(share.of(Watts(100_000)).as_f64() / 100_000.0),
        _ => Err("write a share from 1% to 100%"),
    }
}

impl SimulateArgs {
    fn cluster(&self, site: Option<&Topology>, budget: Amount) -> Result<SimCluster, Failure> {
        let max = self.gpu_max;
        let min = self.gpu_min.unwrap_or(Watts(max.0 / 4));
        if min > max {
            return Err(Failure::BadInput(format!(
                "--gpu-min {min} is above --gpu-max {max}"
            )));
        }
        let range = LimitRange { min, max };
        SimCluster::new(site, self.gpus as usize, range, budget).map_err(|error| {
            Failure::BadInput(match budget {
                Amount::Watts(Watts(n @ ..=100)) => format!("{error} (for a share, write {n}%)"),
                _ => error.to_string(),
            })
        })
    }

    fn workload(&self) -> BusyPattern {
        let usual = BusyPattern::default();
        BusyPattern {
            busy_share: self.busy.unwrap_or(usual.busy_share),
            busy_phase_s: (self.phase).map_or(usual.busy_phase_s, |span| span.0.as_secs_f64()),
        }
    }
}

pub fn run(args: SimulateArgs) -> Result<Outcome, Failure> {
    let site = args.topology.as_deref().map(host::topology::load);
    let site = site.transpose().map_err(Failure::bad_input)?;
    let cluster = args.cluster(site.as_ref(), args.budget.unwrap_or(Amount::percent(100)))?;
    let trace = trace::read(&args.trace, cluster.gpu_count()).map_err(Failure::bad_input)?;
    // Better to fail now than after the replay. A failed replay leaves an earlier plot as it is.
    let plot = args.plot.as_deref().map(open_plot).transpose()?;

    let filling_s = filling_time_s(&trace.jobs, cluster.gpu_count());
    let window_s = args.window.map_or_else(
        || (filling_s.clamp(WINDOW_S.0, WINDOW_S.1) / DAY_S).ceil() * DAY_S,
        |span| span.0.as_secs_f64(),
    );
    let scenario = Scenario {
        jobs: &trace.jobs,
        cluster: &cluster,
        workload: args.workload(),
        arrivals: if args.saturate {
            Arrivals::Saturated { window_s }
        } else {
            Arrivals::AsSubmitted
        },
    };
    let results = runner::replay_all("Replaying", &[scenario]).remove(0);

    if let Some((path, mut file)) = plot {
        let sweep = sweep(&args, site.as_ref(), scenario, window_s.min(SWEEP_WINDOW_S));
        let svg = plot::svg(&cluster, &results, &sweep);
        // A pipe has no length to set.
        file.set_len(0).ok();
        file.write_all(svg.as_bytes())
            .map_err(|error| cannot_plot(path, error))?;
    }
    let report = Comparison::new(scenario, &trace, &results, site.is_some());
    Ok(Outcome::new(&report, report.text()))
}

fn open_plot(path: &Path) -> Result<(&Path, File), Failure> {
    let file = host::links::refuse_foreign(path)
        .and_then(|()| File::options().append(true).create(true).open(path));
    Ok((path, file.map_err(|error| cannot_plot(path, error))?))
}

fn cannot_plot(path: &Path, error: std::io::Error) -> Failure {
    Failure::BadInput(format!("cannot write {}: {error}", path.display()))
}

/// Every policy's work at a range of budgets. The queue is kept full, or all work would get done.
fn sweep(
    args: &SimulateArgs,
    site: Option<&Topology>,
    like: Scenario,
    window_s: f64,
) -> BudgetSweep {
    let possible = SWEPT_BUDGETS.map(|percent| args.cluster(site, Amount::percent(percent)).ok());
    let mut clusters: Vec<SimCluster> = possible.into_iter().flatten().collect();
    clusters.push(like.cluster.clone());
    clusters.sort_by(|a, b| a.budget_w.total_cmp(&b.budget_w));
    clusters.dedup_by_key(|cluster| cluster.budget_w);
    let scenarios = Vec::from_iter(clusters.iter().map(|cluster| Scenario {
        cluster,
        arrivals: Arrivals::Saturated { window_s },
        ..like
    }));
    let results = runner::replay_all("Trying other budgets", &scenarios);
    let mut points = Vec::new();
    for (cluster, results) in clusters.iter().zip(results) {
        let whole = results.of(Strategy::Uncapped).work_gpu_h;
        let shares = Strategy::ALL.map(|strategy| results.of(strategy).work_gpu_h / whole);
        points.push((cluster.budget_w, shares));
    }
    BudgetSweep { window_s, points }
}
