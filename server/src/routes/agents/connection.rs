//! Serves one agent's connection: takes its reports, answers them, and pushes news.

use std::io;
use std::pin::pin;
use std::time::Duration;

use api::channel::{
    Arrival, ChannelError, Envelope, PULSE_INTERVAL, PackedAnswer, ServerEnd, ServerMessage,
};
use libpower::protocol::sync::DesiredState;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{debug, warn};

use crate::Server;
use crate::auth::pass::Pass;
use crate::error::ApiError;
use crate::routes::call::note_hook_times;
use crate::routes::sync::{LONGEST_WAIT, take_report};

/// Limits the routine reports on their way to the ledger, so that a burst of them holds up no hook.
static REPORTS: Semaphore = Semaphore::const_new(128);
/// Enough for the telemetry of 8 GPUs. It is all that a connection at rest keeps.
const USUAL_BUFFER: usize = 512;

#[derive(Debug, thiserror::Error)]
enum Ending {
    #[error("{0}")]
    Socket(#[from] io::Error),
    #[error("the agent has closed it")]
    Closed,
    #[error("the agent is silent")]
    Silent,
    #[error(transparent)]
    Channel(#[from] ChannelError),
    #[error(transparent)]
    Refused(#[from] ApiError),
}

/// A report whose answer waits for news.
struct Held {
    id: u32,
    until: Instant,
    news: oneshot::Receiver<DesiredState>,
}

pub struct Connection<S> {
    server: &'static Server,
    pass: Pass,
    stream: S,
    end: Box<ServerEnd>,
    /// For the log. It is empty before the first report.
    node: String,
    unread: Vec<u8>,
    held: Option<Held>,
    /// When the server last wrote, or began to owe an answer.
    quiet_since: Instant,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub fn new(server: &'static Server, pass: Pass, stream: S, end: Box<ServerEnd>) -> Self {
        Connection {
            server,
            pass,
            stream,
            end,
            node: String::new(),
            unread: Vec::with_capacity(USUAL_BUFFER),
            held: None,
            quiet_since: Instant::now(),
        }
    }

    pub async fn serve(mut self) {
        let Err(ending) = self.take_reports().await;
        let node = &self.node;
        if let Ending::Channel(error) = &ending {
            warn!("ending the connection of node {node:?}: {error}");
        } else {
            debug!("the connection of node {node:?} has ended: {ending}");
        }
        if let Ending::Channel(_) | Ending::Refused(_) = ending {
            let refusal = ServerMessage::Refusal(ending.to_string());
            self.send(refusal).await.ok();
        }
    }

    async fn take_reports(&mut self) -> Result<std::convert::Infallible, Ending> {
        // A first report is large, and after a restart all come at once. So it waits for its turn unread.
        self.wait().await?;
        let mut turn = self.with_pulses(REPORTS.acquire()).await?.ok();
        loop {
            while let Some(arrival) = self.end.receive(&mut self.unread)? {
                // Boxed, so that a connection at rest does not keep room for a report.
                Box::pin(self.take(arrival, turn.take())).await?;
            }
            if self.unread.is_empty() {
                self.unread.shrink_to(USUAL_BUFFER);
            }
            self.wait().await?;
        }
    }

    /// Waits until more bytes have come or something is due, and does that.
    async fn wait(&mut self) -> Result<(), Ending> {
        let pulse_at = self.quiet_since + PULSE_INTERVAL;
        let until = match &self.held {
            Some(held) => held.until.min(pulse_at),
            None => self.quiet_since + self.patience(),
        };
        let news = tokio::select! {
            biased;
            news = news_for(&mut self.held) => news,
            read = self.stream.read_buf(&mut self.unread) => {
                return if read? == 0 { Err(Ending::Closed) } else { Ok(()) };
            }
            () = sleep_until(until) => match &self.held {
                None => return Err(Ending::Silent),
                Some(held) if held.until > pulse_at => return self.send(ServerMessage::Pulse).await,
                Some(_) => None,
            },
        };
        let answer = match news {
            Some(desired) => self.end.pack(*desired)?,
            None => PackedAnswer::default(),
        };
        self.answer_held(answer).await
    }

    async fn take(
        &mut self,
        arrival: Arrival,
        mut turn: Option<SemaphorePermit<'static>>,
    ) -> Result<(), Ending> {
        let arrived = Instant::now();
        if self.held.is_none() {
            self.quiet_since = arrived;
        }
        // The caller's token or its place among the admins may have been taken away since.
        self.pass.check_daemon(&self.server.auth)?;
        note_hook_times(self.server, &arrival.envelope.hook_times);
        let Envelope {
            id,
            wait,
            is_for_hook,
            ..
        } = arrival.envelope;
        if turn.is_none() && !is_for_hook {
            turn = self.with_pulses(REPORTS.acquire()).await?.ok();
        }
        let report = self.end.unpack(arrival)?;
        self.node.clone_from(&report.node);
        let stored = take_report(self.server, report, !wait.is_zero(), arrived.elapsed());
        let (desired, news) = self.with_pulses(stored).await??;
        drop(turn);

        let answer = self.end.pack(desired)?;
        match news {
            Some(news) if answer.is_empty() => {
                self.answer_held(answer).await?;
                let until = arrived + wait.min(LONGEST_WAIT);
                self.held = Some(Held { id, until, news });
                Ok(())
            }
            _ => self.send(ServerMessage::Answer(id, answer)).await,
        }
    }

    async fn answer_held(&mut self, answer: PackedAnswer) -> Result<(), Ending> {
        match self.held.take() {
            Some(held) => self.send(ServerMessage::Answer(held.id, answer)).await,
            None => Ok(()),
        }
    }

    /// Shows the agent meanwhile that the server is busy, and not frozen.
    async fn with_pulses<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Ending> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                () = sleep_until(self.quiet_since + PULSE_INTERVAL) => {}
            }
            self.send(ServerMessage::Pulse).await?;
        }
    }

    async fn send(&mut self, message: ServerMessage<PackedAnswer>) -> Result<(), Ending> {
        let bytes = self.end.send(&message)?;
        let written = timeout(self.patience(), async {
            self.stream.write_all(&bytes).await?;
            self.stream.flush().await
        });
        written.await.map_err(|_| Ending::Silent)??;
        self.quiet_since = Instant::now();
        Ok(())
    }

    fn patience(&self) -> Duration {
        self.server.config.silent_after()
    }
}

/// `None` if the ledger has dropped the watch. Without a held answer it never ends.
async fn news_for(held: &mut Option<Held>) -> Option<Box<DesiredState>> {
    match held {
        Some(held) => (&mut held.news).await.ok().map(Box::new),
        None => std::future::pending().await,
    }
}
