use libpower::protocol::groups::{GroupChange, Terms};

use libpower::protocol::operation::OperationId;

use super::*;
use crate::testing::*;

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
