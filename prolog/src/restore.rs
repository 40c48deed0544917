//! `gpupower-hook restore`. It works without the server, and lasts until the node's next exchange with it or its next job.

use host::config::Config;
use libpower::converge::{ConvergeStep, ReadScope, SyncStage};
use libpower::protocol::sync::Mode;

use crate::node::NodeContext;
use crate::outcome::{HookError, Status, print};

pub fn run(config: Config, name: Option<String>) -> Result<Status, HookError> {
    if config.dps.is_some() {
        return Err(HookError::Incomplete(
            "DPS owns these GPUs' settings, so nothing is written; remove [dps] from \
             gpupower.toml first"
                .to_owned(),
        ));
    }
    let mut node = NodeContext::for_command(config, name)?;
    node.attach_as_hook();
    let mode = node.record().desired.mode;
    let report = node.converge(ConvergeStep {
        stage: SyncStage::Down,
        scope: ReadScope::Governed,
        change: &|record| record.desired.mode = Mode::Restore,
    })?;
    node.converge(ConvergeStep {
        change: &|record| {
            record.desired.mode = mode;
            // Or the next step would put the running jobs' settings back.
            for allocation in &mut record.allocations {
                allocation.give_up_settings();
            }
        },
        ..ConvergeStep::after(SyncStage::AboutToAsk)
    })?;
    let mut gpus = report.gpus.iter();
    let unrestored = gpus.find(|gpu| gpu.found_limit.is_some() || gpu.fault.is_some());
    let of_gpu = unrestored.map(|gpu| {
        let fault = gpu.fault.as_deref().unwrap_or("not restored");
        format!("{}: {fault}", gpu.uuid)
    });
    let name = &node.files.node;
    if let Some(problem) = report.problem.or(of_gpu) {
        let why = format!("{name} is not wholly restored: {problem}");
        return Err(HookError::Incomplete(why));
    }
    Ok(print(&format!("{name}: every GPU is as it was found")))
}
