use libpower::protocol::admission::Admission;
use libpower::protocol::groups::GroupSpec;
use libpower::units::{Amount, Watts};

use super::*;
use crate::testing::*;

/// A job on n2 fills the rack, and the inactive group `lab` has n1.
fn busy_site() -> Ledger {
    let mut ledger = idle_site(1800);
    ledger.admit(job_start(1, "n2"), NOW);
    create_group(&mut ledger, "n1");
    obey(&mut ledger);
    ledger
}

/// Compares every field of every part.
fn assert_unchanged<T>(ledger: &mut Ledger, action: impl FnOnce(&mut Ledger) -> T) -> T {
    let before = format!("{ledger:?}");
    let result = action(ledger);
    assert_eq!(format!("{ledger:?}"), before);
    result
}

#[test]
fn a_dry_run_says_who_would_lose_and_changes_nothing() {
    let mut ledger = busy_site();
    let terms = Terms {
        dry_run: true,
        ..Terms::default()
    };
    let cut = Cut::new("rack", Amount::Watts(Watts(1400)));
    let create = GroupChange::Create(GroupSpec::default());
    for (command, lost) in [
        (
            AdminCommand::ChangeGroup {
                name: "lab".to_owned(),
                change: GroupChange::Activate,
                terms,
            },
            500,
        ),
        (
            AdminCommand::ChangeGroup {
                name: "new".to_owned(),
                change: create,
                terms,
            },
            0,
        ),
        (AdminCommand::CutDomain { cut, dry_run: true }, 400),
        (
            AdminCommand::ResetDomain {
                domain: "rack".to_owned(),
                cut: None,
                dry_run: true,
            },
            0,
        ),
    ] {
        let operation =
            assert_unchanged(&mut ledger, |ledger| ledger.apply(command, ADMIN)).unwrap();
        assert!(operation.completed && operation.dry_run);
        assert_eq!(
            operation
                .losses
                .iter()
                .map(|loss| loss.lost_w)
                .sum::<Watts>(),
            Watts(lost)
        );
    }
}

#[test]
fn a_dry_run_of_gpu_limits_changes_nothing() {
    let mut ledger = busy_site();
    change_group(&mut ledger, GroupChange::Activate, Terms::default()).unwrap();
    obey(&mut ledger);
    let policies = vec![GpuPolicy {
        node: "n1".to_owned(),
        limits: vec![Amount::percent(50); 2],
    }];
    let command = AdminCommand::SetGpuPolicy {
        policies,
        dry_run: true,
    };
    let operation = assert_unchanged(&mut ledger, |ledger| ledger.apply(command, ADMIN)).unwrap();
    assert_eq!(operation.results[1].set_limit, Watts(350));
}

#[test]
fn a_refused_command_changes_nothing() {
    let mut ledger = busy_site();
    let terms = Terms {
        allow_reprovision: false,
        ..Terms::default()
    };
    let nodes = vec!["n1".to_owned(), "typo".to_owned()];
    for command in [
        AdminCommand::ChangeGroup {
            name: "lab".to_owned(),
            change: GroupChange::Activate,
            terms,
        },
        AdminCommand::SetMode {
            mode: Mode::Restore,
            nodes: Some(nodes.clone()),
        },
        AdminCommand::SetNodes {
            nodes: nodes.clone(),
            change: None,
        },
        AdminCommand::ForgetNodes { nodes },
    ] {
        assert_unchanged(&mut ledger, |ledger| ledger.apply(command, ADMIN)).unwrap_err();
    }
}

#[test]
fn a_refused_strict_job_leaves_only_its_history() {
    let mut ledger = busy_site();
    let mut start = job_start(2, "n1");
    start.request.strict = true;
    let admission = ledger.admit(start, NOW);
    assert!(
        matches!(
            admission,
            Admission::Refused {
                for_good: false,
                ..
            }
        ),
        "{admission:?}"
    );
    let effects = ledger.settle(NOW);
    assert_eq!(
        (
            effects.history.len(),
            effects.groups.len(),
            effects.reissued
        ),
        (2, 0, vec![])
    );
}

#[test]
fn an_admin_s_change_is_flushed_whatever_their_name() {
    let mut ledger = busy_site();
    let admin = Actor {
        name: crate::SERVER_NAME,
        now: NOW,
    };
    ledger
        .apply(AdminCommand::SetSteering { on: false }, admin)
        .unwrap();
    let effects = ledger.take_effects();
    assert!(effects.needs_fsync && effects.site.is_some());
}
