//! Hands a copy of the database to `gpupower backup`, in pieces that are signed like any reply.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use api::calls::{BackupPiece, ReadBackup, StartBackup};
use base64::prelude::{BASE64_STANDARD, Engine};
use host::system::{now, user_name};
use ledger::Refusal;
use tokio::sync::watch;

use super::call::Reply;
use super::request_log;
use crate::Server;
use crate::auth::Caller;
use crate::blocking::{blocking, lock};

const PIECE_BYTES: u64 = 1 << 20;
/// This is well within a client's time limit.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// A copy that nobody has asked for in this time is dropped.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

struct Backup {
    /// Absent while the copy is being made.
    copy: watch::Receiver<Option<Result<Arc<File>, String>>>,
    asked_for: Instant,
}

#[derive(Default)]
pub struct Backups(Mutex<HashMap<u64, Backup>>);

impl Backups {
    pub fn drop_abandoned(&self) {
        lock(&self.0).retain(|_, backup| backup.asked_for.elapsed() < ABANDONED_AFTER);
    }
}

pub async fn start(server: &'static Server, caller: Caller, _: StartBackup) -> Reply<StartBackup> {
    let (done, copy) = watch::channel(None);
    let mut backups = lock(&server.backups.0);
    // Ids follow the clock, so that none from before a restart is given out again.
    let id = backups.keys().fold(now().0, |id, taken| id.max(taken + 1));
    let asked_for = Instant::now();
    backups.insert(id, Backup { copy, asked_for });
    // A copy takes long, and the hooks need the blocking pool's threads.
    std::thread::spawn(move || {
        tracing::info!("{}: takes a backup", user_name(caller.uid));
        let copy = server.history.copy().map(Arc::new);
        done.send_replace(Some(copy.map_err(|error| error.to_string())));
    });
    Ok(id)
}

pub async fn read(server: &Server, _: Caller, call: ReadBackup) -> Reply<ReadBackup> {
    let ReadBackup { id, offset } = call;
    let mut copy = {
        let mut backups = lock(&server.backups.0);
        let backup = backups.get_mut(&id).ok_or_else(gone)?;
        backup.asked_for = Instant::now();
        backup.copy.clone()
    };
    request_log::note_wait(LONGEST_WAIT);
    let made = async { copy.wait_for(Option::is_some).await.ok()?.clone() };
    let Ok(made) = tokio::time::timeout(LONGEST_WAIT, made).await else {
        return Ok(None);
    };
    let file = made.ok_or_else(gone)?.map_err(|why| {
        Refusal(format!(
            "gpupowerd cannot copy its database: {why}; its state_dir needs room for the copy"
        ))
    })?;
    let piece = blocking(move || piece_of(&file, offset))
        .await
        .map_err(|error| Refusal(format!("gpupowerd cannot read its copy: {error}")))?;
    if piece.is_last {
        let backup = lock(&server.backups.0).remove(&id);
        // Freeing a large file takes a while.
        blocking(move || drop((backup, copy))).await;
    }
    Ok(Some(piece))
}

fn gone() -> Refusal {
    Refusal("gpupowerd no longer has this backup; start it again".to_owned())
}

fn piece_of(file: &File, offset: u64) -> std::io::Result<BackupPiece> {
    let left = file.metadata()?.len().saturating_sub(offset);
    let mut bytes = vec![0; left.min(PIECE_BYTES) as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(BackupPiece {
        base64: BASE64_STANDARD.encode(bytes),
        is_last: left <= PIECE_BYTES,
    })
}
