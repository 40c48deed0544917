//! One connection to gpupowerd. Unlike `api::client`, it needs no thread of its own.
//!
//! Requests carry real MUNGE credentials. Those of replies are not decoded, which is work for other machines.

use std::sync::Arc;
use std::time::Duration;

use api::calls::Call;
use api::munge::Munge;
use api::signature;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::Failure;

pub struct Server {
    pub address: String,
    pub munge: Munge,
}

pub struct Link {
    server: Arc<Server>,
    stream: Option<BufReader<TcpStream>>,
}

impl Link {
    pub fn to(server: &Arc<Server>) -> Link {
        Link {
            server: Arc::clone(server),
            stream: None,
        }
    }

    /// The time limit starts once the credential is made, since a real node has a munged to itself.
    pub async fn call<C: Call>(&mut self, call: &C, limit: Duration) -> Result<C::Reply, Failure> {
        let body = serde_json::to_vec(call)?;
        let (server, digest) = (
            Arc::clone(&self.server),
            signature::of_request(C::PATH, &body),
        );
        let credential =
            tokio::task::spawn_blocking(move || server.munge.encode(&digest)).await??;
        let head = format!(
            "POST {} HTTP/1.1\r\nhost: {}\r\n{}: {credential}\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
            C::PATH,
            self.server.address,
            signature::HEADER,
            body.len()
        );
        let request = [head.into_bytes(), body].concat();
        let reply = tokio::time::timeout(limit, self.exchange(request)).await??;
        Ok(serde_json::from_slice(&reply)?)
    }

    /// The stream is kept only after a whole, good reply.
    async fn exchange(&mut self, request: Vec<u8>) -> Result<Vec<u8>, Failure> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => BufReader::new(TcpStream::connect(&self.server.address).await?),
        };
        stream.get_ref().set_nodelay(true)?;
        stream.write_all(&request).await?;
        drop(request);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Err("gpupowerd closed the connection".into());
            }
        }
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.ok_or("the reply has no length")?.parse()?];
        stream.read_exact(&mut body).await?;
        if !head.starts_with("HTTP/1.1 200") {
            return Err(String::from_utf8_lossy(&body).into());
        }
        self.stream = Some(stream);
        Ok(body)
    }
}
