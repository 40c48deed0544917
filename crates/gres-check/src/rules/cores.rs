//! `Cores=` against the node's sockets.

use std::collections::BTreeSet;

use slurm::conf::settings::NodeLine;
use slurm::conf::syntax::Pair;
use slurm::version::SlurmVersion;

use super::cluster::NodeGroup;
use super::finding::Severity;
use super::lint::{Lint, Lints};
use super::messages::SPLIT_SOCKET;
use crate::edit::TextEdit;

/// More cores than any node has.
const MAX_CORES: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub struct CpuLayout {
    sockets: u32,
    cores_per_socket: u32,
    threads: u32,
}

/// What is wrong with a set of cores.
pub struct CoresMismatch {
    pub severity: Severity,
    pub cause: String,
    out_of_range: bool,
    /// The one socket that the set lies in.
    socket: Option<String>,
}

impl CpuLayout {
    /// As Slurm completes the node line. `None` if the line says nothing about its processors.
    pub fn of(line: &NodeLine) -> Option<CpuLayout> {
        let cpus = number(line, "CPUs").or(number(line, "Procs"));
        let cores = number(line, "CoresPerSocket");
        let boards = number(line, "Boards").unwrap_or(1);
        let threads = number(line, "ThreadsPerCore").unwrap_or(1);
        let on_boards = number(line, "SocketsPerBoard").map(|each| each.saturating_mul(boards));
        let written = number(line, "Sockets").or(on_boards);
        if written.is_none() && cpus.is_none() && cores.is_none() {
            return None;
        }
        let per_socket = cores.unwrap_or(1).saturating_mul(threads);
        let sockets = match (written, cpus) {
            (Some(sockets), _) => sockets,
            (None, Some(cpus)) if cpus % per_socket == 0 => cpus / per_socket,
            _ => boards,
        };
        Some(CpuLayout {
            sockets,
            cores_per_socket: cores.unwrap_or(1),
            threads,
        })
    }

    pub fn judge(self, ranges: &[(u32, u32)], version: SlurmVersion) -> Option<CoresMismatch> {
        let (sockets, size) = (self.sockets, self.cores_per_socket);
        let total = sockets.saturating_mul(size);
        let highest = ranges.iter().map(|range| range.1).max()?;
        let strict = version.at_least(24, 11);
        if highest >= total {
            let thread_ids = if highest < total.saturating_mul(self.threads) {
                "; it takes core numbers, not thread ids"
            } else {
                ""
            };
            return Some(CoresMismatch {
                severity: Severity::error_if(strict),
                cause: format!(
                    "is out of range: the node has cores 0-{} ({sockets} sockets of \
                     {size}){thread_ids}",
                    total - 1
                ),
                out_of_range: true,
                socket: None,
            });
        }
        let touched: BTreeSet<u32> = ranges
            .iter()
            .flat_map(|(low, high)| low / size..=high / size)
            .collect();
        let count: u32 = ranges.iter().map(|(low, high)| high - low + 1).sum();
        let first = *touched.first()?;
        let span = format!("{}-{}", first * size, (first + 1) * size - 1);
        let spanned = touched.len();
        let (cause, (year, month)) = if u64::from(count) < spanned as u64 * u64::from(size) {
            let cause = format!("covers only part of a socket (socket {first} is cores {span})");
            (cause, (24, 11))
        } else if spanned > 1 && count < total {
            let cause = format!("spans {spanned} of the node's {sockets} sockets, not one or all");
            (cause, (25, 11))
        } else {
            return None;
        };
        Some(CoresMismatch {
            severity: if version.at_least(year, month) {
                Severity::Error
            } else {
                Severity::Advice
            },
            cause: format!("{cause}, which Slurm rejects from {year}.{month} on"),
            out_of_range: false,
            socket: if spanned == 1 { Some(span) } else { None },
        })
    }
}

fn number(line: &NodeLine, key: &str) -> Option<u32> {
    let number = line.get(key)?.value.parse().ok();
    number.filter(|number| (1..=MAX_CORES).contains(number))
}

/// Reads `0-3,8` into sorted ranges that do not overlap.
pub fn parse(text: &str) -> Option<Vec<(u32, u32)>> {
    let mut ranges: Vec<(u32, u32)> = Vec::new();
    for part in text.trim_matches(['[', ']']).split(',') {
        let (low, high) = part.split_once('-').unwrap_or((part, part));
        let (low, high) = (low.parse().ok()?, high.parse().ok()?);
        if low > high || high >= MAX_CORES {
            return None;
        }
        ranges.push((low, high));
    }
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        kept.1 = if overlaps { kept.1.max(next.1) } else { kept.1 };
        overlaps
    });
    Some(ranges)
}

/// What mends an affinity that is not a whole socket.
pub fn affinity_fix(line: Option<&NodeLine>) -> &'static str {
    if line.is_some_and(|line| line.get("CoresPerSocket").is_none()) {
        return "The node line does not give the node's sockets, so Slurm takes each CPU for one. Write the Sockets=, \
                CoresPerSocket= and ThreadsPerCore= that `slurmd -C` prints on the node.";
    }
    "Check the node line against `slurmd -C`. If they agree, set SlurmdParameters=l3cache_as_socket or \
     numa_node_as_socket with a node line to match, or set AutoDetect=off for these nodes and list File= with whole \
     sockets in Cores=."
}

pub fn check<'a>(group: &NodeGroup<'a>, lints: &mut Lints<'a>) {
    let layout = std::cell::LazyCell::new(|| CpuLayout::of(&group.line));
    for line in &group.lines.lines {
        let Some(cores) = line.cores else { continue };
        if !group.items.iter().any(|item| line.is_for(item.name)) {
            continue;
        }
        let Pair { key, value, .. } = cores;
        let Some(ranges) = parse(value) else {
            let cause = format!("{key}={value} is not a list of core numbers");
            let mut numbers = value.trim_matches(['[', ']']).split([',', '-']);
            // Slurm skips what is no digit, and takes a missing number for 0.
            let lint = if numbers.all(|it| !it.is_empty() && it.bytes().all(|c| c.is_ascii_digit()))
            {
                Lint::error("cores", cause + ".").slurm_says("invalid GRES core specification")
            } else {
                Lint::warning(
                    "cores",
                    cause + ", so Slurm may take other cores than were meant.",
                )
            };
            let fix = "Write numbers and rising ranges, as in Cores=0-15, or remove it.";
            lints.add(&group.nodes, lint.at(cores).fix(fix));
            continue;
        };
        let Some(mismatch) = layout.and_then(|layout| layout.judge(&ranges, group.cluster.version))
        else {
            continue;
        };
        let slurm_says = if mismatch.out_of_range {
            "invalid GRES core specification".to_owned()
        } else {
            format!("GRES core specification {value} {SPLIT_SOCKET}")
        };
        let cause = format!("{key}={value} {}.", mismatch.cause);
        let lint = Lint::new(mismatch.severity, "cores", cause)
            .at(cores)
            .related(group.line.names)
            .slurm_says(slurm_says);
        // Beside AutoDetect, any Cores= that differs from the detected set drops the GPU.
        let lint = match mismatch.socket {
            _ if group.line.get("CoresPerSocket").is_none() => lint
                .fix(format!(
                    "{} Or remove Cores=.",
                    affinity_fix(Some(&group.line))
                ))
                .shared_edit(cores, TextEdit::remove(cores)),
            Some(socket) if !group.detects() => lint
                .fix(format!("Write Cores={socket}, or remove Cores=."))
                .set(cores, &socket),
            _ => {
                let fix = "Remove Cores=, or name the cores of the GPU's one socket and give the \
                           node line its true Sockets= and CoresPerSocket=.";
                lint.fix(fix).shared_edit(cores, TextEdit::remove(cores))
            }
        };
        lints.add(&group.nodes, lint);
    }
}
