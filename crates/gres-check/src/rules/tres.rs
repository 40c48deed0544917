//! The trackable resources, and the weights that name them.

use super::cluster::ClusterConfig;
use super::lint::{Lint, Lints};
use super::settings::{listed, nodes_of, set, uses};
use crate::edit::TextEdit;

const KEY: &str = "AccountingStorageTRES";
const TRES_WITHOUT_NAME: [&str; 7] = ["cpu", "mem", "energy", "node", "billing", "vmem", "pages"];
const TRES_FAMILIES: [&str; 5] = ["bb/", "gres/", "license/", "fs/", "ic/"];

pub fn check<'a>(cluster: &'a ClusterConfig<'a>, lints: &mut Lints<'a>) {
    if !cluster.can_judge(KEY) || !cluster.can_judge("AccountingStorageType") {
        return;
    }

    let tracked = listed(cluster, KEY);
    if let Some(lint) = unknown_tres(cluster, &tracked) {
        lints.add_for_all(lint);
    } else if cluster.value("AccountingStorageType").contains("slurmdbd") {
        check_tracked(cluster, &tracked, lints);
    } else if let Some(lint) = needs_slurmdbd(cluster, &tracked) {
        lints.add_for_all(lint);
    }
    check_weights(cluster, &tracked, lints);
}

fn is_tres(name: &str) -> bool {
    let name = name.to_lowercase();
    TRES_WITHOUT_NAME.contains(&name.as_str())
        || TRES_FAMILIES.iter().any(|family| name.starts_with(family))
}

fn is_gres(tres: &str) -> bool {
    tres.to_lowercase().starts_with("gres/")
}

fn corrected(name: &str) -> String {
    if is_tres(name) {
        return name.to_owned();
    }
    let bare = name.strip_prefix("gres:").or(name.strip_prefix("gres="));
    format!("gres/{}", bare.unwrap_or(name))
}

fn unknown_tres<'a>(cluster: &ClusterConfig<'a>, tracked: &[&str]) -> Option<Lint<'a>> {
    let unknown = tracked.iter().find(|name| !is_tres(name))?;
    let setting = cluster.setting(KEY)?;
    let value = Vec::from_iter(tracked.iter().map(|name| corrected(name))).join(",");
    let cause = format!(
        "{unknown} is no kind of trackable resource, so slurmctld stops; a GRES is written \
         gres/NAME."
    );
    let said = format!("fatal: Unknown tres type '{unknown}'");
    let lint = Lint::error("tres", cause).at(setting).slurm_says(said);
    Some(lint.rewrite(setting, KEY, &value))
}

fn needs_slurmdbd<'a>(cluster: &ClusterConfig<'a>, tracked: &[&str]) -> Option<Lint<'a>> {
    let setting = cluster.setting(KEY)?;
    let (gres, others): (Vec<&str>, Vec<&str>) = tracked.iter().partition(|tres| is_gres(tres));
    let first = gres.first()?;
    let edit = if others.is_empty() {
        TextEdit::replace_lines(setting.statement, "")
    } else {
        TextEdit::set_value(setting, &others.join(","))
    };
    let cause = format!(
        "{KEY} tracks {first}, which needs slurmdbd, and AccountingStorageType is not \
         accounting_storage/slurmdbd, so slurmctld stops."
    );
    let said = format!("fatal: slurmdbd is required to run with TRES {first}");
    let fix = format!("Set up slurmdbd, or remove {} from {KEY}.", gres.join(","));
    let lint = Lint::error("tres", cause).at(setting);
    Some(lint.slurm_says(said).fix(fix).edit(edit))
}

fn check_tracked<'a>(cluster: &'a ClusterConfig<'a>, tracked: &[&str], lints: &mut Lints<'a>) {
    let setting = cluster.setting(KEY);
    let mut gpus = uses(cluster);
    gpus.retain(|used| used.item.name == "gpu");
    if !gpus.is_empty() && !tracked.iter().any(|it| it.eq_ignore_ascii_case("gres/gpu")) {
        let value = [tracked, &["gres/gpu"]].concat().join(",");
        let cause = "slurmdbd is in use but gres/gpu is not tracked, so CfgTRES, AllocTRES, \
                     accounting and limits leave GPUs out.";
        let lint = Lint::advice("tres", cause)
            .at(setting.or(cluster.setting("AccountingStorageType")))
            .fix(format!("Write {KEY}={value}."))
            .edit(set(cluster, KEY, &value));
        lints.add(&nodes_of(&gpus), lint);
    }
    for kind in tracked.iter().filter_map(|it| it.strip_prefix("gres/gpu:")) {
        if !cluster.slurm_conf_incomplete && !gpus.iter().any(|it| it.item.kind == Some(kind)) {
            let cause = format!(
                "{KEY} tracks gres/gpu:{kind}, but no node has a GPU type of that exact spelling."
            );
            let fix = "Spell the type as the nodes' Gres= does, or remove it.";
            lints.add_for_all(Lint::advice("tres", cause).at(setting).fix(fix));
        }
    }
}

/// Weights may name only tracked resources.
fn check_weights<'a>(cluster: &ClusterConfig<'a>, tracked: &[&str], lints: &mut Lints<'a>) {
    let partitions = cluster.lines_of_kind(&["PartitionName"]);
    let billing = partitions.filter_map(|name| name.statement.get("TRESBillingWeights"));
    // Only the multifactor plugin reads these, and it is the default from 23.11 on.
    let is_multifactor = match cluster.value("PriorityType") {
        "" => cluster.version.at_least(23, 11),
        plugin => plugin.contains("multifactor"),
    };
    let priority = cluster.setting("PriorityWeightTRES");
    for weights in billing.chain(priority.filter(|_| is_multifactor)) {
        let untracked = weights
            .value
            .split(',')
            .filter_map(|weight| weight.split('=').next())
            .find(|name| is_gres(name) && !tracked.iter().any(|it| it.eq_ignore_ascii_case(name)));
        let Some(name) = untracked else { continue };
        let key = weights.key;
        let cause = format!("{key} weighs {name}, which {KEY} does not track, so slurmctld stops.");
        let said = format!("TRES weight '{name}' is not a configured TRES type");
        let fix = format!(
            "Add {} to {KEY}, which needs slurmdbd, or remove the weight.",
            name.to_lowercase()
        );
        let lint = Lint::error("tres", cause).at(weights);
        lints.add_for_all(lint.slurm_says(said).fix(fix));
    }
}
