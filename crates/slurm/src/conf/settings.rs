//! What the statements of slurm.conf and gres.conf mean.

use std::rc::Rc;

use libpower::hostlist::Hostlist;

use super::document::Document;
use super::syntax::{Pair, Statement};
use crate::gres::parse_count;
use crate::version::SlurmVersion;

/// More devices than any node has. It bounds the work on counts such as `gpu:4G`.
pub const MAX_DEVICES: usize = 1024;

pub const GRES_CONF_KEYS: &[&str] = &[
    "AutoDetect",
    "Cores",
    "Count",
    "CPUs",
    "File",
    "Files",
    "Flags",
    "Link",
    "Links",
    "MultipleFiles",
    "Name",
    "Type",
];

/// The last value of a cluster-wide key such as `GresTypes`.
pub fn setting<'a>(document: &'a Document, key: &str) -> Option<Pair<'a>> {
    settings(document).filter(|pair| pair.is(key)).last()
}

/// Every pair outside the lines that describe nodes and partitions.
pub fn settings(document: &Document) -> impl Iterator<Item = Pair<'_>> {
    const RECORDS: [&str; 5] = [
        "NodeName",
        "PartitionName",
        "NodeSet",
        "DownNodes",
        "FrontendName",
    ];
    document.statements.iter().flat_map(|statement| {
        let pairs = statement.pairs();
        pairs.take_while(|pair| !RECORDS.iter().any(|key| pair.is(key)))
    })
}

/// A `NodeName=` line of slurm.conf, with the DEFAULT lines before it.
#[derive(Clone, Debug)]
pub struct NodeLine<'a> {
    pub names: Pair<'a>,
    defaults: Rc<Vec<Pair<'a>>>,
}

impl<'a> NodeLine<'a> {
    pub fn get(&self, key: &str) -> Option<Pair<'a>> {
        let own = self.names.statement.get(key);
        own.or_else(|| self.defaults.iter().find(|pair| pair.is(key)).copied())
    }
}

pub fn node_lines(document: &Document) -> impl Iterator<Item = NodeLine<'_>> {
    let mut defaults: Rc<Vec<Pair>> = Rc::default();
    document.statements.iter().filter_map(move |statement| {
        let first = statement.pairs().next();
        let names = first.filter(|pair| pair.is("NodeName"))?;
        if !names.value.eq_ignore_ascii_case("DEFAULT") {
            let defaults = Rc::clone(&defaults);
            return Some(NodeLine { names, defaults });
        }
        for pair in statement.pairs().skip(1) {
            let defaults = Rc::make_mut(&mut defaults);
            defaults.retain(|older| !older.is(pair.key));
            defaults.push(pair);
        }
        None
    })
}

pub(crate) fn names_node(names: Pair, node: &str) -> bool {
    Hostlist::parse(names.value).is_ok_and(|list| list.contains(node))
}

/// How slurmd finds GPUs by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoDetect {
    Off,
    Nvml,
    Nvidia,
    Full,
    /// rsmi, oneapi or nrt.
    OtherVendor(&'static str),
}

impl AutoDetect {
    /// Slurm looks for each name but `off` anywhere in the value, in this order.
    pub fn parse(value: &str) -> Option<AutoDetect> {
        let value = value.to_ascii_lowercase();
        if value == "off" {
            return Some(AutoDetect::Off);
        }
        let known = [
            AutoDetect::Full,
            AutoDetect::Nvml,
            AutoDetect::OtherVendor("rsmi"),
            AutoDetect::OtherVendor("oneapi"),
            AutoDetect::OtherVendor("nrt"),
            AutoDetect::Nvidia,
        ];
        known.into_iter().find(|mode| value.contains(mode.name()))
    }

    /// The release that added it.
    pub fn since(self) -> (u8, u8) {
        match self {
            AutoDetect::OtherVendor("oneapi") => (22, 5),
            AutoDetect::OtherVendor("nrt") => (23, 11),
            AutoDetect::Nvidia => (24, 11),
            AutoDetect::Full => (26, 5),
            _ => (0, 0),
        }
    }

    /// What a release does with it: a value that it does not know detects nothing.
    pub fn on(self, version: SlurmVersion) -> AutoDetect {
        let (year, month) = self.since();
        if version.at_least(year, month) {
            self
        } else {
            AutoDetect::Off
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            AutoDetect::Off => "off",
            AutoDetect::Nvml => "nvml",
            AutoDetect::Nvidia => "nvidia",
            AutoDetect::Full => "full",
            AutoDetect::OtherVendor(name) => name,
        }
    }
}

/// A line of gres.conf.
#[derive(Clone, Debug)]
pub struct GresLine<'a> {
    pub statement: &'a Statement,
    pub nodes: Option<Pair<'a>>,
    pub name: Option<Pair<'a>>,
    pub kind: Option<Pair<'a>>,
    pub count: Option<Pair<'a>>,
    pub file: Option<Pair<'a>>,
    pub multiple_files: Option<Pair<'a>>,
    pub cores: Option<Pair<'a>>,
    pub links: Option<Pair<'a>>,
    pub flags: Option<Pair<'a>>,
    pub autodetect: Option<Pair<'a>>,
    device_files: Vec<String>,
}

impl<'a> GresLine<'a> {
    pub fn read(statement: &'a Statement) -> GresLine<'a> {
        let pairs: Vec<Pair> = statement.pairs().collect();
        let get = |key| pairs.iter().rfind(|pair| pair.is(key)).copied();
        // Slurm ignores AutoDetect on a line that starts with Name.
        let opens_with_name = pairs.first().is_some_and(|pair| pair.is("Name"));
        let file = get("File").or(get("Files"));
        let multiple_files = get("MultipleFiles");
        GresLine {
            device_files: match multiple_files {
                Some(files) => vec![files.value.to_owned()],
                None => file.map(|file| paths(file.value)).unwrap_or_default(),
            },
            statement,
            nodes: get("NodeName"),
            name: get("Name"),
            kind: get("Type"),
            count: get("Count"),
            file,
            multiple_files,
            cores: get("Cores").or(get("CPUs")),
            links: get("Link").or(get("Links")),
            flags: get("Flags"),
            autodetect: if opens_with_name {
                None
            } else {
                get("AutoDetect")
            },
        }
    }

    pub fn is_for(&self, resource: &str) -> bool {
        self.name
            .is_some_and(|name| name.value.eq_ignore_ascii_case(resource))
    }

    pub fn any_file(&self) -> Option<Pair<'a>> {
        self.multiple_files.or(self.file)
    }

    /// One entry a device: a path, or all the paths of `MultipleFiles`.
    pub fn device_files(&self) -> &[String] {
        &self.device_files
    }

    /// `Count`, else the number of files, else 1.
    pub fn amount(&self) -> u64 {
        let written = self.count.and_then(|count| parse_count(count.value));
        written.unwrap_or_else(|| self.device_files().len().max(1) as u64)
    }
}

/// The paths in a `File=` value; none if it is malformed or absurdly long.
pub fn paths(value: &str) -> Vec<String> {
    match Hostlist::parse(value) {
        Ok(list) if list.count() <= MAX_DEVICES as u64 => list.names().unwrap_or_default(),
        _ => Vec::new(),
    }
}

/// Lets other nodes' lines be skipped before their device files are expanded.
fn is_for_other_nodes(statement: &Statement, node: &str) -> bool {
    let first = statement.pairs().next();
    first.is_some_and(|names| names.is("NodeName") && !names_node(names, node))
}

/// The lines of gres.conf that apply to one node.
#[derive(Clone, Debug, Default)]
pub struct NodeLines<'a> {
    /// In slurmd's order, which puts lines without `NodeName` first.
    pub lines: Vec<Rc<GresLine<'a>>>,
}

impl<'a> NodeLines<'a> {
    pub fn new(mut lines: Vec<Rc<GresLine<'a>>>) -> NodeLines<'a> {
        lines.sort_by_key(|line| line.nodes.is_some());
        NodeLines { lines }
    }

    pub fn of(document: &'a Document, node: &str) -> NodeLines<'a> {
        let lines = (document.statements.iter())
            .filter(|statement| !is_for_other_nodes(statement, node))
            .map(GresLine::read)
            .filter(|line| line.nodes.is_none_or(|names| names_node(names, node)));
        NodeLines::new(lines.map(Rc::new).collect())
    }

    pub fn records(&self, resource: &str) -> Vec<&GresLine<'a>> {
        let lines = self.lines.iter().map(Rc::as_ref);
        lines.filter(|line| line.is_for(resource)).collect()
    }

    /// The node's own valid AutoDetect, else the last global one.
    pub fn autodetect(&self) -> Option<(AutoDetect, Pair<'a>)> {
        let mut global = None;
        for line in &self.lines {
            let Some(pair) = line.autodetect else {
                continue;
            };
            let valid = AutoDetect::parse(pair.value).map(|mode| (mode, pair));
            if line.nodes.is_none() {
                global = valid;
            } else if valid.is_some() {
                return valid;
            }
        }
        global
    }

    pub fn autodetect_mode(&self) -> AutoDetect {
        self.autodetect().map_or(AutoDetect::Off, |(mode, _)| mode)
    }
}
