//! Whether bindings mean anything: Slurm checks `--account` only when it enforces associations.

use api::calls::ListPools;
use gres_check::rules::Finding;

use super::CheckResult;
use super::site::Installation;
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

pub fn check(site: &Installation, source: Option<&Source>) -> CheckResult {
    let Some(pools) = source.and_then(|source| source.call(&ListPools { only: None }).ok()) else {
        return CheckResult::skipped("pools", "needs the server");
    };
    let configured = site.setting(KEY);
    let values = site
        .running_values(KEY)
        .unwrap_or_else(|| configured.iter().map(|pair| pair.value).collect());
    let mut flags = values.iter().flat_map(|value| value.split(','));
    if flags.any(|flag| ENFORCING.contains(&flag.trim().to_ascii_lowercase().as_str())) {
        let detail = "Slurm enforces associations, so users cannot borrow an account";
        return CheckResult::passed("pools", detail);
    }
    if pools
        .iter()
        .all(|pool| pool.accounts.is_empty() && pool.compute_default_of.is_empty())
    {
        let detail = "none is bound; bindings would need Slurm to enforce associations, or it does \
                      not check --account";
        return CheckResult::passed("pools", detail);
    }
    let message = "Slurm checks --account only when it enforces associations, and this cluster \
                   does not, so any user can reach any pool by naming its account.";
    let fix = "Run slurmdbd, and set AccountingStorageEnforce=associations in slurm.conf.";
    CheckResult::failed(Finding::warning("pools", message, fix).at(configured))
}
