//! All that is known of one GPU.

use serde::{Deserialize, Serialize};

use super::GpuView;
use crate::inventory::Gpu;
use crate::ledger::group::{Group, Owner};
use crate::ledger::{Ledger, Obstacle, Refusal};
use crate::mig::GpuSurvey;
use crate::units::{GpuIndex, JobId, MinorNumber, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuDetails {
    pub gpu: GpuView,
    pub manufacturer: String,
    pub pci_bus_id: Option<String>,
    pub minor: Option<MinorNumber>,
    pub driver: String,
    pub memory_mib: Option<u64>,
    /// `on`, `off`, `on after a reset`, `off after a reset` or `unsupported`. Only an agent reads it.
    pub mig_mode: Option<String>,
    pub most_partitions: Option<u32>,
    /// The node's standing setting, from `gpupower set`.
    pub node_setting: Option<String>,
    pub workloads: Vec<Workload>,
    /// What is wrong with the GPU or its node, each with its remedy.
    pub notices: Vec<String>,
}

/// A job or an admin's group that has the GPU or a part of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub job_id: Option<JobId>,
    pub group: Option<String>,
    /// Only the job's owner and admins see its user and its name.
    pub user: Option<String>,
    pub name: Option<String>,
    /// A job's state as Slurm spells it, or a group's activation status.
    pub state: String,
}

impl GpuDetails {
    pub fn new(view: GpuView, gpu: &Gpu, driver: &str, survey: Option<&GpuSurvey>) -> GpuDetails {
        let mode = |survey: &GpuSurvey| match survey.mode.map(|it| (it.is_on, it.will_be_on)) {
            None => "unsupported",
            Some((true, true)) => "on",
            Some((false, false)) => "off",
            Some((false, true)) => "on after a reset",
            Some((true, false)) => "off after a reset",
        };
        let running = |job: &JobId| Workload {
            job_id: Some(*job),
            state: "RUNNING".to_owned(),
            ..Workload::default()
        };
        let no_limit = || Obstacle::NoLimit(gpu.model.clone()).to_string();
        GpuDetails {
            // NVML knows no other maker's GPUs.
            manufacturer: "NVIDIA".to_owned(),
            pci_bus_id: gpu.pci_bus_id.clone(),
            minor: gpu.minor,
            driver: driver.to_owned(),
            memory_mib: survey.and_then(|survey| survey.memory_mib),
            mig_mode: survey.map(|survey| mode(survey).to_owned()),
            most_partitions: survey.map(GpuSurvey::most_partitions),
            node_setting: None,
            workloads: view.jobs.iter().map(running).collect(),
            notices: Vec::from_iter(gpu.range.is_none().then(no_limit)),
            gpu: view,
        }
    }
}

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
            return Err(trouble.map_or_else(|| node.lacks(index), |trouble| trouble.on(node)));
        };
        let (view, driver) = (self.gpu_view(node, gpu, now), node.driver.as_deref());
        let mut details = GpuDetails::new(
            view,
            &gpu.info,
            driver.unwrap_or_default(),
            node.survey_of(gpu),
        );

        let held = node
            .holds
            .iter()
            .filter(|held| held.hold.gpu(&gpu.info.uuid).is_some());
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
        let of_mig = node.live.survey.as_ref().and_then(|it| it.trouble.clone());
        let of_node = [
            trouble.map(|it| it.to_string()),
            node.problem.clone(),
            of_mig,
        ];
        details.notices.extend(of_node.into_iter().flatten());
        Ok(details)
    }
}
