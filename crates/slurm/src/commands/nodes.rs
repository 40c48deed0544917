//! Nodes' states, the jobs that have their GPUs, and draining them.

use std::collections::{HashMap, HashSet};

use libpower::hostlist::{expand, fold};
use libpower::job::SlurmJob;
use libpower::units::JobId;

use super::{Slurm, SlurmError, parse_rows};
use crate::gres::parse_gres;

/// Keeps a hostlist that does not fold beneath the kernel's limit on one argument.
const NODES_PER_COMMAND: usize = 500;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeState {
    /// Its base state and its flags, such as `idle` and `drain`.
    flags: Vec<String>,
    has_gpus_in_use: bool,
    pub reason: String,
}

impl NodeState {
    fn is(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| own == flag)
    }

    pub fn is_down(&self) -> bool {
        self.is("down")
    }

    pub fn is_busy(&self) -> bool {
        self.is("allocated") || self.is("mixed")
    }

    /// Whether the node already takes no jobs. Its reason must then not be overwritten.
    pub fn is_closed(&self) -> bool {
        self.is_down() || self.is("drain") || self.is("fail")
    }
}

/// A job that has been given nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacedJob {
    pub id: JobId,
    pub state: String,
    pub user: String,
    pub nodes: Vec<String>,
}

/// Reads `NAME|STATE|GRES USED|REASON`. Lines of another shape are the rest of some reason.
pub fn parse_node_states(answer: &str) -> HashMap<String, NodeState> {
    let mut states = HashMap::new();
    for line in answer.lines() {
        let fields: Vec<&str> = line.splitn(4, '|').map(str::trim).collect();
        let [name, state, used, reason] = fields[..] else {
            continue;
        };
        let flags = state
            .split('+')
            .map(|flag| flag.trim_matches(|c: char| !c.is_alphabetic()));
        let state = NodeState {
            flags: flags.map(str::to_lowercase).collect(),
            has_gpus_in_use: parse_gres(used)
                .iter()
                .any(|item| (item.name == "gpu" || item.is_shared()) && item.count != Some(0)),
            reason: reason.to_owned(),
        };
        states.insert(name.to_owned(), state);
    }
    states
}

/// Reads `ID|STATE|USER|NODES`.
pub fn parse_placed_jobs(answer: &str) -> Result<Vec<PlacedJob>, SlurmError> {
    parse_rows(answer, |line| {
        let mut fields = line.splitn(4, '|');
        Some(PlacedJob {
            id: JobId(fields.next()?.parse().ok()?),
            state: fields.next()?.to_owned(),
            user: fields.next()?.to_owned(),
            nodes: expand(fields.next()?).ok()?,
        })
    })
}

impl Slurm {
    /// Every node that is in a partition, and so could get a job; or only one of them.
    pub fn node_states(
        &self,
        only: Option<&str>,
    ) -> Result<HashMap<String, NodeState>, SlurmError> {
        let format = "--Format=NodeList:|,StateComplete:|,GresUsed:|,Reason:";
        let only = only.map(|node| format!("--nodes={node}"));
        let mut arguments = vec!["--all", "--noheader", "--Node", format];
        arguments.extend(only.as_deref());
        Ok(parse_node_states(&self.run("sinfo", &arguments)?))
    }

    pub fn placed_jobs(&self, only_on: Option<&str>) -> Result<Vec<PlacedJob>, SlurmError> {
        let states = "--states=RUNNING,SUSPENDED,STOPPED,CONFIGURING,COMPLETING";
        let only = only_on.map(|node| format!("--nodelist={node}"));
        let mut arguments = vec![states, "--format=%A|%T|%u|%N"];
        arguments.extend(only.as_deref());
        self.check_privilege()?;
        parse_placed_jobs(&self.squeue(&arguments)?)
    }

    /// Up to about `most` of the jobs that have GPUs on these nodes, whether or not their Prolog has run.
    pub fn gpu_jobs(&self, nodes: &[String], most: usize) -> Result<Vec<SlurmJob>, SlurmError> {
        let states = self.node_states(None)?;
        let mut busy: HashSet<&String> = nodes.iter().collect();
        busy.retain(|node| states.get(*node).is_some_and(|state| state.has_gpus_in_use));
        let mut found = Vec::new();
        if busy.is_empty() {
            return Ok(found);
        }
        for job in self.placed_jobs(None)? {
            let mut nodes = job.nodes;
            nodes.retain(|node| busy.contains(node));
            if nodes.is_empty() {
                continue;
            }
            // A job whose devices cannot be read counts as having some.
            if let Ok(parts) = self.allocation(job.id) {
                let without = parts.iter().filter(|part| !part.has_gpus());
                let without: HashSet<&String> = without.map(|part| &part.node).collect();
                nodes.retain(|node| !without.contains(node));
            }
            found.extend(nodes.into_iter().map(|node| SlurmJob {
                id: job.id,
                user: job.user.clone(),
                node,
            }));
            if found.len() >= most {
                break;
            }
        }
        Ok(found)
    }

    /// Drains those of the nodes that Slurm could start a job on. The others keep their state and reason.
    pub fn drain(&self, nodes: &[String], reason: &str) -> Result<(), SlurmError> {
        let settings = ["State=DRAIN", &format!("Reason={reason}")];
        self.update_nodes(nodes, &settings, |state| !state.is_closed())
    }

    /// Undoes [`Slurm::drain`] where the reason is still that one. A node that has gone down stays down.
    pub fn undrain(&self, nodes: &[String], reason: &str) -> Result<(), SlurmError> {
        self.update_nodes(nodes, &["State=UNDRAIN"], |state| {
            state.is("drain") && state.reason == reason
        })
    }

    fn update_nodes(
        &self,
        nodes: &[String],
        settings: &[&str],
        is_due: impl Fn(&NodeState) -> bool,
    ) -> Result<(), SlurmError> {
        let states = self.node_states(None)?;
        let mut due = Vec::from_iter(nodes);
        due.retain(|node| states.get(*node).is_some_and(&is_due));
        for some in due.chunks(NODES_PER_COMMAND) {
            let names = format!("NodeName={}", fold(some));
            self.run("scontrol", &[&["update", &names], settings].concat())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_may_hold_anything() {
        let states = parse_node_states(
            "n1|mixed+drain|gpu:a:0(IDX:N/A),gpu:b:1(IDX:3)|fan | psu\nsee ticket 4\n\
             n2|down+not_responding|gpu:(null):0(IDX:N/A),nic:1|none\nn3|idle|gpu:0,shard:2|none\n",
        );
        let seen =
            ["n1", "n2", "n3"].map(|node| (states[node].is_closed(), states[node].has_gpus_in_use));
        assert_eq!(seen, [(true, true), (true, false), (false, true)]);
        assert_eq!((states.len(), &*states["n1"].reason), (3, "fan | psu"));
    }
}
