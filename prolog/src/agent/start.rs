//! What the agent does once: it finds its node's name, opens the socket and starts its watchdog.

use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use host::config::Config;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::signal::{SigHandler, Signal, signal};
use slurm::environment;
use tracing::{error, warn};

use super::AgentEvent;
use crate::handover;
use crate::node::NodeContext;
use crate::outcome::{HookError, log_error};
use crate::watchdog::{self, DEADLINES_TO_START, TimeLimits};

/// A cold driver has been seen to take 30 s, and starting afresh would only begin that again.
const TIME_TO_START: Duration = Duration::from_secs(300);
/// On a configless or cloud node only slurmd knows the name, and it starts after the agent.
const TIME_TO_FIND_NAME: Duration = Duration::from_secs(60);
const NAME_POLL: Duration = Duration::from_secs(1);

pub fn take_over_node(
    config: Config,
    name: Option<String>,
    events: Sender<AgentEvent>,
) -> Result<NodeContext, HookError> {
    // It follows the file by itself, so the signal that reloads gpupowerd must not end it.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { signal(Signal::SIGHUP, SigHandler::SigIgn) }.ok();
    let name = name.unwrap_or_else(|| wait_for_name(&config));
    let mut node = NodeContext::new(config, &name)?;
    node.is_agent = true;
    let listener = open_socket(&node)
        .map_err(|why| HookError::Incomplete(format!("cannot open the agent's socket: {why}")))?;
    if node.config.error.is_none() {
        node.config.keep_as_last_good().unwrap_or_else(log_error);
    }
    // Without it, the plugin could not reach the agent about a node's first job, if that job's Prolog is lost.
    if let (Ok(None), Some(launcher)) = (node.files.launcher(), environment::launcher(&node.config))
    {
        node.files.set_launcher(&launcher).unwrap_or_else(log_error);
    }

    if let Err(error) = watch_marks(&node, events.clone()) {
        warn!("steps' energy will be read only every agent.interval: {error}");
    }
    let plain = node.config.hook.deadline.0;
    let start = plain * DEADLINES_TO_START;
    let limits = TimeLimits { plain, start };
    handover::serve(listener, limits, move |task, receipt| {
        events.send(AgentEvent::Task(Box::new(task), receipt)).ok();
    });
    let start = start.max(TIME_TO_START);
    watchdog::start(TimeLimits { plain, start }, start_afresh);
    Ok(node)
}

fn watch_marks(
    node: &NodeContext,
    events: Sender<AgentEvent>,
) -> Result<(), Box<dyn std::error::Error>> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC)?;
    inotify.add_watch(&node.files.make_marks_folder()?, AddWatchFlags::IN_MOVED_TO)?;
    std::thread::Builder::new().spawn(move || {
        while matches!(inotify.read_events(), Ok(_) | Err(Errno::EINTR)) {
            events.send(AgentEvent::StepMark).ok();
        }
    })?;
    Ok(())
}

fn open_socket(node: &NodeContext) -> Result<UnixListener, String> {
    // The lock makes the folder, and keeps two agents from starting at once.
    let _lock = node.lock().map_err(|error| error.to_string())?;
    handover::listen(&node.files)
        .map_err(|error| format!("{}: {error}", node.files.folder().display()))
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
    warn!(
        "Slurm shows no single node on this machine, so the agent goes by the host name, {host}; \
         give --node if that is wrong"
    );
    host
}

/// This frees the node's lock, and lets go of NVML.
fn start_afresh(limit: Duration) {
    let seconds = limit.as_secs();
    error!("NVML has not answered for {seconds} s; starting afresh");
    // The hooks that are waiting are told first.
    std::thread::sleep(handover::PULSE_INTERVAL * 2);
    let mut words = std::env::args_os();
    let error = Command::new("/proc/self/exe")
        .arg0(words.next().unwrap_or_default())
        .args(words)
        .exec();
    error!("{error}");
    std::process::exit(1);
}
