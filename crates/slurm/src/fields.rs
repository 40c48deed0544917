//! scontrol's `Key=value` words.

/// What follows `key` in this text.
pub fn field<'a>(row: &'a str, key: &str) -> Option<&'a str> {
    row.split_whitespace()
        .find_map(|word| word.strip_prefix(key))
}
