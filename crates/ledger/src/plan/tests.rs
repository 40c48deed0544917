use libpower::topology::DomainId;
use libpower::units::Priority;

use super::*;
use crate::Ledger;
use crate::reason::Limiter;
use crate::testing::*;

const FULL_RACK: Limiter = Limiter::Domain(DomainId(0));

/// The planned limit of each node's first GPU.
fn caps(ledger: &mut Ledger) -> [Option<(u32, Reason)>; 2] {
    ledger.replan(NOW);
    [0, 1].map(|node| {
        ledger.plan.on(NodeIndex(node))[0]
            .fitted
            .map(|planned| (planned.watts.0, planned.reason))
    })
}

#[test]
fn jobs_of_one_priority_share_what_the_idle_gpus_leave() {
    let mut ledger = idle_site(2000);
    ledger.admit(job_start(1, "n1"), NOW);
    assert_eq!(
        caps(&mut ledger),
        [
            Some((700, Reason::Satisfied)),
            Some((200, Reason::Satisfied))
        ]
    );
    ledger.admit(job_start(2, "n2"), NOW);
    assert_eq!(
        caps(&mut ledger),
        [Some((500, Reason::Throttled(FULL_RACK))); 2]
    );
}

#[test]
fn a_job_that_has_had_its_floors_keeps_them_before_an_equal_newcomer() {
    let mut ledger = idle_site(1200);
    ledger.admit(job_start(1, "n1"), NOW);
    ledger.replan(NOW);
    ledger.admit(job_start(2, "n2"), NOW);
    let expected = [
        Some((350, Reason::Throttled(FULL_RACK))),
        Some((250, Reason::Starved(FULL_RACK))),
    ];
    assert_eq!(caps(&mut ledger), expected);
}

#[test]
fn a_more_important_newcomer_has_its_floors_first() {
    let mut ledger = idle_site(1200);
    ledger
        .cluster
        .policy
        .priorities
        .partition
        .insert("low".to_owned(), Priority(9));
    let mut low = job_start(1, "n1");
    low.job.partition = Some("low".to_owned());
    ledger.admit(low, NOW);
    ledger.replan(NOW);
    ledger.admit(job_start(2, "n2"), NOW);
    let expected = [
        Some((250, Reason::Starved(FULL_RACK))),
        Some((350, Reason::Throttled(FULL_RACK))),
    ];
    assert_eq!(caps(&mut ledger), expected);
}

#[test]
fn a_silent_node_is_fixed_load_at_its_charge() {
    let mut ledger = idle_site(1400);
    ledger.admit(job_start(1, "n1"), later(19));
    read_back(&mut ledger, "n2", [300, 300]);
    ledger.tick(later(20));
    assert_eq!(
        caps(&mut ledger),
        [Some((400, Reason::Throttled(FULL_RACK))), None]
    );
}

#[test]
fn a_small_raise_is_held_back_unless_it_reaches_the_target() {
    for (level, planned, wanted) in [
        (600, 604, 600),
        (600, 605, 605),
        (698, 700, 700),
        (600, 599, 599),
    ] {
        let fitted = Some(PlannedLimit {
            watts: Watts(planned),
            reason: Reason::Satisfied,
        });
        let plan = GpuPlan {
            fitted,
            ..GpuPlan::default()
        };
        assert_eq!(
            budgeted_limit(&plan, Watts(700), Watts(level), Reason::Satisfied).watts,
            Watts(wanted)
        );
    }
}
