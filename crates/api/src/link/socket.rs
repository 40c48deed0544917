//! A TCP connection, with TLS for an https address, that one thread can read while another writes.
//!
//! ureq cannot hand over a connection after an upgrade, so the one request that opens it is made here.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustls::{ClientConfig, ClientConnection};
use ureq::http::{Response, Uri};

use super::lock;
use crate::channel::SILENCE_LIMIT;

/// A hook's report may wait behind a write, and has no more time than this.
const WRITE_TIME_LIMIT: Duration = Duration::from_secs(2);
const LARGEST_REPLY: usize = 64 << 10;

pub struct Socket {
    tcp: TcpStream,
    tls: Option<Mutex<ClientConnection>>,
}

impl Socket {
    pub fn connect(url: &str, tls: Option<Arc<ClientConfig>>) -> io::Result<Socket> {
        let uri: Uri = url.parse().map_err(io::Error::other)?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let usual_port = if tls.is_some() { 443 } else { 80 };
        let mut tcp = connect_any(host, uri.port_u16().unwrap_or(usual_port))?;
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(SILENCE_LIMIT))?;
        tcp.set_write_timeout(Some(WRITE_TIME_LIMIT))?;
        let Some(config) = tls else {
            return Ok(Socket { tcp, tls: None });
        };
        let name = host.to_owned().try_into().map_err(io::Error::other)?;
        let mut tls = ClientConnection::new(config, name).map_err(io::Error::other)?;
        tls.set_buffer_limit(None);
        while tls.is_handshaking() {
            tls.complete_io(&mut tcp).map_err(name_timeout)?;
        }
        let tls = Some(Mutex::new(tls));
        Ok(Socket { tcp, tls })
    }

    /// The server sends nothing beyond its reply until it is spoken to again.
    pub fn get(
        &self,
        url: &str,
        path: &str,
        headers: &[(&str, &str)],
    ) -> io::Result<Response<Vec<u8>>> {
        let uri: Uri = format!("{url}{path}").parse().map_err(io::Error::other)?;
        let host = uri.authority().map_or("", |it| it.as_str());
        let mut request = format!("GET {} HTTP/1.1\r\nhost: {host}\r\n", uri.path());
        for (name, value) in headers {
            request += &format!("{name}: {value}\r\n");
        }
        self.send((request + "\r\n").as_bytes())?;

        let (began, mut bytes) = (Instant::now(), Vec::new());
        while bytes.len() < LARGEST_REPLY && began.elapsed() < SILENCE_LIMIT {
            self.receive(&mut bytes)?;
            if let Some(reply) = parse_reply(&bytes)? {
                return Ok(reply);
            }
        }
        Err(io::Error::other("its reply does not end"))
    }

    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        let Some(tls) = &self.tls else {
            return (&self.tcp).write_all(bytes).map_err(name_timeout);
        };
        let mut tls = lock(tls);
        tls.writer().write_all(bytes)?;
        while tls.wants_write() {
            tls.write_tls(&mut &self.tcp).map_err(name_timeout)?;
        }
        Ok(())
    }

    /// Waits for bytes, and adds them to `bytes`. Under TLS there may be none to add.
    pub fn receive(&self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let mut buffer = [0; 8192];
        let mut read = match (&self.tcp).read(&mut buffer) {
            Ok(0) => return Err(io::Error::other("it has closed the connection")),
            Ok(length) => &buffer[..length],
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            Err(error) => return Err(name_timeout(error)),
        };
        let Some(tls) = &self.tls else {
            bytes.extend_from_slice(read);
            return Ok(());
        };
        let mut tls = lock(tls);
        while !read.is_empty() && tls.read_tls(&mut read)? > 0 {
            let state = tls.process_new_packets().map_err(io::Error::other)?;
            let length = state.plaintext_bytes_to_read() as u64;
            tls.reader().take(length).read_to_end(bytes)?;
        }
        Ok(())
    }

    /// From here on, [`Socket::receive`] has no time limit.
    pub fn wait_for_ever(&self) -> io::Result<()> {
        self.tcp.set_read_timeout(None)
    }

    /// This also wakes a thread that is reading.
    pub fn close(&self) {
        self.tcp.shutdown(Shutdown::Both).ok();
    }
}

fn connect_any(host: &str, port: u16) -> io::Result<TcpStream> {
    let addresses = Vec::from_iter((host, port).to_socket_addrs()?);
    let mut connected = Err(ErrorKind::AddrNotAvailable.into());
    for address in &addresses {
        connected = TcpStream::connect_timeout(address, SILENCE_LIMIT / addresses.len() as u32);
        if connected.is_ok() {
            break;
        }
    }
    connected
}

/// A socket's time limit shows as "Resource temporarily unavailable".
fn name_timeout(error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::WouldBlock {
        return io::Error::new(ErrorKind::TimedOut, "it does not answer");
    }
    error
}

/// `None` while a part of it is missing.
fn parse_reply(bytes: &[u8]) -> io::Result<Option<Response<Vec<u8>>>> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_length) = head.parse(bytes).map_err(io::Error::other)?
    else {
        return Ok(None);
    };
    let mut reply = Response::builder().status(head.code.unwrap_or_default());
    let mut body_length = 0;
    for header in head.headers {
        if header.name.eq_ignore_ascii_case("content-length") {
            let text = String::from_utf8_lossy(header.value);
            body_length = text.parse().map_err(io::Error::other)?;
        }
        reply = reply.header(header.name, header.value);
    }
    let Some(body) = bytes[head_length..].get(..body_length) else {
        return Ok(None);
    };
    reply
        .body(body.to_vec())
        .map(Some)
        .map_err(io::Error::other)
}
