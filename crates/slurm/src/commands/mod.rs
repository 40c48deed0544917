//! Slurm's commands, each bounded in time.

mod allocation;
mod comments;
mod job;
mod licences;
mod node_kinds;
mod node_power;
mod nodes;
mod sight;
mod time_limit;
mod unknown_jobs;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use host::config::SlurmConfig;
use libpower::accounts::AccountTree;
use libpower::hostlist::expand;
use libpower::job::{JobLocation, JobName, Queue};
use libpower::units::JobId;

pub use allocation::{AllocatedGres, parse as parse_allocation};
pub use comments::Noted;
pub use job::{Ending, ShownJob, parse as parse_shown_job};
pub use licences::{QueuedJob, Reservation, Stage, YEAR};
pub use node_kinds::NodeKind;
pub use node_power::parse as parse_node_power;
pub use nodes::{NodeState, PlacedJob, parse_node_states, parse_placed_jobs};
pub use sight::ClusterSettings;
pub use time_limit::output_within;
pub use unknown_jobs::UnknownJobs;

const BIN_DIRS: [&str; 3] = ["/usr/bin", "/usr/local/bin", "/opt/slurm/bin"];
/// The last is slurmd's copy on a configless cluster.
const CONF_FILES: [&str; 4] = [
    "/etc/slurm/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",
];
/// Variables with these prefixes filter the answers, and a job that is filtered out would look gone.
const FILTERS: [&str; 5] = ["SACCT_", "SQUEUE_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS"];

#[derive(Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("cannot run {}: {source}; set slurm.bin_dir in gpupower.toml to the folder of Slurm's \
             commands", program.display())]
    Spawn { program: PathBuf, source: io::Error },
    #[error("{command} did not answer within {} s; check that slurmctld is up", limit.as_secs_f32())]
    Timeout { command: String, limit: Duration },
    #[error("{command} failed: {message}")]
    Failed { command: String, message: String },
    #[error("cannot understand Slurm's answer: {0}")]
    Unexpected(String),
    #[error(
        "PrivateData=jobs in slurm.conf hides other users' jobs from {user}'s squeue. Run \
         gpupowerd as root or SlurmUser, or make that account an operator with `sacctmgr modify \
         user {user} set AdminLevel=Operator`"
    )]
    PrivateJobs { user: String },
    #[error(
        "squeue lists no job, although sinfo shows nodes that are allocated. Check PrivateData in \
         slurm.conf, and that slurm.bin_dir in gpupower.toml holds Slurm's own squeue"
    )]
    HiddenJobs,
}

impl SlurmError {
    /// Whether squeue answers, but cannot see every job.
    pub fn is_blind(&self) -> bool {
        matches!(
            self,
            SlurmError::PrivateJobs { .. } | SlurmError::HiddenJobs
        )
    }
}

/// Runs the commands of one cluster.
#[derive(Clone, Debug)]
pub struct Slurm {
    conf: Option<PathBuf>,
    bin_dir: Option<PathBuf>,
    time_limit: Duration,
}

impl Slurm {
    pub fn new(config: &SlurmConfig, time_limit: Duration) -> Slurm {
        let inherited = std::env::var_os("SLURM_CONF").map(PathBuf::from);
        Slurm {
            conf: config.conf.clone().or(inherited),
            bin_dir: config.bin_dir.clone(),
            time_limit,
        }
    }

    /// Takes slurm.conf's place from a hook's environment, unless the config names one.
    pub fn learn_conf(&mut self, config: &SlurmConfig, of_hook: Option<&Path>) {
        if let Some(conf) = of_hook
            && config.conf.is_none()
        {
            self.conf = Some(conf.to_owned());
        }
    }

    /// slurm.conf: `slurm.conf` in the config, else `SLURM_CONF`, else the first of the usual places.
    pub fn conf_path(&self) -> PathBuf {
        if let Some(conf) = &self.conf {
            return conf.clone();
        }
        let usual = CONF_FILES.into_iter().find(|path| Path::new(path).exists());
        usual.unwrap_or(CONF_FILES[0]).into()
    }

    fn program(&self, name: &str) -> PathBuf {
        if let Some(folder) = &self.bin_dir {
            return folder.join(name);
        }
        // Hooks have no PATH, so the usual folders are searched too.
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .filter(|folder| folder.is_absolute())
            .chain(BIN_DIRS.map(PathBuf::from))
            .map(|folder| folder.join(name))
            .find(|program| program.exists())
            .unwrap_or_else(|| name.into())
    }

    /// Runs one of Slurm's commands, with no shell, and gives its standard output.
    pub fn run(&self, name: &str, arguments: &[&str]) -> Result<String, SlurmError> {
        let program = self.program(name);
        let mut command = Command::new(&program);
        command.args(arguments);
        for (variable, _) in std::env::vars_os() {
            let text = variable.to_string_lossy();
            if FILTERS.iter().any(|prefix| text.starts_with(prefix)) {
                command.env_remove(variable);
            }
        }
        // Times are shown in seconds since 1970.
        command.env("SLURM_TIME_FORMAT", "%s");
        if let Some(conf) = &self.conf {
            command.env("SLURM_CONF", conf);
        }
        let output = output_within(command, self.time_limit)
            .map_err(|source| SlurmError::Spawn { program, source })?;
        let (command, limit) = (name.to_owned(), self.time_limit);
        let Some(output) = output else {
            return Err(SlurmError::Timeout { command, limit });
        };
        if !output.status.success() {
            let complaint = if output.stderr.is_empty() {
                &output.stdout
            } else {
                &output.stderr
            };
            let message = String::from_utf8_lossy(complaint).trim().to_owned();
            return Err(SlurmError::Failed { command, message });
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn squeue(&self, arguments: &[&str]) -> Result<String, SlurmError> {
        // In a federation, another cluster's jobs may have nodes of the same names.
        let common = ["--all", "--local", "--noheader"];
        self.run("squeue", &[&common, arguments].concat())
    }

    /// squeue's rows for a job in any state. An array or a heterogeneous job has several.
    pub fn job_rows(&self, job: JobId, format: &str) -> Result<String, SlurmError> {
        self.squeue(&["--states=all", format, "--jobs", &job.to_string()])
    }

    /// Every job that is running, suspended or completing. An answer that may lack some is an error.
    pub fn queue(&self) -> Result<Queue, SlurmError> {
        self.checked_queue(None)
    }

    /// The same for a node's own check, which spares slurmctld the list of all nodes.
    pub fn queue_for(&self, node: &str) -> Result<Queue, SlurmError> {
        self.checked_queue(Some(node))
    }

    fn checked_queue(&self, node: Option<&str>) -> Result<Queue, SlurmError> {
        // PrivateData may change at any moment, so it is looked at both before and after.
        self.check_privilege()?;
        let mut queue = self.listed_jobs()?;
        if queue.0.is_empty() && self.shows_busy_nodes(node) {
            // A job may have started between the two questions, and even have ended again.
            queue = self.listed_jobs()?;
            if queue.0.is_empty() && self.shows_busy_nodes(node) {
                return Err(SlurmError::HiddenJobs);
            }
        }
        self.check_privilege()?;
        Ok(queue)
    }

    fn listed_jobs(&self) -> Result<Queue, SlurmError> {
        parse_queue(&self.squeue(&["--format=%A|%T|%N"])?)
    }

    /// The id of an array task or a heterogeneous part, while Slurm remembers it.
    pub fn resolve(&self, name: JobName) -> Result<Option<JobId>, SlurmError> {
        let name = name.to_string();
        let answer =
            self.squeue(&["--array", "--states=all", "--format=%i|%A", "--jobs", &name])?;
        let row = two_columns(&answer).find(|(shown, _)| *shown == name);
        Ok(row.and_then(|(_, id)| id.parse().ok()).map(JobId))
    }

    /// A job's QOS. Hooks are told it only from Slurm 25.11.
    pub fn qos(&self, job: JobId) -> Result<Option<String>, SlurmError> {
        let job = job.to_string();
        let answer = self.squeue(&["--format=%A|%q", "--jobs", &job])?;
        let row = two_columns(&answer).find(|(id, qos)| *id == job && *qos != "(null)");
        Ok(row.map(|(_, qos)| qos.to_owned()))
    }

    /// Prints a message on the terminal of a waiting srun or salloc.
    pub fn notify(&self, job: JobId, message: &str) -> Result<(), SlurmError> {
        self.run("scontrol", &["notify", &job.to_string(), message])
            .map(drop)
    }

    /// Makes Slurm cancel a batch job whose PrologSlurmctld fails, instead of trying it again for ever.
    pub fn forbid_requeue(&self, job: JobName) -> Result<(), SlurmError> {
        self.update_job(job, "Requeue=0")
    }

    /// Changes one `Key=value` of a job.
    pub fn update_job(&self, job: JobName, setting: &str) -> Result<(), SlurmError> {
        let which = format!("JobId={job}");
        self.run("scontrol", &["update", &which, setting]).map(drop)
    }
}

fn two_columns(answer: &str) -> impl Iterator<Item = (&str, &str)> {
    answer
        .lines()
        .filter_map(|line| line.trim().split_once('|'))
}

/// Parses each line that is not blank. One that is not understood fails the whole answer.
fn parse_rows<T, C: FromIterator<T>>(
    answer: &str,
    parse_row: fn(&str) -> Option<T>,
) -> Result<C, SlurmError> {
    let rows = answer.lines().filter(|line| !line.trim().is_empty());
    rows.map(|line| parse_row(line.trim()).ok_or_else(|| SlurmError::Unexpected(line.to_owned())))
        .collect()
}

pub fn parse_account_tree(answer: &str) -> AccountTree {
    let rows = answer
        .lines()
        .filter_map(|line| line.strip_suffix('|')?.split_once('|'));
    rows.filter(|(_, parent)| !parent.is_empty())
        .map(|(account, parent)| (account.trim().to_lowercase(), parent.to_lowercase()))
        .collect()
}

pub fn parse_queue(answer: &str) -> Result<Queue, SlurmError> {
    parse_rows(answer, parse_queue_row).map(Queue)
}

fn parse_queue_row(line: &str) -> Option<(JobId, JobLocation)> {
    let (id, rest) = line.split_once('|')?;
    let (state, nodes) = rest.split_once('|')?;
    let location = match state {
        "PENDING" | "REQUEUE_HOLD" | "SPECIAL_EXIT" => JobLocation::Gone,
        "RUNNING" | "CONFIGURING" if !nodes.is_empty() => JobLocation::On(expand(nodes).ok()?),
        "SUSPENDED" if !nodes.is_empty() => JobLocation::Suspended(expand(nodes).ok()?),
        // Any state that is not understood ends nothing.
        _ => JobLocation::Completing,
    };
    Some((JobId(id.parse().ok()?), location))
}

/// A key's values in the output of `scontrol show config`, which numbers repeated keys: `Prolog[0]`.
pub fn shown_settings<'a>(shown: &'a str, key: &str) -> impl Iterator<Item = &'a str> {
    let settings = shown.lines().filter_map(|line| line.split_once('='));
    settings
        .filter(move |(name, _)| name.trim().split('[').next() == Some(key))
        .map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn completing_is_not_gone() {
        let queue =
            parse_queue("1|RUNNING|n[1-2]\n2|COMPLETING|n3\n3|PENDING|\n4|STAGE_OUT|\n").unwrap();
        let gone = |job, node| queue.is_gone_from(JobId(job), node);
        assert_eq!([gone(1, "n2"), gone(2, "n1"), gone(4, "n1")], [false; 3]);
        assert_eq!([gone(1, "n3"), gone(3, "n1"), gone(5, "n1")], [true; 3]);
    }

    #[test]
    fn an_answer_that_is_not_understood_ends_nothing() {
        assert!(parse_queue("1|RUNNING|n1\nslurm_load_jobs error\n").is_err());
    }
}
