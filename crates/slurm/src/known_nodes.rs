//! Which nodes Slurm has, and which of them have GPUs.

use libpower::hostlist::expand;
use libpower::text::join;
use libpower::topology::{SlurmGpus, SlurmNodes};

use crate::commands::{Slurm, SlurmError};
use crate::conf::document::Document;
use crate::conf::settings::{node_lines, setting};
use crate::files::{SlurmFileError, SlurmFiles};
use crate::gres::{parse_gres, total, wanted};

#[derive(Debug, thiserror::Error)]
pub enum KnownNodesError {
    #[error(transparent)]
    File(#[from] SlurmFileError),
    #[error(transparent)]
    Command(#[from] SlurmError),
}

/// slurm.conf also has the nodes that sinfo hides, such as those in no partition. So the controller is asked
/// only where nodes can be added while it runs.
pub fn known_nodes(slurm: &Slurm) -> Result<SlurmNodes, KnownNodesError> {
    let conf = SlurmFiles::load(&slurm.conf_path(), None)?.slurm_conf;
    let mut nodes = configured_nodes(&conf);
    if setting(&conf, "MaxNodeCount").is_some() {
        let arguments = ["--all", "--noheader", "--Node", "--format=%N|%G"];
        let answer = slurm.run("sinfo", &arguments)?;
        for (name, gres) in answer.lines().filter_map(|line| line.split_once('|')) {
            add(&mut nodes, name, gres);
        }
    }
    Ok(nodes)
}

/// A FUTURE node does not exist yet, so it has no GPUs.
pub fn configured_nodes(slurm_conf: &Document) -> SlurmNodes {
    let mut nodes = SlurmNodes::default();
    for line in node_lines(slurm_conf) {
        let state = line.get("State").map_or("", |state| state.value);
        let gres = line.get("Gres").map_or("", |gres| gres.value);
        let is_future = state.eq_ignore_ascii_case("FUTURE");
        add(
            &mut nodes,
            line.names.value,
            if is_future { "" } else { gres },
        );
    }
    nodes
}

fn gpus_in(gres: &str) -> SlurmGpus {
    let types = wanted(&parse_gres(gres), "gpu");
    let items = types.iter().map(|it| match &it.kind {
        Some(kind) => format!("gpu:{kind}:{}", it.count),
        None => format!("gpu:{}", it.count),
    });
    SlurmGpus {
        kind: join(items, ","),
        count: total(&types).try_into().unwrap_or(u32::MAX),
    }
}

fn add(nodes: &mut SlurmNodes, hostlist: &str, gres: &str) {
    let gpus = gpus_in(gres);
    for name in expand(hostlist).unwrap_or_default() {
        if gpus.count > 0 {
            nodes.with_gpus.insert(name.clone(), gpus.clone());
        }
        nodes.all.insert(name);
    }
}
