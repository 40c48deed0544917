//! A node's way to the server. The agent keeps a connection open, and a hook without an agent makes calls.

mod connection;
mod socket;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use host::config::Config;
use libpower::converge::AGENT_PATIENCE;
use libpower::protocol::sync::{DesiredState, NodeReport};

use crate::calls::SyncNode;
use crate::channel::Envelope;
use crate::client::{Client, ClientError};
use crate::hook_time::HookTime;
use connection::Connection;

pub struct Link {
    client: Client,
    connection: Mutex<Option<Arc<Connection>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    /// `None` where the config names no server.
    pub fn of(config: &Config) -> Option<Result<Link, ClientError>> {
        Some(Client::of(config)?.map(|client| Link {
            client,
            connection: Mutex::default(),
        }))
    }

    fn open_connection(&self) -> Option<Arc<Connection>> {
        lock(&self.connection).clone().filter(|it| it.is_open())
    }

    /// The agent's own report. It connects if need be. The server may hold its answer for `wait` while it has no news.
    pub fn poll(&self, report: &NodeReport, wait: Duration) -> Result<DesiredState, ClientError> {
        let answer = self.poll_leader(report, wait);
        if answer.is_err() {
            *lock(&self.connection) = None;
            self.client.forget_leader();
        }
        answer
    }

    fn poll_leader(
        &self,
        report: &NodeReport,
        wait: Duration,
    ) -> Result<DesiredState, ClientError> {
        let connection = match self.open_connection() {
            Some(connection) => connection,
            None => Arc::new(Connection::open(&self.client)?),
        };
        *lock(&self.connection) = Some(connection.clone());
        let envelope = Envelope {
            wait,
            ..Envelope::default()
        };
        connection.exchange(envelope, report, wait + AGENT_PATIENCE)
    }

    /// A report that a hook waits for, which takes at most `limit`. It never waits for a connection to be made.
    pub fn sync(
        &self,
        call: &SyncNode,
        limit: Duration,
        hook_times: &[HookTime],
    ) -> Result<DesiredState, ClientError> {
        let began = Instant::now();
        if let Some(connection) = self.open_connection() {
            let envelope = Envelope {
                wait: Duration::from_millis(call.wait_ms),
                is_for_hook: true,
                hook_times: hook_times.to_vec(),
                ..Envelope::default()
            };
            match connection.exchange(envelope, &call.report, limit) {
                // The server may have been restarted, or another may lead now. A report is safe to repeat.
                Err(_) if began.elapsed() < limit => {}
                answer => return answer,
            }
        }
        let time_left = limit.saturating_sub(began.elapsed());
        self.client.call_timed(call, time_left, hook_times)
    }
}
