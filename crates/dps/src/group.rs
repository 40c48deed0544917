//! A resource group in DPS, and the names of one cluster's groups.

use libpower::dps::DpsSettings;
use libpower::units::JobId;

/// The names of one cluster's groups: `gpupower-CLUSTER-JOBID`.
#[derive(Clone, Debug)]
pub struct GroupNames {
    prefix: String,
}

impl GroupNames {
    pub fn new(cluster: &str) -> GroupNames {
        // Slurm lower-cases the name that slurm.conf gives.
        let prefix = format!("gpupower-{}-", cluster.to_lowercase());
        GroupNames { prefix }
    }

    pub fn of(&self, job: JobId) -> String {
        format!("{}{job}", self.prefix)
    }

    /// The job of a group that this cluster's hooks made. Its name and its external id must both say so.
    pub fn job_of(&self, group: &DpsGroup) -> Option<JobId> {
        let job = u32::try_from(group.external_id?).ok().map(JobId);
        job.filter(|job| group.name == self.of(*job))
    }
}

/// A resource group, as DPS lists it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DpsGroup {
    pub name: String,
    pub external_id: Option<i64>,
    pub is_active: bool,
    pub nodes: Vec<String>,
    pub settings: DpsSettings,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_ours_only_by_name_and_external_id_together() {
        let job_of = |name: &str, id| {
            GroupNames::new("Lab").job_of(&DpsGroup {
                name: name.to_owned(),
                external_id: id,
                ..DpsGroup::default()
            })
        };
        assert_eq!(job_of("gpupower-lab-7", Some(7)), Some(JobId(7)));
        for (name, id) in [
            ("gpupower-lab-7", Some(8)),
            ("gpupower-lab-7", None),
            ("gpupower-lab-07", Some(7)),
            ("gpupower-lab-2-7", Some(7)),
            ("gpupower-lab-7-copy", Some(7)),
            ("gpupower-lab-7", Some((1 << 32) + 7)),
            ("rg_7", Some(7)),
        ] {
            assert_eq!(job_of(name, id), None, "{name} {id:?}");
        }
    }
}
