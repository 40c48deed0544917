//! What the server knows of its Slurm cluster: its name, and whether it keeps jobs private.

use std::sync::Mutex;

use host::log::LastError;
use libpower::protocol::sync::NodeReport;
use libpower::text::quote;
use slurm::commands::ClusterSettings;

use crate::blocking::lock;
use crate::error::ApiError;

#[derive(Default)]
pub struct Cluster(Mutex<Knowledge>);

#[derive(Default)]
struct Knowledge {
    /// Absent while slurm.conf cannot be read.
    configured: Option<ClusterSettings>,
    /// slurmctld's last answer.
    running: Option<ClusterSettings>,
    is_answering: bool,
    /// Why squeue cannot see every job.
    blindness: Option<String>,
    last_refusal: LastError,
}

impl Cluster {
    pub fn set_configured(&self, settings: Option<ClusterSettings>) {
        lock(&self.0).configured = settings;
    }

    pub fn set_running(&self, settings: Option<ClusterSettings>) {
        let mut known = lock(&self.0);
        known.is_answering = settings.is_some();
        if settings.is_some() {
            known.running = settings;
        }
    }

    /// Whether slurmctld has yet to answer, or to take up a change in slurm.conf.
    pub fn is_unsettled(&self) -> bool {
        let known = lock(&self.0);
        known.running.is_none() || known.running != known.configured
    }

    /// They are if either slurm.conf or slurmctld says so, and while neither can be asked.
    pub fn has_private_jobs(&self) -> bool {
        let known = lock(&self.0);
        let mut sources = known.configured.iter().chain(&known.running);
        sources.any(|it| it.has_private_jobs) || known.configured.is_none() && !known.is_answering
    }

    fn name(&self) -> Option<String> {
        let known = lock(&self.0);
        let mut sources = known.running.iter().chain(&known.configured);
        sources.find_map(|it| it.name.clone())
    }

    /// Job ids and node names mean something only within one cluster. A caller of 0.1.0 names none.
    pub fn refuse_another(&self, callers: Option<&str>) -> Result<(), ApiError> {
        if let (Some(callers), Some(own)) = (callers, self.name())
            && !callers.eq_ignore_ascii_case(&own)
        {
            let why = format!(
                "this gpupowerd serves the Slurm cluster {}, and refuses the jobs and nodes of \
                 cluster {}; give each cluster a server of its own in server.url",
                quote(&own),
                quote(callers)
            );
            lock(&self.0).last_refusal.warn(&why);
            return Err(ApiError::OtherCluster(why));
        }
        Ok(())
    }

    /// Takes another cluster's jobs out of the report of one of this cluster's nodes.
    pub fn drop_foreign_jobs(&self, report: &mut NodeReport) {
        let own = self.name();
        report.allocations.retain(|allocation| {
            let Some(other) = allocation.job.other_cluster(own.as_deref()) else {
                return true;
            };
            if allocation.is_open() {
                report.problem.get_or_insert(format!(
                    "a job of another Slurm cluster, {}, has GPUs here, and gets no grant and no \
                     record; keep the node in one cluster",
                    quote(other)
                ));
            }
            false
        });
    }

    pub fn set_blindness(&self, why: Option<String>) {
        lock(&self.0).blindness = why;
    }

    pub fn blindness(&self) -> Option<String> {
        let why = lock(&self.0).blindness.clone()?;
        Some(format!(
            "the check with Slurm is blind, so it releases no job whose Epilog is lost: {why}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(has_private_jobs: bool) -> Option<ClusterSettings> {
        Some(ClusterSettings {
            name: Some("lab".to_owned()),
            has_private_jobs,
        })
    }

    #[test]
    fn jobs_are_private_unless_all_that_can_be_read_says_otherwise() {
        let cluster = Cluster::default();
        for (configured, running, is_private) in [
            (None, None, true),
            (settings(false), None, false),
            (None, settings(false), false),
            (None, None, true),
            (settings(true), settings(false), true),
            (settings(false), settings(true), true),
            (settings(false), None, true),
            (settings(false), settings(false), false),
        ] {
            let case = format!("{configured:?}, {running:?}");
            cluster.set_configured(configured);
            cluster.set_running(running);
            assert_eq!(cluster.has_private_jobs(), is_private, "{case}");
        }
    }

    #[test]
    fn only_a_caller_that_names_another_cluster_is_refused() {
        let cluster = Cluster::default();
        assert!(cluster.refuse_another(Some("other")).is_ok());
        cluster.set_configured(settings(false));
        let refused =
            [None, Some("LAB"), Some("other")].map(|it| cluster.refuse_another(it).is_err());
        assert_eq!(refused, [false, false, true]);
    }
}
