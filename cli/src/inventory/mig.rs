//! `gpupower mig`. The server does the work, so it goes on if this command is killed.

use std::collections::BTreeMap;
use std::io::Write;

use api::calls::inventory::{PlanMig, SetMig, ShowMig};
use clap::{Args, Subcommand};
use libpower::hostlist::fold;
use libpower::protocol::mig::{ConfLines, MigChangeView, MigPlan, MigRequest, NodeVerdict};
use libpower::text::count;

use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table;
use crate::values::{Hosts, hosts};

const POLL_MS: u64 = 10_000;

#[derive(Subcommand)]
pub enum MigCommand {
    /// Give every GPU of some nodes the same number of partitions
    ///
    /// It shows the plan and asks first, and is refused while a job or a resource group has any of
    /// the GPUs. The nodes are drained in Slurm meanwhile. It ends with each node's result, and the
    /// lines that slurm.conf and gres.conf now need.
    Set(MigSetArgs),
    /// Show how the last change went, and its lines for slurm.conf and gres.conf
    Status,
}

#[derive(Args)]
pub struct MigSetArgs {
    /// Partitions on each GPU; 0 turns MIG off
    #[arg(short, long, value_name = "N")]
    count: u32,
    /// Only these nodes, such as n[1-4] [default: the whole cluster]
    #[arg(short, long, visible_alias = "node", value_name = "HOSTLIST", value_parser = hosts)]
    nodes: Option<Hosts>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Leave the changed nodes drained, so that no job starts before Slurm has the new lines
    #[arg(long)]
    keep_drained: bool,
}

pub fn run(source: &Source, command: MigCommand, json: bool) -> Result<Outcome, Failure> {
    let change = match command {
        MigCommand::Status => source.call(&ShowMig {
            id: None,
            wait_ms: 0,
        })?,
        MigCommand::Set(args) => {
            let mut request = MigRequest {
                count: args.count,
                nodes: args.nodes.map(|hosts| hosts.0),
                keep_drained: args.keep_drained,
            };
            let plan = source.call(&PlanMig {
                request: request.clone(),
            })?;
            if args.dry_run {
                let verdict = plan.refusal.as_deref().unwrap_or("it would be carried out");
                let text = describe_plan(&plan) + &format!("\nDry run, nothing changed: {verdict}");
                return Ok(Outcome::new(&plan, text).with_faults(plan.refusal.is_some()));
            }
            if let Some(refusal) = plan.refusal {
                return Err(Failure::Refused(refusal));
            }
            show_and_ask(&plan, args.yes, json)?;
            // A node that first reports while the admin reads was not in the plan.
            request.nodes = Some(plan.nodes.into_iter().map(|node| node.node).collect());
            carry_out(source, request)?
        }
    };
    Ok(Outcome::new(&change, describe_change(&change)).with_faults(!change.status.ok))
}

fn show_and_ask(plan: &MigPlan, is_confirmed: bool, json: bool) -> Result<(), Failure> {
    let text = describe_plan(plan);
    if json {
        eprintln!("{text}");
    } else {
        writeln!(std::io::stdout(), "{text}").ok();
    }
    if is_confirmed {
        return Ok(());
    }
    eprint!(
        "Existing partitions are destroyed, and the nodes are drained meanwhile. Go on? [y/N] "
    );
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).ok();
    if !answer.ends_with('\n') {
        eprintln!();
    }
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Refused(
            "not confirmed, so nothing was changed; answer y, or give --yes".to_owned(),
        )),
    }
}

fn carry_out(source: &Source, request: MigRequest) -> Result<MigChangeView, Failure> {
    let id = Some(source.call(&SetMig { request })?);
    loop {
        let call = ShowMig {
            id,
            wait_ms: POLL_MS,
        };
        let change = source.call_across_restart(&call).map_err(|error| {
            Failure::Refused(format!(
                "{error}\nThe change is stored, and gpupowerd finishes it; `gpupower mig status` \
                 shows how it went"
            ))
        })?;
        if change.completed {
            return Ok(change);
        }
    }
}

fn describe_plan(plan: &MigPlan) -> String {
    let mut alike: BTreeMap<(&str, &str), (Vec<&str>, usize)> = BTreeMap::new();
    let mut left_out: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for node in &plan.nodes {
        if let Some(why) = &node.obstacle {
            left_out.entry(why).or_default().push(&node.node);
        } else {
            let (names, gpus) = alike.entry((&node.from, &node.to)).or_default();
            names.push(&node.node);
            *gpus += node.gpus;
        }
    }
    let mut text = match plan.count {
        0 => "Plan: turn MIG off\n".to_owned(),
        each => format!("Plan: {} on each GPU\n", count(each as usize, "partition")),
    };
    if !alike.is_empty() {
        let rows = alike.into_iter().map(|((from, to), (names, gpus))| {
            [fold(names), gpus.to_string(), from.into(), to.into()]
        });
        text += &table(["NODES", "GPUS", "EACH IS", "BECOMES"], rows);
    }
    for (why, names) in left_out {
        text += &format!("Left out: {}: {why}\n", fold(names));
    }
    text
}

fn describe_change(change: &MigChangeView) -> String {
    let heading = match (change.completed, change.status.ok) {
        (false, _) => "In progress",
        (true, true) => "Finished",
        (true, false) => "Not complete",
    };
    let mut text = format!("{heading}: {}\n", change.status.diag_msg);
    for node in &change.nodes {
        let verdict = match node.result {
            NodeVerdict::Pending => "pending",
            NodeVerdict::Done => "done",
            NodeVerdict::NeedsReset => "RESET NEEDED",
            NodeVerdict::Failed => "FAILED",
            NodeVerdict::Skipped => "SKIPPED",
        };
        text += &format!("  {}: {verdict}: {}\n", node.node, node.message);
    }
    if let Some(trouble) = &change.slurm_trouble {
        text += &format!(
            "\nThe nodes may still be drained, and gpupowerd keeps trying to resume them: {trouble}\n"
        );
    }
    if !change.lines.slurm_conf.is_empty() {
        text += &describe_lines(&change.lines);
    }
    text.extend(change.next_steps.iter().map(|step| format!("{step}\n")));
    text
}

fn describe_lines(lines: &ConfLines) -> String {
    let slurm_conf = lines.slurm_conf.join("\n");
    let mut text = format!("\n# slurm.conf\n{slurm_conf}\n\n# gres.conf\n");
    text.extend(lines.gres_conf.iter().map(|line| format!("{line}\n")));
    text.push('\n');
    if !lines.replaces.is_empty() {
        text += &format!("These take the place of {}.\n", lines.replaces.join(", "));
    }
    text.extend(lines.notes.iter().map(|note| format!("Note: {note}.\n")));
    text
}
