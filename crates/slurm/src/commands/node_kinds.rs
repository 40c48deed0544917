//! What Slurm goes by when it chooses nodes for a job.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist::expand;

use super::{Slurm, SlurmError, parse_rows};
use crate::gres::{parse_gres, wanted};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeKind {
    pub partitions: BTreeSet<String>,
    pub features: BTreeSet<String>,
    pub cpus: u32,
    /// The count of each type of GPU. The type is empty where Slurm has none.
    pub gpus: Vec<(String, u64)>,
}

fn parse_row(row: &str) -> Option<(Vec<String>, NodeKind)> {
    let [nodes, partition, cpus, gres, features] = Vec::from_iter(row.splitn(5, '|'))[..] else {
        return None;
    };
    let gpus = wanted(&parse_gres(gres), "gpu").into_iter();
    let gpus = gpus.filter(|it| it.count > 0);
    let features = features.split(',').filter(|feature| *feature != "(null)");
    let kind = NodeKind {
        partitions: BTreeSet::from([partition.to_owned()]),
        features: features.map(str::to_owned).collect(),
        cpus: cpus.trim_end_matches('+').parse().ok()?,
        gpus: Vec::from_iter(gpus.map(|it| (it.kind.unwrap_or_default(), it.count))),
    };
    Some((expand(nodes).ok()?, kind))
}

/// A node has a row in each of its partitions.
fn parse(answer: &str) -> Result<BTreeMap<String, NodeKind>, SlurmError> {
    let mut kinds = BTreeMap::<String, NodeKind>::new();
    for (nodes, kind) in parse_rows::<_, Vec<_>>(answer, parse_row)? {
        for node in nodes {
            let known = kinds.entry(node).or_insert_with(|| kind.clone());
            known.partitions.extend(kind.partitions.iter().cloned());
        }
    }
    Ok(kinds)
}

impl Slurm {
    /// By name, every node that is in a partition.
    pub fn node_kinds(&self) -> Result<BTreeMap<String, NodeKind>, SlurmError> {
        let format = "--format=%N|%R|%c|%G|%f";
        parse(&self.run("sinfo", &["--all", "--noheader", "--exact", format])?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_has_all_its_partitions_and_an_empty_partition_has_no_node() {
        let answer = "n[1-2]|gpu|16|gpu:a:2(S:0),gpu:b:1,shard:8|ib,big\n\
                      n2|urgent|16|gpu:a:2(S:0),gpu:b:1,shard:8|ib,big\n\
                      |empty|0|(null)|(null)\n";
        let kinds = parse(answer).unwrap();
        assert_eq!(kinds.len(), 2);
        assert_eq!(Vec::from_iter(&kinds["n2"].partitions), ["gpu", "urgent"]);
        assert_eq!(kinds["n1"].gpus, [("a".to_owned(), 2), ("b".to_owned(), 1)]);
    }
}
