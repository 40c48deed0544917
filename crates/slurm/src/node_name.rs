//! This machine's name in Slurm, which need not be its host name.

use std::net::IpAddr;
use std::time::Duration;

use host::config::Config;

use crate::commands::Slurm;
use crate::conf::document::Document;
use crate::conf::settings::{names_node, node_lines};
use crate::files::SlurmFiles;
use crate::slurmd::{SlurmdArguments, SlurmdProcess};

const TIME_LIMIT: Duration = Duration::from_secs(5);

/// `None` where nothing says which node this machine is, or where it is several.
pub fn find(config: &Config) -> Option<String> {
    let mut names = candidates(config);
    if names.len() == 1 { names.pop() } else { None }
}

/// Every node that this machine is, by the best evidence that there is.
pub fn candidates(config: &Config) -> Vec<String> {
    if let Ok(name) = std::env::var("SLURMD_NODENAME")
        && !name.is_empty()
    {
        return vec![name];
    }
    let slurm = Slurm::new(&config.slurm, TIME_LIMIT);
    let files = SlurmFiles::load(&slurm.conf_path(), None).unwrap_or_default();
    let machine = Machine {
        host_name: host::system::host_name(),
        addresses: interface_addresses(),
    };
    let conf = &files.slurm_conf;
    machine.nodes(conf, running_slurmds, || aliases(&slurm, conf))
}

fn running_slurmds() -> Vec<SlurmdArguments> {
    let processes = SlurmdProcess::all().into_iter();
    processes.map(|slurmd| slurmd.arguments).collect()
}

fn aliases(slurm: &Slurm, slurm_conf: &Document) -> String {
    // scontrol waits a minute for an Include that is missing.
    if !slurm_conf.include_faults.is_empty() {
        return String::new();
    }
    let shown = slurm.run("scontrol", &["show", "aliases"]);
    shown.unwrap_or_default()
}

struct Machine {
    host_name: String,
    addresses: Vec<IpAddr>,
}

impl Machine {
    fn nodes(
        &self,
        slurm_conf: &Document,
        slurmds: impl FnOnce() -> Vec<SlurmdArguments>,
        aliases: impl FnOnce() -> String,
    ) -> Vec<String> {
        let short_name = short(&self.host_name);
        if node_lines(slurm_conf).any(|line| names_node(line.names, short_name)) {
            return vec![short_name.to_owned()];
        }
        let hosted = nodes_on(slurm_conf, |host| self.is(host));
        if hosted.len() == 1 {
            return hosted;
        }
        let slurmds = slurmds();
        let running = Vec::from_iter(slurmds.iter().filter_map(|slurmd| self.name_of(slurmd)));
        if !running.is_empty() {
            return running;
        }
        if !hosted.is_empty() {
            return hosted;
        }
        // A slurmd that was given no name looks itself up as scontrol does, so that comes first.
        let aliases = Vec::from_iter(aliases().split_whitespace().map(str::to_owned));
        if !aliases.is_empty() {
            return aliases;
        }
        // This is slurmd's last resort, which scontrol does not show.
        let local = nodes_on(slurm_conf, |host| host == "localhost");
        if local.is_empty() && slurmds.iter().any(|slurmd| !slurmd.is_future) {
            return vec![short_name.to_owned()];
        }
        local
    }

    fn name_of(&self, slurmd: &SlurmdArguments) -> Option<String> {
        if slurmd.node.is_none() && slurmd.is_dynamic {
            return Some(self.host_name.clone());
        }
        slurmd.node.clone()
    }

    fn is(&self, host: &str) -> bool {
        match host.parse::<IpAddr>() {
            // Every machine has the loopback address.
            Ok(address) => !address.is_loopback() && self.addresses.contains(&address),
            Err(_) => {
                [host, short(host)].contains(&self.host_name.as_str())
                    || host == short(&self.host_name)
            }
        }
    }
}

/// The nodes whose `NodeHostname` or `NodeAddr` is a certain host.
fn nodes_on(slurm_conf: &Document, is_host: impl Fn(&str) -> bool) -> Vec<String> {
    let mut hosted = Vec::new();
    for line in node_lines(slurm_conf) {
        let names = line.names.hosts();
        let host_names = line.get("NodeHostname").unwrap_or(line.names).hosts();
        let addresses = line.get("NodeAddr").map(|pair| pair.hosts());
        let lists = [host_names, addresses.unwrap_or_default()];
        for (at, name) in names.into_iter().enumerate() {
            // One host can stand for all of a line's nodes.
            let mut hosts = lists.iter().filter_map(|list| list.get(at).or(list.last()));
            if hosts.any(|host| is_host(host)) {
                hosted.push(name);
            }
        }
    }
    hosted
}

fn short(host_name: &str) -> &str {
    host_name.split('.').next().unwrap_or_default()
}

fn interface_addresses() -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    for address in interfaces.filter_map(|interface| interface.address) {
        if let Some(v4) = address.as_sockaddr_in() {
            addresses.push(v4.ip().into());
        } else if let Some(v6) = address.as_sockaddr_in6() {
            addresses.push(v6.ip().into());
        }
    }
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(slurm_conf: &str, slurmds: &[&str], aliases: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("slurm.conf");
        std::fs::write(&path, slurm_conf).unwrap();
        let machine = Machine {
            host_name: "box2.example.org".to_owned(),
            addresses: vec![[127, 0, 0, 1].into(), [10, 0, 0, 3].into()],
        };
        let parse = |line: &&str| SlurmdArguments::parse(&line.replace(' ', "\0"));
        let files = SlurmFiles::load(&path, None).unwrap();
        let slurmds = || slurmds.iter().map(parse).collect();
        machine
            .nodes(&files.slurm_conf, slurmds, || aliases.to_owned())
            .join(" ")
    }

    #[test]
    fn slurm_conf_names_the_node_by_host_name_or_address() {
        for (slurm_conf, expected) in [
            ("NodeName=g1 NodeHostname=box2\nNodeName=box[1-3]", "box2"),
            ("NodeName=g[1-3] NodeHostname=box[1-3]", "g2"),
            (
                "NodeName=g[1-2] NodeAddr=box2.example.org,box2.example.com",
                "g1",
            ),
            ("NodeName=g[1-3] NodeAddr=10.0.0.[1-3]", "g3"),
            ("NodeName=g[1-2] NodeHostname=box2", "g1 g2"),
            ("NodeName=box2.example.org", "box2.example.org"),
            ("NodeName=g1 NodeHostname=localhost", "g1"),
            ("NodeName=g1 NodeAddr=127.0.0.1", ""),
        ] {
            assert_eq!(nodes(slurm_conf, &[], ""), expected, "{slurm_conf}");
        }
    }

    #[test]
    fn slurmd_and_then_scontrol_say_what_slurm_conf_does_not() {
        let two = "NodeName=g[1-2] NodeHostname=box2";
        assert_eq!(nodes(two, &["slurmd -N g2"], "g1 g2"), "g2");
        assert_eq!(nodes("", &["slurmd -N a", "slurmd -ZN b"], "c"), "a b");
        assert_eq!(nodes("", &["slurmd -Z"], "c"), "box2.example.org");
        assert_eq!(nodes("", &["slurmd"], "c\n"), "c");
        assert_eq!(nodes("", &["slurmd"], ""), "box2");
        assert_eq!(nodes("", &["slurmd -F"], ""), "");
        assert_eq!(nodes("", &[], "c\n"), "c");
    }

    #[test]
    fn this_machine_has_the_loopback_address() {
        assert!(interface_addresses().contains(&[127, 0, 0, 1].into()));
    }
}
