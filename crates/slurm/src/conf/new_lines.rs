//! The lines of slurm.conf and gres.conf for nodes whose GPUs have changed.
//!
//! They take the place of whole lines of the site's files. So a node that shares a line with a
//! changed one gets its own part of that line back, and nothing else in the files needs an edit.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::rc::Rc;

use libpower::gpu::DetectedGpu;
use libpower::gres::autodetect::short_type;
use libpower::hostlist::{compress, expand, fold, natural_cmp};
use libpower::protocol::mig::ConfLines;
use libpower::units::MinorNumber;

use super::document::Document;
use super::settings::{AutoDetect, GresLine, NodeLine, NodeLines, node_lines};
use super::syntax::{Pair, Statement};
use crate::detected::{Detector, minor_of};
use crate::gres::{Wanted, parse_gres, write_gres};

const ADDRESS_KEYS: [&str; 3] = ["NodeAddr", "NodeHostname", "BcastAddr"];

/// The site's lines about GPUs, with their hostlists expanded.
struct SiteLines<'a> {
    node_lines: Vec<(NodeLine<'a>, Vec<String>)>,
    /// A line without `NodeName` has every node.
    gres_lines: Vec<(Rc<GresLine<'a>>, Vec<String>)>,
    global_autodetect: Vec<Rc<GresLine<'a>>>,
}

impl<'a> SiteLines<'a> {
    fn read(slurm_conf: &'a Document, gres_conf: &'a Document, changed: &[&str]) -> SiteLines<'a> {
        let node_lines = node_lines(slurm_conf).map(|line| (line.clone(), line.names.hosts()));
        let node_lines: Vec<_> = node_lines.collect();
        let defined = node_lines.iter().flat_map(|(_, names)| names);
        let mut everyone: HashSet<&str> = defined.map(String::as_str).collect();
        everyone.extend(changed);
        let lines = gres_conf.statements.iter().map(GresLine::read).map(Rc::new);
        let (global_autodetect, lines): (Vec<_>, Vec<_>) =
            lines.partition(|line| line.nodes.is_none() && line.name.is_none());
        let about_gpus = lines.into_iter().filter(|line| {
            let shares_files =
                (line.is_for("shard") || line.is_for("mps")) && line.any_file().is_some();
            line.is_for("gpu") || shares_files || line.autodetect.is_some()
        });
        let gres_lines = about_gpus.map(|line| {
            let names = match line.nodes {
                Some(names) => names.hosts(),
                None => everyone.iter().map(|name| (*name).to_owned()).collect(),
            };
            (line, names)
        });
        SiteLines {
            gres_lines: gres_lines.collect(),
            node_lines,
            global_autodetect,
        }
    }

    /// Keeps the lines that name a changed node, or a node that shares a line with one.
    fn keep_touched(&mut self, changed: &[&str]) {
        let mut touched: HashSet<&str> = changed.iter().copied().collect();
        let of_gres = self.gres_lines.iter().map(|(_, names)| names);
        let of_nodes = self.node_lines.iter().map(|(_, names)| names);
        let lists: Vec<_> = of_nodes.chain(of_gres).collect();
        let mut is_kept = vec![false; lists.len()];
        let mut has_grown = true;
        while has_grown {
            has_grown = false;
            for (is_kept, names) in is_kept.iter_mut().zip(&lists) {
                if !*is_kept && names.iter().any(|name| touched.contains(name.as_str())) {
                    *is_kept = true;
                    has_grown = true;
                    touched.extend(names.iter().map(String::as_str));
                }
            }
        }
        let mut is_kept = is_kept.into_iter();
        self.node_lines.retain(|_| is_kept.next() == Some(true));
        self.gres_lines.retain(|_| is_kept.next() == Some(true));
    }
}

/// One node's GPUs in Slurm's terms.
#[derive(Default)]
struct Declared {
    counts: Vec<Wanted>,
    /// Its lines of gres.conf, after `NodeName=`.
    lines: Vec<String>,
}

/// `old` holds the node's lines of gres.conf so far. Their `Cores` and `Flags` carry over.
fn declare(gpus: &[DetectedGpu], old: &NodeLines) -> Declared {
    let records = old.records("gpu");
    let has_files = records.iter().any(|line| line.any_file().is_some());
    let mut declared = Declared::default();
    let detects = matches!(old.autodetect_mode(), AutoDetect::Nvml | AutoDetect::Full);
    if let Some((mode, pair)) = old.autodetect()
        && (pair.statement.get("NodeName").is_some() || !has_files || !detects)
    {
        // AutoDetect=nvidia sees no partitions.
        let mode = if detects { mode } else { AutoDetect::Off };
        declared.lines.push(format!("AutoDetect={}", mode.name()));
    }
    // Each entry is a line's keys around its files, and the files of whole GPUs that share it.
    let mut entries: Vec<(String, String, Vec<String>)> = Vec::new();
    for gpu in gpus {
        let minor = gpu.minor.unwrap_or(MinorNumber(gpu.index.0));
        let record = records.iter().find(|line| names_gpu(line, minor));
        if has_files && record.is_none() && gpu.slices.is_empty() {
            continue; // The site keeps this one from Slurm.
        }
        let mut kept = String::new();
        for pair in record
            .iter()
            .flat_map(|it| it.cores.iter().chain(&it.flags))
        {
            kept += &format!(" {}", written(pair.key, pair.value));
        }
        for device in Detector::Nvml.list(std::slice::from_ref(gpu)) {
            let kind = device.kind.as_deref().map(short_type);
            let start = format!("Name=gpu Type={}", kind.as_deref().unwrap_or_default());
            let file = device.file.unwrap_or_default();
            match declared.counts.iter_mut().find(|each| each.kind == kind) {
                Some(each) => each.count += 1,
                None => declared.counts.push(Wanted { kind, count: 1 }),
            }
            if !gpu.slices.is_empty() {
                let start = format!("{start} MultipleFiles={file}");
                entries.push((start, kept.clone(), Vec::new()));
            } else if let Some((other, end, files)) = entries.last_mut()
                && *other == start
                && *end == kept
            {
                files.push(file);
            } else {
                entries.push((start, kept.clone(), vec![file]));
            }
        }
    }
    if has_files || !detects {
        for (start, end, files) in entries {
            declared.lines.push(match &files[..] {
                [] => start + &end,
                files => format!("{start} File={}{end}", compress(files)),
            });
        }
    }
    declared
}

fn names_gpu(line: &GresLine, minor: MinorNumber) -> bool {
    let mut paths = line.device_files().iter().flat_map(|it| it.split(','));
    paths.any(|path| minor_of(path) == Some(minor))
}

fn written(key: &str, value: &str) -> String {
    if value.is_empty() || value.contains(char::is_whitespace) {
        format!("{key}=\"{value}\"")
    } else {
        format!("{key}={value}")
    }
}

/// The node's `Gres=` with these GPUs, and whatever else it had.
fn new_gres(old: &str, gpus: &[Wanted]) -> String {
    let mut items = vec![write_gres("gpu", gpus)];
    let others = parse_gres(old).into_iter().filter(|it| it.name != "gpu");
    items.extend(others.map(|item| old[item.span].to_owned()));
    items.retain(|item| !item.is_empty());
    items.join(",")
}

/// The values of a key that may have one for each node.
fn per_node_values(pair: Pair) -> Option<Vec<String>> {
    if pair.is("Port") {
        expand(&format!("[{}]", pair.value.trim_matches(['[', ']']))).ok()
    } else if ADDRESS_KEYS.iter().any(|key| pair.is(key)) {
        expand(pair.value).ok()
    } else {
        None
    }
}

fn hostlist_of(items: &[String], places: &[usize]) -> String {
    compress(places.iter().map(|at| &items[*at]))
}

/// A node line for the nodes at `places` in its hostlist, with a new `Gres=` if there is one.
fn node_line(line: &NodeLine, names: &[String], places: &[usize], gres: Option<&str>) -> String {
    let mut words = vec![format!("NodeName={}", hostlist_of(names, places))];
    for pair in line.names.statement.pairs().skip(1) {
        if let Some(values) = per_node_values(pair)
            && values.len() == names.len()
            && places.len() < names.len()
        {
            words.push(written(pair.key, &hostlist_of(&values, places)));
        } else if gres.is_none() || !pair.is("Gres") {
            words.push(written(pair.key, pair.value));
        }
    }
    words.extend(gres.map(|gres| written("Gres", gres)));
    words.join(" ")
}

/// Gathers the values of equal keys, in the order in which the keys first come.
fn grouped<K: Clone + Eq + Hash, V>(pairs: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut places = HashMap::new();
    let mut groups = Vec::new();
    for (key, value) in pairs {
        let place = *places.entry(key.clone()).or_insert_with(|| {
            groups.push((key, Vec::new()));
            groups.len() - 1
        });
        groups[place].1.push(value);
    }
    groups
}

/// The lines for these nodes' GPUs, written the way that the site's files declare them.
pub fn conf_lines(
    slurm_conf: &Document,
    gres_conf: &Document,
    nodes: &[(String, Vec<DetectedGpu>)],
) -> ConfLines {
    let changed: Vec<&str> = nodes.iter().map(|(name, _)| name.as_str()).collect();
    let mut site = SiteLines::read(slurm_conf, gres_conf, &changed);
    site.keep_touched(&changed);
    let mut old: HashMap<&str, Vec<Rc<GresLine>>> = HashMap::new();
    for (line, names) in &site.gres_lines {
        for name in names {
            old.entry(name).or_default().push(Rc::clone(line));
        }
    }
    let declared = nodes.iter().map(|(name, gpus)| {
        let own = old.get(name.as_str()).into_iter().flatten();
        let lines = NodeLines::new(site.global_autodetect.iter().chain(own).cloned().collect());
        (name.as_str(), declare(gpus, &lines))
    });
    let declared: BTreeMap<&str, Declared> = declared.collect();

    let mut lines = ConfLines::default();
    add_node_lines(&mut lines, &site, &changed, &declared);
    lines.gres_conf = gres_conf_lines(&old, declared);
    let of_nodes = site.node_lines.iter().map(|(line, _)| line.names.statement);
    let of_gres = site.gres_lines.iter().map(|(line, _)| line.statement);
    for Statement { file, line, .. } in of_nodes.chain(of_gres) {
        let place = format!("{}:{line}", file.path.display());
        lines.replaces.push(place);
    }
    lines
}

/// Adds the lines of slurm.conf, and a note for the nodes that it does not define.
fn add_node_lines(
    lines: &mut ConfLines,
    site: &SiteLines,
    changed: &[&str],
    declared: &BTreeMap<&str, Declared>,
) {
    let mut undefined: HashSet<&str> = changed.iter().copied().collect();
    for (line, names) in &site.node_lines {
        let old_gres = line.get("Gres").map_or("", |pair| pair.value);
        let values = names
            .iter()
            .map(|name| Some(new_gres(old_gres, &declared.get(name.as_str())?.counts)));
        for (gres, places) in grouped(values.zip(0..)) {
            let line = node_line(line, names, &places, gres.as_deref());
            lines.slurm_conf.push(line);
        }
        for name in names {
            undefined.remove(name.as_str());
        }
    }
    let dynamic = changed.iter().filter(|name| undefined.contains(*name));
    for (gres, names) in grouped(dynamic.map(|name| (new_gres("", &declared[name].counts), name))) {
        let names = fold(names);
        let line = format!("NodeName={names} Gres={gres}");
        lines.slurm_conf.push(line);
        lines.notes.push(format!(
            "slurm.conf has no line for {names}; put this Gres= where they are defined, such as \
             in slurmd's --conf"
        ));
    }
}

/// A node that has not changed gets its old lines back. Nodes with the same lines share them.
fn gres_conf_lines(
    old: &HashMap<&str, Vec<Rc<GresLine>>>,
    declared: BTreeMap<&str, Declared>,
) -> Vec<String> {
    let mut by_node: Vec<(Vec<String>, &str)> = Vec::new();
    for (name, lines) in old.iter().filter(|(name, _)| !declared.contains_key(*name)) {
        let lines = lines.iter().map(|line| without_node_name(line));
        by_node.push((lines.collect(), name));
    }
    by_node.extend(declared.into_iter().map(|(name, own)| (own.lines, name)));
    by_node.sort_by(|a, b| natural_cmp(a.1, b.1));
    let mut lines = Vec::new();
    for (rests, names) in grouped(by_node.into_iter()) {
        let names = compress(names);
        lines.extend(rests.iter().map(|rest| format!("NodeName={names} {rest}")));
    }
    lines
}

fn without_node_name(line: &GresLine) -> String {
    let pairs = line.statement.pairs().filter(|pair| !pair.is("NodeName"));
    Vec::from_iter(pairs.map(|pair| written(pair.key, pair.value))).join(" ")
}
