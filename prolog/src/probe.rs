//! `gpupower-hook probe`: what NVML says about this node. It only reads.

use host::config::Config;
use libpower::converge::LoadDetail;
use libpower::gpu::{Gpu, Inventory};
use libpower::profile::ProfileSet;
use libpower::text::count;
use libpower::units::Milliwatts;
use serde_json::{Value, json};

use crate::mapping::SlurmOrder;
use crate::node::NodeContext;
use crate::nvml::Driver;
use crate::outcome::{HookError, Status, print};

fn watts(power: Option<Milliwatts>) -> Option<f64> {
    power.map(|power| f64::from(power.0) / 1000.0)
}

fn describe(driver: &Driver, gpu: &Gpu, order: &SlurmOrder) -> Value {
    let reading = driver.read(gpu);
    let shown = reading.as_ref().copied().unwrap_or_default();
    let counters = driver.counters(gpu);
    let mig_inventory = driver.mig_inventory(gpu, None).unwrap_or_default();

    let listed = order.iter().flatten().enumerate();
    let slurm_indices = listed.filter(|(_, it)| matches!(it, Some(it) if it.gpu_uuid == gpu.uuid));
    let offered = gpu.profiles.iter().map(|profile| {
        json!({"id": profile.id, "name": profile.id.to_string(), "priority": profile.priority, "conflicts": profile.conflicts.names()})
    });
    let load = driver.load(gpu, LoadDetail::Clock);
    json!({
        "index": gpu.index,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "minor": gpu.minor,
        "pci_bus_id": gpu.pci_bus_id,
        "slurm_indices": slurm_indices.map(|(index, _)| index).collect::<Vec<_>>(),
        "min_w": gpu.range.map(|range| range.min),
        "max_w": gpu.range.map(|range| range.max),
        "default_w": gpu.default_limit,
        "module": gpu.module,
        "module_limit_w": watts(shown.module_limit),
        "limit_w": watts(shown.settings.limit),
        "enforced_limit_w": watts(shown.enforced_limit),
        "draw_w": watts(shown.draw),
        "energy_j": counters.energy_mj.map(|energy| energy as f64 / 1e3),
        "throttled_s": counters.throttled_ns.map(|time| time as f64 / 1e9),
        "persistence": shown.settings.persistence,
        "offered_profiles": offered.collect::<Vec<_>>(),
        "requested_profiles": shown.settings.profiles.map(ProfileSet::names),
        "enforced_profiles": shown.enforced_profiles.names(),
        "mig_slices": gpu.slices,
        "mig_mode": mig_inventory.mode,
        "mig_profiles": mig_inventory.profiles,
        "memory_mib": mig_inventory.memory_mib,
        "utilization_pct": load.utilization_pct,
        "memory_utilization_pct": load.memory_pct,
        "clock_mhz": load.clock,
        "top_clock_mhz": load.top_clock,
        "error": reading.err().map(|error| error.to_string()),
    })
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => "none".to_owned(),
        Value::Array(items) if items[0].is_object() => {
            let lines = items.iter().map(|item| format!("\n    {}", plain(item)));
            lines.collect()
        }
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
        Value::Object(fields) => {
            let pairs = fields
                .iter()
                .map(|(key, it)| format!("{key}={}", plain(it)));
            pairs.rev().collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    }
}

fn as_text(node: &str, inventory: &Inventory, gpus: &[Value], order: &SlurmOrder) -> String {
    let number = count(gpus.len(), "GPU");
    let mut text = format!("{node}: driver {}, {number}", inventory.driver);
    for gpu in gpus {
        text += &format!("\n\nGPU {}: {}", gpu["index"], plain(&gpu["model"]));
        for (key, value) in gpu.as_object().into_iter().flatten() {
            if key != "index" && key != "model" && !(key == "error" && value.is_null()) {
                text += &format!("\n  {key:<20}{}", plain(value));
            }
        }
    }
    for index in &inventory.unreadable {
        text += &format!("\n\nGPU {index} cannot be opened");
    }
    if let Err(why) = order {
        text += &format!("\n\nSlurm's indices are not known: {why}");
    }
    text
}

pub fn run(config: Config, name: Option<String>, as_json: bool) -> Result<Status, HookError> {
    let mut node = NodeContext::for_command(config, name)?;
    node.attach_knowing(&Inventory::default());
    let (_, order) = node.map_devices(node.load_gres().as_ref());
    let (driver, inventory) = node
        .gpus()
        .map_err(|why| HookError::Incomplete(why.to_owned()))?;
    let gpus = inventory.gpus.iter();
    let gpus = Vec::from_iter(gpus.map(|gpu| describe(driver, gpu, &order)));
    let has_faults =
        !inventory.unreadable.is_empty() || gpus.iter().any(|gpu| !gpu["error"].is_null());
    if as_json {
        let dump = json!({
            "node": node.files.node,
            "driver": inventory.driver,
            "gpus": gpus,
            "unreadable": inventory.unreadable,
            "slurm_order_error": order.err(),
        });
        print(&format!("{dump:#}"));
    } else {
        print(&as_text(&node.files.node, inventory, &gpus, &order));
    }
    Ok(Status::faulted_if(has_faults))
}
