//! Slurm's hostlists, such as `dgx[01-08],login1`.

use std::cmp::Ordering;

/// The most names that one list may expand to. Slurm itself sets no bound on a product of ranges.
pub const MAX_HOSTS: u64 = 1 << 20;
const MAX_EXPANDED_BYTES: u64 = 128 << 20;
/// Slurm's bound on one range, and on all the values of a bracket that is not the last.
const MAX_RANGE: u64 = 65_536;
const MAX_BRACKETS: usize = 16;

/// Why a text is no hostlist.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostlistError {
    #[error("{0:?} has a [ that is never closed; add the ]")]
    Unclosed(String),
    #[error(
        "{item:?} has the invalid range {range:?}; brackets hold numbers and rising ranges, as in \
         n[1,4-8]"
    )]
    BadRange { item: String, range: String },
    #[error("{0:?} has a range of more than 65536 names, which is too large for Slurm; narrow it")]
    RangeTooLong(String),
    #[error(
        "{0:?} has text after its last ], which Slurm accepts only from 23.11; list the names one \
         by one"
    )]
    Suffix(String),
    #[error(
        "{0:?} is too large: it expands to too many names (the limit is {MAX_HOSTS}); narrow it"
    )]
    TooLarge(String),
    #[error("{0:?} has more than {MAX_BRACKETS} pairs of brackets; write it with fewer")]
    TooManyBrackets(String),
}

#[derive(Clone, Copy, Debug)]
struct Range {
    low: u64,
    high: u64,
    width: usize,
}

/// A bracket, with the text before it.
#[derive(Clone, Debug)]
struct Bracket<'a> {
    prefix: &'a str,
    ranges: Vec<Range>,
}

#[derive(Clone, Debug)]
struct HostPattern<'a> {
    brackets: Vec<Bracket<'a>>,
    suffix: &'a str,
}

/// A parsed hostlist, which can be counted and searched without expanding it.
#[derive(Clone, Debug)]
pub struct Hostlist<'a> {
    text: &'a str,
    items: Vec<HostPattern<'a>>,
}

impl<'a> Hostlist<'a> {
    /// Parses as current Slurm does.
    pub fn parse(text: &'a str) -> Result<Self, HostlistError> {
        let items = Result::from_iter(items(text).map(HostPattern::parse))?;
        Ok(Hostlist { text, items })
    }

    /// Parses as Slurm did before 23.11, which allows nothing after the last bracket.
    pub fn parse_without_suffix(text: &'a str) -> Result<Self, HostlistError> {
        let list = Hostlist::parse(text)?;
        let mut bracketed = list.items.iter().filter(|item| !item.brackets.is_empty());
        if bracketed.any(|item| !item.suffix.is_empty()) {
            return Err(HostlistError::Suffix(excerpt(text)));
        }
        Ok(list)
    }

    /// How many names the list holds, repeats included.
    pub fn count(&self) -> u64 {
        let counts = self.items.iter().map(HostPattern::count);
        counts.fold(0, u64::saturating_add)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.items.iter().any(|item| {
            name.strip_suffix(item.suffix)
                .is_some_and(|rest| brackets_match(&item.brackets, rest))
        })
    }

    /// The names in Slurm's order, repeats included.
    pub fn names(&self) -> Result<Vec<String>, HostlistError> {
        let bytes = self.items.iter().fold(0u64, |sum, item| {
            sum.saturating_add(item.count().saturating_mul(item.longest_name()))
        });
        if self.count() > MAX_HOSTS || bytes > MAX_EXPANDED_BYTES {
            return Err(HostlistError::TooLarge(excerpt(self.text)));
        }
        Ok(self.items.iter().flat_map(HostPattern::names).collect())
    }
}

/// The names in a hostlist, in Slurm's order.
pub fn expand(text: &str) -> Result<Vec<String>, HostlistError> {
    Hostlist::parse(text)?.names()
}

fn excerpt(text: &str) -> String {
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Splits on commas and white space outside brackets.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    text.split(move |c| {
        inside = (inside || c == '[') && c != ']';
        !inside && matches!(c, ',' | ' ' | '\t' | '\n')
    })
    .filter(|item| !item.is_empty())
}

impl<'a> HostPattern<'a> {
    fn parse(item: &'a str) -> Result<Self, HostlistError> {
        let mut brackets = Vec::new();
        let mut rest = item;
        while let Some((prefix, opened)) = rest.split_once('[') {
            let (inner, after) = opened
                .split_once(']')
                .filter(|(inner, _)| !inner.contains('['))
                .ok_or_else(|| HostlistError::Unclosed(excerpt(item)))?;
            let mut ranges = Vec::new();
            for range in inner.split(',') {
                ranges.push(Range::parse(range).ok_or_else(|| HostlistError::BadRange {
                    item: excerpt(item),
                    range: excerpt(range),
                })?);
            }
            let bracket = Bracket { prefix, ranges };
            if bracket.ranges.iter().any(|r| r.high - r.low >= MAX_RANGE)
                || (after.contains('[') && bracket.count() > MAX_RANGE)
            {
                return Err(HostlistError::RangeTooLong(excerpt(item)));
            }
            if brackets.len() == MAX_BRACKETS {
                return Err(HostlistError::TooManyBrackets(excerpt(item)));
            }
            brackets.push(bracket);
            rest = after;
        }
        let suffix = rest;
        Ok(HostPattern { brackets, suffix })
    }

    fn count(&self) -> u64 {
        let counts = self.brackets.iter().map(Bracket::count);
        counts.fold(1, u64::saturating_mul)
    }

    fn longest_name(&self) -> u64 {
        let of_brackets: usize = self.brackets.iter().map(Bracket::longest_piece).sum();
        (of_brackets + self.suffix.len()) as u64
    }

    /// The last bracket varies fastest, then the first, then the second, and so on.
    fn names(&self) -> Vec<String> {
        let Some((last, earlier)) = self.brackets.split_last() else {
            return vec![self.suffix.to_owned()];
        };
        let mut heads = vec![String::new()];
        for bracket in earlier {
            heads = bracket
                .pieces()
                .flat_map(|piece| heads.iter().map(move |head| format!("{head}{piece}")))
                .collect();
        }
        let mut names = Vec::new();
        for head in &heads {
            names.extend(last.pieces().map(|it| [head, &it, self.suffix].concat()));
        }
        names
    }
}

impl Bracket<'_> {
    fn count(&self) -> u64 {
        self.ranges.iter().map(|r| r.high - r.low + 1).sum()
    }

    fn longest_piece(&self) -> usize {
        let widths = self.ranges.iter().map(|r| r.width.max(digits(r.high)));
        self.prefix.len() + widths.max().unwrap_or(0)
    }

    /// What can remain of `text` once one of this bracket's pieces is taken from its start.
    fn rests_of<'t>(&self, text: &'t str) -> impl Iterator<Item = &'t str> {
        let text = text.strip_prefix(self.prefix).unwrap_or_default();
        let run = text.bytes().take_while(u8::is_ascii_digit).count();
        let splits = (1..=run).map(|length| text.split_at(length));
        splits
            .filter(|(piece, _)| self.contains(piece))
            .map(|(_, rest)| rest)
    }

    fn contains(&self, piece: &str) -> bool {
        piece.parse().is_ok_and(|number: u64| {
            self.ranges.iter().any(|range| {
                (range.low..=range.high).contains(&number)
                    && range.width.max(digits(number)) == piece.len()
            })
        })
    }

    fn pieces(&self) -> impl Iterator<Item = String> {
        self.ranges.iter().flat_map(move |range| {
            (range.low..=range.high)
                .map(move |number| self.prefix.to_owned() + &padded(number, range.width))
        })
    }
}

/// Follows every way to split the digits at once. Trying each in turn takes exponential time.
fn brackets_match(brackets: &[Bracket], name: &str) -> bool {
    let mut rests = vec![name];
    for bracket in brackets {
        rests = Vec::from_iter(rests.iter().flat_map(|rest| bracket.rests_of(rest)));
        rests.sort_unstable_by_key(|rest| rest.len());
        rests.dedup();
    }
    rests.contains(&"")
}

impl Range {
    /// Reads numbers as `strtoul` does, so a leading blank or `+` counts towards the width.
    fn parse(text: &str) -> Option<Range> {
        let (first, last) = text.split_once('-').unwrap_or((text, ""));
        let low = first.trim_start().parse().ok()?;
        let last = if last.is_empty() { first } else { last };
        let high = last.trim_start().parse().ok()?;
        if low > high {
            return None;
        }
        let width = first.len();
        Some(Range { low, high, width })
    }

    fn written(&self) -> String {
        let low = padded(self.low, self.width);
        if self.high == self.low {
            return low;
        }
        format!("{low}-{}", padded(self.high, self.width))
    }

    /// Grows by one number, if the number comes next and is padded as this range would pad it.
    fn absorb(&mut self, next: Range) -> bool {
        let follows = self.high.checked_add(1) == Some(next.low)
            && self.width.max(digits(next.low)) == next.width;
        if follows {
            self.high = next.low;
        }
        follows
    }
}

fn digits(number: u64) -> usize {
    number.checked_ilog10().unwrap_or(0) as usize + 1
}

fn padded(number: u64, width: usize) -> String {
    "0".repeat(width.saturating_sub(digits(number))) + &number.to_string()
}

/// Slurm's compression: folds the trailing numbers of neighbours, and does not sort.
pub fn compress(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut groups: Vec<(String, Vec<Range>)> = Vec::new();
    for name in names {
        let name = name.as_ref();
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let Ok(low) = name[prefix.len()..].parse() else {
            groups.push((name.to_owned(), Vec::new()));
            continue;
        };
        let (high, width) = (low, name.len() - prefix.len());
        let range = Range { low, high, width };
        match groups.last_mut() {
            Some((last, ranges)) if last == prefix && !ranges.is_empty() => {
                if !ranges.last_mut().is_some_and(|last| last.absorb(range)) {
                    ranges.push(range);
                }
            }
            _ => groups.push((prefix.to_owned(), vec![range])),
        }
    }
    let items: Vec<String> = groups.into_iter().map(write_group).collect();
    items.join(",")
}

fn write_group((prefix, ranges): (String, Vec<Range>)) -> String {
    let inner = Vec::from_iter(ranges.iter().map(Range::written)).join(",");
    if inner.contains([',', '-']) {
        format!("{prefix}[{inner}]")
    } else {
        prefix + &inner
    }
}

/// The shortest usual form of a set of names: sorted naturally, without repeats, compressed.
pub fn fold(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names: Vec<_> = names.into_iter().collect();
    names.sort_by(|a, b| natural_cmp(a.as_ref(), b.as_ref()));
    names.dedup_by(|a, b| a.as_ref() == b.as_ref());
    compress(names)
}

/// Orders runs of digits by value, so `n2` comes before `n10`. Only equal texts compare equal.
pub fn natural_cmp(a: &str, b: &str) -> Ordering {
    /// The leading number without its padding, and what follows it.
    fn number(text: &[u8]) -> (&[u8], &[u8]) {
        let (run, rest) = text.split_at(text.iter().take_while(|c| c.is_ascii_digit()).count());
        (&run[run.iter().take_while(|c| **c == b'0').count()..], rest)
    }
    let (mut left, mut right) = (a.as_bytes(), b.as_bytes());
    while let (Some(l), Some(r)) = (left.first(), right.first()) {
        let order = if l.is_ascii_digit() && r.is_ascii_digit() {
            let (l, r);
            ((l, left), (r, right)) = (number(left), number(right));
            l.len().cmp(&r.len()).then(l.cmp(r))
        } else {
            (left, right) = (&left[1..], &right[1..]);
            l.cmp(r)
        };
        if order.is_ne() {
            return order;
        }
    }
    left.len().cmp(&right.len()).then(a.cmp(b))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn lists_expand_in_slurms_order_and_width() {
        for (list, names) in [
            ("gpu[7-8],,login x", "gpu7 gpu8 login x"),
            ("g[099-100]", "g099 g100"),
            ("g[9-011]", "g9 g10 g11"),
            ("g[4,04,4]", "g4 g04 g4"),
            ("g[4-]", "g4"),
            ("g[4, 5]", "g4 g05"),
            ("g4-5]", "g4-5]"),
            ("g[4-5]-ib", "g4-ib g5-ib"),
            ("x[0-1]y[2-3]z[4]", "x0y2z4 x1y2z4 x0y3z4 x1y3z4"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
    }

    #[test]
    fn a_search_does_not_try_every_split_of_the_digits() {
        let list = "[1-65536]".repeat(MAX_BRACKETS);
        let list = Hostlist::parse(&list).unwrap();
        assert!(list.contains(&"1".repeat(48)));
        assert!(!list.contains(&("1".repeat(48) + "x")));
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in [
            "g[5-4]", "g[]", "g[-4]", "g[4,]", "g[a]", "g[4 ,5]", "g[4", "g[1-2-3]", "g[[1]]",
        ] {
            assert!(expand(list).is_err(), "{list}");
        }
        assert!(matches!(
            expand("g[1-65537]"),
            Err(HostlistError::RangeTooLong(_))
        ));
        let product = "a[1-60000]b[1-60000]c[1-60000]d[1-60000]e[1-60000]";
        assert!(matches!(expand(product), Err(HostlistError::TooLarge(_))));
        assert!(
            Hostlist::parse(product)
                .unwrap()
                .contains("a1b22c3d4e59999")
        );
    }

    #[test]
    fn compress_keeps_the_order_and_fold_sorts() {
        assert_eq!(compress(["g3", "g1", "g2", "g", "g4"]), "g[3,1-2],g,g4");
        assert_eq!(compress(["g9", "g10", "g011"]), "g[9-10,011]");
        assert_eq!(fold(["g10", "g9", "a", "g9", "g1"]), "a,g[1,9-10]");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn compressing_loses_nothing(names in prop::collection::vec("[ab](0?1?[0189])?", 0..12), other in "[ab]0?1?[0189]") {
            let text = compress(&names);
            prop_assert_eq!(&expand(&text).unwrap(), &names);
            prop_assert_eq!(Hostlist::parse(&text).unwrap().contains(&other), names.contains(&other));
        }
    }
}
