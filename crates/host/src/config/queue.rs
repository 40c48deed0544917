//! The `[queue]` section: whether jobs wait for power in Slurm's queue.

use libpower::text::{is_plain_name, quote};
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct QueueConfig {
    /// The Slurm licence that stands for watts.
    #[serde(deserialize_with = "licence_name")]
    pub licence: Option<String>,
}

fn licence_name<'de, D: serde::Deserializer<'de>>(text: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(text)?;
    if is_plain_name(&name) {
        return Ok(Some(name));
    }
    Err(serde::de::Error::custom(format!(
        "queue.licence is {}, which is not the name of a local licence; write the name alone, \
         such as \"gpu_watts\"",
        quote(&name)
    )))
}

#[cfg(test)]
mod tests {
    use crate::config::tests::parse;

    #[test]
    fn a_licence_is_a_name_without_a_count() {
        let config = parse("queue.licence = 'gpu_watts'").unwrap();
        assert!(config.policy.jobs_wait_for_power);
        let error = parse("[queue]\nlicence = 'gpu_watts:900'").unwrap_err();
        assert!(error.contains("line 2: queue.licence is"), "{error}");
    }
}
