//! Types across nodes: one model under several spellings, and two spellings under one hash.

use std::collections::BTreeMap;

use libpower::gres::GpuModel;
use slurm::gres::type_id;

use super::ConfNodeId;
use super::cluster::NodeGroup;
use super::gres_edits::respell;
use super::lint::{Lint, Lints};
use super::messages::NOT_AVAILABLE;

/// The groups of nodes that have each GPU type.
type Users<'a, 'g> = BTreeMap<&'a str, Vec<&'g NodeGroup<'a>>>;

pub fn check<'a>(groups: &[NodeGroup<'a>], lints: &mut Lints<'a>) {
    let mut users = Users::new();
    for group in groups {
        let gpus = group.items.iter().filter(|item| item.name == "gpu");
        for kind in gpus.filter_map(|item| item.kind) {
            users.entry(kind).or_default().push(group);
        }
    }
    for kinds in clashes(&users, type_id) {
        let cause = format!(
            "The types {} have the same hash, by which Slurm compares types, so a job that asks \
             for one can get the other.",
            kinds.join(" and ")
        );
        let lint = Lint::warning("type-collision", cause)
            .at(users[kinds[1]][0].gres)
            .related(users[kinds[0]][0].gres)
            .fix("Rename one of them, for example by adding a letter.");
        lints.add(&nodes_with(&users, &kinds), lint);
    }
    for mut kinds in clashes(&users, GpuModel::from_spelling) {
        kinds.sort_by_cached_key(|kind| nodes_with(&users, &[kind]).len());
        report_spellings(&users, &kinds, lints);
    }
}

/// The sets of two or more types that have the same key.
fn clashes<'a, K: Ord>(users: &Users<'a, '_>, key: fn(&str) -> K) -> Vec<Vec<&'a str>> {
    let mut by_key: BTreeMap<K, Vec<&str>> = BTreeMap::new();
    for kind in users.keys() {
        by_key.entry(key(kind)).or_default().push(kind);
    }
    by_key.into_values().filter(|set| set.len() > 1).collect()
}

fn nodes_with(users: &Users, kinds: &[&str]) -> Vec<ConfNodeId> {
    let groups = kinds.iter().flat_map(|kind| &users[kind]);
    groups.flat_map(|group| &group.nodes).copied().collect()
}

/// `kinds` name one model, and the last of them is on the most nodes.
fn report_spellings<'a>(users: &Users<'a, '_>, kinds: &[&'a str], lints: &mut Lints<'a>) {
    let [others @ .., usual] = kinds else { return };
    let cause = format!(
        "{} name one model, but are separate types to Slurm, which minds letter case too. A job \
         that asks for one spelling reaches only some of these nodes.",
        kinds.join(" and ")
    );
    let fix = format!("Use one spelling, such as {usual}, in slurm.conf and gres.conf.");
    let mut lint = Lint::advice("type-spellings", cause)
        .at(users[others[0]][0].gres)
        .related(users[usual][0].gres)
        .slurm_says(NOT_AVAILABLE)
        .fix(fix);
    let affected = nodes_with(users, kinds);
    // Only a change of case is sure to suit AutoDetect, and it must not cross another fix.
    if others.iter().all(|kind| kind.eq_ignore_ascii_case(usual))
        && !affected.iter().any(|node| lints.explains(*node))
    {
        for kind in others {
            for group in &users[kind] {
                lint = respell(group, lint, kind, usual);
                let written = group.lines.lines.iter().filter_map(|line| line.kind);
                for own in written.filter(|own| own.value == *kind) {
                    lint = lint.set(own, usual);
                }
            }
        }
    }
    lints.add(&affected, lint);
}
