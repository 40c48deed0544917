//! Makes ordinary users take turns, so that however much one asks for, it holds up nobody else.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use crate::blocking::{TURN, lock};

/// A user's further calls wait unread.
const CALLS_PER_USER: usize = 2;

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
