use std::collections::HashMap;
use std::time::Duration;

use libpower::clock::{ClockStep, NodeTime, Uptime};
use libpower::job::NodePower;
use libpower::protocol::maintenance::MaintenanceStage::{HandedOver, MakingRoom, Suspended};
use libpower::protocol::operation::Operation;
use libpower::protocol::settings::Cut;
use libpower::protocol::sync::NodeReport;
use libpower::units::{Amount, Watts};

use super::*;
use crate::testing::*;
use crate::{AdminCommand, Observation, ReconcileSnapshot, Result, views};

const N1: NodeIndex = NodeIndex(0);
const HOUR: Duration = Duration::from_secs(3600);

fn start(ledger: &mut Ledger, node: &str, dry_run: bool) -> Result<Operation> {
    let command = AdminCommand::StartMaintenance {
        nodes: vec![node.to_owned()],
        length: Some(HOUR),
        dry_run,
    };
    ledger.apply(command, ADMIN)
}

fn end_on_n1(ledger: &mut Ledger) {
    let nodes = vec!["n1".to_owned()];
    let ended = ledger.apply(AdminCommand::EndMaintenance { nodes }, ADMIN);
    ended.unwrap();
    ledger.settle(NOW);
}

fn stage(ledger: &Ledger) -> Option<MaintenanceStage> {
    ledger.cluster.maintenance.stage_of(N1)
}

fn charge_of_n1(ledger: &Ledger) -> f64 {
    ledger.gate.node_charges(&ledger.cluster).watts[0]
}

/// n2 has a job on both GPUs, and follows its grants.
fn n2_obeys(ledger: &mut Ledger) -> [u32; 2] {
    let mut job = allocation(1, "n2/0");
    job.gpus.extend(allocation(1, "n2/1").gpus);
    for _ in 0..3 {
        let report = NodeReport {
            generation: views::desired_state(ledger, "n2").generation,
            allocations: vec![job.clone()],
            ..report("n2", grants(ledger, "n2"))
        };
        take(ledger, report);
        ledger.settle(NOW);
    }
    grants(ledger, "n2")
}

/// The rack's 2400 W leave n2's job 500 W a GPU beside n1 at its maximum.
fn busy_site() -> Ledger {
    let mut ledger = idle_site(2400);
    assert_eq!(n2_obeys(&mut ledger), [700; 2]);
    ledger
}

fn n1_lets_go(ledger: &mut Ledger) {
    let mut report = report("n1", [700; 2]);
    report.generation = views::desired_state(ledger, "n1").generation;
    for gpu in &mut report.gpus {
        (gpu.reading, gpu.is_handed_over) = (None, true);
    }
    take(ledger, report);
    ledger.settle(NOW);
}

fn in_maintenance() -> Ledger {
    let mut ledger = busy_site();
    start(&mut ledger, "n1", false).unwrap();
    n2_obeys(&mut ledger);
    n1_lets_go(&mut ledger);
    assert_eq!(stage(&ledger), Some(HandedOver));
    ledger
}

fn restarted(ledger: &Ledger, time: &NodeTime) -> Ledger {
    let mut ledger = Ledger::new(stored(ledger), policy(), TIMING, time.wall);
    ledger.follow_clock(time);
    ledger
}

fn clocks(boot: &str, seconds: u64, step: ClockStep) -> NodeTime {
    NodeTime {
        wall: later(seconds) + step,
        uptime: Uptime {
            boot_id: boot.to_owned(),
            uptime_ns: seconds * 1_000_000_000,
        },
    }
}

#[test]
fn a_node_is_handed_over_only_once_the_others_are_read_back_lower() {
    let mut ledger = busy_site();
    let tried = start(&mut ledger, "n1", true).unwrap();
    assert_eq!((tried.losses[0].lost_w, stage(&ledger)), (Watts(400), None));

    let id = start(&mut ledger, "n1", false).unwrap().operation_id;
    ledger.settle(NOW);
    assert_eq!(grants(&ledger, "n2"), [500; 2]);
    assert!(!views::desired_state(&ledger, "n1").in_maintenance);

    n2_obeys(&mut ledger);
    assert!(views::desired_state(&ledger, "n1").in_maintenance);
    assert!(!ledger.operations.known(&id).unwrap().completed);
    n1_lets_go(&mut ledger);
    let operation = ledger.operations.known(&id).unwrap();
    assert!(operation.completed && operation.status.ok, "{operation:?}");
    assert!(views::status(&ledger, NOW).healthy);
}

#[test]
fn what_cannot_fit_is_refused_with_the_missing_watts() {
    let mut ledger = in_maintenance();
    for dry_run in [true, false] {
        let why = start(&mut ledger, "n2", dry_run).unwrap_err().0;
        assert!(why.contains("400 W are missing in rack"), "{why}");
    }
    assert_eq!(ledger.cluster.maintenance.iter().count(), 1);
}

#[test]
fn it_does_not_begin_if_the_others_fail_to_come_down() {
    let mut ledger = busy_site();
    let id = start(&mut ledger, "n1", false).unwrap().operation_id;
    ledger.settle(NOW);
    assert_eq!(stage(&ledger), Some(MakingRoom));
    ledger.tick(later(5));
    ledger.settle(later(5));
    let operation = ledger.operations.known(&id).unwrap();
    assert!(operation.completed && !operation.status.ok);
    assert_eq!((stage(&ledger), charge_of_n1(&ledger)), (None, 400.0));
}

#[test]
fn the_watts_come_back_only_after_a_read_back_that_follows_the_end() {
    let mut ledger = in_maintenance();
    let mut earlier = report("n1", [200; 2]);
    earlier.generation = views::desired_state(&ledger, "n1").generation;
    take(&mut ledger, earlier.clone());
    assert_eq!(n2_obeys(&mut ledger), [500; 2]);
    end_on_n1(&mut ledger);
    take(&mut ledger, earlier);
    assert_eq!(n2_obeys(&mut ledger), [500; 2]);
    read_back(&mut ledger, "n1", [200; 2]);
    assert_eq!(n2_obeys(&mut ledger), [700; 2]);
}

#[test]
fn a_cut_takes_from_the_others_first_and_suspends_the_maintenance_only_if_it_must() {
    let mut ledger = in_maintenance();
    let cut_to = |ledger: &mut Ledger, watts| {
        let cut = Cut::new("rack", Amount::Watts(Watts(watts)));
        let dry_run = false;
        let applied = ledger.apply(AdminCommand::CutDomain { cut, dry_run }, ADMIN);
        applied.unwrap().status
    };
    assert!(!cut_to(&mut ledger, 1800).diag_msg.contains("maintenance"));
    assert_eq!(n2_obeys(&mut ledger), [200; 2]);
    assert_eq!(stage(&ledger), Some(HandedOver));

    let status = cut_to(&mut ledger, 1600);
    assert!(status.ok && status.diag_msg.contains("suspends the maintenance of n1"));
    assert_eq!(n2_obeys(&mut ledger), [200; 2]);
    assert_eq!(stage(&ledger), Some(Suspended));
    read_back(&mut ledger, "n1", [200; 2]);
    assert_eq!(n2_obeys(&mut ledger), [600; 2]);
    assert!(!views::status(&ledger, NOW).healthy);

    let reset = AdminCommand::ResetDomain {
        domain: "rack".to_owned(),
        cut: None,
        dry_run: false,
    };
    ledger.apply(reset, ADMIN).unwrap();
    ledger.settle(NOW);
    assert_eq!(stage(&ledger), Some(MakingRoom));
    assert_eq!(n2_obeys(&mut ledger), [500; 2]);
    assert_eq!(stage(&ledger), Some(HandedOver));
}

#[test]
fn a_node_in_maintenance_has_its_room_even_while_it_is_powered_down() {
    let mut ledger = busy_site();
    ledger.cluster.mark_absent(N1, NOW);
    let operation = start(&mut ledger, "n1", false).unwrap();
    assert_eq!(operation.losses[0].lost_w, Watts(400));
    assert_eq!(n2_obeys(&mut ledger), [500; 2]);
    assert_eq!(stage(&ledger), Some(HandedOver));

    let snapshot = ReconcileSnapshot::of(&ledger);
    let shown = HashMap::from([("n1".to_owned(), NodePower::Down)]);
    ledger.observe(Observation::NodePower(&snapshot, &shown), NOW);
    assert_eq!(charge_of_n1(&ledger), 1400.0);
    end_on_n1(&mut ledger);
    ledger.observe(Observation::NodePower(&snapshot, &shown), NOW);
    assert_eq!(charge_of_n1(&ledger), 0.0);
}

#[test]
fn it_lasts_its_length_through_a_restart_and_a_step_of_the_clock() {
    for step in [ClockStep(86_400_000), ClockStep(-600_000)] {
        for is_restarted in [false, true] {
            let mut ledger = in_maintenance();
            ledger.follow_clock(&clocks("a", 0, ClockStep(0)));
            if is_restarted {
                ledger = restarted(&ledger, &clocks("a", 10, step));
            }
            for (seconds, expected) in [(3599, Some(HandedOver)), (3600, None)] {
                let time = clocks("a", seconds, step);
                ledger.follow_clock(&time);
                ledger.tick(time.wall);
                ledger.settle(time.wall);
                assert_eq!((stage(&ledger), charge_of_n1(&ledger)), (expected, 1400.0));
            }
        }
    }
}

#[test]
fn a_server_that_boots_with_its_clock_in_the_past_does_not_draw_it_out() {
    let mut ledger = in_maintenance();
    ledger.follow_clock(&clocks("a", 0, ClockStep(0)));
    let time = clocks("b", 0, ClockStep(-600_000));
    let ledger = restarted(&ledger, &time);
    let entry = ledger.cluster.maintenance.of(N1).unwrap();
    assert_eq!(entry.until, Some(time.wall + HOUR));
}
