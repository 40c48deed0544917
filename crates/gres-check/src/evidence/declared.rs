//! Whether the evidence shows the GPUs that a node's `Gres=` declares.

use slurm::gres::{Wanted, parse_gres, total, wanted};
use slurm::shown_node::ShownNode;

use super::{Evidence, SlurmdListing};

/// Whether these are the GPUs of a `Gres=`, which takes any type if it has none.
pub fn are_declared(gpus: &[Wanted], declared: &[Wanted]) -> bool {
    let has = |each: &Wanted| each.count == 0 || each.kind.is_none() || gpus.contains(each);
    total(gpus) == total(declared) && declared.iter().all(has)
}

fn has_registered(shown: &ShownNode, declared: &[Wanted]) -> bool {
    let held = wanted(
        &parse_gres(shown.gres.as_deref().unwrap_or_default()),
        "gpu",
    );
    shown.is_up() && !shown.reason_says("gres/") && are_declared(&held, declared)
}

pub fn lists_declared(listing: &SlurmdListing, declared: &[Wanted]) -> bool {
    listing.errors.is_empty() && are_declared(&listing.types(), declared)
}

/// Whether the controller has the node's GPUs from its slurmd, or `slurmd -G` lists them.
pub fn shows_its_gpus(evidence: &Evidence, node: &str, declared: &[Wanted]) -> bool {
    let (shown, listing) = (evidence.shown.get(node), evidence.slurmd.get(node));
    total(declared) > 0
        && (shown.is_some_and(|it| has_registered(it, declared))
            || listing.is_some_and(|it| lists_declared(it, declared)))
}
