//! Keeps the ledger's copy of Slurm's account tree up to date.

use std::sync::Arc;
use std::time::{Duration, Instant};

use host::log::LastError;
use ledger::{Ledger, Observation, views};
use libpower::accounts::AccountTree;
use libpower::protocol::admission::{Gpus, JobStart};
use slurm::commands::Slurm;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;

/// sacctmgr lists every user's association, which takes long on a large site.
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(120);
/// PrologSlurmctld waits two seconds for its answer.
const JOB_PATIENCE: Duration = Duration::from_millis(1200);
/// The CLI waits fifteen.
const ADMIN_PATIENCE: Duration = Duration::from_secs(10);
const USUAL_AGE: Duration = Duration::from_secs(30);

/// It is locked while sacctmgr runs.
#[derive(Default)]
pub struct LastAccountQuery(Arc<Mutex<Query>>);

#[derive(Default)]
struct Query {
    /// When sacctmgr was last asked, and when it was done.
    times: Option<(Instant, Instant)>,
    has_failed: bool,
    last_error: LastError,
}

impl Query {
    /// After a failure, such as on a cluster without slurmdbd, the stored tree serves for a while.
    fn serves(&self, called: Instant, needs_newest: bool) -> bool {
        match self.times {
            Some((asked, _)) if needs_newest && !self.has_failed => called <= asked,
            Some((_, done)) => called <= done + USUAL_AGE,
            None => false,
        }
    }
}

/// Asks sacctmgr afresh, for an admin.
pub async fn refresh(server: &'static Server) {
    refresh_within(server, true, ADMIN_PATIENCE).await;
}

/// The tree for a report or a list. Where sacctmgr is slow, the stored one serves.
pub async fn tree(server: &'static Server, caller: Caller) -> Result<AccountTree, ApiError> {
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    let stored = || {
        server
            .engine
            .peek(|ledger| views::pools(ledger).account_tree.clone())
    };
    if !blocking(move || slurm.lacks_accounting()).await {
        let patience = if stored().await?.is_empty() {
            ADMIN_PATIENCE
        } else {
            JOB_PATIENCE
        };
        refresh_within(server, caller.is_admin, patience).await;
    }
    stored().await
}

/// A query that outlasts the caller's patience goes on, and its answer serves those who come later.
/// Returns whether sacctmgr is still at work.
async fn refresh_within(server: &'static Server, needs_newest: bool, patience: Duration) -> bool {
    let called = Instant::now();
    let refreshed = tokio::time::timeout(patience, async {
        let last = server.accounts.0.clone().lock_owned().await;
        if !last.serves(called, needs_newest) {
            tokio::spawn(query(server, last)).await.ok();
        }
    });
    let is_late = refreshed.await.is_err();
    if is_late {
        tracing::warn!(
            "sacctmgr has not answered within {} s, so the accounts that it gave last serve meanwhile",
            patience.as_secs_f32()
        );
    }
    is_late
}

async fn query(server: &'static Server, mut last: OwnedMutexGuard<Query>) {
    let asked = Instant::now();
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    let stored = match blocking(move || slurm.account_tree()).await {
        Ok(tree) => {
            let stored = server.engine.observe(Observation::AccountTree(tree)).await;
            stored.map_err(|error| error.to_string())
        }
        Err(error) => Err(error.to_string()),
    };
    last.times = Some((asked, Instant::now()));
    last.has_failed = stored.is_err();
    if let Err(error) = stored {
        last.last_error.warn(format_args!(
            "cannot learn Slurm's accounts, so a new sub-account does not count under its parent: {error}"
        ));
    } else {
        last.last_error.clear();
    }
}

/// What the stored tree says of a job's account.
pub struct Doubts {
    is_unknown: bool,
    is_refused: bool,
}

/// Absent where the job's pool does not depend on the tree.
pub fn doubts_about(ledger: &Ledger, start: &JobStart) -> Option<Doubts> {
    let account = start.job.account.as_ref()?;
    let pools = views::pools(ledger);
    if !pools.depend_on_accounts() {
        return None;
    }
    let placed = pools.place(&start.job, &start.request, &[], start.gpus != Gpus::None);
    Some(Doubts {
        is_unknown: account != "root" && !pools.account_tree.contains_key(account),
        is_refused: placed.is_err(),
    })
}

/// A sub-account that was made a moment ago must not be refused, or put in the wrong pool. Returns whether
/// the job's account is unknown only until sacctmgr has answered.
pub async fn refresh_for(server: &'static Server, doubts: Doubts) -> bool {
    let Doubts {
        is_unknown,
        is_refused,
    } = doubts;
    let is_late = refresh_within(server, is_unknown || is_refused, JOB_PATIENCE).await;
    is_unknown && is_late
}
