//! `gpupowerd`: the ledger of groups and history, behind an HTTP API.

mod access;
mod accounts;
mod backup;
mod config_watch;
mod engine;
mod handlers;
mod http;
mod inventory;
mod jobs;
mod listener;
mod metrics;
mod openapi;
mod rates;
mod reconcile;
mod store;
mod upkeep;
mod usage;
mod web;

use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use host::config::{Config, ConfigError};
use host::topology::TopologyError;
use ledger::Actor;
use libpower::topology::Topology;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use access::{AccessError, Gate};
use engine::{Engine, Fault};
use listener::{ListenError, Listener};
use store::{History, StoreError};

/// Enough for munged, which has two threads by default, beside a few slow queries.
const BLOCKING_THREADS: usize = 8;

const REPORTS_AT_ONCE: usize = 32;

/// gpupower's server. It runs in the foreground and logs to standard error.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The config file [default: $GPUPOWER_CONF, else /etc/gpupower/gpupower.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Topology(#[from] TopologyError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(transparent)]
    Ledger(#[from] Fault),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// What every request shares.
pub struct Server {
    config: Config,
    engine: Engine,
    history: History,
    backups: backup::Backups,
    gate: Gate,
    rates: rates::Rates,
    metrics: metrics::Metrics,
    web: web::Web,
    accounts: accounts::Accounts,
    /// Bounds the reports in progress, so that a burst waits on its sockets and not in front of jobs and commands.
    report_turns: Arc<Semaphore>,
}

/// A log that cannot be written must not stop the server.
fn log(message: impl std::fmt::Display) {
    use std::io::Write;
    writeln!(std::io::stderr(), "gpupowerd: {message}").ok();
}

/// The topology that the config names. Naming none means no budget.
fn read_topology(config: &Config) -> Result<Topology, TopologyError> {
    config
        .server
        .topology
        .as_deref()
        .map_or_else(|| Ok(Topology::default()), host::topology::load)
}

/// Each agent keeps a connection open.
fn allow_many_connections() {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is valid for both calls.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

/// Tells systemd, if it started us, that requests are answered from now on.
fn notify_ready() {
    if let Some(socket) = std::env::var_os("NOTIFY_SOCKET") {
        UnixDatagram::unbound()
            .and_then(|ours| ours.send_to(b"READY=1", socket))
            .map_err(|error| log(format_args!("cannot notify systemd: {error}")))
            .ok();
    }
}

async fn serve(config: Config) -> Result<(), StartError> {
    let topology = read_topology(&config);
    let engine = Engine::start(&config)?;
    match topology {
        Ok(topology) => {
            let adopt = |state: &mut engine::State, now| {
                state.ledger.set_topology(
                    topology,
                    Actor {
                        name: "gpupowerd",
                        now,
                    },
                );
                Ok(())
            };
            engine.change(adopt).await?;
        }
        // Running with the last good topology is safer than leaving every node without a server.
        Err(error)
            if engine
                .read(|ledger, _| !ledger.topology().nodes().is_empty())
                .await? =>
        {
            log(format_args!(
                "{error}\nThe last good topology stays in force. Mend the file, and run `gpupower \
                 topology reload`"
            ));
        }
        Err(error) => return Err(error.into()),
    }
    config.keep_as_last_good().unwrap_or_else(log);
    let listener = Listener::open(&config.server).await?;
    let server = Arc::new(Server {
        history: History::new(&config.state_dir),
        backups: backup::Backups::default(),
        gate: Gate::new(&config)?,
        rates: Default::default(),
        metrics: Default::default(),
        web: Default::default(),
        accounts: Default::default(),
        report_turns: Arc::new(Semaphore::new(REPORTS_AT_ONCE)),
        engine,
        config,
    });
    tokio::spawn(reconcile::run(Arc::clone(&server)));
    tokio::spawn(config_watch::run(Arc::clone(&server)));
    upkeep::start(&server);
    inventory::start(&server);
    web::start(&server);
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    log(format_args!("listening on {}", listener.address()?));
    notify_ready();
    // On a worker, a new connection needs no second thread woken.
    let serving = tokio::spawn(listener.serve(handlers::router(server)));
    // Whatever was acknowledged is stored already, so there is nothing to finish.
    tokio::select! {
        Err(panic) = serving => Err(std::io::Error::from(panic).into()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

fn run(arguments: Arguments) -> Result<(), StartError> {
    let config = Config::load(arguments.config.as_deref())?;
    allow_many_connections();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(config));
    runtime.shutdown_background();
    result
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else {
        return ExitCode::SUCCESS;
    };
    log(&error);
    ExitCode::from(
        if matches!(error, StartError::Config(_) | StartError::Topology(_)) {
            2
        } else {
            1
        },
    )
}
