use libpower::allocation::Cause;
use libpower::protocol::sync::NodeReport;

use super::*;
use crate::testing::*;
use crate::{Stored, rows, views};

fn show_job_1(ledger: &mut Ledger, location: JobLocation) {
    let running = JobLocation::On(vec!["n2".to_owned()]);
    let queue = Queue(HashMap::from([(JobId(1), location), (JobId(2), running)]));
    let snapshot = ReconcileSnapshot::of(ledger);
    ledger.observe(Observation::Queue(&snapshot, &queue), NOW);
    obey(ledger);
}

#[test]
fn a_suspended_job_keeps_only_its_floor_while_slurm_shows_it_so() {
    let mut ledger = idle_site(2000);
    ledger.admit(job_start(1, "n1"), NOW);
    ledger.admit(job_start(2, "n2"), NOW);
    let n1 = vec!["n1".to_owned()];
    show_job_1(&mut ledger, JobLocation::Suspended(n1.clone()));
    assert_eq!(NODES.map(|it| grants(&ledger, it)), [[350; 2], [650; 2]]);
    let cause = &views::desired_state(&ledger, "n1").grants[0].cause;
    assert_eq!(*cause, Cause::Suspended);
    assert!(ReconcileSnapshot::awaits_resume(&ledger));

    show_job_1(&mut ledger, JobLocation::On(n1.clone()));
    assert_eq!(NODES.map(|it| grants(&ledger, it)), [[500; 2]; 2]);
    assert!(!ReconcileSnapshot::awaits_resume(&ledger));

    show_job_1(&mut ledger, JobLocation::Suspended(n1));
    ledger.observe(Observation::NoQueue, NOW);
    obey(&mut ledger);
    assert_eq!(NODES.map(|it| grants(&ledger, it)), [[500; 2]; 2]);
}

/// Shows Slurm's word on n1, and gives what n1 is charged then.
fn show_n1(ledger: &mut Ledger, power: NodePower) -> f64 {
    let shown = HashMap::from([("n1".to_owned(), power)]);
    let snapshot = ReconcileSnapshot::of(ledger);
    ledger.observe(Observation::NodePower(&snapshot, &shown), NOW);
    ledger.gate.node_charges(&ledger.cluster).watts[0]
}

fn booted_at(seconds: u64) -> NodePower {
    NodePower::BootedAt(Timestamp(seconds * 1000))
}

fn restart(ledger: &Ledger) -> Ledger {
    let nodes = ledger.cluster.nodes.iter();
    let stored = Stored {
        site: rows::site(ledger),
        nodes: nodes.map(|node| rows::node(ledger, node.index)).collect(),
        ..Stored::default()
    };
    Ledger::new(stored, policy(), TIMING, NOW)
}

#[test]
fn a_silent_node_that_has_rebooted_is_charged_its_defaults_until_it_reports() {
    // slurmctld's clock is far behind the server's.
    let mut ledger = idle_site(800);
    assert_eq!(show_n1(&mut ledger, booted_at(100)), 400.0);
    let mut ledger = restart(&ledger);
    assert_eq!(show_n1(&mut ledger, booted_at(101)), 400.0);
    assert_eq!(show_n1(&mut ledger, booted_at(300)), 1400.0);

    for _ in 0..2 {
        read_back(&mut ledger, "n1", [200, 200]);
    }
    ledger.tick(later(60));
    assert_eq!(show_n1(&mut ledger, booted_at(300)), 400.0);
    assert_eq!(show_n1(&mut ledger, NodePower::Down), 0.0);
    assert_eq!(show_n1(&mut ledger, booted_at(300)), 0.0);
    assert_eq!(show_n1(&mut ledger, booted_at(400)), 1400.0);
}

#[test]
fn a_reboot_counts_once_the_node_is_silent_unless_its_last_report_came_after_it() {
    for (uptime_s, charge) in [(900, 1400.0), (50, 400.0)] {
        let mut ledger = idle_site(800);
        show_n1(&mut ledger, booted_at(100));
        let mut report = NodeReport {
            generation: views::desired_state(&ledger, "n1").generation,
            ..report("n1", [200, 200])
        };
        report.uptime.uptime_ns = uptime_s * 1_000_000_000;
        crate::testing::take(&mut ledger, report);
        assert_eq!(show_n1(&mut ledger, booted_at(950)), 400.0);
        ledger.tick(later(60));
        assert_eq!(show_n1(&mut ledger, booted_at(950)), charge);
    }
}
