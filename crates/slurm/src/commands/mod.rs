//! Slurm's commands, each bounded in time.

mod allocation;
mod job;
mod nodes;
mod process;
mod unknown_jobs;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use host::config::SlurmConfig;
use libpower::hostlist::expand;
use libpower::job::{JobLocation, JobName, Queue};
use libpower::pool::AccountTree;
use libpower::units::JobId;

use crate::files::SlurmFiles;

pub use allocation::{AllocatedGres, parse as parse_allocation};
pub use job::{ShownJob, parse as parse_shown_job};
pub use nodes::{NodeState, PlacedJob, parse_node_states, parse_placed_jobs};
pub use process::output_within;
pub use unknown_jobs::UnknownJobs;

const BIN_DIRS: [&str; 3] = ["/usr/bin", "/usr/local/bin", "/opt/slurm/bin"];
/// The last is slurmd's copy on a configless cluster.
const CONF_FILES: [&str; 4] = [
    "/etc/slurm/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",
];

#[derive(Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("cannot run {}: {source}; set slurm.bin_dir in gpupower.toml to the folder of Slurm's commands", program.display())]
    Spawn { program: PathBuf, source: io::Error },
    #[error("{command} did not answer within {} s; check that slurmctld is up", limit.as_secs_f32())]
    Timeout { command: String, limit: Duration },
    #[error("{command} failed: {message}")]
    Failed { command: String, message: String },
    #[error("cannot understand Slurm's answer: {0}")]
    Unexpected(String),
}

#[derive(Clone, Debug)]
pub struct Slurm {
    conf: Option<PathBuf>,
    bin_dir: Option<PathBuf>,
    time_limit: Duration,
}

impl Slurm {
    pub fn new(config: &SlurmConfig, time_limit: Duration) -> Slurm {
        let inherited = || std::env::var_os("SLURM_CONF").map(PathBuf::from);
        Slurm {
            conf: config.conf.clone().or_else(inherited),
            bin_dir: config.bin_dir.clone(),
            time_limit,
        }
    }

    /// Takes slurm.conf's place from a hook, whom slurmd has told it, unless the config names one.
    pub fn learn_conf(&mut self, config: &SlurmConfig, of_hook: Option<&Path>) {
        if let Some(conf) = of_hook.filter(|_| config.conf.is_none()) {
            self.conf = Some(conf.to_owned());
        }
    }

    /// slurm.conf: `slurm.conf` in the config, else `SLURM_CONF`, else the first of the usual places.
    pub fn conf_path(&self) -> PathBuf {
        let usual = || {
            CONF_FILES
                .into_iter()
                .find(|path| Path::new(path).exists())
                .unwrap_or(CONF_FILES[0])
                .into()
        };
        self.conf.clone().unwrap_or_else(usual)
    }

    /// Runs one of Slurm's commands, with no shell, and gives its standard output.
    pub fn run(&self, name: &str, arguments: &[&str]) -> Result<String, SlurmError> {
        let program = match &self.bin_dir {
            Some(folder) => folder.join(name),
            None => {
                // Hooks have no PATH.
                let path = std::env::var_os("PATH").unwrap_or_default();
                let folders = std::env::split_paths(&path)
                    .filter(|folder| folder.is_absolute())
                    .chain(BIN_DIRS.map(PathBuf::from));
                folders
                    .map(|folder| folder.join(name))
                    .find(|program| program.exists())
                    .unwrap_or_else(|| name.into())
            }
        };
        let mut command = Command::new(&program);
        command.args(arguments);
        // These filter the answers, and a job that is filtered out would look gone.
        let is_filter = |name: &str| {
            ["SQUEUE_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS"]
                .iter()
                .any(|prefix| name.starts_with(prefix))
        };
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_filter(&name.to_string_lossy()))
        {
            command.env_remove(name);
        }
        if let Some(conf) = &self.conf {
            command.env("SLURM_CONF", conf);
        }
        let output = process::output_within(command, self.time_limit)
            .map_err(|source| SlurmError::Spawn { program, source })?;
        let output = output.ok_or_else(|| SlurmError::Timeout {
            command: name.to_owned(),
            limit: self.time_limit,
        })?;
        if !output.status.success() {
            let complaint = if output.stderr.is_empty() {
                &output.stdout
            } else {
                &output.stderr
            };
            return Err(SlurmError::Failed {
                command: name.to_owned(),
                message: String::from_utf8_lossy(complaint).trim().to_owned(),
            });
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Every job that is running, suspended or completing.
    pub fn queue(&self) -> Result<Queue, SlurmError> {
        parse_queue(&self.run("squeue", &["--all", "--noheader", "--format=%A|%T|%N"])?)
    }

    /// The id of an array task or a heterogeneous part, while Slurm remembers it.
    pub fn resolve(&self, name: JobName) -> Result<Option<JobId>, SlurmError> {
        let name = name.to_string();
        let answer = self.run(
            "squeue",
            &[
                "--all",
                "--array",
                "--noheader",
                "--states=all",
                "--format=%i|%A",
                "--jobs",
                &name,
            ],
        )?;
        let mut rows = answer
            .lines()
            .filter_map(|line| line.trim().split_once('|'));
        Ok(rows
            .find(|(shown, _)| *shown == name)
            .and_then(|(_, id)| id.parse().ok())
            .map(JobId))
    }

    /// A job's QOS. Hooks are told it only from Slurm 25.11.
    pub fn qos(&self, job: JobId) -> Result<Option<String>, SlurmError> {
        let job = job.to_string();
        let answer = self.run(
            "squeue",
            &["--all", "--noheader", "--format=%A|%q", "--jobs", &job],
        )?;
        let mut rows = answer
            .lines()
            .filter_map(|line| line.trim().split_once('|'));
        Ok(rows
            .find(|(id, qos)| *id == job && *qos != "(null)")
            .map(|(_, qos)| qos.to_owned()))
    }

    /// The GPUs that a job has on each of its nodes.
    pub fn allocation(&self, job: JobId) -> Result<Vec<AllocatedGres>, SlurmError> {
        let id = job.to_string();
        let answer = self.run("scontrol", &["--details", "show", "job", &id])?;
        // Arrays and heterogeneous jobs print several records. A job's name can pose as the start of one.
        if allocation::record_count(&answer) > 1 {
            let names = self.run(
                "squeue",
                &[
                    "--all",
                    "--noheader",
                    "--states=all",
                    "--format=%j",
                    "--jobs",
                    &id,
                ],
            )?;
            if allocation::record_count(&names) > 0 {
                return Err(SlurmError::Unexpected(format!(
                    "the name of job {job} imitates scontrol's output"
                )));
            }
        }
        allocation::parse(&answer, job)
    }

    /// Each account's parent. It needs slurmdbd.
    pub fn account_tree(&self) -> Result<AccountTree, SlurmError> {
        let files = SlurmFiles::load(&self.conf_path(), None).ok();
        let cluster = files
            .and_then(|files| files.slurm_conf.cluster_name)
            .map(|name| format!("cluster={name}"));
        let query = [
            "--noheader",
            "--parsable2",
            "show",
            "associations",
            "format=Account,ParentName,User",
        ];
        let answer = self.run(
            "sacctmgr",
            &Vec::from_iter(query.into_iter().chain(cluster.as_deref())),
        )?;
        Ok(parse_account_tree(&answer))
    }

    pub fn powered_down_nodes(&self) -> Result<Vec<String>, SlurmError> {
        let answer = self.run(
            "sinfo",
            &["--all", "--noheader", "--Node", "--format=%N|%T"],
        )?;
        Ok(parse_powered_down(&answer))
    }

    /// Prints a message on the terminal of a waiting srun or salloc.
    pub fn notify(&self, job: JobId, message: &str) -> Result<(), SlurmError> {
        self.run("scontrol", &["notify", &job.to_string(), message])
            .map(drop)
    }

    /// Makes Slurm cancel a batch job whose PrologSlurmctld fails, instead of trying it again for ever.
    pub fn forbid_requeue(&self, job: JobName) -> Result<(), SlurmError> {
        self.run(
            "scontrol",
            &["update", &format!("JobId={job}"), "Requeue=0"],
        )
        .map(drop)
    }
}

pub fn parse_account_tree(answer: &str) -> AccountTree {
    let rows = answer
        .lines()
        .filter_map(|line| line.strip_suffix('|')?.split_once('|'));
    rows.filter(|(_, parent)| !parent.is_empty())
        .map(|(account, parent)| (account.trim().to_lowercase(), parent.to_lowercase()))
        .collect()
}

pub fn parse_powered_down(answer: &str) -> Vec<String> {
    let rows = answer
        .lines()
        .filter_map(|line| line.trim().split_once('|'));
    rows.filter(|(_, state)| state.ends_with('~'))
        .map(|(node, _)| node.to_owned())
        .collect()
}

pub fn parse_queue(answer: &str) -> Result<Queue, SlurmError> {
    let row = |line: &str| {
        let mut fields = line.trim().splitn(3, '|');
        let (id, state, nodes) = (fields.next()?.parse().ok()?, fields.next()?, fields.next()?);
        let location = match state {
            "PENDING" | "REQUEUE_HOLD" | "SPECIAL_EXIT" => JobLocation::Gone,
            "RUNNING" | "CONFIGURING" | "SUSPENDED" if !nodes.is_empty() => {
                JobLocation::On(expand(nodes).ok()?)
            }
            // Any state that is not understood ends nothing.
            _ => JobLocation::Completing,
        };
        Some((JobId(id), location))
    };
    let rows = answer.lines().filter(|line| !line.trim().is_empty());
    let jobs = rows.map(|line| row(line).ok_or_else(|| SlurmError::Unexpected(line.to_owned())));
    Ok(Queue(jobs.collect::<Result<_, _>>()?))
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
