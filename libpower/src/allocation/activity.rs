//! Whether a job has used a GPU that it held.

use serde::{Deserialize, Serialize};

use super::AllocatedGpu;
use crate::gpu::IDLE_UTILIZATION_PCT;

/// A GPU that was idle for this share of its time was hardly used. Training with long checkpoints stays beneath it.
const HARDLY_USED: f64 = 0.75;
/// Data-centre GPUs idle at 10 to 20% of their default limit.
const IDLE_SHARE_OF_LIMIT: f64 = 0.21;
/// A GPU that draws this share of a low limit may be busy.
const NEAR_THE_LIMIT: f64 = 0.9;
/// A sample says nothing of a longer time.
const LONGEST_GAP_MS: u64 = 600_000;

/// From the agent's samples of NVML's utilization.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Activity {
    /// The time of the last sample, from the allocation's start.
    pub last_ms: u64,
    pub idle_ms: u64,
    /// The time that no sample covers.
    pub unsampled_ms: u64,
}

impl Activity {
    pub(crate) fn note(&mut self, utilization_pct: Option<u8>, at_ms: u64) {
        let elapsed_ms = at_ms.saturating_sub(self.last_ms);
        self.last_ms += elapsed_ms;
        if utilization_pct.is_none() || elapsed_ms > LONGEST_GAP_MS {
            self.unsampled_ms += elapsed_ms;
        } else if utilization_pct < Some(IDLE_UTILIZATION_PCT) {
            self.idle_ms += elapsed_ms;
        }
    }
}

impl AllocatedGpu {
    /// The time for which the job left this GPU idle, or zero unless it hardly used it in all of `age_ms`.
    pub fn wasted_seconds(&self, age_ms: u64) -> f64 {
        let sampled_ms = self
            .activity
            .last_ms
            .saturating_sub(self.activity.unsampled_ms);
        let idle_share = if sampled_ms > age_ms / 2 {
            self.activity.idle_ms as f64 / sampled_ms as f64
        } else {
            self.draws_as_if_idle().into()
        };
        if self.shared || idle_share < HARDLY_USED {
            return 0.0;
        }
        idle_share * age_ms as f64 / 1000.0
    }

    /// For a GPU without samples, as on a node without an agent.
    fn draws_as_if_idle(&self) -> bool {
        let limit = self.latest().and_then(|period| period.limit);
        let (Some(mean_w), Some(limit)) = (self.totals.mean_watts(), limit) else {
            return false;
        };
        let full = self.default_limit.unwrap_or(limit);
        mean_w < IDLE_SHARE_OF_LIMIT * full.as_f64() && mean_w < NEAR_THE_LIMIT * limit.as_f64()
    }
}
