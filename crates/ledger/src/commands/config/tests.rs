use libpower::policy::Priorities;
use libpower::protocol::groups::{GroupChange, GroupSpec, Terms};
use libpower::protocol::operation::Operation;
use libpower::units::Priority;
use serde_json::json;

use super::*;
use crate::AdminCommand;
use crate::testing::*;

fn apply(ledger: &mut Ledger, policy: Policy) -> Result<Operation> {
    let new = AdminCommand::ReloadConfig {
        policy: Box::new(policy),
        timing: TIMING,
        qos: [(JobId(2), "high".to_owned())].into(),
        message: String::new(),
    };
    ledger.apply(new, ADMIN)
}

#[test]
fn running_jobs_are_ranked_again_by_a_qos_that_was_not_known() {
    let mut ledger = idle_site(2200);
    ledger.admit(job_start(1, "n1"), NOW);
    ledger.admit(job_start(2, "n2"), NOW);
    obey(&mut ledger);
    assert_eq!(NODES.map(|node| grants(&ledger, node)), [[550; 2]; 2]);

    let mut policy = policy();
    policy.priorities = Priorities {
        default: Priority(5),
        qos: [("high".to_owned(), Priority(1))].into(),
        ..Priorities::default()
    };
    apply(&mut ledger, policy).unwrap();
    ledger.settle(NOW);
    assert_eq!(
        NODES.map(|node| grants(&ledger, node)),
        [[400; 2], [550; 2]]
    );
    read_back(&mut ledger, "n1", [400; 2]);
    obey(&mut ledger);
    assert_eq!(grants(&ledger, "n2"), [700; 2]);
}

#[test]
fn a_bundle_that_is_in_use_cannot_be_dropped() {
    let mut ledger = idle_site(2200);
    let night = serde_json::from_value(json!({"Night": {"target": "60%"}})).unwrap();
    let with_night = Policy::new(night, None, None, Priorities::default());
    apply(&mut ledger, with_night.unwrap()).unwrap();
    let spec = GroupSpec {
        bundle: Some("Night".to_owned()),
        ..GroupSpec::default()
    };
    change_group(&mut ledger, GroupChange::Create(spec), Terms::default()).unwrap();
    let refusal = apply(&mut ledger, policy()).unwrap_err();
    assert!(refusal.0.contains("Night, which resource group lab uses"));
    assert!(ledger.cluster.policy.bundle("Night").is_ok());
}
