//! Finds out which of the servers in `server.url` leads.
//!
//! All are asked at once, because a machine that is dead or frozen would use up a hook's whole time.
//! The answer only chooses an address. The call that follows is authenticated as any other.

use std::sync::mpsc;
use std::time::Duration;

use ureq::Agent;
use ureq::http::Response;

pub const HEALTH_PATH: &str = "/v1/health";
/// A server that does not lead answers every request with status 503 and this header, and does nothing.
pub const STANDBY_HEADER: &str = "gpupower-standby";
/// Of the time for a whole call, the search takes no more than this.
const LONGEST_SEARCH: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error(
    "no gpupowerd leads ({}); a standby takes over within 15 s, if it can reach server.database",
    .0.join("; ")
)]
pub struct NoLeader(Vec<String>);

impl NoLeader {
    pub fn standby_at(url: &str) -> NoLeader {
        NoLeader(vec![format!("{url}: {STANDS_BY}")])
    }
}

const STANDS_BY: &str = "it stands by";

pub fn is_standby<T>(reply: &Response<T>) -> bool {
    reply.status() == 503 && reply.headers().contains_key(STANDBY_HEADER)
}

/// Gives the leader's position in `urls`.
pub fn find(agent: &Agent, urls: &[String], timeout: Duration) -> Result<usize, NoLeader> {
    let timeout = timeout.min(LONGEST_SEARCH);
    let (sender, answers) = mpsc::channel();
    for (at, url) in urls.iter().enumerate() {
        let (sender, agent, url) = (sender.clone(), agent.clone(), url.clone());
        std::thread::spawn(move || sender.send((at, ask(&agent, &url, timeout))));
    }
    drop(sender);
    let mut reasons = urls.to_vec();
    for (at, answer) in answers {
        match answer {
            Ok(()) => return Ok(at),
            Err(why) => reasons[at] += &format!(": {why}"),
        }
    }
    Err(NoLeader(reasons))
}

fn ask(agent: &Agent, url: &str, timeout: Duration) -> Result<(), String> {
    let request = agent.get(format!("{url}{HEALTH_PATH}")).config();
    match request.timeout_global(Some(timeout)).build().call() {
        Ok(reply) if is_standby(&reply) => Err(STANDS_BY.to_owned()),
        Ok(reply) if reply.status() == 200 => Ok(()),
        Ok(reply) => Err(format!("it answers with status {}", reply.status())),
        Err(error) => Err(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    /// Until someone accepts, it is like a frozen server, whose kernel still takes connections.
    fn listen() -> (TcpListener, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        (listener, url)
    }

    fn answering(head: &'static str) -> String {
        let (listener, url) = listen();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
                lines.find(String::is_empty);
                write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\n\r\n").ok();
            }
        });
        url
    }

    #[test]
    fn the_leader_is_found_behind_a_frozen_server_and_a_standby() {
        let (_frozen, frozen) = listen();
        let standby = answering("503 Unavailable\r\ngpupower-standby: 1");
        let urls = [frozen, standby, answering("200 OK")];
        let agent = crate::http::agent("http:", None).unwrap();
        assert_eq!(find(&agent, &urls, LONGEST_SEARCH).unwrap(), 2);

        let error = find(&agent, &urls[..2], Duration::from_millis(500));
        let error = error.unwrap_err().to_string();
        assert!(error.contains(&format!("{}: timeout", urls[0])), "{error}");
        assert!(
            error.contains(&format!("{}: it stands by", urls[1])),
            "{error}"
        );
    }
}
