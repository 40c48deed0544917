//! What Slurm and the driver say about nodes, read from their commands' output.

mod nvidia_smi;
mod slurmd_g;

use std::collections::BTreeMap;

use slurm::shown_node::ShownNode;

pub use nvidia_smi::Hardware;
pub(crate) use slurmd_g::SlurmdError;
pub use slurmd_g::SlurmdListing;

/// All that is known about nodes beyond the configuration, by node name.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub shown: BTreeMap<String, ShownNode>,
    pub slurmd: BTreeMap<String, SlurmdListing>,
    pub hardware: BTreeMap<String, Hardware>,
}

impl Evidence {
    pub fn add_shown(&mut self, nodes: Vec<ShownNode>) {
        self.shown
            .extend(nodes.into_iter().map(|node| (node.name.clone(), node)));
    }
}

/// Why a text is not the output that it was given as.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EvidenceError {
    #[error("it lists no GPU; give the output of `nvidia-smi -L` or `nvidia-smi -q`")]
    NoGpus,
    #[error("it holds nothing that slurmd prints; give the output of `slurmd -G 2>&1`")]
    NotSlurmd,
}
