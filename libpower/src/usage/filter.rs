//! Which runs `gpupower jobs` lists.

use serde::{Deserialize, Serialize};

use super::{Label, RunOrder};
use crate::accounts::{AccountTree, is_within};
use crate::profile::ProfileSet;
use crate::run::Run;
use crate::units::Timestamp;

/// Which runs `gpupower jobs` lists.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct RunFilter {
    pub user: Option<String>,
    /// This account, and those beneath it.
    pub account: Option<String>,
    /// The run asked for all of these.
    pub profiles: ProfileSet,
    /// The run was going at some time between these two.
    pub since_ms: Option<Timestamp>,
    pub until_ms: Option<Timestamp>,
    /// The run held GPUs that it hardly used.
    pub only_idle: bool,
    pub order: RunOrder,
}

impl RunFilter {
    /// Whether the runs of this label pass, their times and figures aside.
    pub fn accepts_label(&self, label: &Label, accounts: &AccountTree) -> bool {
        let account = label.account.as_deref();
        self.user.as_ref().is_none_or(|user| *user == label.user)
            && self
                .account
                .as_ref()
                .is_none_or(|top| is_within(accounts, account, top))
            && self.profiles.without(label.profiles).is_empty()
    }

    pub fn accepts(&self, run: &Run, accounts: &AccountTree) -> bool {
        self.accepts_label(&Label::of(run), accounts)
            && run.ended.is_none_or(|ended| Some(ended) >= self.since_ms)
            && self.until_ms.is_none_or(|until| run.started < until)
    }

    /// Whether the runs have to be ordered or chosen by their figures.
    pub fn needs_ranking(&self) -> bool {
        self.only_idle || self.order != RunOrder::Start
    }
}
