//! dpsctl, DPS's command-line client.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;

use host::config::DpsConfig;
use host::system::{effective_uid, group_and_home};
use libpower::dps::DpsSettings;
use libpower::units::JobId;
use serde_json::{Value, json};
use slurm::commands::output_within;

use super::{DpsCall, GroupStep, Transport, time_left};
use crate::reply::{self, DpsRefusal};
use crate::{Credentials, DpsError};

/// Hooks have no PATH.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Dpsctl {
    pub config: DpsConfig,
    pub credentials: Option<Credentials>,
    /// SlurmUser, in whose home dpsctl keeps its login.
    pub uid: u32,
}

/// The booleans that the gateway is sent as true are true by default here.
fn arguments(call: &DpsCall) -> Vec<String> {
    let (group, step) = match *call {
        DpsCall::List { only_active: false } => return words(&["list"]),
        DpsCall::List { only_active: true } => return words(&["list", "--active"]),
        DpsCall::OnGroup(group, step) => (group, step),
    };
    let (verb, mut flags) = match step {
        GroupStep::Create(job, settings) => ("create", create_flags(job, settings)),
        GroupStep::Add { nodes, .. } => ("add", words(&["--entities", &nodes.join(",")])),
        GroupStep::Remove { nodes } => ("remove", words(&["--entities", &nodes.join(",")])),
        GroupStep::Activate { .. } => ("activate", words(&["--sync"])),
        GroupStep::Delete => ("delete", Vec::new()),
    };
    if let GroupStep::Add { strict: true, .. } | GroupStep::Activate { strict: true } = step {
        flags.push("--strict-policy".to_owned());
    }
    [words(&[verb, "--resource-group", group]), flags].concat()
}

fn create_flags(job: JobId, settings: &DpsSettings) -> Vec<String> {
    let (job, priority) = (job.to_string(), settings.priority.to_string());
    let profiles = settings.profile_list();
    let mut flags = vec!["--external-id", &job];
    flags.extend(["--policy-bundle", &settings.bundle, "--priority", &priority]);
    if !profiles.is_empty() {
        flags.extend(["--workload-profile-ids", &profiles]);
    }
    words(&flags)
}

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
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
        if [0, self.uid].contains(&caller)
            && let Some((group, home)) = group_and_home(self.uid)
        {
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
        let output = output_within(command, time_left(deadline, purpose)?)
            .map_err(|source| DpsError::Spawn { program, source })?
            .ok_or(DpsError::Timeout(purpose))?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        if output.status.success() {
            return Ok(stdout.into_owned());
        }
        let refusal = match format!("{}\n{}", stdout.trim(), stderr.trim()).trim() {
            "" => DpsRefusal::saying(&format!("dpsctl ended with {}", output.status)),
            said => DpsRefusal::of_output(said),
        };
        let secrets = self.credentials.iter().map(|account| &*account.password);
        Err(DpsError::Refused(purpose, refusal.without(secrets)))
    }

    fn attempt(&self, call: &DpsCall, deadline: Instant) -> Result<String, DpsError> {
        let mut command = self.command();
        command.arg("resource-group").args(arguments(call));
        self.run(command, call.purpose(), deadline)
    }

    /// Other users can read a process's arguments, but not its environment.
    fn log_in(&self, account: &Credentials, deadline: Instant) -> Result<(), DpsError> {
        let mut command = self.command();
        command.arg("login");
        command.env("DPSCTL_USERNAME", &account.username);
        command.env("DPSCTL_PASSWORD", &account.password);
        match self.run(command, "log in", deadline) {
            Err(DpsError::Refused(_, refusal)) if !refusal.is_outage() => {
                Err(DpsError::Login(refusal))
            }
            result => result.map(drop),
        }
    }
}

impl Transport for Dpsctl {
    fn send(&mut self, call: &DpsCall, deadline: Instant) -> Result<Value, DpsError> {
        let output = match (self.attempt(call, deadline), &self.credentials) {
            (Err(DpsError::Refused(_, refusal)), Some(account)) if refusal.may_need_login() => {
                self.log_in(account, deadline)?;
                self.attempt(call, deadline)
            }
            (output, _) => output,
        }?;
        let Some(mut reply) = reply::parse(&output) else {
            let refusal = DpsRefusal::saying("dpsctl printed no JSON");
            return Err(DpsError::Refused(call.purpose(), refusal));
        };
        // A list is printed without a status.
        if let (DpsCall::List { .. }, Some(members)) = (call, reply.as_object_mut()) {
            members.entry("status").or_insert(json!({"ok": true}));
        }
        Ok(reply)
    }
}
