//! What Slurm and the driver say about nodes, read from their commands' output.

pub(crate) mod declared;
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
    /// The command was the right one, and did not get to look.
    #[error("{0}")]
    NoAnswer(String),
}

/// What a shell, sudo, ssh or the program says where the program cannot do its work for this user.
const OBSTACLES: [&str; 11] = [
    "command not found",
    ": not found",
    "not found, but can be installed",
    "no such file or directory",
    "permission denied",
    "insufficient permissions",
    "access blocked",
    "sudo: ",
    "sudoers",
    "ssh: ",
    "access denied",
];

/// Why output that lists nothing says nothing of the node.
fn no_answer(lines: &[String]) -> Option<EvidenceError> {
    if lines.iter().all(|line| line.trim().is_empty()) {
        return Some(EvidenceError::NoAnswer("it is empty".to_owned()));
    }
    let is_obstacle = |line: &&String| OBSTACLES.iter().any(|it| line.to_lowercase().contains(it));
    let line = lines.iter().find(is_obstacle)?;
    Some(EvidenceError::NoAnswer(format!(
        "it holds only an error, \"{}\"",
        line.trim()
    )))
}
