//! DPS's device specs: ratings and efficiencies by type and model.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use libpower::units::parse_power;

use super::TopologyError;
use super::reader::{Field, Keys, Reader, Table};
use super::tree::{self, Syntax};

const DEVICE: Keys = Keys::Dps(&["type", "model", "description", "spec"]);
const PART: Keys = Keys::Dps(&["type", "model", "count"]);
const SPEC: Keys = Keys::Dps(&[
    "minLoadWatts",
    "maxLoadWatts",
    "efficiencyFactor",
    "powerLimit",
    "powerLimitVA",
    "powerFactor",
    "devices",
    // Not used.
    "currentLimitAmps",
    "idlePolicy",
    "minimumPowerIncrement",
    "powerPolicyPlugin",
    "processorModulesCount",
    "redfishEnvironmentMetricsPath",
    "vMax",
    "vMin",
    "wppsSupport",
]);

/// A node's GPUs, taken together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuSpec {
    pub min_w: f64,
    pub max_w: f64,
}

#[derive(Clone, Default)]
pub(super) struct Spec {
    min_w: Option<f64>,
    /// The lowest of the ratings that are given.
    pub max_w: Option<f64>,
    pub efficiency: Option<f64>,
    /// Models and counts.
    gpus: Vec<(String, f64)>,
}

#[derive(Default)]
pub(super) struct DeviceSpecs(HashMap<(String, String), Spec>);

fn key(kind: &str, model: &str) -> (String, String) {
    (kind.to_ascii_lowercase(), model.to_ascii_lowercase())
}

impl DeviceSpecs {
    pub fn beside(topology: &Path) -> Option<PathBuf> {
        let names = ["devices.yaml", "devices.yml", "devices.json"];
        let paths = names.map(|name| topology.with_file_name(name));
        // A dangling link is then reported, where ignoring it would drop the ratings.
        paths.into_iter().find(|p| p.symlink_metadata().is_ok())
    }

    /// Adds its findings to those of the topology.
    pub fn read(path: &Path, topology: &mut Reader) -> Result<DeviceSpecs, TopologyError> {
        let (root, _) = tree::read(path, Syntax::Yaml)?;
        let mut reader = Reader::new(path);
        let mut devices = DeviceSpecs::default();
        for table in reader.tables(Some(Field::file(&root)), DEVICE) {
            let Some((kind, line)) = reader.required_text(&table, "type") else {
                continue;
            };
            let model = reader.text(table.get("model")).unwrap_or_default();
            let spec = table.get("spec").and_then(|spec| reader.table(spec, SPEC));
            let spec = spec.map_or_else(Spec::default, |spec| Spec::read(&mut reader, &spec));
            if devices.0.insert(key(kind, model), spec).is_some() {
                reader.fault(line, format!("duplicate device {kind} {model}; keep one"));
            }
        }
        if devices.0.is_empty() && reader.faults.is_empty() {
            let message = "the file has no device specs; add them or remove the file";
            reader.fault(1, message);
        }
        topology.faults.append(reader.faults);
        topology.warnings.append(reader.warnings);
        Ok(devices)
    }

    pub fn get(&self, kind: &str, model: &str) -> Option<&Spec> {
        self.0.get(&key(kind, model))
    }

    /// A distribution device's spec, completed from its model's name.
    pub fn of_domain(&self, kind: &str, model: &str) -> Spec {
        let named = Spec::from_name(model);
        let spec = self.get(kind, model).unwrap_or(&named);
        let generic = self.get(kind, "").cloned().unwrap_or_default();
        Spec {
            max_w: spec.max_w.or(named.max_w).or(generic.max_w),
            efficiency: (spec.efficiency.or(named.efficiency)).or(generic.efficiency),
            ..Spec::default()
        }
    }

    /// None unless the node lists GPUs, and all of them have specs.
    pub fn gpus_of(&self, node: &Spec) -> Option<GpuSpec> {
        let mut min_w = 0.0;
        let mut max_w = 0.0;
        for (model, count) in &node.gpus {
            let gpu = self.get("GPU", model)?;
            min_w += count * gpu.min_w.unwrap_or(0.0);
            max_w += count * gpu.max_w?;
        }
        Some(GpuSpec { min_w, max_w }).filter(|gpus| gpus.max_w > 0.0)
    }
}

impl Spec {
    fn read(reader: &mut Reader, spec: &Table) -> Spec {
        let factor = reader.dps_factor(spec.get("powerFactor")).unwrap_or(1.0);
        let ratings = [
            reader.power(spec.get("maxLoadWatts")),
            reader.power(spec.get("powerLimit")),
            reader.power(spec.get("powerLimitVA")).map(|va| va * factor),
        ];
        let mut gpus = Vec::new();
        for part in reader.tables(spec.get("devices"), PART) {
            let kind = reader.text(part.get("type")).unwrap_or_default();
            let model = reader.text(part.get("model")).unwrap_or_default();
            let count = reader.number(part.get("count")).unwrap_or(1.0);
            if kind.eq_ignore_ascii_case("GPU") {
                gpus.push((model.to_owned(), count));
            }
        }
        let given = ratings.into_iter().flatten().filter(|watts| *watts > 0.0);
        Spec {
            min_w: reader.power(spec.get("minLoadWatts")),
            max_w: given.reduce(f64::min),
            efficiency: reader.dps_factor(spec.get("efficiencyFactor")),
            gpus,
        }
    }

    /// DPS names its generic models after their figures: `FloorPDU95`, `PowerSupply95_33000W`.
    fn from_name(model: &str) -> Spec {
        let model = model.to_ascii_lowercase();
        let (family, rating) = model.split_once('_').unwrap_or((&model, ""));
        let kind = family.trim_end_matches(|c: char| c.is_ascii_digit());
        let endings = ["pdu", "psu", "supply", "shelf"];
        let is_generic = endings.iter().any(|word| kind.ends_with(word));
        let percent = family[kind.len()..].parse::<u8>().ok();
        let percent = percent.filter(|percent| is_generic && (70..=100).contains(percent));
        let rating = rating.rsplit('_').next().filter(|last| last.ends_with('w'));
        Spec {
            max_w: rating.and_then(|rating| parse_power(rating).ok()),
            efficiency: percent.map(|percent| f64::from(percent) / 100.0),
            ..Spec::default()
        }
    }
}
