//! Faults within one `Gres=` value of slurm.conf.

use slurm::conf::syntax::Pair;
use slurm::gres::{GresItem, parse_count, parse_gres};

use super::cluster::ClusterConfig;
use super::devices::type_of;
use super::lint::{Lint, Lints};
use super::messages::COUNT_TOO_LOW;
use crate::edit::TextEdit;

/// More GPUs than a node has, even in MIG slices; such a count is a model number.
const IMPLAUSIBLE_COUNT: u64 = 256;

pub fn is_name(name: &str) -> bool {
    let mut bytes = name.bytes();
    !name.is_empty() && bytes.all(|c| c.is_ascii_alphanumeric() || b"_-.".contains(&c))
}

pub fn check<'a>(cluster: &mut ClusterConfig<'a>, lints: &mut Lints<'a>) {
    let mut seen = std::collections::HashSet::new();
    for line in cluster.node_lines.clone() {
        let Some(gres) = line.get("Gres") else {
            continue;
        };
        if !seen.insert(std::ptr::from_ref(gres.statement)) {
            continue;
        }
        let items = parse_gres(gres.value);
        let error = items
            .iter()
            .find_map(|item| malformed(cluster, gres, item))
            .or_else(|| mixed_typing(cluster, gres, &items))
            .or_else(|| nothing_to_share(gres, &items));
        if error.is_some() {
            cluster.distrust(gres.statement);
        }
        if let Some(lint) = error.or_else(|| pasted_note(gres, &items)) {
            lints.add_for(cluster.readers(gres.statement), lint.at(gres));
        }
    }
}

fn pasted_note<'a>(gres: Pair, items: &[GresItem]) -> Option<Lint<'a>> {
    let GresItem { note, span, .. } = items.iter().find(|item| item.note.contains(','))?;
    let cause = format!(
        "({note}) is pasted from scontrol, and Slurm splits Gres= at its comma, which leaves a \
         stray resource."
    );
    let with_brackets = span.end..gres.value.len().min(span.end + note.len() + 2);
    let lint = Lint::warning("gres-value", cause).fix(format!("Remove ({note})."));
    Some(lint.edit(TextEdit::within_value(gres, with_brackets, "")))
}

/// The GPU records of the first node that reads this `Gres=`, as type and count.
fn described<'a>(cluster: &ClusterConfig<'a>, gres: Pair) -> Vec<(Option<&'a str>, u64)> {
    let Some(node) = cluster.readers(gres.statement).first() else {
        return Vec::new();
    };
    cluster
        .gres_lines_of(*node)
        .filter(|line| line.is_for("gpu"))
        .map(|line| (type_of(line), line.amount()))
        .collect()
}

fn rewrite_item<'a>(lint: Lint<'a>, gres: Pair, item: &GresItem, meant: &str) -> Lint<'a> {
    let edit = TextEdit::within_value(gres, item.span.clone(), meant);
    lint.fix(format!("Write {meant}.")).edit(edit)
}

fn malformed<'a>(cluster: &ClusterConfig<'a>, gres: Pair<'a>, item: &GresItem) -> Option<Lint<'a>> {
    let written = &gres.value[item.span.clone()];
    let bare = gres.value.replace(['\'', '"', '\u{201c}', '\u{201d}'], "");
    if bare != gres.value {
        let cause = "Only a pair of plain double quotes means anything to Slurm, so these quotes \
                     become part of the resource's name.";
        return Some(Lint::error("gres-value", cause).rewrite(gres, "Gres", &bare));
    }
    if !is_name(item.name) {
        let cause = format!("{written} is not of the form name[:type]:count, so Slurm drops it.");
        let lint = Lint::error("gres-value", cause).slurm_says("Invalid GRES configured on node");
        let meant = written.trim_start_matches("gres/").replace('=', ":");
        if meant.starts_with("gpu") && meant != written {
            return Some(rewrite_item(lint, gres, item, &meant));
        }
        return Some(lint.fix("Write it as in Gres=gpu:h100:8, or Gres=\"\" for none."));
    }
    bad_count(cluster, gres, item).or_else(|| extra_fields(gres, item))
}

fn bad_count<'a>(cluster: &ClusterConfig<'a>, gres: Pair<'a>, item: &GresItem) -> Option<Lint<'a>> {
    const RULE: &str = "A last field that starts with a digit is the count";
    let written = &gres.value[item.span.clone()];
    let last = item.count_text;
    let lint = match item.count {
        None => {
            let cause = format!("{RULE}, and {last} in {written} is no number.");
            Lint::error("gres-value", cause).slurm_says("Bad GRES count")
        }
        Some(count) if item.name == "gpu" && item.kind.is_none() && count > IMPLAUSIBLE_COUNT => {
            let cause = format!("{RULE}, so {written} means {count} GPUs.");
            Lint::error("gres-value", cause).slurm_says(COUNT_TOO_LOW)
        }
        Some(_) => return None,
    };
    let records = described(cluster, gres).into_iter();
    let of_type = records.filter(|(kind, _)| *kind == Some(last));
    let count = of_type.map(|(_, count)| count).reduce(u64::saturating_add);
    Some(match count {
        Some(count) => rewrite_item(lint, gres, item, &format!("{written}:{count}")),
        None if item.kind.is_some() => lint.fix("End the item with a whole number."),
        None => lint.fix(format!(
            "If {last} is the type, add the count: {written}:N."
        )),
    })
}

fn extra_fields<'a>(gres: Pair<'a>, item: &GresItem) -> Option<Lint<'a>> {
    if !item.extra_types {
        return None;
    }
    let written = &gres.value[item.span.clone()];
    if let [name, count, kind] = Vec::from_iter(written.split(':'))[..]
        && parse_count(count).is_some()
    {
        let cause = format!(
            "In {written} the count stands before the type, so Slurm takes both for types, with a \
             count of 1."
        );
        let meant = format!("{name}:{kind}:{count}");
        let lint = Lint::error("gres-value", cause);
        return Some(rewrite_item(lint, gres, item, &meant));
    }
    let cause = format!(
        "{written} has several fields between name and count, and Slurm takes each for a type of \
         its own."
    );
    let fix = "Write name:type:count, with commas between resources and no colon in a type.";
    Some(Lint::error("gres-value", cause).fix(fix))
}

fn mixed_typing<'a>(
    cluster: &ClusterConfig<'a>,
    gres: Pair<'a>,
    items: &[GresItem],
) -> Option<Lint<'a>> {
    let untyped = items
        .iter()
        .filter(|item| item.kind.is_none() && item.count != Some(0))
        .find(|item| {
            items
                .iter()
                .any(|other| other.name == item.name && other.kind.is_some())
        })?;
    let name = untyped.name;
    let mut value = gres.value.to_owned();
    let cause = format!("Gres={value} mixes typed and untyped {name} entries, which stops slurmd.");
    let said = format!("fatal: Some {name} GRES in slurm.conf have a type while others do not");
    let lint = Lint::error("typed-and-untyped", cause).slurm_says(said);
    let records = described(cluster, gres);
    let mut kinds = records.iter().filter_map(|(kind, _)| *kind);
    if name == "gpu"
        && let Some(kind) = kinds.find(|kind| items.iter().all(|item| item.kind != Some(kind)))
    {
        let typed = format!("gpu:{kind}:{}", untyped.count.unwrap_or(1));
        value.replace_range(untyped.span.clone(), &typed);
        return Some(lint.rewrite(gres, "Gres", &value));
    }
    Some(lint.fix(format!(
        "Give every {name} entry a type, or none of them; an untyped total is not needed."
    )))
}

fn nothing_to_share<'a>(gres: Pair, items: &[GresItem]) -> Option<Lint<'a>> {
    if items.iter().any(|it| it.name.eq_ignore_ascii_case("gpu")) {
        return None;
    }
    let mut present = items.iter().filter(|item| item.count != Some(0));
    let shared = present.find(|item| item.is_shared())?.name;
    let value = gres.value;
    let cause = format!("Gres={value} has {shared} but no gpu to share, which stops slurmd.");
    let lint = Lint::error("sharing", cause)
        .slurm_says("SHARED specified without any SHARING found")
        .fix(format!("List the GPUs too, as in Gres=gpu:N,{value}."));
    Some(lint)
}
