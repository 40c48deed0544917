//! Debian's MariaDB on a socket of its own, and which of two servers on it leads.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use libpower::protocol::sync::Term;
use mysql::prelude::Queryable;

use super::*;

pub struct MariaDb {
    process: Child,
    folder: tempfile::TempDir,
}

pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(done) = attempt() {
            return done;
        }
        assert!(began.elapsed().as_secs() < 60, "waited a minute for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl MariaDb {
    pub fn start() -> MariaDb {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let process = Command::new("/usr/sbin/mariadbd")
            .args([
                "--no-defaults",
                "--user=root",
                "--skip-networking",
                "--skip-grant-tables",
            ])
            .args([
                "--innodb-log-file-size=8M",
                "--innodb-doublewrite=0",
                "--debug-no-sync",
            ])
            .args([format!("--datadir={path}"), format!("--socket={path}/s")])
            .stderr(Stdio::null())
            .spawn()
            .expect("mariadbd is missing; `make test` installs it");
        let options = mysql::OptsBuilder::new().socket(Some(format!("{path}/s")));
        let server = MariaDb { process, folder };
        let mut connection = wait_for("MariaDB", || mysql::Conn::new(options.clone()).ok());
        connection.query_drop("CREATE DATABASE gpupower").unwrap();
        server
    }

    pub fn url(&self) -> String {
        format!(
            "mysql://root@localhost/gpupower?socket={}/s",
            self.folder.path().display()
        )
    }
}

impl Drop for MariaDb {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

pub fn lead(candidate: &mut Candidate) -> Store {
    wait_for("the lease", || candidate.try_to_lead().unwrap())
}

#[test]
fn a_standby_leads_once_the_leader_has_gone() {
    let mut db = TestDatabase::on_mariadb();
    let location = location(db.folder.path(), db.server.as_ref());
    let mut standby = Candidate::of(&location).unwrap();
    db.record([HistoryEntry::Run(run(1, 10, None))]);
    assert!(standby.try_to_lead().unwrap().is_none());
    db.store
        .record(HistoryEntry::Run(run(2, 10, None)))
        .unwrap();
    drop(db.store);
    db.store = lead(&mut standby);
    assert_eq!(
        (db.store.load().unwrap().term, db.rows("runs")),
        (Term(2), 1)
    );
}

#[test]
fn a_frozen_leader_is_replaced_and_then_stores_nothing() {
    let mut db = TestDatabase::on_mariadb();
    let location = location(db.folder.path(), db.server.as_ref());
    let new_leader = lead(&mut Candidate::of(&location).unwrap());
    db.store
        .record(HistoryEntry::Run(run(1, 10, None)))
        .unwrap();
    let refused = db.store.commit(&Effects::default());
    assert!(matches!(refused, Err(StoreError::Deposed)));
    // Nor does its going make room for a third.
    db.store = new_leader;
    assert!(
        Candidate::of(&location)
            .unwrap()
            .try_to_lead()
            .unwrap()
            .is_none()
    );
    assert_eq!(db.rows("runs"), 0);
}
