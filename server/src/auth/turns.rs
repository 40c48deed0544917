//! Makes ordinary users take turns, so that however much one asks for, it holds up nobody else.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ledger::Ledger;
use libpower::units::Timestamp;
use tokio::sync::Semaphore;

use crate::blocking::{TURN, lock};
use crate::engine::Engine;
use crate::error::ApiError;

/// A user's further calls wait unread.
const CALLS_PER_USER: usize = 2;
/// The timer cannot rest for less.
const SHORTEST_REST: Duration = Duration::from_millis(1);

/// All users together have one look at the ledger at a time, in the order in which they asked.
static LEDGER: Semaphore = Semaphore::const_new(1);

#[derive(Default)]
pub struct Turns(Mutex<HashMap<u32, Arc<Semaphore>>>);

impl Turns {
    /// Runs a user's call once it is its turn.
    pub async fn take<T>(&self, uid: u32, call: impl Future<Output = T>) -> T {
        let own = lock(&self.0)
            .entry(uid)
            .or_insert_with(|| Arc::new(Semaphore::new(CALLS_PER_USER)))
            .clone();
        let turn = own.acquire_owned().await.ok().map(Arc::new);
        TURN.scope(turn, call).await
    }
}

/// For a read whose cost grows with the cluster. Users' reads get at most half of the ledger's time.
pub async fn read<R: Send + 'static>(
    engine: &Engine,
    read: impl FnOnce(&Ledger, Timestamp) -> R + Send + 'static,
) -> Result<R, ApiError> {
    if TURN.try_with(|_| ()).is_err() {
        return engine.read(read).await;
    }
    let permit = LEDGER.acquire().await;
    let runtime = tokio::runtime::Handle::current();
    // The rest is kept even if the user hangs up.
    let answer = engine.read(move |ledger, now| {
        let began = Instant::now();
        let answer = read(ledger, now);
        let rest = began.elapsed();
        if rest >= SHORTEST_REST {
            runtime.spawn(async move {
                tokio::time::sleep(rest).await;
                drop(permit);
            });
        }
        answer
    });
    answer.await
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::mpsc;
    use std::task::{Context, Waker};

    use super::*;
    use crate::blocking::blocking;

    /// Starts a call, and hangs up unless it is answered at once.
    fn is_answered(call: impl Future) -> bool {
        let mut context = Context::from_waker(Waker::noop());
        pin!(call).poll(&mut context).is_ready()
    }

    #[tokio::test]
    async fn slow_work_holds_up_only_its_own_user_even_after_hanging_up() {
        let turns = Turns::default();
        let mut unfinished = Vec::new();
        for _ in 0..CALLS_PER_USER {
            let (finish, finished) = mpsc::channel::<()>();
            unfinished.push(finish);
            assert!(!is_answered(
                turns.take(1, blocking(move || finished.recv()))
            ));
        }
        assert!(!is_answered(turns.take(1, async {})));
        assert!(is_answered(turns.take(2, async {})));
        unfinished.clear();
        turns.take(1, async {}).await;
    }
}
