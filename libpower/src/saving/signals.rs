//! What the agent reads of a GPU's work. Steering goes by the same signals.

use serde::{Deserialize, Serialize};

use crate::units::{Megahertz, Milliwatts};

/// A clock within this share of its top costs too little to count. One step of the clock is about 1%.
const NEAR_THE_TOP: f64 = 0.985;

/// One look at a GPU. A part is absent where the GPU lacks it, or it was not asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuLoad {
    pub utilization_pct: Option<u8>,
    pub memory_pct: Option<u8>,
    pub clock: Option<Megahertz>,
    pub top_clock: Option<Megahertz>,
    /// The driver's reasons for a lower clock. The first is also given where no cap binds.
    pub is_power_capped: Option<bool>,
    pub has_clock_setting: bool,
    /// From GPM, since the last look, in thousandths.
    pub pipes: Option<u32>,
    pub dram: Option<u32>,
}

impl GpuLoad {
    /// Whether the power limit holds the clock down. A draw near the limit would miss bursts, and a capped GPU
    /// may draw well beneath it.
    pub(crate) fn is_held_back(&self, ceiling: Option<Megahertz>) -> Option<bool> {
        let top = ceiling.into_iter().fold(self.top_clock?, Ord::min);
        let is_low = f64::from(self.clock?.0) < NEAR_THE_TOP * f64::from(top.0);
        Some(is_low && self.is_power_capped != Some(false))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Signals {
    /// Since the sample before, by the energy counter.
    pub mean_draw: Option<Milliwatts>,
    #[serde(default)]
    pub is_held_back: bool,
    /// The rest is only for a GPU that takes part in a search.
    pub clock: Option<Megahertz>,
    pub memory_pct: Option<u8>,
    /// The activity of the floating-point and tensor pipes, and of the memory, in thousandths.
    pub pipes: Option<u32>,
    pub dram: Option<u32>,
    /// gpupower's own ceiling.
    pub ceiling: Option<Megahertz>,
    /// That ceiling was not in force for most of the time since the sample before.
    #[serde(default)]
    pub is_unsettled: bool,
    #[serde(default)]
    pub has_other_clocks: bool,
}

impl Signals {
    pub fn is_empty(&self) -> bool {
        *self == Signals::default()
    }
}
