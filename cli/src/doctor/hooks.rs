//! The four hooks and PrologFlags.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gres_check::rules::{Finding, Severity};
use slurm::conf::syntax::Pair;
use slurm::files::{matching_files, read_source};

use super::site::Site;
use super::{Check, at, error, finding};

const NAME: &str = "hooks";
pub const PROGRAM: &str = "gpupower-hook";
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

pub fn check(site: &Site) -> Check {
    let mut findings: Vec<Finding> = HOOKS
        .iter()
        .filter_map(|(key, loss)| hook_fault(site, key, loss))
        .collect();
    findings.extend(flags_fault(site));
    Check::new(NAME, "all four hooks and PrologFlags are set", findings)
}

/// The programs that a hook's value names on this machine. Prolog and Epilog take wildcards.
fn programs(hook: Pair) -> Vec<PathBuf> {
    matching_files(Path::new("/"), hook.value)
}

/// The hook program on this machine, if slurm.conf names it directly.
pub fn installed_program(site: &Site) -> Option<PathBuf> {
    let named = HOOKS
        .iter()
        .flat_map(|(key, _)| site.all_settings(key))
        .flat_map(programs);
    named
        .filter_map(|path| path.canonicalize().ok())
        .find(|path| path.ends_with(PROGRAM))
}

/// The program itself under any name, or a script that calls it.
fn runs_gpupower(path: &Path) -> bool {
    let is_named = |path: PathBuf| path.ends_with(PROGRAM);
    let calls = |text: String| {
        text.lines()
            .any(|line| line.contains(PROGRAM) && !line.trim_start().starts_with('#'))
    };
    path.is_file()
        && (path.canonicalize().is_ok_and(is_named)
            || read_source(path).is_ok_and(|source| calls(source.text)))
}

fn hook_fault(site: &Site, key: &str, loss: &str) -> Option<Finding> {
    let program =
        installed_program(site).unwrap_or_else(|| super::prefix().join("sbin").join(PROGRAM));
    let set_it = format!(
        "Write {key}={} in slurm.conf, {RECONFIGURE}",
        program.display()
    );
    let lines = site.all_settings(key);
    let Some(last) = lines.last().copied() else {
        return Some(Finding {
            file: Some(site.slurm_conf.clone()),
            ..error(NAME, format!("{key} is not set, so {loss}."), set_it)
        });
    };
    let runs_here = if key.ends_with("Slurmctld") {
        site.is_controller()
    } else {
        site.local_node.is_some()
    };
    let ours = lines.iter().find_map(|line| {
        Some((
            *line,
            programs(*line)
                .into_iter()
                .find(|path| runs_gpupower(path))?,
        ))
    });
    let Some((line, path)) = ours else {
        let present: Vec<PathBuf> = lines
            .iter()
            .flat_map(|line| programs(*line))
            .filter(|path| path.exists())
            .collect();
        let named = lines.iter().find(|line| line.value.ends_with(PROGRAM));
        let call_it = format!(
            "Call {} from it, or from Slurm 24.05 add a second line {key}={0}.",
            program.display()
        );
        let is_script =
            |path: &PathBuf| read_source(path).is_ok_and(|source| source.text.starts_with("#!"));
        let fault = if named.is_some() && !runs_here {
            return None;
        } else if runs_here && (named.is_some() || present.is_empty()) {
            error(
                NAME,
                format!(
                    "{key} is {}, which does not exist on this machine.",
                    named.unwrap_or(&last).value
                ),
                format!("Install {PROGRAM} there, or correct the path."),
            )
        } else if present.is_empty() {
            let message = format!(
                "{key} is {}, which is not on this machine, so it is not known to run {PROGRAM}.",
                last.value
            );
            finding(
                Severity::Advice,
                NAME,
                message,
                "Run `gpupower doctor` on the machine that runs this hook.",
            )
        } else if present.iter().any(is_script) {
            finding(
                Severity::Warning,
                NAME,
                format!(
                    "{key} is the script {}, which does not mention {PROGRAM}. Unless it calls it \
                     some other way, {loss}.",
                    last.value
                ),
                call_it,
            )
        } else {
            error(
                NAME,
                format!("{key} is {}, not {PROGRAM}, so {loss}.", last.value),
                set_it,
            )
        };
        return Some(fault.at(named.copied().unwrap_or(last)));
    };
    if path
        .metadata()
        .is_ok_and(|file| file.permissions().mode() & 0o111 == 0)
    {
        return Some(
            error(
                NAME,
                format!("{key} is {}, which is not executable.", path.display()),
                format!("Run `chmod 755 {}`.", path.display()),
            )
            .at(line),
        );
    }
    let running = site.running_values(key)?;
    (!running.contains(&line.value)).then(|| {
        let (cause, fix) = match lines.len() > 1 && running == [last.value] {
            true => (
                "Before Slurm 24.05 only the last line counts",
                format!("Keep one {key} line, with a script that calls both programs."),
            ),
            false => (
                "It has not read this slurm.conf",
                "Run `scontrol reconfigure`, or restart slurmctld and slurmd.".to_owned(),
            ),
        };
        error(
            NAME,
            format!(
                "The running controller has {key}={}, so {loss}. {cause}.",
                running.join(",")
            ),
            fix,
        )
        .at(line)
    })
}

fn flags_fault(site: &Site) -> Option<Finding> {
    let line = site.setting("PrologFlags");
    let written = line.map_or("", |line| line.value);
    // Slurm turns Alloc on with any of these, and shows that in its own value.
    let implies_alloc = ["Contain", "X11", "RunInJob"];
    let has = |flags: &str, flag: &str| {
        let is_set = |flag: &str| flags.split(',').any(|set| set.eq_ignore_ascii_case(flag));
        is_set(flag) || flag == "Alloc" && implies_alloc.into_iter().any(is_set)
    };
    let running = site
        .running_values("PrologFlags")
        .map(|values| values.join(","));
    let is_on = |flag: &str| match &running {
        Some(running) => {
            has(running, flag)
                && (has(written, flag) || flag == "Alloc" && has(written, "DeferBatch"))
        }
        None => has(written, flag),
    };
    let (missing, losses): (Vec<&str>, Vec<&str>) =
        FLAGS.into_iter().filter(|(flag, _)| !is_on(flag)).unzip();
    if missing.is_empty() {
        return None;
    }
    let kept = written.split(',').filter(|flag| !flag.is_empty());
    let value: Vec<&str> = kept
        .chain(missing.iter().copied().filter(|flag| !has(written, flag)))
        .collect();
    let message = format!(
        "PrologFlags lacks {}, so {}.",
        missing.join(" and "),
        losses.join(", and ")
    );
    Some(at(
        error(
            NAME,
            message,
            format!(
                "Write PrologFlags={} in slurm.conf, {RECONFIGURE}",
                value.join(",")
            ),
        ),
        line,
    ))
}
