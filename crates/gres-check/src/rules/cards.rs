//! Slurm's final list of devices against the cards behind its files.

use libpower::gpu::DetectedGpu;
use libpower::gres::GpuModel;
use libpower::gres::autodetect::{detected_type, short_type};
use libpower::hostlist;
use slurm::conf::settings::paths;
use slurm::conf::syntax::Pair;
use slurm::device_order::detected::minor_of;
use slurm::device_order::merge::Device;

use super::cluster::Group;
use super::finding::{Fault, Severity};
use super::gpus;
use crate::evidence::Hardware;

/// `system` is what AutoDetect lists, if it runs. `count_them` is false once GPUs are known to be lost.
pub fn against_cards<'a>(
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
        let fault = Fault::error(
            "missing-gpus",
            format!(
                "gres.conf lists {} device files, but the node has {}{which}. slurmd stops if a \
                 file does not exist, and jobs get a dead GPU if it does.",
                minors.len(),
                gpus(hardware.gpus.len())
            ),
        )
        .slurm_says("fatal: can't stat gres.conf file")
        .fix(
            "Find out why the GPU is missing (nvidia-smi, dmesg), or remove it from File= and \
             Gres=.",
        );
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
    let is_slice = |device: &&Device| {
        device
            .file
            .as_deref()
            .is_some_and(|file| file.contains("nvidia-cap"))
    };
    let listed = devices.iter().filter(is_slice).count();
    let present: usize = hardware.gpus.iter().map(|gpu| gpu.slices.len()).sum();
    if count_them && listed > present && !hardware.slices_unknown {
        let fault = Fault::error(
            "mig",
            format!("gres.conf lists {listed} MIG slices, but the node has {present}."),
        )
        .at(devices
            .iter()
            .rfind(is_slice)
            .and_then(file_pair)
            .or(group.gres))
        .slurm_says("fatal: can't stat gres.conf file")
        .fix(
            "Create the slices again (they do not survive a reboot), or remove them from \
             gres.conf and Gres=.",
        );
        return vec![fault];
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
        let partitioned = |gpu: &DetectedGpu| !gpu.slices.is_empty();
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
                "A GPU is split into MIG slices, but Slurm hands it out as a whole GPU, of which \
                 a job can use one slice at most.",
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
            "The type is {kind}, but the device is {real}. {how}, so jobs that ask for {kind} get \
             something else."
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
        "Slurm's GPU order differs from NVML's: Slurm's index {position} is {}, which NVML and \
         nvidia-smi number {}. Tools that read one index as the other watch the wrong card.",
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
    Some(
        match only_file.filter(|file| !group.detects() && paths(file.value).len() == devices.len())
        {
            Some(file) => fault
                .fix(format!(
                    "Use AutoDetect=nvml, or list the files in PCI order: File={files}."
                ))
                .set(file, &files),
            None => fault.fix(format!(
                "Use AutoDetect=nvml with types that it detects, or AutoDetect=off with the files \
                 in PCI order: {files}."
            )),
        },
    )
}
