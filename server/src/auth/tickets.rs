//! Login links and the sessions that they open. Both live in memory, so a restart ends them.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::blocking::lock;

pub const LINK_LIFE: Duration = Duration::from_secs(5 * 60);
pub const SESSION_LIFE: Duration = Duration::from_secs(12 * 3600);
/// A user who makes more links or sessions than this loses their own oldest.
const MOST_PER_USER: usize = 16;

/// 256 random bits, in letters that URLs and cookies take as they are.
pub fn new_secret() -> Result<String, getrandom::Error> {
    let mut bits = [0; 32];
    getrandom::getrandom(&mut bits)?;
    Ok(URL_SAFE_NO_PAD.encode(bits))
}

struct Ticket {
    uid: u32,
    expires: Instant,
    /// Its secret has crossed a network unencrypted.
    is_exposed: bool,
}

impl Ticket {
    fn user(&self, now: Instant) -> Option<u32> {
        if now < self.expires {
            Some(self.uid)
        } else {
            None
        }
    }
}

/// Secrets that each stand for a user until they expire.
///
/// The map hashes with a random key, so a look-up's time tells nothing about a secret.
#[derive(Default)]
pub struct Tickets(Mutex<HashMap<String, Ticket>>);

impl Tickets {
    pub fn add(&self, secret: String, uid: u32, life: Duration, now: Instant) {
        let mut tickets = lock(&self.0);
        tickets.retain(|_, ticket| now < ticket.expires);
        let own = tickets.iter().filter(|(_, ticket)| ticket.uid == uid);
        if own.clone().count() >= MOST_PER_USER
            && let Some((oldest, _)) = own.min_by_key(|(_, ticket)| ticket.expires)
        {
            let oldest = oldest.clone();
            tickets.remove(&oldest);
        }
        let expires = now + life;
        tickets.insert(
            secret,
            Ticket {
                uid,
                expires,
                is_exposed: false,
            },
        );
    }

    pub fn user(&self, secret: &str, now: Instant) -> Option<u32> {
        lock(&self.0).get(secret)?.user(now)
    }

    /// Notes whether the secret has just crossed a network unencrypted. Returns whether it ever has.
    pub fn expose(&self, secret: &str, is_exposed: bool) -> bool {
        let mut tickets = lock(&self.0);
        let Some(ticket) = tickets.get_mut(secret) else {
            return true;
        };
        ticket.is_exposed |= is_exposed;
        ticket.is_exposed
    }

    /// Like `user`, but the secret cannot be used again.
    pub fn take(&self, secret: &str, now: Instant) -> Option<u32> {
        lock(&self.0).remove(secret)?.user(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_is_taken_once_and_only_in_time() {
        let (tickets, now) = (Tickets::default(), Instant::now());
        tickets.add("early".into(), 7, LINK_LIFE, now);
        tickets.add("late".into(), 7, LINK_LIFE, now);
        assert_eq!(tickets.user("early", now), Some(7));
        assert_eq!(tickets.take("early", now + LINK_LIFE / 2), Some(7));
        assert_eq!(tickets.take("early", now), None);
        assert_eq!(tickets.user("late", now + LINK_LIFE), None);
        assert_eq!(tickets.take("late", now + LINK_LIFE), None);
    }

    #[test]
    fn one_user_s_many_tickets_push_out_only_their_own() {
        let (tickets, now) = (Tickets::default(), Instant::now());
        tickets.add("root's".into(), 0, LINK_LIFE, now);
        for number in 0..100 {
            let later = now + Duration::from_secs(number);
            tickets.add(number.to_string(), 7, LINK_LIFE, later);
        }
        assert_eq!(lock(&tickets.0).len(), MOST_PER_USER + 1);
        let users = ["root's", "0", "99"].map(|secret| tickets.user(secret, now));
        assert_eq!(users, [Some(0), None, Some(7)]);
    }
}
