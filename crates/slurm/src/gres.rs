//! The value of `Gres=`: `name[:type][:no_consume]:count`, comma-separated.

use std::ops::Range;

/// One item of a `Gres=` list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GresItem<'a> {
    pub name: &'a str,
    pub kind: Option<&'a str>,
    /// `None` if the last field starts with a digit but is no count, as in `gpu:1g.5gb`.
    pub count: Option<u64>,
    /// The count as written; empty if it was left out.
    pub count_text: &'a str,
    /// More than one field is a type.
    pub extra_types: bool,
    /// What stands in the trailing parentheses: `S:0-1` or `IDX:0,2`.
    pub note: &'a str,
    /// Where the item, without its parentheses, lies in the list.
    pub span: Range<usize>,
}

impl GresItem<'_> {
    pub fn is_shared(&self) -> bool {
        is_shared(self.name)
    }
}

/// Whether a resource is a share of a GPU.
pub fn is_shared(name: &str) -> bool {
    name.eq_ignore_ascii_case("shard") || name.eq_ignore_ascii_case("mps")
}

/// Reads slurm.conf's `Gres=`, and `Gres=` and `GresUsed=` as scontrol prints them.
pub fn parse_gres(list: &str) -> Vec<GresItem<'_>> {
    let mut inside = false;
    let mut start = 0;
    let mut items = Vec::new();
    for written in list.split(|c| {
        inside = (inside || c == '(') && c != ')';
        c == ',' && !inside
    }) {
        let text = written.replace("(null)", "______");
        let (item, note) = written.split_at(text.find('(').unwrap_or(written.len()));
        if !item.is_empty() && item != "(null)" {
            items.push(parse_item(item, note.trim_matches(['(', ')']), start));
        }
        start += written.len() + 1;
    }
    items
}

fn parse_item<'a>(item: &'a str, note: &'a str, start: usize) -> GresItem<'a> {
    let mut fields: Vec<&str> = item.split(':').collect();
    let name = fields.remove(0);
    let count_text = fields.pop_if(|last| last.starts_with(|c: char| c.is_ascii_digit()));
    fields.retain(|field| {
        !field.is_empty() && *field != "(null)" && !field.eq_ignore_ascii_case("no_consume")
    });
    GresItem {
        name,
        kind: fields.first().copied(),
        count: count_text.map_or(Some(1), parse_count),
        count_text: count_text.unwrap_or_default(),
        extra_types: fields.len() > 1,
        note,
        span: start..start + item.len(),
    }
}

/// A number with an optional suffix: K and KiB are 1024, KB is 1000, and so on up to P.
pub fn parse_count(text: &str) -> Option<u64> {
    let (number, suffix) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let number: u64 = number.parse().ok()?;
    let suffix = suffix.to_ascii_lowercase();
    let Some(letter) = suffix.chars().next() else {
        return Some(number);
    };
    let power = "kmgtp".find(letter)? as u32 + 1;
    let base: u64 = match &suffix[1..] {
        "" | "ib" => 1024,
        "b" => 1000,
        _ => return None,
    };
    number.checked_mul(base.pow(power))
}

/// How many of one resource a node is to have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub kind: Option<String>,
    pub count: u64,
}

/// The counts of one resource by type, in the order of first mention. Repeats add up.
pub fn wanted(items: &[GresItem], name: &str) -> Vec<Wanted> {
    let mut totals: Vec<Wanted> = Vec::new();
    for item in items.iter().filter(|item| item.name == name) {
        let count = item.count.unwrap_or(0);
        let id = item.kind.map(type_id);
        match totals
            .iter_mut()
            .find(|total| total.kind.as_deref().map(type_id) == id)
        {
            Some(total) => total.count = total.count.saturating_add(count),
            None => totals.push(Wanted {
                kind: item.kind.map(str::to_owned),
                count,
            }),
        }
    }
    totals
}

/// The counts as a `Gres=` value.
pub fn write_gres(name: &str, wanted: &[Wanted]) -> String {
    let items = wanted.iter().map(|Wanted { kind, count }| match kind {
        Some(kind) => format!("{name}:{kind}:{count}"),
        None => format!("{name}:{count}"),
    });
    items.collect::<Vec<_>>().join(",")
}

/// How many devices there are of each type.
pub fn count_types<'d>(kinds: impl Iterator<Item = Option<&'d str>>) -> Vec<Wanted> {
    let mut counts = std::collections::BTreeMap::new();
    for kind in kinds {
        *counts.entry(kind).or_default() += 1;
    }
    counts
        .into_iter()
        .map(|(kind, count)| Wanted {
            kind: kind.map(str::to_owned),
            count,
        })
        .collect()
}

pub fn total(wanted: &[Wanted]) -> u64 {
    let counts = wanted.iter().map(|each| each.count);
    counts.fold(0, u64::saturating_add)
}

/// The hash by which slurmctld and job requests compare types. Letter case changes it.
pub fn type_id(name: &str) -> u32 {
    name.bytes().enumerate().fold(0, |id, (index, byte)| {
        id.wrapping_add(u32::from(byte) << (8 * (index % 4)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_field_is_a_count_only_if_it_starts_with_a_digit() {
        let list = "gpu,gpu:t4,gpu:4090,gpu:4090:2(S:0,2),gpu:2g.10gb,nic:ib:NO_CONSUME:2k,gpu:\
                    (null):0(IDX:N/A)";
        let read: Vec<_> = parse_gres(list).iter().map(|i| (i.kind, i.count)).collect();
        let expected = [
            (None, Some(1)),
            (Some("t4"), Some(1)),
            (None, Some(4090)),
            (Some("4090"), Some(2)),
            (None, None),
            (Some("ib"), Some(2048)),
            (None, Some(0)),
        ];
        assert_eq!(read, expected);
        assert!(parse_gres("(null)").is_empty());
    }

    #[test]
    fn types_hash_as_in_slurm() {
        assert_eq!(type_id("gpu"), 7_696_487);
        assert_eq!(type_id("shard"), 1_918_986_455);
        assert_ne!(type_id("H100"), type_id("h100"));
    }
}
