//! What `scontrol show node` says: stale state, refused nodes, and GPUs that no job holds.

use slurm::gres::{Wanted, parse_gres, wanted, write_gres};
use slurm::shown_node::ShownNode;

use super::cluster::{ClusterConfig, NodeGroup, gres_items};
use super::cores::affinity_fix;
use super::finding::Severity;
use super::lint::{Lint, Lints};
use super::messages::{NOT_AVAILABLE, SPLIT_SOCKET, STEP_FAILS};
use super::{ConfNodeId, gpus};
use crate::evidence::declared::{are_declared, lists_declared};

const RESTART: &str = "Give the node and the controller the same slurm.conf and gres.conf, then \
                       restart slurmctld and the node's slurmd.";

const STALE: &str = "`slurmd -G` agrees with the files, so a running daemon is stale: it started before the files were \
                     changed or the GPUs were ready.";

fn slurmd_agrees(cluster: &ClusterConfig, node: ConfNodeId) -> bool {
    let listing = cluster.input.evidence.slurmd.get(cluster.name(node));
    let both = listing.zip(cluster.line_of(node));
    both.is_some_and(|(listing, line)| lists_declared(listing, &wanted(&gres_items(line), "gpu")))
}

/// Compares the controller's `Gres=` with slurm.conf's.
pub fn compare<'a>(group: &NodeGroup<'a>, node: ConfNodeId, lints: &mut Lints<'a>) {
    let cluster = group.cluster;
    let Some(shown) = cluster.input.evidence.shown.get(cluster.name(node)) else {
        return;
    };
    let Some(gres) = &shown.gres else { return };
    let held = sorted(wanted(&parse_gres(gres), "gpu"));
    let declared = sorted(group.wanted_gpus.clone());
    if !group.sound || are_declared(&held, &declared) {
        return;
    }
    let (held_text, declared_text) = (label(&held), label(&declared));
    let explained = lints.explains(node);
    let lint = if held_text.eq_ignore_ascii_case(&declared_text) {
        let cause = format!(
            "The controller already holds {held_text} for these nodes, where slurm.conf has \
             {declared_text}. The types differ in letter case, and Slurm takes them for two."
        );
        Lint::new(Severity::error_if(!explained), "reported-type", cause).slurm_says(STEP_FAILS)
    } else if explained || is_refused(shown) {
        return;
    } else {
        let has_all = declared.iter().all(|each| {
            held.iter()
                .any(|other| other.kind == each.kind && other.count >= each.count)
        });
        let why = if slurmd_agrees(cluster, node) {
            STALE
        } else {
            "A daemon runs with other files than these."
        };
        let cause = format!(
            "The controller holds {held_text} for these nodes, but slurm.conf has {declared_text}. {why}"
        );
        Lint::new(Severity::error_if(!has_all), "stale-controller", cause).slurm_says(NOT_AVAILABLE)
    };
    lints.add(&[node], lint.at(group.place()).fix(RESTART));
}

fn sorted(mut gpus: Vec<Wanted>) -> Vec<Wanted> {
    gpus.retain(|each| each.count > 0);
    gpus.sort_by(|a, b| a.kind.cmp(&b.kind));
    gpus
}

fn label(gpus: &[Wanted]) -> String {
    match gpus {
        [] => "no GPU".to_owned(),
        _ => write_gres("gpu", gpus),
    }
}

pub fn check<'a>(cluster: &ClusterConfig<'a>, lints: &mut Lints<'a>) {
    let evidence = cluster.input.evidence;
    let preemption = cluster.value("PreemptMode").to_uppercase();
    let suspends = preemption.contains("SUSPEND") || preemption.contains("GANG");
    for node in 0..cluster.node_count() {
        let line = cluster.line_of(node);
        let place = line.map(|line| line.get("Gres").unwrap_or(line.names));
        let shown = evidence.shown.get(cluster.name(node));
        if line.is_none()
            && !cluster.slurm_conf_incomplete
            && !shown.is_some_and(|shown| shown.is("DYNAMIC"))
        {
            let cause = "There is evidence about these nodes, but slurm.conf does not define them, so their \
                         configuration was not checked.";
            let lint = if shown.is_none() && cluster.setting("MaxNodeCount").is_some() {
                Lint::advice("unknown-node", cause)
                    .fix("If they are dynamic nodes, add their Gres with --scontrol-nodes.")
            } else {
                Lint::warning("unknown-node", cause)
                    .fix("Check the names, zero padding included, and that this is the cluster's slurm.conf.")
            };
            lints.add(&[node], lint);
        }
        let Some(shown) = shown else { continue };
        if !lints.explains(node) && is_refused(shown) {
            lints.add(&[node], refusal(cluster, node, shown).at(place));
        }
        lints.extend(&[node], left_drained(shown));
        lints.extend(&[node], leak(shown, suspends).map(|lint| lint.at(place)));
    }
}

/// The controller took the node out over its GRES.
fn is_refused(shown: &ShownNode) -> bool {
    if shown.is("INVAL") {
        return shown.reason_says("gres/");
    }
    // Slurm's own reason starts so, and an admin's may merely mention GRES.
    (shown.is("DRAIN") || shown.is("DOWN")) && shown.reason.starts_with("gres/")
}

fn refusal<'a>(cluster: &ClusterConfig, node: ConfNodeId, shown: &ShownNode) -> Lint<'a> {
    // Without the node's name in it, the same reason on many nodes is one finding.
    let reason = shown
        .reason
        .replace(&format!(" on node {}", shown.name), "");
    let reason = reason.replace(&format!(" for node {}", shown.name), "");
    let mut cause =
        format!("The controller has taken these nodes out of service over their GRES: {reason}");
    let mut kind = "node-refused";
    let fix = if shown.reason_says(SPLIT_SOCKET) || shown.reason_says("core specification") {
        affinity_fix(cluster.line_of(node)).to_owned()
    } else if shown.reason_says("jobs are using them") {
        "Let the node's jobs end, then restart its slurmd and slurmctld.".to_owned()
    } else if slurmd_agrees(cluster, node) {
        (kind, cause) = ("stale-controller", format!("{cause}. {STALE}"));
        "Restart the node's slurmd, and slurmctld too if slurm.conf has changed since it started."
            .to_owned()
    } else if shown.reason_says("count") {
        count_fix(cluster, &shown.name)
    } else {
        RESTART.to_owned()
    };
    let fix = format!("{fix} Then run `scontrol update NodeName=NODES State=RESUME`.");
    Lint::error(kind, cause).slurm_says(reason).fix(fix)
}

/// Asks only for the evidence that is still missing.
fn count_fix(cluster: &ClusterConfig, node: &str) -> String {
    let evidence = cluster.input.evidence;
    let mut missing = Vec::new();
    if !evidence.slurmd.contains_key(node) {
        missing.push("`sudo slurmd -G` with --slurmd-g");
    }
    if !evidence.hardware.contains_key(node) {
        missing.push("`nvidia-smi -L` with --nvidia-smi");
    }
    let restart = "Most often slurmd has started before the driver was ready, so restart it.";
    if missing.is_empty() {
        return restart.to_owned();
    }
    format!(
        "{restart} If that does not help, pass the node's output of {}.",
        missing.join(" and of ")
    )
}

fn left_drained<'a>(shown: &ShownNode) -> Option<Lint<'a>> {
    if !shown.is("DRAIN") || !shown.reason.starts_with("gpupower: MIG") {
        return None;
    }
    let cause =
        "These nodes are drained for a change of their MIG partitions, so they take no jobs.";
    let fix = "Once Slurm has the lines that `gpupower mig status` prints, run `scontrol update \
               NodeName=NODES State=RESUME`.";
    Some(Lint::warning("left-drained", cause).fix(fix))
}

fn leak<'a>(shown: &ShownNode, suspends: bool) -> Option<Lint<'a>> {
    let leaked = shown.leaked_gpus();
    if leaked == 0 {
        return None;
    }
    let cause = format!(
        "The controller counts {} as allocated with no job running on them, so nothing can be \
         scheduled there. Each job that fails on a type mismatch leaves its GPUs in use like this.",
        gpus(leaked)
    );
    // A suspended job keeps its GPUs and gives back its CPUs.
    let severity = if suspends && shown.gpus_held_by_jobs.is_none() {
        Severity::Advice
    } else {
        Severity::Error
    };
    let said = format!("{NOT_AVAILABLE}, or jobs pend on Resources beside an idle node");
    let fix = "Unless a suspended job holds them (squeue -t S), fix any type mismatch and restart \
               slurmctld, which counts again.";
    let lint = Lint::new(severity, "leaked-gpus", cause);
    Some(lint.slurm_says(said).fix(fix))
}
