//! `gpupower fit`: a what-if with no server.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use host::input::{self, Limit};
use libpower::fit::{Demand, Fit, fit};
use libpower::topology::{Description, DomainDescription, NodeDescription, Topology, Wiring};
use libpower::units::Watts;
use serde::{Deserialize, Serialize};

use crate::outcome::{Failure, Outcome};
use crate::topology::Overload;

/// More faults than this only hide the first ones.
const MOST_FAULTS: usize = 20;

const FORMAT: &str = r#"Format (docs/topology.md has every key):
  {"domains": [{"name": "rack1", "limit_w": 2000, "efficiency": 1.0, "parents": []}],
   "nodes": [{"name": "n1", "base_w": 500, "parents": ["rack1"]}],
   "gpus": [{"node": "n1", "group": "job7", "priority": 0, "floor_w": 350, "target_w": 700}]}"#;

#[derive(Args)]
#[command(after_help = FORMAT)]
pub struct FitArgs {
    /// JSON with domains, nodes and gpus; - reads standard input
    file: PathBuf,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with domains, nodes and gpus"
)]
struct Case<'a> {
    #[serde(default)]
    domains: Vec<DomainDescription>,
    nodes: Vec<NodeDescription>,
    #[serde(borrow)]
    gpus: Vec<CaseGpu<'a>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a GPU object")]
struct CaseGpu<'a> {
    #[serde(borrow)]
    node: Cow<'a, str>,
    /// A GPU without one is a group of its own.
    #[serde(borrow)]
    group: Option<GroupName<'a>>,
    /// A float, since spreadsheets write 1 as 1.0.
    #[serde(default)]
    priority: f64,
    floor_w: f64,
    target_w: f64,
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
#[serde(untagged, expecting = "group must be a name or a whole number")]
enum GroupName<'a> {
    Name(#[serde(borrow)] Cow<'a, str>),
    Number(u64),
}

#[derive(Serialize)]
struct FitOutput<'a> {
    caps_w: &'a [Watts],
    limited_by: Vec<Option<&'a str>>,
    overloaded: Vec<Overload>,
    solve_us: u128,
}

pub fn run(FitArgs { file }: FitArgs, json: bool) -> Result<Outcome, Failure> {
    let (name, bytes) = input::read_argument(&file, Limit::FIT_CASE);
    solve(bytes, json).map_err(|message| Failure::BadInput(format!("{name}: {message}")))
}

fn solve(bytes: io::Result<Vec<u8>>, json: bool) -> Result<Outcome, String> {
    let text = bytes
        .and_then(input::utf8)
        .map_err(|error| format!("cannot read it: {error}"))?;
    let case: Case = serde_json::from_str(&text)
        .map_err(|error| format!("{error}; `gpupower fit --help` shows the format"))?;

    let (domains, nodes, gpus) = (case.domains, case.nodes, case.gpus);
    let wiring =
        Wiring::try_from(Description { domains, nodes }).map_err(|faults| list(&faults.0))?;
    let demands = demands(&wiring, &gpus).map_err(|faults| list(&faults))?;

    // Parsing has only checked the input and turned its names into numbers. All arithmetic is timed.
    let started = Instant::now();
    let topology = Topology::try_from(wiring).map_err(|faults| faults.to_string())?;
    let (limits, base_loads) = (topology.limits(), topology.base_loads());
    let fit = fit(&topology, &limits, &base_loads, &demands);
    let solve_us = started.elapsed().as_nanos().div_ceil(1000);

    let answer = FitOutput::new(&topology, &fit, solve_us);
    let text = if json {
        String::new()
    } else {
        answer.text(&gpus)
    };
    Ok(Outcome::new(&answer, text).with_faults(!answer.overloaded.is_empty()))
}

fn list(faults: &[impl ToString]) -> String {
    let mut lines: Vec<String> =
        (faults.iter().take(MOST_FAULTS).map(ToString::to_string)).collect();
    if faults.len() > MOST_FAULTS {
        lines.push(format!("and {} more", faults.len() - MOST_FAULTS));
    }
    lines.join("\n  ")
}

fn demands(wiring: &Wiring, gpus: &[CaseGpu]) -> Result<Vec<Demand>, Vec<String>> {
    let mut demands: Vec<Demand> = Vec::with_capacity(gpus.len());
    let mut faults = Vec::new();
    let mut groups = FitGroups::default();
    let mut previous = None;
    for (index, gpu) in gpus.iter().enumerate() {
        match gpu.demand(wiring, &mut groups, previous) {
            Ok(demand) => {
                demands.push(demand);
                previous = Some((gpu, demand));
            }
            Err(fault) => faults.push(format!("gpus[{index}]: {fault}")),
        }
    }
    if faults.is_empty() {
        Ok(demands)
    } else {
        Err(faults)
    }
}

#[derive(Default)]
struct FitGroups<'a> {
    numbers: HashMap<&'a GroupName<'a>, u32>,
    priorities: Vec<f64>,
}

impl<'a> FitGroups<'a> {
    fn number(&mut self, gpu: &'a CaseGpu) -> u32 {
        let next = self.priorities.len() as u32;
        let number = match &gpu.group {
            Some(group) => *self.numbers.entry(group).or_insert(next),
            None => next,
        };
        if number == next {
            self.priorities.push(gpu.priority);
        }
        number
    }
}

impl CaseGpu<'_> {
    /// Neighbours mostly share their node and group, so the previous GPU spares the look-ups.
    fn demand<'a>(
        &'a self,
        wiring: &Wiring,
        groups: &mut FitGroups<'a>,
        previous: Option<(&CaseGpu, Demand)>,
    ) -> Result<Demand, String> {
        let node = match previous {
            Some((gpu, demand)) if gpu.node == self.node => demand.node,
            _ => wiring.node_id(&self.node).ok_or_else(|| {
                let name = &self.node;
                format!("unknown node {name:?}; add it to nodes or correct the name")
            })?,
        };
        let group = match previous {
            Some((gpu, demand)) if self.group.is_some() && gpu.group == self.group => demand.group,
            _ => groups.number(self),
        };
        let priority = self.priority;
        let rank = priority as u64;
        let earlier = groups.priorities[group as usize];
        if rank as f64 != priority {
            return Err(format!(
                "priority {priority} is out of range; write a whole number from 0"
            ));
        }
        if earlier != priority {
            return Err(format!(
                "priority {priority} differs from the {earlier} of earlier GPUs in group {}; a \
                 group has one priority",
                self.group_name()
            ));
        }
        let (floor, target) = self.range()?;
        Ok(Demand {
            node,
            group,
            rank,
            floor,
            target,
        })
    }

    /// The whole watts within the floor and the target.
    fn range(&self) -> Result<(Watts, Watts), String> {
        let (floor_w, target_w) = (self.floor_w, self.target_w);
        for (key, watts) in [("floor_w", floor_w), ("target_w", target_w)] {
            if !(0.0..=f64::from(u32::MAX)).contains(&watts) {
                let most = u32::MAX;
                return Err(format!("{key} {watts} is out of range; write 0 to {most}"));
            }
        }
        if floor_w > target_w {
            return Err(format!(
                "floor_w {floor_w} is above target_w {target_w}; lower the floor or raise the \
                 target"
            ));
        }
        let below_floor = floor_w as u32;
        let target = target_w as u32;
        let floor = below_floor + u32::from(f64::from(below_floor) < floor_w);
        Ok((Watts(floor.min(target)), Watts(target)))
    }

    fn group_name(&self) -> String {
        match &self.group {
            Some(GroupName::Name(name)) => name.to_string(),
            Some(GroupName::Number(number)) => number.to_string(),
            None => "-".to_owned(),
        }
    }
}

impl<'a> FitOutput<'a> {
    fn new(topology: &'a Topology, fit: &'a Fit, solve_us: u128) -> FitOutput<'a> {
        let limited_by = fit.limited_by.iter();
        FitOutput {
            caps_w: &fit.caps,
            limited_by: limited_by
                .map(|domain| domain.map(|id| topology.domains()[id.index()].name.as_str()))
                .collect(),
            overloaded: Overload::all(topology, &fit.overloaded),
            solve_us,
        }
    }

    fn text(&self, gpus: &[CaseGpu]) -> String {
        let header = [
            "NODE",
            "GROUP",
            "PRIORITY",
            "FLOOR",
            "TARGET",
            "CAP",
            "LIMITED BY",
        ];
        let rows = (gpus.iter().zip(self.caps_w).zip(&self.limited_by)).map(|((gpu, cap), by)| {
            [
                gpu.node.to_string(),
                gpu.group_name(),
                gpu.priority.to_string(),
                format!("{} W", gpu.floor_w),
                format!("{} W", gpu.target_w),
                cap.to_string(),
                by.unwrap_or_default().to_owned(),
            ]
        });
        let mut text = crate::table::table(header, rows);
        for overload in &self.overloaded {
            text += &format!("{overload}\n");
        }
        text
    }
}
