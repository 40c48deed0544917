//! Runs work that blocks, such as munged, name look-ups and SQLite, off the async workers.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

tokio::task_local! {
    /// The turn of the ordinary user whose call this task answers.
    pub static TURN: Option<Arc<OwnedSemaphorePermit>>;
}

/// Threads start on demand. munged and each user have only a few, so the hooks always find one.
pub const THREADS: usize = 256;

/// A panic in one request must not fail all later ones, so a poisoned lock is taken all the same.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    // A user who hangs up gets the turn back only once the work is done.
    let turn = TURN.try_with(Clone::clone).ok();
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    done.await
        .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
}

/// For slow work of which only so much should run at once.
///
/// The permit is kept until the work is done, even if the client hangs up.
pub async fn blocking_limited<T: Send + 'static>(
    limit: &'static Semaphore,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let permit = limit.acquire().await;
    blocking(move || {
        let _permit = permit;
        work()
    })
    .await
}
