//! The time that the ledger is given.

use std::time::Instant;

use libpower::clock::NodeTime;
use libpower::units::Timestamp;

/// One reading of the machine's clocks. The time runs on from it without steps, so the ledger meets a step
/// only in the next reading.
pub struct Clock {
    pub reading: NodeTime,
    taken: Instant,
}

impl Clock {
    pub fn read() -> Clock {
        Clock {
            reading: host::system::node_time(),
            taken: Instant::now(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.reading.wall + self.taken.elapsed()
    }
}
