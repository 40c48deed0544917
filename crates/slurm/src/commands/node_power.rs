//! Which nodes are powered down, and when the others booted. sinfo does not show boot times.

use std::collections::HashMap;

use libpower::hostlist::expand;
use libpower::job::NodePower;
use libpower::units::Timestamp;

use super::{Slurm, SlurmError};
use crate::conf::document::Document;
use crate::conf::settings::node_lines;
use crate::fields::field;
use crate::files::SlurmFiles;

/// Reads `scontrol --oneliner show node`. A reason or a comment comes after the fields that are read.
pub fn parse(answer: &str) -> HashMap<String, NodePower> {
    let rows = answer.lines().filter(|row| row.starts_with("NodeName="));
    rows.filter_map(|row| Some((field(row, "NodeName=")?.to_owned(), power_in(row))))
        .collect()
}

fn power_in(row: &str) -> NodePower {
    let state = field(row, "State=").unwrap_or_default();
    if state.split('+').any(|flag| flag == "POWERED_DOWN") {
        return NodePower::Down;
    }
    match field(row, "BootTime=").map(str::parse::<u32>) {
        Some(Ok(seconds)) => NodePower::BootedAt(Timestamp(u64::from(seconds) * 1000)),
        _ => NodePower::Unknown,
    }
}

/// Slurm 22.05 hides a cloud node while it is powered down. Any other node that is not listed, such as a
/// deleted dynamic one, may well be drawing power.
fn add_hidden_cloud_nodes(nodes: &mut HashMap<String, NodePower>, slurm_conf: &Document) {
    for line in node_lines(slurm_conf) {
        let state = line.get("State");
        if state.is_some_and(|state| state.value.eq_ignore_ascii_case("CLOUD")) {
            for name in expand(line.names.value).unwrap_or_default() {
                nodes.entry(name).or_insert(NodePower::Down);
            }
        }
    }
}

impl Slurm {
    /// It costs slurmctld one request for all nodes, as sinfo does.
    pub fn node_power(&self) -> Result<HashMap<String, NodePower>, SlurmError> {
        let answer = self.run("scontrol", &["--all", "--oneliner", "show", "node"])?;
        let mut nodes = parse(&answer);
        if let Ok(files) = SlurmFiles::load(&self.conf_path(), None) {
            add_hidden_cloud_nodes(&mut nodes, &files.slurm_conf);
        }
        Ok(nodes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_state_says_that_a_node_is_powered_down() {
        let nodes = parse(
            "NodeName=n1 State=IDLE+MAINTENANCE+POWERED_DOWN+RESERVED BootTime=5\n\
             NodeName=n2 State=IDLE+POWERING_DOWN BootTime=7 Reason=State=POWERED_DOWN\n\
             NodeName=n3 State=UNKNOWN+NOT_RESPONDING BootTime=None\n",
        );
        let booted = NodePower::BootedAt(Timestamp(7000));
        assert_eq!(
            ["n1", "n2", "n3"].map(|name| nodes[name]),
            [NodePower::Down, booted, NodePower::Unknown]
        );
    }
}
