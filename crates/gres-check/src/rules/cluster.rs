//! The nodes of a configuration, and which lines each of them reads.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use libpower::hostlist;
use slurm::conf::document::Document;
use slurm::conf::settings::{AutoDetect, GresLine, NodeLine, NodeLines, node_lines, settings};
use slurm::conf::syntax::{Pair, SourceFile, Statement};
use slurm::detected::Device;
use slurm::device_order::merge::merge_files;
use slurm::gres::{GresItem, Wanted, parse_gres, wanted};
use slurm::version::SlurmVersion;

use super::devices::type_of;
use super::hostlists::{self, MAX_NODES};
use super::lint::{Lint, Lints};
use super::{ConfNodeId, Input};
use crate::evidence::declared;

/// The bound on all the names in gres.conf's hostlists together.
const MAX_MENTIONS: u64 = 4_000_000;

/// A statement's identity.
type StatementId = *const Statement;

struct ConfNode {
    name: String,
    /// Its line in slurm.conf. A node that only the evidence names has none.
    line: Option<usize>,
    /// The lines of gres.conf that name it.
    gres_lines: Vec<usize>,
}

pub struct ClusterConfig<'a> {
    pub input: &'a Input<'a>,
    pub version: SlurmVersion,
    pub node_lines: Vec<NodeLine<'a>>,
    pub gres_lines: Vec<Rc<GresLine<'a>>>,
    pub settings: Vec<Pair<'a>>,
    /// The names in each gres.conf hostlist that no node has.
    pub undefined: Vec<(Pair<'a>, Vec<String>)>,
    /// Part of slurm.conf could not be read, so nothing can be said to be missing from it.
    pub slurm_conf_incomplete: bool,
    pub gres_conf_incomplete: bool,
    /// Settings whose line is too garbled to read, in lower case.
    pub garbled_settings: HashSet<String>,
    /// Where lines are added to gres.conf.
    pub gres_conf_file: Arc<SourceFile>,
    nodes: Vec<ConfNode>,
    by_name: HashMap<String, ConfNodeId>,
    defined: Vec<ConfNodeId>,
    readers: HashMap<StatementId, Vec<ConfNodeId>>,
    for_everyone: HashSet<StatementId>,
    unsound_statements: HashSet<StatementId>,

    /// The gres.conf lines without `NodeName=`.
    common_lines: Vec<usize>,
    owners_cache: RefCell<HashMap<String, String>>,
    type_suits_cache: RefCell<HashMap<StatementId, bool>>,
}

pub fn gres_items<'a>(line: &NodeLine<'a>) -> Vec<GresItem<'a>> {
    parse_gres(line.get("Gres").map_or("", |gres| gres.value))
}

/// Nodes that read the same lines, so that one verdict serves them all.
pub struct NodeGroup<'a> {
    pub cluster: &'a ClusterConfig<'a>,
    pub nodes: Vec<ConfNodeId>,
    pub line: NodeLine<'a>,
    pub gres: Option<Pair<'a>>,
    pub items: Vec<GresItem<'a>>,
    pub lines: NodeLines<'a>,
    pub autodetect: AutoDetect,
    pub wanted_gpus: Vec<Wanted>,
    /// The GPUs that the two files describe.
    pub configured: Vec<Device>,
    /// No earlier fault makes its counts meaningless.
    pub sound: bool,
    /// The evidence shows that its nodes have the GPUs of their `Gres=`.
    pub shows_its_gpus: bool,
}

impl<'a> NodeGroup<'a> {
    /// Its `Gres=`, or the start of its line if it has none.
    pub fn place(&self) -> Pair<'a> {
        self.gres.unwrap_or(self.line.names)
    }

    /// The resources that its gres.conf lines describe, in lower case.
    pub fn resources(&self) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        for name in self.lines.lines.iter().filter_map(|line| line.name) {
            let name = name.value;
            if !names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
                names.push(name.to_lowercase());
            }
        }
        names
    }

    /// The GPU types in its `Gres=`.
    pub fn gpu_types(&self) -> impl Iterator<Item = &str> {
        self.wanted_gpus.iter().filter_map(|it| it.kind.as_deref())
    }

    pub fn detects(&self) -> bool {
        self.autodetect != AutoDetect::Off
    }

    /// Whether slurmd can come by the GPUs of its `Gres=`, without the lines that it ignores.
    pub fn is_supplied(&self) -> bool {
        let records = self.lines.records("gpu");
        let is_listed = |gpu: &Device| {
            gpu.file.is_some()
                && gpu
                    .record
                    .and_then(|at| records[at].name)
                    .is_some_and(|it| it.value == "gpu")
        };
        self.shows_its_gpus || self.detects() || self.configured.iter().all(is_listed)
    }

    pub fn cloud_state(&self) -> Option<Pair<'a>> {
        self.line
            .get("State")
            .filter(|state| state.value.eq_ignore_ascii_case("CLOUD"))
    }

    pub fn autodetect_pair(&self) -> Option<Pair<'a>> {
        self.lines.autodetect().map(|(_, pair)| pair)
    }
}

impl<'a> ClusterConfig<'a> {
    pub fn new(
        input: &'a Input<'a>,
        dynamic_lines: &'a Document,
        version: SlurmVersion,
        lints: &mut Lints<'a>,
    ) -> Self {
        let absent = Arc::new(SourceFile {
            path: input.gres_conf_path.to_owned(),
            text: String::new(),
        });
        let gres_lines = input.gres_conf.statements.iter().map(GresLine::read);
        let mut cluster = ClusterConfig {
            input,
            version,
            node_lines: node_lines(input.slurm_conf)
                .chain(node_lines(dynamic_lines))
                .collect(),
            gres_lines: gres_lines.map(Rc::new).collect(),
            settings: settings(input.slurm_conf).collect(),
            undefined: Vec::new(),
            slurm_conf_incomplete: input.slurm_conf.root.is_none(),
            gres_conf_incomplete: false,
            garbled_settings: HashSet::new(),
            gres_conf_file: input.gres_conf.root.clone().unwrap_or(absent),
            nodes: Vec::new(),
            by_name: HashMap::new(),
            defined: Vec::new(),
            readers: HashMap::new(),
            for_everyone: HashSet::new(),
            unsound_statements: HashSet::new(),

            common_lines: Vec::new(),
            owners_cache: RefCell::default(),
            type_suits_cache: RefCell::default(),
        };
        cluster.define_nodes(lints);
        cluster.defined = (0..cluster.nodes.len()).collect();
        let evidence = input.evidence;
        let names = evidence.shown.keys().chain(evidence.slurmd.keys());
        for name in names.chain(evidence.hardware.keys()) {
            if cluster.find(name).is_none() {
                cluster.add_node(name.clone(), None);
            }
        }
        cluster.assign_gres_lines(lints);
        cluster
    }

    fn add_node(&mut self, name: String, line: Option<usize>) -> ConfNodeId {
        self.by_name.insert(name.clone(), self.nodes.len());
        self.nodes.push(ConfNode {
            name,
            line,
            gres_lines: Vec::new(),
        });
        self.nodes.len() - 1
    }

    fn define_nodes(&mut self, lints: &mut Lints<'a>) {
        let mut room = MAX_NODES;
        for (index, line) in self.node_lines.clone().into_iter().enumerate() {
            let (names, lint) = hostlists::read(line.names, self.version, &mut room);
            self.slurm_conf_incomplete |= names.is_empty();
            let mut own = Vec::new();
            let mut repeated = Vec::new();
            for name in names {
                match self.find(&name) {
                    Some(node) => repeated.push(node),
                    None => own.push(self.add_node(name, Some(index))),
                }
            }
            if let Some(first) = repeated.first().and_then(|node| self.line_of(*node)) {
                let cause = "slurm.conf defines these nodes twice, which stops every Slurm daemon.";
                let lint = Lint::error("duplicate-node", cause)
                    .slurm_says("fatal: Duplicated NodeHostName in config file")
                    .fix("Keep each node in one NodeName= line.");
                lints.add(&repeated, lint.at(line.names).related(first.names));
            }
            // A `Gres=` on another line is inherited from `NodeName=DEFAULT`.
            if let Some(gres) = line.get("Gres")
                && !std::ptr::eq(gres.statement, line.names.statement)
            {
                self.readers.entry(gres.statement).or_default().extend(&own);
            }
            self.readers.insert(line.names.statement, own);
            if let Some(lint) = lint {
                lints.add_for(self.readers(line.names.statement), lint);
            }
        }
    }

    fn assign_gres_lines(&mut self, lints: &mut Lints<'a>) {
        let mut mentions = MAX_MENTIONS;
        for index in 0..self.gres_lines.len() {
            let line = &self.gres_lines[index];
            let statement = line.statement;
            let Some(list) = line.nodes else {
                self.for_everyone.insert(statement);
                self.common_lines.push(index);
                continue;
            };
            let mut room = mentions.min(MAX_NODES);
            let (names, lint) = match self.version.parse_hostlist(list.value) {
                // A pattern for dynamic nodes, which Slurm matches without expanding it.
                Ok(pattern) if pattern.count() > room && self.nodes.len() as u64 <= mentions => {
                    mentions -= self.nodes.len() as u64;
                    let all = self.nodes.iter().map(|node| &node.name);
                    (
                        all.filter(|name| pattern.contains(name)).cloned().collect(),
                        None,
                    )
                }
                _ => {
                    let (names, lint) = hostlists::read(list, self.version, &mut room);
                    mentions -= names.len() as u64;
                    self.gres_conf_incomplete |= names.is_empty();
                    (names, lint)
                }
            };
            let mut readers = Vec::new();
            let mut undefined = Vec::new();
            for name in names {
                match self.find(&name) {
                    Some(node) if self.nodes[node].gres_lines.last() == Some(&index) => {}
                    Some(node) => {
                        self.nodes[node].gres_lines.push(index);
                        readers.push(node);
                    }
                    None => undefined.push(name),
                }
            }
            if !undefined.is_empty() {
                self.undefined.push((list, undefined));
            }
            self.readers.insert(statement, readers);
            if let Some(lint) = lint {
                lints.add_for(self.readers(statement), lint);
            }
        }
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The nodes that slurm.conf defines.
    pub fn defined(&self) -> &[ConfNodeId] {
        &self.defined
    }

    pub fn name(&self, node: ConfNodeId) -> &str {
        &self.nodes[node].name
    }

    pub fn find(&self, name: &str) -> Option<ConfNodeId> {
        self.by_name.get(name).copied()
    }

    pub fn line_of(&self, node: ConfNodeId) -> Option<&NodeLine<'a>> {
        self.nodes[node].line.map(|line| &self.node_lines[line])
    }

    /// The gres.conf lines that apply to a node.
    pub fn gres_lines_of(&self, node: ConfNodeId) -> impl Iterator<Item = &Rc<GresLine<'a>>> {
        let indices = self.common_lines.iter().chain(&self.nodes[node].gres_lines);
        indices.map(|index| &self.gres_lines[*index])
    }

    /// The hostlist of the nodes whose `Gres=` has a resource.
    pub fn owners_of(&self, resource: &str) -> String {
        let mut cache = self.owners_cache.borrow_mut();
        let owners = cache.entry(resource.to_owned()).or_insert_with(|| {
            let lines = self.node_lines.iter();
            let owning = lines.filter(|line| gres_items(line).iter().any(|it| it.name == resource));
            let nodes = owning.flat_map(|line| self.readers(line.names.statement));
            hostlist::fold(nodes.map(|node| self.name(*node)))
        });
        owners.clone()
    }

    /// Whether some node that reads a gres.conf line spells the type in `Gres=` as the line does.
    pub fn type_suits_a_reader(&self, line: &GresLine) -> bool {
        let mut cache = self.type_suits_cache.borrow_mut();
        *cache.entry(line.statement).or_insert_with(|| {
            let readers = self.readers(line.statement).iter();
            let node_lines = readers.filter_map(|node| self.line_of(*node));
            node_lines
                .flat_map(gres_items)
                .any(|item| item.kind == type_of(line))
        })
    }

    /// Whether a gres.conf line names the node.
    pub fn is_named_in_gres_conf(&self, node: ConfNodeId) -> bool {
        !self.nodes[node].gres_lines.is_empty()
    }

    /// The nodes that a node line, an inherited `Gres=` or a gres.conf line applies to.
    pub fn readers(&self, statement: &Statement) -> &[ConfNodeId] {
        let id: StatementId = statement;
        if self.for_everyone.contains(&id) {
            return &self.defined;
        }
        self.readers.get(&id).map_or(&[], Vec::as_slice)
    }

    pub fn setting(&self, key: &str) -> Option<Pair<'a>> {
        self.settings.iter().rfind(|pair| pair.is(key)).copied()
    }

    /// A setting's value, which is empty if it is not set.
    pub fn value(&self, key: &str) -> &'a str {
        self.setting(key).map_or("", |pair| pair.value)
    }

    /// The first pair of each slurm.conf line that starts with one of the keys.
    pub fn lines_of_kind(&self, keys: &[&str]) -> impl Iterator<Item = Pair<'a>> {
        let statements = self.input.slurm_conf.statements.iter();
        statements
            .filter_map(|statement| statement.pairs().next())
            .filter(|first| keys.iter().any(|key| first.is(key)))
    }

    /// Whether the absence or value of a setting can be trusted.
    pub fn can_judge(&self, key: &str) -> bool {
        !self.garbled_settings.contains(&key.to_lowercase())
            && (self.setting(key).is_some() || !self.slurm_conf_incomplete)
    }

    /// Notes that the statement does not say what was meant, so its readers' counts go unchecked.
    pub fn distrust(&mut self, statement: &Statement) {
        self.unsound_statements.insert(statement);
    }

    pub fn trusts(&self, statement: &Statement) -> bool {
        let id: StatementId = statement;
        !self.unsound_statements.contains(&id)
    }

    pub fn groups(&'a self) -> Vec<NodeGroup<'a>> {
        let mut groups: Vec<NodeGroup> = Vec::new();
        let mut positions = HashMap::new();
        for (id, node) in self.nodes.iter().enumerate() {
            let Some(line) = node.line else { continue };

            let evidence = self.input.evidence;
            let shows_its_gpus = (evidence.shown.contains_key(&node.name)
                || evidence.slurmd.contains_key(&node.name))
                && declared::shows_its_gpus(
                    evidence,
                    &node.name,
                    &wanted(&gres_items(&self.node_lines[line]), "gpu"),
                );
            // A node without GPUs shows by running at all that no device file stops its slurmd.
            let shown = evidence.shown.get(&node.name);
            let runs_without_gpus =
                shown.is_some_and(|it| it.is_up() && it.gres.as_deref() == Some(""));
            let key = (line, &node.gres_lines, shows_its_gpus, runs_without_gpus);
            let position = *positions.entry(key).or_insert(groups.len());
            if position == groups.len() {
                let lines = NodeLines::new(self.gres_lines_of(id).cloned().collect());
                groups.push(NodeGroup {
                    shows_its_gpus,
                    ..self.group(&self.node_lines[line], lines)
                });
            }
            groups[position].nodes.push(id);
        }
        groups
    }

    fn group(&'a self, line: &NodeLine<'a>, lines: NodeLines<'a>) -> NodeGroup<'a> {
        let gres = line.get("Gres");
        let items = gres_items(line);
        let wanted_gpus = wanted(&items, "gpu");
        let mut statements = (lines.lines.iter().map(|line| line.statement))
            .chain([line.names.statement])
            .chain(gres.map(|gres| gres.statement));
        let sound =
            !self.gres_conf_incomplete && statements.all(|statement| self.trusts(statement));
        NodeGroup {
            cluster: self,
            nodes: Vec::new(),
            line: line.clone(),
            gres,
            items,
            autodetect: lines.autodetect_mode().on(self.version),
            configured: merge_files(&wanted_gpus, &lines.records("gpu")),
            wanted_gpus,
            lines,
            sound,
            shows_its_gpus: false,
        }
    }
}
