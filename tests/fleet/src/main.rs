//! Plays an agent for every node of a real gpupowerd's topology, and times admissions and a cut.
//!
//! It prints one line of JSON at the end of each phase.

#![forbid(unsafe_code)]

mod board;
mod link;
mod node;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use api::calls::{CutDomain, ShowOperation, ShowStatus, ShowTopology, StartJob};
use api::munge::Munge;
use clap::Parser;
use host::config::Config;
use libpower::job::Job;
use libpower::protocol::admission::{Admission, Gpus, JobStart};
use libpower::protocol::settings::Cut;
use libpower::request::Request;
use libpower::units::{Amount, JobId, SlurmIndex};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use link::Server;
use node::{FAILED_SYNCS, GPUS, Node, SYNCS, WRITES};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Of every ten nodes, eight start out with one job, and two are free for the admissions.
const BLOCK: usize = 10;
const BUSY: usize = 8;
const PARTITIONS: [&str; 3] = ["high", "middle", "low"];
/// Of the admissions, one in this many is a strict job in the partition `urgent`.
const STRICT_EVERY: usize = 20;
const ACCOUNTS: usize = 50;
const ADMISSION_TIME: Duration = Duration::from_secs(10);
/// A whole number of intervals, at the default and at 30 s.
const REST_TIME: Duration = Duration::from_secs(30);
const AGENT_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(250);

#[derive(Parser)]
struct Arguments {
    /// Gives server.url, munge.socket and agent.interval
    #[arg(long)]
    config: PathBuf,
    /// The domain above all nodes, which is cut by 25%
    #[arg(long, required_unless_present = "stay")]
    cut: Option<String>,
    /// How many admissions are under way at once
    #[arg(long, default_value_t = 1)]
    callers: usize,
    /// Keep the agents running after the start, until killed
    #[arg(long, conflicts_with = "cut")]
    stay: bool,
}

struct Fleet {
    server: Arc<Server>,
    nodes: Vec<Node>,
}

fn job(number: usize) -> Job {
    Job {
        id: JobId(number as u32 + 1),
        user: "alice".to_owned(),
        account: Some(format!("account{}", number / BLOCK % ACCOUNTS)),
        partition: Some(
            if is_strict(number) {
                "urgent"
            } else {
                PARTITIONS[number % PARTITIONS.len()]
            }
            .to_owned(),
        ),
        ..Job::default()
    }
}

fn is_strict(number: usize) -> bool {
    number % (STRICT_EVERY / (BLOCK - BUSY) * BLOCK) == BUSY
}

fn request(number: usize) -> Request {
    Request {
        strict: is_strict(number),
        ..Request::NONE
    }
}

/// Runs one phase, and prints its figures with the agents' traffic in that time.
async fn phase(
    name: &str,
    work: impl Future<Output = Result<Value, Failure>>,
) -> Result<(), Failure> {
    let start = Instant::now();
    let mut figures = work.await.map_err(|error| format!("{name}: {error}"))?;
    figures["phase"] = json!(name);
    figures["seconds"] = json!(start.elapsed().as_secs_f64());
    figures["syncs"] = json!(SYNCS.swap(0, Relaxed));
    figures["failed_syncs"] = json!(FAILED_SYNCS.swap(0, Relaxed));
    println!("{figures}");
    Ok(())
}

impl Fleet {
    /// Waits until no GPU has been written for a second, and the server finds nothing wrong.
    async fn settle(&self) -> Result<Value, Failure> {
        let start = Instant::now();
        while start.elapsed() < AGENT_PATIENCE {
            let writes = WRITES.load(Relaxed);
            sleep(Duration::from_secs(1)).await;
            if writes == WRITES.load(Relaxed) && self.server.call(ShowStatus {}).await?.healthy {
                return Ok(json!({"settled": true}));
            }
        }
        Ok(json!({"settled": false}))
    }

    /// Starts a job on each free node, as PrologSlurmctld and then Prolog would.
    async fn admit(self: &Arc<Fleet>, callers: usize) -> Result<Value, Failure> {
        let (start, next) = (Instant::now(), Arc::new(AtomicUsize::new(0)));
        let mut tasks = JoinSet::new();
        for _ in 0..callers {
            let (fleet, next) = (Arc::clone(self), Arc::clone(&next));
            tasks.spawn(async move {
                let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|at| *at < fleet.nodes.len() && start.elapsed() < ADMISSION_TIME);
                let mut times = Vec::new();
                for at in numbers.filter(|at| at % BLOCK >= BUSY) {
                    times.push(Arc::clone(&fleet).start_job(at).await?);
                }
                Ok::<_, Failure>(times)
            });
        }
        let times: Result<Vec<_>, _> = tasks.join_all().await.into_iter().collect();
        let mut times = times?.concat();
        times.sort();
        let percentile_ms = |percent: usize| {
            let time = times.get((times.len() * percent).div_ceil(100).saturating_sub(1));
            time.map(|time| time.as_secs_f64() * 1000.0)
        };
        Ok(
            json!({"admitted": times.len(), "p50_ms": percentile_ms(50), "p99_ms": percentile_ms(99)}),
        )
    }

    async fn start_job(self: Arc<Fleet>, at: usize) -> Result<Duration, Failure> {
        let start = JobStart {
            job: job(at),
            request: request(at),
            nodes: vec![self.nodes[at].name.clone()],
            gpus: Gpus::At(vec![(
                self.nodes[at].name.clone(),
                (0..GPUS).map(SlurmIndex).collect(),
            )]),
            ..JobStart::default()
        };
        let asked = Instant::now();
        let admission = self.server.call(StartJob { start }).await?;
        let time = asked.elapsed();
        if admission != Admission::Admitted {
            return Err(format!("{admission:?}").into());
        }
        self.nodes[at].run_prolog(job(at), request(at));
        Ok(time)
    }

    /// Lasts until the server has read back limits that fit. If it gives up on slow nodes first, they are awaited.
    async fn cut(&self, domain: String) -> Result<Value, Failure> {
        let (start, before_w) = (Instant::now(), self.gpu_watts());
        let cut = Cut::new(&domain, Amount::percent(75));
        let mut operation = self
            .server
            .call(CutDomain {
                cut,
                dry_run: false,
            })
            .await?;
        while !operation.completed {
            let (id, wait_ms) = (operation.operation_id, 10_000);
            operation = self.server.call(ShowOperation { id, wait_ms }).await?;
        }
        let late = operation
            .node_statuses
            .values()
            .filter(|node| !node.ok)
            .count();
        let mut confirmed = late == 0;
        while !confirmed && start.elapsed() < AGENT_PATIENCE {
            confirmed = self.server.call(ShowStatus {}).await?.over_limit.is_empty();
            sleep(if confirmed { Duration::ZERO } else { POLL }).await;
        }
        Ok(
            json!({"confirmed": confirmed, "late_nodes": late, "gpus_before_w": before_w, "gpus_after_w": self.gpu_watts()}),
        )
    }

    fn gpu_watts(&self) -> f64 {
        self.nodes.iter().map(Node::watts).sum()
    }
}

async fn run(arguments: Arguments) -> Result<(), Failure> {
    let config = Config::load(Some(&arguments.config))?;
    let url = config
        .server
        .url
        .first()
        .ok_or("the config has no server.url")?;
    let server = Arc::new(Server {
        address: url.trim_start_matches("http://").to_owned(),
        munge: Munge::load(config.munge.socket.as_deref())?,
    });
    let (policy, interval) = (Arc::new(config.policy), config.agent.interval.0);
    let topology = server.call(ShowTopology {}).await?.topology;
    let nodes = topology.nodes().iter().enumerate();
    let nodes = nodes.map(|(at, node)| Node::new(at, &node.name, &policy));
    let fleet = Arc::new(Fleet {
        nodes: nodes.collect::<Result<_, _>>()?,
        server,
    });

    let start_agents = async {
        for at in 0..fleet.nodes.len() {
            let fleet = Arc::clone(&fleet);
            if at % BLOCK < BUSY {
                fleet.nodes[at].open_allocation(job(at - at % BLOCK), Request::NONE);
            }
            tokio::spawn(async move {
                sleep(interval.mul_f64(at as f64 / fleet.nodes.len() as f64)).await;
                fleet.nodes[at].run_agent(&fleet.server, interval).await;
            });
        }
        fleet.settle().await
    };
    phase("start", start_agents).await?;
    let Some(domain) = arguments.cut.filter(|_| !arguments.stay) else {
        return std::future::pending().await;
    };
    let rest = async {
        sleep(REST_TIME).await;
        Ok(json!({}))
    };
    phase("rest", rest).await?;
    phase("admit", fleet.admit(arguments.callers)).await?;
    phase("settle", fleet.settle()).await?;
    phase("cut", fleet.cut(domain)).await
}

fn main() -> Result<(), Failure> {
    // Few threads, so that the fleet does not crowd the server off a small machine.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(4)
        .enable_all()
        .build()?;
    let result = runtime.block_on(run(Arguments::parse()));
    runtime.shutdown_background();
    result
}
