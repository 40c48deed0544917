//! Connections to gpupowerd. Unlike `api::link`, they need no threads of their own.
//!
//! Requests carry real MUNGE credentials. Those of replies are not decoded, which is work for other machines.

use std::sync::Arc;
use std::time::Duration;

use api::calls::Call;
use api::channel::{
    AgentEnd, Envelope, HANDSHAKE_HEADER, Handshake, PATH, PROTOCOL, ServerMessage,
};
use api::munge::Munge;
use api::signature;
use libpower::protocol::sync::{DesiredState, NodeReport};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::Failure;

pub struct Server {
    pub address: String,
    pub munge: Munge,
}

impl Server {
    /// Gives the connection, the reply's head and its body. A credential covers `signed`.
    async fn request(
        self: &Arc<Server>,
        (method, path): (&str, &str),
        signed: &[u8],
        rest: &[u8],
    ) -> Result<(TcpStream, String, Vec<u8>), Failure> {
        let (server, digest) = (Arc::clone(self), signature::of_request(path, signed));
        let credential =
            tokio::task::spawn_blocking(move || server.munge.encode(&digest)).await??;
        let (host, header) = (&self.address, signature::HEADER);
        let head =
            format!("{method} {path} HTTP/1.1\r\nhost: {host}\r\n{header}: {credential}\r\n");
        let mut stream = BufReader::new(TcpStream::connect(&self.address).await?);
        stream.get_ref().set_nodelay(true)?;
        stream.write_all(&[head.as_bytes(), rest].concat()).await?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Err("gpupowerd closed the connection".into());
            }
        }
        let mut body = vec![0; header_of(&head, "content-length").unwrap_or("0").parse()?];
        stream.read_exact(&mut body).await?;
        if !head.starts_with("HTTP/1.1 200") && !head.starts_with("HTTP/1.1 101") {
            return Err(String::from_utf8_lossy(&body).into());
        }
        Ok((stream.into_inner(), head, body))
    }

    /// On a new connection, as a hook or a command makes it.
    pub async fn call<C: Call>(self: &Arc<Server>, call: C) -> Result<C::Reply, Failure> {
        let body = serde_json::to_vec(&call)?;
        let length = format!("content-length: {}\r\n\r\n", body.len());
        let rest = [length.as_bytes(), &body].concat();
        let (.., reply) = self.request(("POST", C::PATH), &body, &rest).await?;
        Ok(serde_json::from_slice(&reply)?)
    }
}

fn header_of<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    head.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

/// An agent's connection.
pub struct Link {
    stream: TcpStream,
    end: AgentEnd,
    unread: Vec<u8>,
    last_id: u32,
    /// Answers that came while another was awaited.
    answers: Vec<(u32, DesiredState)>,
}

impl Link {
    pub async fn open(server: &Arc<Server>) -> Result<Link, Failure> {
        let (handshake, greeting) = Handshake::start()?;
        let rest = format!(
            "connection: upgrade\r\nupgrade: {PROTOCOL}\r\n{HANDSHAKE_HEADER}: {greeting}\r\n\r\n"
        );
        let (stream, head, _) = server
            .request(("GET", PATH), greeting.as_bytes(), rest.as_bytes())
            .await?;
        let reply = header_of(&head, HANDSHAKE_HEADER).ok_or("the reply has no handshake")?;
        Ok(Link {
            stream,
            end: AgentEnd::new(handshake.finish(reply.as_bytes())?),
            unread: Vec::new(),
            last_id: 0,
            answers: Vec::new(),
        })
    }

    /// Gives the report's id. Without a `wait`, it is one that a hook waits for.
    pub async fn send(&mut self, report: NodeReport, wait: Duration) -> Result<u32, Failure> {
        self.last_id += 1;
        let envelope = Envelope {
            id: self.last_id,
            wait,
            is_for_hook: wait.is_zero(),
            ..Envelope::default()
        };
        self.stream
            .write_all(&self.end.send(&envelope, report)?)
            .await?;
        Ok(self.last_id)
    }

    /// It can be cancelled without losing anything.
    pub async fn answer(&mut self, id: u32) -> Result<DesiredState, Failure> {
        loop {
            while let Some(message) = self.end.receive(&mut self.unread)? {
                match message {
                    ServerMessage::Answer(id, desired) => self.answers.push((id, desired)),
                    ServerMessage::Pulse => {}
                    ServerMessage::Refusal(why) => return Err(why.into()),
                }
            }
            if let Some(at) = self.answers.iter().position(|it| it.0 == id) {
                return Ok(self.answers.swap_remove(at).1);
            }
            self.unread.reserve(512);
            if self.stream.read_buf(&mut self.unread).await? == 0 {
                return Err("gpupowerd closed the connection".into());
            }
        }
    }
}
