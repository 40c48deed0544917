//! Faults within one line of gres.conf.

use libpower::hostlist::Hostlist;
use slurm::conf::settings::{GresLine, MAX_DEVICES, paths};
use slurm::conf::syntax::Pair;
use slurm::device_order::merge::link_position;
use slurm::gres::{is_shared, parse_count, total, wanted};

use super::cluster::{ClusterConfig, gres_items};
use super::devices::{resized, type_of};
use super::finding::Severity;
use super::lint::{Lint, Lints};
use super::messages::NO_SUCH_FILE;
use super::{autodetect, nearest};
use crate::edit::TextEdit;

const ENV_FLAGS: [&str; 5] = [
    "nvidia_gpu_env",
    "amd_gpu_env",
    "intel_gpu_env",
    "opencl_env",
    "no_gpu_env",
];

pub fn check<'a>(cluster: &mut ClusterConfig<'a>, lints: &mut Lints<'a>) {
    let types = cluster.setting("GresTypes").map_or("gpu", |it| it.value);
    let types: Vec<&str> = types.split(',').collect();
    for index in 0..cluster.gres_lines.len() {
        let line = &cluster.gres_lines[index];
        let statement = line.statement;
        let spoils_counts = [
            name(cluster, line, &types),
            autodetect::line_lint(cluster, line),
            files(line).or_else(|| count(cluster, line)),
        ];
        let spoiled = spoils_counts
            .iter()
            .flatten()
            .any(|it| !it.is_harmless_if_supplied);
        let harmless = [flags(line), links(line)];
        let readers = cluster.readers(statement);
        let unread = line
            .nodes
            .filter(|_| readers.is_empty() && !cluster.slurm_conf_incomplete);
        for mut lint in spoils_counts.into_iter().chain(harmless).flatten() {
            if let Some(names) = unread {
                lint.finding.severity = Severity::Warning;
                lint.finding.nodes = names.value.to_owned();
                lint.finding.message +=
                    " No node of slurm.conf reads this line, so nothing fails yet.";
            }
            lints.add_for(readers, lint);
        }
        if spoiled {
            cluster.distrust(statement);
        }
    }
}

fn name<'a>(cluster: &ClusterConfig, line: &GresLine<'a>, types: &[&str]) -> Option<Lint<'a>> {
    let Some(name) = line.name else {
        let describes = line.any_file().or(line.kind).or(line.count).is_some();
        if !cluster.trusts(line.statement) || !describes && line.autodetect.is_some() {
            return None;
        }
        let end = line.nodes?.span().end;
        let cause = "The line has no Name=, so slurmd ignores what it describes.";
        let lint = Lint::error("resource-name", cause)
            .if_gpus_are_lost()
            .slurm_says("Invalid GRES data, no type name")
            .fix("Add Name=gpu after the node names.")
            .edit(TextEdit::replace(line.statement, end..end, " Name=gpu"));
        return Some(lint.at(line.nodes));
    };
    if types.contains(&name.value)
        || name.value == "gpu"
        || is_shared(name.value) && name.value == name.value.to_lowercase()
    {
        return None;
    }
    let meant = nearest(name.value, types.iter().copied())?;
    let written = name.value;
    let cause = if meant.eq_ignore_ascii_case(written) {
        format!(
            "Name={written} differs in letter case from {meant} in GresTypes. slurmd accepts the \
             line but later compares the name exactly, so jobs are given no device files."
        )
    } else {
        format!("Name={written} is not in GresTypes, so slurmd ignores the line.")
    };
    let mut lint = Lint::error("resource-name", cause).at(name);
    if meant == "gpu" {
        lint = lint.if_gpus_are_lost();
    }
    Some(lint.rewrite(name, "Name", meant))
}

fn bad_file<'a>(file: Pair<'a>, cause: &str) -> Lint<'a> {
    Lint::error("device-file", cause).at(file)
}

fn files<'a>(line: &GresLine<'a>) -> Option<Lint<'a>> {
    let file = line.any_file()?;
    let Pair { key, value, .. } = file;
    if line.file.is_some() && line.multiple_files.is_some() {
        let cause = "The line has both File= and MultipleFiles=, which stops slurmd.";
        let said = "fatal: File and MultipleFiles options are mutually exclusive";
        let fix =
            "Keep File= for one file a device, or MultipleFiles= for one device of several files.";
        return Some(bad_file(file, cause).slurm_says(said).fix(fix));
    }
    let count = match Hostlist::parse(value) {
        Ok(list) => list.count(),
        Err(error) => {
            let lint = bad_file(file, &format!("{key}= is malformed: {error}."))
                .slurm_says(format!("fatal: can't parse File={value}"));
            return Some(rewrite_files(lint, file));
        }
    };
    if count > MAX_DEVICES as u64 || count == 0 {
        let cause = format!("{key}= names {count} files, which no node has.");
        let fix = "List the node's device files, as in File=/dev/nvidia[0-7].";
        return Some(bad_file(file, &cause).fix(fix));
    }
    if line.multiple_files.is_some() && count == 1 {
        let lint = bad_file(file, "MultipleFiles= names one file, which stops slurmd.")
            .slurm_says("fatal: MultipleFiles does not contain multiple files. Use File instead")
            .fix(format!("Write File={value}."));
        return Some(lint.edit(TextEdit::rename(file, "File")));
    }
    let paths = paths(value);
    if let Some(path) = paths.iter().find(|path| is_pattern(path)) {
        let cause = format!(
            "Slurm expands only square brackets, so slurmd waits for a file named {path} and then \
             stops."
        );
        let lint = bad_file(file, &cause).slurm_says(format!("{NO_SUCH_FILE} {path}"));
        return Some(rewrite_files(lint, file));
    }
    if line.file.is_none() || !line.is_for("gpu") {
        return None;
    }
    let control = paths.iter().find(|path| is_control_file(path))?;
    let cause = format!(
        "{control} is the driver's file, which every job needs, and Slurm would hand it out as a \
         GPU."
    );
    Some(bad_file(file, &cause).fix("List only the /dev/nvidiaN files."))
}

/// A path that was meant to stand for several, in a notation that Slurm does not expand.
fn is_pattern(path: &str) -> bool {
    let number = path.rsplit_once("/nvidia").map_or("", |(_, number)| number);
    path.contains(['*', '?', ']', '{', '\''])
        || path.bytes().all(|c| c.is_ascii_digit())
        || number.starts_with(|c: char| c.is_ascii_digit())
            && number.contains('-')
            && !number.contains('/')
}

fn is_control_file(path: &str) -> bool {
    let ending = path.rsplit_once("/nvidia").map_or("", |(_, ending)| ending);
    ["ctl", "-uvm", "-uvm-tools", "-modeset"].contains(&ending)
}

fn rewrite_files<'a>(lint: Lint<'a>, file: Pair<'a>) -> Lint<'a> {
    let bare = file.value.replace(['[', ']', '{', '}', '\''], "");
    let bare = bare.replace("..", "-");
    let stem = bare.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-' || c == ',');
    let meant = format!("{stem}[{}]", &bare[stem.len()..]);
    if stem.contains(['*', '?', ',']) || paths(&meant).is_empty() {
        return lint.fix("List the files with a range, as in File=/dev/nvidia[0-7].");
    }
    lint.rewrite(file, file.key, &meant)
}

fn count<'a>(cluster: &ClusterConfig, line: &GresLine<'a>) -> Option<Lint<'a>> {
    let written = line.count?;
    let name = line.name?.value;
    let invalid = format!("fatal: Invalid GRES record for {name}");
    let Some(count) = parse_count(written.value) else {
        let cause = format!("Count={} is no number, which stops slurmd.", written.value);
        let lint = Lint::error("count", cause)
            .slurm_says(format!("{invalid}, invalid count"))
            .fix("Write a whole number, with K, M or G if needed.");
        return Some(lint.at(written));
    };
    let files = line.device_files();
    if files.is_empty() || files.len() as u64 == count || is_shared(name) {
        return None;
    }
    let file = line.any_file()?;
    let cause = format!(
        "Count={count} differs from the {} that {}={} describes, which stops slurmd.",
        libpower::text::count(files.len(), "device"),
        file.key,
        file.value
    );
    let lint = Lint::error("count", cause)
        .at(written)
        .slurm_says(format!("{invalid}, count does not match File value"));
    // slurm.conf tells which of the two was meant.
    let reader = cluster.readers(line.statement).first();
    let node_line = reader.and_then(|node| cluster.line_of(*node));
    let declared = wanted(&node_line.map(gres_items).unwrap_or_default(), name);
    let mut of_type = declared
        .iter()
        .filter(|it| it.kind.as_deref() == type_of(line));
    let count_is_meant = total(&declared) == count || of_type.any(|each| each.count == count);
    if count_is_meant
        && line.file.is_some()
        && let Some(meant) = resized(files, count)
    {
        let fix =
            format!("Write File={meant} if those devices exist; otherwise lower Count= and Gres=.");
        return Some(lint.fix(fix).edit(TextEdit::set_value(file, &meant)));
    }
    let listed = files.len().to_string();
    let lint = lint.fix(format!("Write Count={listed}, or remove Count=."));
    Some(lint.edit(TextEdit::set_value(written, &listed)))
}

fn flags<'a>(line: &GresLine<'a>) -> Option<Lint<'a>> {
    let [other, .., "no_gpu_env"] = env_flags(line)[..] else {
        return None;
    };
    let cause = format!("Flags= has both no_gpu_env and {other}, which stops slurmd.");
    let said = "fatal: Flags contains \"no_gpu_env\", which must be mutually exclusive to all \
                other GRES env flags";
    let fix = format!("Keep either no_gpu_env or {other}.");
    let lint = Lint::error("env-flags", cause).at(line.flags);
    Some(lint.slurm_says(said).fix(fix))
}

/// The flags of a line that choose a job's environment variables.
pub fn env_flags(line: &GresLine) -> Vec<&'static str> {
    let flags = line.flags.map_or("", |flags| flags.value).to_lowercase();
    Vec::from_iter(ENV_FLAGS.into_iter().filter(|flag| flags.contains(flag)))
}

fn links<'a>(line: &GresLine<'a>) -> Option<Lint<'a>> {
    let links = line.links?.value;
    if link_position(links).is_some() {
        return None;
    }
    let cause = format!(
        "Links={links} is not a list of link counts with one -1 for the GPU itself, so slurmd \
         ignores it."
    );
    let lint = Lint::warning("links", cause)
        .slurm_says("gres.conf: Ignoring invalid Links")
        .fix("Write one number for each GPU, as in Links=-1,2,0,0, or remove Links=.");
    Some(lint.at(line.links))
}
