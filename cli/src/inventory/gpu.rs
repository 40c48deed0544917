//! `gpupower gpu NODE:INDEX`.

use clap::Args;
use libpower::protocol::gpu_details::{GpuDetails, Workload};
use libpower::protocol::gpu_filter::{Assignment, GpuStatus};
use libpower::protocol::gpus::{GpuView, PartitionView};
use libpower::text::is_plain_name;
use libpower::units::GpuIndex;
use serde_json::{Value, json};

use crate::display::{list, or_dash, printable};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of};

#[derive(Args)]
pub struct GpuArgs {
    /// The node and the GPU's index as nvidia-smi shows it, such as n1:0
    #[arg(value_name = "NODE:INDEX", value_parser = address)]
    gpu: (String, GpuIndex),
}

fn address(text: &str) -> Result<(String, GpuIndex), &'static str> {
    let parts = text.split_once(':').filter(|(node, _)| is_plain_name(node));
    parts
        .and_then(|(node, index)| Some((node.to_owned(), GpuIndex(index.parse().ok()?))))
        .ok_or("write one node and one index, such as n1:0; `gpupower gpus` lists them")
}

pub fn run(source: &Source, GpuArgs { gpu: (node, index) }: GpuArgs) -> Result<Outcome, Failure> {
    let details = source.gpu(node, index)?;
    let has_faults = matches!(details.gpu.state, GpuStatus::Down | GpuStatus::Faulty);
    Ok(Outcome::new(&as_one_object(&details), describe(&details)).with_faults(has_faults))
}

/// The keys that `gpupower gpus` gives a GPU, with the others beside them.
fn as_one_object(details: &GpuDetails) -> Value {
    let mut all = json!(details);
    if let Some(fields) = all.as_object_mut()
        && let Some(Value::Object(listed)) = fields.remove("gpu")
    {
        fields.extend(listed);
        fields.insert("name".to_owned(), json!(details.gpu.model));
    }
    all
}

fn memory(mebibytes: Option<u64>) -> String {
    or_dash(mebibytes.map(|size| format!("{size} MiB")))
}

fn assignment(gpu: &GpuView) -> String {
    let usage = gpu.usage();
    let (assigned, all) = (usage.partitions_assigned, usage.partitions);
    match (gpu.assignment, &gpu.group) {
        (Assignment::None, _) => "unassigned".to_owned(),
        (Assignment::Whole, Some(group)) => format!("whole GPU, to {group}"),
        (Assignment::Whole, None) => "whole GPU".to_owned(),
        (Assignment::Shared, _) => "shared, by shards or MPS".to_owned(),
        (Assignment::Partitions, _) => format!("{assigned} of {all} partitions"),
    }
}

fn workload(workload: &Workload) -> String {
    let mut what = match workload.job_id {
        Some(id) => format!("job {id}"),
        None => format!("resource group {}", or_dash(workload.group.as_ref())),
    };
    if let Some(name) = &workload.name {
        what += &format!(" ({name})");
    }
    if let Some(user) = &workload.user {
        what += &format!(" of {user}");
    }
    format!("{}, {}", printable(&what), workload.state)
}

fn users(partition: &PartitionView) -> String {
    let mut users = Vec::from_iter(partition.jobs.iter().map(|id| format!("job {id}")));
    if let Some(name) = &partition.group {
        users.insert(0, format!("resource group {name}"));
    }
    if users.is_empty() {
        return "unassigned".to_owned();
    }
    users.join(", ")
}

fn describe(details: &GpuDetails) -> String {
    let gpu = &details.gpu;
    let mut limit = or_dash(gpu.limit_w);
    if let (Some(min), Some(max)) = (gpu.min_w, gpu.max_w) {
        limit += &format!(" (from {min} to {max})");
    }
    let device_file = details.minor.map(|minor| format!("/dev/nvidia{minor}"));
    let utilization = gpu.utilization_pct.map(|share| format!("{share}%"));
    let mut facts = vec![
        ("Name", gpu.model.clone()),
        ("UUID", gpu.uuid.clone()),
        ("Manufacturer", details.manufacturer.clone()),
        ("PCI location", or_dash(details.pci_bus_id.as_ref())),
        ("Device file", or_dash(device_file)),
        ("Driver", details.driver.clone()),
        ("Memory", memory(details.memory_mib)),
        ("MIG", or_dash(details.mig_mode.as_ref())),
        ("Limit", limit),
        ("Default limit", or_dash(gpu.default_w)),
        ("Site limit", or_dash(gpu.site_limit_w)),
        ("Draw", or_dash(gpu.draw_w)),
        ("Utilization", or_dash(utilization)),
        ("Profiles", list(&gpu.enforced_profiles)),
        ("State", gpu.state.to_string()),
        ("Assignment", assignment(gpu)),
    ];
    if let Some(limit) = gpu.module_limit_w {
        facts.push(("Grace module", format!("{limit}, with its CPU and memory")));
    }
    for each in &details.workloads {
        facts.push(("Workload", workload(each)));
    }
    if details.workloads.is_empty() {
        facts.push(("Workload", "none".to_owned()));
    }
    if let Some(setting) = &details.node_setting {
        facts.push(("Node setting", setting.clone()));
    }
    facts.extend(gpu.fault.clone().map(|fault| ("Fault", fault)));
    let mut text = format!("GPU {}:{}\n", gpu.node, gpu.index);
    for (name, value) in facts {
        text += &format!("  {name:<14}{value}\n");
    }
    if !gpu.partitions.is_empty() {
        let columns: [Column<PartitionView>; 7] = [
            ("PARTITION", |it| it.index.to_string()),
            ("PROFILE", |it| it.profile.clone()),
            ("MEMORY", |it| memory(it.memory_mib)),
            ("ENCODERS", |it| or_dash(it.encoders)),
            ("DECODERS", |it| or_dash(it.decoders)),
            ("UUID", |it| it.uuid.clone()),
            ("ASSIGNMENT", users),
        ];
        text += &format!("\n{}", table_of(&gpu.partitions, columns));
    }
    for notice in &details.notices {
        text += &format!("\n{}: {}\n", gpu.node, printable(notice));
    }
    text
}
