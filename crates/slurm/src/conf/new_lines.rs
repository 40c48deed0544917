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
use crate::device_order::detected::{Detector, minor_of};
use crate::gres::{Wanted, parse_gres, write_gres};

/// Keys of a node line that may have one value for each node.
const LISTS: [&str; 4] = ["NodeAddr", "NodeHostname", "BcastAddr", "Port"];

/// The site's lines about GPUs, with their hostlists expanded.
struct Site<'a> {
    node_lines: Vec<(NodeLine<'a>, Vec<String>)>,
    /// A line without `NodeName` has every node.
    gres_lines: Vec<(Rc<GresLine<'a>>, Vec<String>)>,
    global_autodetect: Vec<Rc<GresLine<'a>>>,
}

impl<'a> Site<'a> {
    fn read(slurm_conf: &'a Document, gres_conf: &'a Document, changed: &[&str]) -> Site<'a> {
        let names = |pair: Pair| expand(pair.value).unwrap_or_default();
        let node_lines = node_lines(slurm_conf).map(|line| (line.clone(), names(line.names)));
        let node_lines: Vec<_> = node_lines.collect();
        let defined = node_lines
            .iter()
            .flat_map(|(_, names)| names.iter().map(String::as_str));
        let everyone: HashSet<&str> = defined.chain(changed.iter().copied()).collect();
        let everyone = || everyone.iter().map(|name| (*name).to_owned()).collect();
        let lines = gres_conf.statements.iter().map(GresLine::read).map(Rc::new);
        let (global_autodetect, lines): (Vec<_>, Vec<_>) =
            lines.partition(|line| line.nodes.is_none() && line.name.is_none());
        let about_gpus = lines.into_iter().filter(|line| {
            let shares_files =
                (line.is_for("shard") || line.is_for("mps")) && line.any_file().is_some();
            line.is_for("gpu") || shares_files || line.autodetect.is_some()
        });
        Site {
            gres_lines: about_gpus
                .map(|line| (Rc::clone(&line), line.nodes.map_or_else(everyone, names)))
                .collect(),
            node_lines,
            global_autodetect,
        }
    }

    /// Keeps the lines that name a changed node, or a node that shares a line with one.
    fn keep_touched(&mut self, changed: &[&str]) {
        let mut touched: HashSet<&str> = changed.iter().copied().collect();
        let of_gres = self.gres_lines.iter().map(|(_, names)| names);
        let lists: Vec<_> = self
            .node_lines
            .iter()
            .map(|(_, names)| names)
            .chain(of_gres)
            .collect();
        let mut is_kept = vec![false; lists.len()];
        while is_kept
            .iter_mut()
            .zip(&lists)
            .fold(false, |grew, (is_kept, names)| {
                let joins = !*is_kept && names.iter().any(|name| touched.contains(name.as_str()));
                if joins {
                    *is_kept = true;
                    touched.extend(names.iter().map(String::as_str));
                }
                grew || joins
            })
        {}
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
    if old
        .autodetect()
        .is_some_and(|(_, pair)| pair.statement.get("NodeName").is_some() || !has_files || !detects)
    {
        // AutoDetect=nvidia sees no partitions.
        let mode = if detects {
            old.autodetect_mode()
        } else {
            AutoDetect::Off
        };
        declared.lines.push(format!("AutoDetect={}", mode.name()));
    }
    // Each entry is a line's keys around its files, and the files of whole GPUs that share it.
    let mut entries: Vec<(String, String, Vec<String>)> = Vec::new();
    for gpu in gpus {
        let minor = gpu.minor.unwrap_or(MinorNumber(gpu.index.0));
        let names_gpu = |line: &&&GresLine| {
            let mut paths = line
                .device_files()
                .iter()
                .flat_map(|files| files.split(','));
            paths.any(|path| minor_of(path) == Some(minor))
        };
        let record = records.iter().find(names_gpu);
        if has_files && record.is_none() && gpu.slices.is_empty() {
            continue; // The site keeps this one from Slurm.
        }
        let kept = record
            .iter()
            .flat_map(|line| [line.cores, line.flags])
            .flatten();
        let kept: String = kept
            .map(|pair| format!(" {}", written(pair.key, pair.value)))
            .collect();
        for device in Detector::Nvml.list(std::slice::from_ref(gpu)) {
            let kind = device.kind.as_deref().map(short_type);
            let (start, file) = (
                format!("Name=gpu Type={}", kind.as_deref().unwrap_or_default()),
                device.file.unwrap_or_default(),
            );
            match declared.counts.iter_mut().find(|each| each.kind == kind) {
                Some(each) => each.count += 1,
                None => declared.counts.push(Wanted { kind, count: 1 }),
            }
            match entries.last_mut() {
                _ if !gpu.slices.is_empty() => entries.push((
                    format!("{start} MultipleFiles={file}"),
                    kept.clone(),
                    Vec::new(),
                )),
                Some((other, end, files)) if (&*other, &*end) == (&start, &kept) => {
                    files.push(file)
                }
                _ => entries.push((start, kept.clone(), vec![file])),
            }
        }
    }
    if has_files || !detects {
        declared.lines.extend(
            entries
                .into_iter()
                .map(|(start, end, files)| match &files[..] {
                    [] => start + &end,
                    files => format!("{start} File={}{end}", compress(files)),
                }),
        );
    }
    declared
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
    let others = parse_gres(old)
        .into_iter()
        .filter(|item| item.name != "gpu");
    let items = std::iter::once(write_gres("gpu", gpus))
        .chain(others.map(|item| old[item.span].to_owned()));
    Vec::from_iter(items.filter(|item| !item.is_empty())).join(",")
}

/// A node line for the nodes at `places` in its hostlist, with a new `Gres=` if there is one.
fn node_line(line: &NodeLine, names: &[String], places: &[usize], gres: Option<&str>) -> String {
    let chosen = |items: &[String]| compress(places.iter().map(|at| &items[*at]));
    let mut words = vec![format!("NodeName={}", chosen(names))];
    for pair in line.names.statement.pairs().skip(1) {
        let each = LISTS
            .iter()
            .any(|key| pair.is(key))
            .then(|| match pair.is("Port") {
                true => expand(&format!("[{}]", pair.value.trim_matches(['[', ']']))),
                false => expand(pair.value),
            });
        match each
            .and_then(Result::ok)
            .filter(|each| each.len() == names.len() && places.len() < names.len())
        {
            Some(each) => words.push(written(pair.key, &chosen(&each))),
            None if gres.is_some() && pair.is("Gres") => {}
            None => words.push(written(pair.key, pair.value)),
        }
    }
    words.extend(gres.map(|gres| written("Gres", gres)));
    words.join(" ")
}

/// Gathers the values of equal keys, in the order in which the keys first come.
fn grouped<K: Clone + Eq + Hash, V>(pairs: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut places, mut groups) = (HashMap::new(), Vec::new());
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
    let mut site = Site::read(slurm_conf, gres_conf, &changed);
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
    let mut undefined: HashSet<&str> = changed.iter().copied().collect();
    for (line, names) in &site.node_lines {
        let old_gres = line.get("Gres").map_or("", |pair| pair.value);
        let gres_of =
            |name: &String| Some(new_gres(old_gres, &declared.get(name.as_str())?.counts));
        for (gres, places) in grouped(names.iter().map(gres_of).zip(0..)) {
            lines
                .slurm_conf
                .push(node_line(line, names, &places, gres.as_deref()));
        }
        for name in names {
            undefined.remove(name.as_str());
        }
    }
    let dynamic = changed.iter().filter(|name| undefined.contains(*name));
    for (gres, names) in grouped(dynamic.map(|name| (new_gres("", &declared[name].counts), name))) {
        lines
            .slurm_conf
            .push(format!("NodeName={} Gres={gres}", fold(&names)));
        lines.notes.push(format!(
            "slurm.conf has no line for {}; put this Gres= where they are defined, such as in \
             slurmd's --conf",
            fold(names)
        ));
    }

    let as_before = |line: &Rc<GresLine>| {
        let pairs = line.statement.pairs().filter(|pair| !pair.is("NodeName"));
        Vec::from_iter(pairs.map(|pair| written(pair.key, pair.value))).join(" ")
    };
    let others = old.iter().filter(|(name, _)| !declared.contains_key(*name));
    let others = others.map(|(name, lines)| (lines.iter().map(as_before).collect(), *name));
    let mut by_node: Vec<(Vec<String>, &str)> = others.collect();
    by_node.extend(
        declared
            .into_iter()
            .map(|(name, declared)| (declared.lines, name)),
    );
    by_node.sort_by(|a, b| natural_cmp(a.1, b.1));
    for (rests, names) in grouped(by_node.into_iter()) {
        let names = compress(names);
        lines
            .gres_conf
            .extend(rests.iter().map(|rest| format!("NodeName={names} {rest}")));
    }

    let place =
        |statement: &Statement| format!("{}:{}", statement.file.path.display(), statement.line);
    let of_nodes = site.node_lines.iter().map(|(line, _)| line.names.statement);
    let of_gres = site.gres_lines.iter().map(|(line, _)| line.statement);
    lines.replaces = of_nodes.chain(of_gres).map(place).collect();
    lines
}
