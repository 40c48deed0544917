//! `gpupower gres check` for the overview. It asks Slurm, so all viewers share one result.

use std::time::{Duration, Instant};

use api::calls::web::{CheckGres, GresCheck, GresFinding};
use gres_check::live::{self, Subject};
use gres_check::rules::Finding;
use host::config::Config;
use host::system::now;
use ledger::views;
use libpower::protocol::gpus::NodeView;
use slurm::files::SlurmFiles;
use tokio::sync::Mutex;

use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::routes::call::Reply;

const USUAL_LIFE: Duration = Duration::from_secs(60);
/// A slow check is kept for this multiple of the time that it took.
const LIFE_PER_CHECK: u32 = 100;

/// The last result, and until when it serves.
#[derive(Default)]
pub struct LastGresCheck(Mutex<Option<(GresCheck, Instant)>>);

pub async fn check(server: &'static Server, _: Caller, call: CheckGres) -> Reply<CheckGres> {
    let mut last = server.gres_check.0.lock().await;
    let started = Instant::now();
    if let Some((check, until)) = &*last
        && !call.again
        && started < *until
    {
        return Ok(check.clone());
    }
    let nodes = server
        .engine
        .read(|ledger, now| views::nodes(ledger, None, now));
    let nodes = nodes.await??;
    let check = blocking(move || run(server.config, nodes)).await;
    let life = USUAL_LIFE.max(started.elapsed() * LIFE_PER_CHECK);
    *last = Some((check.clone(), Instant::now() + life));
    Ok(check)
}

fn run(config: &Config, nodes: Vec<NodeView>) -> GresCheck {
    let (findings, notes) = match SlurmFiles::load(&live::slurm_conf(config), None) {
        Ok(files) => {
            let checked = Subject::live(config, files, true, Ok(nodes)).check(None, None);
            (checked.report.findings, checked.notes)
        }
        Err(error) => {
            let note = format!("Nothing was checked: {error}; set slurm.conf in gpupower.toml.");
            (Vec::new(), vec![note])
        }
    };
    GresCheck {
        checked_ms: now(),
        findings: findings.into_iter().map(shown).collect(),
        notes,
    }
}

fn shown(finding: Finding) -> GresFinding {
    GresFinding {
        kind: finding.kind.to_owned(),
        severity: finding.severity.name().to_owned(),
        nodes: finding.nodes,
        file: finding.file.map(|file| file.display().to_string()),
        line: finding.line,
        text: finding.text,
        message: finding.message,
        fix: finding.fix,
    }
}
