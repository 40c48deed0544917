use super::*;
use crate::testing::*;

#[test]
fn only_a_node_whose_agent_answers_gets_the_order() {
    let mut nodes = Nodes::default();
    let [alive, dead] = NODES.map(|name| nodes.enrol(name));
    let mut partitioning = Partitioning::new(None, NOW);
    let request = MigRequest {
        count: 2,
        ..MigRequest::default()
    };
    partitioning.start(&request, vec![(alive, None), (dead, None)], ADMIN);
    partitioning.call_nodes(&[alive, dead], None, NOW);
    partitioning.hear_agent(&nodes[alive], later(1));
    partitioning.tick(&nodes, later(16));
    assert_eq!(
        partitioning
            .desired(&nodes[alive])
            .order
            .map(|order| order.count),
        Some(2)
    );
    assert_eq!(partitioning.desired(&nodes[dead]).order, None);
    assert!(partitioning.refuse_while_changing(&nodes[dead]).is_ok());

    // The first tick gives the ordered node up, and the second moves on.
    partitioning.tick(&nodes, later(60));
    partitioning.tick(&nodes, later(60));
    assert!(partitioning.is_in(MigPhase::Resuming));
    assert_eq!(
        [alive, dead].map(|node| partitioning.may_lack_devices(&nodes[node])),
        [true, false]
    );
}
