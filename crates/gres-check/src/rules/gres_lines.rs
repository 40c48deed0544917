//! Faults within one line of gres.conf.

use libpower::hostlist::{self, Hostlist};
use slurm::conf::settings::{GresLine, MAX_DEVICES, paths};
use slurm::conf::syntax::Pair;
use slurm::device_order::detected::minor_of;
use slurm::device_order::merge::link_position;
use slurm::gres::{is_shared, parse_count, parse_gres, total, wanted};

use super::cluster::Cluster;
use super::finding::{Fault, Faults};
use super::{autodetect, nearest};
use crate::patch::Edit;

pub const ENV_FLAGS: [&str; 4] = [
    "nvidia_gpu_env",
    "amd_gpu_env",
    "intel_gpu_env",
    "opencl_env",
];

pub fn check<'a>(cluster: &mut Cluster<'a>, faults: &mut Faults<'a>) {
    let types: Vec<&str> = cluster
        .setting("GresTypes")
        .map_or("gpu", |types| types.value)
        .split(',')
        .collect();
    for index in 0..cluster.gres_lines.len() {
        let line = &cluster.gres_lines[index];
        let statement = line.statement;
        let spoils_counts = [
            name(cluster, line, &types),
            autodetect::line_fault(cluster, line),
            files(line).or_else(|| count(cluster, line)),
        ];
        let spoiled = spoils_counts.iter().any(Option::is_some);
        for fault in spoils_counts
            .into_iter()
            .chain([flags(line), links(line)])
            .flatten()
        {
            faults.add_for(cluster, statement, fault);
        }
        if spoiled {
            cluster.distrust(statement);
        }
    }
}

fn name<'a>(cluster: &Cluster, line: &GresLine<'a>, types: &[&str]) -> Option<Fault<'a>> {
    let Some(name) = line.name else {
        let describes = line.any_file().or(line.kind).or(line.count).is_some();
        let nodes = line.nodes.filter(|_| {
            cluster.trusts(line.statement) && (describes || line.autodetect.is_none())
        })?;
        let end = nodes.span().end;
        let fault = Fault::error(
            "resource-name",
            "The line has no Name=, so slurmd ignores what it describes.",
        )
        .at(nodes)
        .slurm_says("Invalid GRES data, no type name");
        return Some(
            fault
                .fix("Add Name=gpu after the node names.")
                .edit(Edit::replace(line.statement, end..end, " Name=gpu")),
        );
    };
    if types.contains(&name.value)
        || name.value == "gpu"
        || is_shared(name.value) && name.value == name.value.to_lowercase()
    {
        return None;
    }
    let meant = nearest(name.value, types.iter().copied())?;
    let cause = if meant.eq_ignore_ascii_case(name.value) {
        format!(
            "Name={} differs in letter case from {meant} in GresTypes. slurmd accepts the line \
             but later compares the name exactly, so jobs are given no device files.",
            name.value
        )
    } else {
        format!(
            "Name={} is not in GresTypes, so slurmd ignores the line.",
            name.value
        )
    };
    Some(
        Fault::error("resource-name", cause)
            .at(name)
            .fix(format!("Write Name={meant}."))
            .edit(Edit::set_value(name, meant)),
    )
}

fn files<'a>(line: &GresLine<'a>) -> Option<Fault<'a>> {
    let file = line.any_file()?;
    let fault = |cause: String| Fault::error("device-file", cause).at(file);
    if line.file.is_some() && line.multiple_files.is_some() {
        let fault =
            fault("The line has both File= and MultipleFiles=, which stops slurmd.".to_owned());
        return Some(
            fault
                .slurm_says("fatal: File and MultipleFiles options are mutually exclusive")
                .fix(
                    "Keep File= for one file a device, or MultipleFiles= for one device of \
                     several files.",
                ),
        );
    }
    let count = match Hostlist::parse(file.value) {
        Ok(list) => list.count(),
        Err(error) => {
            let fault = fault(format!("{}= is malformed: {error}.", file.key))
                .slurm_says(format!("fatal: can't parse File={}", file.value));
            return Some(rewrite_files(fault, file));
        }
    };
    if count > MAX_DEVICES as u64 || count == 0 {
        return Some(
            fault(format!(
                "{}= names {count} files, which no node has.",
                file.key
            ))
            .fix("List the node's device files, as in File=/dev/nvidia[0-7]."),
        );
    }
    if line.multiple_files.is_some() && count == 1 {
        let fault = fault("MultipleFiles= names one file, which stops slurmd.".to_owned())
            .slurm_says("fatal: MultipleFiles does not contain multiple files. Use File instead");
        return Some(
            fault
                .fix(format!("Write File={}.", file.value))
                .edit(Edit::rename(file, "File")),
        );
    }
    let is_pattern = |path: &String| {
        let number = path.rsplit_once("/nvidia").map_or("", |(_, number)| number);
        path.contains(['*', '?', ']', '{', '\''])
            || path.bytes().all(|c| c.is_ascii_digit())
            || number.starts_with(|c: char| c.is_ascii_digit())
                && number.contains('-')
                && !number.contains('/')
    };
    let paths = paths(file.value);
    if let Some(path) = paths.iter().find(|path| is_pattern(path)) {
        let fault = fault(format!(
            "Slurm expands only square brackets, so slurmd waits for a file named {path} and then \
             stops."
        ));
        return Some(rewrite_files(
            fault.slurm_says(format!("fatal: can't stat gres.conf file {path}")),
            file,
        ));
    }
    let is_control = |path: &&String| {
        [
            "/nvidiactl",
            "/nvidia-uvm",
            "/nvidia-uvm-tools",
            "/nvidia-modeset",
        ]
        .iter()
        .any(|name| path.ends_with(name))
    };
    let control = paths
        .iter()
        .find(is_control)
        .filter(|_| line.file.is_some() && line.is_for("gpu"))?;
    Some(
        fault(format!(
            "{control} is the driver's file, which every job needs, and Slurm would hand it out \
             as a GPU."
        ))
        .fix("List only the /dev/nvidiaN files."),
    )
}

fn rewrite_files<'a>(fault: Fault<'a>, file: Pair<'a>) -> Fault<'a> {
    let bare = file
        .value
        .replace(['[', ']', '{', '}', '\''], "")
        .replace("..", "-");
    let stem = bare.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-' || c == ',');
    let meant = format!("{stem}[{}]", &bare[stem.len()..]);
    if stem.contains(['*', '?', ',']) || paths(&meant).is_empty() {
        return fault.fix("List the files with a range, as in File=/dev/nvidia[0-7].");
    }
    fault
        .fix(format!("Write {}={meant}.", file.key))
        .edit(Edit::set_value(file, &meant))
}

fn count<'a>(cluster: &Cluster, line: &GresLine<'a>) -> Option<Fault<'a>> {
    let written = line.count?;
    let name = line.name?.value;
    let Some(count) = parse_count(written.value) else {
        let fault = Fault::error(
            "count",
            format!("Count={} is no number, which stops slurmd.", written.value),
        )
        .at(written);
        return Some(
            fault
                .slurm_says(format!(
                    "fatal: Invalid GRES record for {name}, invalid count"
                ))
                .fix("Write a whole number, with K, M or G if needed."),
        );
    };
    let files = line.device_files();
    if files.is_empty() || files.len() as u64 == count || is_shared(name) {
        return None;
    }
    let file = line.any_file()?;
    let fault = Fault::error(
        "count",
        format!(
            "Count={count} differs from the {} that {}={} describes, which stops slurmd.",
            libpower::text::count(files.len(), "device"),
            file.key,
            file.value
        ),
    )
    .at(written)
    .slurm_says(format!(
        "fatal: Invalid GRES record for {name}, count does not match File value"
    ));
    // slurm.conf tells which of the two was meant.
    let gres = cluster
        .readers(line.statement)
        .first()
        .and_then(|node| cluster.line_of(*node)?.get("Gres"));
    let declared = wanted(&parse_gres(gres.map_or("", |gres| gres.value)), name);
    let count_is_meant = total(&declared) == count
        || declared.iter().any(|each| {
            each.count == count && each.kind.as_deref() == line.kind.map(|kind| kind.value)
        });
    Some(
        match resized(files, count).filter(|_| count_is_meant && line.file.is_some()) {
            Some(meant) => fault
                .fix(format!(
                    "Write File={meant} if those devices exist; otherwise lower Count= and Gres=."
                ))
                .edit(Edit::set_value(file, &meant)),
            None => fault
                .fix(format!("Write Count={}, or remove Count=.", files.len()))
                .edit(Edit::set_value(written, &files.len().to_string())),
        },
    )
}

/// A list of `/dev/nvidiaN` files that counts on, or stops early, to hold `count` of them.
pub fn resized(files: &[String], count: u64) -> Option<String> {
    let minors: Vec<u32> = files
        .iter()
        .map(|file| minor_of(file).map(|minor| minor.0))
        .collect::<Option<_>>()?;
    let stem = files.last()?.trim_end_matches(|c: char| c.is_ascii_digit());
    let highest = u64::from(*minors.iter().max()?);
    let further = (highest + 1..).map(|minor| format!("{stem}{minor}"));
    (1..=MAX_DEVICES as u64)
        .contains(&count)
        .then(|| hostlist::compress(files.iter().cloned().chain(further).take(count as usize)))
}

fn flags<'a>(line: &GresLine<'a>) -> Option<Fault<'a>> {
    let flags = line.flags?;
    let lower = flags.value.to_lowercase();
    let other = ENV_FLAGS
        .iter()
        .find(|flag| lower.contains(**flag))
        .filter(|_| lower.contains("no_gpu_env"))?;
    Some(
        Fault::error(
            "env-flags",
            format!("Flags= has both no_gpu_env and {other}, which stops slurmd."),
        )
        .at(flags)
        .slurm_says(
            "fatal: Flags contains \"no_gpu_env\", which must be mutually exclusive to all other \
             GRES env flags",
        )
        .fix(format!("Keep either no_gpu_env or {other}.")),
    )
}

fn links<'a>(line: &GresLine<'a>) -> Option<Fault<'a>> {
    let links = line
        .links
        .filter(|links| link_position(links.value).is_none())?;
    Some(
        Fault::warning(
            "links",
            format!(
                "Links={} is not a list of link counts with one -1 for the GPU itself, so slurmd \
                 ignores it.",
                links.value
            ),
        )
        .at(links)
        .slurm_says("gres.conf: Ignoring invalid Links")
        .fix("Write one number for each GPU, as in Links=-1,2,0,0, or remove Links=."),
    )
}
