//! The allocations that a full disk has kept out of the node's record.
//!
//! Each is opened again at every step until it is saved, so its job keeps its options and stays one run.

use std::cell::RefCell;

use host::system::node_time;
use libpower::allocation::LocalAllocation;
use libpower::node::Record;
use libpower::protocol::sync::NodeReport;

#[derive(Default)]
pub struct UnsavedAllocations(RefCell<Vec<LocalAllocation>>);

impl UnsavedAllocations {
    pub fn add_to(&self, record: &mut Record) {
        for unsaved in self.0.borrow().iter() {
            record.open(unsaved.clone(), &node_time());
        }
    }

    /// After a step that was to open the `new` ones. `saved` reads the record from the disk.
    pub fn update<'a>(
        &self,
        new: impl Iterator<Item = &'a LocalAllocation>,
        report: &NodeReport,
        saved: impl FnOnce() -> Record,
    ) {
        let mut unsaved = self.0.borrow_mut();
        if report.problem.is_none() {
            return unsaved.clear();
        }
        unsaved.extend(new.cloned());
        let saved = saved();
        unsaved.retain_mut(|LocalAllocation { allocation, .. }| {
            // Its energy counts only from the step that saves it.
            allocation.adopted = true;
            let mut reported = report.allocations.iter();
            reported.any(|it| it.id == allocation.id && it.is_open())
                && saved.allocations.iter().all(|it| it.id != allocation.id)
        });
    }
}
