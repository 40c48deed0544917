//! A machine's two clocks, as values.

use std::ops::{Add, AddAssign, Neg};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::Timestamp;

/// Less than this may be no more than the time between reading one clock and the other.
const SMALLEST_STEP: Duration = Duration::from_secs(1);

/// Orders one node's reports, whatever its wall clock does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Stamp"))]
pub struct Uptime {
    pub boot_id: String,
    pub uptime_ns: u64,
}

impl Uptime {
    pub fn is_before(&self, other: &Uptime) -> bool {
        self.boot_id == other.boot_id && self.uptime_ns < other.uptime_ns
    }
}

/// Both of a node's clocks at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeTime {
    pub wall: Timestamp,
    pub uptime: Uptime,
}

impl NodeTime {
    /// How far the wall clock has stepped since an earlier reading in the same boot, if it has.
    pub fn step_since(&self, earlier: &NodeTime) -> Option<ClockStep> {
        let passed = (self.uptime.uptime_ns).saturating_sub(earlier.uptime.uptime_ns);
        let step = ClockStep::between(earlier.wall + Duration::from_nanos(passed), self.wall);
        (step.length() >= SMALLEST_STEP).then_some(step)
    }
}

/// A jump of the wall clock in milliseconds, negative when it was set back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockStep(pub i64);

impl ClockStep {
    pub fn between(from: Timestamp, to: Timestamp) -> ClockStep {
        ClockStep(to.0.wrapping_sub(from.0) as i64)
    }

    pub fn length(self) -> Duration {
        Duration::from_millis(self.0.unsigned_abs())
    }
}

impl Neg for ClockStep {
    type Output = ClockStep;

    fn neg(self) -> ClockStep {
        ClockStep(self.0.saturating_neg())
    }
}

impl AddAssign for ClockStep {
    fn add_assign(&mut self, step: ClockStep) {
        self.0 = self.0.saturating_add(step.0);
    }
}

impl Add<ClockStep> for Timestamp {
    type Output = Timestamp;

    fn add(self, step: ClockStep) -> Timestamp {
        Timestamp(self.0.saturating_add_signed(step.0))
    }
}

impl AddAssign<ClockStep> for Timestamp {
    fn add_assign(&mut self, step: ClockStep) {
        *self = *self + step;
    }
}

impl AddAssign<ClockStep> for Option<Timestamp> {
    fn add_assign(&mut self, step: ClockStep) {
        if let Some(time) = self {
            *time += step;
        }
    }
}
