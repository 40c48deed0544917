use libpower::protocol::operation::Operation;
use libpower::units::{Amount, Watts};

use super::*;
use crate::testing::*;
use crate::{AdminCommand, views};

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
    ledger.cluster.site.limits()[0]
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
