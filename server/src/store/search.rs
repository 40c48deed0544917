//! Finds runs by the words that a person types.

use api::calls::web::SearchJobs;
use libpower::run::RunState;
use libpower::usage::Label;

use super::history::{IS_LISTED, StoredRun, is_named, is_no_earlier_try, labels, select_runs};
use super::parameter::listed;
use super::{HistoryReader, StoreError};

/// Names have no index, so a search by words reads only this many of the newest runs.
pub const SEARCHED_RUNS: i64 = 200_000;
pub const MOST_WORDS: usize = 8;

/// Whether the user, account, pool or a profile holds this lower-case word.
fn is_about(label: &Label, word: &str) -> bool {
    let mut names = label.account.iter().chain(&label.pool).chain([&label.user]);
    let profiles = label.profiles.to_string().to_lowercase();
    profiles.contains(&word.replace('-', "_"))
        || names.any(|name| name.to_lowercase().contains(word))
}

/// The SQL condition that a run has one of these labels, and that the label holds the word.
fn has_label_about(labels: &[(i64, Label)], word: &str) -> String {
    let about = labels.iter().filter(|(_, label)| is_about(label, word));
    let ids = String::from_iter(about.map(|(id, _)| format!(",{id}")));
    // The plus keeps SQLite from building an index for it, and MariaDB takes no empty list.
    format!("+label IN (-1{ids})")
}

fn has_state(state: RunState) -> &'static str {
    match state {
        RunState::Running => "id IN (SELECT id FROM `groups`) AND ended_ms IS NULL AND NOT refused",
        RunState::Ended => "ended_ms IS NOT NULL AND NOT refused",
        RunState::Refused => "refused",
    }
}

impl HistoryReader {
    /// The newest runs that match every word. A job's id finds it however old it is.
    pub fn search(
        &self,
        search: &SearchJobs,
        owner: Option<u32>,
    ) -> Result<Vec<StoredRun>, StoreError> {
        let database = self.connect()?;
        let mut labels = labels(&database)?;
        labels.retain(|(_, label)| owner.is_none_or(|owner| owner == label.uid));
        let mut conditions = vec![IS_LISTED.to_owned(), has_label_about(&labels, "")];
        if let Some(state) = search.state {
            conditions.push(has_state(state).to_owned());
        }
        let mut values = Vec::new();
        for word in search.text.split_whitespace() {
            values.push(word);
            let typed = format!("?{}", values.len());
            let named = match word.parse() {
                Ok(job) => format!("{} OR", is_named(job)),
                Err(_) => String::new(),
            };
            conditions.push(format!(
                "({named} id > (SELECT max(id) FROM runs) - {SEARCHED_RUNS} AND ({} OR instr(lower({}), lower({typed}))))",
                has_label_about(&labels, &word.to_lowercase()),
                database.field("json", "title")
            ));
        }
        conditions.push(is_no_earlier_try(&database));
        // Without words, the index by start has every column that is asked for.
        let order = if values.is_empty() {
            "started_ms DESC, id DESC"
        } else {
            "+started_ms DESC, id DESC"
        };
        let query = format!(
            "SELECT json FROM runs WHERE {} ORDER BY {order} LIMIT {} OFFSET {}",
            conditions.join(" AND "),
            search.limit,
            search.offset
        );
        select_runs(&database, &query, &listed(&values))
    }
}
