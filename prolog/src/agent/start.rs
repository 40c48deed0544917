//! What the agent does once: it finds its node's name, opens the socket and starts its watchdog.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use host::config::Config;
use slurm::environment;

use super::Event;
use crate::node::Node;
use crate::watchdog::{self, DEADLINES_TO_START, Limits};
use crate::{HookError, handover, log};

/// A cold driver has been seen to take 30 s, and starting afresh would only begin that again.
const TIME_TO_START: Duration = Duration::from_secs(300);
/// On a configless or cloud node only slurmd knows the name, and it starts after the agent.
const TIME_TO_FIND_NAME: Duration = Duration::from_secs(60);
const NAME_POLL: Duration = Duration::from_secs(1);

pub fn take_over_node(
    config: Config,
    name: Option<String>,
    events: Sender<Event>,
) -> Result<Node, HookError> {
    let name = name.unwrap_or_else(|| wait_for_name(&config));
    let mut node = Node::new(config, &name)?;
    node.is_agent = true;
    // The lock makes the folder, and keeps two agents from starting at once.
    let listener = node
        .lock()
        .map_err(|error| error.to_string())
        .and_then(|_lock| {
            handover::listen(&node.files)
                .map_err(|error| format!("{}: {error}", node.files.folder().display()))
        });
    let listener = listener
        .map_err(|why| HookError::Incomplete(format!("cannot open the agent's socket: {why}")))?;
    if node.config.error.is_none() {
        node.config.keep_as_last_good().unwrap_or_else(log::problem);
    }
    // Without it, the plugin could not reach the agent about a node's first job, if that job's Prolog is lost.
    if let (Ok(None), Some(launcher)) = (node.files.launcher(), environment::launcher(&node.config))
    {
        node.files
            .set_launcher(&launcher)
            .unwrap_or_else(log::problem);
    }

    let plain = node.config.hook.deadline.0;
    let start = plain * DEADLINES_TO_START;
    handover::serve(listener, Limits { plain, start }, move |task, receipt| {
        events.send(Event::Task(Box::new(task), receipt)).ok();
    });
    let start = start.max(TIME_TO_START);
    watchdog::start(Limits { plain, start }, start_afresh);
    Ok(node)
}

fn wait_for_name(config: &Config) -> String {
    let until = Instant::now() + TIME_TO_FIND_NAME;
    while Instant::now() < until {
        if let Some(name) = slurm::node_name::find(config) {
            return name;
        }
        std::thread::sleep(NAME_POLL);
    }
    let host = host::system::node_name();
    log::problem(format_args!(
        "Slurm shows no single node on this machine, so the agent goes by the host name, {host}; give --node if that is wrong"
    ));
    host
}

/// This frees the node's lock, and lets go of NVML.
fn start_afresh(limit: Duration) {
    log::problem(format_args!(
        "NVML has not answered for {} s; starting afresh",
        limit.as_secs()
    ));
    // The hooks that are waiting are told first.
    std::thread::sleep(handover::PULSE_INTERVAL * 2);
    let mut words = std::env::args_os();
    let error = Command::new("/proc/self/exe")
        .arg0(words.next().unwrap_or_default())
        .args(words)
        .exec();
    log::problem(error);
    std::process::exit(1);
}
