use libpower::protocol::operation::Operation;
use libpower::protocol::settings::Cut;
use libpower::protocol::sync::NodeReport;
use libpower::topology::{SlurmGpus, SlurmNodes};
use libpower::units::Amount;
use serde_json::json;

use super::*;
use crate::testing::*;
use crate::{AdminCommand, ConfiguredTopology, Reload, Stored, rows};

/// Each node has two GPUs of the given kind.
fn tell_of(ledger: &mut Ledger, nodes: &[(&str, &str)]) {
    let mut slurm = SlurmNodes::default();
    for (name, kind) in nodes {
        let (name, kind) = ((*name).to_owned(), (*kind).to_owned());
        slurm.all.insert(name.clone());
        slurm.with_gpus.insert(name, SlurmGpus { kind, count: 2 });
    }
    ledger.set_slurm_nodes(slurm, NOW);
}

/// n1 and n2 have reported their GPUs at 700 W, and a job runs on n1.
fn unbudgeted() -> Ledger {
    let mut ledger = Ledger::new(Stored::default(), policy(), TIMING, NOW);
    tell_of(&mut ledger, &[("n1", "h100"), ("n2", "h100")]);
    take(&mut ledger, report("n2", [700, 700]));
    let mut allocation = allocation(1, "n1/0");
    allocation.node = "n1".to_owned();
    let allocations = vec![allocation];
    take(
        &mut ledger,
        NodeReport {
            allocations,
            ..report("n1", [700, 700])
        },
    );
    ledger.tick(NOW);
    ledger.settle(NOW);
    ledger
}

fn try_budget(ledger: &mut Ledger, watts: u32, dry_run: bool) -> Result<Operation> {
    let command = AdminCommand::SetBudget {
        limit: Watts(watts),
        base_load: Watts(100),
        dry_run,
    };
    ledger.apply(command, ADMIN)
}

fn budgeted(watts: u32) -> Ledger {
    let mut ledger = unbudgeted();
    try_budget(&mut ledger, watts, false).unwrap();
    ledger
}

fn charge_of(ledger: &Ledger, name: &str) -> Option<f64> {
    let mut nodes = views::topology_view(ledger, NOW).nodes.into_iter();
    Some(nodes.find(|node| node.name == name)?.charge_w)
}

fn file(domain: &str, limit_w: u32, base_w: u32) -> ConfiguredTopology {
    let nodes = NODES.map(|name| json!({"name": name, "base_w": base_w, "parents": [domain]}));
    let topology = json!({"domains": [{"name": domain, "limit_w": limit_w}], "nodes": nodes});
    ConfiguredTopology::File {
        topology: serde_json::from_value(topology).unwrap(),
        without_base_load: String::new(),
    }
}

#[test]
fn a_dry_run_shows_the_share_the_floors_and_the_losses_that_the_budget_then_brings() {
    let mut ledger = unbudgeted();
    let tried = try_budget(&mut ledger, 1300, true).unwrap();
    let view = tried.budget.clone().unwrap();
    let watts = [view.gpu_share_w, view.site_limits_w, view.floors_w];
    assert_eq!(
        (watts, view.floors_fit),
        ([1100, 2800, 1400].map(Watts), Some(false))
    );
    assert_eq!(
        (&*tried.losses[0].group, tried.losses[0].lost_w),
        ("slurm-1", Watts(200))
    );
    assert_eq!(views::budget(&ledger, NOW), None);
    assert!(ledger.settle(NOW).reissued.is_empty());

    assert_eq!(
        try_budget(&mut ledger, 1300, false).unwrap().losses,
        tried.losses
    );
    ledger.settle(NOW);
    assert_eq!(
        [grants(&ledger, "n1"), grants(&ledger, "n2")],
        [[500, 200], [200, 200]]
    );
    assert_eq!(views::budget(&ledger, NOW), tried.budget);
}

#[test]
fn a_budget_that_cannot_be_met_changes_nothing() {
    let mut ledger = budgeted(2000);
    assert!(
        try_budget(&mut ledger, 999, false)
            .unwrap_err()
            .0
            .contains("need 1000 W")
    );
    assert_eq!(ledger.cluster.site.limits(), [2000.0]);
}

#[test]
fn a_new_node_is_charged_in_full_from_when_slurm_or_its_own_report_tells_of_it() {
    let mut ledger = budgeted(9000);
    tell_of(
        &mut ledger,
        &[("n1", "h100"), ("n3", "h100"), ("b1", "b300")],
    );
    take(&mut ledger, report("x1", [700, 600]));
    assert!(views::desired_state(&ledger, "x1").budgeted);
    let charges = ["n2", "n3", "b1", "x1"].map(|node| charge_of(&ledger, node));
    assert_eq!(charges, [1500.0, 1500.0, 2900.0, 1500.0].map(Some));
    let view = views::budget(&ledger, NOW).unwrap();
    assert_eq!(
        (&*view.unreported, view.unreported_w),
        ("b1,n3", Watts(4200))
    );

    // An emptied slurm.conf frees nothing.
    tell_of(&mut ledger, &[]);
    assert_eq!(charge_of(&ledger, "b1"), Some(2900.0));
    assert!(
        views::status(&ledger, NOW).warnings[0]
            .message
            .contains("node forget")
    );
    let nodes = vec!["b1".to_owned()];
    ledger
        .apply(AdminCommand::ForgetNodes { nodes }, ADMIN)
        .unwrap();
    assert_eq!(charge_of(&ledger, "b1"), None);
}

#[test]
fn the_budget_and_its_cut_outlast_a_restart_and_a_new_limit_and_end_together() {
    let mut ledger = budgeted(3000);
    let (cut, dry_run) = (Cut::new("cluster", Amount::percent(50)), false);
    ledger
        .apply(AdminCommand::CutDomain { cut, dry_run }, ADMIN)
        .unwrap();
    let row = serde_json::to_string(&rows::site(&ledger)).unwrap();
    let site = serde_json::from_str(&row).unwrap();
    let mut ledger = Ledger::new(
        Stored {
            site,
            ..Stored::default()
        },
        policy(),
        TIMING,
        NOW,
    );
    let loaded = ledger.load_topology(ConfiguredTopology::NotSet, Reload::Unattended, ADMIN);
    assert_eq!(
        (loaded, ledger.cluster.site.limits()),
        (Ok(()), &[1500.0][..])
    );

    let view = try_budget(&mut ledger, 4000, false)
        .unwrap()
        .budget
        .unwrap();
    assert_eq!((view.cut_to_w, &*view.nodes), (Some(Watts(2000)), "n[1-2]"));
    assert!(ledger.apply(AdminCommand::RemoveTopology, ADMIN).is_err());
    assert_eq!(
        ledger
            .apply(AdminCommand::UnsetBudget, ADMIN)
            .unwrap()
            .cuts
            .len(),
        1
    );
    take(&mut ledger, report("n3", [700, 700]));
    assert!(!ledger.cluster.site.has_topology());
}

#[test]
fn a_file_takes_over_only_if_it_keeps_the_budget_or_is_forced() {
    for lifting in [
        file("rack", 2000, 100),
        file("cluster", 2001, 100),
        file("cluster", 2000, 0),
    ] {
        let mut ledger = budgeted(2000);
        for reload in [Reload::Asked, Reload::Unattended] {
            let refusal = ledger.load_topology(lifting.clone(), reload, ADMIN);
            assert!(refusal.unwrap_err().0.contains("gpupower budget set"));
            assert!(views::budget(&ledger, NOW).is_some());
        }
        assert_eq!(ledger.load_topology(lifting, Reload::Forced, ADMIN), Ok(()));
        assert_eq!(views::budget(&ledger, NOW), None);
    }
    let mut ledger = budgeted(2000);
    let same = file("cluster", 2000, 100);
    assert_eq!(ledger.load_topology(same, Reload::Asked, ADMIN), Ok(()));
    assert!(try_budget(&mut ledger, 3000, false).is_err());
    assert!(ledger.apply(AdminCommand::UnsetBudget, ADMIN).is_err());
    assert_eq!(ledger.cluster.site.limits(), [2000.0]);
}
