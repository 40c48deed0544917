//! gpupower's own TOML form.

use libpower::hostlist::Hostlist;
use libpower::text::LONGEST_PLAIN_NAME;
use libpower::topology::{DomainDescription, NodeDescription, TopologyProblem};

use super::draft::{Draft, SourceLines, check_length};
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

/// A few bytes of hostlist can stand for any number of nodes, each with its own copy of the parents.
const MOST_NODES: u64 = 250_000;
const MOST_LINKS: u64 = 2_000_000;
const LONGEST_PARENT_NAME: usize = 256;

/// What the `[[nodes]]` entries so far add up to.
#[derive(Default)]
struct Size {
    nodes: u64,
    links: u64,
}

impl Size {
    fn is_over(&self) -> bool {
        self.nodes > MOST_NODES || self.links > MOST_LINKS
    }

    fn expand(&mut self, list: &str, parents: &[(&str, usize)]) -> Result<Vec<String>, String> {
        let list = Hostlist::parse(list).map_err(|error| error.to_string())?;
        self.nodes = self.nodes.saturating_add(list.count());
        self.links = (self.links).saturating_add(list.count().saturating_mul(parents.len() as u64));
        if self.nodes > MOST_NODES {
            return Err(format!(
                "these bring the topology over its limit of {MOST_NODES} nodes; narrow them"
            ));
        }
        if self.links > MOST_LINKS {
            return Err(format!(
                "these bring the topology over its limit of {MOST_LINKS} links from nodes to \
                 parents; put domains between them"
            ));
        }
        let names = list.names().map_err(|error| error.to_string())?;
        for name in &names {
            check_length(name, LONGEST_PLAIN_NAME)?;
        }
        for (name, _) in parents {
            check_length(name, LONGEST_PARENT_NAME)?;
        }
        Ok(names)
    }
}

pub(super) fn draft(reader: &mut Reader, root: &Value) -> Draft {
    let mut draft = Draft::default();
    let Some(file) = reader.table(Field::file(root), FILE) else {
        return draft;
    };
    for table in reader.tables(file.get("domain"), DOMAIN) {
        add_domain(reader, &table, &mut draft);
    }
    let mut size = Size::default();
    for (entry, table) in (0..).zip(reader.tables(file.get("nodes"), NODES)) {
        add_nodes(reader, &table, entry, &mut size, &mut draft);
        if size.is_over() {
            break;
        }
    }
    draft
}

fn add_domain(reader: &mut Reader, table: &Table, draft: &mut Draft) {
    let name = table.get("name");
    let line = name.map_or(table.line, |name| name.value.line);
    let lines = SourceLines::new(line, &reader.texts(table.get("parents")));
    let domain = DomainDescription {
        name: reader.text(name).unwrap_or_default().to_owned(),
        limit_w: reader.power(table.get("limit")),
        efficiency: reader.fraction(table.get("efficiency")).unwrap_or(1.0),
        parents: lines.parents(),
        base_w: reader.power(table.get("base_load")).unwrap_or(0.0),
        redundant: reader.flag(table.get("redundant")).unwrap_or(false),
        feed: reader.text(table.get("feed")).map(str::to_owned),
    };
    if domain.name.is_empty() {
        return reader.fault(line, TopologyProblem::NoName);
    }
    draft.add_domain(domain, lines);
}

fn add_nodes(reader: &mut Reader, table: &Table, entry: u32, size: &mut Size, draft: &mut Draft) {
    let parents = reader.required(table, "parents");
    let parents = reader.texts(parents);
    let base_w = reader.power(table.get("base_load")).unwrap_or(0.0);
    if table.get("base_load").is_some() {
        draft.note_base_load(entry);
    }
    let max_w = reader.power(table.get("max_load"));
    let lists = reader.required(table, "names");
    for (list, line) in reader.texts(lists) {
        let names = match size.expand(list, &parents) {
            Ok(names) if !names.is_empty() => names,
            Ok(_) => vec![String::new()],
            Err(error) => {
                reader.fault(line, format!("names: {error}"));
                if size.is_over() {
                    return;
                }
                // Kept as one node, so that its parents are still checked.
                vec![list.to_owned()]
            }
        };
        let lines = SourceLines::new(line, &parents);
        for name in names {
            let node = NodeDescription {
                name,
                parents: lines.parents(),
                base_w,
                max_w,
                entry,
            };
            draft.add_node(node, lines.clone(), None);
        }
    }
}
