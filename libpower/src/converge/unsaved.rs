//! The allocations that a full disk has kept out of the node's record.
//!
//! Each is opened again at every step until it is saved, so its job keeps its options and stays one run.

use std::cell::RefCell;

use crate::allocation::LocalAllocation;
use crate::clock::NodeTime;
use crate::node::Record;

/// It lives as long as its process.
#[derive(Default)]
pub struct UnsavedAllocations(RefCell<Vec<LocalAllocation>>);

impl UnsavedAllocations {
    pub fn add_to(&self, record: &mut Record, now: &NodeTime) {
        for unsaved in self.0.borrow().iter() {
            record.open(unsaved.clone(), now);
        }
    }

    /// Keeps the open allocations that `record` has and `saved` lacks, and no others.
    pub(super) fn keep(&self, record: &Record, saved: &Record) {
        let mut unsaved = Vec::new();
        for open in record.open_allocations() {
            if saved.allocations.iter().all(|it| it.id != open.id) {
                unsaved.push(record.with_local_state(open));
            }
        }
        self.0.replace(unsaved);
    }

    pub fn clear(&self) {
        self.0.take();
    }
}
