//! The config that is in force, which a reload replaces.

use std::ops::Deref;
use std::sync::{PoisonError, RwLock};

use host::config::Config;
use ledger::Timing;

/// It derefs to the config of that moment. So read a key where it is used, and keep no copy in a loop.
///
/// A replaced config is never freed, since a request may still be reading it. That costs a few
/// kilobytes for each reload.
pub struct LiveConfig(RwLock<&'static Config>);

impl LiveConfig {
    pub fn new(config: Config) -> &'static LiveConfig {
        let current = RwLock::new(&*Box::leak(Box::new(config)));
        Box::leak(Box::new(LiveConfig(current)))
    }

    pub fn replace(&self, config: Config) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Box::leak(Box::new(config));
    }
}

impl Deref for LiveConfig {
    type Target = Config;

    fn deref(&self) -> &Config {
        *self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn timing_of(config: &Config) -> Timing {
    Timing {
        lower_deadline: config.server.lower_deadline.0,
        silent_after: config.silent_after(),
        steering_step: config.steering.enabled.then_some(config.agent.interval.0),
    }
}
