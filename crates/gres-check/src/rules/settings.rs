//! The cluster-wide lines: GresTypes, SelectType and the tracked resources.

use std::collections::{BTreeMap, BTreeSet};

use slurm::conf::syntax::Pair;
use slurm::gres::{GresItem, is_shared, parse_gres};

use super::cluster::{Cluster, NodeId};
use super::finding::{Fault, Faults};
use super::nearest;
use crate::patch::Edit;

const TRES_WITHOUT_NAME: [&str; 7] = ["cpu", "mem", "energy", "node", "billing", "vmem", "pages"];
const TRES_FAMILIES: [&str; 5] = ["bb/", "gres/", "license/", "fs/", "ic/"];

/// One item of a node line's `Gres=`.
struct Use<'a, 'c> {
    gres: Pair<'a>,
    item: GresItem<'a>,
    nodes: &'c [NodeId],
}

pub fn check<'a>(cluster: &Cluster<'a>, faults: &mut Faults<'a>) {
    let mut uses = Vec::new();
    for line in &cluster.node_lines {
        let Some(gres) = line.get("Gres") else {
            continue;
        };
        let nodes = cluster.readers(line.names.statement);
        let items = parse_gres(gres.value)
            .into_iter()
            .filter(|item| super::gres_values::is_name(item.name));
        uses.extend(items.map(|item| Use { gres, item, nodes }));
    }
    if cluster.can_judge("GresTypes") {
        check_gres_types(cluster, &uses, faults);
        check_sharing(cluster, faults);
    }
    if cluster.can_judge("AccountingStorageTRES") && cluster.can_judge("AccountingStorageType") {
        check_tres(cluster, &uses, faults);
        check_weights(cluster, faults);
    }
}

fn listed<'a>(setting: Option<Pair<'a>>) -> Vec<&'a str> {
    let names = setting
        .into_iter()
        .flat_map(|setting| setting.value.split(','));
    names.filter(|name| !name.is_empty()).collect()
}

/// Sets a cluster-wide key, on a new line above the nodes if it is not there yet.
fn set(cluster: &Cluster, key: &str, value: &str) -> Option<Edit> {
    if let Some(setting) = cluster.setting(key) {
        return Some(Edit::set_value(setting, value));
    }
    let line = format!("{key}={value}");
    let root = cluster.input.slurm_conf.root.as_ref()?;
    let mut statements = cluster.input.slurm_conf.statements.iter();
    let last_setting = statements.rfind(|statement| {
        statement.file.path == root.path
            && statement.pairs().count() == 1
            && statement.get("NodeName").is_none()
    });
    Some(last_setting.map_or_else(
        || Edit::append(root, &line),
        |statement| Edit::insert_before(statement, &line),
    ))
}

fn check_gres_types<'a>(cluster: &Cluster<'a>, uses: &[Use<'a, '_>], faults: &mut Faults<'a>) {
    let setting = cluster.setting("GresTypes");
    let types = listed(setting);
    let used: BTreeSet<&str> = uses.iter().map(|used| used.item.name).collect();
    let mut missing: BTreeMap<&str, Vec<&Use>> = BTreeMap::new();
    for used in uses.iter().filter(|used| !types.contains(&used.item.name)) {
        let name = used.item.name;
        // `GPU` in GresTypes is the slip, not `gpu` on the node: only `gpu` has a plugin.
        let slip = nearest(name, types.iter().copied())
            .filter(|_| name != "gpu" && !is_shared(name) || name != name.to_lowercase());
        let Some(meant) = slip else {
            missing.entry(name).or_default().push(used);
            continue;
        };
        let start = used.item.span.start;
        let fault = Fault::error(
            "gres-types",
            format!(
                "Gres= names the resource {name}, but GresTypes has {meant}. Names are compared \
                 exactly, letter case included, so Slurm drops it."
            ),
        )
        .at(used.gres)
        .related(setting)
        .slurm_says(format!("Invalid GRES configured on node: {name}"))
        .fix(format!("Write {meant} in place of {name}."))
        .edit(Edit::within_value(
            used.gres,
            start..start + name.len(),
            meant,
        ));
        faults.add(used.nodes, fault);
    }
    let is_slip =
        |name: &&str| !used.contains(name) && nearest(name, missing.keys().copied()).is_some();
    let earlier = cluster
        .settings
        .iter()
        .filter(|pair| pair.is("GresTypes"))
        .count()
        > 1;
    let value: Vec<&str> = types
        .iter()
        .copied()
        .filter(|name| !is_slip(name))
        .chain(missing.keys().copied())
        .collect();
    let value = value.join(",");
    for (name, uses) in &missing {
        let cause = match setting {
            None => format!(
                "Nodes have Gres={name}, but slurm.conf has no GresTypes line, so Slurm drops \
                 their Gres= without a message."
            ),
            Some(setting) if earlier => format!(
                "Nodes have Gres={name}, but only the last GresTypes line counts, and \
                 GresTypes={} lacks it.",
                setting.value
            ),
            Some(setting) => format!(
                "Nodes have Gres={name}, but GresTypes={} lacks it (letter case counts), so Slurm \
                 drops the resource.",
                setting.value
            ),
        };
        let fault = Fault::error("gres-types", cause)
            .at(setting.unwrap_or(uses[0].gres))
            .related(setting.map(|_| uses[0].gres))
            .slurm_says("Invalid generic resource (gres) specification")
            .fix(format!(
                "Write GresTypes={value} and restart slurmctld and slurmd."
            ))
            .edit(set(cluster, "GresTypes", &value));
        faults.add(
            &uses
                .iter()
                .flat_map(|used| used.nodes)
                .copied()
                .collect::<Vec<_>>(),
            fault,
        );
    }
    if let Some(name) = types
        .iter()
        .find(|name| name.eq_ignore_ascii_case("gpu") && **name != "gpu" && used.contains(*name))
    {
        let fault = Fault::error(
            "gres-types",
            format!(
                "The resource is spelt {name}, so Slurm does not load its GPU plugin and --gpus \
                 finds none."
            ),
        );
        faults.add_for_all(
            fault
                .at(setting)
                .fix("Write gpu in GresTypes, Gres= and Name=."),
        );
    }
    for line in &cluster.gres_lines {
        let Some(name) = line.name else { continue };
        if !types
            .iter()
            .chain(&used)
            .any(|known| known.eq_ignore_ascii_case(name.value))
        {
            faults.add_for(
                cluster,
                line.statement,
                unlisted_record(cluster, name, &types),
            );
        }
    }
}

fn unlisted_record<'a>(cluster: &Cluster<'a>, name: Pair<'a>, types: &[&str]) -> Fault<'a> {
    let fault = Fault::warning(
        "gres-types",
        format!(
            "gres.conf describes {}, which GresTypes does not list, so slurmd ignores the line.",
            name.value
        ),
    )
    .at(name)
    .slurm_says(format!(
        "Ignoring gres.conf record, invalid name: {}",
        name.value
    ));
    let value = [types, &[name.value]].concat().join(",");
    let edit = name
        .value
        .eq_ignore_ascii_case("gpu")
        .then(|| set(cluster, "GresTypes", &value.to_lowercase()));
    fault
        .fix(format!(
            "Write GresTypes={value} and give the nodes a Gres= for it, or remove the line."
        ))
        .edit(edit.flatten())
}

fn check_sharing<'a>(cluster: &Cluster<'a>, faults: &mut Faults<'a>) {
    let setting = cluster.setting("GresTypes");
    let types = listed(setting);
    let Some(shared) = types.iter().find(|name| is_shared(name)) else {
        return;
    };
    if !types.contains(&"gpu") {
        let value = format!("{},gpu", types.join(","));
        let fault = Fault::error(
            "sharing",
            format!("GresTypes has {shared} without gpu, which stops the daemons."),
        )
        .slurm_says("fatal: GresTypes: gres/'shared' requires that gres/gpu also be configured");
        faults.add_for_all(
            fault
                .at(setting)
                .fix(format!("Write GresTypes={value}."))
                .edit(set(cluster, "GresTypes", &value)),
        );
    }
    if types.contains(&"shard") && !cluster.version.at_least(22, 5) {
        let fault = Fault::error(
            "sharing",
            format!("Shards need Slurm 22.05, and this is {}.", cluster.version),
        );
        faults.add_for_all(
            fault
                .at(setting)
                .fix("Upgrade Slurm, or remove shard from GresTypes and Gres=."),
        );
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
        let fault = Fault::error(
            "sharing",
            format!(
                "GresTypes has {shared}, which needs select/cons_tres, but the cluster uses \
                 {plugin}, so slurmctld stops."
            ),
        )
        .at(select.or(setting))
        .related(select.and(setting))
        .slurm_says("fatal: Use of shared gres requires the use of select/cons_tres")
        .fix("Write SelectType=select/cons_tres.");
        faults.add_for_all(fault.edit(set(cluster, "SelectType", "select/cons_tres")));
    }
}

fn check_tres<'a>(cluster: &Cluster<'a>, uses: &[Use<'a, '_>], faults: &mut Faults<'a>) {
    const KEY: &str = "AccountingStorageTRES";
    let setting = cluster.setting(KEY);
    let storage = cluster.setting("AccountingStorageType");
    let has_slurmdbd = storage.is_some_and(|storage| storage.value.contains("slurmdbd"));
    let tracked = listed(setting);
    let lower: Vec<String> = tracked.iter().map(|tres| tres.to_lowercase()).collect();
    let is_valid = |tres: &String| {
        TRES_WITHOUT_NAME.contains(&tres.as_str())
            || TRES_FAMILIES.iter().any(|family| tres.starts_with(family))
    };
    if let Some(at) = lower.iter().position(|tres| !is_valid(tres)) {
        let meant = |(tres, lower): (&&str, &String)| match is_valid(lower) {
            true => (*tres).to_owned(),
            false => format!(
                "gres/{}",
                tres.strip_prefix("gres:")
                    .or(tres.strip_prefix("gres="))
                    .unwrap_or(tres)
            ),
        };
        let value = tracked
            .iter()
            .zip(&lower)
            .map(meant)
            .collect::<Vec<_>>()
            .join(",");
        let fault = Fault::error(
            "tres",
            format!(
                "{} is no kind of trackable resource, so slurmctld stops; a GRES is written \
                 gres/NAME.",
                tracked[at]
            ),
        )
        .slurm_says(format!("fatal: Unknown tres type '{}'", tracked[at]));
        return faults.add_for_all(
            fault
                .at(setting)
                .fix(format!("Write {KEY}={value}."))
                .edit(set(cluster, KEY, &value)),
        );
    }
    if let (Some(setting), false) = (setting, has_slurmdbd) {
        let (gres, others): (Vec<&str>, Vec<&str>) = tracked
            .iter()
            .partition(|tres| tres.to_lowercase().starts_with("gres/"));
        if let Some(first) = gres.first() {
            let edit = if others.is_empty() {
                Edit::replace_lines(setting.statement, "")
            } else {
                Edit::set_value(setting, &others.join(","))
            };
            let fault = Fault::error(
                "tres",
                format!(
                    "{KEY} tracks {first}, which needs slurmdbd, and AccountingStorageType is not \
                     accounting_storage/slurmdbd, so slurmctld stops."
                ),
            )
            .slurm_says(format!(
                "fatal: slurmdbd is required to run with TRES {first}"
            ))
            .fix(format!(
                "Set up slurmdbd, or remove {} from {KEY}.",
                gres.join(",")
            ));
            faults.add_for_all(fault.at(setting).edit(edit));
        }
    }
    if !has_slurmdbd {
        return;
    }
    let gpus = || uses.iter().filter(|used| used.item.name == "gpu");
    if gpus().next().is_some() && !lower.iter().any(|tres| tres == "gres/gpu") {
        let value = [&tracked[..], &["gres/gpu"]].concat().join(",");
        let fault = Fault::advice(
            "tres",
            "slurmdbd is in use but gres/gpu is not tracked, so CfgTRES, AllocTRES, accounting \
             and limits leave GPUs out.",
        )
        .at(setting.or(storage))
        .fix(format!("Write {KEY}={value}."))
        .edit(set(cluster, KEY, &value));
        faults.add(
            &gpus()
                .flat_map(|used| used.nodes)
                .copied()
                .collect::<Vec<_>>(),
            fault,
        );
    }
    for kind in tracked
        .iter()
        .filter_map(|tres| tres.strip_prefix("gres/gpu:"))
    {
        if !cluster.slurm_conf_incomplete && !gpus().any(|used| used.item.kind == Some(kind)) {
            let fault = Fault::advice(
                "tres",
                format!(
                    "{KEY} tracks gres/gpu:{kind}, but no node has a GPU type of that exact \
                     spelling."
                ),
            );
            faults.add_for_all(
                fault
                    .at(setting)
                    .fix("Spell the type as the nodes' Gres= does, or remove it."),
            );
        }
    }
}

/// Weights may name only tracked resources.
fn check_weights<'a>(cluster: &Cluster<'a>, faults: &mut Faults<'a>) {
    let tracked = listed(cluster.setting("AccountingStorageTRES"));
    let partitions = cluster
        .input
        .slurm_conf
        .statements
        .iter()
        .filter(|statement| {
            statement
                .pairs()
                .next()
                .is_some_and(|first| first.is("PartitionName"))
        });
    let billing = partitions.filter_map(|partition| partition.get("TRESBillingWeights"));
    for weights in billing.chain(cluster.setting("PriorityWeightTRES")) {
        let names = weights
            .value
            .split(',')
            .filter_map(|weight| weight.split('=').next());
        let mut gres = names.filter(|name| name.to_lowercase().starts_with("gres/"));
        if let Some(name) =
            gres.find(|name| !tracked.iter().any(|tres| tres.eq_ignore_ascii_case(name)))
        {
            let fault = Fault::error(
                "tres",
                format!(
                    "{} weighs {name}, which AccountingStorageTRES does not track, so slurmctld \
                     stops.",
                    weights.key
                ),
            )
            .slurm_says(format!(
                "TRES weight '{name}' is not a configured TRES type"
            ))
            .fix(format!(
                "Add {} to AccountingStorageTRES, which needs slurmdbd, or remove the weight.",
                name.to_lowercase()
            ));
            faults.add_for_all(fault.at(weights));
        }
    }
}
