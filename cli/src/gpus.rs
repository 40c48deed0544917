//! `gpupower gpus`.

use libpower::ledger::views::GpuView;
use serde_json::json;

use crate::display::{list, or_dash};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table;
use crate::values::NodeChoice;

pub type GpusArgs = NodeChoice;

pub fn run(source: &Source, nodes: GpusArgs) -> Result<Outcome, Failure> {
    let gpus = source.gpus(nodes.names())?;
    let row = |gpu: &GpuView| {
        [
            gpu.node.clone(),
            gpu.index.to_string(),
            gpu.model.clone(),
            list(&gpu.enforced_profiles),
            or_dash(gpu.limit_w),
            list(&gpu.jobs),
            or_dash(gpu.group.as_ref()),
            gpu.fault.clone().or(gpu.reason.clone()).unwrap_or_default(),
        ]
    };
    let text = if gpus.is_empty() {
        "No GPUs are known yet. A node reports them at its first GPU job, or as soon as \
         `gpupower-hook agent` runs there."
            .to_owned()
    } else {
        table(
            [
                "NODE", "GPU", "MODEL", "PROFILES", "LIMIT", "JOB", "GROUP", "",
            ],
            gpus.iter().map(row),
        )
    };
    Ok(Outcome::new(&json!({"gpus": gpus}), text))
}
