//! Finds runs by the words that a person types.

use std::collections::BTreeSet;

use api::calls::web::SearchJobs;
use libpower::profile::ProfileSet;
use libpower::report::RunState;
use libpower::usage::Label;

use super::history::{IS_LISTED, StoredRun, is_named, is_no_earlier_try, labels, select_runs};
use super::parameter::listed;
use super::{HistoryReader, StoreError};

/// Names have no index, so a search by words reads only this many of the newest runs.
pub const SEARCHED_RUNS: i64 = 200_000;
pub const MOST_WORDS: usize = 8;
const MOST_OTHER_LETTERS: usize = 40;

/// Whether the user, account, pool or a profile holds this lower-case word.
fn is_about(label: &Label, word: &str, named: Option<ProfileSet>) -> bool {
    let mut names = label.account.iter().chain(&label.pool).chain([&label.user]);
    label.profiles.answers_to(word, named) || names.any(|name| name.to_lowercase().contains(word))
}

/// The SQL condition that a run has one of these labels, and that the label holds the word.
fn has_label_about(labels: &[(i64, Label)], word: &str) -> String {
    // A number is a job here, and no profile's id.
    let named = word
        .parse()
        .ok()
        .filter(|_| word.contains(char::is_alphabetic));
    let about = labels
        .iter()
        .filter(|(_, label)| is_about(label, word, named));
    let ids = String::from_iter(about.map(|(id, _)| format!(",{id}")));
    // The plus keeps SQLite from building an index for it, and MariaDB takes no empty list.
    format!("+label IN (-1{ids})")
}

/// SQLite's `lower` knows only ASCII, so the other letters of a lower-case word are lowered one by one.
fn lowered(text: &str, word: &str) -> String {
    let letters = BTreeSet::from_iter(
        word.chars()
            .filter(|it| !it.is_ascii() && it.is_lowercase()),
    );
    let mut sql = format!("lower({text})");
    for letter in letters.into_iter().take(MOST_OTHER_LETTERS) {
        let capital = letter.to_uppercase();
        if capital.len() == 1 {
            sql = format!("replace({sql}, '{capital}', '{letter}')");
        }
    }
    sql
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
        let text = search.text.to_lowercase();
        for word in text.split_whitespace() {
            values.push(word);
            let typed = format!("?{}", values.len());
            let named = match word.parse() {
                Ok(job) => format!("{} OR", is_named(job)),
                Err(_) => String::new(),
            };
            conditions.push(format!(
                "({named} id > (SELECT max(id) FROM runs) - {SEARCHED_RUNS} AND ({} OR instr({}, {typed})))",
                has_label_about(&labels, word), lowered(&database.field("json", "title"), word)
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
