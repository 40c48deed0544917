//! The four hooks and PrologFlags.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gres_check::rules::{Finding, Severity};
use slurm::conf::syntax::Pair;
use slurm::files::{matching_files, read_source};

use super::CheckResult;
use super::site::Installation;
use crate::hook::PROGRAM;

const NAME: &str = "hooks";
const RECONFIGURE: &str = "then run `scontrol reconfigure`.";

/// Each hook, and what is lost without it.
const HOOKS: [(&str, &str); 4] = [
    (
        "PrologSlurmctld",
        "jobs get no budget and policy is not checked before they start",
    ),
    ("Prolog", "no profile or limit is applied"),
    ("Epilog", "GPUs keep a job's settings after it ends"),
    ("EpilogSlurmctld", "jobs' groups end late"),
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
    let faults = HOOKS.map(|(key, loss)| hook_fault(site, key, loss));
    let findings = faults.into_iter().flatten().chain(flags_fault(site));
    CheckResult::new(NAME, "all four hooks and PrologFlags are set", findings)
}

/// The programs that a hook's value names on this machine. Prolog and Epilog take wildcards.
fn programs(hook: Pair) -> Vec<PathBuf> {
    matching_files(Path::new("/"), hook.value)
}

/// The hook program on this machine, if slurm.conf names it directly.
pub fn installed_program(site: &Installation) -> Option<PathBuf> {
    let lines = HOOKS.iter().flat_map(|(key, _)| site.all_settings(key));
    let mut paths = lines.flat_map(programs).flat_map(std::fs::canonicalize);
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
            lines.any(|line| line.contains(PROGRAM) && !line.trim_start().starts_with('#'))
        })
}

fn is_script(path: &Path) -> bool {
    read_source(path).is_ok_and(|source| source.text.starts_with("#!"))
}

fn hook_fault(site: &Installation, key: &str, loss: &str) -> Option<Finding> {
    for line in site.all_settings(key) {
        let Some(path) = programs(line).into_iter().find(|path| runs_gpupower(path)) else {
            continue;
        };
        if path.metadata().is_ok_and(|file| file.mode() & 0o111 == 0) {
            let message = format!("{key} is {}, which is not executable.", path.display());
            let fix = format!("Run `chmod 755 {}`.", path.display());
            return Some(Finding::error(NAME, message, fix).at(line));
        }
        return not_in_force(site, key, loss, line);
    }
    not_set_up(site, key, loss)
}

/// No line of the hook is known to run gpupower.
fn not_set_up(site: &Installation, key: &str, loss: &str) -> Option<Finding> {
    let program =
        installed_program(site).unwrap_or_else(|| super::prefix().join("sbin").join(PROGRAM));
    let program = program.display();
    let set_it = format!("Write {key}={program} in slurm.conf, {RECONFIGURE}");
    let lines = site.all_settings(key);
    let named = lines.iter().find(|line| line.value.ends_with(PROGRAM));
    let Some(&line) = named.or(lines.last()) else {
        return Some(Finding {
            file: Some(site.slurm_conf.clone()),
            ..Finding::error(NAME, format!("{key} is not set, so {loss}."), set_it)
        });
    };
    let runs_here = if key.ends_with("Slurmctld") {
        site.is_controller()
    } else {
        site.local_node.is_some()
    };
    let mut present = Vec::from_iter(lines.iter().flat_map(|line| programs(*line)));
    present.retain(|path| path.exists());
    let value = line.value;
    let finding = if named.is_some() && !runs_here {
        return None;
    } else if runs_here && (named.is_some() || present.is_empty()) {
        let message = format!("{key} is {value}, which does not exist on this machine.");
        let fix = format!("Install {PROGRAM} there, or correct the path.");
        Finding::error(NAME, message, fix)
    } else if present.is_empty() {
        let message = format!(
            "{key} is {value}, which is not on this machine, so it is not known to run {PROGRAM}."
        );
        let fix = "Run `gpupower doctor` on the machine that runs this hook.";
        Finding::new(Severity::Advice, NAME, message, fix)
    } else if present.iter().any(|path| is_script(path)) {
        let message = format!(
            "{key} is the script {value}, which does not mention {PROGRAM}. Unless it calls it \
             some other way, {loss}."
        );
        let fix = format!(
            "Call {program} from it, or from Slurm 24.05 add a second line {key}={program}."
        );
        Finding::warning(NAME, message, fix)
    } else {
        let message = format!("{key} is {value}, not {PROGRAM}, so {loss}.");
        Finding::error(NAME, message, set_it)
    };
    Some(finding.at(line))
}

/// `line` is right, but the running controller may not have it.
fn not_in_force(site: &Installation, key: &str, loss: &str, line: Pair) -> Option<Finding> {
    let running = site.running_values(key)?;
    if running.contains(&line.value) {
        return None;
    }
    let (cause, fix) = match site.all_settings(key)[..] {
        [_, .., last] if running == [last.value] => (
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
    const IMPLY_ALLOC: [&str; 3] = ["Contain", "X11", "RunInJob"];
    flags.split(',').any(|set| set.eq_ignore_ascii_case(flag))
        || flag == "Alloc" && IMPLY_ALLOC.iter().any(|other| has_flag(flags, other))
}

fn is_flag_on(site: &Installation, written: &str, flag: &str) -> bool {
    let Some(running) = site.running_values("PrologFlags") else {
        return has_flag(written, flag);
    };
    has_flag(&running.join(","), flag)
        && (has_flag(written, flag) || flag == "Alloc" && has_flag(written, "DeferBatch"))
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
    let fix = format!("Write PrologFlags={flags} in slurm.conf, {RECONFIGURE}");
    Some(Finding::error(NAME, message, fix).at(line))
}
