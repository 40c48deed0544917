//! How gpupower-hook joins a site's own program as one of Slurm's hooks.

use std::path::{Path, PathBuf};

use gres_check::TextEdit;
use host::config::DEFAULT_PATH;
use slurm::conf::syntax::Pair;

use super::edits::{absolute, set_value, source};
use super::site::Installation;
use crate::hook::PROGRAM;

/// One of the four hooks.
#[derive(Clone, Copy)]
pub struct Hook {
    pub key: &'static str,
    /// What is lost without it.
    pub loss: &'static str,
}

impl Hook {
    pub fn is_on_controller(self) -> bool {
        self.key.ends_with("Slurmctld")
    }

    fn is_prolog(self) -> bool {
        self.key.starts_with("Prolog")
    }

    /// Before 24.05, only the last of a hook's lines counts. A node may be older than its controller.
    pub fn takes_several_lines(self, site: &Installation) -> bool {
        let release = if self.is_on_controller() {
            site.release()
        } else {
            site.oldest_release()
        };
        release.is_some_and(|release| release.at_least(24, 5))
    }

    /// Where the script goes that stands in for the program.
    pub fn script_path(self, site: &Installation) -> PathBuf {
        absolute(
            site.slurm_conf
                .with_file_name(format!("gpupower-{}", self.key.to_lowercase())),
        )
    }
}

/// What has to be done, in words and as edits.
pub struct Remedy {
    pub fix: String,
    pub edits: Vec<TextEdit>,
}

/// A path as one word of a script, in which wildcards still expand.
fn shell_word(path: &Path) -> String {
    let mut word = String::new();
    for letter in path.to_string_lossy().chars() {
        if letter.is_ascii() && !letter.is_alphanumeric() && !"/._-*?[]!".contains(letter) {
            word.push('\\');
        }
        word.push(letter);
    }
    word
}

/// The site's program runs as Slurm ran it: the first failure ends it, and a wildcard goes in reverse order.
fn site_lines(program: &Path) -> String {
    let word = shell_word(program);
    if word.contains(['*', '?', '[']) {
        return format!(
            "set --\nfor program in {word}; do set -- \"$program\" \"$@\"; done\n\
             for program; do \"$program\" || exit; done\n"
        );
    }
    format!("{word} || exit\n")
}

/// The site's prolog comes first, so that any limit it sets counts as the site's. Its epilog comes last, so that
/// the GPUs are put back even if it fails.
fn script(site: &Installation, hook: Hook, program: &Path, own: Option<Pair>) -> String {
    let program = shell_word(program);
    let mut ours = format!("[ ! -x {program} ] || {program}");
    if site.config.path != Path::new(DEFAULT_PATH) {
        ours += &format!(
            " --config {}",
            shell_word(&absolute(site.config.path.clone()))
        );
    }
    let own = own.map(|line| {
        site_lines(&absolute(
            site.slurm_conf.with_file_name("").join(line.value),
        ))
    });
    let (key, own) = (hook.key, own.unwrap_or_default());
    let head =
        format!("#!/bin/sh\n# Slurm's {key}. It also works on a machine without gpupower.\n");
    if hook.is_prolog() {
        format!("{head}{own}{ours}\n")
    } else {
        format!("{head}{ours}\n{own}")
    }
}

/// Adds gpupower's `program` to a hook. `own` is the site's last line for it, if there is one.
pub fn join(site: &Installation, hook: Hook, program: &Path, own: Option<Pair>) -> Remedy {
    let key = hook.key;
    let replaced = own.filter(|_| !hook.takes_several_lines(site));
    if let Some(line) = replaced
        && site.is_configless()
        && !line.value.starts_with('/')
    {
        // slurmctld hands out only the scripts that slurm.conf names.
        let fix = format!("Call {} from {}.", program.display(), line.value);
        return Remedy {
            fix,
            edits: Vec::new(),
        };
    }
    let mut edits = Vec::new();
    let mut named = program.to_owned();
    // Slurm gives a hook neither arguments nor GPUPOWER_CONF.
    if replaced.is_some() || site.config.path != Path::new(DEFAULT_PATH) {
        named = hook.script_path(site);
        let file = source(&named);
        let text = script(site, hook, program, replaced);
        edits.push(TextEdit::new(&file, 0..file.text.len(), &text));
    }
    let line = format!("{key}={}", named.display());
    let all = site.all_settings(key);
    let fix = match (own, all.first()) {
        (Some(own), _) if replaced.is_some() => {
            // After an upgrade of Slurm, the lines that the script takes over would run a second time.
            let earlier = all.iter().rev().skip(1);
            let taken = earlier.filter(|it| it.value == own.value || it.value.ends_with(PROGRAM));
            edits.extend(taken.map(|it| TextEdit::remove(*it)));
            edits.extend(set_value(site, key, &named.to_string_lossy()));
            format!(
                "Before Slurm 24.05 only one {key} line counts, so write {line}, a script that \
                 calls both {} and {PROGRAM}.",
                own.value
            )
        }
        (Some(own), Some(first)) => {
            edits.push(if hook.is_prolog() {
                TextEdit::insert_after(own.statement, &line)
            } else {
                TextEdit::insert_before(first.statement, &line)
            });
            format!("Add the line {line} beside yours in slurm.conf.")
        }
        _ => {
            edits.extend(set_value(site, key, &named.to_string_lossy()));
            format!("Write {line} in slurm.conf.")
        }
    };
    Remedy { fix, edits }
}
