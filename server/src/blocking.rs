//! Runs work that blocks, such as munged, name look-ups and SQLite, off the async workers.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::Semaphore;

/// Enough for munged, which has two threads by default, beside a few slow queries.
pub const THREADS: usize = 8;

/// A panic in one request must not fail all later ones, so a poisoned lock is taken all the same.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
}

/// For slow work that any user can ask for, which must leave threads for the hooks.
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
