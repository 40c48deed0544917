//! Replays a sweep of clocks through the search of `--gpu-power-slowdown=5%`, for tests/bench/saving.py.
//!
//! Prints one line a run: the workload, the case, the controller, the shares of energy saved and of time added, and
//! the intervals until the first search had ended.

use std::collections::BTreeMap;
use std::error::Error;

use libpower::saving::{Sample, Search, SearchStage};
use serde::Deserialize;

const BOUND: f64 = 0.05;
const FIXED_MHZ: u32 = 1350;
/// A job's work, in intervals at full speed. That is an hour at the agent's default interval.
const WORK: f64 = 720.0;
const SEEDS: u64 = 5;
/// Each signal is off by up to this share, either way, before it is rounded as the driver rounds it.
const NOISE: f64 = 0.03;
/// With phases, a job pauses for 15 s after every three minutes of work, and has other work in its middle third.
const PAUSE: (f64, u32) = (36.0, 3);
const PAUSE_W: f64 = 65.0;

#[derive(Clone, Deserialize)]
struct Row {
    application: String,
    clock_mhz: u32,
    run_time_s: f64,
    power_w: f64,
    gpu_utilization: Option<f64>,
    memory_utilization: Option<f64>,
    dram_active: Option<f64>,
    fp64_active: Option<f64>,
    fp32_active: Option<f64>,
    tensor_activity: Option<f64>,
}

/// By rising clock.
struct Sweep(Vec<Row>);

impl Sweep {
    fn at(&self, ceiling: Option<u32>) -> &Row {
        let beneath = self
            .0
            .partition_point(|row| ceiling.is_none_or(|mhz| row.clock_mhz <= mhz));
        &self.0[beneath.saturating_sub(1)]
    }

    fn oracle(&self) -> Option<u32> {
        let longest_s = self.at(None).run_time_s * (1.0 + BOUND);
        let within = self.0.iter().filter(|row| row.run_time_s <= longest_s);
        let energy = |row: &Row| row.power_w * row.run_time_s;
        Some(
            within
                .min_by(|a, b| energy(a).total_cmp(&energy(b)))?
                .clock_mhz,
        )
    }
}

struct Noise(u64);

impl Noise {
    fn on(&mut self, value: f64) -> f64 {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        value * (1.0 + NOISE * ((self.0 >> 40) as f64 / f64::from(1 << 23) - 1.0))
    }

    fn sample(&mut self, row: &Row, has_gpm: bool) -> Sample {
        let mut percent = |value: Option<f64>| self.on(value.unwrap_or(0.0)).round().min(100.0);
        let (utilization, memory) = (
            percent(row.gpu_utilization),
            percent(row.memory_utilization),
        );
        let mut gpm = |share: f64| (self.on(share) * 1000.0).round() / 10.0 * f64::from(has_gpm);
        let pipes = [row.fp64_active, row.fp32_active, row.tensor_activity];
        Sample {
            clock_mhz: row.clock_mhz.into(),
            utilization,
            memory,
            pipes: gpm(pipes.into_iter().flatten().sum()),
            dram: gpm(row.dram_active.unwrap_or(0.0)),
            draw_w: self.on(row.power_w),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Controller {
    None,
    Fixed,
    Oracle,
    Nvml,
    Gpm,
}

/// Gives the energy, the time, and the time until the first search had ended.
fn run(
    own: &Sweep,
    other: Option<&Sweep>,
    controller: Controller,
    seed: u64,
) -> Result<[f64; 3], Box<dyn Error>> {
    let mut search = Search::new(1, format!("{}%", BOUND * 100.0).parse()?, 0.0);
    let mut noise = Noise(seed);
    let (mut work, mut energy, mut time, mut settled) = (0.0, 0.0, 0.0, None);
    let mut next_pause = PAUSE.0 * (1.0 - seed as f64 / SEEDS as f64);
    while work < WORK {
        if other.is_some() && work >= next_pause {
            next_pause += PAUSE.0;
            for _ in 0..PAUSE.1 {
                (energy, time) = (energy + PAUSE_W, time + 1.0);
                search.observe(
                    0,
                    Sample {
                        clock_mhz: 210.0,
                        draw_w: PAUSE_W,
                        ..Sample::default()
                    },
                );
            }
        }
        let sweep = other
            .filter(|_| (WORK / 3.0..WORK / 1.5).contains(&work))
            .unwrap_or(own);
        let row = sweep.at(match controller {
            Controller::None => None,
            Controller::Fixed => Some(FIXED_MHZ),
            Controller::Oracle => sweep.oracle(),
            Controller::Nvml | Controller::Gpm => search.setting().ceiling.map(|it| it.0),
        });
        let speed = sweep.at(None).run_time_s / row.run_time_s;
        let length = ((WORK - work) / speed).min(1.0);
        (work, energy, time) = (work + speed, energy + row.power_w * length, time + length);
        search.observe(0, noise.sample(row, controller == Controller::Gpm));
        if search.setting().stage != SearchStage::Searching {
            settled.get_or_insert(time);
        }
    }
    Ok([energy, time, settled.unwrap_or(time)])
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("name the sweep's CSV file")?;
    let mut sweeps = BTreeMap::<String, Sweep>::new();
    for row in csv::Reader::from_path(path)?.deserialize::<Row>() {
        let row = row?;
        sweeps
            .entry(row.application.clone())
            .or_insert(Sweep(Vec::new()))
            .0
            .push(row);
    }
    for sweep in sweeps.values_mut() {
        sweep.0.sort_by_key(|row| row.clock_mhz);
    }
    for ((name, own), next) in sweeps.iter().zip(sweeps.values().cycle().skip(1)) {
        for (case, other) in [("steady", None), ("phases", Some(next))] {
            for seed in 0..SEEDS {
                let [free_energy, free_time, _] = run(own, other, Controller::None, seed)?;
                for controller in [
                    Controller::Fixed,
                    Controller::Nvml,
                    Controller::Gpm,
                    Controller::Oracle,
                ] {
                    let [energy, time, settled] = run(own, other, controller, seed)?;
                    let (saved, added) = (1.0 - energy / free_energy, time / free_time - 1.0);
                    println!("{name} {case} {controller:?} {saved} {added} {settled}");
                }
            }
        }
    }
    Ok(())
}
