//! One GPU in memory. It draws nearly its limit, and its counters follow that draw, so that a
//! report changes in the same places as a real one.

use host::system::now;
use libpower::counters::Counters;
use libpower::gpu::{GpuSettings, Reading};
use libpower::profile::ProfileSet;
use libpower::saving::Signals;
use libpower::units::{Milliwatts, Timestamp, Watts};

#[derive(Clone, Copy)]
pub struct Board {
    pub settings: GpuSettings,
    most: Milliwatts,
    draw: Milliwatts,
    is_held_back: bool,
    sampled: Timestamp,
    energy_mj: u64,
    throttled_ns: u64,
}

impl Board {
    pub fn new(most: Watts) -> Board {
        Board {
            settings: GpuSettings {
                limit: Some(most.into()),
                profiles: Some(ProfileSet::default()),
                persistence: Some(true),
            },
            most: most.into(),
            draw: most.into(),
            is_held_back: false,
            sampled: now(),
            energy_mj: 0,
            throttled_ns: 0,
        }
    }

    pub fn counters(&self) -> Counters {
        let elapsed_ms = now().0.saturating_sub(self.sampled.0);
        let throttled_ms = if self.is_held_back { elapsed_ms } else { 0 };
        Counters {
            energy_mj: Some(self.energy_mj + u64::from(self.draw.0) * elapsed_ms / 1000),
            throttled_ns: Some(self.throttled_ns + throttled_ms * 1_000_000),
        }
    }

    pub fn read(&self) -> Reading {
        Reading {
            settings: self.settings,
            enforced_limit: self.settings.limit,
            draw: Some(self.draw),
            ..Reading::default()
        }
    }

    /// Ends one stretch of steady draw and begins the next.
    pub fn sample(&mut self, is_busy: bool) -> Signals {
        let signals = Signals {
            mean_draw: Some(self.draw),
            is_held_back: self.is_held_back,
            ..Signals::default()
        };
        let counters = self.counters();
        self.energy_mj = counters.energy_mj.unwrap_or_default();
        self.throttled_ns = counters.throttled_ns.unwrap_or_default();
        self.sampled = now();
        let limit = self.settings.limit.unwrap_or(self.most);
        self.draw = Milliwatts(limit.0 - (self.sampled.0 % 50_000) as u32);
        self.is_held_back = is_busy && limit < self.most;
        signals
    }
}
