//! A report travels as its difference from the one before, if only telemetry and limits have changed.
//!
//! The agent applies that difference to its own copy of the earlier report. Unless this gives exactly the new
//! one, it sends the whole report. So a field that this file does not know is never lost.

use libpower::allocation::{AllocatedGpu, Cause, Shortfall};
use libpower::gpu::Inventory;
use libpower::gpu::mig::MigInventory;
use libpower::protocol::sync::NodeReport;
use libpower::saving::Signals;
use libpower::units::{Milliwatts, Watts};
use serde::{Deserialize, Serialize};

use super::{ChannelError, Json};

#[derive(Debug, Serialize, Deserialize)]
pub struct PackedReport {
    /// These two are rare and large, so neither side keeps them.
    inventory: Option<Json<Inventory>>,
    mig_inventory: Option<Json<MigInventory>>,
    state: State,
}

#[derive(Debug, Serialize, Deserialize)]
enum State {
    Whole(Json<Box<NodeReport>>),
    Changes(Changes),
}

#[derive(Default)]
pub struct ReportPacker {
    last: Option<NodeReport>,
}

impl ReportPacker {
    pub fn pack(&mut self, mut report: NodeReport) -> PackedReport {
        let inventory = report.inventory.take().map(Json);
        let mig_inventory = report.mig_inventory.take().map(Json);
        let last = self.last.take();
        let state = match last.and_then(|last| Changes::between(last, &mut report)) {
            Some(changes) => State::Changes(changes),
            None => State::Whole(Json(Box::new(report.clone()))),
        };
        self.last = Some(report);
        PackedReport {
            inventory,
            mig_inventory,
            state,
        }
    }
}

#[derive(Default)]
pub struct ReportUnpacker {
    last: Option<NodeReport>,
}

impl ReportUnpacker {
    pub fn unpack(&mut self, packed: PackedReport) -> Result<NodeReport, ChannelError> {
        let mut report = match packed.state {
            State::Whole(Json(report)) => {
                // A clone has no spare capacity, so it is the one to keep.
                self.last = Some(NodeReport::clone(&report));
                *report
            }
            State::Changes(changes) => {
                let last = self.last.as_mut().ok_or(ChannelError::OutOfStep)?;
                changes.apply(last).ok_or(ChannelError::OutOfStep)?;
                last.clone()
            }
        };
        report.inventory = packed.inventory.map(|it| it.0);
        report.mig_inventory = packed.mig_inventory.map(|it| it.0);
        Ok(report)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Changes {
    timelines: Vec<TimelineShift>,
    /// What to add to each number, in the order of [`visit_numbers`].
    numbers: Vec<i64>,
    causes: Replacements<Cause>,
    warnings: Replacements<Vec<String>>,
}

impl Changes {
    /// `new` is only read.
    fn between(mut old: NodeReport, new: &mut NodeReport) -> Option<Changes> {
        let mut changes = Changes::default();
        for (at, (old, new)) in allocated(&mut old).zip(allocated(new)).enumerate() {
            let shift = TimelineShift::between(at, old, new)?;
            if shift.dropped > 0 || shift.added > 0 {
                shift.apply(old)?;
                changes.timelines.push(shift);
            }
        }
        for (old, new) in numbers_of(&mut old).into_iter().zip(numbers_of(new)) {
            changes.numbers.push(new.wrapping_sub(old).cast_signed());
        }
        changes.causes = Replacements::between(causes(&mut old), causes(new));
        changes.warnings = Replacements::between(warnings(&mut old), warnings(new));
        changes.apply_values(&mut old)?;
        if old == *new { Some(changes) } else { None }
    }

    /// `None` if they were made for another report.
    fn apply(&self, report: &mut NodeReport) -> Option<()> {
        for shift in &self.timelines {
            shift.apply(allocated(report).nth(shift.gpu)?)?;
        }
        self.apply_values(report)
    }

    fn apply_values(&self, report: &mut NodeReport) -> Option<()> {
        let mut count = 0;
        visit_numbers(report, &mut |number| {
            let change = self.numbers.get(count).copied().unwrap_or_default();
            count += 1;
            number.wrapping_add_signed(change)
        });
        if count != self.numbers.len() {
            return None;
        }
        self.causes.apply(causes(report))?;
        self.warnings.apply(warnings(report))
    }
}

/// A timeline loses the periods that the server has stored, and gains new ones.
#[derive(Debug, Serialize, Deserialize)]
struct TimelineShift {
    /// Its position among all allocations' GPUs.
    gpu: usize,
    dropped: usize,
    /// These start as copies of the latest period.
    added: u8,
}

impl TimelineShift {
    fn between(gpu: usize, old: &AllocatedGpu, new: &AllocatedGpu) -> Option<TimelineShift> {
        let first = new.timeline.first().map(|period| period.from);
        let periods = old.timeline.iter();
        let dropped = periods.filter(|it| Some(it.from) < first).count();
        let added = new.timeline.len().checked_sub(old.timeline.len() - dropped);
        Some(TimelineShift {
            gpu,
            dropped,
            added: added?.try_into().ok()?,
        })
    }

    fn apply(&self, gpu: &mut AllocatedGpu) -> Option<()> {
        let copies = std::iter::repeat_n(gpu.latest()?, self.added.into());
        let kept = gpu.timeline.get(self.dropped..)?.iter();
        gpu.timeline = kept.chain(copies).cloned().collect();
        Some(())
    }
}

/// New values, each with the positions that get it. A node's GPUs mostly have the same.
#[derive(Debug, Serialize, Deserialize)]
#[serde(bound = "T: Serialize + serde::de::DeserializeOwned")]
struct Replacements<T>(Vec<(Json<T>, Vec<usize>)>);

impl<T> Default for Replacements<T> {
    fn default() -> Self {
        Replacements(Vec::new())
    }
}

impl<'a, T: Clone + PartialEq + 'a> Replacements<T> {
    fn between<I: Iterator<Item = &'a mut T>>(old: I, new: I) -> Replacements<T> {
        let mut values: Vec<(Json<T>, Vec<usize>)> = Vec::new();
        for (at, (old, new)) in old.zip(new).enumerate() {
            if old == new {
                continue;
            }
            match values.iter_mut().find(|(value, _)| value.0 == *new) {
                Some((_, positions)) => positions.push(at),
                None => values.push((Json(new.clone()), vec![at])),
            }
        }
        Replacements(values)
    }

    fn apply(&self, places: impl Iterator<Item = &'a mut T>) -> Option<()> {
        if self.0.is_empty() {
            return Some(());
        }
        let mut places = Vec::from_iter(places);
        for (Json(value), positions) in &self.0 {
            for at in positions {
                **places.get_mut(*at)? = value.clone();
            }
        }
        Some(())
    }
}

fn allocated(report: &mut NodeReport) -> impl Iterator<Item = &mut AllocatedGpu> {
    report.allocations.iter_mut().flat_map(|it| &mut it.gpus)
}

fn causes(report: &mut NodeReport) -> impl Iterator<Item = &mut Cause> {
    allocated(report).flat_map(|gpu| {
        let would_be = gpu.would_be.iter_mut().map(|it| &mut it.shortfall);
        let shortfalls = gpu
            .shortfall
            .iter_mut()
            .chain(would_be)
            .map(|it| &mut it.cause);
        let periods = gpu.timeline.iter_mut().map(|period| &mut period.cause);
        periods.chain(shortfalls)
    })
}

fn warnings(report: &mut NodeReport) -> impl Iterator<Item = &mut Vec<String>> {
    allocated(report).map(|gpu| &mut gpu.warnings)
}

fn numbers_of(report: &mut NodeReport) -> Vec<u64> {
    let mut numbers = Vec::with_capacity(256);
    visit_numbers(report, &mut |number| {
        numbers.push(number);
        number
    });
    numbers
}

/// Gives `visit` each value that changes in the routine, as a number, and stores the number that it returns.
fn visit_numbers(report: &mut NodeReport, visit: &mut impl FnMut(u64) -> u64) {
    report.uptime.uptime_ns.pass(visit);
    report.generation.0.pass(visit);
    for gpu in &mut report.gpus {
        if let Some(reading) = &mut gpu.reading {
            reading.settings.limit.pass(visit);
            reading.enforced_limit.pass(visit);
            reading.draw.pass(visit);
        }
        gpu.found_limit.pass(visit);
        gpu.max_pending_limit.pass(visit);
        gpu.has_old_draw.pass(visit);
        gpu.energy_mj.pass(visit);
        gpu.utilization_pct.pass(visit);
        visit_signals(&mut gpu.signals, visit);
    }
    for allocation in &mut report.allocations {
        allocation.awaits_job_policy.pass(visit);
        allocation.satisfied.pass(visit);
    }
    for gpu in allocated(report) {
        gpu.target.pass(visit);
        let (running, last_readings) = gpu.totals.running_values_mut();
        running.into_iter().for_each(|it| it.pass(visit));
        last_readings.into_iter().for_each(|it| it.pass(visit));
        gpu.activity.last_ms.pass(visit);
        gpu.activity.idle_ms.pass(visit);
        gpu.activity.unsampled_ms.pass(visit);
        if let Some(saving) = &mut gpu.saving {
            saving.stretch_mj.pass(visit);
            saving.stretch_ms.pass(visit);
        }
        if let Some(shortfall) = &mut gpu.shortfall {
            visit_shortfall(shortfall, visit);
        }
        if let Some(would_be) = &mut gpu.would_be {
            visit_shortfall(&mut would_be.shortfall, visit);
            would_be.over_ms.pass(visit);
            would_be.over_mj.pass(visit);
        }
        for period in &mut gpu.timeline {
            period.from.0.pass(visit);
            period.limit.pass(visit);
            period.joules_before.pass(visit);
        }
    }
}

fn visit_signals(signals: &mut Signals, visit: &mut impl FnMut(u64) -> u64) {
    signals.mean_draw.pass(visit);
    signals.is_held_back.pass(visit);
    // The rest is rare, and travels in whole reports as it comes and goes.
    if let Some(clock) = &mut signals.clock {
        clock.0.pass(visit);
        signals.memory_pct.pass(visit);
        signals.pipes.pass(visit);
        signals.dram.pass(visit);
    }
}

fn visit_shortfall(shortfall: &mut Shortfall, visit: &mut impl FnMut(u64) -> u64) {
    shortfall.past_ms.pass(visit);
    shortfall.since_ms.pass(visit);
    shortfall.lowest.pass(visit);
    shortfall.target.pass(visit);
}

/// A value that can travel as a whole number. Where that loses anything, the whole report is sent.
trait Number: Copy {
    fn to_number(self) -> u64;
    fn from_number(number: u64) -> Self;

    fn pass(&mut self, visit: &mut impl FnMut(u64) -> u64) {
        let before = self.to_number();
        let after = visit(before);
        if after != before {
            *self = Self::from_number(after);
        }
    }
}

macro_rules! number {
    ($type:ty: |$value:ident| $to:expr, |$number:ident| $from:expr) => {
        impl Number for $type {
            fn to_number(self) -> u64 {
                let $value = self;
                $to
            }

            fn from_number($number: u64) -> $type {
                $from
            }
        }
    };
}

number!(u64: |value| value, |number| number);
number!(u32: |value| value.into(), |number| number as u32);
number!(u8: |value| value.into(), |number| number as u8);
number!(bool: |value| value.into(), |number| number != 0);
number!(Watts: |value| value.0.into(), |number| Watts(number as u32));
number!(Milliwatts: |value| value.0.into(), |number| Milliwatts(number as u32));
// Joules are counted in millijoules.
number!(f64: |value| (value * 1000.0).round() as u64, |number| number as f64 / 1000.0);

impl<T: Number> Number for Option<T> {
    fn to_number(self) -> u64 {
        self.map_or(0, |value| value.to_number().wrapping_add(1))
    }

    fn from_number(number: u64) -> Option<T> {
        number.checked_sub(1).map(T::from_number)
    }
}
