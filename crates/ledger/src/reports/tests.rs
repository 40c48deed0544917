use libpower::allocation::{AllocationId, EndedBy, Ending};
use libpower::clock::Uptime;
use libpower::gpu::mig::MigInventory;
use libpower::units::{JobId, Priority, Watts};

use super::*;
use crate::testing::{take, *};
use crate::{HistoryEntry, Stored, views};

/// A new server, whose database was last in use at this time.
fn restarted(ledger: &Ledger, last_in_use: Timestamp, now: Timestamp) -> Ledger {
    let stored = Stored {
        last_in_use,
        ..stored(ledger)
    };
    Ledger::new(stored, ledger.cluster.policy.clone(), TIMING, now)
}

fn take_at(ledger: &mut Ledger, report: NodeReport, now: Timestamp, past: &HistoryLookup) {
    let taken = ledger.take_report(report, now, |_| Ok::<_, ()>(past.clone()));
    taken.unwrap();
}

fn missed_on_n1(ledger: &Ledger) -> &[(JobId, AllocationId)] {
    let node = ledger.cluster.nodes.named("n1").unwrap();
    &ledger.cluster.jobs.on(node.index).missed
}

fn n1_with(allocations: Vec<NodeAllocation>) -> NodeReport {
    NodeReport {
        allocations,
        ..report("n1", [200, 200])
    }
}

#[test]
fn a_job_that_ended_after_the_backup_ends_where_it_was_last_known_until_its_node_says_more() {
    let mut ledger = idle_site(1800);
    let mut job = allocation(1, "n1/0");
    job.started = NOW;
    take(&mut ledger, n1_with(vec![job.clone()]));
    let ledger = restarted(&ledger, later(10), later(500));
    // A second restart, before the node has reported, knows no more than the first.
    let mut ledger = restarted(&ledger, later(600), later(900));
    let unknown = HistoryLookup::New(Vec::new());
    take_at(&mut ledger, n1_with(Vec::new()), later(900), &unknown);
    let history = ledger.take_history();
    let [HistoryEntry::Allocation(_, ended), HistoryEntry::Run(run)] = &history[..] else {
        panic!("{history:?}");
    };
    assert!(ended.is_partial());
    assert_eq!(ended.ending.unwrap().at, later(10));
    assert_eq!(missed_on_n1(&ledger), [(job.job.id, job.id.clone())]);

    job.ending = Some(Ending {
        at: later(30),
        by: EndedBy::Epilog,
    });
    let past = HistoryLookup::Stored {
        run: Box::new(run.clone()),
        started: NOW,
        ended_by: ended.ended_by(),
    };
    take_at(&mut ledger, n1_with(vec![job]), later(901), &past);
    let history = ledger.take_history();
    let [HistoryEntry::Allocation(_, ended), HistoryEntry::Run(run)] = &history[..] else {
        panic!("{history:?}");
    };
    assert_eq!((ended.is_partial(), run.ended), (false, Some(later(30))));
    assert_eq!(missed_on_n1(&ledger), []);
}

#[test]
fn the_newest_mig_inventory_counts_whatever_has_overtaken_its_report() {
    let mut ledger = idle_site(1800);
    for (uptime_ns, trouble) in [(3, None), (2, Some("newer")), (1, Some("older"))] {
        let mut report = n1_with(Vec::new());
        report.uptime = Uptime {
            uptime_ns,
            ..Uptime::default()
        };
        report.mig_inventory = trouble.map(|trouble| MigInventory {
            trouble: Some(trouble.to_owned()),
            ..MigInventory::default()
        });
        take(&mut ledger, report);
    }
    let node = ledger.cluster.nodes.named("n1").unwrap();
    assert_eq!(node.mig_trouble().as_deref(), Some("newer"));
}

#[test]
fn no_deadline_to_lower_runs_while_the_agents_come_back_after_a_start() {
    let mut ledger = restarted(&idle_site(1000), NOW, NOW);
    take(&mut ledger, report("n1", [700, 700]));
    let unknown = HistoryLookup::New(Vec::new());
    let mut overdue = Vec::new();
    for second in 0..15 {
        if second == 8 {
            take_at(&mut ledger, report("n2", [200, 200]), later(8), &unknown);
        }
        ledger.tick(later(second));
        ledger.settle(later(second));
        if !views::status(&ledger, later(second)).faults.is_empty() {
            overdue.push(second);
        }
    }
    assert_eq!(overdue, [12, 13, 14]);
}

#[test]
fn a_large_site_puts_off_the_fit_for_an_agent_and_not_for_a_hook() {
    for (from_agent, granted) in [(true, 200), (false, 700)] {
        let mut ledger = idle_site(1800);
        let report = NodeReport {
            from_agent,
            ..n1_with(vec![allocation(1, "n1/0")])
        };
        take(&mut ledger, report);
        ledger.take_effects();
        assert_eq!(grants(&ledger, "n1"), [granted, 200]);
    }
}

#[test]
fn a_large_site_takes_back_a_raise_that_does_not_fit_beside_a_move() {
    let mut ledger = idle_site(1300);
    take(&mut ledger, n1_with(vec![allocation(1, "n1/0")]));
    ledger.settle(NOW);
    assert_eq!(grants(&ledger, "n1"), [700, 200]);
    let generation = views::desired_state(&ledger, "n1").generation;
    // The node has stored that grant, but has moved the watts to the next job in place of writing it.
    let mut report = NodeReport {
        generation,
        allocations: vec![allocation(2, "n1/1")],
        ..report("n1", [200, 700])
    };
    report.gpus[1].offline_limit = Some(Watts(700));
    take(&mut ledger, report);
    ledger.take_effects();
    assert_eq!(grants(&ledger, "n1"), [200, 700]);
}

#[test]
fn a_large_site_tells_a_node_of_an_excess_in_its_first_answer_after_a_restart() {
    let mut ledger = idle_site(1000);
    take(&mut ledger, report("n1", [700, 700]));
    let mut ledger = restarted(&ledger, NOW, NOW);
    ledger.take_effects();
    assert!(views::desired_state(&ledger, "n1").is_beneath_excess);
}

#[test]
fn a_restart_ranks_running_jobs_by_the_config_that_it_reads() {
    let mut ledger = idle_site(1800);
    ledger.admit(job_start(1, "n1"), NOW);
    ledger.cluster.policy.priorities.default = Priority(7);
    let ledger = restarted(&ledger, NOW, NOW);
    assert_eq!(views::groups(&ledger, true)[0].priority, Priority(7));
}

#[test]
fn a_prolog_finds_its_run_after_the_clock_was_set_back() {
    let mut ledger = idle_site(1800);
    ledger.admit(job_start(1, "n1"), later(3600));
    let run = ledger.cluster.jobs.iter().next().unwrap().run.clone();
    let mut job = allocation(1, "n1/0");
    job.started = NOW;
    let past = HistoryLookup::New(vec![run]);
    take_at(&mut ledger, n1_with(vec![job]), NOW, &past);
    assert_eq!(ledger.cluster.jobs.iter().count(), 1);
}
