//! What `slurmd -G` says that the files do not.

use slurm::conf::settings::paths;
use slurm::gres::total;

use super::autodetect::COUNT_TOO_LOW;
use super::cluster::{Cluster, Group, NodeId};
use super::cores::{self, Layout, SPLIT_SOCKET};
use super::counts::STEP_FAILS;
use super::finding::{Fault, Faults};
use super::gpus;
use crate::evidence::{Complaint, SlurmdListing};

pub const AFFINITY_FIX: &str = "Set SlurmdParameters=l3cache_as_socket or numa_node_as_socket \
                                with a node line to match, or set AutoDetect=off for these nodes \
                                and list File= with whole sockets in Cores=.";

pub fn check<'a>(cluster: &Cluster<'a>, group: &Group<'a>, node: NodeId, faults: &mut Faults<'a>) {
    let Some(listing) = cluster.input.evidence.slurmd.get(cluster.name(node)) else {
        return;
    };
    for complaint in &listing.complaints {
        if !matches!(complaint, Complaint::Fatal(_)) || !faults.explains(node) {
            faults.add(&[node], explain(group, complaint));
        }
    }
    let written = group.lines.lines.iter().any(|line| line.cores.is_some());
    let layout = Layout::of(&group.line).filter(|_| group.detects() && !written);
    let judged = |set: &String| {
        Some((
            set.clone(),
            layout?.judge(&cores::parse(set)?, cluster.version)?,
        ))
    };
    if let Some((set, misfit)) = listing.cores.iter().find_map(judged) {
        let fault = Fault::new(
            misfit.severity,
            "cores",
            format!(
                "The GPU affinity that AutoDetect finds, cores {set}, {}.",
                misfit.cause
            ),
        )
        .at(group.autodetect_pair())
        .related(group.line.names)
        .slurm_says(format!(
            "gres/gpu GRES autodetected core affinity {set} {SPLIT_SOCKET}"
        ));
        faults.add(&[node], fault.fix(AFFINITY_FIX));
    }
    if !faults.explains(node)
        && group.sound
        && let Some(fault) = other_files(group, listing)
    {
        faults.add(&[node], fault);
    }
}

fn explain<'a>(group: &Group<'a>, complaint: &Complaint) -> Fault<'a> {
    let mode = group.autodetect.name();
    let none_found = format!("{COUNT_TOO_LOW} (0 < {})", total(&group.wanted_gpus));
    // GPUs with a File= register without detection.
    let needs_detection = group.configured.iter().any(|device| device.file.is_none());
    let undetected = |cause: String| match needs_detection {
        true => Fault::error("autodetect", cause + ", so it finds no GPU.")
            .slurm_says(none_found.clone()),
        false => Fault::warning(
            "autodetect",
            cause + ", so it detects nothing and takes gres.conf on trust.",
        ),
    };
    let records = group.lines.records("gpu");
    match complaint {
        Complaint::BuiltWithoutLibrary => undetected(format!(
            "gres.conf has AutoDetect={mode}, but this slurmd was built without {}",
            mode.to_uppercase()
        ))
        .at(group.autodetect_pair())
        .fix(
            "Install a slurmd built with that library, use AutoDetect=nvidia (24.11 and later), \
             or list File= by hand.",
        ),
        Complaint::LibraryUnusable => undetected(format!(
            "gres.conf has AutoDetect={mode}, but slurmd cannot load or start the driver's library"
        ))
        .at(group.autodetect_pair())
        .fix(
            "Install the GPU driver with its library (libnvidia-ml.so for NVML), check that it \
             answers, and restart slurmd.",
        ),
        Complaint::MissingFile(path) => {
            let files = group.lines.lines.iter().filter_map(|line| line.any_file());
            let file = files
                .into_iter()
                .find(|file| paths(file.value).contains(path));
            Fault::error(
                "device-file",
                format!(
                    "{path} does not exist when slurmd starts, so slurmd waits about 20 seconds \
                     and exits."
                ),
            )
            .at(file.unwrap_or(group.place()))
            .slurm_says(format!("fatal: can't stat gres.conf file {path}"))
            .fix(
                "Load the driver and create the device files before slurmd starts \
                 (nvidia-persistenced or nvidia-modprobe does), or remove the GPU from gres.conf \
                 and Gres=.",
            )
        }
        Complaint::CoresOrLinksDiffer => Fault::error(
            "cores",
            "Cores= or Links= in gres.conf differs from what AutoDetect finds for the same file, \
             so slurmd drops the GPU.",
        )
        .at(records
            .iter()
            .find_map(|record| record.cores.or(record.links))
            .unwrap_or(group.place()))
        .slurm_says(
            "This GPU specified in [slurm|gres].conf has mismatching Cores or Links from the \
             device found on the system",
        )
        .fix(
            "Remove Cores= and Links=, which AutoDetect supplies, or set AutoDetect=off for these \
             nodes.",
        ),
        Complaint::MigWithoutSlices => Fault::error(
            "mig",
            "A GPU is in MIG mode but has no slices, so it can run nothing.",
        )
        .at(group.place())
        .slurm_says("MIG mode is enabled, but no MIG devices were found")
        .fix(
            "Create the slices before slurmd starts (nvidia-smi mig -cgi PROFILES -C; they do not \
             survive a reboot), or turn MIG off.",
        ),
        Complaint::Fatal(why) => Fault::error(
            "slurmd-fatal",
            format!("slurmd stops on this node, for a reason that these files do not show: {why}"),
        )
        .at(group.place())
        .slurm_says(format!("fatal: {why}"))
        .fix("Check that the node has the same slurm.conf and gres.conf as these."),
    }
}

/// slurmd reports what these files cannot give, so the node reads others.
fn other_files<'a>(group: &Group<'a>, listing: &SlurmdListing) -> Option<Fault<'a>> {
    let declared = || {
        group
            .wanted_gpus
            .iter()
            .filter_map(|each| each.kind.as_deref())
    };
    let fix = "Give the node the same slurm.conf and gres.conf as the controller, then restart \
               its slurmd and slurmctld.";
    let mut reported = listing
        .gpus
        .iter()
        .filter_map(|device| device.kind.as_deref());
    if let Some(first) = declared().next()
        && let Some(kind) = reported.find(|kind| declared().all(|declared| declared != *kind))
    {
        let expected = declared()
            .find(|declared| declared.eq_ignore_ascii_case(kind))
            .unwrap_or(first);
        let fault = Fault::error(
            "reported-type",
            format!(
                "slurmd reports the type {kind}, but slurm.conf has {expected}, and slurmctld \
                 compares types exactly, letter case included. The node seems to read another \
                 gres.conf."
            ),
        );
        return Some(fault.at(group.place()).slurm_says(STEP_FAILS).fix(fix));
    }
    let (found, count) = (listing.gpus.len() as u64, total(&group.wanted_gpus));
    (found < count && !group.detects()).then(|| {
        Fault::error(
            "count",
            format!(
                "slurmd reports {} where these files give {count}. The node seems to read another \
                 gres.conf.",
                gpus(found)
            ),
        )
        .at(group.place())
        .slurm_says(format!("{COUNT_TOO_LOW} ({found} < {count})"))
        .fix(fix)
    })
}
