//! The clocks of the server's machine. `World::now` is the true time, which never steps.

use libpower::clock::{NodeTime, Uptime};
use libpower::units::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Clock {
    /// How far the wall clock is ahead of the true time.
    pub error_ms: i64,
    pub steps: usize,
    /// Those of them that came with a boot, so that no uptime shows them.
    pub hidden_steps: usize,
    pub boots: usize,
    booted: Timestamp,
}

impl Clock {
    pub fn wall(&self, now: Timestamp) -> Timestamp {
        Timestamp(now.0.saturating_add_signed(self.error_ms))
    }

    /// When this clock shows `wall`.
    pub fn true_time(&self, wall: Timestamp) -> Timestamp {
        Timestamp(wall.0.saturating_add_signed(-self.error_ms))
    }

    pub fn read(&self, now: Timestamp) -> NodeTime {
        NodeTime {
            wall: self.wall(now),
            uptime: Uptime {
                boot_id: self.boots.to_string(),
                uptime_ns: now.since(self.booted).as_nanos() as u64,
            },
        }
    }

    pub fn step(&mut self, milliseconds: i64) {
        self.error_ms += milliseconds;
        self.steps += 1;
    }

    pub fn boot(&mut self, now: Timestamp, step_ms: i64) {
        self.boots += 1;
        self.booted = now;
        if step_ms != 0 {
            self.step(step_ms);
            self.hidden_steps += 1;
        }
    }
}
