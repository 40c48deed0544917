//! Which nodes Slurm has, and which of them have GPUs.

use libpower::hostlist::expand;
use libpower::topology::SlurmNodes;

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
            add(&mut nodes, name, has_gpus(gres));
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
        let has_gpus = has_gpus(gres) && !state.eq_ignore_ascii_case("FUTURE");
        add(&mut nodes, line.names.value, has_gpus);
    }
    nodes
}

fn has_gpus(gres: &str) -> bool {
    total(&wanted(&parse_gres(gres), "gpu")) > 0
}

fn add(nodes: &mut SlurmNodes, hostlist: &str, has_gpus: bool) {
    let names = expand(hostlist).unwrap_or_default();
    if has_gpus {
        nodes.with_gpus.extend(names.clone());
    }
    nodes.all.extend(names);
}
