//! `gpupower topology init`.

use std::collections::BTreeMap;
use std::path::Path;

use api::calls::{ShowBudget, ShowTopology};
use libpower::hostlist::fold;
use libpower::protocol::settings::{BUDGET_DOMAIN, BudgetView};
use libpower::topology::SlurmNodes;
use serde_json::json;

use crate::display::printable;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

pub fn run(config: Option<&Path>, slurm: &SlurmNodes) -> Result<Outcome, Failure> {
    let mut kinds = BTreeMap::<&str, Vec<String>>::new();
    for (name, gpus) in &slurm.with_gpus {
        kinds.entry(&gpus.kind).or_default().push(name.clone());
    }
    // The file takes over a budget's figures and nodes. It can also be made without a server.
    let mut budget = None;
    if let Ok(source) = Source::open(config)
        && let Ok(Some(in_force)) = source.call(&ShowBudget {})
    {
        budget = Some(in_force);
        for node in source.call(&ShowTopology {})?.nodes {
            if !slurm.with_gpus.contains_key(&node.name) {
                let others = kinds.entry("not among Slurm's GPU nodes");
                others.or_default().push(node.name);
            }
        }
    }
    if kinds.is_empty() {
        return Err(Failure::Refused(
            "Slurm has no GPU nodes: no NodeName= line of slurm.conf has Gres=gpu. Add that first; \
             `gpupower gres check` helps"
                .to_owned(),
        ));
    }
    let text = file(&kinds, budget.as_ref());
    let nodes = fold(kinds.values().flatten());
    Ok(Outcome::new(&json!({"nodes": nodes, "toml": text}), text))
}

/// A figure that nobody has given stays a comment, since a guess would look like a limit.
fn file(kinds: &BTreeMap<&str, Vec<String>>, budget: Option<&BudgetView>) -> String {
    let (limit, base_load) = match budget {
        Some(budget) => (
            format!("limit = \"{}W\"", budget.limit_w.0),
            format!("base_load = \"{}W\"", budget.base_load_w.0),
        ),
        None => (
            "# limit = \"40kW\"".to_owned(),
            "# base_load = \"1.5kW\"".to_owned(),
        ),
    };
    let mut text = format!(
        "# Fill in the figures, and add a [[domain]] for each feed, PDU or rack, with its parents.\n\
         # Check the file with `gpupower topology validate FILE`. Then name it as server.topology\n\
         # in gpupower.toml, and run `gpupower topology reload`.\n\n\
         [[domain]]\nname = \"{BUDGET_DOMAIN}\"\n{limit}  # the most that all these nodes may draw together\n"
    );
    for (kind, names) in kinds {
        text += &format!(
            "\n# {}\n[[nodes]]\nnames = {}\nparents = [\"{BUDGET_DOMAIN}\"]\n\
             {base_load}  # the most that one node draws apart from its GPUs\n\
             # max_load = \"8kW\"  # what the budget counts for a node until it first reports\n",
            printable(kind),
            json!(fold(names))
        );
    }
    text
}
