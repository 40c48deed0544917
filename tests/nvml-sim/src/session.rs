//! This process's time as a client, from its first `nvmlInit` to its last `nvmlShutdown`.

use std::fs::File;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::{Error, Result};
use crate::node::{Address, Node, is_held_by_others};

struct Session {
    address: Address,
    /// A forked child that starts NVML is a client of its own.
    pid: u32,
    client_lock: File,
    /// Places on the node, which are the indices of a process that sees every GPU.
    hidden: Vec<usize>,
    /// The calls of `nvmlInit` that have had no `nvmlShutdown`.
    depth: u32,
}

/// Never held while waiting for a node's lock.
static SESSION: Mutex<Option<Session>> = Mutex::new(None);

fn session() -> MutexGuard<'static, Option<Session>> {
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn begin(address: &Address, node: &Node, hidden: Vec<usize>) -> Result {
    let pid = std::process::id();
    match &mut *session() {
        Some(open) if open.pid == pid => open.depth += 1,
        place => {
            let (address, client_lock) = (address.clone(), node.attach()?);
            *place = Some(Session {
                address,
                pid,
                client_lock,
                hidden,
                depth: 1,
            });
        }
    }
    Ok(())
}

pub fn end() {
    let mut place = session();
    match &mut *place {
        Some(open) if open.depth > 1 => open.depth -= 1,
        _ => *place = None,
    }
}

pub fn address() -> Result<Address> {
    match &*session() {
        Some(open) => Ok(open.address.clone()),
        None => Err(Error::UNINITIALIZED),
    }
}

/// The place on the node of each GPU that this process sees, by its index here.
pub fn visible(node: &Node) -> Result<Vec<usize>> {
    let session = session();
    let hidden = &session.as_ref().ok_or(Error::UNINITIALIZED)?.hidden;
    let places = 0..node.driver.gpu_count;
    Ok(places.filter(|place| !hidden.contains(place)).collect())
}

/// This process's index for the GPU at a place.
pub fn index_of(place: usize) -> Result<usize> {
    let session = session();
    let hidden = &session.as_ref().ok_or(Error::UNINITIALIZED)?.hidden;
    Ok(place - hidden.iter().filter(|other| **other < place).count())
}

/// The node must be locked.
pub fn has_other_clients() -> Result<bool> {
    let session = session();
    let own = &session.as_ref().ok_or(Error::UNINITIALIZED)?.client_lock;
    let has_others = is_held_by_others(own);
    own.lock_shared()?;
    Ok(has_others?)
}
