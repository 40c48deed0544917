//! `gpupower topology validate`.

use std::collections::HashMap;
use std::path::Path;

use host::topology::{DpsFiles, TopologyError, TopologyFinding};
use libpower::hostlist::fold;
use libpower::topology::{Concern, SlurmNodes, concerns};
use serde::Serialize;

use super::concern_lines;
use super::floors::{self, FloorCheck};
use crate::outcome::{Failure, Outcome};

#[derive(Default, Serialize)]
struct Validation {
    valid: bool,
    faults: Vec<TopologyFinding>,
    warnings: Vec<TopologyFinding>,
    concerns: Vec<Concern>,
    #[serde(flatten)]
    floors: Option<FloorCheck>,
}

/// `reported_floors` has the sum of each node's GPUs' floors. It outranks the device specs.
pub fn run(
    path: &Path,
    others: DpsFiles,
    reported_floors: &HashMap<String, f64>,
    slurm: Option<&SlurmNodes>,
) -> Result<Outcome, Failure> {
    let file = match host::topology::read(path, others) {
        Ok(file) => file,
        Err(TopologyError::Faults(faults)) => {
            let text = faults.iter().map(|fault| format!("{fault}\n")).collect();
            let report = Validation {
                faults,
                ..Validation::default()
            };
            return Ok(Outcome::new(&report, text).with_faults(true));
        }
        Err(unreadable) => return Err(Failure::bad_input(unreadable)),
    };
    let topology = &file.topology;
    let floors: Vec<Option<f64>> = (topology.nodes().iter().zip(floors::from_specs(&file)))
        .map(|(node, specified)| reported_floors.get(&node.name).copied().or(specified))
        .collect();
    let check = FloorCheck::new(topology, &floors);
    let with_gpus = reported_floors.iter().filter(|(_, floors)| **floors > 0.0);
    let reporting = with_gpus.map(|(node, _)| node);
    let concerns = concerns(topology, slurm, reporting, &fold(&file.without_base_load));

    let warnings = file.warnings.iter();
    let mut text: String = warnings.map(|w| format!("warning: {w}\n")).collect();
    text += &concern_lines(&concerns);
    text += &format!(
        "{} is valid (domains: {}, nodes: {}).\n{check}",
        path.display(),
        topology.domains().len(),
        topology.nodes().len()
    );
    let overloaded = check.floors_fit == Some(false);
    let report = Validation {
        valid: true,
        faults: Vec::new(),
        warnings: file.warnings,
        concerns,
        floors: Some(check),
    };
    Ok(Outcome::new(&report, text).with_faults(overloaded))
}
