//! The work on a GPU: how its clock, speed, draw and utilization follow from the power limit and a ceiling.

use serde::{Deserialize, Serialize};

const CLOCK_STEP_MHZ: f64 = 15.0;
pub const IDLE_MHZ: u32 = 210;

/// Shares are from 0 to 1, and hold at the top clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Work {
    /// The share of the time in which kernels run. They come in bursts that are too short for any reading to show.
    busy: f64,
    /// Above this share of the top clock, the memory sets the kernels' pace.
    knee: f64,
    memory: f64,
    /// The share of the time in which the floating-point pipes are active.
    pipes: f64,
}

impl Default for Work {
    fn default() -> Work {
        Work {
            busy: 1.0,
            knee: 1.0,
            memory: 0.4,
            pipes: 0.3,
        }
    }
}

/// What the work does at one clock.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Pace {
    pub clock_mhz: u32,
    pub speed: f64,
    pub busy: f64,
    pub memory: f64,
    pub pipes: f64,
}

/// The draw above idle goes with the cube of the clock, since the voltage follows that.
pub fn draw_share(clock_share: f64) -> f64 {
    clock_share.powi(3)
}

/// The highest clock at which the work takes no more than this share of its draw above idle.
pub fn clock_within(draw_share: f64, top_mhz: u32) -> u32 {
    let steps_down = (f64::from(top_mhz) * (1.0 - draw_share.cbrt()) / CLOCK_STEP_MHZ).ceil();
    top_mhz
        .saturating_sub((steps_down * CLOCK_STEP_MHZ) as u32)
        .max(IDLE_MHZ)
}

impl Work {
    pub fn pace(&self, clock_mhz: u32, top_mhz: u32) -> Pace {
        let clock_share = f64::from(clock_mhz) / f64::from(top_mhz);
        let kernels = self.busy * (self.knee / clock_share).max(1.0);
        let speed = 1.0 / (kernels + 1.0 - self.busy);
        Pace {
            clock_mhz,
            speed,
            busy: kernels * speed,
            memory: self.memory * speed,
            pipes: self.pipes * speed / clock_share,
        }
    }
}
