//! What energy costs and emits. A tariff holds from when it was set until the next one.

use serde::{Deserialize, Serialize};

use super::Interval;
use crate::allocation::NodeAllocation;
use crate::tariff::Tariff;
use crate::text::join;
use crate::units::{Joules, Timestamp};

/// A sum that a tariff may have covered in whole, in part or not at all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Billed {
    sum: f64,
    has_rate: bool,
    /// Some of the energy was used while there was no rate.
    has_gap: bool,
    /// Some tariff of the same report has a rate.
    is_expected: bool,
}

impl Billed {
    fn note(&mut self, kwh: f64, rate: Option<f64>) {
        self.sum += kwh * rate.unwrap_or(0.0);
        self.has_rate |= rate.is_some();
        self.has_gap |= rate.is_none() && kwh > 0.0;
    }

    fn add(&mut self, other: Billed) {
        self.sum += other.sum;
        self.has_rate |= other.has_rate;
        self.has_gap |= other.has_gap;
        self.is_expected |= other.is_expected;
    }

    /// Absent where all the energy was used without a rate.
    pub fn value(self) -> Option<f64> {
        let is_known = self.has_rate && (self.sum > 0.0 || !self.has_gap);
        is_known.then_some(self.sum)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Bill {
    pub cost: Billed,
    pub co2_kg: Billed,
    /// The part of the nodes' base load that is in it.
    pub base_load_j: f64,
    /// It should have a part of a base load that nobody has given.
    pub lacks_base_load: bool,
}

impl Bill {
    pub fn add(&mut self, other: &Bill) {
        self.cost.add(other.cost);
        self.co2_kg.add(other.co2_kg);
        self.base_load_j += other.base_load_j;
        self.lacks_base_load |= other.lacks_base_load;
    }

    pub fn is_complete(&self) -> bool {
        !self.lacks_base_load && !self.lacks_rate()
    }

    fn lacks_rate(&self) -> bool {
        let mut sums = [self.cost, self.co2_kg].into_iter();
        sums.any(|sum| sum.has_gap && sum.is_expected)
    }

    pub fn notices(&self) -> Vec<String> {
        let mut notices = Vec::new();
        if self.lacks_rate() {
            notices.push(
                "the cost and the CO2 leave out the energy that was used while gpupower.toml \
                 gave no rate for them"
                    .to_owned(),
            );
        }
        if self.lacks_base_load {
            notices.push(
                "the cost and the CO2 leave out the base load of nodes for which none was \
                 known; an admin can set energy.base_load"
                    .to_owned(),
            );
        }
        notices
    }
}

/// What a bill is in, and what it counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct BillTerms {
    pub currency: Option<String>,
    /// What the cost and the CO2 count, in words. Absent where no tariff was in force.
    pub bill_includes: Option<String>,
}

/// Each tariff with its start, oldest first. Before the first there was none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tariffs(Vec<(Timestamp, Tariff)>);

impl Tariffs {
    /// Returns whether the tariff is new.
    pub fn note(&mut self, tariff: &Tariff, now: Timestamp) -> bool {
        let (since, last) = self
            .0
            .last()
            .map_or((now, &Tariff::NONE), |it| (it.0, &it.1));
        if last == tariff {
            return false;
        }
        self.0.push((now.max(since), tariff.clone()));
        true
    }

    /// Without a server, each allocation has the tariff that it started under.
    pub fn of_allocations<'a>(
        allocations: impl IntoIterator<Item = &'a NodeAllocation>,
    ) -> Tariffs {
        let mut allocations = Vec::from_iter(allocations);
        allocations.sort_by_key(|allocation| allocation.started);
        let mut tariffs = Tariffs::default();
        for allocation in allocations {
            let tariff = allocation.tariff.as_deref().unwrap_or(&Tariff::NONE);
            tariffs.note(tariff, allocation.started);
        }
        tariffs
    }

    fn periods(&self) -> impl Iterator<Item = (Interval, &Tariff)> {
        (0..=self.0.len()).map(|at| {
            let (from, tariff) = match at.checked_sub(1) {
                Some(before) => (self.0[before].0, &self.0[before].1),
                None => (Timestamp(0), &Tariff::NONE),
            };
            let until = self.0.get(at).map_or(Timestamp(u64::MAX), |next| next.0);
            (Interval { from, until }, tariff)
        })
    }

    fn during(&self, time: Interval) -> impl Iterator<Item = (Timestamp, &Tariff)> {
        let periods = self.periods();
        let overlapping = periods.filter(move |(period, _)| time.part_in(*period).is_some());
        overlapping.map(|(period, tariff)| (period.from, tariff))
    }

    /// The tariffs that count in a window. Prices in several currencies do not add up, so they are dropped.
    pub fn within(&self, window: Interval) -> (Tariffs, Option<&'static str>) {
        let during = self.during(window).map(|(from, it)| (from, it.clone()));
        let mut tariffs = Vec::from_iter(during);
        let priced = tariffs.iter().filter(|(_, it)| it.price_per_kwh.is_some());
        let mut currencies = Vec::from_iter(priced.filter_map(|(_, it)| it.currency.as_ref()));
        currencies.dedup();
        let mut notice = None;
        if currencies.len() > 1 {
            notice = Some(
                "energy.currency was changed during this time, so there is no cost; ask for \
                 the times before and after the change apart",
            );
            for (_, tariff) in &mut tariffs {
                tariff.price_per_kwh = None;
            }
        }
        if !tariffs.iter().any(|(_, tariff)| tariff.has_rates()) {
            tariffs.clear();
        }
        (Tariffs(tariffs), notice)
    }

    pub fn terms(&self) -> BillTerms {
        let rated = Vec::from_iter(self.0.iter().map(|it| &it.1).filter(|it| it.has_rates()));
        let mut priced = rated.iter().filter(|it| it.price_per_kwh.is_some());
        BillTerms {
            currency: priced.find_map(|tariff| tariff.currency.clone()),
            bill_includes: (!rated.is_empty()).then(|| join(rated, "; later ")),
        }
    }

    /// For energy that was used evenly over `time`. `base_load_j` is absent where the base load is not known.
    pub fn bill(&self, time: Interval, joules: f64, base_load_j: Option<f64>) -> Bill {
        let mut bill = Bill::default();
        if self.0.is_empty() {
            return bill;
        }
        for (period, tariff) in self.periods() {
            bill.cost.is_expected |= tariff.price_per_kwh.is_some();
            bill.co2_kg.is_expected |= tariff.co2_g_per_kwh.is_some();
            let Some(part) = time.part_in(period) else {
                continue;
            };
            let mut base_j = 0.0;
            if tariff.includes_base_load {
                base_j = base_load_j.unwrap_or(0.0) * part;
                bill.lacks_base_load |= base_load_j.is_none();
            }
            let kwh = Joules(joules * part + base_j).kwh() * tariff.pue;
            bill.base_load_j += base_j;
            bill.cost.note(kwh, tariff.price_per_kwh);
            bill.co2_kg.note(kwh / 1000.0, tariff.co2_g_per_kwh);
        }
        bill
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KWH: f64 = 3.6e6;

    fn hours(from: u64, until: u64) -> Interval {
        Interval {
            from: Timestamp(from * 3_600_000),
            until: Timestamp(until * 3_600_000),
        }
    }

    fn tariffs(prices: &[(u64, f64, &str)]) -> Tariffs {
        let mut tariffs = Tariffs::default();
        for &(hour, price, currency) in prices {
            let tariff = Tariff {
                price_per_kwh: Some(price),
                currency: Some(currency.into()),
                pue: 1.5,
                ..Tariff::NONE
            };
            assert!(tariffs.note(&tariff, hours(hour, hour).from));
            assert!(!tariffs.note(&tariff, hours(hour + 1, hour).from));
        }
        tariffs
    }

    #[test]
    fn a_price_counts_from_its_start_also_within_a_job() {
        let tariffs = tariffs(&[(10, 1.0, "EUR"), (20, 3.0, "EUR")]);
        let bill = |from, until| tariffs.bill(hours(from, until), 4.0 * KWH, None);
        assert_eq!(bill(10, 20).cost.value(), Some(6.0));
        assert_eq!(bill(19, 23).cost.value(), Some(1.5 + 13.5));
        assert_eq!(
            (bill(8, 12).cost.value(), bill(8, 12).is_complete()),
            (Some(3.0), false)
        );
        assert_eq!(
            (bill(1, 2).cost.value(), bill(10, 20).co2_kg.value()),
            (None, None)
        );
    }

    #[test]
    fn prices_in_two_currencies_are_not_added_up() {
        let tariffs = tariffs(&[(10, 1.0, "EUR"), (20, 3.0, "USD")]);
        let cost = |time| {
            let (within, notice) = tariffs.within(time);
            (within.bill(time, KWH, None).cost.value(), notice.is_some())
        };
        assert_eq!(
            [cost(hours(11, 19)), cost(hours(11, 21))],
            [(Some(1.5), false), (None, true)]
        );
    }
}
