//! `gpupower profiles`: what can be asked for, and what it does on this cluster's GPUs.

use std::collections::BTreeMap;

use libpower::gpu::Gpu;
use libpower::policy::Policy;
use libpower::profile::{PAIRS, ProfileId, ProfileSet};
use libpower::request::Request;
use libpower::units::Watts;
use serde::Serialize;
use serde_json::json;

use crate::display::{list, or_dash};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table;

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

fn describe(id: ProfileId, option: &'static str, models: &[Gpu], policy: &Policy) -> Profile {
    let bundle = policy.chosen_bundle(&Request {
        profiles: ProfileSet::from_iter([id]),
        ..Request::NONE
    });
    let effect = |gpu: &Gpu| {
        let offered = gpu.profiles.iter().find(|offered| offered.id == id);
        Effect {
            model: gpu.model.clone(),
            offered: offered.is_some(),
            limit_w: bundle
                .zip(gpu.bounds(None))
                .map(|(bundle, bounds)| bundle.power_range(&gpu.model, bounds, None).target),
            priority: offered.map(|offered| offered.priority),
            conflicts: offered
                .map(|offered| offered.conflicts.names())
                .unwrap_or_default(),
        }
    };
    Profile {
        name: id.to_string(),
        option,
        id,
        bundle: bundle.map(|bundle| bundle.name.clone()),
        models: models.iter().map(effect).collect(),
    }
}

pub fn run(source: &Source) -> Result<Outcome, Failure> {
    // The names are worth printing even when the cluster's GPUs cannot be looked up.
    let nodes = source
        .nodes(None)
        .inspect_err(|failure| eprintln!("gpupower: {failure}"))
        .unwrap_or_default();
    let gpus = nodes
        .into_iter()
        .filter_map(|node| node.inventory)
        .flat_map(|inventory| inventory.gpus);
    let kinds: BTreeMap<_, Gpu> = gpus
        .map(|gpu| {
            (
                (
                    gpu.model.clone(),
                    gpu.bounds(None).map(|bounds| bounds.full),
                    gpu.offered_profiles().0,
                ),
                gpu,
            )
        })
        .collect();
    let models: Vec<Gpu> = kinds.into_values().collect();
    let profiles: Vec<Profile> = ProfileId::named()
        .map(|(id, option)| describe(id, option, &models, &source.config.policy))
        .collect();

    let does_something = |effect: &&Effect| effect.offered || effect.limit_w.is_some();
    let rows = profiles.iter().flat_map(|profile| {
        profile.models.iter().filter(does_something).map(|effect| {
            let firmware = if effect.offered { "yes" } else { "no" }.to_owned();
            [
                profile.option.to_owned(),
                profile.id.0.to_string(),
                effect.model.clone(),
                or_dash(effect.limit_w),
                firmware,
                or_dash(effect.priority),
                list(&effect.conflicts),
            ]
        })
    });
    let mut text = if models.is_empty() {
        "No GPU has reported yet, so what each profile does here is not known.\n".to_owned()
    } else {
        table(
            [
                "PROFILE",
                "ID",
                "MODEL",
                "LIMIT",
                "IN FIRMWARE",
                "PRIORITY",
                "CONFLICTS WITH",
            ],
            rows,
        ) + "\nOf two conflicting profiles, the one with the smaller priority number is enforced.\n"
    };
    let pairs: BTreeMap<&str, Vec<String>> = PAIRS
        .iter()
        .map(|(name, ids)| (*name, ProfileSet::from_iter(*ids).names()))
        .collect();
    text += "\nThese name two profiles at once:\n";
    text.extend(
        pairs
            .iter()
            .map(|(name, both)| format!("  {name:<17}{}\n", both.join(","))),
    );
    let others: Vec<&str> = profiles
        .iter()
        .filter(|profile| !profile.models.iter().any(|effect| does_something(&effect)))
        .map(|profile| profile.option)
        .collect();
    text += if models.is_empty() {
        "\nProfiles:\n"
    } else {
        "\nAccepted, but offered by no GPU here:\n"
    };
    text.extend(
        others
            .chunks(5)
            .map(|line| format!("  {}\n", line.join(", "))),
    );
    Ok(Outcome::new(
        &json!({"profiles": profiles, "pairs": pairs}),
        text,
    ))
}
