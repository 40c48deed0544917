use libpower::protocol::admission::Admission;

use crate::testing::{NOW, idle_site, job_start};

#[test]
fn a_strict_job_on_a_powered_down_node_is_refused_only_if_it_could_never_fit() {
    // The job's two GPUs want 1400 W, beside n2's 400 W at the least.
    for (rack_w, could_fit) in [(1800, true), (1799, false)] {
        let mut ledger = idle_site(rack_w);
        let node = ledger.cluster.nodes.named("n1").unwrap().index;
        ledger.cluster.mark_absent(node, NOW);
        let mut start = job_start(1, "n1");
        start.request.strict = true;
        match ledger.admit(start, NOW) {
            Admission::Refused { for_good, .. } => assert!(for_good && !could_fit),
            admission => assert_eq!((admission, could_fit), (Admission::Admitted, true)),
        }
    }
}
