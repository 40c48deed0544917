//! Databases that are lost, while the server is stopped and while it runs.

use std::{fs, io};

use rusqlite::Connection;

use libpower::protocol::sync::{Generation, NodeReport};

use super::*;

fn flushed() -> Effects {
    Effects {
        needs_fsync: true,
        ..Effects::default()
    }
}

fn with_jobs() -> TestDatabase {
    let mut db = TestDatabase::new();
    db.record((1..50).flat_map(|id| with_allocation(run(id, 30, Some(40)), false, 9)));
    db
}

fn jobs_in(state_dir: &Path) -> usize {
    let _store = Store::open(state_dir).unwrap();
    let runs = HistoryReader::new(Location::in_folder(state_dir)).runs(
        &RunFilter::default(),
        None,
        &Default::default(),
        0,
        100,
    );
    runs.unwrap().len()
}

fn cut_to(path: &Path, length: u64) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(length).unwrap();
}

/// The files as `kill -9` leaves them.
fn killed(db: &TestDatabase, names: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        fs::copy(db.folder.path().join(name), folder.path().join(name)).unwrap();
    }
    folder
}

fn assert_lost<T>(result: Result<T, StoreError>) {
    let error = result.err().unwrap();
    assert!(matches!(error, StoreError::Lost { .. }), "{error}");
}

#[test]
fn a_lost_database_is_refused_until_it_is_given_up_on_purpose() {
    let mishaps: [fn(&Path); 6] = [
        |path| fs::remove_file(path).unwrap(),
        |path| cut_to(path, 0),
        |path| cut_to(path, 50),
        |path| cut_to(path, path.metadata().unwrap().len() - 4096),
        |path| fs::write(path, [b'x'; 8192]).unwrap(),
        |path| {
            let database = Connection::open(path).unwrap();
            database.execute_batch("DELETE FROM ledger").unwrap();
        },
    ];
    for mishap in mishaps {
        let TestDatabase { folder, store, .. } = with_jobs();
        store.close().unwrap();
        mishap(&folder.path().join(DATABASE));
        assert_lost(Store::open(folder.path()));
        assert_lost(Store::open(folder.path()));
        open::start_afresh(folder.path()).unwrap();
        assert_eq!(jobs_in(folder.path()), 0);
        let again = open::start_afresh(folder.path());
        assert!(matches!(again, Err(StoreError::NotLost(_))));
    }
}

#[test]
fn a_log_without_its_whole_database_is_refused() {
    let mut db = with_jobs();
    sqlite::empty_log(&db.store.database).unwrap();
    db.store.commit(&flushed()).unwrap();
    let only_log = killed(&db, &[LOG]);
    assert_lost(Store::open(only_log.path()));
    assert!(only_log.path().join(LOG).exists());

    let cut_short = killed(&db, &[DATABASE, LOG, LOCK]);
    let path = cut_short.path().join(DATABASE);
    cut_to(&path, path.metadata().unwrap().len() - 4096);
    assert_lost(Store::open(cut_short.path()));
}

#[test]
fn the_site_s_settings_outlast_the_log() {
    let mut db = TestDatabase::new();
    let effects = Effects {
        site: Some(Default::default()),
        ..flushed()
    };
    db.store.commit(&effects).unwrap();
    let folder = killed(&db, &[DATABASE, LOCK]);
    let store = Store::open(folder.path()).unwrap();
    assert!(store.get::<ledger::SiteRow>("site").unwrap().is_some());
}

#[test]
fn a_database_that_goes_while_in_use_takes_no_change_and_is_rescued() {
    let mishaps: [fn(&Path); 3] = [
        |folder| fs::remove_file(folder.join(DATABASE)).unwrap(),
        |folder| fs::remove_dir_all(folder).unwrap(),
        |folder| {
            fs::write(folder.join("other"), "").unwrap();
            fs::rename(folder.join("other"), folder.join(DATABASE)).unwrap();
        },
    ];
    for mishap in mishaps {
        let TestDatabase {
            folder, mut store, ..
        } = with_jobs();
        mishap(folder.path());
        store.record(HistoryEntry::Run(run(99, 50, None))).unwrap();
        assert_lost(store.commit(&Effects::default()));
        drop(store);
        assert_lost(Store::open(folder.path()));
        let rescued = folder.path().join("gpupowerd-rescued.db");
        fs::copy(rescued, folder.path().join(DATABASE)).unwrap();
        assert_eq!(jobs_in(folder.path()), 49);
    }
}

#[test]
fn a_database_that_is_written_over_while_in_use_is_noticed() {
    let mut db = with_jobs();
    let mut backup = db.history.copy().unwrap();
    let mut file = File::create(db.folder.path().join(DATABASE)).unwrap();
    assert_lost(db.store.check_files());
    io::copy(&mut backup, &mut file).unwrap();
    assert_lost(db.store.check_files());
}

#[test]
fn deleting_the_log_while_in_use_loses_nothing() {
    let mut db = with_jobs();
    fs::remove_file(db.folder.path().join(LOG)).unwrap();
    assert!(db.store.check_files().unwrap_err().is_fatal());
    assert_eq!(jobs_in(killed(&db, &[DATABASE, LOCK]).path()), 49);
}

#[test]
fn a_node_shows_that_a_new_database_is_not_the_first() {
    let report = |node: &str, generation| NodeReport {
        node: node.to_owned(),
        generation: Generation(generation),
        ..NodeReport::default()
    };
    let TestDatabase {
        folder, mut store, ..
    } = TestDatabase::new();
    store.check_report(&report("n1", 0)).unwrap();
    store.check_report(&report("n1", 7)).unwrap();
    assert_lost(store.check_report(&report("n2", 7)));
    drop(store);
    assert_lost(Store::open(folder.path()));
    open::start_afresh(folder.path()).unwrap();
    let mut store = Store::open(folder.path()).unwrap();
    store.check_report(&report("n2", 7)).unwrap();
}

#[test]
fn a_clean_stop_leaves_one_whole_file_though_a_reader_is_connected() {
    let TestDatabase { folder, store, .. } = with_jobs();
    let reader = Location::in_folder(folder.path()).open_to_read().unwrap();
    assert!(reader.has_rows("runs").unwrap());
    store.close().unwrap();
    let moved = tempfile::tempdir().unwrap();
    fs::copy(folder.path().join(DATABASE), moved.path().join(DATABASE)).unwrap();
    assert_eq!(jobs_in(moved.path()), 49);
}
