//! What `gpupower report` adds up: GPU time, energy and throttled time, by who used them.

mod bill;
mod filter;
mod findings;
mod idle;
mod label;
mod pilot;
mod portion;
mod ranking;
mod report;
mod rows;
mod sharing;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::accounts::{AccountTree, is_within};
use crate::allocation::NodeAllocation;
use crate::run::{GroupId, Run};
use crate::text::count;
use crate::units::{GpuIndex, Timestamp};
pub(crate) use report::HOUR_S;
use report::Sums;
use rows::{RowKey, Rows};

pub use bill::{Bill, BillTerms, Tariffs};
pub use filter::RunFilter;
pub use findings::Findings;
pub use idle::{IdleEnergy, IdleStretch};
pub use label::{Grouping, Label, UsageQuery};
pub use pilot::{Peak, Pilot, PilotJob, PilotReport};
pub use portion::{Portion, SharedGpu, WholeGpus};
pub use ranking::{Ranking, RunOrder};
pub use report::{Row, UsageReport};

/// A window that ended less long ago was asked for as "until now".
const JUST_NOW: Duration = Duration::from_secs(5);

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

    fn clipped_to(self, window: Interval) -> Interval {
        Interval {
            from: self.from.max(window.from),
            until: self.until.min(window.until),
        }
    }

    /// The shortest interval that covers both.
    pub fn joined(self, other: Interval) -> Interval {
        Interval {
            from: self.from.min(other.from),
            until: self.until.max(other.until),
        }
    }
}

/// Where the runs of one label go in one [`Usage`].
#[derive(Clone, Copy, Debug)]
pub struct Payer {
    /// Absent for jobs that the report leaves out, which matter only for dividing shared GPUs.
    key: Option<RowKey>,
    /// Each GPU's part of its node's base load.
    base_load_w: Option<f64>,
}

impl Payer {
    pub const HIDDEN: Payer = Payer {
        key: None,
        base_load_w: None,
    };
}

/// A report in the making.
#[derive(Debug)]
pub struct Usage {
    query: UsageQuery,
    owner: Option<u32>,
    tariffs: Tariffs,
    notices: Vec<String>,
    rows: Rows,
    shared: HashMap<String, BTreeMap<GpuIndex, Vec<sharing::Holder>>>,
    shared_extent: Interval,
    idle: Sums,
    /// The time of all GPUs, whether held or idle.
    installed_s: f64,
    /// The jobs that began before the window ended, and still run.
    crossing: HashSet<GroupId>,
}

impl Usage {
    /// With an `owner`, the report has that user's jobs alone.
    pub fn new(
        query: UsageQuery,
        owner: Option<u32>,
        accounts: AccountTree,
        tariffs: &Tariffs,
    ) -> Usage {
        let (tariffs, notice) = tariffs.within(query.window);
        Usage {
            owner,
            tariffs,
            notices: Vec::from_iter(notice.map(str::to_owned)),
            rows: Rows::new(&query, accounts),
            shared: HashMap::new(),
            shared_extent: query.window,
            idle: Sums::default(),
            installed_s: 0.0,
            crossing: HashSet::new(),
            query,
        }
    }

    pub fn query(&self) -> &UsageQuery {
        &self.query
    }

    /// The window, widened to the shares so far that cross its edges. Any share in there helps to divide them.
    pub fn shared_extent(&self) -> Interval {
        self.shared_extent
    }

    pub fn payer(&mut self, label: &Label) -> Payer {
        let (query, account) = (&self.query, label.account.as_deref());
        if self.owner.is_some_and(|owner| owner != label.uid)
            || query.user.as_ref().is_some_and(|user| *user != label.user)
            || query
                .account
                .as_ref()
                .is_some_and(|top| !is_within(self.rows.accounts(), account, top))
        {
            return Payer::HIDDEN;
        }
        Payer {
            key: Some(self.rows.key_of(label)),
            base_load_w: label
                .base_load_share
                .map(|share| f64::from(share.0) / 1000.0),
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
        let window = self.query.window;
        if let Some(part) = time.part_in(window)
            && let Some(key) = payer.key
        {
            let row = self.rows.place_of(key, node);
            let sums = gpus.sums(time).billed(
                part,
                time.clipped_to(window),
                payer.base_load_w,
                &self.tariffs,
            );
            self.rows.add(row, Some(run), &sums);
        }
    }

    pub fn add_run_without_gpus(&mut self, payer: Payer, run: GroupId, time: Interval) {
        self.add_whole(payer, run, "", time, &WholeGpus::NONE);
    }

    pub fn add_waste(&mut self, payer: Payer, node: &str, time: Interval, wasted_s: f64) {
        if let Some(part) = time.part_in(self.query.window)
            && let Some(key) = payer.key
        {
            let row = self.rows.place_of(key, node);
            let sums = Sums {
                wasted_s: wasted_s * part,
                ..Sums::default()
            };
            self.rows.add(row, None, &sums);
        }
    }

    pub fn add_shares(&mut self, payer: Payer, node: &str, time: Interval, shares: &[SharedGpu]) {
        if shares.is_empty() {
            return;
        }
        if time.part_in(self.query.window).is_some() {
            self.shared_extent = self.shared_extent.joined(time);
        }
        let row = payer.key.map(|key| self.rows.place_of(key, node));
        let gpus = self.shared.entry(node.to_owned()).or_default();
        for &share in shares {
            let holder = sharing::Holder {
                row,
                base_load_w: payer.base_load_w,
                time,
                share,
            };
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
        let label = Label::of(run);
        let mut allocations = allocations.into_iter().peekable();
        if allocations.peek().is_none() && run.refusal.is_none() {
            let (from, until) = (run.started, run.ended.unwrap_or(now));
            let payer = self.payer(&label);
            self.add_run_without_gpus(payer, run.id, Interval { from, until });
        }
        for allocation in allocations {
            let (payer, node) = (self.payer(&label.on(allocation)), &allocation.node);
            let end = self.query.window.until;
            if payer.key.is_some()
                && allocation.is_open()
                && allocation.started < end
                && now.since(end) > JUST_NOW
            {
                self.crossing.insert(run.id);
            }
            for portion in Portion::all_of(allocation, now) {
                self.add_whole(payer, run.id, node, portion.time, &portion.whole);
                self.add_shares(payer, node, portion.time, &portion.shares);
            }
            let (time, findings) = Findings::of(allocation, now);
            self.add_waste(payer, node, time, findings.wasted_s);
        }
    }

    pub fn add_idle(&mut self, stretch: &IdleStretch) {
        let window = self.query.window;
        if let Some(part) = stretch.time.part_in(window) {
            self.installed_s += f64::from(stretch.gpus) * stretch.time.seconds() * part;
            let measured = Sums {
                gpu_s: stretch.measured_s,
                measured_s: stretch.measured_s,
                joules: stretch.joules,
                ..Sums::default()
            };
            // The base load that no job pays for is not known by the hour.
            let time = stretch.time.clipped_to(window);
            self.idle
                .add(&measured.billed(part, time, Some(0.0), &self.tariffs));
        }
    }

    pub fn finish(mut self) -> UsageReport {
        let window = self.query.window;
        for holders in self.shared.values().flat_map(BTreeMap::values) {
            sharing::divide(holders, window, |holder, sums, part, time| {
                if let Some(row) = holder.row {
                    let sums = sums.billed(part, time, holder.base_load_w, &self.tariffs);
                    self.rows.add(row, None, &sums);
                }
            });
        }
        let totals = self.rows.finish();
        let query = self.query;
        let is_whole_cluster =
            self.owner.is_none() && query.user.is_none() && query.account.is_none();
        let idle = self.idle.idle_row(self.installed_s - totals.sums.gpu_s);
        self.notices.extend(totals.sums.bill.notices());
        if !self.crossing.is_empty() {
            self.notices.push(format!(
                "these figures are not final, because they have a share by time of {} that \
                 Slurm still runs",
                count(self.crossing.len(), "job")
            ));
        }
        let mut report = UsageReport {
            by: query.by,
            then_by: query.then_by,
            since_ms: window.from,
            until_ms: window.until,
            rows: totals.rows,
            parents: totals.parents,
            total: totals.sums.row(totals.jobs),
            idle: is_whole_cluster.then_some(idle),
            terms: self.tariffs.terms(),
            notices: self.notices,
        };
        if !query.with_waste {
            let rows = report.rows.iter_mut().chain(&mut report.parents);
            for row in rows.chain([&mut report.total]) {
                row.wasted_gpu_hours = None;
            }
        }
        report
    }
}
