//! One process's view of its node: the config, the files, the GPUs and Slurm's order of them.

use std::time::Duration;

use host::config::Config;
use host::node_files::{FileError, NodeFiles, NodeLock};
use libpower::converge::UnsavedAllocations;
use libpower::gpu::Inventory;
use libpower::node::Record;
use slurm::commands::Slurm;
use slurm::node_gres::NodeGres;

use crate::hidden;
use crate::mapping::{self, SlurmOrder};
use crate::nvml::Driver;

/// After a failover, each command first waits for the silent primary: `TCPTimeout`, which is 2 s by default.
pub const SLURM_TIME_LIMIT: Duration = Duration::from_secs(5);

pub struct NodeContext {
    pub config: Config,
    /// The keys that have changed in the file, and that a running agent cannot follow.
    pub need_restart: Vec<&'static str>,
    pub files: NodeFiles,
    pub slurm: Slurm,
    pub is_agent: bool,
    /// Absent before NVML is started, when that fails, and while the agent has let go of it.
    pub driver: Option<Driver>,
    /// The GPUs as last listed, or why there are none.
    pub inventory: Result<Inventory, String>,
    pub unsaved: UnsavedAllocations,
}

impl NodeContext {
    pub fn new(config: Config, name: &str) -> Result<NodeContext, FileError> {
        Ok(NodeContext {
            files: NodeFiles::new(&config.state_dir, name)?,
            slurm: Slurm::new(&config.slurm, SLURM_TIME_LIMIT),
            config,
            need_restart: Vec::new(),
            is_agent: false,
            driver: None,
            inventory: Err("it has not been started".to_owned()),
            unsaved: UnsavedAllocations::default(),
        })
    }

    /// For a command that an admin runs. Without a `name`, it takes this machine's in Slurm, or else the host name.
    pub fn for_command(config: Config, name: Option<String>) -> Result<NodeContext, FileError> {
        let name = name
            .or_else(|| slurm::node_name::find(&config))
            .unwrap_or_else(host::system::node_name);
        NodeContext::new(config, &name)
    }

    pub fn has_server(&self) -> bool {
        !self.config.server.url.is_empty()
    }

    /// Whether the config says that the node may lie inside a budget.
    pub fn expects_budget(&self) -> bool {
        self.has_server() && self.config.server.topology.is_some()
    }

    /// The record as the next step will find it, or an empty one if it cannot be read. Only a step under the lock repairs it.
    pub fn record(&self) -> Record {
        let mut record = self.files.read_record().unwrap_or_default();
        self.unsaved.add_to(&mut record, &host::system::node_time());
        record
    }

    pub fn lock(&self) -> Result<NodeLock, FileError> {
        self.files.lock(self.config.hook.deadline.0)
    }

    pub fn gpus(&self) -> Result<(&Driver, &Inventory), &str> {
        let inventory = self.inventory.as_ref().map_err(String::as_str)?;
        let driver = self.driver.as_ref().ok_or("the agent has let go of it")?;
        Ok((driver, inventory))
    }

    /// The GPUs as last seen in this boot.
    fn known_gpus(&self) -> Inventory {
        let boot_id = host::system::uptime().boot_id;
        match self.files.read_record() {
            Ok(record) if record.boot_id == boot_id => record.inventory,
            _ => Inventory::default(),
        }
    }

    fn last_mapped_gpus(&self) -> Option<Inventory> {
        Some(self.known_gpus()).filter(|known| !known.slurm_order.is_empty())
    }

    /// Starts NVML, unless it is running, and lists the GPUs.
    pub fn attach(&mut self) {
        self.attach_knowing(&self.known_gpus());
    }

    /// The same for a process that may be in a job's device cgroup.
    pub fn attach_as_hook(&mut self) {
        let known = self.known_gpus();
        self.attach_knowing(&known);
        let gres = self.load_gres().ok();
        let configured = gres.and_then(|gres| gres.gpu_count()).unwrap_or(0);
        if let Ok(seen) = &mut self.inventory {
            let denied = hidden::denied_gpus();
            *seen = hidden::complete(std::mem::take(seen), &known, denied, configured);
        }
    }

    pub fn attach_knowing(&mut self, known: &Inventory) {
        let driver = match self.driver.take() {
            Some(driver) => Ok(driver),
            None => Driver::open(&self.config.nvml.library),
        };
        let listed = driver.and_then(|driver| self.driver.insert(driver).list(known));
        self.inventory = listed.map_err(|error| error.to_string());
        if self.inventory.is_err() {
            self.detach();
        }
    }

    pub fn detach(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.close();
        }
    }

    pub fn load_gres(&self) -> Result<NodeGres, String> {
        let gres = NodeGres::load(&self.slurm.conf_path(), &self.files.node);
        Ok(gres.map_err(|error| error.to_string())?.asking(&self.slurm))
    }

    /// The GPUs and Slurm's order of them. If NVML is down or has lost a GPU, both are as last seen in this boot.
    pub fn map_devices(&mut self, gres: Result<&NodeGres, &String>) -> (Inventory, SlurmOrder) {
        let (inventory, order) = match &self.inventory {
            Ok(inventory) => {
                let order = if !inventory.unreadable.is_empty()
                    && let Some(earlier) = self.last_mapped_gpus()
                {
                    Ok(earlier.slurm_order)
                } else {
                    mapping::slurm_order(gres, inventory)
                };
                (inventory.clone(), order)
            }
            Err(why) => match self.last_mapped_gpus() {
                Some(inventory) => (inventory.clone(), mapping::slurm_order(gres, &inventory)),
                None => (Inventory::default(), Err(format!("NVML failed: {why}"))),
            },
        };
        if let (Ok(live), Ok(order)) = (&mut self.inventory, &order) {
            live.slurm_order.clone_from(order);
        }
        (inventory, order)
    }
}
