//! Fixes that change a group's `Gres=` in slurm.conf.

use slurm::gres::Wanted;

use super::cluster::NodeGroup;
use super::lint::Lint;
use super::messages::NOT_AVAILABLE;
use crate::edit::TextEdit;

/// Adds to the group's `Gres=`, or gives it one.
pub fn declare<'a>(group: &NodeGroup<'a>, lint: Lint<'a>, value: &str) -> Lint<'a> {
    let value = match group.gres {
        Some(gres) if !gres.value.is_empty() => format!("{},{value}", gres.value),
        _ => value.to_owned(),
    };
    let lint = lint
        .at(group.place())
        .slurm_says(NOT_AVAILABLE)
        .fix(format!("Write Gres={value} on the NodeName line."));
    let names = group.line.names;
    match group.gres {
        Some(gres) if std::ptr::eq(gres.statement, names.statement) => lint.set(gres, &value),
        _ => lint.extend(names, &format!("Gres={value}")),
    }
}

/// Changes the count of one entry of the group's `Gres=`.
pub fn recount<'a>(
    group: &NodeGroup<'a>,
    lint: Lint<'a>,
    name: &str,
    each: &Wanted,
    count: u64,
) -> Lint<'a> {
    let items = group.items.iter();
    let mut items = items.filter(|it| it.name == name && it.kind == each.kind.as_deref());
    let (Some(gres), Some(item), None) = (group.gres, items.next(), items.next()) else {
        return lint;
    };
    let end = item.span.end;
    let text = if item.count_text.is_empty() {
        format!(":{count}")
    } else {
        count.to_string()
    };
    let edit = TextEdit::within_value(gres, end - item.count_text.len()..end, &text);
    lint.shared_edit(gres, edit)
}

/// Changes a type wherever the group's `Gres=` has it.
pub fn respell<'a>(group: &NodeGroup<'a>, mut lint: Lint<'a>, from: &str, to: &str) -> Lint<'a> {
    let Some(gres) = group.gres else { return lint };
    for item in group.items.iter().filter(|item| item.kind == Some(from)) {
        let fields = item.span.start + item.name.len();
        let start = fields + gres.value[fields..].find(from).unwrap_or(0);
        let edit = TextEdit::within_value(gres, start..start + from.len(), to);
        lint = lint.shared_edit(gres, edit);
    }
    lint
}
