//! Helpers for messages that quote what people typed.

/// Quotes untrusted text on one line, cut to a readable length.
pub fn quote(text: &str) -> String {
    const LONGEST: usize = 60;
    let shown: String = text
        .chars()
        .take(LONGEST)
        .flat_map(char::escape_debug)
        .collect();
    let cut = if text.chars().count() > LONGEST {
        "..."
    } else {
        ""
    };
    format!("'{shown}{cut}'")
}

/// The candidate that takes the fewest single-character edits to reach from `text`.
pub fn nearest<'a>(text: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: Vec<char> = text.chars().take(64).collect();
    candidates
        .into_iter()
        .min_by_key(|candidate| edit_distance(&typed, candidate))
}

/// Letter case does not count, and swapping two neighbours is one edit.
pub fn edit_distance(typed: &[char], candidate: &str) -> usize {
    let is_at = |column: usize, letter: char| typed[column].eq_ignore_ascii_case(&letter);
    let mut above: Vec<usize> = (0..=typed.len()).collect();
    let (mut row, mut two_above) = (above.clone(), above.clone());
    let mut previous = None;
    for (line, wanted) in candidate.chars().enumerate() {
        row[0] = line + 1;
        for column in 0..typed.len() {
            let replaced = above[column] + usize::from(!is_at(column, wanted));
            let mut best = replaced.min(above[column + 1] + 1).min(row[column] + 1);
            if column > 0
                && is_at(column - 1, wanted)
                && previous.is_some_and(|it| is_at(column, it))
            {
                best = best.min(two_above[column - 1] + 1);
            }
            row[column + 1] = best;
        }
        (two_above, above, row) = (above, row, two_above);
        previous = Some(wanted);
    }
    above[typed.len()]
}

/// `1 GPU`, `2 GPUs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Whether a node's name is safe as a folder name and in messages.
pub fn is_plain_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && !name.starts_with('.')
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_slip_is_one_edit() {
        let distance = |typed: &str| edit_distance(&Vec::from_iter(typed.chars()), "limit");
        let typed = [
            "LIMIT", "limt", "limits", "lemit", "ilmit", "limti", "ilmti", "",
        ];
        assert_eq!(typed.map(distance), [0, 1, 1, 1, 1, 1, 2, 5]);
    }
}
