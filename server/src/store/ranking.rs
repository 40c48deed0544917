//! Lists runs by their figures.

use libpower::accounts::AccountTree;
use libpower::usage::{Ranking, RunFilter, RunOrder};

use super::history::{Detail, StoredRun, load_runs, wanted_labels, window_of};
use super::{HistorySnapshot, MOST_ROWS, StoreError};

impl HistorySnapshot {
    /// `ranking` has the allocations that are still open. `page` is the first position and the number of runs.
    pub fn ranked_runs(
        &self,
        mut ranking: Ranking,
        filter: &RunFilter,
        owner: Option<u32>,
        accounts: &AccountTree,
        page: (u32, u32),
    ) -> Result<Vec<StoredRun>, StoreError> {
        let wanted = wanted_labels(&self.database, filter, owner, accounts)?;
        let window = window_of(filter);
        if filter.only_idle || filter.order == RunOrder::Wasted {
            self.scan_findings(window, |held, findings| {
                if wanted.contains(&held.label) {
                    ranking.add_waste(held.run, held.time, findings.wasted_s);
                }
            })?;
        }
        if !(filter.only_idle && filter.order == RunOrder::Wasted) {
            self.scan_whole_gpus(window, |held, gpus| {
                if wanted.contains(&held.label) {
                    ranking.add_whole(held.run, held.time, gpus);
                }
            })?;
            let query = format!(
                "SELECT started_ms, ended_ms, label, run_id, node, shares {}",
                self.shares_in_window()
            );
            self.scan_held(&query, window, |held, row| {
                if wanted.contains(&held.label) {
                    ranking.add_shares(held.run, held.time, &row.json::<Vec<_>>(5)?);
                }
                Ok(())
            })?;
        }
        let ordered = ranking.in_order(filter.order, filter.only_idle).into_iter();
        let ids = Vec::from_iter(ordered.skip(page.0 as usize).take(page.1 as usize));
        if ids.len() > MOST_ROWS as usize {
            return Err(StoreError::TooManyRows);
        }
        load_runs(&self.database, &ids, Detail::LatestPeriod)
    }
}
