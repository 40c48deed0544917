use libpower::protocol::settings::Cut;
use libpower::topology::SlurmNodes;
use libpower::units::Amount;
use serde_json::{Value, json};

use super::*;
use crate::testing::*;
use crate::{AdminCommand, views};

fn file(domain: Value, nodes: &[&str]) -> ConfiguredTopology {
    let parents = [&domain["name"]];
    let nodes = Vec::from_iter(
        nodes
            .iter()
            .map(|it| json!({"name": it, "parents": parents})),
    );
    let topology = json!({"domains": [domain], "nodes": nodes});
    ConfiguredTopology::File {
        topology: serde_json::from_value(topology).unwrap(),
        without_base_load: String::new(),
    }
}

fn rack_of(nodes: &[&str]) -> ConfiguredTopology {
    file(json!({"name": "rack", "limit_w": 2000}), nodes)
}

fn cut_site() -> Ledger {
    let mut ledger = idle_site(2000);
    let cut = Cut::new("rack", Amount::percent(50));
    let dry_run = false;
    let command = AdminCommand::CutDomain { cut, dry_run };
    ledger.apply(command, ADMIN).unwrap();
    ledger
}

#[test]
fn no_slip_in_the_config_or_the_file_lifts_a_limit() {
    for (configured, named) in [
        (ConfiguredTopology::NotSet, "topology remove"),
        (ConfiguredTopology::Unreadable("line 3".into()), "line 3"),
        (rack_of(&["n1"]), "leaves out n2,"),
        (rack_of(&["N1", "N2"]), "leaves out n[1-2],"),
        (file(json!({"name": "rack"}), &NODES), "above n[1-2]"),
        (
            file(json!({"name": "rakc", "limit_w": 2000}), &NODES),
            "would end cut 1",
        ),
    ] {
        let mut ledger = cut_site();
        for reload in [Reload::Asked, Reload::Unattended] {
            assert!(views::status(&ledger, NOW).healthy);
            let refusal = ledger.load_topology(configured.clone(), reload, ADMIN);
            assert!(refusal.unwrap_err().0.contains(named), "{named}");
            assert_eq!(*views::topology(&ledger), rack(2000));
            assert_eq!(ledger.cluster.site.limits(), [1000.0]);
        }
        let status = views::status(&ledger, NOW);
        assert!(!status.healthy && status.faults[0].message.contains(named));

        let mended = ledger.load_topology(rack_of(&NODES), Reload::Asked, ADMIN);
        assert!(mended.is_ok() && views::status(&ledger, NOW).healthy);
    }
}

#[test]
fn a_forced_reload_drops_a_node_and_the_status_names_it_with_those_that_only_slurm_knows() {
    let mut ledger = cut_site();
    let all = ["n1", "n2", "n3", "cpu1"].map(str::to_owned);
    let with_gpus = [("n3".to_owned(), Default::default())].into();
    let all = all.into();
    ledger.set_slurm_nodes(SlurmNodes { all, with_gpus }, NOW);
    let forced = ledger.load_topology(rack_of(&["n1", "ALL"]), Reload::Forced, ADMIN);
    assert_eq!(forced, Ok(()));
    let status = views::status(&ledger, NOW);
    assert_eq!(status.faults[0].nodes, "n[2-3]");
    assert_eq!(status.warnings[0].nodes, "ALL");
    assert_eq!((status.nodes, status.cuts.len()), (3, 1));

    let mended = ledger.load_topology(rack_of(&NODES), Reload::Asked, ADMIN);
    assert_eq!(mended, Ok(()));
    let status = views::status(&ledger, NOW);
    assert_eq!((status.nodes, status.warnings), (2, vec![]));
}

#[test]
fn a_topology_that_is_removed_takes_its_cuts_along() {
    let mut ledger = cut_site();
    let operation = ledger.apply(AdminCommand::RemoveTopology, ADMIN).unwrap();
    assert_eq!(operation.cuts.len(), 1);
    let unset = ledger.load_topology(ConfiguredTopology::NotSet, Reload::Unattended, ADMIN);
    let status = views::status(&ledger, NOW);
    assert!(unset.is_ok() && status.domains.is_empty() && status.faults.is_empty());
}
