//! Runs the real converge function on a node, and judges what it wrote and reported.

use libpower::allocation::EndedBy;
use libpower::converge::{ConvergeStep, NodeStorage, ReadScope, SyncStage};
use libpower::node::Record;
use libpower::protocol::sync::{Mode, NodeReport};

use crate::machine::{Machine, Trouble};
use crate::rules::Warrant;
use crate::site::{GPUS, OUTSIDER, RANGE};
use crate::tally::Event;
use crate::trace;
use crate::world::{Node, World};

impl World {
    /// There is no report if the process was killed on the way.
    pub fn converge(
        &mut self,
        node: usize,
        step: ConvergeStep,
        warrant: Option<Warrant>,
    ) -> Option<NodeReport> {
        let is_restoring =
            matches!(&step.stage, SyncStage::Answered(desired, _) if desired.mode == Mode::Restore);
        let is_agent =
            self.nodes[node].is_agent_busy || matches!(step.scope, ReadScope::Telemetry(_));
        let is_offline = matches!(step.stage, SyncStage::Down);
        let Node {
            machine,
            owed,
            answers,
            ..
        } = &mut self.nodes[node];
        let report = machine.converge(self.now, is_agent, step);
        for write in machine.writes.take() {
            trace!(
                self,
                "n{node} sets GPU {} to {} on {warrant:?}", write.slot, write.limit
            );
            let spare = machine.rebuild().desired;
            let stored_mode = machine
                .files
                .borrow()
                .record
                .as_ref()
                .map(|record| record.desired.mode);
            if node == OUTSIDER {
                assert!(
                    Some(write.limit.into()) <= machine.as_found.limit,
                    "a job lifted a GPU above the site's limit"
                );
            } else if is_restoring
                || [Some(spare.mode), stored_mode].contains(&Some(Mode::Restore))
                || !spare.budgeted
            {
                // A node that has never stored an answer knows of no budget, and restores what it found.
                self.judge.note_surprise(node, write.slot, write.limit);
            } else if is_offline {
                // Its warrant is the answer that it has on its disk.
                let generation = machine.load().unwrap().desired.generation;
                let kept = answers
                    .get(&generation)
                    .map(|&sent| Warrant { generation, sent });
                let raises = self.judge.raises;
                self.judge.check_write(node, write.slot, write.limit, kept);
                self.tally
                    .add(Event::OfflineRaise, self.judge.raises - raises);
            } else {
                self.judge
                    .check_write(node, write.slot, write.limit, warrant);
            }
        }
        for allocation in machine
            .files
            .borrow()
            .record
            .iter()
            .flat_map(Record::open_allocations)
        {
            if !owed.contains(&allocation.id) && !self.server.database.has_ended(&allocation.id) {
                owed.insert(allocation.id.clone());
            }
        }
        for allocation in report.iter().flat_map(|report| &report.allocations) {
            let is_released = allocation
                .ending
                .is_some_and(|ending| matches!(ending.by, EndedBy::Epilog | EndedBy::Slurm));
            assert!(
                !is_released || !self.computing.contains(&allocation.job),
                "job {} was released while it ran",
                allocation.job.id
            );
        }
        match &report {
            Some(report) if report.from_agent => check_rule_4(machine, report),
            Some(_) => {}
            None => {
                trace!(self, "the process on n{node} is killed");
                self.tally.note(Event::KillBetweenWrites);
            }
        }
        if is_offline && report.is_some() && self.nodes[node].is_unanswered_since_boot {
            self.check_low_after_boot(node);
        }
        report
    }

    /// The server may have given the watts away while the node was down.
    fn check_low_after_boot(&mut self, node: usize) {
        let machine = &self.nodes[node].machine;
        let desired = machine.load().unwrap().desired;
        let knows_of_budget = machine.is_diskless || desired.budgeted;
        if knows_of_budget && desired.mode == Mode::Enforce && machine.trouble == Trouble::None {
            // A hook may not have read what another writer has set.
            let mut own = (0..GPUS).filter(|slot| machine.set_by_hand[*slot].is_empty());
            assert!(
                own.all(|slot| machine.limits()[slot] == RANGE.min),
                "rule 1: a node that has booted in an outage is not at its minimum: n{node}"
            );
            self.tally.note(Event::BootInOutage);
        }
    }
}

/// What an agent reports and records of a GPU that it has sampled is what the GPU has.
fn check_rule_4(machine: &Machine, report: &NodeReport) {
    assert!(report.gpus.is_empty() || report.gpus.len() == GPUS);
    for (state, settings) in report.gpus.iter().zip(&machine.settings) {
        let Some(reading) = state.reading.filter(|_| !state.has_old_draw) else {
            continue;
        };
        assert_eq!(
            reading.settings,
            settings.get(),
            "rule 4: the report on {}",
            state.uuid
        );
        let applied = report
            .allocations
            .iter()
            .filter(|allocation| allocation.is_open() && !allocation.awaits_job_policy);
        for used in applied.filter_map(|allocation| allocation.gpu(&state.uuid)) {
            let recorded = used.latest().map(|period| (period.limit, period.profiles));
            assert_eq!(
                recorded,
                Some((reading.enforced_watts(), reading.enforced_profiles)),
                "rule 4: the record of {}",
                state.uuid
            );
        }
    }
}
