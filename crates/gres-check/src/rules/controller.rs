//! What `scontrol show node` says: stale state, refused nodes, and GPUs that no job holds.

use slurm::gres::{parse_gres, total, wanted, write_gres};
use slurm::shown_node::ShownNode;

use super::cluster::{Cluster, Group, NodeId};
use super::cores::SPLIT_SOCKET;
use super::counts::STEP_FAILS;
use super::finding::{Fault, Faults, Severity};
use super::gpus;
use super::slurmd::AFFINITY_FIX;

const RESTART: &str = "Give the node and the controller the same slurm.conf and gres.conf, then \
                       restart slurmctld and the node's slurmd.";

/// Compares the controller's `Gres=` with slurm.conf's.
pub fn compare<'a>(
    cluster: &Cluster<'a>,
    group: &Group<'a>,
    node: NodeId,
    faults: &mut Faults<'a>,
) {
    let Some(shown) = cluster.input.evidence.shown.get(cluster.name(node)) else {
        return;
    };
    let Some(gres) = shown.gres.as_deref().filter(|_| group.sound) else {
        return;
    };
    let (mut held, mut declared) = (wanted(&parse_gres(gres), "gpu"), group.wanted_gpus.clone());
    for list in [&mut held, &mut declared] {
        list.retain(|each| each.count > 0);
        list.sort_by(|a, b| a.kind.cmp(&b.kind));
    }
    let untyped = declared.iter().all(|each| each.kind.is_none());
    if held == declared || untyped && total(&held) == total(&declared) {
        return;
    }
    let label = |list: &[_]| {
        if list.is_empty() {
            "no GPU".to_owned()
        } else {
            write_gres("gpu", list)
        }
    };
    let (held_text, declared_text) = (label(&held), label(&declared));
    let explained = faults.explains(node);
    let fault = if held_text.eq_ignore_ascii_case(&declared_text) {
        let cause = format!(
            "The controller already holds {held_text} for these nodes, where slurm.conf has \
             {declared_text}. The types differ in letter case, and Slurm takes them for two."
        );
        Fault::new(
            if explained {
                Severity::Warning
            } else {
                Severity::Error
            },
            "reported-type",
            cause,
        )
        .slurm_says(STEP_FAILS)
    } else if explained || refusal(shown).is_some() {
        return;
    } else {
        let lacks_some = declared.iter().any(|each| {
            !held
                .iter()
                .any(|other| other.kind == each.kind && other.count >= each.count)
        });
        let cause = format!(
            "The controller holds {held_text} for these nodes, but slurm.conf has \
             {declared_text}: a daemon runs with other files than these."
        );
        Fault::new(
            if lacks_some {
                Severity::Error
            } else {
                Severity::Warning
            },
            "stale-controller",
            cause,
        )
        .slurm_says("Requested node configuration is not available")
    };
    faults.add(&[node], fault.at(group.place()).fix(RESTART));
}

pub fn check<'a>(cluster: &Cluster<'a>, faults: &mut Faults<'a>) {
    let evidence = cluster.input.evidence;
    let suspends = cluster.setting("PreemptMode").is_some_and(|mode| {
        ["SUSPEND", "GANG"]
            .iter()
            .any(|word| mode.value.to_uppercase().contains(word))
    });
    for node in 0..cluster.node_count() {
        let line = cluster.line_of(node);
        let place = line.map(|line| line.get("Gres").unwrap_or(line.names));
        let shown = evidence.shown.get(cluster.name(node));
        if line.is_none()
            && !cluster.slurm_conf_incomplete
            && !shown.is_some_and(|shown| shown.is("DYNAMIC"))
        {
            let fault = Fault::warning(
                "unknown-node",
                "There is evidence about these nodes, but slurm.conf does not define them, so \
                 their configuration was not checked.",
            );
            faults.add(
                &[node],
                fault.fix(
                    "Check the names, zero padding included, and that this is the cluster's \
                     slurm.conf.",
                ),
            );
        }
        let Some(shown) = shown else { continue };
        if !faults.explains(node)
            && let Some(fault) = refusal(shown)
        {
            faults.add(&[node], fault.at(place));
        }
        if let Some(fault) = leak(shown, suspends) {
            faults.add(&[node], fault.at(place));
        }
    }
}

/// The controller took the node out over its GRES.
fn refusal<'a>(shown: &ShownNode) -> Option<Fault<'a>> {
    if !shown.reason_says("gres/")
        || !["DRAIN", "INVAL", "DOWN"]
            .iter()
            .any(|state| shown.is(state))
    {
        return None;
    }
    let fix = if shown.reason_says(SPLIT_SOCKET) || shown.reason_says("core specification") {
        AFFINITY_FIX
    } else if shown.reason_says("jobs are using them") {
        "Let the node's jobs end, then restart its slurmd and slurmctld."
    } else if shown.reason_says("count") {
        "Run `slurmd -G` and `nvidia-smi -L` on the node, and pass their output with --slurmd-g \
         and --nvidia-smi to find the cause. Once the GPUs are back, restart slurmd."
    } else {
        RESTART
    };
    // Without the node's name in it, the same reason on many nodes is one finding.
    let reason = shown
        .reason
        .replace(&format!(" on node {}", shown.name), "")
        .replace(&format!(" for node {}", shown.name), "");
    let fault = Fault::error(
        "node-refused",
        format!("The controller has taken these nodes out of service over their GRES: {reason}"),
    );
    Some(fault.slurm_says(reason).fix(format!(
        "{fix} Then run `scontrol update NodeName=NODES State=RESUME`."
    )))
}

fn leak<'a>(shown: &ShownNode, suspends: bool) -> Option<Fault<'a>> {
    let leaked = Some(shown.leaked_gpus()).filter(|leaked| *leaked > 0)?;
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
    Some(
        Fault::new(severity, "leaked-gpus", cause)
            .slurm_says(
                "Requested node configuration is not available, or jobs pend on Resources beside \
                 an idle node",
            )
            .fix(
                "Unless a suspended job holds them (squeue -t S), fix any type mismatch and \
                 restart slurmctld, which counts again.",
            ),
    )
}
