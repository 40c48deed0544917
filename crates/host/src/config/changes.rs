//! What differs between two readings of the file, and how much of that a running service can take.

use std::fmt::Debug;

use libpower::policy::PolicyDigest;

use super::Config;

/// Keys, as they are named in the file.
#[derive(Debug, Default, PartialEq)]
pub struct ConfigChanges {
    /// These can be applied while the service runs.
    pub live: Vec<&'static str>,
    pub need_restart: Vec<&'static str>,
}

/// Values are compared as they were understood, so comments, order and spelling do not count.
fn differs(old: &impl Debug, new: &impl Debug) -> bool {
    format!("{old:?}") != format!("{new:?}")
}

/// The names of those keys whose values differ.
macro_rules! differing {
    ($old:expr, $new:expr; $($first:ident $(. $rest:ident)*),*) => {{
        let mut keys = Vec::new();
        $(if differs(&$old.$first$(.$rest)*, &$new.$first$(.$rest)*) {
            keys.push(concat!(stringify!($first) $(, ".", stringify!($rest))*));
        })*
        keys
    }};
}

/// The same, after which `$new` has the old values again.
macro_rules! keep {
    ($old:expr, $new:expr; $($first:ident $(. $rest:ident)*),*) => {{
        let keys = differing!($old, $new; $($first$(.$rest)*),*);
        $($new.$first$(.$rest)*.clone_from(&$old.$first$(.$rest)*);)*
        keys
    }};
}

impl Config {
    /// What gpupowerd goes by after it has reloaded `new`. Keys that it does not use are not named, and
    /// neither is `server.topology`, which `gpupower topology reload` reads for itself.
    pub fn reloaded_by_server(&self, mut new: Config) -> (Config, ConfigChanges) {
        let need_restart = keep!(self, new;
            state_dir, server.listen, server.database, server.database_password_file,
            server.tls_certificate, server.tls_key, slurm.conf,
            munge.socket, dps);
        new.policy.under_dps = self.policy.under_dps;

        let mut live = PolicyDigest::of(&self.policy).keys_unlike(PolicyDigest::of(&new.policy));
        live.extend(differing!(self, new;
            server.user, server.admins, server.tokens, server.lower_deadline, server.silent_after,
            server.reconcile_interval, slurm.bin_dir, agent.interval, steering.enabled, queue.licence,
            meters, history.retention, energy, jobs.admin_comment, log.level));
        (new, ConfigChanges { live, need_restart })
    }

    /// The same for an agent, which follows the file by itself.
    pub fn reloaded_by_agent(&self, mut new: Config) -> (Config, ConfigChanges) {
        let mut need_restart = keep!(self, new;
            state_dir, server.url, server.user, server.tls_ca, server.token_file, slurm.conf,
            slurm.bin_dir, munge.socket, nvml.library, hook.deadline);
        if self.dps.is_some() != new.dps.is_some() {
            need_restart.push("dps");
        }
        // A file that is being written may look empty, so no part of such a one is taken.
        if new.text.0.trim().is_empty() && !need_restart.is_empty() {
            new = self.clone();
        }
        new.dps.clone_from(&self.dps);
        new.policy.under_dps = self.policy.under_dps;

        let mut live = PolicyDigest::of(&self.policy).keys_unlike(PolicyDigest::of(&new.policy));
        live.extend(differing!(self, new; agent.interval, energy, dcgm.job_mapping_dir, log.level));
        (new, ConfigChanges { live, need_restart })
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::parse;

    #[test]
    fn only_what_the_file_means_to_the_server_counts() {
        let old = parse("[bundles.MaxQ]\ntarget = '700W'\nfloor = '40%'").unwrap();
        let same = "# Ours\nnvml.library = 'x'\nlog.level = 'info'\npolicy.default_bundle = 'maxp'\n\
                    [bundles.maxq]\nfloor = '40%'\ntarget = '0.7kW'";
        let (_, changes) = old.reloaded_by_server(parse(same).unwrap());
        assert_eq!(changes, Default::default());
    }

    #[test]
    fn keys_that_need_a_restart_are_named_and_stay() {
        let old = parse("server.topology = 't'").unwrap();
        let new = "priority.default = 3\nserver.listen = '[::1]:1'\nserver.admins = ['bob']\n\
                   dps.url = 'http://d'";
        let (config, changes) = old.reloaded_by_server(parse(new).unwrap());
        assert_eq!(changes.live, ["priority", "server.admins"]);
        assert_eq!(changes.need_restart, ["server.listen", "dps"]);
        assert_eq!(config.server.admins, ["bob"]);
        assert_eq!(config.server.listen, old.server.listen);
        assert!(config.dps.is_none() && !config.policy.under_dps);
    }

    #[test]
    fn an_agent_takes_nothing_from_a_file_that_is_being_written() {
        let old = parse("server.url = 'http://a'\nbundles.MaxP.target = '80%'").unwrap();
        assert_eq!(
            old.reloaded_by_agent(parse("").unwrap()).0.policy,
            old.policy
        );
        let (config, changes) = old.reloaded_by_agent(parse("server.url = 'http://b'").unwrap());
        assert_eq!(changes.live, ["bundles"]);
        assert_eq!(changes.need_restart, ["server.url"]);
        assert_eq!(config.server.url, old.server.url);
    }
}
