//! Where answers come from: the server, or without one, the node files on this machine.

use std::path::Path;
use std::time::{Duration, Instant};

use api::calls::inventory::{FindGpus, ShowGpu};
use api::calls::{Access, Call, ListNodes, SetJob};
use api::client::{Client, ClientError};
use host::config::Config;
use host::node_files::{FileError, NodeFiles, PublicState};
use host::system::effective_uid;
use libpower::allocation::NodeAllocation;
use libpower::hostlist::natural_cmp;
use libpower::privacy::Privacy;
use libpower::protocol::gpu_details::GpuDetails;
use libpower::protocol::gpu_filter::GpuFilter;
use libpower::protocol::gpus::{GpuPage, NodeView};
use libpower::protocol::obstacle::Obstacle;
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

    /// The allocations that `read` finds on this machine's nodes, as far as the caller may read them.
    pub fn local_allocations(
        &self,
        read: impl Fn(&NodeFiles) -> Result<Vec<NodeAllocation>, FileError>,
    ) -> Result<Vec<NodeAllocation>, Failure> {
        let mut allocations = Vec::new();
        for files in self.local_nodes(None)? {
            match read(&files) {
                Err(error) if is_denied(&error) && self.hides_jobs() => {}
                found => allocations.extend(found?),
            }
        }
        Ok(allocations)
    }

    /// One try, for a caller that has another source. Absent where there is no server.
    pub fn try_call<C: Call>(&self, call: &C) -> Option<Result<C::Reply, ClientError>> {
        Some(self.client.as_ref()?.call(call, SERVER_TIME_LIMIT))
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
}
