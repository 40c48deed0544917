//! Slurm's tree of accounts.

use std::collections::BTreeMap;

pub const ROOT_ACCOUNT: &str = "root";

/// Each Slurm account's parent, in lower case.
pub type AccountTree = BTreeMap<String, String>;

/// An account and those above it, nearest first.
pub fn lineage<'a>(
    tree: &'a AccountTree,
    account: Option<&str>,
) -> impl Iterator<Item = String> + use<'a> {
    let own = account.map(str::to_lowercase);
    // A damaged tree may have a circle.
    std::iter::successors(own, |account| tree.get(account).cloned()).take(tree.len() + 1)
}

/// Whether `account` is `top`, or lies beneath it.
pub fn is_within(tree: &AccountTree, account: Option<&str>, top: &str) -> bool {
    let top = top.to_lowercase();
    lineage(tree, account).any(|above| above == top)
}
