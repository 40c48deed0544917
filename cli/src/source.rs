//! Where answers come from: the server, or without one, the node files on this machine.

use std::path::Path;
use std::time::Duration;

use api::calls::{Call, ListGpus, ListJobs, ListNodes, ShowJob};
use api::client::{Client, ClientError};
use host::config::Config;
use host::node_files::{FileError, NodeFiles, PublicState};
use host::slurm::Slurm;
use host::system::now;
use libpower::hostlist::natural_cmp;
use libpower::job::JobName;
use libpower::ledger::views::{GpuView, NodeView};

use libpower::run::{RunFilter, RunReport, runs_of};

use crate::outcome::Failure;

const SERVER_TIME_LIMIT: Duration = Duration::from_secs(15);
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(10);

impl From<ClientError> for Failure {
    fn from(error: ClientError) -> Failure {
        Failure::Refused(error.to_string())
    }
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Failure {
        match &error {
            FileError::Io { source, .. }
                if source.kind() == std::io::ErrorKind::PermissionDenied =>
            {
                Failure::Refused(format!(
                    "{error}; without a server, only root reads other users' jobs"
                ))
            }
            _ => Failure::bad_input(error),
        }
    }
}

pub struct Source {
    pub config: Config,
    client: Option<Client>,
}

impl Source {
    pub fn open(config: Option<&Path>) -> Result<Source, Failure> {
        let config = Config::load(config).map_err(Failure::bad_input)?;
        Ok(Source {
            client: Client::of(&config).transpose()?,
            config,
        })
    }

    pub fn has_server(&self) -> bool {
        self.client.is_some()
    }

    pub fn slurm(&self) -> Slurm {
        Slurm::new(&self.config.slurm, SLURM_TIME_LIMIT)
    }

    /// For what only the server can do.
    pub fn call<C: Call>(&self, call: &C) -> Result<C::Reply, Failure> {
        let missing = || {
            Failure::Refused(format!(
                "this command needs gpupowerd; set server.url in {}",
                self.config.path.display()
            ))
        };
        Ok(self
            .client
            .as_ref()
            .ok_or_else(missing)?
            .call(call, SERVER_TIME_LIMIT)?)
    }

    /// The nodes whose files are on this machine.
    pub fn local_nodes(&self, names: Option<&[String]>) -> Result<Vec<NodeFiles>, Failure> {
        let mut nodes = NodeFiles::all(&self.config.state_dir)?;
        nodes.retain(|files| names.is_none_or(|names| names.contains(&files.node)));
        nodes.sort_by(|a, b| natural_cmp(&a.node, &b.node));
        if let Some(name) = names
            .and_then(<[String]>::first)
            .filter(|_| nodes.is_empty())
        {
            return Err(Failure::Refused(format!(
                "this machine has no record of node {name}, and there is no server to ask"
            )));
        }
        Ok(nodes)
    }

    fn local_states(
        &self,
        names: Option<&[String]>,
    ) -> Result<Vec<(String, PublicState)>, Failure> {
        let states = self
            .local_nodes(names)?
            .into_iter()
            .map(|files| Ok(files.public_state()?.map(|state| (files.node, state))));
        states.filter_map(Result::transpose).collect()
    }

    pub fn gpus(&self, nodes: Option<Vec<String>>) -> Result<Vec<GpuView>, Failure> {
        if self.has_server() {
            return self.call(&ListGpus { nodes });
        }
        Ok(self
            .local_states(nodes.as_deref())?
            .into_iter()
            .flat_map(|(_, state)| state.gpus)
            .collect())
    }

    /// The nodes, with the inventory that each has reported.
    pub fn nodes(&self, nodes: Option<Vec<String>>) -> Result<Vec<NodeView>, Failure> {
        if self.has_server() {
            return self.call(&ListNodes { nodes });
        }
        let view = |(node, state): (String, PublicState)| {
            let has_seen_gpus = state.inventory != Default::default();
            NodeView {
                node,
                inventory: has_seen_gpus.then_some(state.inventory),
                ..NodeView::default()
            }
        };
        Ok(self
            .local_states(nodes.as_deref())?
            .into_iter()
            .map(view)
            .collect())
    }

    /// A job's latest run. While the server is down or has not heard of the job, this machine's files may have it.
    pub fn job(&self, job: JobName) -> Result<Option<RunReport>, Failure> {
        let outage = match self
            .client
            .as_ref()
            .map(|client| client.call(&ShowJob { job }, SERVER_TIME_LIMIT))
        {
            Some(Ok(Some(report))) => return Ok(Some(report)),
            Some(Err(refusal @ ClientError::Refused(_))) => return Err(refusal.into()),
            answer => answer.and_then(Result::err),
        };
        let found = match job {
            JobName::Plain(id) => {
                let holds = self
                    .local_nodes(None)?
                    .iter()
                    .map(|files| files.job_holds(id))
                    .collect::<Result<Vec<_>, _>>()?;
                let latest = runs_of(holds.concat(), &self.config.policy)
                    .into_iter()
                    .next();
                latest.map(|(run, holds)| RunReport::new(run, holds, now()))
            }

            alias => match self
                .local_nodes(None)?
                .iter()
                .find_map(|files| files.job_named(alias))
                .or_else(|| self.slurm().resolve(alias).ok()?)
            {
                Some(id) => {
                    return Ok(self.job(JobName::Plain(id))?.map(|report| RunReport {
                        alias: Some(alias),
                        ..report
                    }));
                }
                _ => None,
            },
        };
        match (found, outage) {
            (None, Some(outage)) => Err(outage.into()),
            (Some(mut report), Some(outage)) => {
                report.notices.push(format!(
                    "this is from this machine's records alone: {outage}"
                ));
                Ok(Some(report))
            }
            (found, None) => Ok(found),
        }
    }

    pub fn jobs(&self, filter: RunFilter, limit: u32) -> Result<Vec<RunReport>, Failure> {
        if self.has_server() {
            return self.call(&ListJobs { filter, limit });
        }
        let holds = self
            .local_nodes(None)?
            .iter()
            .map(NodeFiles::all_holds)
            .collect::<Result<Vec<_>, _>>()?;
        let runs = runs_of(holds.concat(), &self.config.policy)
            .into_iter()
            .filter(|(run, _)| filter.accepts(run));
        Ok(runs
            .take(limit as usize)
            .map(|(run, holds)| RunReport::new(run, holds, now()))
            .collect())
    }
}
