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
const OBSTACLES: [&str; 14] = [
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
    "unable to contact slurm controller",
    "invalid option",
    "unable to determine this slurmd's nodename",
];

/// sudo says this, and then runs the command.
const HARMLESS: &str = "sudo: unable to resolve host";

/// Why output that lists nothing says nothing of the node.
pub fn no_answer(lines: &[String]) -> Option<EvidenceError> {
    if lines.iter().all(|line| line.trim().is_empty()) {
        return Some(EvidenceError::NoAnswer("it is empty".to_owned()));
    }
    let is_obstacle = |line: &&String| {
        let line = line.to_lowercase();
        OBSTACLES.iter().any(|it| line.contains(it)) && !line.contains(HARMLESS)
    };
    let line = lines.iter().find(is_obstacle)?;
    Some(EvidenceError::NoAnswer(format!(
        "it holds only an error, \"{}\"",
        line.trim()
    )))
}

/// A list whose author has left some of it out would count too few GPUs.
fn check_whole(lines: &[String], lists_a_gpu: impl Fn(&str) -> bool) -> Result<(), EvidenceError> {
    let is_gap = |line: &str| {
        let line = line.trim().trim_matches(['[', ']', '(', ')', '<', '>']);
        ["...", "\u{2026}", "snip"].contains(&line)
    };
    if lines
        .windows(2)
        .any(|two| lists_a_gpu(&two[0]) && is_gap(&two[1]))
    {
        return Err(EvidenceError::NoAnswer(
            "its list of GPUs has been shortened".to_owned(),
        ));
    }
    Ok(())
}
