//! What the web page shows before a change: the present settings, and what the change would do.

use std::collections::BTreeMap;

use libpower::effective::EffectiveRequest;
use libpower::gpu::Gpu;
use libpower::hostlist::fold;
use libpower::job::JobName;
use libpower::policy::profiles_to_enforce;
use libpower::profile::ProfileSet;
use libpower::protocol::operation::Loss;
use libpower::protocol::settings::{PresentSetting, SettingsChange};
use libpower::request::Request;
use libpower::rules::JobPolicy;

use crate::gpu_ref::{GpuRef, all_gpus, gpus_of};
use crate::{Ledger, Result};

/// The nodes that have each standing setting.
pub fn node_settings(ledger: &Ledger, names: &[String]) -> Result<Vec<PresentSetting>> {
    let mut alike: Vec<(Request, Vec<&str>)> = Vec::new();
    for node in ledger.cluster.nodes.select(Some(names))? {
        match alike
            .iter_mut()
            .find(|(setting, _)| *setting == node.preset)
        {
            Some((_, names)) => names.push(&node.name),
            None => alike.push((node.preset, vec![&node.name])),
        }
    }
    let settings = alike.into_iter().map(|(setting, names)| PresentSetting {
        of: fold(names),
        setting,
        default_profiles: ProfileSet::default(),
        can_be_dropped: setting.has_settings(),
    });
    Ok(settings.collect())
}

/// `owner` is the uid of a caller who is no admin.
pub fn job_setting(ledger: &Ledger, name: JobName, owner: Option<u32>) -> Result<PresentSetting> {
    let job = ledger.cluster.jobs.running(name).ok();
    let Some(job) = job.filter(|job| owner.is_none_or(|uid| uid == job.run.job.uid)) else {
        refuse!("you have no job {name} that is running on a GPU");
    };
    let JobPolicy {
        replacement, rules, ..
    } = &job.run.job_policy;
    let setting = replacement.unwrap_or(job.run.request);
    let mut default_profiles = rules.default_profiles;
    if default_profiles.is_empty() {
        let without_profiles = EffectiveRequest::plain(Request {
            profiles: ProfileSet::default(),
            ..setting
        });
        let presets = job.nodes.iter().map(|it| ledger.cluster.nodes[*it].preset);
        let standing = presets.flat_map(|preset| preset.profiles.iter());
        default_profiles = without_profiles.inherited(standing.collect());
    }
    Ok(PresentSetting {
        of: format!("job {name}"),
        setting,
        default_profiles,
        can_be_dropped: replacement.is_some(),
    })
}

fn doubts_about(gpu: &Gpu, change: &SettingsChange) -> Vec<String> {
    let (model, setting) = (&gpu.model, change.clone().apply(Request::NONE));
    let wanted = profiles_to_enforce(gpu, setting.profiles);
    let mut doubts = Vec::new();
    let lacking = wanted.without(gpu.profiles.iter().map(|it| it.id).collect());
    if !lacking.is_empty() {
        doubts.push(format!(
            "{model} does not offer {lacking}, so those GPUs will run without it"
        ));
    }
    let chosen = gpu.profiles.iter().filter(|it| wanted.contains(it.id));
    for loser in chosen.clone() {
        let winners = chosen
            .clone()
            .filter(|it| it.priority < loser.priority && it.conflicts.contains(loser.id));
        let winners = ProfileSet::from_iter(winners.map(|it| it.id));
        if !winners.is_empty() {
            doubts.push(format!(
                "{} conflicts with {winners}, so {model} will enforce only {winners}",
                loser.id
            ));
        }
    }
    doubts.extend(setting.cap.and_then(|cap| gpu.clamping_of(cap)));
    doubts
}

/// What the GPUs of these nodes will not take as it is given.
pub fn doubts(ledger: &Ledger, nodes: &[String], change: &SettingsChange) -> Vec<String> {
    let gpus = ledger
        .cluster
        .nodes
        .among(nodes)
        .flat_map(|node| gpus_of(ledger, node));
    let by_model = BTreeMap::from_iter(gpus.map(|gpu| (&gpu.entry.info.model, &gpu.entry.info)));
    by_model
        .into_values()
        .flat_map(|gpu| doubts_about(gpu, change))
        .collect()
}

pub fn nodes_of_job(ledger: &Ledger, name: JobName) -> Vec<String> {
    let nodes = ledger
        .cluster
        .jobs
        .running(name)
        .into_iter()
        .flat_map(|job| &job.nodes);
    nodes
        .map(|node| ledger.cluster.nodes[*node].name.clone())
        .collect()
}

/// What each group has less in `after`, which is a copy of `before` with one change.
pub fn losses(before: &Ledger, after: &Ledger) -> Vec<Loss> {
    let share = |gpu: GpuRef| {
        let demand = gpu.plan.demand?;
        Some((
            demand.group,
            gpu.plan.fitted.map_or(demand.target, |it| it.watts),
        ))
    };
    let pairs = all_gpus(before).map(share).zip(all_gpus(after).map(share));
    let changes = pairs.filter_map(|(old, new)| {
        let ((group, old), (same, new)) = old.zip(new)?;
        (group == same).then_some((group, old, new))
    });
    after.cluster.losses(changes)
}

/// What each group has borrowed from others.
pub fn losses_without_steering(ledger: &Ledger) -> Vec<Loss> {
    let changes = all_gpus(ledger).filter_map(|GpuRef { plan, .. }| {
        Some((plan.demand?.group, plan.steered?.watts, plan.fitted?.watts))
    });
    ledger.cluster.losses(changes)
}
