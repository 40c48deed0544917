//! Hooks read the config for each job, so the agent, which works in their place, follows the file too.

use tracing::{info, warn};

use crate::node::NodeContext;
use crate::outcome::{log_broken_config, log_error};

pub fn follow(node: &mut NodeContext) {
    let file = match node.config.read_again() {
        Ok(file) => file,
        Err(error) => {
            if node.config.error.replace(error.to_string()) != node.config.error {
                log_broken_config(&node.config);
            }
            return;
        }
    };
    let (config, changes) = node.config.reloaded_by_agent(file);
    node.config = config;
    if !changes.live.is_empty() {
        host::log::set_level(node.config.log.level);
        info!("the config has changed in {}", changes.live.join(", "));
        node.config.keep_as_last_good().unwrap_or_else(log_error);
    }
    if !changes.need_restart.is_empty() && changes.need_restart != node.need_restart {
        let keys = changes.need_restart.join(", ");
        warn!("the config has changed in {keys}; restart the agent to apply that");
    }
    node.need_restart = changes.need_restart;
}
