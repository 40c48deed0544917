//! The four hooks and PrologFlags.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gres_check::rules::{Finding, Severity};
use slurm::conf::syntax::Pair;
use slurm::files::{matching_files, read_source};

use super::CheckResult;
use super::edits::set_key;
use super::hook_lines::{Hook, Remedy, join};
use super::site::Installation;
use crate::hook::PROGRAM;

const NAME: &str = "hooks";

pub const HOOKS: [Hook; 4] = [
    Hook {
        key: "PrologSlurmctld",
        loss: "jobs get no budget and policy is not checked before they start",
    },
    Hook {
        key: "Prolog",
        loss: "no profile or limit is applied",
    },
    Hook {
        key: "Epilog",
        loss: "GPUs keep a job's settings after it ends",
    },
    Hook {
        key: "EpilogSlurmctld",
        loss: "jobs' groups end late",
    },
];
const FLAGS: [(&str, &str); 2] = [
    (
        "Alloc",
        "Prolog gets the options of a job's first step and not of the job",
    ),
    (
        "DeferBatch",
        "a batch script can start before every node has applied its settings",
    ),
];

pub fn check(site: &Installation) -> CheckResult {
    let faults = HOOKS.map(|hook| hook_fault(site, hook));
    let findings = faults.into_iter().flatten().chain(flags_fault(site));
    CheckResult::new(NAME, "all four hooks and PrologFlags are set", findings)
}

/// The programs that a hook's value names on this machine. Prolog and Epilog take wildcards.
fn programs(site: &Installation, line: Pair) -> Vec<PathBuf> {
    let folder = site.slurm_conf.with_file_name("");
    if line.is("Prolog") || line.is("Epilog") {
        return matching_files(&folder, line.value);
    }
    vec![folder.join(line.value)]
}

/// The hook program on this machine, if slurm.conf names it directly.
pub fn installed_program(site: &Installation) -> Option<PathBuf> {
    let lines = HOOKS.iter().flat_map(|hook| site.all_settings(hook.key));
    let mut paths = lines
        .flat_map(|line| programs(site, line))
        .flat_map(std::fs::canonicalize);
    paths.find(|path| path.ends_with(PROGRAM))
}

/// The program itself under any name, or a script that calls it.
fn runs_gpupower(path: &Path) -> bool {
    if !path.is_file() {
        return false;
    }
    path.canonicalize()
        .is_ok_and(|real| real.ends_with(PROGRAM))
        || read_source(path).is_ok_and(|script| {
            let mut lines = script.text.lines();
            lines.any(|line| {
                let words = line.split_whitespace();
                let mut code = words.take_while(|word| !word.starts_with('#'));
                code.any(|word| word.contains(PROGRAM))
            })
        })
}

fn is_script(path: &Path) -> bool {
    read_source(path).is_ok_and(|source| source.text.starts_with("#!"))
}

fn hook_fault(site: &Installation, hook: Hook) -> Option<Finding> {
    let Hook { key, loss } = hook;
    let mut lines = site.all_settings(key);
    lines.retain(|line| !line.value.is_empty());
    let path_of = |line: &Pair| {
        programs(site, *line)
            .into_iter()
            .find(|path| runs_gpupower(path))
    };
    let Some((line, path)) = lines
        .iter()
        .rev()
        .find_map(|line| Some((*line, path_of(line)?)))
    else {
        return not_set_up(site, hook, &lines);
    };
    if path.metadata().is_ok_and(|file| file.mode() & 0o111 == 0) {
        let message = format!("{key} is {}, which is not executable.", path.display());
        let fix = format!("Run `chmod 755 {}`.", path.display());
        return Some(Finding::error(NAME, message, fix).at(line));
    }
    if path.ends_with(PROGRAM)
        && !hook.takes_several_lines(site)
        && let Some(own) = lines.iter().rfind(|line| path_of(line).is_none())
    {
        let lost = if lines.last().is_some_and(|last| last.value == own.value) {
            loss.to_owned()
        } else {
            format!("{} does not run", own.value)
        };
        let message = format!("Before Slurm 24.05 only the last line counts for {key}, so {lost}.");
        return Some(remedied(site, hook, Some(*own), Severity::Error, message));
    }
    not_in_force(site, hook, line)
}

fn remedied(
    site: &Installation,
    hook: Hook,
    own: Option<Pair>,
    severity: Severity,
    message: String,
) -> Finding {
    let program = installed_program(site).unwrap_or_else(|| super::installed("sbin", PROGRAM));
    let Remedy { fix, edits } = join(site, hook, &program, own);
    let file = Some(site.slurm_conf.clone());
    Finding {
        file,
        edits,
        ..Finding::new(severity, NAME, message, fix)
    }
    .at(own)
}

/// None of the hook's lines is known to run gpupower.
fn not_set_up(site: &Installation, hook: Hook, lines: &[Pair]) -> Option<Finding> {
    let Hook { key, loss } = hook;
    let named = lines.iter().find(|line| line.value.ends_with(PROGRAM));
    let Some(&line) = named.or(lines.last()) else {
        let message = format!("{key} is not set, so {loss}.");
        return Some(remedied(site, hook, None, Severity::Error, message));
    };
    let runs_here = if hook.is_on_controller() {
        site.is_controller()
    } else {
        site.local_node.is_some()
    };
    let mut present = Vec::from_iter(lines.iter().flat_map(|line| programs(site, *line)));
    present.retain(|path| path.exists());
    let value = line.value;
    let (severity, message) = if named.is_some() && !runs_here {
        return None;
    } else if runs_here && (named.is_some() || present.is_empty()) {
        let message = format!("{key} is {value}, which does not exist on this machine.");
        let fix = "Install it there, or correct the path.";
        return Some(Finding::error(NAME, message, fix).at(line));
    } else if present.is_empty() {
        let message = format!(
            "{key} is {value}, which is not on this machine, so it is not known to run {PROGRAM}. \
             `gpupower doctor` can tell on the machine that runs this hook."
        );
        (Severity::Advice, message)
    } else if present.iter().any(|path| is_script(path)) {
        let message = format!(
            "{key} is the script {value}, which does not mention {PROGRAM}. Unless it calls it \
             some other way, {loss}."
        );
        (Severity::Warning, message)
    } else {
        (
            Severity::Error,
            format!("{key} is {value}, not {PROGRAM}, so {loss}."),
        )
    };
    Some(remedied(site, hook, Some(line), severity, message))
}

/// `line` is right, but the running controller may not have it.
fn not_in_force(site: &Installation, Hook { key, loss }: Hook, line: Pair) -> Option<Finding> {
    let running = site.running_values(key)?;
    if running.contains(&line.value) {
        return None;
    }
    let (cause, fix) = match site.all_settings(key)[..] {
        [_, .., last] if running == [last.value] && last.value != line.value => (
            "Before Slurm 24.05 only the last line counts",
            format!("Keep one {key} line, with a script that calls both programs."),
        ),
        _ => (
            "It has not read this slurm.conf",
            "Run `scontrol reconfigure`, or restart slurmctld and slurmd.".to_owned(),
        ),
    };
    let running = running.join(",");
    let message = format!("The running controller has {key}={running}, so {loss}. {cause}.");
    Some(Finding::error(NAME, message, fix).at(line))
}

fn has_flag(flags: &str, flag: &str) -> bool {
    // Slurm turns Alloc on with any of these.
    const IMPLY_ALLOC: [&str; 6] = [
        "Contain",
        "X11",
        "RunInJob",
        "DeferBatch",
        "NoHold",
        "ForceRequeueOnFail",
    ];
    flags.split(',').any(|set| set.eq_ignore_ascii_case(flag))
        || flag == "Alloc" && IMPLY_ALLOC.iter().any(|other| has_flag(flags, other))
}

fn is_flag_on(site: &Installation, written: &str, flag: &str) -> bool {
    let Some(running) = site.running_values("PrologFlags") else {
        return has_flag(written, flag);
    };
    has_flag(&running.join(","), flag) && has_flag(written, flag)
}

fn flags_fault(site: &Installation) -> Option<Finding> {
    let line = site.setting("PrologFlags");
    let written = line.map_or("", |line| line.value);
    let (missing, losses): (Vec<&str>, Vec<&str>) = FLAGS
        .into_iter()
        .filter(|(flag, _)| !is_flag_on(site, written, flag))
        .unzip();
    if missing.is_empty() {
        return None;
    }
    let mut flags = Vec::from_iter(written.split(',').filter(|flag| !flag.is_empty()));
    flags.extend(missing.iter().filter(|flag| !has_flag(written, flag)));
    let flags = flags.join(",");
    let (missing, losses) = (missing.join(" and "), losses.join(", and "));
    let message = format!("PrologFlags lacks {missing}, so {losses}.");
    let finding = Finding::error(NAME, message, "Run `scontrol reconfigure`.");
    if flags == written {
        return Some(finding.at(line));
    }
    Some(set_key(site, finding, "PrologFlags", &flags))
}
