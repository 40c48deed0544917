use libpower::protocol::admission::Admission;
use libpower::protocol::groups::{GroupChange, Terms};
use libpower::protocol::settings::Cut;
use libpower::protocol::sync::Mode;
use libpower::units::{Amount, JobId, Watts};

use super::{queue, queue_snapshot};
use crate::testing::{
    ADMIN, NOW, change_group, create_group, idle_site, job_start, later, obey, report, take,
};
use crate::{AdminCommand, Ledger};

/// The four GPUs take 800 W at their minimum.
fn site(rack_w: u32) -> Ledger {
    let mut ledger = idle_site(rack_w);
    ledger.cluster.policy.jobs_wait_for_power = true;
    ledger
}

fn admit(ledger: &mut Ledger, id: u32, node: &str, strict: bool) -> Admission {
    let mut start = job_start(id, node);
    start.request.strict = strict;
    let admission = ledger.admit(start, NOW);
    obey(ledger);
    admission
}

#[test]
fn a_strict_job_that_the_licence_lets_through_is_admitted() {
    // A plain job needs 2 x 150 W, and a strict one 2 x 500 W.
    for (rack_w, fits) in [(2100, true), (2099, false)] {
        let mut ledger = site(rack_w);
        admit(&mut ledger, 1, "n1", false);
        let view = queue(&ledger);
        assert_eq!(view.used_w, Watts(300));
        assert_eq!(view.offered_w >= Some(Watts(1300)), fits);
        assert_eq!(
            admit(&mut ledger, 2, "n2", true) == Admission::Admitted,
            fits
        );
    }
}

#[test]
fn a_job_holds_what_its_gpus_need() {
    let mut ledger = site(2100);
    admit(&mut ledger, 1, "n1", true);
    let held = queue_snapshot(&ledger, NOW).jobs[&JobId(1)];
    assert_eq!((held.watts, held.is_complete), (Watts(1000), true));

    let mut start = job_start(2, "n2");
    start.nodes.push("n3".to_owned());
    ledger.admit(start, NOW);
    let held = queue_snapshot(&ledger, NOW).jobs[&JobId(2)];
    assert_eq!((held.watts, held.is_complete), (Watts(300), false));
}

#[test]
fn the_offer_follows_a_scheduled_cut() {
    let mut ledger = site(2000);
    let mut cut = Cut::new("rack", Amount::Watts(Watts(1200)));
    (cut.from_ms, cut.until_ms) = (later(600), Some(later(900)));
    let dry_run = false;
    let command = AdminCommand::CutDomain { cut, dry_run };
    ledger.apply(command, ADMIN).unwrap();
    let snapshot = queue_snapshot(&ledger, NOW);
    let expected = [(NOW, 1200), (later(600), 400), (later(900), 1200)];
    assert_eq!(snapshot.offers, expected.map(|(at, it)| (at, Watts(it))));
    assert_eq!(snapshot.most, Some(Watts(1200)));
}

#[test]
fn an_admin_s_floors_come_off_the_offer() {
    let mut ledger = site(2000);
    create_group(&mut ledger, "n2");
    change_group(&mut ledger, GroupChange::Activate, Terms::default()).unwrap();
    obey(&mut ledger);
    let view = queue(&ledger);
    assert_eq!((view.offered_w, view.used_w), (Some(Watts(900)), Watts(0)));
    assert_eq!(view.most_w, Some(Watts(1200)));
}

#[test]
fn a_silent_node_s_job_is_not_counted_twice() {
    let mut ledger = site(2400);
    admit(&mut ledger, 1, "n1", false);
    take(&mut ledger, report("n1", [700, 700]));
    let n2 = ledger.cluster.nodes.named("n2").unwrap().index;
    ledger.cluster.nodes.expect_until(n2, later(100));
    ledger.tick(later(30));
    let view = queue(&ledger);
    // n1 keeps 1400 W, which leaves n2 600 W above its minimum.
    assert_eq!(view.offered_w.unwrap().above(view.used_w), Watts(600));
}

#[test]
fn no_job_waits_while_gpupower_only_observes() {
    let mut ledger = site(2000);
    let (mode, nodes) = (Mode::Observe, None);
    let command = AdminCommand::SetMode { mode, nodes };
    ledger.apply(command, ADMIN).unwrap();
    let snapshot = queue_snapshot(&ledger, NOW);
    assert!(snapshot.offers.is_empty() && snapshot.prices.nodes.is_empty());
}
