//! What the ledger writes to the history, and what it asks of it.

use libpower::allocation::{EndedBy, NodeAllocation};
use libpower::protocol::operation::Event;
use libpower::run::{GroupId, Run};
use libpower::units::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub enum HistoryEntry {
    Run(Run),
    Allocation(GroupId, NodeAllocation),
    Event(Event),
}

/// What the history knows of an allocation that the ledger does not have open.
#[derive(Clone, Debug)]
pub enum HistoryLookup {
    Stored {
        run: Box<Run>,
        started: Timestamp,
        ended_by: Option<EndedBy>,
    },
    /// The allocation is new. These runs of its job, newest first, have no allocation on its node.
    New(Vec<Run>),
}
