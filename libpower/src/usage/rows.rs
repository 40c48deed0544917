//! A report's rows while they are added up: one for each name, or pair of names.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};

use super::report::{Row, Sums};
use super::{Grouping, Label, UsageQuery};
use crate::accounts::{AccountTree, ROOT_ACCOUNT, lineage};
use crate::hostlist::natural_cmp;
use crate::run::GroupId;

/// Positions among the names. The first, 0, stands for no name.
type Names = [usize; 2];

#[derive(Clone, Copy, Debug)]
pub(super) enum RowKey {
    Row(usize),
    /// The node's name goes at this position.
    EachNode(Names, usize),
}

#[derive(Debug, Default)]
struct OpenRow {
    names: Names,
    runs: Vec<GroupId>,
    sums: Sums,
}

#[derive(Debug)]
pub(super) struct Rows {
    groupings: [Option<Grouping>; 2],
    accounts: AccountTree,
    /// The account beneath which sub-accounts are rolled up.
    rolled_up_to: Option<String>,
    /// No account above this one has all its jobs in the report.
    top: Option<String>,
    names: Vec<Option<String>>,
    name_places: HashMap<String, usize>,
    rows: Vec<OpenRow>,
    row_places: HashMap<Names, usize>,
}

pub(super) struct Totals {
    pub rows: Vec<Row>,
    pub parents: Vec<Row>,
    pub sums: Sums,
    pub jobs: u64,
}

impl Rows {
    pub fn new(query: &UsageQuery, accounts: AccountTree) -> Rows {
        let top = query.account.as_deref().map(str::to_lowercase);
        Rows {
            groupings: [Some(query.by), query.then_by],
            accounts,
            rolled_up_to: query
                .roll_up
                .then(|| top.clone().unwrap_or(ROOT_ACCOUNT.to_owned())),
            top,
            names: vec![None],
            name_places: HashMap::from([(String::new(), 0)]),
            rows: Vec::new(),
            row_places: HashMap::new(),
        }
    }

    pub fn accounts(&self) -> &AccountTree {
        &self.accounts
    }

    fn name_place(&mut self, name: &str) -> usize {
        if let Some(place) = self.name_places.get(name) {
            return *place;
        }
        self.name_places.insert(name.to_owned(), self.names.len());
        self.names.push(Some(name.to_owned()));
        self.names.len() - 1
    }

    fn row_place(&mut self, names: Names) -> usize {
        *self.row_places.entry(names).or_insert_with(|| {
            self.rows.push(OpenRow {
                names,
                ..OpenRow::default()
            });
            self.rows.len() - 1
        })
    }

    pub fn key_of(&mut self, label: &Label) -> RowKey {
        let names = self.groupings.map(|by| {
            let mut name = by.and_then(|by| label.name(by));
            if let (Some(Grouping::Account), Some(top)) = (by, &self.rolled_up_to) {
                let beneath = lineage(&self.accounts, name.as_deref()).take_while(|it| it != top);
                name = beneath.last().or(name);
            }
            self.name_place(&name.unwrap_or_default())
        });
        match self
            .groupings
            .iter()
            .position(|by| *by == Some(Grouping::Node))
        {
            Some(position) => RowKey::EachNode(names, position),
            None => RowKey::Row(self.row_place(names)),
        }
    }

    pub fn place_of(&mut self, key: RowKey, node: &str) -> usize {
        match key {
            RowKey::Row(place) => place,
            RowKey::EachNode(mut names, position) => {
                names[position] = self.name_place(node);
                self.row_place(names)
            }
        }
    }

    pub fn add(&mut self, place: usize, run: Option<GroupId>, sums: &Sums) {
        let row = &mut self.rows[place];
        row.runs.extend(run);
        row.sums.add(sums);
    }

    pub fn finish(mut self) -> Totals {
        let has_parents =
            self.groupings == [Some(Grouping::Account), None] && self.rolled_up_to.is_none();
        let (mut rows, mut all_runs, mut sums) = (Vec::new(), Vec::new(), Sums::default());
        let mut families = BTreeMap::<String, Family>::new();
        for mut open in std::mem::take(&mut self.rows) {
            if open.runs.is_empty() {
                continue;
            }
            let [name, second_name] = open.names.map(|place| self.names[place].clone());
            let jobs = count_distinct(&mut open.runs);
            let accounts = if has_parents {
                self.accounts_from(name.as_deref())
            } else {
                Vec::new()
            };
            for (height, account) in accounts.iter().enumerate() {
                let family = families.entry(account.clone()).or_default();
                family.sums.add(&open.sums);
                family.jobs += jobs;
                family.has_children |= height > 0;
            }
            let parent = accounts.get(1).cloned();
            rows.push(Row {
                name,
                second_name,
                parent,
                ..open.sums.row(jobs)
            });
            all_runs.append(&mut open.runs);
            sums.add(&open.sums);
        }
        rows.sort_by(|a, b| {
            by_name(&a.name, &b.name).then_with(|| by_name(&a.second_name, &b.second_name))
        });
        families.retain(|_, family| family.has_children);
        let parents = families.into_iter().map(|(account, family)| Row {
            parent: self.accounts_from(Some(&account)).get(1).cloned(),
            name: Some(account),
            ..family.sums.row(family.jobs)
        });
        Totals {
            rows,
            parents: parents.collect(),
            sums,
            jobs: count_distinct(&mut all_runs),
        }
    }

    /// An account and those above it that the report covers whole. The root's figures are the total's.
    fn accounts_from(&self, account: Option<&str>) -> Vec<String> {
        let mut accounts = Vec::new();
        for account in lineage(&self.accounts, account) {
            if account == ROOT_ACCOUNT || accounts.contains(&account) {
                break;
            }
            accounts.push(account);
            if accounts.last() == self.top.as_ref() {
                break;
            }
        }
        accounts
    }
}

/// An account together with those beneath it.
#[derive(Default)]
struct Family {
    sums: Sums,
    jobs: u64,
    has_children: bool,
}

/// No name comes last.
fn by_name(a: &Option<String>, b: &Option<String>) -> Ordering {
    match (a, b) {
        (Some(a), Some(b)) => natural_cmp(a, b),
        (a, b) => b.cmp(a),
    }
}

fn count_distinct(runs: &mut Vec<GroupId>) -> u64 {
    runs.sort_unstable();
    runs.dedup();
    runs.len() as u64
}
