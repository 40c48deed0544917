//! Resource groups, with dpsctl's keys.

use std::collections::BTreeMap;

use libpower::hostlist::natural_cmp;
use libpower::profile::DpsProfileId;
use libpower::protocol::groups::{GroupSpec, GroupView};
use libpower::units::{GpuIndex, Watts};

use crate::Ledger;
use crate::group::{Group, Owner, Phase};

impl Ledger {
    pub fn group_views(&self, only_active: bool) -> Vec<GroupView> {
        let views = self
            .groups
            .values()
            .filter_map(|group| self.group_view(group));
        views
            .filter(|view| !only_active || view.activation_status == Phase::Active.name())
            .collect()
    }

    fn group_view(&self, group: &Group) -> Option<GroupView> {
        let (spec, phase, mut nodes): (GroupSpec, Phase, Vec<String>) = match &group.owner {
            Owner::Admin(admin) => (
                admin.spec.clone(),
                admin.phase,
                admin.members.keys().cloned().collect(),
            ),
            Owner::Job(job) if job.nodes.is_empty() => return None,
            Owner::Job(job) => {
                let spec = GroupSpec {
                    external_id: job.run.job.id.0.into(),
                    bundle: Some(job.run.bundle.clone()),
                    priority: job.run.priority,
                    profiles: job.run.request.profiles,
                    shared_gpu: true,
                    prs_enabled: true,
                    dpm_enable: true,
                };
                (
                    spec,
                    if job.ending_since.is_some() {
                        Phase::Deactivating
                    } else {
                        Phase::Active
                    },
                    job.nodes.iter().cloned().collect(),
                )
            }
        };
        nodes.sort_by(|a, b| natural_cmp(a, b));
        let (mut gpus, mut limit_w) = (BTreeMap::<String, Vec<GpuIndex>>::new(), Watts(0));
        for node in nodes.iter().filter_map(|name| self.node_named(name)) {
            for gpu in &node.gpus {
                let is_held = node.allocations.iter().any(|held| {
                    held.group == group.id && held.allocation.gpu(&gpu.info.uuid).is_some()
                });
                let member = group
                    .admin()
                    .and_then(|admin| admin.members.get(&node.name));
                let index = gpu.info.index;
                let is_assigned =
                    member.is_some_and(|it| it.assigned.contains(&index) || it.has_part_of(index));
                if is_held
                    || is_assigned
                    || gpu.live.claim.is_some_and(|claim| claim.group == group.id)
                {
                    gpus.entry(node.name.clone())
                        .or_default()
                        .push(gpu.info.index);
                    limit_w.0 += gpu.configured().unwrap_or_default().0;
                }
            }
        }
        Some(GroupView {
            group_name: group.name.clone(),
            external_id: spec.external_id,
            activation_status: phase.name().to_owned(),
            policy_name: String::new(),
            resource_names: nodes,
            properties: BTreeMap::from([("prs-enabled".to_owned(), spec.prs_enabled)]),
            prs_enabled: spec.prs_enabled,
            dpm_enable: spec.dpm_enable,
            priority: spec.priority,
            policy_bundle: spec.bundle.unwrap_or_default(),
            shared_gpu_enable: spec.shared_gpu,
            workload_profile_ids: spec.profiles.iter().map(DpsProfileId::from).collect(),
            job_id: group.job().map(|job| job.run.job.id),
            gpus,
            limit_w,
        })
    }
}
