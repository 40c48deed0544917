//! A node's state on disk. `driver.json` is also the node's lock, and each GPU has its own file.

use std::cell::RefCell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::changes::{self, Changes};
use crate::events::{self, Cause};
use crate::fault::Fault;
use crate::gpu::{Gpu, Identity};
use crate::page::Page;

/// The files of the node that was used last. A file lock is per descriptor, so threads take turns through this.
static OPEN_FILES: Mutex<Option<OpenFiles>> = Mutex::new(None);

struct OpenFiles {
    /// A forked child would share its parent's lock.
    pid: u32,
    address: Address,
    changes: Changes,
    driver: Page<Driver>,
    gpus: RefCell<BTreeMap<usize, Page<Gpu>>>,
}

/// The library may be unloaded next, and nothing drops a static.
pub fn close_files() {
    OPEN_FILES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take();
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Driver {
    pub version: String,
    pub gpu_count: usize,
    pub faults: Vec<Fault>,
}

/// Where a node's state is.
#[derive(Clone, PartialEq, Deserialize)]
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
            create_for_all(&folder.join("driver.json"))?;
            create_for_all(&folder.join("changes"))?.set_len(changes::SIZE as u64)?;
            let changes = Changes::open(&folder.join("changes"))?;
            Page::open(&folder.join("driver.json"))?.write(&Driver::default(), &changes)?;
        }
        Ok(())
    }

    /// The GPU as this process last read it, if the node has not changed since and has no faults. It takes no lock.
    pub fn unchanged_gpu(&self, index: usize) -> Option<Gpu> {
        let held = OPEN_FILES.lock().unwrap_or_else(PoisonError::into_inner);
        let files = held.as_ref().filter(|files| files.address == *self)?;
        let driver = files.driver.current(&files.changes)?;
        let gpus = files.gpus.borrow();
        let gpu = gpus.get(&index)?.current(&files.changes)?;
        (driver.faults.is_empty() && index < driver.gpu_count).then(|| gpu.clone())
    }

    pub fn lock(&self) -> io::Result<Node<'_>> {
        let mut held = OPEN_FILES.lock().unwrap_or_else(PoisonError::into_inner);
        let pid = std::process::id();
        let mut files = match held
            .take()
            .filter(|files| (files.pid, &files.address) == (pid, self))
        {
            Some(files) => files,
            None => OpenFiles {
                pid,
                address: self.clone(),
                changes: Changes::open(&self.folder().join("changes"))?,
                driver: Page::open(&self.folder().join("driver.json"))?,
                gpus: RefCell::default(),
            },
        };
        while let Err(error) = files.driver.file.lock() {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(Node {
            address: self,
            driver: files.driver.read(&files.changes)?,
            files: Some(files),
            held,
        })
    }
}

/// A node, locked for as long as this lives.
pub struct Node<'a> {
    address: &'a Address,
    /// Taken from `held`, and put back there on drop.
    files: Option<OpenFiles>,
    held: MutexGuard<'static, Option<OpenFiles>>,
    pub driver: Driver,
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        *self.held = self
            .files
            .take()
            .filter(|files| files.driver.file.unlock().is_ok());
    }
}

impl Node<'_> {
    fn files(&self) -> io::Result<&OpenFiles> {
        self.files.as_ref().ok_or(io::ErrorKind::NotFound.into())
    }

    fn on_page<T>(
        &self,
        index: usize,
        act: impl FnOnce(&mut Page<Gpu>, &Changes) -> io::Result<T>,
    ) -> io::Result<T> {
        let files = self.files()?;
        match files.gpus.borrow_mut().entry(index) {
            Entry::Occupied(page) => act(page.into_mut(), &files.changes),
            Entry::Vacant(place) => act(
                place.insert(Page::open(&self.gpu_path(index))?),
                &files.changes,
            ),
        }
    }

    pub fn save_driver(&self) -> io::Result<()> {
        let files = self.files()?;
        files.driver.write(&self.driver, &files.changes)
    }

    pub fn gpu(&self, index: usize) -> io::Result<Gpu> {
        let mut gpu = self.on_page(index, Page::read)?;
        self.log(index, &mut gpu)?;
        Ok(gpu)
    }

    pub fn save_gpu(&self, index: usize, gpu: &mut Gpu) -> io::Result<()> {
        self.on_page(index, |page, changes| page.write(gpu, changes))?;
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
        self.on_page(index, |page, changes| page.write(gpu, changes))
    }

    fn gpu_path(&self, index: usize) -> PathBuf {
        self.address.folder().join(format!("gpu{index}.json"))
    }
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
