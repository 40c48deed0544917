//! `gpupower gres check` on files, as a config repository's CI runs it.

#![allow(clippy::unwrap_used)]

mod cases;
mod pasted;
mod patches;
mod refusals;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// A folder of files, and the options that name them.
struct Site {
    folder: TempDir,
    options: Vec<String>,
}

impl Site {
    /// Reads files from one text, each after a line `-- NAME`. The files `NODE.smi`, `NODE.slurmd`
    /// and `scontrol` are passed as evidence, and `version` holds the release.
    fn new(text: &str) -> Site {
        let mut site = Site {
            folder: TempDir::new().unwrap(),
            options: Vec::new(),
        };
        for part in format!("\n{text}").split("\n-- ").skip(1) {
            let (name, body) = part.split_once('\n').unwrap_or((part, ""));
            site.write(name, format!("{body}\n"));
            site.options
                .extend(match name.split_once('.').unwrap_or((name, "")) {
                    (node, "smi") => Some(format!("--nvidia-smi={node}={name}")),
                    (node, "slurmd") => Some(format!("--slurmd-g={node}={name}")),
                    ("scontrol", _) => Some(format!("--scontrol-nodes={name}")),
                    ("version", _) => Some(format!("--slurm-version={}", body.trim())),
                    _ => None,
                });
        }
        site
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path().join(name)).unwrap()).into_owned()
    }

    fn check(&self, more: &[&str]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpupower"));
        command.current_dir(self.path()).env_clear();
        command.args(["gres", "check", "--slurm-conf", "slurm.conf"]);
        command.args(&self.options).args(more).output().unwrap()
    }

    fn findings(&self, more: &[&str]) -> Vec<Value> {
        let output = self.check(&[more, &["--json"]].concat());
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        let findings = answer["findings"]
            .as_array()
            .unwrap_or_else(|| panic!("{answer}"))
            .clone();
        let has_error = findings
            .iter()
            .any(|finding| finding["severity"] == "error");
        assert_eq!(output.status.code(), Some(i32::from(has_error)));
        findings
    }

    /// Each finding as `SEVERITY KIND NODES FILE:LINE`.
    fn verdicts(&self) -> Vec<String> {
        let verdict = |finding: &Value| {
            assert_ne!(finding["fix"], "", "{finding}");
            let [severity, kind, nodes, file] = ["severity", "kind", "nodes", "file"]
                .map(|key| finding[key].as_str().unwrap_or("-"));
            format!("{severity} {kind} {nodes} {file}:{}", finding["line"])
        };
        self.findings(&[]).iter().map(verdict).collect()
    }

    /// Applies `--diff` with patch, once git has said that it would apply it too.
    fn apply_patch(&self) {
        let diff = self.check(&["--diff"]).stdout;
        for tool in [
            &["git", "apply", "--check"][..],
            &["patch", "-p1", "--silent", "--fuzz=0"],
        ] {
            let mut command = Command::new(tool[0]);
            command.args(&tool[1..]).current_dir(self.path());
            let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
            child.stdin.take().unwrap().write_all(&diff).unwrap();
            assert!(
                child.wait().unwrap().success(),
                "{tool:?}\n{}",
                String::from_utf8_lossy(&diff)
            );
        }
    }
}
