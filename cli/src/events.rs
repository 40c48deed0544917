//! `gpupower events`.

use api::calls::ListEvents;
use clap::Args;
use libpower::protocol::operation::Event;
use libpower::units::Timestamp;
use serde_json::json;

use crate::display::local_time;
use crate::outcome::{Failure, Outcome};
use crate::source::{PAGE, Source};
use crate::table::{Column, table_of};
use crate::values::past_time;

#[derive(Args)]
pub struct EventsArgs {
    /// Only events at or after this time: 2026-11-30, 2026-11-30T14:00, 14:00, or 2h ago as 2h
    #[arg(long, value_name = "TIME", value_parser = past_time, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// The most events to list, counting from the newest
    #[arg(long, default_value_t = 100, value_name = "N")]
    limit: u32,
}

pub fn run(source: &Source, args: EventsArgs) -> Result<Outcome, Failure> {
    let mut events = newest_first(source, args.since, args.limit.saturating_add(1))?;
    let has_more = events.len() > args.limit as usize;
    events.truncate(args.limit as usize);
    events.reverse();
    let columns: [Column<Event>; 3] = [
        ("WHEN", |event| local_time(event.at_ms)),
        ("WHO", |event| event.who.clone()),
        ("WHAT", |event| event.what.clone()),
    ];
    let mut text = table_of(&events, columns);
    if has_more {
        text += "There are older events too: raise --limit.\n";
    }
    let answer = json!({"events": events, "has_more": has_more});
    Ok(Outcome::new(&answer, text))
}

fn newest_first(
    source: &Source,
    since_ms: Option<Timestamp>,
    limit: u32,
) -> Result<Vec<Event>, Failure> {
    let mut events: Vec<Event> = Vec::new();
    loop {
        let page = source.call(&ListEvents {
            since_ms,
            before_id: events.last().map(|oldest| oldest.id),
            limit: PAGE.min(limit - events.len() as u32),
        })?;
        let is_last = page.len() < PAGE as usize;
        events.extend(page.into_iter().rev());
        if is_last {
            return Ok(events);
        }
    }
}
