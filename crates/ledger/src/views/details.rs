//! All that is known of one GPU.

use libpower::protocol::gpu_details::{GpuDetails, Workload};
use libpower::units::{GpuIndex, Timestamp};

use crate::group::{Group, Owner};
use crate::{Ledger, Refusal};

fn workload_of(group: &Group, has_started: bool, viewer: Option<u32>) -> Workload {
    let named = Workload {
        group: Some(group.name.clone()),
        ..Workload::default()
    };
    match &group.owner {
        Owner::Admin(admin) => Workload {
            state: admin.phase.name().to_owned(),
            ..named
        },
        Owner::Job(job) => {
            let visible = Some(&job.run).filter(|run| viewer.is_none_or(|uid| uid == run.job.uid));
            let state = match (job.ending_since, has_started) {
                (Some(_), _) => "COMPLETING",
                (None, true) => "RUNNING",
                (None, false) => "CONFIGURING",
            };
            Workload {
                job_id: Some(job.run.job.id),
                user: visible.map(|run| run.job.user.clone()),
                name: visible.and_then(|run| run.title.clone()),
                state: state.to_owned(),
                ..named
            }
        }
    }
}

impl Ledger {
    /// `viewer` is the uid of a caller who is no admin.
    pub fn gpu_details(
        &self,
        name: &str,
        index: GpuIndex,
        viewer: Option<u32>,
        now: Timestamp,
    ) -> Result<GpuDetails, Refusal> {
        let node = &self.nodes[self.known_node(name)?];
        let trouble = self.trouble_of(node, now);
        let Some(gpu) = node.gpus.iter().find(|gpu| gpu.info.index == index) else {
            let trouble = trouble.filter(|_| node.gpus.is_empty());
            return Err(trouble.map_or_else(|| node.lacks(index), |trouble| node.refusal(trouble)));
        };
        let (view, driver) = (self.gpu_view(node, gpu, now), node.driver.as_deref());
        let mut details = GpuDetails::new(
            view,
            &gpu.info,
            driver.unwrap_or_default(),
            node.mig_info_of(gpu),
        );

        let held = node
            .allocations
            .iter()
            .filter(|held| held.allocation.gpu(&gpu.info.uuid).is_some());
        let jobs = held
            .map(|held| (held.group, true))
            .chain(gpu.reserved.map(|id| (id, false)));
        let jobs = jobs.filter_map(|(id, has_started)| Some((self.groups.get(&id)?, has_started)));
        let tenants = self.tenants(node);
        let tenants = tenants
            .filter(|(_, phase, member)| member.owns(index, *phase) || member.has_part_of(index));
        let groups = jobs.chain(tenants.map(|(group, ..)| (group, true)));
        details.workloads = groups
            .map(|(group, has_started)| workload_of(group, has_started, viewer))
            .collect();

        let preset = node.preset_of(index);
        details.node_setting = preset.has_settings().then(|| preset.to_string());
        let of_mig = node
            .live
            .mig_inventory
            .as_ref()
            .and_then(|it| it.trouble.clone());
        let of_node = [
            trouble.map(|it| it.to_string()),
            node.problem.clone(),
            of_mig,
        ];
        details.notices.extend(of_node.into_iter().flatten());
        Ok(details)
    }
}
