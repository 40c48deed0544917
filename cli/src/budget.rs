//! `gpupower budget`: one limit over the whole cluster, with no file to write.

use api::calls::{SetBudget, ShowBudget, ShowTopology, UnsetBudget};
use clap::Subcommand;
use libpower::protocol::settings::{BUDGET_DOMAIN, BudgetView};
use libpower::text::count;
use libpower::units::{PowerError, Watts, parse_power};
use serde_json::json;

use crate::operation::{describe, perform, wait_for};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(Subcommand)]
pub enum BudgetCommand {
    /// Hold all GPU nodes, present and future, under one limit: the domain `cluster`
    Set {
        /// The most that these nodes may draw together, such as 40kW
        #[arg(value_parser = limit)]
        limit: Watts,
        /// The most that one node draws apart from its GPUs, such as 1.5kW [default: what a meter on `cluster` implies]
        #[arg(long, value_name = "WATTS", value_parser = load)]
        base_load: Option<Watts>,
        /// Change nothing, and show the GPUs' share and who would lose how much
        #[arg(long)]
        dry_run: bool,
    },
    /// Show the budget, the GPUs' share of it, and whether all floors fit
    Show,
    /// End the budget and its cuts
    Unset,
}

fn limit(text: &str) -> Result<Watts, PowerError> {
    Ok(Watts(parse_power(text)? as u32))
}

fn load(text: &str) -> Result<Watts, PowerError> {
    Ok(Watts(parse_power(text)?.ceil() as u32))
}

pub fn run(source: &Source, command: BudgetCommand) -> Result<Outcome, Failure> {
    match command {
        BudgetCommand::Set {
            limit,
            base_load,
            dry_run,
        } => {
            let call = SetBudget {
                limit_w: limit,
                base_load_w: base_load,
                dry_run,
            };
            let operation = wait_for(source, source.call(&call)?)?;
            let meaning = operation.budget.as_ref().map(summary).unwrap_or_default();
            let text = format!("{meaning}\n{}", describe(&operation));
            Ok(Outcome::new(&operation, text).with_faults(!operation.status.ok))
        }
        BudgetCommand::Show => show(source),
        BudgetCommand::Unset => perform(source, &UnsetBudget {}),
    }
}

fn show(source: &Source) -> Result<Outcome, Failure> {
    let budget = source.call(&ShowBudget {})?;
    let text = match &budget {
        Some(budget) => summary(budget),
        None if source.call(&ShowTopology {})?.domains.is_empty() => {
            "There is no budget. `gpupower budget set 40kW --base-load 1.5kW` sets one.".to_owned()
        }
        None => {
            "A topology file gives the budget, and `gpupower topology show` draws it.".to_owned()
        }
    };
    Ok(Outcome::new(&json!({"budget": budget}), text))
}

fn summary(budget: &BudgetView) -> String {
    let BudgetView {
        limit_w,
        base_load_w,
        gpu_share_w,
        floors_w,
        ..
    } = *budget;
    let nodes = count(budget.node_count, "node");
    let mut text = format!("The budget is {limit_w} for {nodes}");
    if !budget.nodes.is_empty() {
        text += &format!(": {}", budget.nodes);
    }
    text += &format!(".\nA base load of {base_load_w} each leaves {gpu_share_w} for the GPUs.\n");
    let mut left = gpu_share_w;
    if !budget.unreported.is_empty() {
        text += &format!(
            "No report has come from {} yet, so {} of that are set aside. Start `gpupower-hook \
             agent` there.\n",
            budget.unreported, budget.unreported_w
        );
        left = left.above(budget.unreported_w);
    }
    if budget.gpus > 0 {
        let (gpus, most) = (count(budget.gpus, "GPU"), budget.site_limits_w);
        let percent = (100.0 * left.as_f64() / most.as_f64()).min(100.0).floor();
        text += &format!("That is {percent}% of the {most} that {gpus} can use.\n");
    }
    text += &match budget.floors_fit {
        Some(true) => format!("All floors fit: they need {floors_w}.\n"),
        Some(false) => format!(
            "The floors do not all fit: they need {floors_w}, so some jobs are starved when every \
             GPU is in use.\n"
        ),
        None => "Whether all floors fit depends on the nodes that have not reported.\n".to_owned(),
    };
    if !budget.not_enforced.is_empty() {
        text += &format!(
            "The GPUs of {} cannot be lowered now, and count at their present limits. `gpupower \
             status` says why.\n",
            budget.not_enforced
        );
    }
    if let Some(cut) = budget.cut_to_w {
        text += &format!(
            "A cut holds {BUDGET_DOMAIN} at {cut} for now. `gpupower domain list` shows it.\n"
        );
    }
    text
}
