//! What has been learnt about each node's slurmd, kept for as long as that process lives.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::process::SlurmdProcess;
use crate::version::SlurmVersion;

/// How long facts are kept where no slurmd can be seen, so that its restart would go unnoticed.
const WITHOUT_PROCESS: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct CachedFacts {
    pub process: Option<SlurmdProcess>,
    pub version: Option<SlurmVersion>,
    pub has_plugin: BTreeMap<String, bool>,
    since: Instant,
}

static BY_NODE: Mutex<BTreeMap<String, CachedFacts>> = Mutex::new(BTreeMap::new());

impl CachedFacts {
    /// A copy, so that no lock is held while Slurm is asked.
    pub fn get(node: &str) -> CachedFacts {
        let mut by_node = BY_NODE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = by_node.get(node)
            && known.is_current(node)
        {
            return known.clone();
        }
        let fresh = CachedFacts {
            process: SlurmdProcess::of_node(node),
            version: None,
            has_plugin: BTreeMap::new(),
            since: Instant::now(),
        };
        by_node.insert(node.to_owned(), fresh.clone());
        fresh
    }

    pub fn store(self, node: &str) {
        let mut by_node = BY_NODE.lock().unwrap_or_else(PoisonError::into_inner);
        by_node.insert(node.to_owned(), self);
    }

    fn is_current(&self, node: &str) -> bool {
        match &self.process {
            Some(process) => process.is_running(),
            None => {
                self.since.elapsed() < WITHOUT_PROCESS && SlurmdProcess::of_node(node).is_none()
            }
        }
    }
}
