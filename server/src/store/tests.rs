mod loss;
mod mariadb;
mod moves;

use ledger::HistoryEntry;
use libpower::accounts::AccountTree;
use libpower::allocation::{AllocatedGpu, AllocationId, EndedBy, Ending};
use libpower::counters::{CounterTotals, Counters};
use libpower::job::JobName;
use libpower::protocol::operation::Event;
use libpower::run::Run;
use libpower::units::JobId;
use libpower::usage::{
    Grouping, IdleStretch, Interval, Label, Row, RunFilter, Tariffs, Usage, UsageQuery, UsageReport,
};

use std::fs::File;
use std::path::Path;

use libpower::allocation::NodeAllocation;

use super::*;
use mariadb::MariaDb;

struct TestDatabase {
    store: Store,
    history: HistoryReader,
    folder: tempfile::TempDir,
    server: Option<MariaDb>,
}

/// Runs each test on both stores.
macro_rules! on_both_stores {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn sqlite() {
                super::$test(super::TestDatabase::new());
            }

            #[test]
            fn mariadb() {
                super::$test(super::TestDatabase::on_mariadb());
            }
        }
    )*};
}

impl TestDatabase {
    fn new() -> TestDatabase {
        TestDatabase::open(tempfile::tempdir().unwrap(), None)
    }

    fn on_mariadb() -> TestDatabase {
        TestDatabase::open(tempfile::tempdir().unwrap(), Some(MariaDb::start()))
    }

    fn open(folder: tempfile::TempDir, server: Option<MariaDb>) -> TestDatabase {
        let location = location(folder.path(), server.as_ref());
        TestDatabase {
            store: match Candidate::of(&location) {
                Some(mut candidate) => mariadb::lead(&mut candidate),
                None => Store::open(folder.path()).unwrap(),
            },
            history: HistoryReader::new(location),
            folder,
            server,
        }
    }

    fn record(&mut self, entries: impl IntoIterator<Item = HistoryEntry>) {
        for entry in entries {
            self.store.record(entry).unwrap();
        }
        self.store.commit(&Effects::default()).unwrap();
    }

    fn report(&self, by: Grouping, from: u64, until: u64) -> UsageReport {
        let query = UsageQuery {
            by,
            window: seconds(from, until),
            ..UsageQuery::default()
        };
        let mut usage = Usage::new(query, None, AccountTree::new(), &Tariffs::default());
        self.history.snapshot().unwrap().add_to(&mut usage).unwrap();
        usage.finish()
    }

    fn latest_run(&self, job: u32, detail: Detail) -> Option<StoredRun> {
        let runs = self
            .history
            .runs_of(JobName::Plain(JobId(job)), detail, |_| true);
        runs.unwrap().into_iter().next()
    }

    fn listed(&self, filter: &RunFilter, owner: Option<u32>) -> Vec<u64> {
        let runs = self
            .history
            .runs(filter, owner, &AccountTree::new(), 0, 100)
            .unwrap();
        runs.iter().map(|(run, _)| run.id.0).collect()
    }

    fn rows(&self, table: &str) -> u32 {
        let query = format!("SELECT count(*) FROM {table}");
        self.store.database.number(&query, &[]).unwrap().unwrap() as u32
    }
}

fn location(folder: &Path, server: Option<&MariaDb>) -> Location {
    match server {
        Some(server) => Location::in_mariadb(folder, &server.url(), None).unwrap(),
        None => Location::in_folder(folder),
    }
}

fn at(second: u64) -> Timestamp {
    Timestamp(second * 1000)
}

fn seconds(from: u64, until: u64) -> Interval {
    Interval {
        from: at(from),
        until: at(until),
    }
}

/// Odd ids are alice's and even ones bob's.
fn run(id: u32, from: u64, until: Option<u64>) -> Run {
    let mut run = Run {
        id: GroupId(id.into()),
        pool: Some("main".into()),
        started: at(from),
        ended: until.map(at),
        ..Run::default()
    };
    (run.job.id, run.job.uid) = (JobId(id), id % 2);
    run.job.user = ["bob", "alice"][id as usize % 2].into();
    run
}

/// The run, and its allocation of a GPU whose counter reads the square of the second in joules.
fn with_allocation(run: Run, shared: bool, periods: u64) -> [HistoryEntry; 2] {
    let counters = |time: Timestamp| Counters {
        energy_mj: Some(time.0 * time.0 / 1000),
        throttled_ns: None,
    };
    let mut totals = CounterTotals::start(counters(run.started), run.started);
    run.ended
        .inspect(|ended| totals.advance(counters(*ended), *ended));
    let period = |from| {
        let json = serde_json::json!({"from": from, "profiles": [], "cause": {"kind": "target"}});
        serde_json::from_value(json).unwrap()
    };
    let allocation = NodeAllocation {
        id: AllocationId(format!("hold-{}", run.id.0)),
        node: "n1".into(),
        started: run.started,
        ending: run.ended.map(|at| Ending {
            at,
            by: EndedBy::Epilog,
        }),
        gpus: vec![AllocatedGpu {
            shared,
            totals,
            timeline: (0..periods).map(period).collect(),
            ..AllocatedGpu::default()
        }],
        ..NodeAllocation::default()
    };
    [
        HistoryEntry::Allocation(run.id, allocation),
        HistoryEntry::Run(run),
    ]
}

/// Jobs, GPU-seconds and joules.
fn figures(row: &Row) -> (u64, f64, Option<f64>) {
    let joules = row.energy_kwh.map(|kwh| (kwh * 3.6e6).round());
    (row.jobs, (row.gpu_hours * 3600.0).round(), joules)
}

fn a_run_counts_once_in_whatever_order_and_however_often_it_is_stored(mut db: TestDatabase) {
    db.record(with_allocation(run(1, 10, None), false, 1));
    assert_eq!(db.report(Grouping::Pool, 0, 100).rows, []);
    db.record(with_allocation(run(1, 10, Some(20)), false, 1));
    db.record(with_allocation(run(1, 10, Some(20)), false, 1));
    db.record(
        with_allocation(run(2, 20, Some(30)), false, 1)
            .into_iter()
            .rev(),
    );
    let rows = db.report(Grouping::Pool, 0, 100).rows;
    assert_eq!((rows.len(), figures(&rows[0])), (1, (2, 20.0, Some(800.0))));

    let moved = Run {
        pool: Some("other".into()),
        ..run(2, 20, Some(30))
    };
    db.record([HistoryEntry::Run(moved)]);
    let rows = db.report(Grouping::Pool, 0, 100).rows;
    assert_eq!(rows[1].name.as_deref(), Some("other"));
    assert_eq!(figures(&rows[1]), (1, 10.0, Some(500.0)));
}

fn old_runs_get_their_labels_in_steps(mut db: TestDatabase) {
    for id in 1..=5 {
        let mut run = run(id, 10, Some(20));
        run.job.qos = Some("night".into());
        db.record(with_allocation(run, false, 1));
    }
    let whole = db.report(Grouping::Qos, 0, 100).rows;
    let bare = db
        .store
        .label_id(&Label::of(&run(1, 10, Some(20))))
        .unwrap();
    for table in ["runs", "holds"] {
        db.store
            .write(&format!("UPDATE {table} SET label = {bare}"), &[])
            .unwrap();
    }
    db.store.put(UNLABELLED_BELOW, &6).unwrap();
    db.record([]);
    assert_ne!(db.report(Grouping::Qos, 0, 100).rows, whole);

    let steps = [(); 4].map(|()| db.store.label_old_runs(2).unwrap());
    db.record([]);
    assert_eq!(steps, [true, true, false, false]);
    assert_eq!(db.report(Grouping::Qos, 0, 100).rows, whole);
}

fn jobs_without_gpus_are_only_counted_and_refused_ones_only_listed(mut db: TestDatabase) {
    let refused = Run {
        refusal: Some("no room".into()),
        ..run(2, 10, Some(10))
    };
    db.record([run(1, 10, Some(20)), run(2, 10, None), refused].map(HistoryEntry::Run));
    let UsageReport { rows, total, .. } = db.report(Grouping::User, 0, 100);
    assert_eq!((rows.len(), rows[0].name.as_deref()), (1, Some("alice")));
    assert_eq!(
        (figures(&total), total.mean_power_w),
        ((1, 0.0, Some(0.0)), None)
    );
    assert_eq!(db.listed(&RunFilter::default(), None), [2]);
    assert!(db.latest_run(1, Detail::Timelines).is_none());

    // A Prolog that comes after the job's end shows that it had GPUs after all.
    let [late, _] = with_allocation(run(1, 10, Some(20)), false, 1);
    db.record([late]);
    assert_eq!(
        figures(&db.report(Grouping::Node, 0, 100).total),
        (1, 10.0, Some(300.0))
    );
    assert_eq!(db.report(Grouping::Node, 0, 100).rows.len(), 1);
    assert_eq!(db.listed(&RunFilter::default(), None), [2, 1]);
}

fn shares_outside_the_window_help_to_split_those_across_its_edge(mut db: TestDatabase) {
    db.record(with_allocation(run(1, 0, Some(40)), true, 1));
    db.record(with_allocation(run(2, 10, Some(19)), true, 1));
    db.record(with_allocation(run(4, 21, Some(30)), true, 1));
    let halves = [(0, 20), (20, 40)]
        .map(|(from, until)| figures(&db.report(Grouping::User, from, until).total));
    assert_eq!(halves, [(2, 20.0, Some(401.0)), (2, 20.0, Some(1199.0))]);
}

fn a_search_in_sql_finds_what_the_filter_accepts(mut db: TestDatabase) {
    let mut runs = [run(3, 30, None), run(2, 20, Some(30)), run(1, 10, Some(20))];
    runs[1].job.account = Some("Physics".into());
    runs[2].request.profiles = "max-q,llm-training".parse().unwrap();
    db.record(
        runs.iter()
            .flat_map(|run| with_allocation(run.clone(), false, 1)),
    );
    for (filter, expected) in [
        (r#"{"user": "alice"}"#, &[3, 1][..]),
        (r#"{"user": "carol"}"#, &[]),
        (r#"{"account": "physics"}"#, &[2]),
        (r#"{"profiles": [1]}"#, &[1]),
        (r#"{"since_ms": 30000}"#, &[3, 2]),
        (r#"{"until_ms": 20000}"#, &[1]),
        (r#"{"until_ms": 18446744073709551615}"#, &[3, 2, 1]),
    ] {
        let filter: RunFilter = serde_json::from_str(filter).unwrap();
        let accepted = runs
            .iter()
            .filter(|run| filter.accepts(run, &AccountTree::new()));
        assert_eq!(Vec::from_iter(accepted.map(|run| run.id.0)), expected);
        assert_eq!(db.listed(&filter, None), expected);
    }
    assert_eq!(db.listed(&RunFilter::default(), Some(0)), [2]);
}

fn idle(from: u64, until: u64) -> IdleStretch {
    IdleStretch {
        time: seconds(from, until),
        gpus: 2,
        measured_s: 2.0 * (until - from) as f64,
        joules: 1000.0,
    }
}

fn the_idle_time_of_an_outage_is_unmeasured(mut db: TestDatabase) {
    for stretch in [idle(0, 10), idle(10, 20), idle(50, 60)] {
        db.store.record_idle(&stretch).unwrap();
    }
    db.record([]);
    let idle = |from, until| figures(&db.report(Grouping::User, from, until).idle.unwrap());
    assert_eq!(idle(5, 55), (0, 100.0, Some(2000.0)));
    assert_eq!(idle(25, 45), (0, 40.0, None));
}

fn pruning_takes_small_steps_and_spares_what_is_running_or_recent(mut db: TestDatabase) {
    db.record(with_allocation(run(1, 10, Some(20)), false, 25));
    db.record(with_allocation(run(2, 10, None), false, 3));
    db.record(with_allocation(run(3, 10, Some(200)), false, 3));
    // One whose allocation is still open, one that still has a group, and one without GPUs.
    db.record(with_allocation(run(4, 10, None), false, 1));
    db.record([4, 5, 6].map(|id| HistoryEntry::Run(run(id, 10, Some(20)))));
    db.store
        .write("INSERT INTO `groups` VALUES (5, '')", &[])
        .unwrap();
    for second in [50, 150] {
        db.store.record_idle(&idle(50 - 10, second)).unwrap();
        db.record([HistoryEntry::Event(Event {
            id: 0,
            at_ms: at(second),
            who: "root".into(),
            what: "something".into(),
        })]);
    }
    let counts = || ["runs", "holds", "periods", "events", "idle"].map(|table| db.rows(table));
    assert_eq!(counts(), [6, 4, 28, 2, 2]);
    let mut has_more = true;
    while has_more {
        let before: u32 = counts().iter().sum();
        has_more = db.store.prune(at(100), 4).unwrap();
        let deleted = before - counts().iter().sum::<u32>();
        assert!(
            if has_more { deleted == 4 } else { deleted < 4 },
            "{deleted}"
        );
    }
    assert_eq!(counts(), [4, 3, 4, 1, 1]);
}

#[test]
fn a_copy_has_what_was_committed_and_restores_beside_a_stale_log() {
    let mut db = TestDatabase::new();
    db.record(with_allocation(run(1, 10, Some(20)), false, 1));
    db.store
        .record(HistoryEntry::Run(run(2, 30, None)))
        .unwrap();
    let mut copy = db.history.copy().unwrap();
    db.record((3..50).flat_map(|id| with_allocation(run(id, 30, Some(40)), false, 9)));
    assert!(!db.folder.path().join("gpupowerd.db-copy").exists());

    // The state that `kill -9` leaves, with the backup put in place.
    let restored = tempfile::tempdir().unwrap();
    std::fs::copy(
        db.folder.path().join(LOG),
        restored.path().join("gpupowerd.db-wal"),
    )
    .unwrap();
    std::io::copy(
        &mut copy,
        &mut File::create(restored.path().join(DATABASE)).unwrap(),
    )
    .unwrap();
    let db = TestDatabase::open(restored, None);
    assert_eq!(db.listed(&RunFilter::default(), None), [1]);
}

fn a_timeline_is_read_only_where_it_is_wanted(mut db: TestDatabase) {
    db.record(with_allocation(run(1, 10, Some(20)), false, 25));
    let periods = [false, true].map(|only_latest| {
        let found = db.latest_run(
            1,
            if only_latest {
                Detail::LatestPeriod
            } else {
                Detail::Timelines
            },
        );
        found.unwrap().1[0].gpus[0].timeline.len()
    });
    assert_eq!(periods, [25, 1]);
}

fn a_list_too_long_for_one_reply_is_refused_and_comes_in_pages(db: TestDatabase) {
    let digits =
        "(SELECT 0 AS d UNION SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4 UNION SELECT 5
        UNION SELECT 6 UNION SELECT 7 UNION SELECT 8 UNION SELECT 9 UNION SELECT 10)";
    let fill = format!(
        "INSERT INTO events (at_ms, who, what) SELECT 0, '', ''
        FROM {digits} a, {digits} b, {digits} c, {digits} d, {digits} e"
    );
    db.store.database.execute(&fill, &[]).unwrap();
    let all = db.history.events(None, None, u32::MAX);
    assert!(matches!(all, Err(StoreError::TooManyRows)));
    let page = db.history.events(None, Some(4), u32::MAX).unwrap();
    assert_eq!(Vec::from_iter(page.iter().map(|it| it.id)), [1, 2, 3]);
}

fn a_search_finds_text_as_it_was_typed_and_hides_earlier_tries(mut db: TestDatabase) {
    let mut runs = [
        run(1, 10, Some(10)),
        run(2, 20, Some(30)),
        run(3, 30, Some(40)),
    ];
    runs[0].refusal = Some("no room".into());
    (runs[1].job.id, runs[1].job.restart_count) = (JobId(1), 10);
    runs[0].job.restart_count = 9;
    runs[2].title = Some("Ünï 🚀 100%'?1\\".into());
    db.record([HistoryEntry::Run(runs[0].clone())]);
    db.record(
        runs[1..]
            .iter()
            .flat_map(|run| with_allocation(run.clone(), false, 1)),
    );
    for (text, expected) in [
        ("", &[3, 2][..]),
        ("🚀 %'?1\\", &[3]),
        ("BOB", &[2]),
        ("_", &[]),
    ] {
        let search = serde_json::json!({"text": text, "offset": 0, "limit": 9});
        let found = db
            .history
            .search(&serde_json::from_value(search).unwrap(), None)
            .unwrap();
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| it.0.id.0)),
            expected,
            "{text}"
        );
    }
    let found = db.latest_run(3, Detail::Timelines);
    assert_eq!(found.unwrap().0, runs[2]);
}

fn a_batch_that_is_rolled_back_leaves_nothing(mut db: TestDatabase) {
    let [allocation, _] = with_allocation(run(1, 10, Some(20)), false, 3);
    db.store.record(allocation).unwrap();
    db.store.roll_back();
    db.record([]);
    assert_eq!(["holds", "periods"].map(|table| db.rows(table)), [0, 0]);
}

on_both_stores!(
    old_runs_get_their_labels_in_steps,
    a_run_counts_once_in_whatever_order_and_however_often_it_is_stored,
    jobs_without_gpus_are_only_counted_and_refused_ones_only_listed,
    shares_outside_the_window_help_to_split_those_across_its_edge,
    a_search_in_sql_finds_what_the_filter_accepts,
    the_idle_time_of_an_outage_is_unmeasured,
    pruning_takes_small_steps_and_spares_what_is_running_or_recent,
    a_timeline_is_read_only_where_it_is_wanted,
    a_list_too_long_for_one_reply_is_refused_and_comes_in_pages,
    a_search_finds_text_as_it_was_typed_and_hides_earlier_tries,
    a_batch_that_is_rolled_back_leaves_nothing,
);
