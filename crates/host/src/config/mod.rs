//! gpupower.toml. Every key is optional, and an unknown key is an error.

mod changes;
mod dps;
mod energy;
mod last_good;
mod meters;
mod queue;
mod sections;
mod server;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use libpower::policy::{BundleSpec, Policy, Priorities, SiteDefaults};
use libpower::units::Amount;
use serde::Deserialize;
use toml::Spanned;

use crate::input::{self, Limit};
use last_good::ConfigText;

pub use changes::ConfigChanges;
pub use dps::DpsConfig;
pub use energy::EnergyConfig;
pub use meters::MeterConfig;
pub use queue::QueueConfig;
pub use sections::{
    AgentConfig, DcgmConfig, HistoryConfig, HookConfig, JobsConfig, LogConfig, LogLevel,
    MungeConfig, NvmlConfig, SlurmConfig, SteeringConfig,
};
pub use server::{ServerConfig, Token};

pub const DEFAULT_PATH: &str = "/etc/gpupower/gpupower.toml";
const DEFAULT_STATE_DIR: &str = "/var/lib/gpupower";

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {source}; name the config with --config or GPUPOWER_CONF", path.display())]
    Missing { path: PathBuf, source: io::Error },
    #[error("{} has been deleted; put it back, or to go back to the defaults on purpose, make it \
             an empty file", path.display())]
    Deleted { path: PathBuf },
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}, line {line}: {message}", path.display())]
    Invalid {
        path: PathBuf,
        line: usize,
        message: String,
    },
}

#[derive(Clone, Debug)]
pub struct Config {
    /// Where the config was looked for.
    pub path: PathBuf,
    /// Why this is the last good config, and not what the file says now.
    pub error: Option<String>,
    text: ConfigText,
    pub state_dir: PathBuf,
    pub server: ServerConfig,
    pub slurm: SlurmConfig,
    pub munge: MungeConfig,
    pub nvml: NvmlConfig,
    pub hook: HookConfig,
    pub agent: AgentConfig,
    pub steering: SteeringConfig,
    pub queue: QueueConfig,
    /// By domain.
    pub meters: BTreeMap<String, MeterConfig>,
    pub history: HistoryConfig,
    pub energy: EnergyConfig,
    pub jobs: JobsConfig,
    pub dcgm: DcgmConfig,
    pub log: LogConfig,
    /// With it, DPS owns the limits and profiles.
    pub dps: Option<DpsConfig>,
    pub policy: Policy,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct PolicySection {
    default_bundle: Option<Spanned<String>>,
    idle_limit: Option<Amount>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ConfigFile {
    state_dir: Option<PathBuf>,
    server: ServerConfig,
    slurm: SlurmConfig,
    munge: MungeConfig,
    nvml: NvmlConfig,
    hook: HookConfig,
    agent: AgentConfig,
    history: HistoryConfig,
    steering: SteeringConfig,
    energy: EnergyConfig,
    jobs: JobsConfig,
    defaults: SiteDefaults,
    queue: QueueConfig,
    meters: BTreeMap<String, MeterConfig>,
    dcgm: DcgmConfig,
    log: LogConfig,
    dps: Option<Spanned<DpsConfig>>,
    policy: PolicySection,
    bundles: BTreeMap<String, BundleSpec>,
    priority: Priorities,
}

impl ConfigFile {
    /// Makes relative paths start from `folder`.
    fn resolve_paths(&mut self, folder: &Path) {
        let optional = [
            &mut self.state_dir,
            &mut self.dcgm.job_mapping_dir,
            &mut self.slurm.conf,
            &mut self.slurm.bin_dir,
            &mut self.munge.socket,
        ];
        let of_dps = self.dps.iter_mut().flat_map(|dps| dps.get_mut().paths());
        let of_meters = self.meters.values_mut().filter_map(MeterConfig::path);
        let of_sections = self.server.paths().chain(of_dps).chain(of_meters);
        for path in optional.into_iter().flatten().chain(of_sections) {
            *path = folder.join(&*path);
        }
        // A bare library name is for the dynamic loader to find.
        if self.nvml.library.components().count() > 1 {
            self.nvml.library = folder.join(&self.nvml.library);
        }
    }
}

fn named_by(variable: &str) -> Option<PathBuf> {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty());
    path.map(PathBuf::from)
}

impl Config {
    /// Reads `path`, else `GPUPOWER_CONF`, else the default file, which may be missing if it has never been read.
    pub fn load(path: Option<&Path>) -> Result<Config, ConfigError> {
        let of_environment = named_by("GPUPOWER_CONF");
        let path = path.or(of_environment.as_deref());
        Config::load_ignoring_environment(path).map(Config::with_own_token)
    }

    /// How long a node may go without a report. By default a few lost reports do not make it silent, at any interval.
    pub fn silent_after(&self) -> Duration {
        match self.server.silent_after {
            Some(span) => span.0,
            None => Duration::from_secs(20).max(self.agent.interval.0.saturating_mul(4)),
        }
    }

    fn with_own_token(mut self) -> Config {
        self.server.token_file = named_by("GPUPOWER_TOKEN_FILE").or(self.server.token_file);
        self
    }

    /// The file as it is now, for a service that has been running on this config.
    pub fn read_again(&self) -> Result<Config, ConfigError> {
        // The default file may still be missing.
        let is_optional = self.path == Path::new(DEFAULT_PATH) && self.text.0.is_empty();
        let named = (!is_optional).then_some(&*self.path);
        match Config::load_ignoring_environment(named) {
            Err(ConfigError::Missing { path, .. }) => Err(ConfigError::Deleted { path }),
            result => result.map(Config::with_own_token),
        }
    }

    /// For code whose environment may be a user's.
    pub fn load_ignoring_environment(named: Option<&Path>) -> Result<Config, ConfigError> {
        let path = named.unwrap_or(Path::new(DEFAULT_PATH)).to_owned();
        match input::read(&path, Limit::CONFIG).and_then(input::utf8) {
            Ok(text) => Config::parse(&text, &path),
            Err(source) if source.kind() != io::ErrorKind::NotFound => {
                Err(ConfigError::Unreadable { path, source })
            }
            Err(_) if last_good::has_copy(&path) => Err(ConfigError::Deleted { path }),
            Err(source) if named.is_some() => Err(ConfigError::Missing { path, source }),
            Err(_) => Config::parse("", &path),
        }
    }

    /// Relative paths in `text` start from the folder of `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Config, ConfigError> {
        let invalid = |offset: usize, message: String| ConfigError::Invalid {
            path: path.to_owned(),
            line: input::line_at(text.as_bytes(), offset),
            message,
        };
        let mut file: ConfigFile = toml::from_str(text).map_err(|error| {
            let message = error.message().replace("unknown field", "unknown key");
            let message = message.replace("unknown variant", "unknown value");
            invalid(error.span().map_or(0, |span| span.start), message)
        })?;

        file.resolve_paths(path.parent().unwrap_or(Path::new("")));

        let default_bundle = file.policy.default_bundle.as_ref();
        let offset = default_bundle.map_or(0, |name| name.span().start);
        let name = default_bundle.map(|name| name.get_ref().as_str());
        let mut policy = Policy::new(file.bundles, name, file.policy.idle_limit, file.priority)
            .map_err(|error| invalid(offset, error.to_string()))?;
        policy = policy
            .with_defaults(file.defaults)
            .map_err(|error| invalid(text.rfind(&error.name).unwrap_or(0), error.to_string()))?;
        policy.base_load = file.energy.base_load;
        policy.under_dps = file.dps.is_some();
        policy.jobs_wait_for_power = file.queue.licence.is_some();

        if let Some(dps) = &file.dps
            && let Err(why) = dps.get_ref().check(file.server.topology.is_some())
        {
            return Err(invalid(dps.span().start, why.to_owned()));
        }
        Ok(Config {
            path: path.to_owned(),
            error: None,
            text: ConfigText(text.to_owned()),
            dps: file.dps.map(Spanned::into_inner),
            dcgm: file.dcgm,
            log: file.log,
            state_dir: file.state_dir.unwrap_or_else(|| DEFAULT_STATE_DIR.into()),
            server: file.server,
            slurm: file.slurm,
            munge: file.munge,
            nvml: file.nvml,
            hook: file.hook,
            agent: file.agent,
            steering: file.steering,
            queue: file.queue,
            meters: file.meters,
            history: file.history,
            energy: file.energy,
            jobs: file.jobs,
            policy,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn parse(text: &str) -> Result<Config, String> {
        Config::parse(text, Path::new("/site/gpupower.toml")).map_err(|error| error.to_string())
    }

    #[test]
    fn paths_start_from_the_config_s_folder() {
        let config = parse(
            "\u{feff}[server]\r\ntopology = \"topology.toml\"\r\nurl = \"http://ctl:6840/\"\r\n",
        )
        .unwrap();
        assert_eq!(
            config.server.topology.unwrap(),
            Path::new("/site/topology.toml")
        );
        assert_eq!(config.server.url, ["http://ctl:6840"]);
        assert_eq!(config.nvml.library, Path::new("libnvidia-ml.so.1"));
    }

    #[test]
    fn slow_agents_are_not_taken_for_silent() {
        let seconds = |text| parse(text).unwrap().silent_after().as_secs();
        assert_eq!(seconds("agent.interval = '1s'"), 20);
        assert_eq!(seconds("agent.interval = '30s'"), 120);
        assert_eq!(seconds("server.silent_after = '3s'"), 3);
    }

    #[test]
    fn errors_name_the_line() {
        for (text, expected) in [
            (
                "\n[server]\nulr = \"x\"",
                "line 3: unknown key `ulr`, expected one of `url`",
            ),
            (
                "server.url = ['http://a:1', 'b:1']",
                "line 1: \"b:1\" is not a server's",
            ),
            (
                "server.url = 'http://a:1,http://b:1'",
                "line 1: \"http://a:1,http://b:1\" is more than one address",
            ),
            ("server.database = 'mysql://a:b@db/c'", "holds a password"),
            (
                "server.database = 'postgres://a@db/c'",
                "write server.database as",
            ),
            ("server.url = []", "is an empty list"),
            ("server.url = 6840", "must be one address in quotes"),
            (
                "[server]\nurl = \"ctl:6840\"",
                "line 2: \"ctl:6840\" is not a server's address",
            ),
            (
                "[bundles.Eco]\n\ntarget = \"120%\"",
                "line 3: '120%' is not a power limit",
            ),
            (
                "[policy]\ndefault_bundle = \"Eco\"",
                "line 2: there is no bundle 'Eco'; choose from MaxP, MaxQ, MaxLPS",
            ),
            (
                "[hook]\ndeadline = \"10\"",
                "line 2: \"10\" is not a length of time",
            ),
            (
                "[history]\nretention = \"1M\"",
                "line 2: history.retention must be at least a day",
            ),
            (
                "[history]\nretention = \"23h59m\"",
                "line 2: history.retention must be at least a day",
            ),
            (
                "[log]\nlevel = \"loud\"",
                "line 2: unknown value `loud`, expected one of `error`, `warn`, `info`",
            ),
        ] {
            let message = parse(text).unwrap_err();
            assert!(
                message.starts_with("/site/gpupower.toml, line ") && message.contains(expected),
                "{message}"
            );
        }
    }
}
