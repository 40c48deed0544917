//! `gpupower profiles`: what can be asked for, and what it does on this cluster's GPUs.

use std::collections::BTreeMap;

use api::calls::ShowConfig;
use libpower::gpu::Gpu;
use libpower::policy::{Bundle, Policy};
use libpower::profile::{PAIRS, ProfileId, ProfileSet};
use libpower::request::Request;
use libpower::units::Watts;
use serde::Serialize;
use serde_json::json;

use crate::display::{list, or_dash};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of};

#[derive(Serialize)]
struct Profile {
    /// As NVML names it.
    name: String,
    /// As users type it.
    option: &'static str,
    id: ProfileId,
    bundle: Option<String>,
    models: Vec<Effect>,
}

/// What a profile does on one GPU model.
#[derive(Serialize)]
struct Effect {
    model: String,
    /// Whether the firmware offers it.
    offered: bool,
    /// The limit of the bundle that the profile chooses.
    limit_w: Option<Watts>,
    priority: Option<u32>,
    conflicts: Vec<String>,
}

impl Effect {
    fn new(id: ProfileId, bundle: Option<&Bundle>, gpu: &Gpu) -> Effect {
        let offered = gpu.profiles.iter().find(|offered| offered.id == id);
        Effect {
            model: gpu.model.clone(),
            offered: offered.is_some(),
            limit_w: bundle
                .zip(gpu.bounds(None))
                .map(|(bundle, bounds)| bundle.power_range(&gpu.model, bounds, None).target),
            priority: offered.map(|offered| offered.priority),
            conflicts: offered.map_or(Vec::new(), |offered| offered.conflicts.names()),
        }
    }

    fn does_something(&self) -> bool {
        self.offered || self.limit_w.is_some()
    }
}

fn describe(id: ProfileId, option: &'static str, models: &[Gpu], policy: &Policy) -> Profile {
    let bundle = policy.chosen_bundle(&Request {
        profiles: ProfileSet::from_iter([id]),
        ..Request::NONE
    });
    Profile {
        name: id.to_string(),
        option,
        id,
        bundle: bundle.map(|bundle| bundle.name.clone()),
        models: Vec::from_iter(models.iter().map(|gpu| Effect::new(id, bundle, gpu))),
    }
}

/// One GPU of each kind that the cluster has.
fn distinct_models(source: &Source) -> Result<Vec<Gpu>, Failure> {
    let mut kinds = BTreeMap::new();
    let inventories = source.nodes()?.into_iter().flat_map(|node| node.inventory);
    for gpu in inventories.flat_map(|inventory| inventory.gpus) {
        let full = gpu.bounds(None).map(|bounds| bounds.full);
        kinds.insert((gpu.model.clone(), full, gpu.offered_profiles().0), gpu);
    }
    Ok(kinds.into_values().collect())
}

/// The server's, which nodes go by whatever their own files say.
fn policy_in_force(source: &Source) -> Result<Policy, Failure> {
    if !source.has_server() {
        return Ok(source.config.policy.clone());
    }
    Ok(source.call(&ShowConfig {})?.policy)
}

fn effects_table(profiles: &[Profile]) -> String {
    let mut effects = Vec::new();
    for profile in profiles {
        let models = profile.models.iter().filter(|it| it.does_something());
        effects.extend(models.map(|effect| (profile, effect)));
    }
    let columns: [Column<(&Profile, &Effect)>; 7] = [
        ("PROFILE", |(profile, _)| profile.option.to_owned()),
        ("ID", |(profile, _)| profile.id.0.to_string()),
        ("MODEL", |(_, effect)| effect.model.clone()),
        ("LIMIT", |(_, effect)| or_dash(effect.limit_w)),
        ("IN FIRMWARE", |(_, effect)| {
            if effect.offered { "yes" } else { "no" }.to_owned()
        }),
        ("PRIORITY", |(_, effect)| or_dash(effect.priority)),
        ("CONFLICTS WITH", |(_, effect)| list(&effect.conflicts)),
    ];
    table_of(&effects, columns)
        + "\nOf two conflicting profiles, the one with the smaller priority number is enforced.\n"
}

/// A bundle on one GPU model.
#[derive(Serialize)]
struct BundleLimits {
    name: String,
    model: String,
    target_w: Watts,
    floor_w: Watts,
}

fn bundle_limits(policy: &Policy, models: &[Gpu]) -> Vec<BundleLimits> {
    let mut limits = Vec::new();
    for bundle in policy.bundles() {
        for gpu in models {
            let Some(bounds) = gpu.bounds(None) else {
                continue;
            };
            let range = bundle.power_range(&gpu.model, bounds, None);
            limits.push(BundleLimits {
                name: bundle.name.clone(),
                model: gpu.model.clone(),
                target_w: range.target,
                floor_w: range.floor,
            });
        }
    }
    limits
}

pub fn run(source: &Source) -> Result<Outcome, Failure> {
    // The names are worth printing even when the cluster's GPUs cannot be looked up.
    let (models, policy) = distinct_models(source)
        .and_then(|models| Ok((models, policy_in_force(source)?)))
        .inspect_err(|failure| eprintln!("gpupower: {failure}"))
        .unwrap_or_default();
    let profiles: Vec<Profile> = ProfileId::named()
        .map(|(id, option)| describe(id, option, &models, &policy))
        .collect();
    let mut text = if models.is_empty() {
        "No GPU has reported yet, so what each profile does here is not known.\n".to_owned()
    } else {
        effects_table(&profiles)
    };
    let pairs: BTreeMap<&str, Vec<String>> = PAIRS
        .iter()
        .map(|(name, ids)| (*name, ProfileSet::from_iter(*ids).names()))
        .collect();
    text += "\nThese name two profiles at once:\n";
    for (name, both) in &pairs {
        text += &format!("  {name:<17}{}\n", both.join(","));
    }
    let others: Vec<&str> = profiles
        .iter()
        .filter(|profile| !profile.models.iter().any(Effect::does_something))
        .map(|profile| profile.option)
        .collect();
    text += if models.is_empty() {
        "\nProfiles:\n"
    } else {
        "\nAccepted, but offered by no GPU here:\n"
    };
    for line in others.chunks(5) {
        text += &format!("  {}\n", line.join(", "));
    }
    let bundles = bundle_limits(&policy, &models);
    if !bundles.is_empty() {
        let columns: [Column<BundleLimits>; 4] = [
            ("BUNDLE", |it| it.name.clone()),
            ("MODEL", |it| it.model.clone()),
            ("TARGET", |it| it.target_w.to_string()),
            ("FLOOR", |it| it.floor_w.to_string()),
        ];
        text += &format!("\nFor --gpu-power-bundle:\n{}", table_of(&bundles, columns));
    }
    let answer = json!({"profiles": profiles, "pairs": pairs, "bundles": bundles});
    Ok(Outcome::new(&answer, text))
}
