//! Faults within one `Gres=` value of slurm.conf.

use slurm::conf::syntax::Pair;
use slurm::gres::{GresItem, parse_count, parse_gres};

use super::cluster::Cluster;
use super::finding::{Fault, Faults};
use crate::patch::Edit;

/// More GPUs than a node has, even in MIG slices; such a count is a model number.
const IMPLAUSIBLE_COUNT: u64 = 256;

pub fn is_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .bytes()
            .all(|c| c.is_ascii_alphanumeric() || b"_-.".contains(&c))
}

pub fn check<'a>(cluster: &mut Cluster<'a>, faults: &mut Faults<'a>) {
    let mut seen = std::collections::HashSet::new();
    for line in cluster.node_lines.clone() {
        let Some(gres) = line
            .get("Gres")
            .filter(|gres| seen.insert(std::ptr::from_ref(gres.statement)))
        else {
            continue;
        };
        let items = parse_gres(gres.value);
        let fault = items
            .iter()
            .find_map(|item| malformed(cluster, gres, item))
            .or_else(|| mixed_typing(cluster, gres, &items))
            .or_else(|| nothing_to_share(gres, &items));
        if let Some(fault) = fault {
            cluster.distrust(gres.statement);
            faults.add_for(cluster, gres.statement, fault.at(gres));
        } else if let Some(item) = items.iter().find(|item| item.note.contains(',')) {
            let note = item.span.end..gres.value.len().min(item.span.end + item.note.len() + 2);
            let fault = Fault::warning(
                "gres-value",
                format!(
                    "({}) is pasted from scontrol, and Slurm splits Gres= at its comma, which \
                     leaves a stray resource.",
                    item.note
                ),
            )
            .fix(format!("Remove ({}).", item.note));
            faults.add_for(
                cluster,
                gres.statement,
                fault.at(gres).edit(Edit::within_value(gres, note, "")),
            );
        }
    }
}

/// The GPU records of the first node that reads this `Gres=`, as type and count.
fn described<'a>(cluster: &Cluster<'a>, gres: Pair) -> Vec<(Option<&'a str>, u64)> {
    let Some(node) = cluster.readers(gres.statement).first() else {
        return Vec::new();
    };
    let lines = cluster
        .gres_lines_of(*node)
        .filter(|line| line.is_for("gpu"));
    lines
        .map(|line| (line.kind.map(|kind| kind.value), line.amount()))
        .collect()
}

fn malformed<'a>(cluster: &Cluster<'a>, gres: Pair<'a>, item: &GresItem) -> Option<Fault<'a>> {
    let written = &gres.value[item.span.clone()];
    let rewrite = |fault: Fault<'a>, meant: &str| {
        fault
            .fix(format!("Write {meant}."))
            .edit(Edit::within_value(gres, item.span.clone(), meant))
    };
    if gres.value.contains(['\'', '"', '\u{201c}', '\u{201d}']) {
        let bare = gres.value.replace(['\'', '"', '\u{201c}', '\u{201d}'], "");
        let fault = Fault::error(
            "gres-value",
            "Only a pair of plain double quotes means anything to Slurm, so these quotes become \
             part of the resource's name.",
        );
        return Some(
            fault
                .fix(format!("Write Gres={bare}."))
                .edit(Edit::set_value(gres, &bare)),
        );
    }
    if !is_name(item.name) {
        let fault = Fault::error(
            "gres-value",
            format!("{written} is not of the form name[:type]:count, so Slurm drops it."),
        )
        .slurm_says("Invalid GRES configured on node");
        let meant = written.trim_start_matches("gres/").replace('=', ":");
        return Some(if meant.starts_with("gpu") && meant != written {
            rewrite(fault, &meant)
        } else {
            fault.fix("Write it as in Gres=gpu:h100:8, or Gres=\"\" for none.")
        });
    }
    let model_as_count = item.name == "gpu"
        && item.kind.is_none()
        && item.count.is_some_and(|count| count > IMPLAUSIBLE_COUNT);
    if item.count.is_none() || model_as_count {
        let fault = match item.count {
            Some(count) => Fault::error(
                "gres-value",
                format!(
                    "A last field that starts with a digit is the count, so {written} means \
                     {count} GPUs."
                ),
            )
            .slurm_says("gres/gpu count reported lower than configured"),
            None => Fault::error(
                "gres-value",
                format!(
                    "A last field that starts with a digit is the count, and {} in {written} is \
                     no number.",
                    item.count_text
                ),
            )
            .slurm_says("Bad GRES count"),
        };
        let of_type = described(cluster, gres)
            .into_iter()
            .filter(|(kind, _)| *kind == Some(item.count_text));
        return Some(
            match of_type.map(|(_, count)| count).reduce(u64::saturating_add) {
                Some(count) => rewrite(fault, &format!("{written}:{count}")),
                None if item.kind.is_none() => fault.fix(format!(
                    "If {} is the type, add the count: {written}:N.",
                    item.count_text
                )),
                None => fault.fix("End the item with a whole number."),
            },
        );
    }
    let fields: Vec<&str> = written.split(':').collect();
    if let [name, count, kind] = fields[..]
        && item.extra_types
        && parse_count(count).is_some()
    {
        let fault = Fault::error(
            "gres-value",
            format!(
                "In {written} the count stands before the type, so Slurm takes both for types, \
                 with a count of 1."
            ),
        );
        return Some(rewrite(fault, &format!("{name}:{kind}:{count}")));
    }
    item.extra_types.then(|| {
        Fault::error(
            "gres-value",
            format!(
                "{written} has several fields between name and count, and Slurm takes each for a \
                 type of its own."
            ),
        )
        .fix("Write name:type:count, with commas between resources and no colon in a type.")
    })
}

fn mixed_typing<'a>(
    cluster: &Cluster<'a>,
    gres: Pair<'a>,
    items: &[GresItem],
) -> Option<Fault<'a>> {
    let has_typed_twin = |item: &&GresItem| {
        items
            .iter()
            .any(|other| other.name == item.name && other.kind.is_some())
    };
    let untyped = items
        .iter()
        .filter(|item| item.kind.is_none() && item.count != Some(0))
        .find(has_typed_twin)?;
    let name = untyped.name;
    let fault = Fault::error(
        "typed-and-untyped",
        format!(
            "Gres={} mixes typed and untyped {name} entries, which stops slurmd.",
            gres.value
        ),
    )
    .slurm_says(format!(
        "fatal: Some {name} GRES in slurm.conf have a type while others do not"
    ));
    let mut unclaimed = described(cluster, gres)
        .into_iter()
        .filter_map(|(kind, _)| kind);
    let kind =
        unclaimed.find(|kind| name == "gpu" && items.iter().all(|item| item.kind != Some(kind)));
    Some(match kind {
        Some(kind) => {
            let mut value = gres.value.to_owned();
            value.replace_range(
                untyped.span.clone(),
                &format!("gpu:{kind}:{}", untyped.count.unwrap_or(1)),
            );
            fault
                .fix(format!("Write Gres={value}."))
                .edit(Edit::set_value(gres, &value))
        }
        None => fault.fix(format!(
            "Give every {name} entry a type, or none of them; an untyped total is not needed."
        )),
    })
}

fn nothing_to_share<'a>(gres: Pair, items: &[GresItem]) -> Option<Fault<'a>> {
    let shared = items
        .iter()
        .find(|item| item.is_shared() && item.count != Some(0))?;
    items
        .iter()
        .all(|item| !item.name.eq_ignore_ascii_case("gpu"))
        .then(|| {
            Fault::error(
                "sharing",
                format!(
                    "Gres={} has {} but no gpu to share, which stops slurmd.",
                    gres.value, shared.name
                ),
            )
            .slurm_says("SHARED specified without any SHARING found")
            .fix(format!(
                "List the GPUs too, as in Gres=gpu:N,{}.",
                gres.value
            ))
        })
}
