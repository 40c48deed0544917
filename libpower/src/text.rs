//! Helpers for messages that quote what people typed.

/// Quotes untrusted text on one line, cut to a readable length.
pub fn quote(text: &str) -> String {
    const LONGEST: usize = 60;
    let start = text.chars().take(LONGEST);
    let mut shown: String = start.flat_map(char::escape_debug).collect();
    if text.chars().count() > LONGEST {
        shown += "...";
    }
    format!("'{shown}'")
}

/// The candidate that takes the fewest single-character edits to reach from `text`.
pub fn nearest<'a>(text: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = text.chars().take(64).collect();
    let candidates = candidates.into_iter();
    candidates.min_by_key(|candidate| edit_distance(&typed, candidate))
}

/// Letter case does not count, and swapping two neighbours is one edit.
pub fn edit_distance(typed: &str, candidate: &str) -> usize {
    strsim::osa_distance(&typed.to_ascii_lowercase(), &candidate.to_ascii_lowercase())
}

/// `1 GPU`, `2 GPUs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Two decimals, or as many more as it takes to show three digits.
pub fn figure(value: f64) -> String {
    if value == 0.0 {
        return "0.00".to_owned();
    }
    let decimals = (2.0 - value.abs().log10().floor()).clamp(2.0, 9.0) as usize;
    format!("{value:.decimals$}")
}

pub fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

/// In bytes.
pub const LONGEST_PLAIN_NAME: usize = 128;

/// Whether a node's name is safe as a folder name and in messages.
pub fn is_plain_name(name: &str) -> bool {
    (1..=LONGEST_PLAIN_NAME).contains(&name.len())
        && !name.starts_with('.')
        && !name.contains(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_slip_is_one_edit() {
        let distance = |typed: &str| edit_distance(typed, "limit");
        let typed = [
            "LIMIT", "limt", "limits", "lemit", "ilmit", "limti", "ilmti", "",
        ];
        assert_eq!(typed.map(distance), [0, 1, 1, 1, 1, 1, 2, 5]);
    }
}
