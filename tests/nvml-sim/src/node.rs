//! A node's state on disk. `driver.json` is also the node's lock, and each GPU and module has its own file.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::cost::{Calls, Timing};
use crate::events::{self, Cause};
use crate::fault::Fault;
use crate::gpu::{Gpu, Identity};
use crate::module;
use crate::page::{self, create_for_all};
use crate::sensor::clock_us;

#[derive(Default, Serialize, Deserialize)]
pub struct Driver {
    pub version: String,
    pub gpu_count: usize,
    pub timing: Timing,
    pub faults: Vec<Fault>,
}

/// Where a node's state is.
#[derive(Clone, Deserialize)]
pub struct Address {
    pub root: PathBuf,
    pub node: String,
}

impl Address {
    fn folder(&self) -> PathBuf {
        self.root.join("nodes").join(&self.node)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    /// Makes a node without GPUs, unless it exists.
    pub fn create(&self) -> io::Result<()> {
        if !self.folder().exists() {
            fs::create_dir_all(self.folder())?;
            create_for_all(&self.root.join("events.log"))?;
            create_for_all(&self.path("clients"))?;
            create_for_all(&self.path("driver.json"))?;
            Calls(self.path("calls")).create()?;
            page::write(&self.path("driver.json"), &Driver::default())?;
        }
        Ok(())
    }

    /// Each call opens the file anew, so the lock also parts threads and forked children.
    pub fn lock(&self) -> io::Result<Node<'_>> {
        let path = self.path("driver.json");
        let lock = File::open(&path)?;
        while let Err(error) = lock.lock() {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(Node {
            address: self,
            lock,
            driver: page::read(&path)?,
        })
    }
}

/// A node, locked for as long as this lives.
pub struct Node<'a> {
    address: &'a Address,
    lock: File,
    pub driver: Driver,
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        // Closing is not enough if another thread has forked meanwhile.
        let _ = self.lock.unlock();
    }
}

impl Node<'_> {
    pub fn calls(&self) -> Calls {
        Calls(self.address.path("calls"))
    }

    pub fn save_driver(&self) -> io::Result<()> {
        page::write(&self.address.path("driver.json"), &self.driver)
    }

    pub fn gpu(&self, index: usize) -> io::Result<Gpu> {
        let mut gpu: Gpu = page::read(&self.gpu_path(index))?;
        if let Some(members) = &gpu.module_members {
            gpu.module = Some(page::read(&self.module_path(members.start))?);
        }
        self.log(index, &mut gpu)?;
        Ok(gpu)
    }

    /// The draw follows a change from here on, on the GPU's whole module if it has one.
    pub fn save_gpu(&self, index: usize, mut gpu: Gpu) -> io::Result<()> {
        let (Some(members), Some(mut module)) = (gpu.module_members.clone(), gpu.module.take())
        else {
            gpu.settle(u32::MAX, clock_us());
            return self.write_gpu(index, &mut gpu);
        };
        let mut gpus = Vec::new();
        for member in members.clone() {
            gpus.push(if member == index {
                gpu.clone()
            } else {
                self.gpu(member)?
            });
        }
        module.settle(&mut gpus);
        page::write(&self.module_path(members.start), &module)?;
        for (member, gpu) in members.zip(&mut gpus) {
            self.write_gpu(member, gpu)?;
        }
        Ok(())
    }

    pub fn change_gpus(&self, mut change: impl FnMut(&mut Gpu)) -> io::Result<()> {
        for index in 0..self.driver.gpu_count {
            let mut gpu = self.gpu(index)?;
            change(&mut gpu);
            self.save_gpu(index, gpu)?;
        }
        Ok(())
    }

    /// Replaces all the node's GPUs.
    pub fn install(&mut self, identities: &[Identity]) -> io::Result<()> {
        self.change_gpus(Gpu::remove)?;
        self.driver.gpu_count = identities.len();
        for (index, identity) in identities.iter().enumerate() {
            let mut gpu = Gpu::install(identity.clone(), module::members(identities, index));
            if let (Some(members), Some(module)) = (&gpu.module_members, &gpu.module) {
                create_for_all(&self.module_path(members.start))?;
                page::write(&self.module_path(members.start), module)?;
            }
            create_for_all(&self.gpu_path(index))?;
            self.write_gpu(index, &mut gpu)?;
        }
        // A module's draw can be settled only once all its GPUs are there.
        self.change_gpus(|_| {})?;
        self.save_driver()
    }

    /// The caller is a client until the file closes, which the kernel sees to if it is killed.
    pub fn attach(&self) -> io::Result<File> {
        let clients = File::open(self.address.path("clients"))?;
        clients.lock_shared()?;
        Ok(clients)
    }

    pub fn has_clients(&self) -> io::Result<bool> {
        is_held_by_others(&File::open(self.address.path("clients"))?)
    }

    /// With no client left, GPUs without persistence mode lose their settings. A killed client
    /// cannot see to that, so whoever comes next does, before looking at anything.
    pub fn unload_if_unused(&self) -> io::Result<()> {
        if self.has_clients()? {
            return Ok(());
        }
        for index in 0..self.driver.gpu_count {
            let mut gpu = self.gpu(index)?;
            if !gpu.persistence() {
                gpu.lose_settings(Cause::Unload);
            }
            if !gpu.unlogged.is_empty() {
                self.save_gpu(index, gpu)?;
            }
        }
        Ok(())
    }

    fn write_gpu(&self, index: usize, gpu: &mut Gpu) -> io::Result<()> {
        page::write(&self.gpu_path(index), gpu)?;
        self.log(index, gpu)
    }

    /// A kill between the two writes makes the next caller repeat lines, and readers drop repeats.
    fn log(&self, index: usize, gpu: &mut Gpu) -> io::Result<()> {
        if gpu.unlogged.is_empty() {
            return Ok(());
        }
        let unlogged = std::mem::take(&mut gpu.unlogged);
        events::append(&self.address.root, &self.address.node, &unlogged)?;
        page::write(&self.gpu_path(index), gpu)
    }

    fn gpu_path(&self, index: usize) -> PathBuf {
        self.address.path(&format!("gpu{index}.json"))
    }

    fn module_path(&self, first_gpu: usize) -> PathBuf {
        self.address.path(&format!("module{first_gpu}.json"))
    }
}

/// Asking gives up the file's own lock, so ask only while the node is locked.
pub fn is_held_by_others(clients: &File) -> io::Result<bool> {
    let is_held = match clients.try_lock() {
        Ok(()) => false,
        Err(TryLockError::WouldBlock) => true,
        Err(TryLockError::Error(error)) => return Err(error),
    };
    clients.unlock()?;
    Ok(is_held)
}
