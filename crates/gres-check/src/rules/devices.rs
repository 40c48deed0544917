//! Types, counts and device files, as several rules need them.

use libpower::gres::GpuModel;
use libpower::hostlist;
use slurm::conf::settings::{GresLine, MAX_DEVICES};
use slurm::detected::minor_of;
use slurm::gres::{Wanted, write_gres};

pub fn is_slice_type(kind: &str) -> bool {
    GpuModel::from_spelling(kind).mig_profile().is_some()
}

pub fn is_slice_file(file: &str) -> bool {
    file.contains("nvidia-cap")
}

pub fn type_of<'a>(record: &GresLine<'a>) -> Option<&'a str> {
    record.kind.map(|kind| kind.value)
}

/// slurmd pairs a line with a type without regard to letter case.
pub fn has_type(record: &GresLine, kind: &str) -> bool {
    type_of(record).is_some_and(|own| own.eq_ignore_ascii_case(kind))
}

/// The counts of some gres.conf lines, added up.
pub fn amount<'r, 'a: 'r>(records: impl IntoIterator<Item = &'r &'r GresLine<'a>>) -> u64 {
    let amounts = records.into_iter().map(|record| record.amount());
    amounts.fold(0, u64::saturating_add)
}

/// One item of a `Gres=`, such as `gpu:h100:8`.
pub fn gres_item(name: &str, kind: Option<&str>, count: u64) -> String {
    let kind = kind.map(str::to_owned);
    write_gres(name, &[Wanted { kind, count }])
}

/// A list of `/dev/nvidiaN` files that counts on, or stops early, to hold `count` of them.
pub fn resized(files: &[String], count: u64) -> Option<String> {
    if !(1..=MAX_DEVICES as u64).contains(&count) {
        return None;
    }
    let mut highest = 0;
    for file in files {
        highest = highest.max(u64::from(minor_of(file)?.0));
    }
    let stem = files.last()?.trim_end_matches(|c: char| c.is_ascii_digit());
    let further = (highest + 1..).map(|minor| format!("{stem}{minor}"));
    let files = files.iter().cloned().chain(further);
    Some(hostlist::compress(files.take(count as usize)))
}
