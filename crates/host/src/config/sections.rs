//! The sections that have only a key or two.

use std::path::PathBuf;

use libpower::span::Span;
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SlurmConfig {
    pub conf: Option<PathBuf>,
    pub bin_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct MungeConfig {
    /// Absent means libmunge's own default.
    pub socket: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct NvmlConfig {
    pub library: PathBuf,
}

impl Default for NvmlConfig {
    fn default() -> Self {
        NvmlConfig {
            library: "libnvidia-ml.so.1".into(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct HookConfig {
    /// How long a node hook may work before it gives up.
    pub deadline: Span,
}

impl Default for HookConfig {
    fn default() -> Self {
        HookConfig {
            deadline: Span::seconds(10),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct AgentConfig {
    /// The time between readings of the GPUs when nothing changes.
    pub interval: Span,
}

impl Default for AgentConfig {
    fn default() -> Self {
        AgentConfig {
            interval: Span::seconds(5),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct HistoryConfig {
    /// How long the server keeps what has ended. Absent means for ever.
    #[serde(deserialize_with = "a_day_or_more")]
    pub retention: Option<Span>,
}

fn a_day_or_more<'de, D: serde::Deserializer<'de>>(text: D) -> Result<Option<Span>, D::Error> {
    let rule = "history.retention must be at least a day, since all that is older is deleted";
    let retention: Span = String::deserialize(text)?
        .parse()
        .map_err(|error| serde::de::Error::custom(format!("{rule}: {error}")))?;
    if retention.0.as_secs() < 86_400 {
        return Err(serde::de::Error::custom(format!(
            "{rule}, and this is {retention}; the unit m is minutes, so write a month as 30d"
        )));
    }
    Ok(Some(retention))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct JobsConfig {
    /// Whether every GPU job ends with a line of its figures, or none does. Absent means those that gave an option or were slowed.
    pub closing_line: Option<bool>,
    /// Whether each job's energy is added to its AdminComment in Slurm's accounting.
    pub admin_comment: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct DcgmConfig {
    /// dcgm-exporter's `--hpc-job-mapping-dir`.
    pub job_mapping_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SteeringConfig {
    pub enabled: bool,
}

impl Default for SteeringConfig {
    fn default() -> Self {
        SteeringConfig { enabled: true }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct LogConfig {
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}
