//! The configuration against the GPUs that a node really has.

use std::collections::BTreeMap;

use libpower::gres::GpuModel;
use libpower::gres::autodetect::short_type;
use slurm::conf::settings::AutoDetect;
use slurm::device_order::detected::{Detector, minor_of};
use slurm::device_order::merge::{
    Device, Merged, merge_detected, repeated_file, without_detection,
};
use slurm::gres::{Wanted, total, write_gres};

use super::autodetect::COUNT_TOO_LOW;
use super::cards::against_cards;
use super::cluster::{Cluster, Group, NodeId};
use super::finding::{Fault, Faults};
use super::gpus;
use super::gres_edits::{declare, recount, respell};
use crate::evidence::{Complaint, Hardware};

pub fn check<'a>(cluster: &Cluster<'a>, group: &Group<'a>, node: NodeId, faults: &mut Faults<'a>) {
    let evidence = cluster.input.evidence;
    let hardware = evidence.hardware.get(cluster.name(node));
    let listing = evidence.slurmd.get(cluster.name(node));
    if let Some(failure) = hardware
        .and_then(|hardware| hardware.failure.as_ref())
        .filter(|_| !group.wanted_gpus.is_empty())
    {
        let fault = Fault::error(
            "driver",
            format!("The driver does not show all of the node's GPUs: {failure}"),
        )
        .at(group.place());
        return faults.add(
            &[node],
            fault.slurm_says(COUNT_TOO_LOW).fix(
                "Look for Xid errors in dmesg, reload the driver or reboot, and then restart \
                 slurmd.",
            ),
        );
    }
    // GPUs that the files already lose would only be counted missing a second time.
    let settled = group.sound && !faults.explains(node);
    let detection_fails = listing.is_some_and(|listing| {
        listing.complaints.iter().any(|complaint| {
            matches!(
                complaint,
                Complaint::BuiltWithoutLibrary | Complaint::LibraryUnusable
            )
        })
    });
    let detector = match group.autodetect {
        _ if detection_fails => None,
        AutoDetect::Nvml | AutoDetect::Full => Some(Detector::Nvml),
        AutoDetect::Nvidia => Some(Detector::Proc),
        AutoDetect::Off | AutoDetect::OtherVendor(_) => None,
    };
    let found = match (hardware, detector, listing) {
        (Some(hardware), Some(detector), _)
            if !hardware.slices_unknown || detector == Detector::Proc =>
        {
            let system = detector.list(&hardware.gpus);
            let merged = merge_detected(&as_in_dev(&group.configured, hardware), &system);
            let mut found = if settled {
                detection(group, &merged, &system)
            } else {
                Vec::new()
            };
            found.extend(against_cards(
                group,
                &merged.devices,
                &system,
                hardware,
                settled && found.is_empty(),
            ));
            found
        }
        (Some(hardware), None, _) if settled && group.wanted_gpus.is_empty() => {
            undeclared(group, &Detector::Nvml.list(&hardware.gpus))
                .into_iter()
                .collect()
        }
        (Some(hardware), None, _) => against_cards(
            group,
            &without_detection(&group.configured),
            &[],
            hardware,
            settled,
        ),
        (_, _, Some(listing)) if settled && group.detects() && !detection_fails => {
            let system = [listing.gpus.clone(), listing.ignored.clone()].concat();
            detection(group, &merge_detected(&group.configured, &system), &system)
        }
        _ => Vec::new(),
    };
    for fault in found {
        faults.add(&[node], fault);
    }
}

/// Names each file as detection would. Without minor numbers, only the number of files is comparable.
fn as_in_dev(configured: &[Device], hardware: &Hardware) -> Vec<Device> {
    let minors_known = hardware.gpus.iter().all(|gpu| gpu.minor.is_some());
    let renamed = |device: &Device| {
        let file = device.file.as_ref().and_then(|file| match minor_of(file) {
            Some(minor) if minors_known || (minor.0 as usize) < hardware.gpus.len() => {
                Some(format!("/dev/nvidia{minor}"))
            }
            Some(_) => Some(file.clone()),
            // A slice's cap files cannot be told from nvidia-smi's output.
            None => (!file.contains("nvidia-cap")).then(|| file.clone()),
        });
        Device {
            file,
            ..device.clone()
        }
    };
    configured.iter().map(renamed).collect()
}

fn tally<'d>(kinds: impl Iterator<Item = Option<&'d str>>) -> Vec<Wanted> {
    let mut counts = BTreeMap::new();
    for kind in kinds {
        *counts.entry(kind).or_default() += 1;
    }
    counts
        .into_iter()
        .map(|(kind, count)| Wanted {
            kind: kind.map(str::to_owned),
            count,
        })
        .collect()
}

/// The detected types of some merged devices.
fn real_types(devices: &[Device], system: &[Device]) -> Vec<Wanted> {
    tally(
        devices
            .iter()
            .filter_map(|device| device.detected)
            .map(|at| system[at].kind.as_deref()),
    )
}

fn undeclared<'a>(group: &Group<'a>, system: &[Device]) -> Option<Fault<'a>> {
    let short: Vec<Option<String>> = system
        .iter()
        .map(|device| device.kind.as_deref().map(short_type))
        .collect();
    let value = write_gres("gpu", &tally(short.iter().map(Option::as_deref)));
    let cause = |finder| {
        format!(
            "{finder} {}, but the node's line in slurm.conf has no Gres=gpu, so they are ignored \
             and none can be scheduled.",
            gpus(system.len())
        )
    };
    match (system.is_empty(), group.detects()) {
        (true, _) => None,
        (_, true) => Some(declare(
            group,
            Fault::error("undeclared", cause("AutoDetect finds")),
            &value,
        )),
        (_, false) => {
            let fault = Fault::warning("undeclared", cause("The driver shows")).at(group.place());
            Some(fault.fix(format!(
                "Add Gres={value} to the NodeName line, and AutoDetect=nvml or their File= to \
                 gres.conf."
            )))
        }
    }
}

/// What AutoDetect will miss or leave over.
fn detection<'a>(group: &Group<'a>, merged: &Merged, system: &[Device]) -> Vec<Fault<'a>> {
    if group.wanted_gpus.is_empty() {
        return undeclared(group, system).into_iter().collect();
    }
    let mut spare = real_types(&merged.ignored, system);
    let mut found = Vec::new();
    for missing in tally(merged.missing.iter().map(|device| device.kind.as_deref())) {
        let same = |each: &&Wanted| {
            each.kind.as_ref().map(|kind| kind.to_lowercase())
                == missing.kind.as_ref().map(|kind| kind.to_lowercase())
        };
        let Some(each) = group.wanted_gpus.iter().find(same) else {
            continue;
        };
        let present = each.count.saturating_sub(missing.count);
        let fault = match (&each.kind, present) {
            (Some(kind), 0) if !spare.is_empty() => {
                let model = GpuModel::from_spelling(kind);
                let alike = spare.iter().position(|other| {
                    model.matches(&GpuModel::from_spelling(
                        other.kind.as_deref().unwrap_or_default(),
                    ))
                });
                unmatched_type(
                    group,
                    kind,
                    &spare.remove(alike.unwrap_or(0)),
                    alike.is_some(),
                )
            }
            _ => too_few(group, each, present, &spare),
        };
        let count = total(&group.wanted_gpus);
        found.push(fault.at(group.gres).slurm_says(format!(
            "{COUNT_TOO_LOW} ({} < {count})",
            merged.devices.len()
        )));
    }
    if let Some(file) = repeated_file(&merged.devices).and_then(|device| device.file.as_ref()) {
        let fault = Fault::error(
            "device-file",
            format!(
                "gres.conf gives {file} a type that AutoDetect does not confirm, and AutoDetect \
                 adds the same file under another, which stops slurmd."
            ),
        );
        found.push(
            fault
                .at(group.gres)
                .slurm_says("gpu duplicate device file name")
                .fix("Give the file's line the type of the GPU behind it."),
        );
    }
    // A GPU that is kept on trust stands for one of those left over.
    let on_trust = merged
        .devices
        .iter()
        .filter(|device| device.detected.is_none())
        .count();
    if found.is_empty() && merged.ignored.len() > on_trust {
        let fault = Fault::warning(
            "unused-gpus",
            format!(
                "AutoDetect finds {} beyond Gres={}, so Slurm ignores {}.",
                gpus(merged.ignored.len() - on_trust),
                write_gres("gpu", &group.wanted_gpus),
                write_gres("gpu", &spare)
            ),
        )
        .at(group.gres)
        .slurm_says("The following autodetected GPUs are being ignored")
        .fix("Add them to Gres=, unless they are held back on purpose.");
        found.push(
            match (&group.wanted_gpus[..], real_types(&merged.devices, system)) {
                ([each], used)
                    if used.len() == 1
                        && spare.len() == 1
                        && used[0].kind == spare[0].kind
                        && group.lines.records("gpu").is_empty() =>
                {
                    recount(group, fault, "gpu", each, system.len() as u64)
                }
                _ => fault,
            },
        );
    }
    found
}

fn unmatched_type<'a>(
    group: &Group<'a>,
    kind: &str,
    detected: &Wanted,
    same_model: bool,
) -> Fault<'a> {
    let name = detected.kind.as_deref().unwrap_or("untyped");
    let meant = short_type(name);
    let verdict = if same_model {
        "names the right model, but is not a substring of"
    } else {
        "is not part of"
    };
    let fault = Fault::error(
        "type-not-detected",
        format!(
            "The type {kind} {verdict} the detected name {name}, so AutoDetect matches no GPU to \
             it."
        ),
    );
    if !same_model && GpuModel::from_spelling(kind).mig_profile().is_some() {
        return fault.fix(format!(
            "Create the MIG slices again (they do not survive a reboot), or write gpu:{meant}:{} \
             in Gres=.",
            detected.count
        ));
    }
    let fault = respell(
        group,
        fault.fix(format!(
            "Write the type as {meant}, or any other part of {name}, in slurm.conf and gres.conf."
        )),
        kind,
        &meant,
    );
    let written = group
        .lines
        .records("gpu")
        .into_iter()
        .filter_map(|record| record.kind);
    written
        .filter(|own| own.value == kind)
        .fold(fault, |fault, own| fault.set(own, &meant))
}

fn too_few<'a>(group: &Group<'a>, each: &Wanted, present: u64, spare: &[Wanted]) -> Fault<'a> {
    let is_slice = each
        .kind
        .as_deref()
        .is_some_and(|kind| GpuModel::from_spelling(kind).mig_profile().is_some());
    let label = |count| {
        write_gres(
            "gpu",
            &[Wanted {
                kind: each.kind.clone(),
                count,
            }],
        )
    };
    let (what, restore) = if is_slice {
        ("MIG slices", "Create the missing slices again")
    } else {
        ("GPUs", "Find out why a GPU is missing (nvidia-smi, dmesg)")
    };
    let besides = if spare.is_empty() {
        String::new()
    } else {
        format!(
            " It also has {}, which that type does not match.",
            write_gres("gpu", spare)
        )
    };
    let fault = Fault::error(
        if is_slice { "mig" } else { "missing-gpus" },
        format!(
            "slurm.conf has {}, but the node has only {present} of these {} {what}.{besides}",
            label(each.count),
            each.count
        ),
    );
    if present == 0 {
        return fault.fix(format!("{restore}, and restart slurmd."));
    }
    let fault = fault.fix(format!(
        "{restore}, or write {} in Gres= and restart slurmctld.",
        label(present)
    ));
    recount(group, fault, "gpu", each, present)
}
