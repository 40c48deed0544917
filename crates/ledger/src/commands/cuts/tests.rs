use libpower::protocol::operation::Operation;
use libpower::protocol::settings::Recurrence;
use libpower::units::{Amount, Watts};

use super::*;
use crate::testing::*;
use crate::{AdminCommand, Observation, views};

fn to(watts: u32) -> Cut {
    Cut::new("rack", Amount::Watts(Watts(watts)))
}

fn set(ledger: &mut Ledger, cut: Cut, dry_run: bool) -> Operation {
    let command = AdminCommand::CutDomain { cut, dry_run };
    ledger.apply(command, ADMIN).unwrap()
}

fn reset(ledger: &mut Ledger, cut: Option<u64>, dry_run: bool) -> Result<Operation> {
    let command = AdminCommand::ResetDomain {
        domain: "rack".to_owned(),
        cut: cut.map(CutId),
        dry_run,
    };
    ledger.apply(command, ADMIN)
}

fn limit_at(ledger: &mut Ledger, seconds: u64) -> f64 {
    ledger.tick(later(seconds));
    views::status(ledger, later(seconds)).domains[0]
        .limit_w
        .unwrap()
}

fn ids(cuts: &[CutView]) -> Vec<u64> {
    cuts.iter().map(|cut| cut.id.0).collect()
}

#[test]
fn no_cut_replaces_another() {
    let mut ledger = idle_site(2000);
    set(&mut ledger, to(1500), false);
    let short = Cut {
        length_ms: Some(2000),
        ..to(1000)
    };
    set(&mut ledger, short, false);
    let reply = set(&mut ledger, to(1900), false).status;
    assert!(reply.ok);
    assert!(reply.diag_msg.contains("cut 1 to 1500 W stays in force"));
    assert!(reply.diag_msg.contains("domain reset rack --cut 2"));
    assert_eq!(limit_at(&mut ledger, 1), 1000.0);
    assert_eq!(limit_at(&mut ledger, 2), 1500.0);
}

#[test]
fn the_cut_that_holds_is_listed_first_and_one_can_be_dropped_alone() {
    let mut ledger = idle_site(2000);
    for (watts, from_ms) in [
        (900, later(900)),
        (950, later(600)),
        (1800, NOW),
        (1500, NOW),
    ] {
        let cut = Cut {
            from_ms,
            ..to(watts)
        };
        set(&mut ledger, cut, false);
    }
    assert_eq!(ids(&views::cuts(&ledger, None, NOW).unwrap()), [4, 3, 2, 1]);
    let all = reset(&mut ledger, None, true).unwrap();
    assert_eq!(ids(&all.cuts), [4, 3, 2, 1]);

    reset(&mut ledger, Some(4), false).unwrap();
    assert_eq!(limit_at(&mut ledger, 0), 1800.0);
    assert!(reset(&mut ledger, Some(4), false).is_err());
    assert_eq!(ids(&views::cuts(&ledger, None, NOW).unwrap()), [3, 2, 1]);
}

#[test]
fn a_cut_that_cannot_be_met_is_applied_and_fails_with_the_missing_watts() {
    for (from_ms, dry_run) in [(NOW, false), (NOW, true), (later(600), false)] {
        let mut ledger = idle_site(2000);
        ledger.admit(job_start(1, "n1"), NOW);
        let met = set(&mut ledger, Cut { from_ms, ..to(800) }, true);
        assert_eq!((met.status.ok, met.missing_w), (true, None));
        assert!(met.status.diag_msg.contains("it can be met"));

        let unmet = set(&mut ledger, Cut { from_ms, ..to(650) }, dry_run);
        assert_eq!((unmet.status.ok, unmet.missing_w), (false, Some(150)));
        let expected = if dry_run { 2000.0 } else { 650.0 };
        assert_eq!(limit_at(&mut ledger, 600), expected);
    }
}

#[test]
fn a_paused_node_counts_against_a_cut_and_is_named() {
    let mut ledger = idle_site(2000);
    ledger.admit(job_start(1, "n1"), NOW);
    obey(&mut ledger);
    let pause = AdminCommand::SetMode {
        mode: Mode::Pause,
        nodes: Some(vec!["n1".to_owned()]),
    };
    ledger.apply(pause, ADMIN).unwrap();
    let unmet = set(&mut ledger, to(1500), true);
    assert_eq!(unmet.missing_w, Some(300));
    assert!(unmet.status.diag_msg.contains("those of n1 cannot"));
}

#[test]
fn lowering_begins_before_a_cut_and_nothing_rises_in_a_short_gap_between_two() {
    let mut ledger = idle_site(2000);
    ledger.admit(job_start(1, "n1"), NOW);
    obey(&mut ledger);
    for (from, until) in [(16, 17), (18, 19)] {
        let (from_ms, until_ms) = (later(from), Some(later(until)));
        set(
            &mut ledger,
            Cut {
                from_ms,
                until_ms,
                ..to(1400)
            },
            false,
        );
    }
    for (second, limit, grant) in [
        (0, 2000.0, 700),
        (1, 2000.0, 500),
        (16, 1400.0, 500),
        (17, 2000.0, 500),
        (19, 2000.0, 700),
    ] {
        assert_eq!(limit_at(&mut ledger, second), limit);
        ledger.settle(later(second));
        assert_eq!(grants(&ledger, "n1"), [grant; 2], "{second}");
        assert_eq!(views::status(&ledger, later(second)).over_limit, []);
        read_back(&mut ledger, "n1", [grant; 2]);
    }
}

#[test]
fn a_recurring_cut_is_in_force_at_once_inside_its_window_and_needs_its_time_zone() {
    // It is 00:16 on a Thursday in UTC, and still Wednesday five hours to the west.
    let every = Recurrence {
        days: "wed".parse().unwrap(),
        at: "19:00".to_owned(),
        length_ms: 3_600_000,
        time_zone: Some("West".to_owned()),
    };
    let mut ledger = idle_site(2000);
    let with = |every| AdminCommand::CutDomain {
        cut: Cut {
            every: Some(every),
            ..to(1500)
        },
        dry_run: false,
    };
    let unknown = ledger.apply(with(every.clone()), ADMIN).unwrap_err();
    assert!(unknown.0.contains("time zone 'West'"));
    let zone = jiff::tz::TimeZone::fixed(jiff::tz::offset(-5));
    ledger.observe(
        Observation::TimeZones(vec![(every.time_zone.clone(), zone)]),
        NOW,
    );
    for bad in [
        Recurrence {
            at: "25:00".to_owned(),
            ..every.clone()
        },
        Recurrence {
            length_ms: u64::MAX,
            ..every.clone()
        },
        Recurrence {
            days: serde_json::from_str("[]").unwrap(),
            ..every.clone()
        },
    ] {
        assert!(ledger.apply(with(bad), ADMIN).is_err());
    }

    assert_eq!(
        ledger.apply(with(every), ADMIN).unwrap().status.diag_msg,
        "limited rack to 1500 W every wed at 19:00 (West) for 1h00m, now until \
         1970-01-01T01:00:00 UTC (cut 1)"
    );
    let week = 7 * 86_400;
    let limits = [0, 2600, week].map(|second| limit_at(&mut ledger, second));
    assert_eq!(limits, [1500.0, 2000.0, 1500.0]);
    assert_eq!(ids(&reset(&mut ledger, Some(1), false).unwrap().cuts), [1]);
    assert_eq!(limit_at(&mut ledger, 2 * week), 2000.0);
}
