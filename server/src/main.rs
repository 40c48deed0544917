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
mod standby;
mod step_down;
mod stop;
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
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;
use tracing::{error, info, warn};

use auth::{AuthSetupError, Authenticator};
use engine::Engine;
use error::ApiError;
use listener::{ListenError, Listener};
use live_config::LiveConfig;
use store::{HistoryReader, Location, Store, StoreError};

/// Reports are built on one thread and freed on another, which took a third of the CPU time with glibc's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
    /// Replace the database with a file from `gpupower backup`, and exit. The old one is kept in state_dir
    #[arg(long, value_name = "FILE", conflicts_with = "start_afresh")]
    load_backup: Option<PathBuf>,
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
    qos_lookup: tasks::qos::QosLookup,
    endings: tasks::endings::Endings,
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

async fn serve(config: Config, location: Location) -> Result<(), StartError> {
    // Until it is caught, the signal would end the process.
    let hangup = signal(SignalKind::hangup())?;
    if !location.is_shared() {
        let store = Store::open(&config.state_dir)?;
        let listener = Listener::open(&config.server).await?;
        return lead(config, location, store, listener, hangup, stop::watch()?).await;
    }
    let mut stop = stop::watch()?;
    let listener = Listener::open(&config.server).await?;
    notify_ready();
    let shared = location.clone();
    let store = tokio::select! {
        store = blocking::blocking(move || standby::wait_to_lead(&shared)) => store?,
        never = listener.serve(standby::router()) => match never {},
        _ = &mut stop => return Ok(()),
    };
    // It may have stood by for months, while the leader was told to reload the same file.
    let config = match config.read_again() {
        Ok(new) => config.reloaded_by_server(new).0,
        Err(_) => config,
    };
    lead(config, location, store, listener, hangup, stop).await
}

async fn lead(
    config: Config,
    location: Location,
    store: Store,
    listener: Listener,
    hangup: Signal,
    stop: JoinHandle<()>,
) -> Result<(), StartError> {
    let config = LiveConfig::new(config);
    let engine = Engine::start(store, config)?;
    topology::load_at_start(&engine, config).await?;
    let tariff = config.energy.tariff();
    engine
        .change(move |state, now| Ok(state.store.note_tariff(&tariff, now)?))
        .await?;
    if let Err(error) = config.keep_as_last_good() {
        warn!("{error}");
    }
    let server: &Server = Box::leak(Box::new(Server {
        history: HistoryReader::new(location),
        auth: Authenticator::new(config)?,
        accounts: Default::default(),
        backups: Default::default(),
        hook_times: Default::default(),
        gres_check: Default::default(),
        queue: Default::default(),
        qos_lookup: Default::default(),
        endings: Default::default(),
        engine,
        config,
    }));
    tasks::start(server);
    tokio::spawn(tasks::config_watch::reload_on_hangup(server, hangup));
    let router = routes::routes()
        .merge(web::routes())
        .layer(from_fn(routes::request_log::log_request))
        .with_state(server);
    info!("listening on {}", listener.address()?);
    notify_ready();
    // Connections are accepted on a worker thread, which can serve them without waking another.
    let serving = tokio::spawn(async move { listener.serve(router).await });
    tokio::select! {
        Err(panic) = serving => return Err(std::io::Error::from(panic).into()),
        _ = stop => {}
    }
    let stopped = server.engine.stop().await;
    tasks::charts::close(&server.config.state_dir);
    Ok(stopped?)
}

fn run(arguments: ServerArguments) -> Result<(), StartError> {
    let config = Config::load(arguments.config.as_deref())?;
    host::log::set_level(config.log.level);
    let location = Location::of(&config)?;
    if let Some(file) = &arguments.load_backup {
        store::load_backup(&location, file)?;
        info!("loaded {}; start gpupowerd", file.display());
        return Ok(());
    }
    if arguments.start_afresh {
        store::start_afresh(&location)?;
        info!("made an empty database; start gpupowerd, and set any cuts, pools and modes again");
        return Ok(());
    }
    allow_many_connections();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(blocking::THREADS)
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(config, location));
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
