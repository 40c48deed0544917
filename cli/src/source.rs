//! Where answers come from: the server, or without one, the node files on this machine.

use std::path::Path;
use std::time::{Duration, Instant};

use api::calls::inventory::{FindGpus, ShowGpu};
use api::calls::{Access, Call, ListJobs, ListNodes, SetJob, ShowJob};
use api::client::{Client, ClientError};
use host::config::Config;
use host::node_files::{FileError, NodeFiles, PublicState};
use host::system::{effective_uid, now};
use libpower::allocation::NodeAllocation;
use libpower::hostlist::natural_cmp;
use libpower::job::JobName;
use libpower::privacy::Privacy;
use libpower::protocol::gpu_details::GpuDetails;
use libpower::protocol::gpu_filter::GpuFilter;
use libpower::protocol::gpus::{GpuPage, NodeView};
use libpower::protocol::obstacle::Obstacle;
use libpower::run::{Run, RunFilter, RunReport, runs_of};
use libpower::units::GpuIndex;
use slurm::commands::Slurm;

use crate::outcome::Failure;

const SERVER_TIME_LIMIT: Duration = Duration::from_secs(15);
const RESTART_TIME: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(10);
/// The most rows that one call asks for, so that it is answered within its time limit.
pub const PAGE: u32 = 5000;

impl From<ClientError> for Failure {
    fn from(error: ClientError) -> Failure {
        Failure::Refused(error.to_string())
    }
}

fn is_denied(error: &FileError) -> bool {
    matches!(error, FileError::Io { source, .. } if source.kind() == std::io::ErrorKind::PermissionDenied)
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Failure {
        if is_denied(&error) {
            let why = format!("{error}; without a server, only root reads other users' jobs");
            return Failure::Refused(why);
        }
        Failure::bad_input(error)
    }
}

pub struct Source {
    pub config: Config,
    client: Option<Client>,
}

impl Source {
    pub fn open(config: Option<&Path>) -> Result<Source, Failure> {
        Source::of(Config::load(config).map_err(Failure::bad_input)?)
    }

    /// For the commands that an emergency needs, which a broken config must not block.
    pub fn open_anyway(config: Option<&Path>) -> Result<Source, Failure> {
        let config = Config::load(config).or_else(Config::last_good);
        let config = config.map_err(Failure::bad_input)?;
        if let Some(error) = &config.error {
            eprintln!("gpupower: warning: {error}; using the last good config");
        }
        Source::of(config)
    }

    pub fn of(config: Config) -> Result<Source, Failure> {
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
        let Some(client) = &self.client else {
            return Err(Failure::Refused(format!(
                "this command needs gpupowerd; set server.url in {}",
                self.config.path.display()
            )));
        };
        let may_change = C::ACCESS != Access::Anyone || C::PATH == SetJob::PATH;
        match client.call(call, SERVER_TIME_LIMIT) {
            Err(error) if may_change && error.leaves_doubt() => Err(Failure::Refused(format!(
                "{error}. The request may have arrived, so a change may have been made; `gpupower \
                 events` lists every change"
            ))),
            answer => Ok(answer?),
        }
    }

    /// The server that has answered last.
    pub fn server_url(&self) -> Option<String> {
        let leader = self.client.as_ref()?.leader(SERVER_TIME_LIMIT);
        leader.ok().map(str::to_owned)
    }

    /// Tries again while the server restarts, so the call must only read.
    pub fn call_across_restart<C: Call>(&self, call: &C) -> Result<C::Reply, Failure> {
        let Some(client) = &self.client else {
            return self.call(call);
        };
        let mut gone_since = None;
        loop {
            match client.call(call, SERVER_TIME_LIMIT) {
                Err(error)
                    if !matches!(error, ClientError::Refused(_))
                        && gone_since.get_or_insert_with(Instant::now).elapsed() < RESTART_TIME =>
                {
                    std::thread::sleep(RETRY_PAUSE)
                }
                answer => return Ok(answer?),
            }
        }
    }

    /// The nodes whose files are on this machine.
    pub fn local_nodes(&self, names: Option<&[String]>) -> Result<Vec<NodeFiles>, Failure> {
        let mut nodes = NodeFiles::all(&self.config.state_dir)?;
        nodes.retain(|files| names.is_none_or(|names| names.contains(&files.node)));
        nodes.sort_by(|a, b| natural_cmp(&a.node, &b.node));
        if nodes.is_empty()
            && let Some([name, ..]) = names
        {
            return Err(Failure::Refused(format!(
                "this machine has no record of node {name}, and there is no server to ask"
            )));
        }
        Ok(nodes)
    }

    fn local_states(&self, only: Option<&[String]>) -> Result<Vec<(String, PublicState)>, Failure> {
        let hides_jobs = self.hides_jobs();
        let mut states = Vec::new();
        for files in self.local_nodes(only)? {
            let Some(mut state) = files.public_state()? else {
                continue;
            };
            if hides_jobs {
                let own = files.all_allocations()?.into_iter().map(|it| it.job.id);
                let privacy = Privacy::SeesOnly(own.collect());
                for gpu in &mut state.gpus {
                    privacy.redact_gpu(gpu);
                }
            }
            states.push((files.node, state));
        }
        Ok(states)
    }

    /// Whether Slurm hides other users' jobs from this user, or may do so.
    fn hides_jobs(&self) -> bool {
        effective_uid() != 0
            && self
                .slurm()
                .configured_settings()
                .is_none_or(|it| it.has_private_jobs)
    }

    /// The runs in the allocations that `read` finds on this machine's nodes, newest first.
    pub fn local_runs(
        &self,
        read: impl Fn(&NodeFiles) -> Result<Vec<NodeAllocation>, FileError>,
    ) -> Result<Vec<(Run, Vec<NodeAllocation>)>, Failure> {
        let mut allocations = Vec::new();
        for files in self.local_nodes(None)? {
            match read(&files) {
                Err(error) if is_denied(&error) && self.hides_jobs() => {}
                found => allocations.extend(found?),
            }
        }
        Ok(runs_of(allocations, &self.config.policy))
    }

    /// The totals of the GPUs that pass a filter, and at most `limit` of them.
    pub fn find_gpus(&self, filter: GpuFilter, limit: Option<usize>) -> Result<GpuPage, Failure> {
        if self.has_server() {
            return self.call(&FindGpus {
                filter,
                offset: 0,
                limit,
                with_node_names: false,
            });
        }
        let mut page = GpuPage::default();
        for (node, state) in self.local_states(filter.nodes.as_deref())? {
            if state.gpus.is_empty() {
                page.notices
                    .push(format!("{node}: {}", Obstacle::NoGpus(None)));
            }
            for gpu in state.gpus {
                if filter.accepts(&gpu.model, gpu.usage()) {
                    page.summary.add(&gpu.model, gpu.usage());
                    page.gpus.push(gpu);
                }
            }
        }
        page.gpus.truncate(limit.unwrap_or(usize::MAX));
        Ok(page)
    }

    pub fn gpu(&self, node: String, index: GpuIndex) -> Result<GpuDetails, Failure> {
        if self.has_server() {
            return self.call(&ShowGpu { node, index });
        }
        let state = self.local_states(Some(std::slice::from_ref(&node)))?.pop();
        let Some((_, state)) = state.filter(|(_, state)| !state.gpus.is_empty()) else {
            let why = Obstacle::NoGpus(None);
            return Err(Failure::Refused(format!("{node}: {why}")));
        };
        let mut gpus = state.gpus.into_iter().zip(&state.inventory.gpus);
        let (view, gpu) = gpus.find(|(view, _)| view.index == index).ok_or_else(|| {
            Failure::Refused(format!(
                "{node} has no GPU {index}; `gpupower gpus -n {node}` lists them"
            ))
        })?;
        Ok(GpuDetails::new(view, gpu, &state.inventory.driver, None))
    }

    /// The nodes, with the inventory that each has reported.
    pub fn nodes(&self) -> Result<Vec<NodeView>, Failure> {
        if self.has_server() {
            return self.call(&ListNodes { nodes: None });
        }
        let states = self.local_states(None)?.into_iter();
        let views = states.map(|(node, state)| NodeView {
            node,
            inventory: Some(state.inventory).filter(|it| *it != Default::default()),
            ..NodeView::default()
        });
        Ok(views.collect())
    }

    /// A job's latest run. While the server is down or has not heard of the job, this machine's
    /// files may have it.
    pub fn job(
        &self,
        job: JobName,
        only_latest_period: bool,
    ) -> Result<Option<RunReport>, Failure> {
        let mut outage = None;
        if let Some(client) = &self.client {
            match client.call(
                &ShowJob {
                    job,
                    only_latest_period,
                },
                SERVER_TIME_LIMIT,
            ) {
                Ok(Some(report)) => return Ok(Some(report)),
                Ok(None) => {}
                Err(refusal @ ClientError::Refused(_)) => return Err(refusal.into()),
                Err(error) => outage = Some(error),
            }
        }
        if let JobName::Plain(id) = job {
            let runs = self.local_runs(|files| files.job_allocations(id))?;
            if let Some((run, allocations)) = runs.into_iter().next() {
                let mut report = RunReport::new(run, allocations, now());
                if let Some(outage) = outage {
                    let notice = format!("this is from this machine's records alone: {outage}");
                    report.notices.push(notice);
                }
                return Ok(Some(report));
            }
        } else {
            let nodes = self.local_nodes(None)?;
            let recorded = nodes.iter().find_map(|files| files.job_named(job));
            if let Some(id) = recorded.or_else(|| self.slurm().resolve(job).ok()?) {
                let alias = Some(job);
                let report = self.job(JobName::Plain(id), only_latest_period)?;
                return Ok(report.map(|report| RunReport { alias, ..report }));
            }
        }
        outage.map_or(Ok(None), |outage| Err(outage.into()))
    }

    /// Each page goes on from the last one's oldest start, so that jobs which start meanwhile shift nothing.
    fn jobs_in_pages(&self, filter: RunFilter, limit: u32) -> Result<Vec<RunReport>, Failure> {
        let mut jobs: Vec<RunReport> = Vec::new();
        loop {
            let mut call = ListJobs {
                filter: filter.clone(),
                limit: PAGE.min(limit - jobs.len() as u32),
                offset: 0,
            };
            if let Some(oldest) = jobs.last().map(|job| job.started_ms) {
                call.filter.until_ms = Some(oldest + Duration::from_millis(1));
                let newest_last = jobs.iter().rev();
                call.offset = newest_last.take_while(|it| it.started_ms == oldest).count() as u32;
            }
            let page = self.call(&call)?;
            let is_last = page.len() < PAGE as usize;
            jobs.extend(page);
            if is_last {
                return Ok(jobs);
            }
        }
    }

    pub fn jobs(&self, filter: RunFilter, limit: u32) -> Result<Vec<RunReport>, Failure> {
        if self.has_server() {
            return self.jobs_in_pages(filter, limit);
        }
        let runs = self.local_runs(NodeFiles::all_allocations)?.into_iter();
        Ok(runs
            .filter(|(run, _)| filter.accepts(run))
            .take(limit as usize)
            .map(|(run, allocations)| RunReport::new(run, allocations, now()))
            .collect())
    }
}
