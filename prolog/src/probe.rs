//! `gpupower-hook probe`: what NVML says about this node. It only reads.

use std::fmt::Write as _;
use std::io::Write as _;

use host::config::Config;
use libpower::gpu::{Gpu, Inventory, Reading};
use libpower::profile::ProfileSet;
use libpower::units::Milliwatts;
use serde_json::{Value, json};

use crate::HookError;
use crate::mapping::Order;
use crate::node::Node;
use crate::nvml::Driver;
use crate::status::Status;

/// Prints a command's answer. A reader that has gone away is no failure.
pub fn print(text: &str) -> Status {
    writeln!(std::io::stdout(), "{text}").ok();
    Status::Done
}

fn describe(driver: &Driver, gpu: &Gpu, order: &Order) -> Value {
    let reading = driver.read(gpu);
    let Reading {
        settings,
        enforced_limit,
        enforced_profiles,
        draw,
        module_limit,
    } = reading.as_ref().copied().unwrap_or_default();
    let counters = driver.counters(gpu);
    let mig_inventory = driver.mig_inventory(gpu, None).unwrap_or_default();
    let watts = |power: Option<Milliwatts>| power.map(|power| f64::from(power.0) / 1000.0);
    let listed = order.iter().flatten().enumerate();
    let slurm_indices = listed.filter(|(_, device)| {
        device
            .as_ref()
            .is_some_and(|device| device.gpu_uuid == gpu.uuid)
    });
    let offered = gpu.profiles.iter().map(|profile| {
        json!({"id": profile.id, "name": profile.id.to_string(), "priority": profile.priority, "conflicts": profile.conflicts.names()})
    });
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
        "module_limit_w": watts(module_limit),
        "limit_w": watts(settings.limit),
        "enforced_limit_w": watts(enforced_limit),
        "draw_w": watts(draw),
        "energy_j": counters.energy_mj.map(|energy| energy as f64 / 1e3),
        "throttled_s": counters.throttled_ns.map(|time| time as f64 / 1e9),
        "persistence": settings.persistence,
        "offered_profiles": offered.collect::<Vec<_>>(),
        "requested_profiles": settings.profiles.map(ProfileSet::names),
        "enforced_profiles": enforced_profiles.names(),
        "mig_slices": gpu.slices,
        "mig_mode": mig_inventory.mode,
        "mig_profiles": mig_inventory.profiles,
        "memory_mib": mig_inventory.memory_mib,
        "utilization_pct": driver.utilization(gpu),
        "error": reading.err().map(|error| error.to_string()),
    })
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => "none".to_owned(),
        Value::Array(items) if items[0].is_object() => items
            .iter()
            .map(|item| format!("\n    {}", plain(item)))
            .collect(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
        Value::Object(fields) => fields
            .iter()
            .rev()
            .map(|(key, value)| format!("{key}={}", plain(value)))
            .collect::<Vec<_>>()
            .join(" "),
        other => other.to_string(),
    }
}

pub fn run(config: &Config, node: &str, as_json: bool) -> Result<Status, HookError> {
    let mut here = Node::new(config.clone(), node)?;
    here.attach_knowing(&Inventory::default());
    let (_, order) = here.map_devices(here.load_gres().as_ref());
    let (driver, inventory) = here
        .gpus()
        .map_err(|why| HookError::Incomplete(why.to_owned()))?;
    let gpus: Vec<Value> = inventory
        .gpus
        .iter()
        .map(|gpu| describe(driver, gpu, &order))
        .collect();
    let has_faults =
        !inventory.unreadable.is_empty() || gpus.iter().any(|gpu| !gpu["error"].is_null());
    if as_json {
        let dump = json!({"node": node, "driver": inventory.driver, "gpus": gpus, "unreadable": inventory.unreadable, "slurm_order_error": order.err()});
        print(&format!("{dump:#}"));
    } else {
        let mut text = format!(
            "{node}: driver {}, {}",
            inventory.driver,
            libpower::text::count(gpus.len(), "GPU")
        );
        for gpu in &gpus {
            write!(text, "\n\nGPU {}: {}", gpu["index"], plain(&gpu["model"])).ok();
            let is_shown = |(key, value): &(&String, &Value)| {
                !(["index", "model"].contains(&key.as_str()) || *key == "error" && value.is_null())
            };
            for (key, value) in gpu.as_object().into_iter().flatten().filter(is_shown) {
                write!(text, "\n  {key:<20}{}", plain(value)).ok();
            }
        }
        text.extend(
            inventory
                .unreadable
                .iter()
                .map(|index| format!("\n\nGPU {index} cannot be opened")),
        );
        text.extend(
            order
                .err()
                .map(|why| format!("\n\nSlurm's indices are not known: {why}")),
        );
        print(&text);
    }
    Ok(Status::faulted_if(has_faults))
}
