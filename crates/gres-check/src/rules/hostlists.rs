//! Reads a hostlist as Slurm does, and repairs one that is malformed.

use libpower::hostlist::{self, Hostlist, HostlistError};
use slurm::conf::syntax::Pair;
use slurm::version::SlurmVersion;

use super::lint::Lint;

/// Far above any real cluster, and low enough to answer at once.
pub const MAX_NODES: u64 = 250_000;

/// The names that a list means, and its fault if it has one. A list with an obvious slip is read
/// as it was meant, so that the slip is reported once and not through all its effects.
pub fn read<'a>(
    list: Pair<'a>,
    version: SlurmVersion,
    room: &mut u64,
) -> (Vec<String>, Option<Lint<'a>>) {
    let written = list.value;
    let parsed = version.parse_hostlist(written);
    let slip = match &parsed {
        Ok(names) => match oddity(written) {
            Some(slip) => slip,
            None => match expand_within(names, room) {
                Some(names) => return (names, None),
                None => return (Vec::new(), Some(too_large(list))),
            },
        },
        Err(HostlistError::TooLarge(_)) => return (Vec::new(), Some(too_large(list))),
        Err(error) => Lint::error("hostlist", format!("The hostlist is malformed: {error}."))
            .slurm_says("Invalid range, or Unable to create NodeName list"),
    };
    let meant = match parsed {
        Err(HostlistError::Suffix(_)) => Hostlist::parse(written)
            .ok()
            .and_then(|names| expand_within(&names, &mut 64))
            .map(|names| names.join(",")),
        _ => repair(written),
    };
    let names = Hostlist::parse(meant.as_deref().unwrap_or(written)).ok();
    let names = names.and_then(|names| expand_within(&names, room));
    let lint = match meant {
        Some(meant) => slip.rewrite(list, list.key, &meant),
        None => slip.fix("Write the list in the form gpu[01-08,12]."),
    };
    (names.unwrap_or_default(), Some(lint.at(list)))
}

/// `room` is the number of names that may still be expanded.
fn expand_within(names: &Hostlist, room: &mut u64) -> Option<Vec<String>> {
    *room = room.checked_sub(names.count())?;
    names.names().ok()
}

fn too_large(list: Pair) -> Lint {
    let message = format!(
        "The hostlist is too large: it takes the file beyond {MAX_NODES} nodes, so it was not \
         expanded."
    );
    Lint::error("hostlist", message)
        .at(list)
        .fix("Narrow its ranges to the nodes that exist.")
}

/// What Slurm accepts, although nobody means it.
fn oddity<'a>(written: &str) -> Option<Lint<'a>> {
    if written.matches(']').count() > written.matches('[').count() {
        let message = format!(
            "{written} has a ] with no opening bracket, so Slurm takes it as a literal node name \
             and the nodes that were meant are not defined by it."
        );
        let said = "Unable to determine this slurmd's NodeName";
        return Some(Lint::error("hostlist", message).slurm_says(said));
    }
    let mut outside_brackets = written
        .split('[')
        .map(|part| part.split_once(']').map_or(part, |(_, after)| after));
    if outside_brackets.any(|text| text.contains(['{', '(', '*', '\''])) && !is_function(written) {
        let message = format!(
            "{written} is no hostlist: Slurm knows only square brackets, and takes other \
             characters as part of the name."
        );
        return Some(Lint::error("hostlist", message));
    }
    let mut ranges = written
        .split('[')
        .skip(1)
        .filter_map(|part| part.split(']').next())
        .flat_map(|inner| inner.split(','));
    if !ranges.any(|range| range.ends_with('-') || range.contains([' ', '+'])) {
        return None;
    }
    let read = hostlist::expand(written)
        .map(hostlist::compress)
        .unwrap_or_default();
    let message =
        format!("Slurm reads the hostlist {written} as {read}, which is unlikely to be meant.");
    Some(Lint::warning("hostlist", message))
}

/// One of the controller's functions, such as `blockwith{n1}`, which only partitions may use.
fn is_function(written: &str) -> bool {
    ["block", "switch", "feature"]
        .iter()
        .any(|function| written.starts_with(function) && written.contains('{'))
}

fn in_range(c: char) -> bool {
    c.is_ascii_digit() || c == '-' || c == ','
}

/// The well-formed list that a malformed one most likely stands for.
fn repair(written: &str) -> Option<String> {
    let mut text = written
        .replace(['{', '('], "[")
        .replace(['}', ')'], "]")
        .replace("..", "-")
        .replace(['\'', '+'], "")
        .replace(['\u{2013}', '\u{2014}', ':'], "-")
        .replace(", ", ",")
        .replace(",]", "]")
        .replace(",,", ",");
    let (opening, closing) = (text.matches('[').count(), text.matches(']').count());
    if opening > closing {
        let start = text.rfind('[')? + 1;
        let inner = text[start..]
            .split(|c| !in_range(c))
            .next()?
            .trim_end_matches([',', '-']);
        text.insert(start + inner.len(), ']');
    } else if closing > opening {
        let end = text.rfind(']')?;
        let head = text[..end].trim_end_matches(in_range);
        let numbers = text[head.len()..].trim_start_matches('-');
        text.insert(text.len() - numbers.len(), '[');
    }
    if text == written || Hostlist::parse(&text).is_err() || oddity(&text).is_some() {
        return None;
    }
    Some(text)
}
