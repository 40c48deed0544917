//! The log of gpupowerd and gpupower-hook.
//!
//! Call [`init`] first, and [`set_level`] once the config has been read. Then log with `tracing`'s
//! macros. Nothing here starts a thread or buffers a line, so the process may fork.

use std::env;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;

use nix::syslog::{Facility, Priority, Severity, syslog};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::{Registry, reload};

use crate::config::LogLevel;

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Starts the log at the default level. Each message begins with `program`.
pub fn init(program: &'static str) {
    let (filter, handle) = reload::Layer::new(filter(LogLevel::default()));
    let output = Output {
        program,
        to_syslog: env::var_os("SLURM_SCRIPT_CONTEXT").is_some(),
    };
    let subscriber = Registry::default().with(filter).with(output);
    if tracing::subscriber::set_global_default(subscriber).is_ok() {
        FILTER.set(handle).ok();
    }
}

/// Applies the config's `log.level`, which `RUST_LOG` overrides.
pub fn set_level(level: LogLevel) {
    if let Some(handle) = FILTER.get() {
        handle.reload(filter(level)).ok();
    }
}

/// A `RUST_LOG` that names only modules, or cannot be parsed, may be meant for another program.
/// It must not silence this one, so `level` holds for whatever it leaves open.
fn filter(level: LogLevel) -> Targets {
    let targets = match env::var("RUST_LOG") {
        Ok(text) if !text.is_empty() => text.parse().unwrap_or_default(),
        _ => Targets::new(),
    };
    if targets.default_level().is_some() {
        return targets;
    }
    targets.with_default(match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    })
}

struct Output {
    program: &'static str,
    /// Slurm throws a hook's standard error away.
    to_syslog: bool,
}

impl<S: Subscriber> Layer<S> for Output {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = format!("{}: ", self.program);
        let writer = Writer::new(&mut message);
        DefaultFields::new().format_fields(writer, event).ok();
        let severity = match *event.metadata().level() {
            Level::ERROR => Severity::LOG_ERR,
            Level::WARN => Severity::LOG_WARNING,
            Level::INFO => Severity::LOG_INFO,
            _ => Severity::LOG_DEBUG,
        };
        if self.to_syslog {
            syslog(Priority::new(severity, Facility::LOG_DAEMON), &message).ok();
        }
        if stderr_is_journal() {
            let prefix = format!("<{}>", severity as i32);
            message = format!("{prefix}{}", message.replace('\n', &format!("\n{prefix}")));
        }
        message.push('\n');
        // A log that cannot be written must not stop the program.
        io::stderr().write_all(message.as_bytes()).ok();
    }
}

/// The variable is inherited even where standard error was redirected, so the two are compared.
fn stderr_is_journal() -> bool {
    let Ok(journal) = env::var("JOURNAL_STREAM") else {
        return false;
    };
    nix::sys::stat::fstat(io::stderr())
        .is_ok_and(|file| journal == format!("{}:{}", file.st_dev, file.st_ino))
}

/// Keeps a loop that fails in the same way on every round from filling the log.
#[derive(Debug, Default)]
pub struct LastError(Option<String>);

impl LastError {
    /// Logs `error` as a warning, unless it reads the same as the last one.
    pub fn warn(&mut self, error: impl Display) {
        let error = error.to_string();
        if self.0.as_ref() != Some(&error) {
            tracing::warn!("{error}");
            self.0 = Some(error);
        }
    }

    /// Call this after a success. Returns whether there had been an error.
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }
}
