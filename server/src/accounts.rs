//! Keeps the ledger's copy of Slurm's account tree fresh enough for the job or the change at hand.

use std::sync::Arc;
use std::time::{Duration, Instant};

use libpower::protocol::admission::{Gpus, JobStart};
use slurm::commands::Slurm;
use tokio::sync::Mutex;

use crate::Server;
use crate::engine::{Fault, State};
use crate::http::blocking;

/// PrologSlurmctld waits two seconds for its answer.
const SLURM_TIME_LIMIT: Duration = Duration::from_millis(1200);
const USUAL_AGE: Duration = Duration::from_secs(30);

/// When sacctmgr was last asked, and whether it answered.
#[derive(Default)]
pub struct Accounts(Mutex<Option<(Instant, bool)>>);

/// Asks again unless an answer is younger than `max_age`. After a failure, as without slurmdbd, the stored tree serves for a while.
pub async fn refresh(server: &Server, max_age: Duration) -> Result<(), Fault> {
    let called = Instant::now();
    let mut last = server.accounts.0.lock().await;
    if last.is_some_and(|(asked, answered)| {
        called <= asked + if answered { max_age } else { USUAL_AGE }
    }) {
        return Ok(());
    }
    let (asked, slurm) = (
        Instant::now(),
        Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT),
    );
    let tree = blocking(move || slurm.account_tree()).await;
    *last = Some((asked, tree.is_ok()));
    let Ok(tree) = tree else { return Ok(()) };
    let adopt = |state: &mut State, _| {
        state.ledger.set_account_tree(tree);
        Ok(())
    };
    server.engine.change(adopt).await
}

/// A sub-account that was made a moment ago must not be refused, or put in the wrong pool.
pub async fn refresh_for(server: &Arc<Server>, start: &JobStart) -> Result<(), Fault> {
    let Some(account) = start.job.account.clone() else {
        return Ok(());
    };
    let (job, request, has_gpus) = (start.job.clone(), start.request, start.gpus != Gpus::None);
    let in_doubt = server.engine.read(move |ledger, _| {
        let pools = ledger.pools();
        let is_unknown = account != "root" && !pools.account_tree.contains_key(&account);
        pools
            .depend_on_accounts()
            .then(|| is_unknown || pools.place(&job, &request, &[], has_gpus).is_err())
    });
    match in_doubt.await? {
        Some(in_doubt) => refresh(server, if in_doubt { Duration::ZERO } else { USUAL_AGE }).await,
        None => Ok(()),
    }
}
