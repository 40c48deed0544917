//! `Cores=` against the node's sockets.

use std::collections::BTreeSet;

use slurm::conf::settings::NodeLine;
use slurm::version::SlurmVersion;

use super::cluster::{Cluster, Group};
use super::finding::{Fault, Faults, Severity};
use crate::patch::Edit;

/// More cores than any node has.
const MAX_CORES: u32 = 1 << 16;
pub const SPLIT_SOCKET: &str = "doesn't match socket boundaries";

#[derive(Clone, Copy)]
pub struct Layout {
    sockets: u32,
    cores_per_socket: u32,
    threads: u32,
}

/// What is wrong with a set of cores.
pub struct Misfit {
    pub severity: Severity,
    pub cause: String,
    out_of_range: bool,
    /// The one socket that the set lies in.
    socket: Option<String>,
}

impl Layout {
    /// As Slurm completes the node line. `None` if the line says nothing about its processors.
    pub fn of(line: &NodeLine) -> Option<Layout> {
        let number = |key| {
            line.get(key)?
                .value
                .parse::<u32>()
                .ok()
                .filter(|number| (1..=MAX_CORES).contains(number))
        };
        let (cpus, cores) = (number("CPUs").or(number("Procs")), number("CoresPerSocket"));
        let (boards, threads) = (
            number("Boards").unwrap_or(1),
            number("ThreadsPerCore").unwrap_or(1),
        );
        let written =
            number("Sockets").or(number("SocketsPerBoard").map(|each| each.saturating_mul(boards)));
        written.or(cpus).or(cores)?;
        let per_socket = cores.unwrap_or(1).saturating_mul(threads);
        let derived = cpus
            .filter(|cpus| cpus % per_socket == 0)
            .map(|cpus| cpus / per_socket);
        Some(Layout {
            sockets: written.or(derived).unwrap_or(boards),
            cores_per_socket: cores.unwrap_or(1),
            threads,
        })
    }

    pub fn judge(self, ranges: &[(u32, u32)], version: SlurmVersion) -> Option<Misfit> {
        let Layout {
            sockets,
            cores_per_socket: size,
            threads,
        } = self;
        let total = sockets.saturating_mul(size);
        let highest = ranges.iter().map(|range| range.1).max()?;
        let strict = version.at_least(24, 11);
        if highest >= total {
            let thread_ids = if highest < total.saturating_mul(threads) {
                "; it takes core numbers, not thread ids"
            } else {
                ""
            };
            return Some(Misfit {
                severity: if strict {
                    Severity::Error
                } else {
                    Severity::Warning
                },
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
        let (cause, rejected, since) = if u64::from(count) < touched.len() as u64 * u64::from(size)
        {
            (
                format!("covers only part of a socket (socket {first} is cores {span})"),
                strict,
                "24.11",
            )
        } else if touched.len() > 1 && count < total {
            (
                format!(
                    "spans {} of the node's {sockets} sockets, not one or all",
                    touched.len()
                ),
                version.at_least(25, 11),
                "25.11",
            )
        } else {
            return None;
        };
        Some(Misfit {
            severity: if rejected {
                Severity::Error
            } else {
                Severity::Advice
            },
            cause: format!("{cause}, which Slurm rejects from {since} on"),
            out_of_range: false,
            socket: (touched.len() == 1).then_some(span),
        })
    }
}

/// Reads `0-3,8` into sorted ranges that do not overlap.
pub fn parse(text: &str) -> Option<Vec<(u32, u32)>> {
    let range = |part: &str| {
        let (low, high) = part.split_once('-').unwrap_or((part, part));
        Some((low.parse().ok()?, high.parse().ok()?))
            .filter(|(low, high)| low <= high && *high < MAX_CORES)
    };
    let mut ranges: Vec<(u32, u32)> = text
        .trim_matches(['[', ']'])
        .split(',')
        .map(range)
        .collect::<Option<_>>()?;
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        kept.1 = if overlaps { kept.1.max(next.1) } else { kept.1 };
        overlaps
    });
    Some(ranges)
}

pub fn check<'a>(cluster: &Cluster<'a>, group: &Group<'a>, faults: &mut Faults<'a>) {
    let layout = std::cell::LazyCell::new(|| Layout::of(&group.line));
    for line in &group.lines.lines {
        let declared = || group.items.iter().any(|item| line.is_for(item.name));
        let Some(cores) = line.cores.filter(|_| declared()) else {
            continue;
        };
        let written = || format!("{}={}", cores.key, cores.value);
        let Some(ranges) = parse(cores.value) else {
            let fault = Fault::error(
                "cores",
                format!("{} is not a list of core numbers.", written()),
            )
            .at(cores);
            faults.add(
                &group.nodes,
                fault
                    .slurm_says("invalid GRES core specification")
                    .fix("Write numbers and rising ranges, as in Cores=0-15, or remove it."),
            );
            continue;
        };
        let Some(misfit) = layout.and_then(|layout| layout.judge(&ranges, cluster.version)) else {
            continue;
        };
        let slurm_says = if misfit.out_of_range {
            "invalid GRES core specification".to_owned()
        } else {
            format!("GRES core specification {} {SPLIT_SOCKET}", cores.value)
        };
        let fault = Fault::new(
            misfit.severity,
            "cores",
            format!("{} {}.", written(), misfit.cause),
        )
        .at(cores)
        .related(group.line.names)
        .slurm_says(slurm_says);
        // Beside AutoDetect, any Cores= that differs from the detected set drops the GPU.
        let fault = match misfit.socket.filter(|_| !group.detects()) {
            Some(socket) => fault
                .fix(format!("Write Cores={socket}, or remove Cores=."))
                .set(cores, &socket),
            None => fault
                .fix(
                    "Remove Cores=, or name the cores of the GPU's one socket and give the node \
                     line its true Sockets= and CoresPerSocket=.",
                )
                .shared_edit(cores, Edit::remove(cores)),
        };
        faults.add(&group.nodes, fault);
    }
}
