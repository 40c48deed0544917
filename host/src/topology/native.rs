//! gpupower's own TOML form.

use libpower::hostlist;
use libpower::topology::{DomainDescription, NodeDescription};

use super::draft::{Draft, Place};
use super::reader::{Field, Keys, Reader, Table};
use super::tree::Value;

const FILE: Keys = Keys::Ours(&["domain", "nodes"]);
const DOMAIN: Keys = Keys::Ours(&[
    "name",
    "limit",
    "efficiency",
    "parents",
    "base_load",
    "redundant",
    "feed",
]);
const NODES: Keys = Keys::Ours(&["names", "parents", "base_load", "max_load"]);

pub(super) fn draft(reader: &mut Reader, root: &Value) -> Draft {
    let mut draft = Draft::default();
    let Some(file) = reader.table(Field::file(root), FILE) else {
        return draft;
    };
    for table in reader.tables(file.get("domain"), DOMAIN) {
        add_domain(reader, &table, &mut draft);
    }
    for (entry, table) in (0..).zip(reader.tables(file.get("nodes"), NODES)) {
        add_nodes(reader, &table, entry, &mut draft);
    }
    draft
}

fn add_domain(reader: &mut Reader, table: &Table, draft: &mut Draft) {
    let name = table.get("name");
    let line = name.map_or(table.line, |name| name.value.line);
    let place = Place::new(line, &reader.texts(table.get("parents")));
    let domain = DomainDescription {
        name: reader.text(name).unwrap_or_default().to_owned(),
        limit_w: reader.power(table.get("limit")),
        efficiency: reader.fraction(table.get("efficiency")).unwrap_or(1.0),
        parents: place.parents(),
        base_w: reader.power(table.get("base_load")).unwrap_or(0.0),
        redundant: reader.flag(table.get("redundant")).unwrap_or(false),
        feed: reader.text(table.get("feed")).map(str::to_owned),
    };
    draft.add_domain(domain, place);
}

fn add_nodes(reader: &mut Reader, table: &Table, entry: u32, draft: &mut Draft) {
    let parents = reader.required(table, "parents");
    let parents = reader.texts(parents);
    let base_w = reader.power(table.get("base_load")).unwrap_or(0.0);
    let max_w = reader.power(table.get("max_load"));
    let lists = reader.required(table, "names");
    for (list, line) in reader.texts(lists) {
        let names = match hostlist::expand(list) {
            Ok(names) if !names.is_empty() => names,
            Ok(_) => vec![String::new()],
            Err(error) => {
                reader.fault(line, format!("names: {error}"));
                // Kept as one node, so that its parents are still checked.
                vec![list.to_owned()]
            }
        };
        let place = Place::new(line, &parents);
        for name in names {
            let node = NodeDescription {
                name,
                parents: place.parents(),
                base_w,
                max_w,
                entry,
            };
            draft.add_node(node, place.clone(), None);
        }
    }
}
