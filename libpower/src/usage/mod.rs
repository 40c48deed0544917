//! What `gpupower report` adds up: GPU time, energy and throttled time, by who used them.

mod idle;
mod portion;
mod report;
mod sharing;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::allocation::NodeAllocation;
use crate::hostlist::natural_cmp;
use crate::profile::ProfileSet;
use crate::run::{GroupId, Run};
use crate::units::{GpuIndex, Timestamp};
use report::Sums;

pub use idle::{IdleEnergy, IdleStretch};
pub use portion::{Portion, SharedGpu, WholeGpus};
pub use report::{Row, UsageReport};

/// What a report has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    Account,
    User,
    Pool,
    Profile,
    Node,
}

/// A stretch of time that includes its start and not its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Interval {
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Interval {
    fn seconds(self) -> f64 {
        self.until.since(self.from).as_secs_f64()
    }

    /// The part of this that lies in `window`, from 0 to 1. An instant lies wholly in one window.
    fn part_in(self, window: Interval) -> Option<f64> {
        if self.from >= self.until {
            let is_inside = (window.from..window.until).contains(&self.from);
            return if is_inside { Some(1.0) } else { None };
        }
        let from = self.from.max(window.from);
        let until = self.until.min(window.until);
        if from >= until {
            return None;
        }
        Some((until.0 - from.0) as f64 / (self.until.0 - self.from.0) as f64)
    }

    /// The shortest interval that covers both.
    pub fn joined(self, other: Interval) -> Interval {
        Interval {
            from: self.from.min(other.from),
            until: self.until.max(other.until),
        }
    }
}

/// All that reports and searches tell runs apart by. Many runs have the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub uid: u32,
    pub user: String,
    pub account: Option<String>,
    pub pool: Option<String>,
    pub profiles: ProfileSet,
}

impl Label {
    pub fn of(run: &Run) -> Label {
        Label {
            uid: run.job.uid,
            user: run.job.user.clone(),
            account: run.job.account.clone(),
            pool: run.pool.clone(),
            profiles: run.profiles(),
        }
    }
}

/// Where the runs of one label go in one [`Usage`].
#[derive(Clone, Copy, Debug)]
pub enum Payer {
    /// Another user, whose jobs matter only for dividing shared GPUs.
    Hidden,
    Row(usize),
    EachNode,
}

#[derive(Debug, Default)]
struct OpenRow {
    name: Option<String>,
    runs: Vec<GroupId>,
    sums: Sums,
}

/// A report in the making.
#[derive(Debug)]
pub struct Usage {
    by: Grouping,
    window: Interval,
    owner: Option<u32>,
    /// The first is for runs that have no name under `by`.
    rows: Vec<OpenRow>,
    row_places: HashMap<String, usize>,
    shared: HashMap<String, BTreeMap<GpuIndex, Vec<sharing::Holder>>>,
    shared_extent: Interval,
    idle: Sums,
    /// The time of all GPUs, whether held or idle.
    installed_s: f64,
}

impl Usage {
    /// With an `owner`, the report has that user's jobs alone.
    pub fn new(by: Grouping, window: Interval, owner: Option<u32>) -> Usage {
        Usage {
            by,
            window,
            owner,
            rows: vec![OpenRow::default()],
            row_places: HashMap::new(),
            shared: HashMap::new(),
            shared_extent: window,
            idle: Sums::default(),
            installed_s: 0.0,
        }
    }

    pub fn window(&self) -> Interval {
        self.window
    }

    /// The window, widened to the shares so far that cross its edges. Any share in there helps to divide them.
    pub fn shared_extent(&self) -> Interval {
        self.shared_extent
    }

    pub fn payer(&mut self, label: &Label) -> Payer {
        if self.owner.is_some_and(|owner| owner != label.uid) {
            return Payer::Hidden;
        }
        let profiles = label.profiles.to_string();
        let name = match self.by {
            Grouping::Account => label.account.as_deref(),
            Grouping::User => Some(label.user.as_str()),
            Grouping::Pool => label.pool.as_deref(),
            Grouping::Profile => Some(profiles.as_str()),
            Grouping::Node => return Payer::EachNode,
        };
        Payer::Row(self.row_named(name.unwrap_or_default()))
    }

    fn row_named(&mut self, name: &str) -> usize {
        if name.is_empty() {
            return 0;
        }
        self.row_places.get(name).copied().unwrap_or_else(|| {
            self.row_places.insert(name.to_owned(), self.rows.len());
            self.rows.push(OpenRow {
                name: Some(name.to_owned()),
                ..OpenRow::default()
            });
            self.rows.len() - 1
        })
    }

    fn row_of(&mut self, payer: Payer, node: &str) -> Option<usize> {
        match payer {
            Payer::Hidden => None,
            Payer::Row(row) => Some(row),
            Payer::EachNode => Some(self.row_named(node)),
        }
    }

    /// Counts a run as a job, and adds the whole GPUs that it held on `node` during `time`.
    pub fn add_whole(
        &mut self,
        payer: Payer,
        run: GroupId,
        node: &str,
        time: Interval,
        gpus: &WholeGpus,
    ) {
        if let Some(part) = time.part_in(self.window)
            && let Some(row) = self.row_of(payer, node)
        {
            let row = &mut self.rows[row];
            row.runs.push(run);
            row.sums.add(&gpus.sums(time), part);
        }
    }

    pub fn add_run_without_gpus(&mut self, payer: Payer, run: GroupId, time: Interval) {
        self.add_whole(payer, run, "", time, &WholeGpus::NONE);
    }

    pub fn add_shares(&mut self, payer: Payer, node: &str, time: Interval, shares: &[SharedGpu]) {
        if shares.is_empty() {
            return;
        }
        if time.part_in(self.window).is_some() {
            self.shared_extent = self.shared_extent.joined(time);
        }
        let row = self.row_of(payer, node);
        let gpus = self.shared.entry(node.to_owned()).or_default();
        for &share in shares {
            let holder = sharing::Holder { row, time, share };
            gpus.entry(share.0).or_default().push(holder);
        }
    }

    /// Adds a run with the allocations that are at hand, open or ended.
    pub fn add_run<'a>(
        &mut self,
        run: &Run,
        allocations: impl IntoIterator<Item = &'a NodeAllocation>,
        now: Timestamp,
    ) {
        let payer = self.payer(&Label::of(run));
        let mut allocations = allocations.into_iter().peekable();
        if allocations.peek().is_none() && run.refusal.is_none() {
            let (from, until) = (run.started, run.ended.unwrap_or(now));
            self.add_run_without_gpus(payer, run.id, Interval { from, until });
        }
        for allocation in allocations {
            let node = &allocation.node;
            for portion in Portion::all_of(allocation, now) {
                self.add_whole(payer, run.id, node, portion.time, &portion.whole);
                self.add_shares(payer, node, portion.time, &portion.shares);
            }
        }
    }

    pub fn add_idle(&mut self, stretch: &IdleStretch) {
        if let Some(part) = stretch.time.part_in(self.window) {
            self.installed_s += f64::from(stretch.gpus) * stretch.time.seconds() * part;
            let measured = Sums {
                gpu_s: stretch.measured_s,
                measured_s: stretch.measured_s,
                joules: stretch.joules,
                ..Sums::default()
            };
            self.idle.add(&measured, part);
        }
    }

    pub fn finish(mut self) -> UsageReport {
        for holders in self.shared.values().flat_map(BTreeMap::values) {
            sharing::divide(holders, self.window, |row, sums, part| {
                self.rows[row].sums.add(sums, part);
            });
        }
        let mut rows = Vec::new();
        let mut all_runs = Vec::new();
        let mut total = Sums::default();
        for mut row in self.rows.into_iter().filter(|row| !row.runs.is_empty()) {
            rows.push(row.sums.row(row.name, count_distinct(&mut row.runs)));
            all_runs.append(&mut row.runs);
            total.add(&row.sums, 1.0);
        }
        rows.sort_by(|a, b| match (&a.name, &b.name) {
            (Some(a), Some(b)) => natural_cmp(a, b),
            (a, b) => b.cmp(a),
        });
        let idle = self.idle.idle_row(self.installed_s - total.gpu_s);
        UsageReport {
            by: self.by,
            since_ms: self.window.from,
            until_ms: self.window.until,
            rows,
            total: total.row(None, count_distinct(&mut all_runs)),
            idle: if self.owner.is_none() {
                Some(idle)
            } else {
                None
            },
            notices: Vec::new(),
        }
    }
}

fn count_distinct(runs: &mut Vec<GroupId>) -> u64 {
    runs.sort_unstable();
    runs.dedup();
    runs.len() as u64
}
