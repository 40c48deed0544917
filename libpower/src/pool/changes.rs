//! What admins do to pools. A change takes effect whole, or not at all.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{DEFAULT_POOL, Defaults, Pool, PoolError, Pools, refuse};
use crate::policy::Policy;
use crate::profile::ProfileSet;
use crate::rules::Rules;
use crate::text::{is_plain_name, join, nearest, quote};
use crate::units::{Amount, Priority, Watts};

/// What to do with one optional setting.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(rename_all = "snake_case")]
pub enum Edit<T> {
    #[default]
    Keep,
    Clear,
    Set(T),
}

impl<T> Edit<T> {
    pub fn apply(self, old: Option<T>) -> Option<T> {
        match self {
            Edit::Keep => old,
            Edit::Clear => None,
            Edit::Set(new) => Some(new),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct PoolUpdate {
    pub budget: Edit<Watts>,
    pub nodes: Edit<BTreeSet<String>>,
    pub priority: Edit<Priority>,
    pub default_bundle: Edit<String>,
    pub default_profiles: Edit<ProfileSet>,
    pub allowed_profiles: Edit<ProfileSet>,
    pub min_cap: Edit<Amount>,
    pub max_cap: Edit<Amount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum BindingChange {
    Add,
    Remove,
    Replace,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum PoolChange {
    Create {
        pool: String,
        settings: PoolUpdate,
    },
    Update {
        pool: String,
        settings: PoolUpdate,
    },
    Delete {
        pool: String,
    },
    Bind {
        pool: String,
        change: BindingChange,
        accounts: Vec<String>,
        /// The admin knows that a pool which loses its last binding is open to all.
        confirmed: bool,
    },
    SetDefaults {
        account: String,
        compute: Edit<String>,
        aux: Edit<String>,
    },
}

/// What a change has done, in words, or why it was refused.
type Done = Result<String, PoolError>;

/// Slurm lower-cases accounts.
fn account_name(typed: &str) -> Result<String, PoolError> {
    let is_valid =
        (1..=128).contains(&typed.len()) && !typed.contains(|c: char| c.is_control() || c == ',');
    if is_valid {
        Ok(typed.to_lowercase())
    } else {
        refuse(format!("{} is not a Slurm account's name", quote(typed)))
    }
}

impl Pools {
    /// Says what was done.
    pub fn change(&mut self, change: PoolChange, policy: &Policy) -> Result<String, PoolError> {
        let mut changed = self.clone();
        let done = changed.apply(change, policy)?;
        // Only what this change orphans counts: a moved account must not block every later one.
        let orphaned = &changed.orphaned_defaults() - &self.orphaned_defaults();
        if let Some((account, pool)) = orphaned.first() {
            if !changed.pools.contains_key(pool) {
                return refuse(format!(
                    "pool {pool} is a default pool of account {account}, whose jobs would be \
                     refused without it; first change that with `gpupower pool default \
                     {account}`"
                ));
            }
            return refuse(format!(
                "account {account} could not use its default pool {pool}; bind it to that pool, \
                 or first change its default with `gpupower pool default {account}`"
            ));
        }
        *self = changed;
        Ok(done)
    }

    fn orphaned_defaults(&self) -> BTreeSet<(String, String)> {
        let mut orphaned = BTreeSet::new();
        for (account, defaults) in &self.defaults {
            for name in defaults.compute.iter().chain(&defaults.aux) {
                let pool = self.pools.get(name);
                if !pool.is_some_and(|pool| self.is_open_to(pool, Some(account))) {
                    orphaned.insert((account.clone(), name.clone()));
                }
            }
        }
        orphaned
    }

    pub fn named(&self, name: &str) -> Result<&Pool, PoolError> {
        self.pools.get(name).ok_or_else(|| {
            PoolError(format!(
                "there is no pool {} (nearest: {}); `gpupower pool list` shows them",
                quote(name),
                nearest(name, self.pools.keys().map(String::as_str)).unwrap_or(DEFAULT_POOL)
            ))
        })
    }

    fn apply(&mut self, change: PoolChange, policy: &Policy) -> Done {
        match change {
            PoolChange::Create { pool, settings } => self.create(&pool, settings, policy),
            PoolChange::Update { pool, settings } => {
                let new = updated(self.named(&pool)?.clone(), settings, policy)?;
                self.pools.insert(pool.clone(), new);
                Ok(format!("updated pool {pool}"))
            }
            PoolChange::Delete { pool } | PoolChange::Bind { pool, .. } if pool == DEFAULT_POOL => {
                refuse(
                    "the cluster's default pool cannot be bound or deleted, because every account \
                     must have a pool to use"
                        .to_owned(),
                )
            }
            PoolChange::Delete { pool } => {
                self.named(&pool)?;
                self.pools.remove(&pool);
                Ok(format!("deleted pool {pool}"))
            }
            PoolChange::Bind {
                pool,
                change,
                accounts,
                confirmed,
            } => {
                let accounts = accounts.iter().map(|account| account_name(account));
                self.bind(&pool, change, Result::from_iter(accounts)?, confirmed)
            }
            PoolChange::SetDefaults {
                account,
                compute,
                aux,
            } => self.set_defaults(account_name(&account)?, compute, aux),
        }
    }

    fn create(&mut self, name: &str, settings: PoolUpdate, policy: &Policy) -> Done {
        if self.pools.contains_key(name) {
            return refuse(format!(
                "pool {name} already exists; `gpupower pool update` changes it"
            ));
        }
        if !is_plain_name(name) || name == "none" {
            return refuse(format!(
                "{} cannot name a pool; use up to 128 letters, digits, '-', '_' and '.', but not \
                 the word none",
                quote(name)
            ));
        }
        self.last_id.0 += 1;
        let mut pool = updated(Pool::default(), settings, policy)?;
        pool.id = self.last_id;
        self.pools.insert(name.to_owned(), pool);
        Ok(format!("created pool {name}"))
    }

    fn set_defaults(&mut self, account: String, compute: Edit<String>, aux: Edit<String>) -> Done {
        let old = self.defaults.remove(&account).unwrap_or_default();
        let new = Defaults {
            compute: compute.apply(old.compute),
            aux: aux.apply(old.aux),
        };
        for pool in new.compute.iter().chain(&new.aux) {
            self.named(pool)?;
        }
        let [compute, aux] = [&new.compute, &new.aux].map(|pool| pool.as_deref().unwrap_or("none"));
        let done = format!(
            "set the default pools of account {account}: compute {compute}, aux {aux}{}",
            self.unknown_among([&account])
        );
        if new != Defaults::default() {
            self.defaults.insert(account, new);
        }
        Ok(done)
    }

    fn bind(
        &mut self,
        name: &str,
        change: BindingChange,
        given: BTreeSet<String>,
        confirmed: bool,
    ) -> Done {
        let old = self.named(name)?.clone();
        let accounts = match change {
            BindingChange::Add => &old.accounts | &given,
            BindingChange::Replace => given,
            BindingChange::Remove if given.is_subset(&old.accounts) => &old.accounts - &given,
            BindingChange::Remove => {
                return refuse(format!(
                    "pool {name} is not bound to {}; `gpupower pool bindings list {name}` shows \
                     its accounts",
                    join(given.difference(&old.accounts), ", ")
                ));
            }
        };
        if accounts.is_empty() && !old.accounts.is_empty() && !confirmed {
            return refuse(format!(
                "removing the last binding opens pool {name} to everyone; add --yes if you mean \
                 that"
            ));
        }
        let done = if accounts.is_empty() {
            format!("opened pool {name} to everyone")
        } else {
            let remark = self.unknown_among(&accounts);
            format!("bound pool {name} to {}{remark}", join(&accounts, ", "))
        };
        self.pools.insert(name.to_owned(), Pool { accounts, ..old });
        Ok(done)
    }

    /// A remark on likely typos. They are not refused, since an account may be made later.
    fn unknown_among<'a>(&self, accounts: impl IntoIterator<Item = &'a String>) -> String {
        let tree = &self.account_tree;
        let accounts = accounts.into_iter().filter(|name| *name != "root");
        let unknown = join(accounts.filter(|name| !tree.contains_key(*name)), ", ");
        if tree.is_empty() || unknown.is_empty() {
            String::new()
        } else {
            format!(
                ". Slurm has no account {unknown} yet, so this counts only once it has; check \
                 the spelling with `sacctmgr show account`"
            )
        }
    }
}

fn updated(old: Pool, update: PoolUpdate, policy: &Policy) -> Result<Pool, PoolError> {
    let bundle = update.default_bundle.apply(old.rules.default_bundle);
    let bundle = bundle
        .map(|name| policy.bundle(&name).map(|bundle| bundle.name.clone()))
        .transpose();
    let rules = Rules {
        default_bundle: bundle.map_err(|error| PoolError(error.to_string()))?,
        default_profiles: update
            .default_profiles
            .apply(Some(old.rules.default_profiles))
            .unwrap_or_default(),
        allowed_profiles: update.allowed_profiles.apply(old.rules.allowed_profiles),
        min_cap: update.min_cap.apply(old.rules.min_cap),
        max_cap: update.max_cap.apply(old.rules.max_cap),
    };
    if let Some(why) = rules.forbids(rules.default_profiles) {
        return refuse(format!(
            "the default profiles must be allowed, and the pool {why}"
        ));
    }
    match (rules.min_cap, rules.max_cap) {
        (Some(Amount::Watts(Watts(min))), Some(Amount::Watts(Watts(max))))
        | (Some(Amount::Share(min)), Some(Amount::Share(max)))
            if min > max =>
        {
            refuse("--min-cap lies above --max-cap".to_owned())
        }
        _ => Ok(Pool {
            budget: update.budget.apply(old.budget),
            nodes: update.nodes.apply(old.nodes),
            priority: update.priority.apply(old.priority),
            rules,
            ..old
        }),
    }
}
