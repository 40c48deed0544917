//! `gpupower set` and `gpupower unset`.

use api::calls::{SetJob, SetNodes};
use clap::{ArgGroup, Args};
use libpower::job::JobName;
use libpower::ledger::SettingsChange;
use libpower::pool::Edit;
use libpower::profile::ProfileSet;
use libpower::units::Amount;

use crate::operation::perform;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::values::{Hosts, edit, hosts};

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    /// A running job, for its owner or an admin
    #[arg(long, short, value_name = "ID")]
    job: Option<JobName>,
    /// Nodes, for an admin: the profiles of jobs that ask for none, and a ceiling for all
    #[arg(long, short, value_name = "HOSTLIST", value_parser = hosts)]
    nodes: Option<Hosts>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("settings").args(["profile", "cap"]).required(true).multiple(true)))]
pub struct SetArgs {
    #[command(flatten)]
    subject: Subject,
    /// Profiles as for --gpu-power-profile, or `none`
    #[arg(long, value_name = "LIST", value_parser = edit::<ProfileSet>)]
    profile: Option<Edit<ProfileSet>>,
    /// A limit as for --gpu-power-cap, or `none`
    #[arg(long, value_name = "LIMIT", value_parser = edit::<Amount>)]
    cap: Option<Edit<Amount>>,
}

pub fn set(source: &Source, args: SetArgs) -> Result<Outcome, Failure> {
    apply(
        source,
        args.subject,
        Some(SettingsChange {
            profiles: args.profile.unwrap_or_default(),
            cap: args.cap.unwrap_or_default(),
        }),
    )
}

pub fn unset(source: &Source, subject: Subject) -> Result<Outcome, Failure> {
    apply(source, subject, None)
}

fn apply(
    source: &Source,
    subject: Subject,
    change: Option<SettingsChange>,
) -> Result<Outcome, Failure> {
    match subject.job {
        Some(job) => perform(source, &SetJob { job, change }),
        None => perform(
            source,
            &SetNodes {
                nodes: subject.nodes.map(|hosts| hosts.0).unwrap_or_default(),
                change,
            },
        ),
    }
}
