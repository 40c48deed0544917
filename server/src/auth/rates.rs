//! Limits how often each ordinary user may call, so that a script cannot hold up the hooks.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::blocking::lock;
use crate::error::ApiError;

const PER_SECOND: u32 = 100;
const BURST: u32 = 2000;
const SPACING: Duration = Duration::from_micros(1_000_000 / PER_SECOND as u64);

/// By user: when their calls so far would be paid off at the steady rate.
#[derive(Default)]
pub struct RateLimiter(Mutex<HashMap<u32, Instant>>);

impl RateLimiter {
    pub fn spend(&self, uid: u32, now: Instant) -> Result<(), ApiError> {
        let mut users = lock(&self.0);
        let paid_off = users.entry(uid).or_insert(now);
        if paid_off.saturating_duration_since(now) >= SPACING * BURST {
            return Err(ApiError::TooOften(format!(
                "too many requests: a user may make {BURST} at once and {PER_SECOND} a second \
                 after that; wait, and ask less often"
            )));
        }
        *paid_off = now.max(*paid_off) + SPACING;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_the_steady_rate_for_that_user_alone() {
        let (rates, start) = (RateLimiter::default(), Instant::now());
        let allowed = |uid, seconds| {
            let now = start + Duration::from_secs(seconds);
            (0..3000).filter(|_| rates.spend(uid, now).is_ok()).count()
        };
        assert_eq!(allowed(1, 0), 2000);
        assert_eq!(allowed(2, 0), 2000);
        assert_eq!(allowed(1, 1), 100);
        assert_eq!(allowed(1, 3600), 2000);
    }
}
