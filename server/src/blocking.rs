//! Runs work that blocks, such as munged, name look-ups and SQLite, off the async workers.

use tokio::sync::Semaphore;

/// Enough for munged, which has two threads by default, beside a few slow queries.
pub const THREADS: usize = 8;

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
