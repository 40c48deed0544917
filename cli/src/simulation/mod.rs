//! `gpupower simulate`: what a budget would cost, on a site's own job history.
//!
//! [`trace`] reads the history, `runner` replays it through the `model` under each policy, and
//! `report` and `plot` show the results.

mod hardware;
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

use libpower::units::{Amount, Watts};

use crate::outcome::{Failure, Outcome};
use hardware::{GpuList, gpu_limit, range_up_to};
use model::filling_time_s;
use plot::BudgetSweep;
use report::Comparison;

pub use hardware::Hardware;
pub use model::{
    Arrivals, Phases, STEP_S, Scenario, SimCluster, Strategy, TraceJob, Workload, replay,
};

const DAY_S: f64 = 86_400.0;
/// The shortest and longest window of a saturated replay, unless `--window` is given.
const WINDOW_S: (f64, f64) = (2.0 * DAY_S, 14.0 * DAY_S);
/// The plot's budgets, in percent, and the longest window over which each is tried.
const SWEPT_BUDGETS: [u32; 7] = [40, 50, 60, 70, 80, 90, 100];
const SWEEP_WINDOW_S: f64 = DAY_S / 2.0;

const FORMATS: &str = "The trace is one of these; docs/simulate.md describes the model.
  sacct -a -X -P -S 2026-01-01 -o JobID,Submit,Start,End,AllocTRES
  sacct -a -X --json -S 2026-01-01
  gpupower jobs --json --limit 1000000
  a CSV file with the columns submission_time, duration (both in seconds) and num_gpu";

#[derive(Args)]
#[command(after_help = FORMATS)]
pub struct SimulateArgs {
    /// The job history; - reads standard input
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// How many GPUs the cluster has, or its models, as in h100:256,a100:128 [default: the server's GPUs and topology]
    #[arg(long, value_name = "GPUS")]
    gpus: Option<GpuList>,
    /// A share of the GPUs' maximum (70%), or the whole load (150kW) [default with a topology: 100%]
    #[arg(long, value_name = "POWER")]
    budget: Option<Amount>,
    /// Keep the queue full, and count the work done in one window
    #[arg(long)]
    saturate: bool,
    /// That window [default: as long as the trace fills the cluster, from 2d to 14d]
    #[arg(long, value_name = "TIME", requires = "saturate")]
    window: Option<Span>,
    /// Also keep this topology's limits. The GPUs of --gpus are spread evenly over its nodes
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Draw the load over time, and work against budget, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Each GPU's highest power limit, if --gpus is only a number
    #[arg(long, value_name = "POWER", default_value = "400W", value_parser = gpu_limit, requires = "gpus")]
    gpu_max: Watts,
    /// Each such GPU's lowest power limit [default: a quarter of the highest]
    #[arg(long, value_name = "POWER", value_parser = gpu_limit, requires = "gpus")]
    gpu_min: Option<Watts>,
    /// Model jobs that are all busy for this share of their time, instead of a quiet and a busy cluster [default with --phase: 34%]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    busy: Option<f64>,
    /// The mean length of those jobs' busy phases [default with --busy: 5m]
    #[arg(long, value_name = "TIME")]
    phase: Option<Span>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(share @ Amount::Share(_)) => Ok(share.of(Watts(100_000)).as_f64() / 100_000.0),
        _ => Err("write a share from 1% to 100%"),
    }
}

impl SimulateArgs {
    fn hardware(&self, config: Option<&Path>) -> Result<Hardware, Failure> {
        let site = self.topology.as_deref().map(host::topology::load);
        let site = site.transpose().map_err(Failure::bad_input)?;
        let Some(list) = &self.gpus else {
            return Hardware::of_server(site, config);
        };
        let max = self.gpu_max;
        let min = self.gpu_min.unwrap_or(range_up_to(max).min);
        if min > max {
            return Err(Failure::BadInput(format!(
                "--gpu-min {min} is above --gpu-max {max}"
            )));
        }
        Ok(Hardware::listed(site, list, LimitRange { min, max }))
    }

    fn cluster(&self, hardware: &Hardware) -> Result<SimCluster, Failure> {
        if self.budget.is_none() && hardware.site.is_none() {
            return Err(Failure::BadInput(
                "there is no limit to simulate; give --budget, such as 70% or 150kW, or --topology"
                    .to_owned(),
            ));
        }
        let budget = self.budget.unwrap_or(Amount::percent(100));
        SimCluster::new(hardware, budget).map_err(|error| {
            Failure::BadInput(match budget {
                Amount::Watts(Watts(n @ ..=100)) => format!("{error} (for a share, write {n}%)"),
                _ => error.to_string(),
            })
        })
    }

    fn workloads(&self) -> Vec<Workload> {
        if self.busy.is_none() && self.phase.is_none() {
            return vec![Workload::quiet(), Workload::busy()];
        }
        let phase_s = self.phase.map_or(300.0, |span| span.0.as_secs_f64());
        vec![Workload::custom(self.busy.unwrap_or(0.34), phase_s)]
    }
}

pub fn run(args: SimulateArgs, config: Option<&Path>) -> Result<Outcome, Failure> {
    let hardware = args.hardware(config)?;
    let cluster = args.cluster(&hardware)?;
    let trace = trace::read(&args.trace, cluster.gpu_count()).map_err(Failure::bad_input)?;
    // Better to fail now than after the replay. A failed replay leaves an earlier plot as it is.
    let plot = args.plot.as_deref().map(open_plot).transpose()?;

    let filling_s = filling_time_s(&trace.jobs, cluster.gpu_count());
    let window_s = args.window.map_or_else(
        || (filling_s.clamp(WINDOW_S.0, WINDOW_S.1) / DAY_S).ceil() * DAY_S,
        |span| span.0.as_secs_f64(),
    );
    let workloads = args.workloads();
    let scenarios = Vec::from_iter(workloads.iter().map(|workload| Scenario {
        jobs: &trace.jobs,
        cluster: &cluster,
        workload,
        arrivals: if args.saturate {
            Arrivals::Saturated { window_s }
        } else {
            Arrivals::AsSubmitted
        },
    }));
    let results = runner::replay_all("Replaying", &scenarios);

    if let Some((path, mut file)) = plot {
        let sweeps = scenarios
            .iter()
            .map(|like| sweep(&hardware, *like, window_s.min(SWEEP_WINDOW_S)));
        let svg = plot::svg(scenarios[0], &results[0], &Vec::from_iter(sweeps));
        // A pipe has no length to set.
        file.set_len(0).ok();
        file.write_all(svg.as_bytes())
            .map_err(|error| cannot_plot(path, error))?;
    }
    let report = Comparison::new(&scenarios, &results, &hardware, &trace.notes);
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
fn sweep(hardware: &Hardware, like: Scenario, window_s: f64) -> BudgetSweep {
    let possible =
        SWEPT_BUDGETS.map(|percent| SimCluster::new(hardware, Amount::percent(percent)).ok());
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
    BudgetSweep {
        workload: like.workload.name,
        window_s,
        points,
    }
}
