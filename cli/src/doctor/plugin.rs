//! Whether Slurm loads the plugin.

use std::path::{Path, PathBuf};

use gres_check::TextEdit;
use gres_check::rules::{Finding, Severity, SourceLine};
use host::config::Config;
use slurm::files::{matching_files, read_source};
use slurm::version::SlurmVersion;

use super::CheckResult;
use super::edits::{absolute, source};
use super::site::Installation;

const NAME: &str = "plugin";
/// How a disabled plugin's help for each option starts.
const DISABLED_HELP: &str = "Has no effect, because the gpupower plugin";
const MAX_INCLUDE_DEPTH: usize = 4;

/// The words of a line of plugstack.conf.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let code = line.split('#').next().unwrap_or_default();
    code.split_whitespace()
}

/// The lines that name the plugin. Unlike slurm.conf, plugstack.conf includes by wildcard.
fn entries(file: &Path, depth: usize) -> Vec<SourceLine> {
    let Ok(source) = read_source(file) else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for (text, line) in source.text.lines().zip(1..) {
        match Vec::from_iter(words(text))[..] {
            ["include", pattern, ..] if depth < MAX_INCLUDE_DEPTH => {
                let included = matching_files(file.parent().unwrap_or(Path::new("")), pattern);
                found.extend(included.iter().flat_map(|file| entries(file, depth + 1)));
            }
            [_, library, ..] if is_our_library(library) => found.push(SourceLine {
                file: file.to_owned(),
                line,
                text: text.to_owned(),
            }),
            _ => {}
        }
    }
    found
}

fn is_our_library(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    name.contains("gpupower")
}

pub fn plugstack_path(site: &Installation) -> PathBuf {
    let setting = site.setting("PlugStackConfig");
    let name = setting.map_or("plugstack.conf", |path| path.value);
    site.slurm_conf.with_file_name("").join(name)
}

fn not_listed(site: &Installation, plugstack: PathBuf) -> Finding {
    let message = format!(
        "{} does not list the plugin, so srun and sbatch do not know --gpu-power-profile.",
        plugstack.display()
    );
    let library = super::installed("lib/slurm", "libspank_gpupower.so");
    let mut line = format!("required {}", library.display());
    // A config that the plugin is told of has to exist.
    if site.config.path.exists() {
        line += &format!(" config={}", absolute(site.config.path.clone()).display());
    }
    let fix = format!("Add this line to it, wherever srun, sbatch, salloc or slurmd runs: {line}");
    Finding {
        edits: vec![TextEdit::append(&source(&plugstack), &line)],
        file: Some(plugstack),
        ..Finding::error(NAME, message, fix)
    }
}

pub fn check(site: &Installation) -> CheckResult {
    let plugstack = plugstack_path(site);
    let entries = entries(&plugstack, 0);
    let Some(entry) = entries.first() else {
        return CheckResult::failed(not_listed(site, plugstack));
    };
    let mut findings: Vec<Finding> = loading_fault(site, entry).into_iter().collect();
    if let Some(path) = words(&entry.text).find_map(|word| word.strip_prefix("config="))
        && let Err(why) = Config::load(Some(Path::new(path)))
    {
        let message = format!("The plugin cannot use its config: {why}");
        let fix =
            "Point config= at the gpupower.toml that the hooks read, and let every user read it.";
        findings.push(Finding::error(NAME, message, fix));
    }
    if words(&entry.text).next() == Some("optional") {
        let message = "The plugin is optional, so if it stops loading after an upgrade, jobs go \
                       on without it and nobody is told.";
        let fix = "Write required in place of optional.";
        findings.push(Finding::new(Severity::Advice, NAME, message, fix));
    }
    let repeated = entries.get(1).map(|again| {
        let message = "The plugin is listed twice, so its options collide.";
        Finding::error(NAME, message, "Remove this line.").on(again.clone())
    });
    let findings = findings.into_iter().map(|it| it.on(entry.clone()));
    let findings = findings.chain(repeated).chain(newer_release(site));
    let detail = "sbatch loads it and offers --gpu-power-profile";
    CheckResult::new(NAME, detail, findings)
}

fn newer_release(site: &Installation) -> Option<Finding> {
    let sbatch = site.slurm.run("sbatch", &["--version"]).unwrap_or_default();
    let controller = site.running_values("SLURM_VERSION").unwrap_or_default();
    for (program, text) in [("sbatch", sbatch), ("slurmctld", controller.concat())] {
        if let Ok(version) = text.parse::<SlurmVersion>()
            && version.is_newer_than_known()
        {
            let SlurmVersion { year, month, .. } = SlurmVersion::NEWEST;
            let message = format!(
                "{program} is from Slurm {version}, and the newest release that this gpupower \
                 knows is {year}.{month:02}."
            );
            let fix = "Upgrade gpupower. Until then, check a test job with `gpupower job`; if the \
                       plugin disturbs jobs, add the word disabled to its line in plugstack.conf.";
            return Some(Finding::warning(NAME, message, fix));
        }
    }
    None
}

fn disabled(entry: &SourceLine) -> Finding {
    if words(&entry.text).skip(2).any(|word| word == "disabled") {
        let message = "The plugin is disabled, so the GPU power options have no effect.";
        return Finding::warning(NAME, message, "Remove the word disabled from this line.");
    }
    let message = "The plugin has disabled itself, because this Slurm lacks a function that it \
                   needs. The GPU power options have no effect.";
    let fix = "Upgrade gpupower. `srun --test-only --gpu-power-strict true` names the function.";
    Finding::error(NAME, message, fix)
}

/// Slurm's own client is the judge: it lists a plugin's options only once it has loaded it.
fn loading_fault(site: &Installation, entry: &SourceLine) -> Option<Finding> {
    let library = Path::new(words(&entry.text).nth(1)?);
    if library.is_absolute() && !library.exists() {
        let message = format!("The plugin {} does not exist.", library.display());
        let fix = "Install libspank_gpupower.so there, or correct the path.";
        return Some(Finding::error(NAME, message, fix));
    }
    let why = match site.slurm.run("sbatch", &["--help"]) {
        Ok(help) if help.contains("--gpu-power-profile") => {
            // Slurm wraps the help to the terminal's width.
            let help = Vec::from_iter(help.split_whitespace()).join(" ");
            if help.contains(DISABLED_HELP) {
                return Some(disabled(entry));
            }
            return None;
        }
        Ok(_) => "sbatch --help does not list --gpu-power-profile".to_owned(),
        Err(failure) => failure.to_string(),
    };
    let fix = "Check that the file is gpupower's plugin for this machine and readable by all. If \
               Slurm calls its version incompatible, rebuild it with GPUPOWER_SLURM_RELEASE set \
               to this Slurm's release.";
    let message = format!("The plugin does not load on this Slurm: {why}");
    Some(Finding::error(NAME, message, fix))
}
