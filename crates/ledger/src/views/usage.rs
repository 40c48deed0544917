//! The part of a report that is not in the history yet.

use libpower::run::Run;
use libpower::units::Timestamp;
use libpower::usage::Usage;

use crate::{Group, Ledger};

impl Ledger {
    /// Whether any GPU's energy is a part of its Grace module's.
    pub fn counts_modules(&self) -> bool {
        let gpus = self.nodes.iter().flat_map(|node| &node.gpus);
        gpus.filter_map(|gpu| gpu.info.module)
            .any(|module| module.has_the_counter)
    }

    /// Adds the running jobs, with their latest telemetry.
    pub fn add_running_jobs(&self, usage: &mut Usage, now: Timestamp) {
        for job in self.groups.values().filter_map(Group::job) {
            let allocations = self.open_allocations_of(job.run.id);
            let is_without_gpus =
                job.nodes.is_empty() && job.ending_since.is_none() && job.last_release.is_none();
            if is_without_gpus {
                let pool = Some(self.site.pools.name_for(&job.run.job, false).to_owned());
                usage.add_run(
                    &Run {
                        pool,
                        ..job.run.clone()
                    },
                    [],
                    now,
                );
            } else if !allocations.is_empty() {
                usage.add_run(&job.run, allocations, now);
            }
        }
    }

    /// How many GPUs the nodes have, without those that are powered down or forgotten.
    pub fn installed_gpus(&self) -> u32 {
        let present = self.nodes.iter().filter(|node| !node.absent);
        present.map(|node| node.gpus.len() as u32).sum()
    }
}
