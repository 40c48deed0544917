//! `gpupower domain`: cuts of a domain's limit.

use api::calls::{CutDomain, ListCuts, ResetDomain};
use clap::{Args, Subcommand};
use libpower::protocol::settings::{Cut, CutId, CutView};
use libpower::span::Span;
use libpower::units::{Amount, Timestamp};
use serde_json::json;

use crate::display::{local_time, printable, watts};
use crate::operation::perform;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of};
use crate::values::future_time;

#[derive(Subcommand)]
pub enum DomainCommand {
    /// Lower a domain's limit, now or later, for a while or until it is reset; the lowest cut holds
    Set(SetArgs),
    /// List the cuts, the one in force first
    List {
        /// Only this domain's
        name: Option<String>,
    },
    /// Drop a domain's cuts, scheduled ones too, or only one of them
    Reset {
        name: String,
        /// Only this cut, by the id that `domain list` shows
        #[arg(long, value_name = "ID")]
        cut: Option<u64>,
        /// Change nothing, and list the cuts that would be dropped
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub struct SetArgs {
    name: String,
    /// Watts (5kW), or a share of the topology's limit (75%)
    #[arg(long)]
    limit: Amount,
    /// When the cut starts: 2026-11-30T14:00, 14:00 or +30m [default: now]
    #[arg(long, value_name = "TIME", value_parser = future_time)]
    at: Option<Timestamp>,
    /// How long it lasts, such as 2h [default: until reset]
    #[arg(long = "for", value_name = "LENGTH")]
    length: Option<Span>,
    /// Change nothing, and show who would lose how much
    #[arg(long)]
    dry_run: bool,
}

pub fn run(source: &Source, command: DomainCommand) -> Result<Outcome, Failure> {
    match command {
        DomainCommand::Set(args) => set(source, args),
        DomainCommand::List { name } => list(source, name),
        DomainCommand::Reset { name, cut, dry_run } => {
            let call = ResetDomain {
                domain: name,
                cut: cut.map(CutId),
                dry_run,
            };
            perform(source, &call)
        }
    }
}

fn set(source: &Source, args: SetArgs) -> Result<Outcome, Failure> {
    let mut cut = Cut::new(&args.name, args.limit);
    if let Some(at) = args.at {
        cut.from_ms = at;
        cut.until_ms = args.length.map(|length| at + length.0);
    } else {
        cut.length_ms = args.length.map(|length| length.0.as_millis() as u64);
    }
    let dry_run = args.dry_run;
    perform(source, &CutDomain { cut, dry_run })
}

fn list(source: &Source, domain: Option<String>) -> Result<Outcome, Failure> {
    let cuts = source.call(&ListCuts { domain })?;
    let columns: [Column<CutView>; 6] = [
        ("ID", |view| view.id.to_string()),
        ("DOMAIN", |view| printable(&view.cut.domain)),
        ("LIMIT", limit),
        ("FROM", |view| local_time(view.cut.from_ms)),
        ("UNTIL", until),
        ("STATE", |view| state(view).to_owned()),
    ];
    let text = if cuts.is_empty() {
        "There are no cuts.".to_owned()
    } else {
        table_of(&cuts, columns)
    };
    Ok(Outcome::new(&json!({"cuts": cuts}), text))
}

/// One line of `gpupower status`.
pub fn cut_line(view: &CutView) -> String {
    let (domain, from) = (&view.cut.domain, local_time(view.cut.from_ms));
    let (limit, until, state) = (limit(view), until(view), state(view));
    let id = view.id;
    format!("{domain} to {limit} from {from} until {until}: cut {id}, {state}")
}

fn limit(view: &CutView) -> String {
    let watts = watts(Some(view.limit_w));
    match view.cut.limit {
        Amount::Watts(_) => watts,
        share => format!("{share} ({watts})"),
    }
}

fn until(view: &CutView) -> String {
    view.cut.until_ms.map_or("reset".to_owned(), local_time)
}

fn state(view: &CutView) -> &'static str {
    if view.is_lowest {
        "in force"
    } else if view.in_force {
        "begun, but a lower limit holds"
    } else {
        "scheduled"
    }
}
