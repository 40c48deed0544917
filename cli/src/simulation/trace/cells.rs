//! Reads numbers, times and GPU counts. Each error finishes a sentence that begins with the cell.

use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::{JobOrLeftOut, LeftOut, TraceJob};

/// Above any time in seconds, and small enough that adding a step to it still counts.
pub const LARGEST: f64 = 1e11;

/// How one file writes what could be read in two ways. Absent where none of its cells tells.
#[derive(Clone, Copy, Debug, Default)]
pub struct Notation {
    decimal_mark: Option<char>,
    day_first: Option<bool>,
}

/// The decimal mark, if the number can be read in only one way.
fn decimal_mark_of(text: &str) -> Option<char> {
    if text.contains([':', '/']) {
        return None;
    }
    let (before, after) = text.rsplit_once(['.', ','])?;
    let (last, other) = if text[before.len()..].starts_with('.') {
        ('.', ',')
    } else {
        (',', '.')
    };
    let is_repeated = before.contains(last);
    let could_group = after.len() == 3 && before.len() <= 3 && !before.starts_with('0');
    if is_repeated && after.len() == 3 {
        Some(other)
    } else if !is_repeated && !could_group {
        Some(last)
    } else {
        None
    }
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || ".,'’".contains(c)
}

/// The first two numbers of a date such as 1/2/2026.
fn slashed(text: &str) -> Option<(u8, u8)> {
    let mut parts = text.split('/').map(str::parse);
    Some((parts.next()?.ok()?, parts.next()?.ok()?))
}

impl Notation {
    pub fn of<'a>(cells: impl Iterator<Item = &'a str>, delimiter: u8) -> Notation {
        let mut notation = Notation::default();
        for cell in cells {
            notation.decimal_mark = notation.decimal_mark.or_else(|| decimal_mark_of(cell));
            if let Some((first, second)) = slashed(cell)
                && first.max(second) > 12
            {
                notation.day_first.get_or_insert(first > 12);
            }
        }
        // Spreadsheets that write a decimal comma part their cells with something else.
        if b",|".contains(&delimiter) {
            notation.decimal_mark.get_or_insert('.');
        }
        notation
    }

    fn number(self, text: &str) -> Result<f64, &'static str> {
        const NO_NUMBER: &str = "is not a number from 0 to 100,000,000,000";
        let mark = match self.decimal_mark {
            None if text.contains(['.', ',']) => {
                return Err(
                    "could have a decimal mark or a thousands separator; save it without \
                     separators",
                );
            }
            mark => mark.unwrap_or('.'),
        };
        let (whole, fraction) = text.split_once(mark).unwrap_or((text, ""));
        let mut groups = whole.split(is_separator).skip(1);
        if groups.any(|group| group.len() != 3) {
            return Err(NO_NUMBER);
        }
        let point = if fraction.is_empty() { "" } else { "." };
        let number = format!("{}{point}{fraction}", whole.replace(is_separator, "")).parse();
        match number {
            Ok(number @ 0.0..=LARGEST) => Ok(number),
            _ => Err(NO_NUMBER),
        }
    }

    pub fn count(self, text: &str) -> Result<f64, &'static str> {
        Some(self.number(text)?)
            .filter(|number| number.fract() == 0.0)
            .ok_or("is not a whole number")
    }

    /// Seconds, or Slurm's `[[D-]HH:]MM:SS`.
    pub fn length(self, text: &str) -> Result<f64, &'static str> {
        if !text.contains(':') {
            return self.number(text);
        }
        let (days, clock) = text.split_once('-').unwrap_or(("0", text));
        let parts = clock.rsplit(':').zip([1.0, 60.0, 3600.0, f64::NAN]);
        let seconds = parts.chain([(days, 86_400.0)]);
        let seconds: Option<f64> = seconds
            .map(|(n, unit)| Some(self.number(n).ok()? * unit))
            .sum();
        (seconds.filter(|seconds| seconds.is_finite()))
            .ok_or("is not a length of time; write seconds or D-HH:MM:SS")
    }

    /// Seconds from any origin, or a date and time. Only differences count, so no zone is assumed.
    pub fn time(self, text: &str) -> Result<f64, &'static str> {
        if !text.contains([':', '/']) && text.matches('-').count() < 2 {
            return self.number(text);
        }
        if let Ok(instant) = text.parse::<jiff::Timestamp>() {
            return Ok(instant.as_second() as f64);
        }
        let dates: &[&str] = match (slashed(text), self.day_first) {
            (None, _) => &[
                "%d.%m.%y", "%d.%m.%Y", "%Y/%m/%d", "%Y-%m-%d", "%d %b %Y", "%d-%b-%y",
            ],
            (Some(_), Some(true)) => &["%d/%m/%y", "%d/%m/%Y"],
            (Some(_), Some(false)) => &["%m/%d/%y", "%m/%d/%Y"],
            (Some(_), None) => {
                return Err(
                    "could start with the day or the month; write it as 2026-11-30 14:00:00",
                );
            }
        };
        let clocks = [" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", ""];
        let mut formats =
            (dates.iter()).flat_map(|date| clocks.map(|clock| format!("{date}{clock}")));
        let civil = text.parse::<DateTime>().ok();
        let civil = civil.or_else(|| formats.find_map(|form| DateTime::strptime(form, text).ok()));
        let instant = civil.and_then(|civil| TimeZone::UTC.to_timestamp(civil).ok());
        (instant.map(|instant| instant.as_second() as f64))
            .ok_or("is not a time; write seconds or 2026-11-30T14:00:00")
    }
}

/// What one job had of GPUs.
#[derive(Clone, Copy, Default)]
pub struct HeldGpus {
    pub whole: usize,
    /// MIG slices, shards and MPS shares.
    pub parts: usize,
}

impl HeldGpus {
    /// Takes each GRES with its count. Slurm lists typed GPUs twice, as `gpu:a100` and as `gpu`.
    pub fn of<'a>(gres: impl IntoIterator<Item = (&'a str, u32)>) -> HeldGpus {
        let (mut all, mut typed, mut slices, mut shares) = (None, 0, 0, 0);
        for (name, count) in gres {
            let count = count as usize;
            match name.split_once(':').unwrap_or((name, "")) {
                ("gpu", "") => all = Some(count),
                ("gpu", kind) if is_slice(kind) => slices += count,
                ("gpu", _) => typed += count,
                ("shard" | "mps", _) => shares += count,
                _ => {}
            }
        }
        HeldGpus {
            whole: all.map_or(typed, |all| all.saturating_sub(slices)),
            parts: slices + shares,
        }
    }

    pub(super) fn job(self, submitted_s: f64, duration_s: f64) -> JobOrLeftOut {
        if self.whole == 0 && self.parts > 0 {
            return Err(LeftOut::PartsOfGpus);
        }
        Ok(TraceJob {
            submitted_s,
            duration_s,
            gpus: self.whole,
        })
    }
}

/// Sites write `a100_1g.10gb`, `a100-1g-10gb`, `1g10gb`, `a100_3g` and `a100-mig`.
fn is_slice(kind: &str) -> bool {
    let kind = kind.to_ascii_lowercase();
    let mut words = kind.split(|c: char| !c.is_ascii_alphanumeric());
    words.any(|word| match word.as_bytes() {
        [b'1'..=b'7', b'g'] | [b'1'..=b'7', b'g', b'0'..=b'9', ..] => true,
        _ => word == "mig",
    })
}

/// The GPUs in a TRES or GRES list.
pub fn gpus_among(list: &str) -> Result<HeldGpus, &'static str> {
    let mut gres = Vec::new();
    for item in list.split(',').map(str::trim) {
        let item = item.strip_prefix("gres/").unwrap_or(item);
        let (name, number) = (item.rsplit_once(['=', ':'])).unwrap_or((item, "1"));
        if name.starts_with("PER_") && name.contains(":gpu") {
            return Err("does not say how many GPUs the job had in all; export AllocTRES");
        }
        match number.parse() {
            Ok(count) => gres.push((name, count)),
            // A request such as `gpu:v100` is for one.
            Err(_)
                if name == "gpu"
                    && !item.contains('=')
                    && number.starts_with(char::is_alphabetic) =>
            {
                gres.push((item, 1))
            }
            Err(_) if name == "gpu" || name.starts_with("gpu:") => {
                return Err("has no whole number of GPUs");
            }
            Err(_) => {}
        }
    }
    Ok(HeldGpus::of(gres))
}
