//! What `slurmd -G` says that the files do not.

use slurm::conf::settings::paths;
use slurm::gres::total;

use super::cluster::NodeGroup;
use super::cores::{self, CpuLayout};
use super::lint::{Lint, Lints};
use super::messages::{COUNT_TOO_LOW, NO_SUCH_FILE, SPLIT_SOCKET, STEP_FAILS};
use super::{ConfNodeId, gpus};
use crate::evidence::{SlurmdError, SlurmdListing};

pub fn check<'a>(group: &NodeGroup<'a>, node: ConfNodeId, lints: &mut Lints<'a>) {
    let cluster = group.cluster;
    let Some(listing) = cluster.input.evidence.slurmd.get(cluster.name(node)) else {
        return;
    };
    for error in &listing.errors {
        if !matches!(error, SlurmdError::Fatal(_)) || !lints.explains(node) {
            lints.add(&[node], explain(group, error));
        }
    }
    lints.extend(&[node], detected_affinity(group, listing));
    if !lints.explains(node) && group.sound {
        lints.extend(&[node], other_files(group, listing));
    }
}

fn detected_affinity<'a>(group: &NodeGroup<'a>, listing: &SlurmdListing) -> Option<Lint<'a>> {
    if !group.detects() || group.lines.lines.iter().any(|line| line.cores.is_some()) {
        return None;
    }
    let layout = CpuLayout::of(&group.line)?;
    let (set, mismatch) = listing.cores.iter().find_map(|set| {
        Some((
            set,
            layout.judge(&cores::parse(set)?, group.cluster.version)?,
        ))
    })?;
    let fault = mismatch.cause;
    let cause = format!("The GPU affinity that AutoDetect finds, cores {set}, {fault}.");
    let said = format!("gres/gpu GRES autodetected core affinity {set} {SPLIT_SOCKET}");
    let lint = Lint::new(mismatch.severity, "cores", cause)
        .at(group.autodetect_pair())
        .related(group.line.names);
    Some(
        lint.slurm_says(said)
            .fix(cores::affinity_fix(Some(&group.line))),
    )
}

fn detection_fails<'a>(group: &NodeGroup<'a>, why: &str) -> Lint<'a> {
    let mode = group.autodetect.name();
    let cause = format!("gres.conf has AutoDetect={mode}, but {why}");
    // GPUs with a File= register without detection.
    if group.configured.iter().all(|device| device.file.is_some()) {
        let cause = cause + ", so it detects nothing and takes gres.conf on trust.";
        return Lint::warning("autodetect", cause).at(group.autodetect_pair());
    }
    let count = total(&group.wanted_gpus);
    Lint::error("autodetect", cause + ", so it finds no GPU.")
        .at(group.autodetect_pair())
        .slurm_says(format!("{COUNT_TOO_LOW} (0 < {count})"))
}

fn explain<'a>(group: &NodeGroup<'a>, error: &SlurmdError) -> Lint<'a> {
    let records = group.lines.records("gpu");
    match error {
        SlurmdError::BuiltWithoutLibrary => {
            let library = group.autodetect.name().to_uppercase();
            detection_fails(group, &format!("this slurmd was built without {library}")).fix(
                "Install a slurmd built with that library, use AutoDetect=nvidia (24.11 and \
                 later), or list File= by hand.",
            )
        }
        SlurmdError::LibraryUnusable => {
            detection_fails(group, "slurmd cannot load or start the driver's library").fix(
                "Install the GPU driver with its library (libnvidia-ml.so for NVML), check that it \
             answers, and restart slurmd.",
            )
        }
        SlurmdError::MissingFile(path) => {
            let mut files = group.lines.lines.iter().filter_map(|line| line.any_file());
            let file = files.find(|file| paths(file.value).contains(path));
            let cause = format!(
                "{path} does not exist when slurmd starts, so slurmd waits about 20 seconds and \
                 exits."
            );
            let fix = "Load the driver and create the device files before slurmd starts \
                       (nvidia-persistenced or nvidia-modprobe does), or remove the GPU from \
                       gres.conf and Gres=.";
            let lint = Lint::error("device-file", cause).at(file.unwrap_or(group.place()));
            lint.slurm_says(format!("{NO_SUCH_FILE} {path}")).fix(fix)
        }
        SlurmdError::CoresOrLinksDiffer => {
            let written = records.iter().find_map(|it| it.cores.or(it.links));
            let cause = "Cores= or Links= in gres.conf differs from what AutoDetect finds for the \
                         same file, so slurmd drops the GPU.";
            let said = "This GPU specified in [slurm|gres].conf has mismatching Cores or Links \
                        from the device found on the system";
            let fix = "Remove Cores= and Links=, which AutoDetect supplies, or set AutoDetect=off \
                       for these nodes.";
            let lint = Lint::error("cores", cause).at(written.unwrap_or(group.place()));
            lint.slurm_says(said).fix(fix)
        }
        SlurmdError::MigWithoutSlices => mig_without_slices(group),
        SlurmdError::Fatal(why) => {
            let cause = "slurmd stops on this node, for a reason that these files do not show";
            let fix = "Check that the node has the same slurm.conf and gres.conf as these.";
            let lint = Lint::error("slurmd-fatal", format!("{cause}: {why}")).at(group.place());
            lint.slurm_says(format!("fatal: {why}")).fix(fix)
        }
    }
}

pub fn mig_without_slices<'a>(group: &NodeGroup<'a>) -> Lint<'a> {
    let cause = "A GPU is in MIG mode but has no slices, so it can run nothing.";
    let said = "MIG mode is enabled, but no MIG devices were found";
    let fix = "Create the slices before slurmd starts (nvidia-smi mig -cgi PROFILES -C; they do \
               not survive a reboot), or turn MIG off.";
    let lint = Lint::error("mig", cause).at(group.place());
    lint.slurm_says(said).fix(fix)
}

/// slurmd reports what these files cannot give, so the node reads others.
fn other_files<'a>(group: &NodeGroup<'a>, listing: &SlurmdListing) -> Option<Lint<'a>> {
    let fix = "Give the node the same slurm.conf and gres.conf as the controller, then restart \
               its slurmd and slurmctld.";
    let mut reported = listing.gpus.iter().filter_map(|gpu| gpu.kind.as_deref());
    if let Some(first) = group.gpu_types().next()
        && let Some(kind) = reported.find(|kind| group.gpu_types().all(|own| own != *kind))
    {
        let expected = group.gpu_types().find(|own| own.eq_ignore_ascii_case(kind));
        let cause = format!(
            "slurmd reports the type {kind}, but slurm.conf has {}, and slurmctld compares types \
             exactly, letter case included. The node seems to read another gres.conf.",
            expected.unwrap_or(first)
        );
        let lint = Lint::error("reported-type", cause).at(group.place());
        return Some(lint.slurm_says(STEP_FAILS).fix(fix));
    }
    let found = listing.gpus.len() as u64;
    let count = total(&group.wanted_gpus);
    if found >= count || group.detects() {
        return None;
    }
    let cause = format!(
        "slurmd reports {} where these files give {count}. The node seems to read another \
         gres.conf.",
        gpus(found)
    );
    let lint = Lint::error("count", cause).at(group.place()).fix(fix);
    Some(lint.slurm_says(format!("{COUNT_TOO_LOW} ({found} < {count})")))
}
