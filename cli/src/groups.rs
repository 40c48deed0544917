//! `gpupower resource-group` and `gpupower gpu-policy`, with dpsctl's flags and JSON.

use api::calls::{ChangeGroup, GroupStatus, ListGroups, SetGpuPolicy, ShowOperation};
use clap::{ArgAction, Args, Subcommand, value_parser};
use libpower::hostlist::fold;
use libpower::profile::{ProfileId, ProfileSet, parse_dps_id};
use libpower::protocol::entity::Entity;
use libpower::protocol::groups::{
    GpuPolicy, GroupChange, GroupSpec, GroupUpdate, GroupView, Terms,
};
use libpower::protocol::operation::OperationId;
use libpower::units::{Amount, Priority};
use serde_json::json;

use crate::operation;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of};
use crate::values::hosts;

#[derive(Subcommand)]
pub enum GroupCommand {
    /// Make an empty, inactive group
    Create {
        #[command(flatten)]
        target: Target,
        /// A number of your own for the group, such as a job id
        #[arg(
            long,
            default_value_t = 0,
            allow_negative_numbers = true,
            value_name = "ID"
        )]
        external_id: i64,
        #[command(flatten)]
        settings: GroupFlags,
        /// With false, the group needs its target and is never throttled for another
        #[arg(long, num_args = 0..=1, default_value_t = true, default_missing_value = "true", action = ArgAction::Set, value_name = "BOOL")]
        dpm_enable: bool,
    },
    /// Add nodes or GPUs; in an active group they get their limits at once
    Add {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        entities: EntityArgs,
        #[command(flatten)]
        terms: TermsArgs,
    },
    /// Take nodes or GPUs out of a group
    Remove {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        entities: EntityArgs,
    },
    /// Give a group's GPUs their limits and profiles
    Activate {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        terms: TermsArgs,
    },
    /// Change a group's bundle, priority or profiles
    Update {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        settings: GroupFlags,
        /// Go back to the cluster's default bundle
        #[arg(long, conflicts_with = "policy_bundle")]
        remove_policy_bundle: bool,
        /// Drop the group's profiles
        #[arg(long, conflicts_with = "workload_profile_ids")]
        remove_all_workload_profiles: bool,
        #[command(flatten)]
        terms: TermsArgs,
    },
    /// Release a group's GPUs and delete it
    Delete {
        #[command(flatten)]
        target: Target,
    },
    /// List admins' groups and running jobs' groups
    List {
        /// Only active groups
        #[arg(long)]
        active: bool,
    },
    /// Show how a group's latest operation went
    Status(StatusArgs),
}

#[derive(Args)]
pub struct StatusArgs {
    /// The group's name
    #[arg(long, value_name = "NAME", required_unless_present = "operation_id")]
    resource_group: Option<String>,
    /// Its latest operation of this type
    #[arg(long, value_parser = ["create", "add", "remove", "activate", "update", "delete"], value_name = "TYPE")]
    operation_type: Option<String>,
    /// One operation, by the id that it printed
    #[arg(long, conflicts_with = "resource_group", value_name = "ID")]
    operation_id: Option<String>,
}

#[derive(Args)]
pub struct Target {
    /// The group's name
    #[arg(long, value_name = "NAME")]
    resource_group: String,
    /// Change nothing, and show who would lose how much
    #[arg(long)]
    dry_run: bool,
    /// Return once the change is read back, which is the default
    #[arg(long)]
    sync: bool,
    /// Return at once; `status` shows how the change goes
    #[arg(long = "async", conflicts_with = "sync")]
    detach: bool,
}

#[derive(Args)]
pub struct EntityArgs {
    /// Nodes, hostlists, or a node's GPUs by NVML index: node001,n[2-4],n5:0-3
    #[arg(long, required = true, value_name = "LIST")]
    entities: Vec<String>,
}

impl EntityArgs {
    fn parse(&self) -> Result<Vec<Entity>, Failure> {
        Entity::parse_list(&self.entities.join(",")).map_err(Failure::bad_input)
    }
}

#[derive(Args)]
pub struct GroupFlags {
    /// MaxP, MaxQ, MaxLPS, or one of the site's bundles
    #[arg(long, alias = "policy", value_name = "BUNDLE")]
    policy_bundle: Option<String>,
    /// 0, the default, is the most important
    #[arg(long, value_parser = value_parser!(u32).range(..=i64::from(i32::MAX)), value_name = "N")]
    priority: Option<u32>,
    /// Profiles in DPS's numbering, which is NVML's plus 3: MAX_P is 3, MAX_Q is 4
    #[arg(long, value_delimiter = ',', value_parser = parse_dps_id, value_name = "IDS")]
    workload_profile_ids: Option<Vec<ProfileId>>,
    /// Whether gpu-policy may move watts between the group's nodes [default: true]
    #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    shared_gpu_enable: Option<bool>,
    /// Let its limits follow its draw, if its bundle is steered as MaxLPS is [default: true]
    #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    prs_enabled: Option<bool>,
}

#[derive(Args)]
pub struct TermsArgs {
    /// Get the full target, or fail and change nothing
    #[arg(long, num_args = 0..=1, default_value_t = false, default_missing_value = "true", action = ArgAction::Set, value_name = "BOOL")]
    strict_policy: bool,
    /// With false, lower no other group
    #[arg(long, num_args = 0..=1, default_value_t = true, default_missing_value = "true", action = ArgAction::Set, value_name = "BOOL")]
    allow_reprovision: bool,
}

pub fn run(source: &Source, command: GroupCommand) -> Result<Outcome, Failure> {
    let (target, change, terms) = match command {
        GroupCommand::List { active } => return list(source, active),
        GroupCommand::Status(args) => return status(source, args),
        GroupCommand::Create {
            target,
            external_id,
            settings,
            dpm_enable,
        } => {
            let spec = GroupSpec {
                external_id,
                bundle: settings.policy_bundle,
                priority: Priority(settings.priority.unwrap_or_default()),
                profiles: settings.workload_profile_ids.unwrap_or_default().into(),
                shared_gpu: settings.shared_gpu_enable.unwrap_or(true),
                prs_enabled: settings.prs_enabled.unwrap_or(true),
                dpm_enable,
            };
            (target, GroupChange::Create(spec), None)
        }
        GroupCommand::Add {
            target,
            entities,
            terms,
        } => (target, GroupChange::Add(entities.parse()?), Some(terms)),
        GroupCommand::Remove { target, entities } => {
            (target, GroupChange::Remove(entities.parse()?), None)
        }
        GroupCommand::Activate { target, terms } => (target, GroupChange::Activate, Some(terms)),
        GroupCommand::Update {
            target,
            settings,
            remove_policy_bundle,
            remove_all_workload_profiles,
            terms,
        } => {
            let mut profiles = settings.workload_profile_ids.map(ProfileSet::from);
            if remove_all_workload_profiles {
                profiles = Some(ProfileSet::default());
            }
            let update = GroupUpdate {
                bundle: settings.policy_bundle,
                use_default_bundle: remove_policy_bundle,
                priority: settings.priority.map(Priority),
                profiles,
                shared_gpu: settings.shared_gpu_enable,
                prs_enabled: settings.prs_enabled,
            };
            (target, GroupChange::Update(update), Some(terms))
        }
        GroupCommand::Delete { target } => (target, GroupChange::Delete, None),
    };
    let (strict, allow_reprovision) = terms.map_or((false, true), |terms| {
        (terms.strict_policy, terms.allow_reprovision)
    });
    let call = ChangeGroup {
        group: target.resource_group,
        change,
        terms: Terms {
            strict,
            allow_reprovision,
            dry_run: target.dry_run,
        },
    };
    if target.detach {
        Ok(operation::outcome(&source.call(&call)?))
    } else {
        operation::perform(source, &call)
    }
}

fn list(source: &Source, only_active: bool) -> Result<Outcome, Failure> {
    let groups = source.call(&ListGroups { only_active })?;
    let columns: [Column<GroupView>; 8] = [
        ("GROUP", |it| it.group_name.clone()),
        ("EXTERNAL ID", |it| it.external_id.to_string()),
        ("STATUS", |it| it.activation_status.clone()),
        ("BUNDLE", |it| it.policy_bundle.clone()),
        ("PRIORITY", |it| it.priority.to_string()),
        ("GPUS", |it| it.gpus.values().flatten().count().to_string()),
        ("LIMIT", |it| it.limit_w.to_string()),
        ("NODES", |it| fold(&it.resource_names)),
    ];
    let text = table_of(&groups, columns);
    Ok(Outcome::new(&json!({"resource_groups": groups}), text))
}

fn status(source: &Source, args: StatusArgs) -> Result<Outcome, Failure> {
    let operation = match args.operation_id.map(OperationId) {
        Some(id) => source.call(&ShowOperation { id, wait_ms: 0 })?,
        None => source.call(&GroupStatus {
            group: args.resource_group.unwrap_or_default(),
            operation_type: args.operation_type,
        })?,
    };
    // dpsctl knows two kinds of operation, and nests the result under the kind.
    let kind = match operation.operation_type.as_str() {
        "activate" => "Activate",
        _ => "Update",
    };
    let json = json!({
        "Status": {kind: {"status": operation.status, "node_statuses": operation.node_statuses}},
        "completed": operation.completed,
        "operation_id": operation.operation_id,
        "operation_type": operation.operation_type,
    });
    Ok(Outcome::new(&json, operation::describe(&operation)).with_faults(!operation.status.ok))
}

#[derive(Args)]
pub struct GpuPolicyArgs {
    /// A limit for each of the node's GPUs, in NVML's order: node001=500,550,600,700. Repeat it for more nodes
    #[arg(long = "node", required = true, value_parser = node_policies, value_name = "NODE=WATTS,...")]
    nodes: Vec<NodePolicies>,
    /// Change nothing, and show what each GPU would get
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone)]
struct NodePolicies(Vec<GpuPolicy>);

fn node_policies(text: &str) -> Result<NodePolicies, String> {
    let (nodes, limits) = text
        .split_once('=')
        .ok_or("write the node, '=' and a limit for each GPU, such as node001=500,550")?;
    let limits: Result<Vec<Amount>, _> = limits.split(',').map(str::parse).collect();
    let limits = limits.map_err(|error| error.to_string())?;
    let policies = hosts(nodes)?.0.into_iter().map(|node| GpuPolicy {
        node,
        limits: limits.clone(),
    });
    Ok(NodePolicies(policies.collect()))
}

pub fn gpu_policy(source: &Source, args: GpuPolicyArgs) -> Result<Outcome, Failure> {
    let call = SetGpuPolicy {
        policies: args.nodes.into_iter().flat_map(|it| it.0).collect(),
        dry_run: args.dry_run,
    };
    operation::perform(source, &call)
}
