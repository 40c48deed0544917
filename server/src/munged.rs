//! Where the server waits for munged. Handing that wait to another thread and back costs more than
//! munged's own work, so a hook's request waits in place for as long as munged is prompt.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use api::calls::{Access, Call, SyncAgent};
use api::munge::{Decoded, Munge, MungeError};

use crate::http::blocking;

const PROMPT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// A job waits for it.
    Hook,
    Other,
}

impl Urgency {
    pub fn of<C: Call>() -> Urgency {
        if C::ACCESS == Access::Daemon && C::PATH != SyncAgent::PATH {
            Urgency::Hook
        } else {
            Urgency::Other
        }
    }
}

pub struct Munged {
    /// A site with tokens need not have MUNGE.
    library: Result<Munge, String>,
    /// Taken by the request that waits in place, and given back by any prompt answer.
    /// The worker that waits may be the one that polls the sockets, so a munged that hangs
    /// can stall all requests, but only once, until libmunge gives up.
    is_prompt: AtomicBool,
}

impl Munged {
    pub fn new(library: Result<Munge, String>) -> Munged {
        Munged {
            library,
            is_prompt: AtomicBool::new(false),
        }
    }

    /// `work` may call `encode` and `decode`, which block.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        urgency: Urgency,
        work: impl FnOnce(&Munged) -> T + Send + 'static,
    ) -> T {
        if urgency == Urgency::Hook && self.is_prompt.swap(false, Ordering::Relaxed) {
            return work(self);
        }
        let munged = Arc::clone(self);
        blocking(move || work(&munged)).await
    }

    pub fn encode(&self, digest: &[u8; 32]) -> Result<String, String> {
        self.timed(|munge| munge.encode(digest))
    }

    pub fn decode(&self, credential: &str) -> Result<Decoded, String> {
        self.timed(|munge| munge.decode(credential))
    }

    fn timed<T>(&self, ask: impl FnOnce(&Munge) -> Result<T, MungeError>) -> Result<T, String> {
        let started = Instant::now();
        let answer = ask(self.library.as_ref()?);
        let is_prompt = answer.is_ok() && started.elapsed() < PROMPT;
        self.is_prompt.store(is_prompt, Ordering::Relaxed);
        answer.map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use api::calls::{ListGpus, StartJob};

    use super::*;

    #[tokio::test]
    async fn only_a_hook_waits_in_place_and_only_after_a_prompt_answer() {
        let munged = Arc::new(Munged::new(Err("no MUNGE".to_owned())));
        let here = std::thread::current().id();
        let is_in_place =
            async |urgency| munged.run(urgency, |_| std::thread::current().id()).await == here;
        munged.is_prompt.store(true, Ordering::Relaxed);
        assert!(!is_in_place(Urgency::of::<SyncAgent>()).await);
        assert!(!is_in_place(Urgency::of::<ListGpus>()).await);
        assert!(is_in_place(Urgency::of::<StartJob>()).await);
        assert!(!is_in_place(Urgency::of::<StartJob>()).await);
    }
}
