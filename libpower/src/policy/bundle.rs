//! A named target and floor for each GPU model.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::MAX_LPS;
use crate::gpu::Bounds;
use crate::gres::GpuModel;
use crate::slowdown::Slowdown;
use crate::units::{Amount, Watts};

/// A target and a floor, either of which may be left to a more general entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Levels {
    pub target: Option<Amount>,
    pub floor: Option<Amount>,
}

/// A bundle as the config gives it. What it omits comes from the built-in bundle of that name, else from MaxP.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct BundleSpec {
    pub target: Option<Amount>,
    pub floor: Option<Amount>,
    pub steered: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub slowdown: Option<Slowdown>,
    pub models: BTreeMap<String, Levels>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bundle {
    pub name: String,
    /// Whether its limits follow what the GPUs draw.
    pub steered: bool,
    pub(super) slowdown: Option<Slowdown>,
    pub(super) target: Amount,
    pub(super) floor: Amount,
    /// The most specific model comes first.
    pub(super) models: Vec<(GpuModel, Levels)>,
}

/// The watts that one GPU should get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PowerRange {
    /// The target before it was clamped to the pool's range and the GPU's.
    pub asked: Watts,
    /// The target within the pool's range alone.
    pub allowed: Watts,
    pub target: Watts,
    pub floor: Watts,
}

impl Bundle {
    pub(super) fn built_in(name: &str, target_percent: u32) -> Bundle {
        Bundle {
            name: name.to_owned(),
            steered: name == MAX_LPS,
            slowdown: None,
            target: Amount::percent(target_percent),
            floor: Amount::percent(50),
            models: Vec::new(),
        }
    }

    pub(super) fn amend(&mut self, spec: BundleSpec) {
        self.target = spec.target.unwrap_or(self.target);
        self.floor = spec.floor.unwrap_or(self.floor);
        self.steered = spec.steered.unwrap_or(self.steered);
        self.slowdown = spec.slowdown;
        let models = spec.models.into_iter();
        self.models = Vec::from_iter(models.map(|(name, it)| (GpuModel::from_spelling(&name), it)));
        self.models
            .sort_by_key(|(model, _)| std::cmp::Reverse(model.specificity()));
    }

    /// Each level comes from the most specific entry for the model that gives it.
    fn levels_of(&self, model: &str) -> Levels {
        let mut found = Levels::default();
        // Most bundles have no entries, and reading a model's name is slow.
        if self.models.is_empty() {
            return found;
        }
        let device = GpuModel::from_spelling(model);
        for (_, levels) in self.models.iter().filter(|(name, _)| name.matches(&device)) {
            found.target = found.target.or(levels.target);
            found.floor = found.floor.or(levels.floor);
        }
        found
    }

    /// This bundle's watts on one GPU, whatever its ceiling. A cap replaces the target.
    pub fn power_range(&self, model: &str, bounds: Bounds, cap: Option<Amount>) -> PowerRange {
        let Bounds { range, full, .. } = bounds;
        let levels = self.levels_of(model);
        let asked = cap.or(levels.target).unwrap_or(self.target).of(full);
        let floor = levels.floor.unwrap_or(self.floor).of(full);
        let target = range.clamp(asked);
        PowerRange {
            asked,
            allowed: asked,
            target,
            floor: range.clamp(floor).min(target),
        }
    }
}
