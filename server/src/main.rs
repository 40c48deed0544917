//! `gpupowerd`: the ledger of groups and history, behind an HTTP API.
//!
//! A request comes in through `listener`, is checked by `auth`, and is handled in `routes` or
//! `web`. Handlers and the background `tasks` reach the ledger only through `engine`, which saves
//! each change in `store` before it answers.

#![forbid(unsafe_code)]

mod auth;
mod blocking;
mod clock;
mod engine;
mod error;
mod listener;
mod live_config;
mod routes;
mod store;
mod tasks;
mod time_zones;
mod topology;
mod web;

use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;

use axum::middleware::from_fn;
use clap::Parser;
use host::config::{Config, ConfigError};
use host::topology::TopologyError;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use auth::{AuthSetupError, Authenticator};
use engine::Engine;
use error::ApiError;
use listener::{ListenError, Listener};
use live_config::LiveConfig;
use store::{HistoryReader, Store, StoreError};

/// gpupower's server. It runs in the foreground and logs to standard error.
#[derive(Parser)]
#[command(version)]
struct ServerArguments {
    /// The config file [default: $GPUPOWER_CONF, else /etc/gpupower/gpupower.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Put an empty database in the place of a lost one, and exit. Cuts, pools, groups and history are gone
    #[arg(long)]
    start_afresh: bool,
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
    Auth(#[from] AuthSetupError),
    #[error(transparent)]
    Ledger(#[from] ApiError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// What every request and task shares. It lasts as long as the process.
pub struct Server {
    config: &'static LiveConfig,
    engine: Engine,
    history: HistoryReader,
    auth: Authenticator,
    accounts: routes::accounts::LastAccountQuery,
    backups: routes::backup::Backups,
    hook_times: Mutex<routes::metrics::HookTimes>,
    gres_check: web::gres::LastGresCheck,
    queue: tasks::queue::QueueTask,
}

/// Each agent keeps a connection open.
fn allow_many_connections() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok();
    }
}

/// Tells systemd, if it started us, that requests are answered from now on.
fn notify_ready() {
    if let Some(socket) = std::env::var_os("NOTIFY_SOCKET")
        && let Err(error) =
            UnixDatagram::unbound().and_then(|ours| ours.send_to(b"READY=1", socket))
    {
        warn!("cannot notify systemd: {error}");
    }
}

async fn serve(config: Config) -> Result<(), StartError> {
    // Until it is caught, the signal would end the process.
    let hangup = signal(SignalKind::hangup())?;
    let config = LiveConfig::new(config);
    let engine = Engine::start(config)?;
    topology::load_at_start(&engine, config).await?;
    if let Err(error) = config.keep_as_last_good() {
        warn!("{error}");
    }
    let listener = Listener::open(&config.server).await?;
    let server: &Server = Box::leak(Box::new(Server {
        history: HistoryReader::new(&config.state_dir),
        auth: Authenticator::new(config)?,
        accounts: Default::default(),
        backups: Default::default(),
        hook_times: Default::default(),
        gres_check: Default::default(),
        queue: Default::default(),
        engine,
        config,
    }));
    tasks::start(server);
    tokio::spawn(tasks::config_watch::reload_on_hangup(server, hangup));
    let router = routes::routes()
        .merge(web::routes())
        .layer(from_fn(routes::request_log::log_request))
        .with_state(server);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    info!("listening on {}", listener.address()?);
    notify_ready();
    // Connections are accepted on a worker thread, which can serve them without waking another.
    let serving = tokio::spawn(listener.serve(router));
    tokio::select! {
        Err(panic) = serving => return Err(std::io::Error::from(panic).into()),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    let stopped = server.engine.stop().await;
    tasks::charts::close(&server.config.state_dir);
    Ok(stopped?)
}

fn run(arguments: ServerArguments) -> Result<(), StartError> {
    let config = Config::load(arguments.config.as_deref())?;
    host::log::set_level(config.log.level);
    if arguments.start_afresh {
        Store::start_afresh(&config.state_dir)?;
        info!("made an empty database; start gpupowerd, and set any cuts, pools and modes again");
        return Ok(());
    }
    allow_many_connections();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(blocking::THREADS)
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(config));
    runtime.shutdown_background();
    result
}

fn main() -> ExitCode {
    host::log::init("gpupowerd");
    let Err(error) = run(ServerArguments::parse()) else {
        return ExitCode::SUCCESS;
    };
    error!("{error}");
    match error {
        StartError::Config(_) | StartError::Topology(_) => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}
