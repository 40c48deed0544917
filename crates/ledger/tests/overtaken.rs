//! What the ledger keeps of a report that a newer one has overtaken.

// These helpers are test code too.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use ledger::{Actor, Effects, HistoryEntry, HistoryLookup, Ledger, Stored, Timing, views};
use libpower::allocation::{AllocationId, EndedBy, NodeAllocation};
use libpower::clock::Uptime;
use libpower::gpu::{Gpu, GpuSettings, Inventory, LimitRange, Reading};
use libpower::policy::{Policy, Priorities};
use libpower::protocol::sync::{Generation, GpuState, NodeReport};
use libpower::units::{Milliwatts, Timestamp, Watts};
use serde_json::json;

const NOW: Timestamp = Timestamp(1_000_000);

/// One node whose GPU is charged 200 W.
fn ledger() -> Ledger {
    let policy = Policy::new(BTreeMap::new(), None, None, Priorities::default()).unwrap();
    let timing = Timing {
        lower_deadline: Duration::from_secs(5),
        silent_after: Duration::from_secs(20),
        steering_step: None,
    };
    let mut ledger = Ledger::new(Stored::default(), policy, timing, NOW);
    let topology = json!({
        "domains": [{"name": "rack", "limit_w": 1000}],
        "nodes": [{"name": "n1", "base_w": 0, "parents": ["rack"]}],
    });
    ledger.set_topology(
        serde_json::from_value(topology).unwrap(),
        Actor {
            name: "root",
            now: NOW,
        },
    );
    for made in [1, 2] {
        let generation = views::desired_state(&ledger, "n1").generation;
        take(
            &mut ledger,
            NodeReport {
                generation,
                ..report(made, Some(200))
            },
            &HistoryLookup::New(Vec::new()),
        );
    }
    assert_eq!(charge(&ledger), 200.0);
    ledger
}

/// Without a limit, NVML has failed.
fn report(made: u64, limit: Option<u32>) -> NodeReport {
    let gpu = Gpu {
        uuid: "a".into(),
        range: Some(LimitRange {
            min: Watts(200),
            max: Watts(700),
        }),
        ..Gpu::default()
    };
    let state = |limit| GpuState {
        uuid: "a".into(),
        reading: Some(Reading {
            settings: GpuSettings {
                limit: Some(Milliwatts(limit * 1000)),
                ..GpuSettings::default()
            },
            ..Reading::default()
        }),
        max_pending_limit: Watts(limit),
        ..GpuState::default()
    };
    NodeReport {
        node: "n1".into(),
        uptime: Uptime {
            boot_id: "boot".into(),
            uptime_ns: made,
        },
        generation: Generation(u64::from(u32::MAX)),
        inventory: limit.map(|_| Inventory {
            gpus: vec![gpu],
            ..Inventory::default()
        }),
        gpus: Vec::from_iter(limit.map(state)),
        ..NodeReport::default()
    }
}

fn take(ledger: &mut Ledger, report: NodeReport, past: &HistoryLookup) -> Effects {
    let Ok(()) = ledger.take_report(report, NOW, |_| Ok::<_, Infallible>(past.clone()));
    ledger.settle(NOW)
}

fn charge(ledger: &Ledger) -> f64 {
    views::topology_view(ledger, NOW).domains[0].charge_w
}

#[test]
fn a_lifted_limit_counts_unless_the_gpu_was_read_since() {
    for (newer, charged) in [(None, 700.0), (Some(200), 200.0)] {
        let mut ledger = ledger();
        for report in [report(4, newer), report(3, Some(700))] {
            take(&mut ledger, report, &HistoryLookup::New(Vec::new()));
        }
        assert_eq!(charge(&ledger), charged, "{newer:?}");
    }
}

#[test]
fn an_allocation_that_no_other_report_shows_is_recorded_as_lost() {
    let stored = HistoryLookup::Stored {
        run: Box::default(),
        started: Timestamp(0),
        ended_by: Some(EndedBy::Epilog),
    };
    for (past, recorded) in [
        (HistoryLookup::New(Vec::new()), vec![EndedBy::LostRecord]),
        (stored, vec![]),
    ] {
        let mut ledger = ledger();
        let allocations = vec![NodeAllocation {
            id: AllocationId("unsaved".into()),
            ..NodeAllocation::default()
        }];
        take(&mut ledger, report(4, Some(200)), &past);
        let effects = take(
            &mut ledger,
            NodeReport {
                allocations,
                ..report(3, Some(200))
            },
            &past,
        );
        let endings = effects.history.into_iter().filter_map(|entry| match entry {
            HistoryEntry::Allocation(_, allocation) => Some(allocation.ending.unwrap().by),
            _ => None,
        });
        assert_eq!(Vec::from_iter(endings), recorded);
    }
}
