//! Puts the nodes that have the same trouble on one line.

use std::collections::BTreeMap;

use libpower::hostlist::fold;
use libpower::protocol::status::NodeTrouble;

pub fn by_message(troubles: Vec<(&str, String)>) -> Vec<NodeTrouble> {
    let mut nodes = BTreeMap::<String, Vec<&str>>::new();
    for (node, message) in troubles {
        nodes.entry(message).or_default().push(node);
    }
    nodes
        .into_iter()
        .map(|(message, names)| NodeTrouble {
            nodes: fold(names),
            message,
        })
        .collect()
}
