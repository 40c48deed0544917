//! The `[dps]` section.

use std::path::PathBuf;

use libpower::span::Span;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct DpsConfig {
    /// The HTTP gateway. Exactly one of this and `dpsctl` is set.
    #[serde(deserialize_with = "gateway_url")]
    pub url: Option<String>,
    pub dpsctl: Option<PathBuf>,
    /// dpsctl's global flags, such as `--host`.
    pub dpsctl_args: Vec<String>,
    pub ca: Option<PathBuf>,
    pub credentials: Option<PathBuf>,
    /// How long DPS may take over one job's group, or over one clean-up step.
    pub timeout: Span,
    /// Whether jobs without GPUs get groups too.
    pub cpu_jobs: bool,
}

impl Default for DpsConfig {
    fn default() -> Self {
        DpsConfig {
            url: None,
            dpsctl: None,
            dpsctl_args: Vec::new(),
            ca: None,
            credentials: None,
            timeout: Span::seconds(8),
            cpu_jobs: false,
        }
    }
}

/// The errors do not quote the address, which may have a password in it.
fn gateway_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let url = String::deserialize(deserializer)?;
    let url = url.trim().trim_end_matches('/');
    if url.contains(['@', '?', '#']) {
        return Err(D::Error::custom(
            "dps.url may hold no user, password or query; put secrets in the file that \
             dps.credentials names",
        ));
    }
    match url.split_once("://") {
        Some(("http" | "https", _)) => Ok(Some(url.to_owned())),
        _ => Err(D::Error::custom(
            "dps.url is not the gateway's address; write it as \"https://HOST/api\"",
        )),
    }
}

impl DpsConfig {
    /// Checks the keys against each other.
    pub(super) fn check(&self, has_topology: bool) -> Result<(), &'static str> {
        if has_topology {
            return Err(
                "[dps] and server.topology would be two power authorities over the same GPUs; \
                 keep one of them",
            );
        }
        match (&self.url, &self.dpsctl) {
            (None, None) => Err("[dps] needs url, for the HTTP gateway, or dpsctl, for the CLI"),
            (Some(_), Some(_)) => Err("[dps] has both url and dpsctl; keep one of them"),
            (Some(_), None) if !self.dpsctl_args.is_empty() => {
                Err("dps.dpsctl_args has no use with dps.url; remove it")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        // A bare name is looked for in the usual folders.
        let program = self.dpsctl.as_mut();
        let program = program.filter(|program| program.components().count() > 1);
        let paths = [program, self.ca.as_mut(), self.credentials.as_mut()];
        paths.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::config::tests::parse;

    #[test]
    fn one_transport_is_enough() {
        let config = parse("[dps]\nurl = \"https://dps/api/\"\nca = \"ca.pem\"").unwrap();
        assert!(config.policy.under_dps && !parse("").unwrap().policy.under_dps);
        let dps = config.dps.unwrap();
        assert_eq!(dps.url.unwrap(), "https://dps/api");
        assert_eq!(dps.ca.unwrap(), Path::new("/site/ca.pem"));
        let dps = parse("dps.dpsctl = \"dpsctl\"").unwrap().dps.unwrap();
        assert_eq!(dps.dpsctl.unwrap(), Path::new("dpsctl"));
    }

    #[test]
    fn contradictions_are_refused_and_no_password_is_repeated() {
        for (text, expected) in [
            ("\n[dps]", "line 2: [dps] needs url"),
            ("[dps]\nurl = 'http://d'\ndpsctl = 'd'", "both url and"),
            ("[dps]\nurl = 'd:8000'", "line 2: dps.url is not"),
            ("[dps]\nurl = 'https://me:hunter2@d'", "dps.credentials"),
            ("[dps]\npassword = 'hunter2'", "unknown key `password`"),
            (
                "[server]\ntopology = 't'\n[dps]\nurl = 'http://d'",
                "line 3: [dps] and server.topology would be two power authorities",
            ),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(expected), "{message}");
            assert!(!message.contains("hunter2"), "{message}");
        }
    }
}
