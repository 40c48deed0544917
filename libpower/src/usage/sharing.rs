//! Divides one GPU among the jobs that shared it: each moment goes in equal parts to those that held it then.
//!
//! Every holder read the same counters, at its start and its end. Together these readings say what the
//! GPU used between any two starts or ends, so the parts add up to exactly what the counters advanced.

use super::report::Sums;
use super::{Interval, SharedGpu};
use crate::counters::Readings;
use crate::units::Timestamp;

#[derive(Debug)]
pub(super) struct Holder {
    /// Absent for a job that the report leaves out.
    pub row: Option<usize>,
    pub base_load_w: Option<f64>,
    pub time: Interval,
    pub share: SharedGpu,
}

/// All holders' readings of one counter, oldest first.
struct Counter {
    of: fn(&SharedGpu) -> Option<Readings>,
    points: Vec<(Timestamp, u64)>,
}

impl Counter {
    fn new(holders: &[Holder], of: fn(&SharedGpu) -> Option<Readings>) -> Counter {
        let points = holders.iter().filter_map(|holder| {
            let Readings(first, last) = of(&holder.share)?;
            Some([(holder.time.from, first), (holder.time.until, last)])
        });
        let mut points: Vec<_> = points.flatten().collect();
        points.sort_unstable();
        points.dedup_by_key(|(at, _)| *at);
        Counter { of, points }
    }

    /// How far it rose in a time with no reading inside. Only a holder that measured it vouches that it was not reset.
    fn advance(&self, time: Interval, present: &[&Holder]) -> Option<f64> {
        present.iter().find_map(|holder| (self.of)(&holder.share))?;
        let next = self.points.partition_point(|(at, _)| *at <= time.from);
        let (from, first) = *self.points.get(next.checked_sub(1)?)?;
        let (until, last) = *self.points.get(next)?;
        Some(last.saturating_sub(first) as f64 * Interval { from, until }.part_in(time)?)
    }
}

/// Calls `charge` with a holder, some sums, the part of them that is the holder's, and their time in the window.
pub(super) fn divide(
    holders: &[Holder],
    window: Interval,
    mut charge: impl FnMut(&Holder, &Sums, f64, Interval),
) {
    let energy = Counter::new(holders, |share| share.1);
    let throttled = Counter::new(holders, |share| share.2);
    let mut arrivals: Vec<&Holder> = holders.iter().collect();
    arrivals.sort_by_key(|holder| holder.time.from);
    let mut arrivals = arrivals.into_iter().peekable();
    let mut edges = Vec::from_iter(holders.iter().flat_map(|it| [it.time.from, it.time.until]));
    edges.sort_unstable();
    edges.dedup();

    let mut present: Vec<&Holder> = Vec::new();
    for (&from, &until) in edges.iter().zip(edges.iter().skip(1)) {
        present.extend(std::iter::from_fn(|| {
            arrivals.next_if(|holder| holder.time.from <= from)
        }));
        present.retain(|holder| holder.time.until > from);
        let time = Interval { from, until };
        let Some(part) = time.part_in(window) else {
            continue;
        };
        let seconds = time.seconds();
        let millijoules = energy.advance(time, &present);
        let nanoseconds = throttled.advance(time, &present);
        let sums = Sums {
            gpu_s: seconds,
            measured_s: millijoules.map_or(0.0, |_| seconds),
            joules: millijoules.unwrap_or(0.0) / 1e3,
            lacks_energy: millijoules.is_none(),
            timed_s: nanoseconds.map_or(0.0, |_| seconds),
            throttled_s: nanoseconds.unwrap_or(0.0) / 1e9,
            lacks_throttled: nanoseconds.is_none(),
            ..Sums::default()
        };
        for holder in &present {
            charge(
                holder,
                &sums,
                part / present.len() as f64,
                time.clipped_to(window),
            );
        }
    }
}
