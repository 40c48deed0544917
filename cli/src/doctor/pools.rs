//! Whether bindings mean anything: Slurm checks `--account` only when it enforces associations.

use api::calls::ListPools;
use gres_check::rules::Severity;

use super::site::Site;
use super::{Check, at, finding};
use crate::source::Source;

const KEY: &str = "AccountingStorageEnforce";
/// Each of these implies `associations`.
const ENFORCING: [&str; 7] = [
    "associations",
    "limits",
    "qos",
    "safe",
    "wckeys",
    "all",
    "1",
];

pub fn check(site: &Site, source: Option<&Source>) -> Check {
    let Some(pools) = source.and_then(|source| source.call(&ListPools { only: None }).ok()) else {
        return Check::skipped("pools", "needs the server");
    };
    let configured = site.setting(KEY);
    let values = site
        .running_values(KEY)
        .unwrap_or_else(|| configured.iter().map(|pair| pair.value).collect());
    let mut flags = values.iter().flat_map(|value| value.split(','));
    if flags.any(|flag| {
        ENFORCING
            .iter()
            .any(|known| known.eq_ignore_ascii_case(flag.trim()))
    }) {
        return Check::new(
            "pools",
            "Slurm enforces associations, so users cannot borrow an account",
            [],
        );
    }
    let in_use = pools
        .iter()
        .any(|pool| !pool.accounts.is_empty() || !pool.compute_default_of.is_empty());
    let warning = finding(
        Severity::Warning,
        "pools",
        "Slurm checks --account only when it enforces associations, and this cluster does not, so \
         any user can reach any pool by naming its account.",
        "Run slurmdbd, and set AccountingStorageEnforce=associations in slurm.conf.",
    );
    let detail = "none is bound; bindings would need Slurm to enforce associations, or it does \
                  not check --account";
    Check::new("pools", detail, in_use.then(|| at(warning, configured)))
}
