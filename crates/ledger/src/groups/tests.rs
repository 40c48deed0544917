use std::collections::BTreeSet;

use libpower::protocol::groups::GroupSpec;
use libpower::units::GpuIndex;

use super::*;

fn group(id: u64, phase: Phase, assigned: &[u32]) -> AdminGroup {
    let assigned = BTreeSet::from_iter(assigned.iter().copied().map(GpuIndex));
    AdminGroup {
        id: GroupId(id),
        name: format!("g{id}"),
        admitted: false,
        spec: GroupSpec::default(),
        phase,
        members: BTreeMap::from([(
            "n1".to_owned(),
            Member {
                assigned,
                ..Member::default()
            },
        )]),
    }
}

#[test]
fn a_node_s_tenants_are_its_active_groups_and_then_those_with_assignments() {
    let mut nodes = Nodes::default();
    let node = nodes.enrol("n1");
    let mut groups = Groups::default();
    groups.put(group(1, Phase::Inactive, &[0]), &nodes);
    groups.put(group(2, Phase::Inactive, &[]), &nodes);
    groups.put(group(3, Phase::Active, &[]), &nodes);
    groups.put(group(4, Phase::Active, &[]), &nodes);
    assert_eq!(
        Vec::from_iter(groups.tenants(&nodes[node]).map(|it| it.group.id.0)),
        [3, 4, 1]
    );

    groups.remove(GroupId(3), &nodes);
    assert_eq!(groups.tenants(&nodes[node]).count(), 2);
    assert_eq!(groups.named("g3"), None);
}

#[test]
fn only_a_group_that_is_or_was_active_changes_its_nodes_demands() {
    let mut nodes = Nodes::default();
    let node = nodes.enrol("n1");
    let mut groups = Groups::default();
    for (phase, changes_demands) in [
        (Phase::Inactive, false),
        (Phase::Activating, true),
        (Phase::Deactivating, true),
        (Phase::Inactive, false),
    ] {
        groups.put(group(1, phase, &[0]), &nodes);
        let changes = groups.take_changes();
        assert!(changes.contains(&Change::GroupRow(GroupId(1))));
        assert_eq!(
            changes.contains(&Change::Demands(node)),
            changes_demands,
            "{phase:?}"
        );
    }
}
