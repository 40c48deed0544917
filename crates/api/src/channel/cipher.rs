//! Protects a connection's messages against reading, change and replay, with the Noise protocol.
//!
//! The pattern NN has no long-term keys, and by itself identifies nobody. Its two messages travel in an HTTP
//! request and its reply, for which MUNGE, or a token and TLS, vouch as for any call. So only those two
//! parties have the connection's keys.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use snow::{Builder, HandshakeState, TransportState};

use super::{ChannelError, PROTOCOL};

const PATTERN: &str = "Noise_NN_25519_ChaChaPoly_SHA256";
const TAG_BYTES: usize = 16;
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;
/// The most that Noise takes at once. A piece of this size is followed by another of the same message.
const FULL_PIECE: usize = u16::MAX as usize - TAG_BYTES;
/// A node's report after a long outage is the largest.
const LARGEST_MESSAGE: usize = 32 << 20;

fn builder() -> Result<Builder<'static>, snow::Error> {
    Builder::new(PATTERN.parse()?).prologue(PROTOCOL.as_bytes())
}

/// The agent's side, between its request and the server's reply.
pub struct Handshake(HandshakeState);

impl Handshake {
    /// Also gives the text for the request.
    pub fn start() -> Result<(Handshake, String), ChannelError> {
        let mut handshake = Handshake(builder()?.build_initiator()?);
        let request = handshake.write()?;
        Ok((handshake, request))
    }

    /// The server's whole side. Also gives the text for the reply.
    pub fn answer(request: &[u8]) -> Result<(Cipher, String), ChannelError> {
        let mut handshake = Handshake(builder()?.build_responder()?);
        handshake.read(request)?;
        let reply = handshake.write()?;
        Ok((handshake.into_cipher()?, reply))
    }

    /// Call it only with a reply that is known to be the server's.
    pub fn finish(mut self, reply: &[u8]) -> Result<Cipher, ChannelError> {
        self.read(reply)?;
        self.into_cipher()
    }

    fn write(&mut self) -> Result<String, ChannelError> {
        let mut message = [0; HANDSHAKE_BYTES];
        let length = self.0.write_message(&[], &mut message)?;
        Ok(STANDARD.encode(&message[..length]))
    }

    fn read(&mut self, text: &[u8]) -> Result<(), ChannelError> {
        self.0.read_message(&STANDARD.decode(text)?, &mut [])?;
        Ok(())
    }

    fn into_cipher(self) -> Result<Cipher, ChannelError> {
        Ok(Cipher {
            noise: self.0.into_transport_mode()?,
            unfinished: Vec::new(),
        })
    }
}

/// A message travels in pieces, each behind its length as two bytes, big-endian.
pub struct Cipher {
    noise: TransportState,
    unfinished: Vec<u8>,
}

impl Cipher {
    pub(super) fn seal(&mut self, message: &[u8]) -> Result<Vec<u8>, ChannelError> {
        let mut bytes = Vec::with_capacity(2 + message.len() + TAG_BYTES);
        for from in (0..=message.len()).step_by(FULL_PIECE) {
            let piece = &message[from..message.len().min(from + FULL_PIECE)];
            let length = piece.len() + TAG_BYTES;
            bytes.extend((length as u16).to_be_bytes());
            let at = bytes.len();
            bytes.resize(at + length, 0);
            self.noise.write_message(piece, &mut bytes[at..])?;
        }
        Ok(bytes)
    }

    /// Takes the whole pieces out of `bytes`, up to the end of the next message.
    pub(super) fn open(&mut self, bytes: &mut Vec<u8>) -> Result<Option<Vec<u8>>, ChannelError> {
        while let Some((length, rest)) = bytes.split_first_chunk()
            && let Some(piece) = rest.get(..u16::from_be_bytes(*length).into())
        {
            let at = self.unfinished.len();
            if at > LARGEST_MESSAGE {
                return Err(ChannelError::TooLarge);
            }
            self.unfinished.resize(at + piece.len(), 0);
            let opened = self.noise.read_message(piece, &mut self.unfinished[at..])?;
            self.unfinished.truncate(at + opened);
            bytes.drain(..2 + piece.len());
            if opened < FULL_PIECE {
                return Ok(Some(std::mem::take(&mut self.unfinished)));
            }
        }
        Ok(None)
    }
}
