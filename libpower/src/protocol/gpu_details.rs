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
    pub fn new(view: GpuView, gpu: &Gpu, driver: &str, mig: Option<&GpuMigInfo>) -> GpuDetails {
        let workloads = view.jobs.iter().map(|job| Workload {
            job_id: Some(*job),
            state: "RUNNING".to_owned(),
            ..Workload::default()
        });
        GpuDetails {
            // NVML knows no other maker's GPUs.
            manufacturer: "NVIDIA".to_owned(),
            pci_bus_id: gpu.pci_bus_id.clone(),
            minor: gpu.minor,
            driver: driver.to_owned(),
            memory_mib: mig.and_then(|mig| mig.memory_mib),
            mig_mode: mig.map(|mig| mode_name(mig).to_owned()),
            most_partitions: mig.map(GpuMigInfo::most_partitions),
            node_setting: view.node_setting.clone(),
            workloads: workloads.collect(),
            notices: match gpu.range {
                Some(_) => Vec::new(),
                None => vec![Obstacle::NoLimit(gpu.model.clone()).to_string()],
            },
            gpu: view,
        }
    }
}

fn mode_name(mig: &GpuMigInfo) -> &'static str {
    match mig.mode.map(|mode| (mode.is_on, mode.will_be_on)) {
        None => "unsupported",
        Some((true, true)) => "on",
        Some((false, false)) => "off",
        Some((false, true)) => "on after a reset",
        Some((true, false)) => "off after a reset",
    }
}
