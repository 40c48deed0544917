//! The database's layout. A release only ever appends to `MIGRATIONS`.

use rusqlite::Connection;
use tracing::info;

use super::StoreError;
use super::database::Database;
use super::parameter::params;

/// Entry n takes a database from version n to n + 1. Columns named `json` hold libpower's types.
const MIGRATIONS: [&str; 2] = [FIRST_TABLES, SECOND_TABLES];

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

const SECOND_TABLES: &str = "
    -- A node's narrow row, which is all that a raise has to store.
    CREATE TABLE grants (name TEXT PRIMARY KEY, json TEXT NOT NULL) WITHOUT ROWID;

    CREATE TABLE steps (
        hold_id TEXT NOT NULL,
        step INTEGER NOT NULL,
        json TEXT NOT NULL,
        PRIMARY KEY (hold_id, step)
    ) WITHOUT ROWID;

    -- The Findings of the ended allocations that have any.
    CREATE TABLE findings (
        hold_id TEXT PRIMARY KEY,
        run_id INTEGER NOT NULL,
        node TEXT NOT NULL,
        label INTEGER NOT NULL,
        started_ms INTEGER NOT NULL,
        ended_ms INTEGER NOT NULL,
        wasted_s REAL NOT NULL,
        observed_s REAL NOT NULL,
        beneath_s REAL NOT NULL,
        over_s REAL NOT NULL,
        over_j REAL NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX findings_by_end ON findings (ended_ms);

    -- A domain's Peak in one minute of observe mode. The domain '' stands for all GPUs.
    CREATE TABLE peaks (
        from_ms INTEGER NOT NULL,
        domain TEXT NOT NULL,
        json TEXT NOT NULL,
        PRIMARY KEY (from_ms, domain)
    ) WITHOUT ROWID;

    -- The jobs whose energy has yet to go into Slurm's accounting.
    CREATE TABLE comments (job_id INTEGER PRIMARY KEY, since_ms INTEGER NOT NULL, due_ms INTEGER NOT NULL);

    -- The older runs get their new labels and their findings in the background.
    INSERT INTO ledger SELECT 'unlabelled_below', id + 1 FROM runs ORDER BY id DESC LIMIT 1;
";

/// The newest version's tables, with the same columns in the same order. The last one says that all are there.
const MARIADB_TABLES: [&str; 15] = [
    "ledger (`key` VARCHAR(64) PRIMARY KEY, json LONGTEXT NOT NULL)",
    "nodes (name VARCHAR(256) PRIMARY KEY, json LONGTEXT NOT NULL)",
    "grants (name VARCHAR(256) PRIMARY KEY, json MEDIUMTEXT NOT NULL)",
    "`groups` (id BIGINT PRIMARY KEY, json LONGTEXT NOT NULL)",
    "labels (id BIGINT AUTO_INCREMENT PRIMARY KEY, json TEXT NOT NULL, INDEX (json(255)))",
    "runs (id BIGINT PRIMARY KEY, job_id BIGINT NOT NULL, alias VARCHAR(32), label BIGINT NOT NULL,
        started_ms BIGINT NOT NULL, ended_ms BIGINT, refused BOOL NOT NULL, has_holds BOOL NOT NULL, json MEDIUMTEXT NOT NULL,
        INDEX runs_by_job (job_id), INDEX runs_by_alias (alias),
        INDEX runs_by_start (started_ms, id, ended_ms, label, refused, has_holds),
        INDEX runs_without_gpus (has_holds, refused, ended_ms, started_ms, label))",
    "holds (id VARCHAR(320) PRIMARY KEY, run_id BIGINT NOT NULL, node VARCHAR(256) NOT NULL, label BIGINT,
        started_ms BIGINT, ended_ms BIGINT, gpus INT, metered INT, joules DOUBLE, partial_joules DOUBLE, timed INT,
        throttled_s DOUBLE, shares MEDIUMTEXT, json LONGTEXT NOT NULL,
        INDEX holds_by_run (run_id, node),
        INDEX holds_by_end (ended_ms, started_ms, label, run_id, node, gpus, metered, joules, partial_joules, timed, throttled_s),
        INDEX holds_with_shares (shares(1)))",
    "periods (hold_id VARCHAR(320), uuid VARCHAR(128), from_ms BIGINT, json TEXT NOT NULL,
        PRIMARY KEY (hold_id, uuid, from_ms))",
    "events (id BIGINT AUTO_INCREMENT PRIMARY KEY, at_ms BIGINT NOT NULL, who TEXT NOT NULL, what LONGTEXT NOT NULL,
        INDEX events_by_time (at_ms))",
    "idle (until_ms BIGINT PRIMARY KEY, from_ms BIGINT NOT NULL, gpus BIGINT NOT NULL, metered_s DOUBLE NOT NULL,
        joules DOUBLE NOT NULL)",
    "steps (hold_id VARCHAR(320), step BIGINT, json MEDIUMTEXT NOT NULL, PRIMARY KEY (hold_id, step))",
    "findings (hold_id VARCHAR(320) PRIMARY KEY, run_id BIGINT NOT NULL, node VARCHAR(256) NOT NULL, label BIGINT NOT NULL,
        started_ms BIGINT NOT NULL, ended_ms BIGINT NOT NULL, wasted_s DOUBLE NOT NULL, observed_s DOUBLE NOT NULL,
        beneath_s DOUBLE NOT NULL, over_s DOUBLE NOT NULL, over_j DOUBLE NOT NULL, INDEX findings_by_end (ended_ms))",
    "peaks (from_ms BIGINT, domain VARCHAR(256), json TEXT NOT NULL, PRIMARY KEY (from_ms, domain))",
    "comments (job_id BIGINT PRIMARY KEY, since_ms BIGINT NOT NULL, due_ms BIGINT NOT NULL)",
    "lease (id INT PRIMARY KEY, term BIGINT NOT NULL, commits BIGINT NOT NULL, version INT NOT NULL)",
];

/// All that a backup holds, with each table's number of columns.
pub const TABLES: [(&str, usize); 14] = [
    ("ledger", 2),
    ("nodes", 2),
    ("grants", 2),
    ("`groups`", 2),
    ("labels", 2),
    ("runs", 9),
    ("holds", 14),
    ("periods", 4),
    ("events", 4),
    ("idle", 5),
    ("steps", 3),
    ("findings", 11),
    ("peaks", 3),
    ("comments", 3),
];

/// Makes the tables of a new database. Two servers may do that at once.
pub fn prepare_mariadb(database: &Database) -> Result<(), StoreError> {
    let query = "SELECT 1 FROM information_schema.tables WHERE table_schema = database() AND table_name = 'lease'";
    if database.number(query, &[])?.is_none() {
        for table in MARIADB_TABLES {
            let options = "ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_nopad_bin";
            database.execute(
                &format!("CREATE TABLE IF NOT EXISTS {table} {options}"),
                &[],
            )?;
        }
    }
    let known = MIGRATIONS.len() as u32;
    match database.number("SELECT version FROM lease", &[])? {
        None => database
            .execute(
                "INSERT IGNORE INTO lease VALUES (1, 0, 0, ?1)",
                params![known],
            )
            .map(drop),
        Some(found) if found > known.into() => Err(StoreError::TooNew {
            found: found as u32,
            known,
        }),
        Some(_) => Ok(()),
    }
}

pub fn migrate(database: &mut Connection) -> Result<(), StoreError> {
    apply(database, &MIGRATIONS)
}

/// All pending steps take effect together, or none does.
fn apply(database: &mut Connection, migrations: &[&str]) -> Result<(), StoreError> {
    let transaction = database.transaction()?;
    let found: u32 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let known = migrations.len() as u32;
    let pending = migrations.get(found as usize..);
    let pending = pending.ok_or(StoreError::TooNew { found, known })?;
    for (migration, version) in pending.iter().zip(found + 1..) {
        if found > 0 {
            info!("migrating the database to version {version} of {known}");
        }
        transaction.execute_batch(migration)?;
    }
    if found < known {
        transaction.pragma_update(None, "user_version", known)?;
    }
    transaction.commit()?;
    if found > 0 && found < known {
        info!("the database now has version {known}");
    }
    Ok(())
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
