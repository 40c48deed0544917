//! The agent's connection. Any thread may send a report, and a thread of its own reads the answers.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use libpower::protocol::sync::{DesiredState, NodeReport};
use ureq::http::{Response, StatusCode};

use super::lock;
use super::socket::Socket;
use crate::channel::{
    AgentEnd, Envelope, HANDSHAKE_HEADER, Handshake, PATH, PROTOCOL, SILENCE_LIMIT, ServerMessage,
};
use crate::client::{CLUSTER_HEADER, Client, ClientError, refusal};

/// Dropping it closes it.
pub struct Connection {
    url: String,
    socket: Arc<Socket>,
    state: Arc<Mutex<State>>,
}

struct State {
    end: AgentEnd,
    last_id: u32,
    /// By id, those who wait for an answer.
    waiters: HashMap<u32, mpsc::Sender<DesiredState>>,
    last_heard: Instant,
    ending: Option<Ending>,
}

/// Why a connection is over.
#[derive(Clone)]
enum Ending {
    /// In the server's own words.
    Refused(String),
    Broken(String),
}

impl State {
    fn end_with(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        self.waiters.clear();
    }
}

fn unreachable(url: &str, error: io::Error) -> ClientError {
    ClientError::Unreachable {
        url: url.to_owned(),
        source: ureq::Error::Io(error),
    }
}

impl Connection {
    pub fn open(client: &Client) -> Result<Connection, ClientError> {
        let url = client.leader(SILENCE_LIMIT)?;
        let (handshake, greeting) = Handshake::start()?;
        let (header, credential) = client.credential(PATH, greeting.as_bytes(), SILENCE_LIMIT)?;
        let mut headers = vec![
            ("connection", "upgrade"),
            ("upgrade", PROTOCOL),
            (HANDSHAKE_HEADER, &greeting),
            (header, &credential),
        ];
        headers.extend(client.cluster().map(|name| (CLUSTER_HEADER, name)));

        let socket = Socket::connect(url, client.tls_for(url)?);
        let socket = socket.map_err(|error| unreachable(url, error))?;
        let reply = socket.get(url, PATH, &headers);
        let reply = reply.map_err(|error| unreachable(url, error))?;
        let cipher = handshake.finish(&accepted(client, url, &credential, reply)?)?;

        let connection = Connection {
            url: url.to_owned(),
            socket: Arc::new(socket),
            state: Arc::new(Mutex::new(State {
                end: AgentEnd::new(cipher),
                last_id: 0,
                waiters: HashMap::new(),
                last_heard: Instant::now(),
                ending: None,
            })),
        };
        let (socket, state) = (connection.socket.clone(), connection.state.clone());
        let reader = std::thread::Builder::new().spawn(move || {
            let ending = match read_answers(&socket, &state) {
                Ok(refusal) => Ending::Refused(refusal),
                Err(error) => Ending::Broken(error.to_string()),
            };
            lock(&state).end_with(ending);
            socket.close();
        });
        reader.map_err(|error| unreachable(url, error))?;
        Ok(connection)
    }

    pub fn is_open(&self) -> bool {
        lock(&self.state).ending.is_none()
    }

    /// Waits for the answer for at most `limit`, and only while the server shows that it is alive.
    pub fn exchange(
        &self,
        envelope: Envelope,
        report: &NodeReport,
        limit: Duration,
    ) -> Result<DesiredState, ClientError> {
        let began = Instant::now();
        let answer = self.send(envelope, report);
        loop {
            let last_heard = lock(&self.state).last_heard.max(began);
            let until = (last_heard + SILENCE_LIMIT).min(began + limit);
            let Some(time_left) = until.checked_duration_since(Instant::now()) else {
                let why = format!("no answer for {} s", began.elapsed().as_secs());
                let error = io::Error::new(ErrorKind::TimedOut, why);
                return Err(unreachable(&self.url, error));
            };
            match answer.recv_timeout(time_left) {
                Ok(desired) => return Ok(desired),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(self.failure()),
            }
        }
    }

    /// The receiver is disconnected if the connection ends without an answer.
    fn send(&self, envelope: Envelope, report: &NodeReport) -> mpsc::Receiver<DesiredState> {
        let (sender, answer) = mpsc::channel();
        // The lock is held while writing, since messages must leave in the order in which they were packed.
        let mut state = lock(&self.state);
        if state.ending.is_some() {
            return answer;
        }
        let id = state.last_id.wrapping_add(1);
        state.last_id = id;
        state.waiters.insert(id, sender);
        let bytes = state.end.send(&Envelope { id, ..envelope }, report.clone());
        let bytes = bytes.map_err(io::Error::other);
        if let Err(error) = bytes.and_then(|bytes| self.socket.send(&bytes)) {
            state.end_with(Ending::Broken(error.to_string()));
        }
        answer
    }

    fn failure(&self) -> ClientError {
        let why = match lock(&self.state).ending.clone() {
            Some(Ending::Refused(why)) => return ClientError::Refused(why),
            Some(Ending::Broken(why)) => why,
            None => "the connection has ended".to_owned(),
        };
        unreachable(&self.url, io::Error::new(ErrorKind::ConnectionAborted, why))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.socket.close();
    }
}

/// Gives the server's half of the handshake, once the reply is known to be the server's.
fn accepted(
    client: &Client,
    url: &str,
    credential: &str,
    mut reply: Response<Vec<u8>>,
) -> Result<Vec<u8>, ClientError> {
    if reply.status() == StatusCode::TOO_MANY_REQUESTS {
        let why = "many other agents are connecting";
        return Err(unreachable(url, io::Error::other(why)));
    }
    let is_accepted = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_accepted && let Some(handshake) = reply.headers().get(HANDSHAKE_HEADER) {
        *reply.body_mut() = handshake.as_bytes().to_vec();
    }
    if reply.status() == StatusCode::NOT_FOUND {
        let why = "it runs an earlier release of gpupower; upgrade the server first";
        return Err(unreachable(url, io::Error::other(why)));
    }
    client.check_reply(url, credential, &reply, SILENCE_LIMIT)?;
    if !is_accepted {
        return Err(refusal(&reply));
    }
    Ok(reply.into_body())
}

/// Runs until the connection breaks, or until the server says why it ends it.
fn read_answers(socket: &Socket, state: &Mutex<State>) -> io::Result<String> {
    socket.wait_for_ever()?;
    let mut bytes = Vec::new();
    loop {
        socket.receive(&mut bytes)?;
        let mut state = lock(state);
        while let Some(message) = state.end.receive(&mut bytes).map_err(io::Error::other)? {
            state.last_heard = Instant::now();
            match message {
                ServerMessage::Answer(id, desired) => {
                    if let Some(waiter) = state.waiters.remove(&id) {
                        waiter.send(desired).ok();
                    }
                }
                ServerMessage::Pulse => {}
                ServerMessage::Refusal(why) => return Ok(why),
            }
        }
    }
}
