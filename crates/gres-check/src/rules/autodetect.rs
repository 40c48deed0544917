//! AutoDetect values that detect nothing, or contradict each other.

use libpower::gres::GpuModel;
use slurm::conf::settings::{AutoDetect, GresLine};

use super::cluster::{Cluster, Group};
use super::finding::{Fault, Faults};
use super::nearest;
use crate::patch::Edit;

pub const COUNT_TOO_LOW: &str = "gres/gpu count reported lower than configured";

/// The release that added a value.
fn since(mode: AutoDetect) -> (u8, u8) {
    match mode {
        AutoDetect::OtherVendor("oneapi") => (22, 5),
        AutoDetect::OtherVendor("nrt") => (23, 11),
        AutoDetect::Nvidia => (24, 11),
        AutoDetect::Full => (26, 5),
        _ => (0, 0),
    }
}

pub fn line_fault<'a>(cluster: &Cluster, line: &GresLine<'a>) -> Option<Fault<'a>> {
    let Some(written) = line.autodetect else {
        let inline = line.statement.get("AutoDetect")?;
        let has_global = cluster
            .gres_lines
            .iter()
            .any(|line| line.nodes.is_none() && line.autodetect.is_some());
        let cause = "AutoDetect= on a line that starts with Name= is ignored.";
        let fault = if has_global || line.any_file().is_some() {
            Fault::warning("autodetect", cause)
        } else {
            Fault::error("autodetect", cause)
        };
        let own_line = (!has_global)
            .then(|| Edit::insert_before(line.statement, &format!("AutoDetect={}", inline.value)));
        let fault = fault
            .at(inline)
            .slurm_says("gres.conf: In-line AutoDetect requires NodeName to take effect");
        return Some(
            fault
                .fix(format!(
                    "Put AutoDetect={} on a line of its own, or start this one with NodeName=.",
                    inline.value
                ))
                .edit(own_line)
                .edit(Edit::remove(inline)),
        );
    };
    let value = written.value;
    let (cause, meant) = match AutoDetect::parse(value) {
        None => (
            format!("{value} is not an AutoDetect value, so no GPU is detected."),
            meant_by(value),
        ),
        Some(mode) => {
            let (year, month) = since(mode);
            if cluster.version.at_least(year, month) {
                return None;
            }
            let cause = format!(
                "AutoDetect={value} needs Slurm {year}.{month:02}, and {} does not know it, so no \
                 GPU is detected.",
                cluster.version
            );
            (
                cause,
                matches!(mode, AutoDetect::Nvidia | AutoDetect::Full).then_some("nvml"),
            )
        }
    };
    let fault = Fault::error("autodetect", cause)
        .at(written)
        .slurm_says(format!(
            "unknown autodetect flag '{value}', then {COUNT_TOO_LOW}"
        ));
    Some(match meant {
        Some(meant) => fault
            .fix(format!("Write AutoDetect={meant}."))
            .edit(Edit::set_value(written, meant)),
        None => {
            fault.fix("Write nvml (NVIDIA), rsmi (AMD), oneapi (Intel) or off, or list each File=.")
        }
    })
}

fn meant_by(value: &str) -> Option<&'static str> {
    let value = value.to_lowercase();
    let hints = [
        ("amd", "rsmi"),
        ("rocm", "rsmi"),
        ("intel", "oneapi"),
        ("neuron", "nrt"),
        ("cuda", "nvml"),
        ("nv", "nvml"),
    ];
    let hinted = hints
        .into_iter()
        .find(|(hint, _)| value.contains(hint))
        .map(|(_, meant)| meant);
    let off = ["no", "none", "false", "0", "disabled"]
        .contains(&value.as_str())
        .then_some("off");
    nearest(&value, ["nvml", "nvidia", "rsmi", "oneapi", "off"])
        .or(hinted)
        .or(off)
}

pub fn check<'a>(cluster: &Cluster<'a>, group: &Group<'a>, faults: &mut Faults<'a>) {
    let own = group
        .lines
        .lines
        .iter()
        .filter(|line| line.nodes.is_some())
        .filter_map(|line| line.autodetect);
    let mut own = own.filter_map(|pair| Some((AutoDetect::parse(pair.value)?, pair)));
    if let Some((mode, first)) = own.next()
        && let Some((_, other)) = own.find(|(other, _)| *other != mode)
    {
        let fault = Fault::error(
            "autodetect",
            format!(
                "Two lines give these nodes AutoDetect={} and AutoDetect={}, which stops slurmd.",
                first.value, other.value
            ),
        )
        .slurm_says(
            "fatal: gres.conf: duplicate node-local AutoDetect specification does not match the \
             first",
        )
        .fix("Give each node one AutoDetect value.");
        faults.add(&group.nodes, fault.at(other).related(first));
    }
    if !group.detects() || group.wanted_gpus.is_empty() {
        return;
    }
    let is_cloud = group
        .line
        .get("State")
        .filter(|state| state.value.eq_ignore_ascii_case("CLOUD"));
    if is_cloud.is_some() && cluster.version.at_least(22, 5) {
        let fault = Fault::error(
            "autodetect",
            "These are cloud nodes, whose gres.conf the controller reads before they exist, and \
             it refuses AutoDetect for them.",
        )
        .slurm_says("Cannot use AutoDetect on cloud/dynamic node")
        .fix("Give them a gres.conf line with NodeName=, AutoDetect=off, Name=gpu and File=.");
        faults.add(
            &group.nodes,
            fault.at(group.autodetect_pair()).related(is_cloud),
        );
    }
    let undetectable = group
        .configured
        .iter()
        .filter(|device| device.file.is_none())
        .filter_map(|device| device.kind.as_deref());
    if group.autodetect == AutoDetect::Nvidia
        && let Some(pair) = group.autodetect_pair()
        && let Some(slice) = undetectable
            .into_iter()
            .find(|kind| GpuModel::from_spelling(kind).mig_profile().is_some())
    {
        let fault = Fault::error(
            "mig",
            format!("The type {slice} is a MIG slice, and AutoDetect=nvidia does not see MIG."),
        );
        faults.add(
            &group.nodes,
            fault
                .at(pair)
                .related(group.gres)
                .slurm_says(COUNT_TOO_LOW)
                .fix("Write AutoDetect=nvml.")
                .set(pair, "nvml"),
        );
    }
}
