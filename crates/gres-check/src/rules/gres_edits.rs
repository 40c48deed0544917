//! Fixes that change a group's `Gres=` in slurm.conf.

use slurm::gres::Wanted;

use super::cluster::Group;
use super::finding::Fault;
use crate::patch::Edit;

/// Adds to the group's `Gres=`, or gives it one.
pub fn declare<'a>(group: &Group<'a>, fault: Fault<'a>, value: &str) -> Fault<'a> {
    let fault = fault
        .at(group.place())
        .slurm_says("Requested node configuration is not available");
    let own = group
        .gres
        .filter(|gres| std::ptr::eq(gres.statement, group.line.names.statement));
    let existing = group
        .gres
        .map(|gres| gres.value)
        .filter(|value| !value.is_empty());
    let value = existing.map_or_else(
        || value.to_owned(),
        |existing| format!("{existing},{value}"),
    );
    let fault = fault.fix(format!("Write Gres={value} on the NodeName line."));
    match own {
        Some(gres) => fault.set(gres, &value),
        None => fault.shared_edit(
            group.line.names,
            Edit::extend(group.line.names.statement, &format!("Gres={value}")),
        ),
    }
}

/// Changes the count of one entry of the group's `Gres=`.
pub fn recount<'a>(
    group: &Group<'a>,
    fault: Fault<'a>,
    name: &str,
    each: &Wanted,
    count: u64,
) -> Fault<'a> {
    let mut items = group
        .items
        .iter()
        .filter(|item| item.name == name && item.kind == each.kind.as_deref());
    let (Some(gres), Some(item), None) = (group.gres, items.next(), items.next()) else {
        return fault;
    };
    let end = item.span.end;
    let text = if item.count_text.is_empty() {
        format!(":{count}")
    } else {
        count.to_string()
    };
    fault.shared_edit(
        gres,
        Edit::within_value(gres, end - item.count_text.len()..end, &text),
    )
}

/// Changes a type wherever the group's `Gres=` has it.
pub fn respell<'a>(group: &Group<'a>, fault: Fault<'a>, from: &str, to: &str) -> Fault<'a> {
    let Some(gres) = group.gres else {
        return fault;
    };
    group
        .items
        .iter()
        .filter(|item| item.kind == Some(from))
        .fold(fault, |fault, item| {
            let fields = item.span.start + item.name.len();
            let start = fields + gres.value[fields..].find(from).unwrap_or(0);
            fault.shared_edit(
                gres,
                Edit::within_value(gres, start..start + from.len(), to),
            )
        })
}
