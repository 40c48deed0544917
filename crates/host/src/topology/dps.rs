//! DPS's topology JSON: entities, and relations that name their children and override their properties.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use libpower::text::LONGEST_PLAIN_NAME;
use libpower::topology::{DomainDescription, NodeDescription};
use libpower::units::parse_power;

use super::devices::DeviceSpecs;
use super::draft::{Draft, SourceLines, check_length};
use super::reader::{Field, Keys, Reader, SECOND_FILE, Table, near_miss};
use super::tree::{Kind, Value};

const FILE: Keys = Keys::Dps(&["Entities", "Topology", "Policies"]);
const TOPOLOGY: Keys = Keys::Dps(&["Name", "Entities"]);
const ENTITY: Keys = Keys::Dps(&[
    "Name",
    "Type",
    "Model",
    "OperatingLimit",
    "Constraints",
    "StaticLoad",
    "FeedTag",
    "Children",
    // Not used.
    "AgentId",
    "Policy",
    "Redfish",
    "TelemetryId",
    "UpdatedAt",
]);
const POWER: Keys = Keys::Dps(&["PowerValue", "PowerFactor", "Value", "Type"]);
const POWER_RULE: &str = "a power below 4000 MW, in W, kW, MW, VA, kVA or MVA";

const NODE_TYPE: &str = "ComputerSystem";
const DOMAIN_TYPES: [&str; 3] = ["PowerDomain", "PowerDistribution", "PowerSupply"];
/// A node's parts, whose power its own figures cover.
const PART_TYPES: [&str; 3] = ["GPU", "CPU", "Memory"];

#[derive(Clone, Copy, Default)]
struct Properties<'a> {
    kind: Option<&'a str>,
    model: Option<&'a str>,
    limit_w: Option<f64>,
    static_w: Option<f64>,
    feed: Option<&'a str>,
}

struct DpsEntity<'a> {
    name: &'a str,
    line: usize,
    properties: Properties<'a>,
    /// The line of its own relation.
    relation: Option<usize>,
    /// Each with the line that makes it a parent.
    parents: Vec<(&'a str, usize)>,
}

/// A file that has one half of the whole may keep the other half's key, with nothing in it.
fn is_filled(field: &Field) -> bool {
    match &field.value.kind {
        Kind::List(items) => !items.is_empty(),
        Kind::Table(pairs) => !pairs.is_empty(),
        _ => true,
    }
}

/// The file beside `path` that has what it lacks, if DPS's entities and topology are kept apart.
pub(super) fn other_half(path: &Path, root: &Value) -> Option<PathBuf> {
    let file = Reader::default().table(Field::file(root), FILE)?;
    let filled = |key| file.get(key).filter(is_filled);
    let (own, other) = match (filled("Entities"), filled("Topology")) {
        (None, Some(_)) => ("topology", "entities"),
        (Some(_), None) => ("entities", "topology"),
        _ => return None,
    };
    let names = [
        path.file_name()?.to_string_lossy().replace(own, other),
        format!("{other}.json"),
    ];
    let mut paths = names.into_iter().map(|name| path.with_file_name(name));
    paths.find(|it| it != path && it.symlink_metadata().is_ok())
}

/// `roots` are one file, or two.
pub(super) fn draft(reader: &mut Reader, roots: &[Value], devices: &DeviceSpecs) -> Draft {
    let mut draft = Draft::default();
    let files = Vec::from_iter(
        roots
            .iter()
            .filter_map(|root| reader.table(Field::file(root), FILE)),
    );
    let mut entities = DpsEntities::default();
    for file in &files {
        for table in reader.tables(file.get("Entities"), ENTITY) {
            entities.add_entity(reader, &table);
        }
    }
    let mut topologies = Vec::from_iter(files.iter().filter_map(|file| file.get("Topology")));
    if topologies.len() > 1 {
        topologies.retain(is_filled);
    }
    let topology = match topologies[..] {
        [topology] => reader.table(topology, TOPOLOGY),
        [_, second, ..] => reader.expected(second, "in only one of the two files"),
        [] if files.is_empty() => None,
        [] => {
            reader.fault(
                files[0].line,
                "Topology is missing here; add it, or put it in topology.json beside this file",
            );
            None
        }
    };
    let Some(topology) = topology else {
        return draft;
    };
    for table in reader.tables(topology.get("Entities"), ENTITY) {
        entities.add_relation(reader, &table);
    }

    let mut models = HashMap::new();
    for entity in &entities.all {
        if entity.is(&PART_TYPES) {
            continue;
        }
        if entity.relation.is_none() && entity.parents.is_empty() {
            let message = format!("{} is in no relation, so it is left out", entity.name);
            reader.warn(entity.line, message);
        } else if entity.is(&[NODE_TYPE]) {
            let next = models.len() as u32;
            let entry = *models.entry(entity.properties.model).or_insert(next);
            entity.add_as_node(reader, devices, entry, &mut draft);
        } else {
            entity.add_as_domain(reader, devices, &mut draft);
        }
    }
    draft
}

#[derive(Default)]
struct DpsEntities<'a> {
    all: Vec<DpsEntity<'a>>,
    positions: HashMap<&'a str, usize>,
}

impl<'a> DpsEntities<'a> {
    fn add_entity(&mut self, reader: &mut Reader, table: &Table<'a>) {
        let properties = Properties::read(reader, table, Properties::default());
        reader.required(table, "Type");
        if let Some(children) = table.get("Children") {
            let message = "Children belongs in Topology.Entities; move it";
            reader.fault(children.value.line, message);
        }
        let Some((name, line)) = reader.required_text(table, "Name") else {
            return;
        };
        if let Some(&first) = self.positions.get(name) {
            let first = self.all[first].line % SECOND_FILE;
            let message = format!("duplicate entity {name}, first on line {first}; keep one");
            return reader.fault(line, message);
        }
        self.positions.insert(name, self.all.len());
        self.all.push(DpsEntity {
            name,
            line,
            properties,
            relation: None,
            parents: Vec::new(),
        });
    }

    fn find(&mut self, reader: &mut Reader, name: &str, line: usize) -> Option<&mut DpsEntity<'a>> {
        let position = self.positions.get(name);
        if position.is_none() {
            let fix = "correct the name, or add it to Entities, here or in entities.json beside this file";
            reader.fault(line, format!("unknown entity {name:?}; {fix}"));
        }
        self.all.get_mut(*position?)
    }

    fn add_relation(&mut self, reader: &mut Reader, table: &Table<'a>) {
        let named = reader.required_text(table, "Name");
        let parent = named.and_then(|(name, line)| {
            let entity = self.find(reader, name, line)?;
            if let Some(first) = entity.relation.replace(line % SECOND_FILE) {
                let message =
                    format!("duplicate relation {name}, first on line {first}; merge them");
                reader.fault(line, message);
            }
            entity.properties = Properties::read(reader, table, entity.properties);
            let is_load = entity.is(&[NODE_TYPE]) || entity.is(&PART_TYPES);
            Some((entity.name, is_load))
        });
        for (name, line) in reader.texts(table.get("Children")) {
            let (Some(child), Some((parent, is_load))) = (self.find(reader, name, line), parent)
            else {
                continue;
            };
            if is_load && !child.is(&PART_TYPES) {
                let message = format!("{parent} supplies no power, so {name} cannot be its child");
                reader.fault(line, message);
            } else if child.parents.iter().any(|(other, _)| *other == parent) {
                let message = format!("duplicate child {name} of {parent}; list it once");
                reader.fault(line, message);
            } else {
                child.parents.push((parent, line));
            }
        }
    }
}

impl<'a> Properties<'a> {
    fn read(reader: &mut Reader, table: &Table<'a>, inherited: Properties<'a>) -> Properties<'a> {
        let [kind, model, feed] = ["Type", "Model", "FeedTag"]
            .map(|key| reader.text(table.get(key)).filter(|text| !text.is_empty()));
        let limits = ["OperatingLimit", "Constraints"]
            .map(|key| power(reader, table.get(key)).map(|(watts, factor)| watts * factor));
        let static_w = power(reader, table.get("StaticLoad")).map(|(watts, _)| watts);
        Properties {
            kind: kind.or(inherited.kind),
            model: model.or(inherited.model),
            limit_w: lowest(limits).or(inherited.limit_w),
            static_w: static_w.or(inherited.static_w),
            feed: feed.or(inherited.feed),
        }
    }
}

fn lowest(limits: [Option<f64>; 2]) -> Option<f64> {
    limits.into_iter().flatten().reduce(f64::min)
}

/// Watts and a power factor, from `{PowerValue: {Value, Type}, PowerFactor}` or any inner part of that.
fn power(reader: &mut Reader, field: Option<Field>) -> Option<(f64, f64)> {
    let Kind::Table(pairs) = &field?.value.kind else {
        return Some((reader.power(field)?, 1.0));
    };
    let table = reader.table(field?, POWER)?;
    let factor = reader.dps_factor(table.get("PowerFactor")).unwrap_or(1.0);
    if let Some(inner) = table.get("PowerValue") {
        return power(reader, Some(inner)).map(|(watts, inner)| (watts, factor * inner));
    }
    if pairs.is_empty() {
        return None;
    }
    let value = reader.required(&table, "Value");
    let value = reader.number(value)?;
    let unit = reader.text(table.get("Type")).unwrap_or("W");
    let unit = unit.to_ascii_lowercase().replace("va", "w");
    match parse_power(&format!("{value} {}", unit.replace("watts", "w"))) {
        Ok(watts) => Some((watts, factor)),
        Err(_) => reader.expected(field?, POWER_RULE),
    }
}

impl DpsEntity<'_> {
    fn is(&self, kinds: &[&str]) -> bool {
        let kind = self.properties.kind.unwrap_or_default();
        kinds.iter().any(|other| other.eq_ignore_ascii_case(kind))
    }

    fn add_as_domain(&self, reader: &mut Reader, devices: &DeviceSpecs, draft: &mut Draft) {
        let kind = self.properties.kind.unwrap_or_default();
        let model = self.properties.model.unwrap_or_default();
        let spec = devices.of_domain(kind, model);
        if near_miss(kind, [NODE_TYPE]).is_some() {
            let message = format!("unknown Type {kind:?}; write {NODE_TYPE}");
            reader.fault(self.line, message);
        } else if !self.is(&DOMAIN_TYPES) {
            let message = format!("Type {kind:?} is read as a power domain");
            reader.warn(self.line, message);
        }
        let limit_w = lowest([self.properties.limit_w, spec.max_w]);
        if !model.is_empty() && limit_w.is_none() {
            let fix = "give it an OperatingLimit, or a spec in devices.yaml";
            reader.warn(self.line, format!("model {model} has no rating; {fix}"));
        }
        let lines = SourceLines::new(self.line, &self.parents);
        let domain = DomainDescription {
            name: self.name.to_owned(),
            limit_w,
            efficiency: spec.efficiency.unwrap_or(1.0),
            parents: lines.parents(),
            base_w: self.properties.static_w.unwrap_or(0.0),
            redundant: false,
            feed: self.properties.feed.map(str::to_owned),
        };
        draft.add_domain(domain, lines);
    }

    fn add_as_node(
        &self,
        reader: &mut Reader,
        devices: &DeviceSpecs,
        entry: u32,
        draft: &mut Draft,
    ) {
        if let Err(why) = check_length(self.name, LONGEST_PLAIN_NAME) {
            reader.fault(self.line, why);
        }
        let model = self.properties.model.unwrap_or_default();
        let spec = devices.get(NODE_TYPE, model);
        let max_w = spec.and_then(|spec| spec.max_w);
        let gpus = spec.and_then(|spec| devices.gpus_of(spec));
        // Only GPUs are capped here, so everything else counts at its maximum.
        let others_w = max_w.zip(gpus).map(|(max_w, gpus)| max_w - gpus.max_w);
        if others_w.is_none() && self.properties.static_w.is_none() {
            let message = format!(
                "nodes of model {model:?} have no base load, so only their GPUs are counted; add \
                 specs for the model and its GPUs to devices.yaml, or a StaticLoad"
            );
            reader.warn(self.line, message);
        }
        if self.parents.is_empty() {
            let fix = "add it to a domain's Children";
            let message = format!("{} is beneath no domain; {fix}", self.name);
            reader.warn(self.line, message);
        }
        let mut lines = SourceLines::new(self.line, &self.parents);
        if self.properties.limit_w.is_some() {
            let own_limit = DomainDescription {
                name: self.name.to_owned(),
                limit_w: self.properties.limit_w,
                parents: lines.parents(),
                ..DomainDescription::default()
            };
            draft.add_domain(own_limit, lines);
            lines = SourceLines::new(self.line, &[(self.name, self.line)]);
        }
        let static_w = self.properties.static_w.unwrap_or(0.0);
        let node = NodeDescription {
            name: self.name.to_owned(),
            parents: lines.parents(),
            base_w: static_w + others_w.unwrap_or(0.0).max(0.0),
            max_w: max_w.map(|max_w| max_w + static_w),
            entry,
        };
        draft.add_node(node, lines, gpus);
    }
}
