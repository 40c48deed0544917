//! One process's view of its node: the files, the GPUs and Slurm's order of them.

use std::time::Duration;

use host::config::Config;
use host::node_files::{FileError, NodeFiles};
use host::slurm::Slurm;
use host::slurm_files::NodeGres;
use host::system::now;
use libpower::hold::HoldId;
use libpower::inventory::Inventory;
use libpower::meter::Counters;
use libpower::units::JobId;

use crate::log;
use crate::mapping::{self, Order};
use crate::nvml::{Driver, DriverError};

pub const SLURM_TIME_LIMIT: Duration = Duration::from_secs(3);
/// Without a server, a node asks Slurm about its holds at most this often.
const SLURM_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const YOUNGEST_SUSPECT: Duration = Duration::from_secs(1);

pub struct Station<'a> {
    pub config: &'a Config,
    pub files: NodeFiles,
    pub slurm: Slurm,
    /// The driver and its GPUs, or why there are none.
    pub gpus: Result<(Driver, Inventory), String>,
}

pub fn open_driver(config: &Config) -> Result<Driver, String> {
    Driver::open(&config.nvml.library).map_err(|error| error.to_string())
}

/// The GPUs as last seen in this boot.
fn known_gpus(files: &NodeFiles) -> Option<Inventory> {
    let record = files.read_record().ok()?;
    (record.boot_id == host::system::stamp().boot_id).then_some(record.inventory)
}

impl<'a> Station<'a> {
    pub fn new(
        config: &'a Config,
        node: &str,
        driver: Result<Driver, String>,
    ) -> Result<Station<'a>, FileError> {
        Station::open(config, node, driver, |driver, _| driver.inventory())
    }

    /// For Epilog, which need not list the GPUs again: each is checked against its UUID before it is used.
    pub fn with_known_gpus(
        config: &'a Config,
        node: &str,
        driver: Result<Driver, String>,
    ) -> Result<Station<'a>, FileError> {
        Station::open(config, node, driver, |driver, files| {
            known_gpus(files)
                .filter(|known| !known.gpus.is_empty() && known.unreadable.is_empty())
                .map_or_else(|| driver.inventory(), Ok)
        })
    }

    fn open(
        config: &'a Config,
        node: &str,
        driver: Result<Driver, String>,
        list_gpus: impl FnOnce(&Driver, &NodeFiles) -> Result<Inventory, DriverError>,
    ) -> Result<Station<'a>, FileError> {
        let files = NodeFiles::new(&config.state_dir, node)?;
        let gpus = driver.and_then(|driver| {
            let inventory = list_gpus(&driver, &files).map_err(|error| error.to_string())?;
            Ok((driver, inventory))
        });
        Ok(Station {
            config,
            files,
            slurm: Slurm::new(&config.slurm, SLURM_TIME_LIMIT),
            gpus,
        })
    }

    pub fn load_gres(&self) -> Result<NodeGres, String> {
        NodeGres::load(&self.slurm.conf_path(), &self.files.node).map_err(|error| error.to_string())
    }

    /// The GPUs and Slurm's order of them. If NVML is down or has lost a GPU, both are as last seen in this boot.
    pub fn survey(&mut self, gres: Result<&NodeGres, &String>) -> (Inventory, Order) {
        let remembered = || known_gpus(&self.files).filter(|known| !known.slurm_order.is_empty());
        let (inventory, order) = match &self.gpus {
            Ok((_, inventory)) => {
                let earlier = (!inventory.unreadable.is_empty())
                    .then(remembered)
                    .flatten();
                (
                    inventory.clone(),
                    earlier.map_or_else(
                        || mapping::slurm_order(gres, inventory),
                        |earlier| Ok(earlier.slurm_order),
                    ),
                )
            }
            Err(why) => match remembered() {
                Some(inventory) => (inventory.clone(), mapping::slurm_order(gres, &inventory)),
                None => (Inventory::default(), Err(format!("NVML failed: {why}"))),
            },
        };
        if let (Ok((_, live)), Ok(order)) = (&mut self.gpus, &order) {
            live.slurm_order.clone_from(order);
        }
        (inventory, order)
    }

    pub fn counters(&self, uuid: &str) -> Counters {
        let Ok((driver, inventory)) = &self.gpus else {
            return Counters::default();
        };
        inventory
            .gpus
            .iter()
            .find(|gpu| gpu.uuid == uuid)
            .map(|gpu| driver.counters(gpu))
            .unwrap_or_default()
    }

    /// The holds whose jobs Slurm shows gone, or `None` if it was not asked. With a server, that asks instead.
    pub fn holds_gone_by_slurm(&self, except: Option<JobId>) -> Option<Vec<HoldId>> {
        let record = self
            .config
            .server
            .url
            .is_none()
            .then(|| self.files.read_record().ok())??;
        let suspects = || {
            record.open_holds().filter(|hold| {
                Some(hold.job.id) != except && now().since(hold.started) > YOUNGEST_SUSPECT
            })
        };
        if suspects().next().is_none()
            || now().since(record.checked_with_slurm) < SLURM_CHECK_INTERVAL
        {
            return None;
        }
        let queue = self
            .slurm
            .queue()
            .inspect_err(|error| log::problem(error))
            .ok();
        let gone = suspects().filter(|hold| {
            queue
                .as_ref()
                .is_some_and(|queue| queue.is_gone_from(hold.job.id, &self.files.node))
        });
        Some(gone.map(|hold| hold.id.clone()).collect())
    }
}
