//! AutoDetect values that detect nothing, or contradict each other.

use slurm::conf::settings::{AutoDetect, GresLine};
use slurm::conf::syntax::Pair;
use slurm::version::SlurmVersion;

use super::cluster::{ClusterConfig, NodeGroup};
use super::devices::is_slice_type;
use super::finding::Severity;
use super::lint::{Lint, Lints};
use super::messages::COUNT_TOO_LOW;
use super::nearest;
use crate::edit::TextEdit;

pub fn line_lint<'a>(cluster: &ClusterConfig, line: &GresLine<'a>) -> Option<Lint<'a>> {
    match line.autodetect {
        Some(written) => unknown_value(written, cluster.version),
        None => ignored_inline(cluster, line),
    }
}

fn ignored_inline<'a>(cluster: &ClusterConfig, line: &GresLine<'a>) -> Option<Lint<'a>> {
    let inline = line.statement.get("AutoDetect")?;
    let setting = format!("AutoDetect={}", inline.value);
    let mut lines = cluster.gres_lines.iter();
    let has_global = lines.any(|line| line.nodes.is_none() && line.autodetect.is_some());

    let cause = "AutoDetect= on a line that starts with Name= is ignored.";
    let fix = format!("Put {setting} on a line of its own, or start this one with NodeName=.");
    let mut lint = Lint::error("autodetect", cause)
        .if_gpus_are_lost()
        .at(inline)
        .slurm_says("gres.conf: In-line AutoDetect requires NodeName to take effect")
        .fix(fix);
    if !has_global {
        lint = lint.edit(TextEdit::insert_before(line.statement, &setting));
    }
    Some(lint.edit(TextEdit::remove(inline)))
}

fn unknown_value(written: Pair, version: SlurmVersion) -> Option<Lint> {
    let value = written.value;
    let mode = AutoDetect::parse(value);
    let cause = match mode.map(AutoDetect::since) {
        None => format!("{value} is not an AutoDetect value, so no GPU is detected."),
        Some((year, month)) if version.at_least(year, month) => return None,
        Some((year, month)) => format!(
            "AutoDetect={value} needs Slurm {year}.{month:02}, and {version} does not know it, so \
             no GPU is detected."
        ),
    };
    let meant = match mode {
        None => meant_by(value),
        Some(AutoDetect::Nvidia | AutoDetect::Full) => Some("nvml"),
        Some(_) => None,
    };
    let said = format!("unknown autodetect flag '{value}', then {COUNT_TOO_LOW}");
    let lint = Lint::error("autodetect", cause)
        .if_gpus_are_lost()
        .slurm_says(said);
    let Some(meant) = meant else {
        let fix = "Write nvml (NVIDIA), rsmi (AMD), oneapi (Intel) or off, or list each File=.";
        return Some(lint.at(written).fix(fix));
    };
    Some(lint.at(written).rewrite(written, "AutoDetect", meant))
}

fn meant_by(value: &str) -> Option<&'static str> {
    let value = value.to_lowercase();
    if ["no", "none", "false", "0", "disabled"].contains(&value.as_str()) {
        return Some("off");
    }
    let hints = [
        ("amd", "rsmi"),
        ("rocm", "rsmi"),
        ("intel", "oneapi"),
        ("neuron", "nrt"),
        ("cuda", "nvml"),
        ("nv", "nvml"),
    ];
    let hinted = hints.into_iter().find(|(hint, _)| value.contains(hint));
    nearest(&value, ["nvml", "nvidia", "rsmi", "oneapi", "off"]).or(hinted.map(|(_, meant)| meant))
}

pub fn check<'a>(group: &NodeGroup<'a>, lints: &mut Lints<'a>) {
    lints.extend(&group.nodes, two_values(group));
    if group.detects() {
        lints.extend(&group.nodes, on_cloud_nodes(group));
        lints.extend(&group.nodes, blind_to_mig(group));
    }
}

fn two_values<'a>(group: &NodeGroup<'a>) -> Option<Lint<'a>> {
    let own_lines = group.lines.lines.iter().filter(|line| line.nodes.is_some());
    let mut values = own_lines
        .filter_map(|line| line.autodetect)
        .filter_map(|pair| Some((AutoDetect::parse(pair.value)?, pair)));
    let (mode, first) = values.next()?;
    let (_, other) = values.find(|(other, _)| *other != mode)?;
    let (one, another) = (first.value, other.value);
    let cause = format!(
        "Two lines give these nodes AutoDetect={one} and AutoDetect={another}, which stops slurmd."
    );
    let said = "fatal: gres.conf: duplicate node-local AutoDetect specification does not match \
                the first";
    let fix = "Give each node one AutoDetect value.";
    let lint = Lint::error("autodetect", cause).at(other).related(first);
    Some(lint.slurm_says(said).fix(fix))
}

fn on_cloud_nodes<'a>(group: &NodeGroup<'a>) -> Option<Lint<'a>> {
    let (state, version) = (group.cloud_state()?, group.cluster.version);
    let stops = version < SlurmVersion::new(23, 11, 4);
    if !version.at_least(22, 5) || !stops && group.wanted_gpus.is_empty() {
        return None;
    }
    let outcome = if stops {
        "stops"
    } else {
        "logs an error, and knows their GPUs only once they have registered"
    };
    let cause = format!(
        "These are cloud nodes, whose gres.conf the controller reads before they exist. It cannot use AutoDetect for \
         them, so it {outcome}."
    );
    let lint = Lint::new(Severity::error_if(stops), "autodetect", cause)
        .slurm_says("Cannot use AutoDetect on cloud/dynamic node")
        .fix(
            "Give them a gres.conf line with NodeName= and AutoDetect=off, and list any GPUs \
             there with Name=gpu and File=. The controller's gres.conf needs it too.",
        );
    Some(lint.at(group.autodetect_pair()).related(state))
}

fn blind_to_mig<'a>(group: &NodeGroup<'a>) -> Option<Lint<'a>> {
    if group.autodetect != AutoDetect::Nvidia {
        return None;
    }
    let pair = group.autodetect_pair()?;
    let without_file = group.configured.iter().filter(|gpu| gpu.file.is_none());
    let slice = without_file
        .filter_map(|gpu| gpu.kind.as_deref())
        .find(|kind| is_slice_type(kind))?;
    let cause = format!("The type {slice} is a MIG slice, and AutoDetect=nvidia does not see MIG.");
    let lint = Lint::error("mig", cause)
        .at(pair)
        .related(group.gres)
        .slurm_says(COUNT_TOO_LOW);
    Some(lint.fix("Write AutoDetect=nvml.").set(pair, "nvml"))
}
