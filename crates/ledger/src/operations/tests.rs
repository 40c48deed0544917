use libpower::protocol::entity::Entity;
use libpower::protocol::groups::{GpuPolicy, GroupChange, GroupUpdate, Terms};
use libpower::protocol::operation::OperationId;
use libpower::units::{Amount, Priority};

use super::*;
use crate::testing::*;
use crate::{AdminCommand, Stored, views};

/// A new server, which has loaded all rows and these of the operations.
fn restarted(ledger: &Ledger, operations: Vec<(u64, Option<OperationRow>)>) -> Ledger {
    let operations = Vec::from_iter(operations.into_iter().filter_map(|(_, row)| row));
    let stored = Stored {
        operations: serde_json::from_value(serde_json::json!(operations)).unwrap(),
        ..stored(ledger)
    };
    Ledger::new(stored, policy(), TIMING, NOW)
}

fn activate_strictly() -> (Ledger, OperationId) {
    let mut ledger = idle_site(1800);
    create_group(&mut ledger, "n1");
    let terms = Terms {
        strict: true,
        ..Terms::default()
    };
    let operation = change_group(&mut ledger, GroupChange::Activate, terms).unwrap();
    (ledger, operation.operation_id)
}

fn outcome(ledger: &Ledger, id: &OperationId) -> (bool, bool, Phase) {
    let operation = ledger.operations.known(id).unwrap();
    (
        operation.completed,
        operation.status.ok,
        ledger.cluster.groups.named("lab").unwrap().phase,
    )
}

#[test]
fn an_operation_ends_when_its_limits_are_read_back() {
    let (mut ledger, id) = activate_strictly();
    ledger.settle(NOW);
    read_back(&mut ledger, "n1", [700, 200]);
    ledger.settle(NOW);
    assert_eq!(outcome(&ledger, &id), (false, true, Phase::Activating));
    read_back(&mut ledger, "n1", [700, 700]);
    ledger.settle(NOW);
    assert_eq!(outcome(&ledger, &id), (true, true, Phase::Active));
}

#[test]
fn a_strict_change_that_a_node_does_not_confirm_in_time_is_undone() {
    let (mut ledger, id) = activate_strictly();
    ledger.settle(later(10));
    assert_eq!(outcome(&ledger, &id), (true, false, Phase::Inactive));
    assert_eq!(grants(&ledger, "n1"), [200, 200]);
}

#[test]
fn an_undo_and_its_answer_outlast_restarts() {
    let (mut ledger, id) = activate_strictly();
    let rows = ledger.settle(NOW).operations;
    let mut ledger = restarted(&ledger, rows);
    ledger.settle(NOW);
    assert_eq!(outcome(&ledger, &id), (false, true, Phase::Activating));
    let undone = ledger.settle(later(10));
    assert!(undone.needs_fsync);
    let ledger = restarted(&ledger, undone.operations);
    assert_eq!(outcome(&ledger, &id), (true, false, Phase::Inactive));
}

#[test]
fn a_strict_change_that_is_confirmed_after_a_restart_holds() {
    let (mut ledger, id) = activate_strictly();
    let rows = ledger.settle(NOW).operations;
    let mut ledger = restarted(&ledger, rows);
    obey(&mut ledger);
    assert_eq!(outcome(&ledger, &id), (true, true, Phase::Active));
}

#[test]
fn a_group_that_may_be_put_back_can_only_be_deleted() {
    let (mut ledger, _) = activate_strictly();
    obey(&mut ledger);
    let strict = Terms {
        strict: true,
        ..Terms::default()
    };
    let update = GroupChange::Update(GroupUpdate {
        priority: Some(Priority(3)),
        ..GroupUpdate::default()
    });
    change_group(&mut ledger, update.clone(), strict).unwrap();
    let mut refusals = Vec::new();
    for change in [
        update,
        GroupChange::Add(Entity::parse_list("n2").unwrap()),
        GroupChange::Remove(Entity::parse_list("n1:0").unwrap()),
    ] {
        refusals.push(change_group(&mut ledger, change, Terms::default()));
    }
    let policies = vec![GpuPolicy {
        node: "n1".to_owned(),
        limits: vec![Amount::percent(50); 2],
    }];
    let dry_run = false;
    refusals.push(ledger.apply(AdminCommand::SetGpuPolicy { policies, dry_run }, ADMIN));
    for refusal in refusals {
        assert!(refusal.unwrap_err().0.contains("may yet be undone"));
    }
    change_group(&mut ledger, GroupChange::Delete, Terms::default()).unwrap();
    ledger.settle(later(10));
    assert!(ledger.cluster.groups.named("lab").is_none());
}

#[test]
fn a_job_s_group_has_a_status() {
    let mut ledger = idle_site(1800);
    ledger.admit(job_start(7, "n1"), NOW);
    let status = views::latest_operation(&ledger, "slurm-7", None);
    assert!(status.unwrap().status.diag_msg.contains("is active"));
}
