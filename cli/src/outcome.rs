//! How a command ends: what it prints, and its exit status.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use serde::Serialize;

/// A command's answer, in both of its forms.
pub struct Outcome {
    text: String,
    json: serde_json::Result<String>,
    faults: bool,
}

impl Outcome {
    pub fn new(json: &impl Serialize, text: String) -> Outcome {
        Outcome {
            text,
            json: serde_json::to_string_pretty(json),
            faults: false,
        }
    }

    /// Makes the exit status 1 if the command was refused or found faults.
    pub fn with_faults(self, faults: bool) -> Outcome {
        Outcome { faults, ..self }
    }
}

/// Why a command has no answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// Exit status 1.
    #[error("{0}")]
    Refused(String),
    /// Bad usage or unreadable input: exit status 2.
    #[error("{0}")]
    BadInput(String),
}

impl Failure {
    pub fn bad_input(error: impl Display) -> Failure {
        Failure::BadInput(error.to_string())
    }
}

pub fn finish(result: Result<Outcome, Failure>, json: bool) -> ExitCode {
    match result.and_then(|outcome| print(outcome, json)) {
        Ok(code) => code,
        Err(failure) => {
            eprintln!("gpupower: {failure}");
            if json {
                let status =
                    serde_json::json!({"status": {"ok": false, "diag_msg": failure.to_string()}});
                // The failure is on standard error already.
                let _ = writeln!(std::io::stdout(), "{status:#}");
            }
            ExitCode::from(match failure {
                Failure::Refused(_) => 1,
                Failure::BadInput(_) => 2,
            })
        }
    }
}

fn print(outcome: Outcome, json: bool) -> Result<ExitCode, Failure> {
    let mut text = if json {
        outcome.json.map_err(Failure::bad_input)?
    } else {
        outcome.text
    };
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(Failure::Refused(
            format!("cannot write the output: {error}"),
        )),
        _ => Ok(ExitCode::from(u8::from(outcome.faults))),
    }
}
