//! `gpupower set` and `gpupower unset`.

use api::calls::{SetJob, SetNodes};
use clap::{ArgGroup, Args};
use libpower::job::JobName;
use libpower::pool::Edit;
use libpower::profile::ProfileSet;
use libpower::protocol::entity::Entity;
use libpower::protocol::settings::SettingsChange;
use libpower::units::Amount;

use crate::operation::perform;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::values::{Hosts, edit, hosts};

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct JobOrNodes {
    /// A running job, for its owner or an admin
    #[arg(long, short, value_name = "ID")]
    job: Option<JobName>,
    /// Nodes or single GPUs (n2:0-1), for an admin: the profiles of jobs that ask for none, and a ceiling for all
    #[arg(long, short, value_name = "HOSTLIST", value_parser = nodes_or_gpus)]
    nodes: Option<Hosts>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("settings").args(["profile", "cap"]).required(true).multiple(true)))]
pub struct SetArgs {
    #[command(flatten)]
    subject: JobOrNodes,
    /// Profiles as for --gpu-power-profile, or `none`
    #[arg(long, value_name = "LIST", value_parser = edit::<ProfileSet>)]
    profile: Option<Edit<ProfileSet>>,
    /// A limit as for --gpu-power-cap, or `none`
    #[arg(long, value_name = "LIMIT", value_parser = edit::<Amount>)]
    cap: Option<Edit<Amount>>,
}

fn nodes_or_gpus(text: &str) -> Result<Hosts, String> {
    if !text.contains(':') {
        return hosts(text);
    }
    let entities = Entity::parse_list(text).map_err(|error| error.to_string())?;
    Ok(Hosts(entities.iter().map(Entity::to_string).collect()))
}

pub fn set(source: &Source, args: SetArgs) -> Result<Outcome, Failure> {
    let change = SettingsChange {
        profiles: args.profile.unwrap_or_default(),
        cap: args.cap.unwrap_or_default(),
    };
    apply(source, args.subject, Some(change))
}

/// Without a change, it drops what was set before.
pub fn apply(
    source: &Source,
    subject: JobOrNodes,
    change: Option<SettingsChange>,
) -> Result<Outcome, Failure> {
    if let Some(job) = subject.job {
        return perform(source, &SetJob { job, change });
    }
    let nodes = subject.nodes.map(|hosts| hosts.0).unwrap_or_default();
    perform(source, &SetNodes { nodes, change })
}
