//! Keeps the ledger's copy of Slurm's account tree up to date.

use std::time::{Duration, Instant};

use ledger::{Observation, views};
use libpower::protocol::admission::{Gpus, JobStart};
use slurm::commands::Slurm;
use tokio::sync::Mutex;

use crate::Server;
use crate::blocking::blocking;
use crate::error::ApiError;

/// PrologSlurmctld waits two seconds for its answer.
const SLURM_TIME_LIMIT: Duration = Duration::from_millis(1200);
const USUAL_AGE: Duration = Duration::from_secs(30);

/// When sacctmgr was last asked, and whether it answered.
#[derive(Default)]
pub struct LastAccountQuery(Mutex<Option<(Instant, bool)>>);

/// Asks sacctmgr, unless its last answer is younger than `max_age`.
///
/// After a failure, such as on a cluster without slurmdbd, the stored tree serves for a while.
pub async fn refresh(server: &Server, max_age: Duration) -> Result<(), ApiError> {
    let called = Instant::now();
    let mut last = server.accounts.0.lock().await;
    if let Some((asked, answered)) = *last
        && called <= asked + if answered { max_age } else { USUAL_AGE }
    {
        return Ok(());
    }
    let asked = Instant::now();
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    let tree = blocking(move || slurm.account_tree()).await;
    *last = Some((asked, tree.is_ok()));
    let Ok(tree) = tree else { return Ok(()) };
    server.engine.observe(Observation::AccountTree(tree)).await
}

/// A sub-account that was made a moment ago must not be refused, or put in the wrong pool.
pub async fn refresh_for(server: &Server, start: &JobStart) -> Result<(), ApiError> {
    let Some(account) = start.job.account.clone() else {
        return Ok(());
    };
    let job = start.job.clone();
    let request = start.request;
    let has_gpus = start.gpus != Gpus::None;
    let max_age = server.engine.read(move |ledger, _| {
        let pools = views::pools(ledger);
        if !pools.depend_on_accounts() {
            return None;
        }
        let is_unknown = account != "root" && !pools.account_tree.contains_key(&account);
        if is_unknown || pools.place(&job, &request, &[], has_gpus).is_err() {
            return Some(Duration::ZERO);
        }
        Some(USUAL_AGE)
    });
    match max_age.await? {
        Some(max_age) => refresh(server, max_age).await,
        None => Ok(()),
    }
}
