//! `gpupower set`: new options for a running job, or a standing setting for nodes.

use std::collections::{BTreeMap, BTreeSet};

use libpower::effective::EffectiveRequest;
use libpower::hostlist::fold;
use libpower::job::JobName;
use libpower::protocol::entity::Entity;
use libpower::protocol::operation::Operation;
use libpower::protocol::settings::SettingsChange;
use libpower::request::Request;
use libpower::run::Run;
use libpower::units::GpuIndex;

use crate::group::Member;
use crate::operations::Made;
use crate::{Actor, Ledger, NodeEntry, Refusal};

impl Ledger {
    /// A job's run, while it holds GPUs.
    pub fn running(&self, name: JobName) -> Result<&Run, Refusal> {
        let is_named = |run: &Run| name == JobName::Plain(run.job.id) || Some(name) == run.alias;
        let mut live = self
            .groups
            .values()
            .rev()
            .filter_map(|group| group.job())
            .filter(|job| !job.nodes.is_empty() && job.ending_since.is_none());
        live.find(|job| is_named(&job.run))
            .map(|job| &job.run)
            .ok_or_else(|| Refusal(format!("job {name} is not running on any GPU")))
    }

    /// Without a change, the job gets its own options back. The rules of its pool hold either way.
    pub fn set_job(
        &mut self,
        name: JobName,
        change: Option<SettingsChange>,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        let mut run = self.running(name)?.clone();
        if self
            .open_allocations_of(run.id)
            .iter()
            .flat_map(|allocation| &allocation.gpus)
            .all(|gpu| gpu.shared)
        {
            return Err(Refusal(format!(
                "job {name} holds no whole GPU, and a shared one takes no job's settings"
            )));
        }
        run.job_policy.replacement =
            change.map(|change| change.apply(run.job_policy.replacement.unwrap_or(run.request)));
        let request = run.job_policy.replacement.unwrap_or(run.request);
        if let Some(why) = run.job_policy.rules.forbids(request.profiles) {
            return Err(Refusal(format!(
                "pool {} {why}",
                run.pool.unwrap_or_default()
            )));
        }
        run.bundle.clone_from(
            &self
                .policy
                .bundle_for(EffectiveRequest::of_job(run.request, &run.job_policy))
                .name,
        );

        let message = format!("set job {name} to {request}");
        self.log(actor, message.clone());
        self.journal.push(crate::Entry::Run(run.clone()));
        let mut made = Made::new("set", message);
        let id = run.id;
        let nodes = self.job_group_mut(id).map(|job| {
            job.run = run;
            job.nodes.clone()
        });
        for node in nodes.into_iter().flatten() {
            let place = self.enrol(&node);
            self.refresh_claims(place, actor.now);
            let held = self.nodes[place]
                .allocations
                .iter()
                .filter(|held| held.group == id);
            let gpus = held
                .flat_map(|held| &held.allocation.gpus)
                .map(|gpu| gpu.index)
                .collect();
            made.nodes.push((place, Member::of_gpus(gpus)));
        }
        Ok(self.track(made, actor.now))
    }

    /// `names` are nodes, or some of a node's GPUs as in `n2:0-1`. Without a change, their standing setting is dropped.
    pub fn set_nodes(
        &mut self,
        names: &[String],
        change: Option<SettingsChange>,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        let mut entities = Vec::new();
        for name in names {
            for Entity { node, gpus } in
                Entity::parse_list(name).map_err(|error| Refusal(error.to_string()))?
            {
                let place = self.known_node(&node)?;
                let node = &self.nodes[place];
                let is_absent =
                    |index: &&GpuIndex| node.gpus.iter().all(|gpu| gpu.info.index != **index);
                if let Some(index) = gpus.iter().flatten().find(is_absent) {
                    return Err(node.lacks(*index));
                }
                entities.push((place, gpus));
            }
        }
        let (parts, whole): (Vec<&String>, Vec<&String>) =
            names.iter().partition(|name| name.contains(':'));
        let mut subjects = Vec::from_iter(parts.into_iter().cloned());
        if !whole.is_empty() {
            subjects.insert(0, fold(whole));
        }
        let subjects = subjects.join(",");
        let message = match &change {
            Some(change) => format!("set {subjects} to {}", change.clone().apply(Request::NONE)),
            None => format!("dropped the standing setting of {subjects}"),
        };
        self.log(actor, message.clone());
        let mut made = Made::new("set", message);
        for (place, gpus) in entities {
            self.nodes[place].change_presets(gpus.as_ref(), change.as_ref());
            self.refresh_claims(place, actor.now);
            made.nodes
                .push((place, gpus.map(Member::of_gpus).unwrap_or_default()));
        }
        Ok(self.track(made, actor.now))
    }
}

impl NodeEntry {
    fn change_presets(
        &mut self,
        gpus: Option<&BTreeSet<GpuIndex>>,
        change: Option<&SettingsChange>,
    ) {
        let changed = |old| change.map_or(Request::NONE, |change| change.clone().apply(old));
        let Some(gpus) = gpus else {
            self.preset = changed(self.preset);
            if change.is_none() {
                self.gpu_presets.clear();
            }
            return;
        };
        let mut presets = BTreeMap::from_iter(self.gpu_presets.drain(..));
        for gpu in gpus {
            let preset = presets.entry(*gpu).or_default();
            *preset = changed(*preset);
        }
        presets.retain(|_, preset| preset.has_settings());
        self.gpu_presets.extend(presets);
    }
}
