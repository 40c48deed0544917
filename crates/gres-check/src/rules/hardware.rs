//! The configuration against the GPUs that a node really has.

use libpower::gres::GpuModel;
use libpower::gres::autodetect::short_type;
use slurm::conf::settings::AutoDetect;
use slurm::detected::{Detector, Device, minor_of};
use slurm::device_order::merge::{Merged, merge_detected, repeated_file, without_detection};
use slurm::gres::{Wanted, count_types, total, write_gres};

use super::cards::Cards;
use super::cluster::NodeGroup;
use super::devices::{gres_item, is_slice_file, is_slice_type};
use super::finding::Severity;
use super::gres_edits::{declare, recount, respell};
use super::lint::{Lint, Lints};
use super::messages::COUNT_TOO_LOW;
use super::{ConfNodeId, gpus, listed_files, registered, slurmd};
use crate::evidence::{Hardware, SlurmdListing};

pub fn check<'a>(
    group: &NodeGroup<'a>,
    node: ConfNodeId,
    is_described: bool,
    lints: &mut Lints<'a>,
) {
    let evidence = group.cluster.input.evidence;
    let hardware = evidence.hardware.get(group.cluster.name(node));
    let listing = evidence.slurmd.get(group.cluster.name(node));
    if let Some(lint) = hardware.and_then(|it| driver_failure(group, it)) {
        return lints.add(&[node], lint);
    }
    if !is_described {
        return lints.extend(&[node], hardware.and_then(|it| too_few_cards(group, it)));
    }
    if group.sound && !lints.explains(node) {
        let whole = hardware.filter(|it| it.failure.is_none());
        if let Some(lint) = whole.and_then(|it| listed_files::check(group, it)) {
            if registered::has_own_copy(group) {
                lints.add(&[node], registered::not_described(group));
                return lints.extend(&[node], whole.and_then(|it| too_few_cards(group, it)));
            }
            lints.add(&[node], lint);
        }
    }
    // GPUs that the files already lose would only be counted missing a second time.
    let check_counts = group.sound && !lints.explains(node);
    let detects = group.detects() && !listing.is_some_and(SlurmdListing::detection_fails);
    let detector = match group.autodetect {
        AutoDetect::Nvml | AutoDetect::Full if detects => Some(Detector::Nvml),
        AutoDetect::Nvidia if detects => Some(Detector::Proc),
        _ => None,
    };
    let found = match (hardware, detector, listing) {
        (Some(hardware), Some(detector), _)
            if hardware.names_its_slices() || detector == Detector::Proc =>
        {
            with_autodetect(group, hardware, detector, check_counts)
        }
        (Some(hardware), Some(_), None) if check_counts && group.wanted_gpus.is_empty() => {
            let slices = vec![Device::default(); hardware.device_count().unwrap_or(0)];
            Vec::from_iter(undeclared(group, &slices))
        }
        (Some(hardware), Some(_), None) if check_counts => {
            Vec::from_iter(too_few_cards(group, hardware))
        }
        (Some(hardware), None, _) => without_autodetect(group, hardware, check_counts),
        (_, _, Some(listing)) if check_counts && detects => {
            let system = [listing.gpus.clone(), listing.ignored.clone()].concat();
            detection(group, &merge_detected(&group.configured, &system), &system)
        }
        _ => Vec::new(),
    };
    lints.extend(&[node], found);
    if hardware.is_some_and(|it| it.unnamed_slices.values().any(|count| *count == Some(0)))
        && !group.wanted_gpus.is_empty()
        && !lints.explains(node)
    {
        lints.add(&[node], slurmd::mig_without_slices(group));
    }
}

fn driver_failure<'a>(group: &NodeGroup<'a>, hardware: &Hardware) -> Option<Lint<'a>> {
    let failure = hardware.failure.as_ref()?;
    let is_another_maker_s = matches!(group.autodetect.name(), "rsmi" | "oneapi" | "nrt");
    if group.wanted_gpus.is_empty() || is_another_maker_s {
        return None;
    }
    let cause = format!("The driver does not show all of the node's GPUs: {failure}");
    let shown = hardware.device_count().unwrap_or(0) as u64;
    let lint = if shown >= total(&group.wanted_gpus) {
        Lint::advice("driver", cause).fix(
            "The others are enough for Gres=. Nothing needs to change, if Slurm is not given that card.",
        )
    } else if group.shows_its_gpus && failure.starts_with("No devices") {
        Lint::warning("driver", cause).fix(
            "Slurm has the node's GPUs, and a job sees only its own. Run nvidia-smi again outside any job.",
        )
    } else {
        let fix = if failure.contains("mismatch") {
            "The driver was upgraded while its old module was loaded. Reboot, or reload the module and restart slurmd."
        } else if failure.contains("libnvidia-ml") {
            "Install the driver's libnvidia-ml.so, and then restart slurmd."
        } else {
            "Look for Xid errors in dmesg, reload the driver or reboot, and then restart slurmd."
        };
        Lint::error("driver", cause)
            .slurm_says(COUNT_TOO_LOW)
            .fix(fix)
    };
    Some(lint.at(group.place()))
}

/// Compares the counts alone, where the types cannot be compared.
fn too_few_cards<'a>(group: &NodeGroup<'a>, hardware: &Hardware) -> Option<Lint<'a>> {
    let (present, count) = (hardware.device_count()? as u64, total(&group.wanted_gpus));
    if present >= count {
        return None;
    }
    let all = Wanted { kind: None, count };
    let each = if let [only] = &group.wanted_gpus[..] {
        only
    } else {
        &all
    };
    let lint = too_few(group, each, present, &[]).at(group.gres);
    Some(lint.slurm_says(format!("{COUNT_TOO_LOW} ({present} < {count})")))
}

fn with_autodetect<'a>(
    group: &NodeGroup<'a>,
    hardware: &Hardware,
    detector: Detector,
    check_counts: bool,
) -> Vec<Lint<'a>> {
    let system = &detector.list(&hardware.gpus);
    let merged = merge_detected(&as_in_dev(&group.configured, hardware), system);
    let mut found = Vec::new();
    if check_counts {
        found = detection(group, &merged, system);
    }
    let cards = Cards {
        group,
        devices: &merged.devices,
        system,
        hardware,
    };
    found.extend(cards.check(check_counts && found.is_empty()));
    found
}

fn without_autodetect<'a>(
    group: &NodeGroup<'a>,
    hardware: &Hardware,
    check_counts: bool,
) -> Vec<Lint<'a>> {
    if check_counts && group.wanted_gpus.is_empty() {
        return Vec::from_iter(undeclared(group, &Detector::Nvml.list(&hardware.gpus)));
    }
    let cards = Cards {
        group,
        devices: &without_detection(&group.configured),
        system: &[],
        hardware,
    };
    cards.check(check_counts)
}

/// Names each file as AutoDetect would. Without minor numbers, only their count can be compared.
fn as_in_dev(configured: &[Device], hardware: &Hardware) -> Vec<Device> {
    let mut devices = configured.to_vec();
    for device in &mut devices {
        let Some(file) = &device.file else { continue };
        match minor_of(file) {
            Some(minor) if hardware.knows_minors() || (minor.0 as usize) < hardware.gpus.len() => {
                device.file = Some(format!("/dev/nvidia{minor}"));
            }
            // nvidia-smi does not show a slice's files.
            None if is_slice_file(file) => device.file = None,
            _ => {}
        }
    }
    devices
}

/// The detected types of some merged devices.
fn real_types(devices: &[Device], system: &[Device]) -> Vec<Wanted> {
    let detected = devices.iter().filter_map(|device| device.detected);
    count_types(detected.map(|at| system[at].kind.as_deref()))
}

fn undeclared<'a>(group: &NodeGroup<'a>, system: &[Device]) -> Option<Lint<'a>> {
    if system.is_empty() {
        return None;
    }
    let short = Vec::from_iter(system.iter().map(|it| it.kind.as_deref().map(short_type)));
    let value = write_gres("gpu", &count_types(short.iter().map(Option::as_deref)));
    let ignored = format!(
        "{}, but the node's line in slurm.conf has no Gres=gpu, so they are ignored and none can \
         be scheduled.",
        gpus(system.len())
    );
    // One card on a node without GPU jobs is most likely there to drive the console.
    let is_for_console = system.len() == 1;
    let detects_for_others = !group.cluster.owners_of("gpu").is_empty()
        && !group.cluster.is_named_in_gres_conf(group.nodes[0]);
    if group.detects() && !(is_for_console && detects_for_others) {
        let lint = Lint::error("undeclared", format!("AutoDetect finds {ignored}"));
        return Some(declare(group, lint, &value));
    }
    let severity = if is_for_console {
        Severity::Advice
    } else {
        Severity::Warning
    };
    let lint = Lint::new(
        severity,
        "undeclared",
        format!("The driver shows {ignored}"),
    );
    let files = if group.detects() {
        ""
    } else {
        ", and a line with their File= to gres.conf"
    };
    Some(lint.at(group.place()).fix(format!(
        "Unless they are left out on purpose, add Gres={value} to the NodeName line{files}."
    )))
}

/// What AutoDetect will miss or leave over.
fn detection<'a>(group: &NodeGroup<'a>, merged: &Merged, system: &[Device]) -> Vec<Lint<'a>> {
    if group.wanted_gpus.is_empty() {
        return undeclared(group, system).into_iter().collect();
    }
    let mut spare = real_types(&merged.ignored, system);
    let mut found = Vec::new();
    for missing in count_types(merged.missing.iter().map(|device| device.kind.as_deref())) {
        let kind = missing.kind.as_deref().map(str::to_lowercase);
        let mut wanted = group.wanted_gpus.iter();
        let Some(each) = wanted.find(|it| it.kind.as_deref().map(str::to_lowercase) == kind) else {
            continue;
        };
        let present = each.count.saturating_sub(missing.count);
        let lint = match (&each.kind, present) {
            (Some(kind), 0) if !spare.is_empty() => unmatched_type(group, kind, &mut spare),
            _ => too_few(group, each, present, &spare),
        };
        let (reported, count) = (merged.devices.len(), total(&group.wanted_gpus));
        let said = format!("{COUNT_TOO_LOW} ({reported} < {count})");
        found.push(lint.at(group.gres).slurm_says(said));
    }
    if let Some(file) = repeated_file(&merged.devices).and_then(|device| device.file.as_ref()) {
        let cause = format!(
            "gres.conf gives {file} a type that AutoDetect does not confirm, and AutoDetect adds \
             the same file under another, which stops slurmd."
        );
        let lint = Lint::error("device-file", cause)
            .slurm_says("gpu duplicate device file name")
            .fix("Give the file's line the type of the GPU behind it.");
        found.push(lint.at(group.gres));
    }
    if found.is_empty() {
        found.extend(left_over(group, merged, system));
    }
    found
}

fn left_over<'a>(group: &NodeGroup<'a>, merged: &Merged, system: &[Device]) -> Option<Lint<'a>> {
    // A configured GPU that Slurm keeps without detecting it stands for one of those left over.
    let undetected = merged.devices.iter().filter(|it| it.detected.is_none());
    let extra = merged.ignored.len().saturating_sub(undetected.count());
    if extra == 0 {
        return None;
    }
    let spare = &real_types(&merged.ignored, system)[..];
    let cause = format!(
        "AutoDetect finds {} beyond Gres={}, so Slurm ignores {}.",
        gpus(extra),
        write_gres("gpu", &group.wanted_gpus),
        write_gres("gpu", spare)
    );
    let lint = Lint::advice("unused-gpus", cause)
        .at(group.gres)
        .slurm_says("The following autodetected GPUs are being ignored")
        .fix("Add them to Gres=, unless they are held back on purpose.");
    Some(lint)
}

/// Takes the detected type that `kind` most likely stands for out of `spare`, which is not empty.
fn unmatched_type<'a>(group: &NodeGroup<'a>, kind: &str, spare: &mut Vec<Wanted>) -> Lint<'a> {
    let model = GpuModel::from_spelling(kind);
    let same_model = spare.iter().position(|other| {
        let other = other.kind.as_deref().unwrap_or_default();
        model.matches(&GpuModel::from_spelling(other))
    });
    let detected = spare.remove(same_model.unwrap_or(0));
    let name = detected.kind.as_deref().unwrap_or("untyped");
    let meant = short_type(name);
    let verdict = match same_model {
        Some(_) => "names the right model, but is not a substring of",
        None => "is not part of",
    };
    let cause = format!(
        "The type {kind} {verdict} the detected name {name}, so AutoDetect matches no GPU to it."
    );
    let lint = Lint::error("type-not-detected", cause);
    if same_model.is_none() && is_slice_type(kind) {
        return lint.fix(format!(
            "Create the MIG slices again (they do not survive a reboot), or write gpu:{meant}:{} \
             in Gres=.",
            detected.count
        ));
    }
    let fix = format!(
        "Write the type as {meant}, or any other part of {name}, in slurm.conf and gres.conf."
    );
    let mut lint = respell(group, lint.fix(fix), kind, &meant);
    for record in group.lines.records("gpu") {
        if let Some(own) = record.kind
            && own.value == kind
        {
            lint = lint.set(own, &meant);
        }
    }
    lint
}

fn too_few<'a>(group: &NodeGroup<'a>, each: &Wanted, present: u64, spare: &[Wanted]) -> Lint<'a> {
    let kind = each.kind.as_deref();
    let is_slice = kind.is_some_and(is_slice_type);
    let (what, restore) = if is_slice {
        ("MIG slices", "Create the missing slices again")
    } else {
        ("GPUs", "Find out why a GPU is missing (nvidia-smi, dmesg)")
    };
    let mut cause = format!(
        "slurm.conf has {}, but the node has only {present} of these {} {what}.",
        gres_item("gpu", kind, each.count),
        each.count
    );
    if !spare.is_empty() {
        let spare = write_gres("gpu", spare);
        cause += &format!(" It also has {spare}, which that type does not match.");
    }
    let lint = Lint::error(if is_slice { "mig" } else { "missing-gpus" }, cause);
    if present == 0 {
        return lint.fix(format!("{restore}, and restart slurmd."));
    }
    let lowered = gres_item("gpu", kind, present);
    let fix = format!("{restore}, or write {lowered} in Gres= and restart slurmctld.");
    recount(group, lint.fix(fix), "gpu", each, present)
}
