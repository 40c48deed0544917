//! The cluster-wide lines GresTypes and SelectType.

use std::collections::{BTreeMap, BTreeSet};

use slurm::conf::syntax::Pair;
use slurm::gres::{GresItem, is_shared, parse_gres};

use super::cluster::ClusterConfig;
use super::gres_values::is_name;
use super::lint::{Lint, Lints};
use super::{ConfNodeId, nearest};
use crate::edit::TextEdit;

/// One item of a node line's `Gres=`.
pub struct GresUse<'a> {
    gres: Pair<'a>,
    pub item: GresItem<'a>,
    nodes: &'a [ConfNodeId],
}

pub fn uses<'a>(cluster: &'a ClusterConfig<'a>) -> Vec<GresUse<'a>> {
    let mut uses = Vec::new();
    for line in &cluster.node_lines {
        let Some(gres) = line.get("Gres") else {
            continue;
        };
        let nodes = cluster.readers(line.names.statement);
        let mut items = parse_gres(gres.value);
        items.retain(|item| is_name(item.name));
        uses.extend(items.into_iter().map(|item| GresUse { gres, item, nodes }));
    }
    uses
}

pub fn nodes_of(uses: &[GresUse]) -> Vec<ConfNodeId> {
    uses.iter().flat_map(|used| used.nodes).copied().collect()
}

pub fn check<'a>(cluster: &'a ClusterConfig<'a>, lints: &mut Lints<'a>) {
    if cluster.can_judge("GresTypes") {
        check_gres_types(cluster, lints);
        check_sharing(cluster, lints);
    }
}

pub fn listed<'a>(cluster: &ClusterConfig<'a>, key: &str) -> Vec<&'a str> {
    let names = cluster.value(key).split(',');
    names.filter(|name| !name.is_empty()).collect()
}

/// Sets a cluster-wide key, on a new line above the nodes if it is not there yet.
pub fn set(cluster: &ClusterConfig, key: &str, value: &str) -> Option<TextEdit> {
    if let Some(setting) = cluster.setting(key) {
        return Some(TextEdit::set_value(setting, value));
    }
    let line = format!("{key}={value}");
    let root = cluster.input.slurm_conf.root.as_ref()?;
    let mut statements = cluster.input.slurm_conf.statements.iter();
    let last_setting = statements.rfind(|statement| {
        statement.file.path == root.path
            && statement.pairs().count() == 1
            && statement.get("NodeName").is_none()
    });
    Some(match last_setting {
        Some(statement) => TextEdit::insert_before(statement, &line),
        None => TextEdit::append(root, &line),
    })
}

fn check_gres_types<'a>(cluster: &'a ClusterConfig<'a>, lints: &mut Lints<'a>) {
    let setting = cluster.setting("GresTypes");
    let types = listed(cluster, "GresTypes");
    let mut used_names = BTreeSet::new();
    let mut missing: BTreeMap<&str, Vec<GresUse>> = BTreeMap::new();
    for used in uses(cluster) {
        let name = used.item.name;
        used_names.insert(name);
        if types.contains(&name) {
            continue;
        }
        // If the node has `gpu` and GresTypes has `GPU`, the mistake is in GresTypes.
        let is_built_in = (name == "gpu" || is_shared(name)) && name == name.to_lowercase();
        if !is_built_in && let Some(meant) = nearest(name, types.iter().copied()) {
            lints.add(used.nodes, misspelt_resource(&used, meant).related(setting));
        } else {
            missing.entry(name).or_default().push(used);
        }
    }
    let mut corrected = types.clone();
    corrected
        .retain(|it| used_names.contains(it) || nearest(it, missing.keys().copied()).is_none());
    corrected.extend(missing.keys());
    for uses in missing.values() {
        let lint = unlisted_resource(cluster, &uses[0], &corrected.join(","));
        lints.add(&nodes_of(uses), lint);
    }
    let mut in_use = types.iter().filter(|it| used_names.contains(*it));
    if let Some(name) = in_use.find(|it| it.eq_ignore_ascii_case("gpu") && **it != "gpu") {
        let cause = format!(
            "The resource is spelt {name}, so Slurm does not load its GPU plugin and --gpus finds \
             none."
        );
        let lint = Lint::error("gres-types", cause).at(setting);
        lints.add_for_all(lint.fix("Write gpu in GresTypes, Gres= and Name=."));
    }
    for name in cluster.gres_lines.iter().filter_map(|line| line.name) {
        let mut known = types.iter().chain(&used_names);
        if !known.any(|known| known.eq_ignore_ascii_case(name.value)) {
            let lint = unlisted_record(cluster, name, &types);
            lints.add_for(cluster.readers(name.statement), lint);
        }
    }
}

fn misspelt_resource<'a>(used: &GresUse<'a>, meant: &str) -> Lint<'a> {
    let name = used.item.name;
    let start = used.item.span.start;
    let cause = format!(
        "Gres= names the resource {name}, but GresTypes has {meant}. Names are compared exactly, \
         letter case included, so Slurm drops it."
    );
    let edit = TextEdit::within_value(used.gres, start..start + name.len(), meant);
    Lint::error("gres-types", cause)
        .at(used.gres)
        .slurm_says(format!("Invalid GRES configured on node: {name}"))
        .fix(format!("Write {meant} in place of {name}."))
        .edit(edit)
}

fn unlisted_resource<'a>(cluster: &ClusterConfig<'a>, used: &GresUse<'a>, meant: &str) -> Lint<'a> {
    let name = used.item.name;
    let setting = cluster.setting("GresTypes");
    let lines = cluster.settings.iter().filter(|pair| pair.is("GresTypes"));
    let cause = match setting.map(|setting| setting.value) {
        None => format!(
            "Nodes have Gres={name}, but slurm.conf has no GresTypes line, so Slurm drops their \
             Gres= without a message."
        ),
        Some(types) if lines.count() > 1 => format!(
            "Nodes have Gres={name}, but only the last GresTypes line counts, and \
             GresTypes={types} lacks it."
        ),
        Some(types) => format!(
            "Nodes have Gres={name}, but GresTypes={types} lacks it (letter case counts), so Slurm \
             drops the resource."
        ),
    };
    let fix = format!("Write GresTypes={meant} and restart slurmctld and slurmd.");
    Lint::error("gres-types", cause)
        .at(setting.unwrap_or(used.gres))
        .related(setting.and(Some(used.gres)))
        .slurm_says("Invalid generic resource (gres) specification")
        .fix(fix)
        .edit(set(cluster, "GresTypes", meant))
}

fn unlisted_record<'a>(cluster: &ClusterConfig<'a>, written: Pair<'a>, types: &[&str]) -> Lint<'a> {
    let name = written.value;
    let value = [types, &[name]].concat().join(",");
    let cause = format!(
        "gres.conf describes {name}, which GresTypes does not list, so slurmd ignores the line."
    );
    let fix =
        format!("Write GresTypes={value} and give the nodes a Gres= for it, or remove the line.");
    let lint = Lint::warning("gres-types", cause)
        .at(written)
        .slurm_says(format!("Ignoring gres.conf record, invalid name: {name}"))
        .fix(fix);
    if !name.eq_ignore_ascii_case("gpu") {
        return lint;
    }
    lint.edit(set(cluster, "GresTypes", &value.to_lowercase()))
}

fn check_sharing<'a>(cluster: &'a ClusterConfig<'a>, lints: &mut Lints<'a>) {
    let setting = cluster.setting("GresTypes");
    let types = listed(cluster, "GresTypes");
    let Some(shared) = types.iter().find(|name| is_shared(name)) else {
        return;
    };
    if !types.contains(&"gpu") {
        let value = format!("{},gpu", types.join(","));
        let cause = format!("GresTypes has {shared} without gpu, which stops the daemons.");
        let lint = Lint::error("sharing", cause)
            .at(setting)
            .slurm_says("fatal: GresTypes: gres/'shared' requires that gres/gpu also be configured")
            .fix(format!("Write GresTypes={value}."));
        lints.add_for_all(lint.edit(set(cluster, "GresTypes", &value)));
    }
    if types.contains(&"shard") && !cluster.version.at_least(22, 5) {
        let cause = format!("Shards need Slurm 22.05, and this is {}.", cluster.version);
        let fix = "Upgrade Slurm, or remove shard from GresTypes and Gres=.";
        lints.add_for_all(Lint::error("sharing", cause).at(setting).fix(fix));
    }
    let select = cluster.setting("SelectType");
    let default = if cluster.version.at_least(23, 11) {
        "select/cons_tres"
    } else {
        "select/linear"
    };
    let plugin = select.map_or(default, |select| select.value);
    if cluster.can_judge("SelectType") && !plugin.contains("cons_tres") && !plugin.contains("cray")
    {
        let cause = format!(
            "GresTypes has {shared}, which needs select/cons_tres, but the cluster uses {plugin}, \
             so slurmctld stops."
        );
        let lint = Lint::error("sharing", cause)
            .at(select.or(setting))
            .related(select.and(setting))
            .slurm_says("fatal: Use of shared gres requires the use of select/cons_tres")
            .fix("Write SelectType=select/cons_tres.");
        lints.add_for_all(lint.edit(set(cluster, "SelectType", "select/cons_tres")));
    }
}
