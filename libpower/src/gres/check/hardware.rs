//! The configuration against the GPUs that a node really has.

use std::collections::BTreeMap;

use super::autodetect::COUNT_TOO_LOW;
use super::cluster::{Cluster, Group, NodeId};
use super::counts::{declare, recount, respell};
use super::finding::{Fault, Faults, Severity};
use super::gpus;
use crate::gres::GpuModel;
use crate::gres::config::{AutoDetect, paths};
use crate::gres::detected::{Detector, minor_of};
use crate::gres::evidence::{Complaint, Hardware};
use crate::gres::merge::{Device, Merged, merge_detected, repeated_file, without_detection};
use crate::gres::spec::{Wanted, autodetect_accepts, detected_type, total, write_gres};
use crate::gres::syntax::Pair;
use crate::hostlist;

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
        return faults.add(&[node], fault.slurm_says(COUNT_TOO_LOW).fix("Look for Xid errors in dmesg, reload the driver or reboot, and then restart slurmd."));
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

/// A short type that AutoDetect accepts for a device: `h100` or `1g.10gb`.
fn short_type(detected: &str) -> String {
    let model = GpuModel::from_spelling(detected);
    let short = model
        .mig_profile()
        .map_or_else(|| detected_type(&model.family().to_string()), str::to_owned);
    if !short.is_empty() && autodetect_accepts(&short, detected) {
        short
    } else {
        detected.to_owned()
    }
}

fn undeclared<'a>(group: &Group<'a>, system: &[Device]) -> Option<Fault<'a>> {
    let short: Vec<Option<String>> = system
        .iter()
        .map(|device| device.kind.as_deref().map(short_type))
        .collect();
    let value = write_gres("gpu", &tally(short.iter().map(Option::as_deref)));
    let cause = |finder| {
        format!(
            "{finder} {}, but the node's line in slurm.conf has no Gres=gpu, so they are ignored and none can be scheduled.",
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
            Some(fault.fix(format!("Add Gres={value} to the NodeName line, and AutoDetect=nvml or their File= to gres.conf.")))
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
                "gres.conf gives {file} a type that AutoDetect does not confirm, and AutoDetect adds the same file under another, which stops slurmd."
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
            "The type {kind} {verdict} the detected name {name}, so AutoDetect matches no GPU to it."
        ),
    );
    if !same_model && GpuModel::from_spelling(kind).mig_profile().is_some() {
        return fault.fix(format!("Create the MIG slices again (they do not survive a reboot), or write gpu:{meant}:{} in Gres=.", detected.count));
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

/// The final list of devices against the cards behind its files.
fn against_cards<'a>(
    group: &Group<'a>,
    devices: &[Device],
    system: &[Device],
    hardware: &Hardware,
    count_them: bool,
) -> Vec<Fault<'a>> {
    let records = group.lines.records("gpu");
    let file_pair = |device: &Device| device.record.and_then(|record| records[record].any_file());
    let minors_known = hardware.gpus.iter().all(|gpu| gpu.minor.is_some());
    let one_model = hardware
        .gpus
        .windows(2)
        .all(|two| two[0].name == two[1].name);
    let minor = |device: &Device| {
        paths(device.file.as_deref()?)
            .iter()
            .find_map(|path| minor_of(path))
    };
    let card = |device: &Device| {
        hardware
            .gpus
            .iter()
            .find(|gpu| gpu.minor.is_some() && gpu.minor == minor(device))
    };
    let mut found = Vec::new();

    let mut minors: Vec<_> = devices.iter().filter_map(minor).collect();
    minors.sort();
    minors.dedup();
    let absent = match minors_known {
        true => devices
            .iter()
            .find(|device| minor(device).is_some() && card(device).is_none()),
        false => devices
            .iter()
            .rfind(|device| file_pair(device).is_some())
            .filter(|_| minors.len() > hardware.gpus.len()),
    };
    if let Some(device) = absent.filter(|_| count_them) {
        let which = if minors_known {
            format!(
                ", and none is {}",
                device.file.as_deref().unwrap_or_default()
            )
        } else {
            String::new()
        };
        let fault = Fault::error("missing-gpus", format!("gres.conf lists {} device files, but the node has {}{which}. slurmd stops if a file does not exist, and jobs get a dead GPU if it does.", minors.len(), gpus(hardware.gpus.len())))
            .slurm_says("fatal: can't stat gres.conf file")
            .fix("Find out why the GPU is missing (nvidia-smi, dmesg), or remove it from File= and Gres=.");
        return vec![
            fault
                .at(file_pair(device).or(group.gres))
                .related(group.gres),
        ];
    }
    if count_them && system.is_empty() && !minors.is_empty() && minors.len() < hardware.gpus.len() {
        // A card of another model is most likely the console's.
        let fault = Fault::new(
            if one_model {
                Severity::Warning
            } else {
                Severity::Advice
            },
            "unused-gpus",
            format!(
                "The node has {}, but Slurm is given only {} of them.",
                gpus(hardware.gpus.len()),
                minors.len()
            ),
        );
        found.push(
            fault
                .at(group.gres)
                .fix("Add the others to File= and Gres=, unless they are held back on purpose."),
        );
    }
    let mut misnamed = Vec::new();
    for device in devices {
        let behind = card(device).or(hardware
            .gpus
            .first()
            .filter(|_| one_model && minor(device).is_some()));
        let real = device
            .detected
            .and_then(|at| system[at].kind.clone())
            .or(behind.map(|gpu| detected_type(&gpu.name)));
        let is_whole = device
            .file
            .as_deref()
            .is_some_and(|file| !file.contains("nvidia-cap"));
        let partitioned = |gpu: &crate::gres::DetectedGpu| !gpu.slices.is_empty();
        let hides_slices = is_whole
            && if minors_known {
                behind.is_some_and(partitioned)
            } else {
                hardware.gpus.iter().filter(|gpu| !partitioned(gpu)).count() < devices.len()
                    && hardware.gpus.iter().any(partitioned)
            };
        if hides_slices
            && count_them
            && system.iter().all(|device| {
                device
                    .file
                    .as_deref()
                    .is_none_or(|file| !file.contains("nvidia-cap"))
            })
        {
            let fault = Fault::warning(
                "mig",
                "A GPU is split into MIG slices, but Slurm hands it out as a whole GPU, of which a job can use one slice at most.",
            );
            found.push(
                fault
                    .at(file_pair(device).or(group.gres))
                    .fix("Use AutoDetect=nvml and list the slices in Gres=, or turn MIG off."),
            );
        }
        if let Some(pair) = device
            .kind
            .clone()
            .zip(real)
            .filter(|pair| !misnamed.contains(pair))
        {
            found.extend(wrong_model(
                group,
                &pair.0,
                &pair.1,
                device.detected.is_some(),
            ));
            misnamed.push(pair);
        }
    }
    let indices: Option<Vec<u32>> = devices
        .iter()
        .map(|device| {
            card(device)
                .filter(|gpu| gpu.slices.is_empty())
                .map(|gpu| gpu.index.0)
        })
        .collect();
    found.extend(indices.and_then(|indices| {
        other_order(
            group,
            devices,
            &indices,
            records
                .first()
                .filter(|_| records.len() == 1)
                .and_then(|record| record.file),
        )
    }));
    found
}

/// A type that Slurm accepts for a GPU that is something else.
fn wrong_model<'a>(
    group: &Group<'a>,
    kind: &str,
    real: &str,
    by_substring: bool,
) -> Option<Fault<'a>> {
    let (named, model) = (GpuModel::from_spelling(kind), GpuModel::from_spelling(real));
    let slice_as_whole =
        named.is_known_model() && named.mig_profile().is_none() && model.mig_profile().is_some();
    if !named.contradicts(&model) && !slice_as_whole {
        return None;
    }
    let how = if by_substring {
        "AutoDetect accepts any substring of the name"
    } else {
        "Slurm takes a type with File= on trust"
    };
    let fault = Fault::warning(
        "wrong-model",
        format!(
            "The type is {kind}, but the device is {real}. {how}, so jobs that ask for {kind} get something else."
        ),
    );
    Some(fault.at(group.gres).fix(format!(
        "Write the type as {} in slurm.conf and gres.conf.",
        short_type(real)
    )))
}

/// `indices` holds NVML's index for each of Slurm's.
fn other_order<'a>(
    group: &Group<'a>,
    devices: &[Device],
    indices: &[u32],
    only_file: Option<Pair<'a>>,
) -> Option<Fault<'a>> {
    let position = (0..indices.len()).find(|at| indices[*at] as usize != *at)?;
    let cause = format!(
        "Slurm's GPU order differs from NVML's: Slurm's index {position} is {}, which NVML and nvidia-smi number {}. Tools that read one index as the other watch the wrong card.",
        devices[position].file.as_deref()?,
        indices[position],
    );
    let first_file = group
        .lines
        .records("gpu")
        .iter()
        .find_map(|record| record.any_file());
    let place = first_file.or(group.autodetect_pair()).or(group.gres);
    if indices.is_sorted() {
        return Some(
            Fault::advice("gpu-order", cause)
                .at(place)
                .fix("A card is left out, which shifts the rest; have such tools use UUIDs."),
        );
    }
    let mut in_pci_order: Vec<_> = indices.iter().zip(devices).collect();
    in_pci_order.sort_by_key(|(index, _)| **index);
    let files = hostlist::compress(
        in_pci_order
            .iter()
            .filter_map(|(_, device)| device.file.as_ref()),
    );
    let fault = Fault::warning("gpu-order", cause).at(place);
    Some(match only_file.filter(|file| !group.detects() && paths(file.value).len() == devices.len()) {
        Some(file) => fault.fix(format!("Use AutoDetect=nvml, or list the files in PCI order: File={files}.")).set(file, &files),
        None => fault.fix(format!("Use AutoDetect=nvml with types that it detects, or AutoDetect=off with the files in PCI order: {files}.")),
    })
}
