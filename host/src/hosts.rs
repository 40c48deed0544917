//! Finds a name in /etc/hosts. The system's resolver may hang, so it needs a thread; this does not.

use std::fs;
use std::net::IpAddr;

/// The address that the system's resolver would give. `None` unless /etc/hosts alone settles that.
pub fn address_of(name: &str) -> Option<IpAddr> {
    let switch = fs::read_to_string("/etc/nsswitch.conf").ok()?;
    if !asks_files_first(&switch) {
        return None;
    }
    only_address(&fs::read_to_string("/etc/hosts").ok()?, name)
}

fn without_comments(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| line.split('#').next())
}

/// An action such as `[SUCCESS=continue]` could send the search on after the file.
fn asks_files_first(switch: &str) -> bool {
    let mut lines = without_comments(switch).filter_map(|line| {
        let (database, sources) = line.split_once(':')?;
        (database.trim() == "hosts").then_some(sources)
    });
    let (Some(sources), None) = (lines.next(), lines.next()) else {
        return false;
    };
    let mut sources = sources.split_ascii_whitespace();
    sources.next() == Some("files") && sources.next().is_none_or(|next| !next.starts_with('['))
}

/// The resolver orders several addresses by rules of its own, so those are left to it.
fn only_address(hosts: &str, name: &str) -> Option<IpAddr> {
    let mut addresses = without_comments(hosts).filter_map(|line| {
        let mut words = line.split_ascii_whitespace();
        let address = words.next()?;
        words
            .any(|word| word.eq_ignore_ascii_case(name))
            .then_some(address)
    });
    let first = addresses.next()?;
    let is_only = addresses.all(|other| other == first);
    first.parse().ok().filter(|_| is_only)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_counts_only_where_the_system_stops_at_it() {
        for (switch, expected) in [
            ("passwd: sss\nhosts: files", true),
            ("#hosts: dns\n hosts :\tfiles dns # [x]\n", true),
            ("hosts: files mdns4 [NOTFOUND=return] dns", true),
            ("hosts: dns files", false),
            ("hosts: files [SUCCESS=continue] dns", false),
            ("hosts: files[SUCCESS=continue] dns", false),
            ("hosts: files\nhosts: dns", false),
            ("passwd: files", false),
        ] {
            assert_eq!(asks_files_first(switch), expected, "{switch}");
        }
    }

    #[test]
    fn a_name_needs_one_plain_address() {
        let hosts = "# 10.0.0.9 ctl\n10.0.0.1\tctl.lab CTL # old\r\n10.0.0.1 ctl\n\n10.0.0.2 ctl2\n\
                     127.0.0.1 localhost\n::1 localhost\nfd00::7 six\nfe80::1%eth0 scoped";
        for (name, expected) in [
            ("ctl", Some("10.0.0.1")),
            ("Ctl.Lab", Some("10.0.0.1")),
            ("six", Some("fd00::7")),
            ("localhost", None),
            ("scoped", None),
            ("old", None),
            ("ct", None),
            ("10.0.0.2", None),
        ] {
            let found = only_address(hosts, name).map(|address| address.to_string());
            assert_eq!(found.as_deref(), expected, "{name}");
        }
    }
}
