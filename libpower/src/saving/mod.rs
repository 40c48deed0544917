//! `--gpu-power-slowdown`: finds the ceiling on the SM clock at which a job uses the least energy within a loss of speed.
//!
//! A [`Search`] takes the [`Signals`] of all of a job's GPUs and gives one [`Setting`] for them. The server runs it, or
//! without one the node's agent. Each GPU's [`Saving`] adds up what the settings have brought.

mod curve;
mod level;
mod search;
mod signals;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::slowdown::Slowdown;
use crate::units::Megahertz;

pub use level::Sample;
pub use search::Search;
pub use signals::{GpuLoad, Signals};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum SearchStage {
    #[default]
    Searching,
    Settled,
    /// No ceiling saves energy within the bound, once the nodes' base load is counted.
    NothingToSave,
    /// The signals vary too much to judge.
    Unclear,
    /// Something else has set the GPUs' clocks.
    OtherClocks,
}

/// What a ceiling does, against none. Both are estimates, in thousandths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ClockEffect {
    pub longer: u32,
    pub less_draw: u32,
}

impl ClockEffect {
    fn new(loss: f64, draw_share: f64) -> ClockEffect {
        ClockEffect {
            longer: (loss * 1000.0).round() as u32,
            less_draw: ((1.0 - draw_share) * 1000.0).round().min(900.0) as u32,
        }
    }

    /// The energy that was saved and the time that was lost, in a stretch that took this energy and time.
    fn of_stretch(self, energy_mj: u64, length_ms: u64) -> (i64, u64) {
        let time_share = 1000.0 / (1000.0 + f64::from(self.longer));
        let draw_share = 1.0 - f64::from(self.less_draw.min(900)) / 1000.0;
        let saved_mj = energy_mj as f64 * (time_share / draw_share - 1.0);
        (
            saved_mj as i64,
            (length_ms as f64 * (1.0 - time_share)) as u64,
        )
    }
}

/// What a search wants of all its GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "ClockSetting"))]
pub struct Setting {
    pub stage: SearchStage,
    pub ceiling: Option<Megahertz>,
    pub effect: ClockEffect,
    /// What the setting before it has turned out to do, if that was a probe.
    pub effect_of_last: Option<ClockEffect>,
}

/// One GPU's part in a search.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Saving {
    /// Absent once the job no longer asks for it.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub bound: Option<Slowdown>,
    /// Why no ceiling is set here. It holds the whole job's search up, so that its GPUs move together.
    pub obstacle: Option<String>,
    pub setting: Setting,
    /// The last setting that a search has ended with.
    pub outcome: Option<Setting>,
    /// The energy and the time of the GPU's work under `setting`.
    pub stretch_mj: u64,
    pub stretch_ms: u64,
    /// The estimates for all earlier settings.
    saved_mj: i64,
    lost_ms: u64,
}

impl Saving {
    pub(crate) fn new() -> Saving {
        Saving {
            bound: None,
            obstacle: None,
            setting: Setting::default(),
            outcome: None,
            stretch_mj: 0,
            stretch_ms: 0,
            saved_mj: 0,
            lost_ms: 0,
        }
    }

    pub(crate) fn take(&mut self, setting: Setting) {
        if setting == self.setting {
            return;
        }
        if let (Some(_), Some(effect)) = (self.setting.ceiling, setting.effect_of_last) {
            self.setting.effect = effect;
        }
        (self.saved_mj, self.lost_ms) = self.so_far();
        (self.stretch_mj, self.stretch_ms, self.setting) = (0, 0, setting);
        if setting.stage != SearchStage::Searching {
            self.outcome = Some(setting);
        }
    }

    /// The millijoules saved and the milliseconds lost, with the probes'.
    pub fn so_far(&self) -> (i64, u64) {
        let (saved_mj, lost_ms) = self
            .setting
            .effect
            .of_stretch(self.stretch_mj, self.stretch_ms);
        (
            self.saved_mj.saturating_add(saved_mj),
            self.lost_ms.saturating_add(lost_ms),
        )
    }

    pub fn is_settled(&self) -> bool {
        self.setting.stage == SearchStage::Settled
    }

    /// A search compares the GPU's speeds, so nothing else may change them meanwhile.
    pub fn is_searching(&self) -> bool {
        self.bound.is_some()
            && self.obstacle.is_none()
            && self.setting.stage == SearchStage::Searching
    }
}
