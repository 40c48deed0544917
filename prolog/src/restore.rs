//! `gpupower-hook restore`. It works without the server, and lasts until the node's next exchange with it or its next job.

use host::config::Config;
use libpower::allocation::NodeAllocation;
use libpower::converge::{Link, Look, Step};
use libpower::node::Record;
use libpower::protocol::sync::Mode;

use crate::node::Node;
use crate::status::Status;
use crate::{HookError, probe};

pub fn run(config: &Config, name: &str) -> Result<Status, HookError> {
    if config.dps.is_some() {
        return Err(HookError::Incomplete("DPS owns these GPUs' settings, so nothing is written; remove [dps] from gpupower.toml first".to_owned()));
    }
    let mut node = Node::new(config.clone(), name)?;
    node.attach_as_hook();
    let mode = node
        .files
        .read_record()
        .map(|record| record.desired.mode)
        .unwrap_or_default();
    let report = node.converge(Step {
        link: Link::Down,
        look: Look::Governed,
        change: &|record| record.desired.mode = Mode::Restore,
    })?;
    let resume = |record: &mut Record| {
        record.desired.mode = mode;
        // Or the next step would put the running jobs' settings back.
        record
            .allocations
            .iter_mut()
            .for_each(NodeAllocation::give_up_settings);
    };
    node.converge(Step {
        change: &resume,
        ..Step::after(Link::AboutToAsk)
    })?;
    let unrestored = report
        .gpus
        .iter()
        .find(|gpu| gpu.found_limit.is_some() || gpu.fault.is_some());
    let of_gpu = unrestored.map(|gpu| {
        format!(
            "{}: {}",
            gpu.uuid,
            gpu.fault.as_deref().unwrap_or("not restored")
        )
    });
    match report.problem.or(of_gpu) {
        Some(problem) => Err(HookError::Incomplete(format!(
            "{name} is not wholly restored: {problem}"
        ))),
        None => Ok(probe::print(&format!(
            "{name}: every GPU is as it was found"
        ))),
    }
}
