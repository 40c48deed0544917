use libpower::protocol::sync::NodeReport;
use libpower::units::Milliwatts;

use super::MeterAnswer::{Failed, Pending};
use super::*;
use crate::testing::*;
use crate::{Observation, Stored, rows, views};

/// n1's job draws all that it is granted, and n2 is idle and draws nothing. Returns the job's draw.
fn run_nodes(ledger: &mut Ledger) -> u32 {
    let mut job = allocation(1, "n1/0");
    job.gpus.extend(allocation(1, "n1/1").gpus);
    for _ in 0..3 {
        for (node, allocations) in [("n1", vec![job.clone()]), ("n2", Vec::new())] {
            let mut report = NodeReport {
                generation: views::desired_state(ledger, node).generation,
                allocations,
                ..report(node, grants(ledger, node))
            };
            for reading in report.gpus.iter_mut().flat_map(|gpu| &mut gpu.reading) {
                let draw = reading.settings.limit.filter(|_| node == "n1");
                reading.draw = draw.or(Some(Milliwatts(0)));
            }
            crate::testing::take(ledger, report);
        }
        ledger.tick(NOW);
        ledger.settle(NOW);
    }
    grants(ledger, "n1").iter().sum()
}

fn answer(ledger: &mut Ledger, rounds: usize, of_draw: impl Fn(f64) -> MeterAnswer) -> u32 {
    for _ in 0..rounds {
        let answers = [("rack".to_owned(), of_draw(run_nodes(ledger).into()))];
        ledger.observe(Observation::Meters(answers.into()), NOW);
    }
    run_nodes(ledger)
}

fn beside(watts: f64) -> impl Fn(f64) -> MeterAnswer {
    move |draw| MeterAnswer::Watts(draw + watts)
}

/// 500 W of the rack's 1800 W are unknown, and n2 holds 400 W.
fn tightened() -> Ledger {
    let mut ledger = idle_site(1800);
    assert_eq!(answer(&mut ledger, 5, beside(0.0)), 1400);
    assert_eq!(answer(&mut ledger, 2, beside(500.0)), 900);
    ledger
}

#[test]
fn a_breach_is_shown_and_comes_off_the_gpus() {
    let mut ledger = tightened();
    let status = views::status(&ledger, NOW);
    assert!(!status.healthy && status.meters[0].is_over_limit);
    assert_eq!(status.meters[0].implied_base_load_w, Some(Watts(250)));
    assert_eq!(answer(&mut ledger, 40, beside(500.0)), 900);
    let status = views::status(&ledger, NOW);
    assert!(status.healthy);
    assert_eq!(
        (status.domains[0].charge_w, status.domains[0].headroom_w),
        (1800.0, Some(0.0))
    );
    assert_eq!(answer(&mut ledger, 11, beside(0.0)), 900);
    assert_eq!(answer(&mut ledger, 25, beside(0.0)), 1400);
}

#[test]
fn a_low_reading_lifts_no_limit() {
    let mut ledger = idle_site(1400);
    assert_eq!(answer(&mut ledger, 40, beside(-600.0)), 1000);
}

#[test]
fn a_meter_that_cannot_be_used_is_a_fault_and_moves_nothing() {
    let absurd = [f64::NAN, f64::INFINITY, -1.0, 0.0, 1.4, 1.4e6].map(MeterAnswer::Watts);
    for bad in absurd.into_iter().chain([Pending, Failed("no".to_owned())]) {
        let mut ledger = tightened();
        assert_eq!(answer(&mut ledger, 40, |_| bad.clone()), 900);
        let status = views::status(&ledger, NOW);
        assert!(
            !status.healthy && status.meters[0].fault.is_some(),
            "{bad:?}"
        );
        assert_eq!(answer(&mut ledger, 11, beside(0.0)), 900);
    }
}

#[test]
fn neither_a_restart_nor_a_config_without_the_meter_lifts_at_once() {
    let stored = Stored {
        site: rows::site(&tightened()),
        ..Stored::default()
    };
    let mut ledger = Ledger::new(stored, policy(), TIMING, NOW);
    let mut limits = vec![ledger.cluster.site.limits()[0]];
    for _ in 0..21 {
        ledger.observe(Observation::Meters(BTreeMap::new()), NOW);
        limits.push(ledger.cluster.site.limits()[0]);
    }
    assert_eq!([limits[0], limits[1], limits[20]], [1300.0, 1325.0, 1800.0]);
    assert_eq!(views::status(&ledger, NOW).meters, []);
}
