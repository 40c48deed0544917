//! What an agent and the server say on the agent's connection. Nothing here reads a socket or a clock.
//!
//! The agent sends reports, and the server answers each with a desired state. Both sides work with whole
//! reports and whole desired states, and only what has changed since the last one travels. A connection
//! loses and reorders nothing, and any error ends it. The next one starts from nothing, so it sends everything.

mod answer;
mod cipher;
mod report;
#[cfg(test)]
mod tests;

use std::time::Duration;

use libpower::protocol::sync::{DesiredState, NodeReport};
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::hook_time::HookTime;
use answer::{AnswerPacker, AnswerUnpacker};
use report::{PackedReport, ReportPacker, ReportUnpacker};

pub use answer::PackedAnswer;
pub use cipher::{Cipher, Handshake};

/// A GET of this path, upgraded to [`PROTOCOL`], opens a connection.
pub const PATH: &str = "/v1/nodes/connect";
pub const PROTOCOL: &str = "gpupower-agent/1";
/// Carries the handshake's message, in the request and in the reply. A MUNGE credential covers it as it would a body.
pub const HANDSHAKE_HEADER: &str = "gpupower-handshake";

/// While the server owes an answer, it says something at least this often.
pub const PULSE_INTERVAL: Duration = Duration::from_secs(5);
/// After this long without a word, the agent takes the server for dead or frozen.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(8);

#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error("a message was changed or repeated on its way ({0})")]
    Noise(#[from] snow::Error),
    #[error("the handshake is not base64: {0}")]
    Handshake(#[from] base64::DecodeError),
    #[error("a message is too large")]
    TooLarge,
    #[error("cannot understand a message ({0}); check that both sides run compatible releases")]
    Garbled(#[from] postcard::Error),
    #[error("cannot understand a message ({0}); check that both sides run compatible releases")]
    Json(#[from] serde_json::Error),
    #[error("a message does not fit the one before it")]
    OutOfStep,
}

/// What comes with a report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    /// The answer repeats it, since a hook's report may pass one whose answer is held.
    pub id: u32,
    /// How long the server may hold the answer while it has no news.
    pub wait: Duration,
    /// A hook waits for the answer, so the report goes ahead of other nodes' routine ones.
    pub is_for_hook: bool,
    pub hook_times: Vec<HookTime>,
}

/// What the server says. `A` is a desired state, packed or whole.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum ServerMessage<A> {
    /// The report of this id is stored.
    Answer(u32, A),
    /// The server is alive, and an answer is still to come.
    Pulse,
    /// Why the server ends the connection.
    Refusal(String),
}

pub struct AgentEnd {
    cipher: Cipher,
    reports: ReportPacker,
    answers: AnswerUnpacker,
}

impl AgentEnd {
    pub fn new(cipher: Cipher) -> AgentEnd {
        AgentEnd {
            cipher,
            reports: ReportPacker::default(),
            answers: AnswerUnpacker::default(),
        }
    }

    /// Gives the bytes to write.
    pub fn send(
        &mut self,
        envelope: &Envelope,
        report: NodeReport,
    ) -> Result<Vec<u8>, ChannelError> {
        let message = postcard::to_stdvec(&(envelope, self.reports.pack(report)))?;
        self.cipher.seal(&message)
    }

    /// Takes the next message out of the bytes that were read, if all of it is there.
    pub fn receive(
        &mut self,
        bytes: &mut Vec<u8>,
    ) -> Result<Option<ServerMessage<DesiredState>>, ChannelError> {
        let Some(message) = self.cipher.open(bytes)? else {
            return Ok(None);
        };
        Ok(Some(match postcard::from_bytes(&message)? {
            ServerMessage::Answer(id, packed) => {
                ServerMessage::Answer(id, self.answers.unpack(packed)?)
            }
            ServerMessage::Pulse => ServerMessage::Pulse,
            ServerMessage::Refusal(why) => ServerMessage::Refusal(why),
        }))
    }
}

/// A report that has arrived. The server unpacks it only once it has time for it.
pub struct Arrival {
    pub envelope: Envelope,
    message: Vec<u8>,
}

pub struct ServerEnd {
    cipher: Cipher,
    reports: ReportUnpacker,
    answers: AnswerPacker,
}

impl ServerEnd {
    pub fn new(cipher: Cipher) -> ServerEnd {
        ServerEnd {
            cipher,
            reports: ReportUnpacker::default(),
            answers: AnswerPacker::default(),
        }
    }

    /// Takes the next message out of the bytes that were read, if all of it is there.
    pub fn receive(&mut self, bytes: &mut Vec<u8>) -> Result<Option<Arrival>, ChannelError> {
        let Some(message) = self.cipher.open(bytes)? else {
            return Ok(None);
        };
        let envelope = postcard::from_bytes(&message)?;
        Ok(Some(Arrival { envelope, message }))
    }

    /// Every arrival must be unpacked, in order.
    pub fn unpack(&mut self, arrival: Arrival) -> Result<NodeReport, ChannelError> {
        let (_, packed): (Envelope, PackedReport) = postcard::from_bytes(&arrival.message)?;
        self.reports.unpack(packed)
    }

    /// Unless the result is empty, it must be the next answer that is sent.
    pub fn pack(&mut self, desired: DesiredState) -> Result<PackedAnswer, ChannelError> {
        self.answers.pack(desired)
    }

    /// Gives the bytes to write.
    pub fn send(&mut self, message: &ServerMessage<PackedAnswer>) -> Result<Vec<u8>, ChannelError> {
        self.cipher.seal(&postcard::to_stdvec(message)?)
    }
}

/// A value that travels as JSON inside a message. postcard cannot read a type that leaves out keys.
#[derive(Clone, Debug, PartialEq)]
struct Json<T>(T);

impl<T: Serialize> Serialize for Json<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&serde_json::to_vec(&self.0).map_err(S::Error::custom)?)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Json<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Json<T>, D::Error> {
        let text = <&[u8]>::deserialize(deserializer)?;
        serde_json::from_slice(text)
            .map(Json)
            .map_err(D::Error::custom)
    }
}
