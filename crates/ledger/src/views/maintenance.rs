//! The nodes in maintenance.

use std::collections::BTreeMap;

use libpower::protocol::maintenance::{MaintenanceStage, MaintenanceView};

use crate::cluster::Cluster;

/// The earliest first.
pub fn maintenance_views(cluster: &Cluster) -> Vec<MaintenanceView> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (node, entry) in cluster.maintenance.iter() {
        let key = (entry.since, entry.until, &entry.who, entry.stage);
        alike.entry(key).or_default().push(node);
    }
    let mut views = Vec::new();
    for ((since_ms, until_ms, who, stage), nodes) in alike {
        views.push(MaintenanceView {
            nodes: cluster.nodes.hostlist(&nodes),
            stage,
            message: describe(stage).to_owned(),
            who: who.clone(),
            since_ms,
            until_ms,
        });
    }
    views
}

fn describe(stage: MaintenanceStage) -> &'static str {
    match stage {
        MaintenanceStage::HandedOver => {
            "handed over, with room in the budget for the GPUs' maximum"
        }
        MaintenanceStage::MakingRoom => "not handed over until other GPUs have been lowered",
        MaintenanceStage::Suspended => "suspended, so gpupower sets the limits again",
    }
}
