//! The database's layout. A release only ever appends to `MIGRATIONS`.

use rusqlite::Connection;

use super::StoreError;

/// Entry n takes a database from version n to n + 1. Columns named `json` hold libpower's types.
const MIGRATIONS: [&str; 2] = [FIRST_TABLES, GRANTS];

const FIRST_TABLES: &str = "
    CREATE TABLE ledger (key TEXT PRIMARY KEY, json TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE nodes (name TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE groups (id INTEGER PRIMARY KEY, json TEXT NOT NULL);

    CREATE TABLE labels (id INTEGER PRIMARY KEY, json TEXT NOT NULL UNIQUE);

    -- Searches and reports read the indexes alone, which is why these repeat so many columns.
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        job_id INTEGER NOT NULL,
        alias TEXT,
        label INTEGER NOT NULL,
        started_ms INTEGER NOT NULL,
        ended_ms INTEGER,
        refused INTEGER NOT NULL,
        has_holds INTEGER NOT NULL,
        json TEXT NOT NULL
    );
    CREATE INDEX runs_by_job ON runs (job_id);
    CREATE INDEX runs_by_alias ON runs (alias) WHERE alias IS NOT NULL;
    CREATE INDEX runs_by_start ON runs (started_ms, id, ended_ms, label, refused, has_holds);
    CREATE INDEX runs_without_gpus ON runs (ended_ms, started_ms, label, refused, has_holds)
        WHERE ended_ms IS NOT NULL AND refused = 0 AND has_holds = 0;

    -- A row is a NodeAllocation.
    -- Each GPU's timeline in `json` has only its latest period. The earlier ones are in `periods`.
    -- The columns from `started_ms` to `shares` are an ended allocation's Portion.
    CREATE TABLE holds (
        id TEXT PRIMARY KEY,
        run_id INTEGER NOT NULL,
        node TEXT NOT NULL,
        label INTEGER,
        started_ms INTEGER,
        ended_ms INTEGER,
        gpus INTEGER,
        metered INTEGER,
        joules REAL,
        partial_joules REAL,
        timed INTEGER,
        throttled_s REAL,
        shares TEXT,
        json TEXT NOT NULL
    );
    CREATE INDEX holds_by_run ON holds (run_id, node);
    CREATE INDEX holds_by_end
        ON holds (ended_ms, started_ms, label, run_id, node, gpus, metered, joules, partial_joules, timed, throttled_s)
        WHERE ended_ms IS NOT NULL;
    CREATE INDEX holds_with_shares ON holds (ended_ms, started_ms, label, node, shares) WHERE shares IS NOT NULL;
    CREATE TABLE periods (
        hold_id TEXT NOT NULL,
        uuid TEXT NOT NULL,
        from_ms INTEGER NOT NULL,
        json TEXT NOT NULL,
        PRIMARY KEY (hold_id, uuid, from_ms)
    ) WITHOUT ROWID;

    CREATE TABLE events (id INTEGER PRIMARY KEY, at_ms INTEGER NOT NULL, who TEXT NOT NULL, what TEXT NOT NULL);
    CREATE INDEX events_by_time ON events (at_ms);

    CREATE TABLE idle (
        until_ms INTEGER PRIMARY KEY,
        from_ms INTEGER NOT NULL,
        gpus INTEGER NOT NULL,
        metered_s REAL NOT NULL,
        joules REAL NOT NULL
    );
";

/// A node's narrow row, which is all that a raise has to store.
const GRANTS: &str =
    "CREATE TABLE grants (name TEXT PRIMARY KEY, json TEXT NOT NULL) WITHOUT ROWID;";

pub fn migrate(database: &mut Connection) -> Result<(), StoreError> {
    apply(database, &MIGRATIONS)
}

/// All pending steps take effect together, or none does.
fn apply(database: &mut Connection, migrations: &[&str]) -> Result<(), StoreError> {
    let transaction = database.transaction()?;
    let found: u32 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let known = migrations.len() as u32;
    let pending = migrations.get(found as usize..);
    for migration in pending.ok_or(StoreError::TooNew { found, known })? {
        transaction.execute_batch(migration)?;
    }
    if found < known {
        transaction.pragma_update(None, "user_version", known)?;
    }
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn migrations_keep_the_data_and_fail_as_a_whole() {
        let mut database = Connection::open_in_memory().unwrap();
        migrate(&mut database).unwrap();
        database
            .execute("INSERT INTO events VALUES (1, 2, 'root', 'kept')", [])
            .unwrap();
        let next = "ALTER TABLE events ADD COLUMN extra TEXT";
        assert!(
            apply(
                &mut database,
                &[&MIGRATIONS[..], &[next, "NOT SQL"]].concat()
            )
            .is_err()
        );
        apply(&mut database, &[&MIGRATIONS[..], &[next]].concat()).unwrap();
        let what: String = database
            .query_row("SELECT what FROM events WHERE extra IS NULL", [], |row| {
                row.get(0)
            })
            .unwrap();
        assert_eq!(what, "kept");
        assert!(matches!(
            migrate(&mut database),
            Err(StoreError::TooNew { .. })
        ));
    }
}
