//! The reservations that take from the licence what the budget does not have.
//!
//! Slurm adds up all the reservations that a job would touch, even those that follow each other. So the
//! watts are withheld in layers, and each layer is reserved only for the next time that it is missing.
//! The sum for a job that starts now is then the deepest cut that it would meet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use libpower::units::{Timestamp, Watts};
use slurm::commands::{Reservation, Slurm, SlurmError, YEAR};
use slurm::licence::RESERVATION_PREFIX;

/// A layer's next time is reserved this long before its present one ends, so that no job slips through between.
const OVERLAP: Duration = Duration::from_secs(60);

pub fn is_ours(reservation: &Reservation) -> bool {
    reservation.name.starts_with(RESERVATION_PREFIX)
}

/// The stretches in which at least `level` is withheld. The last may have no end.
fn stretches(withheld: &[(Timestamp, Watts)], level: Watts) -> Vec<(Timestamp, Option<Timestamp>)> {
    let mut stretches = Vec::new();
    let mut start = None;
    for (time, watts) in withheld {
        if *watts >= level {
            start.get_or_insert(*time);
        } else if let Some(start) = start.take() {
            stretches.push((start, Some(*time)));
        }
    }
    stretches.extend(start.map(|start| (start, None)));
    stretches
}

/// `offers` has the watts from each time on, starting now. `supply` is what jobs could take without
/// reservations, and `total` is the most that Slurm lets be reserved.
pub fn for_offers(offers: &[(Timestamp, Watts)], supply: Watts, total: Watts) -> Vec<Reservation> {
    let Some(&(now, _)) = offers.first() else {
        return Vec::new();
    };
    let withheld = offers.iter();
    let withheld = Vec::from_iter(withheld.map(|(at, it)| (*at, supply.above(*it).min(total))));
    let levels = BTreeSet::from_iter(withheld.iter().map(|(_, watts)| *watts));
    let mut layers = BTreeMap::<_, Watts>::new();
    let mut beneath = Watts(0);
    for level in levels.into_iter().filter(|level| *level > Watts(0)) {
        for (start, end) in stretches(&withheld, level) {
            layers.entry((start, end)).or_default().0 += level.above(beneath).0;
            if end.is_none_or(|end| end > now + OVERLAP) {
                break;
            }
        }
        beneath = level;
    }
    let reservations = layers.into_iter().map(|((start, end), watts)| {
        // Slurm counts in whole seconds.
        let start = start.0 / 1000;
        let end = end.map_or(start + YEAR.as_secs(), |end| end.0.div_ceil(1000));
        Reservation {
            name: format!("{RESERVATION_PREFIX}{start}-{}", end - start),
            start: Timestamp(start * 1000),
            end: Timestamp(end * 1000),
            watts,
        }
    });
    reservations.collect()
}

/// A reservation that has begun keeps its start, and one without an end is renewed after half a year.
fn serves_for(existing: &Reservation, wanted: &Reservation, now: Timestamp) -> bool {
    let far = now + YEAR / 2;
    existing.start.max(now) == wanted.start.max(now) && existing.end.min(far) == wanted.end.min(far)
}

#[derive(Debug, PartialEq)]
enum Step {
    Create(Reservation),
    Resize(Reservation),
    Delete(String),
}

/// What withholds more, and what withholds less.
fn steps(existing: &[Reservation], wanted: &[Reservation], now: Timestamp) -> [Vec<Step>; 2] {
    let (mut taking, mut giving) = (Vec::new(), Vec::new());
    let mut unused = Vec::from_iter(existing);
    for reservation in wanted {
        let Some(at) = unused
            .iter()
            .position(|it| serves_for(it, reservation, now))
        else {
            taking.push(Step::Create(reservation.clone()));
            continue;
        };
        let old = unused.remove(at);
        let resize = Step::Resize(Reservation {
            watts: reservation.watts,
            ..old.clone()
        });
        if reservation.watts > old.watts {
            taking.push(resize);
        } else if reservation.watts < old.watts {
            giving.push(resize);
        }
    }
    giving.extend(unused.into_iter().map(|it| Step::Delete(it.name.clone())));
    [taking, giving]
}

fn take(slurm: &Slurm, licence: &str, step: &Step) -> Result<(), SlurmError> {
    match step {
        Step::Create(reservation) => {
            // At creation, Slurm refuses a sum over the total, even of reservations that are about to go.
            let created = slurm.create_reservation(reservation, licence);
            if !matches!(created, Err(SlurmError::Failed { .. })) {
                return created;
            }
            let watts = Watts(0);
            let empty = Reservation {
                watts,
                ..reservation.clone()
            };
            slurm.create_reservation(&empty, licence).or(created)?;
            slurm.resize_reservation(reservation, licence)
        }
        Step::Resize(reservation) => slurm.resize_reservation(reservation, licence),
        Step::Delete(name) => slurm.delete_reservation(name),
    }
}

/// Takes before it gives, so that no job starts on watts that are only changing hands.
pub fn bring_in_line(
    slurm: &Slurm,
    licence: &str,
    existing: &[Reservation],
    wanted: &[Reservation],
    now: Timestamp,
) -> Result<(), SlurmError> {
    let [taking, giving] = steps(existing, wanted, now);
    let mut refused = Vec::new();
    for step in taking {
        match take(slurm, licence, &step) {
            Err(error) if error.is_outage() => return Err(error),
            Err(_) => refused.push(step),
            Ok(()) => {}
        }
    }
    let mut result = Ok(());
    for step in giving.iter().chain(&refused) {
        result = result.and(take(slurm, licence, step));
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 2_000_000;
    const FOR_EVER: u64 = YEAR.as_secs();

    fn at(seconds: u64) -> Timestamp {
        Timestamp((NOW + seconds) * 1000)
    }

    fn reserve(offers: &[(u64, u32)]) -> Vec<Reservation> {
        let offers = Vec::from_iter(offers.iter().map(|(time, it)| (at(*time), Watts(*it))));
        for_offers(&offers, Watts(1000), Watts(1000))
    }

    fn layers(offers: &[(u64, u32)]) -> Vec<(u64, u64, u32)> {
        let layers = reserve(offers).into_iter();
        let layers = layers.map(|it| (it.start.0 / 1000 - NOW, it.end.0 / 1000 - NOW, it.watts.0));
        layers.collect()
    }

    #[test]
    fn a_job_that_starts_now_meets_the_deepest_cut_once() {
        let offers = [
            (0, 900),
            (100, 600),
            (200, 900),
            (300, 600),
            (400, 200),
            (500, 1000),
            (600, 200),
        ];
        let layers = layers(&offers);
        assert_eq!(layers, [(0, 500, 100), (100, 200, 300), (400, 500, 400)]);
        for length in (50..800).step_by(100) {
            let met = offers.iter().filter(|(time, _)| *time < length);
            let touched = layers.iter().filter(|(start, ..)| *start < length);
            let left = 1000 - touched.map(|(.., watts)| watts).sum::<u32>();
            assert_eq!(Some(left), met.map(|(_, watts)| *watts).min());
        }
    }

    #[test]
    fn the_whole_budget_needs_no_reservation() {
        assert_eq!(layers(&[(0, 1000), (100, 1200)]), []);
        assert_eq!(layers(&[(0, 0)]), [(0, FOR_EVER, 1000)]);
    }

    #[test]
    fn tomorrow_s_cut_is_reserved_before_today_s_ends() {
        let offers = [(0, 600), (30, 1000), (500, 600), (600, 1000), (900, 600)];
        assert_eq!(layers(&offers), [(0, 30, 400), (500, 600, 400)]);
    }

    #[test]
    fn the_passing_of_time_changes_nothing_in_slurm() {
        let existing = reserve(&[(0, 900), (100, 600), (200, 900)]);
        let wanted = reserve(&[(120, 600), (200, 900)]);
        assert_eq!(steps(&existing, &wanted, at(120)), [vec![], vec![]]);

        let [taking, giving] = steps(&existing, &reserve(&[(120, 800)]), at(120));
        assert!(matches!(&taking[..], [Step::Resize(it)] if it.watts == Watts(200)));
        assert_eq!(giving, [Step::Delete(existing[1].name.clone())]);
    }
}
