//! All that is known of one GPU.

use serde::{Deserialize, Serialize};

use super::gpus::GpuView;
use super::obstacle::Obstacle;
use crate::gpu::Gpu;
use crate::gpu::mig::GpuMigInfo;
use crate::units::{JobId, MinorNumber};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
    pub fn new(
        view: GpuView,
        gpu: &Gpu,
        driver: &str,
        mig_inventory: Option<&GpuMigInfo>,
    ) -> GpuDetails {
        let mode = |mig_inventory: &GpuMigInfo| match mig_inventory
            .mode
            .map(|it| (it.is_on, it.will_be_on))
        {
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
            memory_mib: mig_inventory.and_then(|mig_inventory| mig_inventory.memory_mib),
            mig_mode: mig_inventory.map(|mig_inventory| mode(mig_inventory).to_owned()),
            most_partitions: mig_inventory.map(GpuMigInfo::most_partitions),
            node_setting: None,
            workloads: view.jobs.iter().map(running).collect(),
            notices: Vec::from_iter(gpu.range.is_none().then(no_limit)),
            gpu: view,
        }
    }
}
