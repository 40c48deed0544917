//! Types across nodes: one model under several spellings, and two spellings under one hash.

use std::collections::BTreeMap;

use libpower::gres::GpuModel;
use slurm::gres::type_id;

use super::cluster::{Group, NodeId};
use super::finding::{Fault, Faults};
use super::gres_edits::respell;

pub fn check<'a>(groups: &[Group<'a>], faults: &mut Faults<'a>) {
    let mut users: BTreeMap<&str, Vec<&Group<'a>>> = BTreeMap::new();
    for group in groups {
        for kind in group
            .items
            .iter()
            .filter(|item| item.name == "gpu")
            .filter_map(|item| item.kind)
        {
            users.entry(kind).or_default().push(group);
        }
    }
    let nodes = |kinds: &[&str]| -> Vec<NodeId> {
        kinds
            .iter()
            .flat_map(|kind| &users[kind])
            .flat_map(|group| group.nodes.iter().copied())
            .collect()
    };
    let (mut by_model, mut by_hash) = (
        BTreeMap::<_, Vec<&str>>::new(),
        BTreeMap::<_, Vec<&str>>::new(),
    );
    for kind in users.keys() {
        by_model
            .entry(GpuModel::from_spelling(kind))
            .or_default()
            .push(kind);
        by_hash.entry(type_id(kind)).or_default().push(kind);
    }
    for kinds in by_hash.values().filter(|kinds| kinds.len() > 1) {
        let fault = Fault::warning(
            "type-collision",
            format!(
                "The types {} have the same hash, by which Slurm compares types, so a job that \
                 asks for one can get the other.",
                kinds.join(" and ")
            ),
        );
        faults.add(
            &nodes(kinds),
            fault
                .at(users[kinds[1]][0].gres)
                .related(users[kinds[0]][0].gres)
                .fix("Rename one of them, for example by adding a letter."),
        );
    }
    for kinds in by_model.values_mut().filter(|kinds| kinds.len() > 1) {
        kinds.sort_by_cached_key(|kind| nodes(&[kind]).len());
        let Some((usual, others)) = kinds.split_last() else {
            continue;
        };
        let fault = Fault::advice(
            "type-spellings",
            format!(
                "{} name one model, but are separate types to Slurm, which minds letter case too. \
                 A job that asks for one spelling reaches only some of these nodes.",
                kinds.join(" and ")
            ),
        )
        .at(users[others[0]][0].gres)
        .related(users[usual][0].gres)
        .slurm_says("Requested node configuration is not available")
        .fix(format!(
            "Use one spelling, such as {usual}, in slurm.conf and gres.conf."
        ));
        let affected = nodes(kinds);
        // Only a change of case is sure to suit AutoDetect, and it must not cross another fix.
        let safe = others.iter().all(|kind| kind.eq_ignore_ascii_case(usual))
            && !affected.iter().any(|node| faults.explains(*node));
        let renamed = others
            .iter()
            .filter(|_| safe)
            .flat_map(|kind| users[kind].iter().map(move |group| (*kind, *group)));
        let fault = renamed.fold(fault, |fault, (kind, group)| {
            let written = group
                .lines
                .lines
                .iter()
                .filter_map(|line| line.kind)
                .filter(|own| own.value == kind);
            written.fold(respell(group, fault, kind, usual), |fault, own| {
                fault.set(own, usual)
            })
        });
        faults.add(&affected, fault);
    }
}
