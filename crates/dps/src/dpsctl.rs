//! The vendor's CLI.

use std::os::unix::process::CommandExt;
use std::process::{Command, Output};
use std::time::Instant;

use host::config::DpsConfig;
use host::system::{effective_uid, group_and_home};
use serde_json::{Value, json};
use slurm::commands::output_within;

use crate::reply::{self, Refusal};
use crate::{Call, Credentials, DpsError, Transport, time_left};

/// Hooks have no PATH.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Dpsctl {
    pub config: DpsConfig,
    pub credentials: Option<Credentials>,
    /// SlurmUser, in whose home dpsctl keeps its login.
    pub uid: u32,
}

/// The booleans that the gateway is sent as true are true by default here.
fn arguments(call: &Call) -> Vec<String> {
    let words = |verb: &str, group: &str, more: &[&str]| {
        let first = ["resource-group", verb, "--resource-group", group];
        Vec::from_iter(first.iter().chain(more).map(|word| (*word).to_owned()))
    };
    match call {
        Call::Create {
            group,
            job,
            settings,
        } => {
            let (job, priority) = (job.to_string(), settings.priority.to_string());
            let profiles = settings.profile_list();
            let mut flags = vec!["--external-id", &job];
            flags.extend(["--policy-bundle", &settings.bundle, "--priority", &priority]);
            if !profiles.is_empty() {
                flags.extend(["--workload-profile-ids", &profiles]);
            }
            words("create", group, &flags)
        }
        Call::Add {
            group,
            nodes,
            strict,
        } => {
            let mut words = words("add", group, &["--entities", &nodes.join(",")]);
            words.extend(strict.then(|| "--strict-policy".to_owned()));
            words
        }
        Call::Remove { group, nodes } => words("remove", group, &["--entities", &nodes.join(",")]),
        Call::Activate { group, strict } => {
            let mut words = words("activate", group, &["--sync"]);
            words.extend(strict.then(|| "--strict-policy".to_owned()));
            words
        }
        Call::Delete { group } => words("delete", group, &[]),
        Call::List { only_active } => ["resource-group", "list"]
            .into_iter()
            .chain(only_active.then_some("--active"))
            .map(str::to_owned)
            .collect(),
    }
}

impl Dpsctl {
    fn command(&self) -> Command {
        let mut command = Command::new(self.config.dpsctl.clone().unwrap_or_default());
        command.args(&self.config.dpsctl_args).current_dir("/");
        command.env("PATH", std::env::var_os("PATH").unwrap_or(PATH.into()));
        if let Some(ca) = &self.config.ca {
            command.env("DPSCTL_CA_CERT_PATH", ca);
        }
        let caller = effective_uid();
        let account = group_and_home(self.uid).filter(|_| [0, self.uid].contains(&caller));
        if let Some((group, home)) = account {
            command.env("HOME", home);
            if caller != self.uid {
                command.uid(self.uid).gid(group);
            }
        }
        command
    }

    /// What a dpsctl that succeeded has printed.
    fn run(
        &self,
        command: Command,
        purpose: &'static str,
        deadline: Instant,
    ) -> Result<String, DpsError> {
        let program = command.get_program().into();
        let Output {
            status,
            stdout,
            stderr,
        } = output_within(command, time_left(deadline, purpose)?)
            .map_err(|source| DpsError::Spawn { program, source })?
            .ok_or(DpsError::Timeout(purpose))?;
        let [stdout, stderr] = [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes));
        if status.success() {
            return Ok(stdout.into_owned());
        }
        let refusal = match format!("{}\n{}", stdout.trim(), stderr.trim()).trim() {
            "" => Refusal::saying(&format!("dpsctl ended with {status}")),
            said => Refusal::of_output(said),
        };
        let secrets = self.credentials.iter().map(|account| &*account.password);
        Err(DpsError::Refused(purpose, refusal.without(secrets)))
    }

    /// Other users can read a process's arguments, but not its environment.
    fn log_in(&self, account: &Credentials, deadline: Instant) -> Result<(), DpsError> {
        let mut command = self.command();
        command
            .arg("login")
            .env("DPSCTL_USERNAME", &account.username)
            .env("DPSCTL_PASSWORD", &account.password);
        match self.run(command, "log in", deadline) {
            Err(DpsError::Refused(_, refusal)) => Err(DpsError::Login(refusal)),
            result => result.map(drop),
        }
    }
}

impl Transport for Dpsctl {
    fn send(&mut self, call: &Call, deadline: Instant) -> Result<Value, DpsError> {
        let attempt = || {
            let mut command = self.command();
            command.args(arguments(call));
            self.run(command, call.purpose(), deadline)
        };
        let output = match (attempt(), &self.credentials) {
            (Err(DpsError::Refused(_, refusal)), Some(account)) if refusal.may_need_login() => {
                self.log_in(account, deadline)?;
                attempt()
            }
            (output, _) => output,
        }?;
        let garbled = || Refusal::saying("dpsctl printed no JSON");
        let mut reply =
            reply::parse(&output).ok_or_else(|| DpsError::Refused(call.purpose(), garbled()))?;
        // A list is printed without a status.
        if let (Call::List { .. }, Some(members)) = (call, reply.as_object_mut()) {
            members.entry("status").or_insert(json!({"ok": true}));
        }
        Ok(reply)
    }
}
