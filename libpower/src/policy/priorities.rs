//! Which jobs are important.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::job::Job;
use crate::units::Priority;

/// Priorities by a job's QOS, else its account, else its partition.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Priorities {
    pub default: Priority,
    pub qos: BTreeMap<String, Priority>,
    pub account: BTreeMap<String, Priority>,
    pub partition: BTreeMap<String, Priority>,
}

/// Slurm lower-cases accounts and QOS names, but tells partitions apart by case.
pub(super) fn in_any_case<'a, T>(
    table: &'a BTreeMap<String, T>,
    name: Option<&str>,
) -> Option<&'a T> {
    let name = name?;
    let key = table.keys().find(|key| key.eq_ignore_ascii_case(name))?;
    table.get(key)
}

impl Priorities {
    pub fn of(&self, job: &Job) -> Priority {
        in_any_case(&self.qos, job.qos.as_deref())
            .or_else(|| in_any_case(&self.account, job.account.as_deref()))
            .or_else(|| self.partition.get(job.partition.as_ref()?))
            .map_or(self.default, |priority| *priority)
    }
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qos_outranks_account_and_partition() {
        let table = |name: &str, priority| BTreeMap::from([(name.to_owned(), Priority(priority))]);
        let priorities = Priorities {
            default: Priority(9),
            qos: table("Urgent", 1),
            account: table("bio", 2),
            partition: table("gpu", 3),
        };
        let mut job = Job {
            qos: Some("urgent".into()),
            account: Some("bio".into()),
            partition: Some("gpu".into()),
            ..Job::default()
        };
        assert_eq!(priorities.of(&job), Priority(1));
        job.qos = None;
        assert_eq!(priorities.of(&job), Priority(2));
        job.account = None;
        assert_eq!(priorities.of(&job), Priority(3));
        job.partition = None;
        assert_eq!(priorities.of(&job), Priority(9));
    }
}
