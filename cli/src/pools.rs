//! `gpupower pool`.

use std::collections::BTreeSet;

use api::calls::{ChangePools, ListPools};
use clap::{Args, Subcommand};
use libpower::pool::{BindingChange, Edit, PoolChange, PoolUpdate};
use libpower::profile::ProfileSet;
use libpower::protocol::settings::PoolView;
use libpower::units::{Amount, Priority, Watts, parse_power};
use serde_json::json;

use crate::display::{list, or_dash, printable};
use crate::operation::perform;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table, table_of};
use crate::values::{edit, edit_with, hosts};

#[derive(Subcommand)]
pub enum PoolCommand {
    /// Make a pool. It is open to all until it is bound
    Create {
        name: String,
        #[command(flatten)]
        settings: Box<PoolFlags>,
    },
    /// Change a pool. A new budget applies at once, and the rest to new jobs. `none` drops a setting
    Update {
        name: String,
        #[command(flatten)]
        settings: Box<PoolFlags>,
    },
    /// Delete a pool that has no running job and is nobody's default
    Delete { name: String },
    /// List the pools
    List,
    /// Show one pool
    Show { name: String },
    /// Bind pools to Slurm accounts, and so to their sub-accounts
    #[command(subcommand)]
    Bindings(BindingsCommand),
    /// Show or set the pools of an account's jobs that name none
    Default {
        account: String,
        /// For jobs with GPUs; `none` drops it
        #[arg(long, value_name = "POOL", value_parser = edit::<String>)]
        compute: Option<Edit<String>>,
        /// For jobs without GPUs, which only count in reports; `none` drops it
        #[arg(long, value_name = "POOL", value_parser = edit::<String>)]
        aux: Option<Edit<String>>,
    },
}

#[derive(Subcommand)]
pub enum BindingsCommand {
    /// Bind more accounts
    Add(Binding),
    /// Unbind accounts. Their running jobs go on
    Remove(Binding),
    /// Make these the pool's only accounts, in one step
    Replace(Binding),
    /// List the accounts of one pool, or of all
    List { pool: Option<String> },
}

#[derive(Args)]
pub struct Binding {
    pool: String,
    #[arg(
        value_name = "ACCOUNT",
        value_delimiter = ',',
        required_unless_present = "yes"
    )]
    accounts: Vec<String>,
    /// Go ahead even if the pool loses its last binding, which opens it to everyone
    #[arg(long, short)]
    yes: bool,
}

#[derive(Args)]
pub struct PoolFlags {
    /// The most that its jobs' GPU limits may add up to, such as 20kW
    #[arg(long, value_name = "WATTS", value_parser = budget)]
    budget: Option<Edit<Watts>>,
    /// The only nodes that its jobs may run on
    #[arg(long, short, value_name = "HOSTLIST", value_parser = node_set)]
    nodes: Option<Edit<BTreeSet<String>>>,
    /// The profiles of jobs that ask for none
    #[arg(long, alias = "default-profiles", value_name = "LIST", value_parser = edit::<ProfileSet>)]
    default_profile: Option<Edit<ProfileSet>>,
    /// The bundle of jobs whose profiles choose none
    #[arg(long, alias = "policy-bundle", value_name = "BUNDLE", value_parser = edit::<String>)]
    default_bundle: Option<Edit<String>>,
    /// The profiles that jobs may ask for: a list, `all` (the default) or `none`
    #[arg(long, value_name = "LIST", value_parser = allowed_profiles)]
    allow_profiles: Option<Edit<ProfileSet>>,
    /// The lowest target of a GPU: watts, or a share of its default limit
    #[arg(long, value_name = "LIMIT", value_parser = edit::<Amount>)]
    min_cap: Option<Edit<Amount>>,
    /// The highest target of a GPU, whether or not its job asks for a cap
    #[arg(long, value_name = "LIMIT", value_parser = edit::<Amount>)]
    max_cap: Option<Edit<Amount>>,
    /// Its jobs' priority, in place of the config's. 0 is the most important
    #[arg(long, value_name = "N", value_parser = |text: &str| edit_with(text, |text| text.parse().map(Priority)))]
    priority: Option<Edit<Priority>>,
}

fn budget(text: &str) -> Result<Edit<Watts>, String> {
    edit_with(text, |text| match parse_power(text) {
        Ok(..1.0) => Err("a budget must be at least 1 W; `none` means no budget".to_owned()),
        watts => watts
            .map(|watts| Watts(watts as u32))
            .map_err(|error| error.to_string()),
    })
}

fn allowed_profiles(text: &str) -> Result<Edit<ProfileSet>, String> {
    match text.to_ascii_lowercase().as_str() {
        "all" => Ok(Edit::Clear),
        "none" => Ok(Edit::Set(ProfileSet::default())),
        _ => edit(text),
    }
}

fn node_set(text: &str) -> Result<Edit<BTreeSet<String>>, String> {
    edit_with(text, |text| {
        hosts(text).map(|hosts| BTreeSet::from_iter(hosts.0))
    })
}

impl From<Box<PoolFlags>> for PoolUpdate {
    fn from(settings: Box<PoolFlags>) -> PoolUpdate {
        PoolUpdate {
            budget: settings.budget.unwrap_or_default(),
            nodes: settings.nodes.unwrap_or_default(),
            priority: settings.priority.unwrap_or_default(),
            default_bundle: settings.default_bundle.unwrap_or_default(),
            default_profiles: settings.default_profile.unwrap_or_default(),
            allowed_profiles: settings.allow_profiles.unwrap_or_default(),
            min_cap: settings.min_cap.unwrap_or_default(),
            max_cap: settings.max_cap.unwrap_or_default(),
        }
    }
}

impl Binding {
    fn change(self, change: BindingChange) -> PoolChange {
        PoolChange::Bind {
            pool: self.pool,
            change,
            accounts: self.accounts,
            confirmed: self.yes,
        }
    }
}

pub fn run(source: &Source, command: PoolCommand) -> Result<Outcome, Failure> {
    let change = match command {
        PoolCommand::List => return Ok(overview(&source.call(&ListPools { only: None })?)),
        PoolCommand::Show { name } => {
            let pools = source.call(&ListPools { only: Some(name) })?;
            let unknown = Failure::Refused("no such pool".into());
            return pools.first().map(details).ok_or(unknown);
        }
        PoolCommand::Bindings(command) => match command {
            BindingsCommand::List { pool } => {
                return Ok(bindings(&source.call(&ListPools { only: pool })?));
            }
            BindingsCommand::Add(binding) => binding.change(BindingChange::Add),
            BindingsCommand::Remove(binding) => binding.change(BindingChange::Remove),
            BindingsCommand::Replace(binding) => binding.change(BindingChange::Replace),
        },
        PoolCommand::Default {
            account,
            compute: None,
            aux: None,
        } => {
            let pools = source.call(&ListPools { only: None })?;
            return Ok(defaults(&account.to_lowercase(), &pools));
        }
        PoolCommand::Create { name, settings } => PoolChange::Create {
            pool: name,
            settings: settings.into(),
        },
        PoolCommand::Update { name, settings } => PoolChange::Update {
            pool: name,
            settings: settings.into(),
        },
        PoolCommand::Delete { name } => PoolChange::Delete { pool: name },
        PoolCommand::Default {
            account,
            compute,
            aux,
        } => PoolChange::SetDefaults {
            account,
            compute: compute.unwrap_or_default(),
            aux: aux.unwrap_or_default(),
        },
    };
    perform(source, &ChangePools { change })
}

fn accounts(pool: &PoolView) -> String {
    if pool.accounts.is_empty() {
        "open to all".to_owned()
    } else {
        printable(&list(&pool.accounts))
    }
}

fn overview(pools: &[PoolView]) -> Outcome {
    let columns: [Column<PoolView>; 8] = [
        ("POOL", |pool| pool.name.clone()),
        ("BUDGET", |pool| or_dash(pool.budget_w)),
        ("IN USE", |pool| pool.limit_w.to_string()),
        ("JOBS", |pool| pool.running_jobs.to_string()),
        ("PRIORITY", |pool| or_dash(pool.priority)),
        ("NODES", |pool| pool.nodes.clone().unwrap_or("all".into())),
        ("DEFAULT", |pool| list(&pool.default_profiles)),
        ("ACCOUNTS", accounts),
    ];
    Outcome::new(&json!({"pools": pools}), table_of(pools, columns))
}

fn details(pool: &PoolView) -> Outcome {
    let mut name = pool.name.clone();
    if pool.is_cluster_default {
        name += " (the cluster's default)";
    }
    let jobs = libpower::text::count(pool.running_jobs, "job");
    let allowed = pool.allowed_profiles.as_deref().map(list);
    let lines = [
        ("Pool:", name),
        ("Budget:", or_dash(pool.budget_w)),
        ("In use:", format!("{} by {jobs}", pool.limit_w)),
        ("Nodes:", pool.nodes.clone().unwrap_or("all".into())),
        ("Priority:", or_dash(pool.priority)),
        ("Default bundle:", or_dash(pool.default_bundle.as_ref())),
        ("Default profiles:", list(&pool.default_profiles)),
        ("Allowed profiles:", allowed.unwrap_or("all".into())),
        ("Lowest cap:", or_dash(pool.min_cap)),
        ("Highest cap:", or_dash(pool.max_cap)),
        ("Accounts:", accounts(pool)),
        (
            "Compute default of:",
            printable(&list(&pool.compute_default_of)),
        ),
        ("Aux default of:", printable(&list(&pool.aux_default_of))),
    ];
    let lines = lines.map(|(name, value)| format!("{name:<20}{value}\n"));
    Outcome::new(pool, lines.concat())
}

fn bindings(pools: &[PoolView]) -> Outcome {
    let mut pairs = Vec::new();
    for PoolView { name, accounts, .. } in pools {
        pairs.extend(
            accounts
                .iter()
                .map(|account| json!({"pool": name, "account": account})),
        );
    }
    let rows = pools.iter().map(|pool| [pool.name.clone(), accounts(pool)]);
    let text = table(["POOL", "ACCOUNTS"], rows);
    Outcome::new(&json!({"bindings": pairs}), text)
}

fn defaults(account: &String, pools: &[PoolView]) -> Outcome {
    let compute = pools
        .iter()
        .find(|pool| pool.compute_default_of.contains(account));
    let aux = pools.iter().find(|it| it.aux_default_of.contains(account));
    let [compute, aux] = [compute, aux].map(|pool| Some(pool?.name.as_str()));
    let answer = json!({"account": account, "compute": compute, "aux": aux});
    let inherited = "its parent account's, else the cluster's";
    let (compute, aux) = (compute.unwrap_or(inherited), aux.unwrap_or(inherited));
    Outcome::new(&answer, format!("Compute: {compute}\nAux:     {aux}"))
}
