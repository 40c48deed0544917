//! Whether the topology in force is the one in the file, and describes the cluster.

use api::calls::ShowTopology;
use gres_check::rules::{Finding, Severity};
use libpower::text::count;

use super::CheckResult;
use crate::source::Source;

pub fn check(source: Option<&Source>) -> CheckResult {
    let Some(view) = source.and_then(|source| source.call(&ShowTopology {}).ok()) else {
        return CheckResult::skipped("topology", "needs the server");
    };
    let nodes = view.topology.nodes().len();
    if nodes == 0 && view.concerns.is_empty() {
        return CheckResult::passed("topology", "there is none, so no domain has a budget");
    }
    let findings = view.concerns.into_iter().map(|concern| {
        let severity = if concern.is_fault {
            Severity::Error
        } else {
            Severity::Warning
        };
        Finding {
            nodes: concern.nodes,
            ..Finding::new(severity, "topology", concern.message, concern.fix)
        }
    });
    let detail = format!("it has {}, and no GPUs lie outside", count(nodes, "node"));
    CheckResult::new("topology", detail, findings)
}
