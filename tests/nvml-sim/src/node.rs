//! A node's state on disk. `driver.json` is also the node's lock, and each GPU has its own file.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::events::{self, Cause};
use crate::fault::Fault;
use crate::gpu::{Gpu, Identity};

/// A file is rewritten in place by one write of at most a page, which a kill cannot cut short.
const PAGE: usize = 4096;

#[derive(Default, Serialize, Deserialize)]
pub struct Driver {
    pub version: String,
    pub gpu_count: usize,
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

    /// Makes a node without GPUs, unless it exists.
    pub fn create(&self) -> io::Result<()> {
        let folder = self.folder();
        if !folder.exists() {
            fs::create_dir_all(&folder)?;
            create_for_all(&self.root.join("events.log"))?;
            create_for_all(&folder.join("clients"))?;
            write(
                &create_for_all(&folder.join("driver.json"))?,
                &Driver::default(),
            )?;
        }
        Ok(())
    }

    pub fn lock(&self) -> io::Result<Node<'_>> {
        let file = open(&self.folder().join("driver.json"))?;
        while let Err(error) = file.lock() {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(Node {
            address: self,
            driver: read(&file)?,
            file,
        })
    }
}

/// A node, locked for as long as this lives.
pub struct Node<'a> {
    address: &'a Address,
    file: File,
    pub driver: Driver,
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        // Closing would not unlock while a child that another thread forked still has the file.
        let _ = self.file.unlock();
    }
}

impl Node<'_> {
    pub fn save_driver(&self) -> io::Result<()> {
        write(&self.file, &self.driver)
    }

    pub fn gpu(&self, index: usize) -> io::Result<Gpu> {
        let mut gpu: Gpu = read(&open(&self.gpu_path(index))?)?;
        self.log(index, &mut gpu)?;
        Ok(gpu)
    }

    pub fn save_gpu(&self, index: usize, gpu: &mut Gpu) -> io::Result<()> {
        write(&open(&self.gpu_path(index))?, gpu)?;
        self.log(index, gpu)
    }

    pub fn change_gpus(&self, mut change: impl FnMut(&mut Gpu)) -> io::Result<()> {
        (0..self.driver.gpu_count).try_for_each(|index| {
            let mut gpu = self.gpu(index)?;
            change(&mut gpu);
            self.save_gpu(index, &mut gpu)
        })
    }

    /// Replaces all the node's GPUs.
    pub fn install(&mut self, identities: Vec<Identity>) -> io::Result<()> {
        self.change_gpus(Gpu::remove)?;
        self.driver.gpu_count = identities.len();
        for (index, identity) in identities.into_iter().enumerate() {
            create_for_all(&self.gpu_path(index))?;
            self.save_gpu(index, &mut Gpu::install(identity))?;
        }
        self.save_driver()
    }

    /// The caller is a client until the file closes, which the kernel sees to if it is killed.
    pub fn attach(&self) -> io::Result<File> {
        let clients = File::open(self.address.folder().join("clients"))?;
        clients.lock_shared()?;
        Ok(clients)
    }

    /// With no client left, GPUs without persistence mode lose their settings. A killed client
    /// cannot see to that, so whoever comes next does, before looking at anything.
    pub fn unload_if_unused(&self) -> io::Result<()> {
        let clients = File::open(self.address.folder().join("clients"))?;
        match clients.try_lock() {
            Ok(()) => clients.unlock()?,
            Err(TryLockError::WouldBlock) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        for index in 0..self.driver.gpu_count {
            let mut gpu = self.gpu(index)?;
            if !gpu.persistence() {
                gpu.lose_settings(Cause::Unload);
            }
            if !gpu.unlogged.is_empty() {
                self.save_gpu(index, &mut gpu)?;
            }
        }
        Ok(())
    }

    /// A kill between the two writes makes the next caller repeat lines, and readers drop repeats.
    fn log(&self, index: usize, gpu: &mut Gpu) -> io::Result<()> {
        if gpu.unlogged.is_empty() {
            return Ok(());
        }
        let unlogged = std::mem::take(&mut gpu.unlogged);
        events::append(&self.address.root, &self.address.node, &unlogged)?;
        write(&open(&self.gpu_path(index))?, gpu)
    }

    fn gpu_path(&self, index: usize) -> PathBuf {
        self.address.folder().join(format!("gpu{index}.json"))
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(path)
}

/// Any user may be a client, and even one that only reads may have to unload.
fn create_for_all(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)?;
    file.set_permissions(Permissions::from_mode(0o666))?;
    Ok(file)
}

/// Only the first line counts. What follows it is left over from longer versions.
fn read<T: DeserializeOwned>(mut file: &File) -> io::Result<T> {
    let mut page = [0; PAGE];
    let length = file.read(&mut page)?;
    Ok(T::deserialize(&mut serde_json::Deserializer::from_slice(
        &page[..length],
    ))?)
}

fn write(file: &File, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    if line.len() > PAGE {
        return Err(io::Error::other("the state outgrew one page"));
    }
    file.write_all_at(&line, 0)
}
