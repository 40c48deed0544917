//! Joins Slurm's files, the device files and the running slurmd into one node's view of its GPUs.

mod driver_name;

use std::path::Path;

use host::config::SlurmConfig;
use libpower::gpu::{DetectedGpu, SlurmDevice};

use crate::commands::Slurm;
use crate::conf::settings::setting;
use crate::device_order::{NodeGpuConfig, OrderError};
use crate::files::{SlurmFileError, SlurmFiles, read_text};
use crate::slurmd::{self, NodeSlurmd};
use driver_name::driver_name;

/// One node's GPUs as Slurm is configured to see them.
#[derive(Clone, Debug)]
pub struct NodeGres {
    config: NodeGpuConfig,
    slurmd: NodeSlurmd,
}

impl NodeGres {
    pub fn load(slurm_conf: &Path, node: &str) -> Result<NodeGres, SlurmFileError> {
        let files = SlurmFiles::load(slurm_conf, None)?;
        let faults = [&files.slurm_conf, &files.gres_conf].map(|file| &file.include_faults);
        if let Some(fault) = faults.into_iter().flatten().next() {
            return Err(SlurmFileError::Include {
                path: fault.statement.file.path.clone(),
                line: fault.statement.line,
                problem: fault.problem.clone(),
            });
        }
        let mut config = NodeGpuConfig::new(&files.slurm_conf, &files.gres_conf, node, || {
            slurmd::dynamic_gres(node)
        });
        if let Ok(text) = read_text(&slurm_conf.with_file_name("fake_gpus.conf")) {
            config = config.with_fake_gpus(&text);
        }
        let commands = SlurmConfig {
            conf: Some(slurm_conf.to_owned()),
            ..SlurmConfig::default()
        };
        Ok(NodeGres {
            config: config.with_device_files(driver_name),
            slurmd: NodeSlurmd {
                node: node.to_owned(),
                plugin_dir: setting(&files.slurm_conf, "PluginDir").map(|dir| dir.value.to_owned()),
                slurm: Slurm::new(&commands, slurmd::TIME_LIMIT),
            },
        })
    }

    /// Uses these commands, and not those in the usual folders, where only scontrol can tell the order.
    pub fn asking(mut self, slurm: &Slurm) -> NodeGres {
        self.slurmd.slurm = slurm.clone();
        self
    }

    /// The least number of physical NVIDIA GPUs that the node is configured with. The MIG slices of
    /// one GPU count once, unless neither their files nor their type show that they are slices.
    pub fn gpu_count(&self) -> Option<usize> {
        self.config.gpu_count()
    }

    /// Whether the node has shards or MPS.
    pub fn shares_gpus(&self) -> bool {
        self.config.shares_gpus
    }

    pub fn has_several_types(&self) -> bool {
        self.config.has_several_types
    }

    /// Element i is what Slurm's index i means; `None` is a device that is none of these GPUs.
    ///
    /// `detected` must hold all of the node's GPUs.
    pub fn device_order(
        &self,
        detected: &[DetectedGpu],
    ) -> Result<Vec<Option<SlurmDevice>>, OrderError> {
        self.config.device_order(detected, &self.slurmd)
    }
}
