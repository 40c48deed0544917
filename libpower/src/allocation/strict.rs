//! Whether a strict job that may not start should be tried again.

use super::{AllocatedGpu, Cause, NodeAllocation};

pub const POOL_IS_OFFLINE: &str =
    "gpupowerd is unreachable, so the pool's settings apply only once it is back";

impl NodeAllocation {
    /// A strict job has not had its settings here, for a reason that passes. Any lasting reason that it has
    /// besides stops it at the first try that this one does not.
    pub fn must_wait_for_power(&self) -> bool {
        if !self.request.strict || self.satisfied {
            return false;
        }
        self.awaits_job_policy
            || self.notices.iter().any(|notice| notice == POOL_IS_OFFLINE)
            || self.gpus.iter().any(is_short_for_now)
    }
}

fn is_short_for_now(gpu: &AllocatedGpu) -> bool {
    let Some(period) = gpu.latest() else {
        return false;
    };
    !gpu.warnings.is_empty()
        && (period.cause.is_shortage()
            || matches!(period.cause, Cause::Waiting | Cause::Maintenance))
}
