//! Backups from either store, loaded into either.

use super::*;

fn backup_of(db: &TestDatabase) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    std::io::copy(&mut db.history.copy().unwrap(), &mut file).unwrap();
    file
}

fn loaded(db: TestDatabase, file: &Path) -> (TestDatabase, Result<(), StoreError>) {
    let TestDatabase {
        store,
        folder,
        server,
        ..
    } = db;
    store.close().unwrap();
    let location = location(folder.path(), server.as_ref());
    let result = mariadb::wait_for("the lease", || match load_backup(&location, file) {
        Err(StoreError::Led) => None,
        result => Some(result),
    });
    (TestDatabase::open(folder, server), result)
}

fn contents(db: &TestDatabase) -> Vec<String> {
    let mut all = Vec::new();
    for (table, columns) in &schema::TABLES[1..] {
        let query = format!("SELECT * FROM {table} ORDER BY 1, 2");
        let rows = db.store.database.rows(&query, &[], |row| {
            (0..*columns)
                .map(|at| row.get(at))
                .collect::<Result<Vec<rusqlite::types::Value>, _>>()
        });
        all.extend(rows.unwrap().iter().map(|row| format!("{table} {row:?}")));
    }
    all.sort();
    all
}

#[test]
fn a_site_moves_to_mariadb_and_back_with_all_that_it_had() {
    let mut first = TestDatabase::new();
    first.store.record_idle(&idle(0, 10)).unwrap();
    first.record((1..300).flat_map(|id| with_allocation(run(id, 30, Some(40)), id % 9 == 0, 3)));
    let mut from = backup_of(&first);
    for mut target in [TestDatabase::on_mariadb(), TestDatabase::new()] {
        target.record(with_allocation(run(900, 30, Some(40)), false, 1));
        let (mut target, result) = loaded(target, from.path());
        result.unwrap();
        assert_eq!(contents(&target), contents(&first));
        assert!(target.store.load().unwrap().is_restored);
        target
            .store
            .commit(&Effects {
                needs_fsync: true,
                ..Effects::default()
            })
            .unwrap();
        assert!(!target.store.load().unwrap().is_restored);
        let mut kept = target.folder.path().read_dir().unwrap().flatten();
        assert!(kept.any(|it| it.file_name().to_string_lossy().starts_with("replaced-")));
        from = backup_of(&target);
    }
}

#[test]
fn a_file_that_is_no_whole_backup_replaces_nothing() {
    for mut db in [TestDatabase::on_mariadb(), TestDatabase::new()] {
        db.record((1..300).flat_map(|id| with_allocation(run(id, 30, Some(40)), false, 3)));
        let before = contents(&db);
        let file = backup_of(&db);
        for length in [100_000, 0] {
            file.as_file().set_len(length).unwrap();
            let result;
            (db, result) = loaded(db, file.path());
            assert!(matches!(result, Err(StoreError::NoBackup { .. })));
            assert_eq!(contents(&db), before);
        }
    }
}
