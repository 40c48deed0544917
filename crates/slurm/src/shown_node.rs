//! The output of `scontrol show node`, with or without `-d` and `-o`.

use std::collections::HashMap;

use libpower::hostlist;

use crate::fields::field;
use crate::gres::{parse_gres, total, wanted};
use crate::paste;
use crate::version::SlurmVersion;

/// The keys that can follow a value that is read here, and those keys themselves.
const KEYS: &str = "NodeName Arch CoresPerSocket CPUAlloc CPUEfctv CPUTot CPUErr Gres GresDrain \
                    GresUsed NodeAddr NodeHostName Port Version OS RealMemory State \
                    ThreadsPerCore NextState CfgTRES AllocTRES CapWatts CurrentWatts Reason \
                    Comment Extra InstanceId ReservationName Topology";

/// One node as the controller sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShownNode {
    pub name: String,
    /// `None` if the output was cut short; empty for `(null)`.
    pub gres: Option<String>,
    pub gres_used: String,
    pub alloc_tres: String,
    pub cpus_allocated: Option<u64>,
    pub state: String,
    pub reason: String,
    pub version: Option<SlurmVersion>,
    /// How many GPUs its jobs hold, where every job is known.
    pub gpus_held_by_jobs: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it holds no NodeName= record; give the output of `scontrol -d show node`")]
pub struct NoNodes;

impl ShownNode {
    pub fn parse_all(text: &str) -> Result<Vec<ShownNode>, NoNodes> {
        let lines = paste::lines(text, |line| paste::starts_with_key(line, KEYS));
        let mut nodes: Vec<ShownNode> = Vec::new();
        let mut in_reason = false;
        for line in &lines {
            in_reason &= !line.trim().is_empty();
            let mut in_free_text = false;
            for (position, word) in line.split_whitespace().enumerate() {
                let (key, value) = word.split_once('=').unwrap_or_default();
                if key == "NodeName" && position == 0 {
                    in_reason = false;
                    nodes.push(ShownNode {
                        name: value.to_owned(),
                        ..ShownNode::default()
                    });
                }
                let Some(node) = nodes.last_mut() else {
                    continue;
                };
                in_free_text |= key == "Comment" || key == "Extra";
                if in_free_text {
                    in_reason = false;
                } else if in_reason {
                    // The reason ends with who set it: `[slurm@2025-01-01T00:00:00]`.
                    in_reason = !(word.starts_with('[') && word.contains('@'));
                    if in_reason {
                        node.reason.extend([" ", word]);
                    }
                } else {
                    in_reason = key == "Reason";
                    node.set(key, value);
                }
            }
        }
        if nodes.is_empty() {
            return Err(NoNodes);
        }
        Ok(nodes)
    }

    fn set(&mut self, key: &str, value: &str) {
        match key {
            "Gres" => self.gres = Some(if value == "(null)" { "" } else { value }.to_owned()),
            "GresUsed" => self.gres_used = value.to_owned(),
            "AllocTRES" => self.alloc_tres = value.to_owned(),
            "CPUAlloc" => self.cpus_allocated = value.parse().ok(),
            "State" => self.state = value.to_owned(),
            "Reason" => self.reason = value.to_owned(),
            "Version" => self.version = value.parse().ok(),
            _ => {}
        }
    }

    /// How many GPUs the controller counts as allocated.
    pub fn gpus_in_use(&self) -> u64 {
        let mut all_tres = self.alloc_tres.split(',');
        let tracked = all_tres.find_map(|tres| tres.strip_prefix("gres/gpu=")?.parse().ok());
        total(&wanted(&parse_gres(&self.gres_used), "gpu")).max(tracked.unwrap_or(0))
    }

    /// How many of them no job holds. Without the jobs, only a node with no CPU in use can tell.
    pub fn leaked_gpus(&self) -> u64 {
        if self.is("COMPLETING") {
            return 0;
        }
        let cpus = self.cpus_allocated;
        let idle = cpus.map_or(self.is("IDLE"), |cpus| cpus == 0);
        match self.gpus_held_by_jobs {
            Some(held) => self.gpus_in_use().saturating_sub(held),
            None if idle => self.gpus_in_use(),
            None => 0,
        }
    }

    /// Notes what the jobs in the output of `scontrol -d show job` hold on each node.
    pub fn count_jobs(nodes: &mut [ShownNode], jobs: &str) {
        let mut held: HashMap<String, u64> = HashMap::new();
        let lines = jobs.lines().map(str::trim_start);
        for row in lines.filter(|line| line.starts_with("Nodes=")) {
            let gres = parse_gres(field(row, "GRES=").unwrap_or_default());
            let gpus = total(&wanted(&gres, "gpu"));
            let nodes = field(row, "Nodes=").unwrap_or_default();
            for node in hostlist::expand(nodes).unwrap_or_default() {
                let sum = held.entry(node).or_default();
                *sum = sum.saturating_add(gpus);
            }
        }
        for node in nodes {
            node.gpus_held_by_jobs = Some(held.get(&node.name).copied().unwrap_or(0));
        }
    }

    /// Whether its slurmd has registered, and still answers.
    pub fn is_up(&self) -> bool {
        let others = [
            "UNKNOWN",
            "DOWN",
            "FUTURE",
            "INVAL",
            "NOT_RESPONDING",
            "POWER",
            "*",
            "~",
        ];
        // That flag only asks for it to be powered down later.
        let state = self.state.replace("+POWER_DOWN", "");
        ["IDLE", "MIXED", "ALLOCATED"].iter().any(|it| self.is(it))
            && !others.iter().any(|it| state.contains(it))
    }

    pub fn is(&self, state: &str) -> bool {
        self.state.contains(state)
    }

    /// Whether the reason holds a phrase, however its lines were broken.
    pub fn reason_says(&self, phrase: &str) -> bool {
        paste::squeezed(&self.reason).contains(&paste::squeezed(phrase))
    }
}
