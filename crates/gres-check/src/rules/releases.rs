//! Where nothing tells the cluster's release, says which findings depend on it.

use std::collections::HashMap;
use std::path::PathBuf;

use slurm::version::SlurmVersion;

use super::finding::{Finding, Severity};

/// The releases before the newest in which any rule is different, newest first.
const OLDER: [SlurmVersion; 5] = [
    SlurmVersion::new(25, 5, 8),
    SlurmVersion::new(24, 11, 7),
    SlurmVersion::new(24, 5, 8),
    SlurmVersion::new(23, 2, 8),
    SlurmVersion::new(22, 5, 11),
];

type Place = (&'static str, Option<PathBuf>, Option<usize>);

fn place(finding: &Finding) -> Place {
    (finding.kind, finding.file.clone(), finding.line)
}

/// The gravest finding of each kind on each line.
fn severities(findings: &[Finding]) -> HashMap<Place, Severity> {
    findings
        .iter()
        .rev()
        .map(|it| (place(it), it.severity))
        .collect()
}

pub fn mark(findings: &mut [Finding], findings_on: impl Fn(SlurmVersion) -> Vec<Finding>) {
    if findings.is_empty() {
        return;
    }
    let (newest, oldest) = (
        severities(findings),
        severities(&findings_on(OLDER[OLDER.len() - 1])),
    );
    let mut open = Vec::from_iter(
        findings
            .iter_mut()
            .filter(|it| oldest.get(&place(it)) != newest.get(&place(it))),
    );
    for release in OLDER {
        if open.is_empty() {
            return;
        }
        let others = severities(&findings_on(release));
        open.retain_mut(|finding| {
            let there = match others.get(&place(finding)) { same if same == newest.get(&place(finding)) => return true,
                Some(Severity::Error) => "an error",
                Some(Severity::Warning) => "a warning",
                Some(Severity::Advice) => "only advice",
                None => "not reported",
            };
            let SlurmVersion { year, month, .. } = release;
            finding.message += &format!(
                " This depends on the release, which is not known: on Slurm {year}.{month:02} it is {there}. Give yours \
                 with --slurm-version."
            );
            false
        });
    }
}
