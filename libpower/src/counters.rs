//! Energy and throttled time, from a GPU's running counters.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::Timestamp;

/// A GPU's counters at one moment. One is absent where it could not be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub energy_mj: Option<u64>,
    pub throttled_ns: Option<u64>,
}

/// Why a counter gives no figure for the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    /// The counter has been read only at the job's start.
    Pending,
    Missing,
    /// The counter started again, as it does when the driver is reloaded.
    Reset,
    /// The counter was first read when the job was already running.
    Late,
}

/// No GPU that is switched on draws less.
const LEAST_WATTS: f64 = 1.0;
/// Much longer than the steps in which a counter moves.
const LONG_ENOUGH_TO_JUDGE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Tally"))]
struct CounterSum {
    last: Option<u64>,
    sum: u64,
    gap: Option<Gap>,
}

impl CounterSum {
    fn start(last: Option<u64>) -> CounterSum {
        let gap = Some(last.map_or(Gap::Missing, |_| Gap::Pending));
        CounterSum { last, sum: 0, gap }
    }

    fn advance(&mut self, value: Option<u64>) {
        let Some(last) = self.last else { return };
        if !matches!(self.gap, Some(Gap::Reset | Gap::Late)) {
            // A later good reading makes up for a failed one, since the counter ran on.
            self.gap = match value {
                None => Some(Gap::Missing),
                Some(value) if value < last => Some(Gap::Reset),
                Some(_) => None,
            };
        }
        if let Some(value) = value {
            let counted = value.checked_sub(last).unwrap_or(value);
            self.sum = self.sum.saturating_add(counted);
            self.last = Some(value);
        }
    }

    fn total(&self) -> Result<u64, Gap> {
        self.gap.map_or(Ok(self.sum), Err)
    }

    fn readings(&self) -> Option<Readings> {
        let last = self.last?;
        match self.gap {
            None | Some(Gap::Pending) => Some(Readings(last.checked_sub(self.sum)?, last)),
            Some(_) => None,
        }
    }
}

/// A counter's first and last value, with no reset between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Readings(pub u64, pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Meter"))]
pub struct CounterTotals {
    from: Timestamp,
    until: Timestamp,
    energy: CounterSum,
    throttled: CounterSum,
}

impl CounterTotals {
    pub fn start(counters: Counters, now: Timestamp) -> CounterTotals {
        CounterTotals {
            from: now,
            until: now,
            energy: CounterSum::start(counters.energy_mj),
            throttled: CounterSum::start(counters.throttled_ns),
        }
    }

    pub fn advance(&mut self, counters: Counters, now: Timestamp) {
        let before = self.counted_joules();
        self.energy.advance(counters.energy_mj);
        // Without persistence mode the counter restarts with each client, and two small values hide that.
        let elapsed = now.since(self.until);
        if self.energy.gap.is_none()
            && elapsed > LONG_ENOUGH_TO_JUDGE
            && self.counted_joules() - before < LEAST_WATTS * elapsed.as_secs_f64()
        {
            self.energy.gap = Some(Gap::Reset);
        }
        self.throttled.advance(counters.throttled_ns);
        self.until = now;
    }

    pub fn has_started(&self) -> bool {
        *self != CounterTotals::default()
    }

    /// All that moves with an ordinary reading: the end and the sums, and the counters' last values.
    pub fn running_values_mut(&mut self) -> ([&mut u64; 3], [&mut Option<u64>; 2]) {
        let CounterTotals {
            until,
            energy,
            throttled,
            ..
        } = self;
        (
            [&mut until.0, &mut energy.sum, &mut throttled.sum],
            [&mut energy.last, &mut throttled.last],
        )
    }

    pub(crate) fn times_mut(&mut self) -> [&mut Timestamp; 2] {
        [&mut self.from, &mut self.until]
    }

    /// Marks the figures as incomplete, keeping what was counted.
    pub fn interrupt(&mut self, gap: Gap) {
        self.energy.gap = Some(gap);
        self.throttled.gap = Some(gap);
    }

    pub fn joules(&self) -> Result<f64, Gap> {
        self.energy.total().map(|_| self.counted_joules())
    }

    /// A lower bound that holds across gaps.
    pub fn counted_joules(&self) -> f64 {
        self.energy.sum as f64 / 1000.0
    }

    pub fn counted_mj(&self) -> u64 {
        self.energy.sum
    }

    pub fn mean_watts(&self) -> Option<f64> {
        let seconds = self.until.since(self.from).as_secs_f64();
        if seconds <= 0.0 {
            return None;
        }
        Some(self.joules().ok()? / seconds)
    }

    pub fn throttled(&self) -> Option<Duration> {
        self.throttled.total().ok().map(Duration::from_nanos)
    }

    pub fn last_read(&self) -> Timestamp {
        self.until
    }

    /// In millijoules. The two are the same while the counter has been read once.
    pub fn energy_readings(&self) -> Option<Readings> {
        self.energy.readings()
    }

    /// In nanoseconds.
    pub fn throttled_readings(&self) -> Option<Readings> {
        self.throttled.readings()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn totals(readings: &[Option<u64>]) -> CounterTotals {
        let counters = |energy_mj| Counters {
            energy_mj,
            throttled_ns: None,
        };
        let mut totals = CounterTotals::start(counters(readings[0]), Timestamp(0));
        for (second, reading) in (1..).zip(&readings[1..]) {
            totals.advance(counters(*reading), Timestamp(second * 1000));
        }
        totals
    }

    #[test]
    fn energy_is_the_counter_s_advance() {
        let totals = totals(&[Some(5_000), None, Some(805_000)]);
        assert_eq!(
            (totals.joules(), totals.mean_watts(), totals.throttled()),
            (Ok(800.0), Some(400.0), None)
        );
    }

    #[test]
    fn a_counter_that_hardly_moves_has_restarted_unseen() {
        let mut totals = totals(&[Some(300)]);
        let counters = Counters {
            energy_mj: Some(450),
            throttled_ns: None,
        };
        totals.advance(counters, Timestamp(60_000));
        assert_eq!(totals.joules(), Err(Gap::Reset));
    }

    #[test]
    fn a_gap_is_marked_and_never_counted_as_zero() {
        assert_eq!(totals(&[Some(5)]).joules(), Err(Gap::Pending));
        assert_eq!(totals(&[None, Some(9)]).joules(), Err(Gap::Missing));
        assert_eq!(totals(&[Some(5), None]).joules(), Err(Gap::Missing));
        let reset = totals(&[Some(9_000), Some(10_000), Some(2_000), Some(30_000)]);
        assert_eq!(
            (reset.joules(), reset.counted_joules()),
            (Err(Gap::Reset), 31.0)
        );
    }
}
